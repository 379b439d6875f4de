"""A run-time dependence test (inspector and executor), for independence that rests on data.

Where `independence.py` finds no proof, each iteration gets one range of places that holds all
that it touches of a buffer. A few integers give the range, so a call can sort the ranges, and
share out the loop if no two meet:

    for i: y[starts[i] : starts[i + 1]] = ...    has the range    (starts[i], starts[i + 1])
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import writes
from ..ir.scalars import Index, Value
from .extremes import Extremes
from .hoisting import can_run_early, needed_for
from .independence import Obstacle, footprints


class AccessRange(NamedTuple):
    """The places from `first` up to `stop`. Both are 0 if the iteration touches none."""

    first: Index
    stop: Index


class DependenceTest(NamedTuple):
    """`statements`, taken from the loop's body, define what one iteration's ranges mention."""

    statements: ir.Block
    ranges: Mapping[ir.Buffer, AccessRange]

    @property
    def condition(self) -> str:
        names = " and ".join(f"`{b.name}`" if b.name else "a tensor" for b in self.ranges)
        return f"if a test at run time finds that its iterations touch different parts of {names}"


def are_disjoint(firsts: Any, stops: Any) -> Any:
    """Whether no two ranges along the last axis meet.

    Disjoint ranges have the same order by start as by stop, so the ends can be sorted separately.
    """
    firsts, stops = (lax.sort(ends, is_stable=False) for ends in (firsts, stops))
    return jnp.all(stops[..., :-1] <= firsts[..., 1:])


def dependence_test_of(loop: ir.For, live: frozenset[ir.Buffer]) -> DependenceTest | None:
    """What makes the iterations independent if it holds; None if no test could tell.

    `live` is as for `footprints`.
    """
    doubted: list[ir.Buffer] = []
    while isinstance(boxes := footprints(loop, live.difference(doubted)), Obstacle):
        if boxes.buffer is None:
            return None
        doubted.append(boxes.buffer)
    declared = (s.buffer for s in ir.walk(loop.body) if isinstance(s, ir.Declare))
    if not doubted or any(b.is_summed for b in boxes.values()) or set(doubted) & set(declared):
        return None
    changing, varying = set(writes(loop.body)), ir.defined_in(loop.body)
    early, own = [], {loop.index}
    for statement in ir.walk(loop.body):
        if can_run_early(statement, changing) and varying.isdisjoint(ir.values_read(statement)):
            early.append(statement)
            varying.difference_update(statement.defines)
            if not own.isdisjoint(ir.values_read(statement)):
                own.update(statement.defines)
    counts = {s.index: s.count for s in ir.walk(loop.body) if isinstance(s, ir.For)}
    extremes, ranges = Extremes(varying, counts), {}
    for buffer in doubted:
        touched = _range_of(list(_touches(loop.body, buffer, ())), extremes, loop.index, own)
        if touched is None:
            return None
        ranges[buffer] = touched
    ends = [end for touched in ranges.values() for end in touched]
    return DependenceTest(needed_for(tuple(early), ends, changing) or (), ranges)


class _Touch(NamedTuple):
    """An access, which happens only if all of `amounts` are positive."""

    window: ir.Window
    amounts: tuple[Index, ...]


def _touches(block: ir.Block, buffer: ir.Buffer, amounts: tuple[Index, ...]) -> Iterator[_Touch]:
    for statement in block:
        if isinstance(statement, ir.Load | ir.Store) and statement.window.buffer is buffer:
            yield _Touch(statement.window, (*amounts, *statement.window.valid))
        elif isinstance(statement, ir.For):
            yield from _touches(statement.body, buffer, (*amounts, statement.count))
        elif isinstance(statement, ir.If):
            holds = scalars.nonzero(statement.condition)
            yield from _touches(statement.then, buffer, (*amounts, holds))
            yield from _touches(statement.otherwise, buffer, (*amounts, 1 - holds))


def _reach(window: ir.Window, axis: int, extremes: Extremes) -> tuple[Index, Index]:
    if window.indices and window.indices[axis] is not None:
        return 0, window.frame[axis]
    return extremes.least(window.offsets[axis]), extremes.greatest(window.last(axis) + 1)


def _range_of(
    touches: Sequence[_Touch], extremes: Extremes, index: Value, own: set[Value]
) -> AccessRange | None:
    """Places are numbered along those axes of the frame where the iterations differ."""
    frame = touches[0].window.frame
    if any(window.frame != frame for window, _ in touches):
        return None
    axes = range(len(frame))
    boxes = [[_reach(window, axis, extremes) for axis in axes] for window, _ in touches]
    moving = [a for a in axes if any(own & set(scalars.values_in(box[a][0])) for box in boxes)]
    if not any(_rests_on_data(box[axis][0], index, own) for box in boxes for axis in moving):
        return None
    firsts, stops, places = [], [], _numbered([n - 1 for n in frame], frame, moving) + 1
    for box, (_, amounts) in zip(boxes, touches, strict=True):
        lows = [scalars.clamp(low, 0, n) for (low, _), n in zip(box, frame, strict=True)]
        highs = [scalars.clamp(high, 0, n) for (_, high), n in zip(box, frame, strict=True)]
        sizes = (*map(extremes.greatest, amounts), *(highs[a] - lows[a] for a in moving))
        happens = scalars.less(0, functools.reduce(scalars.minimum, sizes))
        first, last = (_numbered(at, frame, moving) for at in (lows, [n - 1 for n in highs]))
        firsts.append(scalars.select(happens, first, places))
        stops.append(scalars.select(happens, last + 1, 0))
    stop = scalars.clamp(functools.reduce(scalars.maximum, stops), 0, places)
    return AccessRange(scalars.clamp(functools.reduce(scalars.minimum, firsts), 0, stop), stop)


def _rests_on_data(start: Index, index: Value, own: set[Value]) -> bool:
    """Whether `start` is not affine in the index. An affine one is for `footprints` to decide."""
    form = scalars.affine_in(start, index)
    return form is None or not own.isdisjoint(scalars.values_in(form[1]))


def _numbered(place: Sequence[Index], frame: Sequence[Index], axes: Sequence[int]) -> Index:
    number: Index = 0
    for axis in axes:
        number = number * frame[axis] + place[axis]
    return number
