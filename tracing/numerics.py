"""Rounding that XLA cannot skip."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def widen(x: jax.Array) -> jax.Array:
    """Floats narrower than fp32 as fp32; anything else as it is."""
    return x.astype(jnp.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` in `dtype`, rounded to nearest even there and then."""
    if dtype == jnp.bfloat16 and x.dtype != dtype:
        # XLA may carry bf16 in fp32, so 256 + 1 would reach the next op as 257.
        x = lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
    return x.astype(dtype)


def constant(number: Any, dtype: Any) -> np.ndarray:
    """A Python number as a 0-d operand: integers wrap, and huge floats become infinite."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.array(int(number) % 2**64, np.uint64).astype(dtype)
    if isinstance(number, int) and abs(number) >= 2**1023:
        number = np.inf if number > 0 else -np.inf
    with np.errstate(over="ignore"):
        return np.array(number, np.float64).astype(dtype)
