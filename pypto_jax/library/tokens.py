"""The two ends of a language model: tokens to vectors, and logits to tokens or a loss."""

from __future__ import annotations

import math

import pypto_jax as pypto
from pypto_jax import Tensor

from ._tiles import has_no_work, load, match_shapes, store


@pypto.jit
def embed(
    tokens: Tensor, table: Tensor, positions: Tensor, start: int, out: Tensor, tile_tokens: int = 32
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
    shape = [min(tile_tokens, size["tokens"]), size["width"]]
    pypto.set_vec_tile_shapes(*shape)
    for row in pypto.loop(0, size["tokens"], shape[0], parallel=True):
        vectors = pypto.index_select(table, 0, pypto.view(tokens, shape[:1], [row]))
        placed = pypto.cast(vectors, pypto.DT_FP32) + load(positions, shape, [start + row, 0])
        store(placed, [row, 0], out)


@pypto.jit
def likeliest(logits: Tensor, out: Tensor, tile_width: int = 4096) -> None:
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
def cross_entropy(logits: Tensor, targets: Tensor, out: Tensor, tile_width: int = 4096) -> None:
    """The mean of `-log(softmax(logits[i])[targets[i]])`, into `out` of shape `[1]`.

    `logits` is `[rows, width]`, and the INT32 `targets`, `[rows]`, must lie below `width`. The
    mean of no rows is NaN.
    """
    size = match_shapes(logits=(logits, "rows width"), targets=(targets, "rows"))
    pypto.set_vec_tile_shapes(1, tile_width)
    if not size["rows"]:
        out[:] = pypto.full([1], math.nan, out.dtype)
        return
    scores = pypto.cast(logits, pypto.DT_FP32)
    shifted = scores - pypto.amax(scores, -1, keepdim=True)
    spread = pypto.log(pypto.sum(pypto.exp(shifted), -1, keepdim=True))
    losses = spread - pypto.gather(shifted, -1, pypto.unsqueeze(targets, 1))
    mean = pypto.sum(losses, 0, keepdim=True) / size["rows"]
    out[:] = pypto.reshape(pypto.cast(mean, out.dtype), [1])
