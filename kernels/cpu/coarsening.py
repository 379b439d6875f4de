"""Larger tiles for products, where those chosen for the chip would read a weight again and again.

The loops over a large matrix's tiles collapse into one product, and a loop over a few rows at a
time takes several trips at once:

    for r: for c: y[r:r+16, c:c+256] = x[r:r+16] @ w[:, c:c+256]
        becomes    for r: y[r:r+64] = x[r:r+64] @ w
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...tracing.analysis.slices import Live
from ...tracing.ir import program as ir
from ...tracing.ir import scalars
from ...tracing.ir.effects import reads, writes
from ...tracing.ir.scalars import Index, Value
from ...tracing.ir.shapes import replaced
from ...tracing.passes.dead import without_dead_code
from ...tracing.passes.optimise import optimise
from ...tracing.passes.rows import counter
from ...tracing.passes.widen import CannotWiden, Widener, slice_along, stored_axes
from .packing import BLOCK_ROWS, INNER_ROWS
from .streaming import FEW_ROWS, LARGE_MATRIX

# Packing a smaller matrix once more costs less than the larger tiles around it would.
_WORTH_MORE_ROWS = LARGE_MATRIX // 4


def _primitives(statement: ir.Statement) -> set[str]:
    eqns = () if statement.blocks else ir.equations_in((statement,))
    return {eqn.primitive.name for eqn in eqns}


def _products(block: ir.Block) -> list[Any]:
    return [s for s in ir.walk(block) if "dot_general" in _primitives(s) and len(s.operands) > 1]


def collapsed(loop: ir.For, live: Live, packed_whole: Collection[Any]) -> ir.Block:
    """Loop-free code, if the loop multiplies by one tile of a large matrix after another.

    A matrix unit packs all of a matrix of its dtypes at once, so those stay in tiles.
    """
    products = _products(loop.body) if isinstance(loop.count, int) else ()
    if not products:
        return ()
    tiles: set[Value] = set()
    for statement in ir.walk(loop.body):
        if "reduce_max" in _primitives(statement):  # A running softmax never collapses.
            return ()
        sources = set(ir.values_read(statement))
        if isinstance(statement, ir.Load) and loop.index in sources:
            buffer = statement.window.buffer
            tiles.update(statement.defines * (not buffer.is_free and buffer.size >= LARGE_MATRIX))
        elif sources & tiles:
            tiles.update(statement.defines)
    for product in products:
        right, shape = product.args[1], product.results[0].shape
        is_few = math.prod(shape[:-1]) <= FEW_ROWS
        if not (isinstance(right, Value) and right in tiles):
            return ()
        if not is_few and (len(shape) > 2 or right.dtype in packed_whole):
            return ()
    written = writes(loop.body)
    outputs = tuple(buffer for buffer in written if buffer in live)
    part = ir.Program("", (*reads(loop.body), *written), (loop,), outputs)
    part = optimise(part, frozenset({"forward", "collapse"})).tiled
    return () if part.has_control_flow else part.body


def coarsened(loop: ir.For, live: Live) -> ir.For:
    """The loop with taller tiles, if all of it works row by row. `live` is read after it."""
    if loop.until or not all(
        isinstance(s, ir.Load | ir.Compute | ir.Mask | ir.Store | ir.Declare) for s in loop.body
    ):
        return loop
    for product in _products(loop.body):
        shape, right = product.results[0].shape, product.args[1]
        is_large = isinstance(right, Value) and math.prod(right.shape) >= _WORTH_MORE_ROWS
        if is_large and len(shape) == 2:
            most = INNER_ROWS if shape[0] <= INNER_ROWS else BLOCK_ROWS
            factor = min(most // max(shape[0], 1), scalars.bounds(loop.count)[1])
            try:
                return _Coarsening(loop, live, shape[0], factor).run() if factor > 1 else loop
            except CannotWiden:
                break
    return loop


class _Coarsening:
    def __init__(self, loop: ir.For, live: Live, rows: int, factor: int) -> None:
        self._loop, self._rows, self._widener = loop, rows, Widener(rows * factor)
        self._count = scalars.ceildiv(loop.count, factor)
        self._index = counter(self._count)
        self._top = scalars.symbol(self._index) * (rows * factor)
        declared = (s.buffer for s in loop.body if isinstance(s, ir.Declare))
        self._own = {
            buffer: replace(buffer, shape=(rows * factor, *buffer.shape[1:]))
            for buffer in declared
            if buffer not in live and buffer.shape[:1] == (rows,) and not buffer.is_free
        }

    def run(self) -> ir.For:
        loop, widener = self._loop, self._widener
        self._require_independence()
        axes = {s: self._row_axis(s.window) for s in loop.body if isinstance(s, ir.Store)}
        definitions = {value: statement for statement in loop.body for value in statement.defines}
        roots = [root for store, axis in axes.items() for root in stored_axes(store, axis)]
        needed = slice_along(roots, lambda value_axis: definitions.get(value_axis[0]))
        if any(s is None or value.shape[k] != self._rows for (value, k), s in needed.items()):
            raise CannotWiden
        for statement in loop.body:
            widener.at = statement.site
            if isinstance(statement, ir.Store):
                axis = axes[statement]
                widener.widen_store(statement, axis, self._window(statement.window, axis))
            elif isinstance(statement, ir.Declare):
                widener.emit(replace(statement, buffer=self._own[statement.buffer]))
            else:
                widener.emit(statement)  # For the users that have no rows. Most are dead.
            widener.widen_needed(statement, needed, self._window, self._valid)
        body = without_dead_code(tuple(widener.statements), writes(loop.body))
        if any(loop.index in ir.values_read(s) for s in body) or self._own.keys() & reads(body):
            raise CannotWiden
        return ir.For(loop.site, self._index, self._count, body)

    def _require_independence(self) -> None:
        """What is written is declared anew in each trip, or reached through a single tile."""
        body = self._loop.body
        for buffer in writes(body):
            users = [s for s in body if buffer in (*reads((s,)), *writes((s,)))]
            if buffer in self._own and isinstance(users[0], ir.Declare):
                continue
            windows = [s.window for s in ir.accesses(tuple(users))]
            tiles = {(w.frame, w.offsets, tuple(dim[:3] for dim in w.dims)) for w in windows}
            if buffer in self._own or len(windows) < len(users) or len(tiles) > 1:
                raise CannotWiden

    def _row_axis(self, window: ir.Window) -> int:
        """The dim whose lanes the next trip continues; in the loop's own buffers, the first."""
        forms = [scalars.affine_in(at, self._loop.index) for at in window.offsets]
        axes = [dim.axis for dim in window.dims]
        for k, dim in enumerate(window.dims):
            if window.buffer in self._own:
                fits = dim.axis == 0 == window.offsets[0] and window.frame == window.buffer.shape
            else:
                slopes = [self._rows * (axis == dim.axis) for axis in range(len(forms))]
                fits = [form and form[0] for form in forms] == slopes
            is_plain = (dim.size, dim.stride, axes.count(dim.axis)) == (self._rows, 1, 1)
            if fits and is_plain and not window.indices:
                return k
        raise CannotWiden

    def _window(self, window: ir.Window, axis: int) -> ir.Window:
        if self._row_axis(window) != axis:
            raise CannotWiden
        dim = window.dims[axis]
        window = self._widener.window(window, axis, self._valid(dim.valid))
        if own := self._own.get(window.buffer):
            return replace(window, buffer=own, frame=own.shape)
        first = scalars.substitute(window.offsets[dim.axis], {self._loop.index: 0})
        return replace(window, offsets=replaced(window.offsets, dim.axis, first + self._top))

    def _valid(self, valid: Index) -> Index:
        end = scalars.minimum(self._loop.count * self._rows, self._end(valid))
        return scalars.clamp(end - self._top, 0, self._widener.size)

    def _end(self, valid: Index) -> Index:
        """The row before which all trips' rows are valid, and from which on none is."""
        end, atom = valid + scalars.symbol(self._loop.index) * self._rows, scalars.as_atom(valid)
        if self._loop.index not in scalars.values_in(end):
            return end
        if scalars.proves_le(self._rows, valid):
            return self._loop.count * self._rows
        if isinstance(atom, scalars.Apply) and atom.op == "min":
            return scalars.minimum(*map(self._end, atom.args))
        if isinstance(atom, scalars.Apply) and atom.op == "max" and 0 in atom.args:
            return self._end(sum(atom.args))
        raise CannotWiden
