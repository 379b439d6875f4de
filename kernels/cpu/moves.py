"""Read and write windows. No lane outside a buffer is touched, whatever the offsets hold.

Bounds are tested once for a tile or a row, and not for each lane. Of `x[96:128]` in a vector of
100, a read copies 4 elements into zeroed scratch, and a write loops over just those 4.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.program import Dim, StoreMode, Window
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, dense_strides, replaced, round_up
from ...tracing.ir.windows import lanes_are_distinct, moving_dims
from . import formats
from .arithmetic import RULES
from .graph import Joined, Node, Read, Reshape, joined_parts, part_of
from .indices import Place, flattened
from .lanes import Pointer, View
from .llvm import Reg
from .nests import Nests, vector_axis
from .tiles import arithmetic_dtype, scratch

# Threads take a long row in pieces of this many elements.
_PIECE = 2**14
# They take the columns of a scatter in strips of this many, or its rows in this many pieces.
_STRIP, _MOST_PIECES = 128, 8
_WORTH_DEALING = 2**17
_BEYOND_CACHE, _MOST_AHEAD, _MOST_WRITTEN_AHEAD = 2**22, 2**16, 2**12
_PAGE = 4096
_SQUARE = 8
# Three rounds of these shuffles transpose a square. Each is one instruction on x86.
_ROUNDS = (
    (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
    (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
    (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
)


class _Row(NamedTuple):
    """If all `tests` hold, lanes `start` to `stop` are in the frame: k at `offset + k * step`."""

    offset: Index
    step: Index
    start: Index
    stop: Index
    tests: list[Reg]


def _row(nests: Nests, window: Window, positions: Sequence[Index], dim: Dim | None) -> _Row:
    strides, frame, tests = nests.strides(window), window.frame, []
    moves = dim.axis if dim and dim.stride else None
    for axis, length in enumerate(frame):
        tests += [] if axis == moves else nests.is_within(positions[axis], length)
    start: Index = 0
    stop = nests.indices.trusted(dim.valid, 0, dim.size) if dim else 1
    if dim and dim.stride:
        at, room = positions[dim.axis], frame[dim.axis] - positions[dim.axis]
        start = scalars.clamp(scalars.ceildiv(-at, dim.stride), 0, dim.size)
        stop = scalars.clamp(scalars.ceildiv(room, dim.stride), 0, stop)
    step = dim.stride * strides[dim.axis] if dim and dim.stride else 0
    return _Row(flattened(positions, strides), step, start, stop, tests)


def _row_counts(nests: Nests, window: Window, axis: int | None) -> list[Index]:
    dims = enumerate(window.dims)
    return [1 if k == axis else nests.indices.trusted(d.valid, 0, d.size) for k, d in dims]


def _rooms(window: Window) -> list[Index]:
    """For each axis, how many offsets keep the whole window inside the frame."""
    return [size - window.span(axis) + 1 for axis, size in enumerate(window.frame)]


def _strides(nests: Nests, window: Window) -> tuple[Index, ...]:
    strides = nests.strides(window)
    return tuple(d.stride * strides[d.axis] if d.stride and d.size > 1 else 0 for d in window.dims)


def _ahead(nests: Nests, window: Window) -> int:
    """How far away the next tile lies, if tiles like this one follow each other in memory.

    Later passes over a tile find it in cache, and would leave the memory bus idle.
    """
    shape, buffer = window.shape, window.buffer
    if buffer.max_nbytes < _BEYOND_CACHE:
        return 0
    dense = tuple(s * (n > 1) for s, n in zip(dense_strides(shape), shape, strict=True))
    if _strides(nests, window) != dense:
        return _beside(nests, window) or _below(nests, window)
    size = math.prod(shape) * buffer.dtype.itemsize
    # Short pieces of one row are a plain stream, which the hardware prefetches better by itself.
    return 0 if size < _PAGE and _beside(nests, window) else min(size, _MOST_AHEAD)


def _beside(nests: Nests, window: Window) -> int:
    """The same, if the innermost loop moves a tile along rows too short for the hardware to see."""
    if (axis := vector_axis(window.shape)) is None:
        return 0
    dim = window.dims[axis]
    form = nests.innermost and scalars.affine_in(window.offsets[dim.axis], nests.innermost)
    is_along = form and form[0] == dim.size and _strides(nests, window)[axis] == 1
    return dim.size * window.buffer.dtype.itemsize if is_along else 0


def _below(nests: Nests, window: Window) -> int:
    """The same, if that loop moves a tile of parts of rows down a short way."""
    offset = flattened(window.offsets, nests.strides(window))
    form = nests.innermost and scalars.affine_in(offset, nests.innermost)
    step = form[0] * window.buffer.dtype.itemsize if form else 0
    return step if isinstance(step, int) and 0 < step <= _MOST_AHEAD else 0


def open_window(nests: Nests, read: Read, is_copied: bool) -> Pointer | None:
    """Give a plain window a view, and return the scratch that it holds, if any.

    A window is read where it lies if its valid lanes are in the frame, and the others at least in
    the buffer's memory. Any other is copied first, so that no user needs a mask.
    """
    window, evaluate = read.window, nests.indices.evaluate
    positions = nests.positions(window, (0,) * len(read.shape))
    source, own = nests.blocks[window.buffer], _strides(nests, window)
    offset = flattened(positions, nests.strides(window))
    limits = list(zip(positions, _rooms(window), strict=True))
    last = window.dims[-1]
    is_own_axis = [dim.axis for dim in window.dims].count(last.axis) == 1
    if (
        last.valid != last.size
        and is_own_axis
        and window.buffer not in nests.layouts
        and nests.is_within(*limits[last.axis])
    ):
        spare = (last.size - nests.indices.trusted(last.valid, 1, last.size)) * last.stride
        limits[last.axis] = positions[last.axis], limits[last.axis][1] + spare
        reach = flattened([n - 1 for n in window.shape], own)
        limits.append((offset, math.prod(window.frame) - reach))
    tests = [test for limit in limits for test in nests.is_within(*limit)]
    start, can_be_inside = evaluate(offset), all(scalars.bounds(n)[1] > 0 for _, n in limits)
    if can_be_inside and not tests:
        nests.views[read] = View(
            Pointer(source.at(start, read.dtype), 0, _ahead(nests, window)), own
        )
        if not is_copied:
            return None
    block = nests.arena.take(read.size * read.dtype.itemsize)
    dense = View.dense(block, read.shape)
    if can_be_inside and not tests:
        fill(nests, block, read)
    elif is_copied or not can_be_inside:
        _copy_edge(nests, read, block)
    else:
        is_inside = nests.all(tests)
        with nests.ir.when(~is_inside, is_rare=True):
            _copy_edge(nests, read, block)
        pointer = is_inside.select(source.at(start, read.dtype), block.at(0, read.dtype))
        strides = tuple(
            a if a == b or n == 1 else _either(nests, is_inside, a, b)
            for a, b, n in zip(own, dense_strides(read.shape), read.shape, strict=True)
        )
        dense = View(Pointer(pointer, 0, _ahead(nests, window)), strides)
    nests.views[read] = dense
    return block


def _either(nests: Nests, condition: Reg, a: Index, b: Index) -> Index:
    ends = [*scalars.bounds(a), *scalars.bounds(b)]
    picked = condition.select(nests.indices.evaluate(a), nests.indices.evaluate(b))
    return nests.indices.named(picked, min(ends), max(ends))


def _copy_edge(nests: Nests, read: Read, target: Pointer) -> None:
    window, dtype, ir, evaluate = read.window, read.dtype, nests.ir, nests.indices.evaluate
    axis, source = vector_axis(read.shape), nests.blocks[window.buffer]
    assert axis is not None
    dim = window.dims[axis]
    with nests.loops(_row_counts(nests, window, axis), dim.size) as place:
        row = _row(nests, window, nests.positions(window, place), dim)
        first = flattened(place, dense_strides(read.shape))
        is_cut = ~nests.all(row.tests) | nests.indices.holds(row.start)
        valid = evaluate(nests.indices.trusted(dim.valid, 0, dim.size))
        with ir.when(is_cut | (evaluate(row.stop) < valid)):
            ir.clear(target.at(evaluate(first), dtype), valid * dtype.itemsize)
        with nests.when([*row.tests, evaluate(row.start) < evaluate(row.stop)]):
            if row.step == 1:
                ir.copy(
                    target.at(evaluate(first + row.start), dtype),
                    source.at(evaluate(row.offset + row.start), dtype),
                    evaluate((row.stop - row.start) * dtype.itemsize),
                )
            else:
                with nests.loop(row.start, row.stop, dim.size) as k:
                    element = nests.load(source, row.offset + k * row.step, dtype)
                    nests.store(target, first + k, element, dtype)


def fill(
    nests: Nests,
    block: Pointer,
    node: Node,
    frame: Sequence[int] | None = None,
    rows: Index | None = None,
) -> None:
    """Store a tile in the corner of a block of this shape, or of its own; or just some `rows`."""
    buffer = scratch(node.shape if frame is None else frame, node.dtype)
    nests.blocks[buffer] = block
    valid = node.shape if rows is None else (*node.shape[:-2], rows, node.shape[-1])
    window = Window.box(buffer, (0,) * len(node.shape), node.shape, valid)
    if not isinstance(node, Joined) or node in nests.views:
        write(nests, window, node)
    elif node.is_woven and buffer.shape == node.shape:
        _weave(nests, block, node)
    else:
        for part in joined_parts(window, node):
            write(nests, *part)


def _weave(nests: Nests, block: Pointer, node: Joined) -> None:
    parts, shape = node.operands, node.operands[0].shape
    axis = vector_axis(shape)
    assert axis is not None
    width = min(nests.width(parts, axis), 2 * nests.processor.lanes)
    with nests.loops(replaced(shape, axis, cdiv(shape[axis], width)), 8 * width) as blocks:
        first = nests.first_lane(blocks[axis], width, shape[axis])
        place = replaced(blocks, axis, first + nests.indices.lane(width))
        regs = [reg.spread(width) for reg in nests.values(place, *parts)]
        while half := len(regs) // 2:
            lanes = regs[0].lanes
            picks = [k // 2 + k % 2 * lanes for k in range(2 * lanes)]
            regs = [a.shuffled(picks, b) for a, b in zip(regs[:half], regs[half:], strict=True)]
        start = flattened(replaced(blocks, axis, first), dense_strides(node.shape))
        nests.store(block, start + nests.indices.lane(regs[0].lanes), regs[0], node.dtype)


def _as_one_row(nests: Nests, window: Window, value: Node) -> Node | None:
    """The value of a whole buffer without the ends of its rows, if nothing in it needs them."""
    axis, lanes = vector_axis(window.shape), nests.processor.lanes
    if axis is None or not window.is_whole or window.buffer in nests.layouts:
        return None
    size = window.shape[axis]
    least = 4 * lanes if size < lanes else _PAGE
    if value.size < least or size == value.size or not size % (4 * lanes):
        return None
    row = Reshape((value.size,), value.dtype, (value,))
    return None if nests.is_scattered(row, 0) else row


def _regrouped(
    nests: Nests, window: Window, value: Node, indices: Sequence[Node], mode: StoreMode
) -> bool:
    """Write a reshaped tile in its old shape, if in the new one its lanes would come singly."""
    axis = vector_axis(value.shape)
    if not isinstance(value, Reshape) or value in nests.views or axis is None:
        return False
    if not value.regroups or not nests.is_scattered(value, axis, is_aligned=False):
        return False
    (source,) = value.operands
    if window.is_whole and window.buffer not in nests.layouts:
        write(nests, Window.whole(window.buffer, source.shape), source, mode=mode)
        return True
    with nests.temporary(source.shape, source.dtype) as block:
        fill(nests, block, source)
        copy = Node(value.shape, value.dtype, ())
        nests.views[copy] = View.dense(block, value.shape)
        write(nests, window, copy, indices, mode=mode)
    return True


def write(
    nests: Nests,
    window: Window,
    value: Node,
    indices: Sequence[Node] = (),
    mask: Node | None = None,
    mode: StoreMode = "set",
    is_in_place: bool = False,
) -> None:
    if 0 in (value.size, window.buffer.size):
        return
    if mask is None and not is_in_place and _regrouped(nests, window, value, indices, mode):
        return
    if mask is None and (row_of_all := _as_one_row(nests, window, value)):
        window, value = Window.whole(window.buffer, row_of_all.shape), row_of_all
    is_repeatable = mode == "set" and mask is None and not is_in_place
    axis = vector_axis(window.shape)
    if axis is not None and (
        not window.dims[axis].stride or any(at and at.shape[axis] > 1 for at in window.indices)
    ):
        axis = None
    is_distinct = lanes_are_distinct(window)
    if axis is not None and is_repeatable and is_distinct and _transposed(nests, window, value):
        return
    dim, nodes = None if axis is None else window.dims[axis], [value, *filter(None, [mask])]
    size, width = (1, 1) if axis is None else (window.shape[axis], nests.width(nodes, axis))
    # Rows that may meet can still be divided lengthwise, if no lane is written twice.
    is_cut = not (is_distinct or is_repeatable) and axis is not None and _is_own_dim(window, axis)
    # Many rows are dealt out whole instead, by where they go. Each hand reads all the indices.
    is_dealt = is_cut and size >= _STRIP and value.size >= max(_WORTH_DEALING, _STRIP * size)
    length, hands = _PIECE, _MOST_PIECES if is_dealt else 1
    if is_dealt:
        length = size
    elif is_cut:
        pages = max(size * value.dtype.itemsize // _PAGE, 1)
        length = round_up(cdiv(size, min(pages, _MOST_PIECES)), width)
    pieces = cdiv(size, length) if is_cut or size > 2 * length else 1
    counts = [*_row_counts(nests, window, axis), pieces * hands]
    work = size // (pieces * hands) * 4
    rows = (
        nests.loops(counts, work) if is_distinct else _in_order(nests, window, counts, work, is_cut)
    )
    with rows as (*outer, piece):
        picks = list(nests.picks(indices, nests.values(tuple(outer), *indices)))
        row = _row(nests, window, nests.positions(window, tuple(outer), picks), dim)
        if is_dealt:
            hand = nests.indices.trusted(row.offset, 0) // size % hands
            row.tests.append(nests.indices.holds(scalars.equal(hand, piece)))
        first, last = row.start // width, scalars.ceildiv(row.stop, width)
        if pieces > 1:
            first = scalars.maximum(first, piece * (length // width))
            last = scalars.minimum(last, (piece + 1) * (length // width))
        is_long = size * value.dtype.itemsize >= _PAGE and pieces == 1 and axis == len(outer) - 1
        if is_repeatable and is_long and _copied(nests, window, row, value, tuple(outer)):
            return
        with nests.when(row.tests), nests.loop(first, last, cdiv(size, width)) as block:
            own, start = block * width, nests.first_lane(block, width, size)
            if is_repeatable and width > 1 and row.stop != size:
                # Writing lanes twice is quicker than writing the last ones singly.
                own = start = scalars.minimum(start, scalars.maximum(row.stop - width, 0))
            lanes = start + nests.indices.lane(width)
            regs = nests.values(
                tuple(outer) if axis is None else replaced(outer, axis, lanes), *nodes
            )
            target = _Destination(nests, window, row, mode)
            if width == 1 or (is_repeatable and (row.start, row.stop) == (0, size)):
                target.put(lanes, regs)
            else:
                target.put_part(own, start, width, regs)


def _copied(nests: Nests, window: Window, row: _Row, value: Node, place: Place) -> bool:
    """Copy a row that lies in memory by the C library, which need not read the lines it fills."""
    if window.buffer.max_nbytes < _BEYOND_CACHE or row.step != 1 or len(place) < 2:
        return False
    if source := nests.rows_in_memory(part_of(value, place, (1, value.shape[-1]))):
        evaluate, dtype = nests.indices.evaluate, value.dtype
        target = nests.blocks[window.buffer].at(evaluate(row.offset + row.start), dtype)
        size = scalars.maximum(row.stop - row.start, 0) * dtype.itemsize
        with nests.when(row.tests):
            nests.ir.copy(target, source.block.at(evaluate(row.start), dtype), evaluate(size))
    return bool(source)


@contextlib.contextmanager
def _in_order(
    nests: Nests, window: Window, counts: Sequence[Index], work: int, is_cut: bool
) -> Iterator[Place]:
    """A scatter's rows and their pieces. Threads divide the dims along which no lanes can meet."""
    last = len(window.dims) - 1
    shared = [k for k in range(last + 1) if _is_own_dim(window, k) and counts[k] != 1]
    units = {k: _STRIP if k == last else 1 for k in shared + [last + 1] * is_cut}
    each = math.prod(units.get(k, scalars.bounds(count)[1]) for k, count in enumerate(counts))
    strips = [scalars.ceildiv(counts[k], unit) for k, unit in units.items()]
    with nests.loops(strips, each * max(work, 32)) as place, contextlib.ExitStack() as stack:
        chosen = dict(zip(units, place, strict=True))

        def counter(k: int, count: Index) -> Index:
            if k not in units:
                return stack.enter_context(nests.loop(0, count))
            if units[k] == 1:
                return chosen[k]
            start = chosen[k] * units[k]
            return stack.enter_context(nests.loop(start, scalars.minimum(start + units[k], count)))

        yield tuple(counter(k, count) for k, count in enumerate(counts))


def _is_own_dim(window: Window, k: int) -> bool:
    """Whether lanes that differ along this dim differ along a frame axis that it alone moves."""
    dim = window.dims[k]
    is_indexed = window.indices and window.indices[dim.axis]
    return bool(dim.stride and not is_indexed) and moving_dims(window, dim.axis) == [k]


class _Destination(NamedTuple):
    nests: Nests
    window: Window
    row: _Row
    mode: StoreMode

    def put(self, lanes: Index, regs: Sequence[Reg]) -> None:
        """`regs` is the value, and perhaps a mask."""
        nests, buffer, (value, *mask) = self.nests, self.window.buffer, regs
        block, offset = nests.blocks[buffer], self.row.offset + lanes * self.row.step
        if mask or self.mode != "set":
            old = nests.load(block, offset, buffer.dtype)
            value = value if self.mode == "set" else _combined(self.mode, old, value, buffer.dtype)
            value = mask[0].select(value, old) if mask else value
        ahead = min(_ahead(nests, self.window), _MOST_WRITTEN_AHEAD)
        nests.store(block._replace(ahead=ahead), offset, value, buffer.dtype)

    def put_part(self, own: Index, start: Index, width: int, regs: Sequence[Reg]) -> None:
        """Of a vector that begins at lane `start`, the lanes from `own` on that are in the row."""
        nests, row = self.nests, self.row

        def one_by_one() -> None:
            spilt = [formats.to_memory(reg).spread(width) for reg in regs]
            slots = [nests.ir.stack(reg.type) for reg in spilt]
            for slot, reg in zip(slots, spilt, strict=True):
                slot.store(reg)
            stop = scalars.minimum(row.stop, own + width)
            with nests.loop(scalars.maximum(row.start, own), stop) as lane:
                dtypes = (self.window.buffer.dtype, np.dtype(bool))
                pairs = zip(slots, dtypes, strict=False)
                self.put(lane, [nests.load(Pointer(slot), lane - start, t) for slot, t in pairs])

        ends = scalars.less_equal(row.start, own), scalars.less_equal(own + width, row.stop)
        whole = start + nests.indices.lane(width)
        nests.choose(scalars.minimum(*ends), lambda: self.put(whole, regs), one_by_one)


def _combined(mode: StoreMode, old: Reg, new: Reg, dtype: np.dtype) -> Reg:
    wide = arithmetic_dtype(dtype)
    names = ("or", "and") if dtype == np.bool_ else ("add", "mul")
    operands = (formats.convert(reg, dtype, wide) for reg in (old, new))
    return formats.convert(RULES[names[mode != "add"]].emit(wide, *operands), wide, dtype)


def _transposed(nests: Nests, window: Window, value: Node) -> bool:
    """Write by squares, if the value is contiguous along another axis than the window is."""
    shape, strides = window.shape, _strides(nests, window)
    along = vector_axis(shape)
    assert along is not None
    others = [axis for axis in reversed(range(along)) if shape[axis] >= _SQUARE]
    if not others or shape[along] < _SQUARE or strides[along] != 1 or window.valid != shape:
        return False
    positions = nests.positions(window, (0,) * len(shape))
    rooms = _rooms(window)
    if any(nests.is_within(at, room) for at, room in zip(positions, rooms, strict=True)):
        return False
    if not nests.probe([value], along, _SQUARE)[1]:
        return False
    across = next((axis for axis in others if not nests.probe([value], axis, _SQUARE)[1]), None)
    if across is None:
        return False
    corner, block = flattened(positions, nests.strides(window)), nests.blocks[window.buffer]
    counts = [math.ceil(n / _SQUARE) if k in (along, across) else n for k, n in enumerate(shape)]
    with nests.loops(counts, 4 * _SQUARE**2) as squares:
        lane, place = nests.indices.lane(_SQUARE), squares
        for axis in (along, across):
            place = replaced(place, axis, nests.first_lane(squares[axis], _SQUARE, shape[axis]))

        def moved(down: Index, right: Index) -> Place:
            return replaced(
                replaced(place, across, place[across] + down), along, place[along] + right
            )

        columns = [nests.value(value, moved(lane, k)).spread(_SQUARE) for k in range(_SQUARE)]
        for k, row in enumerate(_flipped(columns)):
            nests.store(block, corner + flattened(moved(k, lane), strides), row, value.dtype)
    return True


def _flipped(vectors: list[Reg]) -> list[Reg]:
    for gap, low, high in _ROUNDS:
        for k in (k for k in range(_SQUARE) if not k & gap):
            a, b = vectors[k], vectors[k + gap]
            vectors[k], vectors[k + gap] = a.shuffled(low, b), a.shuffled(high, b)
    return [vectors[k] for k in (0, 2, 1, 3, 4, 6, 5, 7)]
