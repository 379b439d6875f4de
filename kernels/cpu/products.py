"""Matrix products, by Goto's algorithm: blocks for each cache, and a micro-kernel in registers.

    for each block of rows, and of the summed axis:
        for each panel of columns:  pack it, so that it lies contiguous in the first cache
            for each 6 rows:        c[6, panel] += a[6, depth] @ b[depth, panel]

A product with few rows or columns reuses too little to pay for packing, and streams instead.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...tracing.ir import scalars
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, dense_strides, round_up
from ..processor import Processor
from . import formats
from .graph import Node, Product, part_of
from .indices import Place, flattened
from .lanes import LINE_BYTES, Pointer, View
from .llvm import Reg, StackSlot
from .moves import fill
from .nests import Nests

_ROWS = 6
# With so few rows, packing the right operand would cost more than multiplying by it.
FEW_ROWS = 8
# A matrix of this many elements lies beyond the second cache. It is read this many rows at once.
LARGE_MATRIX, _ROW_STREAMS = 2**18, 8
_SHORTEST_SLAB, _MOST_SLABS, _FEWEST_SUMS = 128, 16, 4096
# A panel of the right operand stays in the first cache, and a block of the left in the second.
_PANEL_BYTES = 16 * 1024
_BLOCK_ROWS, _BLOCK_COLUMNS = 192, 512
_FAR_APART = 2048
_UNROLLED = 4
# An operand that is read once comes from memory, so its rows are asked for this far ahead.
_STREAMED_AHEAD = 16


class _RowsAhead(NamedTuple):
    start: Reg
    pitch: Reg  # In bytes.

    def row(self, k: Reg) -> Reg:
        return self.start.offset(k * self.pitch)


def _vectors(processor: Processor) -> int:
    """How many registers wide the block of accumulators is."""
    return 2 if processor.registers < 32 else 4


def frame_of(node: Product, processor: Processor) -> tuple[int, ...]:
    """The result's shape in memory, where rows are padded to whole panels."""
    columns = node.shape[-1]
    panel = _panel_columns(columns, processor)
    return (*node.shape[:-1], round_up(columns, panel))


def _panel_columns(columns: int, processor: Processor) -> int:
    return min(_vectors(processor), cdiv(columns, processor.lanes)) * processor.lanes


def _multiply_add(processor: Processor, has_pairs: bool, a: Reg, b: Reg, total: Reg) -> Reg:
    if total.is_float:
        return a.intrinsic("fma", b, total)
    if not has_pairs:
        return total + a * b
    ir, lanes = total.ir, total.lanes
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}.get(lanes)
    if name and processor.is_x86 and (lanes == 8 or "avx512bw" in processor.features):
        # With VNNI, LLVM joins this and the addition into one instruction.
        halves = [
            ir.pure("i16", 2 * lanes, f"bitcast {x.spread(lanes)} to <{2 * lanes} x i16>")
            for x in (a, b)
        ]
        return total + ir.call(f"llvm.x86.{name}", "i32", lanes, halves, pure=True)
    low = (a << 16).binary("ashr", 16) * (b << 16).binary("ashr", 16)
    return total + low + a.binary("ashr", 16) * b.binary("ashr", 16)


def _is_sparse(pitch: Index, x: Node) -> bool:
    return scalars.bounds(pitch)[1] * x.dtype.itemsize >= _FAR_APART


def _even_size(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal blocks, of about `most`, that cover `total`."""
    count = cdiv(total, most)
    return min(cdiv(total, count * multiple) * multiple, total)


class Multiplier:
    def __init__(self, nests: Nests, node: Product, target: Pointer) -> None:
        self._nests, self._node, self._target = nests, node, target
        self._left, self._right = node.operands
        *self._batch, self._rows, self._columns = node.shape
        self._depth, self._rank = self._left.shape[-1], len(node.shape)
        self._strides = dense_strides(frame_of(node, nests.processor))
        self._kind = formats.register_kind(node.dtype)
        self._multiply_add = functools.partial(_multiply_add, nests.processor, node.has_pairs)

    def emit(self) -> None:
        nests, rank, lanes = self._nests, self._rank, self._nests.processor.lanes
        is_flat = self._rows <= FEW_ROWS and self._columns >= lanes
        is_thin = min(self._rows, 2 * self._columns) <= FEW_ROWS and self._depth >= lanes
        if is_flat and not nests.is_scattered(self._right, rank - 1):
            is_large = self._depth * self._columns >= LARGE_MATRIX and self._columns >= 32 * lanes
            (self._split_k if is_large else self._streamed)()
        elif is_thin and not nests.is_scattered(self._right, rank - 2):
            self._inner()
        else:
            self._packed()

    @contextlib.contextmanager
    def _in_memory(self, x: Node, is_reused: bool = False) -> Iterator[View]:
        """A matrix with contiguous rows: where it lies already, or else a copy.

        Rows that lie far apart would evict each other before they were reused.
        """
        view = self._nests.rows_in_memory(x)
        if view and not (is_reused and _is_sparse(view.strides[0], x)):
            yield view
            return
        with self._nests.temporary(x.shape, x.dtype) as block:
            fill(self._nests, block, x)
            yield View.dense(block, x.shape)

    def _as_panel(self, x: Node, width: int, spare: Pointer) -> Pointer:
        """Rows of `width` elements, end to end: where they lie already, or else in `spare`."""
        view = self._nests.rows_in_memory(x)
        if view and view.strides[0] == x.shape[1] == width == self._columns:
            return view.block
        fill(self._nests, spare, x, (x.shape[0], width))
        return spare

    def _store(self, batch: Place, row: Index, column: Index, value: Reg) -> None:
        offset = flattened((*batch, row, column), self._strides)
        self._nests.store(self._target, offset, value, self._node.dtype)

    def _zeros(self, rows: int, columns: int, lanes: int) -> list[list[StackSlot]]:
        zero = self._nests.ir.constant(0, self._kind).spread(lanes)
        return [[StackSlot(zero) for _ in range(columns)] for _ in range(rows)]

    @contextlib.contextmanager
    def _thin_blocks(self, rows: int, columns: int) -> Iterator[tuple[Place, View, Index, Index]]:
        """For each block of results: its batch, its rows of the left operand, and its corner."""
        nests, blocks = self._nests, cdiv(self._columns, columns)
        group = min(blocks, max(2**18 // (columns * self._depth), 16))
        counts = [*self._batch, cdiv(self._rows, rows), cdiv(blocks, group)]
        work = 2 * group * columns * self._depth * rows
        with nests.loops(counts, work) as (*batch, down, part):
            row = nests.first_lane(down, rows, self._rows)
            left = part_of(self._left, (*batch, row, 0), (rows, self._depth))
            stop = scalars.minimum((part + 1) * group, blocks)
            with self._in_memory(left) as view, nests.loop(part * group, stop, blocks) as across:
                yield tuple(batch), view, row, nests.first_lane(across, columns, self._columns)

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
        rows = _even_size(self._rows, 4, 1)
        vectors, lane = self._streamed_vectors(rows), nests.indices.lane(lanes)
        with self._thin_blocks(rows, vectors * lanes) as (batch, left, row, column):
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
        slab = _even_size(depth, max(cdiv(depth, _MOST_SLABS), _SHORTEST_SLAB * rows), _ROW_STREAMS)
        slabs, blocks = cdiv(depth, slab), cdiv(self._columns, width)
        # Where slabs are few, threads take parts of their rows too.
        most = max(cdiv(blocks * slabs, _MOST_SLABS), _FEWEST_SUMS // (rows * width))
        group = _even_size(blocks, most, 1)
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
                with nests.loop(0, cdiv(slab, _ROW_STREAMS)) as step, nests.loop(start, stop) as b:
                    column, top = nests.first_lane(b, width, self._columns), part * slab
                    totals = self._zeros(rows, vectors, lanes)
                    for r, v in cells:
                        totals[r][v].set(nests.load(sums, at(part, b, r, v), dtype))
                    top += step * _ROW_STREAMS
                    with nests.loop(top, scalars.minimum(top + _ROW_STREAMS, end)) as k:
                        self._add_row(totals, left, batch, k, column)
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
        if found := self._nests.origin(self._right, place):
            block, offset, dtype = found
            start = block.at(self._nests.indices.evaluate(offset), dtype)
            for line in range(0, count * dtype.itemsize, LINE_BYTES):
                start.offset(line).prefetch()

    def _inner(self) -> None:
        """Few rows or columns, of operands that are both contiguous along the sum."""
        nests, lanes, depth = self._nests, self._nests.processor.lanes, self._depth
        columns = min(self._columns, 8 // _even_size(self._rows, 4, 1))
        rows = _even_size(self._rows, 8 // columns, 1)
        with self._thin_blocks(rows, columns) as (batch, left, row, column):
            totals = self._zeros(rows, columns, lanes)
            with nests.loop(0, cdiv(depth, lanes)) as block:
                k = nests.vector(block, lanes, depth)
                right = [nests.value(self._right, (*batch, k, column + c)) for c in range(columns)]
                for c in range(columns):
                    self._prefetch((*batch, block * lanes, column + c + _STREAMED_AHEAD), lanes)
                is_new = nests.indices.evaluate(k - block * lanes, "i32") >= 0
                for r, sums in enumerate(totals):
                    a = nests.load(left.block, flattened((r, k), left.strides), self._node.dtype)
                    for b, total in zip(right, sums, strict=True):
                        new = self._multiply_add(a, b, total.get())
                        total.set(is_new.select(new, total.get()) if depth % lanes else new)
            results = _sums_of_lanes([total.get() for sums in totals for total in sums])
            for n, result in enumerate(results):
                self._store(batch, row + n // columns, column + n % columns, result)

    def _packed(self) -> None:
        nests, dtype, evaluate = self._nests, self._node.dtype, self._nests.indices.evaluate
        panel = _panel_columns(self._columns, nests.processor)
        panels, pitch = cdiv(self._columns, panel), self._strides[-2]
        group = _even_size(panels, _BLOCK_COLUMNS // panel, 1)
        rows = _even_size(self._rows, _BLOCK_ROWS, _ROWS)
        depth = _even_size(self._depth, max(_PANEL_BYTES // (panel * dtype.itemsize), 128), 16)
        wanted = nests.indices.trusted(self._node.rows, 0, self._rows)
        counts = [*self._batch, cdiv(self._rows, rows), cdiv(panels, group)]
        with nests.loops(counts, rows * group * panel * self._depth // 2) as (*outer, down, part):
            batch, top = tuple(outer), down * rows
            start, stop = part * group, scalars.minimum((part + 1) * group, panels)
            height = scalars.clamp(wanted - top, 0, rows)
            corner = flattened((*batch, top, 0), self._strides)
            # The rows that nobody needs hold zeros, so that a run never depends on stale scratch.
            if wanted != self._rows:
                with nests.loop(height, scalars.minimum(self._rows - top, rows)) as spare:
                    at = self._target.at(evaluate(corner + spare * pitch + start * panel), dtype)
                    nests.ir.clear(at, evaluate((stop - start) * panel * dtype.itemsize))
            with nests.loop(0, cdiv(self._depth, depth)) as step:
                # Blocks at the far edges step back to be whole, and pointers skip what they repeat.
                row = nests.first_lane(down, rows, self._rows)
                k = nests.first_lane(step, depth, self._depth)
                skipped, width = step * depth - k, min(panel, self._columns)
                block = part_of(self._left, (*batch, row, k), (rows, depth))
                with (
                    self._in_memory(block, is_reused=group >= 4) as left,
                    nests.temporary((depth + 1, panel), dtype) as packed,
                ):
                    if self._columns % panel:
                        size = (depth + 1) * panel * dtype.itemsize
                        nests.ir.clear(packed.at(0, dtype), nests.ir.constant(size))
                    with nests.loop(start, stop, panels) as across:
                        column = scalars.minimum(across * panel, self._columns - width)
                        right = part_of(self._right, (*batch, k, column), (depth, width))
                        b = self._as_panel(right, panel, packed).at(
                            evaluate(skipped * panel + across * panel - column), dtype
                        )
                        a = left, flattened((top - row, skipped), left.strides)
                        # After the last panel comes the next step, even in the user's own loop.
                        is_last = scalars.less_equal(stop, across + 1)
                        ahead = scalars.select(is_last, start, across + 1) * panel
                        coming = (
                            self._rows_at(self._left, (*batch, top, k + depth), across - start),
                            self._rows_at(self._right, (*batch, k + is_last * depth, ahead), 0),
                        )
                        results = corner + across * panel
                        self._panel(a, b, coming, results, height, depth - skipped, step)

    def _rows_at(self, x: Node, place: Place, part: Index) -> _RowsAhead | None:
        """An operand's rows in memory from this place on, and `part` pairs of lines further."""
        nests, below = self._nests, (*place[:-2], place[-2] + 1, place[-1])
        first, second = (nests.origin(x, at) for at in (place, below))
        if not (first and second):
            return None
        block, offset, dtype = first
        pitch = (second[1] - offset) * dtype.itemsize
        if scalars.bounds(pitch)[1] < _FAR_APART // 4:  # The hardware prefetches those by itself.
            return None
        start, evaluate = block.at(nests.indices.evaluate(offset), dtype), nests.indices.evaluate
        return _RowsAhead(start.offset(evaluate(part * 2 * LINE_BYTES)), evaluate(pitch))

    def _panel(
        self,
        left: tuple[View, Index],
        b: Reg,
        coming: tuple[_RowsAhead | None, _RowsAhead | None],
        corner: Index,
        height: Index,
        depth: Index,
        step: Index,
    ) -> None:
        """`height` rows of one panel of results, which are added to after the first step.

        `coming` is what to prefetch of each operand.
        """
        nests, dtype, evaluate = self._nests, self._node.dtype, self._nests.indices.evaluate
        (a, shift), (next_a, next_b), pitch = left, coming, self._strides[-2]
        done: Index = 0
        for rows in (_ROWS, 4, 2, 1):
            count = (height - done) // rows
            if rows == _ROWS:  # Two rows alone leave the multipliers idle; twice four do not.
                count = scalars.maximum(count - scalars.equal(height % _ROWS, 2), 0)
            if count != 0:
                with nests.loop(0, count) as block:
                    row = done + block * rows
                    for r, line in itertools.product(range(rows), (0, LINE_BYTES)):
                        if next_a:
                            next_a.row(evaluate(row + r)).offset(line).prefetch()
                    nests.ir.run(
                        self._block_function(rows, bool(next_b)),
                        a.block.at(evaluate(shift + row * a.strides[0]), dtype),
                        evaluate(a.strides[0]),
                        b,
                        self._target.at(evaluate(corner + row * pitch), dtype),
                        *map(evaluate, (pitch, depth, step)),
                        *((next_b.row(evaluate(row // _ROWS % 2)), next_b.pitch) if next_b else ()),
                    )
            done += count * rows

    def _block_function(self, rows: int, prefetches: bool) -> str:
        ir, kind, lanes = self._nests.ir, self._kind, self._nests.processor.lanes
        vectors = _panel_columns(self._columns, self._nests.processor) // lanes
        name = f"multiply_{kind}{'_pairs' * self._node.has_pairs}_{rows}x{vectors}_{prefetches}"
        if name in ir:
            return name
        kinds = ("ptr", "i64", "ptr", "ptr", "i64", "i64", "i64", *("ptr", "i64") * prefetches)
        with ir.function(name, kinds) as (a, a_pitch, b, c, c_pitch, depth, step, *coming):
            totals = self._zeros(rows, vectors, lanes)
            starts = [a.offset(a_pitch * r, kind) for r in range(rows)]

            def add(k: Reg) -> None:
                line = b.offset(k * (vectors * lanes), kind)
                right = [line.offset(v * lanes, kind).load(kind, lanes) for v in range(vectors)]
                for start, sums in zip(starts, totals, strict=True):
                    factor = start.offset(k, kind).load(kind)
                    for vector, total in zip(right, sums, strict=True):
                        total.set(self._multiply_add(factor, vector, total.get()))

            with ir.count(ir.constant(0), depth.binary("udiv", _UNROLLED)) as group:
                first = group * _UNROLLED
                for k in range(_UNROLLED):
                    # Calls take the even and the odd rows in turn, which spreads out the misses.
                    if prefetches and k % 2 == 0:
                        for line in range(0, vectors * lanes * 4, LINE_BYTES):
                            _RowsAhead(*coming).row(first + k).offset(line).prefetch()
                    add(first + k)
            with ir.count(depth & -_UNROLLED, depth) as rest:
                add(rest)

            def put(adds: bool) -> None:
                for r, sums in enumerate(totals):
                    for v, total in enumerate(sums):
                        place = c.offset(c_pitch * r + v * lanes, kind)
                        place.store(total.get() + place.load(kind, lanes) if adds else total.get())

            ir.branch(step > 0, lambda: put(True), lambda: put(False))
        return name


def _sums_of_lanes(vectors: list[Reg]) -> list[Reg]:
    """The sum of each vector. Folding them in pairs shares the shuffles."""
    count, width = len(vectors), vectors[0].lanes
    vectors = vectors + vectors[-1:] * ((1 << (count - 1).bit_length()) - count)
    while width > 1:
        lanes, half = vectors[0].lanes, width // 2
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        low = [k for k in range(lanes * min(len(vectors), 2)) if k % width < half]
        high = [k + half for k in low]
        vectors, width = [a.shuffled(low, b) + a.shuffled(high, b) for a, b in pairs], half
    return [vector.lane(k) for vector in vectors for k in range(vector.lanes)][:count]
