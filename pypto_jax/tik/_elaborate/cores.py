"""Privatise each core's on-chip state, though the cores run one after another.

Code before a block_num loop runs once, and every core starts from what it left. Code after one runs
once too, unless it uses what the cores left on chip: then each core runs it. A barrier is loop
fission:

    for core: (A; barrier; B)    becomes    for core: (A; save); for core: (restore; B)
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.errors import KernelError
from ...tracing.ir.program import Buffer, Level, Scope, Window
from ...tracing.ir.scalars import Index
from .. import _tree as tree
from .._tree import (
    Assign,
    Assignable,
    Barrier,
    Command,
    Commands,
    IfScope,
    InstructionCall,
    Loop,
    TensorStorage,
    Variable,
)
from .machine import Machine

SAVED = Scope("saved", Level.GLOBAL)
MAX_SAVED_BYTES = 2**28


def separate_cores(body: Commands) -> Commands:
    return _block(body, body)


def _changed_outer(loop: Any) -> list[Assignable]:
    """The private state that a loop changes but does not declare."""
    own = {tree.declared_by(node) for node in tree.walk(loop.body)}
    return [s for s in tree.written(loop.body) if tree.is_private(s) and s not in own]


def _has(nodes: Commands, test: Any) -> bool:
    return any(map(test, tree.walk(nodes)))


def _is_barrier(node: Command) -> bool:
    return isinstance(node, Barrier)


def _block(nodes: Commands, program: Commands) -> Commands:
    done: list[Command] = []
    position = 0
    while position < len(nodes):
        node = nodes[position]
        position += 1
        if isinstance(node, Loop) and node.kind == "cores":
            loop, taken = _with_followers(node, nodes[position:])
            done += _phases(loop, _touched_before(program, node))
            position += taken
        else:
            done.append(tree.map_blocks(node, lambda block: _block(block, program)))
    return tuple(done)


def _touched_before(program: Commands, loop: Loop) -> set[Assignable]:
    """What may have been written when the loop is reached."""
    earlier = []
    for node in tree.walk(program):
        if node is loop:
            break
        if isinstance(node, InstructionCall):
            earlier.append(node)
        elif isinstance(node, Loop) and _has(node.body, lambda inner: inner is loop):
            earlier.append(node)  # type: ignore[arg-type]
    return set(tree.written(tuple(earlier)))


def _is_reset(node: Command) -> bool:
    return isinstance(node, Assign) and isinstance(node.value, tree.Const)


def _with_followers(loop: Loop, rest: Commands) -> tuple[Loop, int]:
    """The loop, grown by the nodes after it that need each core's state; and their number."""
    # A Scalar that every core leaves at one immediate, as set_atomic_add(0) does, is shared.
    last = {state: node for node in loop.body for state in tree.written((node,))}
    changed, taken = {s for s in _changed_outer(loop) if not _is_reset(last[s])}, 0
    for position, node in enumerate(rest):
        is_cores = isinstance(node, Loop) and (node.kind, node.stop) == ("cores", loop.stop)
        if _has((node,), tree.is_core_loop) and not is_cores:
            break
        if changed & _needed((node,)):
            taken = position + 1
        if taken > position or is_cores:
            changed.update(filter(tree.is_private, tree.written((node,))))
        if isinstance(node, Assign) and taken <= position:
            changed.discard(node.variable)
    body, returned = [*loop.body], [loop.until]
    for position, node in enumerate(rest[:taken]):
        if not position or tree.is_core_loop(node) or tree.is_core_loop(rest[position - 1]):
            body.append(Barrier(node.where))
        commands: Commands = (node,)
        if isinstance(node, Loop) and node.kind == "cores":
            commands = Assign(node.where, node.variable, loop.variable, declares=True), *node.body
        for flag in filter(None, returned):
            goes_on = tree.ScalarOp("eq", (flag, tree.ZERO), "int32")
            commands = tuple(
                s if _is_barrier(s) else IfScope(s.where, goes_on, (s,)) for s in commands
            )
        body += commands
        if isinstance(node, Loop) and node.kind == "cores":
            returned.append(node.until)
    return loop._replace(body=tuple(body), until=None), taken


def _needed(nodes: Commands) -> set[Assignable]:
    """What the nodes may read before they replace it."""
    needed: set[Assignable] = set()
    for node in reversed(nodes):
        if isinstance(node, Assign):
            needed.discard(node.variable)
            needed.update(tree.mentioned(node.value))
            continue
        blocks = tree.blocks_of(node)
        needed.update(tree.mentioned(tree.map_blocks(node, lambda _: ())), *map(_needed, blocks))
        needed.discard(tree.declared_by(node))
    return needed


def _phases(loop: Loop, touched: set[Assignable]) -> Iterator[Command]:
    """The loop, split at its barriers."""
    where, outer = loop.where, _changed_outer(loop)
    restores: list[Command] = []
    for state in outer:
        if isinstance(state, Variable):
            copy = Variable(state.name, state.dtype)
            yield Assign(where, copy, state, declares=True)
            restores.append(Assign(where, state, copy))
        elif state in touched:
            key = object()
            yield _saved(loop, state, key, tree.ZERO, tree.ONE)
            restores.append(_restored(loop, state, key, tree.ZERO, tree.ONE))
        else:
            restores.append(InstructionCall(where, "for_range", _clear, (state,)))
    body = (*restores, *loop.body)
    if not _has(body, _is_barrier):
        yield loop._replace(body=body)
        return
    private = {*tree.written(body), *map(tree.declared_by, tree.walk(body))} - {None}
    varying = {state for state in private if state and tree.is_private(state)} | {loop.variable}
    yield from _split(loop, body, varying, set(), object())


def _split(
    loop: Loop,
    nodes: Commands,
    varying: set[Assignable],
    needed_later: set[Assignable],
    key: object,
) -> Iterator[Command]:
    start = 0
    for position, node in enumerate((*nodes, Barrier(loop.where))):
        if not _has((node,), _is_barrier):
            continue
        phase, later = nodes[start:position], needed_later | _needed(nodes[position:])
        start = position + 1
        if phase:
            shared = [s for s in tree.mentioned(phase) if s in varying and s is not loop.variable]
            # A Scalar that the phase only may assign must not keep the last core's value.
            is_set = {command.variable for command in phase if isinstance(command, Assign)}
            passed_on = {s for s in later if isinstance(s, Variable)} - is_set
            place, needed = (key, loop.variable, loop.stop), _needed(phase) | passed_on
            restores = [_restored(loop, s, *place) for s in shared if s in needed]
            saves = [_saved(loop, s, *place) for s in shared if s in later]
            yield loop._replace(body=(*restores, *phase, *saves))
        if isinstance(node, Loop | IfScope):
            head = tree.mentioned(tree.map_blocks(node, lambda _: ()))
            if varying & set(head) - {tree.declared_by(node)}:
                raise KernelError(
                    "A block_barrier is under a loop or branch that depends on the core's own "
                    "Scalars or tensors, so not every core is known to reach it.",
                    "Compute the bound or condition before the block_num loop.",
                    node.where,
                )
            inner = varying - {tree.declared_by(node)}
            yield tree.map_blocks(
                node,
                lambda block: tuple(_split(loop, block, inner, later, key)),  # noqa: B023
            )


def _saved(
    loop: Loop, state: Assignable, key: object, core: tree.Term, cores: tree.Term
) -> InstructionCall:
    label = tree.Assigned(state) if isinstance(state, Variable) else state
    return InstructionCall(loop.where, "for_range", _save, (label, key, core, cores))


def _restored(
    loop: Loop, state: Assignable, key: object, core: tree.Term, cores: tree.Term
) -> InstructionCall:
    return _saved(loop, state, key, core, cores)._replace(run=_restore)


def _row(machine: Machine, state: Any, key: object, core: Index, cores: Index) -> Window:
    """Where one core's copy of a tensor or Scalar is kept."""
    if isinstance(state, TensorStorage):
        buffer = machine.memory.buffers[state]
        name, size, dtype = state.name, buffer.size, buffer.dtype
    else:
        name, size, dtype = state.variable.name, 1, np.dtype(state.variable.dtype)
    if (state, key) not in machine.banks:
        bank = Buffer(name, (min(scalars.bounds(cores)[1], 65535) * size,), dtype, SAVED)
        if bank.nbytes > MAX_SAVED_BYTES:
            raise KernelError(
                f"Keeping {name} for every core takes more than {MAX_SAVED_BYTES} bytes.",
                "Give block_num as a Python number, or declare it between the barriers.",
                machine.recorder.where,
            )
        machine.banks[state, key] = bank
    return Window.box(machine.banks[state, key], (core * size,), (size,))


def _save(machine: Machine, state: Any, *place: Any) -> None:
    row = _row(machine, state, *place)
    value: Any
    if isinstance(state, TensorStorage):
        value = machine.recorder.load(Window.whole(machine.memory.buffers[state]))
    else:
        value = machine.scalars.array(machine.variables.get(state.variable), state.variable.dtype)
    machine.recorder.store(row, machine.memory.recast(value, row.shape, row.buffer.dtype))


def _restore(machine: Machine, state: Any, *place: Any) -> None:
    value = machine.recorder.load(_row(machine, state, *place))
    if isinstance(state, TensorStorage):
        machine.recorder.store(Window.whole(machine.memory.buffers[state]), value)
    else:
        value = machine.memory.recast(value, (), value.dtype)
        machine.assign(state, machine.scalars.number(value))


def _clear(machine: Machine, storage: TensorStorage) -> None:
    machine.recorder.declare(machine.memory.buffers[storage])
