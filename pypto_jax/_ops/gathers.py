"""Gathers: reading by an index tensor.

On CPU, a valid index that is out of range is an error. Elsewhere it is clamped, as padding is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang import access
from .._lang.access import Tile, wrap
from .._lang.bounds import Outside, axis_named, expect_inside, is_within, none_among
from .._lang.state import emitter, recorder, sizes
from .._lang.tensor import Tensor, content_of, window_of
from ..tracing.ir import scalars
from ..tracing.ir.program import Dim, Length, Operand, Window
from ..tracing.ir.scalars import INT32_MAX, Index, Value
from ..tracing.ir.shapes import cdiv
from .checks import (
    axis_of,
    fixed_but,
    frame_of,
    integers_of,
    new_shape,
    require,
    require_rank,
    require_shape,
    shape_of,
    tile_of,
)
from .declare import BOOL, E8M0, FLOATS, FP8, I8, I16, I32, INTS, U16, U32, Unit, compute, op
from .extents import replaced
from .pointwise import INT32
from .sorting import take_along

_FIX = "Correct the index, limit it with pypto.clip, or leave it out of the valid shape."


def slices_at(
    tensor: Tensor, axis: int, index: Value, valid: Sequence[Index] | None = None
) -> Window:
    """The window in which `axis` gives way to the axes of `index`, which places each slice."""
    whole = window_of(tensor, shape=fixed_but(content_of(tensor).frame, axis))
    placed = [Dim(size, axis, 0, size) for size in index.shape]
    dims = replaced(whole.dims, axis, *placed)
    if valid is not None:
        dims = tuple(dim._replace(valid=count) for dim, count in zip(dims, valid, strict=True))
    rank = len(whole.dims)
    spread = access.reshape_value(index, replaced((1,) * rank, axis, *index.shape))
    return replace(whole, dims=dims, indices=replaced((None,) * rank, axis, spread))


def require_index_fits(index: Tile, shape: Sequence[int], what: str, free: int | None) -> None:
    """The index has the rank of `shape`, and is no larger, except along the axis `free`."""
    pairs = enumerate(zip(index.shape, shape, strict=False))
    require(
        len(index.shape) == len(shape) and all(k == free or m <= n for k, (m, n) in pairs),
        f"`index` of shape {list(index.shape)} does not fit `{what}` of shape {list(shape)}.",
        f"Give it the rank of `{what}`, and no larger sizes{'' if free is None else ' off `dim`'}.",
    )


def _farthest(index: jax.Array) -> jax.Array:
    """A negative index if there is one, and else the largest: read as unsigned, it is one pass."""
    index = index.astype(INT32) if index.dtype.itemsize < 4 else index
    unsigned = lax.bitcast_convert_type(index, f"uint{8 * index.dtype.itemsize}")
    return lax.bitcast_convert_type(unsigned.max(), index.dtype)


def trap_outside(places: Tile, length: Length, describe: Outside, is_error: bool = False) -> None:
    index = emitter().as_index(compute(_farthest, emitter().mask(places.value, places.valid, 0)))
    holds = scalars.maximum(is_within(index, length), none_among(places.valid))
    emitter().trap(holds, describe, index, length, is_error=is_error)


def expect_in_range(places: Tile, tensor: Tensor, axis: int, is_write: bool = False) -> None:
    """Every valid index lies inside the axis."""
    doing = "writes index" if is_write else "reads index"
    describe = Outside(doing, axis_named(tensor, axis), _FIX)
    trap_outside(places, content_of(tensor).frame[axis], describe)
    if recorder() is not None:
        valid = emitter().mask(places.value, places.valid, 0)
        # A store past the end is found from its window, where a negative index means "skip".
        verb = "writes" if is_write else "reads"
        for extreme in (jnp.min,) if is_write else (jnp.min, jnp.max):
            index = emitter().as_index(compute(extreme, valid))
            shape = content_of(tensor).frame
            offsets = replaced((0,) * len(shape), axis, index)
            expect_inside(tensor, verb, offsets, (1,) * len(shape), may_overhang=False)


def _clamp(index: jax.Array, size: int | jax.Array) -> jax.Array:
    index = index.astype(INT32) if index.dtype.itemsize < 4 else index
    return jnp.clip(index, 0, size - 1).astype(INT32)


def _gather(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    leading = lax.slice(x, (0,) * x.ndim, replaced(index.shape, axis, x.shape[axis]))
    return take_along(leading, _clamp(index, x.shape[axis]), axis)


@op(FLOATS + I16 + U16 + I32 + U32, method=True)
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each position of `index`, the element of `input` with `dim` replaced by the index.

    The result has the index's shape. `input[dim:index]` is the same.
    """
    tile, places = tile_of(input), integers_of(index)
    axis = axis_of(dim, len(tile.shape))
    require_index_fits(places, tile.shape, "input", axis)
    expect_in_range(places, input, axis)
    return wrap(compute(_gather, tile.value, places.value, axis=axis), places.valid)


def _sliceable_shape(tensor: Tensor, what: str) -> tuple[int, ...]:
    frame = frame_of(tensor, what)
    if not all(sizes().at_most(1, size) for size in frame):
        new_shape(shape_of(tensor, what), what)
    return frame


def _up_to(
    function: Callable[..., jax.Array], *args: Operand, size: Length, **static: int
) -> Value:
    """`function(*args, size=size)`, which takes the size as an operand only if it is free."""
    if not isinstance(size, int):
        return compute(function, *args, scalars.clamp(size, 0, INT32_MAX), **static)
    return compute(function, *args, size=size, **static)


@op(FLOATS + INTS + BOOL + FP8 + E8M0)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices of `input` along `dim` that `index` lists. Its axes take the place of `dim`."""
    shape, places = _sliceable_shape(input, "input"), integers_of(index)
    axis = axis_of(dim, len(shape))
    expect_in_range(places, input, axis)
    window = slices_at(input, axis, _up_to(_clamp, places.value, size=shape[axis]))
    valid = replaced(content_of(input).valid(), axis, *places.valid)
    return wrap(access.load(input, window), valid)


def _paged_rows(
    tokens: jax.Array, table: jax.Array, first: jax.Array, size: int | jax.Array, block_size: int
) -> jax.Array:
    token = _clamp(tokens[0], min(table.size * block_size, scalars.INT32_MAX))
    page = _clamp(_pages_of(tokens, table, block_size), cdiv(size, block_size))
    return _clamp(first + page * block_size + token % block_size, size)


def _pages_of(tokens: jax.Array, table: jax.Array, block_size: int) -> jax.Array:
    token = _clamp(tokens[0], min(table.size * block_size, scalars.INT32_MAX))
    return table[0].at[token // block_size].get(mode="promise_in_bounds")


def _paged(
    cache: Tensor, indices: Tensor, block_table: Tensor, block_size: int, width: int
) -> Tensor:
    tokens, table = integers_of(indices, "indices"), integers_of(block_table, "block_table")
    require_shape(tokens.shape, "indices", (1, tokens.shape[-1]))
    require_shape(table.shape, "block_table", (1, table.shape[-1]))
    (size,) = new_shape([block_size], "block_size")
    # Programs pass a short view of the cache, and rows that range over the whole of it.
    source, (row, column) = cache._parent or (cache, (0, 0))
    rows, columns = fixed_but(_sliceable_shape(source, "the cache"), 0)
    listed = Outside("looks up token", "in `block_table`, whose pages hold", _FIX)
    trap_outside(tokens, table.shape[1] * size, listed, is_error=True)
    pages = Tile(compute(_pages_of, tokens.value, table.value, block_size=size), tokens.valid[1:])
    held = Outside("reads page", "of a cache whose count of pages is", "Correct `block_table`.")
    trap_outside(pages, cdiv(rows, size), held, is_error=True)
    places = _up_to(_paged_rows, tokens.value, table.value, row, size=rows, block_size=size)
    # Rows move whole, and so quickly, only while they stay inside the cache.
    inside = min(max(columns - column, 1), width) if isinstance(column, int) else width
    window = slices_at(source, 0, places)
    dims = (window.dims[0], Dim(inside, 1, 1, inside))
    value = access.load(source, replace(window, offsets=(0, column), dims=dims))
    if inside < width:
        margins = ((0, 0, 0), (0, width - inside, 0))
        value = compute(lax.pad, value, np.zeros((), value.dtype), padding_config=margins)
    return wrap(value, (tokens.valid[1], scalars.minimum(content_of(cache).valid()[1], width)))


@op(FLOATS + I8, experimental=True)
def gather_in_ub(
    param: Tensor, indices: Tensor, block_table: Tensor, block_size: int, axis: int
) -> Tensor:
    """The rows of a paged cache `[rows, d]` for the `[1, k]` token numbers in `indices`.

    Token `t` lies in row `block_table[0, t // block_size] * block_size + t % block_size`. If
    `param` is a view, rows are read from the tensor that it was cut from. `axis` must be -2.
    """
    shape = fixed_but(frame_of(param, "param"), 0)
    require_rank(shape, "param", 2)
    require(axis_of(axis, 2, "axis") == 0, f"`axis` must be -2, not {axis}.", "Gather rows.")
    return _paged(param, indices, block_table, block_size, shape[1])


@op(FLOATS + I8, experimental=True, unit=Unit.CUBE)
def gather_in_l1(
    src: Tensor,
    indices: Tensor,
    block_table: Tensor,
    block_size: int,
    size: int,
    is_b_matrix: bool,
    is_trans: bool,
) -> Tensor:
    """`gather_in_ub` of the first `size` columns. The two flags do not change the result."""
    shape, (width,) = fixed_but(frame_of(src, "src"), 0), new_shape([size], "size")
    require_rank(shape, "src", 2)
    require(
        width <= shape[1],
        f"`size` is {width}, but `src` has {shape[1]} columns.",
        "Use a smaller size.",
    )
    return _paged(src, indices, block_table, block_size, width)
