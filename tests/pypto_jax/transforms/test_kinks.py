"""Derivatives where functions have kinks, and sums of many 16-bit gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import tik

X = np.float32([-2, -1, -0.0, 0, 1, 2])
# torch's derivatives at X.
KINKS = {
    "abs": (pypto.abs, [-1, -1, 0, 0, 1, 1]),
    "relu": (pypto.relu, [0, 0, 0, 0, 1, 1]),
    "lrelu": (lambda x: pypto.lrelu(x, 0.25), [0.25] * 4 + [1, 1]),
    "prelu": (lambda x: pypto.prelu(x, pypto.ones(1) / 4), [0.25] * 4 + [1, 1]),
    "clip": (lambda x: pypto.clip(x, -1.0, 1.0), [0, 1, 1, 1, 1, 0]),
    "clip's bound": (lambda x: pypto.clip(pypto.ones(6), x), [0, 0, 0, 0, 0, 1]),
    "maximum": (lambda x: pypto.maximum(x, 1.0), [0, 0, 0, 0, 0.5, 1]),
    "minimum": (lambda x: pypto.minimum(x, 1.0), [1, 1, 1, 1, 0.5, 0]),
    "amax": (lambda x: pypto.amax(x * x, 0), [-2, 0, 0, 0, 0, 2]),
    "x ** 0": (lambda x: x**0 + x**0.0 + x ** pypto.zeros(6), [0] * 6),
    "atan2": (lambda x: pypto.atan2(x, x * x), [-0.2, -0.5, 0, 0, -0.5, -0.2]),
}
FORMS = {
    "native": lambda kernel: kernel,
    "xla": lambda kernel: kernel.with_settings(cpu="xla"),
    "as written": lambda kernel: kernel.with_settings(cpu="xla", steps=()),
    "eager": lambda kernel: kernel.eager,
}
SOME_LONG = [pytest.param(x, marks=[pytest.mark.long] * (x != "native")) for x in FORMS]


@pytest.mark.parametrize("form", SOME_LONG)
@pytest.mark.parametrize("name", KINKS)
def test_kinks_have_torchs_derivatives(name, form):
    body, expected = KINKS[name]
    kernel = FORMS[form](pypto.jit(lambda x: body(x)))
    for derivative in (jax.grad, jax.jacfwd)[: 1 + (form == "xla")]:
        got = derivative(lambda x: kernel(x).sum())(jnp.asarray(X))
        np.testing.assert_allclose(got, expected, atol=1e-6)


def test_tiks_kinks_are_the_same():
    t = tik.Tik()
    x, y = (t.Tensor("float32", (8,), tik.scope_gm, name) for name in "xy")
    a, b = (t.Tensor("float32", (8,), tik.scope_ubuf, name) for name in "ab")
    t.data_move(a, x, 0, 1, 1, 0, 0)
    t.vec_abs(8, b, a, 1, 8, 8)
    t.vec_relu(8, a, a, 1, 8, 8)
    t.vec_add(8, a, a, b, 1, 8, 8, 8)
    t.data_move(y, a, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("kinks", [x], [y])
    got = jax.grad(lambda x: kernel(x).sum())(jnp.asarray(np.pad(X, (0, 2))))
    assert got.tolist() == [-1, -1, 0, 0, 2, 2, 0, 0]


ROWS = 4096


def selected(table, index):
    return pypto.index_select(table, 0, index)


def gathered(table, index):
    return pypto.gather(table, 0, pypto.expand_clone(pypto.unsqueeze(index, 1), [ROWS, 8]))


def in_tiles(table, index):
    out = pypto.Tensor([ROWS, 8], table.dtype)
    for row in pypto.loop(0, ROWS, 8):
        out[row:] = pypto.index_select(table, 0, index[row : row + 8])
    return out


def loaded_once(table, index):
    out, first = pypto.Tensor([ROWS, 8], table.dtype), table[0:1] * 1.0
    for row in pypto.loop(0, ROWS, 8):
        out[row:] = pypto.expand_clone(first, [8, 8])
    return out


@pytest.mark.parametrize("form", SOME_LONG)
@pytest.mark.parametrize("body", [selected, gathered, in_tiles, loaded_once])
def test_a_bf16_tables_gradient_is_summed_in_fp32(body, form):
    if form == "eager" and body in (in_tiles, loaded_once):
        body = lambda table, index: pypto.concat([table[0:1] for _ in range(320)], 0)  # noqa: E731
    kernel, index = FORMS[form](pypto.jit(body)), jnp.zeros(ROWS, jnp.int32)
    result, pull = jax.vjp(lambda table: kernel(table, index), jnp.ones((4, 8), jnp.bfloat16))
    (gradient,) = pull(jnp.ones_like(result))
    assert gradient[:, 0].tolist() == [len(result), 0, 0, 0]
