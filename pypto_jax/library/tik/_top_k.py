"""The largest values of each row, by sorting and merging proposals."""

from __future__ import annotations

from ... import Kernel, tik
from ._tiling import ceil_div, each_on_some_core, load_row, require, store_row

INDEX, SCORE = 0, 4


def top_k(rows: int, columns: int, k: int) -> Kernel:
    """`kernel(x)` gives the float16 values, descending, and their uint16 indices."""
    t = tik.Tik()
    require(1 <= k <= columns <= 4096, "1 <= k <= columns <= 4096")
    padded = next(size for size in (256, 1024, 4096) if size >= columns)
    x = t.Tensor("float16", (rows, columns), name="x", scope=tik.scope_gm)
    values = t.Tensor("float16", (rows, k), name="values", scope=tik.scope_gm)
    indices = t.Tensor("uint16", (rows, k), name="indices", scope=tik.scope_gm)
    numbers = t.Tensor("uint16", (padded,), name="numbers", scope=tik.scope_ubuf)
    with t.for_range(0, padded) as j:
        numbers[j].set_as(j)

    with each_on_some_core(t, rows, is_shared=k >= 16) as row:
        line = t.Tensor("float16", (padded,), name="line", scope=tik.scope_ubuf)
        src = t.Tensor("float16", (padded, 8), name="ping", scope=tik.scope_ubuf)
        dst = t.Tensor("float16", (padded, 8), name="pong", scope=tik.scope_ubuf)
        t.vec_dup(128, line, float("-inf"), padded // 128, 8)
        load_row(t, line, x, row * columns, columns)
        if columns < 16:
            overhang = [0, 2**16 - 2**columns]
            t.vec_dup(overhang, line, float("-inf"), 1, 8)
        for at in range(0, padded, 2048):
            repeats = min(padded, 2048) // 16
            t.vconcat(dst[at, 0], line[at], repeats, SCORE)
            t.vconcat(dst[at, 0], numbers[at].reinterpret_cast_to("float16"), repeats, INDEX)
            t.vrpsort16(src[at, 0], dst[at, 0], repeats)

        # Of each sorted run, only the first `k` can be among the best.
        runs, run = padded // 16, 16
        while runs > 1:
            runs, kept = runs // 4, min(run, ceil_div(k, 16) * 16)
            if kept == run:
                lists = [src[run * n, 0] for n in range(4)]
                t.vmrgsort4(dst, lists, [run] * 4, False, 15, runs)
            else:
                with t.for_range(0, runs) as j:
                    lists = [src[run * (4 * j + n), 0] for n in range(4)]
                    t.vmrgsort4(dst[4 * kept * j, 0], lists, [kept] * 4, False, 15, 1)
            src, dst, run = dst, src, 4 * kept

        for out, field in ((values, SCORE), (indices, INDEX)):
            for at in range(0, k, 2048):
                t.vextract(line[at], src[at, 0], ceil_div(min(k - at, 2048), 16), field)
            store_row(t, out, row * k, line.reinterpret_cast_to(out.dtype), k)
    return t.BuildCCE("top_k", inputs=[x], outputs=[values, indices])
