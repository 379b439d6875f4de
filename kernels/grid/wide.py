"""Indices that need 64 bits, as pairs of int32 scalars, since Pallas kernels have no int64."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...tracing.ir import scalars
from ...tracing.ir.arithmetic import Arithmetic
from ...tracing.ir.program import Load, Program, Store
from ...tracing.ir.scalars import Apply, Atom, Index, IndexExpr, Value
from ...tracing.jaxprs.dtypes import constant
from ...tracing.replay.evaluate import evaluate
from ..report import Unsupported
from .arithmetic import SIGN_BIT, as_number

# Long division goes 16 bits at a time, and its remainder must leave room for them.
_LARGEST_DIVISOR = 2**15


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Wide:
    """`high * 2**32 + low`, where `low` counts as unsigned."""

    high: Any
    low: Any

    def __add__(self, other: Wide) -> Wide:
        low = self.low + other.low
        return Wide(self.high + other.high + as_number(_below(low, self.low)), low)

    def __mul__(self, other: Wide) -> Wide:
        (a1, a0), (b1, b0) = _halves(self.low), _halves(other.low)
        first = a1 * b0 + _halves(a0 * b0)[0]
        second = a0 * b1 + (first & 0xFFFF)
        carry = a1 * b1 + _halves(first)[0] + _halves(second)[0]
        return Wide(carry + self.high * other.low + self.low * other.high, self.low * other.low)

    def __ge__(self, other: Wide | int) -> Any:
        other = wide_of(other)
        return (self.high > other.high) | ((self.high == other.high) & ~_below(self.low, other.low))


def wide_of(number: Any, is_unsigned: bool = False) -> Wide:
    """A Python int, or a 32-bit or boolean scalar, extended."""
    if isinstance(number, Wide):
        return number
    if isinstance(number, int):
        return Wide(*(jnp.asarray(constant(part, np.int32)) for part in (number >> 32, number)))
    low = jnp.asarray(number).astype(np.int32)
    return Wide(jnp.zeros_like(low) if is_unsigned else low >> 31, low)


def is_wide_scalar(move: Load | Store, program: Program, of_inputs: bool) -> bool:
    """Whether this is an int64 that is held in halves: a local scalar, or one read of an input."""
    buffer = move.window.buffer
    if buffer.dtype != np.int64 or move.window.shape or buffer in program.outputs:
        return False
    return of_inputs if buffer in program.parameters else not buffer.shape


def as_float(x: Wide) -> Any:
    """The nearest fp32. Bits that are shifted out leave a mark, so that it is rounded once."""
    high, low, scale = x.high, x.low, jnp.float32(1)
    for _ in range(8):
        fits = high == low >> 31
        shifted = (
            lax.shift_right_logical(low, np.int32(4)) | (high << 28) | as_number(low & 15 != 0)
        )
        high, low = jnp.where(fits, high, high >> 4), jnp.where(fits, low, shifted)
        scale = jnp.where(fits, scale, scale * np.float32(16))
    return low.astype(np.float32) * scale


def _below(a: Any, b: Any) -> Any:
    return (a ^ SIGN_BIT) < (b ^ SIGN_BIT)


def _halves(x: Any) -> tuple[Any, Any]:
    return (x >> 16) & 0xFFFF, x & 0xFFFF


def _floor_divide(a: Wide, divisor: int) -> Wide:
    while divisor % 2 == 0:
        bits = min((divisor & -divisor).bit_length() - 1, 31)
        low = lax.shift_right_logical(a.low, np.int32(bits)) | (a.high << 32 - bits)
        a, divisor = Wide(a.high >> bits, low), divisor >> bits
    if divisor == 1:
        return a
    if divisor > _LARGEST_DIVISOR:
        raise Unsupported(f"a 64-bit index is divided by a multiple of {divisor}")
    # For a negative number, floor(a / d) is ~(~a / d).
    sign, rest, digits = a.high >> 31, jnp.int32(0), []
    for half in (*_halves(a.high ^ sign), *_halves(a.low ^ sign)):
        digits.append(lax.div((rest << 16) | half, np.int32(divisor)))
        rest = ((rest << 16) | half) - digits[-1] * divisor
    return Wide(((digits[0] << 16) | digits[1]) ^ sign, ((digits[2] << 16) | digits[3]) ^ sign)


class _InPairs(Arithmetic):
    is_zero = staticmethod(lambda a: (a.high | a.low) == 0)
    as_number = staticmethod(lambda condition: wide_of(as_number(condition)))

    def __init__(self) -> None:
        self.minimum = lambda a, b: self.select(a >= b, b, a)
        self.maximum = lambda a, b: self.select(a >= b, a, b)

    def select(self, condition: Any, a: Wide, b: Wide) -> Wide:
        return Wide(jnp.where(condition, a.high, b.high), jnp.where(condition, a.low, b.low))

    def divide(self, atom: Apply, a: Wide, b: Wide) -> Wide:
        if not isinstance(divisor := atom.args[1], int):
            raise Unsupported("a 64-bit index is divided by a run-time value")
        quotient = _floor_divide(a, divisor)
        return quotient if atom.op == "floordiv" else a + quotient * wide_of(-divisor)


@functools.lru_cache(maxsize=4096)
def _is_narrow(index: Index) -> bool:
    """Whether `evaluate` would use nothing but int32."""
    return scalars.fits_int32(index) and all(
        atom.dtype.itemsize < 8 if isinstance(atom, Value) else all(map(_is_narrow, atom.args))
        for atom in (index.terms if isinstance(index, IndexExpr) else ())
    )


class WideIndices:
    """Evaluates indices whose Values are int32, or Wide; each atom only once."""

    def __init__(self, lookup: Callable[[Value], Any], outer: WideIndices | None = None) -> None:
        self._lookup = lookup
        # What a loop or branch evaluates must not be used outside it.
        self._narrow: dict[Any, Any] = dict(outer._narrow) if outer else {}
        self._done: dict[Atom, Wide] = dict(outer._done) if outer else {}

    def low(self, index: Index) -> Any:
        """The index, wrapped to int32."""
        if _is_narrow(index):
            return jnp.asarray(evaluate(index, self._lookup, memo=self._narrow))
        assert isinstance(index, IndexExpr)
        terms = (self._atom(atom).low * constant(n, np.int32) for atom, n in index.terms.items())
        return sum(terms, constant(index.const, np.int32))

    def wide(self, index: Index) -> Wide:
        if isinstance(index, int):
            return wide_of(index)
        total = wide_of(index.const)
        for atom, weight in index.terms.items():
            term = self._atom(atom)
            total += term if weight == 1 else term * wide_of(weight)
        return total

    def _atom(self, atom: Atom) -> Wide:
        if isinstance(atom, Value):
            return wide_of(self._lookup(atom), atom.dtype == np.uint32)
        if atom not in self._done:
            if all(map(scalars.fits_int32, (scalars.symbol(atom), *atom.args))):
                self._done[atom] = wide_of(self._in_32_bits(atom))
            else:
                self._done[atom] = _InPairs().apply(atom, *map(self.wide, atom.args))
        return self._done[atom]

    def _in_32_bits(self, atom: Apply) -> Any:
        """An operation on numbers that fit, though their own parts may not."""
        values = [Value((), np.int32, scalars.bounds(arg)) for arg in atom.args]
        args = tuple(map(scalars.symbol, values))
        numbers = dict(zip(values, map(self.low, atom.args), strict=True))
        return evaluate(scalars.symbol(Apply(atom.op, args, atom.lo, atom.hi)), numbers.__getitem__)
