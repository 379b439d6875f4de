"""The body of a TPU kernel whose operands are blocks in VMEM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...tracing.analysis.overlap import hull
from ...tracing.ir import scalars
from ...tracing.ir.program import Program, Window, walk
from ...tracing.ir.scalars import Index
from ..grid.body import PallasBody, all_of, widened
from ..grid.carriers import BOOL
from ..grid.grid import reaches_edge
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
from .operands import KernelOperand, block_units, round_up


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

    def _cover(self, window: Window) -> tuple[tuple[Any, ...], Shape, list[Index]]:
        """The aligned part of the block around a window, its shape, and the window's place."""
        operand = self.operands[window]
        units = block_units(operand.frame, window.buffer.dtype)
        slices, shape, shifts = [], [], []
        for axis, (size, unit) in enumerate(zip(operand.block, units, strict=True)):
            at = window.offsets[axis] - operand.index[axis] * size
            start = at - at % unit
            cover = min(round_up(window.span(axis) + scalars.bounds(at % unit)[1], unit), size)
            start = scalars.minimum(start, size - cover)
            slices.append(aligned_slice(self.number(start), cover, unit))
            shape.append(cover)
            shifts.append(at - start)
        return tuple(slices), tuple(shape), shifts

    def read(self, window: Window) -> Any:
        operand, dtype = self.operands[window], window.buffer.dtype
        _, extents, valid = hull(window)
        if operand.in_smem:
            flat: Index = 0
            for at, length in zip(window.offsets, window.frame, strict=True):
                flat = flat * length + scalars.clamp(at, 0, length - 1)
            lanes = self.refs[operand][self.index(flat)]
            lanes = self.dialect.spread(lanes != 0 if dtype == BOOL else lanes, window.shape)
            inside = self.is_in_frame(window)
            return lanes if inside is None else self.zero_outside(inside, lanes)
        slices, _, shifts = self._cover(window)
        lanes = read_wide(self.refs[operand], slices)
        for axis, (shift, extent) in enumerate(zip(shifts, extents, strict=True)):
            if not isinstance(shift, int):
                lanes, shift = rolled(lanes, self.index(lanes.shape[axis] - shift), axis), 0
            if extent != lanes.shape[axis]:
                lanes = lax.slice_in_dim(lanes, shift, shift + extent, axis=axis)
        edges = [
            extent if scalars.proves_le(at + count, length) else length - at
            for at, extent, count, length in zip(
                window.offsets, extents, valid, window.frame, strict=True
            )
        ]
        inside = self.within(extents, [0] * len(extents), edges)
        lanes = lanes if inside is None else self.zero_outside(inside, lanes)
        return decode(self.dialect.reshape(lanes, extents, window.shape), dtype)

    def write(self, window: Window, lanes: Any, mask: Any) -> None:
        ref = self.refs[self.operands[window]]
        _, extents, valid = hull(window)
        slices, shape, shifts = self._cover(window)

        def placed(x: Any) -> Any:
            x = self.dialect.reshape(x, window.shape, extents)
            for axis, shift in enumerate(shifts):
                before = shift if isinstance(shift, int) else 0
                sizes = before, shape[axis] - before - extents[axis]
                a, b = (
                    [jnp.zeros((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype)] if n else []
                    for n in sizes
                )
                x = lax.concatenate([*a, x, *b], axis) if a or b else x
                x = x if isinstance(shift, int) else rolled(x, self.index(shift), axis)
            return x

        # Lanes past the array's edge are never copied back, so they need no mask.
        ends = [
            shift + (extent if reaches_edge(at, count, extent, length) else count)
            for at, shift, extent, count, length in zip(
                window.offsets, shifts, extents, valid, window.frame, strict=True
            )
        ]
        chosen = None if mask is None else placed(encode(mask, BOOL)) != 0
        chosen = all_of([chosen, self.within(shape, shifts, ends)])
        lanes = placed(encode(lanes, window.buffer.dtype))
        if chosen is not None:
            lanes = jnp.where(chosen, lanes, read_wide(ref, slices))
        ref[slices] = lanes.astype(ref.dtype)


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
