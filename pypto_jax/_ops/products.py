"""Matrix products.

They accumulate in FP32, or INT32 for integers, and convert once at the end. FP32 inputs keep
their full precision on every platform.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang.access import Tile, wrap
from .._lang.enums import CastMode, DataType, ReLuType, TransMode, data_type
from .._lang.tensor import MAX_RANK, Tensor
from ..tracing.ir import scalars
from ..tracing.ir.program import Operand
from ..tracing.ir.shapes import cdiv
from ..tracing.jaxprs.dtypes import is_float
from ..tracing.jaxprs.kinks import rectify
from ..tracing.replay.rounding import bits_of, convert, keep_mantissa, widen
from .casting import ROUNDINGS
from .checks import (
    floats_of,
    is_int,
    member_of,
    name_of,
    numbers_of,
    require,
    require_rank,
    require_shape,
    require_type,
    same_dtype,
    scalar_of,
    tile_of,
)
from .declare import BF16, FLOATS, FP4, FP8, FP16, I8, Unit, compute, op
from .extents import limited
from .layout import transpose
from .pointwise import FLOAT32, INT32, broadcast, lanewise

_TF32_BITS = 10
_EXTRAS = ("bias_tensor", "relu_type", "scale", "scale_tensor", "trans_mode")


def extras_of(extend_params: Mapping[str, Any] | None) -> dict[str, Any]:
    """The entries of `extend_params` that are set."""
    given = {} if extend_params is None else extend_params
    require_type(isinstance(given, Mapping), "`extend_params` must be a dict.", "Pass a dict.")
    for key in given:
        require(
            key in _EXTRAS,
            f"`extend_params` has an unknown key, {key!r}.",
            f"Use {', '.join(_EXTRAS)}.",
        )
    return {key: value for key, value in given.items() if value is not None}


def _dot(a: jax.Array, b: jax.Array, depths: tuple[int, int], rounding: TransMode) -> jax.Array:
    if a.dtype.itemsize == 1 and is_float(a.dtype):
        a, b = widen(a), widen(b)
    if rounding != TransMode.CAST_NONE:
        a, b = (keep_mantissa(x, _TF32_BITS, ROUNDINGS[CastMode[rounding.name]]) for x in (a, b))
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    axes = tuple(range(len(batch)))
    total = a.dtype if a.dtype.itemsize >= 4 else FLOAT32 if is_float(a.dtype) else INT32
    precision = lax.Precision.HIGHEST if a.dtype.itemsize >= 4 else None
    return lax.dot_general(a, b, ((depths[:1], depths[1:]), (axes, axes)), precision, total)


def _contract(
    a: Tile, b: Tile, a_trans: bool, b_trans: bool, rounding: TransMode = TransMode.CAST_NONE
) -> Tile:
    """The accumulator of a product, over the depth that is valid on both sides."""
    rank = len(a.shape)
    require(
        2 <= rank == len(b.shape),
        f"Shapes {list(a.shape)} and {list(b.shape)} must have the same rank, 2 or more.",
        "Give the shorter one leading axes of size 1 with pypto.unsqueeze.",
    )
    m, k_a = (rank - 1, rank - 2) if a_trans else (rank - 2, rank - 1)
    k_b, n = (rank - 1, rank - 2) if b_trans else (rank - 2, rank - 1)
    require(
        a.shape[k_a] == b.shape[k_b],
        f"Shapes {list(a.shape)} and {list(b.shape)} differ in K: {a.shape[k_a]} against "
        f"{b.shape[k_b]}.",
        "Check the shapes, `a_trans` and `b_trans`.",
    )
    _, batch = broadcast((a.shape[:-2], a.valid[:-2]), (b.shape[:-2], b.valid[:-2]))
    depth = scalars.minimum(a.valid[k_a], b.valid[k_b])
    left = limited(a, k_a, depth).padded_with(0, [k_a])
    right = limited(b, k_b, depth).padded_with(0, [k_b])
    value = compute(_dot, left, right, depths=(k_a, k_b), rounding=rounding)
    return Tile(value, (*batch, a.valid[m], b.valid[n]))


def _hardware_scale(scale: jax.Array) -> jax.Array:
    """The chip keeps 10 mantissa bits of a scale. Tensors hold its bits in their low word."""
    bits = bits_of(scale) if is_float(scale.dtype) else scale.astype(jnp.uint32)
    lost = 23 - _TF32_BITS
    return lax.bitcast_convert_type(bits >> lost << lost, FLOAT32)


def _epilogue(
    x: jax.Array, *extras: jax.Array, has_bias: bool, relu: bool, dtype: np.dtype
) -> jax.Array:
    if has_bias:
        x = x + extras[0].astype(x.dtype)
    if relu:
        x = rectify(x)
    for scale in extras[has_bias:]:
        x = x.astype(FLOAT32) * _hardware_scale(scale)
    return convert(x, dtype)


def finish(total: Tile, bias: Tile | None, relu: bool, dtype: np.dtype, *scales: Any) -> Tensor:
    """Add the bias, apply ReLU, scale, and convert."""
    if bias is None and not relu and not scales and dtype == total.dtype:
        return wrap(*total)
    if bias is not None:
        require_type(
            is_float(bias.dtype) == is_float(total.dtype),
            f"A {name_of(bias.dtype)} bias cannot be added to a {name_of(total.dtype)} sum.",
        )
    operands = [total, *([] if bias is None else [bias]), *scales]
    return lanewise(_epilogue, *operands, has_bias=bias is not None, relu=relu, dtype=dtype)


def _finish_product(total: Tile, extras: dict[str, Any], dtype: np.dtype) -> Tensor:
    row = (1, total.shape[-1])
    rows = row, (*total.shape[:-2], *row), (1,) * (len(total.shape) - 2) + row
    bias = None
    scales: list[Tile | Operand] = []
    if "bias_tensor" in extras:
        bias = numbers_of(extras["bias_tensor"], "bias_tensor")
        require_shape(bias.shape, "bias_tensor", *rows)
    if "scale" in extras:
        scales.append(scalar_of(extras["scale"], FLOAT32, "scale"))
    if "scale_tensor" in extras:
        columns = tile_of(extras["scale_tensor"], "scale_tensor")
        require_shape(columns.shape, "scale_tensor", *rows)
        require_type(
            is_int(columns.dtype) and columns.dtype.itemsize == 8,
            f"`scale_tensor` must be DT_UINT64 or DT_INT64, not {name_of(columns.dtype)}.",
            "Put each scale's FP32 bits in the low word of a 64-bit integer.",
        )
        scales.append(columns)
    relu = member_of(ReLuType, extras.get("relu_type", ReLuType.NO_RELU), "relu_type")
    return finish(total, bias, relu == ReLuType.RELU, dtype, *scales)


def _is_tiny_float(tile: Tile) -> bool:
    return is_float(tile.dtype) and tile.dtype.itemsize == 1


@op(FLOATS + I8 + FP8, method=True, unit=Unit.CUBE)
def matmul(
    input: Tensor,
    mat2: Tensor,
    out_dtype: DataType | None = None,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: dict[str, Any] | None = None,
) -> Tensor:
    """`input @ mat2` in `out_dtype`: by default the inputs' dtype, or INT32 for INT8.

    Batch axes broadcast, and the sum runs over the K that is valid on both sides. `a @ b` gives
    the dtype of `a`. `extend_params` applies, in this order: `trans_mode` (round FP32 inputs to
    TF32), `bias_tensor` (`[1, N]`), `relu_type`, and `scale` or `scale_tensor` (`[1, N]`, FP32
    bits in 64-bit integers), cut to 10 mantissa bits. An integer result rounds and saturates.
    """
    a, b, extras = numbers_of(input), numbers_of(mat2, "mat2"), extras_of(extend_params)
    if not (_is_tiny_float(a) and _is_tiny_float(b)):
        same_dtype(input=a.dtype, mat2=b.dtype)
    rounding = member_of(TransMode, extras.get("trans_mode", TransMode.CAST_NONE), "trans_mode")
    require_type(
        rounding == TransMode.CAST_NONE or a.dtype == FLOAT32,
        f"`trans_mode` needs DT_FP32 inputs, not {name_of(a.dtype)}.",
        "Leave it out.",
    )
    total = _contract(a, b, a_trans, b_trans, rounding)
    default = a.dtype if is_float(a.dtype) else total.dtype
    dtype = default if out_dtype is None else data_type(out_dtype, "out_dtype").dtype
    return _finish_product(total, extras, dtype)


def _matmul_operator(self: Tensor, other: Tensor) -> Tensor:
    return matmul(self, other, self.dtype)


Tensor.__matmul__ = _matmul_operator  # type: ignore[method-assign]


@op(FP16 + BF16, experimental=True, unit=Unit.CUBE)
def transposed_batchmatmul(tensor_a: Tensor, tensor_b: Tensor, out_dtype: DataType) -> Tensor:
    """`[M, B, K]` times `[B, K, N]`, giving `[M, B, N]`."""
    require_rank(tile_of(tensor_a, "tensor_a").shape, "tensor_a", 3)
    require_rank(tile_of(tensor_b, "tensor_b").shape, "tensor_b", 3)
    return transpose(matmul(transpose(tensor_a, 0, 1), tensor_b, out_dtype), 0, 1)


MX_RUN = 32  # Consecutive elements that share a scale.


def _apply_scales(x: jax.Array, scale: jax.Array, groups_first: bool, depth_last: bool) -> Any:
    by_row = jnp.swapaxes(widen(scale), 0, 1) if groups_first else widen(scale)
    factors = jnp.repeat(by_row.reshape(len(by_row), -1), MX_RUN, axis=1)
    factors = factors[:, : x.shape[-1]] if depth_last else factors[:, : x.shape[-2]].T
    return widen(x) * factors


def _scaled(mat: Tensor, scale: Tensor, side: str, depth_last: bool, groups_first: bool) -> Tile:
    tile, scales = floats_of(mat, f"mat_{side}"), tile_of(scale, f"scale_{side}")
    require_rank(tile.shape, f"mat_{side}", 2, MAX_RANK)
    require_type(
        scales.dtype == jnp.float8_e8m0fnu,
        f"`scale_{side}` must be DT_FP8E8M0, not {name_of(scales.dtype)}.",
        "Read its bytes with pypto.view(scale, dtype=pypto.DT_FP8E8M0).",
    )
    across, depth = (-2, -1) if depth_last else (-1, -2)
    sizes = tile.shape[across], cdiv(tile.shape[depth], 2 * MX_RUN)
    require_shape(scales.shape, f"scale_{side}", (*(sizes[::-1] if groups_first else sizes), 2))
    layout = {"groups_first": bool(groups_first), "depth_last": bool(depth_last)}
    return Tile(compute(_apply_scales, tile.value, scales.value, **layout), tile.valid)


@op(FP8 + FP4, unit=Unit.CUBE)
def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    out_dtype: DataType,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    scale_a_trans: bool = False,
    scale_b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: dict[str, Any] | None = None,
) -> Tensor:
    """The product of FP8 or FP4 matrices with one E8M0 scale for each 32 elements of K.

    With `G = ceil(K / 64)`, `scale_a` is `[M, G, 2]` and `scale_b` is `[G, N, 2]`; a scale's
    `_trans` flag swaps its first two axes. `extend_params` is as for `matmul`.
    """
    a = _scaled(mat_a, scale_a, "a", depth_last=not a_trans, groups_first=scale_a_trans)
    b = _scaled(mat_b, scale_b, "b", depth_last=b_trans, groups_first=not scale_b_trans)
    dtype = data_type(out_dtype, "out_dtype").dtype
    return _finish_product(_contract(a, b, a_trans, b_trans), extras_of(extend_params), dtype)
