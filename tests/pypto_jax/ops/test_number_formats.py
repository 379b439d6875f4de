"""Rounding modes, saturation, narrow floats and block scales, against exact arithmetic."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pypto_jax as pypto
from pypto_jax import CastMode, SaturationMode
from tests.pypto_jax.ops.harness import tensor

MODES = [mode for mode in CastMode if mode not in (CastMode.CAST_NONE, CastMode.CAST_ODD)]
E4M3, E8M0, FP4 = pypto.DT_FP8E4M3, pypto.DT_FP8E8M0, pypto.DT_FP4_E2M1X2


def numbers_of(dtype):
    """Every finite number of a narrow format that is not negative, in order."""
    codes = np.arange(2 ** (jnp.finfo(dtype).bits - 1), dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype(np.float64)
    return values[np.isfinite(values)]


def pick(x, low, high, low_is_even, mode):
    """Which of the magnitudes `low <= abs(x) <= high` a mode chooses, with the sign of `x`."""
    excess = 2 * np.abs(x) - low - high
    goes_up = {
        CastMode.CAST_RINT: (excess > 0) | ((excess == 0) & ~low_is_even),
        CastMode.CAST_ROUND: excess >= 0,
        CastMode.CAST_FLOOR: x < 0,
        CastMode.CAST_CEIL: x > 0,
        CastMode.CAST_TRUNC: False,
        CastMode.CAST_ODD: low_is_even,
    }[mode]
    return np.copysign(np.where(goes_up & (np.abs(x) != low), high, low), x)


def rounded(x, dtype, mode=CastMode.CAST_RINT):
    table, x = numbers_of(dtype), np.asarray(x, np.float64)
    at = np.minimum(np.searchsorted(table, np.abs(x), "right"), len(table) - 1) - 1
    at += np.abs(x) == table[-1]
    return pick(x, table[at], table[np.minimum(at + 1, len(table) - 1)], at % 2 == 0, mode)


def cast_in_every_mode(x, dtype, modes=MODES, **options):
    results = pypto.jit(lambda x: [pypto.cast(x, dtype, mode, **options) for mode in modes])(x)
    return zip(modes, map(np.asarray, results), strict=True)


@pytest.mark.parametrize("target", [pypto.DT_FP16, pypto.DT_BF16, E4M3, pypto.DT_FP8E5M2, FP4])
def test_floats_narrow_to_the_neighbour_that_the_mode_names(target):
    table = numbers_of(target.dtype)
    table = table[(table == 0) | (table > 1e-37)][1 if target == pypto.DT_BF16 else 0 :]
    ties = ((table[1:] + table[:-1]) / 2).astype(np.float32)
    x = np.concatenate([table, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)], dtype="f")
    x = np.concatenate([x, -x])
    modes = MODES + [CastMode.CAST_ODD] * (target == pypto.DT_FP16)
    for mode, got in cast_in_every_mode(x, target, modes):
        assert_array_equal(got.astype(float), rounded(x, target.dtype, mode), err_msg=mode.name)


def test_overflow_follows_the_direction_of_rounding():
    x, top, inf = np.array([1e6, -1e6, np.inf, np.nan], np.float32), 65504, np.inf
    ends = {"CAST_FLOOR": [top, -inf], "CAST_CEIL": [inf, -top], "CAST_TRUNC": [top, -top]}
    for mode, got in cast_in_every_mode(x, pypto.DT_FP16):
        assert_array_equal(got, [*ends.get(mode.name, [inf, -inf]), inf, np.nan])


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("int32", "float32"),
        ("int32", "bfloat16"),
        ("int16", "float16"),
        ("uint32", "float32"),
        ("int64", "float32"),
    ],
)
def test_integers_round_once_on_their_way_to_floats(source, target):
    info, digits = np.iinfo(source), jnp.finfo(target).nmant + 1
    unit = 2 ** (info.bits - 1 - digits)
    near_ties = [2 ** (info.bits - 2) + k * unit // 2 + off for k in range(4) for off in (-1, 0, 1)]
    numbers = [0, 3, info.min, info.max, *near_ties, *(-n for n in near_ties if info.min)]
    x = np.array(numbers, object)
    steps = np.array([2 ** max(abs(n).bit_length() - digits, 0) for n in numbers], object)
    low = abs(x) // steps * steps
    for mode, got in cast_in_every_mode(x.astype(source), jnp.dtype(target)):
        excess = (2 * (abs(x) - low) - steps).astype(float)
        # Only the sign of the excess matters, so a stand-in fraction keeps floats exact.
        fraction = np.where(abs(x) == low, 0, 0.5 + np.sign(excess) / 4) * np.sign(x.astype(float))
        goes_up = abs(pick(fraction, 0, 1, low // steps % 2 == 0, mode)).astype(int)
        want = np.sign(x) * (low + steps * goes_up.astype(object))
        assert_array_equal(got.astype(float), want.astype(float), err_msg=mode.name)


@pytest.mark.parametrize("satmode", SaturationMode)
@pytest.mark.parametrize("target", ["int8", "uint8", "int16", "uint32", "int64"])
def test_floats_become_integers_by_mode_then_wrap_or_saturate(target, satmode):
    x = np.array([0.5, 1.5, 2.5, -0.5, -1.5, -2.75, 0.49999997, 200, -300, 70000.5], np.float32)
    low, info = np.floor(np.abs(x.astype(float))), np.iinfo(target)
    for mode, got in cast_in_every_mode(
        np.append(x, np.float32("nan")), np.dtype(target), satmode=satmode
    ):
        want = pick(x.astype(float), low, low + 1, low % 2 == 0, mode).astype(np.int64)
        want = np.clip(want, info.min, info.max) if satmode == SaturationMode.ON else want
        assert_array_equal(got, np.append(want, 0).astype(target), strict=True)


@pytest.mark.parametrize(
    ("values", "source", "arguments", "want"),
    [
        ([1.5, -2.7], "float32", [pypto.DT_INT32], [1, -2]),
        ([1.5, -2.7], "float32", [pypto.DT_INT32, CastMode.CAST_ODD], [1, -2]),
        ([1.5, 2.5], "float32", [pypto.DT_FP32], [1.5, 2.5]),
        ([1.5, 2.5], "float32", [pypto.DT_FP32, CastMode.CAST_RINT], [2, 2]),
        ([2049, 2051], "int32", [pypto.DT_FP16, CastMode.CAST_CEIL], [2048, 2052]),
        ([300, -1], "int32", [pypto.DT_UINT8], [44, 255]),
        ([300, -1], "int32", [pypto.DT_UINT8, CastMode.CAST_NONE, SaturationMode.ON], [255, 0]),
        ([9, -3], "float16", [pypto.DT_INT4, CastMode.CAST_NONE, SaturationMode.ON], [7, -3]),
        ([7, -8], "int4", [pypto.DT_FP16], [7, -8]),
        ([0.5, 0], "float32", [pypto.DT_BOOL], [1, 0]),
        ([True, False], "bool", [pypto.DT_BF16], [1, 0]),
    ],
)
def test_particular_casts(values, source, arguments, want):
    assert_array_equal(np.array(pypto.cast(tensor(values, source), *arguments), float), want)


def test_each_op_rounds_to_its_dtype():
    kernel = pypto.jit(lambda x: pypto.cast(x + 1, pypto.DT_FP32))
    assert kernel(np.array([256], jnp.bfloat16)) == 256


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sums_and_products_accumulate_in_fp32(dtype):
    def totals(a):
        return pypto.matmul(a, a, pypto.DT_FP32, b_trans=True), pypto.sum(a, -1)

    for total in pypto.jit(totals)(np.ones((16, 4096), jnp.dtype(dtype))):
        assert_array_equal(np.array(total, float), 4096)


def test_powers_of_two_are_exact():
    powers = np.arange(-126, 128, dtype=np.float32)
    assert_array_equal(pypto.exp2(tensor(powers)), np.ldexp(1.0, powers.astype(int)))
    assert_array_equal(pypto.log2(tensor(np.ldexp(1.0, powers.astype(int)))), powers)


def test_division_by_a_scalar_is_not_a_product_with_its_reciprocal():
    x = np.arange(1, 200, dtype=np.float32) * 41

    def divide(x, column):
        return x // 41.0, x // column, pypto.ceil_div(x, column), x % 41.0

    results = pypto.jit(divide)(x[None], np.array([[41]], np.float32))
    assert_array_equal(np.concatenate(results), [x / 41] * 3 + [x * 0])


@pytest.mark.parametrize(
    ("base", "exponent", "want", "dtype"),
    [
        ((4, "int32"), 0.5, 2, "float32"),
        ((4, "int32"), 2.0, 16, "float32"),
        ((9, "int16"), 0.5, 3, "int16"),
        ((3, "int32"), 70, pow(3, 70, 2**32) - 2**32 * (pow(3, 70, 2**32) >= 2**31), "int32"),
        ((2, "int8"), 256, 0, "int8"),
        ((-1, "int32"), -3, -1, "int32"),
        ((2, "int32"), -1, 0, "int32"),
        ((-1, "bfloat16"), 257, -1, "bfloat16"),
        ((-2, "float16"), (3, "bfloat16"), -8, "float32"),
        ((2, "int32"), (3, "bfloat16"), 8, "bfloat16"),
        ((2, "float16"), (3, "float32"), 8, "float32"),
        (2, (3, "float16"), 8, "float16"),
    ],
)
def test_pow_promotes(base, exponent, want, dtype):
    a, b = (tensor([x[0]], x[1]) if isinstance(x, tuple) else x for x in (base, exponent))
    assert_array_equal(np.asarray(a**b), np.array([want], jnp.dtype(dtype)), strict=True)


def test_matmul_adds_the_bias_rectifies_and_scales_before_it_narrows():
    rng = np.random.default_rng(0)
    a, b, bias = (rng.integers(-128, 128, shape) for shape in ((4, 512), (512, 6), (1, 6)))
    operands = tensor(a, "int8"), tensor(b, "int8")
    extras = {"bias_tensor": tensor(bias, "int32"), "relu_type": pypto.ReLuType.RELU}
    total, scale = np.maximum(a @ b + bias, 0), 2**-9 * (1 + 2**-10)
    assert total.max() > 65504
    got = pypto.matmul(*operands, pypto.DT_FP16, extend_params=extras | {"scale": scale + 2**-20})
    assert_array_equal(got, (total * scale).astype(np.float16))
    scales = np.float32(2.0 ** -np.arange(6, 12))[None]
    extras["scale_tensor"] = tensor(scales.view(np.uint32).astype(np.uint64) + 2**46, "uint64")
    got = pypto.matmul(*operands, pypto.DT_INT8, extend_params=extras)
    assert_array_equal(got, np.minimum(np.rint(total * scales), 127))


@pytest.mark.parametrize(
    ("mode", "last_bits"), [("CAST_NONE", 0.5), ("CAST_RINT", 0), ("CAST_ROUND", 1)]
)
def test_trans_mode_rounds_inputs_to_tf32(mode, last_bits):
    extras = {"trans_mode": pypto.TransMode[mode]}
    got = pypto.matmul(tensor([[1 + 2**-11]]), tensor([[1]]), extend_params=extras)
    assert_array_equal(got, [[1 + last_bits * 2**-10]])


def block_quantised(x, dtype, mode):
    """`quant_mx` along the last axis, one run at a time."""
    top, elements = numbers_of(dtype.dtype)[-1], np.zeros(x.shape)
    codes = np.zeros((len(x), 2 * math.ceil(x.shape[1] / 64)), np.uint8)
    for row, start in np.ndindex(len(x), math.ceil(x.shape[1] / 32)):
        run = np.s_[row, 32 * start : 32 * start + 32]
        if peak := float(np.abs(x[run]).max()):
            down = math.floor(math.log2(peak)) - math.floor(math.log2(top))
            power = down if mode == pypto.ROUND_DOWN else math.ceil(math.log2(peak / top))
            codes[row, start] = power + 127
            elements[run] = rounded(np.clip(x[run] / 2.0**power, -top, top), dtype.dtype)
    return elements, codes.reshape(len(x), -1, 2)


@pytest.mark.parametrize("mode", [pypto.ROUND_DOWN, pypto.ROUND_UP])
@pytest.mark.parametrize(("dtype", "axis"), [(E4M3, -1), (FP4, -2)])
def test_quant_mx_on_a_tail_tile(dtype, axis, mode):
    x = np.float32(np.random.default_rng(0).standard_normal((4, 128)) * [[1], [1e-9], [900], [0]])
    x[0, 0], x[0, 40], x[:, 70:] = 448, 6, np.nan
    want, codes = block_quantised(x[:, :70], dtype, mode)

    @pypto.jit
    def kernel(x):
        tile = pypto.view(x, valid_shape=[4, 70])
        return pypto.quant_mx(tile.transpose(-1, axis), dtype, mode, axis)

    for run in (kernel, kernel.eager):
        elements, scales = map(np.asarray, run(x))
        assert_array_equal(elements.astype(float).swapaxes(-1, axis)[:, :70], want)
        assert_array_equal(scales.view(np.uint8).swapaxes(-2, axis - 1), codes)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", [pypto.DT_FP8E5M2, FP4])
def test_scaled_mm_on_a_tail_tile(dtype, is_transposed):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (3, 96)), rng.integers(-4, 5, (96, 4))
    codes_a, codes_b = rng.integers(125, 130, (3, 2, 2)), rng.integers(125, 130, (2, 4, 2))
    codes_a[:, 1], codes_b[1] = 255, 255  # NaN, in the padding.
    k = np.arange(50)
    left = a[:, k] * 2.0 ** (codes_a[:, k // 64, k // 32 % 2] - 127)
    right = b[k] * 2.0 ** (codes_b[k // 64, :, k // 32 % 2] - 127)

    @pypto.jit
    def kernel(a, b, *codes):
        tiles = [pypto.view(a, valid_shape=[3, 50]), b, *(x.view(dtype=E8M0) for x in codes)]
        a, b, *scales = (x.transpose(0, int(is_transposed)) for x in tiles)
        flags = dict.fromkeys(
            ("a_trans", "b_trans", "scale_a_trans", "scale_b_trans"), is_transposed
        )
        return pypto.scaled_mm(a, b, pypto.DT_FP32, *scales, **flags)

    for run in (kernel, kernel.eager):
        got = run(
            a.astype(dtype.dtype), b.astype(dtype.dtype), np.uint8(codes_a), np.uint8(codes_b)
        )
        assert_array_equal(got, left @ right)


@pytest.mark.parametrize("dtype", [pypto.DT_UINT8, pypto.DT_BF16, pypto.DT_INT32, pypto.DT_INT64])
def test_view_reads_the_same_bytes_as_another_type(dtype):
    x = np.arange(1000, 1024, dtype=np.int16).reshape(2, 12)
    got = pypto.view(tensor(x, "int16"), [2, 8], [0, 8], dtype=dtype)
    count = 8 // dtype.dtype.itemsize
    assert got.valid_shape == [2, count]
    assert_array_equal(np.asarray(got)[:, :count], x[:, 8:].copy().view(dtype.dtype), strict=True)
