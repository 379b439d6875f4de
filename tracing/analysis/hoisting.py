"""The few statements that offsets and lengths are computed from, which can run ahead of a loop."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from ..ir import scalars
from ..ir.program import Block, Buffer, Compute, Load, Operand, Statement, values_read
from ..ir.scalars import IndexExpr, Value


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
    statements: Block, operands: Iterable[Operand], changing: Collection[Buffer]
) -> Block | None:
    """Those of the statements that the operands need, in order; None unless all can run early."""
    wanted: set[Value] = set()
    for operand in operands:
        if isinstance(operand, IndexExpr):
            wanted.update(scalars.values_in(operand))
        elif isinstance(operand, Value):
            wanted.add(operand)
    needed = []
    for statement in reversed(statements):
        if wanted.isdisjoint(statement.defines):
            continue
        if not can_run_early(statement, changing):
            return None
        wanted.update(values_read(statement))
        needed.append(statement)
    return tuple(reversed(needed))
