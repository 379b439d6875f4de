"""Symbolic shapes with guards: a size is free until the body needs a number.

The body then gets the number of the call at hand, and the recording serves only the calls that
would give it the same one. With `n` at 12:

    pypto.loop(n)     no guard
    if n > 4: ...     the guard "n > 4 is 1", so the recording also serves 5 and 100
    range(n)          the guard "n is 12"
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..ir import scalars
from ..ir.errors import Location, user_location
from ..ir.program import Length
from ..ir.scalars import INT32_MAX, Atom, Index, IndexExpr, Value

# Below this, the sum of two sizes still fits 32 bits. A longer axis is fixed.
MAX_FREE_SIZE = 2**30 - 1


class Freedom(enum.IntEnum):
    """A recording that fails is tried again with the next of these."""

    FULL = 0
    # Whether a loop runs is a guard, floats made from sizes are Python's, and reshapes copy.
    LOOPS_ONLY = 1
    NONE = 2


class SizeNeeded(Exception):
    """This recording cannot go on with free sizes."""


class SizeGuard(NamedTuple):
    """The recording holds for the sizes at which an expression of them has this value."""

    number: int
    where: Location


class Sizes:
    def __init__(self, freedom: Freedom = Freedom.NONE) -> None:
        self.freedom = freedom
        self.given: dict[Value, int] = {}  # In the call that is being recorded.
        self.guards: dict[IndexExpr, SizeGuard] = {}
        self.counts: dict[Value, Index] = {}  # Of the loop that each index belongs to.
        self.where: Callable[[], Location] = user_location
        self._is_peeking = False

    def new(self, name: str, number: int, lo: int = 0, hi: int = MAX_FREE_SIZE) -> Index:
        if self.freedom is Freedom.NONE:
            return number
        lo, hi = (lo, hi) if lo <= number <= hi else (number, number)
        value = Value((), np.int32 if max(-lo - 1, hi) <= INT32_MAX else np.int64, (lo, hi), name)
        self.given[value] = number
        return scalars.symbol(value)

    def decide(self, index: Index) -> bool:
        """Whether `index` is no constant, and depends on nothing but sizes."""
        if isinstance(index, int) or not self.given:
            return False
        return all(value in self.given for value in scalars.values_in(index))

    def known(self, index: Index) -> Index:
        """`index`, as a number if the sizes decide it. The recording then depends on that."""
        if not self.decide(index):
            return index
        number = scalars.substitute(index, self.given)
        assert isinstance(index, IndexExpr) and isinstance(number, int)
        if not self._is_peeking:
            self.guards.setdefault(index, SizeGuard(number, self.where()))
        return number

    def number(self, index: Index) -> int:
        """The same, for a constant or an expression of sizes."""
        known = self.known(index)
        if not isinstance(known, int):
            raise SizeNeeded
        return known

    def at_fixed_sizes(self, index: Index) -> Index:
        """`index` as fixed sizes would bound it, also through its loops' counts. Fixes them."""
        known: dict[Value, Index] = {}
        for value in scalars.values_in(index):
            if value in self.counts:
                most = scalars.bounds(self.at_fixed_sizes(self.counts[value]))[1]
                known[value] = scalars.symbol(Value((), value.dtype, (0, max(most, 1) - 1)))
            elif value in self.given:
                known[value] = self.known(scalars.symbol(value))
        return scalars.substitute(index, known)

    def at_most(self, a: Index, b: Index) -> bool:
        return bool(self.number(scalars.less_equal(a, b)))

    def length(self, index: Index) -> Length:
        """`index` as the length of an axis."""
        if isinstance(index, int):
            return index
        if not (self.at_most(0, index) and self.at_most(index, INT32_MAX)):
            raise SizeNeeded
        return index

    @contextlib.contextmanager
    def peeking(self) -> Iterator[None]:
        """Numbers that only go into the wording of a message fix nothing."""
        outer, self._is_peeking = self._is_peeking, True
        try:
            yield
        finally:
            self._is_peeking = outer

    def settled(self) -> dict[Atom, int]:
        """The atoms that the guards leave only one value."""
        found = {value: value.lo for value in self.given if value.lo == value.hi}
        single = (index for index in self.guards if len(index.terms) == 1)
        return found | {
            atom: (self.guards[index].number - index.const) // weight
            for index in single
            for atom, weight in index.terms.items()
        }

    def match(self, numbers: Sequence[int]) -> dict[Value, int] | None:
        """The sizes of another call, if the recording holds for it."""
        given = dict(zip(self.given, numbers, strict=True))
        holds = all(value.lo <= n <= value.hi for value, n in given.items()) and all(
            scalars.substitute(index, given) == guard.number for index, guard in self.guards.items()
        )
        return given if holds else None
