"""Sorting.

Equal values keep their order, NaN ranks above everything, and padding comes last.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._lang.access import Tile, wrap
from .._lang.enums import TopKAlgo
from .._lang.symbolic import static_int
from .._lang.tensor import Tensor
from ..tracing.ir.scalars import Value
from ..tracing.jaxprs.dtypes import is_float
from .checks import axis_of, member_of, numbers_of, require
from .declare import FLOATS, FP16, FP32, INTS, compute, compute_all, op
from .extents import replaced
from .pointwise import INT32
from .reductions import accumulator, extremes


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _padding_last(tile: Tile, axis: int, descending: bool) -> Value:
    """Padding may tie with a valid element, which then wins by its lower index."""
    lowest, highest = extremes(tile.dtype)
    highest = math.nan if is_float(tile.dtype) and tile.dtype != jnp.float4_e2m1fn else highest
    return tile.padded_with(lowest if descending else highest, [axis])


def _rank_key(x: jax.Array, descending: bool) -> jax.Array:
    """What comes first has the largest key, in the total order that tells signs of 0 and NaN."""
    x = lax.stop_gradient(accumulator(x))
    if not is_float(x.dtype):
        return x if descending else ~x
    key = jnp.where(x == 0, 0, x if descending else -x)
    return jnp.where(jnp.isnan(x), math.nan if descending else -math.nan, key)


def _top(x: jax.Array, k: int, axis: int, largest: bool) -> tuple[jax.Array, jax.Array]:
    _, indices = lax.top_k(jnp.moveaxis(_rank_key(x, largest), axis, -1), k)
    indices = jnp.moveaxis(indices, -1, axis)
    return take_along(x, indices, axis), indices


def take_along(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """`take_along_axis`, for indices that are known to be in range."""
    others = tuple(k for k in range(x.ndim) if k != axis)
    numbers = lax.GatherDimensionNumbers((), (axis,), (axis,), others, others)
    return lax.gather(x, indices[..., None], numbers, (1,) * x.ndim, mode="promise_in_bounds")


@op(FLOATS + INTS, method=True, tile_rank_of="input")
def topk(
    input: Tensor,
    k: int,
    dim: int | None = None,
    largest: bool = True,
    algo: TopKAlgo = TopKAlgo.MERGE_SORT,
) -> TopK:
    """The `k` largest or smallest along the last axis, in order, as `(values, indices)`.

    The indices are INT32. Entries beyond the number of valid inputs are undefined.
    """
    tile, count = numbers_of(input), static_int(k, "k")
    axis = axis_of(-1 if dim is None else dim, len(tile.shape))
    member_of(TopKAlgo, algo, "algo")
    require(
        1 <= count <= tile.shape[axis],
        f"`k` is {count}, but the axis has {tile.shape[axis]} elements.",
        f"Use a `k` from 1 to {tile.shape[axis]}.",
    )
    source = _padding_last(tile, axis, largest)
    results = compute_all(_top, source, k=count, axis=axis, largest=bool(largest))
    return TopK(*(wrap(value, replaced(tile.valid, axis, count)) for value in results))


def _order(x: jax.Array, axis: int, descending: bool) -> Any:
    wide = lax.stop_gradient(accumulator(x))
    return jnp.argsort(wide, axis, stable=True, descending=descending).astype(INT32)


@op(FP16 + FP32)
def argsort(input: Tensor, dim: int | None = None, descending: bool = True) -> Tensor:
    """The INT32 indices of a stable sort along `dim`. The default is descending."""
    tile = numbers_of(input)
    axis = axis_of(-1 if dim is None else dim, len(tile.shape))
    source = _padding_last(tile, axis, descending)
    return wrap(compute(_order, source, axis=axis, descending=bool(descending)), tile.valid)
