"""Which buffers a block reads and writes, and which of them outlive it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .program import Block, Buffer, Declare, For, Load, Statement, Store, walk


def writes(block: Block) -> list[Buffer]:
    """The buffers that a block may change, in a repeatable order."""
    found = (s.buffer if isinstance(s, Declare) else s.window.buffer for s in _writers(block))
    return list(dict.fromkeys(found))


def _writers(block: Block) -> Iterator[Declare | Store]:
    return (statement for statement in walk(block) if isinstance(statement, Declare | Store))


def reads(block: Block) -> set[Buffer]:
    """The buffers that a block may load from, or test to end a loop."""
    loaded = {s.window.buffer for s in walk(block) if isinstance(s, Load)}
    return loaded | {s.until for s in walk(block) if isinstance(s, For) and s.until is not None}


def replaced_by(statement: Statement) -> Buffer | None:
    """The buffer, if any, whose old contents this statement certainly discards."""
    if isinstance(statement, Declare):
        return statement.buffer
    if isinstance(statement, Store) and statement.overwrites_buffer:
        return statement.window.buffer
    return None


def live_before(statement: Statement, live: frozenset[Buffer]) -> frozenset[Buffer]:
    """The buffers whose contents matter before a statement, given those that do after it."""
    if isinstance(statement, Load):
        return live | {statement.window.buffer}
    if isinstance(statement, For):
        tested = () if statement.until is None else (statement.until,)
        return live | live_into(statement.body, ()) | frozenset(tested)
    if statement.blocks:
        return frozenset().union(*(live_into(block, live) for block in statement.blocks))
    replaced = replaced_by(statement)
    return live - {replaced} if replaced in live else live


def live_into(block: Block, live_after: Iterable[Buffer]) -> frozenset[Buffer]:
    live = frozenset(live_after)
    for statement in reversed(block):
        live = live_before(statement, live)
    return live


def with_liveness(
    block: Block, live_after: Iterable[Buffer]
) -> list[tuple[Statement, frozenset[Buffer]]]:
    """Each statement, with the buffers that are live at its end.

    For a loop that is the end of any iteration, so it includes what the next one reads.
    """
    live, pairs = frozenset(live_after), []
    for statement in reversed(block):
        before = live_before(statement, live)
        pairs.append((statement, before if isinstance(statement, For) else live))
        live = before
    return pairs[::-1]
