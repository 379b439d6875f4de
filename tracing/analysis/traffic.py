"""What a Program does as written: the bytes that it moves between scopes, and its arithmetic."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import jaxprs_in_params

from ..ir import program as ir
from ..ir.errors import Location
from ..jaxprs.compat import equations
from ..jaxprs.kinds import MOVES
from .dry_run import dry_run
from .origins import Origins
from .visits import ONE, Count, Interval, Visits, follow

# Scopes that model something other than a memory of the chip.
_NOT_MEMORY = frozenset({"saved", "flags"})


class Access(NamedTuple):
    statement: ir.Load | ir.Store
    visits: Visits
    # Whether lanes outside the tensor are moved too, or the language lets tiles overhang.
    is_exact: bool

    @property
    def window(self) -> ir.Window:
        return self.statement.window

    def extents(self) -> list[Interval]:
        """For each of the window's dims, the lanes in use."""
        statement = self.statement
        counts = statement.lanes_used if isinstance(statement, ir.Load) else self.window.valid
        return [
            self.visits.range(count).map(lambda end, size=size: np.clip(end, 0, size))
            for count, size in zip(counts, self.window.shape, strict=True)
        ]

    def boxed(self) -> tuple[list[Interval], list[Interval]]:
        """The offsets and the extents, without the lanes that overhang the frame."""
        window, extents = self.window, self.extents()
        offsets = [self.visits.range(at) for at in window.offsets]
        for k, (_, axis, stride, _) in enumerate(window.dims):
            is_plain = stride == 1 and [dim.axis for dim in window.dims].count(axis) == 1
            if is_plain and not (self.is_exact or window.indices or window.is_inside(axis)):
                at, extent = offsets[axis], extents[k]
                offsets[axis] = at.map(lambda end: np.maximum(end, 0))
                room = offsets[axis].scaled(-1).map(np.add, Interval.of(window.frame[axis]))
                inside = extent.map(lambda n, at: n + np.minimum(at, 0), at)
                extents[k] = inside.map(lambda n, room: np.maximum(np.minimum(n, room), 0), room)
        return offsets, extents

    def lanes(self) -> Interval:
        lanes = ONE
        for extent in self.boxed()[1]:
            lanes = lanes.map(np.multiply, extent)
        mask = self.statement.mask if isinstance(self.statement, ir.Store) else None
        size = math.prod(self.window.shape)
        if isinstance(mask, np.ndarray) and np.all(lanes.lo == size):
            return Interval.of(float(np.count_nonzero(mask) * (size // mask.size)))
        return lanes if mask is None else Interval(0.0, lanes.hi)

    def nbytes(self) -> Count:
        return self.visits.total(self.lanes()).times(self.window.buffer.dtype.itemsize)


class CountedOp(NamedTuple):
    """One op of the user's. `amount` is multiply-adds for a product, and otherwise elements."""

    name: str
    is_product: bool
    amount: Count
    sources: list[Access]
    target: Access


def _counts() -> Any:
    return field(default_factory=lambda: defaultdict(Count))


@dataclass
class Traffic:
    accesses: list[Access] = field(default_factory=list)
    operations: list[CountedOp] = field(default_factory=list)
    # In bytes, by the names of the two scopes.
    moved: dict[tuple[str, str], Count] = _counts()
    moved_at: dict[Location, Count] = _counts()
    iterations_at: dict[Location, Count] = _counts()


def traffic_of(
    program: ir.Program,
    exact_windows: bool,
    skipped: Location | None = None,
    data: Mapping[ir.Buffer, np.ndarray] | None = None,
) -> Traffic:
    """`skipped` is a line at which the front end recorded statements of its own.

    `data` has those arguments whose values are known. What the others decide is a bound.
    """
    traffic = Traffic()
    origins = Origins(ir.walk(program.body))
    loads: dict[ir.Statement, Access] = {}
    charged: set[ir.Statement] = set()
    counted: set[ir.Statement] = set()
    iterations: dict[ir.For, Count] = {}
    # What lies between GM and the arithmetic, when the program names no scope for it.
    staging = (ir.REGISTER if exact_windows else ir.TEMPORARY).name

    def charge(access: Access, source: str, target: str) -> None:
        if access.statement not in charged and not {source, target} & _NOT_MEMORY:
            charged.add(access.statement)
            size, where = access.nbytes(), access.statement.site.where
            traffic.moved[source, target] = traffic.moved[source, target].plus(size)
            traffic.moved_at[where] = traffic.moved_at[where].plus(size)

    for statement, visits in follow(program.body, dry_run(program, data or {})):
        if visits.loop is not None and statement is visits.loop.body[0]:
            iterations[visits.loop] = visits.total()
            for outer in visits.loops[:-1]:
                if outer.site.where == visits.loop.site.where:
                    iterations.pop(outer, None)
        if not isinstance(statement, ir.Load | ir.Store) or statement.site.where == skipped:
            continue
        access, scope = Access(statement, visits, exact_windows), statement.window.buffer.scope
        if scope.level is not ir.Level.SCALAR:
            traffic.accesses.append(access)
        if isinstance(statement, ir.Load):
            loads[statement] = access
            continue
        made = origins.of(statement.value)
        sources = [loads[s] for s in made.loads if s in loads]
        sources = [s for s in sources if s.window.buffer.scope.level is not ir.Level.SCALAR]
        on_chip = staging if scope.level is ir.Level.GLOBAL else scope.name
        for source in sources:
            origin = source.window.buffer.scope
            if origin.level is ir.Level.GLOBAL:
                charge(source, origin.name, on_chip)
            elif scope.level is ir.Level.GLOBAL:
                charge(access, origin.name, scope.name)
            elif origin != scope and origin != ir.TEMPORARY:
                charge(source, origin.name, scope.name)
        if scope.level is ir.Level.GLOBAL:
            charge(access, staging, scope.name)
        working = list(filter(is_arithmetic, made.computes))
        # An op with two results is counted at the first.
        parts = {*working, *(source.statement for source in sources)}
        if working and scope.level is not ir.Level.SCALAR and not parts & counted:
            counted |= parts
            traffic.operations.append(_operation(working, sources, access))
    for access in loads.values():
        if access.window.buffer.scope.level is ir.Level.GLOBAL:
            charge(access, access.window.buffer.scope.name, ir.REGISTER.name)
    for loop, count in iterations.items():
        traffic.iterations_at[loop.site.where] = traffic.iterations_at[loop.site.where].plus(count)
    return traffic


def is_arithmetic(compute: ir.Compute) -> bool:
    eqns = equations(compute.jaxpr.jaxpr)
    names = {eqn.primitive.name for eqn in eqns if not list(jaxprs_in_params(eqn.params))}
    is_ours = ir.has_role(compute, ir.Role.MERGE, ir.Role.TABLE, ir.Role.SCALAR)
    return not is_ours and not names <= {*MOVES, "bitcast_convert_type"}


def multiply_adds(compute: ir.Compute) -> int:
    """Those of its matrix products and convolutions, padding included."""
    return sum(map(_multiply_adds, equations(compute.jaxpr.jaxpr)))


def _multiply_adds(equation: Any) -> int:
    if equation.primitive.name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    elif equation.primitive.name == "conv_general_dilated":
        weight = equation.invars[1].aval.shape
        depth = math.prod(
            weight[axis] for axis in equation.params["dimension_numbers"].rhs_spec[1:]
        )
    else:
        return 0
    return depth * equation.outvars[0].aval.size


def _operation(working: list[ir.Compute], sources: list[Access], target: Access) -> CountedOp:
    products = {c: multiply_adds(c) for c in working}
    nearby = [source for source in sources if source.visits is target.visits]
    if any(products.values()):
        most = float(sum(products.values()))
        is_full = all(source.window.valid == source.window.shape for source in sources)
        amount = target.visits.total(Interval.of(most) if is_full else Interval(0.0, most))
        return CountedOp(max(working, key=products.__getitem__).name, True, amount, sources, target)
    lanes = target.lanes().map(
        lambda *ends: np.max(np.broadcast_arrays(*ends), axis=0), *(s.lanes() for s in nearby)
    )
    return CountedOp(working[0].name, False, target.visits.total(lanes), sources, target)
