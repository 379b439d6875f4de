"""Attention for one sequence that grows, with its keys and values in a cache."""

from __future__ import annotations

import math

import pypto_jax as pypto
from pypto_jax import Tensor

from ._softmax import RunningSoftmax
from ._tiles import has_no_work, match_shapes, positions, store


@pypto.jit
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    start: int,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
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
    tile_k = min(tile_k, capacity)
    pypto.set_cube_tile_shapes([tokens, tokens], [width, width], [tile_k, tile_k])
    pypto.set_vec_tile_shapes(1, tokens, tile_k)
    store(k, [0, start, 0], k_cache)
    store(v, [0, start, 0], v_cache)

    places = positions(1, tokens, 1)
    last_seen = pypto.where(pypto.lt(places, capacity - start), places, -math.inf)
    ahead = positions(1, 1, tile_k) - last_seen
    filled = pypto.min(start + tokens, capacity)
    query, state = pypto.cast(q, k_cache.dtype), RunningSoftmax([heads, tokens], width)
    for column in pypto.loop(0, filled, tile_k):
        shape, valid = [heads, tile_k, width], [heads, filled - column, width]
        keys = pypto.view(k_cache, shape, [0, column, 0], valid_shape=valid)
        scores = pypto.matmul(query, keys, pypto.DT_FP32, b_trans=True)
        scores = pypto.where(pypto.le(ahead, start - column), scores * width**-0.5, -math.inf)
        state.add(scores, pypto.view(v_cache, shape, [0, column, 0], valid_shape=valid))
    store(state.result(), [0, 0, 0], out)
