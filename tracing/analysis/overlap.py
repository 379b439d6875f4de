"""The box around a window, and whether two boxes can share an element."""

from __future__ import annotations

from typing import NamedTuple

from ..ir.program import Window
from ..ir.scalars import Index, proves_le


class Box(NamedTuple):
    """A rectangle of a frame: `sizes` lanes from `offsets`, of which `valid` count."""

    offsets: tuple[Index, ...]
    sizes: tuple[int, ...]
    valid: tuple[Index, ...]


def hull(window: Window) -> Box:
    """The box around a window that has no index tensors."""
    axes = range(len(window.frame))
    valid: list[Index] = [window.span(axis) for axis in axes]
    if is_box(window):
        for dim in window.dims:
            if dim.size > 1 or dim.valid != 1:
                valid[dim.axis] = dim.valid
    return Box(window.offsets, tuple(map(window.span, axes)), tuple(valid))


def is_box(window: Window) -> bool:
    """Whether the lanes are those of the hull, in order."""
    dims = [dim for dim in window.dims if dim.size > 1 or dim.valid != 1]
    axes = [dim.axis for dim in dims]
    is_dense = all(dim.stride == 1 or dim.size == 1 for dim in dims)
    return not window.indices and is_dense and axes == sorted(set(axes))


def are_apart(a: Box, b: Box) -> bool:
    axes = zip(a.offsets, a.valid, b.offsets, b.valid, strict=True)
    return any(proves_le(x + m, y) or proves_le(y + n, x) or 0 in (m, n) for x, m, y, n in axes)


def clears_itself(length: int, shift: Index) -> bool:
    """Whether `length` elements in a row, moved by `shift`, leave all their old places."""
    return are_apart(*(Box((at,), (length,), (length,)) for at in (0, shift)))
