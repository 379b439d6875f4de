"""Quantisers, alone and fused with SwiGLU or a norm."""

from __future__ import annotations

import torch
from torch import Tensor

from .basic import npu_rms_norm
from .declare import Unimplemented, choice, operator
from .integers import INT4, by_rows, of_each_row, plus, quantised, restored, times


def _scaled(x: Tensor, scale: Tensor, offset: Tensor | None, divides: bool) -> Tensor:
    return plus(x / scale.float() if divides else x * scale.float(), offset)


@operator()
def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: torch.dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    """`input / scales + zero_points` along `axis`, or with a product if not `div_mode`."""
    axis = axis if div_mode or axis == -2 else -1
    shape = [-1] + [1] * (input.dim() - 1 - axis % input.dim())
    offset = None if zero_points is None else zero_points.reshape(shape)
    return quantised(
        _scaled(input.float(), scales.reshape(shape), offset, div_mode), dtype, "dtype"
    )


@operator()
def npu_anti_quant(
    x: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    dst_dtype: torch.dtype | None = None,
    src_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x + offset) * scale`"""
    choice("src_dtype", src_dtype, (None, INT4 if x.dtype == torch.int32 else x.dtype))
    choice("dst_dtype", dst_dtype, (None, torch.float16, torch.bfloat16, torch.float32))
    return restored(x, scale, offset).to(dst_dtype or torch.float16)


@operator()
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    return by_rows(times(input.float(), of_each_row(smooth_scales, group_index, input)), dst_type)


def _halves(x: Tensor, activate_left: bool) -> tuple[Tensor, Tensor]:
    """The gate, and then the value."""
    left, right = x.chunk(2, -1)
    return (left, right) if activate_left else (right, left)


@operator()
def npu_swiglu_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    group_list_type: int = 0,
    dst_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Unlike the other quantisers, this returns the factor that it multiplied by."""
    if choice("group_list_type", group_list_type, (0, 1)) and group_index is not None:
        group_index = group_index.cumsum(0)
    gate, value = _halves(x.float(), activate_left)
    y = times(gate * gate.sigmoid() * value, of_each_row(smooth_scales, group_index, x))
    if choice("quant_mode", quant_mode, (0, 1)):
        y, scale = by_rows(y, dst_type)
        return y, 1 / scale
    y = plus(y, of_each_row(offsets, group_index, x))
    return quantised(y, dst_type), y.new_zeros(y.shape[:-1])


@operator()
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`group_index` counts each group's rows. Static quantisation divides by `quant_scale`."""
    ends = None if group_index is None else group_index.cumsum(0)
    weight_scale, bias, quant_scale, quant_offset = (
        of_each_row(table, ends, x) for table in (weight_scale, bias, quant_scale, quant_offset)
    )
    is_added_first = bias is not None and not bias.is_floating_point()
    y = times((plus(x, bias) if is_added_first else x).float(), weight_scale)
    if activation_scale is not None:
        y = y * activation_scale.reshape(*x.shape[:-1], 1)
    y = y if is_added_first else plus(y, bias)
    is_interleaved = choice("swiglu_mode", swiglu_mode, (0, 1, 2)) == 1
    gate, value = (y[..., ::2], y[..., 1::2]) if is_interleaved else _halves(y, activate_left)
    if swiglu_mode:
        gate, value = gate.clamp(max=clamp_limit), value.clamp(-clamp_limit, clamp_limit) + glu_bias
    y = gate * torch.sigmoid(gate * (glu_alpha if swiglu_mode else 1)) * value
    if choice("quant_mode", quant_mode, (0, 1)):
        return by_rows(times(y, quant_scale))
    y = plus(y if quant_scale is None else y / quant_scale.float(), quant_offset)
    return quantised(y), y.new_zeros(y.shape[:-1])


def _normed(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensor:
    return plus(npu_rms_norm(x, gamma, epsilon)[0], beta)


@operator()
def npu_rms_norm_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    epsilon: float = 1e-6,
    dst_dtype: torch.dtype | None = None,
) -> Tensor:
    y = _normed(x.float(), gamma.flatten(), beta.flatten(), epsilon)
    return quantised(_scaled(y, scale, offset, divides=False), dst_dtype, "dst_dtype")


@operator(refuses="axis")
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None = None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-6,
    div_mode: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """The norm of the sum, quantised in two ways, and then the sum."""
    total = x1.float() + x2.float()
    y = _normed(total, gamma, beta, epsilon)
    first = quantised(_scaled(y, scales1, zero_points1, div_mode))
    second = y * 0 if scales2 is None else _scaled(y, scales2, zero_points2, div_mode)
    return first, quantised(second), total.to(x1.dtype)


@operator()
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: list[bool] | None = None,
    y_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Two quantised norms, the sum, and the two scales. What is masked out is empty."""
    if output_mask and len(output_mask) != 2:
        raise Unimplemented(f"`output_mask={output_mask}`")
    total = x1.float() + x2.float()
    y = _normed(total, gamma, beta, epsilon)

    def output(smooth: Tensor | None, is_wanted: bool) -> list[Tensor]:
        pair = by_rows(times(y, smooth), y_dtype, "y_dtype")
        return [x if is_wanted else x.new_empty(0) for x in pair]

    first, second = map(output, (smooth_scale1, smooth_scale2), output_mask or (True, True))
    return first[0], second[0], total.to(x1.dtype), first[1], second[1]
