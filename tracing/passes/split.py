"""Index-set splitting: cut a loop into subranges in which its branches and extents are constant.

for i < 10: (A if i < 3 else B)    becomes    for i < 3: A; for i < 7: B
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..ir import scalars
from ..ir.program import Block, For, If, walk
from ..ir.scalars import Apply, Index, IndexExpr, Value

MAX_CUTS = 3


def cuts(loop: For, control_only: bool) -> list[int]:
    """The iterations at which a comparison on the index changes its answer.

    With `control_only`, only those that decide a branch or an inner loop's length count.
    """
    statements = [s for s in walk(loop.body) if not control_only or isinstance(s, For | If)]
    exprs = {x: None for s in statements for x in s.operands if isinstance(x, IndexExpr)}
    found = {
        cut for atom in scalars.applications(exprs) for cut in _turning_points(atom, loop.index)
    }
    assert isinstance(loop.count, int)
    inside = sorted(cut for cut in found if 0 < cut < loop.count)
    return inside if len(inside) <= MAX_CUTS else []


def _turning_points(atom: Apply, index: Value) -> list[int]:
    if atom.op not in ("ge0", "eq0", "min", "max"):
        return []
    form = scalars.affine_in(atom.args[0] - (atom.args[1] if atom.args[1:] else 0), index)
    if form is None or not form[0]:
        return []
    # In `slope * i + rest`, inner loops may vary `rest`. Each of its two bounds gives a cut.
    slope, points = form[0], []
    for rest in set(scalars.bounds(form[1])):
        if atom.op == "eq0":
            points += [] if rest % slope else [-rest // slope, -rest // slope + 1]
        elif atom.op == "ge0" and slope > 0:
            points.append(-(rest // slope))
        else:
            # Where both arguments of min or max are equal, the iteration stays with those before.
            points.append(-rest // slope + 1)
    return points


def subranges(loop: For, points: list[int]) -> Iterator[tuple[For, dict[Value, Index]]]:
    """For each subrange, a loop that still has the old body, and what to put for its index."""
    assert isinstance(loop.count, int)
    for start, stop in itertools.pairwise([0, *points, loop.count]):
        index = Value((), np.int32, (0, stop - start - 1), loop.index.name)
        first = loop.start + start * loop.step
        part = replace(loop, index=index, count=stop - start, start=first)
        yield part, {loop.index: scalars.symbol(index) + start}


def size_of(block: Block) -> int:
    return sum(1 for _ in walk(block))
