"""Element-wise arithmetic on two operands.

Operands broadcast as in NumPy. Either may be a scalar, which takes the tensor's dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang.access import Tile
from .._lang.bounds import none_among
from .._lang.enums import PrecisionType
from .._lang.state import emitter
from .._lang.symbolic import Scalar, is_float_scalar, is_scalar
from .._lang.tensor import Tensor, content_of
from ..tracing.ir import scalars
from ..tracing.ir.program import Operand
from ..tracing.jaxprs import kinks
from ..tracing.jaxprs.dtypes import is_float
from .checks import (
    is_int,
    known_number,
    name_of,
    numbers_of,
    require_type,
    same_dtype,
    scalar_of,
)
from .declare import FLOATS, I8, I16, I32, INTS, U8, compute, op
from .pointwise import FLOAT32, dtype_of, float_for, operands_of, pointwise

_PRECISE = PrecisionType.HIGH_PRECISION
_SMALL_INTS = I8 + U8 + I16 + I32


def require_no_float_scalar(dtype: np.dtype, *arguments: Tensor | Scalar) -> None:
    require_type(
        is_float(dtype) or not any(is_scalar(x) and is_float_scalar(x) for x in arguments),
        f"A float scalar cannot be combined with a {name_of(dtype)} tensor.",
        "Use an int, or convert the tensor with pypto.cast.",
    )


def _numbers(
    input: Tensor | Scalar, other: Tensor | Scalar, fractional: bool = False
) -> list[Tile | Operand]:
    operands = operands_of(fractional, input=input, other=other)
    require_type(dtype_of(operands) != np.bool_, "The operands must hold numbers, not DT_BOOL.")
    return operands


def _strict(
    input: Tensor | Scalar, other: Tensor | Scalar, fractional: bool = False
) -> list[Tile | Operand]:
    operands = _numbers(input, other, fractional)
    require_no_float_scalar(dtype_of(operands), input, other)
    return operands


def _real(formula: Callable[..., Any], operands: list[Tile | Operand]) -> Tensor:
    return pointwise(formula, *operands, dtype=float_for(dtype_of(operands)))


def _integral(
    formula: Callable[..., Any], input: Tensor | Scalar, other: Tensor | Scalar, bools: bool = False
) -> Tensor:
    operands = operands_of(input=input, other=other)
    dtype = dtype_of(operands)
    require_type(
        is_int(dtype) or (bools and dtype == np.bool_),
        f"The operands must hold integers, not {name_of(dtype)}.",
    )
    require_no_float_scalar(dtype, input, other)
    return pointwise(formula, *operands)


def _scaled(
    a: jax.Array, b: jax.Array, alpha: jax.Array, combine: Callable[..., jax.Array]
) -> jax.Array:
    return combine(a, alpha * b)


def _sum(
    combine: Callable[..., Any], input: Tensor | Scalar, other: Tensor | Scalar, alpha: Scalar
) -> Tensor:
    operands = _strict(input, other)
    factor = scalar_of(alpha, dtype_of(operands), "alpha")
    if known_number(alpha) == 1:
        return pointwise(combine, *operands)
    require_no_float_scalar(dtype_of(operands), alpha)
    return pointwise(_scaled, *operands, factor, combine=combine)


@op(FLOATS + _SMALL_INTS, method=True, operator="add")
def add(input: Tensor | Scalar, other: Tensor | Scalar, *, alpha: Scalar = 1) -> Tensor:
    """`input + alpha * other`."""
    return _sum(jnp.add, input, other, alpha)


@op(FLOATS + _SMALL_INTS, method=True, operator="sub")
def sub(input: Tensor | Scalar, other: Tensor | Scalar, *, alpha: Scalar = 1) -> Tensor:
    """`input - alpha * other`."""
    return _sum(jnp.subtract, input, other, alpha)


@op(FLOATS + I16 + I32, method=True, operator="mul")
def mul(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input * other`."""
    return pointwise(jnp.multiply, *_strict(input, other))


@op(FLOATS + I16 + I32, method=True, operator="truediv")
def div(
    input: Tensor | Scalar, other: Tensor | Scalar, precision_type: PrecisionType = _PRECISE
) -> Tensor:
    """`input / other`. Integers give FP32."""
    return _real(jnp.divide, _strict(input, other, fractional=True))


def _has_zero(divisor: jax.Array) -> jax.Array:
    return (divisor == 0).any()


def _zero_divisor(_: int) -> tuple[str, str]:
    return "This divides an integer by zero.", "Replace the divisor's zeros with pypto.where."


def _divided(formula: Callable[..., Any], operands: list[Tile | Operand]) -> Tensor:
    result, divisor = pointwise(formula, *operands), operands[1]
    if is_float(dtype_of(operands)) or (isinstance(divisor, np.ndarray) and divisor):
        return result
    valid = content_of(result).valid()
    if isinstance(divisor, Tile):
        used = map(scalars.minimum, divisor.shape, valid[-len(divisor.shape) :])
        divisor = emitter().mask(divisor.value, tuple(used), 1)
    has_zero = emitter().as_index(compute(_has_zero, divisor))
    emitter().trap(scalars.maximum(1 - has_zero, none_among(valid)), _zero_divisor, 0)
    return result


def _changes_sign(rest: jax.Array, b: jax.Array) -> jax.Array:
    return (rest != 0) & ((rest < 0) != (b < 0))


def _remainder(a: jax.Array, b: jax.Array) -> jax.Array:
    if not is_float(a.dtype):
        return a % b
    rest = jnp.fmod(a, b)
    # A zero takes the divisor's sign too. The difference is +0, with the slope of `rest`.
    fixed = lax.stop_gradient(rest)
    zero = jnp.where(b < 0, -(fixed - rest), rest - fixed)
    return jnp.where(_changes_sign(rest, b), rest + b, jnp.where(rest == 0, zero, rest))


def _floor_div(a: jax.Array, b: jax.Array) -> jax.Array:
    if not is_float(a.dtype):
        return a // b
    # The rounded quotient of 1 and 0.1 is 10, but 0.1 fits 9 times, as the remainder knows.
    rest, ratio = jnp.fmod(a, b), a / b
    near = (a - rest) / b - _changes_sign(rest, b)
    below = jnp.floor(near)
    whole = below + (near - below > 0.5)
    return lax.stop_gradient(jnp.where(b == 0, ratio, jnp.where(near == 0, 0 * ratio, whole)))


@op(FLOATS + I8 + U8 + I32, operator="floordiv")
def floor_div(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """The floor of the exact quotient, in the operands' dtype, as Python's `//`."""
    return _divided(_floor_div, _numbers(input, other))


def _ceil_div(a: jax.Array, b: jax.Array) -> jax.Array:
    return -_floor_div(-a, b) if is_float(a.dtype) else a // b + (a % b != 0)


@op(I32)
def ceil_div(self: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`ceil(self / other)`, in the operands' dtype. For scalars there is `ceildiv`."""
    return _divided(_ceil_div, _strict(self, other))


@op(FLOATS + I16 + I32, method=True, operator="mod")
def remainder(
    input: Tensor | Scalar, other: Tensor | Scalar, precision_type: PrecisionType = _PRECISE
) -> Tensor:
    """The remainder with the sign of the divisor, as Python's `%`."""
    return _divided(_remainder, _strict(input, other))


@op(FLOATS, method=True)
def fmod(
    input: Tensor | Scalar, other: Tensor | Scalar, precision_type: PrecisionType = _PRECISE
) -> Tensor:
    """The remainder with the sign of the dividend."""
    return _divided(jnp.fmod, _numbers(input, other))


def _integer_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    # jnp.power reads only the exponent's low six bits.
    result, square = jnp.ones_like(base), base
    for bit in range(8 * exponent.dtype.itemsize):
        result = jnp.where((exponent >> bit) & 1, result * square, result)
        square *= square
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


def _truncated_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    return jnp.trunc(jnp.power(base.astype(exponent.dtype), exponent))


def _promoted(base: np.dtype, exponent: np.dtype) -> np.dtype:
    if not all(is_float(dtype) or dtype == np.int32 for dtype in (base, exponent)):
        return same_dtype(input=base, other=exponent)
    floats = {dtype for dtype in (base, exponent) if is_float(dtype)} or {base}
    if len(floats) == 1:
        return floats.pop()
    return max(FLOAT32, *floats, key=lambda dtype: dtype.itemsize)


@op(FLOATS + _SMALL_INTS, operator="pow")
def pow(
    input: Tensor | Scalar, other: Tensor | Scalar, precision_type: PrecisionType = _PRECISE
) -> Tensor:
    """`input ** other`.

    INT32 with a float scalar gives FP32. Two tensors give the higher of FP32 > FP16 > BF16 >
    INT32, except that FP16 with BF16 gives FP32; narrower integers must have one dtype.
    """
    if not (is_scalar(input) or is_scalar(other)):
        base, exponent = numbers_of(input), numbers_of(other, "other")
        dtype = _promoted(base.dtype, exponent.dtype)
        formula = kinks.power if is_float(dtype) else _integer_power
        return pointwise(formula, base, exponent, dtype=dtype)
    is_fractional = is_float_scalar(input if is_scalar(input) else other)
    operands = _numbers(input, other, is_fractional)
    dtype = dtype_of(operands)
    if is_fractional and is_int(dtype) and (dtype.itemsize >= 4 or is_scalar(input)):
        dtype = FLOAT32
    power = known_number(other) if is_scalar(other) else None
    if power in (2, 3, 4):  # A few products are many times faster than the general routine.
        return pointwise(lax.integer_pow, operands[0], dtype=dtype, y=int(power))
    if is_float(dtype):
        if is_scalar(other) and not is_fractional:  # A 16-bit float would lose its parity.
            operands[1] = scalar_of(other, FLOAT32, "other")
        return pointwise(jnp.power if power else kinks.power, *operands, dtype=dtype)
    if is_fractional and (power is None or not float(power).is_integer()):
        return pointwise(_truncated_power, *operands)
    if is_scalar(other):
        operands[1] = scalar_of(other, np.dtype(f"int{max(32, 8 * dtype.itemsize)}"), "other")
    return pointwise(_integer_power, *operands)


@op(FLOATS + INTS, method=True)
def maximum(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """The larger of the two; NaN if either is."""
    return pointwise(jnp.maximum, *operands_of(input=input, other=other))


@op(FLOATS + INTS)
def minimum(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """The smaller of the two; NaN if either is."""
    return pointwise(jnp.minimum, *operands_of(input=input, other=other))


def _gcd(a: jax.Array, b: jax.Array) -> jax.Array:
    # The most negative integer has a magnitude only in the unsigned type.
    unsigned = f"uint{8 * a.dtype.itemsize}"
    return jnp.gcd(jnp.abs(a).astype(unsigned), jnp.abs(b).astype(unsigned))


@op(_SMALL_INTS, method=True)
def gcd(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """The greatest common divisor."""
    return _integral(_gcd, input, other)


@op(FLOATS)
def hypot(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`sqrt(input ** 2 + other ** 2)`, with no overflow on the way."""
    return _real(jnp.hypot, _numbers(input, other, fractional=True))


@op(FLOATS)
def atan2(y: Tensor | Scalar, x: Tensor | Scalar) -> Tensor:
    """The angle of the point (x, y)."""
    return _real(kinks.angle, operands_of(True, y=y, x=x))


def _exp_of_difference(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.exp(a - b)


@op(FLOATS)
def expand_exp_dif(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`exp(input - other)`."""
    return _real(_exp_of_difference, _numbers(input, other, fractional=True))


@op(INTS)
def bitwise_and(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input & other`."""
    return _integral(jnp.bitwise_and, input, other, bools=True)


@op(INTS)
def bitwise_or(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input | other`."""
    return _integral(jnp.bitwise_or, input, other, bools=True)


@op(INTS)
def bitwise_xor(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input ^ other`."""
    return _integral(jnp.bitwise_xor, input, other, bools=True)


@op(INTS)
def bitwise_left_shift(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input << other`."""
    return _integral(jnp.left_shift, input, other)


@op(INTS)
def bitwise_right_shift(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input >> other`, arithmetic for signed types."""
    return _integral(jnp.right_shift, input, other)
