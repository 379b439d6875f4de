"""The body of a Mosaic GPU kernel: a Program's statements, for one block of threads.

Registers cannot be indexed, so an on-chip tensor that is accessed in part lies in shared memory.
If that is full, each block has a run of a global array to itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....tracing.ir import program as ir
from ....tracing.ir import scalars
from ....tracing.ir.effects import writes
from ....tracing.ir.scalars import Index, Value
from ....tracing.ir.shapes import cdiv, dense_strides, round_up
from ....tracing.ir.windows import lanes_are_distinct
from ....tracing.replay.evaluate import repeat
from ...grid.arithmetic import as_number
from ...grid.body import PallasBody, spans_buffer
from ...grid.grid import Grid
from ...grid.pipelining import CopyStart, CopyWait, Slots
from ...grid.registers import BOOL, I32, register_dtype
from ...grid.wide import Wide
from ...report import Unsupported
from .accumulators import Accumulation, accumulations, with_accumulations
from .block import WIDEST_ACCESS, ByteRange, Limit, ThreadBlock, box
from .dialect import MosaicDialect
from .layouts import ThreadLayout
from .staging import Staged, staged_bytes
from .tiles import ARBITRARY, Distributed, InMemory, InRegisters, first_element, lanes_of, simplest


@dataclass
class Choices:
    """What one tracing of a body learns, and the next one follows.

    `layouts` are those in which loops and branches hand buffers on, each with its priority.
    """

    shared_buffers: int
    layouts: dict[ir.Buffer, tuple[ThreadLayout, int]] = field(default_factory=dict)
    better: dict[ir.Buffer, tuple[ThreadLayout, int]] = field(default_factory=dict)
    spaces: dict[ir.Buffer, str] = field(default_factory=dict)


def indexed_buffers(grid: Grid) -> list[ir.Buffer]:
    moves = (m for m in ir.accesses(grid.program.body) if m.window.buffer not in grid.operands)
    return list(dict.fromkeys(m.window.buffer for m in moves if not spans_buffer(m.window)))


def strides_of(window: ir.Window) -> list[int]:
    pitches = dense_strides(window.frame)
    return [dim.stride * pitches[dim.axis] if dim.size > 1 else 0 for dim in window.dims]


def alignment_of(window: ir.Window) -> int:
    """The longest runs that are aligned, and lie wholly inside or outside the window's limits."""
    strides, pitches = strides_of(window), dense_strides(window.frame)
    if 1 not in strides:
        return 1
    minor = strides.index(1)
    axis = window.dims[minor].axis
    numbers: list[Index] = [*strides[:minor], *strides[minor + 1 :], window.dims[minor].valid]
    numbers += [window.offsets[axis], *pitches[:axis]]
    numbers += [] if window.is_inside(axis) else [window.frame[axis]]
    for k, index in enumerate(window.indices):
        if index is not None and (k >= axis or index.shape[minor] > 1):
            return 1
    return math.gcd(WIDEST_ACCESS, *map(scalars.alignment, numbers))


class MosaicBody(PallasBody):
    dialect: MosaicDialect

    def __init__(
        self, grid: Grid, dialect: MosaicDialect, refs: dict[ir.Buffer, Any], choices: Choices
    ) -> None:
        self.scratch = indexed_buffers(grid)
        super().__init__(grid.program, dialect, (*refs, *self.scratch))
        self.threads: ThreadBlock = dialect.block
        self.choices, self.sums = choices, accumulations(grid.program)
        written = writes(grid.program.body)
        self.regions = {
            b: (ByteRange(ref, b if b in written else None), 0) for b, ref in refs.items()
        }
        self.slots: dict[Slots, ByteRange] = {}
        for buffer in sorted(self.scratch, key=lambda buffer: buffer.nbytes):
            size = round_up(buffer.nbytes, WIDEST_ACCESS)
            fits = self.threads.shared.top + size <= min(
                choices.shared_buffers, self.threads.shared.room
            )
            stack = self.threads.shared if fits else self.threads.overflow
            region = stack.take(size)
            self.regions[buffer] = region, first_element(stack, region, buffer.dtype)
            choices.spaces[buffer] = stack.name

    def block(self, block: ir.Block, live_after: Iterable[ir.Buffer]) -> None:
        super().block(with_accumulations(block, self.sums), live_after)

    def compute(self, compute: ir.Compute) -> Sequence[Any]:
        if isinstance(compute, Accumulation):
            self.dialect.addend = self.operand(compute.args[-1])
            compute = replace(compute, args=compute.args[:-1])
        return super().compute(compute)

    def statement(self, statement: ir.Statement, live: frozenset[ir.Buffer]) -> None:
        self.dialect.site, block = statement.site, self.threads
        if isinstance(statement, Slots):
            size = staged_bytes(statement.window.shape, statement.window.buffer.dtype)
            self.slots[statement] = block.shared.take(size * statement.count)
            self.choices.spaces[statement.window.buffer] = "global memory, through shared memory"
        elif isinstance(statement, CopyStart):
            window = statement.window
            self._slot(statement).fill(self._in_memory(window), window.shape)
        elif isinstance(statement, CopyWait):
            block.arrive()
            self.values[statement.result] = self._slot(statement)
        elif statement.blocks:
            for buffer in writes((statement,)):
                if buffer in live:
                    self.memory[buffer] = self.contents(buffer)
            block.synchronise()
            super().statement(statement, live)
            own = [s.slots for s in statement.blocks[0] if isinstance(s, CopyWait)]
            starts = [self.slots[slots].start for slots in own if slots.count > 1]
            block.shared.top = min([block.shared.top, *starts])
        else:
            super().statement(statement, live)

    def _slot(self, move: CopyStart | CopyWait) -> Staged:
        window, region = move.window, self.slots[move.slots]
        return Staged(
            self.threads, window.shape, window.buffer.dtype, region, self.number(move.slot)
        )

    def nested(
        self, block: ir.Block, carried: Sequence[ir.Buffer], live: frozenset[ir.Buffer]
    ) -> Callable[[list[Any]], list[Any]]:
        inner = super().nested(block, carried, live)

        def run(arrays: list[Any]) -> list[Any]:
            with self.threads.nested():
                return inner(arrays)

        return run

    def clear(self, buffer: ir.Buffer) -> None:
        block, (region, first) = self.threads, self.regions[buffer]
        run = WIDEST_ACCESS // buffer.dtype.itemsize
        size, each = region.size // buffer.dtype.itemsize, run << block.bits
        layout = ThreadLayout(np.arange(run)[None], run << np.arange(block.bits)[None])
        zeros = block.isa.spread(register_dtype(buffer.dtype).type(0), run)

        untracked = region._replace(owner=None)

        def trip(k: Any, _: None) -> None:
            at, limits = first + k * each, box([size - k * each]) if size % each else []
            with block.inner():
                part = InMemory(block, (each,), buffer.dtype, untracked, at, [1], limits, run)
                part.write(layout, zeros)

        block.touch(region, is_write=True)
        repeat(cdiv(size, each), trip, None)

    def _layout(self, buffer: ir.Buffer) -> tuple[ThreadLayout, int]:
        return self.choices.layouts.get(buffer) or (self.threads.usual(buffer.shape), ARBITRARY)

    def _held(self, buffer: ir.Buffer) -> Any:
        """A buffer that is in registers, as a tile or a scalar."""
        x = self.memory.get(buffer, jnp.zeros((), register_dtype(buffer.dtype)))
        if isinstance(x, Distributed):
            return x
        x = x != 0 if buffer.dtype == BOOL and x.dtype != BOOL else x
        if not x.shape:
            return x
        layout, priority = self._layout(buffer)
        return InRegisters(self.threads, buffer.shape, buffer.dtype, layout, x, priority)

    def contents(self, buffer: ir.Buffer) -> Any:
        if buffer.dtype == np.int64:
            return super().contents(buffer)
        x = self.memory.get(buffer)
        if x is not None and not isinstance(x, Distributed) and jnp.ndim(x):
            return x
        x = self._held(buffer)
        if buffer.size > 1:
            known = self.choices.better.get(buffer) or self._layout(buffer)
            if isinstance(x, InRegisters) and x.priority > known[1]:
                self.choices.better[buffer] = x.layout, x.priority
            x = lanes_of(self.threads, x, self._layout(buffer)[0])
        x = as_number(x) if buffer.dtype == BOOL else x
        return self.threads.isa.carried(x) if buffer.size > 1 else x

    def _limits(self, shape: Sequence[int], valid: Sequence[Index]) -> list[Limit]:
        return box(
            self.number(scalars.clamp(n, 0, size)) for n, size in zip(valid, shape, strict=True)
        )

    def mask(self, mask: ir.Mask) -> Any:
        source, shape = self.operand(mask.source), mask.result.shape
        if mask.is_optional or all(map(scalars.proves_le, shape, mask.valid)):
            return source
        limits = self._limits(shape, mask.valid)
        return self.dialect.within(limits, source, self.operand(mask.fill), mask.result)

    def _in_memory(self, window: ir.Window, half: int | None = None) -> InMemory:
        """`half` picks the low or high word of an int64. A scalar is a tile of one element."""
        (region, base), pitches = self.regions[window.buffer], dense_strides(window.frame)
        shape, strides = window.shape or (1,), strides_of(window) or [0]
        limits, gathers = self._limits(shape, window.valid or (1,)), []
        for axis, (at, length) in enumerate(zip(window.offsets, window.frame, strict=True)):
            along = [d.stride * (d.axis == axis and d.size > 1) for d in window.dims] or [0]
            index, span = window.indices[axis] if window.indices else None, window.span(axis)
            if index is not None:
                if index.dtype == np.uint32 or at != 0 or any(along):
                    raise Unsupported("an index tensor plus an offset could wrap")
                indices = self.lookup(index)
                is_tile = isinstance(indices, Distributed)
                gathers.append(
                    (indices.broadcast(shape) if is_tile else indices, pitches[axis], length)
                )
                continue
            low = scalars.clamp(-at, 0, span)
            ends_inside = scalars.proves_le(window.last(axis), length - 1)
            high = span if ends_inside else scalars.clamp(length - at, 0, span)
            if (low, high) != (0, span):
                limits.append(Limit(along, self.number(low), self.number(high)))
            # This may wrap, but only if every lane is outside.
            base += self.indices.low(at * pitches[axis]) if at != 0 else 0
        dtype = window.buffer.dtype
        if half is not None:
            dtype, base = I32, 2 * base + half
        alignment = alignment_of(window)
        return InMemory(
            self.threads, shape, dtype, region, base, strides, limits, alignment, gathers
        )

    def load(self, load: ir.Load) -> Any:
        window, buffer = load.window, load.window.buffer
        if buffer.dtype == np.int64:
            if buffer not in self.in_refs:
                return super().load(load)
            return Wide(*(simplest(self._in_memory(window, half)) for half in (1, 0)))
        if buffer not in self.in_refs:
            return self.dialect.reshape(self._held(buffer), buffer.shape, window.shape)
        tile = self._in_memory(window)
        is_fixed = tile.region.owner is None or math.prod(tile.shape) == 1
        return simplest(tile) if is_fixed else tile.materialised()

    def store(self, store: ir.Store) -> None:
        window, buffer, dialect = store.window, store.window.buffer, self.dialect
        if buffer.dtype == np.int64:
            super().store(store)
            return
        if not lanes_are_distinct(window):
            raise Unsupported("lanes of a scatter may meet, and must then take effect in order")
        kind, x = Value(window.shape, buffer.dtype), self.operand(store.value, buffer.dtype)
        mask = None if store.mask is None else self.operand(store.mask)
        x, mask = (y.broadcast(kind.shape) if isinstance(y, Distributed) else y for y in (x, mask))
        if store.mode != "set":
            combine = lax.add if store.mode == "add" else dialect.product_of(buffer.dtype)
            old = self.load(ir.Load(store.site, kind, window))
            x = dialect.each(lambda a, b: dialect.settle(combine(a, b), kind.dtype), [old, x], kind)
        if buffer in self.in_refs:
            self._write(self._in_memory(window), x, mask)
            return
        old = dialect.reshape(self._held(buffer), buffer.shape, window.shape)
        if mask is not None:
            x = dialect.each(dialect.select, [mask, x, old], kind)
        if window.valid != window.shape:
            x = dialect.within(self._limits(window.shape, window.valid), x, old, kind)
        self.memory[buffer] = dialect.reshape(x, window.shape, buffer.shape)

    def _write(self, there: InMemory, x: Any, mask: Any) -> None:
        block = self.threads
        # Neighbouring threads should write neighbouring elements.
        is_along = isinstance(x, InRegisters) and (
            there.minor is None or x.layout.weights[there.minor, 0]
        )
        layout = x.layout if is_along else block.usual(there.shape)
        lanes = lanes_of(block, x, layout)
        there.write(layout, lanes, None if mask is None else lanes_of(block, mask, layout))
