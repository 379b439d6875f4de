"""Inside a GPU or TPU kernel every number is held as fp32 or int32.

Narrower types exist only in memory, and as the rounding or wrapping after each operation.
That leaves the back ends two types to support, and gives the TPU the float16 it lacks.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...tracing.jaxprs.dtypes import is_float
from ...tracing.jaxprs.elementary import bits_of, float_of
from ...tracing.jaxprs.expansions import carried_to_even
from ..report import Unsupported

F32, I32, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(bool)

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_HALF_INFINITY, _HALF_SMALLEST_NORMAL = 0x7C00, 0x400
_REBIAS = (127 - 15) << 23


def register_dtype(dtype: Any) -> np.dtype:
    dtype = np.dtype(dtype)
    if dtype in (F32, np.float16, jnp.bfloat16):
        return F32
    if dtype.kind in "iub" and dtype.itemsize <= 4:
        return BOOL if dtype == BOOL else I32
    raise Unsupported(f"Pallas kernels have no {dtype.name}")


def wrap(x: Any, dtype: np.dtype) -> Any:
    """An int32, wrapped around into the range of an integer dtype."""
    spare = np.int32(32 - 8 * dtype.itemsize)
    if not spare:
        return x
    if dtype.kind == "u":
        return x & np.int32(np.iinfo(dtype).max)
    return lax.shift_right_arithmetic(lax.shift_left(x, spare), spare)


def truncate(x: Any, dtype: np.dtype) -> Any:
    """An fp32 as an integer, the way XLA converts: saturating, and NaN as zero."""
    lo, hi = np.iinfo(dtype).min, np.iinfo(dtype).max
    inside = jnp.where((x > np.float32(lo)) & (x < np.float32(hi)), x, np.float32(0)).astype(I32)
    raised = jnp.where(x <= np.float32(lo), np.int32(lo), inside)
    return jnp.where(x >= np.float32(hi), np.int32(hi), raised)


def round_to_bfloat16(x: Any) -> Any:
    """Round to nearest even with integer operations, which no compiler may skip."""
    return jnp.where(x != x, x, float_of(carried_to_even(bits_of(x), 16) & -0x10000))


def from_half_bits(bits: Any) -> Any:
    """The fp32 value of the float16 in the low half of an int32."""
    magnitude = bits & 0x7FFF
    subnormal = bits_of(magnitude.astype(F32) * np.float32(2.0**-24))
    rebias = jnp.where(magnitude < _HALF_INFINITY, np.int32(_REBIAS), np.int32(2 * _REBIAS))
    wide = jnp.where(magnitude < _HALF_SMALLEST_NORMAL, subnormal, (magnitude << 13) + rebias)
    return float_of(wide | ((bits & 0x8000) << 16))


def to_half_bits(x: Any) -> Any:
    """An fp32 rounded to the nearest even float16, as its bits in an int32."""
    bits = bits_of(x)
    magnitude = bits & _MAGNITUDE
    normal = carried_to_even(magnitude - _REBIAS, 13) >> 13
    # Next to 0.5, fp32 is spaced like float16's subnormals, so the addition does the rounding.
    subnormal = bits_of(float_of(magnitude) + np.float32(0.5)) - 0x3F000000
    is_subnormal = magnitude < _REBIAS + (_HALF_SMALLEST_NORMAL << 13)
    number = jnp.where(is_subnormal, subnormal, jnp.minimum(normal, np.int32(_HALF_INFINITY)))
    nan = _HALF_INFINITY | jnp.maximum((magnitude >> 13) & 0x3FF, np.int32(1))
    return jnp.where(magnitude > _INFINITY, nan, number) | ((bits >> 16) & 0x8000)


def reinterpret(x: Any, source: np.dtype, target: np.dtype) -> Any:
    """A bitcast between types of one width."""
    if source.itemsize != target.itemsize:
        raise Unsupported("a bitcast to another width moves data between lanes")
    if is_float(source):
        x = to_half_bits(x) if source == np.float16 else bits_of(x) >> 32 - 8 * source.itemsize
    if not is_float(target):
        return wrap(x, target)
    return from_half_bits(x) if target == np.float16 else float_of(x << 32 - 8 * target.itemsize)
