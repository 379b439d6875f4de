"""Have a checked run report a Scalar that is read before anything has set it.

Where the order of statements does not settle that, the Scalar gets a flag that says so.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ...tracing.checks.findings import Finding
from ...tracing.ir.errors import Location
from ...tracing.ir.scalars import Index
from .. import _tree as tree
from .._tree import Assign, Command, Commands, IfScope, InstructionCall, Jump, Loop, Variable
from .machine import Machine


def _describe(name: str, declared: Location) -> Finding:
    cause = f"This reads the Scalar `{name}`, which nothing has set. On the chip it holds anything."
    fix = "Give it an init_value, or call set_as on every path that leads here."
    return Finding("unwritten", cause, fix, declared, tensor=name, other=declared)


def _expect_set(machine: Machine, is_set: Index, name: str, declared: Location) -> None:
    machine.recorder.expect(is_set, functools.partial(_describe, name, declared))


def _reads_and_writes(node: Command) -> tuple[list[Variable], list[Variable]]:
    """Of the node itself, without its blocks."""
    if isinstance(node, Assign):
        head: object = node.value
    else:
        head = tree.map_blocks(node, lambda _: ())
    parts = list(tree.parts(head))
    written = [part.variable for part in parts if isinstance(part, tree.Assigned)]
    read = [part for part in parts if isinstance(part, Variable)]
    for variable in written:
        read.remove(variable)
    return list(dict.fromkeys(read)), [node.variable] if isinstance(node, Assign) else written


def with_unset_checks(body: Commands, unset: Mapping[Variable, Location]) -> Commands:
    """`unset` are the Scalars that are declared without a value, and where."""
    flags: dict[Variable, Variable] = {}

    def checked(nodes: Commands, doubtful: set[Variable]) -> Commands:
        """`doubtful` are those that may not be set, which the nodes update."""
        done: list[Command] = []
        for node in nodes:
            read, written = _reads_and_writes(node)
            for variable in filter(doubtful.__contains__, read):
                flag = flags.setdefault(variable, Variable(f"{variable.name}_is_set", "int32"))
                done.append(
                    InstructionCall(node.where, "Scalar", _expect_set, (flag, *names[variable]))
                )
            if isinstance(node, IfScope):
                arms = set(doubtful), set(doubtful)
                then, otherwise = map(checked, tree.blocks_of(node), arms)
                node = node._replace(then=then, otherwise=otherwise)
                doubtful &= arms[0] | arms[1]
            elif isinstance(node, Loop):
                jumps = any(isinstance(inner, Jump) for inner in tree.walk(node.body))
                after = doubtful if node.variable.values and not jumps else set(doubtful)
                node = node._replace(body=checked(node.body, after))
            done.append(node)
            declares = isinstance(node, Assign) and node.declares
            for variable in filter(unset.__contains__, written):
                if variable in flags and (declares or variable in doubtful):
                    value = tree.ZERO if declares else tree.ONE
                    done.append(Assign(node.where, flags[variable], value, declares))
                (doubtful.add if declares else doubtful.discard)(variable)
        return tuple(done)

    if not unset:
        return body
    names = {variable: (variable.name, where) for variable, where in unset.items()}
    checked(body, set())  # Finds which Scalars need a flag.
    return checked(body, set()) if flags else body
