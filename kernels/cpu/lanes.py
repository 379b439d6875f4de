"""Evaluate a tile at one place, which gives one vector. Tiles are pull arrays: each asks its
operands for the places that it needs, down to those that lie in memory.

    (x.T + 1) at (i, j + lane)    is    a load of x at (j + lane, i), and one addition
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.program import Buffer, Window
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import dense_strides, without_units
from ..report import Unsupported
from . import formats
from .graph import Constant, Convert, Formula, Node, Padded, Pointwise, Read, Remap, Reshape
from .indices import FAR, Indices, Place, flattened
from .llvm import Reg, StackSlot, Writer
from .tiles import INT64

LINE_BYTES = 64
# Lanes that are at most this many bytes apart are loaded with all that lies between them.
_NEAR = 16


class Pointer(NamedTuple):
    """Memory from `start` bytes past a pointer on. What lies `ahead` bytes on is wanted next."""

    base: Reg
    start: int = 0
    ahead: int = 0

    def at(self, offset: Reg | int, dtype: np.dtype) -> Reg:
        base = self.base.ir.with_few_uses(self.base)
        return base.offset(self.start).offset(offset, formats.memory_kind(dtype))

    def prefetch(self, start: Reg, size: int) -> None:
        for line in range(size // LINE_BYTES if self.ahead else 0):
            start.offset(self.ahead + line * LINE_BYTES).prefetch()


class View(NamedTuple):
    """Where a tile's elements lie. Every place in the tile's shape may be read."""

    block: Pointer
    strides: tuple[Index, ...]

    @staticmethod
    def dense(block: Pointer, shape: Sequence[int]) -> View:
        return View(block, dense_strides(shape))


class TileEvaluator:
    """Knows where the stored tiles and the buffers are, and computes all other tiles."""

    def __init__(self, ir: Writer) -> None:
        self.ir, self.indices = ir, Indices(ir)
        self.views: dict[Node, View] = {}
        self.numbers: dict[Node, Reg] = {}
        self.blocks: dict[Buffer, Pointer] = {}
        self.layouts: dict[Buffer, tuple[Index, ...]] = {}  # The strides of what is not dense.
        self.scattered = 0  # Counts the loads that take their lanes one by one.
        # Whether a tile is gone over several times. A single pass is a stream, which the hardware
        # prefetches better by itself.
        self.has_passes = False

    def value(self, node: Node, place: Place) -> Reg:
        return self.values(place, node)[0]

    def values(self, place: Place, *nodes: Node) -> list[Reg]:
        known: dict[tuple[Node, Place], Reg] = {}

        def get(node: Node, place: Place) -> Reg:
            if (node, place) not in known:
                known[node, place] = compute(node, place)
            return known[node, place]

        def compute(node: Node, place: Place) -> Reg:
            if node in self.numbers:
                return self.numbers[node]
            if view := self.views.get(node):
                return self.load(view.block, flattened(place, view.strides), node.dtype)
            if isinstance(node, Remap | Reshape):
                source, *picks = node.operands
                coordinates = (
                    self.indices.clamped(self.as_index(get(pick, place), pick.dtype), 0, limit)
                    for pick, limit in zip(picks, node.limits, strict=True)
                )
                return get(source, node.source(place, *coordinates))
            return self._combined(node, place, [get(operand, place) for operand in node.operands])

        return [get(node, place) for node in nodes]

    def _combined(self, node: Node, place: Place, operands: list[Reg]) -> Reg:
        match node:
            case Constant():
                return formats.literal(self.ir, node.array.reshape(()))
            case Formula():
                return self.indices.evaluate(node.at(place), formats.memory_kind(node.dtype))
            case Convert():
                return formats.convert(operands[0], node.operands[0].dtype, node.dtype)
            case Pointwise():
                return node.emit(*operands)
            case Padded():
                return self._padded(node, place, *operands)
        assert isinstance(node, Read)
        return self._guarded(node, place, operands)

    def _padded(self, node: Padded, place: Place, value: Reg, fill: Reg) -> Reg:
        evaluate = functools.partial(self.indices.evaluate, kind="i32")
        limits = [
            pair for *pair, n in zip(place, node.valid, node.shape, strict=True) if pair[1] != n
        ]

        def selected() -> Reg:
            return self.all([evaluate(at) < evaluate(n) for at, n in limits]).select(value, fill)

        runs = [run for at, _ in limits if (run := self.indices.as_run(at)) and run[1] >= 0]
        width = max((width for *_, width in runs), default=1)
        if len(runs) < len(limits) or width == 1:
            return selected()
        # Nearly all vectors lie wholly inside, which one branch finds out.
        ends = [first + step * (count - 1) for first, step, count in runs]
        tests = [evaluate(end) < evaluate(n) for end, (_, n) in zip(ends, limits, strict=True)]
        result = StackSlot(value.spread(max(width, value.lanes, fill.lanes)))
        with self.ir.when(~self.all(tests), is_rare=True):
            result.set(selected())
        return result.get()

    def all(self, tests: Sequence[Reg]) -> Reg:
        return functools.reduce(operator.and_, tests) if tests else self.ir.constant(1, "i1")

    def as_index(self, reg: Reg, dtype: np.dtype) -> Reg:
        return formats.convert(reg, dtype, INT64)

    def positions(self, window: Window, place: Place, picks: Sequence[Index] = ()) -> list[Index]:
        """Where a lane of a window lies along each axis of the frame, perhaps outside it."""
        positions = [self.indices.trusted(offset) for offset in window.offsets]
        for dim, at in zip(window.dims, place, strict=True):
            if dim.stride and at != 0:
                positions[dim.axis] += at * dim.stride
        indexed = (axis for axis, index in enumerate(window.indices) if index is not None)
        for axis, pick in zip(indexed, picks, strict=True):
            positions[axis] += pick
        return positions

    def picks(self, nodes: Sequence[Node], regs: Sequence[Reg]) -> Iterator[Index]:
        for node, reg in zip(nodes, regs, strict=True):
            yield self.indices.clamped(self.as_index(reg, node.dtype), -FAR, FAR)

    def strides(self, window: Window) -> tuple[Index, ...]:
        """Those of the frame's axes."""
        buffer = window.buffer
        if buffer not in self.layouts:
            return dense_strides(window.frame)
        if without_units(window.frame) != without_units(buffer.shape):
            raise Unsupported(f"`{buffer.name}` is not dense, and is seen in another shape")
        own = (step for step, n in zip(self.layouts[buffer], buffer.shape, strict=True) if n != 1)
        return tuple(0 if n == 1 else next(own) for n in window.frame)

    def is_within(self, position: Index, length: Index) -> list[Reg]:
        """The test of `0 <= position < length`, unless that is certain."""
        if scalars.proves_le(0, position) and scalars.proves_le(position, length - 1):
            return []
        limit = self.indices.evaluate(scalars.maximum(length, 0))
        return [self.indices.evaluate(position).compare("ult", limit)]

    def _guarded(self, read: Read, place: Place, picked: Sequence[Reg]) -> Reg:
        """A lane outside the frame reads the nearest element instead, and then gives zero."""
        window, zero = read.window, formats.literal(self.ir, np.zeros((), read.dtype))
        if window.buffer.size == 0:
            return zero
        positions = self.positions(window, place, list(self.picks(read.operands, picked)))
        tests = []
        for axis, length in enumerate(window.frame):
            if test := self.is_within(positions[axis], length):
                tests += test
                reg, last = map(self.indices.evaluate, (positions[axis], length - 1))
                nearest = reg.intrinsic("smin", last).intrinsic("smax", 0)
                positions[axis] = self.indices.named(nearest, 0, scalars.bounds(length)[1] - 1)
        offset = flattened(positions, self.strides(window))
        loaded = self.load(self.blocks[window.buffer], offset, read.dtype)
        return self.all(tests).select(loaded, zero) if tests else loaded

    def load(self, block: Pointer, offset: Index, dtype: np.dtype) -> Reg:
        kind, run = formats.memory_kind(dtype), self.indices.as_run(offset)
        if run is None:
            self.scattered += 1
            uniform = self.indices.uniform_part(offset)
            start = block.at(self.indices.evaluate(uniform), dtype)
            lo, hi = scalars.bounds(offset - uniform)
            steps = self.indices.evaluate(
                offset - uniform, "i32" if max(-lo, hi) < 2**31 else "i64"
            )
            places = [start.offset(steps.lane(k), kind) for k in range(steps.lanes)]
        else:
            first, step, width = run
            start = block.at(self.indices.evaluate(first), dtype)
            if width == 1 or step == 1:
                block.prefetch(start, width * dtype.itemsize * self.has_passes)
                return formats.from_memory(start.load(kind, width), dtype)
            self.scattered += step != 2
            if step == 2 or (step in (4, 8) and step * dtype.itemsize <= _NEAR):
                # The second load steps back, so that it ends at the last lane.
                half, back = width * step // 2, step - 1
                low, high = (start.offset(k, kind).load(kind, half) for k in (0, half - back))
                picks = [k + back * (k >= half) for k in range(0, 2 * half, step)]
                return formats.from_memory(low.shuffled(picks, high), dtype)
            places = [start.offset(k * step, kind) for k in range(width)]
        vector = Reg(self.ir, "poison", kind, len(places))
        for k, place in enumerate(places):
            vector = vector.with_lane(k, place.load(kind))
        return formats.from_memory(vector, dtype)

    def store(self, block: Pointer, offset: Index, value: Reg, dtype: np.dtype) -> None:
        run, value = self.indices.as_run(offset), formats.to_memory(value)
        if run is None:
            pointers = block.at(self.indices.evaluate(offset), dtype)
            for k in range(pointers.lanes):
                pointers.lane(k).store(value.lane(k))
            return
        first, step, width = run
        start = block.at(self.indices.evaluate(first), dtype)
        if width == 1 or step == 1:
            block.prefetch(start, width * dtype.itemsize * self.has_passes)
            start.store(value.spread(width))
            return
        for k in range(width):
            start.offset(k * step, value.kind).store(value.lane(k))

    def rows_in_memory(self, x: Node) -> View | None:
        """Where a matrix lies, if its rows are contiguous and evenly spaced."""
        unknown = Reg(self.ir, "undef", "i64")
        row, column = (self.indices.named(unknown, 0, size - 1) for size in x.shape)
        if not (found := self.origin(x, (row, column), ())):
            return None
        block, offset, _ = found
        first, second = (
            scalars.substitute(offset, dict.fromkeys(scalars.values_in(column), 0) | at)
            for at in (dict.fromkeys(scalars.values_in(row), k) for k in (0, 1))
        )
        if offset != first + row * (second - first) + column:
            return None
        return View(Pointer(block.at(self.indices.evaluate(first), x.dtype)), (second - first, 1))

    def origin(
        self, node: Node, place: Place, through: Any = Convert
    ) -> tuple[Pointer, Index, np.dtype] | None:
        """Where an element lies and its dtype there, if only rearrangements and `through` lie
        between the tile and one in memory."""
        while node not in self.views:
            if isinstance(node, Remap | Reshape) and not node.limits:
                place = node.source(place)
            elif not isinstance(node, through):
                return None
            node = node.operands[0]
        view = self.views[node]
        return view.block, flattened(place, view.strides), node.dtype
