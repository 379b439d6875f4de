"""Kernels in Flax's NNX modules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library

nnx = pytest.importorskip("flax.nnx")


@pypto.jit
def scale(x, weight):
    return x * weight


class Scale(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.full(4, 2.0))

    def __call__(self, x):
        return scale(x, self.weight)

    @pypto.jit
    def as_method(self, x):
        return x * self.weight


@pytest.mark.parametrize("method", ["__call__", "as_method"])
def test_a_module_trains(method):
    model, x = Scale(), jnp.arange(4.0)

    @nnx.jit
    def step(model):
        gradients = nnx.grad(lambda model: (getattr(model, method)(x) ** 2).sum())(model)
        weights = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda w, g: w - g / 32, weights, gradients))

    expected = np.full(4, 2.0)
    for _ in range(2):
        step(model)
        expected *= 1 - 2 * np.arange(4) ** 2 / 32
        np.testing.assert_allclose(getattr(model, method)(x), expected * np.arange(4))


def test_a_written_param_takes_its_new_value():
    weight = nnx.Param(jnp.ones(4))
    for call in (library.axpy, library.axpy, library.axpy.eager, library.axpy.check):
        assert call(jnp.ones(4), weight) is weight
    nnx.jit(lambda weight: library.axpy(jnp.ones(4), weight)[...])(weight)
    assert weight[...].tolist() == [6] * 4


def test_a_captured_param_is_never_stale():
    weight = nnx.Param(jnp.ones(4))
    kernel = pypto.jit(lambda x: x * pypto.from_jax(weight))
    for number in (1.0, 3.0):
        weight[...] = jnp.full(4, number)
        assert kernel(jnp.ones(4)).tolist() == [number] * 4
