"""Linear layers and a transformer block's fused kernels, written plainly as for the chip."""

from __future__ import annotations

from typing import Annotated, Any

import pypto_jax as pypto
from pypto_jax import DT_BF16, DT_FP32, Tensor

Tokens = Annotated[Tensor, [pypto.DYNAMIC, ...]]
EPSILON = 1e-6
_ROWS, _DEPTH, _COLUMNS = 16, 256, 256


def _set_tiles() -> None:
    pypto.set_cube_tile_shapes([_ROWS, _ROWS], [64, _DEPTH], [128, 128])
    pypto.set_vec_tile_shapes(_ROWS, _COLUMNS)


@pypto.jit
def whole(x: Tensor, weight: Tensor, out: Tensor, b_trans: bool) -> None:
    """One product of fixed sizes."""
    _set_tiles()
    out[:] = pypto.matmul(x, weight, out.dtype, b_trans=b_trans)


@pypto.jit
def tiled(x: Tokens, weight: Tensor, out: Tokens, b_trans: bool, rows: int) -> None:
    """The same, in loops along all three axes, for any number of tokens."""
    _set_tiles()
    dtype = pypto.DT_INT32 if x.dtype == pypto.DT_INT8 else DT_FP32
    for row in pypto.loop(0, x.shape[0], rows):
        for column in pypto.loop(0, out.shape[1], _COLUMNS):
            total = pypto.zeros(rows, _COLUMNS, dtype=dtype)
            for k in pypto.loop(0, x.shape[1], _DEPTH):
                left = pypto.view(x, [rows, _DEPTH], [row, k])
                if b_trans:
                    right = pypto.view(weight, [_COLUMNS, _DEPTH], [column, k])
                else:
                    right = pypto.view(weight, [_DEPTH, _COLUMNS], [k, column])
                total[:] = total + pypto.matmul(left, right, dtype, b_trans=b_trans)
            pypto.assemble(pypto.cast(total, out.dtype), [row, column], out)


def _project(x: Tensor, weight: Tensor, scale: Tensor, column: Any) -> Tensor:
    """Some columns of `x @ weight.T`. An INT8 weight has a scale for each of its rows."""
    tile = pypto.view(weight, [_COLUMNS, weight.shape[1]], [column, 0])
    if weight.dtype == pypto.DT_INT8:
        scaled = pypto.cast(tile, DT_FP32) * pypto.view(scale, [_COLUMNS, 1], [column, 0])
        tile = pypto.cast(scaled, DT_BF16)
    return pypto.matmul(x, tile, DT_FP32, b_trans=True)


def _normed(x: Tensor, gain: Tensor, row: Any) -> Tensor:
    tile = pypto.cast(pypto.view(x, [_ROWS, x.shape[1]], [row, 0]), DT_FP32)
    mean = pypto.sum(tile * tile, -1, keepdim=True) / x.shape[1]
    return pypto.cast(tile * pypto.rsqrt(mean + EPSILON) * pypto.cast(gain, DT_FP32), DT_BF16)


@pypto.jit
def norm_and_project(x: Tokens, gain: Tensor, weight: Tensor, scale: Tensor, out: Tokens) -> None:
    _set_tiles()
    for row in pypto.loop(0, x.shape[0], _ROWS):
        normed = _normed(x, gain, row)
        for column in pypto.loop(0, out.shape[1], _COLUMNS):
            result = _project(normed, weight, scale, column)
            pypto.assemble(pypto.cast(result, DT_BF16), [row, column], out)


@pypto.jit
def project_and_add(x: Tokens, skip: Tokens, weight: Tensor, scale: Tensor, out: Tokens) -> None:
    _set_tiles()
    for row in pypto.loop(0, x.shape[0], _ROWS):
        for column in pypto.loop(0, out.shape[1], _COLUMNS):
            tile = pypto.view(x, [_ROWS, x.shape[1]], [row, 0])
            old = pypto.cast(pypto.view(skip, [_ROWS, _COLUMNS], [row, column]), DT_FP32)
            result = _project(tile, weight, scale, column) + old
            pypto.assemble(pypto.cast(result, DT_BF16), [row, column], out)


@pypto.jit
def gated_mlp(
    x: Tokens,
    gain: Tensor,
    gate: Tensor,
    gate_scale: Tensor,
    up: Tensor,
    up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    out: Tokens,
) -> None:
    _set_tiles()
    for row in pypto.loop(0, x.shape[0], _ROWS):
        normed, hidden = _normed(x, gain, row), pypto.tensor([_ROWS, up.shape[0]], DT_BF16)
        for column in pypto.loop(0, up.shape[0], _COLUMNS):
            gates = _project(normed, gate, gate_scale, column)
            values = gates * pypto.sigmoid(gates) * _project(normed, up, up_scale, column)
            pypto.assemble(pypto.cast(values, DT_BF16), [0, column], hidden)
        for column in pypto.loop(0, out.shape[1], _COLUMNS):
            result = _project(hidden, down, down_scale, column)
            pypto.assemble(pypto.cast(result, DT_BF16), [row, column], out)
