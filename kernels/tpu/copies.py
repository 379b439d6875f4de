"""The TPU form of a grid whose windows lie where its data says: pages, sequences and experts.

The integers are prefetched to SMEM. An array that has no blocks stays in HBM, and the kernel
copies the registers around each window, one trip ahead where it can. The steps run in order, so
they need not be independent.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ...tracing.ir import program as ir
from ...tracing.ir import scalars
from ...tracing.jaxprs.compat import output_type
from ..backend import Interpret, Target
from ..devices import MIB
from ..grid.grid import Grid
from ..grid.pipelining import CopyStart, CopyWait, Slots, with_async_copies
from ..grid.search import first_that_builds, grids_of, traced
from ..report import Launch, Placement, Shape, Unsupported
from .blocked import grids_of_tiling, vmem_budget, vmem_bytes, vmem_limit
from .body import AlignedSuperset, BlockBody
from .dialect import LANES, TpuDialect, aligned_slice, copy_now, read_wide, retyped, stored_type
from .gathers import with_row_loops
from .operands import KernelOperand, resized
from .regrouping import RegroupingDialect
from .residents import Resident, TpuOperand, operands_for_copies, with_frames

_IN_ORDER = "its steps run in order, and copy what has no block"


class TpuCopies:
    name = TpuDialect.name

    def unavailable(self, target: Target) -> None:
        return None

    def launch(self, program: ir.Program, target: Target) -> Launch:
        loops = sum(bool(statement.blocks) for statement in program.body)
        if loops > 1:
            raise Unsupported("each loop needs a kernel to itself")
        # XLA rearranges whole arrays better, but would start anew on each trip of a loop.
        dialect = (RegroupingDialect if loops else TpuDialect)(target.interpret)
        grids = grids_of(program, target, grids_of_tiling)
        return first_that_builds(grids, lambda g: traced(_launch(g, dialect, target), program))


def _launch(grid: Grid, dialect: TpuDialect, target: Target) -> Launch:
    grid = with_frames(replace(grid, program=with_row_loops(grid.program)))
    operands = operands_for_copies(grid)
    far = {w: x for w, x in operands.items() if isinstance(x, Resident) and x.in_hbm}
    loads = (
        s for s in ir.accesses(grid.program.body) if isinstance(s, ir.Load) and s.window in far
    )
    program = with_async_copies(grid.program, {load.result for load in loads}, pipelined=True)
    # A copy for the next iteration has a window of its own, on the same operand.
    alike = {(w.buffer, w.frame, w.shape): operand for w, operand in operands.items()}
    for window in (move.window for move in ir.accesses(program.body)):
        if operand := alike.get((window.buffer, window.frame, window.shape)):
            operands.setdefault(window, operand)
    places = list(dict.fromkeys(operands.values()))
    prefetched = [h for h in places if isinstance(h, KernelOperand) and h.in_smem]
    scratch = [h for h in places if isinstance(h, Resident) and not h.in_hbm]
    inputs = [operand for operand in places if operand not in (*prefetched, *scratch)]
    outputs = [operands[grid.windows(buffer)[0]] for buffer in program.outputs]
    # Each load has slots of its own. Stores wait for their copy, so alike ones share.
    copied: dict[Slots | ir.Window, tuple[int, ir.Window]] = {}
    for s in ir.walk(program.body):
        if isinstance(s, Slots):
            copied[s] = s.count, s.window
        elif isinstance(s, ir.Store) and s.window in far:
            copied[s.window] = 1, s.window
    types = [operand.stored_type(operand.lengths) for operand in scratch]
    for count, window in copied.values():
        shape, dtype = far[window].stored_type(far[window].superset_shape(window))
        types.append(((count, *shape), dtype))
    blocks = [operand for operand in (*inputs, *outputs) if isinstance(operand, KernelOperand)]
    needed = vmem_bytes(grid.program, blocks, flat=False)
    needed += sum(math.prod(shape) * (dtype.itemsize + 4) for shape, dtype in types)
    if needed > vmem_budget(target):
        raise Unsupported(f"a step would need about {needed // MIB} MiB of VMEM")

    def kernel(*refs: Any) -> None:
        remaining = iter(refs)
        given, made, own, stages, semaphores = (
            dict(zip(keys, remaining, strict=False))
            for keys in ((*prefetched, *inputs), outputs, scratch, copied, copied)
        )
        for operand in outputs:
            if isinstance(operand, KernelOperand) and not operand.is_overwritten:
                made[operand][...] = given[operand][...]
        body = _CopyingBody(program, dialect, operands, given | made | own, stages, semaphores)
        body.run((index, pl.program_id(k)) for k, index in enumerate(grid.indices))

    def spec(operand: TpuOperand) -> pl.BlockSpec:
        if isinstance(operand, Resident):
            return pl.BlockSpec(memory_space=pltpu.HBM)
        return operand.spec(grid)

    steps = grid.shape or (1,)
    shapes = {operand: _shape(operand, target.interpret) for operand in outputs}
    call = pl.pallas_call(
        kernel,
        out_shape=[output_type(shapes[o], stored_type(o.buffer.dtype)) for o in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(prefetched),
            grid=steps,
            in_specs=list(map(spec, inputs)),
            out_specs=list(map(spec, outputs)),
            scratch_shapes=[
                *(pltpu.VMEM(*kind) for kind in types),
                *(pltpu.SemaphoreType.DMA((count,)) for count, _ in copied.values()),
            ],
        ),
        input_output_aliases={len(prefetched) + inputs.index(o): k for k, o in enumerate(outputs)},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=[pltpu.ARBITRARY] * len(steps), vmem_limit_bytes=vmem_limit(target)
        ),
        interpret=target.interpret,
        name=grid.name,
    )

    def run(*arrays: Any) -> tuple[Any, ...]:
        contents = grid.contents(arrays)
        given = {o: o.given(contents(o.buffer)) for o in (*prefetched, *inputs)}
        results = call(*(resized(x, shapes.get(o, x.shape)) for o, x in given.items()))
        return tuple(
            _returned(o, resized(x, _shape(o))) for o, x in zip(outputs, results, strict=True)
        )

    block = grid.block or grid.windows(program.outputs[0])[0].shape
    reason = f"{grid.reason}; {_IN_ORDER}"
    placements = tuple(map(_placement, places))
    return Launch(TpuDialect.name, run, grid.shape, block, reason, placements, "VMEM")


def _shape(operand: TpuOperand, interpret: Interpret = False) -> Shape:
    if isinstance(operand, Resident):
        return operand.stored(operand.lengths)
    return operand.with_room(operand.frame, interpret)


def _returned(operand: TpuOperand, array: Any) -> Any:
    buffer = operand.buffer
    array = (
        operand.returned(array) if isinstance(operand, Resident) else retyped(array, buffer.dtype)
    )
    return array.reshape(buffer.shape)


def _placement(operand: TpuOperand) -> Placement:
    copy = f" (copied {operand.repacking}, whole)" if operand.repacking else ""
    if isinstance(operand, Resident):
        return Placement(
            operand.buffer, f"HBM{copy}, by the kernel's copies" if operand.in_hbm else "VMEM"
        )
    space = "SMEM, prefetched" if operand.in_smem else f"HBM{copy}, through VMEM"
    return Placement(operand.buffer, space, operand.block or None)


class _CopyingBody(BlockBody):
    def __init__(
        self,
        program: ir.Program,
        dialect: TpuDialect,
        operands: Mapping[ir.Window, TpuOperand],
        refs: dict[Any, Any],
        stages: Mapping[Any, Any],
        semaphores: Mapping[Any, Any],
    ) -> None:
        blocks = {w: x for w, x in operands.items() if isinstance(x, KernelOperand)}
        super().__init__(program, dialect, blocks, refs)
        self.residents = {w: x for w, x in operands.items() if isinstance(x, Resident)}
        self.on_chip = {h.buffer: refs[h] for h in self.residents.values() if not h.in_hbm}
        self.scratch = self.on_chip.keys()
        self.resident_refs, self.stages, self.semaphores = refs, stages, semaphores

    def clear(self, buffer: ir.Buffer) -> None:
        ref = self.on_chip[buffer]
        ref[...] = jnp.zeros(ref.shape, np.int32).astype(ref.dtype)

    def statement(self, statement: ir.Statement, live: frozenset[ir.Buffer]) -> None:
        if isinstance(statement, CopyStart | CopyWait):
            window, slots, slot = statement.window, statement.slots, self.number(statement.slot)
            # A copy for the next trip has other offsets, but must have the same shape.
            superset, stage = self._around(window, slots.window), self.stages[slots].at[slot]
            there = self.resident_refs[self.residents[slots.window]].at[superset.slices]
            copy = pltpu.make_async_copy(there, stage, self.semaphores[slots].at[slot])
            if isinstance(statement, CopyStart):
                copy.start()
            else:
                copy.wait()
                lanes = read_wide(stage).reshape(superset.shape)
                self.values[statement.result] = self.cut_out(window, superset, lanes)
        elif not isinstance(statement, Slots):
            super().statement(statement, live)

    def _around(self, window: ir.Window, like: ir.Window) -> AlignedSuperset:
        operand = self.residents[like]
        shape, slices, shifts = operand.superset_shape(like), [], []
        for at, size, unit, length in zip(
            window.offsets, shape, operand.units, operand.lengths, strict=True
        ):
            start = scalars.clamp(at - at % unit, 0, length - size)
            shifts.append(scalars.clamp(at - start, -size, size))
            lanes = LANES if operand.is_flat and unit > 1 else 1
            slices.append(aligned_slice(self.number(start // lanes), size // lanes, unit // lanes))
        return AlignedSuperset(
            (slices[1], slice(None)) if operand.is_flat else tuple(slices), shape, shifts
        )

    def read(self, window: ir.Window) -> Any:
        if window not in self.residents:
            return super().read(window)
        superset = self._around(window, window)
        return self.cut_out(window, superset, self._lanes(window, superset))

    def _lanes(self, window: ir.Window, superset: AlignedSuperset) -> Any:
        """What a superset holds now. In HBM, only a store asks."""
        operand = self.residents[window]
        there = here = self.resident_refs[operand].at[superset.slices]
        if operand.in_hbm:
            here = self.stages[window].at[0]
            copy_now(there, here, self.semaphores[window].at[0])
        return read_wide(here).reshape(superset.shape)

    def write(self, window: ir.Window, lanes: Any, mask: Any) -> None:
        if (operand := self.residents.get(window)) is None:
            super().write(window, lanes, mask)
            return
        superset = self._around(window, window)
        lanes, chosen = self.placed(window, superset, lanes, mask)
        if chosen is not None:
            lanes = jnp.where(chosen, lanes, self._lanes(window, superset))
        there = self.resident_refs[operand].at[superset.slices]
        here = self.stages[window].at[0] if operand.in_hbm else there
        here[...] = lanes.reshape(here.shape).astype(here.dtype)
        if operand.in_hbm:
            copy_now(here, there, self.semaphores[window].at[0])
