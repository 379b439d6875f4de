"""The body of a TPU kernel whose operands are blocks in VMEM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ...tracing.analysis.overlap import hull
from ...tracing.ir import scalars
from ...tracing.ir.program import Program, Window, walk
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import replaced, round_up
from ..grid.body import PallasBody, all_of, widened
from ..grid.grid import reaches_edge
from ..grid.registers import BOOL
from ..report import Shape
from .dialect import (
    LANES,
    MOST_IN_A_RUN,
    TpuDialect,
    aligned_slice,
    decode,
    encode,
    read_wide,
    rolled,
)
from .operands import KernelOperand, block_units


class AlignedSuperset(NamedTuple):
    """The whole registers around a window: where they lie, and the window's place among them."""

    slices: tuple[Any, ...]
    shape: Shape
    shifts: list[Index]


class BlockBody(PallasBody):
    """Reads and writes windows of the blocks in VMEM, by whole registers."""

    def __init__(
        self,
        program: Program,
        dialect: TpuDialect,
        operands: dict[Window, KernelOperand],
        refs: dict[KernelOperand, Any],
    ) -> None:
        super().__init__(program, dialect, (operand.buffer for operand in refs))
        self.operands, self.refs = operands, refs

    def _superset(self, window: Window) -> AlignedSuperset:
        operand = self.operands[window]
        units = block_units(operand.frame, window.buffer.dtype)
        slices, shape, shifts = [], [], []
        for axis, (size, unit) in enumerate(zip(operand.block, units, strict=True)):
            at = window.offsets[axis] - operand.index[axis] * size
            start = at - at % unit
            superset = min(round_up(window.span(axis) + scalars.bounds(at % unit)[1], unit), size)
            start = scalars.minimum(start, size - superset)
            slices.append(aligned_slice(self.number(start), superset, unit))
            shape.append(superset)
            shifts.append(at - start)
        return AlignedSuperset(tuple(slices), tuple(shape), shifts)

    def read(self, window: Window) -> Any:
        operand, dtype = self.operands[window], window.buffer.dtype
        if operand.in_smem:
            flat: Index = 0
            for at, length in zip(window.offsets, window.frame, strict=True):
                flat = flat * length + scalars.clamp(at, 0, length - 1)
            lanes = self.refs[operand][self.index(flat)]
            lanes = self.dialect.spread(lanes != 0 if dtype == BOOL else lanes, window.shape)
            inside = self.is_in_frame(window)
            return lanes if inside is None else self.zero_outside(inside, lanes)
        superset = self._superset(window)
        return self.cut_out(window, superset, read_wide(self.refs[operand], superset.slices))

    def cut_out(self, window: Window, superset: AlignedSuperset, lanes: Any) -> Any:
        """The window's lanes, out of those of its superset."""
        _, extents, valid = hull(window)
        for axis, (shift, extent) in enumerate(zip(superset.shifts, extents, strict=True)):
            if (start := _fixed(shift, extent, superset.shape[axis])) is None:
                lanes, start = self._rolled(lanes, lanes.shape[axis] - shift, axis), 0
            if extent != lanes.shape[axis]:
                lanes = lax.slice_in_dim(lanes, start, start + extent, axis=axis)
        edges = [
            extent if scalars.proves_le(at + count, length) else length - at
            for at, extent, count, length in zip(
                window.offsets, extents, valid, window.frame, strict=True
            )
        ]
        inside = self.within(extents, [-at for at in window.offsets], edges)
        lanes = lanes if inside is None else self.zero_outside(inside, lanes)
        return decode(self.dialect.reshape(lanes, extents, window.shape), window.buffer.dtype)

    def _rolled(self, x: Any, shift: Index, axis: int) -> Any:
        if x.shape[axis] == 1:
            return x
        shift = shift if scalars.proves_le(0, shift) else shift + x.shape[axis]
        return rolled(x, self.index(shift), axis)

    def write(self, window: Window, lanes: Any, mask: Any) -> None:
        ref, superset = self.refs[self.operands[window]], self._superset(window)
        lanes, chosen = self.placed(window, superset, lanes, mask)
        if chosen is not None:
            lanes = jnp.where(chosen, lanes, read_wide(ref, superset.slices))
        ref[superset.slices] = lanes.astype(ref.dtype)

    def placed(
        self, window: Window, superset: AlignedSuperset, lanes: Any, mask: Any
    ) -> tuple[Any, Any]:
        """A store's lanes where they lie in the superset, and which it writes; None if all."""
        (_, extents, valid), (_, shape, shifts) = hull(window), superset

        def moved(x: Any) -> Any:
            x = self.dialect.reshape(x, window.shape, extents)
            for axis, shift in enumerate(shifts):
                start = _fixed(shift, extents[axis], shape[axis])
                before = start or 0
                sizes = before, shape[axis] - before - extents[axis]
                a, b = (
                    [jnp.zeros(replaced(x.shape, axis, n), x.dtype)] if n else [] for n in sizes
                )
                x = lax.concatenate([*a, x, *b], axis) if a or b else x
                x = self._rolled(x, shift, axis) if start is None else x
            return x

        # Lanes past the array's edge are never copied back, so they need no mask.
        ends = [
            shift + (extent if reaches_edge(at, count, extent, length) else count)
            for at, shift, extent, count, length in zip(
                window.offsets, shifts, extents, valid, window.frame, strict=True
            )
        ]
        chosen = None if mask is None else moved(encode(mask, BOOL)) != 0
        chosen = all_of([chosen, self.within(shape, shifts, ends)])
        return moved(encode(lanes, window.buffer.dtype)), chosen


def _fixed(shift: Index, extent: int, size: int) -> int | None:
    """The shift, if it is a constant that keeps the window inside its superset."""
    return shift if isinstance(shift, int) and 0 <= shift <= size - extent else None


def is_flat(program: Program, operands: Mapping[Window, KernelOperand]) -> bool:
    """Whether every array of a step is a scalar, or one vector block of whole registers."""
    vectors = {window: operand for window, operand in operands.items() if not operand.in_smem}
    if any(
        w.shape != o.block or w.offsets != (o.index[0] * o.block[0],) for w, o in vectors.items()
    ):
        return False
    blocks = {operand.block for operand in vectors.values()}
    values = (value for statement in walk(program.body) for value in statement.defines)
    shapes = blocks | {value.shape for value in values if value.shape}
    (size, *rest), *others = shapes
    return not (rest or others or size % (8 * LANES) or size > MOST_IN_A_RUN)


class FlatBody(BlockBody):
    """Holds vectors as rows of 128 lanes. Mosaic would use an eighth of each register for them."""

    def _block(self, window: Window) -> Any:
        return widened(self.refs[self.operands[window]][...].reshape(-1, LANES))

    def read(self, window: Window) -> Any:
        if self.operands[window].in_smem:
            return super().read(window)
        (at,), (valid,), (length,) = window.offsets, window.valid, window.frame
        end = window.shape[0] if scalars.proves_le(at + valid, length) else length - at
        lanes, inside = self._block(window), self.within(window.shape, [0], [end])
        lanes = lanes if inside is None else self.zero_outside(inside, lanes)
        return decode(lanes, window.buffer.dtype)

    def write(self, window: Window, lanes: Any, mask: Any) -> None:
        (at,), (valid,), (length,) = window.offsets, window.valid, window.frame
        ref, (size,) = self.refs[self.operands[window]], window.shape
        end = size if reaches_edge(at, valid, size, length) else valid
        chosen = all_of([mask, self.within((size,), [0], [end])])
        lanes = encode(lanes, window.buffer.dtype)
        lanes = lanes if chosen is None else jnp.where(chosen, lanes, self._block(window))
        ref[...] = lanes.astype(ref.dtype).reshape(size)
