"""A mixture of experts: choosing them, sending tokens to them, and summing what they return."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ....tracing.ir.errors import KernelValueError
from .declare import Unimplemented, choice, operator
from .integers import by_rows, plus, quantised, times


def _largest(x: Tensor, k: int) -> Tensor:
    """Their indices. Of equal values, the first comes first."""
    if not 0 < k <= x.shape[-1]:
        raise KernelValueError(f"Cannot choose {k} of {x.shape[-1]} experts or groups.")
    return x.argsort(dim=-1, descending=True, stable=True)[..., :k]


@operator()
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the experts, and the rows' numbers. A finished row's expert is past the last."""
    weights = x.float().softmax(-1).to(x.dtype)
    experts = _largest(weights, k)
    weights = weights.gather(-1, experts)
    if finished is not None:
        experts = experts.masked_fill(finished.reshape(*x.shape[:-1], 1), x.shape[-1])
    rows = torch.arange(experts.numel(), dtype=torch.int32).view(k, -1).T.reshape(experts.shape)
    return weights, experts.int(), rows


@operator(refuses="renorm")
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, the experts from the best groups, and all scores. `bias` only ranks."""
    is_sigmoid = choice("norm_type", norm_type, (0, 1))
    scores = x.float().sigmoid() if is_sigmoid else x.float().softmax(-1)
    groups = plus(scores, bias).unflatten(-1, (group_count, -1))
    merits = groups.topk(1 + choice("group_select_mode", group_select_mode, (0, 1)))[0].sum(-1)
    is_out = torch.ones_like(merits, dtype=torch.bool).scatter(-1, _largest(merits, k_group), False)
    experts = _largest(groups.masked_fill(is_out[..., None], -torch.inf).flatten(-2), k)
    weights = scores.gather(-1, experts)
    if is_sigmoid:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores


def _token_counts(counts: Tensor, kind: int, first: int, experts: int) -> Tensor:
    """As running totals, as they are, or as (expert, count) for those that have tokens."""
    if kind != 2:
        return counts if kind else counts.cumsum(0)
    (busy,) = counts.nonzero(as_tuple=True)
    pairs = torch.stack((busy + first, counts[busy]), 1)
    return functional.pad(pairs, (0, 0, 0, max(experts, len(counts)) - len(busy)))


@operator()
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: list[int] | None = None,
    row_idx_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tokens in order of expert, where each went, the experts' counts, and the scales.

    A *choice* is an element of `expert_idx`, and a *slot* a row of the result. Empty slots are 0.
    """
    kind = choice("expert_tokens_num_type", expert_tokens_num_type, (0, 1, 2))
    pads = choice("drop_pad_mode", drop_pad_mode, (0, 1))
    by_slot = choice("row_idx_type", row_idx_type, (0,) if pads else (0, 1))
    experts = expert_idx.flatten().long()
    first, end = active_expert_range or (
        0,
        expert_num if expert_num > 0 else int(experts.max()) + 1,
    )
    ranked, order = torch.where(experts < first, 2**31, experts).sort(stable=True)
    ranked = ranked.clamp(max=end) - first  # Those outside the range are last, as one expert.
    counts = torch.bincount(ranked, minlength=end - first + 1)
    slots, is_kept = torch.arange(len(order)), ranked < end - first
    shape = [min(active_num, len(order)) if active_num > 0 else len(order)]
    if pads:
        in_queue = slots - (counts.cumsum(0) - counts)[ranked]
        slots, is_kept = ranked * expert_capacity + in_queue, is_kept & (in_queue < expert_capacity)
        shape = [end - first, expert_capacity]
    places = order if by_slot else torch.where(is_kept, slots, -1)[order.argsort()]
    size = torch.Size(shape).numel()
    is_kept = is_kept & (slots < size)
    tokens = order[is_kept] // expert_idx.shape[-1]

    def placed(values: Tensor) -> Tensor:
        return values.new_zeros(size, *values.shape[1:]).index_put((slots[is_kept],), values)

    rows, scales = x[tokens], torch.zeros(len(tokens))
    if choice("quant_mode", quant_mode, (-1, 0, 1)) != 0 and offset is not None:
        raise Unimplemented(f"`offset` and `quant_mode={quant_mode}`")
    if quant_mode == 0:
        rows = quantised(plus(times(rows.float(), scale), offset))
    elif quant_mode == 1:
        if scale is not None and len(scale) != 1:
            scale = scale.reshape(-1, x.shape[1])[ranked[is_kept]]
        rows, scales = by_rows(times(rows.float(), scale))
    elif scale is not None:
        scales = scale[tokens]
    counts = _token_counts(counts[:-1], 1 if pads else kind, first, expert_num)
    return placed(rows).unflatten(0, shape), places.int(), counts, placed(scales)


@operator()
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None = None,
    drop_pad_mode: int = 0,
    *,
    expert_for_source_row: Tensor | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts' rows. A row of -1 was dropped.

    The experts' parameter is published under both spellings.
    """
    k = 1 if scales is None else scales.shape[1]
    slots = expanded_src_to_dst_row.long()
    by_token = choice("drop_pad_mode", drop_pad_mode, (0, 1, 2, 3)) >= 2
    slots = slots.reshape(-1, k) if by_token else slots.reshape(k, -1).T
    rows = expanded_permuted_rows.flatten(0, -2)[slots].float()
    rows = rows.masked_fill(slots[..., None] == -1, 0)
    if bias is not None:
        experts = export_for_source_row if expert_for_source_row is None else expert_for_source_row
        if experts is None:
            raise KernelValueError("npu_moe_finalize_routing needs each row's expert for `bias`.")
        rows = rows + bias[experts.long()]
    total = times(rows, None if scales is None else scales[..., None]).sum(1)
    return plus(plus(total, skip1), skip2).to(expanded_permuted_rows.dtype)
