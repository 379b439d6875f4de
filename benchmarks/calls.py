"""What a call costs beside its work: a new size, NumPy and torch arrays, and a fresh kernel."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.library import tik

from .case import normal
from .rivals import HAS_TORCH
from .timing import begin, best_of, print_table, seconds

Convert = Callable[[Any], Any]


def _kinds() -> dict[str, Convert]:
    if not HAS_TORCH:
        return {"NumPy": np.array, "JAX": jnp.array}
    import torch

    return {"NumPy": np.array, "torch": torch.tensor, "JAX": jnp.array}


def new_sizes() -> None:
    """Less the time of a second call at the same size."""
    add = tik.add()
    makers: dict[str, Callable[[int], Any]] = {
        "rms_norm": lambda n: (library.rms_norm, (n, 64), (64,), (n, 64)),
        "flash_attention": lambda n: (library.flash_attention, *[(2, n, 64)] * 4),
        "TIK add": lambda n: (lambda x, y, z: add(x, y, 8 * n, out=z), *[(8 * n,)] * 3),
    }
    rows = []
    for name, make in makers.items():
        rows.append([name])
        for convert in _kinds().values():
            extra = []
            for n in range(130, 141):
                kernel, *shapes = make(n)
                calls = [[convert(normal(*shape)) for shape in shapes] for _ in range(2)]
                first, second = (seconds(functools.partial(kernel, *args)) for args in calls)
                extra.append(first - second)
            rows[-1].append(f"{statistics.median(extra[1:]) * 1e3:.2f}")
    print_table(["a new size, ms", *_kinds()], rows)


def free_against_fixed() -> None:
    """Each kernel with its sizes kept free, and compiled for these sizes alone."""
    square, heads = (4096, 4096), (8, 1000, 64)
    cases = {
        "softmax": [square] * 2,
        "layer_norm": [square, square[1:], square[1:], square],
        "swiglu": [square] * 3,
        "flash_attention": [heads] * 4,
        "matmul": [(1000, 1024), (1024, 1024), (1000, 1024)],
    }
    rows = []
    for name, shapes in cases.items():
        args = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
        free, fixed = getattr(library, name), getattr(library, name).with_settings()
        fixed.annotations = {}  # So no axis is DYNAMIC.
        calls = {kernel: functools.partial(kernel, *args) for kernel in (free, fixed)}
        for call in calls.values():
            call()
        times = best_of(calls)
        rows.append([name, f"{times[free] / times[fixed]:.2f}"])
    print_table(["free sizes", "time ÷ fixed sizes"], rows)


def _many(function: Callable[[], Any], count: int = 1000) -> Callable[[], None]:
    def calls() -> None:
        for _ in range(count):
            function()

    return calls


def on_torch() -> None:
    import torch

    saxpy = pypto.jit(lambda y, x: y.axpy_(x, 0.5))
    y, x = (torch.tensor(normal(4096, 4104, seed=seed)) for seed in range(2))
    rows = []
    for name, columns in (("dense", slice(None)), ("strided", slice(3, 4099))):
        a, b = y[:, columns], x[:, columns]
        calls = {
            "ours": lambda a=a, b=b: saxpy(a, b),
            "add_": lambda a=a, b=b: a.add_(b, alpha=0.5),
        }
        ours, theirs = best_of(calls, rounds=20).values()
        rows.append([f"`axpy_` on 4096 {name} rows", f"{ours / theirs:.2f}× torch's `add_`"])
    small = [torch.ones(4, 64), torch.ones(64), torch.ones(4, 64)]
    write = torch.ones(1, 8, 128), torch.tensor([777]).int(), torch.zeros(1024, 8, 64, 128)
    for name, call in (
        ("A warm `axpy_` on 4×64", functools.partial(saxpy, small[0], small[2])),
        ("A warm `rms_norm` on 4×64", functools.partial(library.rms_norm, *small)),
        ("One token into a 256 MiB cache", functools.partial(library.write_cache, *write)),
    ):
        rows.append([name, f"{best_of({'': _many(call)})[''] * 1e3:.1f} µs"])
    print_table(["on torch tensors", "time"], rows)


def defined_again() -> None:
    def forward(x: Any, out: Any) -> Any:
        @pypto.jit
        def swish(x: pypto.Tensor([pypto.DYNAMIC, 64]), out: pypto.Tensor([pypto.DYNAMIC, 64])):
            pypto.set_vec_tile_shapes(8, 64)
            for row in pypto.loop(0, x.shape[0], 8):
                tile = x[row : row + 8]
                out[row:] = tile * pypto.sigmoid(tile)

        return swish(x, out)

    rows = []
    for name, convert in _kinds().items():
        x = convert(normal(100, 64))
        times = [seconds(functools.partial(forward, x, convert(normal(100, 64)))) for _ in range(9)]
        rows.append([name, f"{statistics.median(times[1:]) * 1e3:.1f}"])
    print_table(["a kernel defined in each call", "ms"], rows)


def unrolled_inverse(size: int = 64) -> None:
    """A chunk of the delta rule, whose triangular inverse takes one step for each row."""

    @pypto.jit
    def delta(k: pypto.Tensor([pypto.DYNAMIC, 128]), v: Any, state: Any) -> None:
        for start in pypto.loop(0, k.shape[0], size):
            key, value = (pypto.fillpad(x[start : start + size]) for x in (k, v))
            lower = pypto.tril(pypto.matmul(key, key, pypto.DT_FP32, b_trans=True), -1) * -1.0
            for i in range(1, size):
                row = lower[i : i + 1, :i]
                spread = pypto.transpose(row, 0, 1) * lower[:i, :i]
                lower[i:, :] = row + pypto.sum(spread, 0, keepdim=True)
            errors = value - pypto.matmul(key, state, pypto.DT_FP32)
            updates = errors + pypto.matmul(lower, errors, pypto.DT_FP32)
            state[:] = state + pypto.matmul(key, updates, pypto.DT_FP32, a_trans=True)

    k, v, state = normal(130, 128, scale=128**-0.5), normal(130, 128), np.zeros((128, 128), "f")
    expected = state.copy()
    for key, value in zip(k, v, strict=True):
        expected += np.outer(key, value - key @ expected)
    time = seconds(lambda: delta(k, v, state))
    np.testing.assert_allclose(state, expected, atol=1e-3)
    print(f"The first call of a delta rule with {size} unrolled steps: {time:.2f} s\n")


if __name__ == "__main__":
    begin()
    library.softmax(np.ones((2, 2), "f"), np.ones((2, 2), "f"))
    for benchmark in (new_sizes, defined_again, unrolled_inverse, free_against_fixed):
        benchmark()
    if HAS_TORCH:
        on_torch()
