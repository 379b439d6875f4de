"""Elementwise instructions, conversion, comparison, selection and reductions."""

from fractions import Fraction

import numpy as np
import pytest

from tests.pypto_jax.tik.bench import Bench, bits, noise

F16, F32 = np.float16, np.float32


def test_known_values_of_masks():
    t = Bench()
    short, single = t.put(np.zeros(256, F16)), t.put(np.zeros(128, F16))
    t.vec_dup(16, short, 1, 2, 8)
    t.expect(short, np.isin(np.arange(256), [*range(16), *range(128, 144)]))
    t.vec_dup([0, 8], single, 1, 1, 8)
    t.expect(single, np.arange(128) == 3)
    for total in (150, t.unknown(150)):
        counted = t.put(np.zeros(192, F32))
        t.vadds(total, counted, counted, 2, 0, 1, 1, 8, 8, 0, "counter")
        t.expect(counted, 2 * (np.arange(192) < 150))
    t.verify()


@pytest.mark.parametrize("dtype", [F16, F32])
def test_float_arithmetic_in_both_spellings(dtype):
    t, lanes, eps = Bench(), 256 // np.dtype(dtype).itemsize, np.finfo(dtype).eps
    data = noise(0, (4, 2 * lanes), dtype)
    data[3] = abs(data[3]) + 0.1
    (a, b, y, p), s = data.astype(np.float64), float(dtype(0.3))
    ub = t.put(data)
    ua, ub, uy, up = (ub[k, :] for k in range(4))
    cases = {
        "abs": ([ua], abs(a)),
        "relu": ([ua], a.clip(0)),
        "exp": ([ua], np.exp(a)),
        "ln": ([up], np.log(p)),
        "rec": ([up], 1 / p),
        "rsqrt": ([up], p**-0.5),
        "sqrt": ([up], p**0.5),
        "add": ([ua, ub], a + b),
        "sub": ([ua, ub], a - b),
        "mul": ([ua, ub], a * b),
        "div": ([ua, up], a / p),
        "max": ([ua, ub], np.maximum(a, b)),
        "min": ([ua, ub], np.minimum(a, b)),
        "mla": ([ua, ub], a * b + y),
        "madd": ([ua, ub], a * y + b),
        "maddrelu": ([ua, ub], (a * y + b).clip(0)),
        "adds": ([ua, 0.3], a + s),
        "muls": ([ua, 0.3], a * s),
        "maxs": ([ua, 0.3], np.maximum(a, s)),
        "mins": ([ua, 0.3], np.minimum(a, s)),
        "lrelu": ([ua, 0.3], np.where(a > 0, a, a * s)),
        "axpy": ([ua, t.unknown(0.3, dtype=np.dtype(dtype).name)], a * s + y),
    }
    calls = []
    for name, (sources, expected) in cases.items():
        count = 1 + sum(hasattr(source, "scope") for source in sources)
        calls.append((f"v{name}", sources, [1] * count + [8] * count, expected))
        if hasattr(t, f"vec_{name}"):
            calls.append((f"vec_{name}", sources, [8] * count, expected))
    precise = {"rec": 1 / p, "rsqrt": p**-0.5}
    precise |= {"ln": np.log(p), "expm1": np.expm1(p)} if dtype is F16 else {}
    work = t.new(dtype, 2560)
    calls += [(f"vec_{name}_high_preci", [up, work], [8, 8], x) for name, x in precise.items()]
    for name, sources, strides, expected in calls:
        dst = t.new(dtype, 2 * lanes)
        t.data_move(dst, uy, 0, 1, 16, 0, 0)
        getattr(t, name)(lanes, dst, *sources, 2, *strides)
        t.expect(dst, expected, 2 * eps, 2 * np.finfo(F32).eps)
    t.verify()


def test_integer_arithmetic_and_mixed_axpy():
    t, (a, b) = Bench(), noise(0, (2, 128), "int16")
    ua, ub = t.put(a), t.put(b)
    for name, expected in {
        "and": a & b,
        "or": a | b,
        "mul": a * b,
        "min": np.minimum(a, b),
    }.items():
        getattr(t, f"vec_{name}")(128, dst := t.new("int16", 128), ua, ub, 1, 8, 8, 8)
        t.expect(dst, expected)
    t.vec_not(128, ua, ua, 1, 8, 8)
    t.expect(ua, ~a)
    x, y = noise(1, 128), noise(2, 128, F32)
    t.vec_axpy(64, uy := t.put(y), t.put(x), 2, 2, 8, 4)
    t.expect(uy, 2 * x.astype(F32) + y)
    t.verify()


def choose(x, below, above, mode, is_even):
    """The neighbour of the exact `x` that `mode` rounds to."""
    toward, away = (below, above) if x > 0 else (above, below)
    even, odd = (below, above) if is_even(below) else (above, below)
    gap = (x - Fraction(float(below))) - (Fraction(float(above)) - x)
    nearest = below if gap < 0 else above
    return {
        "floor": below,
        "ceil": above,
        "to-zero": toward,
        "odd": odd,
        "away-zero": nearest if gap else away,
    }.get(mode, nearest if gap else even)


def rounded(value, mode, target, whole=False):
    x = Fraction(value.item())
    if whole or np.dtype(target).kind != "f":
        result = choose(x, x.__floor__(), x.__ceil__(), mode, lambda n: n % 2 == 0)
        return result if whole else min(max(result, np.iinfo(target).min), np.iinfo(target).max)
    top, kind = Fraction(float(np.finfo(target).max)), np.dtype(target).type
    x = min(max(x, -top), top)
    near = kind(float(x))
    below = near if Fraction(float(near)) <= x else np.nextafter(near, kind(-np.inf))
    above = near if Fraction(float(near)) >= x else np.nextafter(near, kind(np.inf))
    return choose(x, below, above, mode, lambda y: y.view(f"u{y.itemsize}") % 2 == 0)


FIVE = ["round", "floor", "ceil", "away-zero", "to-zero"]
CONVERSIONS = {
    "float32": {"float16": ["", "odd", *FIVE], "int32": FIVE, "float32": FIVE, "int64": ["floor"]},
    "float16": {"float32": ["none"], "int8": ["", *FIVE], "uint8": ["ceil"], "int32": FIVE},
    "int32": {"float32": ["", *FIVE], "int16": [""], "int64": [""]},
    "int16": {"float16": ["", *FIVE]},
    "int64": {"float32": FIVE[1:4], "int32": [""]},
    "uint8": {"float16": [""]},
}


@pytest.mark.parametrize("source", CONVERSIONS)
def test_every_rounding_mode(source):
    t, data = Bench(), noise(0, 128, source)
    if data.dtype.kind == "f":
        data = (data * 2.0 ** np.linspace(-26, 13 if source == "float16" else 34, 128)).astype(
            source
        )
        halves = [0.5, 1.5, 2.5, 0.5 + 2**-12, 0.5 + 3 * 2**-12, 1.4, 2**-25, 0.49999997, 7]
        data[:18] = *halves, *np.negative(halves)
    elif data.itemsize > 1:
        top = 2 ** (11 if source == "int16" else 24)
        data[:8] = (
            top + 1,
            top + 3,
            -top - 1,
            -top - 3,
            0,
            5,
            np.iinfo(source).min,
            np.iinfo(source).max,
        )
    src = t.put(data)
    for target, modes in CONVERSIONS[source].items():
        size = np.dtype(target).itemsize
        lanes = 256 // max(size, data.itemsize)
        for mode in modes:
            dst, strides = t.new(target, 128), (lanes * size // 32, lanes * data.itemsize // 32)
            t.vec_conv(lanes, mode, dst, src, 128 // lanes, *strides)
            expected = [rounded(x, mode, target, source == target) for x in data]
            t.expect(dst, expected, atol=1e-30 if "float" in target else 0)
    t.verify()


def test_documented_conversions_and_dequantisation():
    t = Bench()
    half, above = t.put(np.full(8, 0.5, F32)), t.put(np.full(16, 0.5 + 2**-12, F32))
    for mode, whole, step in zip(
        [*FIVE, "odd"], [0, 0, 1, 1, 0, None], [0, 0, 1, 1, 0, 1], strict=True
    ):
        if whole is not None:
            t.vec_conv(8, mode, dst := t.new(F32, 8), half, 1, 8, 8)
            t.expect(dst, [whole] * 8)
        t.vconv(16, mode, dst := t.new(F16, 16), above, 1, 1, 1, 4, 8)
        t.expect(dst, [0.5 + step * 2**-11] * 16)
    numbers = np.arange(-64, 64, dtype=np.int32) * 1000
    t.vconv(40, "", dst := t.new(F16, 96), src := t.put(numbers), 1, 2, 1, 4, 8, deqscale=0.25)
    expected = np.zeros((3, 32))
    expected[:, :16] = np.append(numbers[:40] / 4, np.zeros(8)).reshape(3, 16)
    t.expect(dst, expected)
    t.vcbd(64, dst := t.new("int16", 128), src, 2, 1, 1, 4, 8)
    t.expect(dst, numbers.clip(-32768, 32767))
    t.verify()


@pytest.mark.parametrize(("dtype", "word"), [(F16, "uint64"), (F32, "uint8")])
def test_compare_and_select(dtype, word):
    t, lanes = Bench(), 256 // np.dtype(dtype).itemsize
    a, b = np.round(noise(0, (2, 4 * lanes), dtype))
    a[5] = np.nan
    ua, ub = t.put(a), t.put(b)

    def packed(flags):
        return np.packbits(flags, bitorder="little").view(word)

    tests = {"eq": a == b, "ne": a != b, "lt": a < b, "le": a <= b, "ge": a >= b, "gt": a > b}
    for name, flags in tests.items():
        getattr(t, f"vec_cmpv_{name}")(sel := t.new(word, packed(flags).size), ua, ub, 4, 8, 8)
        t.expect(sel, packed(flags))
    t.vcmpvs_lt(other := t.new(word, sel.size), ua, 0, 4, 1, 8)
    t.expect(other, packed(a < 0))
    first = np.tile(flags[:lanes], 4)
    for mode, src1, expected in (
        (0, ub, np.where(first, a, b)),
        (1, 7, np.where(flags, a, 7)),
        (2, ub, np.where(flags, a, b)),
    ):
        t.vec_sel(lanes, mode, dst := t.new(dtype, a.size), sel, ua, src1, 4, 8, 8, 8)
        t.expect(dst, expected)
    t.mov_tensor_to_cmpmask(sel)
    register = t.vcmp_le(10, ua, ub, 1, 1)
    held = np.append((a <= b)[:10], flags[10:128])
    t.mov_cmpmask_to_tensor(copy := t.new(word, packed(held).size), register)
    t.expect(copy, packed(held))
    t.vsel(lanes, 0, dst := t.new(dtype, a.size), register, ua, ub, 4, 1, 1, 1, 8, 8, 8)
    t.expect(dst, np.where(np.tile(held[:lanes], 4), a, b))
    t.verify()


def test_documented_selection():
    t, numbers = Bench(), np.arange(1, 9, dtype=F16)
    sel = t.put(np.array([0b11110000], np.uint16))
    t.vec_sel(4, 0, dst := t.put(-numbers), sel, t.put(numbers), t.put(numbers + 8), 1)
    t.expect(dst, [9, 10, 11, 12, -5, -6, -7, -8])
    t.verify()


def tree_sum(values):
    while len(values) > 1:
        values = [sum(values[k + 1 : k + 2], values[k]) for k in range(0, len(values), 2)]
    return values[0]


@pytest.mark.parametrize(("dtype", "kind"), [(F16, "count"), (F32, "bits"), (F32, "run-time")])
def test_reductions(dtype, kind):
    t, block = Bench(), 32 // np.dtype(dtype).itemsize
    lanes, data = 8 * block, np.round(noise(0, (3, 10 * block), dtype) * 30) / 8
    on = np.arange(lanes) < 43
    mask, repeats = t.unknown(43, 3) if kind == "run-time" else (43, 3)
    if kind == "bits":
        on[[0, *range(8, 16)]] = False
        mask = [0, sum(1 << j for j in range(lanes) if on[j])]
    x = data[:, :lanes]
    x[:, ~on] = np.nan
    src, work = t.put(data), t.new(dtype, 64)

    def index_bits(index):
        return np.array(index, bits(x).dtype).view(dtype)

    def expect(name, expected, *args):
        dst = t.put(np.full(np.size(expected), -1, dtype))
        getattr(t, name)(mask, dst, src, *args)
        t.expect(dst, expected)

    zeroed = np.where(on, x, 0)
    expect("vec_reduce_add", tree_sum([tree_sum(list(row)) for row in zeroed]), work, repeats, 10)
    expect("vcadd", np.stack([zeroed.sum(1, F32), [-1] * 3], 1), repeats, 2, 1, 10)
    expect("vcpadd", zeroed[:, ::2] + zeroed[:, 1::2], repeats, 1, 1, 10)
    has_lanes = on.reshape(8, block).any(1)
    sums = zeroed.reshape(3, 8, block).sum(2, F32)
    expect("vcgadd", np.where(has_lanes, sums, -1), repeats, 1, 1, 10)
    for name, fill in (("max", -np.inf), ("min", np.inf)):
        filled, pick, place = np.where(on, x, fill), getattr(np, name), getattr(np, f"arg{name}")
        row, lane = divmod(place(filled), lanes)
        best = [pick(filled), index_bits(row * 10 * block + lane)]
        expect(f"vec_reduce_{name}", best, work, repeats, 10, True)
        expect(f"vec_reduce_{name}", [best[0], -1], work, repeats, 10)
        pairs = np.stack([pick(filled, 1), index_bits(place(filled, 1))], 1)
        expect(f"vc{name}", pairs, repeats, 1, 1, 10)
        each = pick(filled.reshape(3, 8, block), 2)
        expect(f"vcg{name}", np.where(has_lanes, each, -1), repeats, 1, 1, 10)
    t.verify()


def test_float16_sums_round_at_each_level_of_the_tree():
    t, x = Bench(), noise(0, (5, 128)) * 100
    t.vec_reduce_add(128, dst := t.new(F16, 1), t.put(x), t.new(F16, 16), 5, 8)
    t.expect(dst, tree_sum([tree_sum(list(row)) for row in x]))
    t.verify()


def test_a_sum_of_several_repeats_leaves_their_own_sums_in_the_work_tensor():
    t, x = Bench(), np.arange(80, dtype=np.float16).reshape(5, 16)
    for count in (5, t.unknown(5)):
        total, work = (t.put(np.full(16, -1, np.float16)) for _ in range(2))
        t.vec_reduce_add([0, 0b0101], total, t.put(x), work, count, 1)
        t.expect(work, [*x[:, 0] + x[:, 2]] + [-1] * 11)
        t.expect(total, [x[:, [0, 2]].sum()] + [-1] * 15)
    t.verify()
