"""What Mosaic compiles for a TPU's vector unit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ...tracing.ir.shapes import cdiv, without_units
from ..grid import registers
from ..grid.body import widened
from ..grid.dialect import FLOAT, Dialect, native
from ..grid.registers import BOOL, F32, I32, register_dtype
from ..report import Shape

LANES = 128
MOST_IN_A_RUN = 256 * 1024
# Mosaic has no float16, and no booleans in memory.
_STORED: dict[np.dtype, np.dtype] = {
    np.dtype(np.float16): np.dtype(np.uint16),
    BOOL: np.dtype(np.int8),
}


def sublanes(dtype: np.dtype) -> int:
    """The rows of one vector register."""
    return 32 // dtype.itemsize


def stored_type(dtype: np.dtype) -> np.dtype:
    return _STORED.get(dtype, dtype)


def to_stored(array: Any) -> Any:
    return retyped(array, stored_type(array.dtype))


def retyped(array: Any, dtype: np.dtype) -> Any:
    if array.dtype == dtype or BOOL in (array.dtype, dtype):
        return array.astype(dtype)
    return lax.bitcast_convert_type(array, dtype)


def decode(lanes: Any, dtype: np.dtype) -> Any:
    """32-bit lanes that were read from memory, as `dtype` is held in registers."""
    if dtype == np.float16:
        return registers.from_half_bits(lanes)
    return lanes != 0 if dtype == BOOL else lanes


def encode(lanes: Any, dtype: np.dtype) -> Any:
    """Registers as 32-bit lanes that only need narrowing to be written."""
    if dtype == np.float16:
        return registers.to_half_bits(lanes)
    return lanes.astype(I32) if dtype == BOOL else lanes


def rolled(x: Any, shift: Any, axis: int) -> Any:
    """`x` rotated towards higher positions by a run-time amount, from 0 up to its length."""
    size = x.shape[axis]
    shift = lax.rem(shift, np.int32(size))
    if axis >= x.ndim - 2:
        return pltpu.roll(x, shift, axis)
    for bit in range((size - 1).bit_length()):  # Along an outer axis, registers only swap places.
        first, rest = jnp.split(x, [size - (1 << bit)], axis)
        x = jnp.where(shift & np.int32(1 << bit) != 0, lax.concatenate([rest, first], axis), x)
    return x


def aligned_slice(start: Any, size: int, unit: int) -> Any:
    return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, unit), size)


def read_wide(ref: Any, index: Any = ...) -> Any:
    return widened(ref[index])


def copy_now(source: Any, target: Any, semaphore: Any) -> None:
    copy = pltpu.make_async_copy(source, target, semaphore)
    copy.start()
    copy.wait()


class TpuDialect(Dialect):
    name = "Mosaic TPU"
    floats = FLOAT | native("ceil", "erf", "floor", "log1p", "pow", "sqrt", "tan")

    def settle(self, x: Any, dtype: np.dtype) -> Any:
        if dtype == np.float16:
            return registers.from_half_bits(registers.to_half_bits(x))
        if dtype == jnp.bfloat16 and not x.shape:
            return registers.round_to_bfloat16(x)
        return super().settle(x, dtype)

    def iota(self, shape: Shape, axis: int) -> Any:
        if len(shape) == 1:
            return lax.broadcasted_iota(I32, (1, *shape), 1).reshape(shape)
        return super().iota(shape, axis)

    def can_regroup(self, old: Shape, new: Shape) -> bool:
        """Only whole registers are regrouped."""
        old, new = without_units(old), without_units(new)
        return min(len(old), len(new)) > 1 and old[-1] == new[-1] and not old[-2] % 8 + new[-2] % 8

    def matmul(
        self, a: Any, b: Any, shapes: tuple[Shape, Shape], axes: list[int], dtype: np.dtype
    ) -> Any:
        if shapes[1][1 - axes[1]] == 1 and register_dtype(dtype) != F32:
            raise self.refuse(f"{dtype.name} product with a single column")
        # fp32 holds every float16 exactly. With one column, Mosaic multiplies and sums instead.
        as_wide = dtype == np.float16 or shapes[1][1 - axes[1]] == 1
        return super().matmul(a, b, shapes, axes, F32 if as_wide else dtype)

    def cut(self, shape: Shape, axis: int, start: int, size: int, stride: int, x: Any) -> Any:
        if stride != 1:
            raise self.refuse("strided slices")
        return lax.slice_in_dim(x, start, start + size, axis=axis)

    def join(self, parts: Sequence[Any], shapes: Sequence[Shape], axis: int) -> Any:
        return lax.concatenate(parts, axis)


def rows_for(size: int, unit: int = 8) -> int:
    return cdiv(size, LANES * unit) * unit


class FlatDialect(TpuDialect):
    """Every array is a scalar, or a run of elements in rows of 128."""

    def held(self, shape: Shape) -> Shape:
        run = without_units(shape)
        if len(run) > 1 or math.prod(run) > MOST_IN_A_RUN:
            raise self.refuse(f"flat layout for an array of shape {shape}")
        return (rows_for(*run), LANES) if run else ()

    def iota(self, shape: Shape, axis: int) -> Any:
        return (
            _positions(self.held(shape)[0]) if shape[axis] > 1 else self.spread(np.int32(0), shape)
        )

    def reduce(self, kind: str, x: Any, shape: Shape, axis: int) -> Any:
        return getattr(jnp, kind)(self.without_padding(x, shape, axis, kind))

    def matmul(self, *_: Any) -> Any:
        raise self.refuse("matmul of flat arrays")

    def cut(self, *_: Any) -> Any:
        raise self.refuse("slices of flat arrays")

    def join(self, *_: Any) -> Any:
        raise self.refuse("concatenation of flat arrays")


def _positions(rows: int) -> Any:
    row, lane = (lax.broadcasted_iota(I32, (rows, LANES), axis) for axis in range(2))
    return row * LANES + lane
