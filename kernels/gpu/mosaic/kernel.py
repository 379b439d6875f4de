"""The Mosaic GPU form of a grid: how many threads a step has, and what its shared memory holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....tracing.ir.program import Compute, Program, walk
from ....tracing.jaxprs.compat import equations, output_type
from ....tracing.jaxprs.dtypes import width_for
from ....tracing.replay.replay import trace_program
from ...backend import Target
from ...devices import KIB
from ...grid.blocks import Tiling
from ...grid.depth import products
from ...grid.dialect import REDUCTIONS
from ...grid.grid import Grid
from ...grid.pipelining import with_async_copies
from ...report import Launch, Placement
from .. import common as gpu
from . import simulated
from .block import MOST_REGISTERS, WIDEST_ACCESS, NoRoom, Stack, ThreadBlock
from .body import Choices, MosaicBody, alignment_of
from .dialect import MosaicDialect
from .factors import with_factors
from .instructions import InstructionSet

THREADS = (128, 256, 512)
MATMUL_SIDE, MATMUL_DEPTH_BYTES = 128, 128
SHARED, OVERFLOW = "shared memory", "global memory, private to each step"
_RESERVED_BYTES = KIB  # Mosaic rounds an allocation up to this.


def grids_of_tiling(tiling: Tiling, target: Target) -> Iterator[Grid]:
    factors = (load for found in products(tiling.program).values() for load, _ in found)
    size = max((load.result.dtype.itemsize for load in factors), default=4)
    matmul = MATMUL_SIDE, MATMUL_DEPTH_BYTES // size
    yield gpu.cut(tiling, MOST_REGISTERS * THREADS[-1], matmul)


@dataclass
class _Variant:
    """One way to run a grid. Tracing it finds out how much memory it needs."""

    grid: Grid
    program: Program
    target: Target
    choices: Choices
    shared_bytes: int
    overflow_bytes: int = 0
    peaks: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        grid, statements = self.grid, list(walk(self.grid.program.body))
        computes = [s for s in statements if isinstance(s, Compute)]
        eqns = [eqn for s in computes for eqn in equations(s.jaxpr.jaxpr)]
        self.by_rows = any(eqn.primitive.name in REDUCTIONS for eqn in eqns)
        largest = max((math.prod(v.shape) for s in statements for v in s.defines), default=1)
        self.threads = THREADS[
            (largest > 64 * THREADS[0]) + (largest > MOST_REGISTERS * THREADS[1])
        ]
        windows = [window for buffer in grid.operands for window in grid.windows(buffer)]
        most = max(math.prod(window.shape) for window in windows)
        main = [window for window in windows if math.prod(window.shape) == most]
        # A thread moves this many neighbouring elements with one instruction.
        widest = WIDEST_ACCESS // max(2, *(window.buffer.dtype.itemsize for window in main))
        self.run_length = min(widest, max(map(alignment_of, main)))

    def run(self, call: Callable[..., list[Any]], *arrays: Any) -> tuple[Any, ...]:
        grid, outputs, steps = self.grid, self.program.outputs, math.prod(self.grid.shape)
        fresh = [b for b in outputs if b not in self.program.parameters and grid.fills(b)]
        changed = [buffer for buffer in outputs if buffer not in fresh]
        read = [buffer for buffer in grid.operands if buffer not in outputs]

        def step(isa: InstructionSet, number: Any, shared: Any, *memories: Any) -> None:
            room = self.target.accelerator
            origin = number * np.int32(self.overflow_bytes)
            stacks = (
                Stack(shared, SHARED, max(room.fast_bytes - _RESERVED_BYTES, 0)),
                Stack(memories[-1], OVERFLOW, room.cache_bytes // 3, origin),
            )
            block = ThreadBlock(isa, *stacks, self.run_length)
            dialect = MosaicDialect(block, call is simulated.call, self.by_rows)
            refs = dict(zip((*read, *changed, *fresh), memories, strict=False))
            body = MosaicBody(replace(grid, program=self.program), dialect, refs, self.choices)
            body.run(gpu.unravel(grid, number))
            self.peaks = stacks[0].peak, stacks[1].peak

        types = [output_type((buffer.size,), buffer.dtype) for buffer in fresh]
        types += [output_type((steps * self.overflow_bytes,), np.uint8)] * bool(self.overflow_bytes)
        contents = grid.contents(arrays)
        given = [[gpu.flat(contents(buffer)) for buffer in group] for group in (read, changed)]
        with width_for():  # Even if the user has turned x64 on.
            made = call(step, steps, self.threads, self.shared_bytes, grid.name, *given, types)
        results = dict(zip((*changed, *fresh), made, strict=False))
        return tuple(results[buffer].reshape(buffer.shape) for buffer in outputs)

    def measured(self) -> _Variant:
        """The kernel with the layouts that its loops prefer, and just the memory that it needs."""
        from . import ptx

        choices = self.choices
        trace_program(functools.partial(self.run, ptx.call), self.program)
        if choices.better:
            choices.layouts = dict(choices.better)
            trace_program(functools.partial(self.run, ptx.call), self.program)
        return replace(self, shared_bytes=self.peaks[0], overflow_bytes=self.peaks[1])


def _fitted(grid: Grid, target: Target) -> _Variant:
    """Shared memory goes first to buffers, then to factors, then to the next trip's factors."""
    room = target.accelerator.fast_bytes
    staged, factors = with_factors(grid.program)
    options = [
        (with_async_copies(staged, factors, pipelined), room // 2) for pipelined in (True, False)
    ]
    options = [*options[: 2 * bool(factors)], (grid.program, room // 2), (grid.program, 0)]
    for program, for_buffers in options:
        try:
            return _Variant(grid, program, target, Choices(for_buffers), room, 16).measured()
        except NoRoom as refusal:
            last = refusal
    raise last


def launch(grid: Grid, target: Target) -> Launch:
    from . import ptx

    windows = gpu.largest_windows(grid)
    block = grid.block or windows[grid.program.outputs[0]].shape
    kernel = _fitted(grid, target)
    while (fewer := gpu.with_room_for(grid, kernel.overflow_bytes, target)) is not grid:
        grid, kernel = fewer, _fitted(fewer, target)
    run = functools.partial(kernel.run, simulated.call if target.interpret else ptx.call)
    spaces = kernel.choices.spaces
    places = (
        *(p._replace(space=spaces.get(p.buffer, p.space)) for p in gpu.placements(windows)),
        *(Placement(buffer, space) for buffer, space in spaces.items() if buffer not in windows),
    )
    facts = (("threads", f"{kernel.threads}, with {kernel.shared_bytes:,} bytes of {SHARED}"),)
    name = MosaicDialect.name
    return Launch(name, run, grid.shape, block, grid.reason, places, "registers", facts=facts)
