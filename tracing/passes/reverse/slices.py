"""The part of a block that some buffers and Values depend on.

Unlike `dead.py`, this drops a sum that only feeds itself, and a store to a tile that no later
iteration comes back to. A backward pass is full of both.
"""

from __future__ import annotations

from dataclasses import replace

from ...analysis.independence import Obstacle, footprints
from ...ir.effects import live_before, writes
from ...ir.program import Block, Buffer, Declare, For, If, Statement, Store, values_read
from ...ir.scalars import Value

Live = frozenset[Buffer]


def has_own_tiles(loop: For, buffer: Buffer) -> bool:
    """Whether no two iterations touch the same element of a buffer that the loop writes."""
    boxes = footprints(replace(loop, until=None), frozenset([buffer]))
    return not isinstance(boxes, Obstacle) and not boxes[buffer].is_summed


def needed(block: Block, live_after: Live) -> Block:
    return Slicer().block(block, live_after)[0]


class Slicer:
    """Give it blocks in the reverse of the order in which they run."""

    def __init__(self) -> None:
        self._demanded: set[Value] = set()
        # What each loop is known to carry, so that a nest does not start afresh at each level.
        self._carried: dict[For, Live] = {}
        self._apart: dict[For, Live] = {}

    def block(self, block: Block, live: Live) -> tuple[Block, Live]:
        """What stays, and the buffers whose contents matter before it."""
        kept = []
        for original in reversed(block):
            statement, live = self._statement(original, live)
            if statement is not None:
                self._demanded.difference_update(statement.defines)
                self._demanded.update(values_read(statement))
                kept.append(statement)
        return tuple(reversed(kept)), live

    def _statement(self, statement: Statement, live: Live) -> tuple[Statement | None, Live]:
        match statement:
            case For():
                return self._loop(statement, live)
            case If():
                arms, lives = zip(*(self.block(b, live) for b in statement.blocks), strict=True)
                return statement.with_blocks(arms) if any(arms) else None, lives[0] | lives[1]
            case Store(window=window):
                is_needed = window.buffer in live
            case Declare(buffer=buffer):
                is_needed = buffer in live
            case _:
                is_needed = not self._demanded.isdisjoint(statement.defines)
        return (statement, live_before(statement, live)) if is_needed else (None, live)

    def _loop(self, loop: For, live: Live) -> tuple[For | None, Live]:
        written = frozenset(writes(loop.body))
        if written.isdisjoint(live):
            return None, live
        live |= {loop.until} if loop.until else frozenset()
        while True:
            carried, apart = (
                known.get(loop, frozenset()) for known in (self._carried, self._apart)
            )
            body, before = self.block(loop.body, live | carried)
            new = (before & written) - live - carried - apart
            own = {buffer for buffer in new if has_own_tiles(loop, buffer)}
            self._carried[loop], self._apart[loop] = carried | (new - own), apart | own
            if new <= own:
                return replace(loop, body=body), live | before
