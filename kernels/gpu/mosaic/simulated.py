"""A block's instructions as array operations, so that the very same thread program runs on CPU.

Each follows its entry in NVIDIA's PTX manual. All threads move in step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from ....tracing.replay.evaluate import repeat
from ...grid.body import widened
from ...grid.registers import BOOL, I32, register_dtype
from .instructions import Addresses, InstructionSet

BYTE = np.dtype(np.uint8)
# Memory holds this before it is written.
POISON = 0xFF
_WARP = 32


def _poison(dtype: np.dtype) -> np.ndarray:
    return np.full(dtype.itemsize, POISON, BYTE).view(BYTE if dtype == BOOL else dtype)


def _as(x: Any, dtype: Any) -> Any:
    """The bytes of the last axis, as another dtype."""
    ratio = np.dtype(dtype).itemsize // x.dtype.itemsize
    parts = x.reshape(*x.shape[:-1], -1, ratio) if ratio > 1 else x
    return lax.bitcast_convert_type(parts, dtype).reshape(*x.shape[:-1], -1)


class SimulatedInstructions(InstructionSet):
    """A memory is a flat ref: of its array's dtype, or of bytes. The ref `fault` is set by an
    access at which a device would stop.
    """

    def __init__(self, threads: int, fault: Any) -> None:
        super().__init__(threads, threads)
        self.fault = fault

    def pick(self, arrays: Sequence[Any], order: np.ndarray) -> Any:
        joined = lax.concatenate(list(arrays), 0)
        if len(joined) == 1:
            return self.spread(joined, len(order))
        return joined.at[order.astype(I32)].get(mode="promise_in_bounds")

    def thread(self) -> Any:
        return lax.broadcasted_iota(I32, (1, self.threads), 1)

    def table(self, numbers: np.ndarray) -> Any:
        return self.spread(numbers.astype(I32)[:, None], len(numbers))

    def scalar(self, x: Any) -> Any:
        return x[0, -1]

    def carried(self, x: Any) -> Any:
        return x

    def function(self, name: str, *args: Any) -> Any:
        return getattr(lax, name)(*args)

    def shuffle(self, x: Any, bit: int) -> Any:
        # XLA would fuse a chain of these, and compute each link twice.
        x = lax.optimization_barrier(x)
        return lax.rev(x.reshape(len(x), -1, 2, 1 << bit), (2,)).reshape(x.shape)

    def barrier(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def cells(self, at: Addresses) -> Any:
        """For each access and thread, its places in the ref; past the end if it is masked."""
        width = at.dtype.itemsize // at.memory.dtype.itemsize
        first = (at.base + at.offsets.astype(I32)[:, None]) * width
        size, run = at.memory.shape[0], width * at.run
        is_on = jnp.asarray(True if at.mask is None else at.mask)
        self.fault[...] |= (is_on & ((first < 0) | (first > size - run) | (first % run != 0))).any()
        cells = first[..., None] + np.arange(run, dtype=I32)
        return jnp.where(is_on[..., None], cells, I32.type(size))

    def read(self, at: Addresses) -> Any:
        """Elements, by access, thread and place in the run."""
        memory = at.memory[...]
        memory = memory.astype(BYTE) if memory.dtype == BOOL else memory
        found = memory.at[self.cells(at)].get(mode="fill", fill_value=0)
        return found != 0 if at.dtype == BOOL else _as(found, at.dtype)

    def write(self, at: Addresses, elements: Any) -> None:
        dtype = at.memory.dtype
        parts = elements.astype(dtype) if at.dtype == BOOL else _as(elements, dtype)
        at.memory[...] = at.memory[...].at[self.cells(at)].set(parts, mode="drop")

    def load(self, at: Addresses) -> Any:
        return widened(self.read(at).swapaxes(1, 2).reshape(-1, self.threads))

    def store(self, at: Addresses, lanes: Any) -> None:
        self.write(at, lanes.astype(at.dtype).reshape(-1, at.run, self.threads).swapaxes(1, 2))

    def copy(self, source: Addresses, target: Addresses) -> None:
        self.write(target, self.read(source))

    def pack(self, x: Any, dtype: np.dtype) -> Any:
        parts = x.astype(dtype).reshape(-1, 4 // dtype.itemsize, self.threads).swapaxes(1, 2)
        return lax.bitcast_convert_type(parts, I32)

    def matrices(self, rows: Addresses, transposed: bool) -> Any:
        # Each eight threads name the rows of one matrix, of eight 16-bit elements each.
        found = _as(self.read(rows), np.uint16).reshape(len(rows.offsets), -1, 4, 8, 8)
        found = found.swapaxes(3, 4) if transposed else found
        return _as(found, I32).swapaxes(1, 2).reshape(-1, self.threads)

    def multiply(
        self, dtype: np.dtype, sums: Any, a: Any, b: Any, a_words: np.ndarray, b_words: np.ndarray
    ) -> Any:
        def parts(x: Any, words: np.ndarray, *halves: int) -> Any:
            """Thread `4 * g + t` of a warp has the `t`th word of row or column `g`."""
            taken = self.take(x, words).reshape(len(words), *halves, self.threads // _WARP, 8, 4)
            return _as(taken, dtype).astype(register_dtype(dtype))

        # Product p, half of the depth d, half of the rows h, warp w, row g, column n, depth k.
        product = jnp.einsum(
            "pdhwgk,pdwnk->phwgn",
            parts(a, a_words, 2, 2),
            parts(b, b_words, 2),
            precision="highest",
        )
        pairs = product.reshape(len(a_words), 2, self.threads, 2)
        return sums + pairs.swapaxes(2, 3).reshape(sums.shape)


def call(
    step: Callable[..., None],
    steps: int,
    threads: int,
    shared_bytes: int,
    name: str,
    read: Sequence[Any],
    changed: Sequence[Any],
    fresh: Sequence[Any],
) -> list[Any]:
    """As `ptx.call`. The steps go from the last to the first, since none may rely on another."""
    unwritten = [
        jnp.broadcast_to(_poison(kind.dtype), kind.shape).astype(kind.dtype) for kind in fresh
    ]
    poisoned = jnp.full(max(shared_bytes, 1), POISON, BYTE)

    def run(refs: Sequence[Any]) -> None:
        fault, shared, *memories = refs

        def one(k: Any, _: None) -> None:
            shared[...] = poisoned
            step(SimulatedInstructions(threads, fault), steps - 1 - k, shared, *memories)

        repeat(steps, one, None)

    def report(fault: Any) -> None:
        if fault:
            raise RuntimeError(f"{name} made a stray or misaligned access, as no device allows")

    with jax.named_scope(name):
        fault, _, *arrays = pl.run_state(run)([np.False_, poisoned, *read, *changed, *unwritten])
    jax.debug.callback(report, fault)
    return arrays[len(read) :]
