"""The blocks in which a TPU kernel gets each of its buffers."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ...tracing.analysis.overlap import is_box
from ...tracing.ir import scalars
from ...tracing.ir.program import Buffer, Load, Store, Window
from ...tracing.ir.rewriting import rewritten
from ...tracing.ir.scalars import Index, IndexExpr, Value
from ...tracing.ir.shapes import round_up, without_units
from ..backend import Interpret
from ..grid.grid import Grid, Span
from ..grid.registers import BOOL, I32, register_dtype
from ..report import Shape, Unsupported
from .dialect import LANES, stored_type, sublanes, to_stored

SMEM_ELEMENTS = 4096
MERGED = "tiles merged to whole (8, 128) registers"


def block_units(frame: Shape, dtype: np.dtype) -> Shape:
    """What a block's size must be a multiple of, unless it spans the array."""
    if len(frame) == 1:
        return (8 * LANES,)
    return (*[1] * len(frame), sublanes(dtype), LANES)[2:]


def padded(shape: Shape, dtype: Any = np.float32) -> int:
    """The elements of the registers that hold an array."""
    *outer, rows, columns = 1, 1, *shape
    rows = round_up(rows, sublanes(np.dtype(dtype))) if len(shape) > 1 else 1
    return math.prod(outer) * rows * round_up(columns, LANES)


@dataclass(frozen=True, eq=False)
class KernelOperand:
    """A buffer as the kernel gets it: in blocks in VMEM, or whole in SMEM."""

    buffer: Buffer
    frame: Shape
    block: Shape = ()
    index: tuple[Index, ...] = ()
    is_overwritten: bool = False

    @property
    def in_smem(self) -> bool:
        return not self.block

    @property
    def repacking(self) -> str:
        """Why XLA must copy the array before Mosaic takes it; empty if it need not."""
        shape, dtype = self.buffer.shape, self.buffer.dtype
        if self.in_smem:
            return ""
        if stored_type(dtype) != dtype:
            return f"as {stored_type(dtype).name}"
        if order_in_hbm(shape, dtype) != tuple(range(len(shape))):
            return "to row-major order"
        is_kept = without_units(shape) == without_units(self.frame) and len(shape) > 1
        return "" if is_kept or shape == self.frame else f"to the shape {self.frame}"

    def given(self, array: Any) -> Any:
        if self.in_smem:
            return array.reshape(-1).astype(
                I32 if array.dtype == BOOL else register_dtype(array.dtype)
            )
        return to_stored(array.reshape(self.frame))

    def with_room(self, frame: Shape, interpret: Interpret) -> Shape:
        """An output's shape. Interpreters mishandle a ragged block of one that is aliased."""
        return tuple(map(round_up, frame, self.block)) if interpret else frame

    def spec(self, grid: Grid) -> pl.BlockSpec:
        if self.in_smem:
            return pl.BlockSpec(memory_space=pltpu.SMEM)
        return pl.BlockSpec(self.block, grid.index_map(self.index), memory_space=pltpu.VMEM)


def resized(array: Any, shape: Shape) -> Any:
    """The array, padded or cut at its ends."""
    ends = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]
    return array if array.shape == shape else lax.pad(array, array.dtype.type(0), ends)


def order_in_hbm(shape: Shape, dtype: np.dtype) -> Shape:
    """An argument's axes, major first. XLA puts last the two that need least padding."""
    axes = range(len(shape))

    def size(last: Shape) -> int:
        columns, rows = (shape[axis] for axis in last)
        tall = round_up(rows, 8) if rows > 4 else max(pl.next_power_of_2(rows), 4 // dtype.itemsize)
        return math.prod(shape) // (rows * columns) * tall * round_up(columns, LANES)

    last = min(itertools.permutations(reversed(axes), 2), key=size, default=())
    return (*(axis for axis in axes if axis not in last), *reversed(last))


def is_scalar_load(grid: Grid, window: Window, most: int = SMEM_ELEMENTS) -> bool:
    buffer = window.buffer
    is_small = math.prod(window.shape) == 1 and buffer.size <= most
    return is_small and buffer not in grid.program.outputs and not window.indices


def require_box(move: Load | Store) -> None:
    if not is_box(move.window):
        how = "by an index tensor" if move.window.indices else "with gaps or out of order"
        raise Unsupported(f"`{move.window.buffer.name}` is accessed {how}", move.site)


def as_matrix(window: Window) -> Window:
    missing = max(2 - len(window.frame), 0)
    dims = tuple(dim._replace(axis=dim.axis + missing) for dim in window.dims)
    frame, offsets = (1,) * missing + window.frame, (0,) * missing + window.offsets
    return Window(window.buffer, frame, offsets, dims)


def with_matrix_frames(grid: Grid) -> Grid:
    """Scalars and vectors as one-row matrices, unless a vector moves in whole blocks."""

    def is_blockwise(buffer: Buffer) -> bool:
        windows = grid.windows(buffer)
        if len({(w.frame, w.offsets, w.shape) for w in windows}) > 1 or not windows[0].frame:
            return False
        (span,), window = grid.spans(windows), windows[0]
        if span is None or span.size % (8 * LANES):
            return window.is_whole
        return window.offsets[0] == span.number * span.size and window.span(0) == span.size

    def change(statement: Any) -> list[Any]:
        if not isinstance(statement, Load | Store) or statement.window.buffer not in grid.operands:
            return [statement]
        require_box(statement)
        if len(statement.window.frame) > 1 or is_blockwise(statement.window.buffer):
            return [statement]
        return [replace(statement, window=as_matrix(statement.window))]

    return replace(grid, program=replace(grid.program, body=rewritten(grid.program.body, change)))


def _groups(grid: Grid) -> list[list[Window]]:
    """The windows that share a block: all of a written buffer, and alike ones of the others."""
    groups: dict[Any, list[Window]] = {}
    for buffer in grid.operands:
        for window in grid.windows(buffer):
            if buffer in grid.program.outputs:
                groups.setdefault(buffer, []).append(window)
            elif not is_scalar_load(grid, window):
                groups.setdefault((buffer, window.frame, *grid.spans([window])), []).append(window)
    return list(groups.values())


def legalised(grid: Grid) -> Grid:
    """Merge the steps of loops whose blocks would not be whole registers."""
    factors: dict[Value, int] = {}
    for windows in _groups(grid):
        frame = windows[0].frame
        units = block_units(frame, windows[0].buffer.dtype)
        for span, unit, length in zip(grid.spans(windows), units, frame, strict=True):
            if (
                span
                and span.size % unit
                and span.size < length
                and isinstance(span.number, IndexExpr)
            ):
                for atom, weight in span.number.terms.items():
                    if isinstance(atom, Value):
                        factor = unit // math.gcd(unit, span.size * weight)
                        factors[atom] = math.lcm(factors.get(atom, 1), factor)
    if all(factor == 1 for factor in factors.values()):
        return grid
    merged = grid.merged(factors, grid.program.body[-1].site)
    return replace(merged, block=(), reason=f"{grid.reason}; {MERGED}")


def operands_of(grid: Grid) -> dict[Window, KernelOperand]:
    by_window: dict[Window, KernelOperand] = {}
    for windows in _groups(grid):
        by_window |= dict.fromkeys(windows, in_blocks(grid, windows))
    for buffer in grid.operands:
        rest = [window for window in grid.windows(buffer) if window not in by_window]
        by_window |= dict.fromkeys(rest, KernelOperand(buffer, (buffer.size,)))
    return by_window


def in_blocks(grid: Grid, windows: list[Window]) -> KernelOperand:
    buffer, frame = windows[0].buffer, windows[0].frame
    spans: list[Span | None] = []
    block = []
    for axis, (span, unit) in enumerate(
        zip(grid.spans(windows), block_units(frame, buffer.dtype), strict=True)
    ):
        length = frame[axis]
        lo, hi = scalars.bounds(span.number) if span else (0, 0)
        if span and not span.size % unit and lo >= 0 and hi * span.size < length:
            spans.append(span)
            block.append(span.size)
            continue
        places = {(window.offsets[axis], window.span(axis)) for window in windows}
        if not all(scalars.proves_le(0, at) for at, _ in places):
            raise Unsupported(f"a window may start before `{buffer.name}`")
        reach = max(scalars.bounds(at)[1] + extent for at, extent in places)
        spans.append(None)
        block.append(length if places == {(0, length)} else round_up(reach, unit))
    is_written = buffer in grid.program.outputs
    if is_written:
        grid.require_apart(buffer, spans)
    index = tuple(span.number if span else 0 for span in spans)
    return KernelOperand(
        buffer, frame, tuple(block), index, is_written and grid.overwrites(buffer, spans)
    )
