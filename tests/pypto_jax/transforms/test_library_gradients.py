"""Every floating-point kernel of the library, against finite differences, on ragged shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from pypto_jax import library
from pypto_jax.library import tik
from tests.support import normal


def out(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def ints(*values, dtype=np.int32):
    return jnp.asarray(np.array(values, dtype))


def paged(*arrays):
    tables = ints([2, 0], [1, 3]), ints(4, 1)
    return library.paged_decode_attention(*arrays, *tables, out(2, 2, 4))


def quantised(a_scale, b_scale):
    a, b = ints([1, -2], [2, 1], [0, 1], dtype=np.int8), ints([1, 2], [-1, 1], dtype=np.int8)
    return library.quantised_matmul(a, a_scale, b, b_scale, out(3, 2), tile_m=2)


def delta_rule(q, k, v, gate, beta, state):
    gates = -jax.nn.softplus(gate), jax.nn.sigmoid(beta)
    return library.gated_delta_rule(q, k / 2, v, *gates, state, out(*HEADS), tile_tokens=3)


ROWS, HEADS, CACHE = (5, 6), (2, 5, 4), (2, 9, 4)
PYPTO = {
    "add_rms_norm_quantise": (
        lambda *xs: library.add_rms_norm_quantise(*xs, out(*ROWS, dtype=np.int8), out(5))[::2],
        [ROWS, (6,), ROWS],
    ),
    "gated_delta_rule": (delta_rule, [HEADS] * 3 + [(2, 5), (2, 5), (2, 4, 4)]),
    "grouped_matmul": (
        lambda a, b: library.grouped_matmul(a, b, ints(3, 0, 2), out(5, 3), False, 2, 4, 2),
        [ROWS, (3, 6, 3)],
    ),
    "prefill_attention": (
        lambda *qkv: library.prefill_attention(*qkv, ints(0, 3, 5), out(5, 2, 4), True, None, 2, 2),
        [(5, 2, 4), (5, 1, 4), (5, 1, 4)],
    ),
    "write_cache": (
        lambda new, cache: library.write_cache(new, ints(4, -1), cache),
        [(2, 1, 4), (2, 1, 3, 4)],
    ),
    "axpy": (lambda x, y: library.axpy(x, y, 0.5), [ROWS] * 2),
    "cached_attention": (
        lambda q, k, v, *caches: library.cached_attention(
            q, k, v, ints(2)[0], *caches, out(*HEADS), 4
        ),
        [HEADS] * 3 + [CACHE] * 2,
    ),
    "cross_entropy": (lambda x: library.cross_entropy(x, ints(0, 5, 2, 2, 1), out(1)), [ROWS]),
    "embed": (lambda *tables: library.embed(ints(4, 0, 4), *tables, 1, out(3, 6), 2), [ROWS] * 2),
    "flash_attention": (
        lambda *qkv: library.flash_attention(*qkv, out(*HEADS), tile_q=2, tile_k=2),
        [HEADS] * 3,
    ),
    "gelu": (lambda x: library.gelu(x, out(*ROWS), False, 2, 4), [ROWS]),
    "layer_norm": (
        lambda *xs: library.layer_norm(*xs, out(*ROWS), tile_rows=2),
        [ROWS, (6,), (6,)],
    ),
    "matmul": (
        lambda a, b, bias: library.matmul(a, b, out(5, 3), bias, False, 2, 4, 2),
        [ROWS, (6, 3), (3,)],
    ),
    "paged_decode_attention": (
        paged,
        [(2, 2, 4), (2, 1, 4), (2, 1, 4), (4, 1, 3, 4), (4, 1, 3, 4)],
    ),
    "quantised_matmul": (quantised, [(3,), (2,)]),
    "rms_norm": (lambda *xs: library.rms_norm(*xs, out(*ROWS), 0.0, 2), [ROWS, (6,)]),
    "rope": (lambda *xs: library.rope(*xs, out(*HEADS), 2), [HEADS, (5, 2), (5, 2)]),
    "route_experts": (
        lambda x: library.route_experts(x, out(5, 2), out(5, 2, dtype=np.int32), True, 2)[0],
        [ROWS],
    ),
    "softmax": (lambda x: library.softmax(x, out(*ROWS), 2), [ROWS]),
    "swiglu": (lambda *xs: library.swiglu(*xs, out(*ROWS), 2, 4), [ROWS] * 2),
}
TIK = {
    "add": (lambda x, y: tik.add("float32", 64)(x, y, 200, out=out(200)), [(200,)] * 2),
    "gather": (lambda table: tik.gather(5, 9, 3)(table, ints(4, 0, 4)), [(5, 9)]),
    "reduce_sum": (lambda x: tik.reduce_sum(70)(x), [(70,)]),
    "softmax": (lambda x: tik.softmax(3, 11)(x), [(3, 11)]),
}
# These take only float16, whose finite differences are exact on a coarse grid of values.
TIK_HALF = {
    "matmul": (lambda a, b: tik.matmul(16, 16, 16)(a, b), [(16, 16)] * 2),
    "top_k": (lambda x: tik.top_k(2, 9, 3)(x)[0], [(2, 9)]),
    "transpose": (lambda x: tik.transpose(16, 32)(x), [(16, 32)]),
}
CASES = PYPTO | {f"tik.{name}": case for name, case in TIK.items()}


def marked(names):
    """Those that take longest to compile are left to `-m slow`."""
    slow = ("cached_attention", "flash_attention", "paged_decode_attention", "top_k")
    slow += ("gated_delta_rule", "grouped_matmul", "prefill_attention")
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]


def test_no_kernel_is_left_out():
    assert {*PYPTO, "likeliest"} == set(library.__all__)
    assert {*TIK, *TIK_HALF} == set(tik.__all__)


@pytest.mark.parametrize("mode", ["rev", pytest.param("fwd", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", marked(CASES))
def test_check_grads(name, mode):
    function, shapes = CASES[name]
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    check_grads(jax.jit(function), inputs, 1, [mode], 5e-3, 5e-3, eps=1e-2)


@pytest.mark.parametrize("name", marked(TIK_HALF))
def test_check_grads_in_float16(name):
    function, shapes = TIK_HALF[name]
    rng = np.random.default_rng(0)
    # Values lie 1/8 apart, so that no step reorders them.
    inputs = [
        rng.permutation(np.prod(s)).reshape(s).astype(np.float32) % 18 / 8 - 1 for s in shapes
    ]

    @jax.jit
    def widened(*arrays):
        return function(*(x.astype(np.float16) for x in arrays)).astype(np.float32)

    check_grads(widened, inputs, 1, ["rev"], 0.05, 0.05, eps=0.02 if name == "top_k" else 0.5)
