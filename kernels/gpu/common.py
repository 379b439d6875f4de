"""What the two GPU back ends share: a flat grid, and operands that stay in global memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jax import lax

from ...tracing.ir.program import Buffer, Window
from ...tracing.ir.scalars import INT32_MAX, Value
from ..grid.grid import Grid
from ..report import Placement, Unsupported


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
