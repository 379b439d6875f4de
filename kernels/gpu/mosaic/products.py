"""Matrix products: on the tensor cores for 16-bit floats and int8, by multiply-adds for fp32.

Each factor is seen as `[batch, rows, depth]`, and the product as `[batch, rows, columns]`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ....tracing.ir.shapes import cdiv, round_up
from ....tracing.replay.evaluate import repeat
from ...grid.registers import F32, register_dtype
from ...report import Shape, Unsupported
from .block import MOST_REGISTERS, WIDEST_ACCESS, ThreadBlock, box
from .layouts import LANE_BITS, ThreadLayout
from .staging import Staged, padded, staged_bytes, unit_of
from .tiles import MULTIPLIED, Computed, Distributed, InMemory, InRegisters, lanes_of

_SIDE = 16  # A warp's share of a product is made of squares of this side.
_UNROLLED = 4  # Steps along the depth in one trip of an fp32 product.


class Factor(NamedTuple):
    """`is_row_major` says whether neighbours in memory differ in depth."""

    tile: Distributed
    is_row_major: bool
    staged: InMemory | None


def factor(
    block: ThreadBlock, x: Any, kind: Any, shared: Sequence[int], summed: Sequence[int]
) -> Factor:
    shape, dtype = kind.shape, kind.dtype
    groups = shared, [k for k in range(len(shape)) if k not in (*shared, *summed)], summed
    sizes = tuple(math.prod(shape[k] for k in group) for group in groups)
    batch, rows, depth = ([k for k in group if shape[k] > 1] for group in groups)
    staged = None
    is_matrix = len(batch) <= len(rows) == len(depth) == 1 and max(batch or [-1]) < min(
        rows + depth
    )
    if isinstance(x, Staged) and is_matrix:
        strides = [x.strides[axes[0]] if axes else 0 for axes in (batch, rows, depth)]
        room = padded(shape, dtype)
        staged = _seen_as(x, (sizes[0], room[rows[0]], room[depth[0]]), strides)
    if isinstance(x, Distributed):
        tile = x.transposed([k for group in groups for k in group]).reshaped(sizes)
    else:
        tile = Computed(block, sizes, dtype, lambda _: x)
    return Factor(tile, max(depth or [-1]) >= max(rows or [-1]), staged)


def _seen_as(x: InMemory, shape: Shape, strides: Sequence[int], skipped: Any = 0) -> InMemory:
    base = x.base + skipped
    return InMemory(x.block, shape, x.dtype, x.region, base, strides, box(shape), WIDEST_ACCESS)


def product(block: ThreadBlock, a: Factor, b: Factor, by_rows: bool, addend: Any) -> InRegisters:
    """`addend + a @ b`. `by_rows` keeps each row in one warp if it can, which suits a softmax."""
    (batch, rows, depth), columns, dtype = a.tile.shape, b.tile.shape[1], a.tile.dtype
    shape = (batch, rows, columns)
    unit = _Cores(block, shape, dtype, by_rows) if dtype != F32 else _MultiplyAdds(block, shape)
    if unit.layout.count > 2 * MOST_REGISTERS:
        raise Unsupported(f"a product of shape {shape} does not fit a block's registers")
    addend = addend.reshaped(shape) if isinstance(addend, Distributed) else addend
    sums = lanes_of(block, addend, unit.layout)
    total = round_up(depth, unit_of(dtype))
    left = a.tile if unit.has_in_registers(a.tile, total) else a.staged
    waiting = [f for f, ready in ((a, left), (b, b.staged)) if ready is None]
    chunk = total
    while chunk > unit_of(dtype) and block.shared.free < sum(
        staged_bytes(_room(f, chunk), dtype) for f in waiting
    ):
        chunk = cdiv(chunk, 2 * unit_of(dtype)) * unit_of(dtype)
    for start in range(0, total, chunk):
        length = min(chunk, total - start)
        with block.temporaries():
            first, second = [
                (_staged(block, f, start, length), 0) if ready is None else (ready, start)
                for f, ready in ((a, left), (b, b.staged))
            ]
            if waiting:
                block.arrive()
            sums = unit.add(sums, first, second, length)
    return InRegisters(block, shape, register_dtype(dtype), unit.layout, sums, MULTIPLIED)


def _room(f: Factor, depth: int) -> Shape:
    batch, rows, unit = *f.tile.shape[:2], unit_of(f.tile.dtype)
    rows = round_up(rows, unit)
    return (batch, rows, depth) if f.is_row_major else (batch, depth, rows)


def _staged(block: ThreadBlock, f: Factor, start: int, length: int) -> InMemory:
    order, room, dtype = (0, 1, 2) if f.is_row_major else (0, 2, 1), _room(f, length), f.tile.dtype
    there = Staged(block, room, dtype, block.shared.take(staged_bytes(room, dtype)))
    source = f.tile.transposed(order)
    there.fill(source, source.shape, [(0, 0, start)[k] for k in order])
    return _seen_as(there, tuple(room[k] for k in order), [there.strides[k] for k in order])


class _Cores:
    """A warp multiplies 16 rows by 16 columns as four 8-row matrices of each factor."""

    def __init__(self, block: ThreadBlock, shape: Shape, dtype: np.dtype, by_rows: bool) -> None:
        self.block, self.dtype, self.per_word = block, dtype, 4 // dtype.itemsize
        sides = (1, _SIDE, _SIDE)
        left, steps = [cdiv(n, side) for n, side in zip(shape, sides, strict=True)], list(sides)
        self.warps = np.zeros((3, block.bits), np.int64)
        for bit in range(LANE_BITS, block.bits):
            even = [axis for axis in range(3) if not left[axis] % 2]
            if even:
                axis = even[0] if by_rows or not even[0] else max(even, key=left.__getitem__)
                self.warps[axis, bit] = steps[axis]
                left[axis], steps[axis] = left[axis] // 2, steps[axis] * 2
        self.starts = [range(0, n * step, step) for n, step in zip(left, steps, strict=True)]
        weights = self.warps.copy()
        weights[1, 2:5], weights[2, :2] = (1, 2, 4), (2, 4)
        within = [(0, row, half + k) for half in (0, 8) for row in (0, 8) for k in (0, 1)]
        squares = np.array(list(itertools.product(*self.starts)))
        self.layout = ThreadLayout((squares[:, None] + within).reshape(-1, 3).T, weights)

    def _layout(self, axis: int, depth: int, within: Any, rows: Any, depths: Any) -> ThreadLayout:
        """Of a factor whose rows are the product's `axis`. The last two weigh a lane's bits."""
        weights = np.zeros_like(self.warps)
        weights[:2] = self.warps[[0, axis]]
        weights[1:, :LANE_BITS] = rows, depths
        squares = np.array(list(itertools.product(self.starts[0], self.starts[axis], [depth])))
        return ThreadLayout((squares[:, None] + within).reshape(-1, 3).T, weights)

    def _fragments(self, axis: int, depth: int) -> ThreadLayout:
        n = self.per_word
        within = [(0, row, half + k) for half in (0, 4 * n) for row in (0, 8) for k in range(n)]
        return self._layout(axis, depth, within, (0, 0, 1, 2, 4), (n, 2 * n, 0, 0, 0))

    def has_in_registers(self, a: Distributed, depth: int) -> bool:
        """As it has if it was computed from another product, like the weights of attention."""
        return isinstance(a, InRegisters) and all(
            self._fragments(1, k).source_in(a.layout, a.shape) is not None
            for k in range(0, depth, 8 * self.per_word)
        )

    def _words(self, x: Distributed, axis: int, depth: int) -> Any:
        isa, n = self.block.isa, self.per_word
        if isinstance(x, InMemory) and (x.minor == 2 or n == 2):
            lanes = [(1, 2, 4, 8, 0), (0, 0, 0, 0, 4 * n)]
            lanes = lanes if x.minor == 2 else [(0, 0, 0, 8, 0), (1, 2, 4, 0, 8)]
            rows = x.addresses(self._layout(axis, depth, [(0, 0, 0)], *lanes), 1)
            assert rows.mask is None
            self.block.touch(x.region, is_write=False)
            return isa.matrices(rows._replace(run=4 * n), transposed=x.minor != 2)
        layout = self._fragments(axis, depth)
        held, inside = x.at(layout), self.block.inside(layout, box(x.shape)[2:])
        held = held if inside is None else jnp.where(inside, held, held.dtype.type(0))
        return isa.pack(held, self.dtype)

    def add(self, sums: Any, a: tuple[Any, int], b: tuple[Any, int], length: int) -> Any:
        batches, rows, columns = map(len, self.starts)
        batch, row, column, half = np.indices((batches, rows, columns, 2)).reshape(4, -1, 1)
        a_words = 4 * (batch * rows + row) + np.arange(4)
        b_words = 4 * (batch * columns + column) + half + [0, 2]
        for k in range(0, length, 8 * self.per_word):
            words = self._words(a[0], 1, a[1] + k), self._words(b[0], 2, b[1] + k)
            sums = self.block.isa.multiply(self.dtype, sums, *words, a_words, b_words)
        return sums


class _MultiplyAdds:
    """Each thread has a block of the product that is as square as it can be."""

    def __init__(self, block: ThreadBlock, shape: Shape) -> None:
        self.block, bits = block, [0, 0, 0]
        for _ in range(block.bits):
            left = [cdiv(size, 1 << taken) for size, taken in zip(shape, bits, strict=True)]
            if max(left) > 1:
                bits[0 if left[0] > 1 else 1 if left[1] > left[2] else 2] += 1
        weights, used = np.zeros((3, block.bits), np.int64), 0
        for axis in (2, 1, 0):
            weights[axis, used : used + bits[axis]] = 1 << np.arange(bits[axis])
            used += bits[axis]
        places = [range(0, size, 1 << taken) for size, taken in zip(shape, bits, strict=True)]
        self.layout = ThreadLayout.of(places, weights)

    def has_in_registers(self, a: Distributed, depth: int) -> bool:
        return False

    def add(self, sums: Any, a: tuple[Any, int], b: tuple[Any, int], length: int) -> Any:
        block, isa = self.block, self.block.isa

        def columns(x: InMemory, depth: Any, axis: int) -> list[Any]:
            """For each of a few depths, the factor's element for each register of the sums."""
            own, order = self.layout.mapped(np.eye(3)[[0, axis, 2]] * [[1], [1], [0]]).distinct()
            deeper = own.registers[:, :, None] + np.outer([0, 0, 1], range(_UNROLLED))[:, None]
            part = _seen_as(x, x.shape, x.strides, depth * x.strides[2])
            held = part.at(ThreadLayout(deeper.reshape(3, -1), own.weights))
            return [isa.take(held, order * _UNROLLED + k) for k in range(_UNROLLED)]

        def trip(k: Any, total: Any) -> Any:
            with block.inner():
                left, right = (
                    columns(x, first + k * _UNROLLED, axis) for (x, first), axis in ((a, 1), (b, 2))
                )
            for x, y in zip(left, right, strict=True):
                total += x * y
            return total

        for x, _ in (a, b):
            block.touch(x.region, is_write=False)
        return repeat(length // _UNROLLED, trip, isa.carried(sums))
