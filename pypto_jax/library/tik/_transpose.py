"""A matrix transpose, in tiles, by scattered blocks."""

from __future__ import annotations

from ... import Kernel, tik
from ._tiling import each_on_some_core, largest_tile, require


def transpose(rows: int, columns: int) -> Kernel:
    """`kernel(x)` gives `x.T` for float16 `x`. Both sizes are multiples of 16."""
    t = tik.Tik()
    require(rows % 16 == 0 and columns % 16 == 0, "sizes that are multiples of 16")
    height, width = largest_tile(rows, 128), largest_tile(columns, 128)
    x = t.Tensor("float16", (rows, columns), name="x", scope=tik.scope_gm)
    y = t.Tensor("float16", (columns, rows), name="y", scope=tik.scope_gm)

    with (
        each_on_some_core(t, rows // height) as i,
        t.for_range(0, columns // width, name="j", thread_num=2) as j,
    ):
        x_ub = t.Tensor("float16", (height, width), name="x_ub", scope=tik.scope_ubuf)
        y_ub = t.Tensor("float16", (width, height), name="y_ub", scope=tik.scope_ubuf)
        t.data_move(
            x_ub, x[i * height, j * width], 0, height, width // 16, (columns - width) // 16, 0
        )
        # With one repeat, the strides would be added to the addresses.
        strides = (height, 1) if width > 16 else (0, 0)
        with t.for_range(0, height // 16, name="band") as band:
            targets = [y_ub[k, band * 16] for k in range(16)]
            sources = [x_ub[band * 16 + k, 0] for k in range(16)]
            t.vec_trans_scatter(False, False, targets, sources, width // 16, *strides)
        t.data_move(
            y[j * width, i * height], y_ub, 0, width, height // 16, 0, (rows - height) // 16
        )
    return t.BuildCCE("transpose", inputs=[x], outputs=[y])
