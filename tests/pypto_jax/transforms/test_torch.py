"""Kernels as differentiable torch functions."""

import dataclasses

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.library import tik

torch = pytest.importorskip("torch")


def test_first_and_second_gradients_match_torch_and_no_argument_changes():
    torch.manual_seed(0)
    x, weights, out = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8), torch.zeros(3, 8)

    def derivatives(softmax):
        y = softmax(x)
        (first,) = torch.autograd.grad((y * weights).sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(first.square().sum(), x)

    wanted = derivatives(lambda x: torch.softmax(x, -1))
    torch.testing.assert_close(derivatives(lambda x: library.softmax.as_torch()(x, out)), wanted)
    torch.testing.assert_close(derivatives(tik.softmax(3, 8).as_torch()), wanted)
    assert not out.any()


def test_nested_results_with_integers_constants_and_bfloat16():
    @pypto.jit
    def kernel(pair, counts, out, by):
        out[:] = pair[0] * pair[1] * by
        return {"out": out, "counts": counts + counts, "label": "done"}

    x = torch.tensor([1.0, 3.0], dtype=torch.bfloat16, requires_grad=True)
    like = jax.ShapeDtypeStruct((2,), jax.numpy.bfloat16)
    result = kernel.as_torch()([x, x], torch.tensor([2**40]), like, by=2.0)
    assert result["out"].tolist() == [2, 18] and result["label"] == "done"
    assert result["counts"].tolist() == [2**41] and not result["counts"].requires_grad
    result["out"].sum().backward()
    assert x.grad.tolist() == [4, 12]


def test_arrays_that_autograd_cannot_follow_are_refused():
    holder = dataclasses.make_dataclass("Holder", ["x"])(torch.ones(2, requires_grad=True))
    with pytest.raises(pypto.KernelError, match="inside an object"):
        pypto.jit(lambda holder: holder.x * 2.0).as_torch()(holder)
    with pytest.raises(pypto.KernelError, match="is a ndarray"):
        library.axpy.as_torch()(torch.ones(2), np.ones(2, np.float32))
    with pytest.raises(pypto.KernelError, match="float64"):
        library.axpy.as_torch()(torch.ones(2), torch.ones(2).double())
