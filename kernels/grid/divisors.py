"""What an index is certainly a multiple of."""

from __future__ import annotations

import math

from ...tracing.ir.scalars import Apply, Atom, Index


def common_divisor(index: Index) -> int:
    """A divisor of every value that the index can take; 0 if it is always 0."""
    if isinstance(index, int):
        return abs(index)
    return math.gcd(index.const, *(n * _of_atom(atom) for atom, n in index.terms.items()))


def _of_atom(atom: Atom) -> int:
    if not isinstance(atom, Apply):
        return 1
    if atom.op in ("min", "max", "select", "mod"):
        return math.gcd(*map(common_divisor, atom.args[-2:]))
    return math.prod(map(common_divisor, atom.args)) if atom.op == "mul" else 1
