"""A dry run: all the values of the integers that place and size a Program's accesses.

Only their backward slice runs, and only as much of it as the given arrays decide:

    for i < 3: n = lengths[i]; y[i] = sum(x[i, :n])    runs    for i < 3: n = lengths[i]
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..ir import program as ir
from ..ir.effects import live_into, writes
from ..ir.rewriting import rewritten
from ..ir.scalars import IndexExpr, Value, symbol, values_in
from .integers import Evaluator, is_register, too_large
from .slices import Dependences
from .visits import MAX_VISITS, Taken

# Past this many statements the run is given up, which takes about a second.
MAX_STATEMENTS = 200_000
_PLACING = ir.Load | ir.Store | ir.For | ir.If


class _TooLong(Exception):
    pass


def dry_run(program: ir.Program, data: Mapping[ir.Buffer, np.ndarray]) -> Taken:
    """A Value that is left out may be anything within its bounds."""
    flow, statements = Dependences(program, control=True), list(ir.walk(program.body))
    absent = [buffer for buffer in program.parameters if buffer not in data]
    unknown = flow.forward_slice([*too_large(program), *absent, *program.sizes])
    placing = [
        s.window if isinstance(s, ir.Store) else s for s in statements if isinstance(s, _PLACING)
    ]
    indices = [x for part in placing for x in part.operands if isinstance(x, IndexExpr)]
    ending = [s.index for s in statements if isinstance(s, ir.For) and s.until is not None]
    needed = flow.backward_slice([*indices, *map(symbol, ending)], unknown)

    def sliced(s: Any) -> list[ir.Statement]:
        is_kept = any(s.blocks) if s.blocks else not needed.isdisjoint((*s.defines, *writes((s,))))
        return [s] if is_kept or (isinstance(s, ir.For) and s.until and s.index in needed) else []

    run = _DryRun(data, {*values_in(*indices)})
    try:
        run.block(rewritten(program.body, sliced))
    except _TooLong:
        run.taken.clear()
    return run.taken | _constants(program)


def _constants(program: ir.Program) -> dict[Value, list[int]]:
    """The loads of registers that only ever hold one number, whatever decides when they run."""
    stored: dict[ir.Buffer, set[int | None]] = collections.defaultdict(set)
    for s in ir.walk(program.body):
        if isinstance(s, ir.Store | ir.Declare):
            is_number = isinstance(s, ir.Store) and s.overwrites_buffer and isinstance(s.value, int)
            stored[writes((s,))[0]].add(s.value if is_number else None)  # type: ignore[union-attr, arg-type]
    unset = live_into(program.body, ())
    fixed = {b: n for b, (n, *others) in stored.items() if n is not None and not others}
    loads = (s for s in ir.accesses(program.body) if isinstance(s, ir.Load))
    return {s.result: [fixed[b]] for s in loads if (b := s.window.buffer) in fixed.keys() - unset}


class _DryRun(Evaluator):
    def __init__(self, data: Mapping[ir.Buffer, np.ndarray], wanted: set[Value]) -> None:
        super().__init__(data)
        self.taken: dict[Value, list[int]] = collections.defaultdict(list)
        self._wanted, self._left = wanted, MAX_STATEMENTS
        self._repeating: dict[ir.For, list[Value] | None] = {}

    def block(self, block: ir.Block) -> None:
        self._left -= len(block) + 1
        if self._left < 0:
            raise _TooLong
        for statement in block:
            if isinstance(statement, ir.For):
                self._loop(statement)
            elif isinstance(statement, ir.If):
                self.block(
                    statement.then if self.number(statement.condition) else statement.otherwise
                )
            else:
                self.run(statement)
                for value in self._wanted.intersection(statement.defines):
                    self.taken[value].append(self.values[value])

    def _loop(self, loop: ir.For) -> None:
        if loop not in self._repeating:
            uses_index = any(loop.index in ir.values_read(s) for s in ir.walk(loop.body))
            can_repeat = not uses_index and all(map(is_register, writes(loop.body)))
            self._repeating[loop] = [*ir.defined_in(loop.body)] if can_repeat else None
        count, trips, inner = self.number(loop.count), 0, self._repeating[loop]
        while trips < count and not (loop.until and self.registers.get(loop.until)):
            before, starts = dict(self.registers), {v: len(self.taken[v]) for v in inner or ()}
            self.begin_pass(loop.index, trips)
            self.block(loop.body)
            trips += 1
            if inner is not None and self.registers == before:  # So all later passes are alike.
                for value, start in starts.items():
                    if (last := self.taken[value][start:]) and start <= MAX_VISITS:
                        self.taken[value] += last * min(count - trips, MAX_VISITS // len(last) + 1)
                trips = count
        self.taken[loop.index].append(trips)
