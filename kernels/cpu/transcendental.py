"""The common transcendental functions on fp32 vectors. The coefficients are minimax fits."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...tracing.jaxprs.expansions import ERF, ERF_REACH
from .llvm import Reg

# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
_AVX512_LANES = 16

_EXP = (1, 1, 0.49999994, 0.16666521, 0.04166839, 0.00836871, 0.0013814613)
_TANH = (
    (1, 0.13379721, 0.0034940375, 2.0583528e-05, 1.3319131e-08),
    (1, 0.46713036, 0.025871085, 0.00032830978, 7.762045e-07),
)


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.ir.constant(coefficients[-1], "float")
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
    biased = x.intrinsic("fma", 1 / math.log(2), _ROUNDER + 254)
    power = biased - (_ROUNDER + 254)
    rest = power.intrinsic("fma", -_LN2_LOW, power.intrinsic("fma", -_LN2_HIGH, x))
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
    # log(1 + step) is 2 atanh(ratio).
    ratio = step / (step + 2)
    square = ratio * ratio
    series = square * _polynomial(square, (2 / 3, 2 / 5, 2 / 7, 2 / 9))
    small = ratio.intrinsic("fma", series - step, power * _LN2_LOW) + step
    special = x.compare("oeq", 0).select(-np.inf, (x < 0).select(np.nan, x))
    return ((x > 0) & (x < np.inf)).select(power.intrinsic("fma", _LN2_HIGH, small), special)


def _saturating(x: Reg, reach: float, above: Sequence[float], below: Sequence[float]) -> Reg:
    """An odd rational function that is ±1 from ±`reach` on."""
    x = _within(x, -reach, reach)
    square = x * x
    return _within(x * _polynomial(square, above) / _polynomial(square, below), -1, 1)


def erf(x: Reg) -> Reg:
    return _saturating(x, ERF_REACH, *ERF)


def tanh(x: Reg) -> Reg:
    return _saturating(x, 9.02, *_TANH)
