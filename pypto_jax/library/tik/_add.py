"""A multi-core, double-buffered add of any length."""

from __future__ import annotations

from ... import Kernel, tik
from ._tiling import MAX_REPEATS, ceil_div, per_block, require

ANY_SIZE = (2**31 - 1,)


def add(dtype: str = "float32", tile: int = 4096) -> Kernel:
    """`kernel(x, y, length, out=z)` adds the first `length` elements, in whole 32-byte blocks."""
    t = tik.Tik()
    block, cores = per_block(dtype), int(tik.get_soc_spec("CORE_NUM"))
    lanes = 8 * block
    require(tile % lanes == 0 and 0 < tile <= MAX_REPEATS * lanes, f"1 to 255 x {lanes} in a tile")
    x, y, z = (t.Tensor(dtype, ANY_SIZE, name=name, scope=tik.scope_gm) for name in "xyz")
    length = t.InputScalar("int32", name="length")

    def add_tile(start: tik.Expr, count: tik.Scalar | tik.Expr | int) -> None:
        x_ub = t.Tensor(dtype, (tile,), name="x_ub", scope=tik.scope_ubuf)
        y_ub = t.Tensor(dtype, (tile,), name="y_ub", scope=tik.scope_ubuf)
        burst = ceil_div(count, block)
        t.data_move(x_ub, x[start], 0, 1, burst, 0, 0)
        t.data_move(y_ub, y[start], 0, 1, burst, 0, 0)
        repeats, rest = count // lanes, count % lanes
        with t.if_scope(repeats > 0):
            t.vec_add(lanes, x_ub, x_ub, y_ub, repeats, 8, 8, 8)
        with t.if_scope(rest > 0):
            at = repeats * lanes
            t.vec_add(rest, x_ub[at], x_ub[at], y_ub[at], 1, 8, 8, 8)
        t.data_move(z[start], x_ub, 0, 1, burst, 0, 0)

    per_core = t.Scalar("int32", name="per_core", init_value=ceil_div(length, cores * tile) * tile)
    with t.for_range(0, cores, name="core", block_num=cores) as core:
        start = core * per_core
        count = t.Scalar("int32", name="count")
        t.scalar_min(count, per_core, length - start)
        t.scalar_max(count, count, 0)
        with t.for_range(0, count // tile, thread_num=2) as i:
            add_tile(start + i * tile, tile)
        with t.if_scope(count % tile > 0):
            add_tile(start + count // tile * tile, count % tile)
    return t.BuildCCE("add", inputs=[x, y], outputs=[z], flowtable=[length])
