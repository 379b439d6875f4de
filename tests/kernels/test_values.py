"""The very grids built for TPU and GPU, run by Pallas's interpreters, against NumPy."""

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.kernels.plan import plan
from pypto_jax.kernels.tpu import blocked as tpu
from tests.kernels.cases import (
    BF16,
    F16,
    F32,
    STRICT_TPU,
    TRITON,
    Case,
    axpy,
    family,
    needs_triton,
    optimised,
    product,
    rotate,
    running_sum,
    scan_between,
)
from tests.kernels.compilers import compile_where_installed

both_platforms = pytest.mark.parametrize("platform", ["tpu", "gpu"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that small arrays take several steps on TPU too."""
    monkeypatch.setattr(tpu, "FAST_ELEMENTS", 1024)


def interpreted(kernel, platform, *args, mode=True, **kwargs):
    chosen = plan(optimised(kernel, *args, **kwargs), platform, mode)
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    return chosen, *map(np.asarray, jax.jit(chosen.run)(*arrays))


@pytest.mark.parametrize(
    ("platform", "backend", "case"),
    [
        *(("tpu", "Mosaic TPU", case) for case in family(37, 300, F16)),
        *(("gpu", "Mosaic GPU", case) for case in family(37, 300, BF16)),
        ("gpu", "Mosaic GPU", family(9, 512)[3]),
        ("tpu", "Mosaic TPU", Case(rotate, [(40, 128)] * 3)),
        ("gpu", "Mosaic GPU", Case(rotate, [(40, 128)] * 3)),
        ("tpu", "Mosaic TPU", product(270, 600, 130, 64, BF16)),
        ("gpu", "Mosaic GPU", product(140, 70, 20, 64)),
        *(
            pytest.param(TRITON, "Triton", case, marks=needs_triton)
            for case in (*family(37, 300, BF16)[2:4], product(140, 70, 20, 64))
        ),
    ],
    ids=str,
)
def test_grids(platform, backend, case):
    chosen = case.check(platform, STRICT_TPU if platform == "tpu" else True)
    assert chosen.is_pallas and chosen.backend == backend and chosen.grid


@both_platforms
def test_unaligned_windows_in_a_serial_loop(platform):
    assert Case(running_sum, [(60, 130)], F32, (3,)).check(platform).is_pallas


@pypto.jit
def centred(x):
    return x - pypto.amax(x, -1, True)


def test_the_tpu_interpreter_finds_no_overrun_or_unwritten_memory():
    x = np.random.default_rng(0).standard_normal((19, 140)).astype(F32)
    chosen, got = interpreted(centred, "tpu", x, mode=STRICT_TPU)
    assert chosen.is_pallas and chosen.grid == (3,)
    np.testing.assert_array_equal(got, x - x.max(-1, keepdims=True))
    assert Case(running_sum, [(24, 128)], F32, (3,)).check("tpu", STRICT_TPU).is_pallas


@both_platforms
def test_xla_runs_only_the_line_that_pallas_cannot(platform):
    chosen = Case(scan_between, [(16, 256)] * 2, F16).check(platform)
    assert len(chosen.launches) == 2
    ((where, reason),) = chosen.as_xla
    assert "cumprod" in where.text and "no cumprod" in reason


@pypto.jit
def to_tens(x):
    return pypto.round(x + 1, -1)


def test_an_op_with_64_bit_steps_inside_is_left_to_xla():
    chosen, got = interpreted(to_tens, "tpu", np.array([13, 14, 24, 2**31 - 9], np.int32))
    assert got.tolist() == [10, 20, 20, 2**31 - 8] and "int64" in str(chosen)


@st.composite
def axpy_cases(draw):
    rank = draw(st.integers(1, 4))
    shape = [draw(st.integers(1, most)) for most in (3, 4, 40, 400)[-rank:]]
    broadcast = [draw(st.sampled_from([size, size, 1])) for size in shape]
    tile = tuple(draw(st.sampled_from([1, 3, 8, 32, 128, 512])) for _ in shape)
    return Case(axpy, [tuple(shape), tuple(broadcast)], draw(st.sampled_from([F32, F16])), (tile,))


@both_platforms
@pytest.mark.parametrize("examples", [6, pytest.param(150, marks=pytest.mark.slow)])
def test_axpy_on_generated_shapes_and_tiles(platform, examples):
    @hypothesis.settings(max_examples=examples)
    @hypothesis.given(axpy_cases())
    def check(case):
        assert case.check(platform).is_pallas

    check()


@both_platforms
def test_axpy_on_every_float16(platform):
    y = np.arange(2**16, dtype=np.uint16).view(F16).reshape(128, 512)
    x = np.random.default_rng(0).permutation(y.reshape(-1)).reshape(y.shape)
    with np.errstate(all="ignore"):
        want = (y.astype(F32) + F32(2.5) * x.astype(F32)).astype(F16)
    np.testing.assert_array_equal(interpreted(axpy, platform, y, x, (64, 256))[1], want)


@pypto.jit
def most_of(y, flags, x, count: int):
    part = pypto.view(x, x.shape, [0], valid_shape=[count])
    pypto.assemble(part + part, [0], y)
    flags[:] = pypto.cast(x, pypto.DT_FP32) > 0.0


@pytest.mark.parametrize("dtype", [F32, F16, np.int16, np.int8])
@pytest.mark.parametrize("size", [1024, 3072, 5001])
def test_a_tpu_holds_vectors_as_rows(dtype, size):
    y, x = np.random.default_rng(0).integers(-9, 9, (2, size)).astype(dtype)
    args = y, y > 0, x, np.array(size - 30, np.int32)
    chosen, got, flags = interpreted(most_of, "tpu", *args)
    np.testing.assert_array_equal(got, np.where(np.arange(size) < size - 30, 2 * x, y))
    np.testing.assert_array_equal(flags, x > 0)
    assert chosen.is_pallas
    assert not chosen.grid or "[8,128]" in str(jax.make_jaxpr(chosen.run)(*args))
    compile_where_installed("tpu", [optimised(most_of, *args)])


@pypto.jit
def rounded_twice(out, x):
    out[:] = pypto.cast(x + 1.0, pypto.DT_FP32) - pypto.cast(x, pypto.DT_FP32)


@both_platforms
@pytest.mark.parametrize(("dtype", "large"), [(F16, 2048), (BF16, 256)])
def test_each_op_rounds_to_its_dtype(platform, dtype, large):
    x = np.tile(np.array([large, 1], dtype), 64)
    chosen, got = interpreted(rounded_twice, platform, np.ones(128, F32), x)
    assert chosen.is_pallas and got.tolist() == [0, 1] * 64


@pypto.jit
def extremes(out, x):
    out[:] = pypto.minimum(pypto.amax(x, -1, True), 0.0)


@both_platforms
def test_padding_never_wins_a_maximum(platform):
    x = -np.arange(1, 601, dtype=F32).reshape(3, 200)
    x[1, 7] = np.nan
    _, got = interpreted(extremes, platform, np.ones((3, 1), F32), x)
    np.testing.assert_array_equal(got[:, 0], [-1, np.nan, -401])


@pypto.jit
def column_strips(y, x):
    for i in pypto.loop(1, 5):
        # The strip's own maximum keeps the loop from collapsing.
        strip = x[:, i * 48 : (i + 1) * 48]
        y[:, i * 48 : (i + 1) * 48] = strip - pypto.amax(strip, -1, True)


@both_platforms
def test_narrow_tiles_merge_and_leave_the_rest_alone(platform):
    y, x = np.random.default_rng(0).standard_normal((2, 8, 1000)).astype(F32)
    want, strips = y.copy(), x[:, 48:240].reshape(8, 4, 48)
    want[:, 48:240] = (strips - strips.max(-1, keepdims=True)).reshape(8, -1)
    chosen, got = interpreted(column_strips, platform, y, x)
    assert chosen.is_pallas
    np.testing.assert_array_equal(got, want)


@both_platforms
def test_flash_attention_is_a_grid_over_heads_and_query_tiles(platform):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 41, 24)).astype(F32)
    chosen, got = interpreted(
        library.flash_attention, platform, q, k, v, q + 1, tile_q=16, tile_k=16
    )
    assert chosen.is_pallas and chosen.grid == (2, 3)
    weights = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(24)))
    np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)
