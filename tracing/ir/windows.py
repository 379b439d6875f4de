"""The geometry of a window's lanes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from . import scalars
from .program import Dim, Window


def moving_dims(window: Window, axis: int) -> list[int]:
    """The dims that step along a frame axis, longest stride first."""
    moving = [k for k, d in enumerate(window.dims) if d.axis == axis and d.size > 1 and d.stride]
    return sorted(moving, key=lambda k: -window.dims[k].stride)


def reach(dims: Sequence[Dim]) -> int:
    return 1 + sum((dim.size - 1) * dim.stride for dim in dims)


def strides_nest(axes: Iterable[tuple[int, int]]) -> bool:
    """Whether each `(size, stride)` steps over all that the shorter strides reach.

    If so, no two combinations of places along the axes give the same address.
    """
    reached = 0
    for stride, size in sorted((abs(stride), size) for size, stride in axes if size > 1):
        if stride <= reached:
            return False
        reached += (size - 1) * stride
    return True


def lanes_are_distinct(window: Window) -> bool:
    """Whether no two lanes can meet in one element."""
    return not window.indices and all(
        strides_nest((dim.size, dim.stride) for dim in window.dims if dim.axis == axis)
        for axis in {dim.axis for dim in window.dims}
    )


def with_rows(window: Window, even_if_dense: bool = False) -> Window:
    """Split a frame axis in two where that turns gaps between lanes into a plain box.

    Two runs of 4 lanes that start 8 apart in a frame (64,) are a 2 x 4 box in the frame (8, 8).
    """
    for axis, length in enumerate(() if window.indices else window.frame):
        moving = moving_dims(window, axis)
        dims = [window.dims[k] for k in moving]
        if (
            not dims
            or dims[0].stride <= (1 if even_if_dense else reach(dims[1:]))
            or length % dims[0].stride != 0
        ):
            continue
        pitch = dims[0].stride
        row, column = window.offsets[axis] // pitch, window.offsets[axis] % pitch
        if not scalars.proves_le(column + reach(dims[1:]), pitch):
            continue
        moved = [d._replace(axis=d.axis + (d.axis >= axis)) for d in window.dims]
        moved[moving[0]] = dims[0]._replace(stride=1)
        frame = (*window.frame[:axis], length // pitch, pitch, *window.frame[axis + 1 :])
        offsets = (*window.offsets[:axis], row, column, *window.offsets[axis + 1 :])
        return with_rows(Window(window.buffer, frame, offsets, tuple(moved)), even_if_dense)
    return window
