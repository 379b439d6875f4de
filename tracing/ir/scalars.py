"""Symbolic integers in a normal form, so that lengths, bounds and overlap can be decided.

An `Index` is a Python int or an `Expr`: a constant plus a weighted sum of atoms. An atom is
a 0-d integer `Value` or an `Apply` of a non-linear operation. Every function here folds
what it can, so whatever is provably constant comes back as an int. Arithmetic is Python's:
division floors, and nothing wraps below 64 bits. A condition is an Index that is 0 or 1.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
# How many nested min, max and select atoms a proof may open; each doubles its cost.
_PROOF_DEPTH = 5


class Value:
    """An array that one statement defines, visible in the rest of that statement's block.

    A 0-d integer Value can be an atom of an Expr, and then always lies in [lo, hi].
    """

    __slots__ = ("shape", "dtype", "lo", "hi", "name", "data")
    depth = 0

    def __init__(
        self,
        shape: Iterable[int],
        dtype: Any,
        bounds: tuple[int, int] | None = None,
        name: str = "",
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        if bounds is None and not self.shape and self.dtype.kind in "iu":
            bounds = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        self.lo, self.hi = bounds or (0, 1)
        self.name = name
        self.data: Any = None  # The array itself, in eager mode only.

    @property
    def values(self) -> tuple[Value, ...]:
        return (self,)

    def __repr__(self) -> str:
        return spelled(self)


class Apply:
    """A non-linear atom. Interned, so identity is structural equality."""

    __slots__ = ("op", "args", "lo", "hi", "values", "depth", "__weakref__")

    def __init__(self, op: str, args: tuple[Index, ...], lo: int, hi: int) -> None:
        self.op, self.args, self.lo, self.hi = op, args, lo, hi
        self.values = values_in(*args)
        self.depth: int = 1 + max(map(depth, args))

    def __repr__(self) -> str:
        return spelled(self)


Atom = Value | Apply


class IndexExpr:
    """`const + sum(weight * atom)`, with at least one atom. `==` is structural."""

    __slots__ = ("terms", "const", "lo", "hi", "_hash")

    def __init__(self, terms: dict[Atom, int], const: int) -> None:
        lo = hi = const
        for atom, weight in terms.items():
            lo += weight * (atom.lo if weight > 0 else atom.hi)
            hi += weight * (atom.hi if weight > 0 else atom.lo)
        self.terms, self.const, self.lo, self.hi = terms, const, lo, hi
        self._hash = 0

    def __hash__(self) -> int:
        if not self._hash:  # Most are steps of a proof, and never asked.
            self._hash = hash((frozenset(self.terms.items()), self.const))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexExpr) and (self.const, self.terms) == (
            other.const,
            other.terms,
        )

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth value while recording")

    def __add__(self, other: Index) -> Index:
        if isinstance(other, int):
            return IndexExpr(self.terms, self.const + other) if other else self
        terms = dict(self.terms)
        for atom, weight in other.terms.items():
            terms[atom] = terms.get(atom, 0) + weight
        return _linear(terms, self.const + other.const)

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other if isinstance(other, int) else weighted_sum(((self, 1), (other, -1)))

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            if other == 1:
                return self
            return _linear({a: w * other for a, w in self.terms.items()}, self.const * other)
        total = self * other.const + (other - other.const) * self.const
        for a, weight_a in self.terms.items():
            for b, weight_b in other.terms.items():
                corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
                product = _apply("mul", (symbol(a), symbol(b)), min(corners), max(corners))
                total += product * (weight_a * weight_b)
        return total

    __rmul__ = __mul__

    def __floordiv__(self, other: Index) -> Index:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return floordiv(other, self)

    def __mod__(self, other: Index) -> Index:
        return mod(self, other)

    def __rmod__(self, other: Index) -> Index:
        return mod(other, self)

    def __repr__(self) -> str:
        return spelled(self)


def spelled(
    index: Index | Atom, unnamed: Callable[[Value], str] = lambda _: "<run-time value>"
) -> str:
    """As a formula, in the author's names."""
    if isinstance(index, Value):
        return index.name or unnamed(index)
    if isinstance(index, Apply):
        return f"{index.op}({', '.join(spelled(arg, unnamed) for arg in index.args)})"
    if not isinstance(index, IndexExpr):
        return str(index)
    parts = [f"{w}*" * (w != 1) + spelled(atom, unnamed) for atom, w in index.terms.items()]
    return " + ".join(parts + [str(index.const)] * bool(index.const)).replace("+ -", "- ")


Index = int | IndexExpr

_interned: weakref.WeakValueDictionary[Any, Apply] = weakref.WeakValueDictionary()


def _linear(terms: dict[Atom, int], const: int) -> Index:
    terms = {atom: weight for atom, weight in terms.items() if weight}
    return IndexExpr(terms, const) if terms else const


def weighted_sum(parts: Iterable[tuple[Index, int]], const: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    for index, factor in parts:
        if isinstance(index, int):
            const += index * factor
            continue
        const += index.const * factor
        for atom, weight in index.terms.items():
            terms[atom] = terms.get(atom, 0) + weight * factor
    return _linear(terms, const)


def _apply(op: str, args: tuple[Index, ...], lo: int, hi: int) -> Index:
    key = (op, frozenset(args) if op in ("mul", "min", "max") else args)
    return symbol(_interned.get(key) or _interned.setdefault(key, Apply(op, args, lo, hi)))


def symbol(atom: Atom) -> Index:
    """The Index that is just this atom."""
    return atom.lo if atom.lo == atom.hi else IndexExpr({atom: 1}, 0)


def as_atom(index: Index) -> Atom | None:
    """The atom, if `index` is nothing more than one."""
    if isinstance(index, IndexExpr) and not index.const and list(index.terms.values()) == [1]:
        return next(iter(index.terms))
    return None


def bounds(index: Index) -> tuple[int, int]:
    return (index, index) if isinstance(index, int) else (index.lo, index.hi)


def fits_int32(index: Index) -> bool:
    lo, hi = bounds(index)
    return lo >= INT32_MIN and hi <= INT32_MAX


def depth(index: Index) -> int:
    return 0 if isinstance(index, int) else max(atom.depth for atom in index.terms)


def values_in(*indices: Index) -> tuple[Value, ...]:
    """The Values that the indices read, each once, in a repeatable order."""
    atoms = (atom for index in indices if isinstance(index, IndexExpr) for atom in index.terms)
    return tuple(dict.fromkeys(value for atom in atoms for value in atom.values))


def _never_positive(index: Index, budget: int) -> bool:
    lo, hi = bounds(index)
    if hi <= 0 or lo > 0 or not budget:
        return hi <= 0
    assert isinstance(index, IndexExpr)
    # Opening an atom recovers what intervals lose, as in i + min(8, n - i) <= n.
    cases = []
    for atom, weight in index.terms.items():
        if isinstance(atom, Apply) and atom.op in ("min", "max", "select"):
            one_suffices = atom.op == ("min" if weight > 0 else "max")
            cases.append((one_suffices, -atom.depth, atom, weight))
    if not cases:
        return False
    one_suffices, _, atom, weight = min(cases, key=lambda case: case[:2])
    rest = (index, 1), (symbol(atom), -weight)
    opened = (weighted_sum((*rest, (arg, weight))) for arg in atom.args[-2:])
    proofs = (_never_positive(each, budget - 1) for each in opened)
    return any(proofs) if one_suffices else all(proofs)


@functools.lru_cache(maxsize=8192)  # Each pass over a loop asks the same questions again.
def proves_le(a: Index, b: Index) -> bool:
    """Whether `a <= b` certainly holds. False means only that no proof was found."""
    return _never_positive(a - b, _PROOF_DEPTH)


def upper_bound(index: Index) -> int:
    """The least bound that `proves_le` can show, which may be below the interval's."""
    lo, hi = bounds(index)
    if lo == hi or not proves_le(index, hi - 1):
        return hi
    while lo < hi:
        middle = (lo + hi) // 2
        lo, hi = (lo, middle) if proves_le(index, middle) else (middle + 1, hi)
    return hi


def minimum(a: Index, b: Index) -> Index:
    if proves_le(a, b):
        return a
    if proves_le(b, a):
        return b
    (a_lo, a_hi), (b_lo, b_hi) = bounds(a), bounds(b)
    return _apply("min", (a, b), min(a_lo, b_lo), min(a_hi, b_hi))


def maximum(a: Index, b: Index) -> Index:
    if proves_le(b, a):
        return a
    if proves_le(a, b):
        return b
    (a_lo, a_hi), (b_lo, b_hi) = bounds(a), bounds(b)
    return _apply("max", (a, b), max(a_lo, b_lo), max(a_hi, b_hi))


def clamp(index: Index, lo: Index, hi: Index) -> Index:
    return minimum(maximum(index, lo), hi)


def _split_multiples(index: IndexExpr, divisor: int) -> tuple[Index, Index]:
    """`(whole, rest)` with `index == whole * divisor + rest`."""
    whole = {a: w // divisor for a, w in index.terms.items() if w % divisor == 0}
    rest = {a: w for a, w in index.terms.items() if w % divisor}
    return _linear(whole, index.const // divisor), _linear(rest, index.const % divisor)


def floordiv(a: Index, b: Index) -> Index:
    """`a // b`. A zero divisor gives 0, since code that never runs may hold one."""
    if isinstance(b, IndexExpr):
        lo, hi = bounds(a)
        reach = max(abs(lo), abs(hi))
        return _apply("floordiv", (a, b), 0 if lo >= 0 and b.lo >= 0 else -reach, reach)
    if isinstance(a, int) or b == 0:
        return a // b if b else 0
    if b < 0:
        return floordiv(-a, -b)
    whole, rest = _split_multiples(a, b)
    lo, hi = bounds(rest)
    return whole + _apply("floordiv", (rest, b), lo // b, hi // b)


def ceildiv(a: Index, b: Index) -> Index:
    return floordiv(a + b - 1, b) if bounds(b)[0] > 0 else -floordiv(-a, b)


def mod(a: Index, b: Index) -> Index:
    """`a % b`. A zero divisor gives 0."""
    if isinstance(b, IndexExpr):
        return _apply("mod", (a, b), min(b.lo + 1, 0), max(b.hi - 1, 0))
    if isinstance(a, int) or b == 0:
        return a % b if b else 0
    if b < 0:
        return -mod(-a, -b)
    _, rest = _split_multiples(a, b)
    lo, hi = bounds(rest)
    return rest - lo // b * b if lo // b == hi // b else _apply("mod", (rest, b), 0, b - 1)


def less_equal(a: Index, b: Index) -> Index:
    if proves_le(a, b):
        return 1
    return 0 if proves_le(b + 1, a) else _apply("ge0", (b - a,), 0, 1)


def less(a: Index, b: Index) -> Index:
    return less_equal(a + 1, b)


def equal(a: Index, b: Index) -> Index:
    gap = a - b
    lo, hi = bounds(gap)
    if lo >= 0 and hi <= 1:
        return 1 - gap
    # At the edge of its range, equality is an inequality, which loop splitting can resolve.
    if lo >= 0:
        return less_equal(gap, 0)
    if hi <= 0:
        return less_equal(0, gap)
    return _apply("eq0", (gap,), 0, 1)


def nonzero(index: Index) -> Index:
    """The condition `index != 0`."""
    return 1 - equal(index, 0)


def select(condition: Index, a: Index, b: Index) -> Index:
    if isinstance(condition, int):
        return a if condition else b
    if a == b:
        return a
    (a_lo, a_hi), (b_lo, b_hi) = bounds(a), bounds(b)
    return _apply("select", (condition, a, b), min(a_lo, b_lo), max(a_hi, b_hi))


_BUILDERS: dict[str, Callable[..., Index]] = {
    "mul": lambda a, b: a * b,
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "ge0": lambda a: less_equal(0, a),
    "eq0": lambda a: equal(a, 0),
    "select": select,
}


def substitute(
    index: Index, known: Mapping[Any, Index], done: dict[Any, Index] | None = None
) -> Index:
    """`index` with the atoms in `known` replaced, simplified afresh.

    `done` keeps the parts from call to call. It holds for as long as no known atom changes.
    """
    done = {} if done is None else done

    def of_atom(atom: Atom) -> Index:
        if atom in known:
            return known[atom]
        if not isinstance(atom, Apply):
            return symbol(atom)
        if atom not in done:
            args = tuple(map(of_index, atom.args))
            done[atom] = symbol(atom) if args == atom.args else _BUILDERS[atom.op](*args)
        return done[atom]

    def of_index(index: Index) -> Index:
        if isinstance(index, int):
            return index
        return weighted_sum(((of_atom(a), w) for a, w in index.terms.items()), index.const)

    return of_index(index) if known else index


def affine_in(index: Index, variable: Value) -> tuple[int, Index] | None:
    """`(slope, rest)` if `index == slope * variable + rest` and `rest` is free of it."""
    slope = 0 if isinstance(index, int) else index.terms.get(variable, 0)
    rest = index - IndexExpr({variable: slope}, 0) if slope else index
    return None if variable in values_in(rest) else (slope, rest)


def alignment(index: Index) -> int:
    """A divisor of every value that the index can take; 0 if it is always 0."""
    if isinstance(index, int):
        return abs(index)
    return math.gcd(index.const, *(n * _atom_alignment(atom) for atom, n in index.terms.items()))


@functools.lru_cache(maxsize=1024)
def _atom_alignment(atom: Atom) -> int:
    if not isinstance(atom, Apply):
        return 1
    if atom.op in ("min", "max", "select", "mod"):
        return math.gcd(*map(alignment, atom.args[-2:]))
    return math.prod(map(alignment, atom.args)) if atom.op == "mul" else 1


def applications(indices: Iterable[Index]) -> Iterator[Apply]:
    """The non-linear atoms of the indices, nested ones too, each once."""
    seen, pending = set(), list(indices)
    while pending:
        index = pending.pop()
        for atom in index.terms if isinstance(index, IndexExpr) else ():
            if isinstance(atom, Apply) and atom not in seen:
                seen.add(atom)
                pending += atom.args
                yield atom
