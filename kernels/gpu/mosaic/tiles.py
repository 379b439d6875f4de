"""A tile is a function from a layout to the registers that hold it so.

Loads and cheap arithmetic are done in whatever layout is asked for. A tile that is already in
registers reaches another layout through shared memory, unless each thread has what it needs.
A tile whose elements are all alike is a plain scalar.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....tracing.ir.shapes import dense_strides, without_units
from ...grid.body import all_of
from ...report import Shape
from .block import WIDEST_ACCESS, ByteRange, Limit, Stack, ThreadBlock, box
from .instructions import Addresses
from .layouts import ThreadLayout

# A layout's priority, by what made it. Where two meet, the lower is converted.
ARBITRARY, REDUCED, MULTIPLIED = range(3)
_BANK_BYTES = 128


class Distributed:
    """`depth` is the length of the chain of work that each new layout repeats."""

    depth = 0

    def __init__(self, block: ThreadBlock, shape: Shape, dtype: np.dtype) -> None:
        self.block, self.shape, self.dtype = block, tuple(shape), dtype

    def at(self, layout: ThreadLayout) -> Any:
        distinct, order = layout.distinct()
        registers = self.block.once((self, distinct), lambda: self._make(distinct))
        return self.block.isa.take(registers, order)

    def _make(self, layout: ThreadLayout) -> Any:
        raise NotImplementedError

    def materialised(self) -> InRegisters:
        layout = self.block.usual(self.shape)
        return InRegisters(self.block, self.shape, self.dtype, layout, self.at(layout))

    def viewed(self, shape: Shape, matrix: Any, origin: Any = 0) -> Distributed:
        """The tile whose element at `place` is this one's at `matrix @ place + origin`."""
        return Viewed(self, shape, lambda layout: layout.mapped(matrix, origin))

    def broadcast(self, shape: Shape, axes: Sequence[int] | None = None) -> Distributed:
        if math.prod(shape) == math.prod(self.shape):
            return self.reshaped(shape)
        matrix = np.eye(len(shape))[list(range(len(shape)) if axes is None else axes)]
        return self.viewed(shape, matrix * (np.array(self.shape) > 1)[:, None])

    def transposed(self, order: Sequence[int]) -> Distributed:
        shape, moving = tuple(self.shape[k] for k in order), [k for k in order if self.shape[k] > 1]
        if moving == sorted(moving):
            return self.reshaped(shape)
        return self.viewed(shape, np.eye(len(order))[list(order)].T)

    def reshaped(self, shape: Shape) -> Distributed:
        if shape == self.shape:
            return self
        if without_units(shape) != without_units(self.shape):
            return Reshaped(self, shape)
        matrix = np.zeros((len(self.shape), len(shape)))
        matrix[np.array(self.shape) > 1, np.array(shape) > 1] = 1
        return self.viewed(shape, matrix)


def lanes_of(block: ThreadBlock, x: Any, layout: ThreadLayout) -> Any:
    """The registers of a tile or a scalar."""
    return x.at(layout) if isinstance(x, Distributed) else block.isa.spread(x, layout.count)


def as_tile(block: ThreadBlock, x: Any, shape: Shape, dtype: np.dtype) -> Distributed:
    return x if isinstance(x, Distributed) else Computed(block, shape, dtype, lambda _: x)


def simplest(x: Any) -> Any:
    """A tile of one element as a scalar."""
    if not isinstance(x, Distributed) or math.prod(x.shape) > 1:
        return x
    rank = len(x.shape)
    everywhere = ThreadLayout(np.zeros((rank, 1)), np.zeros((rank, x.block.bits)))
    return x.block.isa.scalar(x.at(everywhere))


class Computed(Distributed):
    def __init__(
        self,
        block: ThreadBlock,
        shape: Shape,
        dtype: np.dtype,
        make: Callable[[ThreadLayout], Any],
        operands: Sequence[Any] = (),
    ) -> None:
        super().__init__(block, shape, dtype)
        self.make = make
        self.depth = max((1 + x.depth for x in operands if isinstance(x, Distributed)), default=0)

    def _make(self, layout: ThreadLayout) -> Any:
        return self.block.isa.spread(self.make(layout), layout.count)


class Viewed(Distributed):
    def __init__(
        self, source: Distributed, shape: Shape, back: Callable[[ThreadLayout], ThreadLayout]
    ) -> None:
        super().__init__(source.block, shape, source.dtype)
        self.source, self.back = source, back
        self.depth = source.depth + bool(source.depth)

    def _make(self, layout: ThreadLayout) -> Any:
        return self.source.at(self.back(layout))


class Reshaped(Distributed):
    def __init__(self, source: Distributed, shape: Shape) -> None:
        super().__init__(source.block, shape, source.dtype)
        self.source, self.depth = source, source.depth + 1

    def _make(self, layout: ThreadLayout) -> Any:
        if (before := layout.reshaped(self.shape, self.source.shape)) is not None:
            return self.source.at(before)
        return self.source.materialised().convert_layout(self.shape, layout)

    def reshaped(self, shape: Shape) -> Distributed:
        return self.source.reshaped(shape)


class InRegisters(Distributed):
    """`layout` has each element once, and lays out each axis on its own."""

    def __init__(
        self,
        block: ThreadBlock,
        shape: Shape,
        dtype: np.dtype,
        layout: ThreadLayout,
        registers: Any,
        priority: int = ARBITRARY,
    ) -> None:
        super().__init__(block, shape, dtype)
        self.layout, self.registers, self.priority = layout, registers, priority

    def _make(self, layout: ThreadLayout) -> Any:
        order = layout.source_in(self.layout, self.shape)
        if order is None:
            return self.convert_layout(self.shape, layout)
        return self.block.isa.take(self.registers, order)

    def materialised(self) -> InRegisters:
        return self

    def convert_layout(self, shape: Shape, layout: ThreadLayout) -> Any:
        """The registers of a layout of this tile, seen in `shape`, by way of memory."""
        block, size = self.block, self.dtype.itemsize
        strides = new_strides = dense_strides(self.shape)
        if shape != self.shape:
            new_strides = dense_strides(shape)
        elif len(shape) > 1 and not shape[-1] * size % _BANK_BYTES:
            # Pad the rows, or a column would lie in one shared-memory bank and be read serially.
            padded = (*shape[:-1], shape[-1] + WIDEST_ACCESS // size)
            strides = new_strides = dense_strides(padded)
        needed = strides[0] * self.shape[0] * size
        with block.temporaries():
            stack = block.stack_for(needed)
            there = InMemory.on(block, stack, stack.take(needed), self.shape, self.dtype, strides)
            there.write(self.layout, self.registers)
            return InMemory.on(block, stack, there.region, shape, self.dtype, new_strides).at(
                layout
            )

    def _relaid(self, shape: Shape, layout: ThreadLayout) -> InRegisters:
        return InRegisters(self.block, shape, self.dtype, layout, self.registers, self.priority)

    def transposed(self, order: Sequence[int]) -> Distributed:
        shape = tuple(self.shape[k] for k in order)
        return self._relaid(shape, self.layout.mapped(np.eye(len(order))[list(order)]))

    def reshaped(self, shape: Shape) -> Distributed:
        if shape == self.shape:
            return self
        if without_units(shape) == without_units(self.shape):
            matrix = np.zeros((len(shape), len(self.shape)))
            matrix[np.array(shape) > 1, np.array(self.shape) > 1] = 1
            layout: ThreadLayout | None = self.layout.mapped(matrix)
        else:
            layout = self.layout.reshaped(self.shape, shape)
        # Lanes that were outside must not come to stand for elements.
        if layout and layout.is_separable():
            before, after = self.layout.elements(self.shape), layout.elements(shape)
            if np.array_equal(before, after):
                return self._relaid(shape, layout)
        return super().reshaped(shape)


class InMemory(Distributed):
    """The element at `place` is number `base + strides @ place` of the region's memory.

    Lanes outside `limits` are zero, and are not written. Each of `gathers` is a tile of indices,
    their stride and their bound. Runs of up to `alignment` elements along the axis of stride 1
    are aligned, and lie wholly inside or wholly outside.
    """

    def __init__(
        self,
        block: ThreadBlock,
        shape: Shape,
        dtype: np.dtype,
        region: ByteRange,
        base: Any,
        strides: Sequence[int],
        limits: Sequence[Limit],
        alignment: int,
        gathers: Sequence[tuple[Any, int, int]] = (),
    ) -> None:
        super().__init__(block, shape, dtype)
        self.region, self.base, self.strides = region, base, list(strides)
        self.limits, self.alignment, self.gathers = limits, alignment, gathers
        self.minor = next((k for k, n in enumerate(shape) if n > 1 and strides[k] == 1), None)

    @staticmethod
    def on(
        block: ThreadBlock,
        stack: Stack,
        region: ByteRange,
        shape: Shape,
        dtype: np.dtype,
        strides: Sequence[int],
    ) -> InMemory:
        """A tile at the start of a region of scratch."""
        steps = (n if step == 1 else step for n, step in zip(shape, strides, strict=True) if n > 1)
        alignment = math.gcd(WIDEST_ACCESS, *steps)
        base = first_element(stack, region, dtype)
        return InMemory(block, shape, dtype, region, base, strides, box(shape), alignment)

    def longest_run(self, layout: ThreadLayout) -> int:
        run = math.gcd(self.alignment, WIDEST_ACCESS // self.dtype.itemsize, layout.count)
        if self.minor is None:
            return 1
        along = np.eye(len(self.shape), dtype=np.int64)[self.minor][:, None, None]
        while run > 1:
            runs = layout.registers.reshape(len(self.shape), -1, run)
            starts = np.concatenate([runs[self.minor, :, 0], layout.weights[self.minor]])
            if not (starts % run).any() and (runs == runs[..., :1] + along * np.arange(run)).all():
                break
            run //= 2
        return run

    def addresses(self, layout: ThreadLayout, run: int, mask: Any = None) -> Addresses:
        """`mask` has a register for each run."""
        block, heads = self.block, layout.only(slice(None, None, run))
        line, tests = heads.mapped([self.strides]), [mask, block.inside(heads, self.limits)]
        base = block.of_thread(line.weights[0]) + self.base
        if self.gathers:
            base = block.isa.take(base, np.zeros(heads.count, int))
        for indices, stride, bound in self.gathers:
            index = lanes_of(block, indices, heads)
            base += index * np.int32(stride)
            tests += [index >= 0, index < bound]
        return Addresses(
            self.region.memory, self.dtype, base, line.registers[0], all_of(tests), run
        )

    def _make(self, layout: ThreadLayout) -> Any:
        at = self.addresses(layout, self.longest_run(layout))
        self.block.touch(self.region, is_write=False)
        return self.block.isa.load(at)

    def write(self, layout: ThreadLayout, registers: Any, mask: Any = None) -> None:
        run = self.longest_run(layout) if mask is None else 1
        is_first = self.block.is_first_holder(layout.only(slice(None, None, run)))
        at = self.addresses(layout, run, all_of([mask, is_first]))
        self.block.touch(self.region, is_write=True)
        self.block.isa.store(at, registers)


def first_element(stack: Stack, region: ByteRange, dtype: np.dtype) -> Any:
    """Where a region starts, in elements of `dtype`."""
    return (stack.origin + region.start) >> dtype.itemsize.bit_length() - 1
