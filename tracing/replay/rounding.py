"""Conversions between number formats, in every rounding mode, as functions of arrays."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ..jaxprs.dtypes import is_float


class Rounding(enum.Enum):
    NEAREST_EVEN = enum.auto()
    NEAREST_AWAY = enum.auto()
    NEAREST_ODD = enum.auto()
    FLOOR = enum.auto()
    CEIL = enum.auto()
    TRUNCATE = enum.auto()
    AWAY = enum.auto()
    ODD = enum.auto()


def widen(x: jax.Array) -> jax.Array:
    """Floats narrower than fp32 as fp32; anything else as it is."""
    return x.astype(jnp.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def round_to(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` in `dtype`, rounded to nearest even there and then."""
    if dtype == jnp.bfloat16 and x.dtype != dtype:
        # XLA may carry bf16 in fp32, so 256 + 1 would reach the next op as 257.
        x = lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
    return x.astype(dtype)


def _away(x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, jnp.floor(x), jnp.ceil(x))


def _to_odd(x: jax.Array) -> jax.Array:
    whole = jnp.trunc(x)
    return jnp.where(jnp.floor(whole * 0.5) * 2 == whole, _away(x), whole)


def _nearest_odd(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x - jnp.trunc(x)) == 0.5, _to_odd(x), jnp.rint(x))


TO_WHOLE: dict[Rounding, Callable[[jax.Array], jax.Array]] = {
    Rounding.NEAREST_EVEN: jnp.rint,
    Rounding.NEAREST_AWAY: lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    Rounding.FLOOR: jnp.floor,
    Rounding.CEIL: jnp.ceil,
    Rounding.TRUNCATE: jnp.trunc,
    Rounding.AWAY: _away,
    Rounding.ODD: _to_odd,
    Rounding.NEAREST_ODD: _nearest_odd,
}


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def power_of_two(exponent: jax.Array, dtype: DTypeLike = np.float32) -> jax.Array:
    """Exactly `2 ** exponent`, for whole exponents that give a normal number."""
    info = jnp.finfo(dtype)
    whole, bias = f"int{info.bits}", info.maxexp - 1
    if exponent.dtype == dtype:  # This sum has the biased exponent in its low bits.
        biased = lax.bitcast_convert_type(exponent + (2.0**info.nmant + bias), whole)
    else:
        biased = exponent.astype(whole) + bias
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def keep_mantissa(x: jax.Array, bits: int, mode: Rounding, tiny: float = 0.0) -> jax.Array:
    """fp32 or fp64 `x` with `bits` of mantissa, in a format that is subnormal below `tiny`."""
    info, fixed = jnp.finfo(x.dtype), lax.stop_gradient(x)
    power = lax.bitcast_convert_type(bits_of(jnp.abs(fixed)) >> info.nmant << info.nmant, x.dtype)
    power = jnp.maximum(power, max(tiny, float(info.tiny)))
    rounded = TO_WHOLE[mode](fixed / power * 2.0**bits) * 2.0**-bits * power
    # The difference is zero. It gives rounding the derivative 1, as a plain conversion has.
    return jnp.where(jnp.isfinite(x), rounded - (fixed - x), x)


def narrow(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`round_to`, for any format. XLA reaches some by way of another, and so rounds twice."""
    is_narrowing = is_float(x.dtype) and is_float(dtype) and dtype.itemsize < x.dtype.itemsize
    if is_narrowing and (dtype.itemsize == 1 or x.dtype.itemsize > 2 * dtype.itemsize):
        return _float_to_float(widen(x), dtype, Rounding.NEAREST_EVEN)
    return round_to(x, dtype)


def _float_to_float(x: jax.Array, dtype: np.dtype, mode: Rounding) -> jax.Array:
    info = jnp.finfo(dtype)
    rounded = keep_mantissa(x, info.nmant, mode, float(info.tiny))
    # Rounding toward zero never overflows.
    if mode in (Rounding.FLOOR, Rounding.TRUNCATE, Rounding.ODD):
        rounded = jnp.where(jnp.isfinite(x) & (x > float(info.max)), float(info.max), rounded)
    if mode in (Rounding.CEIL, Rounding.TRUNCATE, Rounding.ODD):
        rounded = jnp.where(jnp.isfinite(x) & (x < float(info.min)), float(info.min), rounded)
    return rounded.astype(dtype)


def _integer_to_float(x: jax.Array, dtype: np.dtype, mode: Rounding) -> jax.Array:
    digits, working = jnp.finfo(dtype).nmant + 1, np.dtype(f"float{max(32, 8 * dtype.itemsize)}")
    if jnp.iinfo(x.dtype).bits <= jnp.finfo(working).nmant:
        return convert(x.astype(working), dtype, mode) if dtype != working else x.astype(dtype)
    if mode == Rounding.NEAREST_EVEN and (dtype == working or dtype == np.float16):
        return x.astype(working).astype(dtype)
    size = bits_of(jnp.abs(x))
    length = 8 * x.dtype.itemsize - lax.clz(size)
    shift = jnp.maximum(length, digits) - digits
    unit = jnp.ones_like(size) << shift
    kept, twice_rest = size >> shift, (size & (unit - 1)) * 2
    goes_up: dict[Rounding, Any] = {
        Rounding.NEAREST_EVEN: twice_rest + (kept & 1) > unit,
        Rounding.NEAREST_AWAY: twice_rest >= unit,
        Rounding.FLOOR: x < 0,
        Rounding.CEIL: x > 0,
        Rounding.TRUNCATE: False,
        Rounding.ODD: kept & 1 == 0,
    }
    magnitude = (kept + (goes_up[mode] & (twice_rest > 0))).astype(working) * unit.astype(working)
    exact = jnp.where(x < 0, -magnitude, magnitude)
    return exact if dtype == working else _float_to_float(exact, dtype, mode)


def _integer_to_integer(x: jax.Array, dtype: np.dtype, saturate: bool) -> jax.Array:
    if saturate:
        source, target = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
        ends = max(source.min, target.min), min(source.max, target.max)
        x = jnp.clip(x, *(np.array(end, x.dtype) for end in ends))
    return x.astype(dtype)


def _float_to_integer(x: jax.Array, dtype: np.dtype, mode: Rounding, saturate: bool) -> jax.Array:
    whole = jnp.where(jnp.isnan(x), 0, x if mode == Rounding.TRUNCATE else TO_WHOLE[mode](x))
    # XLA's own conversion saturates, so the low bits come by way of a wider, signed type.
    signed = whole.astype(f"int{max(32, 8 * dtype.itemsize)}")
    result = _integer_to_integer(signed, dtype, saturate)
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return jnp.where(whole < 0, result, whole.astype(dtype))
    return result


def convert(
    x: jax.Array, dtype: np.dtype, mode: Rounding = Rounding.NEAREST_EVEN, saturate: bool = True
) -> jax.Array:
    """`x` in `dtype`. `saturate` governs integer targets; without it they keep the low bits."""
    if dtype == np.bool_:
        return widen(x) != 0
    if x.dtype in (bool, jnp.int4):
        x = x.astype(jnp.int8)
    if not is_float(dtype):
        if is_float(x.dtype):
            return _float_to_integer(widen(x), dtype, mode, saturate)
        return _integer_to_integer(x, dtype, saturate)
    if not is_float(x.dtype):
        return _integer_to_float(x, dtype, mode)
    x = widen(x)
    if mode == Rounding.NEAREST_EVEN or dtype.itemsize >= x.dtype.itemsize:
        return narrow(x, dtype)
    return _float_to_float(x, dtype, mode)
