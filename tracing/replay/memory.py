"""Read and write a window of an array, by slices wherever its lanes are regular.

XLA shifts a slice that overhangs, and a window never shifts. So the nearest box inside the array
is taken, and moved into place with zeros:

    x[6:10] of 8 elements    is    x[4:8], less its first two, then two zeros
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir import scalars
from ..ir.program import StoreMode, Window
from ..ir.scalars import Index, Value
from ..ir.windows import lanes_are_distinct, moving_dims, reach, strides_nest, with_rows
from . import indexed
from .evaluate import Lookup, evaluate, repeat
from .exact import as_half
from .rounding import round_to, widen

# A store rewrites the box around its lanes. Past this many untouched elements for each
# row of lanes, storing row by row is cheaper.
_WASTE_PER_ROW = 2048


def lanes_within(shape: Sequence[int], valid: Sequence[Index], lookup: Lookup) -> Any:
    """A boolean array of `shape`, true inside the box `valid`; None if that is all of it."""
    tests = [
        lax.broadcasted_iota(np.int32, shape, axis) < evaluate(count, lookup, np.int32)
        for axis, count in enumerate(valid)
        if count != shape[axis]
    ]
    return functools.reduce(operator.and_, tests) if tests else None


def load(array: jax.Array, window: Window, lookup: Lookup) -> jax.Array:
    if window.is_whole:
        return array.reshape(window.shape)
    if not array.size or 0 in window.shape:
        return jnp.zeros(window.shape, array.dtype)
    if window.indices:
        return indexed.gather(array.reshape(window.frame), window, lookup)
    window = with_rows(window)
    return _unfold(_read_box(array.reshape(window.frame), window, lookup), window)


def store(
    array: jax.Array,
    window: Window,
    value: jax.Array,
    lookup: Lookup,
    mask: jax.Array | None = None,
    mode: StoreMode = "set",
) -> jax.Array:
    if window.is_whole and mask is None and mode == "set":
        return value.reshape(array.shape)
    limits = [scalars.bounds(count)[1] for count in window.valid]
    if not array.size or 0 in limits:
        return array
    if window.indices:
        framed = indexed.scatter(array.reshape(window.frame), window, value, mask, mode, lookup)
        return framed.reshape(array.shape)

    # Lanes that can never be valid are cut off, not masked.
    dims = tuple(d._replace(size=min(d.size, n)) for d, n in zip(window.dims, limits, strict=True))
    window = with_rows(replace(window, dims=dims))
    corner = tuple(slice(size) for size in window.shape)
    value, mask = value[corner], None if mask is None else mask[corner]
    mask = None if mask is None else jnp.broadcast_to(mask, window.shape)
    row_dim = _dim_to_loop_over(window)
    if row_dim is not None:
        return _store_by_rows(array, window, row_dim, value, lookup, mask, mode)
    mask = _both(mask, lanes_within(window.shape, window.valid, lookup))
    box = _fold(value, window)
    if box.size != value.size and mask is None:
        mask = jnp.ones(window.shape, bool)
    mask = None if mask is None else _fold(mask, window)
    framed = _write_box(array.reshape(window.frame), window, box, mask, mode, lookup)
    return framed.reshape(array.shape)


def _both(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    return b if a is None else a if b is None else a & b


def _pad(x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    """Zeros added along one axis; a negative amount cuts."""
    if before < 0 or after < 0:
        x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] - max(-after, 0), axis=axis)
    if before > 0 or after > 0:
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = (max(before, 0), max(after, 0), 0)
        x = lax.pad(x, np.zeros((), x.dtype), widths)
    return x


def _shifted(x: jax.Array, axis: int, start: Index, size: int, lookup: Lookup) -> jax.Array:
    """`size` elements of a small array from `start` on, with zeros outside it."""
    length = x.shape[axis]
    start = scalars.clamp(start, -size, length)
    if isinstance(start, int):
        return _pad(x, axis, -start, start + size - length)
    before, after = max(-start.lo, 0), max(start.hi + size - length, 0)
    at = evaluate(start + before, lookup, np.int32)
    padded = _pad(x, axis, before, after)
    return lax.dynamic_slice_in_dim(padded, at, size, axis, allow_negative_indices=False)


def _place(window: Window) -> tuple[list[Index], list[int]]:
    """Where, inside the frame, a box that holds all of the window's part of it lies."""
    starts: list[Index] = []
    sizes = []
    for axis, (at, length) in enumerate(zip(window.offsets, window.frame, strict=True)):
        span = window.span(axis)
        if isinstance(at, int):
            start = min(max(at, 0), length - 1)
            starts.append(start)
            sizes.append(max(min(at + span, length) - start, 1))
        else:
            sizes.append(min(span, length))
            starts.append(scalars.clamp(at, 0, length - sizes[-1]))
    return starts, sizes


def _slice(array: jax.Array, starts: Sequence[Any], sizes: Sequence[int]) -> jax.Array:
    if all(isinstance(start, np.ndarray) for start in starts):
        first = [int(start) for start in starts]
        return lax.slice(array, first, [a + n for a, n in zip(first, sizes, strict=True)])
    return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)


def _is_all_or_nothing(window: Window, axis: int) -> bool:
    """Whether a run-time window is never partly inside the frame, as a row of a table is."""
    at, span = window.offsets[axis], window.span(axis)
    return not isinstance(at, int) and at % span == 0 and window.frame[axis] % span == 0


def _aligned(
    x: jax.Array, window: Window, axis: int, shift: Index, size: int, lookup: Lookup
) -> jax.Array:
    """`_shifted`, by a select where the shift is either nothing or everything."""
    if isinstance(shift, int) or not _is_all_or_nothing(window, axis):
        return _shifted(x, axis, shift, size, lookup)
    return jnp.where(evaluate(scalars.equal(shift, 0), lookup) != 0, x, np.zeros((), x.dtype))


def _read_box(array: jax.Array, window: Window, lookup: Lookup) -> jax.Array:
    starts, sizes = _place(window)
    box = _slice(array, [evaluate(start, lookup, np.int32) for start in starts], sizes)
    for axis, start in enumerate(starts):
        box = _aligned(box, window, axis, window.offsets[axis] - start, window.span(axis), lookup)
    return box


def _write_box(
    array: jax.Array,
    window: Window,
    box: jax.Array,
    mask: jax.Array | None,
    mode: StoreMode,
    lookup: Lookup,
) -> jax.Array:
    starts, sizes = _place(window)
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        shift = start - window.offsets[axis]
        is_cut = isinstance(shift, int) and 0 <= shift <= box.shape[axis] - size
        if mask is None and not is_cut:
            mask = jnp.ones(box.shape, bool)
        box = _aligned(box, window, axis, shift, size, lookup)
        mask = None if mask is None else _aligned(mask, window, axis, shift, size, lookup)
    at = [evaluate(start, lookup, np.int32) for start in starts]
    if mask is not None or mode != "set":
        old = _slice(array, at, sizes)
        if mode != "set":
            combine = jnp.add if mode == "add" else jnp.multiply
            total = combine(widen(old), widen(box))
            box = as_half(total) if old.dtype == np.float16 else round_to(total, old.dtype)
        box = box if mask is None else lax.select(mask, box, old)
    if box.shape == array.shape:
        return box
    return lax.dynamic_update_slice(array, box, at, allow_negative_indices=False)


def _unfold(box: jax.Array, window: Window) -> jax.Array:
    """The window's lanes, out of the box around them."""
    order: list[int] = []
    for axis in range(len(window.frame)):
        moving = moving_dims(window, axis)
        dims = [window.dims[k] for k in moving]
        at = len(order)
        if not strides_nest((dim.size, dim.stride) for dim in dims):
            steps = np.ix_(*(np.arange(d.size, dtype=np.int32) * d.stride for d in dims))
            box = jnp.take(box, sum(steps), axis=at, mode="clip")
        elif [dim.stride for dim in dims] != [1]:
            for k, dim in enumerate(dims):
                here = at + k
                box = _pad(box, here, 0, dim.size * dim.stride - box.shape[here])
                box = box.reshape(*box.shape[:here], dim.size, dim.stride, *box.shape[here + 1 :])
                box = _pad(box, here + 1, 0, reach(dims[k + 1 :]) - dim.stride)
            box = lax.squeeze(box, [at + len(dims)])
        order += moving
    box = box.transpose([order.index(k) for k in sorted(order)])
    return lax.broadcast_in_dim(box, window.shape, sorted(order))


def _fold(lanes: jax.Array, window: Window) -> jax.Array:
    """The box around distinct lanes, with zeros in its gaps."""
    per_axis = [moving_dims(window, axis) for axis in range(len(window.frame))]
    order = [k for moving in per_axis for k in moving]
    box = lanes.reshape([window.shape[k] for k in sorted(order)])
    box = box.transpose([sorted(order).index(k) for k in order])
    for axis, moving in enumerate(per_axis):
        dims = [window.dims[k] for k in moving]
        if [dim.stride for dim in dims] == [1]:
            continue
        box = lax.expand_dims(box, [axis + len(dims)])
        for k, dim in reversed(list(enumerate(dims))):
            here = axis + k
            box = _pad(box, here + 1, 0, dim.stride - box.shape[here + 1])
            box = box.reshape(*box.shape[:here], dim.size * dim.stride, *box.shape[here + 2 :])
            box = _pad(box, here, 0, reach(dims[k:]) - box.shape[here])
    return box


def _dim_to_loop_over(window: Window) -> int | None:
    """The dim along which to store row by row, if one box would be wrong or wasteful."""
    long = [k for k, size in enumerate(window.shape) if size > 1]
    if not lanes_are_distinct(window):
        return long[0]
    waste = math.prod(map(window.span, range(len(window.frame)))) - math.prod(window.shape)
    if not waste:
        return None
    widest = max(long, key=lambda k: window.dims[k].stride)
    return widest if waste > _WASTE_PER_ROW * window.shape[widest] else None


def _store_by_rows(
    array: jax.Array,
    window: Window,
    along: int,
    value: jax.Array,
    lookup: Lookup,
    mask: jax.Array | None,
    mode: StoreMode,
) -> jax.Array:
    dim = window.dims[along]
    row = Value((), np.int32, (0, dim.size - 1))
    offsets, dims = list(window.offsets), list(window.dims)
    offsets[dim.axis] += scalars.symbol(row) * dim.stride
    dims[along] = dim._replace(size=1, valid=scalars.less(scalars.symbol(row), dim.valid))
    one_row = replace(window, offsets=tuple(offsets), dims=tuple(dims))

    def step(k: jax.Array, array: jax.Array) -> jax.Array:
        lanes, on = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, k, along), (value, mask))
        return store(array, one_row, lanes, lambda v: k if v is row else lookup(v), on, mode)

    return repeat(dim.size, step, array)
