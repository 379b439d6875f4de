"""What a Program's integers depend on, whatever the order of its statements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..ir.effects import live_into, writes
from ..ir.program import Buffer, For, Load, Program, Store, values_read, walk
from ..ir.scalars import Index, Value, values_in

Holder = Value | Buffer


class Dependences:
    def __init__(self, program: Program) -> None:
        self._inputs: dict[Holder, list[Holder]] = defaultdict(list)
        self._users: dict[Holder, list[Holder]] = defaultdict(list)
        # For each loop, what one iteration leaves for the next.
        self.carried: dict[For, set[Buffer]] = {}
        for statement in walk(program.body):
            inputs: list[Holder] = [*values_read(statement)]
            made: Iterable[Holder] = statement.defines
            if isinstance(statement, Load):
                inputs.append(statement.window.buffer)
            elif isinstance(statement, Store):
                made = [statement.window.buffer]
            elif isinstance(statement, For):
                made = self.carried[statement] = {*writes(statement.body)} & live_into(
                    statement.body, ()
                )
                inputs = [statement.index]
            for holder in made:
                self._inputs[holder] += inputs
                for each in inputs:
                    self._users[each].append(holder)

    def backward_slice(self, indices: Iterable[Index], stop: Iterable[Holder] = ()) -> set[Holder]:
        """All that the indices may depend on, short of `stop`."""
        return _closure(values_in(*indices), self._inputs, set(stop))

    def forward_slice(self, holders: Iterable[Holder]) -> set[Holder]:
        """These, and all that may depend on them."""
        return _closure(holders, self._users, set())


def _closure(
    start: Iterable[Holder], edges: Mapping[Holder, list[Holder]], stop: set[Holder]
) -> set[Holder]:
    found: set[Holder] = set()
    pending = list(start)
    while pending:
        if (holder := pending.pop()) not in found and holder not in stop:
            found.add(holder)
            pending += edges.get(holder, ())
    return found
