"""The Mosaic GPU form: a warpgroup holds one row, or one run of elements, in its registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...tracing.analysis.overlap import is_box
from ...tracing.ir import scalars
from ...tracing.ir.program import Buffer, Program, Window
from ...tracing.jaxprs.compat import load_in_layout, output_type
from ..backend import Target
from ..grid import arithmetic
from ..grid.blocks import Tiling
from ..grid.body import PallasBody, widened
from ..grid.carriers import BOOL, I32
from ..grid.dialect import FLOAT, Dialect, native, without_units
from ..grid.grid import Grid
from ..grid.search import first_that_builds, grids_of, traced
from ..report import Launch, Shape, Unsupported
from . import common as gpu

THREADS = 128
# Each thread moves this many neighbouring elements with one instruction.
VECTOR = 4
FAST_ELEMENTS, LARGE_ELEMENTS, MOST_ELEMENTS = 2048, 4096, 16384


class MosaicGpu:
    name = "Mosaic GPU"

    def unavailable(self, target: Target) -> str | None:
        if target.accelerator.capability < (9, 0):
            return f"{self.name} needs an NVIDIA GPU of compute capability 9.0"
        return None

    def launch(self, program: Program, target: Target) -> Launch:
        grids = grids_of(program, target, grids_of_tiling)
        return first_that_builds(grids, lambda g: traced(launch(g, target.interpret), program))


def grids_of_tiling(tiling: Tiling, target: Target) -> Iterator[Grid]:
    tiling = tiling.flattened()
    blocks = {**tiling.sizes, **dict.fromkeys(tiling.cuttable, 1)}
    last = next((label for label in reversed(tiling.main) if tiling.sizes[label] > 1), None)
    reason = "one row for each warpgroup"
    if last in tiling.cuttable and tiling.largest(blocks) == 1:
        assert last is not None
        most = min(max(tiling.wanted.get(last, 0), FAST_ELEMENTS), LARGE_ELEMENTS)
        runs = [n for n in range(THREADS, most + 1, THREADS) if not tiling.sizes[last] % n]
        if not runs:
            raise Unsupported(f"{MosaicDialect.name} has no mask for a ragged edge")
        blocks[last] = max(runs, key=lambda n: (not n % (THREADS * VECTOR), n))
        reason = f"tiles merged or cut to one run of at most {most} elements for each warpgroup"
    yield tiling.cut(blocks, reason)


class MosaicDialect(Dialect):
    """An array is a scalar that every thread has, or a vector that the threads share."""

    name = "Mosaic GPU"
    floats = (
        FLOAT
        | native("erf")
        | {"div": functools.partial(arithmetic.quotient, has_fma=True), "sqrt": arithmetic.sqrt}
    )

    def held(self, shape: Shape) -> Shape:
        vector = without_units(shape)
        if len(vector) > 1 or any(n % THREADS or n > MOST_ELEMENTS for n in vector):
            raise self.refuse(f"layout for an array of shape {shape}")
        return vector

    def layout(self, size: int) -> Any:
        return plgpu.Layout.WG_STRIDED((size,), vec_size=math.gcd(VECTOR, size // THREADS))

    def iota(self, shape: Shape, axis: int) -> Any:
        if shape[axis] == 1:
            return self.spread(np.int32(0), shape)
        (size,) = self.held(shape)
        if self.interpret:
            return lax.iota(I32, size)
        return plgpu.broadcasted_iota(I32, (size,), 0, layout=self.layout(size))

    def lower_round(self, types: list[Any], x: Any, rounding_method: Any) -> Any:
        if rounding_method != lax.RoundingMethod.TO_NEAREST_EVEN:
            raise self.refuse("rounding away from zero")
        return lax.round(x, rounding_method)

    def reduce(self, kind: str, x: Any, shape: Shape, axis: int) -> Any:
        # A constant has no layout, and cannot be reduced, until it meets a vector that has.
        return getattr(jnp, kind)(jnp.where(self.iota(shape, axis) >= 0, x, x))

    def lower_dot_general(self, *_: Any, **__: Any) -> Any:
        raise self.refuse("matmul in this form")


def launch(grid: Grid, interpret: Any) -> Launch:
    program, largest = grid.program, gpu.largest_windows(grid)
    frames = dict.fromkeys((b, w.frame) for b in grid.operands for w in grid.windows(b))
    if len([buffer for buffer, _ in frames if buffer in program.outputs]) > len(program.outputs):
        raise Unsupported("a buffer is written, and seen in several shapes")
    if any(statement.blocks for statement in program.body):
        raise Unsupported(f"{MosaicDialect.name} has no loops or branches in this form")
    outputs = [next(key for key in frames if key[0] is buffer) for buffer in program.outputs]
    fresh = [key for key in outputs if key[0] not in program.parameters and grid.fills(key[0])]
    updated = [key for key in outputs if key not in fresh]
    inputs = [key for key in frames if key not in outputs]
    steps = math.prod(grid.shape)

    def step(at: Any, *refs: Any) -> None:
        by_frame = dict(zip(inputs + updated + fresh, refs, strict=True))
        _RowsBody(grid, MosaicDialect(interpret), by_frame).run(gpu.unravel(grid, at))

    def types(keys: list[tuple[Buffer, Shape]]) -> list[Any]:
        return [output_type(frame or (1,), buffer.dtype) for buffer, frame in keys]

    def on_device(read: list[Any], changed: list[Any]) -> list[Any]:
        refs = [jax.new_ref(array) for array in changed]
        made = pl.kernel(
            lambda *given: step(
                lax.axis_index("step"), *given[: len(read)], *refs, *given[len(read) :]
            ),
            out_type=types(fresh),
            mesh=plgpu.Mesh(grid=(steps,), grid_names=("step",)),
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            name=grid.name,
        )(*read)
        return [*map(jax.freeze, refs), *made]

    def interpreted(read: list[Any], changed: list[Any]) -> list[Any]:
        return pl.pallas_call(
            lambda *refs: step(pl.program_id(0), *refs[: len(read)], *refs[len(read + changed) :]),
            out_shape=types(updated + fresh),
            grid=(steps,),
            input_output_aliases={len(read) + k: k for k in range(len(changed))},
            interpret=True,
            name=grid.name,
        )(*read, *changed)

    def run(*arrays: Any) -> tuple[Any, ...]:
        contents = grid.contents(arrays)
        given = (
            [contents(b).reshape(frame or (1,)) for b, frame in keys] for keys in (inputs, updated)
        )
        results = dict(
            zip(updated + fresh, (interpreted if interpret else on_device)(*given), strict=True)
        )
        return tuple(results[key].reshape(key[0].shape) for key in outputs)

    places, block = gpu.placements(largest), grid.block or largest[program.outputs[0]].shape
    return Launch(MosaicDialect.name, run, grid.shape, block, grid.reason, places, "registers")


class _RowsBody(PallasBody):
    dialect: MosaicDialect

    def __init__(self, grid: Grid, dialect: Dialect, refs: dict[tuple[Buffer, Shape], Any]) -> None:
        super().__init__(grid.program, dialect, grid.operands)
        self.refs = refs

    def _view(self, window: Window) -> Any:
        """The window as a ref. It must lie wholly inside, and start on a whole vector."""
        held, frame = self.dialect.held(window.shape), window.frame
        is_inside = window.valid == window.shape and all(map(window.is_inside, range(len(frame))))
        if not is_box(window) or not is_inside or window.buffer.dtype == BOOL:
            raise self.dialect.refuse("masked, strided or boolean accesses")
        index = [self.number(at) for at in window.offsets or (0,)]
        if held:
            *outer, length = (k for k, size in enumerate(frame) if size > 1)
            start = window.offsets[length]
            if window.span(length) == 1 or length != len(frame) - 1:
                raise self.dialect.refuse("access along a column")
            if scalars.mod(start, VECTOR) != 0 or (outer and frame[length] % VECTOR):
                raise self.dialect.refuse("unaligned accesses")
            index[length] = pl.ds(index[length], held[0])
        return self.refs[window.buffer, frame].at[tuple(index)]

    def read(self, window: Window) -> Any:
        view = self._view(window)
        if self.dialect.interpret or not view.shape:
            return widened(view[...])
        return widened(load_in_layout(view, self.dialect.layout(view.shape[0])))

    def write(self, window: Window, lanes: Any, mask: Any) -> None:
        view = self._view(window)
        if mask is not None:
            lanes = jnp.where(mask, lanes, self.read(window))
        view[...] = lanes.astype(view.dtype)
