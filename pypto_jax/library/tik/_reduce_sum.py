"""A sum across cores, by atomic add."""

from __future__ import annotations

from ... import Kernel, tik
from ...tik._record.expr import Whole
from ._tiling import MAX_REPEATS, ceil_div, load_row, require


def reduce_sum(length: int, tile: int = 4096) -> Kernel:
    """`kernel(x)` gives the sum of `length` float32 values, with shape `(1,)`."""
    t = tik.Tik()
    require(tile % 64 == 0 and 0 < tile <= MAX_REPEATS * 64, "1 to 255 x 64 elements in a tile")
    x = t.Tensor("float32", (length,), name="x", scope=tik.scope_gm)
    total = t.Tensor("float32", (1,), name="total", scope=tik.scope_gm, is_atomic_add=True)
    tiles, tail = divmod(length, tile)
    cores = int(tik.get_soc_spec("CORE_NUM"))
    per_core = ceil_div(tiles, cores)

    with t.for_range(0, cores, name="core", block_num=cores) as core:
        sums = t.Tensor("float32", (64,), name="sums", scope=tik.scope_ubuf)
        t.vec_dup(64, sums, 0, 1, 8)

        def add_tile(start: Whole, count: int) -> None:
            x_ub = t.Tensor("float32", (tile,), name="x_ub", scope=tik.scope_ubuf)
            load_row(t, x_ub, x, start, count)
            repeats, rest = divmod(count, 64)
            if repeats:
                t.vec_add(64, sums, x_ub, sums, repeats, 0, 8, 0)
            if rest:
                t.vec_add(rest, sums, x_ub[repeats * 64], sums, 1, 0, 8, 0)

        mine = t.Scalar("int32", name="mine")
        t.scalar_min(mine, per_core, tiles - core * per_core)
        t.scalar_max(mine, mine, 0)
        with t.for_range(0, mine, thread_num=2) as i:
            add_tile((core * per_core + i) * tile, tile)
        with t.if_scope(tik.all(tail > 0, core == cores - 1)):
            add_tile(tiles * tile, tail)

        block = t.Tensor("float32", (8,), name="block", scope=tik.scope_ubuf)
        t.vec_dup(8, block, 0, 1, 8)
        t.vcadd(64, block, sums, 1, 1, 1, 8)
        t.set_atomic_add(1)
        t.data_move(total, block, 0, 1, 1, 0, 0)
        t.set_atomic_add(0)
    return t.BuildCCE("reduce_sum", inputs=[x], outputs=[total])
