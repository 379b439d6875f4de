"""A tiny GPT-2 with random weights, against NumPy."""

import dataclasses

import jax
import numpy as np
import pytest

from pypto_jax import KernelError
from pypto_jax.models import gpt2
from pypto_jax.models.gpt2 import _model
from tests.pypto_jax.models import reference
from tests.pypto_jax.models.reference import TINY

TOKENS = np.random.default_rng(0).integers(0, TINY.vocabulary, 21)


@pytest.fixture
def model():
    return gpt2.Model.random(TINY)


def test_logits(model):
    wanted = reference.logits(TINY, model.weights, TOKENS[:-1])
    np.testing.assert_allclose(model.logits(TOKENS[:-1]), wanted, atol=2e-5)


def test_generation_matches_and_compiles_nothing_for_other_lengths(model):
    wanted = reference.continuation(model, TOKENS, 19)
    assert list(model.generate(TOKENS, 19)) == wanted and len(set(wanted)) > 3
    with jax.no_tracing():
        texts = {length: list(model.generate(TOKENS[:length], 4)) for length in (1, 16, 17)}
    assert texts == {n: reference.continuation(model, TOKENS[:n], 4) for n in texts}
    # The last chunk of this prompt overhangs the cache.
    long = np.tile(TOKENS, 2)[:37]
    assert list(model.generate(long, 3)) == reference.continuation(model, long, 3)
    assert list(model.generate(TOKENS, 0)) == []


def test_a_step_updates_the_cache_in_place_and_computes_only_in_kernels(model):
    cache = [tuple(jax.numpy.zeros((2, 40, 8)) for _ in "kv") for _ in range(TINY.layers)]
    places = [array.unsafe_buffer_pointer() for array in jax.tree.leaves(cache)]
    rest = np.int32([3]), np.int32(0), np.int32(0)
    eqns = _model._advance.trace(model, cache, *rest).jaxpr.eqns
    outside = {eqn.params["name"] if "jaxpr" in eqn.params else eqn.primitive.name for eqn in eqns}
    kernels = {"embed", "layer_norm", "matmul", "cached_attention", "axpy", "gelu", "likeliest"}
    moves = {"reshape", "transpose", "slice", "squeeze", "unstack", "_unstack", "dynamic_slice"}
    assert outside - moves == kernels
    updated, _ = _model._advance(model, cache, *rest)
    assert [array.unsafe_buffer_pointer() for array in jax.tree.leaves(updated)] == places


@pytest.mark.slow
def test_generation_stops_at_the_end_token(model):
    wanted = reference.continuation(model, TOKENS, 19)
    stopping = dataclasses.replace(model, config=dataclasses.replace(TINY, end_token=wanted[3]))
    assert list(stopping.generate(TOKENS, 19)) == wanted[: wanted.index(wanted[3]) + 1]


@pytest.mark.long
def test_descent_follows_the_gradient_and_lowers_the_loss(model):
    before = {name: np.array(x, np.float64) for name, x in model.weights.items()}
    model, first = model.descend(TOKENS, 0.125)
    np.testing.assert_allclose(first, reference.loss(TINY, before, TOKENS), 1e-5)
    rng = np.random.default_rng(1)
    for name, old in before.items():
        way = rng.standard_normal(old.shape)
        ends = [reference.loss(TINY, before | {name: old + h * way}, TOKENS) for h in (1e-6, -1e-6)]
        slope = np.sum((old - np.array(model.weights[name])) / 0.125 * way)
        np.testing.assert_allclose(slope, (ends[0] - ends[1]) / 2e-6, 1e-3, 1e-4, err_msg=name)
    for _ in range(4):
        model, last = model.descend(TOKENS, 0.125)
    assert last < 0.8 * first


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [
        ([], 1, "at least 1 integers"),
        ([[1]], 1, "one sequence"),
        ([1.5], 1, "integers"),
        ([53], 1, "0 to 52"),
        ([-1], 1, "0 to 52"),
        ([1, 2], 39, "41 tokens"),
        ([1], -1, "from 0 up"),
    ],
)
def test_bad_requests_are_refused_at_once(model, prompt, count, message):
    with pytest.raises(KernelError, match=message):
        model.generate(prompt, count)
