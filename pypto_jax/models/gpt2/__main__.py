"""Continue a text: `python -m pypto_jax.models.gpt2 "Some text"`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from ... import KernelError
from ._checkpoint import DEFAULT_MODEL, extra, load, load_tokenizer


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m pypto_jax.models.gpt2", description="Continue a text, greedily, with GPT-2."
    )
    parser.add_argument("prompt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=50, help="the most tokens to add")
    options = parser.parse_args(argv)
    if not options.prompt:
        parser.error("the prompt is empty")
    try:
        tokenizer = load_tokenizer(options.model)
        prompt = tokenizer.encode(options.prompt).ids
        tokens = load(options.model).generate(prompt, options.tokens)
        progress = extra("tqdm").tqdm(tokens, "Generating", options.tokens, unit=" tokens")
        print(tokenizer.decode([*prompt, *progress]))
    except KernelError as error:
        print(error.cause, error.fix, sep="\n", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
