"""What the two GPU back ends share: a flat grid, and operands that stay in global memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jax import lax

from ..tracing.program import Buffer
from ..tracing.scalars import INT32_MAX, Value
from .grid import Grid
from .report import Shape, Unsupported


def frames(grid: Grid) -> dict[tuple[Buffer, Shape], Shape | None]:
    """Each buffer in each shape that it is seen in, with the largest window onto it."""
    if math.prod(grid.shape) > INT32_MAX:
        raise Unsupported("the grid has 2^31 steps or more")
    found: dict[tuple[Buffer, Shape], Shape | None] = {}
    for buffer in grid.operands:
        windows = sorted(grid.windows(buffer), key=lambda window: math.prod(window.shape))
        if buffer.size > INT32_MAX:
            raise Unsupported(f"32-bit offsets into `{buffer.name}` would wrap")
        if buffer in grid.program.outputs:
            grid.require_apart(buffer, grid.spans(windows))
        found |= {(buffer, window.frame): window.shape or None for window in windows}
    return found


def unravel(grid: Grid, step: Any) -> list[tuple[Value, Any]]:
    """The grid's indices at a step. Only one axis of a CUDA grid goes past 65,535."""
    indices = []
    for index, count in reversed(list(zip(grid.indices, grid.shape, strict=True))[1:]):
        indices.append((index, lax.rem(step, np.int32(count))))
        step = lax.div(step, np.int32(count))
    return [*indices, *((index, step) for index in grid.indices[:1])]
