"""Random tensors.

They are stateless: Philox-4x32-10 of `key[0]`, `counter[1]` and each element's position.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang.access import wrap
from .._lang.enums import DataType, data_type
from .._lang.symbolic import SymInt, index_of, scalar_operand, symbolic
from .._lang.tensor import Tensor
from ..tracing.ir.shapes import cdiv
from ..tracing.jaxprs.dtypes import is_float
from ..tracing.replay.rounding import narrow
from .checks import name_of, new_shape, require, require_type
from .declare import FLOATS, compute, op

_WORD = np.dtype(np.uint32)
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_ROUNDS = 10


def _wide_product(x: jax.Array, factor: int) -> tuple[jax.Array, jax.Array]:
    """The high and the low word."""
    return lax.mulhi(x, jnp.full_like(x, factor)), x * np.uint32(factor)


def _philox(seed: Sequence[jax.Array], blocks: int) -> list[jax.Array]:
    """Four uniform numbers in [0, 1) for each block."""

    def one_round(_: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        k0, k1, c0, c1, c2, c3 = state
        (p_high, p_low), (q_high, q_low) = map(_wide_product, (c0, c2), _MULTIPLIERS)
        keys = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
        return *keys, q_high ^ c1 ^ k0, q_low, p_high ^ c3 ^ k1, p_low

    counters = (jnp.full(blocks, word, _WORD) for word in (jnp.uint32(0), *seed[2:]))
    state = lax.fori_loop(0, _ROUNDS, one_round, (*seed[:2], lax.iota(_WORD, blocks), *counters))
    return [lax.bitcast_convert_type(w & 0x7FFFFF | 0x3F800000, np.float32) - 1 for w in state[2:]]


def _uniform(u: jax.Array, v: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    # Rounding to nearest could reach 1.
    steps = 2.0 ** min(jnp.finfo(dtype).nmant + 1, 23)
    return [jnp.floor(x * steps) / steps for x in (u, v)]


def _normal(u: jax.Array, v: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    radius, angle = jnp.sqrt(-2 * jnp.log(jnp.maximum(u, 1e-7))), 2 * math.pi * v
    return [radius * jnp.sin(angle), radius * jnp.cos(angle)]


def _draw(
    *seed: jax.Array,
    pair: Callable[..., Sequence[jax.Array]],
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> jax.Array:
    count = math.prod(shape)
    a, b, c, d = _philox(seed, cdiv(count, 4))
    stream = jnp.stack([*pair(a, b, dtype), *pair(c, d, dtype)], axis=-1).ravel()
    return narrow(stream[:count].reshape(shape), dtype)


def _random(
    pair: Callable[..., Any],
    shape: Sequence[SymInt],
    key: Sequence[SymInt],
    counter: Sequence[SymInt],
    alg: Sequence[int],
    dtype: DataType,
) -> Tensor:
    for what, items, length in (("key", key, 1), ("counter", counter, 2), ("alg", alg, 1)):
        require(
            isinstance(items, list | tuple) and len(items) == length,
            f"`{what}` must be a list of length {length}, not {items!r}.",
            "Write, for example, key=[1234], counter=[0, 1], alg=[1].",
        )
    require(alg[0] in (1, 3), f"`alg` {alg!r} is not supported.", "Use [1] or [3], both Philox.")
    element = data_type(dtype).dtype
    require_type(is_float(element), f"`dtype` cannot be {name_of(element)}.", "Use a float type.")
    numbers = index_of(key[0], "key"), index_of(counter[1], "counter")
    seed = [
        scalar_operand(symbolic(n // unit % 2**32), _WORD) for n in numbers for unit in (1, 2**32)
    ]
    return wrap(compute(_draw, *seed, pair=pair, shape=new_shape(shape, "shape"), dtype=element))


@op(FLOATS)
def uniform(
    shape: Sequence[int],
    key: Sequence[SymInt],
    counter: Sequence[SymInt],
    alg: Sequence[int],
    dtype: DataType,
) -> Tensor:
    """Uniform on [0, 1). `key` lists one int and `counter` two; `alg` is `[1]` or `[3]`."""
    return _random(_uniform, shape, key, counter, alg, dtype)


@op(FLOATS)
def normal(
    shape: Sequence[int],
    key: Sequence[SymInt],
    counter: Sequence[SymInt],
    alg: Sequence[int],
    dtype: DataType,
) -> Tensor:
    """Standard normal, with the arguments of `uniform`."""
    return _random(_normal, shape, key, counter, alg, dtype)
