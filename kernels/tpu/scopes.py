"""The TPU form of a Program that manages its own on-chip buffers, run as it was written.

Global buffers stay in HBM and are reached by copies, on-chip ones are VMEM, and scalars SMEM.
A flat buffer is held as rows of 128 lanes, and a window on it is cut out by rotating them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ...tracing.ir import scalars
from ...tracing.ir.effects import reads, writes
from ...tracing.ir.program import Buffer, Declare, Level, Program, Statement, Window, accesses
from ...tracing.ir.scalars import Index
from ...tracing.jaxprs.compat import output_type
from ...tracing.jaxprs.dtypes import width_for
from ...tracing.replay.replay import trace_program
from ..backend import Target
from ..grid.body import PallasBody, all_of
from ..grid.grid import Grid
from ..grid.registers import BOOL, I32, register_dtype
from ..grid.wide import Wide
from ..report import Launch, Placement, Shape, Unsupported
from .blocked import vmem_budget, vmem_limit
from .dialect import (
    LANES,
    FlatDialect,
    TpuDialect,
    aligned_slice,
    copy_now,
    decode,
    encode,
    read_wide,
    retyped,
    rolled,
    rows_for,
    stored_type,
    sublanes,
    to_stored,
)
from .operands import SMEM_ELEMENTS

_SPACES = {Level.GLOBAL: "HBM", Level.LOCAL: "VMEM", Level.SCALAR: "SMEM"}


def _space(buffer: Buffer) -> str:
    return _SPACES[buffer.scope.level] if buffer.shape else "SMEM"


def _type(buffer: Buffer) -> tuple[Shape, np.dtype]:
    if _space(buffer) != "SMEM":
        register_dtype(buffer.dtype)
        return (rows_for(buffer.size, sublanes(buffer.dtype)), LANES), stored_type(buffer.dtype)
    if buffer.dtype == np.int64:
        return (2 * buffer.size,), I32
    return (buffer.size,), I32 if buffer.dtype == BOOL else register_dtype(buffer.dtype)


def _copying(buffer: Buffer) -> str:
    """What XLA must do to an array in HBM before the kernel can have it, for `explain`."""
    shape, dtype = _type(buffer)
    if _space(buffer) != "HBM":
        return ""
    if dtype != buffer.dtype:
        return f" (copied as {dtype.name}, whole)"
    is_kept = math.prod(shape) == buffer.size and buffer.shape[1:] in ((), (LANES,))
    return "" if is_kept else " (copied to rows of 128, whole)"


def _given(buffer: Buffer, array: Any) -> Any:
    shape, dtype = _type(buffer)
    if buffer.dtype == np.int64:
        with width_for(np.int64):
            return lax.bitcast_convert_type(array, I32).reshape(shape)
    if _space(buffer) == "SMEM":
        return array.astype(dtype).reshape(shape)
    return jnp.pad(to_stored(array).reshape(-1), (0, math.prod(shape) - buffer.size)).reshape(shape)


def _returned(buffer: Buffer, array: Any) -> Any:
    if buffer.dtype == np.int64:
        with width_for(np.int64):
            return lax.bitcast_convert_type(array.reshape(*buffer.shape, 2), np.int64)
    if _space(buffer) == "SMEM":
        return array.astype(buffer.dtype).reshape(buffer.shape)
    return retyped(array.reshape(-1)[: buffer.size], buffer.dtype).reshape(buffer.shape)


class TpuScopes:
    name = TpuDialect.name

    def unavailable(self, target: Target) -> None:
        return None

    def launch(self, program: Program, target: Target) -> Launch:
        launch = _launch(program, target)
        trace_program(launch.run, program)  # Statements are refused as the body is traced.
        return launch


def _launch(program: Program, target: Target) -> Launch:
    grid, interpret = Grid(program), target.interpret
    used = dict.fromkeys((*grid.operands, *writes(program.body), *reads(program.body)))
    if not all(0 < buffer.size <= scalars.INT32_MAX for buffer in used):
        raise Unsupported("a buffer is empty, or has 2^31 elements or more")
    inputs = [b for b in used if b in grid.operands or _space(b) == "HBM"]
    outputs = [b for b in inputs if b in program.outputs or b in writes(program.body)]
    scratch = [buffer for buffer in used if buffer not in inputs]
    if any(_space(buffer) == "VMEM" for buffer in inputs):
        raise Unsupported("an on-chip buffer is an argument")
    staging_rows: dict[np.dtype, int] = {}  # Of the VMEM through which each dtype is copied.
    for window in (move.window for move in accesses(program.body)):
        if _space(window.buffer) == "HBM":
            dtype = stored_type(window.buffer.dtype)
            rows = rows_for(math.prod(window.shape), sublanes(dtype)) + 2 * sublanes(dtype)
            staging_rows[dtype] = max(staging_rows.get(dtype, 0), rows)
    on_chip = [_type(b) for b in used if _space(b) == "VMEM"]
    on_chip += [((rows, LANES), dtype) for dtype, rows in staging_rows.items()]
    if (
        sum(math.prod(shape) * dtype.itemsize for shape, dtype in on_chip)
        > vmem_budget(target) // 2
    ):
        raise Unsupported("the on-chip buffers do not fit VMEM")
    if sum(b.size for b in used if _space(b) == "SMEM") > SMEM_ELEMENTS:
        raise Unsupported("the scalars do not fit SMEM")

    def kernel(*refs: Any) -> None:
        remaining = iter(refs)
        given, made, own = (
            dict(zip(buffers, remaining, strict=False)) for buffers in (inputs, outputs, scratch)
        )
        stages = dict(zip(staging_rows, remaining, strict=False))
        body = _Scopes(program, FlatDialect(interpret), given | made | own, stages, next(remaining))
        for buffer in outputs:
            for k in range(made[buffer].shape[0] if _space(buffer) == "SMEM" else 0):
                made[buffer][k] = given[buffer][k]
        for buffer in scratch:
            body.clear(buffer)
        body.run(())

    def spec(buffer: Buffer) -> pl.BlockSpec:
        return pl.BlockSpec(memory_space=getattr(pltpu, _space(buffer)))

    call = pl.pallas_call(
        kernel,
        out_shape=[output_type(*_type(buffer)) for buffer in outputs],
        in_specs=list(map(spec, inputs)),
        out_specs=list(map(spec, outputs)),
        scratch_shapes=[
            *(getattr(pltpu, _space(buffer))(*_type(buffer)) for buffer in scratch),
            *(pltpu.VMEM((rows, LANES), dtype) for dtype, rows in staging_rows.items()),
            pltpu.SemaphoreType.DMA,
        ],
        input_output_aliases={
            inputs.index(b): k for k, b in enumerate(outputs) if _space(b) == "HBM"
        },
        compiler_params=pltpu.CompilerParams(vmem_limit_bytes=vmem_limit(target)),
        interpret=interpret,
        name=grid.name,
    )

    def run(*arrays: Any) -> tuple[Any, ...]:
        with width_for(*(buffer.dtype for buffer in inputs)):
            contents = grid.contents(arrays)
            operands = [_given(buffer, contents(buffer)) for buffer in inputs]
        with width_for():
            results = dict(zip(outputs, call(*operands), strict=True))
        return tuple(_returned(buffer, results[buffer]) for buffer in program.outputs)

    places = tuple(Placement(buffer, _space(buffer) + _copying(buffer)) for buffer in used)
    reason = "the kernel copies between its own buffers, so it runs in order as written"
    return Launch(TpuDialect.name, run, (), (), reason, places, "VMEM")


def _with_rows(x: Any, rows: int) -> Any:
    if rows <= x.shape[0]:
        return x[:rows]
    return jnp.concatenate([x, jnp.zeros((rows - x.shape[0], LANES), x.dtype)])


class _Scopes(PallasBody):
    stores_int64 = True

    def __init__(
        self,
        program: Program,
        dialect: TpuDialect,
        refs: dict[Buffer, Any],
        stages: dict[np.dtype, Any],
        semaphore: Any,
    ) -> None:
        super().__init__(program, dialect, refs)
        self.refs, self.stages, self.semaphore = refs, stages, semaphore

    def clear(self, buffer: Buffer) -> None:
        ref = self.refs[buffer]
        if _space(buffer) == "VMEM":
            ref[...] = jnp.zeros(ref.shape, ref.dtype)
            return

        @pl.loop(np.int32(0), np.int32(ref.shape[0]))
        def _(k: Any) -> None:
            ref[k] = ref.dtype.type(0)

    def statement(self, statement: Statement, live: frozenset[Buffer]) -> None:
        if not isinstance(statement, Declare):
            super().statement(statement, live)
        elif _space(statement.buffer) != "HBM":
            self.clear(statement.buffer)
        elif not self._is_still_zero(statement):
            super().statement(statement, live)

    def _is_still_zero(self, declare: Declare) -> bool:
        body, buffer = self.program.body, declare.buffer
        is_first = declare in body and buffer not in writes(body[: body.index(declare)])
        return is_first and buffer not in self.program.parameters

    def _run_of(self, window: Window) -> tuple[Index, int, Index]:
        """Where a dense window starts in its flat buffer, its length, and how much is valid."""
        if window.is_whole:
            return 0, window.buffer.size, window.buffer.size
        long = [dim for dim in window.dims if dim.size > 1]
        if window.indices or len(window.frame) > 1 or [dim.stride for dim in long] not in ([], [1]):
            raise Unsupported(f"`{window.buffer.name}` is accessed with gaps or out of order")
        valid: Index = long[0].valid if long else 1
        for dim in window.dims:
            valid = scalars.select(dim.valid, valid, 0) if dim.size == 1 else valid
        return window.offsets[0] if window.frame else 0, math.prod(window.shape), valid

    def _superset(self, buffer: Buffer, at: Index, size: int) -> tuple[Any, int, Index, Index]:
        """The whole registers around a run, their rows, and the run's row and lane in them."""
        total, unit = self.refs[buffer].shape[0], sublanes(buffer.dtype)
        row, lane = at // LANES, at % LANES
        reach = scalars.bounds(row % unit)[1] * LANES + scalars.bounds(lane)[1] + size
        rows = min(rows_for(reach, unit), total)
        start = scalars.clamp(row - row % unit, 0, total - rows)
        view = self.refs[buffer].at[aligned_slice(self.number(start), rows, unit)]
        return view, rows, scalars.clamp(row - start, -rows_for(size) - 1, rows), lane

    def _rotated(self, x: Any, rows: Index, lanes: Index) -> Any:
        """Element `k` moves to `k + rows * 128 + lanes`, around the end."""
        if lanes != 0:
            x = rolled(x, self.index(lanes), 1)
            has_wrapped = lax.broadcasted_iota(I32, x.shape, 1) < self.index(lanes)
            x = jnp.where(has_wrapped, pltpu.roll(x, 1, 0), x)
        rows %= x.shape[0]
        return x if rows == 0 else rolled(x, self.index(rows), 0)

    def _slots(self, buffer: Buffer, at: Index) -> Sequence[Any]:
        """Where a scalar's words are in SMEM, the high one first."""
        slot = scalars.clamp(at, 0, buffer.size - 1)
        return [
            self.number(k)
            for k in ((2 * slot + 1, 2 * slot) if buffer.dtype == np.int64 else (slot,))
        ]

    def read(self, window: Window) -> Any:
        buffer = window.buffer
        at, size, valid = self._run_of(window)
        if _space(buffer) == "SMEM":
            self._require_scalar(buffer, size)
            words = [self.refs[buffer][slot] for slot in self._slots(buffer, at)]
            inside = self.is_in_frame(window)
            words = [word if inside is None else self.zero_outside(inside, word) for word in words]
            if len(words) > 1:
                return Wide(*words)
            return words[0] != 0 if buffer.dtype == BOOL else words[0]
        view, rows, row, lane = self._superset(buffer, at, size)
        if _space(buffer) == "HBM":
            stage = self.stages[view.dtype].at[:rows]
            copy_now(view, stage, self.semaphore)
            view = stage
        lanes = _with_rows(read_wide(view), max(rows, rows_for(size)))
        lanes = self._rotated(
            lanes, -row if lane == 0 else -row - 1, 0 if lane == 0 else LANES - lane
        )
        lanes = lanes[: rows_for(size)] if size > 1 else lanes[0, 0]
        end = size if scalars.proves_le(at + valid, buffer.size) else buffer.size - at
        inside = self.within((size,), [-at], [end])
        return decode(lanes if inside is None else self.zero_outside(inside, lanes), buffer.dtype)

    def write(self, window: Window, lanes: Any, mask: Any) -> None:
        buffer = window.buffer
        at, size, valid = self._run_of(window)
        if _space(buffer) == "SMEM":
            self._require_scalar(buffer, size)
            ref = self.refs[buffer]
            chosen = all_of([mask, self.is_in_frame(window), self.within((1,), [0], [valid])])
            for slot, word in zip(self._slots(buffer, at), jax.tree.leaves(lanes), strict=True):
                word = word.astype(ref.dtype)
                ref[slot] = word if chosen is None else jnp.where(chosen, word, ref[slot])
            return
        view, rows, row, lane = self._superset(buffer, at, size)

        def placed(x: Any) -> Any:
            x = jnp.broadcast_to(x, (rows_for(size), LANES))
            return self._rotated(_with_rows(x, max(rows, rows_for(size))), row, lane)[:rows]

        first = row * LANES + lane
        last = first + scalars.clamp(scalars.minimum(valid, buffer.size - at), 0, size)
        chosen = self.within((rows * LANES,), [first], [last])
        chosen = all_of([chosen, None if mask is None else placed(encode(mask, BOOL)) != 0])
        lanes, target = placed(encode(lanes, buffer.dtype)), view
        if _space(buffer) == "HBM":
            target = self.stages[view.dtype].at[:rows]
            if chosen is not None:
                copy_now(view, target, self.semaphore)
        lanes = lanes if chosen is None else jnp.where(chosen, lanes, read_wide(target))
        target[...] = lanes.astype(target.dtype)
        if target is not view:
            copy_now(target, view, self.semaphore)

    def _require_scalar(self, buffer: Buffer, size: int) -> None:
        if size > 1:
            raise Unsupported(f"`{buffer.name}` holds scalars, and is used as a vector")
