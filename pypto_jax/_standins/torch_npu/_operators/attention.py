"""Attention, for inference and for training.

Every form becomes a list of sequences, each `[heads, tokens, width]`, which `_attend` takes one
at a time. In a layout's name, B counts sequences, S tokens, T all tokens, N heads, D a head's
width, and H all heads' width.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ....tracing.ir.errors import KernelValueError
from .declare import Unimplemented, choice, operator
from .integers import plus, quantised, restored, unpacked

_ALL = 2**31 - 1
_INFERENCE_LAYOUTS = "BSH BSND BNSD TND NTD BNSD_BSND BSH_BNSD BSND_BNSD TND_NTD NTD_TND"
_TRIANGLE = (2048, 2048)  # The mask that stands for a causal one of any size.


def _as_bnsd(x: Tensor, layout: str, heads: int) -> Tensor:
    """All the tokens of a T layout count as one sequence."""
    if x.dim() != len(layout) or ("N" in layout and x.shape[layout.index("N")] != heads):
        raise KernelValueError(
            f"A tensor of shape {list(x.shape)} is not {layout} with {heads} heads.",
            "Correct input_layout, or the numbers of heads.",
        )
    if "H" in layout:
        x, layout = x.unflatten(-1, (heads, -1)), layout.replace("H", "ND")
    if "T" in layout:
        x, layout = x[None], "B" + layout.replace("T", "S")
    return x.permute([layout.index(axis) for axis in "BNSD"])


def _in_layout(x: Tensor, layout: str) -> Tensor:
    axes = ("B" * ("T" in layout) + layout).replace("T", "S").replace("H", "ND")
    x = x.permute(["BNSD".index(axis) for axis in axes]).contiguous()
    return x[0] if "T" in layout else x.flatten(-2) if "H" in layout else x


def _sequences(x: Tensor, lengths: Any, are_ends: bool, role: str) -> list[Tensor]:
    """`lengths` has one for each sequence or one for all, or else the running totals."""
    lengths = [] if lengths is None else [int(n) for n in lengths]
    fits = all(0 <= n <= x.shape[2] for n in lengths)
    if are_ends:
        while len(lengths) > 1 and not lengths[-1]:  # Unused sequences may be given as zeros.
            lengths.pop()
        if fits and lengths and lengths == sorted(lengths):
            return [x[0, :, start:end] for start, end in itertools.pairwise([0, *lengths])]
    elif fits and (len(lengths) < 2 or len(lengths) >= len(x)):
        return [one[:, :n] for one, n in zip(x, itertools.cycle(lengths or [x.shape[2]]))]
    wanted = "running totals" if are_ends else f"{len(x)} lengths"
    raise KernelValueError(f"`{role}` is {lengths}, not {wanted} of at most {x.shape[2]}.")


def _joined(parts: list[Tensor], length: int, are_packed: bool) -> Tensor:
    """The sequences as one BNSD tensor of `length` tokens."""
    parts = [torch.cat(parts, 1)] if are_packed else parts
    padded = [functional.pad(x, (0, 0, 0, length - x.shape[1])) for x in parts]
    return torch.stack(padded)


def _part(table: Tensor, sequence: int, queries: int, keys: int) -> Tensor:
    """One sequence's part of a mask or a bias."""
    if table.dim() > 2:
        table = table[sequence if len(table) > 1 else 0]
    return table[..., :queries, :keys]


class _Masking(NamedTuple):
    mask: Tensor | None
    mode: int
    before: int
    after: int
    prefix: list[int] | None = None

    def hidden(self, sequence: int, queries: int, keys: int) -> Tensor:
        """Which keys each query does not see. Without a mask, the mode has no effect."""
        if self.mask is None:
            return torch.zeros((), dtype=torch.bool)
        if self.mode in (1, 5):
            return _part(self.mask, sequence, queries, keys).bool()
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        if self.mode in (3, 4, 6):  # The last query lines up with the last key.
            ahead = ahead - (keys - queries)
        if self.mode in (2, 3, 6):
            shared = self.prefix[sequence] if self.mode == 6 and self.prefix else 0
            return (ahead > 0) & (torch.arange(keys) >= shared)
        outside = (ahead > self.after) | (-ahead > self.before)
        return outside if self.mode else outside | _part(self.mask, sequence, queries, keys).bool()


def _attend(
    operands: list[list[Tensor]],
    scale: float,
    masking: _Masking,
    bias: Tensor | None,
    sink: Tensor | None = None,
    keep: float = 1.0,
) -> list[list[Tensor]]:
    """For each sequence of queries, keys and values: the result, and softmax's maximum and sum.

    A query that sees no key gives zeros.
    """
    if len({len(each) for each in operands}) > 1:
        counts = [len(each) for each in operands]
        raise KernelValueError(f"query, key and value hold {counts} sequences, which must agree.")
    results = []
    for sequence, (q, k, v) in enumerate(zip(*operands, strict=True)):
        if len(q) % len(k):
            raise KernelValueError(f"{len(q)} query heads cannot share {len(k)} key heads evenly.")
        place, grouped = (sequence, q.shape[1], k.shape[1]), (len(k), len(q) // len(k))
        scores = (q.float().unflatten(0, grouped) @ k.float().mT[:, None]).flatten(0, 1) * scale
        scores = plus(scores, None if bias is None else _part(bias, *place))
        scores = scores.masked_fill(masking.hidden(*place), -torch.inf)
        spare = torch.full((len(q),), -torch.inf) if sink is None else sink
        scores = torch.cat((scores, spare[:, None, None].expand(-1, q.shape[1], 1)), -1)
        top = scores.detach().amax(-1, keepdim=True)
        weights = (scores - top.nan_to_num(neginf=0)).exp()
        total = weights.sum(-1, keepdim=True)
        weights = functional.dropout(weights[..., :-1], 1 - keep).unflatten(0, grouped)
        result = (weights @ v.float()[:, None]).flatten(0, 1) / total.masked_fill(total == 0, 1)
        results.append((result, top, total.detach()))
    return [list(each) for each in zip(*results, strict=True)]


def _antiquantised(x: Tensor, scale: Tensor | None, offset: Tensor | None, mode: int) -> Tensor:
    """A BNSD tensor. The scales are by channel, token, head, or token and head: modes 0 to 3."""
    if scale is None:
        return x
    heads = x.shape[1] if scale.numel() > 1 else 1
    shape = [(heads, 1, -1), (len(x), 1, -1, 1), (heads, 1, 1), (len(x), heads, -1, 1)][mode]

    def spread(table: Tensor) -> Tensor:
        return table.reshape(shape)[..., : x.shape[2], :]

    return restored(x, spread(scale), None if offset is None else spread(offset))


def _cache(
    x: Tensor,
    layout: str,
    heads: int,
    pages: Tensor | None,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    mode: int = 0,
) -> Tensor:
    """Keys or values as BNSD floats. In modes 4 and 5, the scales are paged too."""
    if not isinstance(x, Tensor):
        raise Unimplemented("a list for `key` or `value`")
    if scale is None and not x.is_floating_point():
        raise Unimplemented(f"a `key` or `value` of {x.dtype} and no antiquant scale")
    if pages is None:
        x = _as_bnsd(x, layout, heads)
    else:
        x = x.transpose(2, 3).flatten(3) if x.dim() == 5 else x  # D is cut up in the NZ format.
        x = _as_bnsd(x, "BSH" if x.dim() == 3 else "BNSD", heads)
        if ((pages < 0) | (pages >= len(x))).any():
            raise KernelValueError(f"block_table names a block outside the cache's {len(x)}.")
        if mode >= 4:
            x, scale = _antiquantised(x, scale, offset, 2 * mode - 7), None
        x = x[pages.long()].transpose(1, 2).flatten(2, 3)
    return _antiquantised(unpacked(x.contiguous()).float(), scale, offset, mode)


def _used_pages(table: Tensor, lengths: Any, size: int) -> Tensor:
    """The table, with 0 for the entries past each length, which may hold anything."""
    if lengths is None or size < 1:
        raise KernelValueError("A block_table needs block_size, and the keys' actual lengths.")
    lengths = torch.as_tensor(lengths)[: len(table), None]
    return table.masked_fill(torch.arange(table.shape[1]) * size >= lengths, 0)


@operator()
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: list[int] | None = None,
    actual_seq_lengths_kv: list[int] | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _ALL,
    next_tokens: int = _ALL,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
) -> tuple[Tensor, Tensor]:
    """The result, and with `softmax_lse_flag` the logarithm of softmax's denominator."""
    layouts = choice("input_layout", input_layout, _INFERENCE_LAYOUTS.split()).split("_")
    layout, is_packed, heads = layouts[0], "T" in input_layout, num_key_value_heads or num_heads
    if not query.is_floating_point():
        raise Unimplemented(f"a `query` of {query.dtype}")
    if block_table is not None:
        block_table = _used_pages(block_table, actual_seq_lengths_kv, block_size)
    modes = range(4 if block_table is None else 6)
    factors = [
        (key_antiquant_scale, key_antiquant_offset, key_antiquant_mode),
        (value_antiquant_scale, value_antiquant_offset, value_antiquant_mode),
    ]
    for role, (*_, mode) in zip(("key", "value"), factors, strict=True):
        choice(f"{role}_antiquant_mode", mode, modes)
    if antiquant_scale is not None and key_antiquant_scale is None:
        mode = choice("antiquant_mode", antiquant_mode, (0, 1))
        offsets = (None, None) if antiquant_offset is None else antiquant_offset
        factors = [(antiquant_scale[k], offsets[k], mode) for k in range(2)]
    q = _as_bnsd(query, layout, num_heads)
    k = _cache(key, layout, heads, block_table, *factors[0])
    v = _cache(value, layout, heads, block_table, *factors[1])
    if query_rope is not None and key_rope is not None:
        q = torch.cat((q, _as_bnsd(query_rope, layout, num_heads)), -1)
        k = torch.cat((k, _cache(key_rope, layout, heads, block_table)), -1)
    elif query_rope is not None or key_rope is not None:
        raise Unimplemented("only one of `query_rope` and `key_rope`")

    masking = _Masking(
        atten_mask, choice("sparse_mode", sparse_mode, range(5)), pre_tokens, next_tokens
    )
    if q.shape[2] == 1 and not is_packed:  # Decoding takes no lengths of queries, and no mode.
        actual_seq_lengths = None
        if atten_mask is not None and atten_mask.shape[-2:] != _TRIANGLE:
            rows = atten_mask.reshape(len(atten_mask), -1, 1, atten_mask.shape[-1])
            masking = masking._replace(mask=rows, mode=1)
    operands = [_sequences(q, actual_seq_lengths, is_packed, "actual_seq_lengths")]
    are_ends = is_packed and block_table is None
    operands += [
        _sequences(x, actual_seq_lengths_kv, are_ends, "actual_seq_lengths_kv") for x in (k, v)
    ]
    results = _attend(operands, scale, masking, pse_shift)
    result, top, total = (_joined(each, q.shape[2], is_packed) for each in results)
    if quant_scale2 is None:
        result = result.to(query.dtype)
    else:
        shape = (num_heads if quant_scale2.numel() > 1 else 1, 1, -1)
        offset = None if quant_offset2 is None else quant_offset2.reshape(shape)
        result = quantised(plus(result * quant_scale2.reshape(shape), offset))
    lse = _in_layout(top + total.log(), "TND" if is_packed else "BNSD")
    return _in_layout(result, layouts[-1]), lse if softmax_lse_flag else lse.new_zeros(1)


# The two older forms are the fused one under other names. `__wrapped__` leaves refusals to them.
_infer = npu_fused_infer_attention_score.__wrapped__  # type: ignore[attr-defined]


@operator()
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: list[int] | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = _ALL,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: list[int] | None = None,
    sparse_mode: int = 0,
) -> Tensor:
    options = dict(locals())
    return _infer(scale=options.pop("scale_value"), **options)[0]


@operator()
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: list[int] | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    """One query for each sequence. `actual_seq_lengths` are those of the keys."""
    options = dict(locals())
    options["actual_seq_lengths_kv"] = options.pop("actual_seq_lengths")
    return _infer(scale=options.pop("scale_value"), **options)[0]


@operator(refuses="padding_mask dropout_mask seed offset")
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _ALL,
    next_tockens: int = _ALL,
    inner_precise: int = 0,
    prefix: list[int] | None = None,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """The result, softmax's maximum and sum in 8 copies each, and four unused values."""
    layout = choice("input_layout", input_layout.upper(), ("BSH", "SBH", "BSND", "BNSD", "TND"))
    is_packed = layout == "TND"
    q = _as_bnsd(query, layout, head_num)
    heads = key.shape[layout.index("N")] if "N" in layout else key.shape[-1] // q.shape[-1]
    if pse is not None and (is_packed or pse.dim() != 4 or pse.shape[2] not in (1, q.shape[2])):
        raise Unimplemented("a compressed `pse`, or one for TND,")
    operands = [_sequences(q, actual_seq_qlen if is_packed else None, is_packed, "actual_seq_qlen")]
    lengths = actual_seq_kvlen if is_packed else None
    operands += [
        _sequences(_as_bnsd(x, layout, heads), lengths, is_packed, "actual_seq_kvlen")
        for x in (key, value)
    ]
    mode = choice("sparse_mode", sparse_mode, range(7))
    masking = _Masking(atten_mask, mode, pre_tockens, next_tockens, prefix)
    bias = None if pse is None else pse.float() * scale
    results, tops, totals = _attend(operands, scale, masking, bias, sink, keep_prob)
    is_by_token = choice("softmax_layout", softmax_layout, ("", "TND") if is_packed else ("",))

    def statistic(parts: list[Tensor]) -> Tensor:
        if is_packed and not is_by_token:  # Shaped as TND, but each sequence lies head by head.
            x = torch.cat([part.flatten() for part in parts]).view(-1, head_num, 1)
        else:
            x = _in_layout(_joined(parts, q.shape[2], is_packed), "TND" if is_packed else "BNSD")
        return x.repeat_interleave(8, -1)

    result = _in_layout(_joined(results, q.shape[2], is_packed), layout).to(query.dtype)
    return result, statistic(tops), statistic(totals), query.new_empty(0), 0, 0, 0
