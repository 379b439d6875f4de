"""Cut a product's operands into blocks for each cache, and lay those out for the micro-kernel.

Packing evaluates an operand, so a weight that is cast and scaled is never stored whole. Where few
rows meet a right operand that lies along its depth, inner products spare its transposition.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.program import Window
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, even_size, round_up
from ..processor import Processor
from . import dots, formats, microkernels
from .graph import Node, Product, Remap, converted, part_of
from .indices import Place
from .lanes import Pointer, View
from .llvm import Reg, StackSlot
from .microkernels import UNROLLED, MicroKernel
from .moves import write
from .nests import Nests, power_below
from .streaming import LARGE_MATRIX
from .tiles import scratch

BLOCK_ROWS, TASKS = 256, 16
# A panel of the right operand stays in the first cache, and a block of the left in the second.
_PANEL_WORDS, _INNER_WORDS, _BLOCK_WORDS = 128, 512, 2**18
# Inner products take up to this many rows, of at least this many vectors.
INNER_ROWS, _FEWEST_VECTORS = 64, 8
# Memory is slow in short pieces, so a large matrix is packed this many columns at a time.
_WIDE, _WIDE_WORDS = 256, 64
# The left operand is packed for this many panels, since rows far apart would evict each other.
_WORTH_PACKING = 4
_BIAS = 0x80

_Prepare = Callable[[Reg], Reg]


class Left(NamedTuple):
    """`height` rows of words, and for bf16 their least exponent."""

    words: Reg
    pitch: Index
    height: Index
    exponent: Reg | None = None


class Right(NamedTuple):
    """The first panel. `is_safe` is 1, unless the instruction could meet a subnormal."""

    words: Reg
    pitch: Index  # That of an inner product's columns.
    is_safe: Index = 1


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


class Packer:
    """The depth is `words` long. A block of the left operand is `height` rows of `steps` steps,
    and one of the right is `spread` panels of `panel` columns and one `step`."""

    def __init__(self, nests: Nests, node: Product) -> None:
        processor, lanes, rank = nests.processor, nests.processor.lanes, len(node.shape)
        self._nests, self._lanes = nests, lanes
        (self._rows, self._columns), self._depth = node.shape[-2:], node.operands[0].shape[-1]
        self._dot = dot = dots.dot_for(processor, node, max(self._depth // lanes, 1))
        self._left, self.right = (converted(x, dot.dtype) for x in node.operands)
        self.is_along_depth = (
            self._depth >= lanes * dot.per_word
            and nests.is_scattered(self.right, rank - 1)
            and not nests.is_scattered(self.right, rank - 2)
        )
        if is_inner := self.is_along_depth and _may_be_inner(node, processor):
            rows, vectors, most = 4, 3 if processor.registers < 32 else 6, _INNER_WORDS
        else:
            rows, vectors, most = 6, _vectors(processor, self._columns), _PANEL_WORDS
        kind = formats.register_kind(node.dtype)
        self.kernel = kernel = MicroKernel(dot, kind, lanes, rows, vectors, is_inner)
        self.panel, self.spread = vectors * lanes // kernel.unit, 1
        if not self.is_along_depth and self._depth * self._columns >= LARGE_MATRIX:
            panels, widest = cdiv(self._columns, self.panel), _WIDE // self.panel
            if self._rows <= INNER_ROWS:
                self.spread, most = even_size(panels, widest), _WIDE_WORDS
            else:
                self.spread = min(cdiv(panels, TASKS), widest)
        self.words = round_up(cdiv(self._depth, dot.per_word), UNROLLED * kernel.unit)
        self.height = even_size(self._rows, BLOCK_ROWS, rows)
        self.step = round_up(even_size(self.words, most), max(UNROLLED * kernel.unit, lanes))
        # Inner products go over the whole left block for each few columns.
        block_words = _BLOCK_WORDS * lanes // 32 if is_inner else _BLOCK_WORDS
        most_steps = max(block_words // (self.height * self.step), 1)
        self.steps = even_size(cdiv(self.words, self.step), most_steps)
        # An odd number of vectors, so that rows do not evict each other.
        self.left_pitch = (self.steps * self.step // lanes + 1 + UNROLLED | 1) * lanes
        # Before each panel is one spare row.
        self.spare = vectors * lanes
        self._column_pitch = self.step + lanes * is_inner
        self.panel_pitch = self._column_pitch * self.panel + self.spare

    def panels_from(self, column: Index) -> Index:
        return scalars.clamp(scalars.ceildiv(self._columns - column, self.panel), 1, self.spread)

    def _in_place(self, x: Node) -> View | None:
        """Where a matrix lies, if the micro-kernel can read it there."""
        is_plain = self._dot.per_word == 1 and self._depth == self.words
        return self._nests.rows_in_memory(x) if is_plain else None

    def pack_left(self, block: Pointer, corner: Place, rows: Index) -> Left:
        """Here and below, a `corner` counts the depth in words."""
        nests, dot, evaluate = self._nests, self._dot, self._nests.indices.evaluate
        (*batch, row, first), each, ir = corner, dot.per_word, nests.ir
        vector, pitch = self._lanes * each, self.left_pitch * each
        shape = height, depth = self.height, min(self.steps * self.step * each, self._depth)
        # A block at a far edge steps back to be whole, and the pointer skips what it repeats.
        down = scalars.maximum(row + height - self._rows, 0)
        across = scalars.maximum(first * each + depth - self._depth, 0)
        top = scalars.minimum(row, self._rows - height)
        start = scalars.minimum(first * each, self._depth - depth)
        part = part_of(self._left, (*batch, top, start), shape)
        if self._columns < _WORTH_PACKING * self.panel and (view := self._in_place(part)):
            words = view.block.at(evaluate(down * view.strides[0] + across), dot.dtype)
            return Left(words, view.strides[0], rows)
        buffer = scratch((height, pitch), dot.dtype)
        nests.blocks[buffer] = block
        valid = shape if nests.is_scattered(part, 1) else (rows + down, depth)
        write(nests, Window.box(buffer, (0, vector), shape, valid), part)
        if self._depth % (UNROLLED * vector):
            zeros = formats.literal(ir, np.zeros((), dot.dtype)).spread(UNROLLED * vector)
            with nests.loop(0, rows) as r:
                block.at(evaluate((r + down) * pitch + vector + depth), dot.dtype).store(zeros)
        words = block.at(evaluate(down * pitch + vector + across), dot.dtype)
        vectors = scalars.ceildiv(depth - across, vector)
        sizes = (words, *map(evaluate, (self.left_pitch, rows, vectors)))
        if dot.is_biased:
            ir.run(microkernels.unbias(self.kernel, ir), *sizes)
        least = ir.call(microkernels.scan(ir, self._lanes), "i32", 1, sizes) if dot.exact else None
        return Left(words, self.left_pitch, rows, least)

    def pack_right(self, packed: Pointer, corner: Place, words: Index, left: Left) -> Right:
        nests, dot, lanes, (*batch, first, _) = self._nests, self._dot, self._lanes, corner
        whole = self._in_place(part_of(self.right, (*batch, 0, 0), self.right.shape[-2:]))
        if whole and whole.strides[0] == self._columns == self.panel:
            return Right(whole.block.at(nests.indices.evaluate(first * self.panel), dot.dtype), 0)
        if self.kernel.is_inner and (right := self._columns_in_place(corner, words, left)):
            return right
        axis = len(corner) - 1 - self.is_along_depth
        most = lanes * dot.per_word if self.is_along_depth else min(self.panel, self._columns)
        width = power_below(most)
        while width > lanes and nests.probe([self.right], axis, width)[1]:
            width //= 2
        least = StackSlot(nests.ir.constant(-1, "i16").spread(max(width, 2)))

        def prepared(factors: Reg) -> Reg:
            if dot.exact:
                least.set(dots.least_magnitude(least.get(), factors))
            return (factors ^ _BIAS if dot.is_biased else factors).spread(width)

        pack = self._pack_columns if self.is_along_depth else self._pack_rows
        pack(packed, corner, words, width, prepared)
        is_safe = self._is_safe(left, dots.exponent_of(least.get())) if dot.exact else 1
        return Right(packed.base, self._column_pitch, is_safe)

    def _is_safe(self, left: Left, exponent: Reg) -> Index:
        assert left.exponent
        is_safe = dots.meet_no_subnormal(left.exponent, exponent)
        return self._nests.indices.named(is_safe.cast("zext", "i64"), 0, 1)

    def _columns_in_place(self, corner: Place, words: Index, left: Left) -> Right | None:
        """A weight stored as `[n, k]` has its words side by side already."""
        nests, dot, (*batch, first, column) = self._nests, self._dot, corner
        turned = Remap(
            (self._columns, self._depth), dot.dtype, (self.right,), lambda at: (*batch, *at[::-1])
        )
        view = nests.rows_in_memory(turned)
        if not view or dot.is_biased or self.words * dot.per_word != self._depth:
            return None
        if scalars.alignment(view.strides[0]) % dot.per_word:
            return None
        pitch, evaluate = view.strides[0] // dot.per_word, nests.indices.evaluate
        start = view.block.at(evaluate((column * pitch + first) * dot.per_word), dot.dtype)
        if not dot.exact:
            return Right(start, pitch)
        sizes = (
            pitch,
            scalars.minimum(self._columns - column, self.panel),
            words // (UNROLLED * self._lanes),
        )
        scan = microkernels.scan(nests.ir, UNROLLED * self._lanes)
        least = nests.ir.call(scan, "i32", 1, (start, *map(evaluate, sizes)))
        return Right(start, pitch, self._is_safe(left, least))

    def _pack_rows(
        self, packed: Pointer, corner: Place, words: Index, width: int, prepared: _Prepare
    ) -> None:
        nests, (*batch, first, leftmost), each = self._nests, corner, self._dot.per_word
        evaluate, lane = nests.indices.evaluate, nests.indices.lane(width)
        is_ragged = self.words * each > self._depth
        with (
            nests.loop(0, words) as word,
            nests.loop(0, self.panels_from(leftmost)) as panel,
            nests.loop(0, cdiv(self.panel, width)) as piece,
        ):
            column, rows = leftmost + panel * self.panel, []
            # A piece that steps back past the panel's start lands in columns that nobody needs.
            start = scalars.minimum(column + piece * width, self._columns - width)
            for k in ((first + word) * each + k for k in range(each)):
                row = scalars.minimum(k, self._depth - 1) if is_ragged else k
                factors = nests.value(self.right, (*batch, row, start + lane))
                if is_ragged:
                    factors = (evaluate(k) < self._depth).select(factors, 0)
                rows.append(prepared(factors))
            at = (panel * self.panel_pitch + word * self.panel + start - column) * each
            for k, part in enumerate(microkernels.interleaved(rows)):
                packed.at(evaluate(at + k * width), self._dot.dtype).store(part)

    def _pack_columns(
        self, packed: Pointer, corner: Place, words: Index, width: int, prepared: _Prepare
    ) -> None:
        nests, (*batch, first, column), kernel = self._nests, corner, self.kernel
        evaluate, lanes, depth = nests.indices.evaluate, self._lanes, self._depth
        vector, lines = lanes * self._dot.per_word, scalars.ceildiv(words, lanes)
        is_ragged, pieces = (
            round_up(self.words, lanes) * self._dot.per_word > depth,
            vector // width,
        )
        with nests.loop(0, self.panel) as c, nests.loop(0, lines * pieces) as piece:
            k = first * self._dot.per_word + piece * width
            start = scalars.minimum(k, depth - width) if is_ragged else k
            place = (
                start + nests.indices.lane(width),
                scalars.minimum(column + c, self._columns - 1),
            )
            factors = nests.value(self.right, (*batch, *place)).spread(width)
            if is_ragged:
                zeros, repeated = nests.ir.constant(0, factors.kind).spread(width), -depth % width
                tail = factors.shuffled(range(repeated, repeated + width), zeros)
                factors = (evaluate(k - start) > 0).select(tail, factors)
                factors = (evaluate(k) < depth).select(factors, zeros)
            slot = c * (self._column_pitch // lanes) + piece // pieces
            if not kernel.is_inner:  # Each square lies where its transpose belongs.
                slot = (piece // pieces * lanes + c % lanes) * kernel.vectors + c // lanes
            at = evaluate(slot * vector + piece % pieces * width)
            packed.at(at, self._dot.dtype).store(prepared(factors))
        if not kernel.is_inner:
            nests.ir.run(microkernels.transpose(kernel, nests.ir), packed.base, evaluate(lines))
