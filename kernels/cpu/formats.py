"""How each dtype is held in a register, and conversions between them.

Floats narrower than fp32 are held as their bits, so that moving one never changes it. 4-bit
types take a byte.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from ...tracing.jaxprs.dtypes import is_float
from ...tracing.jaxprs.expansions import carried_to_even
from .llvm import Reg, Writer

_SIGN, _INFINITY = 0x80000000, 0x7F800000


def is_narrow(dtype: np.dtype) -> bool:
    """Whether arithmetic on the dtype is done in a wider one."""
    return dtype.itemsize < 4 if is_float(dtype) else is_nibble(dtype)


def is_nibble(dtype: np.dtype) -> bool:
    return dtype in (jnp.int4, jnp.uint4, jnp.float4_e2m1fn)


def is_signed(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.signedinteger))


def memory_kind(dtype: np.dtype) -> str:
    if dtype in (np.float32, np.float64):
        return "float" if dtype == np.float32 else "double"
    return f"i{8 * dtype.itemsize}"


def register_kind(dtype: np.dtype) -> str:
    return "i1" if dtype == np.bool_ else memory_kind(dtype)


def from_memory(x: Reg, dtype: np.dtype) -> Reg:
    return x.compare("ne", 0) if dtype == np.bool_ else x


def to_memory(x: Reg) -> Reg:
    return x.cast("zext", "i8") if x.kind == "i1" else x


def as_stored(array: np.ndarray) -> np.ndarray:
    """An array whose bytes are what memory holds for this one."""
    return array.astype(np.int8) if array.dtype == jnp.int4 else array


def literal(ir: Writer, value: np.ndarray) -> Reg:
    bits = int(as_stored(value).view(f"u{value.itemsize}"))
    kind = register_kind(value.dtype)
    if kind in ("float", "double"):
        if not np.isnan(value):
            return ir.constant(float(value), kind)
        return ir.constant(bits, f"i{8 * value.itemsize}").bitcast(kind)
    return ir.constant(bits, kind)


def convert(x: Reg, source: np.dtype, target: np.dtype) -> Reg:
    """XLA's conversion: floats round to even, and saturate on their way to integers."""
    if source == target:
        return x
    if is_float(source) and is_narrow(source):
        return convert(_widened(x, source), np.dtype(np.float32), target)
    if is_float(target) and is_narrow(target):
        return _narrowed(convert(x, source, np.dtype(np.float32)), target)
    kind = register_kind(target)
    if target == np.bool_:
        return x.compare("une" if x.is_float else "ne", 0)
    if is_float(target):
        if x.is_float:
            return x.cast("fpext" if kind == "double" else "fptrunc", kind)
        return x.cast("sitofp" if is_signed(source) else "uitofp", kind)
    if x.is_float:
        return _saturated(x, target)
    x = x.resized(kind, is_signed(source))
    return (x << 4).binary("ashr" if is_signed(target) else "lshr", 4) if is_nibble(target) else x


def _saturated(x: Reg, dtype: np.dtype) -> Reg:
    info, kind = jnp.iinfo(dtype), register_kind(dtype)
    lowest, highest = int(info.min), int(info.max)
    if dtype.itemsize < 4:
        x = (x > lowest).select(x, x.is_nan().select(x.ir.constant(0, x.kind), lowest))
        return (x < highest).select(x, highest).cast("fptosi", "i32").resized(kind)
    # Out of range the cast gives poison, which the selects never pick.
    whole = (x > lowest).select(x.cast("fptosi" if lowest else "fptoui", kind), lowest)
    return x.is_nan().select(0, (x >= highest + 1).select(highest, whole))


def _widened(bits: Reg, dtype: np.dtype) -> Reg:
    if dtype == np.float16:
        # Without the fence, LLVM moves some operations into fp16, and then does them lane by lane.
        return bits.bitcast("half").cast("fpext", "float").intrinsic("arithmetic.fence")
    code = bits.resized("i32", is_signed=False)
    if dtype == jnp.bfloat16:
        return (code << 16).bitcast("float")
    if dtype == jnp.float8_e8m0fnu:
        power = code.compare("eq", 0).select(1 << 22, code << 23).bitcast("float")
        return code.compare("eq", 255).select(np.nan, power)
    info = jnp.finfo(dtype)
    sign = 1 << info.bits - 1
    size, top = code & sign - 1, _code(info.max, dtype)
    normal = ((size << 23 - info.nmant) + (126 + info.minexp << 23)).bitcast("float")
    subnormal = size.cast("sitofp", "float") * float(info.smallest_subnormal)
    value = (size < 1 << info.nmant).select(subnormal, normal)
    value = (size > top).select(np.nan, value)
    if dtype == jnp.float8_e5m2:
        value = size.compare("eq", top + 1).select(np.inf, value)
    return (value.bitcast("i32") | (code & sign) << 32 - info.bits).bitcast("float")


def _code(value: float | np.floating, dtype: np.dtype) -> int:
    return int(np.array(value, np.float32).astype(dtype).view(np.uint8))


def high_halves(x: Reg) -> Reg:
    halves = x.ir.pure("i16", 2 * x.lanes, f"bitcast {x} to <{2 * x.lanes} x i16>")
    return halves.shuffled(range(1, halves.lanes, 2))


def _narrowed(x: Reg, dtype: np.dtype) -> Reg:
    if dtype == np.float16:
        return x.cast("fptrunc", "half").bitcast("i16")
    bits = x.bitcast("i32")
    if dtype == jnp.bfloat16:
        half = (bits & 0x10000).compare("eq", 0).select(x.ir.constant(0x7FFF, "i32"), 0x8000)
        # The CPUs' own bf16 instructions flush subnormals, and testing for those costs more.
        return high_halves(x.is_nan().select(0x7FC00000, bits + half))
    if dtype == jnp.float8_e8m0fnu:
        code = (bits > 1 << 22).select(bits + (1 << 22) >> 23, 0)
        return ((x > 0) & (x < np.inf)).select(code, 255).resized("i8")
    info = jnp.finfo(dtype)
    size, dropped = x.intrinsic("fabs"), 23 - info.nmant
    normal = (carried_to_even(size.bitcast("i32"), dropped) >> dropped) - (
        126 + info.minexp << info.nmant
    )
    # Adding a number whose last place is the smallest subnormal rounds to a multiple of it.
    carrier = np.float32(float(info.smallest_subnormal) * 2**23)
    subnormal = (size + float(carrier)).bitcast("i32") - int(carrier.view(np.int32))
    code = (size < float(info.smallest_normal)).select(subnormal, normal)
    code = (code > _code(info.max, dtype)).select(_code(np.inf, dtype), code)
    code = code | (bits & _SIGN) >> 32 - info.bits
    return x.is_nan().select(_code(np.nan, dtype), code).resized("i8")


def reduce_precision(x: Reg, exponent_bits: int, mantissa_bits: int) -> Reg:
    """XLA's rounding of an fp32, which flushes what a narrower exponent makes subnormal."""
    bits = x.bitcast("i32")
    if mantissa_bits < 23:
        bits = carried_to_even(bits, 23 - mantissa_bits) & -(1 << 23 - mantissa_bits)
    if exponent_bits < 8:
        reach, exponent, sign = (1 << exponent_bits - 1) - 1, bits & _INFINITY, bits & _SIGN
        bits = (exponent > 127 + reach << 23).select(sign | _INFINITY, bits)
        bits = (exponent <= 127 - reach << 23).select(sign, bits)
    return x.is_nan().select(x, bits.bitcast("float"))
