"""Conversion between dtypes, with each rounding mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._ascend.chips import ITEMSIZE, Chip
from ...tracing.ir.errors import KernelTypeError
from ...tracing.replay import rounding
from ...tracing.replay.rounding import Rounding
from .._elaborate.overflow import HALF_MAX, Overflow, may_overflow
from .._record.builder import Builder
from .._record.expr import Number, Whole
from .._record.tensor import Tensor, require_dtype, require_tensor
from .._tree import Typed
from .declare import instruction, scalar_operand, since
from .vector import Mask, apply_lanes, repeats

GROUP = "Conversion"
MODES = {
    "": "none",
    "none": "none",
    "round": "round",
    "floor": "floor",
    "ceil": "ceil",
    "ceiling": "ceil",
    "away-zero": "away-zero",
    "to-zero": "to-zero",
    "odd": "odd",
}
_ROUNDINGS = {
    "none": Rounding.NEAREST_EVEN,
    "round": Rounding.NEAREST_EVEN,
    "floor": Rounding.FLOOR,
    "ceil": Rounding.CEIL,
    "away-zero": Rounding.NEAREST_AWAY,
    "to-zero": Rounding.TRUNCATE,
    "odd": Rounding.ODD,
    # Only scalar_conv has these two.
    "up": Rounding.AWAY,
    "half-odd": Rounding.NEAREST_ODD,
}
_DIRECTED = ("floor", "ceil", "away-zero", "to-zero")
_FIVE = ("round", *_DIRECTED)
_EXACT = {"none": "310"}
_TO_BYTE = _EXACT | since("910", _DIRECTED)
# For each source and destination: its modes, and the first chip generation with each.
CONVERSIONS = {
    ("float16", "float32"): _EXACT,
    ("int8", "float16"): _EXACT,
    ("uint8", "float16"): _EXACT,
    ("float32", "float16"): since("310B", _FIVE) | _EXACT | {"odd": "910"},
    ("float16", "int8"): since("310B", ["round"]) | _TO_BYTE,
    ("float16", "uint8"): since("310B", ["round"]) | _TO_BYTE,
    ("float16", "int32"): since("910", _FIVE) | since("310", _FIVE[:3]),
    ("int32", "float16"): _EXACT,
    ("float32", "int32"): since("910", _FIVE),
    ("int32", "float32"): since("310B", _FIVE) | {"none": "910"},
    ("float16", "int16"): since("310B", _FIVE) | {"round": "310P"},
    ("int16", "float16"): since("310B", _FIVE) | {"none": "310P"},
    ("float32", "float32"): since("310B", _FIVE),
    ("float32", "int16"): since("310B", _FIVE),
    ("float32", "int64"): since("310B", _FIVE),
    ("int16", "float32"): since("310B", ["none"]),
    ("int64", "float32"): since("310B", ("none", *_FIVE)),
    ("int32", "int16"): since("310B", ["none"]),
    ("int16", "int32"): since("310B", ["none"]),
    ("int32", "int64"): since("310B", ["none"]),
    ("int64", "int32"): since("310B", ["none"]),
}


@may_overflow
def convert(x: Array, mode: str, dtype: np.dtype, overflow: Overflow = "ieee") -> Array:
    """`x` in `dtype`, rounded by `mode` and saturated."""
    how = _ROUNDINGS[mode]
    if x.dtype == dtype and dtype.kind == "f":
        return rounding.TO_WHOLE[how](x)
    if dtype != np.float16:
        return rounding.convert(x, dtype, how)
    x = rounding.convert(x, np.dtype(np.float32), how)
    if overflow == "reveal":
        return x.astype(dtype)
    x = jnp.clip(jnp.where(x == x, x, 0) if overflow == "saturate" else x, -HALF_MAX, HALF_MAX)
    return rounding.convert(x, dtype, how)


@may_overflow
def dequantised(x: Array, scale: Array, overflow: Overflow) -> Array:
    product = x.astype(np.float32) * scale.astype(np.float32)
    return convert(product, "none", np.dtype(np.float16), overflow)


def checked_mode(t: Builder, round_mode: str, source: str, target: str) -> str:
    mode = MODES[t.choice("round_mode", round_mode, [*MODES])]
    if (source, target) not in CONVERSIONS:
        targets = [b for a, b in CONVERSIONS if a == source]
        fix = f"{source} converts to {', '.join(targets)}." if targets else ""
        raise t.error(f"there is no conversion from {source} to {target}.", fix, KernelTypeError)
    modes = CONVERSIONS[source, target]
    if mode not in modes:
        raise t.error(
            f"{source} to {target} has no rounding mode {round_mode!r}.", f"Use one of {[*modes]}."
        )
    t.note_use((source, target), mode)
    return mode


def has_conversion(chip: Chip, pair: tuple[str, ...], mode: str) -> bool:
    first = CONVERSIONS.get((pair[0], pair[1]), {}).get(mode)
    return first is not None and chip.has(first) and (chip.has_float32 or "float32" not in pair)


def conversion(
    t: Builder, round_mode: str, dst: Tensor, src: Tensor, deqscale: Number | None
) -> tuple[Callable[..., Any], list[Typed], dict[str, Any]]:
    """The function that converts, its further operands, and its options."""
    pair = require_tensor(t, "src", src).dtype, require_tensor(t, "dst", dst).dtype
    mode = checked_mode(t, round_mode, *pair)
    if (deqscale is not None) != (pair == ("int32", "float16")):
        raise t.error(
            "deqscale goes with int32 to float16, and with no other conversion.",
            "For the plain value, pass deqscale=1.0.",
            KernelTypeError,
        )
    if deqscale is None:
        return convert, [], {"mode": mode, "dtype": np.dtype(dst.dtype)}
    return dequantised, [scalar_operand(t, "deqscale", deqscale, "float32", "float16")], {}


def _record(
    t: Builder,
    function: Callable[..., Array],
    dst: Tensor,
    src: Tensor,
    strides: Sequence[Whole],
    run: tuple[Any, ...],
    *rest: Any,
    **fixed: Any,
) -> None:
    dst_blk, src_blk, dst_rep, src_rep = strides
    for each in repeats(t, max(dst.dtype, src.dtype, key=ITEMSIZE.__getitem__), *run):
        target = each.operand("dst", dst, dst_blk, dst_rep, is_target=True)
        source = each.operand("src", src, src_blk, src_rep)
        apply_lanes(each, function, target, source, *rest, **fixed)


SOURCES = [*dict.fromkeys(source for source, _ in CONVERSIONS)]
_UNCONFIRMED = (
    'Conversions to integers saturate, `"none"` rounds half to even, and `ldst_high_half` '
    "matters only for int16 to 8 bits, which is not implemented."
)


# fmt: off
@instruction(GROUP, SOURCES, unconfirmed=_UNCONFIRMED)
def vec_conv(t: Builder, mask: Mask, round_mode: str, dst: Tensor, src: Tensor, repeat_times: Whole,
             dst_rep_stride: Whole, src_rep_stride: Whole, deqscale: Number | None = None,
             ldst_high_half: bool = False) -> None:
    """Convert `src` to the dtype of `dst`. The wider dtype sets the lanes of a repeat. int32 to
    float16 gives `src * deqscale`."""
    vconv(t, mask, round_mode, dst, src, repeat_times, 1, 1, dst_rep_stride, src_rep_stride,
          deqscale, ldst_high_half)


@instruction(GROUP, SOURCES, unconfirmed=_UNCONFIRMED)
def vconv(t: Builder, mask: Mask, round_mode: str, dst: Tensor, src: Tensor, repeat_times: Whole,
          dst_blk_stride: Whole, src_blk_stride: Whole, dst_rep_stride: Whole,
          src_rep_stride: Whole, deqscale: Number | None = None, ldst_high_half: bool = False,
          stride_unit: int = 0, mask_mode: str = "normal") -> None:
    """`vec_conv`, with block strides."""
    function, scale, fixed = conversion(t, round_mode, dst, src, deqscale)
    strides = dst_blk_stride, src_blk_stride, dst_rep_stride, src_rep_stride
    run = mask, repeat_times, stride_unit, mask_mode
    _record(t, function, dst, src, strides, run, *scale, **fixed)


_INTEGERS = ("uint8", "int16", "uint16", "int32", "uint32")


@instruction(GROUP, since("310P", _INTEGERS), unconfirmed="Narrowing saturates.")
def vcbd(t: Builder, mask: Mask, dst: Tensor, src: Tensor, repeat_times: Whole,
         dst_blk_stride: Whole, src_blk_stride: Whole, dst_rep_stride: Whole,
         src_rep_stride: Whole) -> None:
    """Change the width of integers."""
    require_dtype(t, _INTEGERS, src=src)
    dtype = np.dtype(require_dtype(t, _INTEGERS, dst=dst))
    strides = dst_blk_stride, src_blk_stride, dst_rep_stride, src_rep_stride
    _record(t, convert, dst, src, strides, (mask, repeat_times), mode="none", dtype=dtype)
# fmt: on
