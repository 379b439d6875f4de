"""Every code of the 8-bit and 4-bit formats, in both CPU forms, against ml_dtypes."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pypto_jax as pypto

E8M0, FP4 = pypto.DT_FP8E8M0, pypto.DT_FP4E2M1
FLOATS = [pypto.DT_FP8E4M3, pypto.DT_FP8E5M2, FP4]
INTEGERS = [pypto.DT_INT4, pypto.DT_INT8, pypto.DT_UINT8]
WIDE = [pypto.DT_FP32, pypto.DT_FP16, pypto.DT_BF16]
pytestmark = [
    pytest.mark.parametrize("cpu", ["native", pytest.param("xla", marks=pytest.mark.long)]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def every(dtype):
    count = 16 if dtype in (FP4, pypto.DT_INT4) else 256
    return np.arange(count, dtype=np.uint8).view(dtype.dtype)


def run(cpu, body, *arrays):
    return pypto.jit(body).with_settings(cpu=cpu)(*arrays)


def assert_same(got, want):
    """Equal, zeros' signs too. A NaN equals any NaN."""
    got, want = (np.asarray(x).astype(np.float64) for x in (got, want))
    assert_array_equal(got, want)
    assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("source", [*FLOATS, E8M0, *INTEGERS], ids=str)
def test_every_code_is_converted(source, cpu):
    x, targets = every(source), [*WIDE, *FLOATS, pypto.DT_BOOL]
    if source is E8M0 and cpu == "xla":
        x = x[1:]  # 2 ** -127 is subnormal in fp32, which XLA flushes.
    results = run(cpu, lambda x: [pypto.cast(x, target) for target in targets], x)
    for target, got in zip(targets, results, strict=True):
        exact = x.astype(np.float32)
        kept = ~np.isnan(exact) | (target is not FP4)  # FP4 has no NaN.
        assert_same(np.asarray(got)[kept], exact.astype(target.dtype)[kept])


@pytest.mark.parametrize("target", [*FLOATS, E8M0], ids=str)
def test_every_code_and_every_tie_is_reached(target, cpu):
    numbers = np.unique(every(target).astype(np.float64))
    numbers = numbers[np.isfinite(numbers) & ((numbers == 0) | (np.abs(numbers) > 2.0**-126))]
    ties = np.float32((numbers[1:] + numbers[:-1]) / 2)
    x = np.float32([*numbers, *ties, *np.nextafter(ties, np.inf), *np.nextafter(ties, -np.inf)])
    assert_same(run(cpu, lambda x: pypto.cast(x, target), x), x.astype(target.dtype))


@pytest.mark.parametrize("source", WIDE[1:], ids=str)
def test_every_16_bit_float_is_narrowed(source, cpu):
    x = np.arange(2**16, dtype=np.uint16).view(source.dtype)
    x = x[~np.isnan(x.astype(np.float32))]
    results = run(cpu, lambda x: [pypto.cast(x, target) for target in FLOATS], x)
    for target, got in zip(FLOATS, results, strict=True):
        assert_same(got, x.astype(np.float32).astype(target.dtype))


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS], ids=str)
def test_every_code_saturates_to_integers(source, cpu):
    x, on = every(source), pypto.SaturationMode.ON
    results = run(cpu, lambda x: [pypto.cast(x, target, satmode=on) for target in INTEGERS], x)
    for target, got in zip(INTEGERS, results, strict=True):
        info, whole = ml_dtypes.iinfo(target.dtype), np.trunc(np.nan_to_num(x.astype(np.float64)))
        assert_array_equal(np.asarray(got).astype(int), np.clip(whole, info.min, info.max))


@pytest.mark.parametrize("dtype", [pypto.DT_FP8E4M3, FP4], ids=str)
def test_a_nan_survives_quant_mx(dtype, cpu):
    def round_trip(x):
        (a, scale), ones = pypto.quant_mx(x, dtype), pypto.quant_mx(pypto.ones(1, 64), dtype)
        flags = {"b_trans": True, "scale_b_trans": True}
        return scale, pypto.scaled_mm(a, ones[0], pypto.DT_FP32, scale, ones[1], **flags)

    x = np.ones((3, 64), jnp.bfloat16)
    x[0, 5], x[1, 40] = np.nan, -np.nan
    scale, sums = run(cpu, round_trip, x)
    assert np.isnan(np.float32(scale[:, 0])).tolist() == [[1, 0], [0, 1], [0, 0]]
    assert_array_equal(sums, [[np.nan], [np.nan], [64]])
