"""Questions about dtypes, and keeping 64-bit ones whatever the user's x64 setting."""

from __future__ import annotations

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.typing import DTypeLike

from .compat import equations
from .float_mode import keeping_subnormals


def is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_half(dtype: DTypeLike) -> bool:
    return is_float(dtype) and np.dtype(dtype).itemsize == 2


def constant(number: Any, dtype: DTypeLike) -> np.ndarray:
    """A Python number as a 0-d operand: integers wrap, and huge floats become infinite."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.array(int(number) % 2**64, np.uint64).astype(dtype)
    if isinstance(number, int) and abs(number) >= 2**1023:
        number = np.inf if number > 0 else -np.inf
    with np.errstate(over="ignore"), keeping_subnormals():
        return np.array(number, np.float64).astype(dtype)


def dtypes_of(jaxpr: Jaxpr) -> set[Any]:
    """The dtype of every array that a jaxpr takes, holds or computes."""
    inner = (atom for eqn in equations(jaxpr) for atom in (*eqn.invars, *eqn.outvars))
    avals: list[Any] = [atom.aval for atom in (*jaxpr.invars, *jaxpr.outvars, *inner)]
    return {aval.dtype for aval in avals if isinstance(getattr(aval, "dtype", None), np.dtype)}


def width_for(*dtypes: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX keeps these dtypes, whatever the user's x64 setting."""
    return jax.enable_x64(any(np.dtype(dtype).itemsize == 8 for dtype in dtypes))


def widest_in(jaxpr: ClosedJaxpr) -> np.dtype:
    """The dtype to name when tracing a function of this jaxpr, so that 64 bits stay 64."""
    return max(map(np.dtype, dtypes_of(jaxpr.jaxpr)), key=lambda dtype: dtype.itemsize)
