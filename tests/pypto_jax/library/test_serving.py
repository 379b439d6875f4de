"""The kernels whose work is set by lengths, counts and slots in tensors, against plain loops."""

import itertools

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from tests.pypto_jax.library.test_kernels import (
    assert_close,
    attention,
    blank,
    every_dtype,
    exact,
    normal,
)

LOWEST, HIGHEST = -(2**31), 2**31 - 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_write_cache(dtype):
    new, cache = (x * 20 for x in normal("float32", (8, 2, 5), (3, 2, 4, 5)))
    new, cache = (x.astype(blank((), "bfloat16").dtype).astype(dtype) for x in (new, cache))
    slots, expected = np.int32([11, 0, -1, 6, 12, 6, LOWEST, HIGHEST]), cache.copy()
    for token, slot in zip(new, slots, strict=True):
        if 0 <= slot < 12:
            expected[slot // 4, :, slot % 4] = token
    library.write_cache(new, slots, cache)
    np.testing.assert_array_equal(cache, expected)


@every_dtype
@pytest.mark.parametrize("causal", [True, False])
def test_prefill_attention(dtype, causal):
    inputs = normal(dtype, (50, 4, 8), (50, 2, 8), (50, 2, 8))
    for starts in ([2, 3, 3, 30, 46], [0, 16, 17, 24, 50]):
        out, expected = blank((50, 4, 8), dtype), blank((50, 4, 8))
        given = [x.copy() for x in inputs]
        for x in given:  # Tokens of no sequence must not matter.
            x[: starts[0]] = x[starts[-1] :] = np.nan
        library.prefill_attention(*given, np.int32(starts), out, causal, tile_q=8, tile_k=16)
        for first, end in itertools.pairwise(sorted(set(starts))):
            q, k, v = (x[first:end].swapaxes(0, 1) for x in exact(*inputs))
            expected[first:end] = attention(q, k.repeat(2, 0), v.repeat(2, 0), causal).swapaxes(
                0, 1
            )
        assert_close(out, expected)


def test_prefill_cuts_a_sequence_to_the_tokens_that_there_are():
    inputs, out = normal("float32", *[(9, 1, 4)] * 3), blank((9, 1, 4))
    library.prefill_attention(*inputs, np.int32([LOWEST, HIGHEST, LOWEST]), out)
    assert_close(out[:, 0], attention(*(x[:, 0] for x in exact(*inputs)), causal=True))


@every_dtype
@pytest.mark.parametrize("b_trans", [False, True])
def test_grouped_matmul(dtype, b_trans):
    a, b = normal(dtype, (30, 21), (4, 21, 13))
    b[1] = np.nan  # It never has rows.
    given = b.swapaxes(1, 2).copy() if b_trans else b
    for counts in ([3, 0, 17, 8], [0, 0, 0, 0], [8, -5, HIGHEST, HIGHEST]):
        out, expected = blank((30, 13)), blank((30, 13))
        library.grouped_matmul(a, given, np.int32(counts), out, b_trans, 8, 16, 8)
        for row, expert in enumerate(np.repeat(range(4), np.clip(counts, 0, 30))[:30]):
            expected[row] = np.matmul(*exact(a[row], b[expert]))
        assert_close(out, expected)


def delta_rule(q, k, v, log_decay, beta, state):
    out = np.empty_like(v)
    for head, token in np.ndindex(beta.shape):
        at, memory = (head, token), state[head]
        memory *= np.exp(log_decay[at])
        memory += np.outer(k[at], beta[at] * (v[at] - k[at] @ memory))
        out[at] = q[at] @ memory / np.sqrt(q.shape[-1])
    return out, state


def assert_follows_the_delta_rule(q, k, v, log_decay, beta, **options):
    (state,), out = normal("float32", (len(q), q.shape[2], v.shape[2])), blank(v.shape, v.dtype)
    expected = delta_rule(*exact(q, k, v, log_decay, beta, state))
    library.gated_delta_rule(q, k, v, log_decay, beta, state, out, **options)
    for got, wanted in zip((out, state), expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(
    ("dtype", "tokens", "tile"), [("float32", 29, 8), ("bfloat16", 14, 6), ("float32", 1, 8)]
)
def test_gated_delta_rule(dtype, tokens, tile):
    q, k, v = normal(dtype, (2, tokens, 6), (2, tokens, 6), (2, tokens, 5))
    log_decay, beta = np.random.default_rng(0).random((2, 2, tokens), np.float32)
    log_decay[1, tokens // 2] = np.inf  # The state is forgotten.
    assert_follows_the_delta_rule(q, k / k.dtype.type(3), v, -log_decay, beta, tile_tokens=tile)


def test_the_delta_rule_is_stable_when_every_key_is_the_same():
    q, v = normal("float32", (1, 64, 4), (1, 64, 4))
    ones = np.ones((1, 64), np.float32)
    assert_follows_the_delta_rule(q, np.full_like(q, 0.5), v, 0 * ones, ones, tile_tokens=64)


@every_dtype
def test_add_rms_norm_quantise(dtype):
    x, gain, residual = normal(dtype, (19, 37), 37, (19, 37))
    residual[4] = -x[4]
    total = np.add(*exact(x, residual)).astype(x.dtype)
    out, scales = np.ones((19, 37), np.int8), blank(19)
    library.add_rms_norm_quantise(x, gain, residual, out, scales, eps=0.1)
    np.testing.assert_array_equal(residual, total)
    total, gain = exact(total, gain)
    normed = total / np.sqrt((total * total).mean(-1, keepdims=True) + 0.1) * gain
    np.testing.assert_allclose(scales, np.abs(normed).max(-1) / 127, rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(out, normed / scales[:, None], rtol=0, atol=0.5001)


def test_slots_must_be_int32():
    with pytest.raises(pypto.KernelError, match="`slots` must be DT_INT32, not DT_FP32"):
        library.write_cache(*normal("float32", (1, 1, 4), 1, (1, 1, 2, 4)))
