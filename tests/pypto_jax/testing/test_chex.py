"""chex's own assertions and variants, on Tensors and kernels."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.library import tik

# Each assertion, with what holds for a [3, 4] fp32 tensor and what does not.
ASSERTIONS = [
    (chex.assert_shape, (3, 4), (2, 4)),
    (chex.assert_shape, (None, 4), (None, 5)),
    (chex.assert_shape, ({3, 5}, ...), ({2, 5}, ...)),
    (chex.assert_tree_shape_prefix, (3,), (4,)),
    (chex.assert_tree_shape_suffix, (4,), (3,)),
    (chex.assert_rank, 2, 3),
    (chex.assert_size, 12, 11),
    (chex.assert_type, jnp.float32, jnp.float16),
    (chex.assert_type, pypto.DT_FP32, pypto.DT_INT32),
    (chex.assert_type, float, int),
    (lambda x, n: chex.assert_axis_dimension(x, 0, n), 3, 4),
    (lambda x, n: chex.assert_axis_dimension_gt(x, 0, n), 2, 3),
    (lambda x, shape: chex.assert_equal_shape([x, np.zeros(shape)]), (3, 4), (4, 4)),
    (lambda x, shape: chex.assert_equal_shape([np.zeros(shape), x]), (3, 4), (4, 4)),
    (lambda x, shape: chex.assert_equal_shape([x, pypto.zeros(*shape)]), (3, 4), (4, 4)),
    (lambda x, shape: chex.assert_equal_rank([x, np.zeros(shape)]), (1, 1), (1,)),
    (lambda x, shape: chex.assert_is_broadcastable(x.shape, shape), (2, 3, 4), (2, 4)),
]


@pytest.mark.parametrize("mode", ["eager", "recording", "dynamic"])
@pytest.mark.parametrize(("assertion", "right", "wrong"), ASSERTIONS)
def test_assertions_pass_and_fail_on_tensors(assertion, right, wrong, mode):
    @pypto.jit
    def dynamic(x: pypto.Tensor([pypto.DYNAMIC, 4], pypto.DT_FP32), expected):
        assertion(x, expected[0]())

    def check(expected):
        x = np.zeros((3, 4), np.float32)
        if mode == "eager":
            assertion(pypto.from_numpy(x), expected)
        elif mode == "recording":
            pypto.jit(lambda x: assertion(x, expected)).explain(x)
        else:
            dynamic.explain(x, [lambda: expected])

    check(right)
    with pytest.raises(AssertionError):
        check(wrong)


class TestVariants(chex.TestCase):
    @chex.all_variants
    def test_both_languages(self):
        assert self.variant(library.axpy)(jnp.ones(4), jnp.arange(4.0)).tolist() == [1, 2, 3, 4]
        assert self.variant(tik.reduce_sum(8))(jnp.arange(8.0)).tolist() == [28]

    @chex.all_variants
    def test_an_output_of_zeros(self):
        x = jnp.ones((1, 4))
        for _ in range(2):
            assert self.variant(library.softmax)(x, jnp.zeros_like(x)).tolist() == [[0.25] * 4]


@pytest.mark.parametrize("way", ["__call__", "check", "eager"])
def test_a_host_view_of_a_jax_array_is_never_written(way):
    call, zeros = getattr(library.softmax, way), jnp.zeros((1, 4))
    x, out = np.ones((1, 4), np.float32), jax.device_get(zeros)
    for _ in range(2):
        assert call(x, out).tolist() == [[0.25] * 4]
    with pytest.raises(pypto.KernelError, match="read-only"):
        call(x, out)
    assert not out.any() and not zeros.any()


def test_max_traces_under_pypto_jit_counts_recordings():
    chex.clear_trace_counter()

    @pypto.jit
    @chex.assert_max_traces(n=1)
    def shift(x, by):
        if by > 0:
            x[:] = x + 1.0

    x = np.zeros(2, np.float32)
    for by in (1, 0, 5):
        shift(x, jnp.int32(by))
    assert x.tolist() == [2, 2]
    with pytest.raises(AssertionError, match="'shift' is traced > 1 times"):
        shift(np.zeros(3, np.float32), jnp.int32(1))
    chex.clear_trace_counter()
    assert shift(np.zeros(3, np.float32), jnp.int32(1)).tolist() == [1, 1, 1]


def test_max_traces_over_a_kernel_counts_traces():
    chex.clear_trace_counter()
    function = jax.jit(chex.assert_max_traces(library.axpy, n=1))
    for alpha in (1.0, 2.0):
        assert function(jnp.ones(2), jnp.ones(2), alpha).tolist() == [1 + alpha] * 2
    with pytest.raises(AssertionError, match="traced > 1 times"):
        function(jnp.ones(3), jnp.ones(3), 1.0)


TREE_ASSERTIONS = [
    chex.assert_trees_all_close,
    chex.assert_trees_all_close_ulp,
    chex.assert_trees_all_equal,
    chex.assert_trees_all_equal_dtypes,
    chex.assert_trees_all_equal_shapes,
    chex.assert_trees_all_equal_sizes,
]


@pytest.mark.parametrize("assertion", TREE_ASSERTIONS)
def test_trees_of_tensors_are_compared(assertion):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    other = x[:2].astype(np.int32) if "equal_" in assertion.__name__ else x + 1
    tree = {"x": pypto.from_numpy(x)}
    for same in ({"x": x}, {"x": jnp.asarray(x)}, tree):
        assertion(tree, same)
        assertion(same, tree)
    with pytest.raises(AssertionError):
        assertion(tree, {"x": pypto.from_numpy(other)})


def test_a_tree_of_tensors_is_tested_for_nans():
    chex.assert_tree_all_finite([pypto.ones(2)])
    with pytest.raises(AssertionError, match="non-finite"):
        chex.assert_tree_all_finite([pypto.from_numpy(np.float32([1, np.nan]))])


@pytest.mark.parametrize(
    "use", [np.sum, np.any, str, np.float32, lambda a: a * 2, lambda a: a == 0, lambda a: a.max()]
)
def test_numpy_gets_no_numbers_from_a_recorded_tensor(use):
    with pytest.raises(pypto.KernelError, match="no data while"):
        pypto.jit(lambda x: use(np.asarray(x))).explain(np.ones((3, 4), np.float32))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_tensors_are_compared_strictly_and_in_ulps(dtype):
    x = jnp.ones(4, dtype)
    tensor, near = pypto.from_jax(jnp.ones(4, dtype)), jnp.nextafter(x, x * 2)
    for pair in ((tensor, x), (x, tensor)):
        chex.assert_trees_all_equal(*pair, strict=True)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_equal(tensor, np.ones(4, np.int32), strict=True)
    chex.assert_trees_all_close_ulp(tensor, near, maxulp=1)
    chex.assert_trees_all_close_ulp(near, tensor, maxulp=1)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_close_ulp(tensor, jnp.nextafter(near, x * 2), maxulp=1)
