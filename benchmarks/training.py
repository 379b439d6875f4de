"""Forward plus backward through `as_torch`, against torch's autograd on its fastest form."""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from pypto_jax import Kernel, library

from . import torch_forms
from .case import Function
from .targets import verdict
from .timing import Call, begin, best_of, print_header, print_row, seconds


class Workload(NamedTuple):
    """`least` is the speed that it should reach, as a multiple of torch's."""

    name: str
    ours: Function
    forms: Sequence[Function]
    inputs: Sequence[torch.Tensor]
    least: float


def _writing(kernel: Kernel, like: int = 0, **options: Any) -> Function:
    function = kernel.as_torch()
    return lambda *inputs: function(*inputs, torch.empty_like(inputs[like]), **options)


def _prefill_each(q: Any, k: Any, v: Any, starts: Any, wide: bool) -> Any:
    """With `split`, whose backward pass is one join. That of a slice fills a whole tensor."""
    lengths, attend = starts.diff().tolist(), functional.scaled_dot_product_attention
    parts = ((x.float() if wide else x).split(lengths) for x in (q, k, v))
    results = [
        attend(*(x.transpose(0, 1)[None] for x in qkv), is_causal=True, enable_gqa=True)
        for qkv in zip(*parts, strict=True)
    ]
    return torch.cat([x[0].transpose(0, 1) for x in results]).to(q.dtype)


def _delta_rule(*inputs: Any, size: int) -> Any:
    """All that does not depend on the state is done for every chunk at once."""
    *tokens, state = (x.float() for x in inputs)
    q, k, v, log_decay, beta = (x.unflatten(1, (-1, size)).transpose(0, 1) for x in tokens)
    q, summed, beta = q * q.shape[-1] ** -0.5, log_decay.cumsum(-1)[..., None], beta[..., None]
    kept, decay, k = summed.exp(), (summed - summed.mT).tril().exp().tril(), k.contiguous()
    inverse = beta.mT * torch.linalg.solve_triangular(
        (k @ k.mT) * decay * beta, torch.eye(size), upper=False, unitriangular=True
    )
    chunks = inverse @ v, (inverse * kept.mT) @ k, (q @ k.mT) * decay, q * kept
    faded, results = (k * decay[..., -1, :, None]).mT, []
    for u, w, weights, query, key, left in zip(*chunks, faded, kept[:, :, -1:], strict=True):
        updates = torch.baddbmm(u, w, state, alpha=-1)
        results.append(torch.baddbmm(query @ state, weights, updates))
        state = torch.baddbmm(state * left, key, updates)
    return state, torch.cat(results, 1).to(inputs[0].dtype)


def workloads(name: str, shrink: int = 1) -> Iterator[Workload]:
    """`shrink` divides the sizes."""
    dtype, tokens = getattr(torch, name), 1024 // shrink

    def normal(*shape: int, scale: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape) * scale).to(dtype)

    for causal in (True, False):
        yield Workload(
            "flash_attention" + ", causal" * causal,
            _writing(library.flash_attention, causal=causal),
            torch_forms.attention(name, causal),
            [normal(8, tokens, 64) for _ in range(3)],
            1,
        )
    rows = [normal(4 * tokens, 4 * tokens), normal(4 * tokens), normal(4 * tokens)]
    for kernel, forms, count in (
        (library.rms_norm, torch_forms.RMS_NORM, 2),
        (library.layer_norm, torch_forms.LAYER_NORM, 3),
        (library.softmax, torch_forms.SOFTMAX, 1),
    ):
        yield Workload(kernel.name, _writing(kernel), forms[:1], rows[:count], 1)
    lengths = (-(-n // shrink) for n in (0, 700, 33, 412, 129, 5, 517, 252))
    starts = torch.tensor([*itertools.accumulate(lengths)], dtype=torch.int32)
    yield Workload(
        "prefill_attention",
        _writing(library.prefill_attention),
        torch_forms.in_both_widths(name, _prefill_each, torch_forms.PREFILL[1]),
        [*(normal(int(starts[-1]), heads, 64) for heads in (16, 4, 4)), starts],
        1.5,
    )
    heads, gates = (16, tokens // 2, 128), torch.rand(2, 16, tokens // 2)
    qkv = normal(*heads), normal(*heads, scale=128**-0.5), normal(*heads)
    yield Workload(
        "gated_delta_rule",
        _writing(library.gated_delta_rule, like=2),
        [functools.partial(_delta_rule, size=size) for size in (32, 64)],
        [*qkv, -gates[0] / 8, gates[1], torch.randn(16, 128, 128)],
        1.5,
    )


def _step(function: Function, inputs: Sequence[torch.Tensor], gradient: torch.Tensor) -> Call:
    """The last result, and the gradient of every float input."""
    given = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    floats = [x for x in given if x.requires_grad]

    def step() -> Any:
        result = function(*given)
        result = result[-1] if isinstance(result, tuple) else result
        return result.detach(), *torch.autograd.grad(result, floats, gradient)

    return step


def _require_close(name: str, results: Any, expected: Any, tolerance: float) -> None:
    for got, wanted in zip(results, expected, strict=True):
        if not (got.float() - wanted).abs().max() <= tolerance * wanted.abs().max():
            raise SystemExit(f"{name} differs from torch in fp32")


def compare(work: Workload, compiles: bool = True, rounds: int = 7) -> list[str]:
    first, gradient = work.inputs[0], torch.randn_like(work.inputs[0])
    wide = [x.float() if x.is_floating_point() else x for x in work.inputs]
    expected = _step(work.forms[0], wide, gradient.float())()
    ours = _step(work.ours, work.inputs, gradient)
    first_call = seconds(ours)
    _require_close(work.name, ours(), expected, 1e-4 if first.dtype == torch.float32 else 3e-2)
    steps = [_step(form, work.inputs, gradient) for form in work.forms]
    trials = [min(seconds(step), seconds(step)) for step in steps]
    best = trials.index(min(trials))
    calls = {"ours": ours, "torch": steps[best]}
    if compiles:
        torch.compiler.reset()
        compiled = torch.compile(work.forms[best], dynamic=False)
        calls["compiled"] = _step(compiled, work.inputs, gradient)
        calls["compiled"]()
    times = best_of(calls, rounds)
    speed = min(time for name, time in times.items() if name != "ours") / times["ours"]
    return [
        f"{work.name} {str(first.dtype).removeprefix('torch.')} {'×'.join(map(str, first.shape))}",
        *(f"{1e3 * times[x]:.1f}" if x in times else "" for x in ("ours", "torch", "compiled")),
        f"{speed:.2f}×",
        f"{work.least:g}×, {verdict(speed >= work.least)}",
        f"{first_call:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that have all of these")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    begin()
    torch.manual_seed(0)
    print_header(["Kernel", "ms", "torch", "torch.compile", "Speed", "Target", "First call, s"])
    for dtype in ("float32", "bfloat16"):
        for work in workloads(dtype):
            if all(word in f"{work.name} {dtype}" for word in options.words):
                print_row(compare(work, not options.eager))


if __name__ == "__main__":
    main()
