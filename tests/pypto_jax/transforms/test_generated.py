"""Backward passes and batches of random Programs, against a NumPy interpreter's Jacobians."""

import random

import jax
import numpy as np
import pytest

from pypto_jax._call.functions import Recorded
from pypto_jax.kernels.report import NATIVE
from pypto_jax.tracing.passes.optimise import STEPS, optimise
from pypto_jax.tracing.passes.reverse import growing, sweep, tapes
from pypto_jax.tracing.replay.replay import replay
from tests.tracing.differentiable import FloatGenerator, jacobians
from tests.tracing.verify import verify


def seeds(quick, total):
    return [pytest.param(k, marks=[pytest.mark.slow] * (k >= quick)) for k in range(total)]


def problem(seed, monkeypatch):
    if seed % 2:  # Tapes so short that nearly every loop runs in segments, on several levels.
        monkeypatch.setattr(tapes, "MAX_SEGMENT", 2)
        monkeypatch.setattr(tapes, "_RADIXES", (2 + seed // 2 % 2,))
        monkeypatch.setattr(sweep, "TAPE_BYTES", 0)
    program, rng = FloatGenerator(seed).program(), random.Random(seed)
    moving, given = (tuple(k for k in range(4) if k == n or rng.random() < 0.7) for n in (0, 2))
    return program, Recorded(program, STEPS, "native"), moving, given


def sample(seed, program, given):
    rng = np.random.default_rng(seed)
    buffers = [*program.parameters, *(program.outputs[k] for k in given)]
    return [rng.standard_normal(buffer.shape, np.float32) for buffer in buffers]


def expected(program, arrays, moving, given):
    slopes = jacobians(program, arrays[:4])
    flat = sum(np.tensordot(g, slopes[k], g.ndim) for k, g in zip(given, arrays[4:], strict=True))
    parts = np.split(flat, np.cumsum([array.size for array in arrays[:3]]))
    return [parts[k].reshape(arrays[k].shape) for k in moving]


def assert_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4 * (1 + np.abs(b).max()))


def natively(function):
    verify(function.for_native)
    plan = function.plan("cpu")
    if plan.backend != NATIVE and function.looped.body:
        assert function.why_left_to_jax(), plan.why_not_native
    return plan.run


@pytest.mark.parametrize("seed", seeds(6, 400))
def test_native_gradients(seed, monkeypatch):
    program, function, moving, given = problem(seed, monkeypatch)
    arrays = sample(seed, program, given)
    got = natively(function.vjp(moving, given))(*arrays)
    assert_close(got, expected(program, arrays, moving, given))


@pytest.mark.parametrize("seed", seeds(6, 200))
def test_tapes_that_grow(seed, monkeypatch):
    monkeypatch.setattr(growing, "_is_swept", lambda *_: True)
    test_native_gradients(seed, monkeypatch)


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_the_backward_program_as_xla(seed, monkeypatch):
    program, function, moving, given = problem(seed, monkeypatch)
    arrays, backward = sample(seed, program, given), function.vjp(moving, given).looped
    got = jax.jit(replay(optimise(backward, frozenset(["forward", "batch"])).program))(*arrays)
    assert_close(got, expected(program, arrays, moving, given))


@pytest.mark.parametrize("seed", seeds(2, 60))
def test_a_batch_of_gradients_and_the_gradient_of_a_batch(seed, monkeypatch):
    program, function, moving, given = problem(seed, monkeypatch)
    flags = (True, bool(seed & 2), bool(seed & 4), bool(seed & 8), *[True] * len(given))
    first, second = sample(seed, program, given), sample(seed + 1, program, given)
    second = [b if flag else a for a, b, flag in zip(first, second, flags, strict=True)]
    stacked = [np.stack([a, b]) if f else a for a, b, f in zip(first, second, flags, strict=True)]
    each = [expected(program, arrays, moving, given) for arrays in (first, second)]
    each = list(map(np.stack, zip(*each, strict=True)))
    assert_close(natively(function.vjp(moving, given).vmap(2, flags))(*stacked), each)
    summed = [x if flags[k] else x.sum(0) for k, x in zip(moving, each, strict=True)]
    assert_close(natively(function.vmap(2, flags[:4]).vjp(moving, given))(*stacked), summed)
