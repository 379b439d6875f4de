"""Each library kernel against a float64 formula, on shapes that its tiles do not divide."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library

TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2, "float16": 3e-3}
DTYPES = ["float32", "bfloat16", pytest.param("float16", marks=pytest.mark.slow)]
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


def normal(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes]


def exact(*arrays):
    return [np.asarray(array, np.float64) for array in arrays]


def blank(shape, dtype="float32"):
    return np.full(shape, np.nan, jnp.dtype(dtype))


def assert_close(got, want):
    tolerance = TOLERANCES[got.dtype.name]
    np.testing.assert_allclose(*exact(got, want), rtol=tolerance, atol=tolerance)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@every_dtype
def test_softmax(dtype):
    (x,), out = normal(dtype, (19, 37)), blank((19, 37), dtype)
    x[3] -= 200
    library.softmax(x, out)
    assert_close(out, softmax(*exact(x)))


@every_dtype
def test_rms_norm(dtype):
    inputs, out = normal(dtype, (19, 37), 37), blank((19, 37), dtype)
    library.rms_norm(*inputs, out, eps=0.1)
    x, gain = exact(*inputs)
    assert_close(out, x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * gain)


@every_dtype
def test_layer_norm(dtype):
    inputs, out = normal(dtype, (19, 37), 37, 37), blank((19, 37), dtype)
    library.layer_norm(*inputs, out, eps=0.1)
    x, gain, bias = exact(*inputs)
    deviation = np.sqrt(x.var(-1, keepdims=True) + 0.1)
    assert_close(out, (x - x.mean(-1, keepdims=True)) / deviation * gain + bias)


@every_dtype
@pytest.mark.parametrize("tanh", [False, True])
def test_gelu(dtype, tanh):
    inputs, out = normal(dtype, (37, 300)), blank((37, 300), dtype)
    library.gelu(*inputs, out, tanh=tanh)
    (x,) = exact(*inputs)
    approximate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    assert_close(out, x / 2 * (1 + (approximate if tanh else np.vectorize(math.erf)(x / 2**0.5))))


@every_dtype
def test_swiglu(dtype):
    inputs, out = normal(dtype, (37, 300), (37, 300)), blank((37, 300), dtype)
    library.swiglu(*inputs, out)
    gate, up = exact(*inputs)
    assert_close(out, gate / (1 + np.exp(-gate)) * up)


@every_dtype
def test_rope(dtype):
    (x,), out = normal(dtype, (3, 21, 12)), blank((3, 21, 12), dtype)
    turns = np.exp(1j * np.outer(np.arange(21), 100.0 ** -np.linspace(0, 1, 6)))
    library.rope(x, turns.real.astype("f"), turns.imag.astype("f"), out, tile_tokens=8)
    low, high = np.split(*exact(x), 2, axis=-1)
    rotated = (low + 1j * high) * turns
    assert_close(out, np.concatenate([rotated.real, rotated.imag], -1))


@every_dtype
@pytest.mark.parametrize("is_linear", [False, True])
def test_matmul(dtype, is_linear):
    (a, b, bias), out = normal(dtype, (19, 45), (45, 21), 21), blank((19, 21))
    options = {"bias": bias, "b_trans": True} if is_linear else {}
    library.matmul(a, b.T.copy() if is_linear else b, out, tile_m=8, tile_k=16, tile_n=8, **options)
    a, b, bias = exact(a, b, bias)
    assert_close(out, a @ b + bias * is_linear)


@every_dtype
def test_quantised_matmul(dtype):
    rng, out = np.random.default_rng(0), blank((19, 21), dtype)
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((19, 45), (45, 21)))
    rows, columns = (scale / 100 for scale in normal("float32", 19, 21))
    library.quantised_matmul(a, rows, b, columns, out, tile_m=8, tile_k=16, tile_n=8)
    assert_close(out, np.matmul(*exact(a, b)) * np.outer(rows, columns))


def attention(q, k, v, causal):
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    queries, keys = scores.shape[-2:]
    visible = np.tri(queries, keys, keys - queries if causal else keys, bool)
    return softmax(np.where(visible, scores, -np.inf)) @ v


@every_dtype
@pytest.mark.parametrize(("causal", "queries"), [(True, 37), (True, 11), (False, 45)])
def test_flash_attention(dtype, causal, queries):
    inputs = normal(dtype, (2, queries, 16), (2, 37, 16), (2, 37, 12))
    out = blank((2, queries, 12), dtype)
    library.flash_attention(*inputs, out, causal=causal, tile_q=16, tile_k=8)
    assert_close(out, attention(*exact(*inputs), causal))


PAGE_TABLE = np.array([[4, 1, 6], [0, -1, -1], [2, 5, -1]], np.int32)


def decoding_inputs(dtype):
    return normal(dtype, (3, 4, 8), (3, 2, 8), (3, 2, 8), (7, 2, 4, 8), (7, 2, 4, 8))


@every_dtype
@pytest.mark.parametrize("lengths", [(11, 0, 4), (8, 3, 6)])
def test_paged_decode_attention(dtype, lengths):
    (q, k_new, v_new, k_cache, v_cache), out = decoding_inputs(dtype), blank((3, 4, 8), dtype)
    for pages, length in zip(PAGE_TABLE, lengths, strict=True):
        for cache in (k_cache, v_cache):  # Stale rows must not matter.
            cache[pages[length // 4], :, length % 4 :] = np.nan
    keys, values = exact(k_cache, v_cache)
    counts = np.array(lengths, np.int32)
    library.paged_decode_attention(q, k_new, v_new, k_cache, v_cache, PAGE_TABLE, counts, out)
    for b, (pages, length) in enumerate(zip(PAGE_TABLE, lengths, strict=True)):
        history = []
        for cache, new in ((keys, k_new), (values, v_new)):
            cache[pages[length // 4], :, length % 4] = new[b]
            history.append(np.concatenate(cache[pages], 1)[:, : length + 1].repeat(2, axis=0))
        assert_close(out[b], attention(*exact(q[b, :, None]), *history, causal=False)[:, 0])
    np.testing.assert_array_equal(exact(k_cache, v_cache), [keys, values])


def test_decoding_skips_a_sequence_with_no_page_for_its_token():
    inputs, out = decoding_inputs("float32"), np.zeros((3, 4, 8), np.float32)
    library.paged_decode_attention(*inputs, PAGE_TABLE, np.array([12, 4, -1], np.int32), out)
    assert np.isnan(out).all()
    np.testing.assert_array_equal(inputs[3:], decoding_inputs("float32")[3:])


@every_dtype
@pytest.mark.parametrize("renormalise", [True, False])
def test_route_experts(dtype, renormalise):
    (logits,), weights, experts = normal(dtype, (19, 10)), blank((19, 3)), np.zeros((19, 3), "i")
    library.route_experts(logits, weights, experts, renormalise, tile_tokens=8)
    chances = softmax(*exact(logits))
    best = np.argsort(-chances, kind="stable")[:, :3]
    shares = np.take_along_axis(chances, best, -1)
    np.testing.assert_array_equal(experts, best)
    assert_close(weights, shares / shares.sum(-1, keepdims=True) if renormalise else shares)


def test_a_kernel_runs_eagerly_too():
    inputs, out = normal("float32", *[(1, 11, 4)] * 3), blank((1, 11, 4))
    library.flash_attention.eager(*inputs, out, tile_q=8, tile_k=8)
    assert_close(out, attention(*exact(*inputs), causal=True))


def test_masks_and_tails_leave_the_gradient_of_attention_right():
    inputs = normal("float32", *[(1, 11, 4)] * 3)
    out = jax.ShapeDtypeStruct((1, 11, 4), np.float32)

    def loss(*qkv):
        return (library.flash_attention(*qkv, out, tile_q=8, tile_k=4) ** 2).sum()

    def reference(*qkv):
        heads_last = (x.swapaxes(0, 1) for x in qkv)
        return (jax.nn.dot_product_attention(*heads_last, is_causal=True) ** 2).sum()

    got, want = (jax.jit(jax.grad(f, (0, 1, 2)))(*inputs) for f in (loss, reference))
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "shapes", "message"),
    [
        ("softmax", [(4, 8), (4, 7)], r"`out` has shape \[4, 7\], but must be \[rows=4, width=8\]"),
        ("matmul", [(4, 8), (7, 4), (4, 4)], r"`b` has shape \[7, 4\], but must be \[k=8, n\]"),
        ("gelu", [(8,), (8,)], r"`x` has shape \[8\], but must be \[rows, width\]"),
        ("rope", [(1, 4, 8), (4, 8), (4, 8), (1, 4, 8)], "8 angles for rows of width 8"),
        ("flash_attention", [(1, 4, 8), (1, 2, 8), (1, 2, 8), (1, 4, 8)], "only 2 keys"),
        ("quantised_matmul", [(2, 2), (2,), (2, 2), (2,), (2, 2)], "must be DT_INT8"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(kernel, shapes, message):
    with pytest.raises(pypto.KernelError, match=message):
        getattr(library, kernel)(*normal("float32", *shapes))
