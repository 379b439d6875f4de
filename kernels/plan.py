"""Choose how a Program runs on a platform. Nothing else makes a Program runnable.

A back end is imported when it is first needed: Pallas and LLVM would add half to JAX's import time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from ..tracing.ir.effects import reads, writes
from ..tracing.ir.program import Buffer, Declare, Level, Print, Program, Statement, walk
from ..tracing.jaxprs.compat import without_mesh
from ..tracing.passes.optimise import Note, Optimised
from ..tracing.replay.replay import replay
from . import devices
from .accelerators import accelerated
from .backend import Backend, Target
from .deferred import Lowering, when_lowered
from .grid.stages import Stage, in_sequence
from .processor import this_processor
from .report import (
    FORWARDED,
    NATIVE,
    NOT_NATIVE,
    XLA,
    Launch,
    Placement,
    Plan,
    Run,
    Unsupported,
    aliases,
)
from .sharding import partitionable

PLATFORMS = ("cpu", "gpu", "tpu", *devices.ACCELERATORS)
CPU_FORMS = ("auto", "native", "xla")

_PRINTS = "printing calls the host, which a Pallas kernel cannot do"
_SHARDED = (
    "the arrays lie on several devices, and only plain XLA is partitioned automatically; "
    "inside jax.shard_map each device runs the Pallas kernel"
)


def plan(
    optimised: Optimised,
    platform: str,
    interpret: Any = False,
    sharded: bool = False,
    exported: bool = False,
    cpu: str = "auto",
    on_host: bool = False,
    device: devices.Accelerator | None = None,
    fallback: Run | None = None,
) -> Plan:
    """`interpret` is Pallas's option, for running a GPU or TPU form on CPU.

    `on_host` says that the arrays are NumPy's or torch's, which only native code need not copy.
    `device` is the chip to plan for, if not the one that `platform` names.
    `fallback` is plain XLA to run in place of any Pallas form.

    Only native code takes free sizes. Where it cannot run, such a Program raises Unsupported.
    """
    cpu = "native" if on_host and cpu == "auto" else cpu
    optimised = partitionable(optimised) if sharded else optimised
    with without_mesh():
        if platform == "cpu":
            return _on_cpu(optimised, Target(this_processor(), sharded, exported), cpu, fallback)
        if fallback:
            return plain_xla(optimised.recorded.name, platform, fallback)
        target = Target(device or devices.named(platform), sharded, exported, interpret)
        chosen = _described(optimised, target.platform, _stages(optimised, target))
        return replace(chosen, facts=(("chip", target.accelerator.kind), *chosen.facts))


def plain_xla(name: str, platform: str, run: Run, *facts: tuple[str, str]) -> Plan:
    """The plan of a function that JAX made, and that no back end sees."""
    return Plan(name=name, platform=platform, path="plain XLA", backend=XLA, run=run, facts=facts)


def _on_cpu(optimised: Optimised, target: Target, form: str, fallback: Run | None) -> Plan:
    from .cpu import choice, native

    reason = 'the setting is cpu="xla"' if form == "xla" else native.unavailable(target)
    if not reason and form == "auto":
        reason = choice.reason_for_xla(optimised)
    if not reason:
        program, notes = choice.for_native(optimised, target.processor)
        try:
            code = native.NativeProgram(program, target.processor, lambda: optimised.looped)
            launch = code.launch._replace(notes=notes + code.launch.notes)
            return _described(optimised, "cpu", [Stage(program, launch)])
        except Unsupported as refusal:
            reason = str(refusal)
    if optimised.recorded.sizes:
        raise Unsupported(reason)
    if fallback:
        return plain_xla(optimised.recorded.name, "cpu", fallback, (NOT_NATIVE, reason))
    from .cpu.one_block import one_block

    program = optimised.program
    try:
        if prints(program):
            raise Unsupported(_PRINTS)
        stage = Stage(program, one_block(program))
    except Unsupported as refusal:
        stage = _as_xla(program, refusal)
    return _described(optimised, "cpu", [stage]).with_facts((NOT_NATIVE, reason))


def _backends(platform: str) -> tuple[tuple[Backend, ...], tuple[Backend, ...]]:
    """Those that take a grid and those that take scopes, in the order in which they are tried."""
    if platform == "gpu":
        from .gpu.mosaic import MosaicGpu
        from .gpu.triton import Triton

        return (MosaicGpu(), Triton()), ()
    from .tpu.blocked import TpuBlocks
    from .tpu.copies import TpuCopies
    from .tpu.scopes import TpuScopes

    return (TpuBlocks(), TpuCopies()), (TpuScopes(),)


def _stages(optimised: Optimised, target: Target) -> list[Stage]:
    backends = _backends(target.platform)
    gridded, scoped = ([b for b in kind if not b.unavailable(target)] for kind in backends)
    try:
        if prints(optimised.tiled):
            raise Unsupported(_PRINTS)
        if target.is_sharded:
            raise Unsupported(_SHARDED)
        if not gridded:
            reasons = (str(backend.unavailable(target)) for backend in backends[0])
            raise Unsupported(f"for {target.accelerator.kind}: {', and '.join(reasons)}")
        return accelerated(optimised, target, gridded, scoped)
    except Unsupported as refusal:
        return [_as_xla(optimised.program, refusal)]


def _as_xla(program: Program, refusal: Unsupported) -> Stage:
    return Stage(program, None, tuple((s, refusal.reason) for s in program.body))


def dispatch(
    planned: Callable[..., Plan],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    is_shown: bool = False,
) -> Run:
    """A traceable function that takes the form of the platform it is lowered for.

    `planned` gives a plan for a platform and options. With `is_shown`, the CPU's form is planned at
    once, so that whoever prints the jaxpr sees it.
    """

    def later(backend: str, **shown: Any) -> Run:
        # Every branch is traced, so one that is never lowered must cost nothing.
        def choose(lowering: Lowering) -> Run:
            flags = {"sharded": lowering.is_sharded, "exported": lowering.is_exported}
            options = {name: True for name, is_set in flags.items() if is_set}
            if backend == "cpu":
                return planned("cpu", **options).run
            device = devices.for_lowering(backend, lowering.device_kind, lowering.is_exported)
            return planned(device.platform, device=device, **options).run

        return when_lowered(choose, outputs, platform=backend, **shown)

    branches, on_cpu = {name: later(name) for name in ("cuda", "rocm", "tpu")}, later("cpu")
    if is_shown:
        usual = planned("cpu")
        on_cpu = usual.run
        if jax.device_count() > 1 or usual.backend == NATIVE:
            types = (jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in inputs)
            on_cpu = later("cpu", usually=jax.make_jaxpr(usual.run)(*types))
    return lambda *arrays: lax.platform_dependent(*arrays, **branches, default=on_cpu)


def prints(program: Program) -> bool:
    return any(isinstance(statement, Print) for statement in walk(program.body))


def _described(optimised: Optimised, platform: str, stages: Sequence[Stage]) -> Plan:
    launches = tuple(k for stage in stages if stage.launch for k in stage.launch.kernels)
    is_native = any(launch.backend == NATIVE for launch in launches)
    program = stages[0].program if is_native else optimised.program
    as_xla = tuple(dict.fromkeys(n for stage in stages for r in stage.reasons for n in _notes(*r)))
    is_whole = len(stages) == 1 and stages[0].program in (program, optimised.recorded)
    if not launches:
        path, backend, run = "plain XLA", XLA, replay(program)
    else:
        backend = " and ".join(dict.fromkeys(launch.backend for launch in launches))
        path = "one-block Pallas call" if platform == "cpu" else "Pallas kernel"
        path = "native loops" if is_native else path
        path = f"{len(launches)} Pallas kernels" if len(launches) > 1 else path
        path += " and plain XLA" if any(not stage.launch for stage in stages) else ""
        run = (
            stages[0].launch.run if is_whole and stages[0].launch else in_sequence(program, stages)
        )
    if is_native:
        notes = launches[0].notes
    else:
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
        aliased=tuple(program.parameters[k].name for k in aliases(program)),
        launches=launches,
        notes=notes,
        as_xla=as_xla,
        facts=first.facts,
        on_host=first.on_host,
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
