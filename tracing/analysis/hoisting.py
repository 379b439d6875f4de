"""The few statements that an offset or a length is computed from."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

from ..ir import scalars
from ..ir.program import Block, Buffer, Compute, Load, Operand, values_read
from ..ir.scalars import IndexExpr, Value


def scalar_slice(
    block: Block, operands: Iterable[Operand], changing: Collection[Buffer]
) -> Block | None:
    """Those of the block's own statements that the operands need, in order.

    None unless all are arithmetic on single elements, or load one from a buffer that is not
    `changing`: only then can they run earlier than they were written.
    """
    wanted: set[Value] = set()
    for operand in operands:
        if isinstance(operand, Value | IndexExpr):
            wanted.update(
                scalars.values_in(operand) if isinstance(operand, IndexExpr) else [operand]
            )
    needed = []
    for statement in reversed(block):
        if wanted.isdisjoint(statement.defines):
            continue
        is_fixed = isinstance(statement, Load) and statement.window.buffer not in changing
        values = (*statement.defines, *values_read(statement))
        if not (is_fixed or isinstance(statement, Compute)):
            return None
        if any(math.prod(value.shape) != 1 for value in values):
            return None
        wanted.update(values_read(statement))
        needed.append(statement)
    return tuple(reversed(needed))
