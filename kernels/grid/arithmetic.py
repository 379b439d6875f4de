"""Element-wise operations on registers, where a back end's own differ from XLA's or are missing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...tracing.jaxprs.elementary import bits_of, float_of
from ...tracing.replay.exact import refine_quotient
from .registers import F32, I32

SIGN_BIT = np.int32(-(2**31))
_ZERO, _ONE = np.int32(0), np.int32(1)


def _divide(a: Any, b: Any) -> Any:
    whole = lax.div(a, jnp.where((b == 0) | (b == -1), _ONE, b))
    return jnp.where(b == 0, -_ONE, jnp.where(b == -1, _ZERO - a, whole))


def _remainder(a: Any, b: Any) -> Any:
    return jnp.where(b == 0, a, lax.rem(a, jnp.where((b == 0) | (b == -1), _ONE, b)))


def _shift(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, n: jnp.where((n >= 0) & (n < 32), operation(a, n & 31), _ZERO)


# XLA defines division by zero and shifts past the width; the back ends leave them open.
INTEGER: dict[str, Callable[..., Any]] = {
    "div": _divide,
    "rem": _remainder,
    "neg": lambda a: _ZERO - a,
    "not": lambda a: a ^ -_ONE,
    "abs": lambda a: jnp.where(a < 0, _ZERO - a, a),
    "sign": lambda a: jnp.minimum(jnp.maximum(a, -_ONE), _ONE),
    "shift_left": _shift(lax.shift_left),
    "shift_right_logical": _shift(lax.shift_right_logical),
    "shift_right_arithmetic": lambda a, n: a >> jnp.where((n >= 0) & (n < 32), n, np.int32(31)),
}


def _with_sign_of(x: Any, magnitude: Any) -> Any:
    return float_of(bits_of(lax.abs(magnitude)) | (bits_of(x) & SIGN_BIT))


def sqrt(x: Any) -> Any:
    """From `rsqrt`, with one Newton step."""
    inverse = lax.rsqrt(x)
    root = x * inverse
    refined = root + (x - root * root) * np.float32(0.5) * inverse
    return jnp.where((x == 0) | (x == np.float32(np.inf)), x, jnp.where(x > 1e38, root, refined))


def round_half(x: Any, to_even: bool, floor: Callable[..., Any] = lax.floor) -> Any:
    below = floor(lax.abs(x))
    rest = lax.abs(x) - below
    is_odd = floor(below * np.float32(0.5)) * 2 != below
    goes_up = (rest > 0.5) | ((rest == 0.5) & is_odd) if to_even else rest >= 0.5
    return _with_sign_of(x, jnp.where(goes_up, below + 1, below))


def keeping_nan(choose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: jnp.where((a != a) | (b != b), a + b, choose(a, b))


def quotient(a: Any, b: Any) -> Any:
    """The back ends' own division is not rounded correctly, so 41 / 41 could miss 1."""
    return refine_quotient(lax.div(a, b), a, b)


FLOAT: dict[str, Callable[..., Any]] = {
    "div": quotient,
    # The back ends negate as 0 - x, which loses the sign of zero.
    "neg": lambda x: x * np.float32(-1),
    "sign": lambda x: jnp.where(x > 0, np.float32(1), jnp.where(x < 0, np.float32(-1), x)),
    "is_finite": lambda x: lax.abs(x) < np.float32(np.inf),
}


def as_number(x: Any, dtype: np.dtype = I32) -> Any:
    """A boolean as 0 or 1."""
    return jnp.where(x, dtype.type(1), dtype.type(0))


def pick(lanes: Any, is_chosen: Any, axis: int) -> Any:
    """The one chosen lane along an axis, bit for bit."""
    bits = bits_of(lanes) if lanes.dtype == F32 else lanes.astype(I32)
    chosen = lax.reduce_sum(jnp.where(is_chosen, bits, _ZERO), (axis,))
    return float_of(chosen) if lanes.dtype == F32 else chosen.astype(lanes.dtype)
