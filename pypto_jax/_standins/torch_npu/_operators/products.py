"""Quantised and grouped matrix products."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ....tracing.ir.errors import KernelValueError
from .basic import npu_fast_gelu
from .declare import Unimplemented, choice, operator
from .integers import packed, plus, quantised, restored, times, unpacked

# An int64 parameter has the top 19 bits of an fp32 scale in its low word, then a 9-bit offset.
_SCALE_BITS, _OFFSET_SHIFT, _IS_PARAMETER = 0xFFFFE000, 37, 1 << 46
_OUTPUTS = (None, torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32)
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda x: x,
    1: torch.relu,
    2: lambda x: functional.gelu(x, approximate="tanh"),
    4: npu_fast_gelu,
    5: functional.silu,
}


@operator()
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int = 0
) -> Tensor:
    """A scale and an offset as one int64. `round_mode=1` rounds the scale, and 0 truncates it."""
    bits = scale.float().view(torch.int32).long()
    if choice("round_mode", round_mode, (0, 1)):
        bits = bits + 0xFFF + (bits >> 13 & 1)
    bits = bits & _SCALE_BITS | _IS_PARAMETER
    if offset is None:
        return bits
    return bits | (offset.round().clamp(-256, 255).long() & 0x1FF) << _OFFSET_SHIFT


def _decoded(scale: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The scale and the offset that an int64 parameter holds. Floats stay as they are."""
    if scale.is_floating_point():
        return scale, offset
    bits = scale.long()
    held = (bits >> _OFFSET_SHIFT & 0x1FF ^ 0x100) - 0x100
    return bits.int().view(torch.float32), plus(held.float(), offset)


@operator(refuses="inner_k_tiles")
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    choice("weight.dtype", weight.dtype, [torch.int32])
    return packed(weight)


def _integer_product(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    token_scale: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """An integer bias is added before the scales, and any other after them."""
    # int8 times int4 is no plain product on the chip: it takes a correction in place of a bias.
    if x.dtype != weight.dtype or x.dtype not in (torch.int8, torch.int32):
        raise Unimplemented(f"a product of {x.dtype} and {weight.dtype}")
    if scale is not None and scale.shape[:-1].numel() > 1:
        raise Unimplemented("a `scale` for each group of rows")
    y = unpacked(x).double() @ unpacked(weight).double()  # Exact, and faster than in integers.
    if bias is not None and not bias.is_floating_point():
        y, bias = y + bias, None
    if scale is not None:
        scale, offset = _decoded(scale, offset)
    y = times(times(y, scale), None if token_scale is None else token_scale.reshape(-1, 1))
    return plus(plus(y, offset), bias)


def _stored(y: Tensor, dtype: torch.dtype) -> Tensor:
    return y.to(dtype) if dtype.is_floating_point else quantised(y, dtype)


@operator()
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """A product of int8 or packed int4. An int32 result is the sum itself, with no scale."""
    is_sum = choice("output_dtype", output_dtype, _OUTPUTS) == torch.int32
    y = _integer_product(x1, x2, None if is_sum else scale, offset, pertoken_scale, bias)
    return _stored(y, output_dtype or torch.int8)


def _restored_weight(weight: Tensor, scale: Tensor, offset: Tensor | None, group: int) -> Tensor:
    """Each row of `scale` and `offset` serves `group` rows of the weight, or if 0, all."""
    choice("weight.dtype", weight.dtype, (torch.int8, torch.int32))
    scale, offset = _decoded(scale, offset)
    if group:
        rows = torch.arange(unpacked(weight).shape[-2]) // group
        scale, offset = scale[rows], None if offset is None else offset[rows]
    return restored(weight, scale, offset)


@operator()
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
) -> Tensor:
    """`x @ ((weight + antiquant_offset) * antiquant_scale) + bias`, in int8 if `quant_scale`."""
    group = antiquant_group_size * (antiquant_scale.shape[:-1].numel() > 1)
    y = plus(x.float() @ _restored_weight(weight, antiquant_scale, antiquant_offset, group), bias)
    if quant_scale is None:
        return y.to(x.dtype)
    scale, offset = _decoded(quant_scale, quant_offset)
    return quantised(plus(times(y, scale), offset))


def _groups(group_list: Tensor | list[int], kind: int, length: int) -> list[tuple[int, slice]]:
    """Each group's number, and its part of an axis. The list has ends, sizes, or both of those."""
    table = torch.as_tensor(group_list)
    sizes = table[:, 1] if kind == 2 else table
    ends = (sizes.cumsum(0) if kind else table).tolist()
    if sorted(edges := [0, *ends, length]) != edges:
        raise KernelValueError(
            f"group_list ends its groups at {ends}, which must ascend to at most {length}.",
            "Pass group_list_type=1 if it holds their sizes.",
        )
    numbers = table[:, 0].tolist() if kind == 2 else range(len(ends))
    return [*zip(numbers, itertools.starmap(slice, itertools.pairwise([0, *ends])), strict=True)]


@operator()
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | list[int] | None = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    act_type: int = 0,
    output_dtype: torch.dtype | None = None,
    tuning_config: list[int] | None = None,
) -> list[Tensor]:
    """A product for each group. A list has a tensor for each, or one that holds them all."""
    if not (x and weight):
        raise KernelValueError("npu_grouped_matmul needs a tensor in `x`, and one in `weight`.")
    activation = _ACTIVATIONS[choice("act_type", act_type or 0, _ACTIVATIONS)]
    dtype = choice("output_dtype", output_dtype, _OUTPUTS) or x[0].dtype
    kind = choice("group_list_type", group_list_type or 0, (0, 1, 2))
    splits_sum = choice("group_type", group_type, (None, -1, 0, 2)) == 2
    is_joined = choice("split_item", split_item, (0, 1, 2, 3)) >= 2
    is_stacked = len(weight) == 1 and (weight[0].dim() == 3 or splits_sum)

    def product(g: int, left: Tensor, right: Tensor | None, tokens: Tensor | None) -> Tensor:
        def own(tensors: list[Tensor] | None) -> Tensor | None:
            return None if not tensors else tensors[0][g] if is_stacked else tensors[g]

        if right is None:
            right = weight[0][g] if is_stacked else weight[g]
        if not left.is_floating_point():
            y = _integer_product(left, right, own(scale), None, tokens, own(bias))
            return _stored(activation(y), dtype)
        if scale or per_token_scale:
            raise Unimplemented(f"`scale` or `per_token_scale` for an `x` of {left.dtype}")
        if (factors := own(antiquant_scale)) is not None:
            group = len(unpacked(right)) // len(factors) * (factors.dim() > 1)
            right = _restored_weight(right, factors, own(antiquant_offset), group)
        return _stored(activation(plus(left.float() @ right.float(), own(bias))), dtype)

    tokens = per_token_scale or [None] * len(x)
    if group_list is None or len(x) > 1:
        results = [product(g, left, None, tokens[g]) for g, left in enumerate(x)]
        return [torch.cat(results)] if is_joined else results
    groups = _groups(group_list, kind, x[0].shape[splits_sum])
    if splits_sum:
        results = [
            product(g, x[0][:, part], weight[0][part] if is_stacked else None, tokens[0])
            for g, part in groups
        ]
        return [torch.stack(results)] if is_joined else results
    results = [
        product(g, x[0][part], None, None if tokens[0] is None else tokens[0][part])
        for g, part in groups
    ]
    unused = len(x[0]) - groups[-1][1].stop
    return [functional.pad(torch.cat(results), (0, 0, 0, unused))] if is_joined else results
