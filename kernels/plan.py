"""Choose how a Program runs on a platform."""

from __future__ import annotations

from ..tracing.effects import reads, writes
from ..tracing.optimise import Note, Optimised
from ..tracing.program import Level, Print, Program, walk
from ..tracing.replay import replay
from . import cpu
from .report import XLA, Placement, Plan, Run, Unsupported

PLATFORMS = ("cpu", "gpu", "tpu")


def plan(optimised: Optimised, platform: str) -> Plan:
    program = optimised.program
    sites = [statement.site for statement in walk(optimised.recorded.body)]
    facts = {
        "name": program.name,
        "platform": platform,
        "tile": next((site.tile for site in sites if site.tile), ()),
        "buffers": _placements(optimised),
        "aliased": tuple(program.parameters[k].name for k in cpu.aliases(program)),
        "notes": optimised.notes,
    }
    try:
        if any(isinstance(statement, Print) for statement in walk(program.body)):
            raise Unsupported("printing calls the host, which a Pallas kernel cannot do")
        if platform != "cpu":
            raise Unsupported("no Pallas form fits")
        run = cpu.one_block(program)
    except Unsupported as refusal:
        lines = dict.fromkeys(site.where for site in sites)
        as_xla = tuple(Note(where, refusal.reason) for where in lines)
        return Plan(**facts, path="plain XLA", backend=XLA, run=replay(program), as_xla=as_xla)
    reason = "tiles merge into one block, since a grid on CPU copies whole arrays at each step"
    path, backend = "one-block Pallas call", "compiled by XLA"
    return Plan(**facts, path=path, backend=backend, run=run, block_reason=reason)


def dispatch(optimised: Optimised) -> Run:
    """The Program as a traceable function that takes the form of whatever it is lowered for."""
    return plan(optimised, "cpu").run


def _placements(optimised: Optimised) -> tuple[Placement, ...]:
    recorded: Program = optimised.recorded
    kept = {*writes(optimised.program.body), *reads(optimised.program.body)}
    operands = (*recorded.parameters, *recorded.outputs)
    placements = []
    for buffer in dict.fromkeys((*operands, *writes(recorded.body))):
        scratch = "scalar" if buffer.scope.level is Level.SCALAR else "scratch"
        space = "operand" if buffer in operands else scratch if buffer in kept else "forwarded away"
        placements.append(Placement(buffer, space))
    return tuple(placements)
