"""Which algorithm a matrix product takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...tracing.ir import scalars
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import dense_strides
from ..processor import Processor
from . import amx, blocking, packing
from .graph import Product, part_of
from .indices import flattened
from .lanes import Pointer
from .nests import Nests
from .streaming import LARGE_MATRIX, Streamed


def frame_of(node: Product, processor: Processor) -> tuple[int, ...]:
    """The result's shape in memory."""
    return amx.frame_of(node) if amx.takes(processor, node) else packing.frame_of(node, processor)


def multiply(nests: Nests, node: Product, target: Pointer, needed: Index | None) -> None:
    """Nothing reads the rows past those `needed`, if that is given."""
    frame = frame_of(node, nests.processor)
    rows = node.rows if needed is None else scalars.minimum(needed, node.rows)
    part = replace(node, rows=nests.indices.trusted(rows, 0, node.shape[-2]))
    has_unit = amx.takes(nests.processor, node)
    if not has_unit and (stream := Streamed(nests, node, target, frame).algorithm()):
        stream()
        return
    packed = (amx.MatrixUnit if has_unit else blocking.Blocked)(nests, part, target).emit
    if stream := _first_row(nests, part, target):
        nests.choose(scalars.equal(part.rows, 1), stream, packed)
    else:
        packed()
    if node.rows != node.shape[-2]:
        _clear_rows(nests, node, target, part.rows, node.shape[-2] if needed is None else needed)


def _first_row(nests: Nests, node: Product, target: Pointer) -> Callable[[], None] | None:
    """Decoding leaves one valid row in a tile. A large matrix then streams past it, unpacked."""
    left, right = node.operands
    if isinstance(node.rows, int) or len(node.shape) > 2 or right.size < 4 * LARGE_MATRIX:
        return None
    row = part_of(left, (0, 0), (1, left.shape[1]))
    thin = Product((1, node.shape[1]), node.dtype, (row, right), 1)
    return Streamed(nests, thin, target, frame_of(node, nests.processor)).algorithm()


def _clear_rows(nests: Nests, node: Product, target: Pointer, start: Index, stop: Index) -> None:
    """Rows of padding hold zeros, so that a run never depends on stale scratch."""
    strides, evaluate = dense_strides(frame_of(node, nests.processor)), nests.indices.evaluate
    rows = scalars.maximum(nests.indices.trusted(stop, 0, node.shape[-2]) - start, 0)
    with nests.loops(node.shape[:-2]) as batch:
        first = target.at(evaluate(flattened((*batch, start, 0), strides)), node.dtype)
        nests.ir.clear(first, evaluate(rows * strides[-2] * node.dtype.itemsize))
