"""The tiles that accesses cut from a tensor, as rectangles on its rows and columns.

A tensor's columns are its last axis, and its rows are all the others, row-major.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..tracing.analysis.traffic import Access, Traffic
from ..tracing.analysis.visits import MAX_VISITS, Count, follow
from ..tracing.ir import scalars
from ..tracing.ir.program import Block, Buffer, For, Load, Store, Window
from ..tracing.ir.scalars import Value
from ..tracing.ir.shapes import dense_strides

# For one tensor. A strided tile that would pass this is drawn as the stretch that it lies in.
MAX_RECTANGLES = 2 * MAX_VISITS


def rows_and_columns(buffer: Buffer) -> tuple[int, int]:
    return math.prod(buffer.shape[:-1]), buffer.shape[-1] if buffer.shape else 1


class Boxes(NamedTuple):
    """Rectangles. `visit` tells which run of their statement each belongs to."""

    top: np.ndarray
    bottom: np.ndarray
    left: np.ndarray
    right: np.ndarray
    visit: np.ndarray

    def take(self, which: Any) -> Boxes:
        return Boxes(*(side[which] for side in self))


@dataclass
class Tiles:
    """Those of one statement. The arrays have an entry for each of its visits."""

    access: Access
    boxes: Boxes
    lanes: np.ndarray
    is_placed: np.ndarray  # If not, the boxes only enclose the tile.
    is_ragged: np.ndarray
    from_tile_shape: bool = False

    @property
    def count(self) -> Count:
        return self.access.visits.total(self.access.lanes().map(lambda n: np.greater(n, 0) * 1.0))

    def variables(self) -> Iterator[tuple[str, np.ndarray]]:
        """The variables of the enclosing loops, as far as they are known."""
        visits = self.access.visits
        for loop in visits.loops:
            lo, hi = visits.variable(loop)
            if not np.all(lo == hi):
                return
            yield "core" if loop.kind == "cores" else loop.index.name, self.spread(lo)

    def spread(self, number: Any) -> np.ndarray:
        return np.broadcast_to(number, self.access.visits.size)

    def nearest_element(self, visit: int) -> Boxes:
        """Where to point at a tile that lies wholly outside its tensor."""
        window, visits = self.access.window, self.access.visits
        corner = [int(self.spread(visits.range(at).lo)[visit]) for at in window.offsets]
        start = np.array([np.ravel_multi_index(corner, window.frame, mode="clip")])
        return runs_as_boxes(window.buffer, start, start + 1, np.array([visit]))

    def label(self, visit: int) -> str:
        """Such as "core = 1, i = 3"."""
        known = [(name, int(values[visit])) for name, values in self.variables()]
        if self.from_tile_shape:
            return f"tile {[number for _, number in known]}"
        return ", ".join(f"{name} = {number}" for name, number in known)


def place(buffer: Buffer, top: int, bottom: int, left: int, right: int) -> str:
    """A rectangle as an index into the tensor, or as its two corners."""
    name, leading = buffer.name or "result", buffer.shape[:-1]
    if not leading:
        return f"{name}[{left}:{right}]"
    first, last = (np.unravel_index(row, leading) for row in (top, bottom - 1))
    if math.prod(int(b - a + 1) for a, b in zip(first, last, strict=True)) != bottom - top:
        return f"{name}{[*map(int, first), left]} to {[*map(int, last), right - 1]}"
    slices = (f"{a}:{b + 1}" for a, b in zip(first, last, strict=True))
    return f"{name}[{', '.join(slices)}, {left}:{right}]"


def tiles_of(traffic: Traffic, buffer: Buffer, kind: type[Load] | type[Store]) -> list[Tiles]:
    """The reads or the writes of a tensor."""
    cube = {
        a.statement for op in traffic.operations if op.is_product for a in (*op.sources, op.target)
    }
    found, room = [], MAX_RECTANGLES
    for access in traffic.accesses:
        if access.window.buffer is buffer and isinstance(access.statement, kind) and buffer.size:
            cut = None if access.statement in cube else _by_tile_shape(access)
            tiles = _tiles(cut or access, room)
            tiles.from_tile_shape = cut is not None
            room = max(room - tiles.boxes.top.size, 0)
            found.append(tiles)
    # An exact window has no shape to fall short of, so it is measured against its fellows.
    largest = max((tiles.lanes.max() for tiles in found), default=0)
    for tiles in found:
        full = largest if tiles.access.is_exact else math.prod(tiles.access.window.shape)
        tiles.is_ragged = tiles.is_placed & (tiles.lanes < full) & (tiles.lanes > 0)
    return found


def _by_tile_shape(access: Access) -> Access | None:
    """An access outside any loop, as the loops over its TileShape that the chip would run."""
    statement, window, site = access.statement, access.window, access.statement.site
    is_box = [(dim.axis, dim.stride) for dim in window.dims] == [
        (k, 1) for k in range(len(window.frame))
    ]
    if access.visits.loops or window.indices or not is_box or len(site.tile) != len(window.dims):
        return None
    if not window.dims or getattr(statement, "mask", None) is not None:
        return None
    starts, extents = access.boxed()
    if any(np.any(each.lo != each.hi) for each in (*starts, *extents, access.visits.runs)):
        return None
    shape = [min(tile, size) for tile, size in zip(site.tile, window.shape, strict=True)]
    loops, offsets, valid = [], [], []
    for start, extent, size in zip(starts, extents, shape, strict=True):
        first, length = int(np.max(start.lo)), int(np.max(extent.lo))
        if not length:
            return None
        index = Value((), np.int32, (0, (length - 1) // size), "tile")
        loops.append((index, index.hi + 1))
        offsets.append(first + scalars.symbol(index) * size)
        valid.append(scalars.minimum(size, length - scalars.symbol(index) * size))
    box = Window.box(window.buffer, offsets, shape, valid, window.frame)
    piece = Load(site, Value(shape, window.buffer.dtype), box)
    block: Block = (piece,)
    for index, count in reversed(loops):
        block = (For(site, index, count, block),)
    *_, (_, visits) = follow(block)
    return Access(piece, visits, access.is_exact)


def _tiles(access: Access, room: int) -> Tiles:
    window, visits = access.window, access.visits
    buffer, columns = window.buffer, rows_and_columns(window.buffer)[1]
    offsets, extents = access.boxed()
    pitches = dense_strides(window.frame)

    def spread(number: Any) -> np.ndarray:
        return np.broadcast_to(number, visits.size)

    first, last = (
        spread(
            sum(
                np.clip(at[end], -(2**32), 2**32) * n
                for at, n in zip(offsets, pitches, strict=True)
            )
        )
        for end in (0, 1)
    )
    lanes = spread(access.lanes().hi)
    is_placed = (first == last) & spread(visits.runs.lo > 0) & (not window.indices)
    for extent in extents:
        is_placed = is_placed & (extent.lo == extent.hi)
    strides = [dim.stride * pitches[dim.axis] for dim in window.dims]
    dims = _merged([(s, extent.hi) for s, extent in zip(strides, extents, strict=True)])

    # Each visit is now `height` runs of `width` elements, repeated along the other dims.
    width = dims.pop(0)[1] if dims and dims[0][0] == 1 else 1
    others = [dim for dim in dims if dim[0] % columns]
    fits_row = np.all(first % columns + width + sum((n - 1) * s for s, n in others) <= columns)
    down = next((k for k, dim in enumerate(dims) if dim[0] == columns and fits_row), None)
    height = 1 if down is None else dims.pop(down)[1]
    if visits.size * math.prod(int(np.max(count)) for _, count in dims) > max(room, visits.size):
        is_placed = spread(False)

    visit = np.flatnonzero(is_placed & (lanes > 0))
    start = first[visit]
    for stride, count in dims:
        copies = spread(count)[visit].astype(np.int64)
        step = np.arange(copies.sum()) - np.repeat(np.cumsum(copies) - copies, copies)
        visit, start = np.repeat(visit, copies), np.repeat(start, copies) + step * stride
    if down is None:
        placed = runs_as_boxes(buffer, start, start + spread(width)[visit], visit)
    else:
        top, left = np.divmod(start, columns)
        placed = Boxes(top, top + spread(height)[visit], left, left + spread(width)[visit], visit)

    visit = np.flatnonzero(~is_placed & (lanes > 0))
    reach = sum(((e.hi - 1) * s for s, e in zip(strides, extents, strict=True)), 1)
    if window.indices:
        first, last = spread(0), spread(buffer.size)
    enclosing = runs_as_boxes(buffer, first[visit], (last + reach)[visit], visit)
    top, bottom, left, right, visit = (
        np.concatenate(sides).astype(np.int64) for sides in zip(enclosing, placed, strict=True)
    )
    boxes = Boxes(top.clip(0), bottom.clip(max=rows_and_columns(buffer)[0]), left, right, visit)
    return Tiles(access, boxes.take(boxes.top < boxes.bottom), lanes, is_placed, spread(False))


def _merged(dims: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    """Strides and counts, the finest first, with those that continue one another joined."""
    merged: list[tuple[int, Any]] = []
    for stride, count in sorted(dims, key=lambda dim: dim[0]):
        if not stride or np.all(count <= 1):
            continue
        if merged and np.all(merged[-1][0] * merged[-1][1] == stride):
            merged[-1] = merged[-1][0], merged[-1][1] * count
        else:
            merged.append((stride, count))
    return merged


def runs_as_boxes(buffer: Buffer, start: Any, stop: Any, visit: np.ndarray) -> Boxes:
    """Stretches of consecutive elements: the end of a row, whole rows, the start of a row."""
    columns = rows_and_columns(buffer)[1]
    start, stop = (np.clip(end, 0, buffer.size).astype(np.int64) for end in (start, stop))
    (top, left), (bottom, right) = np.divmod(start, columns), np.divmod(stop, columns)
    zero, full = np.zeros_like(top), np.full_like(top, columns)
    has_head = (left > 0) | (top == bottom)
    parts = (
        Boxes(top, top + has_head, left, np.where(top == bottom, right, full), visit),
        Boxes(top + has_head, bottom, zero, full, visit),
        Boxes(bottom, bottom + (top < bottom), zero, right, visit),
    )
    kept = [part.take((part.top < part.bottom) & (part.left < part.right)) for part in parts]
    return Boxes(*map(np.concatenate, zip(*kept, strict=True)))
