"""Scatters: writing by an index tensor.

Only valid index entries write. One that is out of range is an error on CPU, and is dropped
elsewhere. Duplicates accumulate under a reduction; otherwise the last wins. The in-place forms
touch only what they write.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang import access
from .._lang.access import Tile, reshape_value, wrap
from .._lang.bounds import Outside
from .._lang.enums import ScatterMode
from .._lang.state import sizes
from .._lang.symbolic import Scalar, is_scalar
from .._lang.tensor import Tensor, content_of, window_of
from ..tracing.ir import scalars
from ..tracing.ir.program import Dim, StoreMode
from .checks import (
    axis_of,
    fixed_but,
    frame_of,
    integers_of,
    known_number,
    name_of,
    numbers_of,
    require,
    require_rank,
    require_shape,
    require_type,
    same_dtype,
    scalar_of,
    shape_of,
    tile_of,
)
from .declare import FLOATS, I8, I16, I32, INTS, LONGS, U8, compute, op
from .extents import limited, replaced
from .gathers import expect_in_range, require_index_fits, slices_at, trap_outside
from .pointwise import common_extents, pointwise

_REDUCTIONS: dict[Any, StoreMode] = {
    None: "set",
    "add": "add",
    "multiply": "multiply",
    ScatterMode.NONE: "set",
    ScatterMode.ADD: "add",
    ScatterMode.MULTIPLY: "multiply",
}
_SCATTERABLE = FLOATS + I8 + U8 + I16 + I32


def _source_for(input: Tensor, source: Tensor, what: str) -> Tile:
    tile = tile_of(source, what)
    same_dtype(input=content_of(input).dtype, **{what: tile.dtype})
    return tile


@op(_SCATTERABLE, method=True)
def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Scalar,
    *,
    reduce: ScatterMode | str | None = None,
) -> Tensor:
    """Write `src`, a tensor or a scalar, where `gather(input, dim, index)` would read.

    `reduce` is None, "add" or "multiply". Returns `input`; `input[dim:index] = src` is the same.
    """
    shape, places = shape_of(input), integers_of(index)
    axis, dtype = axis_of(dim, len(shape)), content_of(input).dtype
    require_index_fits(places, shape, "input", axis)
    require(
        isinstance(reduce, str | ScatterMode | None) and reduce in _REDUCTIONS,
        f"`reduce` {reduce!r} is not supported.",
        'Use None, "add" or "multiply".',
    )
    if is_scalar(src):
        value = compute(lax.broadcast, scalar_of(src, dtype, "src"), sizes=places.shape)
        valid = list(places.valid)
    else:
        src = access.require_tensor(src, "src")
        source = _source_for(input, src, "src")
        require_index_fits(places, source.shape, "src", None)
        value = access.load(src, window_of(src, shape=places.shape))
        valid = common_extents(places, source)
    expect_in_range(Tile(places.value, tuple(valid)), input, axis, is_write=True)
    box = window_of(input, shape=places.shape, valid=valid)
    dims = replaced(box.dims, axis, box.dims[axis]._replace(stride=0))
    window = replace(box, dims=dims, indices=replaced((None,) * len(shape), axis, places.value))
    access.store(input, window, value, mode=_REDUCTIONS[reduce])
    return input


@op(_SCATTERABLE, method=True)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | Scalar,
    *,
    reduce: ScatterMode | str | None = None,
) -> Tensor:
    """`scatter_` on a copy."""
    return scatter_(wrap(*tile_of(input)), dim, index, src, reduce=reduce)


@op(FLOATS + I8 + I16 + I32, method=True)
def scatter_update(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Write whole rows into a paged cache, in place, and return it. `dim` must be -2.

    `index` is `[b, s]` and holds flat row numbers; negative ones are skipped. `input` and `src`
    are `[rows, d]` and `[b * s, d]`, or `[blocks, block_size, 1, d]` and `[b, s, 1, d]`.
    """
    shape, places = fixed_but(frame_of(input), 0), integers_of(index)
    source, count, width = _source_for(input, src, "src"), math.prod(places.shape), shape[-1]
    require(
        len(shape) == 2 or (len(shape) == 4 and shape[2] == 1),
        f"`input` of shape {list(shape)} must be [rows, d] or [blocks, block_size, 1, d].",
        "Reshape it, with inplace=True.",
    )
    require(axis_of(dim, len(shape)) == len(shape) - 2, f"`dim` must be -2, not {dim}.", "Pass -2.")
    require_rank(places.shape, "index", 2)
    require_type(places.dtype.kind == "i", f"`index` must be signed, not {name_of(places.dtype)}.")
    if len(shape) == 2:
        require_shape(source.shape, "src", (count, width))
        filled = source.valid[0]
    else:
        require_shape(source.shape, "src", (*places.shape, 1, width))
        places = limited(limited(places, 0, source.valid[0]), 1, source.valid[1])
        filled = source.valid[2] * count
    rows = reshape_value(places.padded_with(-1, (0, 1)), (count, 1))
    window = replace(
        window_of(input, shape=shape),
        frame=(sizes().length(math.prod(shape[:-1])), width),
        offsets=(0, 0),
        dims=(Dim(count, 0, 0, filled), Dim(width, 1, 1, source.valid[-1])),
        indices=(rows, None),
    )
    kept = Tile(compute(jnp.maximum, rows, np.zeros((), rows.dtype)), window.valid[:1] + (1,))
    fix = "Correct the index, or make it negative to skip the row."
    describe = Outside("writes row", "of a cache whose count of rows is", fix)
    trap_outside(kept, window.frame[0], describe)
    access.store(input, window, reshape_value(source.value, (count, width)))
    return input


@op(FLOATS + I8 + I16 + I32, method=True, max_rank=5)
def index_add_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1
) -> Tensor:
    """Add `alpha` times slice `i` of `source` to slice `index[i]` of `input`; return `input`."""
    frame, places, tile = frame_of(input), integers_of(index), numbers_of(source, "source")
    axis = axis_of(dim, len(frame))
    shape = fixed_but(frame, axis)
    same_dtype(input=content_of(input).dtype, source=tile.dtype)
    require_rank(places.shape, "index", 1)
    require_shape(tile.shape, "source", replaced(shape, axis, *places.shape))
    factor = scalar_of(alpha, tile.dtype, "alpha")
    if known_number(alpha) != 1:
        tile = access.read(pointwise(jnp.multiply, tile, factor))
    expect_in_range(limited(places, 0, tile.valid[axis]), input, axis, is_write=True)
    window = slices_at(input, axis, places.value, limited(tile, axis, places.valid[0]).valid)
    access.store(input, window, tile.value, mode="add")
    return input


@op(FLOATS + I8 + I16 + I32, method=True, max_rank=5)
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1
) -> Tensor:
    """`index_add_` on a copy."""
    return index_add_(wrap(*tile_of(input)), dim, index, source, alpha=alpha)


@op(FLOATS + I16 + I32, max_rank=5)
def index_add__ub(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1
) -> Tensor:
    """`index_add_`, which Ascend tiles differently under this name."""
    return index_add_(input, dim, index, source, alpha=alpha)


@op(FLOATS + I16 + I32, max_rank=5)
def index_add_ub(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1
) -> Tensor:
    """`index_add`, which Ascend tiles differently under this name."""
    return index_add(input, dim, index, source, alpha=alpha)


@op(FLOATS + INTS + LONGS)
def index_put_(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> None:
    """`input[indices] = values`, or `+=`. `indices` are 1-D tensors for the first axes."""
    shape, tile = frame_of(input), _source_for(input, values, "values")
    require(
        isinstance(indices, list | tuple) and 1 <= len(indices) <= len(shape),
        f"`indices` must be a tuple of 1 to {len(shape)} tensors.",
        "Give one 1-D tensor for each of the first axes.",
    )
    places = [integers_of(index, f"indices[{k}]") for k, index in enumerate(indices)]
    length, used = places[0].shape[0], len(places)
    shape = fixed_but(shape, *range(used))
    for k, index in enumerate(places):
        require_shape(index.shape, f"indices[{k}]", (length,))
    require_shape(tile.shape, "values", (length, *shape[used:]))
    count = scalars.minimum(common_extents(*places)[0], tile.valid[0])
    for axis, index in enumerate(places):
        expect_in_range(limited(index, 0, count), input, axis, is_write=True)
    rest = [Dim(shape[k], k, 1, valid) for k, valid in enumerate(tile.valid[1:], start=used)]
    columns = [reshape_value(index.value, (length, *[1] * len(rest))) for index in places]
    window = replace(
        window_of(input, shape=shape),
        dims=(Dim(length, 0, 0, count), *rest),
        indices=(*columns, *[None] * len(rest)),
    )
    access.store(input, window, tile.value, mode="add" if accumulate else "set")
