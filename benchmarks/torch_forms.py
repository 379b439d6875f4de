"""Ways to write each kernel in torch. The benchmark tries them all, and keeps the fastest."""

from __future__ import annotations

import functools
import importlib.util
import itertools
from typing import Any

from .case import Function

if importlib.util.find_spec("torch"):
    import torch
    from torch.nn import functional


def in_both_widths(dtype: str, *forms: Function) -> list[Function]:
    """Each form as it is, and with `wide`: on many CPUs torch's 16-bit products are slow."""
    widths = (False,) if dtype == "float32" else (False, True)
    return [functools.partial(form, wide=wide) for form in forms for wide in widths]


def _widened(wide: bool, *tensors: Any) -> list[Any]:
    return [x.float() if wide else x for x in tensors]


SOFTMAX = [lambda x: x.softmax(-1), lambda x, out: torch.softmax(x, -1, out=out)]
GELU = [lambda x: functional.gelu(x), lambda x, out: torch.ops.aten.gelu.out(x, out=out)]
LAYER_NORM = [lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias)]
SWIGLU = [
    lambda gate, up: functional.silu(gate).mul_(up),
    lambda gate, up, out: torch.ops.aten.silu.out(gate, out=out).mul_(up),
]
ADD = [lambda x, y: x + y, lambda x, y, out: torch.add(x, y, out=out)]
GATHER = [
    lambda table, rows: table.index_select(0, rows),
    lambda table, rows, out: torch.index_select(table, 0, rows, out=out),
]
TRANSPOSE = [lambda x: x.T.contiguous(), lambda x, out: out.copy_(x.T)]
CROSS_ENTROPY = [
    lambda x, targets: functional.cross_entropy(x.float(), targets.long())[None],
    lambda x, targets: functional.cross_entropy(x, targets.long())[None],
]
QUANTISED_MATMUL = [
    lambda a, rows, b, columns: (torch._int_mm(a, b) * rows[:, None]).mul_(columns),
    lambda a, rows, b, columns: (a.float() @ b.float()).mul_(rows[:, None]).mul_(columns),
]


def _rms_norm_in_two_passes(x: Any, gain: Any, out: Any) -> Any:
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
    factors = (norms * norms / x.shape[-1] + 1e-6).rsqrt().to(x.dtype)
    return torch.mul(x, factors, out=out).mul_(gain)


RMS_NORM = [lambda x, gain: functional.rms_norm(x, gain.shape, gain, 1e-6), _rms_norm_in_two_passes]


def _rope(x: Any, cos: Any, sin: Any) -> Any:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _rope_into(x: Any, cos: Any, sin: Any, out: Any) -> Any:
    (low, high), (first, second) = x.chunk(2, -1), out.chunk(2, -1)
    torch.mul(low, cos, out=first).addcmul_(high, sin, value=-1)
    torch.mul(high, cos, out=second).addcmul_(low, sin)
    return out


ROPE = [_rope, _rope_into]


def add_norm_quantise(x: Any, gain: Any, residual: Any) -> Any:
    normed = functional.rms_norm(residual.add_(x).float(), gain.shape, gain.float(), 1e-6)
    scales = normed.abs().amax(-1) / 127
    return residual, (normed / scales[:, None]).round().to(torch.int8), scales


def add_norm_quantise_into(x: Any, gain: Any, residual: Any, out: Any) -> Any:
    total = residual.add_(x).float()
    squares = torch.linalg.vector_norm(total, dim=-1) ** 2 / x.shape[-1]
    gained = total * gain.float()
    steps = torch.maximum(gained.amax(-1), -gained.amin(-1)) / 127
    out[0].copy_(gained.div_(steps[:, None]).round_())
    return residual, out[0], steps * (squares + 1e-6).rsqrt()


def matmul(a: Any, b: Any, wide: bool) -> Any:
    return torch.mm(*_widened(wide, a, b)).to(a.dtype)


def route(logits: Any) -> Any:
    best, experts = logits.topk(8)
    return best.softmax(-1), experts


def _attend(q: Any, k: Any, v: Any, wide: bool, **options: Any) -> Any:
    """The fused op wants four axes."""
    qkv = (x if x.dim() == 4 else x[None] for x in _widened(wide, q, k, v))
    return functional.scaled_dot_product_attention(*qkv, **options).reshape(q.shape).to(q.dtype)


def attention(dtype: str, causal: bool) -> list[Function]:
    return in_both_widths(dtype, functools.partial(_attend, is_causal=causal))


def cached(q: Any, k: Any, v: Any, keys: Any, values: Any, start: int, wide: bool) -> Any:
    keys[:, start : start + 1], values[:, start : start + 1] = k, v
    return keys, values, _attend(q, keys[:, : start + 1], values[:, : start + 1], wide)


def write_cache(new: Any, slots: Any, cache: Any) -> Any:
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new
    return cache


def _decoding(attend: Function) -> Function:
    def step(*inputs: Any, wide: bool) -> Any:
        q, k, v, keys, values, table, lengths = inputs
        size = keys.shape[2]
        page, slot = table[torch.arange(len(q)), lengths // size], lengths % size
        keys[page, :, slot], values[page, :, slot] = k, v
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[2])
        return keys, values, attend(grouped, keys, values, table, lengths, wide).reshape(q.shape)

    return step


@_decoding
def _decode_padded(q: Any, keys: Any, values: Any, table: Any, lengths: Any, wide: bool) -> Any:
    k, v = (cache[table].transpose(1, 2).flatten(2, 3) for cache in (keys, values))
    seen = torch.arange(k.shape[2], device=k.device) <= lengths[:, None, None, None]
    return _attend(q, k, v, wide, attn_mask=seen)


@_decoding
def _decode_each(q: Any, keys: Any, values: Any, table: Any, lengths: Any, wide: bool) -> Any:
    results = []
    for query, pages, length in zip(q, table, lengths.tolist(), strict=True):
        used = pages[: length // keys.shape[2] + 1]
        k, v = (c.transpose(0, 1).index_select(1, used).flatten(1, 2) for c in (keys, values))
        results.append(_attend(query, k[:, : length + 1], v[:, : length + 1], wide))
    return torch.stack(results)


@_decoding
def _decode_by_pages(q: Any, keys: Any, values: Any, table: Any, lengths: Any, wide: bool) -> Any:
    results, size = [], keys.shape[2]
    for row, pages, length in zip(q, table, lengths.tolist(), strict=True):
        used = pages[: length // size + 1]
        query, k, v = _widened(wide, row, keys.index_select(0, used), values.index_select(0, used))
        scores = (query * q.shape[-1] ** -0.5 @ k.mT).float()
        scores[-1, ..., length % size + 1 :] = -torch.inf
        weights = (scores - scores.amax((0, 3), keepdim=True)).exp_()
        results.append((weights.to(v.dtype) @ v).sum(0) / weights.sum((0, 3))[..., None])
    return torch.stack(results).to(q.dtype)


DECODE = _decode_padded, _decode_each, _decode_by_pages


def _prefill_each(q: Any, k: Any, v: Any, starts: Any, wide: bool) -> Any:
    parts = [
        _attend(*(x[i:j].transpose(0, 1) for x in (q, k, v)), wide, is_causal=True, enable_gqa=True)
        for i, j in itertools.pairwise(starts.tolist())
    ]
    return torch.cat([part.transpose(0, 1) for part in parts])


def _prefill_padded(q: Any, k: Any, v: Any, starts: Any, wide: bool) -> Any:
    lengths = starts.diff().tolist()
    padded = (torch.nn.utils.rnn.pad_sequence(x.split(lengths), True) for x in (q, k, v))
    out = _attend(*(x.transpose(1, 2) for x in padded), wide, is_causal=True, enable_gqa=True)
    return torch.cat([part[:, :n].transpose(0, 1) for part, n in zip(out, lengths, strict=True)])


PREFILL = _prefill_each, _prefill_padded


def _experts_each(a: Any, b: Any, counts: Any, wide: bool) -> Any:
    groups = zip(a.split(counts.tolist()), b, strict=True)
    return torch.cat([matmul(rows, weights, wide) for rows, weights in groups if len(rows)])


def _experts_into(a: Any, b: Any, counts: Any, out: Any, wide: bool) -> Any:
    sizes = counts.tolist()
    for rows, weights, result in zip(a.split(sizes), b, out.split(sizes), strict=True):
        if len(rows) and wide:
            result.copy_(rows.float() @ weights.float())
        elif len(rows):
            torch.mm(rows, weights, out=result)
    return out


def _experts_fused(a: Any, b: Any, counts: Any, wide: bool) -> Any:
    fused = torch.compiler.disable(torch._grouped_mm)  # The compiler refuses it in fp32.
    return fused(*_widened(wide, a, b), counts.cumsum(0).int()).to(a.dtype)


EXPERTS = _experts_each, _experts_into, _experts_fused


def _delta_rule_by_tokens(*inputs: Any, out: Any) -> Any:
    q, k, v, log_decay, beta, state = _widened(True, *inputs)
    q, decay = q * q.shape[2] ** -0.5, log_decay.exp()
    for t in range(q.shape[1]):
        key = k[:, t, None]
        errors = torch.baddbmm(v[:, t, None], key, state.mul_(decay[:, t, None, None]), alpha=-1)
        state.baddbmm_(key.mT, errors.mul_(beta[:, t, None, None]))
        out[:, t, None] = q[:, t, None] @ state
    return state, out


def _delta_rule_by_chunks(*inputs: Any, size: int) -> Any:
    """All that does not depend on the state is done for every chunk at once."""
    *tokens, state = _widened(True, *inputs)
    q, k, v, log_decay, beta = (x.unflatten(1, (-1, size)).transpose(0, 1) for x in tokens)
    q, summed, beta = q * q.shape[-1] ** -0.5, log_decay.cumsum(-1)[..., None], beta[..., None]
    kept, decay = summed.exp(), (summed - summed.mT).tril().exp().tril()
    inverse = torch.linalg.solve_triangular(
        (k @ k.mT) * decay * beta, torch.eye(size), upper=False, unitriangular=True
    )
    inverse = inverse * beta.mT
    u, w, weights = inverse @ v, (inverse * kept.mT) @ k, (q @ k.mT) * decay
    q, faded, results = q * kept, (k * decay[..., -1, :, None]).mT, []
    for i in range(len(q)):
        updates = torch.baddbmm(u[i], w[i], state, alpha=-1)
        results.append((q[i] @ state).baddbmm_(weights[i], updates))
        state.mul_(kept[i, :, -1:]).baddbmm_(faded[i], updates)
    return state, torch.cat(results, 1).to(inputs[0].dtype)


DELTA_RULE: list[Function] = [
    _delta_rule_by_tokens,
    *(functools.partial(_delta_rule_by_chunks, size=size) for size in (32, 64)),
]
