"""Traps: the few rules that a plain run on CPU tests too, such as an index inside its tensor.

Range analysis removes those that cannot fail. Each of the others gets one element of a status, an
extra output, and stores there what broke it:

    trap(0 <= i < 4, witness i)    becomes    if not 0 <= i < 4: status[k] = i

The run goes on, as safely as without. One store says all of a failure, so threads need no lock.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..analysis.extremes import Extremes
from ..analysis.slices import backward_slice
from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import reads
from ..ir.errors import KernelError
from ..ir.rewriting import rewritten
from ..ir.scalars import INT32_MAX, INT32_MIN, Index, Value

# A witness is reported as at most this.
LARGEST = INT32_MAX - 1


def traps_in(program: ir.Program) -> dict[ir.Trap, Index]:
    """Each trap that may fail, with a condition on the free sizes under which it cannot."""
    statements = list(ir.walk(program.body))
    traps = [s for s in statements if isinstance(s, ir.Trap)]
    counts = {s.index: s.count for s in statements if isinstance(s, ir.For)}
    extremes = Extremes(ir.defined_in(program.body) if traps else (), counts)
    safe = {holds: extremes.least(holds) for holds in {trap.condition for trap in traps}}
    return {trap: safe[trap.condition] for trap in traps if safe[trap.condition] != 1}


def with_status(program: ir.Program, traps: Sequence[ir.Trap]) -> ir.Program:
    """The Program with a last output that is all zeros unless one of these traps fails."""
    status = ir.Buffer("status", (len(traps),), np.dtype(np.int32), ir.STATUS)
    places = {trap: k for k, trap in enumerate(traps)}

    def change(statement: ir.Statement) -> Iterator[ir.Statement]:
        if not isinstance(statement, ir.Trap):
            yield statement
        elif statement in places:
            witness = scalars.clamp(statement.witnesses[0], INT32_MIN, LARGEST)
            window = ir.Window.box(status, [places[statement]], [1], [1 - statement.condition])
            yield ir.Store(statement.site, window, witness + scalars.less_equal(0, witness))

    body = rewritten(program.body, change)
    return replace(program, body=body, outputs=(*program.outputs, status))


def status_alone(program: ir.Program) -> ir.Program:
    """Of a Program `with_status`, just what the status needs, and the parameters that it reads."""
    quiet = rewritten(program.body, lambda s: [] if isinstance(s, ir.Print) else [s])
    body = backward_slice(quiet, program.outputs[-1:])
    parameters = tuple(filter(reads(body).__contains__, program.parameters))
    return replace(program, parameters=parameters, body=body, outputs=program.outputs[-1:])


def raise_first(
    traps: Sequence[ir.Trap], sizes: Mapping[Value, int], status: Any, aftermath: str = ""
) -> None:
    """Raise the error of the first trap that failed. A batch has a status for each member."""
    codes = np.asarray(status).reshape(-1, len(traps))
    for member, k in np.argwhere(codes)[:1]:
        trap, code = traps[k], int(codes[member, k])
        lengths = (scalars.substitute(length, sizes) for length in trap.witnesses[1:])
        cause, fix = trap.describe(code - (code > 0), *lengths)
        raise KernelError(cause, f"{fix} {aftermath}", trap.site.where)
