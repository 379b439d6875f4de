"""Rounding that XLA cannot skip."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..jaxprs.dtypes import is_float


def widen(x: jax.Array) -> jax.Array:
    """Floats narrower than fp32 as fp32; anything else as it is."""
    return x.astype(jnp.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` in `dtype`, rounded to nearest even there and then."""
    if dtype == jnp.bfloat16 and x.dtype != dtype:
        # XLA may carry bf16 in fp32, so 256 + 1 would reach the next op as 257.
        x = lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
    return x.astype(dtype)
