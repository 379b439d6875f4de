"""TIK kernels against jax.numpy, and their compile times."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pypto_jax import Kernel, tik
from pypto_jax.library import tik as operators

from . import tiling_modes
from .timing import begin, best_of, feeding_back, print_table, seconds

SIZE, TILE = 2**24, 4096


def tile_loop() -> Kernel:
    """`z = 2 * x + y`, a tile at a time."""
    t: Any = tik.Tik()
    x, y, z = (t.Tensor("float32", (SIZE,), tik.scope_gm, name) for name in "xyz")
    with t.for_range(0, SIZE // TILE, thread_num=2) as i:
        a, b = (t.Tensor("float32", (TILE,), tik.scope_ubuf, name) for name in "ab")
        t.data_move(a, x[i * TILE], 0, 1, TILE // 8, 0, 0)
        t.data_move(b, y[i * TILE], 0, 1, TILE // 8, 0, 0)
        t.vec_axpy(64, b, a, 2, TILE // 64, 8, 8)
        t.data_move(z[i * TILE], b, 0, 1, TILE // 8, 0, 0)
    return t.BuildCCE("tile_loop", [x, y], [z])


def unrolled(instructions: int) -> Kernel:
    """A Python loop of four instructions, each pass with its own addresses and factor."""
    t: Any = tik.Tik()
    rows = instructions // 4
    x, y = (t.Tensor("float32", (rows, 64), tik.scope_gm, name) for name in "xy")
    ub = t.Tensor("float32", (64,), tik.scope_ubuf, "ub")
    for row in range(rows):
        t.data_move(ub, x[row, 0], 0, 1, 8, 0, 0)
        t.vec_muls(64, ub, ub, row, 1, 8, 8)
        t.vec_adds(64, ub, ub, 1, 1, 8, 8)
        t.data_move(y[row, 0], ub, 0, 1, 8, 0, 0)
    return t.BuildCCE("unrolled", [x], [y])


def chain(instructions: int) -> Kernel:
    """A polynomial, with a new tensor for each step, in a loop over tiles."""
    t: Any = tik.Tik()
    x, y = (t.Tensor("float32", (4096,), tik.scope_gm, name) for name in "xy")
    rng = np.random.default_rng(0)
    with t.for_range(0, 8) as i:
        last = first = t.Tensor("float32", (512,), tik.scope_ubuf, "ub")
        t.data_move(first, x[i * 512], 0, 1, 64, 0, 0)
        for k in range(instructions - 2):
            step = t.Tensor("float32", (512,), tik.scope_ubuf, f"step{k}")
            rng.choice([t.vec_add, t.vec_sub, t.vec_mul])(64, step, last, first, 8, 8, 8, 8)
            last = step
        t.data_move(y[i * 512], last, 0, 1, 64, 0, 0)
    return t.BuildCCE("chain", [x], [y])


def irregular(instructions: int) -> Kernel:
    """Instructions with no period, on parts of one tensor, which XLA cannot fuse."""
    t: Any = tik.Tik()
    x, y = (t.Tensor("float32", (4096,), tik.scope_gm, name) for name in "xy")
    ub, rng = t.Tensor("float32", (4096,), tik.scope_ubuf, "ub"), np.random.default_rng(0)
    t.data_move(ub, x, 0, 1, 512, 0, 0)
    for _ in range(instructions - 2):
        operands = [ub[64 * int(row)] for row in rng.choice(16, 3, replace=False) * 4]
        instruction = rng.choice([t.vec_add, t.vec_sub, t.vec_max, t.vec_min])
        instruction(int(rng.choice([64, 40])), *operands, int(rng.integers(1, 5)), 8, 8, 8)
    t.data_move(y, ub, 0, 1, 512, 0, 0)
    return t.BuildCCE("irregular", [x], [y])


def unrelated(instructions: int) -> Kernel:
    """Many kinds of instruction on many tensors, so that no loop can stand for them."""
    t: Any = tik.Tik()
    x, y = (t.Tensor("float32", (4096,), tik.scope_gm, name) for name in "xy")
    tensors = [t.Tensor("float32", (512,), tik.scope_ubuf, f"ub{k}") for k in range(8)]
    rng = np.random.default_rng(0)
    for k, tensor in enumerate(tensors):
        t.data_move(tensor, x[512 * k], 0, 1, 64, 0, 0)
    for _ in range(instructions - 16):
        a, b, c = (tensors[k][64 * int(rng.integers(4))] for k in rng.choice(8, 3, replace=False))
        mask, repeats = int(rng.integers(1, 65)), int(rng.integers(1, 5))
        if (kind := rng.integers(3)) == 0:
            rng.choice([t.vec_add, t.vec_mul, t.vec_max])(mask, a, b, c, repeats, 8, 8, 8)
        elif kind == 1:
            rng.choice([t.vec_adds, t.vec_muls])(mask, a, b, float(rng.random()), repeats, 8, 8)
        else:
            rng.choice([t.vec_abs, t.vec_relu, t.vec_exp])(mask, a, b, repeats, 8, 8)
    for k, tensor in enumerate(tensors):
        t.data_move(y[512 * k], tensor, 0, 1, 64, 0, 0)
    return t.BuildCCE("unrelated", [x], [y])


def first_call(build: Callable[[], Any], *args: Any) -> float:
    """The seconds to record, compile and run once."""
    return seconds(lambda: build()(*args))


def against_jax(
    name: str, build: Callable[[], Kernel], formula: Callable[..., Any], *args: Any
) -> list[str]:
    """Both write into a donated output."""
    arrays = [arg for arg in args if isinstance(arg, jax.Array)]
    expected = jax.jit(formula)(*arrays)
    plain = jax.jit(lambda out, *xs: formula(*xs), donate_argnums=0, keep_unused=True)
    kernel, out = build(), jax.tree.map(jnp.zeros_like, expected)
    ours = feeding_back(lambda out: kernel(*args, out=out), out)
    first = seconds(ours)
    for got, wanted in zip(*map(jax.tree.leaves, (ours(), expected)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3)
    theirs = feeding_back(lambda out: plain(out, *arrays), expected)
    best = best_of({"ours": ours, "jax.numpy": theirs}, rounds=5)
    times = [f"{1e3 * time:.1f}" for time in best.values()]
    return [name, *times, f"{best['ours'] / best['jax.numpy']:.2f}", f"{first:.2f}"]


def run_times() -> list[list[str]]:
    rng = np.random.default_rng(0)
    x, y = jnp.asarray(rng.standard_normal((2, SIZE), np.float32))
    as_written = lambda: tile_loop().with_settings(steps=())  # noqa: E731
    cases: list[tuple[Any, ...]] = [
        ("tile loop, 2^24 fp32", tile_loop, lambda x, y: 2 * x + y, x, y),
        ("the same, not optimised", as_written, lambda x, y: 2 * x + y, x, y),
        ("add, length traced", operators.add, lambda x, y, _: x + y, x, y, jnp.int32(SIZE)),
    ]
    return [against_jax(*case) for case in cases]


def compile_times() -> list[list[str]]:
    rows = []
    for name, build, count in (
        ("70 in a chain, on whole tensors", chain, 70),
        ("70 on random parts of one tensor", irregular, 70),
        ("2000 on random parts of one tensor", irregular, 2000),
        ("70 of many kinds, on eight tensors", unrelated, 70),
        ("2000 of many kinds, on eight tensors", unrelated, 2000),
    ):
        rows.append([name, f"{first_call(functools.partial(build, count), jnp.ones(4096)):.2f}"])
    for count in (2000, 20_000):
        x = jnp.ones((count // 4, 64))
        time = first_call(functools.partial(unrolled, count), x)
        rows.append([f"{count}, from a Python loop", f"{time:.2f}"])
    args = tiling_modes.arguments(np.ones((37, 301), np.float32), ((3, 2), (9, 17)), mode=1)
    pad = functools.partial(tiling_modes.pad, 48)
    for name, build in (
        ("48 tiling modes, 1,000 branches", pad),
        ("the same, checked", lambda: pad().findings),
        ("18 modes under jax.jit, 50,000 lines of IR", lambda: jax.jit(tiling_modes.pad(18))),
    ):
        with jax.enable_x64():
            rows.append([name, f"{first_call(build, *args):.2f}"])
    np.testing.assert_array_equal(unrolled(400)(x[:100])[:, 0], np.arange(100) + 1)
    return rows


def main() -> None:
    begin()
    first_call(lambda: chain(3), jnp.ones(4096))  # The first kernel of a process loads LLVM.
    print_table(["Kernel", "ms", "jax.numpy, ms", "Ratio", "First call, s"], run_times())
    print_table(["Instructions", "Record, compile and run, s"], compile_times())


if __name__ == "__main__":
    main()
