"""A TPU has no load by a tensor of indices, so a gather of rows becomes a loop of copies."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...tracing.ir import scalars
from ...tracing.ir.program import TEMPORARY, Block, Buffer, Dim, For, Load, Program, Window
from ...tracing.ir.rewriting import rewritten
from ...tracing.ir.scalars import Value
from ...tracing.ir.shapes import replaced
from ...tracing.passes.builder import BlockBuilder
from ..grid.registers import I32


def with_row_loops(program: Program) -> Program:
    def change(statement: Any) -> Block:
        is_gather = isinstance(statement, Load) and statement.window.indices
        return _row_by_row(statement) if is_gather else (statement,)

    return replace(program, body=rewritten(program.body, change))


def _row_by_row(load: Load) -> Block:
    window, site = load.window, load.site
    (axis, indices), *others = ((a, x) for a, x in enumerate(window.indices) if x is not None)
    along = max(range(len(window.dims)), key=indices.shape.__getitem__)
    count, row_shape = indices.shape[along], replaced(window.shape, along, 1)
    is_by_rows = math.prod(indices.shape) == count == window.shape[along]
    is_by_rows &= count == 1 or window.dims[along].stride == 0
    # A copy for each single element would be far slower than XLA's gather.
    if others or not is_by_rows or math.prod(row_shape) == 1:
        return (load,)
    tile = Window.whole(Buffer("rows", window.shape, window.buffer.dtype, TEMPORARY))
    trip, body = Value((), I32, (0, count - 1)), BlockBuilder(site)
    place = body.compute("gather", _entry, indices, scalars.symbol(trip), along=along)
    offsets, dims = list(window.offsets), list(window.dims)
    offsets[axis] += scalars.symbol(place)
    dims[along] = Dim(1, axis, 1, 1)
    row = body.load(Window(window.buffer, window.frame, tuple(offsets), tuple(dims)))
    rows = body.compute(
        "gather", _with_row, body.load(tile), row, scalars.symbol(trip), along=along
    )
    body.store(tile, rows)
    return For(site, trip, count, tuple(body.statements)), Load(site, load.result, tile)


def _entry(indices: Array, k: Array, along: int) -> Array:
    is_wanted = lax.broadcasted_iota(I32, indices.shape, along) == k
    return jnp.where(is_wanted, indices.astype(I32), I32.type(0)).sum(dtype=I32)


def _with_row(rows: Array, row: Array, k: Array, along: int) -> Array:
    return jnp.where(lax.broadcasted_iota(I32, rows.shape, along) == k, row, rows)
