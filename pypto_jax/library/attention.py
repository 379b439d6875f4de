"""Attention over whole sequences."""

from __future__ import annotations

import math

import pypto_jax as pypto
from pypto_jax import SymInt, Tensor
from pypto_jax.tracing.ir.errors import KernelValueError

from ._softmax import RunningSoftmax, heads_per_key
from ._tiles import (
    Free0,
    Free01,
    as_tile,
    fitted,
    has_no_work,
    match_shapes,
    positions,
    require_dtype,
    store,
)


@pypto.jit
def flash_attention(
    q: Free01,
    k: Free01,
    v: Free01,
    out: Free01,
    causal: bool = True,
    scale: float | None = None,
    tile_q: int = 128,
    tile_k: int = 128,
) -> None:
    """`softmax(q @ k.T * scale) @ v` for each head of `[heads, tokens, width]` tensors.

    `scale` defaults to `width ** -0.5`. With `causal`, a query sees the keys up to its own; if
    there are fewer queries than keys, they are the last tokens.
    """
    size = match_shapes(
        q=(q, "heads queries width"),
        k=(k, "heads keys width"),
        v=(v, "heads keys value_width"),
        out=(out, "heads queries value_width"),
    )
    if has_no_work(size["heads"] * size["queries"], out):
        return
    queries, keys, width = size["queries"], size["keys"], size["width"]
    if causal and queries > keys:
        raise KernelValueError(
            f"Causal attention has {queries} queries but only {keys} keys.",
            "Pass every query's own key too, or causal=False.",
        )
    factor = width**-0.5 if scale is None else scale
    tile_q, tile_k = fitted(tile_q, queries), fitted(tile_k, keys)
    pypto.set_cube_tile_shapes([tile_q, tile_q], [width, width], [tile_k, tile_k])
    pypto.set_vec_tile_shapes(1, tile_q, tile_k)
    # How far each key of a tile lies ahead of each query, if both tiles start at 0.
    ahead = positions(1, 1, tile_k) - positions(1, tile_q, 1)
    for head in pypto.loop(size["heads"], parallel=True):
        for row in pypto.loop(0, queries, tile_q, parallel=True):
            query = pypto.view(q, [1, tile_q, width], [head, row, 0])
            position = row + keys - queries
            state = RunningSoftmax([1, tile_q], size["value_width"])
            seen = pypto.min(position + tile_q, keys) if causal else keys
            for column in pypto.loop(0, seen, tile_k):
                key = pypto.view(k, [1, tile_k, width], [head, column, 0])
                scores = pypto.matmul(query, key, pypto.DT_FP32, b_trans=True) * factor
                if causal:
                    is_seen = pypto.le(ahead, as_tile(position - column, 3))
                    scores = pypto.where(is_seen, scores, -math.inf)
                state.add(
                    scores, pypto.view(v, [1, tile_k, size["value_width"]], [head, column, 0])
                )
            store(state.result(), [head, row, 0], out)


@pypto.jit
def prefill_attention(
    q: Free0,
    k: Free0,
    v: Free0,
    starts: Free0,
    out: Free0,
    causal: bool = True,
    scale: float | None = None,
    tile_q: int = 64,
    tile_k: int = 128,
) -> None:
    """Attention within each of several sequences, which are packed end to end.

    `q` and `out` are `[tokens, heads, width]`, and `k` and `v` `[tokens, kv_heads, width]`, where
    `kv_heads` divides `heads`. Sequence `i` is the tokens from `starts[i]` up to `starts[i + 1]`
    (INT32, often called `cu_seqlens`). Rows of `out` that are in no sequence are not written.
    """
    queries, keys = "tokens heads width", "tokens kv_heads width"
    size = match_shapes(
        q=(q, queries), k=(k, keys), v=(v, keys), starts=(starts, "bounds"), out=(out, queries)
    )
    require_dtype(pypto.DT_INT32, starts=starts)
    if has_no_work(size["tokens"] * size["bounds"], out):
        return
    tokens, width = size["tokens"], size["width"]
    group = heads_per_key(size["heads"], size["kv_heads"])
    factor = width**-0.5 if scale is None else scale
    tile_q, tile_k = fitted(tile_q, tokens), fitted(tile_k, tokens)
    pypto.set_cube_tile_shapes([tile_q, tile_q], [width, width], [tile_k, tile_k])
    pypto.set_vec_tile_shapes(tile_q, tile_k)
    ahead = positions(1, tile_k) - positions(tile_q, 1)

    def rows(tensor: Tensor, count: int, head: SymInt, start: SymInt, end: SymInt) -> Tensor:
        valid = pypto.min(end - start, count)
        tile = pypto.view(tensor, [count, 1, width], [start, head, 0], [valid, 1, width])
        return pypto.reshape(tile, [count, width], valid_shape=[valid, width])

    for head in pypto.loop(size["heads"], parallel=True):
        for b in pypto.loop(size["bounds"] - 1):
            first, end = pypto.max(starts[b], 0), pypto.min(starts[b + 1], tokens)
            for row in pypto.loop(first, end, tile_q):
                query, state = rows(q, tile_q, head, row, end), RunningSoftmax([tile_q], width)
                seen = pypto.min(row + tile_q, end) if causal else end
                for column in pypto.loop(first, seen, tile_k):
                    key, value = (rows(x, tile_k, head // group, column, seen) for x in (k, v))
                    scores = pypto.matmul(query, key, pypto.DT_FP32, b_trans=True) * factor
                    if causal:
                        is_seen = pypto.le(ahead, as_tile(row - column, 2))
                        scores = pypto.where(is_seen, scores, -math.inf)
                    state.add(scores, value)
                result = pypto.cast(state.result(), out.dtype)
                valid = [pypto.min(end - row, tile_q), 1, width]
                pypto.assemble(
                    pypto.reshape(result, [tile_q, 1, width], valid), [row, head, 0], out
                )
