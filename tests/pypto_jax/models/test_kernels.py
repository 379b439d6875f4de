"""The library kernels that the language model brought, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pypto_jax import library
from pypto_jax.testing import assert_in_place
from tests.support import normal


def test_embed_with_a_ragged_tile_and_too_few_positions():
    tokens, table, positions = np.int32([4, 0, 4, 2, 1]), normal(5, 6), normal(7, 6)
    out = np.full((5, 6), 9, np.float32)
    library.embed(tokens, table, positions, jnp.int32(3), out, tile_tokens=3)
    np.testing.assert_array_equal(out[:4], table[tokens[:4]] + positions[3:])
    assert (out[4] == 9).all()


def test_likeliest_takes_the_first_of_equals():
    logits = np.float32([[-3, -1, -1], [5, 2, 5]])
    assert library.likeliest(logits, np.zeros(2, np.int32)).tolist() == [1, 0]


def test_cross_entropy_of_large_logits():
    logits, targets = normal(3, 7) + 200, np.int32([6, 0, 3])
    shares = np.exp(logits.astype(np.float64))
    wanted = -np.log(shares[range(3), targets] / shares.sum(1)).mean()
    got = library.cross_entropy(logits, targets, np.zeros(1, np.float32))
    np.testing.assert_allclose(got, [wanted], 1e-5)


def test_cached_attention_ignores_the_unfilled_cache_and_marks_tokens_past_it():
    q, k, v = (normal(2, 12, 4, seed=seed) for seed in range(3))
    shares = np.tril(np.exp(q.astype(np.float64) @ k.transpose(0, 2, 1) / 2))
    wanted = shares / shares.sum(-1, keepdims=True) @ v
    wanted[:, 10:] = np.nan
    caches, out = np.full((2, 2, 10, 4), np.nan, np.float32), np.zeros((2, 3, 4), np.float32)
    for start in range(0, 12, 3):
        new = (x[:, start : start + 3] for x in (q, k, v))
        library.cached_attention(*new, jnp.int32(start), *caches, out, tile_k=4)
        np.testing.assert_allclose(out, wanted[:, start : start + 3], atol=1e-5)
    np.testing.assert_array_equal(caches, [k[:, :10], v[:, :10]])


@pytest.mark.cpu_form
def test_cached_attention_copies_no_cache():
    new, cache = (jax.ShapeDtypeStruct((12, n, 64), np.float32) for n in (1, 1024))
    assert_in_place(library.cached_attention, new, new, new, jnp.int32(5), cache, cache, new)
