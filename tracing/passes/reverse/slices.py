"""The part of a block that some buffers depend on, with dead cycles removed too.

Unlike a plain `Slicer`, this drops a sum that only feeds itself, as in `for i: s += x[i]`, and a
store to a tile that no later iteration comes back to. A backward pass is full of both.
"""

from __future__ import annotations

from dataclasses import replace

from ...analysis.independence import Obstacle, footprints
from ...analysis.slices import Live, Slicer
from ...ir.effects import writes
from ...ir.program import Block, Buffer, For


def has_own_tiles(loop: For, buffer: Buffer) -> bool:
    """Whether no two iterations touch the same element of a buffer that the loop writes."""
    boxes = footprints(replace(loop, until=None), frozenset([buffer]))
    return not isinstance(boxes, Obstacle) and not boxes[buffer].is_summed


def needed(block: Block, live_after: Live) -> Block:
    return LoopSlicer().block(block, live_after)[0]


class LoopSlicer(Slicer):
    """Starts from a loop that carries nothing, and adds what is read until that is stable."""

    def __init__(self) -> None:
        super().__init__()
        # What each loop is known to carry, so that a nest does not start afresh at each level.
        self._carried: dict[For, Live] = {}
        self._apart: dict[For, Live] = {}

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
