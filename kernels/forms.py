"""Find a Pallas kernel for a Program, trying each back end and each way to make a grid."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from ..tracing.ir.program import Program
from ..tracing.jaxprs.dtypes import width_for
from ..tracing.replay.replay import trace_program
from .gpu.common import is_wide_scalar
from .grid import host_loops
from .grid.blocks import Tiling
from .grid.carriers import carrier
from .grid.frames import with_boxes
from .grid.grid import Grid, accesses
from .grid.loops import grids_of_loops, most_steps
from .grid.stages import does_work
from .report import Launch, Unsupported, blamed_on

# Each is a module with `grids_of_tiling` and `launch`. They are slow to import.
_BACK_ENDS = {"tpu": ("tpu.blocked",), "gpu": ("gpu.mosaic", "gpu.triton")}
# More kernels are worth their launches if they have this many times the steps.
_WIDER = 8


def _back_ends(platform: str) -> Iterator[Any]:
    for name in _BACK_ENDS[platform]:
        if name == "gpu.mosaic" and _has_older_gpu():
            continue
        try:
            yield importlib.import_module(f".{name}", __package__)
        except ImportError as error:
            # JAX is retiring Triton, and builds Mosaic GPU only for Linux.
            if (error.name or "").startswith("pypto_jax"):
                raise


def _has_older_gpu() -> bool:
    """Whether a GPU is attached that Mosaic GPU does not serve: AMD's, or before Hopper."""
    versions = [str(d.compute_capability) for d in jax.local_devices() if d.platform == "gpu"]
    majors = (version.partition(".")[0] for version in versions)
    return any(not major.isdigit() or int(major) < 9 for major in majors)


def build(program: Program, platform: str, interpret: Any) -> Launch:
    """One kernel for the whole Program. The last back end's refusal is the one raised."""
    if not program.outputs:
        raise Unsupported("the kernel writes nothing")
    for move in accesses(program.body):
        with blamed_on(move.site):
            if platform != "gpu" or not is_wide_scalar(move, program):
                carrier(move.window.buffer.dtype)
        if not move.window.buffer.size or 0 in move.window.shape:
            raise Unsupported("Pallas takes no empty array", move.site)
    launch = _one_kernel(with_boxes(program), platform, interpret)
    possible = most_steps(program.body, frozenset(program.outputs)) if platform == "gpu" else 0
    if possible >= _WIDER * math.prod(launch.grid):
        if sum(map(does_work, program.body)) > 1:
            raise Unsupported("a loop among other statements needs a kernel to itself")
        with contextlib.suppress(Unsupported):
            hosted = host_loops.launch(program, lambda part: build(part, platform, interpret))
            return max(launch, hosted, key=lambda option: math.prod(option.grid))
    return launch


def _one_kernel(program: Program, platform: str, interpret: Any) -> Launch:
    tiling = None if any(statement.blocks for statement in program.body) else Tiling(program)
    refusal = Unsupported("this JAX has no Pallas back end for the platform")
    for back_end in _back_ends(platform):
        grids = (
            back_end.grids_of_tiling(tiling)
            if tiling
            else grids_of_loops(program, platform == "gpu")
        )
        try:
            return _first_that_builds(back_end, grids, interpret)
        except Unsupported as latest:
            refusal = latest
    raise refusal


def _first_that_builds(back_end: Any, grids: Iterable[Grid], interpret: Any) -> Launch:
    refusals = []
    for grid in grids:
        try:
            return _checked(back_end.launch(grid, interpret), grid.program)
        except Unsupported as refusal:
            if refusal.site is not None:
                raise  # Another grid would meet the same statement.
            refusals.append(refusal)
    raise refusals[0]


def with_scopes(program: Program, interpret: Any) -> Launch:
    """The TPU kernel in which each of the Program's scopes is a memory space."""
    from .tpu import scopes as tpu_scopes

    if not program.outputs:
        raise Unsupported("the kernel writes nothing")
    launch = tpu_scopes.launch(program, interpret)
    trace_program(launch.run, program)
    return launch


def _checked(launch: Launch, program: Program) -> Launch:
    """The launch, once its body has been traced, which is when statements are refused."""

    def run(*arrays: Any) -> tuple[Any, ...]:
        with width_for():  # Even if the user has turned x64 on.
            return launch.run(*arrays)

    trace_program(run, program)
    return launch._replace(run=run)
