"""Native code for JAX's primitives gives NumPy's values."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pypto_jax as pypto
from pypto_jax.kernels.cpu.native import NativeProgram
from tests.kernels.cpu.native import HOST, WIDTHS, natively, needs_native, program_of, some_width
from tests.support import normal

pytestmark = needs_native
F32 = np.float32
NARROW = [np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn]
SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 3.4e38, -3.4e38], F32)


def integers(*shape, dtype=F32, seed=0, reach=4):
    """Sums of their products are exact, in any order."""
    return np.random.default_rng([seed, *shape]).integers(-reach, reach, shape).astype(dtype)


def assert_same(got, expected):
    """Equal, with the same signs of zero."""
    assert got.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("dtype", [*NARROW, jnp.float8_e8m0fnu], ids=lambda d: np.dtype(d).name)
def test_every_value_of_a_narrow_float_widens_and_every_tie_narrows(dtype):
    size = np.dtype(dtype).itemsize
    values = np.arange(2 ** jnp.finfo(dtype).bits, dtype=f"u{size}").view(dtype)
    with np.errstate(all="ignore"):
        wide = values.astype(F32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = np.concatenate(
            [wide, ties, *(np.nextafter(ties, end) for end in SPECIAL[2:4]), SPECIAL]
        )
        near = np.concatenate([near, near * 2])
        if dtype == jnp.float8_e8m0fnu:  # How it rounds below its smallest normal is not agreed.
            near = near[~((near > 0) & (near < 2.0**-126))]
        expected = near.astype(dtype)
    program = program_of(lambda a, b: (a.astype(F32), b.astype(dtype)), values, near)
    widened, narrowed = jax.jit(NativeProgram(program, HOST).run)(values, near)
    assert_same(np.asarray(widened), wide)
    assert_same(np.asarray(narrowed), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_floats_saturate_on_their_way_to_integers(dtype):
    powers = 2.0 ** np.array([7, 8, 15, 31, 32, 63, 64], F32)
    x = np.concatenate([SPECIAL, powers, -powers, np.nextafter(powers, 0), F32([2.9, -2.9, -0.5])])
    info = np.iinfo(dtype)
    whole = (0 if v != v else int(np.clip(v, -1e30, 1e30)) for v in x.tolist())
    expected = [min(max(v, info.min), info.max) for v in whole]
    got = natively(lambda x, like: x.astype(like.dtype), x, np.zeros(1, dtype))
    assert got.tolist() == expected


def test_integer_division_and_shifts_never_trap():
    a, b = np.meshgrid(*[np.array([-(2**31), -7, -1, 0, 1, 2, 32, 33, 2**31 - 1], np.int32)] * 2)
    functions = lax.div, lax.rem, lax.shift_left, lax.shift_right_arithmetic
    quotient, rest, left, right = natively(lambda a, b: [f(a, b) for f in functions], a, b)
    a, b = a.astype(np.int64), b.astype(np.int64)
    exact = np.sign(a * b) * (abs(a) // np.maximum(abs(b), 1))
    np.testing.assert_array_equal(quotient, np.where(b, exact, -1).astype(np.int32))
    np.testing.assert_array_equal(rest, a - exact * b)
    amount = np.where((b < 0) | (b > 31), 32, b)
    np.testing.assert_array_equal(left, (a << amount).astype(np.int32))
    np.testing.assert_array_equal(right, a >> amount)


def test_no_multiply_is_fused_into_an_add_and_subnormals_stay():
    a = normal(1000)
    assert not natively(lambda a, square: a * a - square, a, a * a).any()
    tiny = np.full(40, 1e-39, F32)
    assert_same(natively(lambda x: x * 0.5 + x, tiny), tiny * F32(0.5) + tiny)


PRODUCTS = [
    (1, 40, 70),
    (3, 37, 8),
    (7, 64, 45),
    (13, 300, 17),
    (200, 5, 3),
    (50, 33, 1),
    (199, 530, 35),
    (9, 20, 530),
    (1, 602, 1100),
    (7, 530, 517),
]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("number", range(len(PRODUCTS)))
def test_products_of_every_form(width, number):
    m, k, n = PRODUCTS[number]
    dtype = np.dtype([F32, np.int8, jnp.bfloat16][(number + list(WIDTHS).index(width)) % 3])
    total = np.int32 if dtype == np.int8 else F32
    reach = 128 if dtype == np.int8 else 4
    a, b = (integers(2, *shape, dtype=dtype, reach=reach) for shape in ((m, k), (k, n)))

    def products(a, b, a_t, b_t):
        forms = ("bmk,bkn", a, b), ("bmk,bnk", a, b_t), ("bkm,bkn", a_t, b)
        return [jnp.einsum(f"{f}->bmn", x, y, preferred_element_type=total) for f, x, y in forms]

    for got in natively(products, a, b, a.mT.copy(), b.mT.copy(), processor=WIDTHS[width]):
        np.testing.assert_array_equal(got, a.astype(total) @ b.astype(total))


@pytest.mark.parametrize("seed", range(12))
def test_reductions_keep_nans_and_count_each_lane_once(seed):
    rng = np.random.default_rng(seed)
    x = integers(*rng.choice([1, 3, 9, 37, 100], 3), seed=seed)
    x.flat[rng.integers(x.size)] = np.nan
    axes, axis = tuple(np.flatnonzero(rng.random(3) < 0.6).tolist()), seed % 3

    def totals(x):
        folds = x.sum(axes), x.max(axes), x.min(axes), (x > 2).any(axes)
        return *folds, x.argmax(axis), x.argmin(axis), x.cumsum(axis)

    for got, expected in zip(
        natively(totals, x, processor=some_width(seed)), totals(x), strict=True
    ):
        np.testing.assert_array_equal(got, expected)


def test_a_long_sum_keeps_its_precision():
    x = np.full(2**22 + 5, 0.1, F32)
    assert natively(jnp.sum, x) == pytest.approx(x.sum(dtype=np.float64), rel=3e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint32", "int64"])
def test_sorts_are_stable_and_put_nans_last(dtype):
    x = (integers(5, 77, dtype=np.int64, reach=9) * (2**31 if dtype == "int64" else 1)).astype(
        dtype
    )
    if x.dtype.kind == "f":
        x[:, 3:8] = SPECIAL[:5]
    rows, columns = natively(lambda x: [jnp.argsort(x, k, stable=True) for k in (1, 0)], x)
    np.testing.assert_array_equal(rows, np.argsort(x, 1, stable=True))
    np.testing.assert_array_equal(columns, np.argsort(x, 0, stable=True))


@pytest.mark.parametrize("k", [1, 8, 40, 77])
def test_top_k_takes_the_first_of_equals(k):
    x = integers(6, 77, reach=20)
    values, places = natively(lambda x: lax.top_k(x, k), x)
    np.testing.assert_array_equal(places, np.argsort(-x, 1, stable=True)[:, :k])
    np.testing.assert_array_equal(values, -np.sort(-x)[:, :k])


@pytest.mark.parametrize(
    ("length", "k"), [(2, 2), (13, 3), (16, 16), (17, 17), (64, 1), (333, 333), (2051, 50)]
)
def test_top_k_of_rows_in_any_order(length, k):
    x = np.stack([*integers(2, length, reach=length), *[np.arange(length, dtype=F32)] * 5])
    x[3], x[4], x[5], x[6] = -x[3], 0, x[5] % 16, x[6] % max(length // 4, 1)
    _, places = natively(lambda x: lax.top_k(x, k), x, processor=some_width(length))
    np.testing.assert_array_equal(places, np.argsort(-x, 1, stable=True)[:, :k])


@pytest.mark.parametrize("shape", [(600_011,), (70_001, 9), (3, 400_003), (5, 9001, 21)])
def test_a_long_reduction_is_split_the_same_for_any_number_of_threads(shape):
    x, noise, axis = integers(*shape), normal(*shape), int(np.argmax(shape))

    def totals(x, noise):
        return x.sum(axis), x.sum(), x.argmax(axis), noise.sum(axis)

    one, two = (natively(totals, x, noise, processor=replace(HOST, threads=n)) for n in (1, 2))
    for alone, shared, expected in zip(one, two, totals(x, noise.astype(float)), strict=True):
        np.testing.assert_array_equal(alone, shared)
        np.testing.assert_allclose(shared, expected, atol=1e-2)


@pytest.mark.parametrize("width", WIDTHS)
def test_running_sums_never_fall_and_running_products_do_not_overflow_early(width):
    x = np.maximum(normal(3, 1003), 0) ** 9
    factors = np.tile(F32([1e-30, 1e-7, 1e30, 1e30, 1e-23]), 21)
    sums, products = natively(
        lambda x, y: (x.cumsum(1), y.cumprod()), x, factors, processor=WIDTHS[width]
    )
    steps = np.diff(sums)
    assert (steps >= 0).all() and not steps[x[:, 1:] == 0].any()
    np.testing.assert_allclose(sums, x.cumsum(1, float), 1e-5)
    np.testing.assert_allclose(products, factors.cumprod(dtype=float), 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_convolutions_of_any_geometry(seed):
    rng = np.random.default_rng(seed)
    rank, groups = seed % 3 + 1, int(rng.choice([1, 2, 6]))
    taps, strides, gaps = rng.integers(1, 4, (3, rank)).tolist()
    padding = rng.integers(0, 4, (rank, 2)).tolist()
    x = integers(2, 6, *rng.integers(7, [90, 30, 12][rank - 1], rank))
    weight = integers(int(rng.choice([6, 18])), 6 // groups, *taps, seed=1)
    options = {"rhs_dilation": gaps, "feature_group_count": groups}
    convolve = functools.partial(
        lax.conv_general_dilated, window_strides=strides, padding=padding, **options
    )
    got = natively(convolve, x, weight, processor=some_width(seed // 3))
    np.testing.assert_array_equal(got, convolve(x, weight))


@pytest.mark.parametrize(("channels", "stride", "dtype"), [(96, 1, F32), (19, 2, jnp.bfloat16)])
def test_depthwise_convolutions_of_small_images(channels, stride, dtype):
    def convolve(x, weight):
        geometry = (stride, 1), [(2, 1), (0, 3)], None, (1, 2)
        wide = x.astype(F32), weight.astype(F32)
        return lax.conv_general_dilated(*wide, *geometry, feature_group_count=channels)

    x, weight = integers(2, channels, 9, 7, dtype=dtype), integers(channels, 1, 3, 2, dtype=dtype)
    np.testing.assert_array_equal(natively(convolve, x, weight), convolve(x, weight))


@pytest.mark.parametrize("axis", [0, 1])
def test_threads_share_a_scatter_and_keep_the_order_of_its_sums(axis):
    x, new = normal(300, 2099), normal(300, 2099)[::-1] * F32(1000)
    at = np.random.default_rng(0).integers(0, 50, x.shape[axis], np.int32)
    places = (slice(None),) * axis
    got = natively(lambda x, at, new: x.at[(*places, at)].add(new), x, at, new)
    for k, place in enumerate(at):
        x[(*places, place)] += new[(*places, k)]
    np.testing.assert_array_equal(got, x)


def test_long_rows_are_copied_whole():
    def moves(xp, x):
        return xp.concatenate([x, x[::-1, 3:]], 1), x[:, ::-1], xp.pad(x, 2)

    x = integers(1000, 1101)
    for got, expected in zip(natively(functools.partial(moves, jnp), x), moves(np, x), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("count", [3, 300])
def test_a_scatter_adds_bf16_in_fp32_and_leaves_the_rest_alone(axis, count):
    @pypto.jit
    def kernel(x, index, ones):
        pypto.scatter_(x, axis, index, ones, reduce="add")

    x = np.full((300, 300), 256, jnp.bfloat16)
    x.view(np.uint16)[-1, -1] = 0xFFC1  # A NaN that no arithmetic gives.
    index = np.random.default_rng(0).integers(0, 2, (count, count), np.int32)
    expected, places = np.full(x.shape, 256, F32), list(np.indices(index.shape))
    places[axis] = index
    np.add.at(expected, tuple(places), 1)
    expected = expected.astype(x.dtype).view(np.uint16)
    expected[-1, -1] = 0xFFC1
    kernel(x, index, np.ones(index.shape, x.dtype))
    np.testing.assert_array_equal(x.view(np.uint16), expected)


def test_rows_that_threads_deal_out_are_added_in_order():
    rng = np.random.default_rng(0)
    x, rows = (rng.standard_normal((n, 301), np.float32) for n in (37, 900))
    index, expected = rng.integers(0, 37, 900, np.int32), x.copy()
    np.add.at(expected, index, rows)
    pypto.jit(lambda x, index, rows: pypto.index_add_(x, 0, index, rows))(x, index, rows)
    np.testing.assert_array_equal(x, expected)


def test_results_are_made_in_their_outputs_and_may_be_used_again():
    @pypto.jit
    def kernel(x, index, sums, twin, shifted, added, before):
        running = pypto.cumsum(x, 1)
        sums[:], twin[:], shifted[:] = running, running, running + 1
        copy = pypto.index_add(x, 0, index, x)
        before[:] = copy
        added[:] = pypto.index_add_(copy, 0, index, x)

    x, index = integers(300, 501), np.arange(300, dtype=np.int32)[::-1].copy()
    outputs = [np.ones_like(x) for _ in range(5)]
    kernel(x, index, *outputs)
    expected = x.cumsum(1), x.cumsum(1), x.cumsum(1) + 1, x + 2 * x[::-1], x + x[::-1]
    np.testing.assert_array_equal(outputs, expected)


MOVES = {
    "transpose": lambda xp, x: x.transpose(2, 0, 1),
    "transpose, then flatten": lambda xp, x: x.transpose(1, 2, 0).reshape(-1, 8)[::3],
    "reverse": lambda xp, x: x[::-1, 1::2, ::-1],
    "pad": lambda xp, x: xp.pad(x, ((0, 1), (2, 0), (3, 3)), constant_values=7),
    "tile": lambda xp, x: xp.tile(x[:2], (2, 1, 3)),
    "stack": lambda xp, x: xp.stack([x, -x], -1),
    "stack of four": lambda xp, x: xp.stack([x, -x, x + 1, x * 2], -1) + 1,
    "rows without their ends": lambda xp, x: xp.tile(x, (2, 1, 1)) * 2,
    "every fourth and eighth": lambda xp, x: (
        x.astype(np.int16)[..., 7::8].repeat(2, -1) + x[..., 3::4]
    ),
    "split": lambda xp, x: xp.concatenate(xp.split(x, [5, 16], 2)[::-1], 2),
    "take": lambda xp, x: xp.take_along_axis(x, xp.argsort(-x, 1, stable=True), 1),
    "rows": lambda xp, x: x[x[:, 0, 0].astype(np.int32) % 5],
    "bytes": lambda xp, x: (x + 1).view(np.uint8),
    "words": lambda xp, x: x.astype(np.int8).view(np.int32),
}


@pytest.mark.parametrize("name", MOVES)
def test_moves(name):
    x = integers(9, 11, 40, reach=50)
    got = natively(lambda x: MOVES[name](jnp, x), x, processor=some_width(len(name)))
    np.testing.assert_array_equal(got, MOVES[name](np, x))


def test_gathers_and_scatters_take_any_index():
    x, new = integers(6, 20), integers(8, 20, seed=1)
    at = np.array([2, 2**31 - 1, 5, -(2**31), 2, 6, 0, -7], np.int32)
    inside = (at >= 0) & (at < 6)

    def moves(x, at, new):
        rows, options = x.at[at], {"wrap_negative_indices": False}
        taken = [rows.get(mode=mode, fill_value=9, **options) for mode in ("clip", "fill")]
        return *taken, rows.add(new, mode="drop", **options), lax.dynamic_slice(x, at[:2], (3, 9))

    clipped, filled, added, part = natively(moves, x, at, new)
    np.testing.assert_array_equal(clipped, x[at.clip(0, 5)])
    np.testing.assert_array_equal(filled, np.where(inside[:, None], x[at.clip(0, 5)], 9))
    np.testing.assert_array_equal(part, x[2:5, 11:])
    np.add.at(x, at[inside], new[inside])
    np.testing.assert_array_equal(added, x)


def test_control_flow_inside_an_op():
    def function(x):
        (a, b), sums = lax.scan(lambda c, row: ((c[1], c[0] + row), c[1]), (x[0], x[1]), x)
        doubled = lax.while_loop(lambda v: v.max() < 100, lambda v: v * 2, abs(x) + 1)
        return a, b, sums, doubled, lax.cond(x.sum() > 1e9, jnp.abs, jnp.negative, x)

    x = integers(5, 12)
    a, b, sums = x[0], x[1], []
    for row in x:
        sums.append(b)
        a, b = b, a + row
    expected = a, b, sums, (abs(x) + 1) * 32, -x
    for got, wanted in zip(natively(function, x), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_chain_of_thousands_of_ops():
    def function(x):
        for _ in range(700):
            x = -x + 1
        return x

    x = integers(3, 8)
    np.testing.assert_array_equal(natively(function, x), x)


@pytest.mark.cpu_form
def test_functions_that_newer_jax_writes_differently_stay_native_with_their_gradients():
    kernel = pypto.jit(lambda x: pypto.erf(x) + pypto.log2(x)).with_settings(cpu="native")
    x = np.linspace(0.1, 3, 64, dtype=np.float32).reshape(2, 32)
    both = jax.jit(jax.value_and_grad(lambda x: kernel(x).sum()))
    text = both.lower(x).as_text()
    assert "stablehlo.exponential" not in text and "stablehlo.log" not in text
    slope = 2 / np.sqrt(np.pi) * np.exp(-x * x) + 1 / (x * np.log(2))
    np.testing.assert_allclose(both(x)[1], slope, 1e-5)
