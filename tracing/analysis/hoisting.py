"""Code motion: the few statements behind offsets and lengths, which can run ahead of their loop.

for i: p = pages[i]; a = x[p]; ...    needs only p = pages[i] to place the load of x
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any

from ..ir import scalars
from ..ir.program import Block, Buffer, Compute, Load, Statement, values_read
from .slices import backward_slice


def can_run_early(statement: Statement, changing: Collection[Buffer]) -> bool:
    """Whether it gives one integer, the same wherever it runs, and reads nothing `changing`."""
    if isinstance(statement, Load):
        window = statement.window
        if window.buffer in changing or window.valid != window.shape:
            return False
    elif not isinstance(statement, Compute):
        return False
    values = (*statement.defines, *values_read(statement))
    is_single = all(math.prod(value.shape) == 1 for value in statement.defines)
    return is_single and all(value.dtype.kind in "iub" for value in values)


def needed_for(
    statements: Block, indices: Iterable[Any], changing: Collection[Buffer]
) -> Block | None:
    """Those of the statements that the indices need, in order; None unless all can run early."""
    pure = tuple(statement for statement in statements if statement.defines)
    needed = backward_slice(pure, (), scalars.values_in(*indices))
    return needed if all(can_run_early(statement, changing) for statement in needed) else None
