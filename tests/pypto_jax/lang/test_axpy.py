import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pypto_jax as pypto
from tests.support import equations, normal, temporary_bytes

FP32, FP16 = pypto.DT_FP32, pypto.DT_FP16
PAIRS = [(np.float32, np.float32), (np.float16, np.float16), (np.float32, np.float16)]


@pypto.jit
def saxpy(y, x, alpha: float, tile=None):
    if tile:
        pypto.set_vec_tile_shapes(*tile)
    y.axpy_(x, alpha)


def expected(y, x, alpha):
    scale = np.float32(y.dtype.type(alpha))
    return (y.astype(np.float32) + scale * x.astype(np.float32)).astype(y.dtype)


def in_kernel(y, x, alpha):
    return saxpy(jnp.array(y), jnp.array(x), alpha)


def at_module_level(y, x, alpha):
    return pypto.axpy_(pypto.from_numpy(y.copy()), pypto.from_numpy(x), alpha)


def under_jit(y, x, alpha):
    return jax.jit(lambda y, x: pypto.from_jax(y).axpy_(pypto.from_jax(x), alpha).to_jax())(y, x)


EVERY_WAY = pytest.mark.parametrize("run", [in_kernel, at_module_level, under_jit])


@EVERY_WAY
def test_basic_example(run):
    y, x = np.float32([[1, 2, 3]]), np.float32([[2, 3, 4]])
    assert_array_equal(run(y, x, 2.0), [[5, 8, 11]])
    pypto.set_vec_tile_shapes(32, 32)  # Larger than the tensor.
    assert_array_equal(run(y, x, 2.0), [[5, 8, 11]])


@EVERY_WAY
@pytest.mark.parametrize(
    "y_shape, x_shape, x_dtype, alpha, tile",
    [
        ((64, 64), (64, 1), np.float32, 1.5, None),
        ((32, 32), (32, 32), np.float16, 1.0, None),
        ((128,), (128,), np.float32, 2.0, (64,)),
    ],
    ids=["broadcast", "mixed precision", "one dimension"],
)
def test_other_examples(run, y_shape, x_shape, x_dtype, alpha, tile):
    y, x = normal(*y_shape), normal(*x_shape, dtype=x_dtype, seed=1)
    if tile:
        pypto.set_vec_tile_shapes(*tile)
    assert_allclose(run(y, x, alpha), expected(y, x, alpha), atol=1e-6)


def test_declared_tensors_are_zeros_and_alpha_defaults_to_one():
    y, x = pypto.tensor([1, 3], FP32), pypto.tensor([1, 3], FP32)
    assert_array_equal(y.axpy_(x, alpha=2.0), [[0, 0, 0]])
    assert_array_equal(y.axpy_(pypto.from_numpy(np.float32([[1, 2, 3]]))), [[1, 2, 3]])


@pytest.mark.parametrize("wrap", [lambda f: f, pypto.jit], ids=["eager", "kernel"])
def test_clone_keeps_the_old_values(wrap):
    def change(y, x, backup, difference):
        y_backup = pypto.clone(y)
        y.axpy_(x, alpha=2.0)
        difference[:] = pypto.sub(y, y_backup)
        backup[:] = y_backup

    y, x = normal(32, 32), normal(32, 32, seed=1)
    tensors = [pypto.from_jax(jnp.array(a)) for a in (y, x, 0 * y, 0 * y)]
    wrap(change)(*tensors)
    assert_array_equal(tensors[2], y)
    assert_allclose(tensors[3], 2 * x, atol=1e-6)


@hypothesis.given(st.data(), st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_shapes_dtypes_and_ragged_tiles(data, shape):
    y_dtype, x_dtype = data.draw(st.sampled_from(PAIRS))
    x_shape = [data.draw(st.sampled_from([1, size])) for size in shape]
    tile = [data.draw(st.integers(1, 12)) for _ in shape]
    alpha = data.draw(st.sampled_from([0.1, -3, 0, 1e-3]))
    y, x = normal(*shape, dtype=y_dtype), normal(*x_shape, dtype=x_dtype, seed=1)
    got = saxpy(jnp.array(y), x, alpha, tile)
    assert got.dtype == y_dtype
    assert_allclose(got, expected(y, x, alpha), atol=1e-6, rtol=np.finfo(y_dtype).eps)


@EVERY_WAY
def test_alpha_is_rounded_to_the_dtype_of_y_and_the_sum_once(run):
    assert_array_equal(run(np.float16([-2048]), np.float16([1]), 2049), [0])
    # The product, 120000, is past the range of fp16, but the sum is not.
    assert_array_equal(run(np.float16([-60000]), np.float16([60000]), 2), [60000])


def test_x_may_be_y():
    y = pypto.from_jax(jnp.array([1.0, 2.0]))
    assert_array_equal(y.axpy_(y, 2), [3, 6])
    array = jnp.array([1.0, 2.0])
    assert_array_equal(saxpy(array, array, 2.0), [3, 6])


@pytest.mark.cpu_form
def test_it_is_an_aliased_pallas_call():
    y = jax.ShapeDtypeStruct((64, 256), np.float32)
    for function in (
        lambda y, x: saxpy(y, x, 2.0, (32, 128)),
        lambda y, x: pypto.from_jax(y).axpy_(pypto.from_jax(x), 2.0).to_jax(),
    ):
        jaxpr = jax.make_jaxpr(function)(y, y)
        calls = [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "pallas_call"]
        assert calls and all(eqn.params["input_output_aliases"] for eqn in calls)
        assert temporary_bytes(function, y, y) == 0


def test_the_buffer_of_y_is_reused_and_x_is_intact():
    y, x = jnp.ones((64, 64)), jnp.full((64, 64), 3.0)
    address = y.unsafe_buffer_pointer()
    for count in (1, 2):  # The second call takes the shortcut for warm calls.
        old, y = y, saxpy(y, x, 2.0)
        assert old.is_deleted() and y.unsafe_buffer_pointer() == address
        assert_array_equal(y, np.full((64, 64), 1 + 6 * count))
    tensor = pypto.from_jax(y)
    np.asarray(tensor)
    assert tensor.axpy_(pypto.from_jax(x)) is tensor
    assert tensor.to_jax().unsafe_buffer_pointer() == address
    assert_array_equal(x, np.full((64, 64), 3))


def test_a_new_alpha_does_not_recompile(caplog):
    y, x = pypto.from_jax(jnp.zeros(7)), pypto.from_jax(jnp.ones(7))
    with jax.log_compiles():
        y.axpy_(x, 1.0)
        assert "Compiling" in caplog.text
        caplog.clear()
        y.axpy_(x, 2.5).axpy_(x, 3)
    assert "Compiling" not in caplog.text
    assert_array_equal(y, np.full(7, 6.5))


def ones(shape, dtype=FP32, **keywords):
    tensor = pypto.tensor(shape, dtype, **keywords)
    if 0 < tensor.size < 100:
        tensor[:] = 1
    return tensor


NZ = {"format": pypto.TileOpFormat.TILEOP_NZ}
RULES = {
    "fp16 y with fp32 x": (([4], FP16), ([4], FP32), "`y` is DT_FP16 and `x` is DT_FP32"),
    "bf16": (([4], pypto.DT_BF16), ([4], pypto.DT_BF16), "dtype pair"),
    "integers": (([4], FP32), ([4], pypto.DT_INT32), "`x` is DT_INT32"),
    "y broadcasts": (([4, 1],), ([4, 3],), "`y` would have to broadcast on axis 1"),
    "x does not": (([4, 3],), ([2, 3],), "`x` does not broadcast"),
    "ranks": (([4, 3],), ([3],), "`y` has rank 2 and `x` has rank 1"),
    "rank 0": (([],), ([],), "`y` has rank 0"),
    "rank 5": (([1] * 5,), ([1] * 5,), "`y` has rank 5"),
    "empty": (([4, 3],), ([0, 3],), "`x` of shape .* is empty"),
}


@pytest.mark.parametrize("y, x, message", RULES.values(), ids=RULES)
def test_rules_on_operands(y, x, message):
    y, x = ones(*y), ones(*x)
    for call in (pypto.axpy_, saxpy):
        with pytest.raises(pypto.KernelError, match=message) as caught:
            call(y, x, 2.0)
        assert caught.value.where.file == __file__
        assert (np.asarray(y) == 1).all()


def test_rules_on_format_tile_and_alpha():
    y = ones([4, 4])
    with pytest.raises(pypto.KernelError, match="`x` has TILEOP_NZ, but their formats"):
        y.axpy_(ones([4, 4], **NZ))
    with pytest.raises(pypto.KernelError, match="TILEOP_NZ, which is not supported"):
        ones([4, 4], **NZ).axpy_(ones([4, 4], **NZ))
    for alpha in ("2", None, [2.0], y, 1j):
        with pytest.raises(TypeError, match="`alpha` must be an int or a float"):
            y.axpy_(y, alpha)
    pypto.set_vec_tile_shapes(32)
    with pytest.raises(pypto.KernelError, match=r"TileShape \[32\] has rank 1"):
        y.axpy_(y)
    assert_array_equal(y, np.ones((4, 4)))


def test_an_array_of_rank_0_is_refused():
    with pytest.raises(pypto.KernelError, match="rank 0"):
        saxpy(jnp.ones(()), jnp.ones(()), 1.0)
    with pytest.raises(pypto.KernelError, match=r"`x` must be a Tensor, not a scalar \(rank 0\)"):
        saxpy(jnp.ones(1), jnp.ones(()), 1.0)


def test_too_many_elements_are_refused_without_allocating():
    shape = [2**20, 2**20]  # 4 TiB.
    with pytest.raises(pypto.KernelError, match="`y` .* more than INT32_MAX"):
        pypto.tensor(shape, FP32).axpy_(pypto.tensor([1, 1], FP32))
    spec = jax.ShapeDtypeStruct((2**16, 2**15), np.float32)
    with pytest.raises(pypto.KernelError, match="more than INT32_MAX"):
        saxpy(spec, spec, 1.0)


def test_grad_and_vmap():
    y, x = jnp.array(normal(4, 3)), jnp.array(normal(4, 1))
    dy, dx, dalpha = jax.grad(lambda *a: saxpy(*a).sum(), (0, 1, 2))(y, x, jnp.float32(2))
    chex.assert_trees_all_close((dy, dx), (jnp.ones((4, 3)), jnp.full((4, 1), 6.0)))
    assert_allclose(dalpha, 3 * np.sum(x), rtol=1e-5)
    batched = jax.vmap(lambda y, x: saxpy(y, x, 2.0), (1, None), 1)(y, x[:, 0])
    assert_allclose(batched, np.asarray(y) + 2 * np.asarray(x), atol=1e-6)
    eager = jax.grad(lambda x: pypto.from_jax(y).axpy_(pypto.from_jax(x), 2).to_jax().sum())(x)
    assert_array_equal(eager, np.full((4, 1), 6))
    assert not y.is_deleted()


def test_chex_accepts_a_tensor():
    tensor = pypto.tensor([2, 3], FP16)
    chex.assert_shape(tensor, (2, 3))
    chex.assert_rank(tensor, 2)
    chex.assert_type(tensor, jnp.float16)
    chex.assert_size(tensor, 6)
    chex.assert_equal_shape([tensor, np.zeros((2, 3))])
    for check, wrong in ((chex.assert_shape, (3, 2)), (chex.assert_type, jnp.int32)):
        with pytest.raises(AssertionError):
            check(tensor, wrong)
