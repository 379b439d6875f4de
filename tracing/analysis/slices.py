"""Program slicing: what some results depend on, and what depends on them.

`Slicer` follows the order of statements, and gives a block. `Dependences` ignores the order, and
gives the Values and buffers. The backward slice of `y` drops the second statement:

    a = x[0:8]; t[0:8] = a * 2; y[0:8] = a + 1
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from ..ir import program as ir
from ..ir.effects import live_before, live_into, writes
from ..ir.scalars import Index, Value, values_in

Holder = Value | ir.Buffer
Live = frozenset[ir.Buffer]


def backward_slice(
    block: ir.Block, live_after: Iterable[ir.Buffer], values: Iterable[Value] = ()
) -> ir.Block:
    """The statements that print, or that these buffers and Values depend on."""
    return Slicer(values).block(block, frozenset(live_after))[0]


class Slicer:
    """Give it blocks in the reverse of the order in which they run."""

    def __init__(self, values: Iterable[Value] = ()) -> None:
        self._demanded = set(values)

    def block(self, block: ir.Block, live: Live) -> tuple[ir.Block, Live]:
        """What stays, and the buffers whose contents matter before it."""
        kept = []
        for original in reversed(block):
            statement, live = self._statement(original, live)
            if statement is not None:
                self._keep(statement)
                kept.append(statement)
        return tuple(reversed(kept)), live

    def _keep(self, statement: ir.Statement) -> None:
        self._demanded.difference_update(statement.defines)
        self._demanded.update(ir.values_read(statement))

    def _statement(self, statement: ir.Statement, live: Live) -> tuple[ir.Statement | None, Live]:
        match statement:
            case ir.For():
                return self._loop(statement, live)
            case ir.If():
                arms, lives = zip(*(self.block(b, live) for b in statement.blocks), strict=True)
                return statement.with_blocks(arms) if any(arms) else None, lives[0] | lives[1]
            case ir.Store(window=ir.Window(buffer=buffer)) | ir.Declare(buffer=buffer):
                is_needed = buffer in live
            case ir.Load() | ir.Compute() | ir.Mask() | ir.Expect():
                is_needed = not self._demanded.isdisjoint(statement.defines)
            case _:
                is_needed = True
        return (statement, live_before(statement, live)) if is_needed else (None, live)

    def _loop(self, loop: ir.For, live: Live) -> tuple[ir.For | None, Live]:
        loop = replace(loop, body=self.block(loop.body, live_before(loop, live))[0])
        return (loop, live_before(loop, live)) if loop.body else (None, live)


class Dependences:
    """With `control`, what a loop or branch makes also depends on whether and how often it runs."""

    def __init__(self, program: ir.Program, control: bool = False) -> None:
        self._inputs: dict[Holder, list[Holder]] = defaultdict(list)
        self._users: dict[Holder, list[Holder]] = defaultdict(list)
        # For each loop, what one iteration leaves for the next.
        self.carried: dict[ir.For, set[ir.Buffer]] = {}
        for statement in ir.walk(program.body):
            inputs: list[Holder] = [*ir.values_read(statement)]
            made: Iterable[Holder] = statement.defines
            if isinstance(statement, ir.Load):
                inputs.append(statement.window.buffer)
            elif isinstance(statement, ir.Store):
                made = [statement.window.buffer]
            elif isinstance(statement, ir.For):
                made = self.carried[statement] = {*writes(statement.body)} & live_into(
                    statement.body, ()
                )
                inputs = [statement.index]
            self._link(inputs, made)
            if control and statement.blocks:
                flags = filter(None, [getattr(statement, "until", None)])
                made = [*ir.defined_in((statement,)), *writes((statement,))]
                self._link([*ir.values_read(statement), *flags], made)

    def _link(self, inputs: list[Holder], made: Iterable[Holder]) -> None:
        for holder in made:
            self._inputs[holder] += inputs
            for each in inputs:
                self._users[each].append(holder)

    def backward_slice(self, indices: Iterable[Index], stop: Iterable[Holder] = ()) -> set[Holder]:
        """All that the indices may depend on, short of `stop`."""
        return closure(values_in(*indices), self._inputs, set(stop))

    def forward_slice(self, holders: Iterable[Holder]) -> set[Holder]:
        """These, and all that may depend on them."""
        return closure(holders, self._users)


def closure(
    start: Iterable[Holder], edges: Mapping[Holder, Iterable[Holder]], stop: Container[Holder] = ()
) -> set[Holder]:
    """All that `edges` lead to from `start`, short of `stop`."""
    found: set[Holder] = set()
    pending = list(start)
    while pending:
        if (holder := pending.pop()) not in found and holder not in stop:
            found.add(holder)
            pending += edges.get(holder, ())
    return found
