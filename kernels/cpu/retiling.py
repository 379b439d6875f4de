"""Loop interchange and collapsing, where tiles chosen for the chip would read memory in pieces.

A CPU streams fastest along whole rows. These rewrites need no fixed size, so code for free sizes
gets them too. Element-wise work goes a row at a time:

    for c: y[0:32, c:c+256] = f(x[0:32, c:c+256])
        becomes    for r < 32: for c: y[r, c:c+256] = f(x[r, c:c+256])

and products get larger tiles (`coarsening`).
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any, cast

from jax import lax

from ...tracing.analysis.slices import Live
from ...tracing.ir import scalars
from ...tracing.ir.effects import live_into, writes
from ...tracing.ir.program import (
    Block,
    Compute,
    For,
    Load,
    Mask,
    Statement,
    Store,
    Window,
    accesses,
    defined_in,
    equations_in,
)
from ...tracing.jaxprs.compat import callee
from ...tracing.jaxprs.kinds import ELEMENTWISE, RESHAPES
from ...tracing.passes.dead import without_dead_code
from ...tracing.passes.rows import counter
from ...tracing.passes.widen import CannotWiden, Widener, slice_along, stored_axes
from ..processor import Processor
from . import amx
from .coarsening import coarsened, collapsed
from .graph import window_part

# In a shorter row of a tile, finding the addresses would take longer than the work.
_SHORTEST_ROW = 128


def retiled(block: Block, live: Live, processor: Processor) -> Block:
    """`live` is what may be read after the block."""
    rewritten: list[Statement] = []
    for statement in reversed(block):
        before, new = live_into((statement,), live), cast(Block, ())
        if isinstance(statement, For):
            new = collapsed(statement, live, amx.dtypes_of(processor)) or _by_rows(statement)
        if not new:
            inner = [retiled(body, live | before, processor) for body in statement.blocks]
            statement = statement.with_blocks(inner)
            new = (coarsened(statement, live) if isinstance(statement, For) else statement,)
        rewritten += reversed(new)
        live = before
    return tuple(reversed(rewritten))


def _by_rows(loop: For) -> Block:
    """An element-wise loop that loads only the lanes that it stores, and goes along rows."""
    stores = [s for s in loop.body if isinstance(s, Store)]
    if loop.until or not stores or not _is_elementwise(loop.body, stores[0].window):
        return ()
    tile = stores[0].window

    def narrowed(statement: Statement) -> Statement:
        if not isinstance(statement, Load) or statement.result.shape != tile.shape:
            return statement
        pairs = zip(statement.window.dims, tile.valid, strict=True)
        dims = tuple(dim._replace(valid=scalars.minimum(dim.valid, n)) for dim, n in pairs)
        return replace(statement, window=replace(statement.window, dims=dims), used=())

    loop = replace(loop, body=tuple(map(narrowed, loop.body)))
    *others, along = tile.dims
    axis = max((k for k, dim in enumerate(others) if dim.size > 1), default=None)
    if axis is None or along.size < _SHORTEST_ROW or not _can_interchange(loop, axis):
        return (loop,)
    with contextlib.suppress(CannotWiden):
        return _interchanged(loop, stores, axis)
    return (loop,)


def _is_elementwise(body: Block, tile: Window) -> bool:
    """Whether each lane of each store needs only the same lane of the tiles that are loaded."""
    if not tile.dims or not all(isinstance(s, Load | Compute | Mask | Store) for s in body):
        return False
    stored = [s.window for s in body if isinstance(s, Store)]

    def keeps_lanes(eqn: Any) -> bool:
        if eqn.primitive.name in RESHAPES:
            return eqn.invars[0].aval.size < math.prod(tile.shape)
        return eqn.primitive.name in ELEMENTWISE

    return (
        all((window.shape, window.valid) == (tile.shape, tile.valid) for window in stored)
        and not any(access.window.indices for access in accesses(body))
        and defined_in(body).isdisjoint(scalars.values_in(*tile.valid))
        and all(callee(eqn) or keeps_lanes(eqn) for eqn in equations_in(body))
    )


def _can_interchange(loop: For, axis: int) -> bool:
    """Each buffer that is written must be reached only through one tile, which moves along rows."""
    own = defined_in(loop.body)
    for window in (s.window for s in loop.body if isinstance(s, Store)):
        down, along = window.dims[axis], window.dims[-1]
        same = (s.window for s in accesses(loop.body) if s.window.buffer is window.buffer)
        forms = [scalars.affine_in(at, loop.index) for at in window.offsets]
        slopes = [along.size * (k == along.axis) for k in range(len(forms))]
        if (
            any(other != window for other in same)
            or [form and form[0] for form in forms] != slopes
            or len({dim.axis for dim in window.dims}) < len(window.dims)
            or (down.stride, along.stride) != (1, 1)
            or loop.index in scalars.values_in(down.valid)
            or not own.isdisjoint(scalars.values_in(*window.offsets))
        ):
            return False
    return True


def _interchanged(loop: For, stores: list[Store], axis: int) -> Block:
    down = stores[0].window.dims[axis]
    index, widener = counter(down.size), Widener(1)
    row, widener.at = scalars.symbol(index), loop.site
    definitions = {value: statement for statement in loop.body for value in statement.defines}
    roots = [root for store in stores for root in stored_axes(store, axis)]
    needed = slice_along(roots, lambda value_axis: definitions.get(value_axis[0]))
    for value, k in (value_axis for value_axis, source in needed.items() if source is None):
        widener.widened[value, k] = widener.compute("row", _row_of, value, row, axis=k)
    before, widener.statements = widener.statements, []

    def one_row(window: Window, k: int) -> Window:
        part = window_part(window, k, row, 1)
        return widener.window(part, k) if window.valid[k] == down.valid else part

    for statement in loop.body:
        if isinstance(statement, Store):
            widener.widen_store(statement, axis, one_row(statement.window, axis))
            continue
        widener.emit(statement)  # For the users that have no rows. Most turn out to be dead.
        widener.widen_needed(statement, needed, one_row, lambda n: scalars.clamp(n - row, 0, 1))
    written = writes(loop.body)
    body = without_dead_code(tuple(widener.statements), written)
    if any(s.window.buffer in written and s.window.shape[axis] > 1 for s in accesses(body)):
        raise CannotWiden
    return (For(loop.site, index, down.valid, (*before, replace(loop, body=body))),)


def _row_of(x: Any, row: Any, axis: int) -> Any:
    return lax.dynamic_slice_in_dim(x, row, 1, axis)
