"""Definite assignment, element by element: which reads surely find their elements written.

t[0:8] = a; b = t[0:4]; c = t[4:12]    only the last load may read what nothing wrote
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..ir import scalars
from ..ir.program import Block, Buffer, Declare, For, Load, Store, Window, walk
from ..ir.scalars import IndexExpr, Value

MAX_TRACKED_ELEMENTS = 2**20

# For each buffer, the elements that are surely written. The arrays are replaced, never changed.
Filled = dict[Buffer, np.ndarray]


def early_reads(block: Block, buffers: Iterable[Buffer]) -> set[Load | Store]:
    """The loads of `buffers`, and sums into them, that may come before the block's own write."""
    found: set[Load | Store] = set()
    _scan(block, dict.fromkeys(buffers, _NOTHING), found)
    return found


_NOTHING, _EVERYTHING = np.array(False), np.array(True)


def _scan(block: Block, filled: Filled, found: set[Load | Store]) -> Filled:
    filled = dict(filled)
    for statement in block:
        if isinstance(statement, Declare) and statement.buffer in filled:
            filled[statement.buffer] = _NOTHING
        elif isinstance(statement, Load | Store) and statement.window.buffer in filled:
            if isinstance(statement, Store) and statement.mode == "set":
                _mark(filled, statement, frozenset())
            elif not _is_filled(filled[statement.window.buffer], statement.window):
                found.add(statement)
        elif isinstance(statement, For):
            # A declaration in the body also undoes what earlier iterations could rely on.
            declared = {s.buffer for s in walk(statement.body) if isinstance(s, Declare)}
            filled |= dict.fromkeys(declared & filled.keys(), _NOTHING)
            _scan(statement.body, filled, found)
            is_exact = statement.count == statement.index.hi + 1 and statement.until is None
            stores = [s for s in statement.body if isinstance(s, Store) and s.mode == "set"]
            for store in stores if is_exact else ():
                if store.window.buffer in filled and store.window.buffer not in declared:
                    _mark(filled, store, frozenset({statement.index}))
        elif statement.blocks:
            a, b = (_scan(arm, filled, found) for arm in statement.blocks)
            filled = {key: a[key] if a[key] is b[key] else a[key] & b[key] for key in filled}
    return filled


def _is_filled(filled: np.ndarray, window: Window) -> bool:
    elements = _elements(window, None) if filled.shape else None
    return bool((filled if elements is None else filled[elements]).all())


def _mark(filled: Filled, store: Store, counters: frozenset[Value]) -> None:
    buffer = store.window.buffer
    if store.overwrites_buffer:
        filled[buffer] = _EVERYTHING
    elif store.mask is None and buffer.size <= MAX_TRACKED_ELEMENTS:
        elements = _elements(store.window, counters)
        if elements is not None:
            filled[buffer] = np.broadcast_to(filled[buffer], buffer.size).copy()
            filled[buffer][elements] = True


def _elements(window: Window, counters: frozenset[Value] | None) -> np.ndarray | None:
    """The elements that a window may touch or, given `counters` that take every value, must."""
    if window.indices:
        return None
    places = []
    for axis, (at, length) in enumerate(zip(window.offsets, window.frame, strict=True)):
        counts = [
            (scalars.bounds(d.valid)[counters is None], d.stride)
            for d in window.dims
            if d.axis == axis
        ]
        steps = [(0, count - 1, stride) for count, stride in counts]
        for atom, weight in at.terms.items() if isinstance(at, IndexExpr) else ():
            if counters is not None and atom not in counters:
                return None
            steps.append((atom.lo, atom.hi, weight))
        place = np.array([at.const if isinstance(at, IndexExpr) else at])
        for lo, hi, stride in steps:
            if place.size * (hi - lo + 1) > MAX_TRACKED_ELEMENTS:
                return None
            place = np.add.outer(np.arange(lo, hi + 1) * stride, place).ravel()
        place = place[(place >= 0) & (place < length)]
        places.append(np.unique(place) if len(window.frame) > 1 else place)
    return (
        np.ravel_multi_index(np.ix_(*places), window.frame).ravel() if places else np.zeros(1, int)
    )
