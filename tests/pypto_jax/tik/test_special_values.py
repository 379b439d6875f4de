"""NaN, infinities, signed zeros and extremes, against NumPy with the chip's overflow rule."""

import itertools

import numpy as np
import pytest

from pypto_jax import tik
from tests.pypto_jax.tik.bench import Bench, bits, noise

F16, F32 = np.float16, np.float32
MODES = [("Ascend910", F16), ("Ascend910B4", F16), ("Ascend910", F32)]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def specials(dtype):
    info = np.finfo(dtype)
    # XLA's float32 arithmetic flushes subnormals, so the least here is one whose square is normal.
    least = info.smallest_subnormal if dtype is F16 else 2.0**-60
    sizes = np.array([0, least, 1, 12, 300, info.max / 2, info.max, np.inf], dtype)
    return np.concatenate([sizes, -sizes[[0, 1, 2, 3, 4, 6, 7]], [np.nan]]).astype(dtype)


class Sweep(Bench):
    def __init__(self, soc, dtype):
        tik.set_current_compile_soc_info(soc)
        super().__init__()
        self.dtype, self.saturates = dtype, soc == "Ascend910" and dtype is F16
        self.lanes, self.names = 256 // np.dtype(dtype).itemsize, []

    def rounded(self, x):
        x = np.asarray(x).astype(self.dtype)
        return np.nan_to_num(x) if self.saturates else x

    def tree(self, x):
        while x.shape[-1] > 1:
            x = self.rounded(x[..., 0::2].astype(F32) + x[..., 1::2])
        return x[..., 0]

    def case(self, name, tensor, expected, has_signed_zeros=True):
        self.expect(tensor, expected)
        self.names.append((name, has_signed_zeros))

    def verify(self):
        results = self.BuildCCE("sweep", self.inputs, self.outputs)(*self.feed.values())
        for (name, signed), got, (want, *_) in zip(self.names, results, self.checks, strict=True):
            got, is_float = np.asarray(got).reshape(-1), want.dtype.kind == "f"
            rtol = 4 * np.finfo(want.dtype).eps if is_float else 0
            atol = np.finfo(F32).tiny if want.dtype == F32 else 0
            np.testing.assert_allclose(got, want, rtol, atol, err_msg=name)
            zeros = (want == 0) & signed
            np.testing.assert_array_equal(bits(got)[zeros], bits(want)[zeros], err_msg=name)


UNARY = {
    "vabs": np.abs,
    "vrelu": lambda x: np.maximum(x, 0),
    "vexp": np.exp,
    "vln": np.log,
    "vrec": np.reciprocal,
    "vsqrt": np.sqrt,
    "vrsqrt": lambda x: 1 / np.sqrt(x),
}
BINARY = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vmul": np.multiply,
    "vdiv": np.divide,
    "vmax": np.maximum,
    "vmin": np.minimum,
}
WITH_SCALAR = {"vadds": np.add, "vmuls": np.multiply, "vmaxs": np.maximum, "vmins": np.minimum}


def chooses(name):
    """Which of two zeros a maximum takes is left open."""
    return name.startswith(("vmax", "vmin", "vrelu"))


@pytest.mark.parametrize(("soc", "dtype"), MODES)
def test_elementwise_instructions(soc, dtype):
    t, values = Sweep(soc, dtype), specials(dtype)
    a, b = values.repeat(16), np.tile(values, 16)
    x, y, count = t.put(a), t.put(b), 256 // t.lanes
    a, b = a.astype(F32), b.astype(F32)
    for name, formula in UNARY.items():
        getattr(t, name)(t.lanes, out := t.new(dtype, 256), x, count, 1, 1, 8, 8)
        t.case(name, out, t.rounded(formula(a)), not chooses(name))
    for name, formula in BINARY.items():
        getattr(t, name)(t.lanes, out := t.new(dtype, 256), x, y, count, 1, 1, 1, 8, 8, 8)
        t.case(name, out, t.rounded(formula(a, b)), not chooses(name))
    for (name, formula), s in itertools.product(WITH_SCALAR.items(), (0.0, -0.0, 1, 300, np.inf)):
        getattr(t, name)(t.lanes, out := t.new(dtype, 256), x, s, count, 1, 1, 8, 8)
        t.case(f"{name} {s}", out, t.rounded(formula(a, F32(s))), not chooses(name))
    for test in ("eq", "ne", "lt", "le", "gt", "ge"):
        getattr(t, f"vec_cmpv_{test}")(out := t.new("uint8", 32), x, y, count, 8, 8)
        t.case(test, out, np.packbits(getattr(a, f"__{test}__")(b), bitorder="little"))
    t.vec_sel(t.lanes, 2, chosen := t.new(dtype, 256), out, x, y, count, 8, 8, 8)
    t.case("vec_sel", chosen, np.where(a >= b, a, b))
    t.verify()


@pytest.mark.parametrize(("soc", "dtype"), MODES)
def test_each_instruction_of_a_pair_rounds_and_overflows(soc, dtype):
    t, values = Sweep(soc, dtype), np.tile(specials(dtype), 2)
    steps = {
        "exp": (lambda z, x: t.vexp(32, z, x, 1, 1, 1, 8, 8), np.exp),
        "ln": (lambda z, x: t.vln(32, z, x, 1, 1, 1, 8, 8), np.log),
        "sqrt": (lambda z, x: t.vsqrt(32, z, x, 1, 1, 1, 8, 8), np.sqrt),
        "rec": (lambda z, x: t.vrec(32, z, x, 1, 1, 1, 8, 8), np.reciprocal),
        "square": (lambda z, x: t.vec_mul(32, z, x, x, 1, 8, 8, 8), np.square),
        "less itself": (lambda z, x: t.vec_sub(32, z, x, x, 1, 8, 8, 8), lambda x: x - x),
        "times 512": (lambda z, x: t.vec_muls(32, z, x, 512, 1, 8, 8), lambda x: x * 512),
        "over 512": (lambda z, x: t.vec_muls(32, z, x, 2**-9, 1, 8, 8), lambda x: x / 512),
    }
    # Only some back ends keep a float32 subnormal, such as the reciprocal of the largest number.
    modest = np.where(np.isfinite(values) & (np.abs(values) > 1e30), 1, values).astype(dtype)
    inputs = [(data, t.put(data)) for data in (values, modest)]
    for first, second in itertools.product(steps, repeat=2):
        out, (expected, x) = t.new(dtype, 32), inputs[first == "rec"]
        for source, (record, formula) in ((x, steps[first]), (out, steps[second])):
            record(out, source)
            expected = t.rounded(formula(expected.astype(F32)))
        # exp magnifies the last place of ln.
        if (first, second) != ("ln", "exp"):
            t.case(f"{first}, then {second}", out, expected)
    t.verify()


@pytest.mark.parametrize(("soc", "dtype"), MODES)
def test_reductions(soc, dtype):
    t, values = Sweep(soc, dtype), specials(dtype)
    rows = np.ones((256, t.lanes), dtype)
    rows[:, 1], rows[:, 6] = values.repeat(16), np.tile(values, 16)
    rows = rows[16:240] if dtype is F16 else rows[np.abs(rows[:, [1, 6]]).min(1) < 1e30][:208]
    rows[-1, 3] = np.nan
    x, count, block = t.put(rows), len(rows), t.lanes // 8
    for kind, formula in (("add", t.tree), ("max", np.max), ("min", np.min)):

        def reduced(x, formula=formula, kind=kind):
            return t.rounded(formula(x) if kind == "add" else formula(x, axis=-1))

        getattr(t, f"vcg{kind}")(t.lanes, out := t.new(dtype, count * 8), x, count, 1, 1, 8)
        t.case(f"vcg{kind}", out, reduced(rows.reshape(count, 8, block)), False)
        expected = reduced(rows)
        if kind != "add":
            places = getattr(np, f"arg{kind}")(rows, axis=1).astype(bits(rows).dtype).view(dtype)
            expected = np.stack([expected, places], axis=1)
        getattr(t, f"vc{kind}")(t.lanes, out := t.new(dtype, expected.size), x, count, 1, 1, 8)
        t.case(f"vc{kind}", out, expected, False)
        out, work = t.put(np.zeros(16, dtype)), t.new(dtype, 1024)
        getattr(t, f"vec_reduce_{kind}")(t.lanes, out, x[count - 128, 0], work, 128, 8)
        t.case(f"vec_reduce_{kind}", out, [reduced(rows[-128:].reshape(-1))] + [0] * 15, False)
    t.vcpadd(t.lanes, out := t.new(dtype, rows.size // 2), x, count, 1, 1, 8)
    t.case("vcpadd", out, t.tree(rows.reshape(count, -1, 2)), False)
    t.verify()


@pytest.mark.parametrize("soc", ["Ascend910", "Ascend910B4"])
def test_conversions_saturate_on_every_chip(soc):
    t, values = Sweep(soc, F16), specials(F32)
    x = t.put(values)
    t.vec_conv(16, "", half := t.new(F16, 16), x, 1, 4, 8)
    t.case("to float16", half, t.rounded(np.clip(values, -65504, 65504)))
    t.vec_conv(16, "to-zero", whole := t.new("int32", 16), x, 1, 8, 8)
    t.case("to int32", whole, np.clip(np.nan_to_num(values.astype(float)), -(2**31), 2**31 - 1))
    t.vec_conv(16, "", single := t.new(F32, 16), t.put(specials(F16)), 1, 8, 4)
    t.case("to float32", single, specials(F16))
    t.verify()


def test_the_documented_sum_saturates_at_each_addition():
    t = Bench()
    x = t.put(np.array([60000, 60000, -30000, 100] + [0] * 12, F16))
    tik.set_current_compile_soc_info("Ascend910")  # As programs do, after Tik().
    for name in ("vcgadd", "vcadd"):
        getattr(t, name)(4, out := t.put(np.zeros(16, F16)), x, 1, 1, 1, 8)
        t.expect(out, [35584] + [0] * 15)
    t.verify()


@pytest.mark.parametrize(("soc", "rest"), [("Ascend310B1", -65504), ("Ascend910B4", 7)])
def test_a_wholly_masked_block(soc, rest):
    tik.set_current_compile_soc_info(soc)
    t, x = Bench(), noise(0, 128)
    t.vcgmax(20, out := t.put(np.full(16, 7, F16)), t.put(x), 1, 1, 1, 8)
    t.expect(out, [x[:16].max(), x[16:20].max()] + [rest] * 6 + [7] * 8)
    t.verify()


def test_saturation_is_found_on_request_and_lifted_in_fp32():
    t = Bench()
    x = t.put(np.full(16, 12, F16))
    t.vec_exp(16, x, x, 1, 8, 8)
    t.vec_ln(16, x, x, 1, 8, 8)
    t.expect(x, [np.log(65504)] * 16)
    t.verify()
    (finding,) = t.kernel.with_settings(find_nans=True).findings(*t.feed.values())
    assert (finding.kind, finding.is_error) == ("nan", False) and "vec_exp sat" in finding.cause
    assert (t.kernel.with_settings(fp32=True)(*t.feed.values()) == 12).all()


@pytest.mark.parametrize(("soc", "dtype"), MODES)
def test_each_core_has_an_overflow_flag_that_only_active_lanes_set(soc, dtype):
    tik.set_current_compile_soc_info(soc)
    t, data = Bench(), np.ones((3, 16), dtype)
    data[0, 2], data[1, 9], data[2, 0] = 100, 100, np.nan
    gm, out, mask = t.gm(data), t.new("uint64", (3, 4), tik.scope_gm), t.unknown(8)
    with t.for_range(0, 3, block_num=3) as core:
        x, flags, flag = t.new(dtype, 16), t.new("uint64", 4), t.Scalar("uint64")
        t.data_move(x, gm[core, 0], 0, 1, data[0].nbytes // 32, 0, 0)
        steps = (
            lambda: None,
            lambda: t.vec_exp(mask, x, x, 1, 8, 8),
            lambda: t.vec_dup(16, x, 1, 1, 8),
            lambda: t.set_overflow_status(core == 2),
        )
        for k, step in enumerate(steps):
            step()
            t.get_overflow_status(flag)
            flags[k].set_as(flag)
        t.data_move(out[core, 0], flags, 0, 1, 1, 0, 0)
        t.set_overflow_status(1)
    t.expect(out, [[0, 1, 1, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    t.verify()
