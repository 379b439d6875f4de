"""The Program: a small tree of loads, computations, stores, loops and branches.

Both languages record into it. Its statements mean what they do when run in order.
"""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeGuard

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..jaxprs.compat import equations
from .errors import KernelError, Location
from .scalars import Index, IndexExpr, Value, bounds, proves_le, values_in

# A NumPy array is a constant. An Index stands for a 0-d integer array.
Operand = Value | Index | np.ndarray


class Level(enum.Enum):
    """How far a buffer is from the arithmetic, which decides its memory space."""

    GLOBAL = "global"
    LOCAL = "local"
    SCALAR = "scalar"


class Scope(NamedTuple):
    """A memory, under the name that its language gives it."""

    name: str
    level: Level


REGISTER = Scope("scalar", Level.SCALAR)
TEMPORARY = Scope("tile", Level.LOCAL)
# Only native code has it. A buffer's first axis takes memory as far as it has been written.
GROWING = Scope("tape", Level.GLOBAL)
# Of what traps report. It is never read, and any iteration's store may win.
STATUS = Scope("status", Level.GLOBAL)


# The length of a buffer's axis. Until `specialise`, a free one is an IndexExpr of the call's sizes,
# which cannot be ordered, tested or converted: code that takes it for a number fails by type.
Length: TypeAlias = int | Any


def has_free_size(shape: Sequence[Length]) -> bool:
    return IndexExpr in map(type, shape)


@dataclass(eq=False)
class Buffer:
    """Mutable storage of one dtype. Unless it is a parameter, it starts as zeros."""

    name: str
    shape: tuple[Length, ...]
    dtype: np.dtype
    scope: Scope
    data: Any = field(default=None, repr=False)  # The contents, in eager mode only.

    @property
    def size(self) -> Length:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Length:
        return self.size * self.dtype.itemsize

    @property
    def is_free(self) -> bool:
        return has_free_size(self.shape)

    @property
    def max_nbytes(self) -> int:
        """The most that `nbytes` can be, if that is free."""
        return bounds(self.nbytes)[1]


class Dim(NamedTuple):
    """One axis of a window: `size` lanes, `stride` >= 0 apart along `axis` of the frame.

    Only the first `valid` lanes count, with 0 <= valid <= size.
    """

    size: int
    axis: int
    stride: int
    valid: Index


@dataclass(frozen=True)
class Window:
    """Lanes of a buffer that is seen, row-major, in the shape `frame`.

    Along frame axis `a`, lane `j` lies at
    `offsets[a] + sum(j[k] * dims[k].stride where dims[k].axis == a) + indices[a][j]`.
    An entry of `indices` is None, or an integer Value of the window's rank that broadcasts
    to its shape. A window never shifts: lanes outside the frame read as zero and are not
    written. Lanes past `valid` are not written either, and read as anything.
    """

    buffer: Buffer
    frame: tuple[Length, ...]
    offsets: tuple[Index, ...]
    dims: tuple[Dim, ...]
    indices: tuple[Value | None, ...] = ()

    @staticmethod
    def box(
        buffer: Buffer,
        offsets: Sequence[Index],
        shape: Sequence[int],
        valid: Sequence[Index] | None = None,
        frame: Sequence[int] | None = None,
    ) -> Window:
        """A rectangle with one dim for each axis of the frame."""
        extents = zip(shape, shape if valid is None else valid, strict=True)
        dims = tuple(Dim(size, axis, 1, count) for axis, (size, count) in enumerate(extents))
        return Window(buffer, buffer.shape if frame is None else tuple(frame), tuple(offsets), dims)

    @staticmethod
    def whole(buffer: Buffer, frame: Sequence[int] | None = None) -> Window:
        frame = buffer.shape if frame is None else frame
        return Window.box(buffer, (0,) * len(frame), frame, frame=frame)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    @property
    def valid(self) -> tuple[Index, ...]:
        return tuple(dim.valid for dim in self.dims)

    @property
    def is_whole(self) -> bool:
        """Whether the lanes are the buffer's elements, all of them, in order."""
        if self.indices or self.valid != self.shape or any(at != 0 for at in self.offsets):
            return False
        step = 1
        for dim in reversed(self.dims):
            if dim.size > 1 and dim.stride * math.prod(self.frame[dim.axis + 1 :]) != step:
                return False
            step *= dim.size
        return all(self.span(axis) == size for axis, size in enumerate(self.frame))

    def span(self, axis: int) -> int:
        """The distance from the first lane to just past the last, along a frame axis."""
        return 1 + sum((dim.size - 1) * dim.stride for dim in self.dims if dim.axis == axis)

    def last(self, axis: int) -> Index:
        """The place of the last valid lane along a frame axis, index tensors aside."""
        return sum(
            ((d.valid - 1) * d.stride for d in self.dims if d.axis == axis), self.offsets[axis]
        )

    def is_inside(self, axis: int) -> bool:
        """Whether no lane, valid or not, can leave the frame along this axis."""
        at = self.offsets[axis]
        return proves_le(0, at) and proves_le(at + self.span(axis), self.frame[axis])

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.offsets, *self.valid, *(i for i in self.indices if i is not None))

    def map(self, change: Callable[[Any], Any]) -> Window:
        """The same window with `change` applied to each operand."""
        dims = tuple(dim._replace(valid=change(dim.valid)) for dim in self.dims)
        indices = tuple(None if index is None else change(index) for index in self.indices)
        return Window(self.buffer, self.frame, tuple(map(change, self.offsets)), dims, indices)


class Site(NamedTuple):
    """Where a statement was recorded, and the TileShape in force there, if any."""

    where: Location
    tile: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Statement:
    site: Site

    @property
    def operands(self) -> tuple[Operand, ...]:
        """What the statement itself reads; its blocks are not included."""
        return ()

    @property
    def defines(self) -> tuple[Value, ...]:
        """The Values that later statements of the same block may read."""
        return ()

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    def map(self, change: Callable[[Any], Any]) -> Statement:
        """The same statement with `change` applied to each of its own operands."""
        return self

    def with_blocks(self, blocks: Sequence[Block]) -> Statement:
        return self


Block = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Declare(Statement):
    """Start a buffer's life afresh: it counts as unwritten, and reads as zeros.

    The chip takes each of `copies` in turn, as double buffering does. No value depends on that.
    """

    buffer: Buffer
    copies: int = 1


@dataclass(frozen=True, eq=False)
class Load(Statement):
    """`used`, if given, tells a checked run how many leading lanes the program cares about."""

    result: Value
    window: Window
    used: tuple[Index, ...] = ()

    @property
    def lanes_used(self) -> tuple[Index, ...]:
        return self.used or self.window.valid

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.window.operands, *self.used)

    @property
    def defines(self) -> tuple[Value, ...]:
        return (self.result,)

    def map(self, change: Callable[[Any], Any]) -> Load:
        return replace(self, window=self.window.map(change), used=tuple(map(change, self.used)))


StoreMode = Literal["set", "add", "multiply"]


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """Write `value`, which has the window's shape and the buffer's dtype, or is an Index.

    `mask`, a boolean of the window's rank that broadcasts to its shape, switches lanes off.
    Lanes that meet in one element take effect in row-major order.
    """

    window: Window
    value: Operand
    mask: Operand | None = None
    mode: StoreMode = "set"

    @property
    def overwrites_buffer(self) -> bool:
        return self.mask is None and self.mode == "set" and self.window.is_whole

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.window.operands, self.value, *(() if self.mask is None else (self.mask,)))

    def map(self, change: Callable[[Any], Any]) -> Store:
        mask = None if self.mask is None else change(self.mask)
        return replace(self, window=self.window.map(change), value=change(self.value), mask=mask)


class Role(enum.Enum):
    """What a Compute is for, where a pass or a check may rely on that."""

    OP = "op"  # Nothing is known but its jaxpr.
    FILL = "full"
    RESHAPE = "reshape"
    REINTERPRET = "reinterpret"
    VIEW = "view"
    PREFIX = "prefix"  # Keeps its operand's leading lanes; lanes that it adds are never used.
    PIECES = "pieces"  # Joins, along one axis, values that were stored side by side.
    SCALAR = "scalar"
    TABLE = "table"  # An entry of a constant table.
    MERGE = "if"  # The value of whichever arm of a branch ran.
    LANE_MASK = "mask"
    BATCH = "loop"  # Many iterations of a loop at once.


@dataclass(frozen=True, eq=False)
class Compute(Statement):
    """A pure function of arrays, traced once. `name` is what the user called it."""

    results: tuple[Value, ...]
    name: str
    jaxpr: ClosedJaxpr
    args: tuple[Operand, ...]
    role: Role = Role.OP

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.args

    @property
    def defines(self) -> tuple[Value, ...]:
        return self.results

    def map(self, change: Callable[[Any], Any]) -> Compute:
        return replace(self, args=tuple(map(change, self.args)))


@dataclass(frozen=True, eq=False)
class Mask(Statement):
    """`source`, with `fill` in every lane outside the box `valid`.

    An optional one changes no valid result. It keeps padding out of gradients, and is
    dropped when nothing is differentiated.
    """

    result: Value
    source: Operand
    valid: tuple[Index, ...]
    fill: np.ndarray
    is_optional: bool = False

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.source, *self.valid)

    @property
    def defines(self) -> tuple[Value, ...]:
        return (self.result,)

    def map(self, change: Callable[[Any], Any]) -> Mask:
        return replace(self, source=change(self.source), valid=tuple(map(change, self.valid)))


@dataclass(frozen=True, eq=False)
class Print(Statement):
    """Call `show` on the host with the operands as NumPy arrays, in program order."""

    show: Callable[..., None]
    args: tuple[Operand, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.args

    def map(self, change: Callable[[Any], Any]) -> Print:
        return replace(self, args=tuple(map(change, self.args)))


@dataclass(frozen=True, eq=False)
class Expect(Statement):
    """A rule of the chip that only a checked run tests. Other runs skip it.

    `describe` takes the witnesses' values, as ints, and returns the cause and the fix, or a
    whole Finding.
    """

    condition: Index
    describe: Callable[..., Any]
    witnesses: tuple[Index, ...] = ()
    is_error: bool = True

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.condition, *self.witnesses)

    def map(self, change: Callable[[Any], Any]) -> Expect:
        witnesses = tuple(map(change, self.witnesses))
        return replace(self, condition=change(self.condition), witnesses=witnesses)


@dataclass(frozen=True, eq=False)
class Trap(Expect):
    """A rule that a plain run on CPU tests too. See `checks/traps.py`.

    `describe` is compared by value, and gives the cause and the fix. Only the first witness may
    depend on more than the free sizes. Without `is_error`, a checked run has a finer rule for this.
    """


@dataclass(frozen=True, eq=False)
class ValidNote(Expect):
    """No rule, but a note for debugging: `witnesses` are the valid extents of the next Store.

    That Store writes the padding too, which is faster.
    """


# "parallel" and "cores" are the author's claims of independence, never relied upon.
LoopKind = Literal["serial", "parallel", "cores"]


@dataclass(frozen=True, eq=False)
class For(Statement):
    """Run `body` with `index` from 0 up to `count`, or until the 0-d buffer `until` is set.

    The user's loop variable is `start + step * index`, which only reports need to know.
    """

    index: Value
    count: Index
    body: Block
    kind: LoopKind = "serial"
    until: Buffer | None = None
    start: Index = 0
    step: Index = 1

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.count, self.start, self.step)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    def map(self, change: Callable[[Any], Any]) -> For:
        count, start, step = map(change, self.operands)
        return replace(self, count=count, start=start, step=step)

    def with_blocks(self, blocks: Sequence[Block]) -> For:
        return replace(self, body=blocks[0])


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Index
    then: Block
    otherwise: Block = ()

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.condition,)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.then, self.otherwise)

    def map(self, change: Callable[[Any], Any]) -> If:
        return replace(self, condition=change(self.condition))

    def with_blocks(self, blocks: Sequence[Block]) -> If:
        return replace(self, then=blocks[0], otherwise=blocks[1])


@dataclass(frozen=True, eq=False)
class Program:
    """A function from `parameters` to the final contents of `outputs`.

    An output that is a parameter is updated in place; any other is a fresh array. With
    `faults`, the last output is a 0-d status: 0, or 1 + the number of the first fault met.
    `sizes` are integers that each call gives. Only native code takes a Program that has any.
    """

    name: str
    parameters: tuple[Buffer, ...]
    body: Block
    outputs: tuple[Buffer, ...]
    faults: tuple[KernelError, ...] = ()
    sizes: tuple[Value, ...] = ()
    runs_once: bool = False  # As a checked run mostly does, so that compiling is most of its time.

    @property
    def has_control_flow(self) -> bool:
        return any(statement.blocks for statement in self.body)


def has_role(statement: Statement | None, *roles: Role) -> TypeGuard[Compute]:
    return isinstance(statement, Compute) and statement.role in roles


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, parents before their blocks."""
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)


def equations_in(block: Block) -> Iterator[JaxprEqn]:
    """Those of every Compute, with those of the functions that they call."""
    computes = (statement for statement in walk(block) if isinstance(statement, Compute))
    return (eqn for compute in computes for eqn in equations(compute.jaxpr.jaxpr))


def accesses(block: Block) -> Iterator[Load | Store]:
    return (statement for statement in walk(block) if isinstance(statement, Load | Store))


def valid_extents(block: Block) -> dict[Store, tuple[Index, ...]]:
    """For each Store, how many of its leading lanes hold data."""
    found, noted = {}, None
    for statement in walk(block):
        if isinstance(statement, ValidNote):
            noted = statement.witnesses
        elif isinstance(statement, Store):
            found[statement], noted = noted or statement.window.valid, None
    return found


def defined_in(block: Block) -> set[Value]:
    """The results of its statements and the indices of its loops, nested ones too."""
    statements = list(walk(block))
    indices = {statement.index for statement in statements if isinstance(statement, For)}
    return indices | {value for statement in statements for value in statement.defines}


def use_counts(block: Block) -> collections.Counter[Value]:
    """How often its statements read each Value, nested ones too."""
    return collections.Counter(v for statement in walk(block) for v in values_read(statement))


def values_read(statement: Statement) -> Iterator[Value]:
    """The Values among the statement's own operands, those inside Exprs too."""
    for operand in statement.operands:
        if isinstance(operand, Value):
            yield operand
        elif isinstance(operand, IndexExpr):
            yield from values_in(operand)
