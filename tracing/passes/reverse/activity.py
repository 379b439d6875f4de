"""Which Values and buffers lie between the inputs that move and the outputs that are asked for."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

from ...analysis.slices import Holder, closure
from ...ir.program import Block, Buffer, Compute, Load, Mask, Operand, Statement, Store, walk
from ...jaxprs.dtypes import is_float
from .operations import floats_among, pullback


def varied(block: Block, inputs: Iterable[Buffer]) -> dict[Holder, set[Holder]]:
    """Whatever has a tangent when `inputs` have one, with the holders it gets that from.

    Raises if one of the operations on the way has no derivative.
    """
    users: dict[Holder, list[Statement]] = collections.defaultdict(list)
    for statement in walk(block):
        sources = [statement.window.buffer] if isinstance(statement, Load) else statement.operands
        for source in sources:
            if isinstance(source, Holder):
                users[source].append(statement)
    found: dict[Holder, set[Holder]] = {buffer: set() for buffer in inputs}
    pending = list(found)
    while pending:
        source = pending.pop()
        for target in (t for user in users[source] for t in _targets(user, source)):
            if target not in found:
                pending.append(target)
            found.setdefault(target, set()).add(source)
    return found


def _targets(statement: Statement, source: Holder | Operand) -> list[Holder]:
    match statement:
        case Load() | Mask():
            return [statement.result]
        case Store(window=window) if statement.value is source and is_float(window.buffer.dtype):
            return [window.buffer]
        case Compute(results=results) if floats := floats_among(results):
            if any(statement.args[k] is source for k in pullback(statement.jaxpr, floats).reached):
                return [results[k] for k in floats]
    return []


def active(sources: Mapping[Holder, set[Holder]], outputs: Iterable[Buffer]) -> set[Holder]:
    """Of what is `varied`, all that leads to these outputs."""
    return closure((buffer for buffer in outputs if buffer in sources), sources)
