"""Matrix products by Goto's algorithm: blocks for each cache, and a micro-kernel in registers.

    for each block of rows, and of the summed axis:  pack the left operand
        for each panel of columns:  pack it, so that it lies contiguous in the first cache
            for each 6 rows:        c[6, panel] += a[6, depth] @ b[depth, panel]

Packing evaluates an operand, so a weight that is cast and scaled is never stored whole. Where few
rows meet a right operand that lies along its depth, inner products spare its transposition.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.program import Window
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, dense_strides, even_size, replaced, round_up
from ..processor import Processor
from . import dots, formats, microkernels
from .graph import Convert, Node, Padded, Pointwise, Product, converted, part_of
from .indices import Place, flattened
from .lanes import Pointer, View
from .llvm import Reg, StackSlot
from .microkernels import FULL_RATE, UNROLLED, MicroKernel, Prefetch, piece_bytes
from .moves import write
from .nests import Nests, power_below
from .streaming import LARGE_MATRIX
from .tiles import scratch

BLOCK_ROWS = 256
# A panel of the right operand stays in the first cache, and a block of the left in the second.
_PANEL_WORDS, _INNER_WORDS, _BLOCK_WORDS = 128, 1024, 2**17
INNER_ROWS, _FEWEST_VECTORS = 64, 8
_TASKS, _MOST_COLUMNS = 16, 512
# Memory is slow in short pieces, so a large matrix is packed this many columns at a time.
_WIDE, _WIDE_WORDS = 256, 64
# The left operand is packed for this many panels, since rows far apart would evict each other.
_WORTH_PACKING = 4
# Rows that are fewer bytes apart are one stream, which the hardware prefetches by itself.
_FAR_APART = 512
_BIAS = 0x80


class _Left(NamedTuple):
    """`height` rows of words, and for bf16 their least exponent."""

    words: Reg
    pitch: Index
    height: Index
    exponent: Reg | None


def _vectors(processor: Processor, columns: int) -> int:
    return min(2 if processor.registers < 32 else 4, cdiv(columns, processor.lanes))


def _may_be_inner(node: Product, processor: Processor) -> bool:
    vector = processor.lanes * dots.dot_for(processor, node).per_word
    return node.shape[-2] <= INNER_ROWS and node.operands[0].shape[-1] >= _FEWEST_VECTORS * vector


def frame_of(node: Product, processor: Processor) -> tuple[int, ...]:
    """The result's shape in memory, where rows have room for whole panels."""
    columns = node.shape[-1]
    panels = round_up(columns, _vectors(processor, columns) * processor.lanes)
    # One more line also keeps long rows from evicting each other.
    has_spare = _may_be_inner(node, processor) or panels % 256 == 0
    return (*node.shape[:-1], panels + 16 * has_spare)


class Blocked:
    def __init__(self, nests: Nests, node: Product, target: Pointer) -> None:
        self._nests, self._node, self._target = nests, node, target
        processor, self._lanes = nests.processor, nests.processor.lanes
        *self._batch, self._rows, self._columns = node.shape
        self._depth, rank = node.operands[0].shape[-1], len(node.shape)
        self._strides = dense_strides(frame_of(node, processor))
        self._dot = dot = dots.dot_for(processor, node, max(self._depth // self._lanes, 1))
        self._left, self._right = (converted(x, dot.dtype) for x in node.operands)
        self._is_along_depth = (
            self._depth >= self._lanes * dot.per_word
            and nests.is_scattered(self._right, rank - 1)
            and not nests.is_scattered(self._right, rank - 2)
        )
        is_inner = self._is_along_depth and _may_be_inner(node, processor)
        block = (6, _vectors(processor, self._columns))
        block = (4, 3 if processor.registers < 32 else 6) if is_inner else block
        kind = formats.register_kind(node.dtype)
        self._kernel = MicroKernel(dot, kind, self._lanes, *block, is_inner)
        self._panel = block[1] * (1 if is_inner else self._lanes)
        # The depth is cut into chunks of the left operand, and those into steps of the right.
        self._unit = self._lanes if is_inner else 1
        self._words = round_up(cdiv(self._depth, dot.per_word), UNROLLED * self._unit)
        self._height = even_size(self._rows, BLOCK_ROWS, block[0])
        grain = UNROLLED * self._lanes if is_inner else self._lanes
        most = _INNER_WORDS if is_inner else _PANEL_WORDS * max(16 // self._lanes // 2, 1)
        self._spread = 1
        if not self._is_along_depth and self._depth * self._columns >= LARGE_MATRIX:
            self._spread = even_size(cdiv(self._columns, self._panel), _WIDE // self._panel)
            most = _WIDE_WORDS if self._rows <= INNER_ROWS else most
        self._step = round_up(even_size(self._words, most, grain), grain)
        self._packed_words = (self._step // self._unit + 1) * block[1] * self._lanes
        steps = cdiv(self._words, self._step)
        self._steps = even_size(steps, max(_BLOCK_WORDS // (self._height * self._step), 1), 1)
        # An odd number of vectors, so that rows do not evict each other.
        self._pitch = (self._steps * self._step // self._lanes + 1 + UNROLLED | 1) * self._lanes

    def emit(self) -> None:
        nests, height, chunk = self._nests, self._height, self._steps * self._step
        counts = [*self._batch, cdiv(self._rows, height)]
        with (
            nests.loops(counts, self._work(self._columns, self._words)) as (*batch, down),
            nests.temporary((height, self._pitch), self._node.dtype) as block,
            nests.loop(0, cdiv(self._words, chunk)) as part,
        ):
            corner, rows = (
                (*batch, down * height),
                scalars.clamp(self._node.rows - down * height, 0, height),
            )
            self._panels(self._pack_left(block, corner, rows, part * chunk), corner, part)

    def _work(self, columns: int, words: int) -> int:
        """Reading the right operand takes as long as a few rows do."""
        return (self._height + 8) * columns * words // 2

    def _pack_left(self, block: Pointer, corner: Place, rows: Index, first: Index) -> _Left:
        nests, dot, evaluate = self._nests, self._dot, self._nests.indices.evaluate
        chunk, vector = self._steps * self._step * dot.per_word, self._lanes * dot.per_word
        shape, pitch = (self._height, min(chunk, self._depth)), self._pitch * dot.per_word
        # A block at a far edge steps back to be whole, and the pointer skips what it repeats.
        top = scalars.minimum(corner[-1], self._rows - shape[0])
        k = scalars.minimum(first * dot.per_word, self._depth - shape[1])
        part, buffer = (
            part_of(self._left, (*corner[:-1], top, k), shape),
            scratch((shape[0], pitch), dot.dtype),
        )
        nests.blocks[buffer] = block
        down, across = corner[-1] - top, first * dot.per_word - k
        if self._columns < _WORTH_PACKING * self._panel and (view := self._in_place(part)):
            start = view.block.at(evaluate(down * view.strides[0] + across), dot.dtype)
            return _Left(start, view.strides[0], rows, None)
        is_turned = shape[1] == 1 or nests.is_scattered(part, 1)
        valid = shape if is_turned else (rows + down, shape[1])
        write(nests, Window.box(buffer, (0, vector), shape, valid), part)
        if self._depth % (UNROLLED * vector):
            zeros = formats.literal(nests.ir, np.zeros((), dot.dtype)).spread(UNROLLED * vector)
            with nests.loop(0, rows) as row:
                block.at(evaluate((row + down) * pitch + vector + shape[1]), dot.dtype).store(zeros)
        words = block.at(evaluate(down * pitch + vector + across), dot.dtype)
        vectors = scalars.ceildiv(shape[1] - across, vector)
        sizes, ir = (words, *map(evaluate, (self._pitch, rows, vectors))), nests.ir
        if dot.is_biased:
            ir.run(microkernels.unbias(self._kernel, ir), *sizes)
        if not dot.exact:
            return _Left(words, self._pitch, rows, None)
        return _Left(
            words, self._pitch, rows, ir.call(microkernels.scan(ir, self._lanes), "i32", 1, sizes)
        )

    def _in_place(self, x: Node) -> View | None:
        """Where a matrix lies, if the micro-kernel can read it there."""
        is_plain = self._dot.per_word == 1 and self._depth == self._words
        return self._nests.rows_in_memory(x) if is_plain else None

    def _panels(self, left: _Left, corner: Place, chunk: Index) -> None:
        """Threads take groups of blocks. Each group is read in the order in which it lies."""
        nests, dtype, evaluate = self._nests, self._node.dtype, self._nests.indices.evaluate
        width, line = self._panel * self._spread, self._kernel.vectors * self._lanes
        blocks, (*batch, _) = cdiv(self._columns, width), corner
        most = _MOST_COLUMNS // width // (2 if self._kernel.is_inner else 1)
        group = even_size(blocks, max(min(blocks // _TASKS, most), 1))
        steps = scalars.minimum(cdiv(self._words, self._step) - chunk * self._steps, self._steps)
        work = self._work(group * width, self._steps * self._step)
        whole = self._in_place(part_of(self._right, (*batch, 0, 0), self._right.shape[-2:]))
        with (
            nests.loops([cdiv(blocks, group)], work) as (task,),
            nests.temporary((self._spread, self._packed_words + line), dtype) as memory,
        ):
            count = scalars.minimum(blocks - task * group, group)
            packed = Pointer(memory.at(line, dtype))
            if self._columns % self._panel and not self._is_along_depth:
                nests.ir.clear(
                    packed.base, evaluate(self._spread * self._packed_words * dtype.itemsize)
                )

            def block_at(major: Index, minor: Index) -> tuple[Index, Index]:
                step, block = (minor, major) if self._is_along_depth else (major, minor)
                return step, (task * group + block) * width

            counts = (count, steps) if self._is_along_depth else (steps, count)
            with nests.loop(0, counts[0]) as major, nests.loop(0, counts[1]) as minor:
                step, column = block_at(major, minor)
                first = (chunk * self._steps + step) * self._step
                words = scalars.minimum(self._words - first, self._step)
                if whole and whole.strides[0] == self._columns == self._panel:
                    b, is_safe = (
                        Pointer(whole.block.at(evaluate(first * width), dtype)),
                        cast(Index, 1),
                    )
                else:
                    b, is_safe = (
                        packed,
                        self._pack_right(packed, left, (*batch, first, column), words),
                    )
                # After the last block comes the next one in memory, even in the user's own loop.
                is_last = scalars.less_equal(counts[1], minor + 1)
                ahead, beside = block_at(major + is_last, scalars.select(is_last, 0, minor + 1))
                if blocks > group and not self._is_along_depth:
                    is_done = scalars.less_equal(steps, ahead)
                    ahead, beside = (
                        scalars.select(is_done, 0, ahead),
                        beside + is_done * group * width,
                    )
                k = (chunk * self._steps + ahead) * self._step * self._dot.per_word
                coming = self._prefetcher((*batch, k, beside), left.height)
                with nests.loop(0, self._panels_from(column)) as panel:
                    at = flattened((*corner, column + panel * self._panel), self._strides)
                    own = b.at(evaluate(panel * self._packed_words), dtype)
                    c, ahead_of = (
                        self._target.at(evaluate(at), dtype),
                        functools.partial(coming, panel),
                    )
                    self._multiply(left, own, c, step, first, words, is_safe, ahead_of)

    def _panels_from(self, column: Index) -> Index:
        return scalars.clamp(scalars.ceildiv(self._columns - column, self._panel), 1, self._spread)

    def _pack_right(self, packed: Pointer, left: _Left, corner: Place, words: Index) -> Index:
        """Gives 1, unless the instruction could meet a subnormal. `corner` counts in words."""
        nests, dot, lanes = self._nests, self._dot, self._lanes
        axis = len(corner) - 1 - self._is_along_depth
        most = lanes * dot.per_word if self._is_along_depth else min(self._panel, self._columns)
        width = power_below(most)
        while width > lanes and nests.probe([self._right], axis, width)[1]:
            width //= 2
        least = StackSlot(nests.ir.constant(-1, "i16").spread(max(width, 2)))

        def prepared(factors: Reg) -> Reg:
            if dot.exact:
                least.set(dots.least_magnitude(least.get(), factors))
            return (factors ^ _BIAS if dot.is_biased else factors).spread(width)

        pack = self._pack_columns if self._is_along_depth else self._pack_rows
        pack(packed, corner, words, width, prepared)
        if left.exponent is None:
            return 1
        is_safe = dots.meet_no_subnormal(left.exponent, dots.exponent_of(least.get()))
        return nests.indices.named(is_safe.cast("zext", "i64"), 0, 1)

    def _pack_rows(
        self,
        packed: Pointer,
        corner: Place,
        words: Index,
        width: int,
        prepared: Callable[[Reg], Reg],
    ) -> None:
        nests, (*batch, first, _), each = self._nests, corner, self._dot.per_word
        evaluate, lane = nests.indices.evaluate, nests.indices.lane(width)
        with (
            nests.loop(0, words) as word,
            nests.loop(0, self._panels_from(corner[-1])) as panel,
            nests.loop(0, cdiv(self._panel, width)) as piece,
        ):
            column = corner[-1] + panel * self._panel
            # A piece that steps back past the panel's start lands in columns that nobody needs.
            start, rows = scalars.minimum(column + piece * width, self._columns - width), []
            for k in ((first + word) * each + k for k in range(each)):
                is_ragged = self._words * each > self._depth
                row = scalars.minimum(k, self._depth - 1) if is_ragged else k
                factors = nests.value(self._right, (*batch, row, start + lane))
                if is_ragged:
                    factors = (evaluate(k) < self._depth).select(factors, 0)
                rows.append(prepared(factors))
            at = (panel * self._packed_words + word * self._panel + start - column) * each
            for k, part in enumerate(microkernels.interleaved(rows)):
                packed.at(evaluate(at + k * width), self._dot.dtype).store(part)

    def _pack_columns(
        self,
        packed: Pointer,
        corner: Place,
        words: Index,
        width: int,
        prepared: Callable[[Reg], Reg],
    ) -> None:
        nests, (*batch, first, column), kernel = self._nests, corner, self._kernel
        evaluate, lanes, depth = nests.indices.evaluate, self._lanes, self._depth
        vector, lines = lanes * self._dot.per_word, scalars.ceildiv(words, lanes)
        with nests.loop(0, self._panel) as c, nests.loop(0, lines * (vector // width)) as piece:
            k = first * self._dot.per_word + piece * width
            is_ragged = round_up(self._words, lanes) * self._dot.per_word > depth
            start = scalars.minimum(k, depth - width) if is_ragged else k
            at = scalars.minimum(column + c, self._columns - 1)
            factors = nests.value(self._right, (*batch, start + nests.indices.lane(width), at))
            if is_ragged:
                zeros = nests.ir.constant(0, factors.kind).spread(width)
                tail = factors.spread(width).shuffled(
                    range(-depth % width, -depth % width + width), zeros
                )
                factors = (evaluate(k) < depth).select(
                    (evaluate(k - start) > 0).select(tail, factors), zeros
                )
            line, part = piece // (vector // width), piece % (vector // width)
            slot = line * kernel.vectors + c
            if not kernel.is_inner:
                slot = (line * lanes + c % lanes) * kernel.vectors + c // lanes
            packed.at(evaluate(slot * vector + part * width), self._dot.dtype).store(
                prepared(factors)
            )
        if not kernel.is_inner:
            nests.ir.run(microkernels.transpose(kernel, nests.ir), packed.base, evaluate(lines))

    def _prefetcher(self, corner: Place, height: Index) -> Callable[[Index, Index], Sequence[Reg]]:
        """For each panel and row, its part of the right operand's block at `corner`."""
        nests, evaluate = self._nests, self._nests.indices.evaluate
        axis, through = len(corner) - 2 + self._is_along_depth, (Convert, Padded, Pointwise)
        places = corner, replaced(corner, axis, corner[axis] + 1)
        first, second = (nests.origin(self._right, at, through) for at in places)
        if not (first and second):
            return lambda *_: ()
        block, offset, dtype = first
        start, pitch = block.at(evaluate(offset), dtype), (second[1] - offset) * dtype.itemsize
        if scalars.bounds(pitch)[1] < _FAR_APART:
            return lambda *_: ()
        shape = self._step * self._dot.per_word, self._panel * self._spread
        rows, length = reversed(shape) if self._is_along_depth else shape
        shift = (cdiv(length * dtype.itemsize, piece_bytes(self._lanes)) - 1).bit_length()
        trips, each = self._step // self._unit // UNROLLED, self._kernel.rows
        calls = scalars.maximum(scalars.ceildiv(height, each), 1)
        rate = scalars.ceildiv(cdiv((rows << shift) * FULL_RATE, trips * self._spread), calls)
        fixed = [evaluate(x) for x in (pitch, shift, scalars.minimum(rate, FULL_RATE))]

        def part(panel: Index, row: Index) -> Prefetch:
            trip = (panel * calls + scalars.ceildiv(row, each)) * trips
            return Prefetch(start, fixed[0], fixed[1], evaluate(trip), fixed[2])

        return part

    def _multiply(
        self,
        left: _Left,
        panel: Reg,
        results: Reg,
        step: Index,
        first: Index,
        words: Index,
        is_safe: Index,
        coming: Callable[[Index], Sequence[Reg]],
    ) -> None:
        """One panel of results, which are added to after the first step."""
        nests, evaluate, kernel = self._nests, self._nests.indices.evaluate, self._kernel
        pitch, done, height = self._strides[-2], cast(Index, 0), left.height * is_safe
        kernels = [
            kernel._replace(rows=n) for n in (6, 4, 2, 1) if n <= min(kernel.rows, self._rows)
        ]
        if self._dot.exact:
            kernels.append(kernel._replace(dot=self._dot.exact, rows=1))
        for own in kernels:
            count = (left.height - done) // own.rows
            if own.rows == 6:  # Two rows alone leave the multipliers idle; twice four do not.
                count = scalars.maximum(count - scalars.equal(left.height % 6, 2), 0)
            runs, top = count * is_safe, done
            done += count * own.rows
            if own.dot is not self._dot:
                runs, top = left.height - height, 0
            if runs != 0:
                with nests.loop(0, runs) as block:
                    row = top + block * own.rows
                    ahead = coming(row)
                    nests.ir.run(
                        own.defined_in(nests.ir, bool(ahead)),
                        left.words.offset(evaluate(row * left.pitch + step * self._step), own.word),
                        *map(evaluate, (left.pitch, step)),
                        *(panel, evaluate(words // self._unit)),
                        results.offset(evaluate(row * pitch), own.kind),
                        *map(evaluate, (pitch, first)),
                        *ahead,
                    )
