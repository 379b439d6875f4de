"""bf16 and int8 products on Intel's matrix unit, AMX.

The unit takes subnormals for zero. So bf16 operands are scanned first, and any that could meet one
go to multiply-adds that sum in the unit's own order.
"""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.program import Window
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, dense_strides, round_up
from ..processor import Processor
from . import dots, microkernels
from .graph import Node, Pointwise, Product, Remap, part_of
from .indices import Place, flattened
from .lanes import LINE_BYTES, Pointer, View
from .llvm import Reg, StackSlot, Writer
from .moves import fill, write
from .nests import Nests
from .tiles import INT32, scratch

# A register of the unit is 16 rows of one line. Four of them hold a square block of results.
_ROWS, _SIDE, _WORDS = 16, 32, LINE_BYTES // 4
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[LINE_BYTES] * 8, *[_ROWS] * 8)
_INSTRUCTIONS = {
    np.dtype(jnp.bfloat16): ("amx-bf16", "tdpbf16ps"),
    np.dtype(np.int8): ("amx-int8", "tdpbssd"),
}
# The columns that one thread takes stay in its second cache.
_CACHED_BYTES = 2**19
_FALLBACK_ROWS = 4


def dtypes_of(processor: Processor) -> list[np.dtype]:
    return [dtype for dtype, (feature, _) in _INSTRUCTIONS.items() if feature in processor.features]


def takes(processor: Processor, node: Product) -> bool:
    (a, b), total = node.operands, node.dtype
    is_usual = a.dtype == b.dtype and total == (INT32 if a.dtype == np.int8 else np.float32)
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    is_large = min(rows, columns, depth) >= _ROWS and not depth * a.dtype.itemsize % 4
    return a.dtype in dtypes_of(processor) and is_usual and is_large


def frame_of(node: Product) -> tuple[int, ...]:
    return (*node.shape[:-2], *(round_up(size, _SIDE) for size in node.shape[-2:]))


class _Packed(NamedTuple):
    """Rows of 32-bit words, `pitch` words apart. Each word holds neighbours along the depth."""

    block: Pointer
    pitch: int


def _pitch(words: int) -> int:
    """An odd number of lines, so that a register's rows do not evict each other."""
    return (cdiv(words, _WORDS) | 1) * _WORDS


class MatrixUnit:
    def __init__(self, nests: Nests, node: Product, target: Pointer) -> None:
        self._nests, self._node, self._target = nests, node, target
        *self._batch, self._rows, self._columns = node.shape
        self._dtype, self._depth = node.operands[0].dtype, node.operands[0].shape[-1]
        self._per_word = 4 // self._dtype.itemsize
        self._words = round_up(self._depth // self._per_word, _WORDS)
        self._frame = frame_of(node)

    def emit(self) -> None:
        nests, (height, width), words = self._nests, self._frame[-2:], self._words
        wanted = self._node.rows
        with (
            nests.loops(self._batch, height * width * words // 8) as batch,
            nests.temporary((height, _pitch(words)), INT32) as left,
            nests.temporary((words, _pitch(width)), INT32) as right,
        ):
            a, b = _Packed(left, _pitch(words)), _Packed(right, _pitch(width))
            self._pack_left(a, batch, wanted)
            self._pack_right(b, batch)
            is_safe = None
            if self._dtype != np.int8:
                least = [self._least_exponent(*x) for x in ((a, height, words), (b, words, width))]
                is_safe = dots.meet_no_subnormal(*least)
            self._blocks(a, b, batch, wanted, is_safe)

    def _clear(self, x: _Packed, first: Index, stop: int) -> None:
        evaluate = self._nests.indices.evaluate
        start = x.block.at(evaluate(first * x.pitch), INT32)
        self._nests.ir.clear(start, evaluate((stop - first) * x.pitch * 4))

    def _pack_left(self, a: _Packed, batch: Place, wanted: Index) -> None:
        height, shape = self._frame[-2], (self._rows, self._depth)
        first = wanted if self._depth == self._words * self._per_word else 0
        if first != height:
            self._clear(a, first, height)
        buffer = scratch((height, a.pitch * self._per_word), self._dtype)
        self._nests.blocks[buffer] = a.block
        window = Window.box(buffer, (0, 0), shape, (wanted, self._depth))
        write(self._nests, window, part_of(self._node.operands[0], (*batch, 0, 0), shape))

    def _pack_right(self, b: _Packed, batch: Place) -> None:
        nests, each, columns = self._nests, self._per_word, self._columns
        shape, frame = (self._depth // each, columns), (self._words, b.pitch)
        if shape != (self._words, self._frame[-1]):
            self._clear(b, 0, self._words)
        right = part_of(self._node.operands[1], (*batch, 0, 0), (self._depth, columns))
        if not nests.is_scattered(right, 1):
            rows = (
                Remap(shape, self._dtype, (right,), lambda at, k=k: (at[0] * each + k, at[1]))
                for k in range(each)
            )
            fill(nests, b.block, Pointwise(shape, INT32, tuple(rows), _joined), frame)
            return
        # It lies along its depth, so its words are there already, and need only be transposed.
        with nests.temporary(shape, INT32) as block:
            turned = Remap((columns, self._depth), self._dtype, (right,), lambda at: at[::-1])
            fill(nests, block, turned)
            words = Node(shape, INT32, ())
            nests.views[words] = View(block, (1, shape[0]))
            fill(nests, b.block, words, frame)

    def _least_exponent(self, x: _Packed, rows: int, words: int) -> Reg:
        ir = self._nests.ir
        sizes = map(ir.constant, (x.pitch, rows, words // _WORDS))
        return ir.call(microkernels.scan(ir, _WORDS), "i32", 1, [x.block.at(0, INT32), *sizes])

    def _blocks(
        self, a: _Packed, b: _Packed, batch: Place, wanted: Index, is_safe: Reg | None
    ) -> None:
        nests, ir, evaluate = self._nests, self._nests.ir, self._nests.indices.evaluate
        (height, width), strides = self._frame[-2:], dense_strides(self._frame)
        blocks = width // _SIDE
        group = min(max(_CACHED_BYTES // (4 * self._words * _SIDE), 1), blocks)
        counts = [cdiv(blocks, group), height // _SIDE]
        with nests.loops(counts, _SIDE * group * _SIDE * self._words // 8) as (part, down):
            count = scalars.minimum(blocks - part * group, group)
            row, column = down * _SIDE, part * group * _SIDE
            c = self._target.at(evaluate(flattened((*batch, row, column), strides)), INT32)
            # Rows that nobody needs are products of zeros, with no depth.
            depth = scalars.select(scalars.less(row, wanted), self._words // _WORDS, 0)
            args = (
                *(
                    a.block.at(evaluate(row * a.pitch), INT32),
                    b.block.at(evaluate(column), INT32),
                    c,
                ),
                *map(evaluate, (4 * a.pitch, 4 * b.pitch, 4 * width, depth, count)),
            )
            by_unit = functools.partial(ir.run, _by_unit(ir, _INSTRUCTIONS[self._dtype][1]), *args)
            if is_safe is None:
                by_unit()
            else:
                ir.branch(is_safe, by_unit, lambda: ir.run(_by_vectors(ir), *args))


def _joined(*parts: Reg) -> Reg:
    bits = 32 // len(parts)
    shifted = (part.resized("i32", is_signed=False) << bits * k for k, part in enumerate(parts))
    return functools.reduce(operator.or_, shifted)


# The two operands and the results, their pitches in bytes, lines of depth, and blocks in a row.
_PARAMETERS = ("ptr",) * 3 + ("i64",) * 5


def _by_unit(ir: Writer, name: str) -> str:
    """Registers 0 to 3 hold the results, 4 and 5 the left operand, and 6 and 7 the right."""
    if name in ir:
        return name

    def run(instruction: str, *args: Reg | int) -> None:
        regs = (ir.constant(x, "i8") if isinstance(x, int) else x for x in args)
        ir.run(f"llvm.x86.{instruction}", *regs)

    quarters = list(enumerate(itertools.product(range(2), repeat=2)))
    with ir.function(name, _PARAMETERS) as (a, b, c, a_pitch, b_pitch, c_pitch, depth, count):
        run("ldtilecfg", ir.data(_CONFIGURATION))  # Other libraries change it on these threads.
        with ir.count(ir.constant(0), count) as block:
            for total, _ in quarters:
                run("tilezero", total)
            with ir.count(ir.constant(0), depth) as k:
                left = a.offset(k * LINE_BYTES)
                right = b.offset(k * _ROWS * b_pitch + block * (4 * _SIDE))
                for total, (i, j) in quarters:
                    if not j:
                        run("tileloadd64", 4 + i, left.offset(a_pitch * (i * _ROWS)), a_pitch)
                    if not i:
                        run("tileloadd64", 6 + j, right.offset(j * LINE_BYTES), b_pitch)
                    run(name, total, 4 + i, 6 + j)
            for total, (i, j) in quarters:
                place = c_pitch * (i * _ROWS) + block * (4 * _SIDE) + j * LINE_BYTES
                run("tilestored64", total, c.offset(place), c_pitch)
        run("tilerelease")
    return name


def _by_vectors(ir: Writer) -> str:
    """For each line of depth, the unit sums the even and the odd products apart."""
    if (name := "tdpbf16ps_by_vectors") in ir:
        return name

    zero, start = ir.constant(0, "float").spread(_SIDE), ir.constant(0)
    with (
        ir.function(name, _PARAMETERS) as (a, b, c, a_pitch, b_pitch, c_pitch, depth, count),
        ir.count(start, count) as block,
        ir.count(start, ir.constant(_SIDE // _FALLBACK_ROWS)) as group,
    ):
        rows = [group * _FALLBACK_ROWS + r for r in range(_FALLBACK_ROWS)]
        places = [c.offset(row * c_pitch + block * (4 * _SIDE)) for row in rows]
        for place in places:
            place.store(zero)
        with ir.count(start, depth) as line:
            sums = [[StackSlot(zero), StackSlot(zero)] for _ in rows]
            with ir.count(line * _WORDS, (line + 1) * _WORDS) as k:
                right = dots.bf16_halves(
                    b.offset(k * b_pitch + block * (4 * _SIDE)).load("i32", _SIDE)
                )
                for row, pair in zip(rows, sums, strict=True):
                    left = dots.bf16_halves(a.offset(row * a_pitch + k * 4).load("i32"))
                    for x, y, total in zip(left, right, pair, strict=True):
                        total.set(x.intrinsic("fma", y, total.get()))
            for place, (even, odd) in zip(places, sums, strict=True):
                place.store(place.load("float", _SIDE) + (even.get() + odd.get()))
    return name
