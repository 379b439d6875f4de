"""Each assertion, on kernels that keep its promise and kernels that break it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library, tik
from pypto_jax.library import tik as operators
from pypto_jax.testing import assert_fits, assert_in_place, assert_output_shapes


def like(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


SQUARE = like(256, 256)


def test_in_place_holds_in_both_languages_and_donates_nothing():
    y = jnp.ones((256, 256))
    assert_in_place(library.axpy, SQUARE, y, alpha=2.0)
    assert not y.is_deleted()
    z = jnp.ones(2**16)
    assert_in_place(operators.add(), z, like(2**16), 2**16, out=z)


@pypto.jit
def square_matrix(x):
    x[:] = pypto.matmul(x, x, pypto.DT_FP32)


@pytest.mark.parametrize(
    ("kernel", "count", "message"),
    [
        (pypto.jit(lambda x: x + 1.0), 1, "writes none"),
        (library.axpy.with_settings(donate=False), 2, "donate=False"),
        (square_matrix, 1, "temporary memory to update `x`"),
    ],
)
def test_in_place_fails(kernel, count, message):
    with pytest.raises(AssertionError, match=message):
        assert_in_place(kernel, *[SQUARE] * count)


def test_output_shapes_hold_for_arrays_too_large_to_make():
    huge = like(2**20, 2**20)
    assert_output_shapes(pypto.jit(lambda x: pypto.sum(x, 1, keepdim=True)), (None, 1), huge)
    top, x = operators.top_k(2, 9, 3), like(2, 9, dtype=np.float16)
    assert_output_shapes(top, ((2, 3), like(2, 3, dtype=np.uint16)), x)


@pytest.mark.parametrize(
    "expected", [((4, 2), (4, 3)), ((4, 2),), (4, 2), ((4, 2), like(4, 2)), None], ids=str
)
def test_output_shapes_fail(expected):
    arrays = like(4, 8), like(4, 2), like(4, 2, dtype=np.int32)
    assert_output_shapes(library.route_experts, ((4, 2), (4, 2)), *arrays)
    with pytest.raises(AssertionError, match="route_experts returns"):
        assert_output_shapes(library.route_experts, expected, *arrays)


def test_pypto_tiles_fit_one_chip_and_not_another():
    tiles = {"tile_rows": 112, "tile_width": 256}  # Two of 112 KiB.
    assert_fits(library.axpy, "Ascend910", SQUARE, SQUARE, **tiles)
    with pytest.raises(AssertionError, match="229376 bytes of UB, but Ascend910B1 has 196608"):
        assert_fits(library.axpy, "Ascend910B1", SQUARE, SQUARE, **tiles)
    assert_fits(library.matmul, "Ascend910B1", SQUARE, SQUARE, SQUARE, tile_k=128)
    with pytest.raises(AssertionError, match="122880 bytes of L0A"):
        assert_fits(
            library.matmul, "Ascend910B1", SQUARE, SQUARE, SQUARE, tile_k=256 - 16, tile_m=128
        )
    with pytest.raises(AssertionError, match="524288 bytes of UB"):
        assert_fits(pypto.jit(lambda x: x + 1.0), "Ascend310", SQUARE)


def test_tik_tensors_fit_one_chip_and_not_another():
    kernel = operators.add(tile=14336)  # Two tensors, twice over: 224 KiB.
    x = like(10**6)
    assert_fits(kernel, "Ascend310", x, x, 10**6, out=x)
    with pytest.raises(AssertionError, match="229376 bytes of UB, but Ascend910B1") as caught:
        assert_fits(kernel, "Ascend910B1", x, x, 10**6, out=x)
    assert "y_ub = t.Tensor" in str(caught.value)


def test_tik_tensors_of_scopes_that_follow_one_another_share_their_space():
    t = tik.Tik(tik.Dprofile("v100", "cloud"))
    for name in ("first", "second"):
        with t.new_stmt_scope():
            t.Tensor("int8", (150_000,), name=name, scope=tik.scope_ubuf)
    y = t.Tensor("int8", (32,), name="y", scope=tik.scope_gm)
    assert_fits(t.BuildCCE("in_turn", [], [y]), "Ascend910B1")


def test_misuse_is_an_error_not_a_verdict():
    with pytest.raises(pypto.KernelError, match="no figures"):
        assert_fits(library.axpy, "Ascend1", SQUARE, SQUARE)
    with pytest.raises(pypto.KernelError, match="not a kernel"):
        assert_fits(operators.add, "Ascend310")
    with pytest.raises(pypto.KernelError, match="not a kernel"):
        assert_in_place(jnp.add, SQUARE, SQUARE)
