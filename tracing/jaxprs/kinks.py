"""Functions with kinks, written so that JAX gives them torch's derivatives there."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from .dtypes import is_float


def absolute(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, jnp.abs(x)) if is_float(x.dtype) else jnp.abs(x)


def rectify(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0, 0, x)


def leaky(x: jax.Array, slope: jax.Array) -> jax.Array:
    return jnp.where(x > 0, x, slope * x)


def at_least(x: jax.Array, bound: jax.Array) -> jax.Array:
    """`maximum`, but in a tie `x` has the whole derivative."""
    return jnp.where((x >= bound) | (x != x), x, bound)


def at_most(x: jax.Array, bound: jax.Array) -> jax.Array:
    return jnp.where((x <= bound) | (x != x), x, bound)


def power(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x ** 0` is constant, even where `1 / x` is no number."""
    is_regular = jnp.abs(x) >= jnp.finfo(x.dtype).tiny
    return jnp.power(jnp.where((y == 0) & ~is_regular, 1, x), y)


def angle(y: jax.Array, x: jax.Array) -> jax.Array:
    """`atan2`, which is constant at the origin."""
    is_origin = (x == 0) & (y == 0)
    unit = jnp.where(jnp.signbit(x), -1, 1).astype(x.dtype)
    return jnp.arctan2(jnp.where(is_origin, lax.stop_gradient(y), y), jnp.where(is_origin, unit, x))
