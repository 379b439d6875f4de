"""Greedy decoding with distilgpt2, beside transformers on torch. Needs the `models` extra too."""

from __future__ import annotations

import sys

import torch

from pypto_jax.models import gpt2

from .timing import begin, best_of, print_table, seconds

NAME, PROMPT, COUNT = "distilbert/distilgpt2", "The meaning of life is", 50


def main() -> None:
    # From the repository's root, transformers would take our kernels/ for its own optional package.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    import transformers

    begin()
    prompt = gpt2.load_tokenizer(NAME).encode(PROMPT).ids
    model = gpt2.load(NAME)
    peer = transformers.GPT2LMHeadModel.from_pretrained(NAME, use_kernels=False).eval()

    def ours() -> list[int]:
        return list(model.generate(prompt, COUNT))

    @torch.inference_mode()
    def theirs() -> list[int]:
        text = peer.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            max_new_tokens=COUNT,
            do_sample=False,
            pad_token_id=model.config.end_token,
        )
        return text[0, len(prompt) :].tolist()

    rivals = {"pypto_jax": ours, f"transformers {transformers.__version__}": theirs}
    first = {name: seconds(function) for name, function in rivals.items()}
    if ours() != theirs() or len(ours()) != COUNT:
        raise SystemExit(f"The two do not make the same {COUNT} tokens")
    best = best_of(rivals, rounds=5)
    *_, slowest = best.values()
    rows = [
        (name, f"{COUNT / time:.1f}", f"{slowest / time:.2f}×", f"{first[name]:.1f} s")
        for name, time in best.items()
    ]
    print_table((f"{COUNT} tokens", "Tokens a second", "Speed", "First call"), rows)


if __name__ == "__main__":
    main()
