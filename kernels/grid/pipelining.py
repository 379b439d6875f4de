"""Software pipelining: a load becomes an async copy, which starts one iteration early.

for i: f(x[i])    becomes    start(x[0]); for i: (a = wait(x[i]); start(x[i + 1]); f(a))
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from ...tracing.analysis.hoisting import needed_for
from ...tracing.ir import scalars
from ...tracing.ir.effects import writes
from ...tracing.ir.program import Block, For, If, Load, Program, Statement, Window
from ...tracing.ir.rewriting import repeated
from ...tracing.ir.scalars import Index, Value


@dataclass(frozen=True, eq=False)
class Slots(Statement):
    """Room on the chip for `count` copies of a window: to the end of the block, if it is one."""

    window: Window
    count: int


@dataclass(frozen=True, eq=False, kw_only=True)
class CopyStart(Load):
    """Start to copy the window into a slot. It defines nothing."""

    slots: Slots
    slot: Index = 0

    @property
    def defines(self) -> tuple[Value, ...]:
        return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class CopyWait(Load):
    """Wait for the copy. The result is good until the slot is filled again."""

    slots: Slots
    slot: Index = 0


def with_async_copies(program: Program, chosen: Collection[Value], pipelined: bool) -> Program:
    """The Program with a CopyStart and a CopyWait for each load whose result is chosen."""

    def is_chosen(statement: Statement) -> bool:
        return type(statement) is Load and statement.result in chosen

    def rewrite(block: Block) -> Block:
        rewritten: list[Statement] = []
        for statement in block:
            if pipelined and isinstance(statement, For) and statement.until is None:
                *before, statement = _pipelined(statement, list(filter(is_chosen, statement.body)))
                rewritten += before
            if isinstance(statement, Load) and is_chosen(statement):
                slots = Slots(statement.site, statement.window, 1)
                rewritten += [
                    slots,
                    _as(CopyStart, statement, slots),
                    _as(CopyWait, statement, slots),
                ]
            else:
                rewritten.append(statement.with_blocks(list(map(rewrite, statement.blocks))))
        return tuple(rewritten)

    return replace(program, body=rewrite(program.body))


def _as(kind: type[CopyStart | CopyWait], load: Load, slots: Slots, slot: Index = 0) -> Load:
    return kind(load.site, load.result, load.window, slots=slots, slot=slot)


def _pipelined(loop: For, loads: list) -> Block:
    """Only a load whose place is known a trip early, from memory that the loop leaves alone."""
    changed, site, trip = set(writes(loop.body)), loop.site, scalars.symbol(loop.index)
    loads = [
        load
        for load in loads
        if load.window.buffer not in changed
        and not load.window.indices
        and needed_for(loop.body, load.window.operands, changed) is not None
    ]
    if not loads or scalars.bounds(loop.count)[1] < 2:
        return (loop,)
    places = [operand for load in loads for operand in load.window.operands]
    needed = needed_for(loop.body, places, changed) or ()
    slots = {load: Slots(site, load.window, 2) for load in loads}

    def started(index: Index) -> If:
        starts = (_as(CopyStart, load, slots[load], index % 2) for load in loads)
        block = repeated((*needed, *starts), {loop.index: index})
        return If(site, scalars.less(index, loop.count), block)

    waits = (_as(CopyWait, load, slots[load], trip % 2) for load in loads)
    rest = (statement for statement in loop.body if statement not in (*needed, *loads))
    body = (*needed, *waits, started(trip + 1), *rest)
    return (*slots.values(), started(0), replace(loop, body=body))
