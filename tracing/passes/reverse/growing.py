"""Tapes that grow at run time, for a nest of loops that sweeps over a large buffer in place.

With lengths that come from data, nothing bounds the trips, and a checkpoint of the whole buffer for
each outer iteration takes quadratic time. So each load gets a tape and a count of its rows:

    t = x[start + i]        becomes        row = count; count = row + 1; t = x[start + i]

Once `t` is kept in `tape[row]`, the count is all the state that the backward pass must restore.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ...analysis.slices import Dependences
from ...ir import program as ir
from ...ir import scalars
from ...ir.effects import live_into, writes
from ...ir.rewriting import rewritten
from ...ir.scalars import Value
from .slices import has_own_tiles
from .tapes import Copies, place

# A buffer of fewer tiles is as cheap to keep whole.
_MANY_TILES = 16
# More than any machine has.
_ENDLESS_BYTES = 2**40


def with_counted_loads(loop: ir.For, buffers: Collection[ir.Buffer]) -> tuple[ir.For, Copies]:
    """The loop with counts for its loads from those of the buffers that it sweeps over."""
    loads = [s for s in ir.walk(loop.body) if isinstance(s, ir.Load)]
    flow = Dependences(ir.Program("", (), (loop,), ()))
    swept = {b for b in buffers if _is_swept(loop, b, flow)}
    counting: dict[ir.Statement, list[ir.Statement]] = {}
    copies: Copies = {}
    for load in (load for load in loads if load.window.buffer in swept):
        row = Value((), np.int64, (0, _ENDLESS_BYTES // max(_bytes(load), 1)))
        count = ir.Window.whole(ir.Buffer("rows", (), row.dtype, ir.REGISTER))
        counted = ir.Store(load.site, count, scalars.symbol(row) + 1)
        counting[load] = [ir.Load(load.site, row, count), counted, load]
        copies[load.result] = place(load.result, (row,), ir.GROWING)
    return replace(loop, body=rewritten(loop.body, lambda s: counting.get(s, [s]))), copies


def _bytes(load: ir.Load) -> int:
    return math.prod(load.result.shape) * load.result.dtype.itemsize


def _is_swept(statement: ir.Statement, buffer: ir.Buffer, flow: Dependences) -> bool:
    """Whether the outermost loops that carry the buffer move on through it as they go.

    One that comes back to the same tiles would fill a tape for which checkpoints need no room.
    """
    if buffer not in writes((statement,)):
        return False
    if isinstance(statement, ir.For):
        if buffer not in live_into(statement.body, ()):
            return False
        if not has_own_tiles(statement, buffer):
            moving = flow.forward_slice([statement.index, *flow.carried[statement] - {buffer}])
            own = [s for s in ir.accesses(statement.body) if s.window.buffer is buffer]
            loads = [s for s in own if isinstance(s, ir.Load)]
            is_large = buffer.is_free or buffer.nbytes >= _MANY_TILES * max(map(_bytes, loads))
            return is_large and all(not moving.isdisjoint(ir.values_read(s)) for s in loads)
    return any(_is_swept(inner, buffer, flow) for block in statement.blocks for inner in block)
