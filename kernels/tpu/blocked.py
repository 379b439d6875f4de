"""The TPU form of a grid: Pallas pipelines each step's blocks between HBM and VMEM."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ...tracing.ir.effects import writes
from ...tracing.ir.program import Compute, Program, accesses, values_read, walk
from ...tracing.ir.scalars import Value
from ...tracing.jaxprs.compat import output_type
from ..backend import Target
from ..devices import MIB
from ..grid.blocks import Blocks, Tiling
from ..grid.grid import Grid
from ..grid.search import first_that_builds, grids_of, traced
from ..report import Launch, Placement, Shape, Unsupported
from .body import BlockBody, FlatBody, is_flat
from .dialect import FlatDialect, TpuDialect, retyped, stored_type
from .operands import (
    MERGED,
    KernelOperand,
    block_units,
    legalised,
    operands_of,
    padded,
    resized,
    with_matrix_frames,
)
from .slabs import Slabs, slabs_for

# The compiler grants this much VMEM unless it is asked for more.
VMEM_GRANTED = 16 * MIB
# A step costs a fraction of a microsecond, which blocks of this many elements hide.
FAST_ELEMENTS = 128 * 1024
# Mosaic unrolls an operation over its registers, so compile time grows with the block.
MOST_ELEMENTS = 1024 * 1024
MATMUL_DEPTH = 512

_WORDS = {
    "legal": MERGED,
    "fast": f"tiles merged to {FAST_ELEMENTS} elements, to hide the cost of a step",
    "fit": "cut to fit VMEM",
}


class TpuBlocks:
    name = TpuDialect.name

    def unavailable(self, target: Target) -> None:
        return None

    def launch(self, program: Program, target: Target) -> Launch:
        grids = grids_of(program, target, grids_of_tiling)
        return first_that_builds(grids, lambda grid: traced(launch(grid, target), program))


def vmem_limit(target: Target) -> int:
    """What a kernel may ask for. XLA keeps its own arrays in the other half."""
    return max(target.accelerator.fast_bytes // 2 - 2 * MIB, VMEM_GRANTED - 2 * MIB)


def vmem_budget(target: Target) -> int:
    """What a kernel may plan to use, since its needs are only estimated."""
    return vmem_limit(target) * 20 // 31


def grids_of_tiling(tiling: Tiling, target: Target) -> Iterator[Grid]:
    units = dict.fromkeys(tiling.sizes, 1)
    for move in accesses(tiling.program.body):
        window = move.window
        for dim, label in zip(window.dims, tiling.labels_of(move), strict=True):
            # A vector beside matrices is passed as a one-row matrix.
            frame = (1,) * (len(tiling.main) > 1) + window.frame
            unit = block_units(frame, window.buffer.dtype)[dim.axis - len(window.frame)]
            units[label] = max(units[label], unit)

    def legal(label: int, size: int) -> int:
        return min(math.lcm(size, units[label]), tiling.sizes[label])

    def fits(most: int, blocks: Blocks) -> bool:
        shapes = [tiling.shape(labels, blocks) for labels in tiling.labels.values()]
        smallest = all(blocks[label] == legal(label, 1) for label in tiling.cuttable)
        return max(map(padded, shapes)) <= (MOST_ELEMENTS if smallest else most)

    # Many operands can overflow VMEM at a size that suits a few, so smaller blocks follow.
    for most, side in ((MOST_ELEMENTS // 2, 256), (2**16, 128), (2**13, 128), (0, 128)):
        test = functools.partial(fits, most)
        blocks, changes = tiling.choose(legal, FAST_ELEMENTS, test, (side, MATMUL_DEPTH))
        yield tiling.cut(blocks, tiling.reason(changes, _WORDS))


def launch(grid: Grid, target: Target) -> Launch:
    grid, interpret = legalised(with_matrix_frames(grid)), target.interpret
    program = grid.program
    by_window = operands_of(grid)
    operands = list(dict.fromkeys(by_window.values()))
    outputs = [by_window[grid.windows(buffer)[0]] for buffer in program.outputs]
    slabs = slabs_for(grid, operands, target)
    filled = [o for o in outputs if o.is_overwritten and grid.fills(o.buffer)]
    # Any other output keeps its own memory by an alias.
    fresh = [o for o in filled if o.buffer not in program.parameters or o in slabs.axes]
    inputs = [operand for operand in operands if operand not in fresh]
    flat = is_flat(program, by_window)
    needed = vmem_bytes(program, [*(o for o in inputs if not o.is_overwritten), *outputs], flat)
    if needed > vmem_budget(target):
        raise Unsupported(f"a step would need about {needed // MIB} MiB of VMEM")

    body_type, dialect_type = (FlatBody, FlatDialect) if flat else (BlockBody, TpuDialect)

    def kernel(*refs: Any) -> None:
        given = dict(zip(inputs, refs, strict=False))
        current = given | dict(zip(outputs, refs[-len(outputs) :], strict=True))
        for operand in outputs:
            # An output block starts undefined, even where it aliases an input.
            if not operand.is_overwritten:
                current[operand][...] = given[operand][...]
        steps = [pl.program_id(k) for k in range(len(grid.indices))]
        if slabs.axes:
            steps[slabs.along] += refs[len(inputs)][0]
        body = body_type(program, dialect_type(interpret), by_window, current)
        body.run(zip(grid.indices, steps, strict=True))

    # An input that is only there to be aliased is not fetched.
    unfetched = pl.BlockSpec(memory_space=pl.ANY)
    in_specs = [unfetched if o.is_overwritten else o.spec(grid) for o in inputs]

    def call(
        shape: Shape,
        frames: Mapping[KernelOperand, Shape],
        arrays: Mapping[KernelOperand, Any],
        *first: Any,
    ) -> list[Any]:
        """The kernel on the whole grid, or on a slab of it that starts at the step `first`."""
        shapes = {o: o.with_room(frames[o], interpret) for o in outputs}
        arrays = {o: resized(x, shapes.get(o, x.shape)) for o, x in arrays.items()}
        results = pl.pallas_call(
            kernel,
            out_shape=[output_type(shapes[o], stored_type(o.buffer.dtype)) for o in outputs],
            grid=shape,
            in_specs=in_specs + [pl.BlockSpec(memory_space=pltpu.SMEM)] * len(first),
            out_specs=[operand.spec(grid) for operand in outputs],
            input_output_aliases={inputs.index(o): k for k, o in enumerate(outputs) if o in inputs},
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=[pltpu.PARALLEL] * len(shape),
                vmem_limit_bytes=vmem_limit(target) if needed > VMEM_GRANTED // 2 else None,
            ),
            interpret=interpret,
            name=grid.name,
        )(*(arrays[operand] for operand in inputs), *first)
        return [
            retyped(resized(result, frames[o]), o.buffer.dtype)
            for o, result in zip(outputs, results, strict=True)
        ]

    def run(*arrays: Any) -> tuple[Any, ...]:
        contents = grid.contents(arrays)
        whole = {o: o.given(contents(o.buffer)) for o in inputs if o not in slabs.axes}
        if slabs.axes:
            cut = {operand: contents(operand.buffer) for operand in slabs.axes}
            results = slabs.run(call, whole, cut, outputs)
        else:
            results = call(grid.shape or (1,), {o: o.frame for o in outputs}, whole)
        return tuple(x.reshape(b.shape) for b, x in zip(program.outputs, results, strict=True))

    places = [Placement(o.buffer, _space(o, slabs), o.block or None) for o in operands]
    block = grid.block or outputs[0].block
    return Launch(TpuDialect.name, run, grid.shape, block, grid.reason, tuple(places), "VMEM")


def _space(operand: KernelOperand, slabs: Slabs) -> str:
    how = "a slab at a time" if operand in slabs.axes else "whole"
    copy = f" (copied {operand.repacking}, {how})" if operand.repacking else ""
    return "SMEM" if operand.in_smem else f"HBM{copy}, through VMEM"


def vmem_bytes(program: Program, operands: list[KernelOperand], flat: bool) -> int:
    """Two copies of each block, the arrays that are alive at once, and room to compute."""
    blocks = sum(2 * padded(o.block, o.buffer.dtype) * o.buffer.dtype.itemsize for o in operands)
    statements = list(walk(program.body))
    last_use = {value: k for k, s in enumerate(statements) for value in values_read(s)}
    alive: dict[Value, int] = {}
    peak = largest = 0
    for k, statement in enumerate(statements):
        alive |= {value: padded(value.shape) for value in statement.defines}
        peak, largest = max(peak, sum(alive.values())), max(largest, *alive.values(), 0)
        alive = {value: size for value, size in alive.items() if last_use.get(value, 0) > k}
        if isinstance(statement, Compute):
            inner: list[Any] = [v.aval for eqn in statement.jaxpr.eqns for v in eqn.outvars]
            largest = max(largest, *(padded(aval.shape) for aval in inner), 0)
    if largest > MOST_ELEMENTS:
        raise Unsupported(f"a step would compute on {largest} elements at once")
    scratch = set(writes(program.body)) - set(program.outputs)
    values = peak + 4 * largest + sum(padded(buffer.shape) for buffer in scratch)
    # Widening a vector of narrow elements may leave it in one row of each register.
    is_sparse = not flat and any(
        len(o.block) == 1 and o.buffer.dtype.itemsize < 4 for o in operands
    )
    return blocks + 4 * values * (8 if is_sparse else 1)
