"""Rules on valid extents, which may be known only when the kernel runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._lang.access import Tile
from .._lang.state import emitter
from ..tracing.ir import scalars
from ..tracing.ir.scalars import Index
from .checks import require


def require_at_run_time(condition: Index, cause: str, fix: str) -> None:
    """Raise if the condition is false for certain. Otherwise a checked run tests it."""
    require(condition != 0, cause, fix)
    emitter().expect(condition, lambda: (cause, fix))


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """`items`, with any number of entries in place of the one at `axis`."""
    axis %= len(items)
    return (*items[:axis], *new, *items[axis + 1 :])


def limited(tile: Tile, axis: int, count: Index) -> Tile:
    """The tile, valid no further than `count` along an axis."""
    return Tile(tile.value, replaced(tile.valid, axis, scalars.minimum(tile.valid[axis], count)))


def reshaped_extents(
    old: Sequence[int], valid: Sequence[Index], new: Sequence[int]
) -> tuple[Index, ...]:
    """The valid extents after a reshape: kept or rescaled where that is exact, else full."""
    result: list[Index] = list(new)
    if 0 in old:
        return tuple(result)
    dropped: list[tuple[int, Index]] = []
    i = j = 0
    while i < len(old):
        if j < len(new) and old[i] == new[j]:
            result[j], i, j = valid[i], i + 1, j + 1
        elif old[i] == 1:
            dropped.append((min(j, len(new) - 1), valid[i]))
            i += 1
        elif new[j] == 1:
            j += 1
        else:
            p, q = i + 1, j + 1
            while (gap := math.prod(old[i:p]) - math.prod(new[j:q])) != 0:
                p, q = (p + 1, q) if gap < 0 else (p, q + 1)
            result[j] = _rescaled(old[i:p], valid[i:p], new[j:q])
            i, j = p, q
    for axis, count in dropped:
        result[axis] = scalars.select(count, result[axis], 0)
    return tuple(result)


def _rescaled(old: Sequence[int], valid: Sequence[Index], new: Sequence[int]) -> Index:
    """The extent of the first axis of `new`, a regrouping of the axes `old`."""
    count, inner = valid[0] * math.prod(old[1:]), math.prod(new[1:])
    tests = [scalars.equal(*pair) for pair in zip(valid[1:], old[1:], strict=True)]
    extent = scalars.floordiv(count, inner)
    for holds in (*tests, scalars.equal(scalars.mod(count, inner), 0)):
        extent = scalars.select(holds, extent, new[0])
    return extent
