"""Whole-array work goes a few rows at a time where that keeps its meaning."""

import random

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.kernels.cpu import fusion
from tests.kernels.cpu.native import needs_native
from tests.kernels.cpu.test_windows import seeds
from tests.support import normal, temporary_bytes

pytestmark = needs_native


@pytest.mark.cpu_form
def test_a_softmax_without_loops_needs_no_large_temporary():
    kernel = pypto.jit(lambda x: x.move(pypto.softmax(x, -1)))
    x = normal(3, 337, 1000)
    assert temporary_bytes(kernel, x) < x.nbytes // 8
    weights = np.exp(x)
    np.testing.assert_allclose(kernel(x), weights / weights.sum(-1, keepdims=True), rtol=1e-5)


def random_step(draw):
    """The same step for PyPTO and NumPy, on cubes, so that any axis can meet any other."""
    axis, other = draw.sample(range(3), 2) if draw.random() < 0.3 else (2, 1)
    return draw.choice(
        [
            (
                lambda a, b: a - pypto.amax(b, axis, True),
                lambda a, b: a - b.max(axis, keepdims=True),
            ),
            (lambda a, b: pypto.cumsum(a, axis), lambda a, b: a.cumsum(axis)),
            (
                lambda a, b: a + pypto.transpose(b, axis, other),
                lambda a, b: a + b.swapaxes(axis, other),
            ),
            (lambda a, b: pypto.matmul(a, b, pypto.DT_FP32), np.matmul),
            (lambda a, b: pypto.floor(a / 3.0) + b, lambda a, b: np.floor(a / 3) + b),
            (lambda a, b: a + b[1:2], lambda a, b: a + b[1:2]),
            (
                lambda a, b: pypto.concat([a[3:], b[:3]], 0),
                lambda a, b: np.concatenate([a[3:], b[:3]]),
            ),
        ]
    )


@pytest.mark.parametrize("seed", seeds(20, 600))
def test_random_chains_cut_into_tiny_chunks(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(fusion, "_LARGE", 1)
    monkeypatch.setattr(fusion, "_CHUNK", draw.choice([11, 40, 250]))
    steps = [
        (random_step(draw), draw.randrange(k + 2), draw.choice([None, None, 0, 1]))
        for k in range(6)
    ]

    def body(language, clip, *arrays):
        values = list(arrays)
        for step, other, target in steps:
            values.append(clip(step[language](values[-1], values[other]), -50.0, 50.0))
            if target is not None:
                arrays[target][:] = values[-1]
        return values[-1]

    given = np.random.default_rng(seed).integers(-3, 4, (2, 11, 11, 11)).astype(np.float32)
    expected = given.copy()
    kernel = pypto.jit(lambda x, y: (body(0, pypto.clip, x, y), x, y)).with_settings(cpu="native")
    np.testing.assert_array_equal(kernel(*given)[0], body(1, np.clip, *expected))
    np.testing.assert_array_equal(given, expected)
