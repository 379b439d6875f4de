"""Matrix products with so few rows or columns that packing would cost more than multiplying.

The right operand is read once, where it lies.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from ...tracing.ir import scalars
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, dense_strides, even_size, replaced
from . import formats
from .dots import Dot, dot_for, sums_of_lanes
from .graph import Convert, Node, Padded, Pointwise, Product, converted, part_of
from .indices import Place, flattened
from .lanes import LINE_BYTES, Pointer, View
from .llvm import Reg, StackSlot
from .moves import fill
from .nests import Nests
from .tiles import INT32

# With so few rows, packing the right operand would cost more than multiplying by it.
FEW_ROWS = 8
# A matrix of this many elements lies beyond the second cache. Rows that are read at once lie far
# apart, since memory is fastest in a few streams that each go on for long.
LARGE_MATRIX, _STREAMS = 2**18, 8
_SHORTEST_SLAB, _MOST_SLABS, _FEWEST_SUMS = 128, 16, 4096
# An operand that is read once comes from memory, so its rows are asked for this far ahead.
_STREAMED_AHEAD = 16


def _in_words(x: Node, axis: int, dot: Dot) -> Node:
    """Any pairing gives the same sum, and pairing the halves keeps both contiguous."""
    if dot.per_word == 1:
        return converted(x, dot.dtype)
    shape, wide = replaced(x.shape, axis, x.shape[axis] // 2), converted(x, INT32)
    corners = (replaced((0,) * len(shape), axis, start) for start in (0, shape[axis]))
    halves = tuple(part_of(wide, corner, shape) for corner in corners)
    return Pointwise(shape, INT32, halves, lambda a, b: a & 0xFFFF | b << 16, 3)


class Streamed:
    def __init__(self, nests: Nests, node: Product, target: Pointer, frame: Sequence[int]) -> None:
        self._nests, self._node, self._target = nests, node, target
        (left, right), self._rank = node.operands, len(node.shape)
        has_pairs = node.dtype == INT32 and left.shape[-1] % 2 == 0
        dot = dot_for(nests.processor, node, 1 + has_pairs)
        self._left = _in_words(left, self._rank - 1, dot)
        self._right = _in_words(right, self._rank - 2, dot)
        *self._batch, self._rows, self._columns = node.shape
        self._depth, self._strides = self._left.shape[-1], dense_strides(frame)
        self._kind, self._multiply_add = formats.register_kind(node.dtype), dot.add
        is_quicker = dot_for(nests.processor, node).per_word > dot.per_word
        self._most_rows = FEW_ROWS // 2 if is_quicker else FEW_ROWS

    def algorithm(self) -> Callable[[], None] | None:
        """What writes the product, if it is thin and lies well."""
        nests, rank, lanes = self._nests, self._rank, self._nests.processor.lanes
        is_flat = self._rows <= self._most_rows
        if is_flat and self._columns >= lanes and not nests.is_scattered(self._right, rank - 1):
            is_large = self._depth * self._columns >= LARGE_MATRIX and self._columns >= 32 * lanes
            return self._split_k if is_large else self._streamed
        is_thin = (is_flat or 2 * self._columns <= FEW_ROWS) and self._depth >= lanes
        return self._inner if is_thin and not nests.is_scattered(self._right, rank - 2) else None

    @contextlib.contextmanager
    def _in_memory(self, x: Node) -> Iterator[View]:
        """A matrix with contiguous rows: where it lies already, or else a copy."""
        if view := self._nests.rows_in_memory(x):
            yield view
            return
        with self._nests.temporary(x.shape, x.dtype) as block:
            fill(self._nests, block, x)
            yield View.dense(block, x.shape)

    def _store(self, batch: Place, row: Index, column: Index, value: Reg) -> None:
        offset = flattened((*batch, row, column), self._strides)
        self._nests.store(self._target, offset, value, self._node.dtype)

    def _zeros(self, rows: int, columns: int, lanes: int) -> list[list[StackSlot]]:
        zero = self._nests.ir.constant(0, self._kind).spread(lanes)
        return [[StackSlot(zero) for _ in range(columns)] for _ in range(rows)]

    @contextlib.contextmanager
    def _thin_blocks(self, rows: int, columns: int) -> Iterator[tuple[Place, View, Index, Index]]:
        """For each block of results: its batch, its rows of the left operand, the first of those,
        and its number along the columns."""
        nests, blocks = self._nests, cdiv(self._columns, columns)
        group = min(blocks, max(2**18 // (columns * self._depth), 16))
        counts = [*self._batch, cdiv(self._rows, rows), cdiv(blocks, group)]
        work = 2 * group * columns * self._depth * rows
        with nests.loops(counts, work) as (*batch, down, part):
            row = nests.first_lane(down, rows, self._rows)
            left = part_of(self._left, (*batch, row, 0), (rows, self._depth))
            stop = scalars.minimum((part + 1) * group, blocks)
            with self._in_memory(left) as view, nests.loop(part * group, stop, blocks) as across:
                yield tuple(batch), view, row, across

    def _streamed_vectors(self, rows: int) -> int:
        registers, lanes = self._nests.processor.registers, self._nests.processor.lanes
        return min(1 << (registers // 2 // rows).bit_length() - 1, 8, self._columns // lanes)

    def _add_row(
        self, totals: list[list[StackSlot]], left: View, batch: Place, k: Index, column: Index
    ) -> None:
        """Add the products of row `k` of the right operand, from this column on."""
        nests, lanes = self._nests, self._nests.processor.lanes
        places = (column + v * lanes + nests.indices.lane(lanes) for v in range(len(totals[0])))
        right = [nests.value(self._right, (*batch, k, at)) for at in places]
        for r, sums in enumerate(totals):
            a = nests.load(left.block, flattened((r, k), left.strides), self._node.dtype)
            for b, total in zip(right, sums, strict=True):
                total.set(self._multiply_add(a, b, total.get()))

    def _streamed(self) -> None:
        """Few rows, times a right operand that is read once, in strips of columns."""
        nests, lanes = self._nests, self._nests.processor.lanes
        rows = even_size(self._rows, 4)
        vectors, lane = self._streamed_vectors(rows), nests.indices.lane(lanes)
        with self._thin_blocks(rows, vectors * lanes) as (batch, left, row, across):
            column = nests.first_lane(across, vectors * lanes, self._columns)
            totals = self._zeros(rows, vectors, lanes)
            with nests.loop(0, self._depth) as k:
                self._add_row(totals, left, batch, k, column)
                self._prefetch((*batch, k + _STREAMED_AHEAD, column), vectors * lanes)
            for r, v in itertools.product(range(rows), range(vectors)):
                self._store(batch, row + r, column + v * lanes + lane, totals[r][v].get())

    def _split_k(self) -> None:
        """Few rows, times a large matrix. Memory is fastest when read in whole rows, so threads
        take slabs of rows, and the slabs' partial sums are added in order."""
        nests, dtype, rows, depth = self._nests, self._node.dtype, self._rows, self._depth
        lanes, vectors = nests.processor.lanes, self._streamed_vectors(rows)
        lane, width = nests.indices.lane(lanes), vectors * lanes
        streams = min(2 * rows, _STREAMS)
        slab = even_size(depth, max(cdiv(depth, _MOST_SLABS), _SHORTEST_SLAB * rows), _STREAMS)
        slabs, blocks = cdiv(depth, slab), cdiv(self._columns, width)
        apart = cdiv(slab, streams) if rows <= FEW_ROWS // 2 else 1  # Short pieces would collide.
        # Where slabs are few, threads take parts of their rows too.
        most = max(cdiv(blocks * slabs, _MOST_SLABS), _FEWEST_SUMS // (rows * width))
        group = even_size(blocks, most, 1)
        shape = (slabs, blocks, rows, width)
        cells = list(itertools.product(range(rows), range(vectors)))

        def at(part: Index, block: Index, r: int, v: int) -> Index:
            return flattened((part, block, r, v * lanes + lane), dense_strides(shape))

        with (
            nests.loops(self._batch, depth * self._columns * (math.prod(self._batch) > 4)) as batch,
            self._in_memory(part_of(self._left, (*batch, 0, 0), (rows, depth))) as left,
            nests.temporary(shape, dtype) as sums,
        ):
            with nests.loops([slabs, cdiv(blocks, group)], 2 * slab * group * width) as (part, g):
                start, stop = g * group, scalars.minimum((g + 1) * group, blocks)
                end = scalars.minimum((part + 1) * slab, depth)
                evaluate, size = nests.indices.evaluate, rows * width
                first = sums.at(evaluate((part * blocks + start) * size), dtype)
                nests.ir.clear(first, evaluate((stop - start) * size * dtype.itemsize))
                with nests.loop(0, cdiv(slab, streams)) as step, nests.loop(start, stop) as b:
                    column, top = nests.first_lane(b, width, self._columns), part * slab
                    totals = self._zeros(rows, vectors, lanes)
                    for r, v in cells:
                        totals[r][v].set(nests.load(sums, at(part, b, r, v), dtype))
                    top += step * (1 if apart > 1 else streams)
                    with nests.loop(
                        0, scalars.minimum(scalars.ceildiv(end - top, apart), streams)
                    ) as k:
                        self._add_row(totals, left, batch, top + k * apart, column)
                    for r, v in cells:
                        nests.store(sums, at(part, b, r, v), totals[r][v].get(), dtype)
            with nests.loop(0, blocks) as b:
                column = nests.first_lane(b, width, self._columns)
                totals = self._zeros(rows, vectors, lanes)
                with nests.loop(0, slabs) as part:
                    for r, v in cells:
                        term = nests.load(sums, at(part, b, r, v), dtype)
                        totals[r][v].set(totals[r][v].get() + term)
                for r, v in cells:
                    self._store(batch, r, column + v * lanes + lane, totals[r][v].get())

    def _prefetch(self, place: Place, count: int) -> None:
        """Elements of the right operand, which may lie beyond this tile of it."""
        if found := self._nests.origin(self._right, place, (Convert, Padded, Pointwise)):
            block, offset, dtype = found
            start = block.at(self._nests.indices.evaluate(offset), dtype)
            for line in range(0, count * dtype.itemsize, LINE_BYTES):
                start.offset(line).prefetch()

    def _inner(self) -> None:
        """Few rows or columns, of operands that are both contiguous along the sum."""
        nests, lanes, depth = self._nests, self._nests.processor.lanes, self._depth
        columns = min(self._columns, _STREAMS // even_size(self._rows, 4))
        rows = even_size(self._rows, _STREAMS // columns)
        if is_large := depth * self._columns >= LARGE_MATRIX and self._rows <= FEW_ROWS:
            rows = even_size(self._rows, nests.processor.registers // 4)  # Few passes over memory.
            columns = min(self._columns, _STREAMS, nests.processor.registers * 3 // 4 // rows)
        with self._thin_blocks(rows, columns) as (batch, left, row, across):
            totals, first = (
                self._zeros(rows, columns, lanes),
                nests.first_lane(across, columns, self._columns),
            )
            places = [first + c for c in range(columns)]
            if is_large:
                apart = cdiv(self._columns, columns)
                places = [
                    scalars.minimum(across + c * apart, self._columns - 1) for c in range(columns)
                ]
            with nests.loop(0, cdiv(depth, lanes)) as block:
                k = nests.vector(block, lanes, depth)
                right = [nests.value(self._right, (*batch, k, column)) for column in places]
                for column in () if is_large else places:
                    self._prefetch((*batch, block * lanes, column + _STREAMED_AHEAD), lanes)
                is_new = nests.indices.evaluate(k - block * lanes, "i32") >= 0
                for r, sums in enumerate(totals):
                    a = nests.load(left.block, flattened((r, k), left.strides), self._node.dtype)
                    for b, total in zip(right, sums, strict=True):
                        new = self._multiply_add(a, b, total.get())
                        total.set(is_new.select(new, total.get()) if depth % lanes else new)
            folded = sums_of_lanes([total.get() for sums in totals for total in sums])
            for n in range(rows * columns):
                result = folded[n // folded[0].lanes].lane(n % folded[0].lanes)
                self._store(batch, row + n // columns, places[n % columns], result)
