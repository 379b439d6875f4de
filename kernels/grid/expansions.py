"""Primitives that no Pallas back end has, written with those that they do have.

Each takes the primitive's operands and parameters, and is traced like an op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...tracing.ir.shapes import replaced
from ...tracing.jaxprs import expansions
from ...tracing.jaxprs.dtypes import is_float
from ..report import Unsupported
from .registers import F32, I32, register_dtype

# Each picked element, and each run of a table, costs a pass over the array.
MOST_PICKS, MOST_RUNS = 8, 16


def cumsum(x: Any, axis: int, reverse: bool) -> Any:
    """Each pass adds what lies twice as far back as the last did."""
    total, size = x.astype(F32) if is_float(x.dtype) else x, x.shape[axis]
    for level in range((size - 1).bit_length()):
        gap = 1 << level
        nothing = jnp.full(replaced(x.shape, axis, gap), -0.0, total.dtype)
        kept = lax.slice_in_dim(total, *((gap, size) if reverse else (0, size - gap)), axis=axis)
        total += lax.concatenate([kept, nothing] if reverse else [nothing, kept], axis)
    return total.astype(x.dtype)


def gather(x: Any, indices: Any, dimension_numbers: Any, mode: Any, **_: Any) -> Any:
    """A few elements of each row, as `take_along_axis` picks them on the last axis."""
    numbers, rows = dimension_numbers, tuple(range(x.ndim - 1))
    is_along_rows = (
        numbers.start_index_map == numbers.collapsed_slice_dims == (x.ndim - 1,)
        and numbers.operand_batching_dims == numbers.start_indices_batching_dims == rows
        and indices.ndim == x.ndim + 1
        and mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    )
    if not is_along_rows or indices.shape[-2] > MOST_PICKS:
        raise Unsupported(f"a Pallas kernel gathers at most {MOST_PICKS} elements of each row")
    bits = lax.bitcast_convert_type(x.astype(F32), I32) if is_float(x.dtype) else x.astype(I32)
    places, indices = (
        lax.broadcasted_iota(I32, x.shape, x.ndim - 1),
        indices.reshape(indices.shape[:-1]),
    )
    picks = [
        jnp.where(places == index, bits, I32.type(0)).sum(-1, I32, keepdims=True)
        for index in jnp.split(indices.astype(I32), indices.shape[-1], -1)
    ]
    picked = lax.concatenate(picks, x.ndim - 1)
    return (lax.bitcast_convert_type(picked, F32) if is_float(x.dtype) else picked).astype(x.dtype)


def pad(x: Any, fill: Any, padding_config: Any) -> Any:
    for axis, (before, after, between) in enumerate(padding_config):
        stop = x.shape[axis] + min(after, 0)
        if between or stop <= max(-before, 0):
            raise Unsupported("a Pallas kernel cannot pad between elements")
        x = lax.slice_in_dim(x, max(-before, 0), stop, axis=axis)
        first, last = (
            [jnp.broadcast_to(fill, replaced(x.shape, axis, n))] if n > 0 else []
            for n in (before, after)
        )
        x = lax.concatenate([*first, x, *last], axis)
    return x


def table(array: np.ndarray) -> Any:
    """A table of constants that is a few runs of equal ones, as a TIK mask is."""
    flat = array.reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")
    starts = np.flatnonzero(bits[1:] != bits[:-1]) + 1
    if len(starts) >= MOST_RUNS:
        raise Unsupported("a Pallas kernel cannot hold a table of constants")
    places = jnp.zeros(array.shape, I32)
    for axis, size in enumerate(array.shape):
        places = (
            places * size + lax.broadcasted_iota(I32, array.shape, axis) if size > 1 else places
        )
    numbers = flat.astype(register_dtype(array.dtype))
    result = jnp.full(array.shape, numbers[0])
    for start in starts:
        result = jnp.where(places >= I32.type(start), numbers[start], result)
    return result.astype(array.dtype)


def batched_product(a: Any, b: Any, dimension_numbers: Any, **params: Any) -> Any:
    """One product for each place along the first batch axis that is longer than 1."""
    shared = dimension_numbers[1]
    k = next(k for k, axis in enumerate(shared[0]) if a.shape[axis] > 1)
    parts = (
        jnp.split(x, x.shape[axes[k]], axes[k]) for x, axes in zip((a, b), shared, strict=True)
    )
    kind = params["preferred_element_type"]
    multiply = functools.partial(
        lax.dot_general, dimension_numbers=dimension_numbers, preferred_element_type=kind
    )
    return lax.concatenate(list(map(multiply, *parts)), k)


EXPANSIONS: dict[str, Callable[..., Any]] = {
    **expansions.EXPANSIONS,
    "cumsum": cumsum,
    "gather": gather,
    "pad": pad,
}
