"""Element-wise work as a plain Pallas kernel, whose pipeline moves blocks through shared memory.

Nothing here is inlined, so JAX's own GPU interpreter can run it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import JaxprEqn

from ....tracing.ir import program as ir
from ....tracing.jaxprs.compat import gpu_interpreter, output_type
from ....tracing.jaxprs.dtypes import is_float
from ....tracing.jaxprs.kinds import ELEMENTWISE, RESHAPES
from ....tracing.replay.exact import BARRIERS
from ...backend import Target
from ...grid import arithmetic
from ...grid.blocks import Blocks, Tiling
from ...grid.body import PallasBody, widened
from ...grid.dialect import FLOAT, Dialect, native, types_of
from ...grid.grid import Grid
from ...grid.search import traced
from ...report import Launch, Placement, Shape, Unsupported
from .. import common as gpu
from .block import WIDEST_ACCESS
from .dialect import MosaicDialect
from .ptx import WARPGROUP

# The copy engine takes blocks of up to five axes and 256 elements along each, from Hopper on.
_HOPPER, _MOST_AXES, _LONGEST_SIDE = (9, 0), 5, 256
_LINE_BYTES = 128  # A shorter row of a block would use only part of each cache line.
_RESIDENT = 4  # This many blocks of threads should fit on one multiprocessor.
_FORM = "form", "Pallas's pipeline, since the work is element-wise and its blocks are whole"
_WORDS = gpu.WORDS | {
    "legal": f"sizes made powers of two that divide the array, and at most {_LONGEST_SIDE}",
    "fit": "cut to fit shared memory",
}


def _logistic(x: Any) -> Any:
    return arithmetic.quotient(jnp.ones_like(x), 1 + lax.exp(-x))


class PlainDialect(Dialect):
    """Every tile is held in the shape of the block, and every single element as a scalar."""

    name = "Pallas's own lowering"
    floats = FLOAT | native("erf") | {"logistic": _logistic}

    def __init__(self, block: Shape, interpret: bool) -> None:
        super().__init__(interpret)
        self.block = block

    def held(self, shape: Shape) -> Shape:
        return self.block if math.prod(shape) > 1 else ()

    def iota(self, shape: Shape, axis: int) -> Any:
        raise self.refuse("masks")

    def lacks(self, name: str) -> bool:
        return False

    def _apply(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name, types = eqn.primitive.name, types_of(eqn)
        if name == "round" or name not in (*ELEMENTWISE, *RESHAPES, *BARRIERS, "broadcast_in_dim"):
            raise self.refuse(f"element-wise {name}")
        if is_float(types[-1].dtype) and (name == "div" or eqn.params.get("y", 0) < 0):
            raise self.refuse("division that is rounded correctly")
        return super()._apply(eqn, args)


class PipelineBody(PallasBody):
    """A buffer that is updated in place has one block to read, and another to write."""

    def __init__(
        self,
        program: ir.Program,
        dialect: Dialect,
        sources: Mapping[ir.Buffer, Any],
        targets: Mapping[ir.Buffer, Any],
    ) -> None:
        super().__init__(program, dialect, (*sources, *targets))
        self.sources, self.targets = sources, targets
        self.stored: dict[ir.Buffer, Any] = {}

    def read(self, window: ir.Window) -> Any:
        buffer = window.buffer
        if buffer in self.stored:
            return self.stored[buffer]
        if buffer.size == 1:
            return widened(self.sources[buffer][0])
        lanes = self.sources[buffer][...]
        if self.dialect.interpret:
            return widened(lanes)
        # Left alone, blocks of different dtypes would be spread over the threads differently.
        widest = max(b.dtype.itemsize for b in (*self.sources, *self.targets) if b.size > 1)
        run = min(WIDEST_ACCESS // widest, lanes.size // WARPGROUP)
        return widened(plgpu.layout_cast(lanes, plgpu.Layout.WG_STRIDED(lanes.shape, vec_size=run)))

    def write(self, window: ir.Window, lanes: Any, mask: Any) -> None:
        if mask is not None:
            lanes = jnp.where(mask, lanes, self.read(window))
        self.stored[window.buffer] = lanes
        self.targets[window.buffer][...] = lanes.astype(window.buffer.dtype)


def _require_whole_arrays(program: ir.Program) -> Shape:
    """The one shape of all that is read or written, but for single elements that are read."""
    if program.has_control_flow:
        raise Unsupported("the stage has a loop or a branch")
    shapes = set()
    for window in (move.window for move in ir.accesses(program.body)):
        buffer = window.buffer
        is_whole = window.is_whole and (window.frame == window.shape or buffer.size == 1)
        if not is_whole or buffer not in (*program.parameters, *program.outputs):
            raise Unsupported("an array is accessed in part")
        if not is_float(buffer.dtype) and buffer.dtype != np.int32:
            raise Unsupported(f"an array is of {buffer.dtype.name}")
        shapes |= {window.shape} if buffer.size > 1 or buffer in program.outputs else set()
    tiles = {v.shape for s in program.body for v in s.defines if math.prod(v.shape) > 1}
    if len(shapes | tiles) > 1:
        raise Unsupported("its tensors differ in shape")
    return shapes.pop()


def _cut(program: ir.Program, target: Target) -> Grid:
    shape, tiling = _require_whole_arrays(program), Tiling(program)
    long = [label for label in tiling.main if tiling.sizes[label] > 1]
    if not long or long != tiling.cuttable or tiling.has_matmul or len(shape) > _MOST_AXES:
        raise Unsupported("the work is not element-wise along up to five axes")
    arrays = [b for b in (*program.parameters, *program.outputs) if b.size > 1]
    line = _LINE_BYTES // min(buffer.dtype.itemsize for buffer in arrays)
    longest = _LONGEST_SIDE * (WARPGROUP if len(shape) == 1 else 1)
    each = _RESIDENT * sum(buffer.dtype.itemsize for buffer in arrays)
    most = min(gpu.LARGE_ELEMENTS, target.accelerator.fast_bytes // each)

    def legal(label: int, size: int) -> int:
        size = pl.next_power_of_2(max(size, line if label == long[-1] else 1))
        return math.gcd(size, tiling.sizes[label], longest)

    def fits(blocks: Blocks) -> bool:
        return tiling.largest(blocks) <= most

    blocks, changes = tiling.choose(legal, gpu.FAST_ELEMENTS, fits, (0, 0))
    grid = tiling.cut(blocks, tiling.reason(changes, _WORDS))
    least = max(min(gpu.FAST_ELEMENTS // 2, math.prod(shape)), WARPGROUP)
    if grid.block[-1] < line or math.prod(grid.block) < least:
        raise Unsupported(f"no block of a useful size divides the shape {shape}")
    return grid


def launch(program: ir.Program, target: Target) -> Launch:
    if target.accelerator.capability < _HOPPER:
        raise Unsupported("its copies need compute capability 9.0")
    grid = _cut(program, target)
    windows, outputs, steps = gpu.largest_windows(grid), program.outputs, math.prod(grid.shape)
    singles = [b for b in windows if b.size == 1]
    tiled = [b for b in windows if b.size > 1]
    spans = grid.spans([windows[outputs[0]]])
    numbers = [span.number if span else 0 for span in spans]
    frame, block = windows[outputs[0]].frame, grid.block
    if len(frame) == 1:  # As rows, since a side of a block is short.
        frame, block, numbers = (
            (frame[0] // WARPGROUP, WARPGROUP),
            (block[0] // WARPGROUP, WARPGROUP),
            [*numbers, 0],
        )
    fetched = [b for b in tiled if b not in outputs or not grid.overwrites(b, spans)]
    fresh = [b for b in outputs if b not in program.parameters and b not in fetched]
    read = [b for b in windows if b not in outputs]

    def run(*arrays: Any) -> tuple[Any, ...]:
        contents = grid.contents(arrays)
        given = {
            b: contents(b).reshape(frame if b.size > 1 else 1) for b in windows if b not in fresh
        }
        changed = {
            b: jax.new_ref(given[b], memory_space=plgpu.GMEM) for b in outputs if b not in fresh
        }

        def kernel(*refs: Any) -> None:
            in_hbm = dict(zip((*read, *fresh), refs, strict=True)) | changed
            indices = dict(gpu.unravel(grid, lax.axis_index("step")))
            here = grid.index_map(numbers)(*map(indices.get, grid.indices))

            def step(_: Any, *blocks: Any) -> None:
                sources = dict(zip(fetched, blocks, strict=False)) | {b: in_hbm[b] for b in singles}
                targets = dict(zip(outputs, blocks[len(fetched) :], strict=True))
                dialect = PlainDialect(block, bool(target.interpret))
                body = PipelineBody(grid.program, dialect, sources, targets)
                body.run(indices.items())

            # One trip: the blocks of threads on a multiprocessor overlap each other's copies.
            spec = plgpu.BlockSpec(block, lambda _: here)
            plgpu.emit_pipeline(
                step, grid=(1,), in_specs=[spec] * len(fetched), out_specs=[spec] * len(outputs)
            )(*(in_hbm[buffer] for buffer in (*fetched, *outputs)))

        made = pl.kernel(
            kernel,
            out_type=[output_type(frame, buffer.dtype) for buffer in fresh],
            mesh=plgpu.Mesh(grid=(steps,), grid_names=("step",), kernel_name=grid.name),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=target.interpret and gpu_interpreter(),
            name=grid.name,
        )(*(given[buffer] for buffer in read))
        results = dict(zip(fresh, made, strict=True)) | {
            b: jax.freeze(r) for b, r in changed.items()
        }
        return tuple(results[buffer].reshape(buffer.shape) for buffer in outputs)

    places = (
        *(
            Placement(buffer, "global memory, through shared memory", grid.block)
            for buffer in tiled
        ),
        *(Placement(buffer, "global memory") for buffer in singles),
    )
    where = grid.shape, grid.block, grid.reason, places
    return traced(Launch(MosaicDialect.name, run, *where, "registers", facts=(_FORM,)), program)
