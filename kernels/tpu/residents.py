"""Where each buffer lives in a TPU kernel that makes its own copies, and in which shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from ...tracing.ir import scalars
from ...tracing.ir.program import Buffer, For, Load, Store, Window, accesses, walk
from ...tracing.ir.rewriting import with_windows
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import round_up
from ..grid.body import spans_buffer
from ..grid.grid import Grid
from ..report import Shape, Unsupported
from .dialect import LANES, retyped, stored_type, sublanes, to_stored
from .operands import (
    KernelOperand,
    as_matrix,
    block_units,
    in_blocks,
    is_scalar_load,
    padded,
    require_box,
)

# A TPU from the v4 on has 1 MiB of SMEM.
MOST_PREFETCHED = 2**15
MOST_IN_A_BLOCK = 2**18


@dataclass(frozen=True, eq=False)
class Resident:
    """A whole buffer in HBM or VMEM, its frame padded to `lengths`.

    A frame of one row is stored as rows of 128 lanes, or it would fill an eighth of its memory.
    """

    buffer: Buffer
    frame: Shape
    lengths: Shape
    in_hbm: bool

    @staticmethod
    def of(windows: Sequence[Window], in_hbm: bool) -> Resident:
        buffer, frame = windows[0].buffer, windows[0].frame
        units = Resident(buffer, frame, frame, in_hbm).units
        reaches = (max(n, *(w.span(axis) for w in windows)) for axis, n in enumerate(frame))
        return Resident(buffer, frame, tuple(map(round_up, reaches, units)), in_hbm)

    @property
    def is_flat(self) -> bool:
        return self.lengths[:-1] == (1,)

    @property
    def units(self) -> Shape:
        dtype = self.buffer.dtype
        return (1, sublanes(dtype) * LANES) if self.is_flat else block_units(self.frame, dtype)

    def stored(self, shape: Shape) -> Shape:
        return (shape[1] // LANES, LANES) if self.is_flat else shape

    def superset_shape(self, window: Window) -> Shape:
        """The whole registers that hold a window, wherever it lies."""
        places = zip(window.offsets, self.units, self.lengths, strict=True)
        return tuple(
            min(round_up(window.span(axis) + scalars.bounds(at % unit)[1], unit), length)
            for axis, (at, unit, length) in enumerate(places)
        )

    @property
    def repacking(self) -> str:
        """Why XLA must copy the array before Mosaic takes it; empty if it need not."""
        if self.lengths != self.frame:
            return "with padding"
        shape = self.stored(self.frame)
        return KernelOperand(self.buffer, shape, shape).repacking

    def given(self, array: Array) -> Array:
        widths = [(0, long - n) for long, n in zip(self.lengths, self.frame, strict=True)]
        wide = jnp.pad(to_stored(array.reshape(self.frame)), widths)
        return wide.reshape(self.stored(self.lengths))

    def returned(self, array: Array) -> Array:
        part = array.reshape(self.lengths)[tuple(map(slice, self.frame))]
        return retyped(part, self.buffer.dtype)

    def stored_type(self, shape: Shape) -> tuple[Shape, Any]:
        return self.stored(shape), stored_type(self.buffer.dtype)


TpuOperand = KernelOperand | Resident


def with_frames(grid: Grid) -> Grid:
    """Each buffer that needs memory is seen as a box of two axes or more; if written, in one."""
    changed: dict[Window, Window] = {}
    for buffer, moves in _moves(grid).items():
        windows = [move.window for move in moves]
        if buffer not in grid.operands and all(map(spans_buffer, windows)):
            continue
        for move in moves:
            require_box(move)
        new = [as_matrix(window) for window in windows]
        if len({window.frame for window in new}) == 1 and _takes_heads_in_turn(grid, new):
            new = list(map(_with_heads_side_by_side, new))
        changed |= zip(windows, new, strict=True)

    body = with_windows(grid.program.body, lambda window: changed.get(window, window))
    return replace(grid, program=replace(grid.program, body=body))


def _moves(grid: Grid) -> dict[Buffer, list[Load | Store]]:
    found: dict[Buffer, list[Load | Store]] = {}
    for move in accesses(grid.program.body):
        found.setdefault(move.window.buffer, []).append(move)
    return found


def _takes_heads_in_turn(grid: Grid, windows: Sequence[Window]) -> bool:
    """Whether loops take `[tokens, heads, width]` one head at a time.

    A register holds several heads, so each copy would bring them all.
    """
    loops = {*grid.indices, *(s.index for s in walk(grid.program.body) if isinstance(s, For))}
    *outer, heads, last = range(len(windows[0].frame))
    return all(
        w.frame[heads] > 1
        and any(w.span(axis) > 1 for axis in outer)
        and all(dim.valid == dim.size == 1 for dim in w.dims if dim.axis == heads)
        and (w.offsets[last], w.span(last)) == (0, w.frame[last])
        and loops.issuperset(scalars.values_in(w.offsets[heads]))
        for w in windows
    )


def _with_heads_side_by_side(window: Window) -> Window:
    *outer, heads, width = window.frame
    offsets: tuple[Index, ...] = (*window.offsets[:-2], window.offsets[-2] * width)
    dims = tuple(dim._replace(axis=min(dim.axis, len(outer))) for dim in window.dims)
    return Window(window.buffer, (*outer, heads * width), offsets, dims)


def operands_for_copies(grid: Grid) -> dict[Window, TpuOperand]:
    """Scalars are prefetched to SMEM, and Pallas pipelines what it can. The rest stays in HBM."""
    operands: dict[Window, TpuOperand] = {}
    for buffer, moves in _moves(grid).items():
        windows = [move.window for move in moves]
        is_operand = buffer in grid.operands
        if not is_operand and all(map(spans_buffer, windows)):
            continue
        scalar = [w for w in windows if is_operand and is_scalar_load(grid, w, MOST_PREFETCHED)]
        operands |= dict.fromkeys(scalar, KernelOperand(buffer, (buffer.size,)))
        frames = dict.fromkeys(window.frame for window in windows if window not in scalar)
        if len(frames) > 1 and (buffer in grid.program.outputs or not is_operand):
            raise Unsupported(f"`{buffer.name}` is written, and seen in several shapes")
        for frame in frames:
            alike = [w for w in windows if w.frame == frame and w not in scalar]
            operand = _pipelined(grid, alike) if is_operand else None
            operands |= dict.fromkeys(alike, operand or Resident.of(alike, is_operand))
    return operands


def _pipelined(grid: Grid, windows: list[Window]) -> KernelOperand | None:
    try:
        operand = in_blocks(grid, windows)
    except Unsupported:
        return None
    most = max(MOST_IN_A_BLOCK, *(4 * math.prod(window.shape) for window in windows))
    return operand if padded(operand.block, operand.buffer.dtype) <= most else None
