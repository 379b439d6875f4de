"""The Triton form of a grid: each step reads and writes global memory under a mask."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from ....tracing.ir.program import For, Load, accesses, walk
from ....tracing.ir.shapes import without_units
from ....tracing.jaxprs.compat import output_type
from ....tracing.jaxprs.dtypes import is_float
from ...backend import Target
from ...grid import arithmetic
from ...grid.blocks import Tiling
from ...grid.dialect import FLOAT, Dialect, native
from ...grid.grid import Grid
from ...grid.registers import F32
from ...report import Launch, Placement, Shape, Unsupported
from .. import common as gpu
from .body import PointerBody, pitch, spilled_buffers

MOST_ELEMENTS = 32768
MATMUL_BLOCK = (128, 32)
_SPILLED = "global memory, private to each step"
_SMALLEST_MATMUL = 16


def grids_of_tiling(tiling: Tiling, target: Target) -> Iterator[Grid]:
    yield gpu.cut(tiling, MOST_ELEMENTS, MATMUL_BLOCK)


class TritonDialect(Dialect):
    """Arrays are padded to powers of two, with anything; it is masked where it counts."""

    name = "Triton"
    floats = (
        FLOAT
        | native("acos", "asin", "atan", "atan2", "ceil", "cosh", "expm1", "floor", "log1p", "pow")
        | native("sinh", "sqrt", "tan")
        # Triton's own maximum and minimum drop a NaN.
        | {"max": arithmetic.keeping_nan(lax.max), "min": arithmetic.keeping_nan(lax.min)}
    )

    def __init__(self, target: Target) -> None:
        super().__init__(target.interpret)
        self.room = _shared_bytes(target)

    def held(self, shape: Shape) -> Shape:
        padded = tuple(map(pl.next_power_of_2, shape))
        if math.prod(padded) > MOST_ELEMENTS:
            raise Unsupported(f"an array of shape {shape} does not fit a block's registers")
        return padded

    def can_regroup(self, old: Shape, new: Shape) -> bool:
        old, new = without_units(old), without_units(new)
        while old and new and old[0] == new[0]:
            old, new = old[1:], new[1:]
        return self.held(old) == old and self.held(new) == new

    def without_padding(self, x: Any, shape: Shape, axis: int, kind: str = "sum") -> Any:
        is_exact = x.shape[axis] == shape[axis]
        return x if is_exact else super().without_padding(x, shape, axis, kind)

    def reduce(self, kind: str, x: Any, shape: Shape, axis: int) -> Any:
        x = self.without_padding(x, shape, axis, kind)
        result = super().reduce(kind, x, shape, axis)
        if kind == "sum" or x.dtype != F32:
            return result
        has_nan = super().reduce("max", arithmetic.as_number(x != x), shape, axis) != 0
        return jnp.where(has_nan, np.float32(np.nan), result)

    def matmul(
        self, a: Any, b: Any, shapes: tuple[Shape, Shape], axes: list[int], dtype: np.dtype
    ) -> Any:
        a, b = map(self.without_padding, (a, b), shapes, axes)
        if (a.size + b.size) * dtype.itemsize > self.room:
            raise Unsupported("the operands of a matmul do not fit shared memory")
        if min(*a.shape, *b.shape) >= _SMALLEST_MATMUL * (1 if is_float(dtype) else 2):
            # Triton transposes an operand only on the right.
            return super().matmul(a if axes[0] else a.T, b, shapes, [1, axes[1]], dtype)
        rows, columns = a if axes[0] else a.T, b.T if axes[1] else b
        self.held((*rows.shape, columns.shape[1]))
        return lax.reduce_sum(rows[:, :, None] * columns[None], (1,))

    def cut(self, shape: Shape, axis: int, start: int, size: int, stride: int, x: Any) -> Any:
        length, width = x.shape[axis], pl.next_power_of_2(size)
        if stride == 1 and not start % width:
            pair, along, chosen = (length // width, width), axis, start // width
        elif stride * width == length and start < stride:
            pair, along, chosen = (width, stride), axis + 1, start
        else:
            raise self.refuse("slices, other than power-of-two parts")
        parts = x.reshape(*x.shape[:axis], *pair, *x.shape[axis + 1 :])
        return arithmetic.pick(parts, self.iota(parts.shape, along) == chosen, along)

    def join(self, parts: Sequence[Any], shapes: Sequence[Shape], axis: int) -> Any:
        first = parts[0].shape
        if any(shape[axis] != first[axis] for shape in shapes):
            raise self.refuse("concatenation, other than of equal power-of-two parts")
        stacked = self.held((*first[:axis], len(parts), *first[axis:]))
        joined = jnp.broadcast_to(jnp.expand_dims(parts[0], axis), stacked)
        for k, part in enumerate(parts[1:], 1):
            joined = jnp.where(self.iota(stacked, axis) == k, jnp.expand_dims(part, axis), joined)
        return joined.reshape(*first[:axis], -1, *first[axis + 1 :])


def _shared_bytes(target: Target) -> int:
    """The shared memory through which the operands of a matmul may pass."""
    return target.accelerator.fast_bytes * 5 // 6


def launch(grid: Grid, target: Target) -> Launch:
    windows, spilled = gpu.largest_windows(grid), spilled_buffers(grid)
    program = grid.program
    fresh = [b for b in program.outputs if b not in program.parameters and grid.fills(b)]
    inputs = [buffer for buffer in grid.operands if buffer not in fresh]
    block = grid.block or windows[program.outputs[0]].shape
    grid = gpu.with_room_for(grid, sum(pitch(b) * b.dtype.itemsize for b in spilled), target)
    steps = math.prod(grid.shape)

    def kernel(*refs: Any) -> None:
        given = dict(zip((*inputs, *program.outputs, *spilled), refs, strict=True))
        # In ascending order, an interpreter would hide a dependence between steps.
        step = steps - 1 - pl.program_id(0) if target.interpret else pl.program_id(0)
        PointerBody(grid, TritonDialect(target), given, step).run(gpu.unravel(grid, step))

    values = [value for statement in walk(program.body) for value in statement.defines]
    largest = max((math.prod(value.shape) for value in values), default=1)
    looped = [m for s in walk(program.body) if isinstance(s, For) for m in accesses(s.body)]
    staged = sum(
        math.prod(map(pl.next_power_of_2, move.window.shape)) * move.window.buffer.dtype.itemsize
        for move in set(looped)
        if isinstance(move, Load) and move.window.buffer in grid.operands
    )
    changed = {*program.outputs, *spilled}
    # A load that is started a trip early could miss what the trip before it writes.
    is_reread = any(isinstance(m, Load) and m.window.buffer in changed for m in looped)
    call = pl.pallas_call(
        kernel,
        out_shape=[
            *(output_type((buffer.size,), buffer.dtype) for buffer in program.outputs),
            *(output_type((steps * pitch(buffer),), buffer.dtype) for buffer in spilled),
        ],
        grid=(steps,),
        input_output_aliases={
            inputs.index(b): k for k, b in enumerate(program.outputs) if b in inputs
        },
        compiler_params=pltriton.CompilerParams(
            num_warps=4 << (largest >= gpu.LARGE_ELEMENTS) + (largest > 2 * gpu.LARGE_ELEMENTS),
            num_stages=2 if 0 < staged <= _shared_bytes(target) // 3 and not is_reread else 1,
        ),
        interpret=bool(target.interpret),
        name=grid.name,
    )

    def run(*arrays: Any) -> tuple[Any, ...]:
        contents = grid.contents(arrays)
        results = call(*(gpu.flat(contents(buffer)) for buffer in inputs))
        return tuple(x.reshape(b.shape) for b, x in zip(program.outputs, results, strict=False))

    places = (*gpu.placements(windows), *(Placement(buffer, _SPILLED) for buffer in spilled))
    return Launch(TritonDialect.name, run, grid.shape, block, grid.reason, places, "registers")
