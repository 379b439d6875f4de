"""Demand analysis: how many rows of each tile reach memory. The others are not computed.

y = exp(a @ b); out[0:n of 128] = y    needs n rows of y, of the product, and of a
"""

from __future__ import annotations

from ...tracing.ir import scalars
from ...tracing.ir.program import Window
from ...tracing.ir.scalars import Index, Value
from .graph import (
    Bind,
    Conditional,
    Convert,
    Define,
    Node,
    Padded,
    Pointwise,
    Product,
    Repeat,
    Reshape,
    Step,
    Write,
)


def needed_rows(steps: list[Step]) -> dict[Node, Index]:
    """For the tiles of which only the first rows may be needed, how many."""
    needed: dict[Node, Index] = {}
    later: set[Value] = set()

    def need(node: Node, rows: Index | None = None) -> None:
        if len(node.shape) > 1:
            rows = node.shape[-2] if rows is None else rows
            needed[node] = scalars.maximum(needed.get(node, rows), rows)

    def visit(steps: list[Step]) -> None:
        for step in reversed(steps):
            match step:
                case Write():
                    need(step.value, _rows_written(step.window))
                    for node in (*step.indices, *filter(None, [step.mask])):
                        need(node)
                case Bind():
                    later.add(step.value)
                    need(step.node)
                case Repeat():
                    visit(step.body)
                    later.update(index for index, _ in step.loops)
                case Conditional():
                    visit(step.then + step.otherwise)
                case Define(node=node):
                    if not later.isdisjoint(scalars.values_in(needed.get(node, 0))):
                        needed[node] = node.shape[-2]
                    for k, operand in enumerate(node.operands):
                        need(operand, needed.get(node, 0) if _keeps_rows(node, k) else None)

    visit(steps)
    return {node: rows for node, rows in needed.items() if rows != node.shape[-2]}


def _rows_written(window: Window) -> Index | None:
    if len(window.dims) < 2:
        return None
    dim = window.dims[-2]
    if window.indices or dim.stride != 1:
        return dim.valid
    return scalars.clamp(window.frame[dim.axis] - window.offsets[dim.axis], 0, dim.valid)


def _keeps_rows(node: Node, operand: int) -> bool:
    """Whether each row of a node needs only the same row of this operand."""
    if isinstance(node, Reshape):
        return node.shape[-2:] == node.operands[0].shape[-2:]
    return isinstance(node, Pointwise | Convert | Padded) or (
        isinstance(node, Product) and not operand
    )
