"""Values that were never written, and whether they reach an output, an address or a branch.

A lane's mark is the number of the load that first read it from unwritten memory, or 0. A shadow
buffer holds each element's mark plus 1, so that 0, which it starts as, means "never written".
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from .. import scalars
from ..compat import dtypes_of
from ..errors import KernelError, Location
from ..program import (
    REGISTER,
    Buffer,
    Compute,
    Declare,
    For,
    If,
    Load,
    Mask,
    Operand,
    Program,
    Statement,
    Store,
    Window,
    values_read,
    walk,
)
from ..scalars import Expr, Value
from .findings import Finding, elements_of, name_of
from .history import History
from .ledger import INT32, Ledger
from .taint import MARK, marks_of

_CLEAN = np.zeros((), MARK)
_FIX = "Write those elements first, or leave them out with a mask or a valid shape."


class Unwritten:
    def __init__(self, ledger: Ledger, program: Program, given: Iterable[Buffer]) -> None:
        """`given` are the buffers whose first contents are the caller's."""
        self._ledger, self._given = ledger, set(given)
        self._marks: dict[Value, Value] = {}
        self._suspects = _suspects(program, self._given)
        self._shadows = {
            b: Buffer(f"{b.name} marks", b.shape, MARK, b.scope)
            for b in self._suspects
            if isinstance(b, Buffer)
        }
        loads = (s for s in walk(program.body) if isinstance(s, Load))
        self._origins = [load for load in loads if load.window.buffer in self._shadows]
        self._numbers = {load: number for number, load in enumerate(self._origins, 1)}
        if len(self._origins) >= np.iinfo(MARK).max:
            raise KernelError("A checked kernel has at most 65,534 loads.", "Check a smaller size.")
        # For each load, the first and last unwritten element that it most recently read.
        self._extents = Buffer("unwritten", (len(self._origins) + 1, 2), INT32, REGISTER)

    def start(self) -> None:
        for buffer, shadow in self._shadows.items():
            if buffer in self._given:
                self._ledger.store(Window.whole(shadow), 1)

    def marks(self, operand: Any) -> Operand:
        if isinstance(operand, Value):
            return self._marks.get(operand, _CLEAN)
        values = scalars.values_in(operand) if isinstance(operand, Expr) else ()
        marked = [self._marks[value] for value in values if value in self._marks]
        return self._ledger.compute("marks", _largest, *marked) if marked else _CLEAN

    def follow(self, statement: Statement) -> None:
        """Called for each statement, once the statement's own Values exist."""
        ledger = self._ledger
        self._check_control(statement)
        match statement:
            case Declare(buffer=buffer) if buffer in self._shadows and buffer not in self._given:
                ledger.declare(self._shadows[buffer])
            case Load() if statement in self._numbers:
                self._load(statement)
            case Store(window=window) if window.buffer in self._shadows:
                self._store(statement)
            case Mask(result=result) if result in self._suspects:
                marks: Any = self.marks(statement.source)
                self._marks[result] = (
                    marks if statement.is_guard else ledger.mask(marks, statement.valid, 0)
                )
            case Compute(results=results, jaxpr=jaxpr) if results[0] in self._suspects:
                widest = max(
                    map(np.dtype, dtypes_of(jaxpr.jaxpr)), key=lambda dtype: dtype.itemsize
                )
                operands = (*statement.args, *map(self.marks, statement.args))
                found = ledger.compute_all(
                    "marks", _marks_of, *operands, jaxpr=jaxpr, widest=widest
                )
                self._marks.update(zip(results, found, strict=True))

    def _shadow(self, window: Window) -> Window:
        return replace(window, buffer=self._shadows[window.buffer])

    def _load(self, load: Load) -> None:
        ledger, window, number = self._ledger, load.window, self._numbers[load]
        stored = ledger.load(self._shadow(window))
        self._marks[load.result] = ledger.compute("marks", _as_read, stored, np.array(number, MARK))
        never = ledger.mask(
            ledger.compute("never", jnp.logical_not, stored), load.lanes_used, False
        )
        with ledger.block() as noting:
            row = ledger.compute("extent", _pair, *ledger.extent(window, never))
            ledger.store(Window.box(self._extents, (number, 0), (1, 2)), row)
        ledger.when(ledger.any(never), tuple(noting))

    def _store(self, store: Store) -> None:
        ledger, shadow = self._ledger, self._shadow(store.window)
        # A sum into an unwritten element leaves it unwritten.
        old = _CLEAN + 1 if store.mode == "set" else ledger.load(shadow)
        marks = ledger.compute(
            "marks",
            _as_stored,
            self.marks(store.value),
            np.asarray(old, MARK) if store.mode == "set" else old,
            shape=shadow.shape,
        )
        ledger.store(shadow, marks, store.mask)

    def _check_control(self, statement: Statement) -> None:
        ledger = self._ledger
        if isinstance(statement, For | If):
            role, operands = (
                "a branch" if isinstance(statement, If) else "a loop's length",
                statement.operands[:1],
            )
        elif isinstance(statement, Load | Store):
            role, operands = "an address", statement.window.operands
        else:
            return
        for operand in operands:
            marks = self.marks(operand)
            if not isinstance(marks, Value):
                continue
            if isinstance(statement, Load | Store):
                window, mask = statement.window, getattr(statement, "mask", None)
                is_extent = not marks.shape and operand in window.valid
                active = np.array(True) if is_extent else ledger.active(window, window.valid, mask)
                marks = ledger.compute("marks", _largest_where, marks, active)
            self._note(marks, role, lambda: statement.site.where)

    def check_output(self, buffer: Buffer, history: History) -> None:
        """At the end of the run."""
        if buffer not in self._shadows:
            return
        ledger = self._ledger
        stored = ledger.load(Window.whole(self._shadows[buffer], (buffer.size,)))
        mark, place = ledger.compute_all("marks", _first_marked, stored)
        writer, line_of = history.writer_at(buffer, scalars.symbol(place)), history.line_of
        self._note(
            mark, f"the output {name_of(buffer)}" if buffer.name else "the result", line_of, writer
        )

    def _note(
        self, mark: Value, role: str, line_of: Callable[..., Location | None], *extra: Operand
    ) -> None:
        ledger, number = self._ledger, scalars.symbol(mark)

        def witnesses() -> list[Operand]:
            ends = (Window.box(self._extents, (number, k), (1, 1)) for k in (0, 1))
            return [number, *map(ledger.element, ends), *extra]

        def describe(number: int, first: int, last: int, *rest: int) -> Finding:
            load = self._origins[number - 1]
            buffer, where, other = load.window.buffer, load.site.where, line_of(*rest)
            elements = elements_of(buffer, first, last)
            cause = f"This reads {elements}, never written, and that reaches {role}."
            other_line = None if other == where else other
            return Finding(
                "unwritten", cause, _FIX, where, True, buffer.name, (first, last), (), other_line
            )

        ledger.note(scalars.nonzero(number), describe, witnesses)


def _suspects(program: Program, given: set[Buffer]) -> dict[Any, None]:
    """The Buffers and Values that unwritten data could reach."""
    statements = list(walk(program.body))
    found: dict[Any, None] = {
        s.buffer: None for s in statements if isinstance(s, Declare) and s.buffer not in given
    }
    known = -1
    while known != len(found):
        known = len(found)
        for statement in statements:
            if isinstance(statement, Load):
                is_marked, targets = statement.window.buffer in found, statement.defines
            elif isinstance(statement, Store):
                value_only = replace(
                    statement, window=Window.whole(statement.window.buffer), mask=None
                )
                is_marked = any(value in found for value in values_read(value_only))
                targets = (statement.window.buffer,)  # type: ignore[assignment]
            elif isinstance(statement, Mask):
                is_marked, targets = (
                    isinstance(statement.source, Value) and statement.source in found,
                    statement.defines,
                )
            else:
                is_marked, targets = (
                    any(v in found for v in values_read(statement)),
                    statement.defines,
                )
            if is_marked:
                found.update(dict.fromkeys(targets))
    return found


def _marks_of(*operands: Any, jaxpr: Any, widest: np.dtype) -> list[Any]:
    return marks_of(*operands, jaxpr=jaxpr)


def _largest(*marks: Any) -> Any:
    return functools.reduce(jnp.maximum, marks)


def _largest_where(marks: Any, active: Any) -> Any:
    return jnp.where(active, marks, _CLEAN).max()


def _as_read(stored: Any, number: Any) -> Any:
    return jnp.where(stored == 0, number, stored - 1)


def _as_stored(marks: Any, old: Any, shape: tuple[int, ...]) -> Any:
    return jnp.broadcast_to(jnp.where(old == 0, old, jnp.maximum(old, marks + 1)), shape)


def _pair(first: Any, last: Any) -> Any:
    return jnp.stack([first, last])[None]


def _first_marked(stored: Any) -> tuple[Any, Any]:
    place = jnp.where(stored > 1, jnp.arange(stored.size, dtype=INT32), stored.size - 1).min()
    return jnp.maximum(stored[place], 1) - 1, place
