"""Element-wise activations on `[rows, width]` tensors."""

from __future__ import annotations

import math

import pypto_jax as pypto

from ._tiles import Free0, has_no_work, load, match_shapes, store


@pypto.jit
def gelu(
    x: Free0, out: Free0, tanh: bool = False, tile_rows: int = 32, tile_width: int = 256
) -> None:
    """GELU by the error function, or with `tanh` by the approximation that GPT-2 uses."""
    size = match_shapes(x=(x, "rows width"), out=(out, "rows width"))
    if has_no_work(size["rows"], out):
        return
    pypto.set_vec_tile_shapes(tile_rows, tile_width)
    for row in pypto.loop(0, size["rows"], tile_rows, parallel=True):
        for column in pypto.loop(0, size["width"], tile_width, parallel=True):
            tile = load(x, [tile_rows, tile_width], [row, column])
            if tanh:
                curve = pypto.tanh(tile * (tile * tile * 0.044715 + 1.0) * math.sqrt(2 / math.pi))
            else:
                curve = pypto.erf(tile * math.sqrt(0.5))
            store(tile * 0.5 * (curve + 1.0), [row, column], out)


@pypto.jit
def swiglu(gate: Free0, up: Free0, out: Free0, tile_rows: int = 32, tile_width: int = 256) -> None:
    """`gate * sigmoid(gate) * up`."""
    size = match_shapes(gate=(gate, "rows width"), up=(up, "rows width"), out=(out, "rows width"))
    if has_no_work(size["rows"], out):
        return
    shape = [tile_rows, tile_width]
    pypto.set_vec_tile_shapes(*shape)
    for row in pypto.loop(0, size["rows"], tile_rows, parallel=True):
        for column in pypto.loop(0, size["width"], tile_width, parallel=True):
            at = [row, column]
            tile = load(gate, shape, at)
            store(tile * pypto.sigmoid(tile) * load(up, shape, at), at, out)
