"""New tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from .._lang.access import extents_of, wrap
from .._lang.enums import DataType, data_type
from .._lang.state import sizes
from .._lang.symbolic import Scalar, SymInt, index_of, is_float_scalar, is_integer
from .._lang.tensor import Tensor, dynamic_axes
from ..tracing.ir import scalars
from .checks import integers_of, known_number, new_shape, require, require_type, scalar_of
from .declare import BOOL, FLOATS, FP32, I8, I16, I32, I64, INTS, compute, op
from .pointwise import FLOAT32, INT32


@op(FLOATS + INTS + BOOL)
def full(
    size: Sequence[SymInt],
    fill_value: Scalar,
    dtype: DataType,
    *,
    valid_shape: Sequence[SymInt] | None = None,
) -> Tensor:
    """A tensor of shape `size`, filled with a scalar."""
    shape, element = new_shape(size, "size"), data_type(dtype).dtype
    value = compute(lax.broadcast, scalar_of(fill_value, element, "fill_value"), sizes=shape)
    result = wrap(value, None if valid_shape is None else extents_of(valid_shape, shape))
    result._dynamic_axes = dynamic_axes(size)
    return result


def _constant(number: int, size: tuple[Any, ...], dtype: DataType | None) -> Tensor:
    require_type(
        not any(isinstance(item, DataType) for item in size),
        "`dtype` is a keyword-only parameter.",
        "Write `dtype=...`.",
    )
    shape = size[0] if len(size) == 1 and isinstance(size[0], list | tuple) else size
    return full(shape, number, DataType.DT_FP32 if dtype is None else dtype)


@op(FLOATS + I16 + I32)
def zeros(*size: SymInt | Sequence[SymInt], dtype: DataType | None = None) -> Tensor:
    """Zeros, FP32 by default. `size` is several ints or one list."""
    return _constant(0, size, dtype)


@op(FLOATS + I16 + I32)
def ones(*size: SymInt | Sequence[SymInt], dtype: DataType | None = None) -> Tensor:
    """Ones, FP32 by default. `size` is several ints or one list."""
    return _constant(1, size, dtype)


def _ramp(start: jax.Array, step: jax.Array, length: int) -> jax.Array:
    return start + lax.iota(start.dtype, length) * step


def _steps(start: Scalar, end: Scalar, step: Scalar) -> int:
    first, last, stride = map(known_number, (start, end, step))
    if is_integer(start) and is_integer(end):
        distance: Any = sizes().known(index_of(end, "end") - index_of(start, "start"))
    else:
        distance = None if first is None or last is None else last - first
    if stride is None or not isinstance(distance, int | float):
        distance = stride = math.nan
    require(
        math.isfinite(distance) and math.isfinite(stride),
        "The length must be a finite constant.",
        "Use a fixed length, and add a run-time start to the result.",
    )
    require(abs(stride) > 1e-8, f"`step` {stride} is zero or too near it.", "Use a larger step.")
    length = math.ceil(distance / stride)
    require(
        0 < length <= scalars.INT32_MAX,
        f"From {start} to {end} in steps of {step} gives {max(length, 0)} elements.",
        "A range has 1 to 2**31 - 1 elements: check the sign and size of `step`.",
    )
    return length


@op(FP32 + I32)
def arange(start: Scalar | None = None, end: Scalar | None = None, step: Scalar = 1) -> Tensor:
    """`start, start + step, ...` short of `end`; with one argument, from 0 to that.

    The result is FP32 if any argument is a float, else INT32.
    """
    if end is None or start is None:
        start, end = 0, start if end is None else end
    arguments = {"start": start, "end": end, "step": step}
    dtype = FLOAT32 if any(map(is_float_scalar, arguments.values())) else INT32
    first, _, stride = (scalar_of(x, dtype, what) for what, x in arguments.items())
    for what, x in arguments.items():
        number = known_number(x)
        require(
            not isinstance(number, int) or scalars.fits_int32(number),
            f"`{what}` {number} is outside the INT32 range.",
            "Pass a float, or a smaller int.",
        )
    return wrap(compute(_ramp, first, stride, length=_steps(start, end, step)))


def _one_hot(x: jax.Array, count: int, dtype: np.dtype) -> jax.Array:
    return (x.astype(dtype)[..., None] == lax.iota(dtype, count)).astype(dtype)


@op(I8 + I16 + I32 + I64)
def one_hot(input: Tensor, num_classes: int) -> Tensor:
    """An INT64 tensor with a new last axis, which is 1 at the input's value and 0 elsewhere."""
    tile, (count,) = integers_of(input, "input"), new_shape([num_classes], "num_classes")
    value = compute(_one_hot, tile.value, count=count, dtype=np.dtype(np.int64))
    return wrap(value, (*tile.valid, count))
