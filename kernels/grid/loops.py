"""Turn a nest of independent loops into a grid.

A loop of fixed length becomes an axis of the grid. On GPU, any other becomes a grid-stride loop:

    for i < n: f(i)    on 4 steps is    for k < (n - step + 3) // 4: f(step + 4 * k)
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

import numpy as np

from ...tracing.analysis.independence import Obstacle, footprints
from ...tracing.analysis.runtime_dependence import dependence_test_of
from ...tracing.analysis.slices import Live
from ...tracing.ir import scalars
from ...tracing.ir.effects import live_into, reads, with_liveness, writes
from ...tracing.ir.program import Block, For, Load, Program, Window
from ...tracing.ir.rewriting import substituted
from ...tracing.ir.scalars import Index, Value
from ...tracing.passes.private import with_private_scratch
from ..backend import Target
from .grid import Grid
from .runtime_dependence import grid_test_of, scalar_buffer

# This many blocks for each of a GPU's multiprocessors keep its memory busy.
STEPS_PER_CORE = 8
# A loop this short may stay on the host, and launch kernels on each trip.
MOST_HOST_TRIPS = 64

_FIXED = "independent loops are the grid"
_SHARED = "the steps share out the trips of an independent loop, however many it has at run time"


def busy_steps(target: Target) -> int:
    return STEPS_PER_CORE * target.accelerator.cores


def grids_of_loops(program: Program, target: Target) -> list[Grid]:
    """The ways to turn a nest of outer loops into a grid, the one with most loops first."""
    # On GPU, steps may share a block of an array, if they share no element.
    by_element = target.platform == "gpu"
    grids = [Grid(program, reason="the loops run in order inside one step", is_proven=True)]
    operands = frozenset(grids[0].operands)
    while loop := _last_loop(grids[-1].program.body, operands):
        outer = grids[-1]
        is_apart = by_element and outer.is_proven
        is_proven = is_apart and _is_independent(loop, operands)
        is_open = is_apart and not (is_proven and isinstance(loop.count, int))
        if is_open and (shared := _shared_out(outer, loop, is_proven, busy_steps(target))):
            grids.append(shared)
            break
        if not isinstance(loop.count, int) or loop.count < 1:
            break
        index = Value((), np.int32, (0, loop.count - 1), loop.index.name)
        body = substituted(loop.body, {loop.index: scalars.symbol(index)})
        step = replace(program, body=(*outer.program.body[:-1], *body))
        indices = outer.indices + (index,) * (loop.count > 1)
        grids.append(Grid(step, indices, reason=_FIXED, is_proven=is_proven))
    return grids[::-1]


def _last_loop(block: Block, operands: Live) -> For | None:
    """The loop that ends a block, if each of its trips could be a step that starts afresh."""
    if not block or not isinstance(loop := block[-1], For) or loop.until is not None:
        return None
    before, loop = block[:-1], with_private_scratch(loop, operands)
    changed = set(writes(loop.body))
    # Each step repeats what comes before the loop. So that must write no operand, and read none
    # that the loop writes; and the loop must carry no scratch.
    if changed & live_into(loop.body, ()) - operands or operands.intersection(writes(before)):
        return None
    return None if operands & reads(before) & changed else loop


def _shared_out(outer: Grid, loop: For, is_proven: bool, busy: int) -> Grid | None:
    """A grid whose steps share out a loop's trips, which are proved or tested to be independent."""
    program, operands = outer.program, frozenset(outer.operands)
    before, reason, test, may_share = program.body[:-1], _SHARED, None, cast(Index, 1)
    if not is_proven:
        dependence = dependence_test_of(loop, operands | live_into(loop.body, ()))
        test = dependence and grid_test_of(program, outer.indices, before, loop, dependence)
        if not dependence or not test:
            return None
        passed, buffer = Value((), np.int32, (0, 1)), scalar_buffer("independent")
        before = (Load(loop.site, passed, Window.whole(buffer)), *before)
        program = replace(program, parameters=(*program.parameters, buffer))
        reason = f"the steps share out the loop at {loop.site.where} {dependence.condition}"
        reason, may_share = f"{reason}; if not, they leave it to one", scalars.symbol(passed)
    shared, indices = _among_steps(loop, operands, busy // math.prod(outer.shape), may_share)
    step = replace(program, body=(*before, shared))
    grid = Grid(step, outer.indices + indices, (), reason, True, test)
    return grid if indices else None


def _among_steps(
    loop: For, operands: Live, room: int, may_share: Index
) -> tuple[For, tuple[Value, ...]]:
    """One step's trips of a loop, and of the independent loops that end it; and the new indices.

    Unless `may_share` holds, the first step takes them all, in order.
    """
    steps = max(min(scalars.upper_bound(loop.count), room), 1)
    body, indices = loop.body, cast(tuple[Value, ...], ())
    inner = _last_loop(body, operands) if room >= 2 * steps else None
    if inner and _is_independent(inner, operands):
        inner, indices = _among_steps(inner, operands, room // steps, may_share)
        body = (*body[:-1], inner)
    if steps == 1:
        return replace(loop, body=body), indices
    step = Value((), np.int32, (0, steps - 1), loop.index.name)
    first, total = scalars.symbol(step), scalars.clamp(loop.count, 0, scalars.INT32_MAX)
    alone = scalars.select(scalars.equal(first, 0), total, 0)
    count = scalars.select(may_share, (total - first - 1) // steps + 1, alone)
    index = Value((), np.int32, (0, max(scalars.bounds(count)[1] - 1, 0)))
    trip = scalars.symbol(index)
    trip = scalars.select(may_share, first + trip * steps, trip)
    # The minimum changes no trip, and keeps the bounds that the loop's own index had.
    body = substituted(body, {loop.index: scalars.minimum(trip, loop.index.hi)})
    return For(loop.site, index, count, body), (step, *indices)


def _is_independent(loop: For, live_after: Live) -> bool:
    boxes = footprints(loop, live_after | live_into(loop.body, ()))
    return not isinstance(boxes, Obstacle) and not any(box.is_summed for box in boxes.values())


def stays_on_host(loop: For) -> bool:
    return loop.until is None and scalars.bounds(loop.count)[1] <= MOST_HOST_TRIPS


def most_steps(block: Block, live_after: Live, target: Target) -> int:
    """The widest grid that a loop could have, if it had a kernel to itself."""
    widest = 1
    for statement, live in with_liveness(block, live_after):
        inside = max((most_steps(inner, live, target) for inner in statement.blocks), default=1)
        if not isinstance(statement, For) or stays_on_host(statement):
            widest = max(widest, inside)
        if isinstance(statement, For):
            after = live_into(block[block.index(statement) + 1 :], live_after)
            loop = with_private_scratch(statement, after)
            shared = after | live_into(loop.body, ())
            if _is_independent(loop, after) or dependence_test_of(loop, shared):
                nested = inside if isinstance(loop.body[-1], For) else 1
                trips = scalars.upper_bound(loop.count) * nested
                widest = max(widest, min(trips, busy_steps(target)))
    return widest
