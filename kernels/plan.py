"""Choose how a Program runs on a platform."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from ..tracing.compat import without_mesh
from ..tracing.effects import reads, writes
from ..tracing.optimise import Note, Optimised
from ..tracing.program import Buffer, Declare, Level, Print, Program, Statement, walk
from ..tracing.replay import replay
from . import cpu
from .accelerators import accelerated
from .jaxprs import trace_program
from .report import FORWARDED, XLA, Launch, Placement, Plan, Run, Unsupported
from .sealed import Lowering, when_lowered
from .sharding import partitionable
from .stages import Stage, in_sequence
from .tpu_slabs import exportable

PLATFORMS = ("cpu", "gpu", "tpu")

_PRINTS = "printing calls the host, which a Pallas kernel cannot do"
_SHARDED = (
    "the arrays lie on several devices, and only plain XLA is partitioned automatically; "
    "inside jax.shard_map each device runs the Pallas kernel"
)


def plan(
    optimised: Optimised, platform: str, interpret: Any = False, sharded: bool = False
) -> Plan:
    """`interpret` is Pallas's option, for running a GPU or TPU form on CPU."""
    optimised = partitionable(optimised) if sharded else optimised
    with without_mesh():
        return _described(optimised, platform, _stages(optimised, platform, interpret, sharded))


def _stages(optimised: Optimised, platform: str, interpret: Any, sharded: bool) -> list[Stage]:
    program = optimised.program
    try:
        if prints(program):
            raise Unsupported(_PRINTS)
        if platform == "cpu":
            stages = [Stage(program, cpu.one_block(program))]
        elif sharded:
            raise Unsupported(_SHARDED)
        else:
            stages = accelerated(optimised, platform, interpret)
    except Unsupported as refusal:
        stages = [Stage(program, None, tuple((s, refusal.reason) for s in program.body))]
    return stages


def dispatch(optimised: Optimised) -> Run:
    """The Program as a traceable function that takes the form of the platform it is lowered for."""
    planned = functools.cache(lambda where, sharded: plan(optimised, where, sharded=sharded).run)
    program, on_cpu = optimised.recorded, planned("cpu", False)
    if prints(optimised.program):
        return on_cpu
    types = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in program.outputs]

    def later(platform: str, **shown: Any) -> Run:
        # Every branch is traced, so one that is never lowered must cost nothing.
        def choose(lowering: Lowering) -> Run:
            run = planned(platform, lowering.is_sharded)
            return exportable(run) if lowering.is_exported else run

        return when_lowered(choose, types, **shown)

    gpu, tpu = later("gpu"), later("tpu")
    if jax.device_count() > 1:
        on_cpu = later("cpu", unless_sharded=trace_program(on_cpu, program))
    return lambda *arrays: lax.platform_dependent(
        *arrays, cuda=gpu, rocm=gpu, tpu=tpu, default=on_cpu
    )


def prints(program: Program) -> bool:
    return any(isinstance(statement, Print) for statement in walk(program.body))


def _described(optimised: Optimised, platform: str, stages: Sequence[Stage]) -> Plan:
    program = optimised.program
    launches = tuple(k for stage in stages if stage.launch for k in stage.launch.kernels)
    as_xla = tuple(dict.fromkeys(n for stage in stages for r in stage.reasons for n in _notes(*r)))
    is_whole = len(stages) == 1 and stages[0].program in (program, optimised.recorded)
    if not launches:
        path, backend, run = "plain XLA", XLA, replay(program)
    else:
        backend = " and ".join(dict.fromkeys(launch.backend for launch in launches))
        path = "one-block Pallas call" if platform == "cpu" else "Pallas kernel"
        path = f"{len(launches)} Pallas kernels" if len(launches) > 1 else path
        path += " and plain XLA" if any(not stage.launch for stage in stages) else ""
        run = (
            stages[0].launch.run if is_whole and stages[0].launch else in_sequence(program, stages)
        )
    notes = optimised.notes if platform == "cpu" or not launches else optimised.tiled_notes
    if is_whole and stages[0].program is not program:
        notes = ()
    first = launches[0] if launches else Launch(XLA, run, (), (), "", (), "")
    return Plan(
        name=program.name,
        platform=platform,
        path=path,
        backend=backend,
        run=run,
        grid=first.grid,
        tile=next((s.site.tile for s in walk(optimised.recorded.body) if s.site.tile), ()),
        block=first.block,
        block_reason=first.block_reason,
        buffers=_placements(optimised, stages),
        aliased=tuple(program.parameters[k].name for k in cpu.aliases(program)),
        launches=launches,
        notes=notes,
        as_xla=as_xla,
    )


def _notes(statement: Statement, reason: str) -> list[Note]:
    return [Note(s.site.where, reason) for s in walk((statement,)) if not isinstance(s, Declare)]


def _placements(optimised: Optimised, stages: Sequence[Stage]) -> tuple[Placement, ...]:
    found: dict[Buffer, Placement] = {}
    for part, launch, _ in stages:
        for placement in launch.buffers if launch else ():
            found.setdefault(placement.buffer, placement)
        for buffer in (*part.parameters, *part.outputs):
            found.setdefault(buffer, Placement(buffer, "operand"))
        for buffer in (*writes(part.body), *reads(part.body)):
            scratch = launch.scratch if launch else "scratch"
            found.setdefault(
                buffer,
                Placement(buffer, "scalar" if buffer.scope.level is Level.SCALAR else scratch),
            )
    recorded = optimised.recorded
    unused = dict.fromkeys((*recorded.parameters, *recorded.outputs), "unused")
    buffers = dict.fromkeys((*unused, *writes(recorded.body)))
    return tuple(found.get(b) or Placement(b, unused.get(b, FORWARDED)) for b in buffers)
