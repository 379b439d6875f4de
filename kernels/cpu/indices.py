"""Index arithmetic: symbolic integers as registers, and linearisation that keeps addresses affine.

A vector's place in a tile is an Index with a `lane` atom in it. An address that is the lane plus
something uniform is one contiguous load, and any other is a gather. So a reshape must cancel:

    place (i // 8, i % 8) with strides (8, 1)    is    i,  and not  8 * (i // 8) + i % 8
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.arithmetic import MachineArithmetic
from ...tracing.ir.scalars import Apply, Atom, Index, IndexExpr, Value
from .llvm import Reg, Writer

Place = tuple[Index, ...]

# No array is this long, and sums of a few such offsets times a stride stay within 64 bits.
FAR = 2**44
_INT64 = np.iinfo(np.int64)


def flattened(place: Sequence[Index], strides: Sequence[Index]) -> Index:
    """The sum of products, in which `n * (a // n) + a % n` has become `a` again."""
    total: Index = sum(at * stride for at, stride in zip(place, strides, strict=True))
    while (simpler := _without_a_remainder(total)) is not None:
        total = simpler
    return total


def _without_a_remainder(total: Index) -> Index | None:
    """`total` with one `a % n` written as `a - n * (a // n)`, if the quotient then cancels.

    Where it does not, the bounds would widen with every reshape, until they passed 64 bits.
    """
    terms = total.terms if isinstance(total, IndexExpr) else {}
    for atom, weight in terms.items():
        if isinstance(atom, Apply) and atom.op == "mod" and isinstance(atom.args[1], int):
            whole, divisor = atom.args[0], atom.args[1]
            quotient = scalars.as_atom(whole // divisor)
            if quotient in terms and terms[quotient] // (weight * divisor) >= 1:
                return total + (whole - whole // divisor * divisor - scalars.symbol(atom)) * weight
    return None


def unflattened(flat: Index, shape: Sequence[int]) -> Place:
    place = []
    for size in reversed(shape[1:]):
        flat, at = _divmod(flat, size)
        place.append(at)
    return (flat, *reversed(place))[: len(shape)]


def _divmod(index: Index, divisor: int) -> tuple[Index, Index]:
    """Like `divmod`, but a lane that cannot carry into the quotient stays outside both atoms."""
    if isinstance(index, IndexExpr):
        low = {atom: weight for atom, weight in index.terms.items() if weight == 1}
        unit = math.gcd(divisor, *(weight for weight in index.terms.values() if weight != 1))
        rest = IndexExpr(low, index.const % unit) if low else index.const % unit
        if unit > 1 and scalars.bounds(rest)[0] >= 0 and scalars.bounds(rest)[1] < unit:
            units = (index - rest) // unit
            return units // (divisor // unit), units % (divisor // unit) * unit + rest
    return index // divisor, index % divisor


def _may_wrap(index: Index, seen: set[Atom]) -> bool:
    lo, hi = scalars.bounds(index)
    if lo < _INT64.min or hi > _INT64.max:
        return True
    for atom in index.terms if isinstance(index, IndexExpr) else ():
        if atom not in seen:
            seen.add(atom)
            parts = (scalars.symbol(atom), *(atom.args if isinstance(atom, Apply) else ()))
            if any(_may_wrap(part, seen) for part in parts):
                return True
    return False


class _InLlvm(MachineArithmetic):
    minimum = staticmethod(lambda a, b: a.intrinsic("smin", b))
    maximum = staticmethod(lambda a, b: a.intrinsic("smax", b))
    is_zero = staticmethod(lambda a: a.compare("eq", 0))
    as_number = staticmethod(lambda condition: condition.cast("zext", "i64"))

    def select(self, condition: Reg, a: Reg, b: Reg) -> Reg:
        return condition.select(a, b)

    def truncated(self, op: str, a: Reg, b: Reg, is_signed: bool) -> Reg:
        return a.binary(("s" if is_signed else "u") + ("div" if op == "floordiv" else "rem"), b)


class Indices:
    """The register of each Value that an Index may mention. All are 64 bits wide."""

    def __init__(self, ir: Writer) -> None:
        self._ir = ir
        self._registers: dict[Value, Reg] = {}
        self._lanes: dict[int, Value] = {}
        self.divisions = 0  # Counts those of vectors, which are done lane by lane.

    def bind(self, value: Value, reg: Reg) -> None:
        self._registers[value] = reg

    def named(self, reg: Reg, lo: int, hi: int) -> Index:
        """An Index for a register that is known to lie in `[lo, hi]`."""
        value = Value((), np.int64, (lo, max(lo, hi)))
        self.bind(value, reg)
        return scalars.symbol(value)

    def clamped(self, reg: Reg, lo: int, hi: int) -> Index:
        return self.named(reg.intrinsic("smax", lo).intrinsic("smin", hi), lo, hi)

    def trusted(self, index: Index, lo: int = -FAR, hi: int = FAR) -> Index:
        """`index` clamped, with bounds that hold even if its arithmetic wraps around."""
        least, most = scalars.bounds(index)
        if _may_wrap(index, set()):
            return self.clamped(self.evaluate(index), lo, hi)
        if lo <= least and most <= hi:
            return index
        return self.clamped(self.evaluate(index), min(max(least, lo), hi), max(min(most, hi), lo))

    def lane(self, width: int) -> Index:
        if width not in self._lanes:
            self._lanes[width] = Value((), np.int64, (0, width - 1), "lane")
            self.bind(self._lanes[width], self._ir.vector("i64", range(width)))
        return scalars.symbol(self._lanes[width])

    def _varies(self, atom: Atom) -> bool:
        return any(self._registers[value].lanes > 1 for value in atom.values)

    def uniform_part(self, index: Index) -> Index:
        """The terms that all lanes share."""
        terms = index.terms.items() if isinstance(index, IndexExpr) else ()
        return index - sum(scalars.symbol(a) * weight for a, weight in terms if self._varies(a))

    def as_run(self, index: Index) -> tuple[Index, int, int] | None:
        """`(first, step, width)`, if the lanes of `index` are evenly spaced."""
        varying = (
            [a for a in index.terms if self._varies(a)] if isinstance(index, IndexExpr) else []
        )
        if not varying:
            return index, 0, 1
        assert isinstance(index, IndexExpr)
        lane, step = varying[0], index.terms[varying[0]]
        if len(varying) > 1 or self._lanes.get(lane.hi + 1) is not lane:
            return None
        return index - scalars.symbol(lane) * step, step, lane.hi + 1

    def evaluate(self, index: Index, kind: str = "i64") -> Reg:
        """`index`, wrapped to an integer type."""
        if isinstance(index, int):
            return self._ir.constant(index, kind)
        total = None
        # Uniform terms come first, so that they are summed as scalars.
        for atom in sorted(index.terms, key=self._varies):
            term, weight = self._atom(atom).resized(kind), index.terms[atom]
            term = term if weight == 1 else term * weight
            if total is None:
                total = term + index.const if index.const else term
            else:
                total += term
        assert total is not None
        return total

    def holds(self, condition: Index) -> Reg:
        return self.evaluate(condition).compare("ne", 0)

    def _atom(self, atom: Atom) -> Reg:
        if isinstance(atom, Value):
            return self._registers[atom]
        self.divisions += atom.op in ("floordiv", "mod") and self._varies(atom)
        return self._ir.once(atom, lambda: _InLlvm().apply(atom, *map(self.evaluate, atom.args)))
