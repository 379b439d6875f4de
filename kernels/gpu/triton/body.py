"""The body of a Triton kernel, which reads and writes global memory under a mask.

Registers cannot be indexed, and Triton has no scratch in shared memory. So an on-chip tensor
that is accessed in part is spilled: each step has a run of a global array to itself.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from ....tracing.ir import program as ir
from ....tracing.ir import scalars
from ....tracing.ir.shapes import cdiv, round_up, without_units
from ...grid.body import PallasBody, all_of, spans_buffer, widened
from ...grid.dialect import Dialect
from ...grid.grid import Grid
from ...grid.registers import I32
from ...grid.wide import Wide
from ...report import Unsupported

_CLEARED_AT_ONCE = 4096
_ALIGNMENT = 128


def spilled_buffers(grid: Grid) -> list[ir.Buffer]:
    moves = (m for m in ir.accesses(grid.program.body) if m.window.buffer not in grid.operands)
    return list(dict.fromkeys(move.window.buffer for move in moves if not _suits_registers(move)))


def _suits_registers(move: ir.Load | ir.Store) -> bool:
    window, shape = move.window, without_units(move.window.buffer.shape)
    if spans_buffer(window):
        return without_units(window.shape) == shape
    is_fixed = not window.indices and not scalars.values_in(*window.offsets)
    return isinstance(move, ir.Load) and is_fixed and len(shape) > 1


def pitch(buffer: ir.Buffer) -> int:
    """The distance between two steps' copies of a spilled buffer."""
    return round_up(buffer.size, _ALIGNMENT)


class PointerBody(PallasBody):
    def __init__(self, grid: Grid, dialect: Dialect, refs: dict[ir.Buffer, Any], step: Any) -> None:
        super().__init__(grid.program, dialect, refs)
        self.refs, self.step = refs, step
        self.scratch = [buffer for buffer in refs if buffer not in grid.operands]
        loops = (
            statement for statement in ir.walk(grid.program.body) if isinstance(statement, ir.For)
        )
        self.revisited = {move.window.buffer for loop in loops for move in ir.accesses(loop.body)}
        self.revisited |= {*self.scratch, *(b for b in refs if len(grid.windows(b)) > 1)}

    def clear(self, buffer: ir.Buffer) -> None:
        ref, size = self.refs[buffer], pitch(buffer)
        run = min(pl.next_power_of_2(size), _CLEARED_AT_ONCE)
        self._synchronise(buffer)

        @pl.loop(np.int32(0), np.int32(cdiv(size, run)))
        def _(k: Any) -> None:
            places = k * run + self.dialect.iota((run,), 0)
            inside = places < size if size % run else None
            self._store(ref, self.step * size + places, jnp.zeros(run, ref.dtype), inside)

        self._synchronise(buffer)

    def _places(self, window: ir.Window) -> tuple[Any, Any]:
        """Each lane's place in the flat ref, and which lanes count."""
        dialect, shape = self.dialect, window.shape
        flat, tests = None, []
        for axis, (at, length) in enumerate(zip(window.offsets, window.frame, strict=True)):
            moving = [(k, dim) for k, dim in enumerate(window.dims) if dim.axis == axis]
            # A window that lies wholly outside stays there, and its places cannot wrap.
            at = scalars.clamp(at, -window.span(axis), length)
            self.index(at + window.span(axis) - 1)
            place = dialect.spread(self.index(at), shape)
            for k, dim in moving:
                place += dialect.iota(shape, k) * dim.stride if dim.size > 1 else 0
            index = window.indices[axis] if window.indices else None
            if index is not None:
                if index.dtype == np.uint32 or at != 0 or any(d.stride for _, d in moving):
                    raise Unsupported("an index tensor plus an offset could wrap")
                place += self.lookup(index)
            last = at + sum((dim.valid - 1) * dim.stride for _, dim in moving)
            if index is not None or not scalars.proves_le(0, at):
                tests.append(place >= 0)
            if index is not None or not scalars.proves_le(last, length - 1):
                tests.append(place < length)
            flat = place if flat is None else flat * length + place
        for k, dim in enumerate(window.dims):
            if dim.valid != dialect.held(shape)[k]:
                tests.append(dialect.iota(shape, k) < self.index(dim.valid))
        flat = dialect.spread(np.int32(0), shape) if flat is None else flat
        if window.buffer in self.scratch:
            flat += self.step * pitch(window.buffer)
        return flat, all_of(tests)

    def read(self, window: ir.Window) -> Any:
        ref, (places, inside) = self.refs[window.buffer], self._places(window)
        zero = None if inside is None else jnp.zeros(places.shape, ref.dtype)

        def load(at: Any) -> Any:
            return pltriton.load(ref.at[at], mask=inside, other=zero)

        if window.buffer.dtype == np.int64:
            return Wide(load(2 * places + 1), load(2 * places))
        return widened(load(places))

    def write(self, window: ir.Window, lanes: Any, mask: Any) -> None:
        ref, (places, inside) = self.refs[window.buffer], self._places(window)
        self._synchronise(window.buffer)
        self._store(ref, places, lanes.astype(ref.dtype), all_of([mask, inside]))
        self._synchronise(window.buffer)

    def _store(self, ref: Any, places: Any, lanes: Any, mask: Any) -> None:
        if self.dialect.interpret and mask is not None and places.shape:
            # The interpreter rewrites masked lanes, which could undo an active lane's write.
            places = jnp.where(mask, places, I32.type(ref.shape[0]))
        pltriton.store(ref.at[places], lanes, mask=mask)

    def _synchronise(self, buffer: ir.Buffer) -> None:
        """Another thread of the block may be the one that reads or writes an element next."""
        if buffer in self.revisited and not self.dialect.interpret:
            pltriton.debug_barrier()
