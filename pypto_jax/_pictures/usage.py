"""What a call uses of the chip, in either language: its traffic, and each memory step by step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._ascend.chips import ITEMSIZE, MEMORIES
from .._lang.rules import UB_BYTES
from ..tik import _tree as tree
from ..tik._kernel import TikKernel
from ..tik._record.builder import end_of
from ..tracing.analysis.traffic import Traffic, traffic_of
from ..tracing.ir.errors import Location
from ..tracing.ir.program import Declare, Level, Program, walk
from .display import Subject


class Tenant(NamedTuple):
    """A tensor that takes `nbytes`, all its copies together, from step `first` to `last`."""

    name: str
    nbytes: int
    first: int
    last: int
    copies: int = 1
    is_bound: bool = False


class Occupancy(NamedTuple):
    memory: str
    capacity: int
    steps: list[Location]
    tenants: list[Tenant]
    is_estimate: bool = False

    def levels(self) -> list[int]:
        """The bytes in use at each step."""
        changes = [0] * (len(self.steps) + 1)
        for tenant in self.tenants:
            changes[tenant.first] += tenant.nbytes
            changes[tenant.last + 1] -= tenant.nbytes
        for step in range(1, len(changes)):
            changes[step] += changes[step - 1]
        return changes[:-1]

    @property
    def peak(self) -> int:
        # The declaration checks a run-time size, so no run gets past the capacity.
        most = max(self.levels())
        return min(most, self.capacity) if self.is_bound else most

    @property
    def is_bound(self) -> bool:
        return any(tenant.is_bound for tenant in self.tenants)


def traffic_in(subject: Subject) -> Traffic:
    kernel = subject.kernel
    # A TIK kernel's own copies and conversions are recorded at its BuildCCE.
    skipped = kernel._where if isinstance(kernel, TikKernel) else None
    return traffic_of(subject.compiled.program, kernel._has_exact_windows, skipped)


def occupancy_of(subject: Subject, traffic: Traffic) -> list[Occupancy]:
    if isinstance(subject.kernel, TikKernel):
        return list(_declared(subject.kernel._as_written, subject.compiled.program))
    return list(_estimated(traffic))


def _declared(body: tree.Nodes, program: Program) -> Iterator[Occupancy]:
    """A TIK tensor holds its space from its declaration to the end of its scope."""
    nodes = [n for n in tree.walk(body) if isinstance(n, tree.Declare | tree.Call)]
    nodes = [n for n in nodes if isinstance(n, tree.Call) or n.storage.memory.size_key]
    # For tensors whose shapes vary: the most that a declaration on each line can take.
    elaborated: dict[Location, int] = {}
    for statement in walk(program.body):
        if isinstance(statement, Declare):
            where = statement.site.where
            elaborated[where] = max(elaborated.get(where, 0), statement.buffer.nbytes)

    first = {n.storage: k for k, n in enumerate(nodes) if isinstance(n, tree.Declare)}
    # A scope lasts at least until the last mention of a tensor that was declared inside it.
    ends: dict[Any, int] = {}
    for step, node in enumerate(nodes):
        for state in tree.mentioned(node):
            if isinstance(state, tree.Storage):
                ends.update(dict.fromkeys(state.scopes, step))
    for memory in MEMORIES.values():
        storages, tenants = [storage for storage in first if storage.memory is memory], []
        for storage in storages:
            fixed = storage.max_bytes or (storage.size or 0) * ITEMSIZE[storage.dtype]
            size = end_of(storage, fixed or elaborated.get(storage.where, 0))
            span, copies = (first[storage], ends[storage.lifetime]), storage.copies
            tenants.append(Tenant(storage.name, size * copies, *span, copies, not fixed))
        if storages:
            yield Occupancy(memory.label, storages[0].capacity, [n.where for n in nodes], tenants)


def _estimated(traffic: Traffic) -> Iterator[Occupancy]:
    """PyPTO's compiler allocates for itself. This is one tile of each live vector operand."""
    operations = [op for op in traffic.operations if not op.is_product]
    loop_ends = {loop: k for k, op in enumerate(operations) for loop in op.target.visits.loops}
    born: dict[Any, list[Any]] = {}
    for access in traffic.accesses:
        born.setdefault(access.window.buffer, access.visits.loops)
    tenants: dict[Any, Tenant] = {}
    for step, operation in enumerate(operations):
        for access in (*operation.sources, operation.target):
            buffer, shape = access.window.buffer, access.window.shape
            tile, where = access.statement.site.tile, access.statement.site.where
            lanes = math.prod(map(min, tile, shape) if len(tile) == len(shape) else shape)
            name = buffer.name or f"line {where.line}"
            # An argument is fetched for each op; a local tensor outlives loops that it is not of.
            is_argument = buffer.scope.level is Level.GLOBAL
            key = (buffer, step) if is_argument else buffer
            entered = [loop for loop in access.visits.loops if loop not in born[buffer]]
            last = loop_ends.get(entered[0], step) if entered and not is_argument else step
            old = tenants.get(key, Tenant(name, 0, step, step))
            nbytes = max(old.nbytes, lanes * buffer.dtype.itemsize)
            tenants[key] = old._replace(nbytes=nbytes, last=max(old.last, last))
    if operations:
        steps = [operation.target.statement.site.where for operation in operations]
        yield Occupancy("UB", UB_BYTES, steps, list(tenants.values()), is_estimate=True)
