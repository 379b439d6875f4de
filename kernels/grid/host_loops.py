"""Keep a short loop or a branch on the host, so that the loops inside it get grids of their own.

A GPU kernel cannot wait for all of its own steps. The boundary between two kernels can.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...tracing.ir.effects import live_into, writes
from ...tracing.ir.program import Buffer, For, If, Load, Program, Window
from ...tracing.ir.scalars import Value
from ...tracing.replay.replay import Replay
from ..report import Launch, Run, Unsupported
from .grid import Grid
from .loops import stays_on_host
from .stages import buffer_for, in_sequence, is_scalar_op, stages_of


def launch(program: Program, build: Callable[[Program], Launch]) -> Launch:
    """The Program must be a loop or a branch, after nothing but loads and scalar arithmetic."""
    *before, last = program.body
    if not all(isinstance(s, Load) or is_scalar_op(s) for s in before):
        raise Unsupported("the loop has neighbours")
    if not isinstance(last, If) and not (isinstance(last, For) and stays_on_host(last)):
        raise Unsupported("the loop is long")
    # The kernels get what was loaded outside, and the loop's index, in buffers.
    passed = {value: buffer_for(value) for statement in before for value in statement.defines}
    passed |= {last.index: buffer_for(last.index)} if isinstance(last, For) else {}
    loads = tuple(Load(last.site, value, Window.whole(b)) for value, b in passed.items())
    live = live_into((last,), program.outputs)
    launches: list[Launch] = []
    runs = {}
    for block in filter(None, last.blocks):
        kept = (b for b in (*Grid(program).operands, *writes(block)) if b in live)
        parameters = (*dict.fromkeys((*program.outputs, *kept)), *passed.values())
        outputs = tuple(b for b in writes(block) if b in parameters)
        inner = replace(program, parameters=parameters, body=(*loads, *block), outputs=outputs)
        stages = stages_of(inner, build)
        if not all(stage.launch for stage in stages):
            raise Unsupported("part of the loop would run as plain XLA")
        launches += (k for stage in stages if stage.launch for k in stage.launch.kernels)
        runs[block] = inner, in_sequence(inner, stages)

    def run(*arrays: Any) -> tuple[Any, ...]:
        return _HostReplay(program, runs, passed).call(arrays)

    kind = "loop" if isinstance(last, For) else "branch"
    where = f"; launched by the {kind} at {last.site.where}"
    parts = tuple(k._replace(block_reason=k.block_reason + where) for k in launches)
    widest = max(parts, key=lambda kernel: math.prod(kernel.grid))
    buffers = tuple(place for kernel in parts for place in kernel.buffers)
    return widest._replace(run=run, buffers=buffers, parts=parts)


class _HostReplay(Replay):
    """A replay in which some blocks are calls of kernels."""

    def __init__(
        self, program: Program, runs: dict[Any, tuple[Program, Run]], passed: dict[Value, Buffer]
    ) -> None:
        super().__init__(program)
        self.runs, self.passed = runs, passed
        self.isolated, self.as_bits, self.frames = set(), set(), {}

    def block(self, block: Any, live_after: Any) -> None:
        if block not in self.runs:
            super().block(block, live_after)
            return
        inner, run = self.runs[block]
        self.memory |= {buffer: self.lookup(value) for value, buffer in self.passed.items()}
        results = run(*map(self.contents, inner.parameters))
        self.memory |= dict(zip(inner.outputs, results, strict=True))
