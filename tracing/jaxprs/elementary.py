"""Elementary functions of fp32, from arithmetic, `exp`, `log` and `sqrt`, which all back ends have.

Each reduces its argument to a short range, where a minimax polynomial or ratio takes over:

    expm1(x) = 2**k * (r + r**2 * P(r)) + (2**k - 1)    with    x = k * ln(2) + r

A back end uses one of `FUNCTIONS` wherever it has no routine of its own. They are written with
selections, which keep NaN, and they hold whether or not `multiply_add` is fused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

F32, I32 = np.float32, np.int32
# ln 2 in two parts, the first so short that its product with an exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this leaves the nearest integer in the low bits.
ROUNDER = 1.5 * 2**23
_SIGN = I32(-(2**31))
# Below this, x squared is lost beside 1; and beyond its reciprocal, 1 is lost beside x squared.
_NEGLIGIBLE = 2.0**-12

# Lowest power first. A pair is a numerator and a denominator.
_EXPM1 = (0.49999997, 0.16666545, 0.041667435, 0.008366477, 0.0013870988)
_ASIN = (0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306)
_ATAN = (
    *(-0.33333153, 0.19993769, -0.14211024, 0.10665893),
    *(-0.075519934, 0.043209426, -0.01636652, 0.0029203598),
)
_ERF = (
    (1.1283791, 0.19040675, 0.052748766, 0.0037656305, 0.00028488322, 2.0500875e-06),
    (1, 0.5020763, 0.11410923, 0.014969244, 0.0011625391, 3.809174e-05),
)
_SCALED_ERFC = (
    (1, 1.2364544, 0.72945213, 0.22815064, 0.032554477),
    (1, 2.3648338, 2.3978739, 1.3213325, 0.4044134, 0.057700597),
)
_TANH = (
    (1, 0.13379721, 0.0034940375, 2.0583528e-05, 1.3319131e-08),
    (1, 0.46713036, 0.025871085, 0.00032830978, 7.762045e-07),
)


@jax.jit
def multiply_add(a: Array, b: Array, c: Array) -> Array:
    """A call of its own, so that a back end can fuse it."""
    return a * b + c


def _typed(x: Array | float) -> Array | np.float32:
    return x if isinstance(x, Array) else F32(x)


def _fma(*operands: Array | float) -> Array:
    return multiply_add(*map(_typed, operands))


def _where(condition: Array, a: Array | float, b: Array | float) -> Array:
    return jnp.where(condition, _typed(a), _typed(b))


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    first, *rest = coefficients
    return _fma(_polynomial(x, rest) if rest[1:] else rest[0], x, first)


def bits_of(x: Array) -> Array:
    return lax.bitcast_convert_type(x, I32)


def float_of(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, F32)


def _signed_as(x: Array, size: Array) -> Array:
    return float_of(bits_of(size) | bits_of(x) & _SIGN)


def _at_most(x: Array, highest: float) -> Array:
    return _where(x > highest, highest, x)


def _within(x: Array, reach: float) -> Array:
    return _at_most(_where(x < -reach, -reach, x), reach)


def _half_expm1(x: Array) -> Array:
    """Halved, since `sinh` and `cosh` are finite a little further than `exp` is."""
    x = _at_most(_where(x < -20, -20, x), 89.5)
    biased = _fma(x, 1 / math.log(2), ROUNDER + 125)
    power = biased - (ROUNDER + 125)
    rest = _fma(power, -LN2_LOW, _fma(power, -LN2_HIGH, x))
    quarter = float_of(bits_of(biased) << I32(23))  # Of 2 ** power.
    return _fma(quarter, _fma(rest * rest, _polynomial(rest, _EXPM1), rest), quarter - 0.25) * 2


def expm1(x: Array) -> Array:
    return _where(abs(x) < _NEGLIGIBLE**2, x, _half_expm1(x) * 2)


def sinh(x: Array) -> Array:
    half = _half_expm1(abs(x))
    finite = _at_most(half, 2**30)
    return _where(abs(x) < _NEGLIGIBLE, x, _signed_as(x, half + finite / _fma(finite, 2, 1)))


def cosh(x: Array) -> Array:
    half = _half_expm1(abs(x)) + 0.5
    return half + 0.25 / half


def log1p(x: Array) -> Array:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    rounded = x + 1
    lost = x - (rounded - 1)
    correction = _where(abs(lost) > 0, lost / rounded, 0)
    return _where(rounded == 1, x, lax.log(rounded) + correction)


def _log1p_or_log2x(x: Array, near: Array) -> Array:
    is_far = x > 1 / _NEGLIGIBLE
    return log1p(_where(is_far, x - 1, near)) + _where(is_far, math.log(2), 0)


def asinh(x: Array) -> Array:
    near = abs(x) + x * x / (lax.sqrt(_fma(x, x, 1)) + 1)
    return _signed_as(x, _log1p_or_log2x(abs(x), near))


def acosh(x: Array) -> Array:
    over = _where(x < 1, math.nan, x - 1)
    return _log1p_or_log2x(x, over + lax.sqrt(_fma(over, over, over * 2)))


def atanh(x: Array) -> Array:
    return _signed_as(x, log1p(abs(x) * 2 / (1 - abs(x))) * 0.5)


def _arc(x: Array) -> tuple[Array, Array]:
    """Whether `x` is far from zero; then half of `acos(abs(x))`, or else `asin(abs(x))`."""
    is_far = abs(x) > 0.5
    square = _where(is_far, _fma(abs(x), -0.5, 0.5), x * x)
    root = _where(is_far, lax.sqrt(square), abs(x))
    return is_far, _fma(root * square, _polynomial(square, _ASIN), root)


def asin(x: Array) -> Array:
    is_far, arc = _arc(x)
    return _signed_as(x, _where(is_far, _fma(arc, -2, math.pi / 2), arc))


def acos(x: Array) -> Array:
    is_far, arc = _arc(x)
    far = _where(x < 0, _fma(arc, -2, math.pi), arc * 2)
    return _where(is_far, far, math.pi / 2 - _signed_as(x, arc))


def _angle(is_steep: Array, slope: Array) -> Array:
    """In the first quadrant. `slope` is the shorter side over the longer."""
    square = slope * slope
    angle = _fma(slope * square, _polynomial(square, _ATAN), slope)
    return _where(is_steep, math.pi / 2 - angle, angle)


def atan(x: Array) -> Array:
    is_steep = abs(x) > 1
    return _signed_as(x, _angle(is_steep, _where(is_steep, 1 / abs(x), abs(x))))


def atan2(y: Array, x: Array) -> Array:
    is_steep = abs(y) > abs(x)
    short, long = _where(is_steep, abs(x), abs(y)), _where(is_steep, abs(y), abs(x))
    # Two zeros or two infinities have no ratio.
    angle = _angle(is_steep, _where(short == long, _where(long == 0, 0, 1), short / long))
    return _signed_as(y, _where(bits_of(x) < 0, math.pi - angle, angle))


def cbrt(x: Array) -> Array:
    """A step of Newton's method mends what the logarithm lost."""
    near = lax.exp(lax.log(abs(x)) * (1 / 3))
    root = _fma(abs(x) / (near * near) - near, 1 / 3, near)
    return _where(root > 0, _signed_as(x, root), x)


def _saturating(x: Array, reach: float, above: Sequence[float], below: Sequence[float]) -> Array:
    """An odd rational function that is ±1 from ±`reach` on."""
    x = _within(x, reach)
    return _within(x * _polynomial(x * x, above) / _polynomial(x * x, below), 1)


def erf(x: Array) -> Array:
    return _saturating(x, 3.92, *_ERF)


def tanh(x: Array) -> Array:
    return _saturating(x, 9.02, *_TANH)


def erfc(x: Array) -> Array:
    """`exp(-x * x)` times a ratio. The exponential magnifies what rounding the square loses."""
    size = _at_most(abs(x), 10.25)
    head, square = float_of(bits_of(size) & I32(-(2**12))), size * size
    lost = _fma(head - size, head + size, _fma(head, -head, square))
    ratio = _polynomial(size, _SCALED_ERFC[0]) / _polynomial(size, _SCALED_ERFC[1])
    tail = lax.exp(-square) * _fma(ratio, lost, ratio)
    return _where(x < 0, 2 - tail, tail)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    function.__name__: function
    for family in (
        (expm1, log1p, cbrt, erf, erfc),
        (sinh, cosh, tanh, asinh, acosh, atanh),
        (asin, acos, atan, atan2),
    )
    for function in family
}
