"""Change every statement of a block, nested ones too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from . import scalars
from .program import Block, Load, Statement, Store, Window
from .scalars import Index, IndexExpr, Value


def rewritten(block: Block, change: Callable[[Any], Iterable[Statement]]) -> Block:
    """The block with each statement, innermost first, replaced by those that `change` gives."""
    nested = (s.with_blocks([rewritten(inner, change) for inner in s.blocks]) for s in block)
    return tuple(new for statement in nested for new in change(statement))


def with_windows(block: Block, change: Callable[[Window], Window]) -> Block:
    return rewritten(
        block, lambda s: [replace(s, window=change(s.window)) if isinstance(s, Load | Store) else s]
    )


def substituted(block: Block, known: Mapping[Value, Index]) -> Block:
    def change(operand: Any) -> Any:
        if isinstance(operand, IndexExpr):
            return scalars.substitute(operand, known)
        return known.get(operand, operand) if isinstance(operand, Value) else operand

    return rewritten(block, lambda statement: [statement.map(change)])


def fresh(value: Value) -> Value:
    return Value(value.shape, value.dtype, (value.lo, value.hi), value.name)


def repeated(loads: Sequence[Statement], known: Mapping[Value, Index]) -> Block:
    """Loads and computations with results of their own, to run beside the originals."""
    copies = {v: fresh(v) for s in loads for v in s.defines}
    symbols = {old: scalars.symbol(new) for old, new in copies.items() if not old.shape}

    def change(operand: Any) -> Any:
        if isinstance(operand, IndexExpr):
            return scalars.substitute(operand, {**known, **symbols})
        return {**known, **copies}.get(operand, operand) if isinstance(operand, Value) else operand

    def anew(statement: Any) -> Statement:
        if isinstance(statement, Load):
            return replace(
                statement.map(change), result=copies.get(statement.result, statement.result)
            )
        return replace(statement.map(change), results=tuple(map(copies.get, statement.results)))

    return tuple(map(anew, loads))
