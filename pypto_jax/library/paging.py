"""Keys and values in a paged cache, `[pages, kv_heads, page_size, width]`."""

from __future__ import annotations

import pypto_jax as pypto

from ._softmax import RunningSoftmax, heads_per_key
from ._tiles import Free0, Free01, has_no_work, match_shapes, require_dtype, store


@pypto.jit
def write_cache(new: Free0, slots: Free0, cache: Free0) -> None:
    """Put each token of `new`, `[tokens, kv_heads, width]`, in its slot of the cache.

    The INT32 `slots[i]` is `page * page_size + place`. A token whose slot is negative or past the
    end is skipped, and of two with one slot the later wins.
    """
    size = match_shapes(
        new=(new, "tokens kv_heads width"),
        slots=(slots, "tokens"),
        cache=(cache, "pages kv_heads page_size width"),
    )
    require_dtype(pypto.DT_INT32, slots=slots)
    if has_no_work(size["tokens"], cache):
        return
    row, page_size = [size["kv_heads"], size["width"]], size["page_size"]
    pypto.set_vec_tile_shapes(1, row[0], 1, row[1])
    for token in pypto.loop(size["tokens"]):
        slot = slots[token]
        has_room = (slot >= 0) * (slot < size["pages"] * page_size)
        tile = pypto.view(new, [1, *row], [token, 0, 0], [has_room, *row])
        store(pypto.unsqueeze(tile, 2), [slot // page_size, 0, slot % page_size, 0], cache)


@pypto.jit
def paged_decode_attention(
    q: Free0,
    k_new: Free0,
    v_new: Free0,
    k_cache: Free0,
    v_cache: Free0,
    page_table: Free01,
    lengths: Free0,
    out: Free0,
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
    if has_no_work(size["batch"], k_cache, v_cache, out):
        return
    heads, kv_heads, page_size, width = (
        size[n] for n in ("heads", "kv_heads", "page_size", "width")
    )
    group, factor = heads_per_key(heads, kv_heads), width**-0.5 if scale is None else scale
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
        state = RunningSoftmax([1, kv_heads, group], width)
        for start in pypto.loop(0, count, page_size):
            at = [page_table[b, start // page_size], 0, 0, 0]
            shape, valid = [1, kv_heads, page_size, width], [1, kv_heads, count - start, width]
            keys = pypto.view(k_cache, shape, at, valid_shape=valid)
            scores = pypto.matmul(query, keys, pypto.DT_FP32, b_trans=True) * factor
            state.add(scores, pypto.view(v_cache, shape, at, valid_shape=valid))
        store(pypto.reshape(state.result(), [1, heads, width]), [b, 0, 0], out)
