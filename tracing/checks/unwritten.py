"""Shadow memory for uninitialised values, as in MemorySanitizer.

To read unwritten memory is no fault, until the value reaches an output, an address or a branch:

    t[0:4] = a; b = t[0:8]    is fine with y[0:4] = b[0:4], and a finding with y[0:8] = b

A lane's mark is the number of the load that first read it from unwritten memory, or 0. A shadow
buffer holds each element's mark plus 1, so that 0, which it starts as, means "never written".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..analysis.coverage import early_reads
from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import writes
from ..ir.errors import KernelError, Location
from ..ir.scalars import IndexExpr, Value
from ..jaxprs.dtypes import widest_in
from .findings import Finding, elements_of, name_of
from .history import History
from .ledger import INT32, Ledger
from .taint import MARK, largest, largest_where, marks_of

_CLEAN = np.zeros((), MARK)
_FIX = "Write those elements first, or leave them out with a mask or a valid shape."
_EMPTY_FIX = "It comes from `torch.empty`. Write those elements first, or use `torch.zeros`."


class Unwritten:
    def __init__(
        self, ledger: Ledger, program: ir.Program, given: Iterable[ir.Buffer], blank: Iterable[int]
    ) -> None:
        """`given` are the buffers whose first contents are the caller's. See `Checks.blank`."""
        blanks = (program.parameters[k] for k in blank)
        self.starts = {b: replace(b, name=f"{b.name} written", dtype=MARK) for b in blanks}
        self._ledger, self._given = ledger, set(given) - self.starts.keys()
        self._marks: dict[Value, Value] = {}
        self._early = early_reads(program.body, {*writes(program.body), *self.starts} - self._given)
        self._suspects = _suspects(program, self._early, self.starts)
        moves = list(ir.accesses(program.body))
        shadowed = dict.fromkeys(s.window.buffer for s in moves if s in self._suspects)
        self._shadows = {b: ir.Buffer(f"{b.name} marks", b.shape, MARK, b.scope) for b in shadowed}
        self._origins = [s for s in moves if s.window.buffer in shadowed and _reads(s)]
        self._numbers = {access: number for number, access in enumerate(self._origins, 1)}
        if len(self._origins) >= np.iinfo(MARK).max:
            raise KernelError("A checked kernel has at most 65,534 loads.", "Check a smaller size.")
        # For each load, the first and last unwritten element that it most recently read.
        self._extents = ir.Buffer("unwritten", (len(self._origins) + 1, 2), INT32, ir.REGISTER)

    def start(self) -> None:
        for buffer, shadow in self._shadows.items():
            if buffer in self._given:
                self._ledger.store(ir.Window.whole(shadow), 1)
            elif buffer in self.starts:
                start = self._ledger.load(ir.Window.whole(self.starts[buffer]))
                self._ledger.store(ir.Window.whole(shadow), start)

    def marks(self, operand: ir.Operand) -> ir.Operand:
        if isinstance(operand, Value):
            return self._marks.get(operand, _CLEAN)
        values = scalars.values_in(operand) if isinstance(operand, IndexExpr) else ()
        marked = [self._marks[value] for value in values if value in self._marks]
        return self._ledger.compute("marks", largest, *marked) if marked else _CLEAN

    def follow(self, statement: ir.Statement) -> None:
        """Called for each statement, once the statement's own Values exist."""
        ledger = self._ledger
        self._check_control(statement)
        match statement:
            case ir.Declare(buffer=buffer) if buffer in self._shadows and buffer not in self._given:
                ledger.declare(self._shadows[buffer])
            case ir.Load() if statement in self._suspects:
                self._marks[statement.result] = self._read(statement)
            case ir.Store(window=window) if window.buffer in self._shadows:
                self._store(statement)
            case ir.Mask(result=result) if result in self._suspects:
                marks: Any = self.marks(statement.source)
                valid = result.shape if statement.is_optional else statement.valid
                self._marks[result] = ledger.mask(marks, valid, 0)
            case ir.Compute(results=results, jaxpr=jaxpr) if results[0] in self._suspects:
                operands = (*statement.args, *map(self.marks, statement.args))
                static = {"jaxpr": jaxpr, "widest": widest_in(jaxpr)}
                found = ledger.compute_all("marks", marks_of, *operands, **static)
                self._marks.update(zip(results, found, strict=True))

    def _shadow(self, window: ir.Window) -> ir.Window:
        return replace(window, buffer=self._shadows[window.buffer])

    def _read(self, access: ir.Load | ir.Store) -> Value:
        """The marks of the lanes that a load, or a store that adds, reads."""
        ledger, window, number = self._ledger, access.window, self._numbers[access]
        stored = ledger.load(self._shadow(window))
        if access in self._early or not all(map(window.is_inside, range(len(window.frame)))):
            used = access.lanes_used if isinstance(access, ir.Load) else window.valid
            never = ledger.mask(ledger.compute("never", jnp.logical_not, stored), used, False)
            with ledger.block() as noting:
                row = ledger.compute("extent", _pair, *ledger.extent(window, never))
                ledger.store(ir.Window.box(self._extents, (number, 0), (1, 2)), row)
            ledger.when(ledger.any(never), tuple(noting))
        return ledger.compute("marks", _as_read, stored, np.array(number, MARK))

    def _store(self, store: ir.Store) -> None:
        ledger, shadow = self._ledger, self._shadow(store.window)
        marks = [self.marks(store.value), *([self._read(store)] if _reads(store) else [])]
        stored = ledger.compute("marks", _as_stored, *marks, shape=shadow.shape)
        ledger.store(shadow, stored, store.mask)

    def _check_control(self, statement: ir.Statement) -> None:
        ledger = self._ledger
        if isinstance(statement, ir.For | ir.If):
            role = "a branch" if isinstance(statement, ir.If) else "a loop's length"
            operands = statement.operands[:1]
        elif isinstance(statement, ir.Load | ir.Store):
            role, operands = "an address", statement.window.operands
        else:
            return
        for operand in operands:
            marks = self.marks(operand)
            if not isinstance(marks, Value):
                continue
            if isinstance(statement, ir.Load | ir.Store):
                window, mask = statement.window, getattr(statement, "mask", None)
                is_extent = not marks.shape and operand in window.valid
                active = np.array(True) if is_extent else ledger.active(window, window.valid, mask)
                marks = ledger.compute("marks", largest_where, marks, active)
            self._note(marks, role, lambda: statement.site.where)

    def check_output(self, buffer: ir.Buffer, history: History) -> None:
        """At the end of the run."""
        if buffer not in self._suspects:
            return
        ledger = self._ledger
        stored = ledger.load(ir.Window.whole(self._shadows[buffer], (buffer.size,)))
        mark, place = ledger.compute_all("marks", _first_marked, stored)
        writer, line_of = history.writer_at(buffer, scalars.symbol(place)), history.line_of
        self._note(
            mark, f"the output {name_of(buffer)}" if buffer.name else "the result", line_of, writer
        )

    def _note(
        self, mark: Value, role: str, line_of: Callable[..., Location | None], *extra: ir.Operand
    ) -> None:
        ledger, number = self._ledger, scalars.symbol(mark)

        def witnesses() -> list[ir.Operand]:
            ends = (ir.Window.box(self._extents, (number, k), (1, 1)) for k in (0, 1))
            return [number, *map(ledger.element, ends), *extra]

        def describe(number: int, first: int, last: int, *rest: int) -> Finding:
            load = self._origins[number - 1]
            buffer, where, other = load.window.buffer, load.site.where, line_of(*rest)
            elements = elements_of(buffer, first, last)
            cause = f"This reads {elements}, never written, and that reaches {role}."
            fix = _EMPTY_FIX if buffer in self.starts else _FIX
            other_line = None if other == where else other
            return Finding(
                "unwritten", cause, fix, where, True, buffer.name, (first, last), (), other_line
            )

        ledger.note(scalars.nonzero(number), describe, witnesses)


def _reads(access: ir.Load | ir.Store) -> bool:
    return isinstance(access, ir.Load) or access.mode != "set"


def _suspects(
    program: ir.Program, early: set[ir.Load | ir.Store], blank: Iterable[ir.Buffer]
) -> set[Any]:
    """The loads, stores, Values and Buffers that unwritten data could reach."""
    statements = list(ir.walk(program.body))
    declared = {statement.buffer for statement in statements if isinstance(statement, ir.Declare)}
    declared.update(blank)
    found: set[Any] = {access for access in early if access.window.buffer in declared}
    known = -1
    while known != len(found):
        known = len(found)
        for statement in statements:
            if statement in found or not found.isdisjoint(_data_of(statement)):
                targets = [statement.window.buffer] if isinstance(statement, ir.Store) else []
                found.update([statement, *statement.defines, *targets])
    return found


def _data_of(statement: ir.Statement) -> Iterable[Any]:
    """What flows into a statement's result, as against what steers it."""
    if isinstance(statement, ir.Load):
        return [statement.window.buffer]
    if isinstance(statement, ir.Store):
        whole = ir.Window.whole(statement.window.buffer)
        return ir.values_read(replace(statement, window=whole, mask=None))
    if isinstance(statement, ir.Mask):
        return ir.values_read(replace(statement, valid=()))
    return ir.values_read(statement) if isinstance(statement, ir.Compute) else ()


def _as_read(stored: Array, number: Array) -> Array:
    return jnp.where(stored == 0, number, stored - 1)


def _as_stored(*marks: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(largest(*marks) + 1, shape)


def _pair(first: Array, last: Array) -> Array:
    return jnp.stack([first, last])[None]


def _first_marked(stored: Array) -> tuple[Any, Any]:
    place = jnp.where(stored > 1, jnp.arange(stored.size, dtype=INT32), stored.size - 1).min()
    return jnp.maximum(stored[place], 1) - 1, place
