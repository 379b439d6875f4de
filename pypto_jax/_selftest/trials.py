"""A call of each kernel with about `n` rows, and its formula for `xp`, NumPy or jax.numpy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _demo, library
from ..library import tik

F16, F32, I32 = np.float16, np.float32, np.int32
WIDTH, HEAD = 1024, 64


class KernelTrial(NamedTuple):
    """The kernel gets `arrays`, `more` and `named`. A `tolerance` replaces that of the dtype."""

    kernel: Any
    arrays: list[np.ndarray]
    formula: Callable[..., Any]
    more: tuple[Any, ...] = ()
    named: dict[str, Any] = {}
    tolerance: float = 0


TRIALS: dict[str, Callable[[int], KernelTrial]] = {}


def _trial(make: Callable[[int], KernelTrial]) -> Callable[[int], KernelTrial]:
    TRIALS[make.__name__] = make
    return make


def _normal(*shapes: Any, dtype: Any = F16) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, F32).astype(dtype) for shape in shapes]


def _below(limit: int, *shape: int, dtype: Any = I32) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, limit, shape, dtype)


def _out(*shape: int, dtype: Any = F16) -> tuple[Any, ...]:
    return (jax.ShapeDtypeStruct(shape, dtype),)


def _on_rows(kernel: Any, n: int, formula: Callable[..., Any], *others: Any) -> KernelTrial:
    return KernelTrial(kernel, _normal((n, WIDTH), *others), formula, _out(n, WIDTH))


def _softmax(xp: Any, x: Any) -> Any:
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _rms_norm(xp: Any, x: Any, gain: Any, eps: float = 1e-6) -> Any:
    return x / xp.sqrt((x * x).mean(-1, keepdims=True) + eps) * gain


def _attention(xp: Any, q: Any, k: Any, v: Any, is_seen: Any) -> Any:
    return _softmax(xp, xp.where(is_seen, q @ k.mT * HEAD**-0.5, -np.inf)) @ v


def _put(xp: Any, array: Any, key: Any, values: Any) -> Any:
    if xp is not np:
        return array.at[key].set(values)
    array = array.copy()
    array[key] = values
    return array


@_trial
def manual_axpy_(n: int) -> KernelTrial:
    arrays = _normal((n, WIDTH), (n, WIDTH), dtype=F32)
    return KernelTrial(_demo.saxpy, arrays, lambda _, y, x: y + 2 * x, (2.0,))


@_trial
def manual_axpy_broadcast(n: int) -> KernelTrial:
    arrays = _normal((n, WIDTH), dtype=F32) + _normal((n, 1))
    return KernelTrial(_demo.saxpy, arrays, lambda _, y, x: y + 1.5 * x, (1.5,))


@_trial
def manual_tik_tensor(n: int) -> KernelTrial:
    arrays = _normal(*[(_demo.ROWS, _demo.COLUMNS)] * 2, dtype=F32)
    return KernelTrial(_demo.build_tik_saxpy(2.0), arrays, lambda _, y, x: y + 2 * x)


@_trial
def axpy(n: int) -> KernelTrial:
    return KernelTrial(library.axpy, _normal((n, WIDTH), (n, WIDTH)), lambda _, x, y: y + x)


@_trial
def gelu(n: int) -> KernelTrial:
    def formula(xp: Any, x: Any) -> Any:
        return x / 2 * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    return _on_rows(library.gelu, n, formula)._replace(named={"tanh": True})


@_trial
def swiglu(n: int) -> KernelTrial:
    return _on_rows(library.swiglu, n, lambda xp, x, up: x / (1 + xp.exp(-x)) * up, (n, WIDTH))


@_trial
def softmax(n: int) -> KernelTrial:
    return _on_rows(library.softmax, n, _softmax)


@_trial
def rms_norm(n: int) -> KernelTrial:
    return _on_rows(library.rms_norm, n, _rms_norm, WIDTH)


@_trial
def layer_norm(n: int) -> KernelTrial:
    def formula(xp: Any, x: Any, gain: Any, bias: Any) -> Any:
        return _rms_norm(xp, x - x.mean(-1, keepdims=True), gain, 1e-5) + bias

    return _on_rows(library.layer_norm, n, formula, WIDTH, WIDTH)


@_trial
def add_rms_norm_quantise(n: int) -> KernelTrial:
    def formula(xp: Any, x: Any, gain: Any, residual: Any) -> Any:
        normed = _rms_norm(xp, x + residual, gain)
        scale = abs(normed).max(-1) / 127
        return x + residual, xp.rint(normed / scale[:, None]).astype(np.int8), scale

    arrays, outs = _normal((n, WIDTH), WIDTH, (n, WIDTH)), _out(n, WIDTH, dtype=np.int8)
    outs = (*outs, *_out(n, dtype=F32))
    return KernelTrial(library.add_rms_norm_quantise, arrays, formula, outs, tolerance=0.01)


@_trial
def rope(n: int) -> KernelTrial:
    def formula(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
        low, high = xp.split(x, 2, -1)
        return xp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    arrays = _normal((8, n, 2 * HEAD), (n, HEAD), (n, HEAD))
    return KernelTrial(library.rope, arrays, formula, _out(8, n, 2 * HEAD))


@_trial
def matmul(n: int) -> KernelTrial:
    arrays = _normal((n, 384), (384, 512))
    return KernelTrial(library.matmul, arrays, lambda _, a, b: a @ b, _out(n, 512))


@_trial
def quantised_matmul(n: int) -> KernelTrial:
    def formula(xp: Any, a: Any, rows: Any, b: Any, columns: Any) -> Any:
        return a.astype(F32) @ b.astype(F32) * rows[:, None] * columns

    a, b = _below(127, n, 384, dtype=np.int8), _below(127, 384, 512, dtype=np.int8)
    rows, columns = _normal(n, 512, dtype=F32)
    return KernelTrial(
        library.quantised_matmul, [a, rows, b, columns], formula, _out(n, 512, dtype=F32)
    )


@_trial
def grouped_matmul(n: int) -> KernelTrial:
    counts = np.array([n // 2 + 3, 0, n // 4 - 3, n // 4], I32)

    def formula(xp: Any, a: Any, b: Any, _: Any) -> Any:
        groups = xp.split(a, np.cumsum(counts[:-1]))
        return xp.concatenate([rows @ b[k] for k, rows in enumerate(groups)])

    arrays = [*_normal((n, 256), (4, 256, 256)), counts]
    return KernelTrial(library.grouped_matmul, arrays, formula, _out(n, 256))


@_trial
def flash_attention(n: int) -> KernelTrial:
    def formula(xp: Any, *qkv: Any) -> Any:
        return _attention(xp, qkv[0], qkv[1], qkv[2], xp.tri(n, dtype=bool))

    return KernelTrial(
        library.flash_attention, _normal(*[(4, n, HEAD)] * 3), formula, _out(4, n, HEAD)
    )


@_trial
def prefill_attention(n: int) -> KernelTrial:
    def formula(xp: Any, q: Any, k: Any, v: Any, starts: Any) -> Any:
        owner = xp.searchsorted(starts, xp.arange(n), "right")
        is_seen = xp.tri(n, dtype=bool) & (owner == owner[:, None])
        q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
        return _attention(xp, q, k, v, is_seen).swapaxes(0, 1)

    arrays = [*_normal(*[(n, 2, HEAD)] * 3), np.array([0, 7, n // 3, n], I32)]
    return KernelTrial(library.prefill_attention, arrays, formula, _out(n, 2, HEAD))


@_trial
def cached_attention(n: int) -> KernelTrial:
    def formula(xp: Any, q: Any, k: Any, v: Any, start: Any, keys: Any, values: Any) -> Any:
        places = start + xp.arange(16)
        keys, values = (
            _put(xp, *args) for args in ((keys, np.s_[:, places], k), (values, np.s_[:, places], v))
        )
        return keys, values, _attention(xp, q, keys, values, xp.arange(n) <= places[:, None])

    arrays = [*_normal(*[(8, 16, HEAD)] * 3), np.array(n - 21, I32), *_normal(*[(8, n, HEAD)] * 2)]
    return KernelTrial(library.cached_attention, arrays, formula, _out(8, 16, HEAD))


@_trial
def write_cache(n: int) -> KernelTrial:
    def formula(xp: Any, new: Any, slots: Any, cache: Any) -> Any:
        return _put(xp, cache, np.s_[slots // 16, :, slots % 16], new)

    new, cache = _normal((n // 8, 2, HEAD), (n // 16, 2, 16, HEAD))
    return KernelTrial(library.write_cache, [new, np.arange(n // 8, dtype=I32) * 7, cache], formula)


@_trial
def paged_decode_attention(n: int) -> KernelTrial:
    def formula(xp: Any, q: Any, *rest: Any) -> Any:
        *tensors, table, lengths = rest
        slots = np.s_[table[xp.arange(8), lengths // 16], :, lengths % 16]
        caches = [_put(xp, tensors[k + 2], slots, tensors[k]) for k in (0, 1)]
        keys, values = (cache[table].swapaxes(1, 2).reshape(8, 2, n, HEAD) for cache in caches)
        is_seen = xp.arange(n) <= lengths.reshape(8, 1, 1, 1)
        return *caches, _attention(xp, q.reshape(8, 2, 4, HEAD), keys, values, is_seen).reshape(
            q.shape
        )

    arrays = _normal((8, 8, HEAD), *[(8, 2, HEAD)] * 2, *[(n // 2, 2, 16, HEAD)] * 2)
    arrays += [np.arange(n // 2, dtype=I32).reshape(-1, 8).T.copy(), _below(n, 8)]
    return KernelTrial(library.paged_decode_attention, arrays, formula, _out(8, 8, HEAD))


@_trial
def gated_delta_rule(n: int) -> KernelTrial:
    def step(xp: Any, state: Any, q: Any, k: Any, v: Any, log_decay: Any, beta: Any) -> Any:
        state = state * xp.exp(log_decay)[:, None, None]
        state = state + k[..., None] * beta[:, None, None] * (v[:, None] - k[:, None] @ state)
        return state, (q[:, None] @ state)[:, 0] * HEAD**-0.5

    def formula(xp: Any, *arrays: Any) -> Any:
        state, tokens = arrays[-1], [x.swapaxes(0, 1) for x in arrays[:-1]]
        if xp is not np:
            state, outs = jax.lax.scan(lambda old, token: step(xp, old, *token), state, tokens)
        else:
            outs = np.empty_like(tokens[0])
            for k, token in enumerate(zip(*tokens, strict=True)):
                state, outs[k] = step(xp, state, *token)
        return state, outs.swapaxes(0, 1)

    shape = (4, n // 4, HEAD)
    q, k, v, decay, beta, state = _normal(
        *[shape] * 3, *[shape[:2]] * 2, (4, HEAD, HEAD), dtype=F32
    )
    arrays = [q, k / 10, v, -abs(decay), abs(beta) % 1, state]
    return KernelTrial(library.gated_delta_rule, arrays, formula, _out(*shape, dtype=F32))


@_trial
def route_experts(n: int) -> KernelTrial:
    def formula(xp: Any, logits: Any) -> Any:
        best = xp.argsort(-logits, stable=True)[:, :4]
        return _softmax(xp, xp.take_along_axis(logits, best, -1)), best

    outs = (*_out(n, 4), *_out(n, 4, dtype=I32))
    return KernelTrial(library.route_experts, _normal((n, 64)), formula, outs)


@_trial
def embed(n: int) -> KernelTrial:
    arrays = [_below(999, n), *_normal((999, WIDTH), (n, WIDTH))]
    return KernelTrial(
        library.embed, arrays, lambda _, at, table, x: table[at] + x, (0, *_out(n, WIDTH))
    )


@_trial
def likeliest(n: int) -> KernelTrial:
    return KernelTrial(
        library.likeliest, _normal((n, 999)), lambda _, x: x.argmax(-1), _out(n, dtype=I32)
    )


@_trial
def cross_entropy(n: int) -> KernelTrial:
    def formula(xp: Any, logits: Any, targets: Any) -> Any:
        return -xp.log(_softmax(xp, logits)[xp.arange(n), targets]).mean(keepdims=True)

    return KernelTrial(
        library.cross_entropy, [*_normal((n, 999)), _below(999, n)], formula, _out(1)
    )


@_trial
def tik_add(n: int) -> KernelTrial:
    arrays, (out,) = _normal(n * WIDTH, n * WIDTH), _out(n * WIDTH)
    return KernelTrial(
        tik.add("float16"), arrays, lambda _, x, y: x + y, (n * WIDTH,), {"out": out}
    )


@_trial
def tik_gather(n: int) -> KernelTrial:
    arrays = [*_normal((500, 48), dtype=F32), _below(500, n)]
    return KernelTrial(tik.gather(500, 48, n), arrays, lambda _, table, at: table[at])


@_trial
def tik_matmul(n: int) -> KernelTrial:
    return KernelTrial(
        tik.matmul(n, 256, 128), _normal((n, 256), (128, 256)), lambda _, a, b: a @ b.T
    )


@_trial
def tik_reduce_sum(n: int) -> KernelTrial:
    x = _below(9, n * 64).astype(F32)
    return KernelTrial(tik.reduce_sum(x.size), [x], lambda _, x: x.sum(keepdims=True))


@_trial
def tik_softmax(n: int) -> KernelTrial:
    return KernelTrial(tik.softmax(n, 1000), _normal((n, 1000), dtype=F32), _softmax)


@_trial
def tik_top_k(n: int) -> KernelTrial:
    def formula(xp: Any, x: Any) -> Any:
        best = xp.argsort(-x)[:, :20]
        return xp.take_along_axis(x, best, -1), best

    distinct = _normal((n // 16, 203), dtype=F32)[0].argsort().astype(F16)
    return KernelTrial(tik.top_k(n // 16, 203, 20), [distinct], formula)


@_trial
def tik_transpose(n: int) -> KernelTrial:
    return KernelTrial(tik.transpose(n, 256), _normal((n, 256)), lambda _, x: x.T)
