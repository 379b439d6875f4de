"""Symbolic range analysis: the least and greatest that an index gets while some loops run.

for j < n: start + 4 * j    lies between start and start + 4 * n - 4
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..ir import scalars
from ..ir.scalars import Apply, Atom, Index, Value

# Opening a minimum, a maximum or a selection doubles the work.
_MOST_OPENED = 6


@dataclass(frozen=True)
class Extremes:
    """Bounds that mention none of the `varying` Values. `counts` has those that count trips."""

    varying: Collection[Value]
    counts: Mapping[Value, Index]

    def least(self, index: Index) -> Index:
        return -self.greatest(-index)

    def greatest(self, index: Index, budget: int = _MOST_OPENED) -> Index:
        terms = {} if isinstance(index, int) else index.terms
        moving = [atom for atom in terms if any(value in self.varying for value in atom.values)]
        if not moving:
            return index
        atom = max(moving, key=lambda atom: atom.depth)
        weight = terms[atom]
        rest = index - scalars.symbol(atom) * weight
        if budget and isinstance(atom, Apply) and atom.op in ("min", "max", "select"):
            # As in `row + min(end - row, 64)`, the rest may cancel against each case.
            a, b = (self.greatest(rest + arg * weight, budget - 1) for arg in atom.args[-2:])
            is_both = atom.op == ("min" if weight > 0 else "max")
            return scalars.minimum(a, b) if is_both else scalars.maximum(a, b)
        return self.greatest(rest + self._end(atom, weight > 0) * weight, budget)

    def _end(self, atom: Atom, is_upper: bool) -> Index:
        extreme = self.greatest if is_upper else self.least
        if isinstance(atom, Value):
            if is_upper and atom in self.counts:
                return self.counts[atom] - 1
        elif atom.op == "floordiv" and isinstance(atom.args[1], int):
            return extreme(atom.args[0]) // atom.args[1]
        elif atom.op == "ge0":
            return scalars.less_equal(0, extreme(atom.args[0]))
        elif atom.op == "mul" and all(scalars.bounds(arg)[0] >= 0 for arg in atom.args):
            a, b = (scalars.maximum(extreme(arg), 0) for arg in atom.args)
            return a * b
        return atom.hi if is_upper else atom.lo
