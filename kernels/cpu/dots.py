"""The instructions that multiply and add, for each dtype and CPU.

A dot-product instruction takes *words* of 32 bits, each of which holds neighbours along the summed
axis, and adds their products to one lane:

    total[lane] += a[lane][0] * b[lane][0] + a[lane][1] * b[lane][1]

AArch64's `bfdot` is left out, because it rounds to odd.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..processor import Processor
from .graph import Product
from .llvm import Reg

BF16, INT8, INT16 = map(np.dtype, (jnp.bfloat16, np.int8, np.int16))
# With biased exponents that add up to this, every product and sum is a multiple of 2 ** -126.
_SAFE_EXPONENTS = 2 * 127 - 126 + 2 * 7


class Dot(NamedTuple):
    """`add(a, b, total)` takes words of `per_word` factors of `dtype`.

    If it takes subnormals for zero, `exact` sums in the same order and keeps them. With
    `is_biased`, it wants 128 added to each factor in `b`.
    """

    name: str
    dtype: np.dtype
    per_word: int
    add: Callable[[Reg, Reg, Reg], Reg]
    exact: Dot | None = None
    is_biased: bool = False


def _plain(a: Reg, b: Reg, total: Reg) -> Reg:
    return a.intrinsic("fma", b, total) if total.is_float else total + a * b


def _int16_by_shifts(a: Reg, b: Reg, total: Reg) -> Reg:
    low = (a << 16).binary("ashr", 16) * (b << 16).binary("ashr", 16)
    return total + low + a.binary("ashr", 16) * b.binary("ashr", 16)


def bf16_halves(words: Reg) -> list[Reg]:
    """The first and the second factor of each word, in fp32."""
    return [(words << 16).bitcast("float"), (words & -(2**16)).bitcast("float")]


def _bf16_by_fma(a: Reg, b: Reg, total: Reg) -> Reg:
    for x, y in zip(bf16_halves(a)[::-1], bf16_halves(b)[::-1], strict=True):
        total = _plain(x, y, total)
    return total


def _intrinsic(name: str, kind: str, per_lane: int, adds: bool = True) -> Callable[..., Reg]:
    def add(a: Reg, b: Reg, total: Reg) -> Reg:
        lanes, call = total.lanes, total.ir.call
        factors = [x.spread(lanes).reinterpreted(kind, lanes * per_lane) for x in (b, a)]
        if adds:
            return call(f"llvm.{name}", total.kind, lanes, [total, *factors], pure=True)
        return total + call(f"llvm.{name}", total.kind, lanes, factors, pure=True)

    return add


def dot_for(processor: Processor, node: Product, per_word: int = 4) -> Dot:
    """The quickest instruction for a product, of those with at most `per_word` factors."""
    features, bits = processor.features, 32 * processor.lanes
    dtypes = {x.dtype for x in node.operands}
    # Where there is a matrix unit, this instruction is no quicker than two multiply-adds.
    has_bf16 = "avx512bf16" in features and "amx-bf16" not in features
    if has_bf16 and per_word >= 2 and node.dtype == np.float32 and dtypes == {BF16}:
        add = _intrinsic(f"x86.avx512bf16.dpbf16ps.{bits}", "bfloat", 2)
        return Dot("bf16", BF16, 2, add, Dot("bf16_exact", BF16, 2, _bf16_by_fma))
    if per_word < 2 or node.dtype != np.int32 or any(dtype.itemsize > 1 for dtype in dtypes):
        return Dot(node.dtype.name, node.dtype, 1, _plain)
    if per_word >= 4 and dtypes == {INT8}:
        if "avx512vnni" in features or ("avxvnni" in features and bits <= 256):
            add = _intrinsic(f"x86.avx512.vpdpbusd.{bits}", "i32", 1)
            return Dot("int8", INT8, 4, add, is_biased=True)
        if "dotprod" in features and bits == 128:
            return Dot("int8", INT8, 4, _intrinsic("aarch64.neon.sdot.v4i32.v16i8", "i8", 4))
    if processor.is_x86 and (bits == 256 or (bits == 512 and "avx512bw" in features)):
        # With VNNI, LLVM joins this and the addition into one instruction.
        name = "x86.avx2.pmadd.wd" if bits == 256 else "x86.avx512.pmaddw.d.512"
        return Dot("int16", INT16, 2, _intrinsic(name, "i16", 2, adds=False))
    return Dot("int16", INT16, 2, _int16_by_shifts)


def least_magnitude(least: Reg, bits: Reg) -> Reg:
    """One step of a scan of bf16 factors, which starts from -1. Zero wraps around, and so loses."""
    return least.intrinsic("umin", (bits << 1) - 1)


def exponent_of(least: Reg) -> Reg:
    """The least exponent that a scan met, which is 0 for a subnormal."""
    found = least.ir.call(f"llvm.vector.reduce.umin.{least.suffix}", "i16", 1, [least])
    return (found.resized("i32", is_signed=False) + 1) >> 8


def meet_no_subnormal(a: Reg, b: Reg) -> Reg:
    """Whether factors with these least exponents, their products and their sums are all normal."""
    return (a.intrinsic("smin", b) > 0) & (a + b >= _SAFE_EXPONENTS)


def sums_of_lanes(vectors: list[Reg]) -> list[Reg]:
    """Vectors whose lanes, end to end, start with the sum of each of these.

    Folding them in pairs shares the shuffles.
    """
    count, width = len(vectors), vectors[0].lanes
    vectors = vectors + vectors[-1:] * ((1 << (count - 1).bit_length()) - count)
    while width > 1:
        lanes, half = vectors[0].lanes, width // 2
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        low = [k for k in range(lanes * min(len(vectors), 2)) if k % width < half]
        high = [k + half for k in low]
        vectors, width = [a.shuffled(low, b) + a.shuffled(high, b) for a, b in pairs], half
    return vectors
