"""`assert_gradient_matches` passes right backward kernels, and points into wrong ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import tik
from pypto_jax.testing import assert_gradient_matches
from tests.support import line_of, normal

X, W = normal(10, 8), normal(1, 8) + 4


@pypto.jit
def forward(x, w, out, by=2.0):
    pypto.set_vec_tile_shapes(4, 8)
    for row in pypto.loop(0, 10, 4):
        out[row:] = pypto.exp(x[row : row + 4]) * w * by


@pypto.jit
def backward(dy, out, w, dx, grad_w, slip=0.0):
    pypto.set_vec_tile_shapes(4, 8)
    for row in pypto.loop(0, 10, 4):
        both = dy[row : row + 4] * out[row : row + 4]
        grad_w[:] = grad_w + pypto.sum(both, 0, keepdim=True) / w
        if row == 4:
            dx[row:] = both + slip
        else:
            dx[row:] = both


def test_a_right_kernel_passes_and_changes_no_argument():
    out = np.zeros_like(X)
    assert_gradient_matches(forward, backward, X, W, out, by=3.0)
    like = jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert_gradient_matches(forward, backward, jnp.array(X), jnp.array(W), like)
    assert not out.any()


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_mismatch_names_the_worst_element_its_tile_and_its_line(wrapped):
    def function(d_out, out, w, dx, dw):
        backward(d_out, out, w, dx, dw, 0.5)

    wrong, given = (function, {}) if wrapped else (backward, {"slip": 0.5})
    with pytest.raises(AssertionError) as caught:
        assert_gradient_matches(forward, wrong, X, W, np.zeros_like(X), given=given)
    text, line = str(caught.value), line_of(backward.__wrapped__, "both + slip")
    assert "`dx`: 32 of 80 elements differ" in text and "w`" not in text
    assert any(f"The worst is at [{row}, " in text for row in range(4, 8))
    assert "That one was written in the tile dx[4:8" in text and f"{__file__}:{line}\n" in text


def test_returned_gradients_are_matched_by_order_or_by_name():
    def by_order(d_out, out):
        return d_out * out

    def by_name(d_out, x, by):
        return {"w": (d_out * np.exp(x)).sum(0) * by}

    for function in (by_order, pypto.jit(by_order), by_name):
        assert_gradient_matches(forward, function, X, W, np.zeros_like(X))
    with pytest.raises(AssertionError, match="outside any kernel"):
        assert_gradient_matches(forward, lambda d_out: d_out * 2, X, W, np.zeros_like(X))


def test_a_backward_pass_that_cannot_be_checked_is_refused():
    for function, error, text in (
        (lambda d_out, scratch: d_out, pypto.KernelError, "takes `scratch`"),
        (lambda x: x, pypto.KernelError, "gradient of no result"),
        (lambda d_out: None, AssertionError, "gives 0 arrays"),
        (lambda d_out, dx: None, AssertionError, "80 of 80"),
    ):
        with pytest.raises(error, match=text):
            assert_gradient_matches(forward, function, X, W, np.zeros_like(X))


def product(name, first, second, result, factor):
    t = tik.Tik()
    gm = {n: t.Tensor("float32", (64,), name=n, scope=tik.scope_gm) for n in (first, second)}
    out = t.Tensor("float32", (64,), name=result, scope=tik.scope_gm)
    a, b = (t.Tensor("float32", (64,), name=n, scope=tik.scope_ubuf) for n in "ab")
    t.data_move(a, gm[first], 0, 1, 8, 0, 0)
    t.data_move(b, gm[second], 0, 1, 8, 0, 0)
    t.vec_mul(64, a, a, b, 1, 8, 8, 8)
    t.vec_muls(64, a, a, factor, 1, 8, 8)
    t.data_move(out, a, 0, 1, 8, 0, 0)
    return t.BuildCCE(name, inputs=[*gm.values()], outputs=[out])


def test_tik_kernels():
    square, x = product("square", "x", "x", "y", 1.0), normal(64)
    assert_gradient_matches(square, product("right", "x", "dy", "dx", 2.0), x)
    with pytest.raises(AssertionError, match=r"t.data_move\(out, a"):
        assert_gradient_matches(square, product("wrong", "x", "dy", "dx", 1.0), x)


def test_torch_tensors_in_bfloat16():
    torch = pytest.importorskip("torch")
    x, w = (torch.tensor(a, dtype=torch.bfloat16, requires_grad=True) for a in (X, W))
    assert_gradient_matches(forward, backward, x, w, torch.zeros_like(x))
