"""Demand analysis: how many rows of each tile reach memory. The others need not be computed.

y = exp(a @ b); out[0:n of 128] = y    needs n rows of y, of the product, and of a
"""

from __future__ import annotations

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.program import Dim, Window
from ...tracing.ir.scalars import Index, Value
from . import graph
from .graph import Node, Step

# Along each axis, how many leading lanes are needed.
Extents = tuple[Index, ...]


def needed_rows(steps: list[Step]) -> dict[Node, Index]:
    """For the tiles of which only the first rows may be needed, how many."""
    needed: dict[Node, Extents] = {}
    later: set[Value] = set()

    def need(node: Node, extents: Extents) -> None:
        old = needed.get(node, extents)
        needed[node] = extents if old == extents else tuple(map(scalars.maximum, old, extents))

    def visit(steps: list[Step]) -> None:
        for step in reversed(steps):
            match step:
                case graph.Write(window=window):
                    lanes = (
                        tuple(_written(window, dim) for dim in window.dims[:-1]) + window.shape[-1:]
                    )
                    need(
                        step.value, lanes if step.value.shape == window.shape else step.value.shape
                    )
                    for node in graph.operands_of(step)[1:]:
                        need(node, node.shape)
                case graph.Bind():
                    later.add(step.value)
                    need(step.node, step.node.shape)
                case graph.Repeat():
                    visit(step.body)
                    later.update(index for index, _ in step.loops)
                case graph.Conditional():
                    visit(step.then + step.otherwise)
                case graph.Define(node=node) if node in needed:
                    if not later.isdisjoint(scalars.values_in(*needed[node])):
                        needed[node] = node.shape
                    for k, operand in enumerate(node.operands):
                        is_whole = needed[node] == node.shape
                        need(
                            operand,
                            operand.shape if is_whole else _of_operand(node, k, needed[node]),
                        )

    visit(steps)
    return {x: box[-2] for x, box in needed.items() if len(box) > 1 and box[-2] != x.shape[-2]}


def _written(window: Window, dim: Dim) -> Index:
    if window.indices or dim.stride != 1:
        return dim.valid
    return scalars.clamp(window.frame[dim.axis] - window.offsets[dim.axis], 0, dim.valid)


def _of_operand(node: Node, position: int, extents: Extents) -> Extents:
    shape, rank = node.operands[position].shape, len(node.shape)
    match node:
        case graph.Pointwise() | graph.Convert() | graph.Padded():
            return extents
        case graph.Remap(limits=()) | graph.Reshape() if node.size:
            place = tuple(
                scalars.symbol(Value((), np.int64, (0, n - 1))) if n > 1 else 0 for n in node.shape
            )
            kept = {at: n for at, n in zip(place, extents, strict=True) if at != 0}
            return tuple(kept.get(at, n) for at, n in zip(node.source(place), shape, strict=True))
        case graph.Fold(axes=mixed):
            pass
        case graph.Running(axis=axis):
            mixed = (axis,)
        case graph.Joined():
            mixed = tuple(k for k, n in enumerate(shape) if n != node.shape[k])
        case graph.Product():
            mixed = (rank - 1 - position,)
        case _:
            return shape
    return tuple(n if k in mixed else extents[k] for k, n in enumerate(shape))
