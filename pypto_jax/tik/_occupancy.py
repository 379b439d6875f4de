"""What a TIK kernel's tensors take of each memory, step by step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._ascend.chips import ITEMSIZE, MEMORIES
from .._ascend.occupancy import Allocation, Occupancy
from ..tracing.ir.errors import Location
from ..tracing.ir.program import Declare, Program, walk
from . import _tree as tree
from ._record.builder import end_of


def declared_occupancy(body: tree.Commands, program: Program) -> Iterator[Occupancy]:
    """A TIK tensor holds its space from its declaration to the end of its scope."""
    nodes = [n for n in tree.walk(body) if isinstance(n, tree.Allocate | tree.InstructionCall)]
    nodes = [n for n in nodes if isinstance(n, tree.InstructionCall) or n.storage.memory.size_key]
    # For tensors whose shapes vary: the most that a declaration on each line can take.
    elaborated: dict[Location, int] = {}
    for statement in walk(program.body):
        if isinstance(statement, Declare):
            where = statement.site.where
            elaborated[where] = max(elaborated.get(where, 0), statement.buffer.nbytes)

    first = {n.storage: k for k, n in enumerate(nodes) if isinstance(n, tree.Allocate)}
    # A scope lasts at least until the last mention of a tensor that was declared inside it.
    ends: dict[Any, int] = {}
    for step, node in enumerate(nodes):
        for state in tree.mentioned(node):
            if isinstance(state, tree.TensorStorage):
                ends.update(dict.fromkeys(state.scopes, step))
    for memory in MEMORIES.values():
        storages, allocations = [storage for storage in first if storage.memory is memory], []
        for storage in storages:
            fixed = storage.max_bytes or (storage.size or 0) * ITEMSIZE[storage.dtype]
            size = end_of(storage, fixed or elaborated.get(storage.where, 0))
            span, copies = (first[storage], ends[storage.lifetime]), storage.copies
            allocations.append(Allocation(storage.name, size * copies, *span, copies, not fixed))
        if storages:
            yield Occupancy(
                memory.label, storages[0].capacity, [n.where for n in nodes], allocations
            )
