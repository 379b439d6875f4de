"""Empty batches, and attention on scores at the ends of fp32's range."""

import jax
import numpy as np
import pytest

from pypto_jax import library
from tests.pypto_jax.library.test_kernels import assert_close, blank, normal

ROWS, HEADS, CACHE = (0, 8), (2, 0, 8), (3, 2, 4, 8)
# The arguments, as shapes or as shapes with a dtype, and the positions of those that are written.
EMPTY = {
    "add_rms_norm_quantise": ([ROWS, (8,), ROWS, (ROWS, "int8"), (0,)], [2, 3, 4]),
    "axpy": ([ROWS] * 2, [1]),
    "cached_attention": ([*[HEADS] * 3, 0, (2, 4, 8), (2, 4, 8), HEADS], [4, 5, 6]),
    "embed": ([((0,), "int32"), (4, 8), (4, 8), 0, ROWS], [4]),
    "flash_attention": ([(0, 4, 8)] * 4, [3]),
    "gated_delta_rule": ([*[HEADS] * 3, (2, 0), (2, 0), (2, 8, 8), HEADS], [5, 6]),
    "gelu": ([ROWS] * 2, [1]),
    "grouped_matmul": ([ROWS, (2, 8, 8), ((2,), "int32"), ROWS], [3]),
    "layer_norm": ([ROWS, (8,), (8,), ROWS], [3]),
    "likeliest": ([ROWS, ((0,), "int32")], [1]),
    "matmul": ([ROWS, (8, 8), ROWS], [2]),
    "paged_decode_attention": (
        [*[(0, 2, 8)] * 3, CACHE, CACHE, ((0, 2), "int32"), ((0,), "int32"), (0, 2, 8)],
        [3, 4, 7],
    ),
    "prefill_attention": ([*[(0, 2, 8)] * 3, ((1,), "int32"), (0, 2, 8)], [4]),
    "quantised_matmul": ([(ROWS, "int8"), (0,), ((8, 8), "int8"), (8,), ROWS], [4]),
    "rms_norm": ([ROWS, (8,), ROWS], [2]),
    "rope": ([HEADS, (0, 4), (0, 4), HEADS], [3]),
    "route_experts": ([ROWS, (0, 2), ((0, 2), "int32")], [1, 2]),
    "softmax": ([ROWS] * 2, [1]),
    "swiglu": ([ROWS] * 3, [2]),
    "write_cache": ([(0, 2, 8), ((0,), "int32"), CACHE], [2]),
}


def argument(spec, xp):
    if isinstance(spec, int):
        return spec
    return xp.ones(*spec) if isinstance(spec[0], tuple) else xp.ones(spec, "float32")


@pytest.mark.parametrize("xp", [np, jax.numpy], ids=["NumPy", "JAX"])
@pytest.mark.parametrize("name", sorted(set(library.__all__) - {"cross_entropy"}))
def test_an_empty_batch_changes_nothing(name, xp):
    specs, written = EMPTY[name]
    results = jax.tree.leaves(getattr(library, name)(*(argument(spec, xp) for spec in specs)))
    for result, position in zip(results, written, strict=True):
        np.testing.assert_array_equal(result, argument(specs[position], np), strict=True)


def test_the_mean_loss_of_no_rows_is_nan():
    out = np.zeros(1, np.float32)
    library.cross_entropy(np.ones(ROWS, np.float32), np.ones(0, np.int32), out)
    assert np.isnan(out).all()


def flash(q, k, v):
    return library.flash_attention(q[None], k[None], v[None], blank((1, 16, 8)), tile_k=4)[0, -1]


def prefill(q, k, v):
    qkv, out = (x[:, None] for x in (q, k, v)), blank((16, 1, 8))
    return library.prefill_attention(*qkv, np.int32([0, 16]), out, tile_k=4)[-1, 0]


def cached(q, k, v):
    new, caches = (x[None, -1:] for x in (q, k, v)), (x[None].copy() for x in (k, v))
    return library.cached_attention(*new, 15, *caches, blank((1, 1, 8)), tile_k=4)[2][0, 0]


def paged(q, k, v):
    new, caches = (x[None, -1:] for x in (q, k, v)), (x.reshape(4, 1, 4, 8).copy() for x in (k, v))
    tables = np.int32([range(4)]), np.int32([15])
    return library.paged_decode_attention(*new, *caches, *tables, blank((1, 1, 8)))[2][0, 0]


@pytest.mark.parametrize("last_token", [flash, prefill, cached, paged])
def test_attention_survives_huge_scores_and_a_first_tile_that_is_wholly_masked(last_token):
    (v,), q, k = normal("float32", (16, 8)), *np.zeros((2, 16, 8), np.float32)
    q[:, 0] = 1.7e18
    for keys, seen in [
        (np.arange(16) % 7 * 3e19, [6, 13]),
        (np.full(16, -1.9e20), range(16)),
        ([-np.inf] * 6 + [0] * 10, range(6, 16)),
    ]:
        k[:, 0] = keys
        assert_close(last_token(q, k, v), v[list(seen)].mean(0))
