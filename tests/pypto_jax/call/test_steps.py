"""What the optimisation steps make of kernels in both languages, and that values survive."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.library import tik as operators
from tests.support import equations, line_of, normal, temporary_bytes


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def primitives(kernel, *args, **kwargs):
    run = kernel.with_settings(cpu="xla").explain(*args, platform="cpu", **kwargs).run
    arrays = [x for x in (*args, *kwargs.values()) if hasattr(x, "shape")]
    return [eqn.primitive.name for eqn in equations(jax.make_jaxpr(run)(*arrays))]


@pypto.jit
def unrolled_rows(x, out):
    for row, k in pypto.loop_unroll(x.shape[0], unroll_list=[8, 4]):
        out[row:] = pypto.exp(x[row : row + k])


@pypto.jit
def product_with_cases(a, b, out):
    for i in pypto.loop(0, a.shape[0], 16):
        total = pypto.tensor([16, b.shape[1]], pypto.DT_FP32)
        for k in pypto.loop(0, a.shape[1], 32):
            part = pypto.view(a, [16, 32], [i, k]) @ pypto.view(b, [32, b.shape[1]], [k, 0])
            if pypto.is_loop_begin(k):
                total[:] = part
            else:
                total[:] = total + part
            if pypto.is_loop_end(k):
                pypto.assemble(total, [i, 0], out)


COLLAPSING = {
    "gelu": (library.gelu, [spec(1001, 1003)] * 2, {}, "erf"),
    "softmax": (library.softmax, [spec(1001, 1003)] * 2, {}, "exp"),
    "loop_unroll": (unrolled_rows, [spec(1007, 8)] * 2, {}, "exp"),
    "matmul": (library.matmul, [spec(700, 700)] * 3, {}, "dot_general"),
    "first and last cases": (product_with_cases, [spec(100, 100)] * 3, {}, "dot_general"),
    "tik add": (operators.add(tile=64), [spec(10003)] * 2 + [10003], {"out": spec(10003)}, "add"),
}


@pytest.mark.parametrize("kernel, args, kwargs, core", COLLAPSING.values(), ids=COLLAPSING)
@pytest.mark.cpu_form
def test_ragged_tile_loops_become_one_expression(kernel, args, kwargs, core):
    found = primitives(kernel, *args, **kwargs)
    assert found.count(core) == 1 and not {"scan", "while", "dynamic_update_slice"} & set(found)
    assert {"scan", "while"} & set(primitives(kernel.with_settings(steps=()), *args, **kwargs))


def test_a_collapsed_sum_of_products_is_right():
    a, b = normal(100, 100), normal(100, 100, seed=1)
    assert_allclose(product_with_cases(a, b, spec(100, 100)), a @ b, atol=1e-4)


@pytest.mark.cpu_form
def test_explain_names_the_line_that_keeps_a_loop_in_order():
    @pypto.jit
    def running(x):
        for i in pypto.loop(1, 8, parallel=True):
            before = x[i - 1]
            x[i] = before * 2

    text = str(running.explain(spec(8, 4)))
    assert "runs in order" in text and f":{line_of(running, 'before =')}" in text
    assert_array_equal(running(np.ones((8, 4), np.float32))[:, 0], 2 ** np.arange(8))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.cpu_form
def test_flash_attention_never_holds_the_score_matrix(causal):
    def attend(out, q, k, v):
        return library.flash_attention(q, k, v, out, causal=causal)

    assert temporary_bytes(attend, *[spec(8, 4096, 64)] * 4) < 64 * 2**20


@pytest.mark.cpu_form
def test_collapsing_stops_short_of_a_huge_temporary():
    @pypto.jit
    def nearest(out, points):
        for row in pypto.loop(0, points.shape[0], 64):
            products = pypto.matmul(points[row : row + 64], points, pypto.DT_FP32, b_trans=True)
            out[row:] = pypto.amax(products, 1, True)

    assert temporary_bytes(nearest, spec(16384, 1), spec(16384, 8)) < 64 * 2**20
    points = normal(4096, 8)
    assert_allclose(nearest(spec(4096, 1), points)[:, 0], (points @ points.T).max(1), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.cpu_form
def test_large_16_bit_rows_are_chunked_or_streamed_and_still_rounded(dtype):
    x = normal(2051, 2048).astype(jax.numpy.dtype(dtype))
    weights = np.exp(x.astype(np.float32))
    chained = jax.jit(lambda x: library.softmax(x, x).astype(np.float32))(x)
    assert_allclose(chained, weights / weights.sum(1, keepdims=True), rtol=2**-7, atol=1e-7)
    assert_array_equal(chained, np.asarray(chained).astype(x.dtype).astype(np.float32))
    assert temporary_bytes(lambda out, x: library.softmax(x, out), x, x) < 2 * x.nbytes


@pytest.mark.cpu_form
def test_a_large_concatenation_needs_no_temporary():
    kernel = pypto.jit(lambda out, x: out.move(pypto.concat([x + 1, x[:, 0:24] * 2], 1)))
    x = normal(1024, 1000)
    assert_array_equal(kernel(spec(1024, 1024), x), np.hstack([x + 1, x[:, :24] * 2]))
    assert temporary_bytes(kernel, spec(1024, 1024), x) < 1024


def test_unknown_steps_are_refused():
    with pytest.raises(ValueError, match="no steps"):
        unrolled_rows.with_settings(steps=["fuse"])
