"""Each op rounds its own result, though XLA would merge it with the next."""

import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from tests.pypto_jax.ops.paths import PATHS, run

F32 = np.float32
every_path = pytest.mark.parametrize("path", PATHS)


def full(value, shape=(8, 128)):
    return np.full(shape, value, F32)


@every_path
def test_a_long_row_keeps_its_nan(path):
    x = full(1, (1, 4096))
    x[0, 0], x[0, 1:4000] = 9, np.nan
    results = run(path, lambda x: [x.amax(1, True), x.amin(1, True)], x)
    assert np.isnan(results).all()


@every_path
def test_a_wholly_masked_softmax_is_uniform(path):
    def body(scores, mask):
        z = (scores + mask) * 128**-0.5
        weights = pypto.exp(z - z.amax(1, True))
        return [weights / weights.sum(1, True), pypto.softmax(z, 1)]

    results = run(path, body, full(1.5, (8, 64)), full(np.finfo(F32).min, (8, 64)))
    np.testing.assert_array_equal(results, full(1 / 64, (2, 8, 64)))


@every_path
def test_an_overflow_between_two_ops_shows(path):
    def body(x, big):
        return [x.exp().log(), (big * big).sqrt(), x.exp() * (x * -0.5).exp(), big * big / big]

    assert np.isposinf(run(path, body, full(100), full(1e30))).all()


@every_path
def test_a_whole_quotient_is_whole(path):
    def body(x, divisor):
        divisors = pypto.full(x.shape, 41, x.dtype), pypto.expand_clone(divisor, x.shape), divisor
        return [pypto.floor(x / d) for d in (41, *divisors)]

    k = np.arange(1, 129, dtype=F32) + full(0)
    np.testing.assert_array_equal(run(path, body, 41 * k, full(41, (8, 1))), [k] * 4)


@every_path
def test_adding_and_taking_away_a_large_number_rounds(path):
    (got,) = run(path, lambda x, large: [x + large - large], full(2.7), full(2**23))
    np.testing.assert_array_equal(got, full(3))


@every_path
def test_the_quotient_and_the_remainder_make_up_the_dividend(path):
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 8, 128)).astype(F32)
    a[0, 0], b[0, 0] = 1, 0.5
    b = (b + F32(0.5)) / F32(10)
    whole, rest, total = run(path, lambda a, b: [a // b, a % b, a // b * b + a % b], a, b)
    np.testing.assert_array_equal([whole, rest], np.divmod(a, b))
    np.testing.assert_allclose(total, a, atol=1e-5)
    assert total[0, 0] == 1


@pytest.mark.parametrize("path", ["xla", "native", "eager", "tpu"])
def test_saturation_holds_for_floats(path):
    tops = {pypto.DT_FP8E4M3: 448, pypto.DT_FP8E5M2: 57344, pypto.DT_FP16: 65504}

    def body(x, whole):
        on = pypto.SaturationMode.ON
        return [pypto.cast(t, dtype, satmode=on) for dtype in tops for t in (x, whole)]

    x, whole = F32([-1e6, np.inf, np.nan, 1.5]), np.int32([-(2**31), 10**6, 0, 3])
    results = [result.astype(F32) for result in run(path, body, x, whole)]
    expected = [row for t in tops.values() for row in ([-t, t, np.nan, 1.5], [-t, t, 0, 3])]
    np.testing.assert_array_equal(results, expected)


def test_saturation_reaches_the_largest_bfloat16():
    x = pypto.from_numpy(full(np.finfo(F32).max, 2))
    got = pypto.cast(x, pypto.DT_BF16, satmode=pypto.SaturationMode.ON)
    assert np.asarray(got).tolist() == [jnp.finfo(jnp.bfloat16).max] * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("form", ["xla", "native"])
def test_a_transposed_tile_is_multiplied_in_a_loop_of_run_time_length(form, dtype):
    @pypto.jit
    def products(a, b, count, out):
        for i in pypto.loop(count[0]):
            tile = pypto.transpose(pypto.view(a, [16, 16], [i * 16, 0]), 0, 1)
            pypto.assemble(pypto.matmul(tile, b, out.dtype), [i * 16, 0], out)

    a, b = np.random.default_rng(0).integers(-2, 3, (2, 2, 16, 16)).astype(jnp.dtype(dtype))
    out = np.zeros((32, 16), np.int32 if dtype == "int8" else a.dtype)
    products.with_settings(cpu=form)(a.reshape(32, 16), b[0], np.int32([2]), out)
    np.testing.assert_array_equal(out.reshape(a.shape), a.astype(F32).mT @ b[0].astype(F32))
