"""Attention for one sequence that grows, with its keys and values in a cache."""

from __future__ import annotations

import math

import pypto_jax as pypto

from ._softmax import RunningSoftmax
from ._tiles import Free1, as_tile, fitted, has_no_work, match_shapes, positions, store

_TILE_Q = 64


@pypto.jit
def cached_attention(
    q: Free1,
    k: Free1,
    v: Free1,
    start: int,
    k_cache: Free1,
    v_cache: Free1,
    out: Free1,
    tile_k: int = 64,
) -> None:
    """Put new keys and values in the caches from place `start` on, and attend causally.

    `q`, `k`, `v` and `out` are `[heads, tokens, width]`. The caches, `[heads, capacity, width]`,
    are updated in place, and only their filled part is read. A token whose place is past the
    capacity is not stored, and its output is NaN.
    """
    new, cache = "heads tokens width", "heads capacity width"
    size = match_shapes(
        q=(q, new),
        k=(k, new),
        v=(v, new),
        k_cache=(k_cache, cache),
        v_cache=(v_cache, cache),
        out=(out, new),
    )
    if has_no_work(size["heads"] * size["tokens"], k_cache, v_cache, out):
        return
    heads, tokens, width, capacity = (size[n] for n in ("heads", "tokens", "width", "capacity"))
    tile_q, tile_k = fitted(_TILE_Q, tokens), fitted(tile_k, capacity)
    pypto.set_cube_tile_shapes([tile_q, tile_q], [width, width], [tile_k, tile_k])
    pypto.set_vec_tile_shapes(1, tile_q, tile_k)
    for row in pypto.loop(0, tokens, tile_q):
        for source, target in ((k, k_cache), (v, v_cache)):
            store(
                pypto.view(source, [heads, tile_q, width], [0, row, 0]), [0, start + row, 0], target
            )

    places = positions(1, tile_q, 1)
    for head in pypto.loop(heads, parallel=True):
        for row in pypto.loop(0, tokens, tile_q, parallel=True):
            first = start + row
            last_seen = pypto.where(
                pypto.lt(places, as_tile(capacity - first, 3)), places, -math.inf
            )
            ahead = positions(1, 1, tile_k) - last_seen
            filled = pypto.min(start + pypto.min(row + tile_q, tokens), capacity)
            query = pypto.cast(pypto.view(q, [1, tile_q, width], [head, row, 0]), k_cache.dtype)
            state = RunningSoftmax([1, tile_q], width)
            for column in pypto.loop(0, filled, tile_k):
                shape, valid = [1, tile_k, width], [1, filled - column, width]
                keys, values = (
                    pypto.view(x, shape, [head, column, 0], valid) for x in (k_cache, v_cache)
                )
                scores = pypto.matmul(query, keys, pypto.DT_FP32, b_trans=True) * width**-0.5
                scores = pypto.where(pypto.le(ahead, as_tile(first - column, 3)), scores, -math.inf)
                state.add(scores, values)
            store(state.result(), [head, row, 0], out)
