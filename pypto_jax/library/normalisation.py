"""Normalisations along the rows of `[rows, width]` tensors."""

from __future__ import annotations

import pypto_jax as pypto
from pypto_jax import Tensor

from ._tiles import Free0, has_no_work, load, match_shapes, require_dtype, set_row_tiles, store

_SMALLEST_PEAK = 1e-30  # A row of zeros must not divide by zero.


def _as_row(vector: Tensor) -> Tensor:
    set_row_tiles(1, vector.shape[0])
    return pypto.cast(pypto.unsqueeze(vector, 0), pypto.DT_FP32)


@pypto.jit
def softmax(x: Free0, out: Free0, tile_rows: int = 8) -> None:
    """The softmax of each row."""
    size = match_shapes(x=(x, "rows width"), out=(out, "rows width"))
    if has_no_work(size["rows"], out):
        return
    set_row_tiles(tile_rows, size["width"])
    for row in pypto.loop(0, size["rows"], tile_rows, parallel=True):
        tile = load(x, [tile_rows, size["width"]], [row, 0])
        weights = pypto.exp(tile - pypto.amax(tile, -1, keepdim=True))
        store(weights / pypto.sum(weights, -1, keepdim=True), [row, 0], out)


@pypto.jit
def rms_norm(x: Free0, gain: Tensor, out: Free0, eps: float = 1e-6, tile_rows: int = 8) -> None:
    """`x / sqrt(mean(x * x) + eps) * gain`, with `gain` of shape `[width]`."""
    size = match_shapes(x=(x, "rows width"), gain=(gain, "width"), out=(out, "rows width"))
    if has_no_work(size["rows"], out):
        return
    width, gains = size["width"], _as_row(gain)
    set_row_tiles(tile_rows, width)
    for row in pypto.loop(0, size["rows"], tile_rows, parallel=True):
        tile = load(x, [tile_rows, width], [row, 0])
        mean_square = pypto.sum(tile * tile, -1, keepdim=True) / width
        store(tile * pypto.rsqrt(mean_square + eps) * gains, [row, 0], out)


@pypto.jit
def layer_norm(
    x: Free0, gain: Tensor, bias: Tensor, out: Free0, eps: float = 1e-5, tile_rows: int = 8
) -> None:
    """`(x - mean) / sqrt(variance + eps) * gain + bias`, with `gain` and `bias` `[width]`."""
    size = match_shapes(
        x=(x, "rows width"), gain=(gain, "width"), bias=(bias, "width"), out=(out, "rows width")
    )
    if has_no_work(size["rows"], out):
        return
    width, gains, biases = size["width"], _as_row(gain), _as_row(bias)
    set_row_tiles(tile_rows, width)
    for row in pypto.loop(0, size["rows"], tile_rows, parallel=True):
        tile = load(x, [tile_rows, width], [row, 0])
        centred = tile - pypto.sum(tile, -1, keepdim=True) / width
        variance = pypto.sum(centred * centred, -1, keepdim=True) / width
        store(centred * pypto.rsqrt(variance + eps) * gains + biases, [row, 0], out)


@pypto.jit
def add_rms_norm_quantise(
    x: Free0,
    gain: Tensor,
    residual: Free0,
    out: Free0,
    out_scale: Free0,
    eps: float = 1e-6,
    tile_rows: int = 8,
) -> None:
    """Add `x` to `residual` in place, and write the `rms_norm` of that sum as INT8.

    `out[i] * out_scale[i]` is row `i` of the norm, whose largest magnitude becomes 127. The two
    are the first arguments of `quantised_matmul`.
    """
    rows = "rows width"
    size = match_shapes(
        x=(x, rows),
        gain=(gain, "width"),
        residual=(residual, rows),
        out=(out, rows),
        out_scale=(out_scale, "rows"),
    )
    require_dtype(pypto.DT_INT8, out=out)
    if has_no_work(size["rows"], residual, out, out_scale):
        return
    width, gains = size["width"], _as_row(gain)
    shape = [tile_rows, width]
    set_row_tiles(*shape)
    # The chip's compiler takes a tensor that one body reads and assembles into for a cycle.
    updated = pypto.reshape(residual, residual.shape, inplace=True)
    for row in pypto.loop(0, size["rows"], tile_rows, parallel=True):
        at = [row, 0]
        total = pypto.cast(load(x, shape, at) + load(residual, shape, at), residual.dtype)
        pypto.assemble(total, at, updated)
        tile = pypto.cast(total, pypto.DT_FP32)
        mean_square = pypto.sum(tile * tile, -1, keepdim=True) / width
        normed = tile * pypto.rsqrt(mean_square + eps) * gains
        peak = pypto.maximum(pypto.amax(pypto.abs(normed), -1, keepdim=True), _SMALLEST_PEAK)
        levels = pypto.quantize(normed, pypto.reciprocal(peak) * 127.0, pypto.DT_INT8, -1)
        pypto.assemble(levels, at, out)
        scales = pypto.cast(peak / 127.0, out_scale.dtype)
        pypto.assemble(pypto.reshape(scales, [tile_rows]), [row], out_scale)
