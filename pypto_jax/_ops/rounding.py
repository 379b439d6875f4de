"""Conversions between number formats, in every rounding mode, as functions of arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang.enums import CastMode
from ..tracing.jaxprs.dtypes import is_float
from ..tracing.replay.rounding import round_to, widen


def _to_odd(x: jax.Array) -> jax.Array:
    whole = jnp.trunc(x)
    return jnp.where(
        (whole != x) & (lax.rem(whole, jnp.full_like(x, 2)) == 0), whole + jnp.sign(x), whole
    )


TO_WHOLE: dict[CastMode, Callable[[jax.Array], jax.Array]] = {
    CastMode.CAST_RINT: jnp.rint,
    CastMode.CAST_ROUND: lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    CastMode.CAST_FLOOR: jnp.floor,
    CastMode.CAST_CEIL: jnp.ceil,
    CastMode.CAST_TRUNC: jnp.trunc,
    CastMode.CAST_ODD: _to_odd,
}


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def power_of_two(exponent: jax.Array, dtype: Any = np.float32) -> jax.Array:
    """Exactly `2 ** exponent`, for whole exponents that give a normal number."""
    info = jnp.finfo(dtype)
    biased = exponent.astype(f"int{info.bits}") + (info.maxexp - 1)
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def keep_mantissa(x: jax.Array, bits: int, mode: CastMode, tiny: float = 0.0) -> jax.Array:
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
        return _float_to_float(widen(x), dtype, CastMode.CAST_RINT)
    return round_to(x, dtype)


def _float_to_float(x: jax.Array, dtype: np.dtype, mode: CastMode) -> jax.Array:
    info = jnp.finfo(dtype)
    rounded = keep_mantissa(x, info.nmant, mode, float(info.tiny))
    # Rounding toward zero never overflows.
    if mode in (CastMode.CAST_FLOOR, CastMode.CAST_TRUNC, CastMode.CAST_ODD):
        rounded = jnp.where(jnp.isfinite(x) & (x > float(info.max)), float(info.max), rounded)
    if mode in (CastMode.CAST_CEIL, CastMode.CAST_TRUNC, CastMode.CAST_ODD):
        rounded = jnp.where(jnp.isfinite(x) & (x < float(info.min)), float(info.min), rounded)
    return rounded.astype(dtype)


def _integer_to_float(x: jax.Array, dtype: np.dtype, mode: CastMode) -> jax.Array:
    digits, working = jnp.finfo(dtype).nmant + 1, np.dtype(f"float{max(32, 8 * dtype.itemsize)}")
    if jnp.iinfo(x.dtype).bits <= jnp.finfo(working).nmant:
        return convert(x.astype(working), dtype, mode) if dtype != working else x.astype(dtype)
    if mode == CastMode.CAST_RINT and (dtype == working or dtype == np.float16):
        return x.astype(working).astype(dtype)
    size = bits_of(jnp.abs(x))
    length = 8 * x.dtype.itemsize - lax.clz(size)
    shift = jnp.maximum(length, digits) - digits
    unit = jnp.ones_like(size) << shift
    kept, twice_rest = size >> shift, (size & (unit - 1)) * 2
    goes_up: dict[CastMode, Any] = {
        CastMode.CAST_RINT: twice_rest + (kept & 1) > unit,
        CastMode.CAST_ROUND: twice_rest >= unit,
        CastMode.CAST_FLOOR: x < 0,
        CastMode.CAST_CEIL: x > 0,
        CastMode.CAST_TRUNC: False,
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


def _float_to_integer(x: jax.Array, dtype: np.dtype, mode: CastMode, saturate: bool) -> jax.Array:
    whole = jnp.where(jnp.isnan(x), 0, TO_WHOLE[mode](x))
    # XLA's own conversion saturates, so the low bits come by way of a wider, signed type.
    signed = whole.astype(f"int{max(32, 8 * dtype.itemsize)}")
    result = _integer_to_integer(signed, dtype, saturate)
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return jnp.where(whole < 0, result, whole.astype(dtype))
    return result


def convert(
    x: jax.Array, dtype: np.dtype, mode: CastMode = CastMode.CAST_RINT, saturate: bool = True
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
    if mode == CastMode.CAST_RINT or dtype.itemsize >= x.dtype.itemsize:
        return narrow(x, dtype)
    return _float_to_float(x, dtype, mode)
