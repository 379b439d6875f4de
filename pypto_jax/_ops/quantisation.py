"""Quantisation.

In `quantize` and `dequantize`, `axis` (-1 or -2) is the axis that shares one scale. `scale` and
`zero_points` are FP32, shaped like the input with that axis removed or of size 1.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang.access import Tile, reshape_value, wrap
from .._lang.enums import DataType, DequantScaleRoundingMode, data_type
from .._lang.tensor import Tensor
from ..tracing.ir import scalars
from ..tracing.replay.rounding import bits_of, convert, narrow, power_of_two
from .checks import (
    axis_of,
    floats_of,
    integers_of,
    is_int,
    member_of,
    name_of,
    require,
    require_shape,
    require_type,
    tile_of,
)
from .declare import FLOATS, FP32, I8, I16, compute_all, op
from .extents import replaced
from .pointwise import FLOAT32, INT32, lanewise, pointwise
from .products import MX_RUN


def _shared_axis(tile: Tile, axis: int) -> int:
    found = axis_of(axis, len(tile.shape), "axis")
    require(
        found >= len(tile.shape) - 2,
        f"`axis` must be one of the last two, not {axis}.",
        "Use -1 or -2, after a transpose if need be.",
    )
    return found


def _factors(tile: Tile, axis: int, scale: Tensor, zero_points: Tensor | None) -> list[Tile]:
    """The scale and any zero points, shaped to broadcast against the tile."""
    axis = _shared_axis(tile, axis)
    kept = replaced(tile.shape, axis, 1)

    def spread(tensor: Tensor, what: str) -> Tile:
        factor = tile_of(tensor, what)
        require_type(factor.dtype == FLOAT32, f"`{what}` must be DT_FP32, not {tensor.dtype.name}.")
        require_shape(factor.shape, what, replaced(tile.shape, axis) or kept, kept)
        if factor.shape == kept:
            return factor
        return Tile(
            reshape_value(factor.value, kept), (*factor.valid[:axis], 1, *factor.valid[axis:])
        )

    offsets = [] if zero_points is None else [spread(zero_points, "zero_points")]
    return [spread(scale, "scale"), *offsets]


def _quantize(x: jax.Array, scale: jax.Array, *offsets: jax.Array, dtype: np.dtype) -> jax.Array:
    return convert(sum(offsets, x.astype(FLOAT32) * scale), dtype)


@op(FP32)
def quantize(
    input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None
) -> Tensor:
    """`round(input * scale)` as INT8, or `round(input * scale + zero_points)` as UINT8.

    Ties go to even, and the result saturates.
    """
    tile, dtype = floats_of(input), data_type(otype, "otype").dtype
    require_type(is_int(dtype), f"`otype` cannot be {name_of(dtype)}.", "Use DT_INT8 or DT_UINT8.")
    factors = _factors(tile, axis, scale, zero_points)
    return lanewise(_quantize, tile, *(factors if dtype.kind == "u" else factors[:1]), dtype=dtype)


def _dequantize(x: jax.Array, scale: jax.Array, *offsets: jax.Array) -> jax.Array:
    return sum(offsets, x) * scale


@op(I8 + I16)
def dequantize(
    input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None
) -> Tensor:
    """`(input + zero_points) * scale`. `otype` must be FP32."""
    tile, dtype = integers_of(input, "input"), data_type(otype, "otype").dtype
    require_type(dtype == FLOAT32, f"`otype` must be DT_FP32, not {name_of(dtype)}.")
    return pointwise(_dequantize, tile, *_factors(tile, axis, scale, zero_points), dtype=dtype)


def _quant_mx(x: jax.Array, axis: int, round_up: bool, dtype: np.dtype) -> tuple[Any, Any]:
    rows = jnp.moveaxis(x.astype(FLOAT32), axis, -1)
    *outer, length = rows.shape
    runs = jnp.pad(rows, [(0, 0)] * len(outer) + [(0, -length % (2 * MX_RUN))])
    runs = runs.reshape(*outer, -1, 2, MX_RUN)
    top = float(jnp.finfo(dtype).max)
    # On a float's bits, the exponent of a quotient is a difference.
    largest = bits_of(lax.stop_gradient(jnp.abs(runs)).max(-1)).astype(INT32)
    unit = np.float32(top if round_up else 2 ** math.floor(math.log2(top))).view(INT32)
    exponent = jnp.maximum((largest - unit + (2**23 - 1 if round_up else 0)) >> 23, -127)
    scaled = jnp.clip(runs * power_of_two(-exponent)[..., None], -top, top)
    elements = narrow(scaled.reshape(*outer, -1)[..., :length], dtype)
    # FP4 has no NaN, so the scale holds it.
    codes = jnp.where(largest & 0x7FFFFFFF > 0x7F800000, 255, exponent + 127)
    scales = lax.bitcast_convert_type(codes.astype(np.uint8), jnp.float8_e8m0fnu)
    return jnp.moveaxis(elements, -1, axis), jnp.moveaxis(scales, -2, axis)


@op(FLOATS)
def quant_mx(
    input: Tensor,
    quant_dtype: DataType = DataType.DT_FP8E4M3,
    mode: DequantScaleRoundingMode = DequantScaleRoundingMode.ROUND_DOWN,
    axis: int = -1,
    performance_mode: bool = True,
) -> tuple[Tensor, Tensor]:
    """`(quantized, scale)` in the block format of `scaled_mm`, as FP8 or FP4.

    Each run of 32 along `axis` shares an E8M0 scale: the axis shrinks 64-fold, and a last axis
    of 2 is added. With `a` the run's largest magnitude and `top` that of the format, the
    exponent is `floor(log2(a)) - floor(log2(top))`, or `ceil(log2(a / top))` for `ROUND_UP`.
    A run that holds a NaN gets the scale NaN.
    """
    tile, dtype = floats_of(input), data_type(quant_dtype, "quant_dtype").dtype
    at, group = _shared_axis(tile, axis), 2 * MX_RUN
    round_up = (
        member_of(DequantScaleRoundingMode, mode, "mode") == DequantScaleRoundingMode.ROUND_UP
    )
    require_type(
        dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn),
        f"`quant_dtype` cannot be {name_of(dtype)}.",
        "Use DT_FP8E4M3 or DT_FP4_E2M1X2.",
    )
    require(
        at == len(tile.shape) - 1 or tile.shape[at] % group == 0,
        f"Axis -2 of shape {list(tile.shape)} must be a multiple of {group}.",
        "Pad it with pypto.pad.",
    )
    source = tile.padded_with(0, [at])
    elements, scales = compute_all(_quant_mx, source, axis=at, round_up=round_up, dtype=dtype)
    groups = replaced(tile.valid, at, scalars.ceildiv(tile.valid[at], group))
    return wrap(elements, tile.valid), wrap(scales, (*groups, 2))
