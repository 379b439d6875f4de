"""What the two GPU back ends share: a flat grid, and operands that stay in global memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from ...tracing.ir.program import Buffer, Window, accesses
from ...tracing.ir.scalars import INT32_MAX, Value
from ...tracing.ir.shapes import cdiv
from ...tracing.jaxprs.dtypes import width_for
from ..backend import Target
from ..grid.blocks import Tiling
from ..grid.grid import Grid
from ..grid.registers import I32
from ..report import Placement, Unsupported

FAST_ELEMENTS, LARGE_ELEMENTS = 2048, 8192
_WARP = 32
WORDS = {
    "legal": "sizes raised to powers of two, and to a warp along rows",
    "fast": f"tiles merged to {FAST_ELEMENTS} elements, to keep a block's threads busy",
    "fit": "cut to fit the registers",
}


def cut(tiling: Tiling, most_elements: int, matmul: tuple[int, int]) -> Grid:
    """`matmul` is the side and depth of a product's block."""
    tiling = tiling.flattened()

    # Neighbouring threads should touch neighbouring elements of each matrix.
    moves = accesses(tiling.program.body)
    long = ([a for a in tiling.labels_of(move) if tiling.sizes[a] > 1] for move in moves)
    minor = {labels[-1] for labels in long if len(labels) > 1}

    def legal(label: int, size: int) -> int:
        least = _WARP if label in minor else 1
        return min(pl.next_power_of_2(max(size, least)), tiling.sizes[label])

    def fits(blocks: dict[int, int]) -> bool:
        smallest = all(blocks[label] == legal(label, 1) for label in tiling.cuttable)
        most = most_elements if smallest else LARGE_ELEMENTS * (4 if tiling.has_matmul else 1)
        return tiling.largest({a: pl.next_power_of_2(n) for a, n in blocks.items()}) <= most

    blocks, changes = tiling.choose(legal, FAST_ELEMENTS, fits, matmul)
    return tiling.cut(blocks, tiling.reason(changes, WORDS))


def flat(array: Any) -> Any:
    """An int64 becomes two words."""
    with width_for(array.dtype):
        words = lax.bitcast_convert_type(array, I32) if array.dtype == np.int64 else array
        return words.reshape(-1)


def with_room_for(grid: Grid, each: int, target: Target) -> Grid:
    """The grid in few enough steps that their scratch, `each` bytes, stays in the cache."""
    most = target.accelerator.cache_bytes // 3
    if each > most:
        raise Unsupported("the on-chip tensors that are accessed in part do not fit the cache")
    room, factors = most // each if each else math.prod(grid.shape), {}
    for index, count in zip(grid.indices, grid.shape, strict=True):
        factors[index] = cdiv(count, room)
        room //= cdiv(count, factors[index])
    is_merged = any(factor > 1 for factor in factors.values())
    return grid.merged(factors, grid.program.body[-1].site) if is_merged else grid


def largest_windows(grid: Grid) -> dict[Buffer, Window]:
    """Each operand's largest window, once it is certain that the steps can run at once."""
    if math.prod(grid.shape) > INT32_MAX:
        raise Unsupported("the grid has 2^31 steps or more")
    found = {}
    for buffer in grid.operands:
        windows = grid.windows(buffer)
        if buffer.size * max(buffer.dtype.itemsize // 4, 1) > INT32_MAX:
            raise Unsupported(f"32-bit offsets into `{buffer.name}` would wrap")
        if buffer in grid.program.outputs and grid.indices and not grid.is_proven:
            grid.require_apart(buffer, grid.spans(windows))
        found[buffer] = max(windows, key=lambda window: math.prod(window.shape))
    return found


def placements(windows: dict[Buffer, Window]) -> tuple[Placement, ...]:
    return tuple(Placement(b, "global memory", w.shape or None) for b, w in windows.items())


def unravel(grid: Grid, step: Any) -> list[tuple[Value, Any]]:
    """The grid's indices at a step. Only one axis of a CUDA grid goes past 65,535."""
    indices = []
    for index, count in reversed(list(zip(grid.indices, grid.shape, strict=True))[1:]):
        indices.append((index, lax.rem(step, np.int32(count))))
        step = lax.div(step, np.int32(count))
    return [*indices, *((index, step) for index in grid.indices[:1])]
