"""Feed a TPU kernel a slab of its grid at a time, where XLA must repack the arrays for it.

Mosaic takes no float16, and only row-major order. A repacked array is a temporary of its size,
and triples the traffic. A repacked slab fits in VMEM, so HBM is still read and written once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from ...tracing.ir import scalars
from ...tracing.ir.shapes import replaced
from ...tracing.replay.evaluate import repeat
from ..backend import Target
from ..grid.grid import Grid
from .dialect import to_stored
from .operands import KernelOperand, order_in_hbm, padded

# Of all operands together. The kernel's own blocks may take half of VMEM.
SLAB_BYTES = 24 * 2**20

Arrays = Mapping[KernelOperand, Any]


@dataclass(frozen=True)
class Slabs:
    """Runs of `steps` along one axis of the grid, which cuts each operand in `axes` along one."""

    grid: Grid
    along: int = 0
    steps: int = 0
    axes: Mapping[KernelOperand, int] = field(default_factory=dict)
    fixes_layouts: bool = False

    def run(
        self,
        call: Callable[..., list[Any]],
        whole: Arrays,
        cut: Arrays,
        outputs: Sequence[KernelOperand],
    ) -> list[Any]:
        """`whole` has the arrays that every slab needs, repacked; `cut` has the others."""
        count, cut = self.grid.shape[self.along], {o: x.reshape(o.frame) for o, x in cut.items()}
        full = (count - 1) // self.steps  # The last slab holds any ragged edge, so it goes apart.

        def constrained(operand: KernelOperand, array: Any) -> Any:
            """Left to choose a layout for the loop, XLA may copy the whole array into it."""
            order = order_in_hbm(operand.frame, operand.buffer.dtype)
            return with_layout_constraint(array, Layout(order)) if self.fixes_layouts else array

        def slab(first: Any, steps: int, skipped: int, written: list[Any]) -> list[Any]:
            current = {**cut, **dict(zip(outputs, written, strict=True))}
            frames, parts, starts = {}, dict(whole), {}
            for operand, axis in self.axes.items():
                size = operand.block[axis]
                length = min(steps * size, operand.frame[axis] - skipped * size)
                frames[operand] = replaced(operand.frame, axis, length)
                starts[operand] = first * size
                part = lax.dynamic_slice_in_dim(current[operand], first * size, length, axis)
                parts[operand] = to_stored(constrained(operand, part))
            shape = replaced(self.grid.shape, self.along, steps)
            results = call(shape, frames, parts, first.reshape(1))
            return [
                lax.dynamic_update_slice_in_dim(
                    current[o], constrained(o, result), starts[o], self.axes[o]
                )
                for o, result in zip(outputs, results, strict=True)
            ]

        written = [cut[operand] for operand in outputs]
        written = repeat(full, lambda k, xs: slab(k * self.steps, self.steps, 0, xs), written)
        done = full * self.steps
        return slab(np.int32(done), count - done, done, written)


def slabs_for(grid: Grid, operands: Sequence[KernelOperand], target: Target) -> Slabs:
    """The cut that leaves least to repack at once; none if the arrays are small or need none."""

    def repacked(slabs: Slabs) -> int:
        left = sum(_bytes(o) for o in operands if o.repacking and o not in slabs.axes)
        share = sum(map(_bytes, slabs.axes)) * slabs.steps // grid.shape[slabs.along]
        return left + max(share, SLAB_BYTES)

    options = (_along(grid, axis, operands) for axis in range(len(grid.shape)))
    best = min(filter(None, options), key=repacked, default=None)
    at_once = sum(_bytes(operand) for operand in operands if operand.repacking)
    may_fix = not (
        target.interpret or target.is_exported
    )  # `jax.export` refuses layout constraints.
    return (
        replace(best, fixes_layouts=may_fix) if best and repacked(best) < at_once else Slabs(grid)
    )


def _bytes(operand: KernelOperand) -> int:
    return padded(operand.frame, operand.buffer.dtype) * operand.buffer.dtype.itemsize


def _along(grid: Grid, along: int, operands: Sequence[KernelOperand]) -> Slabs | None:
    index, axes = grid.indices[along], {}
    for operand in operands:
        moving = [k for k, at in enumerate(operand.index) if index in scalars.values_in(at)]
        if [operand.index[axis] for axis in moving] == [scalars.symbol(index)]:
            axes[operand] = moving[0]
        elif moving or operand.buffer in grid.program.outputs:
            return None
    steps = max(SLAB_BYTES * grid.shape[along] // sum(map(_bytes, axes)), 1)
    return Slabs(grid, along, steps, axes) if steps < grid.shape[along] else None
