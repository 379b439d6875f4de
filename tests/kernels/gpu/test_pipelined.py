"""Element-wise stages as plain Pallas kernels, in JAX's GPU interpreter with race detection."""

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.kernels import offline
from pypto_jax.kernels.plan import plan
from tests.kernels.cases import BF16, F16, F32, Case, axpy, chain, optimised, softmax, without_races
from tests.kernels.compilers import compile_where_installed
from tests.kernels.test_sweeps import assert_like_cpu


def is_pipelined(chosen):
    return dict(chosen.facts)["form"].startswith("Pallas's pipeline")


def test_the_tile_shape_is_the_block_and_the_buffer_is_aliased():
    case = Case(axpy, [(4096, 4096)] * 2, F32, ((16, 256),))
    chosen = case.plan("gpu")
    assert is_pipelined(chosen) and (chosen.block, chosen.grid) == ((16, 256), (256, 16))
    text = str(jax.make_jaxpr(chosen.run)(*case.types))
    assert "Ref<smem>{f32[1,16,256]}" in text and "inline_mgpu" not in text
    assert "output_operand_alias" in offline.export("gpu:h100", case.job("gpu")).mlir_module()


@pytest.mark.parametrize(
    "case",
    [
        Case(axpy, [(96, 128)] * 2, F32, ((32, 32),)),
        Case(axpy, [(4096,)] * 2, F16, ((64,),)),
        Case(chain, [(2, 16, 128)] * 3, BF16),
    ],
    ids=str,
)
def test_values(case):
    chosen = case.check("gpu")
    assert is_pipelined(chosen) and chosen.grid
    compile_where_installed("gpu", [case.optimised])


@pypto.jit
def leaky_update(y: pypto.Tensor([pypto.DYNAMIC, 256], pypto.DT_FP32), x, rate):
    pypto.set_vec_tile_shapes(8, 256)
    step = pypto.cast(x, pypto.DT_FP32) * rate
    y[:] = pypto.where(pypto.gt(y, 0.0), y - step, y * 0.5)
    return y * y + step


@pytest.mark.parametrize("rows", [16, 13])
def test_a_free_size_a_single_element_and_a_new_result(rows):
    y, x = np.random.default_rng(0).standard_normal((2, rows, 256)).astype(F32)
    arrays = y, x.astype(F16), np.full((1, 1), 0.3, F32)
    program = optimised(leaky_update, *arrays)
    chosen, step = plan(program, "gpu", True), arrays[1] * arrays[2]
    new = np.where(y > 0, y - step, y / 2)
    with without_races():
        np.testing.assert_array_equal(jax.jit(chosen.run)(*arrays), [new, new * new + step])
    assert is_pipelined(chosen) == (rows == 16)
    compile_where_installed("gpu", [program])


def test_the_interpreter_finds_blocks_that_meet(monkeypatch):
    spec = plgpu.BlockSpec
    monkeypatch.setattr(plgpu, "BlockSpec", lambda block, _: spec(block, lambda _: (0, 0)))
    # JAX 0.10's interpreter takes one block after another, so there only the values show it.
    sign = "RACE DETECTED" if jax.__version_info__ >= (0, 12) else "RACE DETECTED|Not equal"
    with pytest.raises(Exception, match=sign):
        Case(axpy, [(64, 128)] * 2, F32, ((32, 32),)).check("gpu")


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(axpy, [(64, 4099)] * 2, F32, ((32, 32),)), "no block of a useful size divides"),
        (Case(axpy, [(64, 128), (64, 1)], F32, ((32, 32),)), "differ in shape"),
        (Case(softmax, [(64, 128)] * 2), "differ in shape"),
    ],
    ids=str,
)
def test_explain_says_why_our_own_layouts_serve(case, reason):
    text = str(case.plan("gpu"))
    assert "our own layouts" in text and reason in text


def test_only_a_large_product_is_left_to_the_vendor():
    for size, is_ours in ((256, True), (2048, False)):
        x = jax.ShapeDtypeStruct((size, size), F16)
        chosen = library.matmul.explain(x, x, x, platform="gpu")
        assert chosen.is_pallas == is_ours and is_ours != ("one large product" in str(chosen))


BODIES = {
    "a constant": lambda x, one: pypto.full(x.shape, 3.0, x.dtype),
    "a single element, spread": lambda x, one: pypto.expand_clone(pypto.exp(one), x.shape),
    "a choice of constants": lambda x, one: pypto.where(pypto.gt(x, 0.0), 1.0, 2.0),
    "a single condition": lambda x, one: pypto.where(pypto.gt(one, 0.0), x, x + x),
    "functions of both": lambda x, one: pypto.sigmoid(one) * pypto.tanh(x) - pypto.abs(one),
    "casts": lambda x, one: pypto.cast(pypto.cast(x * 9.0, pypto.DT_INT32) + 1, pypto.DT_BF16),
    "extremes": lambda x, one: pypto.maximum(pypto.minimum(one, x), 0.5),
}


@pytest.mark.long
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_constants_and_single_elements_in_every_place(dtype):
    x = np.random.default_rng(0).standard_normal((8, 384)).astype(dtype)
    one = np.full((1, 1), 0.75, dtype)
    programs = [assert_like_cpu("gpu", pypto.jit(body), x, one) for body in BODIES.values()]
    assert sum(is_pipelined(plan(program, "gpu")) for program in programs) >= 5
    compile_where_installed("gpu", programs)
