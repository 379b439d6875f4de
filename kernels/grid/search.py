"""What the back ends with a grid share: try each way to make one, until one builds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ...tracing.ir.program import Program
from ...tracing.jaxprs.dtypes import width_for
from ...tracing.replay.replay import trace_program
from ..backend import Target
from ..report import Launch, Unsupported
from .blocks import Tiling
from .grid import Grid
from .loops import grids_of_loops


def grids_of(
    program: Program, target: Target, of_tiling: Callable[[Tiling, Target], Iterable[Grid]]
) -> Iterable[Grid]:
    """Best first. `of_tiling` is the back end's way to cut a Program that has no loops."""
    if program.has_control_flow:
        return grids_of_loops(program, target)
    return of_tiling(Tiling(program), target)


def first_that_builds(grids: Iterable[Grid], launch: Callable[[Grid], Launch]) -> Launch:
    refusals = []
    for grid in grids:
        try:
            return grid.test.before_launch(launch(grid)) if grid.test else launch(grid)
        except Unsupported as refusal:
            if refusal.site is not None:
                raise  # Another grid would meet the same statement.
            refusals.append(refusal)
    raise refusals[0]


def traced(launch: Launch, program: Program) -> Launch:
    """The launch, once its body has been traced, which is when statements are refused."""

    def run(*arrays: Any) -> tuple[Any, ...]:
        with width_for():  # Even if the user has turned x64 on.
            return launch.run(*arrays)

    trace_program(run, program)
    return launch._replace(run=run)
