"""Array privatisation: scratch that each iteration fills before it reads carries nothing.

for i: (t[:] = x[i]; y[i] = t)    becomes    for i: (declare t; t[:] = x[i]; y[i] = t)
"""

from __future__ import annotations

from dataclasses import replace

from ..analysis.coverage import early_reads
from ..ir.effects import live_into, writes
from ..ir.program import Buffer, Declare, For, Level


def with_private_scratch(loop: For, live_after: frozenset[Buffer]) -> For:
    """The loop, with such buffers declared afresh in each iteration."""
    carried = live_into(loop.body, ()) - live_after
    candidates = [b for b in writes(loop.body) if b in carried and b.scope.level is Level.LOCAL]
    shared = {access.window.buffer for access in early_reads(loop.body, candidates)}
    fresh = (Declare(loop.site, buffer) for buffer in candidates if buffer not in shared)
    return replace(loop, body=(*fresh, *loop.body))
