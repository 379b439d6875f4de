"""Normalisations along the rows of `[rows, width]` tensors."""

from __future__ import annotations

import pypto_jax as pypto
from pypto_jax import Tensor

from ._tiles import load, match_shapes, store


def _as_row(vector: Tensor) -> Tensor:
    pypto.set_vec_tile_shapes(1, vector.shape[0])
    return pypto.cast(pypto.unsqueeze(vector, 0), pypto.DT_FP32)


@pypto.jit
def softmax(x: Tensor, out: Tensor, tile_rows: int = 8) -> None:
    """The softmax of each row."""
    size = match_shapes(x=(x, "rows width"), out=(out, "rows width"))
    pypto.set_vec_tile_shapes(tile_rows, size["width"])
    for row in pypto.loop(0, size["rows"], tile_rows, parallel=True):
        tile = load(x, [tile_rows, size["width"]], [row, 0])
        weights = pypto.exp(tile - pypto.amax(tile, -1, keepdim=True))
        store(weights / pypto.sum(weights, -1, keepdim=True), [row, 0], out)


@pypto.jit
def rms_norm(x: Tensor, gain: Tensor, out: Tensor, eps: float = 1e-6, tile_rows: int = 8) -> None:
    """`x / sqrt(mean(x * x) + eps) * gain`, with `gain` of shape `[width]`."""
    size = match_shapes(x=(x, "rows width"), gain=(gain, "width"), out=(out, "rows width"))
    width, gains = size["width"], _as_row(gain)
    pypto.set_vec_tile_shapes(tile_rows, width)
    for row in pypto.loop(0, size["rows"], tile_rows, parallel=True):
        tile = load(x, [tile_rows, width], [row, 0])
        mean_square = pypto.sum(tile * tile, -1, keepdim=True) / width
        store(tile * pypto.rsqrt(mean_square + eps) * gains, [row, 0], out)


@pypto.jit
def layer_norm(
    x: Tensor, gain: Tensor, bias: Tensor, out: Tensor, eps: float = 1e-5, tile_rows: int = 8
) -> None:
    """`(x - mean) / sqrt(variance + eps) * gain + bias`, with `gain` and `bias` `[width]`."""
    size = match_shapes(
        x=(x, "rows width"), gain=(gain, "width"), bias=(bias, "width"), out=(out, "rows width")
    )
    width, gains, biases = size["width"], _as_row(gain), _as_row(bias)
    pypto.set_vec_tile_shapes(tile_rows, width)
    for row in pypto.loop(0, size["rows"], tile_rows, parallel=True):
        tile = load(x, [tile_rows, width], [row, 0])
        centred = tile - pypto.sum(tile, -1, keepdim=True) / width
        variance = pypto.sum(centred * centred, -1, keepdim=True) / width
        store(centred * pypto.rsqrt(variance + eps) * gains + biases, [row, 0], out)
