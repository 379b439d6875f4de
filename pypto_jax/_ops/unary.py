"""Element-wise functions of one tensor.

A function with fractional values gives FP32 for integer input.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang.access import wrap
from .._lang.enums import LogBaseType, PrecisionType
from .._lang.symbolic import Scalar, static_int
from .._lang.tensor import Tensor
from ..tracing.jaxprs.dtypes import is_float
from ..tracing.jaxprs.kinks import absolute, leaky, rectify
from ..tracing.replay.rounding import power_of_two
from .checks import (
    floats_of,
    is_int,
    known_number,
    member_of,
    name_of,
    numbers_of,
    require,
    require_type,
    scalar_of,
    tile_of,
)
from .declare import ANY, BF16, BOOL, FLOATS, FP16, FP32, I8, I16, I32, INTS, LONGS, U8, op
from .pointwise import BOOLEAN, FLOAT32, float_for, pointwise

_FAST, _PRECISE = PrecisionType.INTRINSIC, PrecisionType.HIGH_PRECISION


def _real(formula: Callable[..., Any], input: Tensor) -> Tensor:
    tile = tile_of(input)
    return pointwise(formula, tile, dtype=float_for(tile.dtype))


def _whole(formula: Callable[..., Any], input: Tensor) -> Tensor:
    tile = numbers_of(input)
    return pointwise(formula, tile) if is_float(tile.dtype) else wrap(*tile)


@op(FLOATS + I8 + I16 + I32, method=True)
def abs(input: Tensor) -> Tensor:
    """The absolute value."""
    return pointwise(absolute, numbers_of(input))


@op(FLOATS + I16 + I32, method=True, operator="neg")
def neg(input: Tensor) -> Tensor:
    """`-input`."""
    return pointwise(jnp.negative, numbers_of(input))


@op(FLOATS + I8 + I16 + I32)
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1."""
    return pointwise(jnp.sign, numbers_of(input))


@op(FLOATS, method=True)
def reciprocal(input: Tensor, precision_type: PrecisionType = _PRECISE) -> Tensor:
    """`1 / input`."""
    return _real(jnp.reciprocal, input)


@op(FLOATS, method=True)
def sqrt(input: Tensor, precision_type: PrecisionType = _FAST) -> Tensor:
    """The square root; NaN for a negative."""
    return _real(jnp.sqrt, input)


@op(FLOATS, method=True)
def rsqrt(input: Tensor, precision_type: PrecisionType = _FAST) -> Tensor:
    """`1 / sqrt(input)`."""
    return _real(lax.rsqrt, input)


@op(FLOATS)
def cbrt(input: Tensor) -> Tensor:
    """The cube root, with the input's sign."""
    return _real(jnp.cbrt, input)


@op(FLOATS, method=True)
def exp(input: Tensor, precision_type: PrecisionType = _FAST) -> Tensor:
    """`e ** input`."""
    return _real(jnp.exp, input)


def _normal_exponent(whole: jax.Array, dtype: np.dtype) -> jax.Array:
    limit = -jnp.finfo(dtype).minexp
    return jnp.clip(whole, -limit, limit)


# XLA's exp2 and log2 go through base e, and miss the powers of two themselves.
def _exp2(x: jax.Array) -> jax.Array:
    whole = _normal_exponent(jnp.rint(lax.stop_gradient(x)), x.dtype)
    return jnp.exp((x - whole) * math.log(2)) * power_of_two(whole, x.dtype)


def _log2(x: jax.Array) -> jax.Array:
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(jnp.abs(lax.stop_gradient(x)) * math.sqrt(2), f"int{info.bits}")
    whole = _normal_exponent((bits >> info.nmant) - (info.maxexp - 1), x.dtype)
    return whole.astype(x.dtype) + jnp.log(x * power_of_two(-whole, x.dtype)) * (1 / math.log(2))


@op(FLOATS + I8 + U8 + I16 + I32, method=True)
def exp2(input: Tensor) -> Tensor:
    """`2 ** input`."""
    return _real(_exp2, input)


@op(FLOATS + I16 + I32, method=True)
def expm1(input: Tensor) -> Tensor:
    """`exp(input) - 1`, accurate near 0."""
    return _real(jnp.expm1, input)


_LOGARITHMS: dict[LogBaseType, Callable[..., Any]] = {
    LogBaseType.LOG_E: jnp.log,
    LogBaseType.LOG_2: _log2,
    LogBaseType.LOG_10: jnp.log10,
}


@op(FLOATS, method=True)
def log(
    input: Tensor,
    base: LogBaseType | PrecisionType = LogBaseType.LOG_E,
    precision_type: PrecisionType = _FAST,
) -> Tensor:
    """The logarithm, natural by default. A `PrecisionType` may stand in second place."""
    base = LogBaseType.LOG_E if isinstance(base, PrecisionType) else base
    return _real(_LOGARITHMS[member_of(LogBaseType, base, "base")], input)


@op(FLOATS, method=True)
def log2(input: Tensor, precision_type: PrecisionType = _FAST) -> Tensor:
    """The base-2 logarithm; -inf at 0."""
    return _real(_log2, input)


@op(FLOATS, method=True)
def log10(input: Tensor, precision_type: PrecisionType = _FAST) -> Tensor:
    """The base-10 logarithm; -inf at 0."""
    return _real(jnp.log10, input)


@op(FLOATS)
def log1p(input: Tensor) -> Tensor:
    """`log(1 + input)`, accurate near 0."""
    return _real(jnp.log1p, input)


@op(FP16 + FP32, method=True)
def sin(input: Tensor) -> Tensor:
    """The sine."""
    return _real(jnp.sin, input)


@op(FP16 + FP32, method=True)
def cos(input: Tensor) -> Tensor:
    """The cosine."""
    return _real(jnp.cos, input)


@op(FLOATS)
def tan(input: Tensor) -> Tensor:
    """The tangent."""
    return _real(jnp.tan, input)


@op(FLOATS)
def asin(input: Tensor) -> Tensor:
    """The arcsine; NaN outside [-1, 1]."""
    return _real(jnp.arcsin, input)


@op(FLOATS)
def acos(input: Tensor) -> Tensor:
    """The arccosine; NaN outside [-1, 1]."""
    return _real(jnp.arccos, input)


@op(FLOATS)
def atan(self: Tensor) -> Tensor:
    """The arctangent."""
    return _real(jnp.arctan, self)


@op(FLOATS)
def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return _real(jnp.sinh, input)


@op(FLOATS)
def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return _real(jnp.cosh, input)


@op(FLOATS)
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _real(jnp.tanh, input)


@op(FLOATS)
def asinh(input: Tensor) -> Tensor:
    """The inverse of `sinh`."""
    return _real(jnp.arcsinh, input)


@op(FLOATS)
def acosh(input: Tensor) -> Tensor:
    """The inverse of `cosh`; NaN below 1."""
    return _real(jnp.arccosh, input)


@op(FLOATS)
def atanh(input: Tensor) -> Tensor:
    """The inverse of `tanh`; infinite at ±1 and NaN beyond."""
    return _real(jnp.arctanh, input)


@op(FLOATS)
def erf(input: Tensor) -> Tensor:
    """The error function."""
    return _real(lax.erf, input)


@op(FLOATS)
def erfc(input: Tensor) -> Tensor:
    """`1 - erf(input)`, accurate in the tail."""
    return _real(lax.erfc, input)


@op(FLOATS + I16 + I32, method=True)
def ceil(input: Tensor) -> Tensor:
    """Round up to a whole number."""
    return _whole(jnp.ceil, input)


@op(FLOATS + I16 + I32, method=True)
def floor(input: Tensor) -> Tensor:
    """Round down to a whole number."""
    return _whole(jnp.floor, input)


@op(FLOATS + I16 + I32, method=True)
def trunc(input: Tensor) -> Tensor:
    """Round toward zero."""
    return _whole(jnp.trunc, input)


def _round_fraction(x: jax.Array, scale: jax.Array) -> jax.Array:
    scaled = x * scale
    return jnp.where(jnp.isfinite(scaled), jnp.rint(scaled) / scale, x)


def _round_to_multiple(x: jax.Array, unit: jax.Array) -> jax.Array:
    if is_float(x.dtype):
        return jnp.rint(x / unit) * unit
    count, rest = jnp.divmod(x.astype(unit.dtype), unit)
    return (count + (rest + (count & 1) > unit - rest)) * unit


@op(FLOATS + I16 + I32, method=True)
def round(input: Tensor, decimals: int = 0) -> Tensor:
    """Round to `decimals` places, which may be negative. Ties go to even."""
    tile, places = numbers_of(input), static_int(decimals, "decimals")
    if places == 0 or (places > 0 and is_int(tile.dtype)):
        return _whole(jnp.rint, input)
    if is_int(tile.dtype):
        # A wider type holds every unit that does not round the whole range to zero.
        wide = (
            tile.dtype
            if tile.dtype.itemsize == 8
            else jnp.dtype(f"int{max(32, 16 * tile.dtype.itemsize)}")
        )
        unit = min(10 ** min(-places, 20), jnp.iinfo(wide).max)
        return pointwise(_round_to_multiple, tile, scalar_of(unit, wide, "decimals"))
    wide = tile.dtype if tile.dtype.itemsize == 8 else FLOAT32
    if places > 0:
        return pointwise(_round_fraction, tile, scalar_of(10 ** min(places, 400), wide, "decimals"))
    unit = min(10 ** min(-places, 400), int(jnp.finfo(wide).max))
    return pointwise(_round_to_multiple, tile, scalar_of(unit, wide, "decimals"))


@op(FLOATS + I16 + I32, method=True)
def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`."""
    return pointwise(rectify, numbers_of(input))


@op(FLOATS)
def lrelu(input: Tensor, negative_slope: Scalar = 0.01) -> Tensor:
    """`input` where it is not negative, else `negative_slope * input`."""
    tile = floats_of(input)
    slope, known = (
        scalar_of(negative_slope, tile.dtype, "negative_slope"),
        known_number(negative_slope),
    )
    require(
        known is None or 0 <= known < math.inf,
        f"`negative_slope` must be finite and not negative, but is {known}.",
        "Use pypto.where for other slopes.",
    )
    return pointwise(leaky, tile, slope)


@op(BF16 + FP32, method=True, max_rank=None)
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return _real(lax.logistic, input)


def _gelu(x: jax.Array) -> jax.Array:
    return 0.5 * x * lax.erfc(x * -math.sqrt(0.5))


@op(FLOATS, method=True)
def gelu(input: Tensor) -> Tensor:
    """`input * (1 + erf(input / sqrt(2))) / 2`."""
    return _real(_gelu, input)


@op(BOOL + INTS)
def bitwise_not(input: Tensor) -> Tensor:
    """Flip every bit; logical negation for BOOL."""
    tile = tile_of(input)
    require_type(not is_float(tile.dtype), f"`input` must hold bits, not {name_of(tile.dtype)}.")
    return pointwise(jnp.invert, tile)


@op(ANY, method=True)
def clone(input: Tensor) -> Tensor:
    """A copy, with the same valid shape."""
    return wrap(*tile_of(input))


@op(FLOATS + BOOL + INTS, method=True)
def logical_not(input: Tensor) -> Tensor:
    """`input == 0`, as BOOL."""
    return pointwise(jnp.logical_not, tile_of(input), dtype=BOOLEAN)


@op(FLOATS)
def isnan(self: Tensor) -> Tensor:
    """Whether each element is NaN, as BOOL."""
    return pointwise(jnp.isnan, tile_of(self, "self"), dtype=BOOLEAN)


@op(FLOATS + INTS + LONGS)
def isfinite(self: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN, as BOOL."""
    return pointwise(jnp.isfinite, tile_of(self, "self"), dtype=BOOLEAN)


def _signbit(x: jax.Array) -> jax.Array:
    return jnp.signbit(x) & ~jnp.isnan(x) if is_float(x.dtype) else x < 0


@op(FLOATS + I8 + I16 + I32)
def signbit(input: Tensor) -> Tensor:
    """True for negatives and -0.0, and false for every NaN."""
    return pointwise(_signbit, numbers_of(input), dtype=BOOLEAN)
