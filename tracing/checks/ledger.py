"""Emit the statements that test a rule and note its first failure; read the notes afterwards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..ir import scalars
from ..ir.program import REGISTER, Block, Buffer, Dim, If, Operand, Window
from ..ir.rewriting import with_windows
from ..ir.scalars import INT32_MAX, INT32_MIN, Index, Value
from ..passes.builder import BlockBuilder
from .findings import Finding

INT32 = np.dtype(np.int32)

# Makes the finding from the numbers that were noted.
Describe = Callable[..., Finding]


class _LedgerEntry(NamedTuple):
    start: int
    witnesses: int
    loops: tuple[str, ...]
    describe: Describe


class Ledger(BlockBuilder):
    """Each rule owns a row of one table: its place in the order of failures, then numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.loops: list[tuple[str, Index]] = []
        self._entries: list[_LedgerEntry] = []
        # Element 0 counts the failures. The size is settled by `finish`.
        self.table = Buffer("findings", (1,), INT32, REGISTER)

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Any]]:
        outer, self.statements = self.statements, []
        try:
            yield self.statements
        finally:
            self.statements = outer

    def note(
        self, fails: Index, describe: Describe, witnesses: Callable[[], Sequence[Operand]] = tuple
    ) -> None:
        """If `fails`, and for the first time, note `witnesses()`, which cost nothing otherwise."""
        if fails == 0:
            return
        start = self.table.size
        with self.block() as first_time:
            counter = self.cells(0, 1)
            order = self.element(counter) + 1
            self.store(counter, order)
            given = [*witnesses()]
            numbers = [order, *given, *(index for _, index in self.loops)]
            operands = map(_in_32_bits, numbers)
            self.store(self.cells(start, len(numbers)), self.compute("note", _row, *operands))
        with self.block() as failed:
            self.when(scalars.equal(self.element(self.cells(start, 1)), 0), tuple(first_time))
        self.when(fails, tuple(failed))
        self.table.shape = (start + len(numbers),)
        names = tuple(name for name, _ in self.loops)
        self._entries.append(_LedgerEntry(start, len(given), names, describe))

    def when(self, condition: Index, then: Block) -> None:
        self.emit(If(self.site(), condition, then))

    def cells(self, start: int, count: int) -> Window:
        return Window.box(self.table, (start,), (count,), frame=(INT32_MAX,))

    def finish(self, block: Block) -> Block:
        """The block, with the table's windows at its final size."""
        table = self.table
        return with_windows(
            block, lambda w: replace(w, frame=table.shape) if w.buffer is table else w
        )

    def findings(self, table: np.ndarray) -> tuple[Finding, ...]:
        """In the order in which the run met them, and once for each line and cause."""
        found: dict[Any, Finding] = {}
        for start, count, loops, describe in sorted(self._entries, key=lambda e: table[e.start]):
            if table[start]:
                numbers = table[start + 1 :][: count + len(loops)].tolist()
                finding = describe(*numbers[:count])
                finding = replace(
                    finding, indices=finding.indices or (*zip(loops, numbers[count:], strict=True),)
                )
                key = finding.cause if finding.kind == "rule" else finding.tensor
                found.setdefault((finding.kind, finding.where, key), finding)
        return tuple(found.values())

    def any(self, lanes: Value) -> Index:
        return scalars.symbol(self.compute("any", jnp.any, lanes))

    def active(self, window: Window, valid: Sequence[Index], mask: Operand | None = None) -> Value:
        """Which lanes of a window take part."""
        on = self.compute(
            "lanes", _broadcast, np.array(True) if mask is None else mask, shape=window.shape
        )
        return self.mask(on, valid, False)

    def places(self, window: Window) -> tuple[Value, Value]:
        """Each lane's row-major place in the buffer, and whether that is inside it."""
        offsets = [
            scalars.clamp(at, INT32_MIN // 2, INT32_MAX // 2) if not scalars.fits_int32(at) else at
            for at in window.offsets
        ]
        indexed = tuple(axis for axis, index in enumerate(window.indices) if index is not None)
        indices: Any = [window.indices[axis] for axis in indexed]
        dims = tuple(dim._replace(valid=0) for dim in window.dims)
        place, inside = self.compute_all(
            "places", _places, *offsets, *indices, dims=dims, frame=window.frame, indexed=indexed
        )
        return place, inside

    def extent(self, window: Window, lanes: Value) -> tuple[Value, ...]:
        """The first and the last place among some of a window's lanes."""
        return self.compute_all("extent", _extent, self.places(window)[0], lanes)


def _in_32_bits(operand: Operand) -> Operand:
    if isinstance(operand, int | scalars.IndexExpr):
        return scalars.clamp(operand, INT32_MIN, INT32_MAX)
    return operand


def _row(*numbers: Array) -> Array:
    return jnp.stack([number.astype(INT32) for number in numbers])


def _broadcast(mask: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(mask, shape)


def _places(
    *operands: Array, dims: tuple[Dim, ...], frame: tuple[int, ...], indexed: tuple[int, ...]
) -> tuple[Array, Array]:
    shape = tuple(dim.size for dim in dims)
    flat, inside = jnp.zeros(shape, INT32), jnp.ones(shape, bool)
    for axis, length in enumerate(frame):
        at = jnp.broadcast_to(operands[axis].astype(INT32), shape)
        for k, dim in enumerate(dims):
            at += lax.broadcasted_iota(INT32, shape, k) * (dim.stride if dim.axis == axis else 0)
        if axis in indexed:
            index = operands[len(frame) + indexed.index(axis)]
            limit = min(np.iinfo(index.dtype).max, INT32_MAX // 2)
            at += jnp.clip(index, max(np.iinfo(index.dtype).min, -limit), limit).astype(INT32)
        flat, inside = flat * length + at, inside & (at >= 0) & (at < length)
    return flat, inside


def _extent(places: Array, lanes: Array) -> tuple[Any, Any]:
    return jnp.where(lanes, places, INT32_MAX).min(), jnp.where(lanes, places, INT32_MIN).max()
