"""Find where XLA would copy a whole buffer in order to update a small part of it.

XLA may schedule a load after a later store, and must then keep the old contents. So in

    a = x[0:8]; x[0:8] = b; y[0:8] = a

the replay runs the load in a branch of its own, which ends before the store begins.
"""

from __future__ import annotations

import math

import jax.numpy as jnp

from ..ir.effects import writes
from ..ir.program import Block, Buffer, Compute, For, Load, Mask, Program, Store, values_read, walk
from ..ir.windows import with_rows
from ..jaxprs.compat import HAS_OLD_XLA

# Below this size a copy costs no more than the branch that would avoid it.
LARGE_BYTES = 32 * 1024


def loads_to_isolate(program: Program) -> set[Load]:
    """Small loads of a large buffer that XLA could delay until after a store to it."""
    found: set[Load] = set()
    _scan(program.body, set(), found)
    return found


def _scan(block: Block, written_later: set[Buffer], found: set[Load]) -> None:
    later = set(written_later)
    for position in reversed(range(len(block))):
        statement = block[position]
        if isinstance(statement, For):
            later.update(writes(statement.body))
        for inner in statement.blocks:
            _scan(inner, later, found)
        if isinstance(statement, Load) and statement.window.buffer in later:
            buffer = statement.window.buffer
            is_small = math.prod(statement.window.shape) * 4 <= buffer.size
            if is_small and buffer.nbytes >= LARGE_BYTES and _escapes(statement, block, position):
                found.add(statement)
        later.update(writes((statement,)))


def _escapes(load: Load, block: Block, position: int) -> bool:
    """Whether the loaded lanes reach anything but the next store to their own buffer."""
    tainted, stored = {load.result}, False
    for statement in block[position + 1 :]:
        is_tainted = any(v in tainted for inner in walk((statement,)) for v in values_read(inner))
        is_own_store = (
            isinstance(statement, Store) and statement.window.buffer is load.window.buffer
        )
        if is_tainted and isinstance(statement, Compute | Mask | Load):
            tainted.update(statement.defines)
        elif is_tainted and (stored or not is_own_store):
            return True
        stored = stored or load.window.buffer in writes((statement,))
    return False


def reshaping_loads(program: Program) -> set[Load]:
    """Loads of all of a large buffer, in another shape, once it has been updated in part."""
    updated, found = set(), set()
    for s in program.body:
        if isinstance(s, Store) and not s.window.is_whole:
            updated.add(s.window.buffer)
        elif isinstance(s, Load) and (buffer := s.window.buffer) in updated:
            is_reshape = s.window.shape != buffer.shape and math.prod(s.window.shape) == buffer.size
            if is_reshape and buffer.nbytes >= LARGE_BYTES:
                found.add(s)
    return found


def frames_to_hold(program: Program) -> dict[Buffer, tuple[int, ...]]:
    """Large buffers that are updated in part in another shape than their own, and that shape.

    A reshape between two updates would cost a copy.
    """
    frames: dict[Buffer, tuple[int, ...]] = {}
    for store in walk(program.body):
        if isinstance(store, Store) and not store.window.is_whole:
            frames.setdefault(store.window.buffer, with_rows(store.window).frame)
    return {b: frame for b, frame in frames.items() if frame != b.shape and b.nbytes >= LARGE_BYTES}


def buffers_to_hold_as_bits(program: Program) -> set[Buffer]:
    """Large bf16 buffers that a loop updates in part.

    XLA's CPU compiler in JAX 0.10 widens the whole of one to fp32 for each such update.
    """
    if not HAS_OLD_XLA:
        return set()
    loops = (statement for statement in walk(program.body) if isinstance(statement, For))
    stores = [s for loop in loops for s in walk(loop.body) if isinstance(s, Store)]
    partial = {s.window.buffer for s in stores if not s.window.is_whole}
    summed = {
        s.window.buffer for s in walk(program.body) if isinstance(s, Store) and s.mode != "set"
    }
    return {b for b in partial - summed if b.dtype == jnp.bfloat16 and b.nbytes >= LARGE_BYTES}
