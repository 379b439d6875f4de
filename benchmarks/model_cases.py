"""The library's kernels that a language model adds, at GPT-2's sizes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from pypto_jax import library

from .cases import F32, Case, functional, normal, product, softmax

START = 1000


def cross_entropy(xp: Any, logits: Any, targets: Any) -> Any:
    shifted = logits.astype(F32) - logits.astype(F32).max(-1, keepdims=True)
    chosen = xp.take_along_axis(shifted, targets[:, None], -1)[:, 0]
    return (xp.log(xp.exp(shifted).sum(-1)) - chosen).mean(keepdims=True)


def cached(xp: Any, q: Any, k: Any, v: Any, keys: Any, values: Any) -> Any:
    new = np.s_[:, START : START + 1]
    if xp is np:
        keys[new], values[new] = k, v
    else:
        keys, values = keys.at[new].set(k), values.at[new].set(v)
    scores = product(xp, q, keys.swapaxes(1, 2)) * q.shape[-1] ** -0.5
    weights = softmax(xp, xp.where(xp.arange(keys.shape[1]) <= START, scores, -np.inf))
    return keys, values, product(xp, weights.astype(q.dtype), values).astype(q.dtype)


def torch_cached(q: Any, k: Any, v: Any, keys: Any, values: Any) -> Any:
    keys[:, START : START + 1], values[:, START : START + 1] = k, v
    seen = (cache[None, :, : START + 1] for cache in (keys, values))
    return keys, values, functional().scaled_dot_product_attention(q[None], *seen)[0]


def model_cases(dtype: str) -> Iterator[Case]:
    def data(*shape: int, seed: int = 0) -> np.ndarray:
        return normal(*shape, dtype=dtype, seed=seed)

    tokens = np.random.default_rng(0).integers(0, 50257, 1021, np.int32)
    logits, start = data(256, 50257), jnp.int32(START)
    yield Case(
        "axpy",
        dtype,
        [data(4093, 4099), data(4093, 4099, seed=1)],
        lambda x, y: library.axpy(x, y, 0.5),
        lambda xp, x, y: y + 0.5 * x,
        lambda x, y: y.add_(x, alpha=0.5),
        updates=(1,),
    )
    yield Case(
        "embed",
        dtype,
        [data(50257, 768), data(1024, 768), tokens],
        lambda table, places, ids, out: library.embed(ids, table, places, 0, out),
        lambda xp, table, places, ids: table[ids] + places[: len(ids)],
        lambda table, places, ids: table[ids] + places[: len(ids)],
    )
    yield Case(
        "likeliest",
        dtype,
        [logits],
        library.likeliest,
        lambda xp, x: x.argmax(-1).astype(np.int32),
        lambda x: x.argmax(-1),
    )
    yield Case(
        "cross_entropy",
        dtype,
        [logits, tokens[:256]],
        library.cross_entropy,
        cross_entropy,
        lambda x, targets: functional().cross_entropy(x.float(), targets.long())[None],
    )
    yield Case(
        "cached_attention",
        dtype,
        [
            *(data(12, 1, 64, seed=s) for s in range(3)),
            *(data(12, 1024, 64, seed=s) for s in (0, 1)),
        ],
        lambda q, k, v, *rest: library.cached_attention(q, k, v, start, *rest),
        cached,
        torch_cached,
        updates=(3, 4),
    )
