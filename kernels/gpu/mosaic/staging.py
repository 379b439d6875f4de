"""The factors of a matrix product, in shared memory."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from ....tracing.ir.shapes import dense_strides, round_up, without_units
from ...report import Shape
from .block import WIDEST_ACCESS, ByteRange, ThreadBlock, box
from .layouts import ThreadLayout, coalesced
from .tiles import Distributed, InMemory, InRegisters, Viewed, lanes_of

_NARROWEST_COPY = 4  # In bytes.


def unit_of(dtype: np.dtype) -> int:
    """The depth that a tensor core takes at once. Rows are padded to it too."""
    return max(16, 32 // dtype.itemsize)


def padded(shape: Shape, dtype: np.dtype) -> Shape:
    """With the last two axes that are longer than 1 in whole units."""
    last = [axis for axis, size in enumerate(shape) if size > 1][-2:]
    unit = unit_of(dtype)
    return tuple(round_up(size, unit) if k in last else size for k, size in enumerate(shape))


def _strides(shape: Shape, dtype: np.dtype) -> list[int]:
    """Rows are one access longer than they need be, so that eight lie in different banks."""
    *outer, row = without_units(padded(shape, dtype))
    steps = iter(dense_strides((*outer, row + WIDEST_ACCESS // dtype.itemsize)))
    return [next(steps) if size > 1 else 0 for size in shape]


def staged_bytes(shape: Shape, dtype: np.dtype) -> int:
    *outer, row = without_units(padded(shape, dtype))
    return math.prod(outer) * (row * dtype.itemsize + WIDEST_ACCESS)


class Staged(InMemory):
    """A tile in shared memory, with zeros around it up to its padded shape."""

    def __init__(
        self, block: ThreadBlock, shape: Shape, dtype: np.dtype, region: ByteRange, slot: Any = 0
    ) -> None:
        base = region.start // dtype.itemsize + slot * (
            staged_bytes(shape, dtype) // dtype.itemsize
        )
        strides, limits = _strides(shape, dtype), box(padded(shape, dtype))
        super().__init__(block, shape, dtype, region, base, strides, limits, WIDEST_ACCESS)
        self.slot = slot

    def reshaped(self, shape: Shape) -> Distributed:
        if without_units(shape) != without_units(self.shape):
            return super().reshaped(shape)
        return Staged(self.block, shape, self.dtype, self.region, self.slot)

    def fill(self, source: Any, shape: Shape, origin: Any = 0) -> None:
        """Start to fill it from `origin` on in a tile of `shape`. `block.arrive` ends that."""
        block, room = self.block, padded(self.shape, self.dtype)
        whole = coalesced(room, block.bits, WIDEST_ACCESS // self.dtype.itemsize)
        layout = whole.shifted(origin)
        if isinstance(source, InRegisters):
            if (np.add(origin, room) > shape).any():
                self.write(whole, block.isa.spread(source.registers.dtype.type(0), whole.count))
            held = source.layout.shifted(np.negative(origin))
            spans = [held.reach(axis) for axis in range(len(room))]
            is_used = [
                (most >= 0) & (least < n) for (least, most), n in zip(spans, room, strict=True)
            ]
            used = np.flatnonzero(np.all(is_used, 0))
            mask = block.inside(source.layout.only(used), box(shape))
            self.write(held.only(used), block.isa.take(source.registers, used), mask)
        elif not self._copy(source, shape, whole, layout):
            lanes, inside = lanes_of(block, source, layout), block.inside(layout, box(shape))
            self.write(
                whole, lanes if inside is None else jnp.where(inside, lanes, lanes.dtype.type(0))
            )
        block.sent(self.region)

    def _copy(self, source: Any, shape: Shape, whole: ThreadLayout, layout: ThreadLayout) -> bool:
        """Start asynchronous copies, if the source is aligned runs of global memory."""
        block, there = self.block, layout
        while isinstance(source, Viewed):
            source, there = source.source, source.back(there)
        if not isinstance(source, InMemory) or source.region.owner == block.shared.name:
            return False
        assert self.minor is not None
        run = math.gcd(source.longest_run(there), self.longest_run(whole), shape[self.minor])
        if run * self.dtype.itemsize < _NARROWEST_COPY:
            return False
        inside = block.inside(layout.only(slice(None, None, run)), box(shape))
        is_first = block.is_first_holder(whole.only(slice(None, None, run)))
        addresses = source.addresses(there, run, inside), self.addresses(whole, run, is_first)
        block.touch(source.region, is_write=False)
        block.touch(self.region, is_write=True)
        block.isa.copy(*addresses)
        return True
