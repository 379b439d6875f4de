"""Matrix products, tiled along all three axes."""

from __future__ import annotations

from typing import Any

import pypto_jax as pypto
from pypto_jax import Tensor

from ._tiles import (
    Free0,
    fitted,
    has_no_work,
    load,
    match_shapes,
    require_dtype,
    set_product_tiles,
    store,
)


def _tile_of_product(
    a: Tensor, b: Tensor, at: list[Any], tile: list[int], dtype: pypto.DataType, b_trans: bool
) -> Tensor:
    """The `[m, n]` tile of `a @ b` at `at`, summed over K in `dtype`."""
    (row, column), (m, k, n) = at, tile
    set_product_tiles(m, k, n, a.dtype)
    pypto.set_vec_tile_shapes(m, n)
    total = pypto.zeros(m, n, dtype=dtype)
    for depth in pypto.loop(0, a.shape[1], k):
        left = pypto.view(a, [m, k], [row, depth])
        if b_trans:
            right = pypto.view(b, [n, k], [column, depth])
        else:
            right = pypto.view(b, [k, n], [depth, column])
        total[:] = total + pypto.matmul(left, right, dtype, b_trans=b_trans)
    return total


@pypto.jit
def matmul(
    a: Free0,
    b: Tensor,
    out: Free0,
    bias: Tensor | None = None,
    b_trans: bool = False,
    tile_m: int = 128,
    tile_k: int = 256,
    tile_n: int = 128,
) -> None:
    """`a @ b + bias` for `[m, k]`, `[k, n]` and `[n]`. With `b_trans`, `b` is `[n, k]`."""
    size = match_shapes(
        a=(a, "m k"), b=(b, "n k" if b_trans else "k n"), bias=(bias, "n"), out=(out, "m n")
    )
    if has_no_work(size["m"] * size["n"], out):
        return
    tile = [fitted(tile_m, size["m"]), min(tile_k, size["k"]), min(tile_n, size["n"])]
    biases = None if bias is None else pypto.unsqueeze(bias, 0)
    for row in pypto.loop(0, size["m"], tile[0], parallel=True):
        for column in pypto.loop(0, size["n"], tile[2], parallel=True):
            total = _tile_of_product(a, b, [row, column], tile, pypto.DT_FP32, b_trans)
            if biases is not None:
                total = total + load(biases, [1, tile[2]], [0, column])
            store(total, [row, column], out)


@pypto.jit
def quantised_matmul(
    a: Free0,
    a_scale: Free0,
    b: Tensor,
    b_scale: Tensor,
    out: Free0,
    tile_m: int = 128,
    tile_k: int = 256,
    tile_n: int = 128,
) -> None:
    """The product of INT8 `[m, k]` and `[k, n]`, with a scale for each row and each column.

    The sum is exact in INT32; `a_scale` is `[m]` and `b_scale` is `[n]`.
    """
    size = match_shapes(
        a=(a, "m k"), a_scale=(a_scale, "m"), b=(b, "k n"), b_scale=(b_scale, "n"), out=(out, "m n")
    )
    if has_no_work(size["m"] * size["n"], out):
        return
    if not a.dtype == b.dtype == pypto.DT_INT8:
        raise pypto.KernelError("`a` and `b` must be DT_INT8.", "For floats, use `matmul`.")
    tile = [fitted(tile_m, size["m"]), min(tile_k, size["k"]), min(tile_n, size["n"])]
    row_scales, column_scales = pypto.unsqueeze(a_scale, 1), pypto.unsqueeze(b_scale, 0)
    for row in pypto.loop(0, size["m"], tile[0], parallel=True):
        for column in pypto.loop(0, size["n"], tile[2], parallel=True):
            total = _tile_of_product(a, b, [row, column], tile, pypto.DT_INT32, b_trans=False)
            scaled = pypto.cast(total, pypto.DT_FP32) * load(row_scales, [tile[0], 1], [row, 0])
            store(scaled * load(column_scales, [1, tile[2]], [0, column]), [row, column], out)


@pypto.jit
def grouped_matmul(
    a: Free0,
    b: Tensor,
    counts: Tensor,
    out: Free0,
    b_trans: bool = False,
    tile_m: int = 64,
    tile_k: int = 256,
    tile_n: int = 128,
) -> None:
    """The first `counts[0]` rows of `a` times `b[0]`, the next `counts[1]` times `b[1]`, and so on.

    `a` is `[m, k]`, sorted by expert, and `counts` is INT32 `[experts]`. `b` is `[experts, k, n]`,
    or with `b_trans` `[experts, n, k]`; an expert with no rows is not read. Rows of `out` past the
    last group are not written.
    """
    size = match_shapes(
        a=(a, "m k"),
        b=(b, "experts n k" if b_trans else "experts k n"),
        counts=(counts, "experts"),
        out=(out, "m n"),
    )
    require_dtype(pypto.DT_INT32, counts=counts)
    if has_no_work(size["m"] * size["n"] * size["experts"], out):
        return
    m, k, n = fitted(tile_m, size["m"]), min(tile_k, size["k"]), min(tile_n, size["n"])
    experts = size["experts"]
    pypto.set_vec_tile_shapes(experts)
    sizes = pypto.clip(counts, 0, size["m"])
    pypto.set_vec_tile_shapes(experts, experts)
    # `cumsum` would give INT64, which no GPU or TPU kernel computes in.
    earlier = pypto.tril(pypto.expand_clone(pypto.unsqueeze(sizes, 0), [experts, experts]))
    ends = pypto.sum(earlier, -1)
    set_product_tiles(m, k, n, a.dtype)
    pypto.set_vec_tile_shapes(m, n)
    for column in pypto.loop(0, size["n"], n, parallel=True):
        for expert in pypto.loop(experts):
            first = pypto.max(ends[expert] - sizes[expert], 0)
            end = pypto.min(ends[expert], size["m"])
            for row in pypto.loop(first, end, m):
                rows, total = pypto.min(end - row, m), pypto.zeros(m, n)
                for depth in pypto.loop(0, size["k"], k):
                    left = pypto.view(a, [m, k], [row, depth], [rows, size["k"] - depth])
                    shape, at = ([n, k], [column, depth]) if b_trans else ([k, n], [depth, column])
                    right = pypto.reshape(pypto.view(b, [1, *shape], [expert, *at]), shape)
                    total[:] = total + pypto.matmul(left, right, pypto.DT_FP32, b_trans=b_trans)
                store(
                    pypto.view(total, [m, n], [0, 0], [rows, size["n"] - column]),
                    [row, column],
                    out,
                )
