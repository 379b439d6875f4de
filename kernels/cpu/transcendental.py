"""The functions of fp32 vectors that other back ends have from their makers.

The coefficients are minimax fits, lowest power first. `jaxprs/elementary.py` has the other
functions, which all back ends share.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...tracing.jaxprs.elementary import LN2_HIGH, LN2_LOW, ROUNDER
from .llvm import Reg, StackSlot

_AVX512_LANES = 16
# Up to here, pi in three parts reduces an angle well enough.
_LARGEST_ANGLE = 2.0**19
_PI = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)

_EXP = (1, 1, 0.49999994, 0.16666521, 0.04166839, 0.00836871, 0.0013814613)
_LOG = (
    *(-0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843),
    *(0.14180596, -0.132475, 0.12914729, -0.0762317),
)
_SIN = (-0.16666667, 0.00833335, -0.0001984289, 2.7613603e-06, -2.5227047e-08)
_TAN = (0.33333376, 0.13331781, 0.05415709, 0.02079515, 0.01205966, -0.0014130608, 0.005093626)
# These two are for fp64.
_LOG2 = (
    *(2.885390081778, 0.9617966941141, 0.5770779421109),
    *(0.4122092806385, 0.3199044481572, 0.2829191510032),
)
_EXP2 = (
    *(1, 0.6931471805417, 0.2402265107585, 0.05550410962582),
    *(0.009618036911475, 0.001333343077741, 0.0001546711017685, 1.53149491987e-05),
)


def from_libm(name: str, *args: Reg) -> Reg:
    """A function of the C library, lane by lane."""
    ir, (first, *_) = args[0].ir, (regs := args[0].ir.alike(*args))
    slots = [ir.stack(reg.type) for reg in regs]
    for slot, reg in zip(slots, regs, strict=True):
        slot.store(reg)
    with ir.count(ir.constant(0), ir.constant(first.lanes)) as k:
        places = [slot.offset(k, first.kind) for slot in slots]
        operands = [place.load(first.kind) for place in places]
        places[0].store(ir.call(name + "f" * (first.kind == "float"), first.kind, 1, operands))
    return slots[0].load(first.kind, first.lanes)


def _or_libm(usual: Reg, is_hard: Reg, name: str, *args: Reg) -> Reg:
    result = StackSlot(usual)
    with usual.ir.when(is_hard.any(), is_rare=True):
        result.set(is_hard.select(from_libm(name, *args), usual))
    return result.get()


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.ir.constant(coefficients[-1], x.kind)
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fma", x, coefficient)
    return total


def _within(x: Reg, lowest: float, highest: float) -> Reg:
    """`x` clamped, or NaN."""
    x = (x < lowest).select(lowest, x)
    return (x > highest).select(highest, x)


def exp(x: Reg) -> Reg:
    # Masked scores must never cost an underflow's slow path, so the least give zero outright.
    can_scale = "avx512f" in x.ir.features and not x.lanes % _AVX512_LANES
    x = (x > 89).select(89, x) if can_scale else _within(x, -176, 89)
    biased = x.intrinsic("fma", 1 / math.log(2), ROUNDER + 254)
    power = biased - (ROUNDER + 254)
    rest = power.intrinsic("fma", -LN2_LOW, power.intrinsic("fma", -LN2_HIGH, x))
    if can_scale:
        return _scaled(_polynomial(rest, _EXP), power, x.compare("uge", -104))
    # The power of two is applied in halves, to reach subnormals and infinity. At the lower limit
    # both halves are zero.
    exponents = biased.bitcast("i32")
    first = exponents >> 1 << 23
    second = (exponents << 23) - first
    return _polynomial(rest, _EXP) * first.bitcast("float") * second.bitcast("float")


def _scaled(x: Reg, power: Reg, is_kept: Reg) -> Reg:
    """`x * 2 ** power`, or zero, by AVX-512's own instruction."""
    ir, half = x.ir, x.lanes // 2
    if x.lanes > _AVX512_LANES:
        parts = (range(half), range(half, x.lanes))
        low, high = (_scaled(*(y.shuffled(p) for y in (x, power, is_kept))) for p in parts)
        return low.shuffled(range(x.lanes), high)
    zeros, usual_rounding = ir.constant(0, "float").spread(x.lanes), ir.constant(4, "i32")
    args = x, power, zeros, ir.pure("i16", 1, f"bitcast {is_kept} to i16"), usual_rounding
    return ir.call("llvm.x86.avx512.mask.scalef.ps.512", "float", x.lanes, args, pure=True)


def log(x: Reg) -> Reg:
    is_tiny = x < float(np.finfo(np.float32).smallest_normal)
    bits = is_tiny.select(x * 2**23, x).bitcast("i32")
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))).binary("ashr", 23)
    step = (bits - (exponent << 23)).bitcast("float") - 1
    power = is_tiny.select(exponent - 23, exponent).cast("sitofp", "float")
    series = step * step * _polynomial(step, _LOG)
    small = power.intrinsic("fma", LN2_LOW, series) + step
    special = x.compare("oeq", 0).select(-np.inf, (x < 0).select(np.nan, x))
    return ((x > 0) & (x < np.inf)).select(power.intrinsic("fma", LN2_HIGH, small), special)


def _reduced(x: Reg, turns: Reg) -> Reg:
    """`x - turns * pi`."""
    for part in _PI:
        x = turns.intrinsic("fma", -part, x)
    return x


def _odd(x: Reg, coefficients: Sequence[float]) -> Reg:
    return (x * x * x).intrinsic("fma", _polynomial(x * x, coefficients), x)


def _negated_if(flags: Reg, x: Reg) -> Reg:
    """Where the sign bit of `flags` is set."""
    return (x.bitcast("i32") ^ flags & -(2**31)).bitcast("float")


def sin(x: Reg) -> Reg:
    size = x.intrinsic("fabs")
    biased = size.intrinsic("fma", 1 / math.pi, ROUNDER)
    flags = biased.bitcast("i32") << 31 ^ x.bitcast("i32")
    sine = _negated_if(flags, _odd(_reduced(size, biased - ROUNDER), _SIN))
    return _or_libm(sine, size > _LARGEST_ANGLE, "sin", x)


def cos(x: Reg) -> Reg:
    size = x.intrinsic("fabs")
    biased = size.intrinsic("fma", 1 / math.pi, 0.5) + ROUNDER
    sine = _odd(_reduced(size, biased - ROUNDER - 0.5), _SIN)
    cosine = (size < 2**-12).select(1, _negated_if(biased.bitcast("i32") << 31, sine))
    return _or_libm(cosine, size > _LARGEST_ANGLE, "cos", x)


def tan(x: Reg) -> Reg:
    size = x.intrinsic("fabs")
    biased = size.intrinsic("fma", 2 / math.pi, ROUNDER)
    near = _odd(_reduced(size, (biased - ROUNDER) * 0.5), _TAN)
    tangent = (biased.bitcast("i32") & 1).compare("eq", 0).select(near, -1 / near)
    return _or_libm(_negated_if(x.bitcast("i32"), tangent), size > _LARGEST_ANGLE, "tan", x)


def fmod(x: Reg, y: Reg) -> Reg:
    """Exact. The rounded quotient is right or one too large, while it has fewer than 24 bits."""
    a, b = x.intrinsic("fabs"), y.intrinsic("fabs")
    count = (a / b).intrinsic("trunc")
    rest = (-count).intrinsic("fma", b, a)
    rest = (a < b).select(a, (rest < 0).select(rest + b, rest))
    return _or_libm(rest.intrinsic("copysign", x), (count > 2**23) & (b > 0), "fmod", x, y)


def pow(x: Reg, y: Reg) -> Reg:
    """`2 ** (y * log2(x))` in fp64, so that a power which fp32 can hold comes out exactly."""
    size = x.intrinsic("fabs")
    bits = size.cast("fpext", "double").bitcast("i64")
    exponent = (bits - int(np.float64(math.sqrt(0.5)).view(np.int64))) & -(2**52)
    mantissa = (bits - exponent).bitcast("double")
    ratio = (mantissa - 1) / (mantissa + 1)
    whole = (exponent >> 32).resized("i32").binary("ashr", 20).cast("sitofp", "float")
    whole = size.compare("oeq", 0).select(-np.inf, (size < np.inf).select(whole, size))
    log2 = ratio.intrinsic("fma", _polynomial(ratio * ratio, _LOG2), whole.cast("fpext", "double"))
    total = _within(log2 * y.cast("fpext", "double"), -200, 200)
    biased = total + (rounder := 1.5 * 2**52 + 1023)
    scale = (biased.bitcast("i64") << 52).bitcast("double")
    result = (_polynomial(total - (biased - rounder), _EXP2) * scale).cast("fptrunc", "float")
    result = (size.compare("oeq", 1) & ~y.is_nan()).select(1, result)
    is_whole = y.intrinsic("floor").compare("oeq", y)
    is_odd = is_whole & (y * 0.5).intrinsic("floor").compare("one", y * 0.5)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    result = ((x < 0) & (size < np.inf) & ~is_whole).select(np.nan, result)
    return (y.compare("oeq", 0) | x.compare("oeq", 1)).select(1, result)


FUNCTIONS: dict[str, Callable[..., Reg]] = {
    f.__name__: f for f in (exp, log, sin, cos, tan, fmod, pow)
}
