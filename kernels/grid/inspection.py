"""Test a loop's claims before its kernel starts, for all of its iterations at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...tracing.analysis.claims import Claims, are_disjoint
from ...tracing.analysis.hoisting import needed_for
from ...tracing.ir import scalars
from ...tracing.ir.effects import writes
from ...tracing.ir.program import REGISTER, Block, Buffer, For, Load, Program, Store, Window
from ...tracing.ir.scalars import Value
from ...tracing.ir.verify import free_values
from ...tracing.jaxprs.dtypes import width_for
from ...tracing.replay.replay import dtypes_in, replay
from ..report import Launch
from .registers import I32

MOST_TESTED = 2**22


@dataclass(frozen=True)
class Inspection:
    """`claims` maps a kernel's parameters and `indices` to the two ends of each claim.

    The last index is the tested loop's. The kernel's last parameter takes the verdict.
    """

    claims: Program
    indices: tuple[Value, ...]

    def verdict(self, *arrays: Any) -> Any:
        def of_trip(*trip: Any) -> Any:
            return jnp.stack(replay(self.claims, differentiable=True)(*arrays, *trip))

        shape = tuple(index.hi + 1 for index in self.indices)
        with width_for(*dtypes_in(self.claims)):
            trips = jnp.indices(shape, I32).reshape(len(shape), -1)
            ends = jax.vmap(of_trip, out_axes=1)(*trips).reshape(-1, 2, *shape)
            return are_disjoint(ends[:, 0], ends[:, 1]).astype(I32)

    def ahead_of(self, launch: Launch) -> Launch:
        return launch._replace(run=lambda *arrays: launch.run(*arrays, self.verdict(*arrays)))


def inspection_of(
    program: Program, outer: Sequence[Value], before: Block, loop: For, claims: Claims
) -> Inspection | None:
    """None if the claims need more than the `outer` indices and what the kernel leaves alone."""
    is_run = scalars.less(scalars.symbol(loop.index), loop.count)
    ends = [scalars.select(is_run, end, 0) for claim in claims.runs.values() for end in claim]
    needed = needed_for((*before, *claims.statements), ends, set(writes(program.body)))
    if needed is None or not all(map(scalars.fits_int32, ends)):
        return None
    outputs = tuple(scalar_buffer() for _ in ends)
    stores = (Store(loop.site, Window.whole(b), end) for b, end in zip(outputs, ends, strict=True))
    body = (*needed, *stores)
    indices = (*(index for index in outer if index in free_values(body)), loop.index)
    if np.prod([index.hi + 1.0 for index in indices]) > MOST_TESTED:
        return None
    given = {index: scalar_buffer() for index in indices}
    loads = (Load(loop.site, index, Window.whole(buffer)) for index, buffer in given.items())
    parameters = (*program.parameters, *given.values())
    part = replace(program, parameters=parameters, body=(*loads, *body), outputs=outputs)
    return Inspection(part, indices)


def scalar_buffer(name: str = "") -> Buffer:
    return Buffer(name, (), I32, REGISTER)
