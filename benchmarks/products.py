"""Matrix products beside torch's, the cores' peak and the speed of memory. Worst rows first."""

from __future__ import annotations

import argparse
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

from . import layers, targets
from .case import normal
from .limits import Cores
from .rivals import to_torch
from .targets import Target, tally
from .timing import Call, begin, best_of, print_table, seconds

DTYPES = ("float32", "bfloat16", "int8")
WIDTH, HIDDEN = 2048, 5632
_INT8_SCALE = 30


class Work(NamedTuple):
    """Our call, torch's forms of it, what they must give, and the weights that they read."""

    ours: Call
    forms: Sequence[Call]
    expected: Any
    weights: Sequence[Any]


class Row(NamedTuple):
    label: str
    target: Target
    dtype: str
    tokens: int
    make: Callable[[], Work]


@functools.lru_cache(4)
def _matrix(dtype: str, *shape: int, seed: int = 0) -> Any:
    scale = _INT8_SCALE if dtype == "int8" else 1
    return to_torch(normal(*shape, dtype=dtype, seed=seed, scale=scale))


def _linear(kernel: Any, dtype: str, m: int, k: int, n: int, b_trans: bool) -> Work:
    x, weight = _matrix(dtype, m, k, seed=1), _matrix(dtype, *((n, k) if b_trans else (k, n)))
    out = torch.zeros(m, n, dtype=torch.int32 if dtype == "int8" else x.dtype)
    right, theirs = weight.T if b_trans else weight, out.clone()
    multiply = torch._int_mm if dtype == "int8" else torch.mm
    forms = [lambda: multiply(x, right, out=theirs), lambda: multiply(right.T, x.T).T]
    if dtype != "float32":
        forms.append(lambda: x.float() @ right.float())
    if m == 1 and dtype != "int8":
        forms.append(lambda: torch.mv(right.T, x[0])[None])
    if dtype != "int8":
        forms.append(lambda: torch.ops.mkldnn._linear_pointwise(x, right.T, None, "none", [], ""))
    expected = x.float().numpy() @ right.float().numpy()
    return Work(lambda: kernel(x, weight, out, b_trans), forms, expected, [weight])


def _linear_rows(target: Target, tile: int, m: int, k: int, n: int) -> Iterator[Row]:
    kernels = {
        "whole": layers.whole,
        f"tiles of {tile}": functools.partial(layers.tiled, rows=tile),
    }
    for dtype, b_trans, name in itertools.product(DTYPES, (False, True), kernels):
        label = f"{name}, {dtype} {m}×{k}×{n} {'[n, k]' if b_trans else '[k, n]'}"
        make = functools.partial(_linear, kernels[name], dtype, m, k, n, b_trans)
        yield Row(label, target, dtype, m, make)


def _projections(is_int8: bool) -> list[Callable[..., Any]]:
    """torch's forms of `x @ (weight * scale).T`."""
    if not is_int8:
        return [
            lambda x, weight, _: functional.linear(x, weight),
            lambda x, weight, _: (weight @ x.T).T,
            lambda x, weight, _: (
                weight.mv(x[0])[None] if len(x) == 1 else x.float() @ weight.float().T
            ),
        ]
    return [
        lambda x, weight, scale: torch._weight_int8pack_mm(x, weight, scale[:, 0].to(x.dtype)),
        lambda x, weight, scale: functional.linear(x, weight.to(x.dtype)).mul_(scale.T),
    ]


def _norm_and_project(project: Any, x: Any, gain: Any, *weight: Any) -> Any:
    return project(functional.rms_norm(x, x.shape[1:], gain[0], layers.EPSILON), *weight)


def _gated_mlp(project: Any, x: Any, gain: Any, *weights: Any) -> Any:
    x = functional.rms_norm(x, x.shape[1:], gain[0], layers.EPSILON)
    hidden = functional.silu(project(x, *weights[:2])).mul_(project(x, *weights[2:4]))
    return project(hidden.to(x.dtype).contiguous(), *weights[4:])


# Each kernel's formula, and the shapes of its weights.
_BLOCK = {
    layers.norm_and_project: (_norm_and_project, [(3 * WIDTH, WIDTH)]),
    layers.project_and_add: (
        lambda project, x, skip, *w: project(x, *w).add_(skip),
        [(WIDTH,) * 2],
    ),
    layers.gated_mlp: (_gated_mlp, [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]),
}


def _fused(kernel: Any, dtype: str, tokens: int) -> Work:
    (formula, shapes), is_int8 = _BLOCK[kernel], dtype == "int8"
    rows = tokens if kernel is layers.project_and_add else 1
    args = [_matrix("bfloat16", tokens, WIDTH), _matrix("bfloat16", rows, WIDTH, seed=1)]
    for seed, shape in enumerate(shapes, 2):
        weight, size = _matrix(dtype, *shape, seed=seed), shape[1] ** -0.5
        scale = (torch.rand(shape[0], 1) + 0.5) * size / _INT8_SCALE
        args += (weight, scale) if is_int8 else (weight * size, torch.ones_like(scale))
    expected = formula(lambda x, weight, scale: x @ (weight * scale).T, *(x.float() for x in args))
    out = torch.zeros(expected.shape, dtype=torch.bfloat16)
    forms = [functools.partial(formula, project, *args) for project in _projections(is_int8)]
    return Work(lambda: kernel(*args, out), forms, expected.numpy(), args[2::2])


def rows() -> Iterator[Row]:
    yield from _linear_rows(targets.LARGE_PRODUCT, 128, 1500, 2048, 2000)
    for m in (1, 6, 16, 64):
        yield from _linear_rows(targets.THIN_PRODUCT, max(m, 16), m, 4096, 4096)
    for kernel, dtype, tokens in itertools.product(_BLOCK, DTYPES[1:], (1, 16, 256)):
        label = f"{kernel.name}, {dtype} weights, {tokens} tokens"
        make = functools.partial(_fused, kernel, dtype, tokens)
        yield Row(label, targets.FUSED_BLOCK, "bfloat16", tokens, make)


def _checked(call: Call, work: Work, row: Row) -> Call:
    error = np.abs(call().float().numpy() - work.expected).max() / np.abs(work.expected).max()
    if not error < (3e-2 if row.dtype == "bfloat16" else 1e-4):
        raise SystemExit(f"A result is off by {error:.1e} on {row.label}")
    return call


def measure(row: Row, cores: Cores, peak: float, rounds: int) -> dict[str, float]:
    """Seconds. `limit` is the longer of reading the weights and multiplying at the peak."""
    work = row.make()
    forms = [_checked(form, work, row) for form in work.forms]
    readers = [cores.reading(x.data_ptr(), x.nbytes) for x in work.weights]
    calls = {
        "ours": _checked(work.ours, work, row),
        "torch": min(forms, key=lambda form: min(seconds(form), seconds(form))),
        "reading": lambda: [read() for read in readers],
    }
    times = best_of(calls, rounds)
    times["peak"] = 2 * row.tokens * sum(x.numel() for x in work.weights) / peak
    return times | {"limit": max(times["reading"], times["peak"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", type=re.compile, help="a regular expression for rows")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    begin()
    cores, peaks = Cores(torch.get_num_threads()), {}
    for dtype in DTYPES:
        call, operations = cores.multiplying(jnp.dtype(dtype))
        peaks[dtype] = operations / best_of({"": call})[""]
    memory = torch.ones(2**28, dtype=torch.int8)
    speed = memory.nbytes / best_of({"": cores.reading(memory.data_ptr(), memory.nbytes)})[""]
    listed = ", ".join(f"{dtype} {peak / 1e9:.0f}" for dtype, peak in peaks.items())
    print(f"Peak Gop/s: {listed}. Memory is read at {speed / 1e9:.0f} GB/s.\n")
    chosen = [row for row in rows() if options.only.search(row.label)]
    times = {row: measure(row, cores, peaks[row.dtype], options.rounds) for row in chosen}
    rivals, lines = ("torch", "peak", "reading"), []
    for row in sorted(times, key=lambda row: -row.target.excess(times[row])):
        ours, verdict = times[row]["ours"], row.target.verdict(times[row])
        ratios = (f"{ours / times[row][rival]:.2f}" for rival in rivals)
        lines.append([row.label, f"{ours * 1e3:.3g}", *ratios, verdict])
    print_table(["product", "ms", *(f"÷ {rival}" for rival in rivals), "target"], lines)
    scorecard = [
        tally(
            t.work, t, {r.label: t.verdict(times[r]) for r in times if r.target is t}, names=False
        )
        for t in dict.fromkeys(row.target for row in times)
    ]
    print_table(["work", "target", "measured", "verdict"], scorecard)


if __name__ == "__main__":
    main()
