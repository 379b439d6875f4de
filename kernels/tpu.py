"""The TPU form of a grid: Pallas pipelines each step's blocks between HBM and VMEM."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..tracing import scalars
from ..tracing.compat import output_type
from ..tracing.effects import writes
from ..tracing.evaluate import evaluate
from ..tracing.passes.pieces import hull, is_box
from ..tracing.program import Buffer, Compute, Load, Program, Store, Window, values_read, walk
from ..tracing.scalars import Expr, Index, Value
from .blocks import Blocks, Tiling
from .body import Body, all_of
from .carriers import BOOL, carrier
from .grid import Grid, Span, accesses, reaches_edge, rewritten
from .report import Launch, Placement, Shape, Unsupported
from .tpu_dialect import (
    LANES,
    TpuDialect,
    aligned_slice,
    decode,
    encode,
    read_wide,
    retyped,
    rolled,
    stored_type,
    sublanes,
    to_stored,
)

MIB = 2**20
# A v5e or v6e core has 128 MiB, of which the compiler grants 16 unless it is asked for more.
VMEM_GRANTED, VMEM_BUDGET, VMEM_LIMIT = 16 * MIB, 40 * MIB, 62 * MIB
SMEM_ELEMENTS = 4096
# A step costs a fraction of a microsecond, which blocks of this many elements hide.
FAST_ELEMENTS = 128 * 1024
# Mosaic unrolls an operation over its registers, so compile time grows with the block.
MOST_ELEMENTS = 1024 * 1024
MATMUL_DEPTH = 512

_WORDS = {
    "legal": "tiles merged to whole (8, 128) registers",
    "fast": f"tiles merged to {FAST_ELEMENTS} elements, to hide the cost of a step",
    "fit": "cut to fit VMEM",
}


def grids_of_tiling(tiling: Tiling) -> Iterator[Grid]:
    units = dict.fromkeys(tiling.sizes, 1)
    for move in accesses(tiling.program.body):
        window = move.window
        for dim, label in zip(window.dims, tiling.labels_of(move), strict=True):
            # A vector beside matrices is passed as a one-row matrix.
            frame = (1,) * (len(tiling.main) > 1) + window.frame
            unit = _units(frame, window.buffer.dtype)[dim.axis - len(window.frame)]
            units[label] = max(units[label], unit)

    def legal(label: int, size: int) -> int:
        return min(math.lcm(size, units[label]), tiling.sizes[label])

    def fits(most: int, blocks: Blocks) -> bool:
        shapes = [tiling.shape(labels, blocks) for labels in tiling.labels.values()]
        smallest = all(blocks[label] == legal(label, 1) for label in tiling.cuttable)
        return max(map(_padded, shapes)) <= (MOST_ELEMENTS if smallest else most)

    # Many operands can overflow VMEM at a size that suits a few, so smaller blocks follow.
    for most, side in ((MOST_ELEMENTS // 2, 256), (2**16, 128), (2**13, 128), (0, 128)):
        test = functools.partial(fits, most)
        blocks, changes = tiling.choose(legal, FAST_ELEMENTS, test, (side, MATMUL_DEPTH))
        yield tiling.cut(blocks, tiling.reason(changes, _WORDS))


def _units(frame: Shape, dtype: np.dtype) -> Shape:
    """What a block's size must be a multiple of, unless it spans the array."""
    if len(frame) == 1:
        return (8 * LANES,)
    return (*[1] * len(frame), sublanes(dtype), LANES)[2:]


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _padded(shape: Shape, dtype: Any = np.float32) -> int:
    """The elements of the registers that hold an array."""
    *outer, rows, columns = 1, 1, *shape
    rows = _round_up(rows, sublanes(np.dtype(dtype))) if len(shape) > 1 else 1
    return math.prod(outer) * rows * _round_up(columns, LANES)


@dataclass(frozen=True, eq=False)
class Operand:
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
    def space(self) -> str:
        is_copied = stored_type(self.buffer.dtype) != self.buffer.dtype
        copy = f" (copied as {stored_type(self.buffer.dtype).name})" * is_copied
        return "SMEM" if self.in_smem else f"HBM{copy}, through VMEM"

    def given(self, array: Any) -> Any:
        if self.in_smem:
            return array.reshape(-1).astype(
                np.int32 if array.dtype == BOOL else carrier(array.dtype)
            )
        return to_stored(array.reshape(self.frame))

    def spec(self, indices: tuple[Value, ...]) -> pl.BlockSpec:
        if self.in_smem:
            return pl.BlockSpec(memory_space=pltpu.SMEM)

        def index_map(*ids: Any) -> tuple[Any, ...]:
            lookup = dict(zip(indices, ids, strict=False)).__getitem__
            return tuple(evaluate(index, lookup) for index in self.index)

        return pl.BlockSpec(self.block, index_map, memory_space=pltpu.VMEM)


def launch(grid: Grid, interpret: Any) -> Launch:
    grid = _legalised(_with_matrix_frames(grid))
    program = grid.program
    by_window = _operands(grid)
    operands = list(dict.fromkeys(by_window.values()))
    outputs = [by_window[grid.windows(buffer)[0]] for buffer in program.outputs]
    fresh = [o for o in outputs if o.buffer not in program.parameters]
    fresh = [o for o in fresh if o.is_overwritten and grid.fills(o.buffer)]
    inputs = [operand for operand in operands if operand not in fresh]
    needed = _vmem_bytes(program, [*(o for o in inputs if not o.is_overwritten), *outputs])
    if needed > VMEM_BUDGET:
        raise Unsupported(f"a step would need about {needed // MIB} MiB of VMEM")

    def kernel(*refs: Any) -> None:
        given = dict(zip(inputs, refs, strict=False))
        current = given | dict(zip(outputs, refs[len(inputs) :], strict=True))
        for operand in outputs:
            # An output block starts undefined, even where it aliases an input.
            if not operand.is_overwritten:
                current[operand][...] = given[operand][...]
        body = _Blocks(program, TpuDialect(interpret), by_window, current)
        body.run((index, pl.program_id(k)) for k, index in enumerate(grid.indices))

    # An input that is only there to be aliased is not fetched. An interpreter must see its
    # blocks all the same, to pad the array for a ragged one.
    in_specs = [
        pl.BlockSpec(memory_space=pl.ANY)
        if o.is_overwritten and not interpret
        else o.spec(grid.indices)
        for o in inputs
    ]
    call = pl.pallas_call(
        kernel,
        out_shape=[output_type(o.frame, stored_type(o.buffer.dtype)) for o in outputs],
        grid=grid.shape or (1,),
        in_specs=in_specs,
        out_specs=[operand.spec(grid.indices) for operand in outputs],
        input_output_aliases={inputs.index(o): k for k, o in enumerate(outputs) if o in inputs},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=[pltpu.PARALLEL] * len(grid.shape or (1,)),
            vmem_limit_bytes=VMEM_LIMIT if needed > VMEM_GRANTED // 2 else None,
        ),
        interpret=interpret,
        name=grid.name,
    )

    def run(*arrays: Any) -> tuple[Any, ...]:
        contents = grid.contents(arrays)
        results = call(*(operand.given(contents(operand.buffer)) for operand in inputs))
        pairs = zip(program.outputs, results, strict=True)
        return tuple(retyped(result, b.dtype).reshape(b.shape) for b, result in pairs)

    places = [Placement(o.buffer, o.space, o.block or None) for o in operands]
    block = grid.block or outputs[0].block
    return Launch(TpuDialect.name, run, grid.shape, block, grid.reason, tuple(places), "VMEM")


def _is_scalar_load(grid: Grid, window: Window) -> bool:
    buffer = window.buffer
    is_small = math.prod(window.shape) == 1 and buffer.size <= SMEM_ELEMENTS
    return is_small and buffer not in grid.program.outputs and not window.indices


def _with_matrix_frames(grid: Grid) -> Grid:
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
        window = statement.window
        if not is_box(window):
            how = "by an index tensor" if window.indices else "with gaps or out of order"
            raise Unsupported(f"`{window.buffer.name}` is accessed {how}", statement.site)
        missing = 2 - len(window.frame)
        if missing <= 0 or is_blockwise(window.buffer):
            return [statement]
        dims = tuple(dim._replace(axis=dim.axis + missing) for dim in window.dims)
        frame, offsets = (1,) * missing + window.frame, (0,) * missing + window.offsets
        return [replace(statement, window=Window(window.buffer, frame, offsets, dims))]

    return replace(grid, program=replace(grid.program, body=rewritten(grid.program.body, change)))


def _groups(grid: Grid) -> list[list[Window]]:
    """The windows that share a block: all of a written buffer, and alike ones of the others."""
    groups: dict[Any, list[Window]] = {}
    for buffer in grid.operands:
        for window in grid.windows(buffer):
            if buffer in grid.program.outputs:
                groups.setdefault(buffer, []).append(window)
            elif not _is_scalar_load(grid, window):
                groups.setdefault((buffer, window.frame, *grid.spans([window])), []).append(window)
    return list(groups.values())


def _legalised(grid: Grid) -> Grid:
    """Merge the steps of loops whose blocks would not be whole registers."""
    factors: dict[Value, int] = {}
    for windows in _groups(grid):
        frame = windows[0].frame
        units = _units(frame, windows[0].buffer.dtype)
        for span, unit, length in zip(grid.spans(windows), units, frame, strict=True):
            if span and span.size % unit and span.size < length and isinstance(span.number, Expr):
                for atom, weight in span.number.terms.items():
                    if isinstance(atom, Value):
                        factor = unit // math.gcd(unit, span.size * weight)
                        factors[atom] = math.lcm(factors.get(atom, 1), factor)
    if all(factor == 1 for factor in factors.values()):
        return grid
    merged = grid.merged(factors, grid.program.body[-1].site)
    return replace(merged, block=(), reason=f"{grid.reason}; {_WORDS['legal']}")


def _operands(grid: Grid) -> dict[Window, Operand]:
    by_window: dict[Window, Operand] = {}
    for windows in _groups(grid):
        by_window |= dict.fromkeys(windows, _blocked(grid, windows))
    for buffer in grid.operands:
        rest = [window for window in grid.windows(buffer) if window not in by_window]
        by_window |= dict.fromkeys(rest, Operand(buffer, (buffer.size,)))
    return by_window


def _blocked(grid: Grid, windows: list[Window]) -> Operand:
    buffer, frame = windows[0].buffer, windows[0].frame
    spans: list[Span | None] = []
    block = []
    for axis, (span, unit) in enumerate(
        zip(grid.spans(windows), _units(frame, buffer.dtype), strict=True)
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
        block.append(length if places == {(0, length)} else _round_up(reach, unit))
    is_written = buffer in grid.program.outputs
    if is_written:
        grid.require_apart(buffer, spans)
    index = tuple(span.number if span else 0 for span in spans)
    return Operand(
        buffer, frame, tuple(block), index, is_written and grid.overwrites(buffer, spans)
    )


def _vmem_bytes(program: Program, operands: list[Operand]) -> int:
    """Two copies of each block, the arrays that are alive at once, and room to compute."""
    blocks = sum(2 * _padded(o.block, o.buffer.dtype) * o.buffer.dtype.itemsize for o in operands)
    statements = list(walk(program.body))
    last_use = {value: k for k, s in enumerate(statements) for value in values_read(s)}
    alive: dict[Value, int] = {}
    peak = largest = 0
    for k, statement in enumerate(statements):
        alive |= {value: _padded(value.shape) for value in statement.defines}
        peak, largest = max(peak, sum(alive.values())), max(largest, *alive.values(), 0)
        alive = {value: size for value, size in alive.items() if last_use.get(value, 0) > k}
        if isinstance(statement, Compute):
            inner: list[Any] = [v.aval for eqn in statement.jaxpr.eqns for v in eqn.outvars]
            largest = max(largest, *(_padded(aval.shape) for aval in inner), 0)
    if largest > MOST_ELEMENTS:
        raise Unsupported(f"a step would compute on {largest} elements at once")
    scratch = set(writes(program.body)) - set(program.outputs)
    return blocks + 4 * (peak + 4 * largest + sum(_padded(buffer.shape) for buffer in scratch))


class _Blocks(Body):
    """Reads and writes windows of the blocks in VMEM, by whole registers."""

    def __init__(
        self,
        program: Program,
        dialect: TpuDialect,
        operands: dict[Window, Operand],
        refs: dict[Operand, Any],
    ) -> None:
        super().__init__(program, dialect, (operand.buffer for operand in refs))
        self.operands, self.refs = operands, refs

    def _cover(self, window: Window) -> tuple[tuple[Any, ...], Shape, list[Index]]:
        """The aligned part of the block around a window, its shape, and the window's place."""
        operand = self.operands[window]
        units = _units(operand.frame, window.buffer.dtype)
        slices, shape, shifts = [], [], []
        for axis, (size, unit) in enumerate(zip(operand.block, units, strict=True)):
            at = window.offsets[axis] - operand.index[axis] * size
            start = at - at % unit
            cover = min(_round_up(window.span(axis) + scalars.bounds(at % unit)[1], unit), size)
            start = scalars.minimum(start, size - cover)
            slices.append(aligned_slice(self.number(start), cover, unit))
            shape.append(cover)
            shifts.append(at - start)
        return tuple(slices), tuple(shape), shifts

    def read(self, window: Window) -> Any:
        operand, dtype = self.operands[window], window.buffer.dtype
        _, extents, valid = hull(window)
        if operand.in_smem:
            flat: Index = 0
            for at, length in zip(window.offsets, window.frame, strict=True):
                flat = flat * length + scalars.clamp(at, 0, length - 1)
            lanes = self.refs[operand][self.index(flat)]
            lanes = self.dialect.spread(lanes != 0 if dtype == BOOL else lanes, window.shape)
            inside = self.is_in_frame(window)
            return lanes if inside is None else self.zero_outside(inside, lanes)
        slices, _, shifts = self._cover(window)
        lanes = read_wide(self.refs[operand], slices)
        for axis, (shift, extent) in enumerate(zip(shifts, extents, strict=True)):
            if not isinstance(shift, int):
                lanes, shift = rolled(lanes, self.index(lanes.shape[axis] - shift), axis), 0
            if extent != lanes.shape[axis]:
                lanes = lax.slice_in_dim(lanes, shift, shift + extent, axis=axis)
        edges = [
            extent if scalars.proves_le(at + count, length) else length - at
            for at, extent, count, length in zip(
                window.offsets, extents, valid, window.frame, strict=True
            )
        ]
        inside = self.within(extents, [0] * len(extents), edges)
        lanes = lanes if inside is None else self.zero_outside(inside, lanes)
        return decode(self.dialect.reshape(lanes, extents, window.shape), dtype)

    def write(self, window: Window, lanes: Any, mask: Any) -> None:
        ref = self.refs[self.operands[window]]
        _, extents, valid = hull(window)
        slices, shape, shifts = self._cover(window)

        def placed(x: Any) -> Any:
            x = self.dialect.reshape(x, window.shape, extents)
            for axis, shift in enumerate(shifts):
                before = shift if isinstance(shift, int) else 0
                sizes = before, shape[axis] - before - extents[axis]
                a, b = (
                    [jnp.zeros((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype)] if n else []
                    for n in sizes
                )
                x = lax.concatenate([*a, x, *b], axis) if a or b else x
                x = x if isinstance(shift, int) else rolled(x, self.index(shift), axis)
            return x

        # Lanes past the array's edge are never copied back, so they need no mask.
        ends = [
            shift + (extent if reaches_edge(at, count, extent, length) else count)
            for at, shift, extent, count, length in zip(
                window.offsets, shifts, extents, valid, window.frame, strict=True
            )
        ]
        chosen = None if mask is None else placed(encode(mask, BOOL)) != 0
        chosen = all_of([chosen, self.within(shape, shifts, ends)])
        lanes = placed(encode(lanes, window.buffer.dtype))
        if chosen is not None:
            lanes = jnp.where(chosen, lanes, read_wide(ref, slices))
        ref[slices] = lanes.astype(ref.dtype)
