"""What `forward` knows of a buffer's contents, and how it answers a load from that.

t[0:4] = a; t[4:8] = b; c = t[2:6]    gives    c = concatenate(a[2:4], b[0:2])
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from ..analysis.overlap import Box, are_apart, hull, is_box
from ..ir import scalars
from ..ir.program import Buffer, Dim, Level, Operand, Role, Window
from ..ir.scalars import IndexExpr, Value, proves_le
from ..ir.windows import lanes_are_distinct
from ..replay import memory
from .builder import BlockBuilder

MAX_PIECES = 48
_FEW_JOINS = 4


@dataclass(frozen=True, eq=False)
class Piece:
    """A store that has happened. `value` is None if its lanes are not known as a value."""

    window: Window
    value: Operand | None

    @functools.cached_property
    def box(self) -> Box:
        """Around the stored lanes that lie in the frame."""
        return _inside_frame(hull(self.window), self.window.frame)


# Oldest first. ZEROS may come first, and stands for a buffer that was all zeros.
Pieces = tuple[Piece | None, ...]
ZEROS = None


def after_store(pieces: Pieces, window: Window, value: Operand | None) -> Pieces:
    if window.indices:
        return ()
    if window.is_whole:
        return (Piece(window, value),)
    return (*pieces, Piece(window, value))[-MAX_PIECES:]


class Resolver:
    """Builds the value of a load out of the values that were stored.

    `reload(value, box)` may give a box of a value by loading it from where that came from.
    A value is joined from pieces `most_joins` times at most.
    """

    def __init__(
        self, builder: BlockBuilder, reload: Callable[[Any, Box], Value | None], most_joins: int
    ) -> None:
        self._builder, self._reload, self._most_joins = builder, reload, most_joins

    def resolve(self, window: Window, pieces: Pieces) -> Operand | None:
        # Which lanes of a free buffer exist, and so keep what was stored, is not known.
        if window.indices or not pieces or 0 in window.shape or window.buffer.is_free:
            return None
        buffer, last = window.buffer, pieces[-1]
        if last is not ZEROS and last.value is not None and _is_same_lanes(window, last.window):
            return self._shaped(last.value, last.window.shape, window.shape, buffer)
        # A matrix that is filled row by row, and read as it grows, would take quadratic code.
        most = self._most_joins if len(window.frame) == 1 else min(self._most_joins, _FEW_JOINS)
        self._buffer, self._frame, self._budget = buffer, window.frame, most
        box = self._box(hull(window), pieces)
        if box is None or is_box(window):
            return (
                None if box is None else self._shaped(box, hull(window).sizes, window.shape, buffer)
            )
        dims = tuple(dim._replace(valid=dim.size) for dim in window.dims)
        return self._builder.compute(Role.VIEW, _strided, box, dims=dims)

    def _shaped(
        self, value: Any, old: tuple[int, ...], new: tuple[int, ...], buffer: Buffer
    ) -> Any:
        if not isinstance(value, int | IndexExpr):
            return self._builder.reshaped(value, new)
        if not new and buffer.dtype.kind in "iu":
            lo, hi = scalars.bounds(value)
            if np.iinfo(buffer.dtype).min <= lo and hi <= np.iinfo(buffer.dtype).max:
                return value
        return self._builder.filled(value, new, buffer.dtype)

    def _zeros(self, box: Box) -> Operand:
        if not box.sizes and self._buffer.dtype.kind in "iu":
            return 0
        return self._builder.filled(0, box.sizes, self._buffer.dtype)

    def _box(self, box: Box, pieces: Pieces) -> Any:
        if are_apart(box, Box((0,) * len(self._frame), self._frame, self._frame)):
            return self._zeros(box)
        for position in reversed(range(len(pieces))):
            piece = pieces[position]
            if piece is ZEROS:
                return self._zeros(box)
            if position == 0 and piece.window.is_whole:  # A whole store leaves no older piece.
                piece = Piece(Window.whole(self._buffer, self._frame), piece.value)
            window, stored = piece.window, piece.box
            if window.frame != self._frame:
                return None
            if are_apart(box, stored):
                continue
            if piece.value is None or not is_box(window):
                return None
            return self._overlap(box, stored, piece.value, pieces[: position + 1])
        return None

    def _overlap(self, box: Box, stored: Box, value: Any, pieces: Pieces) -> Any:
        shifts: Any = [a - b for a, b in zip(box.offsets, stored.offsets, strict=True)]
        if not all(proves_le(0, at) for at in stored.offsets):
            return None
        ends = zip(shifts, box.valid, stored.valid, strict=True)
        sticks_out = [
            k for k, (d, n, m) in enumerate(ends) if not (proves_le(0, d) and proves_le(d + n, m))
        ]
        if not sticks_out:
            if isinstance(value, int | IndexExpr):
                return self._builder.filled(value, box.sizes, self._buffer.dtype)
            if getattr(value, "shape", None) == stored.sizes != box.sizes:
                reloaded = self._reload(value, Box(tuple(shifts), box.sizes, box.valid))
                if reloaded is not None:
                    return reloaded
        if not all(isinstance(shift, int) for shift in shifts):
            return None
        if not sticks_out:
            if any(at >= size for at, size in zip(shifts, stored.sizes, strict=True)):
                return self._zeros(box)
            return self._builder.sliced(
                self._builder.reshaped(value, stored.sizes), shifts, box.sizes
            )
        axis = sticks_out[0]
        cut = -shifts[axis] if shifts[axis] < 0 else stored.valid[axis] - shifts[axis]
        self._budget -= 1
        if self._buffer.scope.level is Level.GLOBAL or self._budget < 0:
            return None
        if not (isinstance(cut, int) and 0 < cut < box.sizes[axis]):
            return None
        parts = []
        for start, stop in ((0, cut), (cut, box.sizes[axis])):
            parts.append(self._box(_part(box, axis, start, stop), pieces))
            if parts[-1] is None:
                return None
        return self._builder.joined(parts, axis)


def _is_same_lanes(load: Window, store: Window) -> bool:
    if load.is_whole and store.is_whole:
        return True
    dims = zip(load.dims, store.dims, strict=False)
    return (
        (load.frame, load.offsets, load.shape) == (store.frame, store.offsets, store.shape)
        and all(a[:3] == b[:3] and proves_le(a.valid, b.valid) for a, b in dims)
        and all(map(store.is_inside, range(len(store.frame))))
        and lanes_are_distinct(store)
    )


def _inside_frame(box: Box, frame: tuple[int, ...]) -> Box:
    axes = zip(box.offsets, box.valid, frame, strict=True)
    return box._replace(valid=tuple(scalars.minimum(n, size - at) for at, n, size in axes))


def _part(box: Box, axis: int, start: int, stop: int) -> Box:
    offsets, sizes, valid = list(box.offsets), list(box.sizes), list(box.valid)
    offsets[axis] += start
    sizes[axis] = stop - start
    valid[axis] = scalars.clamp(box.valid[axis] - start, 0, stop - start)
    return Box(tuple(offsets), tuple(sizes), tuple(valid))


def _strided(box: Array, dims: tuple[Dim, ...]) -> Array:
    window = replace(Window.whole(_ANY_BUFFER, box.shape), dims=dims)
    return memory.load(box, window, dict[Value, Any]().__getitem__)


_ANY_BUFFER: Any = None
