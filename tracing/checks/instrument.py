"""Rewrite a Program into one that also checks itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..ir import scalars
from ..ir.effects import with_liveness
from ..ir.errors import Location, user_location
from ..ir.program import (
    Block,
    Buffer,
    Compute,
    Expect,
    For,
    Level,
    Load,
    Mask,
    Program,
    Role,
    Site,
    Statement,
    Store,
    Trap,
    has_role,
)
from ..ir.scalars import Value
from ..jaxprs.dtypes import constant, is_float
from ..replay.rounding import widen
from .bounds import check_bounds
from .findings import Finding
from .history import History
from .ledger import Ledger
from .unwritten import Unwritten


@dataclass(frozen=True)
class Checks:
    # Whether a window must lie inside its buffer, or the language lets tiles overhang.
    exact_windows: bool
    find_nans: bool = False
    keep_writers: bool = False
    # The positions of the parameters that start partly unwritten. For each, the checked Program
    # takes one more, which says of each element whether it is written.
    blank: tuple[int, ...] = ()


class Instrumented(NamedTuple):
    """After the original's outputs come the table of findings, then any `writers`."""

    program: Program
    findings: Callable[[np.ndarray], tuple[Finding, ...]]
    writers: tuple[Buffer, ...]  # The outputs for which a map of stamps is returned.
    line_of: Callable[[int], Location | None]


def instrument(program: Program, given: Iterable[Buffer], checks: Checks) -> Instrumented:
    """`given` are the buffers whose first contents are the caller's."""
    count = len(program.outputs) - bool(program.faults)
    outputs = [b for b in program.outputs[:count] if b.shape and b.size]
    walker = _Walker(program, given, outputs, checks)
    ledger, history = walker.ledger, walker.history
    ledger.at = program.body[-1].site if program.body else Site(user_location())
    walker.unwritten.start()
    walker.inline(program.body, program.outputs, is_masked=False)
    for buffer in outputs:
        walker.unwritten.check_output(buffer, history)
        history.check_filled(buffer, not checks.exact_windows and buffer in program.parameters)
    kept = tuple(outputs) if checks.keep_writers else ()
    extra = (ledger.table, *(history.writers[buffer] for buffer in kept))
    outputs_then_extra = (*program.outputs[:count], *extra, *program.outputs[count:])
    checked = replace(
        program,
        parameters=(*program.parameters, *walker.unwritten.starts.values()),
        body=ledger.finish(tuple(ledger.statements)),
        outputs=outputs_then_extra,
    )
    return Instrumented(checked, ledger.findings, kept, history.line_of)


class _Walker:
    def __init__(
        self, program: Program, given: Iterable[Buffer], outputs: list[Buffer], checks: Checks
    ) -> None:
        self.checks, self.ledger = checks, Ledger()
        self.unwritten = Unwritten(self.ledger, program, given, checks.blank)
        self.history = History(self.ledger, program, outputs)

    def inline(self, block: Block, live_after: Iterable[Buffer], is_masked: bool) -> None:
        ledger = self.ledger
        # An instruction with a run-time bit mask loads lanes that it may not use.
        masked = {s.site for s in block if has_role(s, Role.LANE_MASK)}
        for statement, live in with_liveness(block, live_after):
            ledger.at = statement.site
            has_bit_mask = is_masked or statement.site in masked
            if isinstance(statement, Expect):
                if statement.is_error or not isinstance(statement, Trap):
                    self._expect(statement)
            elif statement.blocks:
                self.unwritten.follow(statement)
                self._control(statement, live, has_bit_mask and isinstance(statement, For))
            else:
                self._simple(statement, has_bit_mask)

    def _simple(self, statement: Statement, has_bit_mask: bool) -> None:
        ledger = self.ledger
        if (
            isinstance(statement, Load | Store)
            and statement.window.buffer.scope.level is not Level.SCALAR
        ):
            if isinstance(statement, Store) or not has_bit_mask:
                check_bounds(ledger, statement, self.checks.exact_windows)
            self.history.follow(statement)
        if self.checks.find_nans and isinstance(statement, Mask):
            statement = replace(statement, is_optional=False)  # Padding must not make the NaN.
        if (
            self.checks.find_nans
            and isinstance(statement, Load)
            and is_float(statement.result.dtype)
        ):
            lanes, one = ledger.load(statement.window), constant(1, statement.result.dtype)
            ledger.emit(Mask(statement.site, statement.result, lanes, statement.window.valid, one))
        else:
            ledger.emit(statement)
        self.unwritten.follow(statement)
        if self.checks.find_nans and isinstance(statement, Compute):
            self._find_nans(statement)

    def _control(self, statement: Statement, live: frozenset[Buffer], is_masked: bool) -> None:
        ledger, blocks = self.ledger, []
        if isinstance(statement, For):
            iteration = self.history.begin(statement, live)
            name = "core" if statement.kind == "cores" else statement.index.name
            ledger.loops.append(
                (name, statement.start + statement.step * scalars.symbol(statement.index))
            )
            with ledger.block() as body, iteration():
                self.inline(statement.body, live, is_masked)
            ledger.loops.pop()
            blocks.append(tuple(body))
        else:
            for block in statement.blocks:
                with ledger.block() as arm:
                    self.inline(block, live, is_masked)
                blocks.append(tuple(arm))
        ledger.emit(statement.with_blocks(blocks))

    def _expect(self, expect: Expect) -> None:
        def describe(*numbers: int) -> Finding:
            finding = expect.describe(*numbers)
            if isinstance(finding, Finding):
                return replace(finding, where=expect.site.where)
            cause, fix = finding
            return Finding("rule", cause, fix, expect.site.where, expect.is_error)

        self.ledger.note(scalars.equal(expect.condition, 0), describe, lambda: expect.witnesses)

    def _find_nans(self, compute: Compute) -> None:
        ledger = self.ledger
        inputs = [
            x for x in compute.args if isinstance(x, Value | np.ndarray) and is_float(x.dtype)
        ]
        results = [result for result in compute.results if is_float(result.dtype)]
        if len(results) == 1 and compute.role not in (Role.REINTERPRET, Role.VIEW, Role.FILL):
            marks = self.unwritten.marks(results[0])
            code = scalars.symbol(ledger.compute("nan", _made_special, *results, marks, *inputs))
            describe = functools.partial(_describe_nan, compute)
            ledger.note(scalars.nonzero(code), describe, lambda: [code])


def _made_special(result: Array, marks: Array, *inputs: Array) -> Array:
    """2 if the result has a NaN that no input had; else 1 if so with an infinity; else 0."""

    def has(test: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        return jnp.array([test(widen(x)).any() for x in arrays], bool).any()

    result = jnp.where(marks == 0, widen(result), 0)
    is_new = [has(test, [result]) & ~has(test, inputs) for test in (jnp.isinf, jnp.isnan)]
    return jnp.where(is_new[1], 2, is_new[0]).astype(np.int32)


def _describe_nan(compute: Compute, code: int) -> Finding:
    special = "a NaN" if code == 2 else "an infinity"
    cause = f"{compute.name} makes {special} that its operands did not hold."
    fix = "Look for an overflow, a division by zero, or an operand outside the op's domain."
    return Finding("nan", cause, fix, compute.site.where, is_error=False)
