"""Change every statement of a block, nested ones too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import scalars
from .program import Block, Statement
from .scalars import Index, IndexExpr, Value


def rewritten(block: Block, change: Callable[[Any], Iterable[Statement]]) -> Block:
    """The block with each statement, innermost first, replaced by those that `change` gives."""
    nested = (s.with_blocks([rewritten(inner, change) for inner in s.blocks]) for s in block)
    return tuple(new for statement in nested for new in change(statement))


def substituted(block: Block, known: Mapping[Value, Index]) -> Block:
    def change(operand: Any) -> Any:
        if isinstance(operand, IndexExpr):
            return scalars.substitute(operand, known)
        return known.get(operand, operand) if isinstance(operand, Value) else operand

    return rewritten(block, lambda statement: [statement.map(change)])
