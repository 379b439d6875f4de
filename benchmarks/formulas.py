"""What each kernel computes, for `xp` = NumPy (the reference) or jax.numpy (a rival)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

F32 = np.float32


def in_fp32(formula: Callable[..., Any]) -> Callable[..., Any]:
    """The formula on widened inputs, rounded once at the end, as the kernels do it."""
    return lambda xp, *xs: formula(xp, *(x.astype(F32, copy=False) for x in xs)).astype(xs[0].dtype)


def softmax(xp: Any, x: Any) -> Any:
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(xp: Any, x: Any, gain: Any) -> Any:
    return x * (1 / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)) * gain


def layer_norm(xp: Any, x: Any, gain: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred * (1 / xp.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)) * gain + bias


def gelu(xp: Any, x: Any) -> Any:
    erf = scipy.special.erf if xp is np else jax.lax.erf
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def swiglu(xp: Any, gate: Any, up: Any) -> Any:
    return gate / (1 + xp.exp(-gate)) * up


def rope(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
    low, high = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return xp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def product(xp: Any, a: Any, b: Any, dtype: Any = F32) -> Any:
    if xp is np:
        return (a.astype(F32) @ b.astype(F32)).astype(dtype)
    return jnp.matmul(a, b, precision="highest", preferred_element_type=dtype)


def attention(xp: Any, q: Any, k: Any, v: Any, causal: bool = True) -> Any:
    scores = product(xp, q, k.swapaxes(-1, -2)) * q.shape[-1] ** -0.5
    if causal:
        scores = xp.where(xp.tri(q.shape[-2], dtype=bool), scores, -np.inf)
    return product(xp, softmax(xp, scores).astype(v.dtype), v).astype(q.dtype)


def decode(
    xp: Any, q: Any, k: Any, v: Any, keys: Any, values: Any, table: Any, lengths: Any
) -> Any:
    batch, heads, width = q.shape
    page, slot = table[xp.arange(batch), lengths // keys.shape[2]], lengths % keys.shape[2]
    if xp is np:
        keys[page, :, slot], values[page, :, slot] = k, v
    else:
        keys, values = keys.at[page, :, slot].set(k), values.at[page, :, slot].set(v)
    k, v = (c[table].swapaxes(1, 2).reshape(batch, k.shape[1], -1, width) for c in (keys, values))
    scores = product(xp, q.reshape(*k.shape[:2], -1, width), k.swapaxes(-1, -2)) * width**-0.5
    scores = xp.where(xp.arange(k.shape[2]) <= lengths[:, None, None, None], scores, -np.inf)
    out = product(xp, softmax(xp, scores).astype(v.dtype), v)
    return keys, values, out.reshape(q.shape).astype(q.dtype)


def top_k(xp: Any, x: Any, k: int) -> Any:
    if xp is not np:
        return jax.lax.top_k(x, k)
    order = np.argsort(-x, -1, stable=True)[:, :k]
    return np.take_along_axis(x, order, -1), order.astype(np.int32)


def route(xp: Any, logits: Any) -> Any:
    best, experts = top_k(xp, logits.astype(F32), 8)
    return softmax(xp, best).astype(logits.dtype), experts


def cross_entropy(xp: Any, logits: Any, targets: Any) -> Any:
    shifted = logits.astype(F32) - logits.astype(F32).max(-1, keepdims=True)
    chosen = xp.take_along_axis(shifted, targets[:, None], -1)[:, 0]
    return (xp.log(xp.exp(shifted).sum(-1)) - chosen).mean(keepdims=True)


def cached(xp: Any, q: Any, k: Any, v: Any, keys: Any, values: Any, start: int) -> Any:
    new = np.s_[:, start : start + 1]
    if xp is np:
        keys[new], values[new] = k, v
    else:
        keys, values = keys.at[new].set(k), values.at[new].set(v)
    scores = product(xp, q, keys.swapaxes(1, 2)) * q.shape[-1] ** -0.5
    weights = softmax(xp, xp.where(xp.arange(keys.shape[1]) <= start, scores, -np.inf))
    return keys, values, product(xp, weights.astype(q.dtype), values).astype(q.dtype)


def add_norm_quantise(xp: Any, x: Any, gain: Any, residual: Any) -> Any:
    total = (x.astype(F32) + residual.astype(F32)).astype(x.dtype)
    normed = rms_norm(xp, total.astype(F32), gain.astype(F32))
    scales = xp.abs(normed).max(-1) / 127
    return total, xp.round(normed / scales[:, None]).astype(np.int8), scales


def write_cache(xp: Any, new: Any, slots: Any, cache: Any) -> Any:
    at = np.s_[slots // cache.shape[2], :, slots % cache.shape[2]]
    if xp is not np:
        return cache.at[at].set(new)
    cache[at] = new
    return cache


def prefill(xp: Any, q: Any, k: Any, v: Any, starts: Any) -> Any:
    qkv = [x.repeat(q.shape[1] // x.shape[1], 1).swapaxes(0, 1) for x in (q, k, v)]
    parts = [attention(xp, *(x[:, i:j] for x in qkv)) for i, j in itertools.pairwise(starts)]
    return xp.concatenate(parts, 1).swapaxes(0, 1)


def grouped_product(xp: Any, a: Any, b: Any, counts: Any) -> Any:
    groups = zip(xp.split(a, counts.cumsum()[:-1]), b, strict=True)
    return xp.concatenate([product(xp, *group) for group in groups]).astype(a.dtype)


def delta_rule(xp: Any, *inputs: Any) -> Any:
    q, k, v, log_decay, beta, state = (x.astype(F32) for x in inputs)
    rows = []
    for t in range(q.shape[1]):
        key = k[:, t, None]
        state = state * xp.exp(log_decay[:, t, None, None])
        state = state + key.swapaxes(1, 2) * (
            beta[:, t, None, None] * (v[:, t, None] - key @ state)
        )
        rows.append(q[:, t, None] @ state * q.shape[2] ** -0.5)
    return state, xp.concatenate(rows, 1).astype(inputs[0].dtype)
