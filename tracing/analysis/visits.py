"""Enumerate all of a Program's iterations at once, in NumPy.

Each index becomes an Interval with one entry for each iteration. It is wide where unknown data
decides the index, so a count that is built from Intervals is either exact or a true bound:

    for i < 3: for j < i: x[4 * i + j]    has three visits, with the offsets [4, 8, 9]
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir import program as ir
from ..ir import scalars
from ..ir.arithmetic import Arithmetic
from ..ir.scalars import Apply, Atom, Index, IndexExpr, Value

# A loop nest with more iterations than this is followed with its index unknown.
MAX_VISITS = 2**21
# A loop whose length is less sure than this has no bound of its author's.
_MAX_DOUBT = 2**18
# Intervals hold floats, which cannot wrap, and are whole numbers up to here.
_LARGEST_EXACT = 2.0**53

# The numbers that each Value takes, in order. For a loop's index, they are its trip counts.
Taken = Mapping[Value, Sequence[int]]


class Interval(NamedTuple):
    """Each end is a number, or an array with one for each visit. Exact ends are one object."""

    lo: Any
    hi: Any

    @staticmethod
    def of(number: Any) -> Interval:
        return Interval(number, number)

    def map(self, rising: Any, *others: Interval) -> Interval:
        """Apply a function that never falls as its arguments rise."""
        lo = rising(self.lo, *(other.lo for other in others))
        if all(each.lo is each.hi for each in (self, *others)):
            return Interval.of(lo)
        return Interval(lo, rising(self.hi, *(other.hi for other in others)))

    def scaled(self, weight: float) -> Interval:
        ends = self.map(lambda end: end * weight)
        return ends if weight >= 0 else Interval(ends.hi, ends.lo)

    def take(self, positions: np.ndarray) -> Interval:
        return self.map(lambda end: end[positions] if np.ndim(end) else end)


ONE = Interval.of(1.0)


class Count(NamedTuple):
    """A total that lies between two bounds, which are equal if it is exact."""

    lo: int = 0
    hi: int = 0

    @property
    def is_open(self) -> bool:
        return isinstance(self, OpenCount)

    def plus(self, other: Count) -> Count:
        return type(other if other.is_open else self)(self.lo + other.lo, self.hi + other.hi)

    def times(self, factor: int) -> Count:
        return type(self)(self.lo * factor, self.hi * factor)


class OpenCount(Count):
    """Nothing but the width of an integer sets its upper bound."""


class Visits:
    """The times that a block runs, in order. Entry k stands for `runs[k]` of them."""

    def __init__(
        self,
        size: int = 1,
        runs: Interval = ONE,
        outer: Visits | None = None,
        origin: Any = None,
        loop: ir.For | None = None,
    ) -> None:
        self.size, self.runs, self.outer, self.loop = size, runs, outer, loop
        self.origin = origin  # For each entry, the entry of `outer` that it lies in.
        self.known: dict[Any, Interval] = {}
        self.is_open: bool = outer is not None and outer.is_open

    @property
    def loops(self) -> list[ir.For]:
        """The enclosing loops, outermost first."""
        return [*(self.outer.loops if self.outer else ()), *filter(None, [self.loop])]

    def total(self, each: Interval = ONE) -> Count:
        """The sum of an amount that is never negative, over all the runs."""
        lo, hi = self.runs.map(np.multiply, each).map(
            lambda end: end.sum() if np.ndim(end) else end * self.size
        )
        return (OpenCount if self.is_open and hi else Count)(int(lo), int(hi))

    def variable(self, loop: ir.For) -> Interval:
        """The user's variable of an enclosing loop."""
        return self.range(loop.start + loop.step * IndexExpr({loop.index: 1}, 0))

    def aligned(self, numbers: Sequence[int]) -> Interval:
        """The numbers that the block's runs saw: one to an entry, if each entry is one run."""
        each = np.array(numbers, float)
        if each.min() == each.max():
            return Interval.of(each[0])
        if each.size == self.size and np.all(self.runs.lo == 1) and np.all(self.runs.hi == 1):
            return Interval.of(each)
        return Interval(each.min(), each.max())

    def range(self, index: Index) -> Interval:
        if isinstance(index, int):
            return Interval.of(float(index))
        if index not in self.known:
            total = Interval.of(float(index.const))
            for atom, weight in index.terms.items():
                total = total.map(np.add, self._atom(atom).scaled(float(weight)))
            self.known[index] = total
        return self.known[index]

    def _atom(self, atom: Atom) -> Interval:
        if atom not in self.known:
            if isinstance(atom, Apply):
                found = _apply(atom, [self.range(arg) for arg in atom.args])
            else:
                found = self.outer._atom(atom).take(self.origin) if self.outer else _anything(atom)
            self.known[atom] = found
        return self.known[atom]


def _anything(atom: Atom) -> Interval:
    return Interval(float(atom.lo), float(atom.hi))


class _OnArrays(Arithmetic):
    minimum, maximum = staticmethod(np.minimum), staticmethod(np.maximum)
    is_zero = staticmethod(np.logical_not)
    as_number = staticmethod(np.float64)

    def select(self, condition: Any, a: Any, b: Any) -> Any:
        return np.where(condition, a, b)


def _apply(atom: Apply, args: list[Interval]) -> Interval:
    if all(arg.lo is arg.hi and np.abs(arg.lo).max(initial=0) < _LARGEST_EXACT for arg in args):
        return Interval.of(_OnArrays().apply(atom, *(arg.lo for arg in args)))
    return _anything(atom)


def follow(block: ir.Block, taken: Taken | None = None) -> Iterator[tuple[ir.Statement, Visits]]:
    """Each statement that may run, parents before their blocks, with the times that it does."""
    return _block(block, Visits(), taken or {})


def _block(block: ir.Block, visits: Visits, taken: Taken) -> Iterator[tuple[ir.Statement, Visits]]:
    for statement in block:
        yield statement, visits
        for value in statement.defines:
            if taken.get(value):
                visits.known[value] = visits.aligned(taken[value])
        inner: list[Visits] = []
        if isinstance(statement, ir.For):
            inner = [_iterations(statement, visits, taken.get(statement.index))]
        elif isinstance(statement, ir.If):
            holds = scalars.nonzero(statement.condition)
            inner = [_where(visits.range(condition), visits) for condition in (holds, 1 - holds)]
        for part, times in zip(statement.blocks, inner, strict=True):
            yield from _block(part, times, taken) if times.size else ()


def _where(holds: Interval, outer: Visits) -> Visits:
    origin = np.flatnonzero(np.broadcast_to(holds.hi, outer.size))
    return Visits(origin.size, outer.runs.map(np.multiply, holds).take(origin), outer, origin)


def _iterations(loop: ir.For, outer: Visits, trips: Sequence[int] | None) -> Visits:
    count = outer.range(loop.count)
    if loop.until is not None:
        count = outer.aligned(trips) if trips else Interval(0.0, count.hi)
    least, most = (np.broadcast_to(np.maximum(end, 0), outer.size) for end in count)
    if most.sum() <= MAX_VISITS:
        origin = np.repeat(np.arange(outer.size), most.astype(np.int64))
        position = np.arange(origin.size, dtype=float) - (np.cumsum(most) - most)[origin]
        is_sure = position < least[origin]
        index, times = Interval.of(position), ONE if is_sure.all() else Interval(is_sure * 1.0, 1.0)
    else:
        origin = np.flatnonzero(most)
        index, times = Interval(0.0, most[origin] - 1), Interval(least[origin], most[origin])
    runs = outer.runs.take(origin).map(np.multiply, times)
    visits = Visits(origin.size, runs, outer, origin, loop)
    visits.known[loop.index] = index
    visits.is_open |= bool(np.max(most - least) > _MAX_DOUBT)
    return visits
