"""Choose among the ways to cut a Program into stages for a GPU or TPU."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence

from ..tracing.analysis.traffic import multiply_adds
from ..tracing.ir import scalars
from ..tracing.ir.effects import writes
from ..tracing.ir.program import TEMPORARY, Block, Compute, For, Level, Program
from ..tracing.passes.optimise import Optimised, as_written, optimise
from . import forms
from .backend import Backend, Target
from .grid.stages import Stage, stages_of
from .report import Unsupported

# From this size on, pipelined blocks are worth more than running a kernel as it was written.
_PIPELINED_BYTES = 16 * 2**20
# Times, in iterations inside a GPU kernel. An iteration of an XLA loop launches kernels,
# and takes _LAUNCH. A serial loop shorter than _LONG is not worth restructuring.
_LAUNCH, _LONG = 16, 1024

# In multiply-adds. A product this large outweighs the launches that fusing it would save.
_LARGE_PRODUCT = 2**30

_LIBRARY = "one large product, which XLA gives to the vendor's tuned code"
_IN_ORDER = "a kernel would run this long loop in order, and XLA runs its trips side by side"


def accelerated(
    optimised: Optimised, target: Target, gridded: Sequence[Backend], scoped: Sequence[Backend]
) -> list[Stage]:
    """The `scoped` back ends run a kernel as it was written, with each scope a memory space."""
    recorded, platform = optimised.recorded, target.platform
    if scoped and _runs_as_written(optimised):
        with contextlib.suppress(Unsupported):
            return [Stage(recorded, forms.first_launch(recorded, target, scoped))]
    build = functools.partial(forms.build, target=target, backends=gridded)
    stages = stages_of(optimised.tiled, build)
    if "split" in optimised.steps and optimised.tiled.has_control_flow:
        # Splitting off a ragged last tile keeps its loop out of the grid, where masks are cheap.
        unsplit = optimise(optimised.recorded, optimised.steps - {"split"}).tiled
        stages = max(stages, stages_of(unsplit, build), key=_parallelism)
    if platform == "gpu":
        stages = [_in_parallel(_by_library(stage), optimised.steps) for stage in stages]
    stages = [
        stage if stage.launch else stage._replace(program=_batched(stage.program, optimised.steps))
        for stage in stages
    ]
    if platform == "gpu" and _gains_as_written(optimised.recorded, stages):
        written = stages_of(as_written(optimised.recorded), build)
        if all(stage.launch for stage in written) and _delay(written) <= max(_delay(stages), _LONG):
            return written
    return stages


def _trips(block: Block) -> int:
    """The most trips of all its loops together."""
    counts = (
        (scalars.upper_bound(s.count) if isinstance(s, For) else 1, s.blocks)
        for s in block
        if s.blocks
    )
    return sum(max(count, 0) * max(1, *map(_trips, blocks)) for count, blocks in counts)


def _delay(stages: Sequence[Stage]) -> int:
    """The trips that run one after another, each of XLA's weighted for its launches."""
    return sum(
        _trips(part.body) // math.prod(launch.grid) if launch else _LAUNCH * (1 + _trips(part.body))
        for part, launch, _ in stages
    )


def _by_library(stage: Stage) -> Stage:
    """The stage as plain XLA, if it is one large product and the work around it."""
    program = stage.program
    products = [n for s in program.body if isinstance(s, Compute) and (n := multiply_adds(s))]
    is_one = len(products) == 1 and not program.has_control_flow
    if not stage.launch or not is_one or scalars.upper_bound(products[0]) < _LARGE_PRODUCT:
        return stage
    return Stage(program, None, tuple((s, _LIBRARY) for s in program.body))


def _in_parallel(stage: Stage, steps: frozenset[str]) -> Stage:
    """The stage as plain XLA, if that batches a long loop which the kernel would run in order."""
    delay = _delay([stage]) if stage.launch else 0
    if delay <= _LONG or _delay([Stage(_batched(stage.program, steps), None)]) >= delay:
        return stage
    return Stage(stage.program, None, tuple((s, _IN_ORDER) for s in stage.program.body))


def _batched(program: Program, steps: frozenset[str]) -> Program:
    return Optimised(program, steps, settled=program).program


def _gains_as_written(recorded: Program, stages: Sequence[Stage]) -> bool:
    """Whether forwarding left XLA what it does in many launches: a loop, or a few small steps."""
    left = [stage.program for stage in stages if not stage.launch]
    is_slow = any(part.has_control_flow for part in left) or (
        bool(left) and not recorded.has_control_flow
    )
    return is_slow and _names_scopes(recorded)


def _names_scopes(program: Program) -> bool:
    scopes = {buffer.scope for buffer in writes(program.body)} - {TEMPORARY}
    return any(scope.level is Level.LOCAL for scope in scopes)


def _parallelism(stages: Sequence[Stage]) -> int:
    """The steps of the shortest grid around a loop; 0 if a loop is left to XLA."""
    looped = (stage.launch for stage in stages if stage.program.has_control_flow)
    return min((math.prod(launch.grid) if launch else 0 for launch in looped), default=0)


def _runs_as_written(optimised: Optimised) -> bool:
    """Whether the kernel names its own on-chip buffers, and pipelined blocks would gain little."""
    recorded = optimised.recorded
    is_large = sum(b.nbytes for b in {*recorded.parameters, *recorded.outputs}) >= _PIPELINED_BYTES
    return _names_scopes(recorded) and (optimised.tiled.has_control_flow or not is_large)
