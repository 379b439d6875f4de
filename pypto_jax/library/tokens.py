"""The two ends of a language model: tokens to vectors, and logits to tokens or a loss."""

from __future__ import annotations

import math

import pypto_jax as pypto
from pypto_jax import Tensor

from ._tiles import Free0, as_tile, fitted, has_no_work, load, match_shapes, set_row_tiles, store

_SUMMED = 1024


@pypto.jit
def embed(
    tokens: Free0, table: Tensor, positions: Tensor, start: int, out: Free0, tile_tokens: int = 32
) -> None:
    """`table[tokens[i]] + positions[start + i]` for each INT32 token, which must be in the table.

    `table` is `[vocabulary, width]` and `positions` `[length, width]`. Rows of `out` that have no
    position are not written.
    """
    size = match_shapes(
        tokens=(tokens, "tokens"),
        table=(table, "vocabulary width"),
        positions=(positions, "length width"),
        out=(out, "tokens width"),
    )
    if has_no_work(size["tokens"], out):
        return
    shape = [fitted(tile_tokens, size["tokens"]), size["width"]]
    set_row_tiles(*shape)
    for row in pypto.loop(0, size["tokens"], shape[0], parallel=True):
        vectors = pypto.index_select(table, 0, pypto.view(tokens, shape[:1], [row]))
        left = [size["length"] - start - row, shape[1]]
        places = pypto.view(positions, shape, [start + row, 0], valid_shape=left)
        placed = pypto.cast(vectors, pypto.DT_FP32) + pypto.cast(places, pypto.DT_FP32)
        store(placed, [row, 0], out)


@pypto.jit
def likeliest(logits: Free0, out: Free0, tile_width: int = 4096) -> None:
    """The place of the first largest value in each row of `[rows, width]`, as INT32 `[rows]`."""
    size = match_shapes(logits=(logits, "rows width"), out=(out, "rows"))
    if has_no_work(size["rows"], out):
        return
    pypto.set_vec_tile_shapes(1, tile_width)
    for row in pypto.loop(size["rows"], parallel=True):
        tile = load(logits, [1, size["width"]], [row, 0])
        best = pypto.argmax(tile, -1, keepdim=True)
        pypto.assemble(pypto.reshape(pypto.cast(best, out.dtype), [1]), [row], out)


@pypto.jit
def cross_entropy(logits: Free0, targets: Free0, out: Tensor, tile_width: int = 4096) -> None:
    """The mean of `-log(softmax(logits[i])[targets[i]])`, into `out` of shape `[1]`.

    `logits` is `[rows, width]`, and the INT32 `targets`, `[rows]`, must lie below `width`. The
    mean of no rows is NaN.
    """
    size = match_shapes(logits=(logits, "rows width"), targets=(targets, "rows"))
    pypto.set_vec_tile_shapes(1, tile_width)
    rows = size["rows"]
    if has_no_work(rows):
        out[:] = pypto.full([1], math.nan, out.dtype)
        return
    tile, losses, total = fitted(8, rows), pypto.Tensor([rows, 1], pypto.DT_FP32), pypto.zeros(1, 1)
    for row in pypto.loop(0, rows, tile, parallel=True):
        scores = load(logits, [tile, size["width"]], [row, 0])
        shifted = scores - pypto.amax(scores, -1, keepdim=True)
        spread = pypto.log(pypto.sum(pypto.exp(shifted), -1, keepdim=True))
        wanted = pypto.unsqueeze(pypto.view(targets, [tile], [row]), 1)
        store(spread - pypto.gather(shifted, -1, wanted), [row, 0], losses)
    for row in pypto.loop(0, rows, _SUMMED):
        total[:] = total + pypto.sum(pypto.view(losses, [_SUMMED, 1], [row, 0]), 0, keepdim=True)
    out[:] = pypto.reshape(pypto.cast(total / as_tile(rows, 2), out.dtype), [1])
