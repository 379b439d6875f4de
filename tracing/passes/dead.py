"""Drop what no output depends on: statements, and lanes of loads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..ir import scalars
from ..ir.effects import live_before
from ..ir.program import (
    Block,
    Buffer,
    Compute,
    Declare,
    For,
    If,
    Load,
    Mask,
    Role,
    Statement,
    Store,
    Window,
    values_read,
)
from ..ir.scalars import Value
from ..ir.shapes import cdiv
from ..jaxprs.axes import axes_of

# For each Value in use, how many leading lanes of each axis are.
Demand = dict[Value, tuple[int, ...]]


def without_dead_code(block: Block, live_after: Iterable[Buffer]) -> Block:
    return _sweep(block, frozenset(live_after), {})


def _sweep(block: Block, live: frozenset[Buffer], demand: Demand) -> Block:
    kept = []
    for original in reversed(block):
        statement = _trimmed(original, live, demand)
        if statement is not None:
            _add_demands(statement, demand)
            live = live_before(statement, live)
            kept.append(statement)
    return tuple(reversed(kept))


def _trimmed(statement: Statement, live: frozenset[Buffer], demand: Demand) -> Statement | None:
    if statement.defines and not any(value in demand for value in statement.defines):
        return None
    match statement:
        case Load(window=window):
            return _limited(statement, demand[statement.result])
        case Store(window=window):
            limits = _lanes_in_frame(window)
            is_dead = window.buffer not in live or 0 in limits
            return None if is_dead else _limited(statement, limits)
        case Declare():
            return statement if statement.buffer in live else None
        case For() | If():
            live = live_before(statement, live) if isinstance(statement, For) else live
            blocks = [_sweep(block, live, demand) for block in statement.blocks]
            return statement.with_blocks(blocks) if any(blocks) else None
    return statement


def _lanes_in_frame(window: Window) -> list[int]:
    limits = []
    for dim in window.dims:
        room = window.frame[dim.axis] - scalars.bounds(window.offsets[dim.axis])[0]
        is_regular = dim.stride and not window.indices
        limits.append(max(min(cdiv(room, dim.stride), dim.size), 0) if is_regular else dim.size)
    return limits


def _limited(move: Load | Store, limits: Iterable[int]) -> Statement:
    window = move.window
    pairs = zip(window.dims, limits, strict=True)
    dims = [d if n >= d.size else d._replace(valid=scalars.minimum(d.valid, n)) for d, n in pairs]
    is_same = all(new is old for new, old in zip(dims, window.dims, strict=True))
    return move if is_same else replace(move, window=replace(window, dims=tuple(dims)))


def _add_demands(statement: Statement, demand: Demand) -> None:
    partial: list[tuple[object, Iterable[int]]] = []
    if isinstance(statement, Store):
        partial = [(statement.value, [scalars.bounds(n)[1] for n in statement.window.valid])]
    elif isinstance(statement, Mask):
        partial = [(statement.source, demand[statement.result])]
    elif isinstance(statement, Compute) and len(statement.results) == 1:
        (result,), wanted = statement.results, demand[statement.results[0]]
        if statement.role is Role.PREFIX:
            partial = [(statement.args[0], wanted)]
        elif wanted != result.shape:
            axes = axes_of(statement.jaxpr)
            lanes = {a: n for a, n in zip(axes.outputs[0], wanted, strict=True) if a in axes.free}
            inputs = zip(statement.args, axes.inputs, strict=True)
            partial = [(x, [lanes.get(a, axes.sizes[a]) for a in labels]) for x, labels in inputs]
    values = list(values_read(statement))
    for operand, extents in partial:
        if isinstance(operand, Value):
            values.remove(operand)
            _demand(demand, operand, extents)
    for value in values:
        _demand(demand, value, value.shape)


def _demand(demand: Demand, value: Value, extents: Iterable[int]) -> None:
    axes = zip(extents, demand.get(value, (0,) * len(value.shape)), value.shape, strict=True)
    demand[value] = tuple(min(max(new, old), size) for new, old, size in axes)
