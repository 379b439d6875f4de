"""A matrix product on the cube unit, from and to plain row-major matrices."""

from __future__ import annotations

from typing import Any

from ... import Kernel, tik
from ...tik._record.expr import Whole
from ._tiling import each_on_some_core, largest_tile, require


def matmul(m: int, k: int, n: int) -> Kernel:
    """`kernel(a, b)` gives float32 `a @ b.T`, for float16 `(m, k)` and `(n, k)` matrices."""
    t = tik.Tik()
    require(m % 16 == k % 16 == n % 16 == 0, "sizes that are multiples of 16")
    tile_m, tile_k, tile_n = largest_tile(m, 128), largest_tile(k, 256), largest_tile(n, 128)
    a = t.Tensor("float16", (m, k), name="a", scope=tik.scope_gm)
    b = t.Tensor("float16", (n, k), name="b", scope=tik.scope_gm)
    c = t.Tensor("float32", (m, n), name="c", scope=tik.scope_gm)

    def fractals(matrix: tik.Tensor, row: Whole, rows: int, step: Whole) -> Any:
        shape = (tile_k // 16, rows, 16)
        l1 = t.Tensor("float16", shape, name=f"{matrix.name}_l1", scope=tik.scope_cbuf)
        with t.for_range(0, tile_k // 16, name="k1") as k1:
            t.data_move(
                l1[k1, 0, 0], matrix[row, step * tile_k + k1 * 16], 0, rows, 1, k // 16 - 1, 0
            )
        return l1

    with each_on_some_core(t, m // tile_m) as i, t.for_range(0, n // tile_n, name="j") as j:
        shape = (tile_n // 16, tile_m, 16)
        sums = t.Tensor("float32", shape, name="sums", scope=tik.scope_cbuf_out)
        with t.for_range(0, k // tile_k, name="step", thread_num=2) as step:
            a_l1, b_l1 = (
                fractals(a, i * tile_m, tile_m, step),
                fractals(b, j * tile_n, tile_n, step),
            )
            with t.if_scope(step == 0):
                t.matmul(sums, a_l1, b_l1, tile_m, tile_k, tile_n, init_l1out=True)
            with t.else_scope():
                t.matmul(sums, a_l1, b_l1, tile_m, tile_k, tile_n, init_l1out=False)
        c_ub = t.Tensor("float32", shape, name="c_ub", scope=tik.scope_ubuf)
        t.fixpipe(c_ub, sums, tile_n // 16, tile_m * 2, 0, 0)
        with t.for_range(0, tile_n // 16, name="n1") as n1:
            t.data_move(
                c[i * tile_m, j * tile_n + n1 * 16], c_ub[n1, 0, 0], 0, tile_m, 2, 0, n // 8 - 2
            )
    return t.BuildCCE("matmul", inputs=[a, b], outputs=[c])
