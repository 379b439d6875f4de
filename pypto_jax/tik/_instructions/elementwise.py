"""Elementwise arithmetic, in both spellings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._ascend.chips import FLOATS
from ...tracing.jaxprs.kinks import absolute, rectify
from ...tracing.replay.rounding import widen
from .._elaborate.overflow import Overflow, may_overflow, narrow
from .._record.builder import Builder
from .._record.expr import Number, Whole, round_up
from .._record.tensor import Tensor, require_dtype, require_tensor
from .declare import instruction, scalar_operand, since
from .vector import LONG_STRIDE, SHORT_STRIDE, Mask, apply_lanes, per_block, repeats

GROUP = "Elementwise arithmetic"
_F = since("310", FLOATS)
_F16_FIRST = {"float16": "310", "float32": "910"}
_BITS = since("310", ("int16", "uint16"))
_NUMBERS = _F | {"int32": "310", "int16": "310P"}
_WITH_SCALAR = _F | since("310P", ("int32", "int16"))
FILLS = since("310", (*FLOATS, "int16", "uint16", "int32", "uint32"))
_COARSE = "The chip's result is a coarse approximation; ours is exact."


@may_overflow
def rounded(
    *operands: Array, formula: Callable[..., Any], dtype: np.dtype, overflow: Overflow
) -> Array:
    """float16 is computed in float32, and rounded once."""
    return narrow(formula(*map(widen, operands)), dtype, overflow)


def identity(x: Array) -> Array:
    return x


def relu(x: Array) -> Array:
    return rectify(x)


class Operation(NamedTuple):
    """`formula` takes the sources, then the scalar, then `dst` if it `accumulates`."""

    formula: Callable[..., Any]
    result: str
    support: dict[str, str]
    has_vec_spelling: bool = True
    accumulates: bool = False
    unconfirmed: str = ""


def _reciprocal(x: Array) -> Array:
    return 1 / x


UNARY = {
    "abs": Operation(absolute, "abs(src)", _F),
    "relu": Operation(relu, "max(src, 0)", _F16_FIRST | {"int32": "310P"}),
    "exp": Operation(jnp.exp, "exp(src)", _F16_FIRST),
    "ln": Operation(jnp.log, "ln(src)", _F16_FIRST),
    "rec": Operation(_reciprocal, "1 / src", _F, unconfirmed=_COARSE),
    "rsqrt": Operation(lax.rsqrt, "1 / sqrt(src)", _F, unconfirmed=_COARSE),
    "sqrt": Operation(jnp.sqrt, "sqrt(src)", since("910", FLOATS), False),
    "not": Operation(jnp.invert, "~src", _BITS),
}
_FUSED: dict[str, Any] = {
    "support": _F,
    "has_vec_spelling": False,
    "accumulates": True,
    "unconfirmed": "The formula.",
}
BINARY = {
    "add": Operation(jnp.add, "src0 + src1", _NUMBERS),
    "sub": Operation(jnp.subtract, "src0 - src1", _NUMBERS),
    "mul": Operation(jnp.multiply, "src0 * src1", _NUMBERS),
    "max": Operation(jnp.maximum, "max(src0, src1)", _NUMBERS),
    "min": Operation(jnp.minimum, "min(src0, src1)", _NUMBERS),
    "div": Operation(jnp.divide, "src0 / src1", since("910", FLOATS), False),
    "and": Operation(jnp.bitwise_and, "src0 & src1", _BITS),
    "or": Operation(jnp.bitwise_or, "src0 | src1", _BITS),
    "mla": Operation(lambda a, b, y: a * b + y, "src0 * src1 + dst", **_FUSED),
    "madd": Operation(lambda a, b, y: a * y + b, "src0 * dst + src1", **_FUSED),
    "maddrelu": Operation(lambda a, b, y: relu(a * y + b), "max(src0 * dst + src1, 0)", **_FUSED),
}
WITH_SCALAR = {
    "adds": Operation(jnp.add, "src + scalar", _WITH_SCALAR),
    "muls": Operation(jnp.multiply, "src * scalar", _WITH_SCALAR),
    "maxs": Operation(jnp.maximum, "max(src, scalar)", since("310P", [*_NUMBERS]), False),
    "mins": Operation(jnp.minimum, "min(src, scalar)", since("310P", [*_NUMBERS]), False),
    "lrelu": Operation(
        lambda x, s: jnp.where(x > 0, x, x * s),
        "src if src > 0 else src * scalar",
        since("310P", FLOATS),
        has_vec_spelling=False,
        unconfirmed="The formula.",
    ),
    "axpy": Operation(lambda x, s, y: x * s + y, "src * scalar + dst", _F, accumulates=True),
}
_FILL = Operation(identity, "scalar", FILLS)


def _record(
    t: Builder,
    operation: Operation,
    tensors: dict[str, Any],
    scalars: Sequence[Any],
    blk_strides: Sequence[Any],
    rep_strides: Sequence[Any],
    *run: Any,
) -> None:
    """`run` is the mask and repeat_times, then stride_unit and mask_mode if given."""
    dtypes = [require_tensor(t, role, tensor).dtype for role, tensor in tensors.items()]
    if not (operation is WITH_SCALAR["axpy"] and dtypes == ["float32", "float16"]):
        require_dtype(t, [*operation.support], **tensors)
    numbers = [scalar_operand(t, "scalar", value, dtypes[-1], dtypes[0]) for value in scalars]
    most = LONG_STRIDE if len(tensors) == 2 else SHORT_STRIDE
    for each in repeats(t, dtypes[0], *run):
        dst, *sources = (
            each.operand(role, tensors[role], blk, rep, most, is_target=role == "dst")
            for role, blk, rep in zip(tensors, blk_strides, rep_strides, strict=True)
        )
        old = [dst._replace(is_target=False)] * operation.accumulates
        if operation is _FILL:
            apply_lanes(each, identity, dst, *numbers)
        else:
            fixed = {"formula": operation.formula, "dtype": np.dtype(dtypes[0])}
            apply_lanes(each, rounded, dst, *sources, *numbers, *old, **fixed)


def _declare(name: str, op: Operation, vec: Callable[..., None], v: Callable[..., None]) -> None:
    for prefix, record in [("vec_", vec)] * op.has_vec_spelling + [("v", v)]:
        instruction(GROUP, op.support, prefix + name, f"`dst = {op.result}`", op.unconfirmed)(
            record
        )


# fmt: off
def _unary(name: str, op: Operation) -> None:
    def vec(t: Builder, mask: Mask, dst: Tensor, src: Tensor, repeat_times: Whole,
            dst_rep_stride: Whole, src_rep_stride: Whole) -> None:
        v(t, mask, dst, src, repeat_times, 1, 1, dst_rep_stride, src_rep_stride)

    def v(t: Builder, mask: Mask, dst: Tensor, src: Tensor, repeat_times: Whole,
          dst_blk_stride: Whole, src_blk_stride: Whole, dst_rep_stride: Whole,
          src_rep_stride: Whole, stride_unit: int = 0, mask_mode: str = "normal") -> None:
        _record(t, op, {"dst": dst, "src": src}, (), (dst_blk_stride, src_blk_stride),
                (dst_rep_stride, src_rep_stride), mask, repeat_times, stride_unit, mask_mode)

    _declare(name, op, vec, v)


def _binary(name: str, op: Operation) -> None:
    def vec(t: Builder, mask: Mask, dst: Tensor, src0: Tensor, src1: Tensor, repeat_times: Whole,
            dst_rep_stride: Whole, src0_rep_stride: Whole, src1_rep_stride: Whole) -> None:
        v(t, mask, dst, src0, src1, repeat_times, 1, 1, 1,
          dst_rep_stride, src0_rep_stride, src1_rep_stride)

    def v(t: Builder, mask: Mask, dst: Tensor, src0: Tensor, src1: Tensor, repeat_times: Whole,
          dst_blk_stride: Whole, src0_blk_stride: Whole, src1_blk_stride: Whole,
          dst_rep_stride: Whole, src0_rep_stride: Whole, src1_rep_stride: Whole,
          stride_unit: int = 0, mask_mode: str = "normal") -> None:
        _record(t, op, {"dst": dst, "src0": src0, "src1": src1}, (),
                (dst_blk_stride, src0_blk_stride, src1_blk_stride),
                (dst_rep_stride, src0_rep_stride, src1_rep_stride),
                mask, repeat_times, stride_unit, mask_mode)

    _declare(name, op, vec, v)


def _with_scalar(name: str, op: Operation) -> None:
    def vec(t: Builder, mask: Mask, dst: Tensor, src: Tensor, scalar: Number, repeat_times: Whole,
            dst_rep_stride: Whole, src_rep_stride: Whole) -> None:
        v(t, mask, dst, src, scalar, repeat_times, 1, 1, dst_rep_stride, src_rep_stride)

    def v(t: Builder, mask: Mask, dst: Tensor, src: Tensor, scalar: Number, repeat_times: Whole,
          dst_blk_stride: Whole, src_blk_stride: Whole, dst_rep_stride: Whole,
          src_rep_stride: Whole, stride_unit: int = 0, mask_mode: str = "normal") -> None:
        _record(t, op, {"dst": dst, "src": src}, (scalar,), (dst_blk_stride, src_blk_stride),
                (dst_rep_stride, src_rep_stride), mask, repeat_times, stride_unit, mask_mode)

    _declare(name, op, vec, v)


@instruction(GROUP, FILLS)
def vec_dup(t: Builder, mask: Mask, dst: Tensor, scalar: Number, repeat_times: Whole,
            dst_rep_stride: Whole) -> None:
    """`dst = scalar`"""
    vector_dup(t, mask, dst, scalar, repeat_times, 1, dst_rep_stride)


@instruction(GROUP, FILLS, unconfirmed="The parameters' names, and the block stride of 0.")
def vector_dup(t: Builder, mask: Mask, dst: Tensor, scalar: Number, repeat_times: Whole,
               dst_blk_stride: Whole, dst_rep_stride: Whole, stride_unit: int = 0,
               mask_mode: str = "normal") -> None:
    """`dst = scalar`. A `dst_blk_stride` of 0 acts as 1."""
    stride = t.parameter("dst_blk_stride", dst_blk_stride, 0, SHORT_STRIDE)
    _record(t, _FILL, {"dst": dst}, (scalar,), (stride + (stride == 0),), (dst_rep_stride,),
            mask, repeat_times, stride_unit, mask_mode)


def _high_precision(name: str, op: Operation, work: Callable[[int, str], int] | None) -> None:
    """`work` gives the work tensor's least size, from the elements that the source spans."""
    @instruction(GROUP, op.support, f"vec_{name}_high_preci", f"`dst = {op.result}`",
                 "" if work else "The work tensor's size, which is not checked.")
    def record(t: Builder, mask: Mask, dst: Tensor, src: Tensor, work_tensor: Tensor,
               repeat_times: Whole, dst_rep_stride: Whole, src_rep_stride: Whole) -> None:
        dtype = require_dtype(t, [*op.support], dst=dst, src=src)
        (run,) = repeats(t, dtype, mask, repeat_times)
        run._replace(count=1, used=1).operand("work_tensor", work_tensor, 1, 8)
        stride = t.parameter("src_rep_stride", src_rep_stride, 0, LONG_STRIDE)
        span, size = (run.count - 1) * stride * per_block(dtype) + run.used, work_tensor.size
        if work and isinstance(span, int) and isinstance(size, int) and size < work(span, dtype):
            raise t.error(f"work_tensor has {size} elements, but needs {work(span, dtype)}.",
                          "Make it larger, and pass a part of a tensor as x[k:], not x[k].")
        _record(t, op, {"dst": dst, "src": src}, (), (1, 1), (dst_rep_stride, src_rep_stride),
                mask, repeat_times)
# fmt: on


for _family, _table in ((_unary, UNARY), (_binary, BINARY), (_with_scalar, WITH_SCALAR)):
    for _entry in _table.items():
        _family(*_entry)

_HALF = since("310", ["float16"])
_high_precision("rec", UNARY["rec"], lambda span, dtype: span * (4 if dtype == "float16" else 2))
_high_precision("rsqrt", UNARY["rsqrt"], None)
_high_precision(
    "ln", UNARY["ln"]._replace(support=_HALF), lambda span, _: 10 * int(round_up(span, 16))
)
_high_precision("expm1", Operation(jnp.expm1, "exp(src) - 1", _HALF), None)
