"""Valid shapes through the ops, and padding that reaches neither results nor gradients."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.testing import assert_array_equal

import pypto_jax as pypto
from pypto_jax import experimental
from tests.pypto_jax.ops.harness import tensor

NAN, INF = np.nan, np.inf

RESHAPES = [
    ([4, 6], [3, 5], [4, 1, 6], [3, 1, 5]),
    ([4, 6], [3, 6], [24], [18]),
    ([4, 6], [3, 5], [24], [24]),
    ([24], [18], [4, 6], [3, 6]),
    ([24], [17], [4, 6], [4, 6]),
    ([4, 6], [2, 6], [6, 4], [3, 4]),
    ([4, 6], [1, 6], [6, 4], [6, 4]),
    ([4, 2, 3], [3, 1, 3], [4, 6], [3, 3]),
    ([1, 4, 6], [1, 3, 5], [4, 6], [3, 5]),
    ([1, 4, 6], [0, 3, 5], [4, 6], [0, 5]),
    ([4, 1], [3, 0], [4], [0]),
]


def test_reshape_infers_extents_that_are_known_only_at_run_time():
    @pypto.jit
    def kernel(valids):
        results = []
        for (shape, _, new, _), valid in zip(RESHAPES, valids, strict=True):
            counts = [valid[k] for k in range(len(shape))]
            tile = pypto.full(shape, 1, pypto.DT_FP32, valid_shape=counts).reshape(new)
            results.append(
                pypto.concat([pypto.full([1], n, pypto.DT_INT32) for n in tile.valid_shape])
            )
        return results

    results = kernel([np.array(valid, np.int32) for _, valid, _, _ in RESHAPES])
    assert [np.asarray(x).tolist() for x in results] == [want for *_, want in RESHAPES]


@given(mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=4, max_side=3))
def test_broadcasting_is_numpys(shapes):
    a, b = (np.arange(np.prod(shape)).reshape(shape) for shape in shapes.input_shapes)
    result = tensor(a) - tensor(b)
    assert result.valid_shape == shapes.result_shape
    assert_array_equal(result, a - b)


def ones(shape, valid):
    return pypto.full(shape, 1, pypto.DT_FP32, valid_shape=valid)


@pytest.mark.parametrize(
    ("result", "valid"),
    [
        (lambda: ones([4, 6], [3, 6]) + ones([4, 6], [4, 2]), [3, 2]),
        (lambda: ones([4, 6], [3, 5]) + ones([1, 6], [0, 6]), [3, 5]),
        (lambda: ones([4, 6], [3, 0]).sum(1, True), [3, 1]),
        (lambda: pypto.concat([ones([4, 6], [3, 6]), ones([4, 6], [2, 6])], 1), [2, 12]),
        (lambda: ones([4, 1], [3, 1]).expand_clone([4, 6], valid_shape=[9, 2]), [4, 2]),
        (lambda: ones([4, 6], [3, 5]).reshape([24], [7]), [7]),
        (lambda: pypto.pad(ones([4, 6], [3, 5]), (0, 1)), [4, 7]),
        (lambda: pypto.gathermask(ones([4, 8], [3, 5]), 4), [3, 1]),
        (lambda: pypto.interleave(ones([6], [4]), ones([6], [5]))[1], [2]),
        (lambda: pypto.deinterleave(ones([6], [6]), ones([6], [1]))[0], [4]),
    ],
)
def test_valid_shape_of_a_result(result, valid):
    assert result().valid_shape == valid


def test_a_view_past_the_end_does_not_shift():
    tile = pypto.view(pypto.arange(10), [4], [8])
    assert tile.valid_shape == [2]
    assert_array_equal(tile, [8, 9, 0, 0])


def test_assemble_keeps_the_rest_and_applies_a_list_in_order():
    out = pypto.full([4, 8], 7, pypto.DT_FP32)
    out.assemble(pypto.ones(1, 8), [2, 0])
    assert_array_equal(out.sum(), [176])
    pypto.assemble([(pypto.zeros(4, 8), [0, 0]), (ones([2, 2], [1, 2]), (3, 7))], out)
    assert_array_equal(np.argwhere(out), [[3, 7]])


def test_tiles_with_a_tail_reduce_and_multiply_rightly():
    @pypto.jit
    def kernel(x, a, b):
        peak, total = pypto.full([1], -INF, x.dtype), pypto.zeros(16, 16)
        for i in pypto.loop(2):
            peak[:] = pypto.maximum(peak, pypto.view(x, [8], [8 * i]).amax(0))
            total[:] = total + a.view([16, 256], [0, 256 * i]) @ b.view([256, 16], [256 * i, 0])
        return peak, total

    peak, total = kernel(np.full(10, -5, "f"), np.ones((16, 384), "f"), np.ones((384, 16), "f"))
    assert_array_equal(peak, [-5])
    assert_array_equal(total, 384)


def test_reductions_of_nothing():
    empty = tensor([NAN, NAN], valid=[0])
    assert_array_equal([empty.sum(0), empty.amax(0), empty.amin(0)], [[0], [-INF], [INF]])


def test_matmul_contracts_over_the_shorter_valid_depth():
    a, b = tensor([[1, 2, INF]]), tensor([[3], [4], [NAN]], valid=[2, 1])
    assert_array_equal(a @ b, [[11]])


def test_padding_ranks_after_infinities_and_nans():
    x = tensor([-INF, NAN, 1, 5, -5], valid=[3])
    assert_array_equal(pypto.topk(x, 3).indices, [1, 2, 0])
    assert_array_equal(pypto.topk(x, 3, largest=False).indices, [0, 2, 1])


def test_an_export_clamps_indices_on_reads_and_drops_them_on_writes():
    @pypto.jit
    def kernel(x, index):
        reads = x.gather(0, index), pypto.index_select(x, 0, index)
        return *reads, x.scatter(0, index, 9.0), x.index_add(0, index, x)

    arrays = np.float32([1, 2, 3]), np.int64([-1, 1, 2**32])
    with jax.enable_x64(True):
        results = jax.export.export(jax.jit(kernel))(*arrays).call(*arrays)
    assert_array_equal(results, [[1, 2, 3], [1, 2, 3], [1, 9, 3], [1, 4, 3]])


def test_a_paged_gather_reads_past_a_short_and_wide_view():
    cache = np.arange(24.0).reshape(8, 3)
    window = pypto.view(tensor(cache), [2, 4], [0, 0], valid_shape=[1, 3])
    tokens, table = tensor([[3, 0, -(2**31)]], "int32", [1, 2]), tensor([[2, 3]], "int32")
    rows = experimental.gather_in_ub(window, tokens, table, 2, -2)
    assert (rows.shape, rows.valid_shape) == ([3, 4], [2, 3])
    assert_array_equal(np.asarray(rows)[:2, :3], cache[[7, 4]])


UPDATES = {
    "scatter_update": lambda cache, at, row: cache.scatter_update(-2, at, row),
    "scatter_": lambda cache, at, row: cache.scatter_(0, at, row, reduce="add"),
    "index_add_": lambda cache, at, row: cache.index_add_(0, at.reshape([1]), row),
    "index_put_": lambda cache, at, row: pypto.index_put_(cache, [at.reshape([1])], row, True),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.cpu_form
def test_a_one_row_update_needs_no_copy_of_the_cache(name, dtype):
    @pypto.jit
    def kernel(cache, at, row):
        UPDATES[name](cache, at, row)

    cache = jax.ShapeDtypeStruct((2**16, 64), dtype)
    step = jax.jit(kernel, donate_argnums=0).lower(
        cache, np.ones((1, 1), "i"), np.ones((1, 64), dtype)
    )
    assert step.compile().memory_analysis().temp_size_in_bytes < 2**16


SMOOTH = {
    "log": lambda x: pypto.log(x) / x,
    "base 2": lambda x: pypto.log2(x) * pypto.exp2(x),
    "softmax": lambda x: pypto.softmax(x, -1) * x,
    "amax": lambda x: pypto.exp(x - x.amax(0, True)),
    "var": lambda x: x * pypto.var(x, -1, keepdim=True),
    "rms_norm": lambda x: pypto.rms_norm(x, epsilon=0.0),
    "matmul": lambda x: pypto.matmul(x, x, b_trans=True) @ x,
    "topk": lambda x: x * pypto.topk(x, 1).values,
    "cumprod": lambda x: x.cumprod(1),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_padding_stays_out_of_gradients(name):
    @pypto.jit
    def total(x, valid):
        return SMOOTH[name](pypto.view(x, valid_shape=[valid[0], valid[1]])).sum()

    def loss(x):
        return total(x, np.array([2, 3], np.int32))[0]

    x = np.float32([[1, 2, 1.5, NAN], [3, 0.5, 2.5, 0], [0, INF, -1, NAN]])
    want, loss, step = np.zeros_like(x), jax.jit(loss), 2**-6
    for at in np.ndindex(2, 3):
        nudge = np.zeros_like(x)
        nudge[at] = step
        want[at] = (loss(x + nudge) - loss(x - nudge)) / (2 * step)
    np.testing.assert_allclose(jax.grad(loss)(x), want, rtol=2e-3, atol=2e-3)


def test_a_cast_has_derivative_one_in_every_mode():
    narrow = pypto.jit(lambda x: pypto.cast(x, pypto.DT_FP16, pypto.CastMode.CAST_ROUND))
    assert_array_equal(jax.grad(lambda x: narrow(x).sum())(np.float32([0.1, -3.3])), [1, 1])
