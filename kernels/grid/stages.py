"""Kernel fission: cut a Program into Pallas kernels where a back end can, and plain XLA between.

The whole is tried first. A statement that is refused is set aside, and its neighbours tried again:

    a = exp(x); b = sort(a); y = b * 2    is a kernel, then XLA's sort, then a kernel
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...tracing.analysis.slices import backward_slice
from ...tracing.ir import program as ir
from ...tracing.ir.effects import live_into, reads, writes
from ...tracing.ir.scalars import Value
from ...tracing.jaxprs.kinds import RESHAPES
from ...tracing.replay.replay import replay
from ..report import Launch, Run, Unsupported

# Each attempt traces a part of the Program, so their number is bounded.
MAX_ATTEMPTS = 48
# XLA fuses these into their neighbours, so they are not worth a kernel of their own.
_FREE = (*RESHAPES, "slice")


class Stage(NamedTuple):
    """Without a `launch` it runs as plain XLA, and `reasons` says why for each statement."""

    program: ir.Program
    launch: Launch | None
    reasons: tuple[tuple[ir.Statement, str], ...] = ()


def needed(block: ir.Block) -> ir.Block:
    """The block without checks, and without computations that nothing uses."""
    return backward_slice(block, writes(block))


def buffer_for(value: Value) -> ir.Buffer:
    """A buffer in which a Value passes from one kernel to another."""
    return ir.Buffer(
        "intermediate", value.shape, value.dtype, ir.TEMPORARY if value.shape else ir.REGISTER
    )


class Cutter:
    """Makes a Program of any range of another's statements."""

    def __init__(self, program: ir.Program) -> None:
        self.program = program
        body = self.body = needed(program.body)
        self.defined_at = {value: k for k, s in enumerate(body) for value in s.defines}
        self.users: dict[Value, list[int]] = {}
        for k, statement in enumerate(body):
            for value in (v for s in ir.walk((statement,)) for v in ir.values_read(s)):
                self.users.setdefault(value, []).append(k)
        self.spills = {value: buffer_for(value) for value in self.defined_at}
        self.repeatable: set[Value] = set()
        self._find_repeatable()

    def _last_use(self, value: Value) -> int:
        return self.users.get(value, [0])[-1]

    def _find_repeatable(self) -> None:
        """Loads of what stays as it is, and what is made of such scalars, need no passing on."""
        last_write = {b: k for k, s in enumerate(self.body) for b in writes((s,))}
        lasting: set[Value] = set()  # These are right in every later stage.
        for at, statement in enumerate(self.body):
            if not lasting.issuperset(ir.values_read(statement)):
                continue
            if isinstance(statement, ir.Load):
                value, buffer = statement.result, statement.window.buffer
                if last_write.get(buffer, -1) < at:
                    lasting.add(value)
                elif buffer not in writes(self.body[at : self._last_use(value)]):
                    self.repeatable.add(value)
            elif isinstance(statement, ir.Compute) and all(
                not x.shape for x in ir.values_read(statement)
            ):
                lasting.update(statement.defines)
        self.repeatable |= lasting

    def passed_at(self, position: int) -> int:
        """The elements that a cut before this statement sends through memory."""
        made = (value for value, at in self.defined_at.items() if at < position)
        passed = (v for v in made if v not in self.repeatable and self._last_use(v) >= position)
        return sum(math.prod(value.shape) for value in passed)

    def _repeatable_before(self, position: int) -> list[ir.Statement]:
        return [s for s in self.body[:position] if self.repeatable.intersection(s.defines)]

    def part(self, start: int, stop: int) -> ir.Program:
        program, body = self.program, self.body
        exports, spilled = [], []
        imports = self._repeatable_before(start)
        for value, at in self.defined_at.items():
            users, whole = self.users.get(value, []), ir.Window.whole(self.spills[value])
            if value in self.repeatable:
                continue
            if at < start and any(start <= user < stop for user in users):
                imports.append(ir.Load(body[at].site, value, whole))
                spilled.append(value)
            elif start <= at < stop <= self._last_use(value):
                exports.append(ir.Store(body[at].site, whole, value))
        block = needed((*imports, *body[start:stop], *exports))

        straddling = [v for v, at in self.defined_at.items() if at < stop <= self._last_use(v)]
        later = live_into(body[stop:], program.outputs) | {self.spills[v] for v in straddling}
        later |= live_into(needed((*self._repeatable_before(stop), *body[stop:])), ())
        existing = self.existing(start) | dict.fromkeys(self.spills[v] for v in spilled)
        touched: set[ir.Buffer] = set()
        kept = []
        for statement in block:
            # A buffer that starts as zeros is simply not passed in.
            if isinstance(statement, ir.Declare) and statement.buffer not in touched:
                existing.pop(statement.buffer, None)
            else:
                kept.append(statement)
                touched |= {*reads((statement,)), *writes((statement,))}
        wanted = touched & {*live_into(block, later), *program.parameters}
        parameters = tuple(buffer for buffer in existing if buffer in wanted)
        outputs = tuple(b for b in writes(tuple(kept)) if b in later or b in parameters)
        return replace(program, parameters=parameters, body=tuple(kept), outputs=outputs)

    def existing(self, position: int) -> dict[ir.Buffer, None]:
        """The buffers that may hold more than zeros before a statement."""
        found = dict.fromkeys(self.program.parameters)
        for statement in self.body[:position]:
            found |= dict.fromkeys(writes((statement,)))
            if isinstance(statement, ir.Declare):
                del found[statement.buffer]
        return found


def stages_of(program: ir.Program, build: Callable[[ir.Program], Launch]) -> list[Stage]:
    """As few stages as were found, with as little as possible left to XLA."""
    cutter = Cutter(program)
    body, attempts = cutter.body, 0
    found: list[tuple[int, int, Launch | str]] = []
    pending: list[tuple[int, int, str]] = [(0, len(body), "")]
    while pending:
        start, stop, reason = pending.pop()
        working = [k for k in range(start, stop) if does_work(body[k])]
        if not reason and not working and stop - start < len(body):
            reason = "it only moves data to or from a neighbouring stage"
        elif not reason and attempts == MAX_ATTEMPTS:
            reason = "the kernel would fall into too many pieces"
        if reason:
            found.append((start, stop, reason))
            continue
        attempts += 1
        try:
            found.append((start, stop, build(cutter.part(start, stop))))
        except Unsupported as refusal:
            pending += _split(cutter, start, stop, working, refusal)[::-1]
    return _merged(cutter, found)


def is_scalar_op(statement: ir.Statement) -> bool:
    values = (*ir.values_read(statement), *statement.defines)
    return isinstance(statement, ir.Compute) and not any(value.shape for value in values)


def does_work(statement: ir.Statement) -> bool:
    if not isinstance(statement, ir.Compute):
        return bool(statement.blocks)
    return not is_scalar_op(statement) and any(
        eqn.primitive.name not in _FREE for eqn in statement.jaxpr.eqns
    )


def _split(
    cutter: Cutter, start: int, stop: int, working: list[int], refusal: Unsupported
) -> list[tuple[int, int, str]]:
    """Set aside the statement at fault, or else cut near the middle, where least is passed on."""
    body = cutter.body
    guilty = (
        k for k in range(start, stop) if any(s.site is refusal.site for s in ir.walk((body[k],)))
    )
    at = next(guilty, None)
    if at is not None:
        ranges = [(start, at, ""), (at, at + 1, refusal.reason), (at + 1, stop, "")]
    elif len(working) > 1:
        loops = [k for k in working if body[k].blocks]
        half, reach = len(working) // 2, len(working) // 4
        near = sorted(
            working[half - reach : half + reach + 1], key=lambda k: abs(k - working[half])
        )
        middle = max(loops[0], working[0] + 1) if loops else min(near, key=cutter.passed_at)
        ranges = [(start, middle, ""), (middle, stop, "")]
    else:
        ranges = [(start, stop, refusal.reason)]
    return [(a, b, reason) for a, b, reason in ranges if a < b]


def _merged(cutter: Cutter, found: Sequence[tuple[int, int, Launch | str]]) -> list[Stage]:
    stages: list[Stage] = []
    first = 0
    for start, stop, outcome in found:
        if isinstance(outcome, Launch):
            stages.append(Stage(cutter.part(start, stop), outcome))
            first = stop
            continue
        reasons = tuple((statement, outcome) for statement in cutter.body[start:stop])
        reasons = stages.pop().reasons + reasons if first < start else reasons
        stages.append(Stage(cutter.part(first, stop), None, reasons))
    program = cutter.program
    # No stage writes an output that is cleared last of all.
    cleared = [b for b in program.outputs if b not in cutter.existing(len(cutter.body))]
    zeros = replace(program, parameters=(), body=(), outputs=tuple(cleared))
    return [stage for stage in (*stages, Stage(zeros, None)) if stage.program.outputs]


def in_sequence(program: ir.Program, stages: Sequence[Stage]) -> Run:
    def run(*arrays: Any) -> tuple[Any, ...]:
        contents = dict(zip(program.parameters, arrays, strict=True))
        for part, launch, _ in stages:
            results = (launch.run if launch else replay(part))(*map(contents.get, part.parameters))
            contents.update(zip(part.outputs, results, strict=True))
        return tuple(contents[buffer] for buffer in program.outputs)

    return run
