"""Reading or writing a few rows should cost the same in any size of cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pypto_jax as pypto
from pypto_jax import library

from . import targets
from .timing import Call, best_of, feeding_back, print_header, print_row

ROWS, WIDTH, PAGE = 16, 128, 64
DTYPES = ("float32", "float16", "bfloat16", "int8")


@pypto.jit
def scatter_update(rows: Any, slots: Any, cache: Any) -> None:
    pypto.scatter_update(cache, -2, pypto.unsqueeze(slots, 0), rows)


@pypto.jit
def index_select(cache: Any, slots: Any, rows: Any) -> None:
    rows[:] = pypto.index_select(cache, 0, slots)


@pypto.jit
def view(cache: Any, slots: Any, rows: Any) -> None:
    for i in pypto.loop(ROWS):
        rows[i:, 0:] = pypto.view(cache, [1, WIDTH], [slots[i], 0])


KERNELS = {k.name: k for k in (library.write_cache, scatter_update, index_select, view)}


def _call(name: str, dtype: str, xp: Any, size: int) -> tuple[Call, int]:
    """A checked call on a cache of `size` bytes, and the bytes of XLA's temporaries."""
    kernel, rng, kind = KERNELS[name], np.random.default_rng(0), jnp.dtype(dtype)
    cache = np.zeros((size // WIDTH // kind.itemsize, WIDTH), kind)
    slots = rng.choice(len(cache), ROWS, replace=False).astype(np.int32)
    rows, is_read = rng.integers(1, 100, (ROWS, WIDTH)).astype(kind), kernel in (index_select, view)
    if is_read:
        cache[slots] = rows
    source, target = (cache, np.zeros_like(rows)) if is_read else (rows, cache)
    if kernel is library.write_cache:
        source, target = rows[:, None], cache.reshape(-1, 1, PAGE, WIDTH)
    arrays = [xp.asarray(source), xp.asarray(slots), xp.array(target)]
    compiled = jax.jit(lambda *xs: kernel(*xs), donate_argnums=2).lower(*arrays).compile()
    call = feeding_back(lambda target: kernel(*arrays[:2], target), arrays.pop())
    written = np.asarray(call()).reshape(-1, WIDTH)
    if not np.array_equal(written if is_read else written[slots], rows):
        raise SystemExit(f"{name} differs from NumPy in {dtype}")
    memory: Any = compiled.memory_analysis()
    return call, memory.temp_size_in_bytes


def compare(
    is_chosen: Callable[[str], bool], small: int = 2**20, large: int = 2**30
) -> dict[str, str]:
    """Print a table, and return each row's verdict."""
    rows = [
        *itertools.product(KERNELS, DTYPES, [jnp]),
        *itertools.product(("write_cache", "index_select"), ["bfloat16"], [np]),
    ]
    verdicts: dict[str, str] = {}
    for name, dtype, xp in rows:
        label = f"few rows: {name} {dtype}{' (NumPy arrays)' * (xp is np)}"
        if not is_chosen(label):
            continue
        if not verdicts:
            print_header(["16 rows", "µs in 1 MiB", "1 GiB ÷ 1 MiB", "temporary MiB", "target"])
        (in_small, _), (in_large, temporary) = (_call(name, dtype, xp, n) for n in (small, large))
        times = best_of({"small": in_small, "large": in_large}, rounds=2)
        ratio = times["large"] / times["small"]
        is_met = ratio <= targets.LARGE_CACHE_SLOWDOWN and temporary < large // 16
        verdicts[label] = targets.verdict(is_met)
        figures = f"{times['small'] * 1e6:.0f}", f"{ratio:.2f}", f"{temporary / 2**20:.0f}"
        print_row([label, *figures, verdicts[label]])
    print(end="\n" * bool(verdicts))
    return verdicts
