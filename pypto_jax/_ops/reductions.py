"""Reductions, normalisations and scans.

Only valid elements take part. Sums and products accumulate in FP32 or INT32 at least.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang.access import Tile, wrap
from .._lang.tensor import Tensor
from ..tracing.ir import scalars
from ..tracing.ir.scalars import Index
from ..tracing.jaxprs.dtypes import is_float
from ..tracing.replay.rounding import narrow, widen
from .checks import axis_of, floats_of, numbers_of, require, require_shape, scalar_of, tile_of
from .declare import BF16, FLOATS, FP32, I8, I16, I32, U8, compute, op
from .extents import limited
from .pointwise import FLOAT32, INT32, pointwise


def extremes(dtype: np.dtype) -> tuple[Any, Any]:
    """The lowest and the highest value of a type: infinite, if it has infinities."""
    if not is_float(dtype):
        return (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    if np.isinf(np.array(np.inf).astype(dtype)):
        return -math.inf, math.inf
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def accumulator(x: jax.Array) -> jax.Array:
    return widen(x) if is_float(x.dtype) or x.dtype.itemsize >= 4 else x.astype(INT32)


def _axes_of(dim: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    dims = range(rank) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    axes = [axis_of(item, rank) for item in dims]
    require(
        axes and len(set(axes)) == len(axes),
        f"`dim` {dim!r} must name one axis or more, each once.",
        "List distinct axes.",
    )
    return tuple(sorted(axes))


def _remaining(valid: Sequence[Index], axes: Sequence[int], keepdim: bool) -> list[Index]:
    kept = [1 if k in axes else count for k, count in enumerate(valid) if keepdim or k not in axes]
    return kept or [1]


def _fold(
    x: jax.Array,
    reduce: Callable[..., jax.Array],
    axes: tuple[int, ...],
    keepdim: bool,
    dtype: np.dtype,
) -> jax.Array:
    folded = reduce(accumulator(x), axes)
    return narrow(jnp.expand_dims(folded, axes) if keepdim else jnp.atleast_1d(folded), dtype)


def _reduce(
    reduce: Callable[..., Any],
    tile: Tile,
    dim: int | Sequence[int] | None,
    keepdim: bool,
    padding: float,
    dtype: np.dtype | None = None,
) -> Tensor:
    axes, dtype = _axes_of(dim, len(tile.shape)), tile.dtype if dtype is None else dtype
    source = tile.padded_with(padding, axes)
    value = compute(_fold, source, reduce=reduce, axes=axes, keepdim=bool(keepdim), dtype=dtype)
    return wrap(value, _remaining(tile.valid, axes, keepdim))


@op(BF16 + FP32 + I16 + I32, method=True, tile_rank_of="input")
def sum(input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """The sum along `dim`, or of all elements; 0 if there are none."""
    return _reduce(lax.reduce_sum, numbers_of(input), dim, keepdim, padding=0)


@op(FP32 + I16 + I32, tile_rank_of="input")
def prod(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The product along `dim`."""
    return _reduce(lax.reduce_prod, numbers_of(input), dim, keepdim, padding=1)


@op(FLOATS + I8 + U8 + I16 + I32, method=True, tile_rank_of="input")
def amax(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The maximum along `dim`; -inf, or the lowest integer, if there are no elements."""
    tile = tile_of(input)
    return _reduce(lax.reduce_max, tile, dim, keepdim, padding=extremes(tile.dtype)[0])


@op(FLOATS + I8 + U8 + I16 + I32, method=True, tile_rank_of="input")
def amin(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The minimum along `dim`; inf, or the highest integer, if there are no elements."""
    tile = tile_of(input)
    return _reduce(lax.reduce_min, tile, dim, keepdim, padding=extremes(tile.dtype)[1])


def _argmax(x: jax.Array, axes: tuple[int]) -> jax.Array:
    return lax.argmax(x, axes[0], INT32)


def _argmin(x: jax.Array, axes: tuple[int]) -> jax.Array:
    return lax.argmin(x, axes[0], INT32)


@op(FLOATS, tile_rank_of="input")
def argmax(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The INT32 index of the first maximum along `dim`."""
    tile = tile_of(input)
    axis = axis_of(dim, len(tile.shape))
    return _reduce(_argmax, tile, axis, keepdim, extremes(tile.dtype)[0], INT32)


@op(FLOATS, tile_rank_of="input")
def argmin(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """The INT32 index of the first minimum along `dim`."""
    tile = tile_of(input)
    axis = axis_of(dim, len(tile.shape))
    return _reduce(_argmin, tile, axis, keepdim, extremes(tile.dtype)[1], INT32)


def _squared_deviations(x: jax.Array, count: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    x = widen(x)
    return jnp.square(x - jnp.sum(x, axes, keepdims=True) / jnp.maximum(count, 1).astype(x.dtype))


def _variance(total: jax.Array, count: jax.Array, correction: jax.Array) -> jax.Array:
    return total / jnp.maximum(count - correction, 0)


@op(FLOATS, tile_rank_of="input")
def var(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
) -> Tensor:
    """`sum((x - mean) ** 2) / max(0, N - correction)` over one axis, several, or all."""
    tile = floats_of(input)
    axes = _axes_of(dim, len(tile.shape))
    count: Any = math.prod(tile.valid[axis] for axis in axes)
    squares = compute(_squared_deviations, tile.padded_with(0, axes), count, axes=axes)
    total = tile_of(sum(wrap(squares, tile.valid), dim, keepdim))
    lost = scalar_of(correction, squares.dtype, "correction")
    return pointwise(_variance, total, count, lost, dtype=tile.dtype)


def _softmax(x: jax.Array, axis: int) -> jax.Array:
    wide = widen(x)
    weights = jnp.exp(wide - lax.stop_gradient(wide).max(axis, keepdims=True))
    return narrow(weights / weights.sum(axis, keepdims=True), x.dtype)


@op(BF16 + FP32, method=True)
def softmax(input: Tensor, dim: int) -> Tensor:
    """`exp(x - max) / sum(exp(x - max))` along `dim`."""
    tile = floats_of(input)
    axis = axis_of(dim, len(tile.shape))
    source = tile.padded_with(extremes(tile.dtype)[0], [axis])
    return wrap(compute(_softmax, source, axis=axis), tile.valid)


def _rms_norm(x: jax.Array, count: jax.Array, epsilon: jax.Array, *gains: jax.Array) -> jax.Array:
    wide = x.astype(epsilon.dtype)
    mean = jnp.sum(wide * wide, -1, keepdims=True) / count.astype(wide.dtype)
    result = wide / jnp.sqrt(mean + epsilon)
    for gain in gains:
        result *= gain.astype(wide.dtype)
    return narrow(result, x.dtype)


@op(FLOATS, max_rank=None)
def rms_norm(input: Tensor, gamma: Tensor | None = None, epsilon: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon)` along the last axis, times `gamma` if given."""
    result = tile = numbers_of(input)
    gains = []
    if gamma is not None:
        gain = numbers_of(gamma, "gamma")
        require_shape(gain.shape, "gamma", tile.shape[-1:])
        gains, result = [gain.guarded()], limited(tile, -1, gain.valid[0])
    floor = scalar_of(epsilon, tile.dtype if tile.dtype == np.float64 else FLOAT32, "epsilon")
    source, count = tile.padded_with(0, [len(tile.shape) - 1]), scalars.maximum(tile.valid[-1], 1)
    return wrap(compute(_rms_norm, source, count, floor, *gains), result.valid)


def _running(x: jax.Array, scan: Callable[..., jax.Array], axis: int, dtype: np.dtype) -> jax.Array:
    return narrow(scan(x.astype(dtype) if dtype.itemsize == 8 else accumulator(x), axis), dtype)


def _scan(scan: Callable[..., Any], tile: Tile, dim: int, dtype: np.dtype) -> Tensor:
    # Padding comes last, so no valid result includes it.
    axis = axis_of(dim, len(tile.shape))
    return wrap(compute(_running, tile.guarded(), scan=scan, axis=axis, dtype=dtype), tile.valid)


@op(FLOATS + I16 + I32, method=True)
def cumsum(input: Tensor, dim: int) -> Tensor:
    """The inclusive running sum along `dim`. Integers give INT64."""
    tile = tile_of(input)
    return _scan(lax.cumsum, tile, dim, tile.dtype if is_float(tile.dtype) else np.dtype(np.int64))


@op(FLOATS, method=True)
def cumprod(input: Tensor, dim: int) -> Tensor:
    """The inclusive running product along `dim`."""
    tile = numbers_of(input)
    return _scan(lax.cumprod, tile, dim, tile.dtype)
