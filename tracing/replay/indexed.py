"""Windows whose lanes are placed by index tensors: gathers and scatters."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir.program import StoreMode, Window
from ..jaxprs.dtypes import width_for
from .evaluate import Lookup, evaluate, index_dtype
from .rounding import round_to, widen


def _trailing_slices(window: Window) -> list[slice]:
    """The last axes that are fixed ranges, so that whole rows can move at once."""
    slices: list[slice] = []
    for back in range(1, min(len(window.dims), len(window.frame))):
        dim, axis = window.dims[-back], len(window.frame) - back
        at = window.offsets[axis]
        is_fixed = (
            (dim.axis, dim.stride, dim.valid) == (axis, 1, dim.size)
            and sum(other.axis == axis for other in window.dims) == 1
            and window.indices[axis] is None
            and all(index is None or index.shape[-back] == 1 for index in window.indices)
        )
        if not (is_fixed and isinstance(at, int) and window.is_inside(axis)):
            break
        slices.insert(0, slice(at, at + dim.size))
    return slices


def _coordinates(window: Window, sliced: int, lookup: Lookup) -> tuple[list[Any], Any]:
    """Each row's place along the axes that are not sliced, and whether it is in the frame."""
    shape = window.shape[: len(window.dims) - sliced]
    places, inside = [], jnp.ones(shape, bool)
    for axis in range(len(window.frame) - sliced):
        index, at = window.indices[axis], window.offsets[axis]
        is_wide = index is not None and (index.dtype.itemsize == 8 or index.dtype == np.uint32)
        dtype = np.dtype(np.int64) if is_wide else index_dtype(at, at + window.span(axis))
        start = evaluate(at, lookup, dtype)
        with width_for(dtype):
            place = jnp.broadcast_to(start, shape)
            for k, dim in enumerate(window.dims):
                if dim.axis == axis and dim.stride:
                    place += lax.broadcasted_iota(dtype, shape, k) * dim.stride
            if index is not None:
                place += lookup(index).reshape(index.shape[: len(shape)]).astype(dtype)
            inside &= (place >= 0) & (place < window.frame[axis])
            places.append(place.astype(np.int32))
    return places, inside


def gather(array: jax.Array, window: Window, lookup: Lookup) -> jax.Array:
    slices = _trailing_slices(window)
    places, inside = _coordinates(window, len(slices), lookup)
    rows = array.at[(*places, *slices)].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(inside[(..., *[None] * len(slices))], rows, np.zeros((), array.dtype))


def scatter(
    array: jax.Array,
    window: Window,
    value: jax.Array,
    mask: jax.Array | None,
    mode: StoreMode,
    lookup: Lookup,
) -> jax.Array:
    slices = _trailing_slices(window)
    while slices and mask is not None and math.prod(mask.shape[-len(slices) :]) > 1:
        del slices[0]
    places, inside = _coordinates(window, len(slices), lookup)
    if mask is not None:
        inside &= mask[(..., *[0] * len(slices))]
    for k, dim in enumerate(window.dims):
        if dim.valid != dim.size:
            inside &= lax.broadcasted_iota(np.int32, inside.shape, k) < evaluate(dim.valid, lookup)
    count = math.prod(inside.shape)
    places = [place.reshape(count) for place in places]
    places[0] = jnp.where(inside.reshape(count), places[0], np.int32(window.frame[0]))
    rows = value.reshape(count, *value.shape[inside.ndim :])
    at = (*places, *slices)
    if mode != "set" and widen(rows).dtype == rows.dtype:
        return getattr(array.at[at], mode)(rows, mode="drop")
    # XLA lets any duplicate win a scatter, so only the last of each is stored.
    last = _last_duplicates(places)
    if mode != "set":
        # Narrow floats accumulate in fp32, and round once.
        totals = widen(array.at[at].get(mode="clip")).at[last]
        rows = round_to(getattr(totals, mode)(widen(rows)), array.dtype)
    first_axis = jnp.where(last == lax.iota(np.int32, count), places[0], np.int32(window.frame[0]))
    return array.at[(first_axis, *at[1:])].set(rows, mode="drop")


def _last_duplicates(places: list[Any]) -> jax.Array:
    """For each lane, the last lane that has the same place."""
    lanes = lax.iota(np.int32, places[0].size)
    *ordered, lane = lax.sort((*places, lanes), num_keys=len(places), is_stable=True)
    differs = jnp.stack([place[1:] != place[:-1] for place in ordered]).any(axis=0)
    is_last = jnp.concatenate([differs, jnp.ones(1, bool)])
    ends = lax.cummin(jnp.where(is_last, lanes, np.int32(lanes.size)), reverse=True)
    return jnp.zeros_like(lanes).at[lane].set(lane[ends], unique_indices=True)
