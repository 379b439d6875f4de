"""Turn a nest of independent loops into a grid."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...tracing.analysis.independence import Obstacle, footprints
from ...tracing.ir import scalars
from ...tracing.ir.effects import live_into, reads, with_liveness, writes
from ...tracing.ir.program import Block, For, Program
from ...tracing.ir.scalars import Value
from ...tracing.passes.optimise import Live
from ...tracing.passes.private import with_private_scratch
from ..backend import Target
from .grid import Grid, substituted

# This many blocks for each of a GPU's multiprocessors keep its memory busy.
STEPS_PER_CORE = 8
# A loop this short may stay on the host, and launch kernels on each trip.
MOST_HOST_TRIPS = 64

_SHARED = "the steps share out the trips of an independent loop, however many it has at run time"


def busy_steps(target: Target) -> int:
    return STEPS_PER_CORE * target.accelerator.cores


def grids_of_loops(program: Program, target: Target) -> list[Grid]:
    """The ways to turn a nest of outer loops into a grid, the one with most loops first."""
    # On GPU, steps may share a block of an array, if they share no element.
    by_element = target.platform == "gpu"
    grids = [Grid(program, reason="the loops run in order inside one step", is_proven=True)]
    operands = frozenset(grids[0].operands)
    while grids[-1].program.body:
        outer = grids[-1]
        before, loop = outer.program.body[:-1], outer.program.body[-1]
        if not isinstance(loop, For) or loop.until is not None:
            break
        loop = with_private_scratch(loop, operands)
        carried = set(writes(loop.body)) & live_into(loop.body, ())
        # What comes before the loop is repeated in each step, so it must leave no trace.
        if carried - operands or operands.intersection(writes(before)):
            break
        is_proven = by_element and outer.is_proven and _is_independent(loop, operands)
        is_proven = is_proven and not operands & reads(before) & set(writes(loop.body))
        is_fixed = isinstance(loop.count, int)
        count = scalars.upper_bound(loop.count)
        count = count if is_fixed else min(count, busy_steps(target) // math.prod(outer.shape))
        if count < 1 or not (is_fixed or is_proven):
            break
        index = Value((), np.int32, (0, count - 1), loop.index.name)
        if is_fixed:
            body = substituted(loop.body, {loop.index: scalars.symbol(index)})
        else:
            body = (_every_nth(loop, index),)
        reason = "independent loops are the grid" if is_fixed else _SHARED
        step = replace(program, body=(*before, *body))
        indices = outer.indices + (index,) * (count > 1)
        grids.append(Grid(step, indices, reason=reason, is_proven=is_proven))
        if not is_fixed:
            break
    return grids[::-1]


def _every_nth(loop: For, first: Value) -> For:
    """The trips from `first` on, as far apart as `first` has values."""
    apart, total = first.hi + 1, scalars.clamp(loop.count, 0, scalars.INT32_MAX)
    count = (total - scalars.symbol(first) - 1) // apart + 1
    index = Value((), np.int32, (0, max(scalars.bounds(count)[1] - 1, 0)))
    # The minimum changes no trip, and keeps the bounds that the loop's own index had.
    trip = scalars.minimum(scalars.symbol(first) + scalars.symbol(index) * apart, loop.index.hi)
    return For(loop.site, index, count, substituted(loop.body, {loop.index: trip}))


def _is_independent(loop: For, live_after: Live) -> bool:
    boxes = footprints(loop, live_after | live_into(loop.body, ()))
    return not isinstance(boxes, Obstacle) and not any(box.is_summed for box in boxes.values())


def stays_on_host(loop: For) -> bool:
    return loop.until is None and scalars.bounds(loop.count)[1] <= MOST_HOST_TRIPS


def most_steps(block: Block, live_after: Live, target: Target) -> int:
    """The widest grid that a loop could have, if it had a kernel to itself."""
    widest = 1
    for statement, live in with_liveness(block, live_after):
        if not isinstance(statement, For) or stays_on_host(statement):
            widest = max([widest, *(most_steps(inner, live, target) for inner in statement.blocks)])
        if isinstance(statement, For):
            after = live_into(block[block.index(statement) + 1 :], live_after)
            if _is_independent(with_private_scratch(statement, after), after):
                widest = max(widest, min(scalars.upper_bound(statement.count), busy_steps(target)))
    return widest
