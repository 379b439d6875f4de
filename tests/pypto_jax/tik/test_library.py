"""The library's TIK operators, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pypto_jax import KernelError, tik
from pypto_jax.library import tik as operators
from tests.pypto_jax.tik.bench import noise

slow = pytest.mark.slow


def test_add_with_a_fixed_and_a_traced_length():
    tik.set_current_compile_soc_info("Ascend910")
    kernel, (x, y) = operators.add("float16", 256), noise(0, (2, 20_013))
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    np.testing.assert_array_equal(kernel(x, y, x.size, out=like), x + y)
    traced = jax.jit(lambda x, y, length: kernel(x, y, length, out=like))
    for length in (x.size, 8192, 300, 1, 0):
        got = np.asarray(traced(x, y, length))
        np.testing.assert_array_equal(got[:length], (x + y)[:length])
        assert not got[length + 15 :].any()


def test_add_in_place_and_under_grad_and_vmap():
    kernel, (x, y) = operators.add("float32", 128), noise(0, (2, 3, 1000), "float32")
    z = x[0].copy()
    kernel(z, y[0], 1000, out=z)
    np.testing.assert_array_equal(z, x[0] + y[0])

    def add(x, y):
        return kernel(x, y, 1000, out=jax.ShapeDtypeStruct((1000,), np.float32))

    np.testing.assert_array_equal(jax.vmap(add)(x, y), x + y)
    gradient = jax.grad(lambda x: jnp.sum(add(x, y[0]) ** 2))(x[0])
    np.testing.assert_allclose(gradient, 2 * z, 1e-6)


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(7, 203, "float32"), (5, 5, "float16"), pytest.param(64, 4096, "float16", marks=slow)],
)
def test_softmax(rows, columns, dtype):
    x = noise(0, (rows, columns), dtype) * 4 - 100
    e = np.exp(x.astype(np.float64) - x.max(1, keepdims=True))
    got = operators.softmax(rows, columns, dtype)(x)
    np.testing.assert_allclose(got, e / e.sum(1, keepdims=True), 10 * np.finfo(dtype).eps, 1e-7)


@pytest.mark.parametrize("length", [50_003, 5])
def test_reduce_sum(length):
    tik.set_current_compile_soc_info("Ascend910")
    x = np.random.default_rng(0).integers(-99, 99, length).astype(np.float32)
    assert operators.reduce_sum(length, 512)(x, out=jnp.ones(1)).tolist() == [x.sum()]


@pytest.mark.parametrize(("width", "dtype"), [(21, "float32"), (3, "int16")])
def test_gather(width, dtype):
    table = noise(0, (50, width), dtype)
    indices = np.random.default_rng(0).integers(0, 50, 603, np.int32)
    got = operators.gather(50, width, 603, dtype)(table, indices)
    np.testing.assert_array_equal(got, table[indices])


@pytest.mark.parametrize("shape", [(288, 160), (48, 16)])
def test_transpose_keeps_every_bit(shape):
    x = noise(0, shape, "uint16")
    got = operators.transpose(*shape)(x.view(np.float16))
    np.testing.assert_array_equal(np.asarray(got).view(np.uint16), x.T)


@pytest.mark.parametrize(
    ("columns", "k"),
    [(203, 20), pytest.param(4000, 2500, marks=slow), pytest.param(9, 3, marks=slow)],
)
def test_top_k(columns, k):
    x = np.round(noise(0, (5, columns)), 1) - 8
    values, indices = operators.top_k(5, columns, k)(x)
    order = np.argsort(-x, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(indices, order)
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1))


def test_matmul():
    a, b = noise(0, (144, 288)), noise(1, (160, 288))
    got = jax.jit(operators.matmul(144, 288, 160))(a, b)
    np.testing.assert_allclose(got, a.astype(np.float64) @ b.T.astype(np.float64), atol=1e-4)
    with pytest.raises(KernelError, match="multiples of 16"):
        operators.matmul(10, 16, 16)


@pytest.mark.parametrize(
    ("name", "sizes", "shape", "dtype"),
    [
        ("softmax", (3, 21), (3, 21), "float32"),
        pytest.param("top_k", (2, 203, 20), (2, 203), "float16", marks=pytest.mark.long),
        ("reduce_sum", (131, 64), (131,), "float32"),
        ("gather", (4, 21, 259), (4, 21), "float32"),
    ],
)
def test_a_ragged_last_block_steps_back(name, sizes, shape, dtype):
    tik.set_current_compile_soc_info("Ascend910")
    indices = [np.arange(259, dtype=np.int32) % 4] if name == "gather" else []
    findings = getattr(operators, name)(*sizes).findings(noise(0, shape, dtype), *indices)
    # A sum of one element has no room to step back in.
    expected = [("overhang", "total")] if name == "reduce_sum" else []
    assert [(finding.kind, finding.tensor) for finding in findings] == expected
