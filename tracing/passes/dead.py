"""Dead code elimination, of statements and also of the lanes of a load that nothing uses.

a = x[0:128]; y[0:5] = a[0:5]    loads only 5 valid lanes, which may lie in one earlier store
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..analysis.slices import Live, Slicer
from ..ir import program as ir
from ..ir import scalars
from ..ir.scalars import Value
from ..ir.shapes import cdiv
from ..jaxprs.axes import axes_of

# For each Value in use, how many leading lanes of each axis are.
Demand = dict[Value, tuple[int, ...]]


def without_dead_code(block: ir.Block, live_after: Iterable[ir.Buffer]) -> ir.Block:
    return _LaneSlicer().block(block, frozenset(live_after))[0]


class _LaneSlicer(Slicer):
    def __init__(self) -> None:
        super().__init__()
        self._lanes: Demand = {}

    def _keep(self, statement: ir.Statement) -> None:
        super()._keep(statement)
        _add_demands(statement, self._lanes)

    def _statement(self, statement: ir.Statement, live: Live) -> tuple[ir.Statement | None, Live]:
        if isinstance(statement, ir.Load) and statement.result in self._lanes:
            statement = _limited(statement, self._lanes[statement.result])
        elif isinstance(statement, ir.Store):
            if 0 in (limits := _lanes_in_frame(statement.window)):
                return None, live
            statement = _limited(statement, limits)
        return super()._statement(statement, live)


def _lanes_in_frame(window: ir.Window) -> list[int]:
    limits = []
    for dim in window.dims:
        length, at = window.frame[dim.axis], window.offsets[dim.axis]
        room = scalars.bounds(length)[1] - scalars.bounds(at)[0]
        is_regular = dim.stride and not window.indices
        limits.append(max(min(cdiv(room, dim.stride), dim.size), 0) if is_regular else dim.size)
    return limits


def _limited(move: ir.Load | ir.Store, limits: Iterable[int]) -> ir.Statement:
    window = move.window
    pairs = zip(window.dims, limits, strict=True)
    dims = [d if n >= d.size else d._replace(valid=scalars.minimum(d.valid, n)) for d, n in pairs]
    is_same = all(new is old for new, old in zip(dims, window.dims, strict=True))
    return move if is_same else replace(move, window=replace(window, dims=tuple(dims)))


def _add_demands(statement: ir.Statement, demand: Demand) -> None:
    partial: list[tuple[object, Iterable[int]]] = []
    if isinstance(statement, ir.Store):
        partial = [(statement.value, [scalars.bounds(n)[1] for n in statement.window.valid])]
    elif isinstance(statement, ir.Mask):
        partial = [(statement.source, demand[statement.result])]
    elif isinstance(statement, ir.Compute) and len(statement.results) == 1:
        (result,), wanted = statement.results, demand[statement.results[0]]
        if statement.role is ir.Role.PREFIX:
            partial = [(statement.args[0], wanted)]
        elif wanted != result.shape:
            axes = axes_of(statement.jaxpr)
            lanes = {a: n for a, n in zip(axes.outputs[0], wanted, strict=True) if a in axes.free}
            inputs = zip(statement.args, axes.inputs, strict=True)
            partial = [(x, [lanes.get(a, axes.sizes[a]) for a in labels]) for x, labels in inputs]
    values = list(ir.values_read(statement))
    for operand, extents in partial:
        if isinstance(operand, Value):
            values.remove(operand)
            _demand(demand, operand, extents)
    for value in values:
        _demand(demand, value, value.shape)


def _demand(demand: Demand, value: Value, extents: Iterable[int]) -> None:
    axes = zip(extents, demand.get(value, (0,) * len(value.shape)), value.shape, strict=True)
    demand[value] = tuple(min(max(new, old), size) for new, old, size in axes)
