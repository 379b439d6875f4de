"""What a TIK program records: terms, which are evaluated where they are used, and nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._ascend.chips import GM, Memory
from ..tracing.ir.errors import Location


@dataclass(eq=False)
class Lifetime:
    """A TIK scope of the program `owner`. What is declared in it is usable while it is open."""

    owner: object
    is_open: bool = True


@dataclass(eq=False)
class Variable:
    """A Scalar, an InputScalar, a loop variable or a flag of our own."""

    name: str
    dtype: str
    lifetime: Lifetime | None = None
    values: range | None = None  # Those of a loop variable with immediate bounds.


@dataclass(eq=False)
class TensorStorage:
    """The memory behind a Tensor and its views. `size` is None if the shape varies."""

    name: str
    dtype: str
    memory: Memory
    size: int | None
    where: Location
    lifetime: Lifetime | None = None
    max_bytes: int | None = None
    is_workspace: bool = False
    is_atomic_add: bool = False
    # How far into it, in bytes, the program is certain to reach, and on which line.
    furthest: tuple[int, Location] | None = field(default=None, repr=False)
    furthest_write: tuple[int, Location] | None = field(default=None, repr=False)
    # On chip: how many times over it takes space, its memory's size, and the scopes around it.
    copies: int = 1
    capacity: int = 0
    scopes: tuple[Lifetime, ...] = field(default=(), repr=False)


class Const(NamedTuple):
    """An immediate. A "size" counts lanes, so it is the last thing to be made a run-time value."""

    value: Any
    kind: Literal["int", "float", "size"]


class Sum(NamedTuple):
    """`const + sum(weight * term)`, in an integer dtype."""

    terms: tuple[tuple[Term, int], ...]
    const: Term
    dtype: str


class ScalarOp(NamedTuple):
    """An operation on arguments that are first converted to `dtype`."""

    name: str
    args: tuple[Term, ...]
    dtype: str


class Table(NamedTuple):
    values: tuple[Any, ...]
    position: Term


class Bounded(NamedTuple):
    """A run-time parameter, and the range that the chip allows it."""

    term: Term
    role: str
    lo: int
    hi: int


class Addressing(NamedTuple):
    """Elements at `offset + sum(j * stride)`, for each `j` below its axis's count.

    Offsets and strides count elements of `dtype`, which need not be the storage's own.
    """

    storage: TensorStorage
    dtype: str
    offset: Term
    axes: tuple[tuple[Term, Term], ...] = ()
    is_target: bool = False
    alignment: int = 1


class ElementRead(NamedTuple):
    """The value of one lane."""

    lanes: Addressing


class Typed(NamedTuple):
    """A term as a 0-d array of `dtype`."""

    term: Term
    dtype: str


class Assigned(NamedTuple):
    """A Variable that an instruction sets."""

    variable: Variable


Term = Const | Variable | Sum | ScalarOp | Table | Bounded | ElementRead


class InstructionCall(NamedTuple):
    """An instruction: `run(machine, *args)`, with each term among `args` evaluated."""

    where: Location
    name: str
    run: Callable[..., None]
    args: tuple[Any, ...]


class Assign(NamedTuple):
    where: Location
    variable: Variable
    value: Term
    declares: bool = False
    is_initial: bool = False  # `evaluates` replaces this value.


class Allocate(NamedTuple):
    """Allocate a tensor. If its fit is not yet known, `room` is the bytes that are left."""

    where: Location
    storage: TensorStorage
    size: Term | int
    room: Term | None = None


class Loop(NamedTuple):
    """A "rolled" loop stands for a run of statements that a Python loop recorded."""

    where: Location
    variable: Variable
    start: Term
    stop: Term
    body: Commands
    kind: Literal["serial", "cores", "rolled"] = "serial"
    until: Variable | None = None


class IfScope(NamedTuple):
    where: Location
    condition: Term
    then: Commands
    otherwise: Commands = ()


class Jump(NamedTuple):
    where: Location
    kind: Literal["break", "continue", "return"]


class Barrier(NamedTuple):
    where: Location


Command = InstructionCall | Assign | Allocate | Loop | IfScope | Jump | Barrier
Commands = tuple[Command, ...]
Assignable = Variable | TensorStorage

ZERO, ONE = Const(0, "int"), Const(1, "int")


def parts(tree: Any, leaves: Any = ()) -> Iterator[Any]:
    """Everything in a term, a node or a block, parents first. The types in `leaves` stay whole."""
    stack = [tree]
    while stack:
        yield (part := stack.pop())
        if isinstance(part, leaves):
            continue
        if isinstance(part, Table):
            stack.append(part.position)
        elif isinstance(part, tuple) and not isinstance(part, Const | Location):
            stack.extend(reversed(part))


def blocks_of(node: Command) -> tuple[Commands, ...]:
    if isinstance(node, IfScope):
        return node.then, node.otherwise
    return (node.body,) if isinstance(node, Loop) else ()


def map_blocks(node: Command, change: Callable[[Commands], Commands]) -> Command:
    if isinstance(node, IfScope):
        return node._replace(then=change(node.then), otherwise=change(node.otherwise))
    return node._replace(body=change(node.body)) if isinstance(node, Loop) else node


def walk(block: Commands) -> Iterator[Command]:
    for node in block:
        yield node
        for inner in blocks_of(node):
            yield from walk(inner)


def is_core_loop(node: Command) -> bool:
    return isinstance(node, Loop) and node.kind == "cores"


def declared_by(node: Command) -> Assignable | None:
    if isinstance(node, Allocate):
        return node.storage
    is_declaration = isinstance(node, Loop) or (isinstance(node, Assign) and node.declares)
    return node.variable if is_declaration else None  # type: ignore[union-attr]


def written(block: Commands) -> list[Assignable]:
    """What a block may change, each once, in a repeatable order."""
    found: dict[Assignable, None] = {}
    for node in walk(block):
        if isinstance(node, Assign):
            found[node.variable] = None
        elif isinstance(node, InstructionCall):
            for part in parts(node.args, Addressing | Term):
                if isinstance(part, Assigned):
                    found[part.variable] = None
                elif isinstance(part, Addressing) and part.is_target:
                    found[part.storage] = None
    return list(found)


def mentioned(tree: Any) -> list[Assignable]:
    return list(dict.fromkeys(part for part in parts(tree) if isinstance(part, Assignable)))


def is_private(state: Assignable) -> bool:
    """Whether each core has its own."""
    return isinstance(state, Variable) or state.memory is not GM
