"""Primitives that no back end has, written once with those that they all have.

Each of `EXPANSIONS` is traced to a jaxpr. The other functions use only operators, so they work on
a back end's own registers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from .compat import without_mesh
from .dtypes import is_float, width_for


def _place_of_extreme(extreme: Callable[..., Any], x: Any, axes: Any, index_dtype: Any) -> Any:
    """The first place of the extreme, or of a NaN."""
    (axis,), int32 = axes, np.int32
    is_chosen = x == extreme(x, axis, keepdims=True)
    is_chosen = is_chosen | (x != x) if is_float(x.dtype) else is_chosen
    places = jnp.where(is_chosen, lax.broadcasted_iota(int32, x.shape, axis), int32(x.shape[axis]))
    return jnp.min(places, axis).astype(index_dtype)


# Each takes the primitive's operands and parameters.
EXPANSIONS: dict[str, Callable[..., Any]] = {
    "argmax": functools.partial(_place_of_extreme, jnp.max),
    "argmin": functools.partial(_place_of_extreme, jnp.min),
    "clamp": lambda lowest, x, highest: lax.min(lax.max(x, lowest), highest),
}


def expansion_of(eqn: JaxprEqn) -> ClosedJaxpr:
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals[: len(eqn.invars)]]
    with width_for(*(aval.dtype for aval in avals)), without_mesh():
        return jax.make_jaxpr(functools.partial(EXPANSIONS[eqn.primitive.name], **eqn.params))(
            *specs
        )


def power(x: Any, exponent: int, one: Any) -> Any:
    """`integer_pow` by repeated squaring, with the products in XLA's order."""
    total, left = one, abs(exponent)
    while left:
        if left & 1:
            total = x if total is one else total * x
        left >>= 1
        x = x * x if left else x
    return 1 / total if exponent < 0 else total


def carried_to_even(bits: Any, dropped: int) -> Any:
    """`bits` plus what makes dropping that many low bits round to nearest even."""
    return bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)


def identity_of(combine: str, dtype: np.dtype) -> np.ndarray:
    """What a reduction by "add", "mul", "or", "and", "max" or "min" starts from."""
    if combine in ("add", "mul", "or", "and"):
        return np.array({"add": 0, "mul": 1, "or": 0, "and": -1}[combine]).astype(dtype)
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype).min if combine == "max" else np.iinfo(dtype).max, dtype)
    if dtype.kind == "b":
        return np.array(combine == "min")
    return np.array(-np.inf if combine == "max" else np.inf, dtype)
