"""What a call takes of each of the chip's memories, op by op."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..tracing.analysis.traffic import Traffic
from ..tracing.ir.errors import Location
from ..tracing.ir.program import Level
from .chips import A2


class Allocation(NamedTuple):
    """A tensor that takes `nbytes`, all its copies together, from op `first` to `last`."""

    name: str
    nbytes: int
    first: int
    last: int
    copies: int = 1
    is_bound: bool = False


class Occupancy(NamedTuple):
    memory: str
    capacity: int
    lines: list[Location]  # One for each op, in order.
    allocations: list[Allocation]
    is_estimate: bool = False

    def levels(self) -> list[int]:
        return levels_of([(a.nbytes, a.first, a.last) for a in self.allocations], len(self.lines))

    @property
    def peak(self) -> int:
        # The declaration checks a run-time size, so no run gets past the capacity.
        most = max(self.levels())
        return min(most, self.capacity) if self.is_bound else most

    @property
    def is_bound(self) -> bool:
        return any(allocation.is_bound for allocation in self.allocations)


def levels_of(lives: Iterable[Sequence[int]], count: int) -> list[int]:
    """The bytes in use at each of `count` ops, given each tensor's bytes, first op and last."""
    changes = [0] * (count + 1)
    for nbytes, first, last in lives:
        changes[first] += nbytes
        changes[last + 1] -= nbytes
    return list(itertools.accumulate(changes[:-1]))


def cut(shape: Sequence[int], tile: Sequence[int]) -> tuple[int, ...]:
    """One tile of a tensor. Sizes pair up from the last axis, and no TileShape cuts nothing."""
    sizes = [*[1] * len(shape), *tile][len(tile) :] if tile else shape
    return tuple(map(min, shape, sizes))


def estimated_occupancy(traffic: Traffic) -> Iterator[Occupancy]:
    """PyPTO's compiler allocates for itself. This is one tile of each live vector operand."""
    operations = [op for op in traffic.operations if not op.is_product]
    loop_ends = {loop: k for k, op in enumerate(operations) for loop in op.target.visits.loops}
    born: dict[Any, list[Any]] = {}
    for access in traffic.accesses:
        born.setdefault(access.window.buffer, access.visits.loops)
    allocations: dict[Any, Allocation] = {}
    for at, operation in enumerate(operations):
        for access in (*operation.sources, operation.target):
            buffer, shape = access.window.buffer, access.window.shape
            tile, where = access.statement.site.tile, access.statement.site.where
            lanes = math.prod(cut(shape, tile))
            name = buffer.name or f"line {where.line}"
            # An argument is fetched for each op; a local tensor outlives loops that it is not of.
            is_argument = buffer.scope.level is Level.GLOBAL
            key = (buffer, at) if is_argument else buffer
            entered = [loop for loop in access.visits.loops if loop not in born[buffer]]
            last = loop_ends.get(entered[0], at) if entered and not is_argument else at
            old = allocations.get(key, Allocation(name, 0, at, at))
            nbytes = max(old.nbytes, lanes * buffer.dtype.itemsize)
            allocations[key] = old._replace(nbytes=nbytes, last=max(old.last, last))
    if operations:
        lines = [operation.target.statement.site.where for operation in operations]
        yield Occupancy("UB", A2.ub, lines, list(allocations.values()), is_estimate=True)
