"""How cost follows tile size, data size and trip count; and what checks add."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.library import tik

from .case import normal
from .timing import begin, best_of, feeding_back, print_table, seconds


def writing(kernel: Callable[..., Any], *inputs: Any, **options: Any) -> Callable[[], Any]:
    """A call of a kernel whose output is shaped like its first input."""
    arrays = [jnp.asarray(x) for x in inputs]
    return feeding_back(lambda out: kernel(*arrays, out, **options), jnp.zeros_like(arrays[0]))


def adding(kernel: Callable[..., Any], length: int) -> Callable[[], Any]:
    x, y = jnp.ones(length), jnp.ones(length)
    return feeding_back(lambda out: kernel(x, y, length, out=out), jnp.zeros(length))


def first_calls() -> None:
    @pypto.jit
    def tile_loop(x: Any, out: Any, rows: int) -> None:
        for row in pypto.loop(0, rows, 8):
            pypto.assemble(pypto.exp(pypto.view(x, [8, 8], [row, 0])) + 1, [row, 0], out)

    def compile_time(kernel: Any, shape: tuple[int, ...], count: int, *extra: Any) -> str:
        specs = [jax.ShapeDtypeStruct(shape, np.float32)] * count
        function = jax.jit(lambda *arrays: kernel(*arrays, *extra))
        return f"{seconds(lambda: function.lower(*specs).compile() and None):.2f}"

    rows = [
        [f"tile loop, {n // 8:,} trips", compile_time(tile_loop, (n, 8), 2, n)]
        for n in (80, 8 * 10**6)
    ]
    for tokens in (1024, 16384):
        rows.append(
            [
                f"flash attention, {tokens} tokens",
                compile_time(library.flash_attention, (8, tokens, 64), 4),
            ]
        )
    print_table(["recording and compiling", "seconds"], rows)


def tile_sizes() -> None:
    x = normal(4096, 4096)
    tiles = [(1, 64), (8, 128), (64, 256)]
    rivals = {
        "gelu": {str(t): writing(library.gelu, x, tile_rows=t[0], tile_width=t[1]) for t in tiles},
        "softmax, rows of 64": {
            str(n): writing(library.softmax, x.reshape(-1, 64), tile_rows=n) for n in (1, 16, 256)
        },
        "TIK add": {str(n): adding(tik.add("float32", n), 2**24) for n in (64, 1024, 8128)},
    }
    times = {name: best_of(calls).values() for name, calls in rivals.items()}
    print_table(
        ["tiles of 64 to 16,384 elements", "slowest ÷ fastest"],
        [[n, f"{max(t) / min(t):.2f}"] for n, t in times.items()],
    )


def growth() -> None:
    def attention(heads: int) -> Callable[[], Any]:
        return writing(
            library.flash_attention, *(normal(heads, 1024, 64, seed=s) for s in range(3))
        )

    makers: dict[str, Callable[[int], Callable[[], Any]]] = {
        "gelu": lambda n: writing(library.gelu, jnp.ones((4096 * n, 4096))),
        "softmax": lambda n: writing(library.softmax, jnp.ones((4096 * n, 4096))),
        "flash attention": lambda n: attention(8 * n),
        "TIK add": lambda n: adding(tik.add(), 2**25 * n),
    }
    rows = []
    for name, make in makers.items():
        small, large = best_of({"small": make(1), "large": make(10)}, rounds=4).values()
        rows.append([name, f"{large / small:.1f}"])
    print_table(["ten times the data", "times the time"], rows)


def checks() -> None:
    x, qkv = (
        jnp.array(normal(4096, 4096)),
        [jnp.array(normal(8, 1024, 64, seed=s)) for s in range(4)],
    )
    calls = {
        "gelu": (library.gelu, (x, x + 1), {}),
        "softmax": (library.softmax, (x, x + 1), {}),
        "matmul": (library.matmul, (x[:1024, :1024], x[:1024, :1024], x[:1024, :1024]), {}),
        "flash attention": (library.flash_attention, qkv, {}),
        "TIK add": (tik.add(), (x.ravel(), x.ravel(), 2**24), {"out": x.ravel()}),
        "TIK softmax": (tik.softmax(4096, 4096), (x,), {}),
    }
    rows = []
    for name, (kernel, args, options) in calls.items():
        plain = kernel.with_settings(donate=False)
        runs = {
            f.__name__: functools.partial(f, *args, **options)
            for f in (plain.__call__, plain.check)
        }
        with warnings.catch_warnings(action="ignore"):
            first = [seconds(call) for call in runs.values()]
            warm = list(best_of(runs, rounds=2).values())
        compiling = [cold - time for cold, time in zip(first, warm, strict=True)]
        rows.append([name, f"{warm[1] / warm[0]:.1f}", f"{compiling[1] / compiling[0]:.1f}"])
    print_table(["checked run", "time ÷ plain run", "compiling ÷ plain run's"], rows)


if __name__ == "__main__":
    begin()
    for benchmark in (first_calls, tile_sizes, growth, checks):
        benchmark()
