"""Run a loop's dependence test in XLA, for all iterations at once, before its kernel starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...tracing.analysis.hoisting import needed_for
from ...tracing.analysis.runtime_dependence import DependenceTest, are_disjoint
from ...tracing.ir import scalars
from ...tracing.ir.effects import writes
from ...tracing.ir.program import (
    REGISTER,
    Block,
    Buffer,
    For,
    Load,
    Program,
    Store,
    Window,
    values_read,
)
from ...tracing.ir.scalars import Value
from ...tracing.jaxprs.dtypes import width_for
from ...tracing.replay.replay import dtypes_in, replay
from ..report import Launch
from .registers import I32

MOST_TESTED = 2**22


@dataclass(frozen=True)
class GridTest:
    """`ranges` maps a kernel's parameters and `indices` to the two ends of each AccessRange.

    The last index is the tested loop's. The kernel's last parameter takes the result.
    """

    ranges: Program
    indices: tuple[Value, ...]

    def passes(self, *arrays: Any) -> Any:
        def of_trip(*trip: Any) -> Any:
            return jnp.stack(replay(self.ranges, differentiable=True)(*arrays, *trip))

        shape = tuple(index.hi + 1 for index in self.indices)
        with width_for(*dtypes_in(self.ranges)):
            trips = jnp.indices(shape, I32).reshape(len(shape), -1)
            ends = jax.vmap(of_trip, out_axes=1)(*trips).reshape(-1, 2, *shape)
            return are_disjoint(ends[:, 0], ends[:, 1]).astype(I32)

    def before_launch(self, launch: Launch) -> Launch:
        return launch._replace(run=lambda *arrays: launch.run(*arrays, self.passes(*arrays)))


def grid_test_of(
    program: Program, outer: Sequence[Value], before: Block, loop: For, dependence: DependenceTest
) -> GridTest | None:
    """None if the ranges need more than the `outer` indices and what the kernel leaves alone."""
    is_run = scalars.less(scalars.symbol(loop.index), loop.count)
    ends = [scalars.select(is_run, end, 0) for own in dependence.ranges.values() for end in own]
    needed = needed_for((*before, *dependence.statements), ends, set(writes(program.body)))
    if needed is None or not all(map(scalars.fits_int32, ends)):
        return None
    outputs = tuple(scalar_buffer() for _ in ends)
    stores = (Store(loop.site, Window.whole(b), end) for b, end in zip(outputs, ends, strict=True))
    body = (*needed, *stores)
    read = {value for statement in body for value in values_read(statement)}
    indices = (*(index for index in outer if index in read), loop.index)
    if np.prod([index.hi + 1.0 for index in indices]) > MOST_TESTED:
        return None
    given = {index: scalar_buffer() for index in indices}
    loads = (Load(loop.site, index, Window.whole(buffer)) for index, buffer in given.items())
    parameters = (*program.parameters, *given.values())
    part = replace(program, parameters=parameters, body=(*loads, *body), outputs=outputs)
    return GridTest(part, indices)


def scalar_buffer(name: str = "") -> Buffer:
    return Buffer(name, (), I32, REGISTER)
