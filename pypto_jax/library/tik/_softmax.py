"""Softmax along the last axis, a row at a time."""

from __future__ import annotations

from ... import Kernel, tik
from ._tiling import (
    MAX_REPEATS,
    ceil_div,
    each_on_some_core,
    load_row,
    per_block,
    require,
    store_row,
)


def softmax(rows: int, columns: int, dtype: str = "float32") -> Kernel:
    """`kernel(x)` for `x` of shape `(rows, columns)`. float16 is computed in float32."""
    t = tik.Tik()
    block, repeats = per_block(dtype), ceil_div(columns, 64)
    require(repeats <= MAX_REPEATS, f"at most {MAX_REPEATS * 64} columns")
    x, y = (t.Tensor(dtype, (rows, columns), name=name, scope=tik.scope_gm) for name in "xy")

    with each_on_some_core(t, rows, is_shared=columns >= block) as row:
        values = staged = t.Tensor("float32", (repeats * 64,), name="values", scope=tik.scope_ubuf)
        work = t.Tensor("float32", (repeats * 2,), name="work", scope=tik.scope_ubuf)
        result = t.Tensor("float32", (8,), name="result", scope=tik.scope_ubuf)
        number = t.Scalar("float32", name="number")
        if dtype == "float16":
            staged = t.Tensor(dtype, (repeats * 64,), name="staged", scope=tik.scope_ubuf)
        load_row(t, staged, x, row * columns, columns)
        if dtype == "float16":
            t.vec_conv(64, "none", values, staged, repeats, 8, 4)
        if columns % 64:
            padding = [0, 2**64 - 2 ** (columns % 64)]
            t.vec_dup(padding, values[columns // 64 * 64], float("-inf"), 1, 8)

        t.vec_reduce_max(64, result, values, work, repeats, 8)
        number.set_as(result[0])
        t.vec_adds(64, values, values, -number, repeats, 8, 8)
        t.vec_exp(64, values, values, repeats, 8, 8)
        t.vec_reduce_add(64, result, values, work, repeats, 8)
        number.set_as(result[0])
        t.vec_muls(64, values, values, 1.0 / number, repeats, 8, 8)

        if dtype == "float16":
            t.vec_conv(64, "none", staged, values, repeats, 4, 8)
        store_row(t, y, row * columns, staged, columns)
    return t.BuildCCE("softmax", inputs=[x], outputs=[y])
