"""Find scratch buffers, declared outside a loop, that each iteration fills before it reads."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .. import scalars
from ..effects import live_into, writes
from ..program import Block, Buffer, Declare, For, Level, Load, Store, Window
from ..scalars import Expr, Value

MAX_TRACKED_ELEMENTS = 2**20


def with_private_scratch(loop: For, live_after: frozenset[Buffer]) -> For:
    """The loop, with such buffers declared afresh in each iteration."""
    carried = live_into(loop.body, ()) - live_after
    candidates = [b for b in writes(loop.body) if b in carried and b.scope.level is Level.LOCAL]
    private = [
        b for b in candidates if b.size <= MAX_TRACKED_ELEMENTS and _is_filled_first(b, loop)
    ]
    return replace(loop, body=(*(Declare(loop.site, buffer) for buffer in private), *loop.body))


def _is_filled_first(buffer: Buffer, loop: For) -> bool:
    return _scan(loop.body, buffer, np.zeros(buffer.size, bool))


def _scan(block: Block, buffer: Buffer, filled: np.ndarray) -> bool:
    """Whether every load finds its elements `filled`, which the block's stores add to."""
    for statement in block:
        if isinstance(statement, Load | Store) and statement.window.buffer is buffer:
            window = statement.window
            is_read = isinstance(statement, Load) or statement.mode != "set"
            if is_read:
                elements = _elements(window, None)
                if not (filled.all() if elements is None else filled[elements].all()):
                    return False
            elif isinstance(statement, Store) and statement.mask is None:
                _mark(filled, window, frozenset())
        elif isinstance(statement, For):
            if not _scan(statement.body, buffer, filled.copy()):
                return False
            is_exact = statement.count == statement.index.hi + 1 and statement.until is None
            for store in statement.body if is_exact else ():
                if (
                    isinstance(store, Store)
                    and store.window.buffer is buffer
                    and store.mask is None
                ):
                    _mark(filled, store.window, frozenset({statement.index}))
        elif statement.blocks:
            arms = [filled.copy() for _ in statement.blocks]
            if not all(
                _scan(b, buffer, arm) for b, arm in zip(statement.blocks, arms, strict=True)
            ):
                return False
            filled |= arms[0] & arms[1]
    return True


def _mark(filled: np.ndarray, window: Window, counters: frozenset[Value]) -> None:
    elements = _elements(window, counters)
    if elements is not None:
        filled[elements] = True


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
        for atom, weight in at.terms.items() if isinstance(at, Expr) else ():
            if counters is not None and atom not in counters:
                return None
            steps.append((atom.lo, atom.hi, weight))
        place = np.array([at.const if isinstance(at, Expr) else at])
        for lo, hi, stride in steps:
            if place.size * (hi - lo + 1) > MAX_TRACKED_ELEMENTS:
                return None
            place = np.add.outer(np.arange(lo, hi + 1) * stride, place).ravel()
        place = place[(place >= 0) & (place < length)]
        places.append(np.unique(place) if len(window.frame) > 1 else place)
    return (
        np.ravel_multi_index(np.ix_(*places), window.frame).ravel() if places else np.zeros(1, int)
    )
