"""Follow a Program through all its iterations at once, in NumPy and with no data.

Every integer becomes a Range with one entry for each iteration. What the data decides has a
wide Range, so a count that is built from Ranges is either exact or a true bound.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..ir.effects import live_into, writes
from ..ir.program import (
    Block,
    Buffer,
    Compute,
    Declare,
    For,
    If,
    Level,
    Load,
    Role,
    Statement,
    Store,
)
from ..ir.scalars import Apply, Atom, Index, IndexExpr, Value

# A loop nest with more iterations than this is followed with its index unknown.
MAX_VISITS = 2**21
# A loop whose length is less sure than this has no bound of its author's.
_MAX_DOUBT = 2**18
# Ranges are floats, which cannot wrap, and are whole numbers up to here.
_LARGEST_EXACT = 2.0**53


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

    def join(self, other: Interval) -> Interval:
        return Interval(np.minimum(self.lo, other.lo), np.maximum(self.hi, other.hi))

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
        loop: For | None = None,
    ) -> None:
        self.size, self.runs, self.outer, self.loop = size, runs, outer, loop
        self.origin = origin  # For each entry, the entry of `outer` that it lies in.
        self.known: dict[Any, Interval] = {}
        self.is_open: bool = outer is not None and outer.is_open

    @property
    def loops(self) -> list[For]:
        """The enclosing loops, outermost first."""
        return [*(self.outer.loops if self.outer else ()), *filter(None, [self.loop])]

    def total(self, each: Interval = ONE) -> Count:
        """The sum of an amount that is never negative, over all the runs."""
        lo, hi = self.runs.map(np.multiply, each).map(
            lambda end: end.sum() if np.ndim(end) else end * self.size
        )
        return (OpenCount if self.is_open and hi else Count)(int(lo), int(hi))

    def variable(self, loop: For) -> Interval:
        """The user's variable of an enclosing loop."""
        return self.range(loop.start + loop.step * IndexExpr({loop.index: 1}, 0))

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


def _apply(atom: Apply, args: list[Interval]) -> Interval:
    if any(np.abs(end).max(initial=0) >= _LARGEST_EXACT for arg in args for end in arg):
        return _anything(atom)
    a, b = args[0], args[-1]
    match atom.op:
        case "min" | "max":
            return a.map(np.minimum if atom.op == "min" else np.maximum, b)
        case "ge0":
            return a.map(lambda end: (end >= 0) * 1.0)
        case "eq0" if a.lo is a.hi:
            return Interval.of((a.lo == 0) * 1.0)
        case "eq0":
            return Interval(((a.lo == 0) & (a.hi == 0)) * 1.0, ((a.lo <= 0) & (a.hi >= 0)) * 1.0)
        case "select":
            return _where(a.lo > 0, args[1], _where(a.hi > 0, args[1].join(b), b))
    function = {"mul": np.multiply, "floordiv": np.floor_divide, "mod": np.mod}[atom.op]

    def exact(x: Any, y: Any) -> Any:
        return np.where(y == 0, 0.0, function(x, np.where(y == 0, 1.0, y)))

    if a.lo is a.hi and b.lo is b.hi:
        return Interval.of(exact(a.lo, b.lo))
    corners = [exact(x, y) for x in a for y in b]
    hull = Interval(functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners))
    is_monotone = atom.op == "mul" or (atom.op == "floordiv" and b.lo > 0)
    return _where(is_monotone | ((a.lo == a.hi) & (b.lo == b.hi)), hull, _anything(atom))


def _where(condition: Any, a: Interval, b: Interval) -> Interval:
    return a.map(lambda x, y: np.where(condition, x, y), b)


Registers = dict[Buffer, Interval]  # One that is absent may hold anything.


def follow(block: Block) -> Iterator[tuple[Statement, Visits]]:
    """Each statement that may run, parents before their blocks, with the times that it does."""
    return _block(block, Visits(), {}, is_trial=False)


def _block(block: Block, visits: Visits, registers: Registers, is_trial: bool) -> Iterator[Any]:
    for statement in block:
        yield statement, visits
        if isinstance(statement, For):
            yield from _loop(statement, visits, registers, is_trial)
        elif isinstance(statement, If):
            holds = visits.range(statement.condition)
            for arm, taken in zip(
                statement.blocks, (holds, holds.scaled(-1).map(_next)), strict=True
            ):
                yield from _arm(arm, taken, visits, registers, is_trial)
        else:
            _step(statement, visits, registers)


def _next(number: Any) -> Any:
    return number + 1


def _step(statement: Statement, visits: Visits, registers: Registers) -> None:
    match statement:
        case Load(result=result, window=window) if window.buffer in registers and not result.shape:
            held = registers[window.buffer]
            visits.known[result] = held.map(lambda end: np.clip(end, result.lo, result.hi))
        case Store(window=window, value=value):
            registers.pop(window.buffer, None)
            if _is_register(window.buffer) and statement.overwrites_buffer:
                if isinstance(value, int | IndexExpr):
                    registers[window.buffer] = visits.range(value)
                elif isinstance(value, Value):
                    registers[window.buffer] = visits.range(IndexExpr({value: 1}, 0))
                else:
                    registers[window.buffer] = Interval.of(float(value))
        case Declare(buffer=buffer) if _is_register(buffer):
            registers[buffer] = Interval.of(0.0)
        case Compute(role=Role.SCALAR, args=(IndexExpr() | int() as index,)):
            visits.known[statement.results[0]] = visits.range(index)
        case Compute(role=Role.TABLE, args=(np.ndarray() as table, IndexExpr() | int() as index)):
            at = visits.range(index)
            if np.all(at.lo == at.hi):
                entries = table.take(np.asarray(at.lo, np.int64), mode="clip")
                visits.known[statement.results[0]] = Interval.of(entries.astype(float))


def _is_register(buffer: Buffer) -> bool:
    return buffer.scope.level is Level.SCALAR and not buffer.shape and buffer.dtype.kind in "iu"


def _arm(arm: Block, taken: Interval, outer: Visits, registers: Registers, is_trial: bool) -> Any:
    origin = np.flatnonzero(np.broadcast_to(taken.hi, outer.size))
    if not arm or not origin.size:
        return
    taken = taken.take(origin)
    visits = Visits(origin.size, outer.runs.take(origin).map(np.multiply, taken), outer, origin)
    inner = {buffer: held.take(origin) for buffer, held in registers.items()}
    yield from _block(arm, visits, inner, is_trial)
    _merge(arm, visits, taken.lo > 0, inner, registers)


def _loop(loop: For, outer: Visits, registers: Registers, is_trial: bool) -> Iterator[Any]:
    least, most = (
        np.broadcast_to(np.maximum(end, 0), outer.size) for end in outer.range(loop.count)
    )
    least = least if loop.until is None else np.zeros(outer.size)
    if most.sum() <= MAX_VISITS:
        counts = most.astype(np.int64)
        origin = np.repeat(np.arange(outer.size), counts)
        step = np.arange(origin.size, dtype=float) - (np.cumsum(most) - most)[origin]
        is_sure = step < least[origin]
        index, times = Interval.of(step), ONE if is_sure.all() else Interval(is_sure * 1.0, 1.0)
    else:
        origin = np.flatnonzero(most)
        index, times = Interval(0.0, most[origin] - 1), Interval(least[origin], most[origin])
    if not origin.size:
        return
    runs = outer.runs.take(origin).map(np.multiply, times)

    def start() -> Visits:
        visits = Visits(origin.size, runs, outer, origin, loop)
        visits.known[loop.index] = index
        visits.is_open |= bool(np.max(most - least) > _MAX_DOUBT)
        return visits

    inner = {buffer: held.take(origin) for buffer, held in registers.items()}
    written = set(writes(loop.body)) & inner.keys()
    carried = written & live_into(loop.body, written)
    # A carried register keeps a range if a trial pass from that range ends inside it.
    for may_widen in (True, *[False] * len(carried)) if carried and not is_trial else ():
        ends = dict(inner)
        for _ in _block(loop.body, start(), ends, is_trial=True):
            pass
        strays = {b for b in carried if b not in ends or not _is_within(ends[b], inner[b], origin)}
        if not strays:
            break
        for buffer in strays:
            if may_widen and buffer in ends:
                inner[buffer] = inner[buffer].join(_over_all(ends[buffer], origin))
            else:
                del inner[buffer]
                carried.remove(buffer)
    for buffer in carried if is_trial else ():
        del inner[buffer]
    visits = start()
    yield from _block(loop.body, visits, inner, is_trial)
    _merge(loop.body, visits, times.lo > 0, inner, registers)


def _over_all(held: Interval, origin: np.ndarray) -> Interval:
    """For each entry, the range over all that have its origin."""
    is_first = np.diff(origin, prepend=-1) != 0
    starts, group = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    lo, hi = (np.broadcast_to(end, origin.size) for end in held)
    return Interval(np.minimum.reduceat(lo, starts)[group], np.maximum.reduceat(hi, starts)[group])


def _is_within(end: Interval, start: Interval, origin: np.ndarray) -> bool:
    end = _over_all(end, origin)
    return bool(np.all((start.lo <= end.lo) & (end.hi <= start.hi)))


def _merge(block: Block, visits: Visits, is_sure: Any, inner: Registers, outer: Registers) -> None:
    """Carry what a block left in its registers out to the block around it."""
    assert visits.outer is not None
    origin = visits.origin
    for buffer in filter(_is_register, writes(block)):
        before = outer.pop(buffer, None)
        if buffer not in inner:
            continue
        if before is None:
            limits = np.iinfo(buffer.dtype)
            before = Interval(float(limits.min), float(limits.max))
        last = np.flatnonzero(np.diff(origin, append=-1))
        either = _over_all(inner[buffer], origin).join(before.take(origin))
        after = _where(is_sure, inner[buffer], either).take(last)
        lo, hi = (np.full(visits.outer.size, end) for end in before)
        lo[origin[last]], hi[origin[last]] = after
        outer[buffer] = Interval(lo, hi)
