"""Structure the control flow: break, continue and return become flags that branches and loops test.

for i: (if c: break); f(i)    becomes    for i until stop: (if c: stop = 1); (if not stop: f(i))
"""

from __future__ import annotations

from typing import NamedTuple

from ...tracing.ir.errors import Location
from .._tree import (
    ONE,
    ZERO,
    Assign,
    Command,
    Commands,
    IfScope,
    Jump,
    Loop,
    ScalarOp,
    Variable,
    map_blocks,
    walk,
)


class _Nesting(NamedTuple):
    """A loop, or the program. `skip` ends the pass, and `stop` the loop, or just this core."""

    kind: str
    skip: Variable
    stop: Variable


def _level(kind: str) -> _Nesting:
    return _Nesting(kind, Variable("skip", "int32"), Variable("stop", "int32"))


def _sets(nodes: Commands, flag: Variable) -> bool:
    return any(isinstance(node, Assign) and node.variable is flag for node in walk(nodes))


def _cleared(where: Location, flag: Variable, nodes: Commands) -> Commands:
    return (Assign(where, flag, ZERO, declares=True),) if _sets(nodes, flag) else ()


def without_jumps(body: Commands) -> Commands:
    if not any(isinstance(node, Jump) for node in walk(body)):
        return body
    program = _level("program")
    lowered = _block(body, (program,))
    return (*_cleared(body[0].where, program.skip, lowered), *lowered)


def _block(nodes: Commands, levels: tuple[_Nesting, ...]) -> Commands:
    skip = levels[-1].skip
    parts: list[list[Command]] = [[]]
    for node in nodes:
        lowered = _node(node, levels)
        parts[-1] += lowered
        if _sets(lowered, skip):
            parts.append([])
    goes_on = ScalarOp("eq", (skip, ZERO), "int32")
    guarded = (IfScope(rest[0].where, goes_on, tuple(rest)) for rest in parts[1:] if rest)
    return (*parts[0], *guarded)


def _node(node: Command, levels: tuple[_Nesting, ...]) -> Commands:
    if isinstance(node, Jump):
        return tuple(Assign(node.where, flag, ONE) for flag in _flags(node, levels))
    if not isinstance(node, Loop):
        return (map_blocks(node, lambda block: _block(block, levels)),)
    level = _level(node.kind)
    body = _block(node.body, (*levels, level))
    stop = _cleared(node.where, level.stop, body)
    body = (*_cleared(node.where, level.skip, body), *body)
    loop = node._replace(body=body, until=level.stop if stop else None)
    return (loop._replace(body=(*stop, *body)),) if node.kind == "cores" else (*stop, loop)


def _flags(jump: Jump, levels: tuple[_Nesting, ...]) -> list[Variable]:
    flags = []
    for level in reversed(levels):
        flags.append(level.skip)
        if (level.kind, jump.kind) == ("cores", "return"):
            flags.append(level.stop)
        if level.kind in ("cores", "program") or (level.kind, jump.kind) == ("serial", "continue"):
            break
        flags.append(level.stop)
        if (level.kind, jump.kind) == ("serial", "break"):
            break
    return flags
