"""Comparison into packed bits or the cmpmask register, and selection by them."""

from __future__ import annotations

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._ascend.chips import BLOCK_BYTES, FLOATS, ITEMSIZE
from ...tracing.ir.errors import KernelTypeError
from .._record.builder import Builder, offset_term, size_term
from .._record.expr import COMPARISONS, Integer, Number, Whole, is_same
from .._record.tensor import Tensor, lanes, require_dtype, require_tensor
from .._tree import Addressing, TensorStorage
from .declare import UNSIGNED, apply, instruction, scalar_operand, since
from .vector import (
    SHORT_STRIDE,
    Mask,
    Repeats,
    apply_lanes,
    pack,
    per_block,
    per_repeat,
    repeats,
    unpack,
)

GROUP = "Compare and select"
CMPMASK_BITS = 128
_SUPPORT = {"float16": "310", "float32": "910"}


class CompareMask:
    """The core's one 128-bit comparison register, as `vcmp_*` returns it."""

    def __init__(self, t: Builder) -> None:
        self._storage: TensorStorage = t.register("cmpmask", "uint8", CMPMASK_BITS)

    def _lanes(self, *axes: tuple[Integer, Integer], is_target: bool = False) -> Addressing:
        terms = tuple((size_term(count), size_term(stride)) for count, stride in axes)
        return Addressing(self._storage, "uint8", offset_term(0), terms, is_target)

    def _operand(self, run: Repeats, dtype: str, is_target: bool = False) -> Addressing:
        block = per_block(dtype)
        axes = (run.count, 0), (run.width // block, block), (block, 1)
        return self._lanes(*axes, is_target=is_target)


def _flags(a: Array, b: Array, test: str) -> Array:
    return getattr(operator, test)(a, b).astype(np.uint8)


def _packed_flags(a: Array, b: Array, test: str, dtype: np.dtype) -> Array:
    return pack(getattr(operator, test)(a, b), dtype)


def _unpacked_flags(words: Array) -> Array:
    return unpack(words, CMPMASK_BITS).astype(np.uint8)


def _selected(flags: Array, a: Array, b: Array) -> Array:
    return jnp.where(flags.astype(bool), a, b)


def packed_bits(
    t: Builder, role: str, tensor: Tensor, run: Repeats, step: Integer | None = None, **rest: Any
) -> Addressing:
    """A bit for each lane. Each repeat's bits are `step` elements on, or follow the last's."""
    words = run.width // (8 * ITEMSIZE[require_tensor(t, role, tensor).dtype])
    step = words if step is None else step
    axes = (run.count, step), (words, 1)
    # In counter mode, the last repeat's bits may start inside a block.
    alignment = 1 if run.is_tail else BLOCK_BYTES
    if role == "sel" and is_same(step, 0):
        alignment = run.width // 8  # Mode 0 loads one repeat's bits, as into cmpmask.
    return lanes(t, role, tensor, axes, skip=run.done * step, alignment=alignment, **rest)


def _compare_all(t: Builder, test: str, dst: Tensor, repeat_times: Whole, *sources: Any) -> None:
    """A source is its role, tensor, block stride and repeat stride; or a scalar."""
    tensors = [source for source in sources if isinstance(source, tuple)]
    dtype = require_dtype(t, FLOATS, **{source[0]: source[1] for source in tensors})
    (run,) = repeats(t, dtype, per_repeat(dtype), repeat_times)
    operands = [run.operand(*source) for source in tensors]
    scalars = [scalar_operand(t, "scalar", value, dtype) for value in sources[len(tensors) :]]
    words = np.dtype(require_dtype(t, UNSIGNED, dst=dst))
    target = packed_bits(t, "dst", dst, run, is_target=True)
    apply(t, _packed_flags, target, *operands, *scalars, test=test, dtype=words)


# fmt: off
def _declare(test: str, sign: str) -> None:
    summary = f"Bit `r * P + j` of `dst` is `src0 {sign} src1` for lane `j` of repeat `r`."

    @instruction(GROUP, _SUPPORT, f"vec_cmpv_{test}", summary)
    def vec_cmpv(t: Builder, dst: Tensor, src0: Tensor, src1: Tensor, repeat_times: Whole,
                 src0_rep_stride: Whole, src1_rep_stride: Whole) -> None:
        vcmpv(t, dst, src0, src1, repeat_times, 1, 1, src0_rep_stride, src1_rep_stride)

    @instruction(GROUP, _SUPPORT, f"vcmpv_{test}", summary)
    def vcmpv(t: Builder, dst: Tensor, src0: Tensor, src1: Tensor, repeat_times: Whole,
              src0_blk_stride: Whole, src1_blk_stride: Whole, src0_rep_stride: Whole,
              src1_rep_stride: Whole) -> None:
        _compare_all(t, test, dst, repeat_times, ("src0", src0, src0_blk_stride, src0_rep_stride),
                     ("src1", src1, src1_blk_stride, src1_rep_stride))

    @instruction(GROUP, since("310P", FLOATS), f"vcmpvs_{test}",
                 summary.replace("src0", "src").replace("src1", "scalar"))
    def vcmpvs(t: Builder, dst: Tensor, src: Tensor, scalar: Number, repeat_times: Whole,
               src_blk_stride: Whole, src_rep_stride: Whole) -> None:
        _compare_all(t, test, dst, repeat_times, ("src", src, src_blk_stride, src_rep_stride),
                     scalar)

    @instruction(GROUP, _SUPPORT, f"vcmp_{test}",
                 f"Set the masked bits of cmpmask to `src0 {sign} src1`, and return it.")
    def vcmp(t: Builder, mask: Mask, src0: Tensor, src1: Tensor, src0_blk_stride: Whole,
             src1_blk_stride: Whole) -> CompareMask:
        dtype, register = require_dtype(t, FLOATS, src0=src0, src1=src1), CompareMask(t)
        (run,) = repeats(t, dtype, mask, 1)
        apply_lanes(run, _flags, register._operand(run, dtype, is_target=True),
                    run.operand("src0", src0, src0_blk_stride, 0),
                    run.operand("src1", src1, src1_blk_stride, 0), test=test)
        return register


for _test, _sign in zip(COMPARISONS, ("==", "!=", "<", "<=", ">", ">="), strict=True):
    _declare(_test, _sign)


@instruction(GROUP, _SUPPORT)
def vec_sel(t: Builder, mask: Mask, mode: int, dst: Tensor, sel: Tensor | CompareMask, src0: Tensor,
            src1: Number, repeat_times: Whole, dst_rep_stride: Whole = 0,
            src0_rep_stride: Whole = 0, src1_rep_stride: Whole = 0) -> None:
    """`src0` where the bit of `sel` is 1, else `src1`. Mode 0: every repeat uses the first `P`
    bits. Mode 1: the bits advance and `src1` is a scalar. Mode 2: the bits advance."""
    vsel(t, mask, mode, dst, sel, src0, src1, repeat_times, 1, 1, 1,
         dst_rep_stride, src0_rep_stride, src1_rep_stride)


@instruction(GROUP, _SUPPORT)
def vsel(t: Builder, mask: Mask, mode: int, dst: Tensor, sel: Tensor | CompareMask, src0: Tensor,
         src1: Number, repeat_times: Whole, dst_blk_stride: Whole, src0_blk_stride: Whole,
         src1_blk_stride: Whole, dst_rep_stride: Whole = 0, src0_rep_stride: Whole = 0,
         src1_rep_stride: Whole = 0, stride_unit: int = 0, mask_mode: str = "normal") -> None:
    """`vec_sel`, with block strides. In mode 0, `sel` is a cmpmask."""
    mode = t.fixed("mode", mode, 0, 2)
    dtype = require_dtype(t, FLOATS, dst=dst, src0=src0, **({} if mode == 1 else {"src1": src1}))
    if mode or not isinstance(sel, CompareMask):
        require_dtype(t, UNSIGNED, sel=sel)
    for run in repeats(t, dtype, mask, repeat_times, stride_unit, mask_mode):
        target = run.operand("dst", dst, dst_blk_stride, dst_rep_stride, SHORT_STRIDE, True)
        bits = (sel._operand(run, dtype) if isinstance(sel, CompareMask)
                else packed_bits(t, "sel", sel, run, None if mode else 0))
        first = run.operand("src0", src0, src0_blk_stride, src0_rep_stride, SHORT_STRIDE)
        second = (scalar_operand(t, "src1", src1, dtype) if mode == 1
                  else run.operand("src1", require_tensor(t, "src1", src1), src1_blk_stride,
                                   src1_rep_stride, SHORT_STRIDE))
        apply_lanes(run, _selected, target, bits, first, second)
# fmt: on


def _sixteen_bytes(t: Builder, role: str, tensor: Tensor) -> Addressing:
    words = CMPMASK_BITS // (8 * ITEMSIZE[require_tensor(t, role, tensor).dtype])
    return lanes(t, role, tensor, ((1, 0), (words, 1)), is_target=role == "dst", alignment=16)


@instruction(GROUP)
def mov_tensor_to_cmpmask(t: Builder, src: Tensor) -> CompareMask:
    """Copy 16 bytes into cmpmask, and return it."""
    register = CompareMask(t)
    target = register._lanes((1, 0), (CMPMASK_BITS, 1), is_target=True)
    apply(t, _unpacked_flags, target, _sixteen_bytes(t, "src", src))
    return register


@instruction(GROUP)
def mov_cmpmask_to_tensor(t: Builder, dst: Tensor, cmpmask: CompareMask) -> None:
    """Copy the 16 bytes of cmpmask."""
    if not isinstance(cmpmask, CompareMask):
        raise t.error("cmpmask must be what a vcmp instruction returned.", kind=KernelTypeError)
    target, source = _sixteen_bytes(t, "dst", dst), cmpmask._lanes((1, 0), (CMPMASK_BITS, 1))
    apply(t, pack, target, source, dtype=np.dtype(dst.dtype))
