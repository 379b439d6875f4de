"""Rows of a table, by index."""

from __future__ import annotations

from ... import Kernel, tik
from ._tiling import ceil_div, each_on_some_core, load_row, per_block, store_row

INDICES_AT_ONCE = 256


def gather(rows: int, width: int, count: int, dtype: str = "float32") -> Kernel:
    """`kernel(table, indices)` gives `table[indices]`, for `count` int32 indices."""
    t = tik.Tik()
    block = per_block(dtype)
    table = t.Tensor(dtype, (rows, width), name="table", scope=tik.scope_gm)
    indices = t.Tensor("int32", (count,), name="indices", scope=tik.scope_gm)
    y = t.Tensor(dtype, (count, width), name="y", scope=tik.scope_gm)

    with each_on_some_core(t, ceil_div(count, INDICES_AT_ONCE), is_shared=width >= block) as part:
        first = part * INDICES_AT_ONCE
        now = t.Scalar("int32", name="now")
        t.scalar_min(now, INDICES_AT_ONCE, count - first)
        indices_ub = t.Tensor("int32", (INDICES_AT_ONCE,), name="indices_ub", scope=tik.scope_ubuf)
        if count >= INDICES_AT_ONCE:
            with t.if_scope(now == INDICES_AT_ONCE):
                load_row(t, indices_ub, indices, first, INDICES_AT_ONCE)
        if rest := count % INDICES_AT_ONCE:
            with t.if_scope(now == rest):
                load_row(t, indices_ub, indices, count - rest, rest)
        with t.for_range(0, now, thread_num=2) as i:
            row_ub = t.Tensor(dtype, (width,), name="row_ub", scope=tik.scope_ubuf)
            row = t.Scalar("int32", name="row", init_value=indices_ub[i])
            load_row(t, row_ub, table, row * width, width)
            store_row(t, y, (first + i) * width, row_ub, width)
    return t.BuildCCE("gather", inputs=[table, indices], outputs=[y])
