"""Attention by a running softmax, which never holds more than one tile of scores."""

from __future__ import annotations

import math

import pypto_jax as pypto
from pypto_jax import Tensor
from pypto_jax.tracing.errors import KernelValueError

from ._tiles import match_shapes, store


class _RunningSoftmax:
    """A weighted sum of values, to which tiles of scores are added one at a time."""

    def __init__(self, rows: list[int], width: int) -> None:
        self.peak = pypto.full([*rows, 1], -math.inf, pypto.DT_FP32)
        self.total = pypto.zeros(*rows, 1)
        self.weighted = pypto.zeros(*rows, width)

    def add(self, scores: Tensor, values: Tensor) -> None:
        peak = pypto.maximum(self.peak, pypto.amax(scores, -1, keepdim=True))
        decay, weights = pypto.exp(self.peak - peak), pypto.exp(scores - peak)
        update = pypto.matmul(pypto.cast(weights, values.dtype), values, pypto.DT_FP32)
        self.total[:] = self.total * decay + pypto.sum(weights, -1, keepdim=True)
        self.weighted[:] = self.weighted * decay + update
        self.peak[:] = peak

    def result(self) -> Tensor:
        return self.weighted / self.total


@pypto.jit
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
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
    queries, keys, width = size["queries"], size["keys"], size["width"]
    if causal and queries > keys:
        raise KernelValueError(
            f"Causal attention has {queries} queries but only {keys} keys.",
            "Pass every query's own key too, or causal=False.",
        )
    factor = width**-0.5 if scale is None else scale
    tile_q, tile_k = min(tile_q, queries), min(tile_k, keys)
    pypto.set_cube_tile_shapes([tile_q, tile_q], [width, width], [tile_k, tile_k])
    pypto.set_vec_tile_shapes(1, tile_q, tile_k)
    # How far each key of a tile lies ahead of each query, if both tiles start at 0.
    ahead = _positions(tile_k, axis=2) - _positions(tile_q, axis=1)
    for head in pypto.loop(size["heads"], parallel=True):
        for row in pypto.loop(0, queries, tile_q, parallel=True):
            query = pypto.view(q, [1, tile_q, width], [head, row, 0])
            position = row + keys - queries
            state = _RunningSoftmax([1, tile_q], size["value_width"])
            seen = pypto.min(position + tile_q, keys) if causal else keys
            for column in pypto.loop(0, seen, tile_k):
                key = pypto.view(k, [1, tile_k, width], [head, column, 0])
                scores = pypto.matmul(query, key, pypto.DT_FP32, b_trans=True) * factor
                if causal:
                    scores = pypto.where(pypto.le(ahead, position - column), scores, -math.inf)
                state.add(
                    scores, pypto.view(v, [1, tile_k, size["value_width"]], [head, column, 0])
                )
            store(state.result(), [head, row, 0], out)


def _positions(count: int, axis: int) -> Tensor:
    return pypto.reshape(pypto.arange(count), [count if k == axis else 1 for k in range(3)])


@pypto.jit
def paged_decode_attention(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    out: Tensor,
    scale: float | None = None,
) -> None:
    """One decoding step: append each sequence's new key and value, and attend to all it has.

    `q` and `out` are `[batch, heads, width]`, and `k_new` and `v_new` `[batch, kv_heads, width]`,
    where `kv_heads` divides `heads`. The caches, `[pages, kv_heads, page_size, width]`, are
    updated in place. The INT32 `lengths`, `[batch]`, counts the tokens cached before this step,
    and `page_table`, `[batch, max_pages]`, lists each sequence's pages. A sequence whose length
    is negative, or whose table has no page for the new token, is skipped: its output is NaN.
    """
    cache, new = "pages kv_heads page_size width", "batch kv_heads width"
    size = match_shapes(
        q=(q, "batch heads width"),
        k_new=(k_new, new),
        v_new=(v_new, new),
        k_cache=(k_cache, cache),
        v_cache=(v_cache, cache),
        page_table=(page_table, "batch max_pages"),
        lengths=(lengths, "batch"),
        out=(out, "batch heads width"),
    )
    heads, kv_heads, page_size, width = (
        size[n] for n in ("heads", "kv_heads", "page_size", "width")
    )
    if heads % kv_heads:
        raise KernelValueError(
            f"{heads} query heads cannot share {kv_heads} key heads evenly.",
            "Use a number of key heads that divides the number of query heads.",
        )
    group, factor = heads // kv_heads, width**-0.5 if scale is None else scale
    pypto.set_cube_tile_shapes([group, group], [width, width], [page_size, page_size])
    pypto.set_vec_tile_shapes(1, kv_heads, group, page_size)

    def last_page(b: pypto.SymbolicScalar) -> tuple[pypto.SymbolicScalar, pypto.SymbolicScalar]:
        """The page of the new token, and 1 if there is one."""
        page = page_table[b, lengths[b] // page_size]
        is_listed = (lengths[b] >= 0) * (lengths[b] < size["max_pages"] * page_size)
        return page, is_listed * (page >= 0) * (page < size["pages"])

    for b in pypto.loop(size["batch"]):
        page, has_room = last_page(b)
        for tokens, target in ((k_new, k_cache), (v_new, v_cache)):
            token = pypto.view(tokens, [1, kv_heads, width], [b, 0, 0], [has_room, kv_heads, width])
            store(pypto.unsqueeze(token, 2), [page, 0, lengths[b] % page_size, 0], target)

    for b in pypto.loop(size["batch"], parallel=True):
        # The bound lets the loop below be differentiated.
        count = pypto.min((lengths[b] + 1) * last_page(b)[1], size["max_pages"] * page_size)
        query = pypto.cast(pypto.reshape(q[b], [1, kv_heads, group, width]), k_cache.dtype)
        state = _RunningSoftmax([1, kv_heads, group], width)
        for start in pypto.loop(0, count, page_size):
            at = [page_table[b, start // page_size], 0, 0, 0]
            shape, valid = [1, kv_heads, page_size, width], [1, kv_heads, count - start, width]
            keys = pypto.view(k_cache, shape, at, valid_shape=valid)
            scores = pypto.matmul(query, keys, pypto.DT_FP32, b_trans=True) * factor
            state.add(scores, pypto.view(v_cache, shape, at, valid_shape=valid))
        store(pypto.reshape(state.result(), [1, heads, width]), [b, 0, 0], out)
