"""Cut loops whose iterations add to the same elements into strips that threads can share.

The backward pass has such a loop wherever the forward pass reads a weight in every iteration.
"""

from __future__ import annotations

from dataclasses import replace

from ...tracing.analysis.independence import Obstacle, footprints
from ...tracing.ir import scalars
from ...tracing.ir.effects import with_liveness
from ...tracing.ir.program import Block, Buffer, For, Program, Statement, Store, walk
from ...tracing.ir.rewriting import substituted
from ...tracing.ir.scalars import Apply, IndexExpr
from ...tracing.ir.shapes import cdiv
from ...tracing.passes.rows import counter
from .threads import _MAX_PARTIAL_SUMS

# Fixed, so that a sum does not depend on the number of threads.
_MOST_STRIPS = 64

Live = frozenset[Buffer]


def in_strips(program: Program) -> Program:
    return replace(program, body=_block(program.body, frozenset(program.outputs)))


def _block(block: Block, live_after: Live) -> Block:
    return tuple(_statement(*pair) for pair in with_liveness(block, live_after))


def _statement(loop: Statement, live: Live) -> Statement:
    if isinstance(loop, For) and (summed := _summed(loop, live)) is not None:
        if not summed:
            return loop
        if isinstance(loop.count, int):
            for length in _group_sizes(loop):
                if _summed(grouped := _strips(loop, length), live) == 0:
                    return grouped
            strips = min(_MAX_PARTIAL_SUMS // summed, _MOST_STRIPS)
            if strips >= loop.count:
                return loop
            if strips > 1:
                return _strips(loop, cdiv(loop.count, strips))
    return loop.with_blocks([_block(inner, live) for inner in loop.blocks])


def _summed(loop: For, live: Live) -> int | None:
    """How many elements the iterations add to together; None if they must run in order."""
    boxes = footprints(loop, live)
    if isinstance(boxes, Obstacle):
        return None
    return sum(buffer.size for buffer, box in boxes.items() if box.is_summed)


def _group_sizes(loop: For) -> list[int]:
    """Each `n` by which a store is placed at `index // n`, as for heads that share their keys."""
    offsets = (at for s in walk(loop.body) if isinstance(s, Store) for at in s.window.offsets)
    atoms = (atom for at in offsets if isinstance(at, IndexExpr) for atom in at.terms)
    pairs = (a.args for a in atoms if isinstance(a, Apply) and a.op == "floordiv")
    return sorted({n for x, n in pairs if x == scalars.symbol(loop.index) and isinstance(n, int)})


def _strips(loop: For, length: int) -> For:
    count = scalars.ceildiv(loop.count, length)
    outer, inner = counter(count), counter(length)
    start = scalars.symbol(outer) * length
    body = substituted(loop.body, {loop.index: start + scalars.symbol(inner)})
    strip = For(loop.site, inner, scalars.minimum(loop.count - start, length), body)
    return For(loop.site, outer, count, (strip,))
