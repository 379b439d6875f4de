"""The state of one recording: open scopes, used memory, and the nodes so far."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._ascend.chips import BLOCK_BYTES, FLAGS, GM, ITEMSIZE, Chip, Dprofile, Memory
from ...tracing.ir.errors import KernelError, KernelValueError, Location, user_location
from .._tree import (
    ZERO,
    Addressing,
    Allocate,
    Assign,
    Bounded,
    Command,
    Commands,
    Const,
    IfScope,
    InstructionCall,
    Lifetime,
    Sum,
    TensorStorage,
    Term,
    Variable,
    mentioned,
)
from .expr import Expr, Integer, condition, round_up, term_of, whole

MAX_NESTING = 24
MAX_ARMS = 100


class Reach(enum.IntEnum):
    """Whether the statements being recorded will run."""

    NEVER = 0
    MAYBE = 1
    ALWAYS = 2


@dataclass(eq=False)
class Frame:
    """An open TIK scope. `copies` is how many times over its tensors take space."""

    lifetime: Lifetime
    nodes: list[Command]
    reach: Reach
    copies: int = 1
    loops: tuple[str, ...] = ()
    tensors: dict[str, TensorStorage] = field(default_factory=dict)
    used: dict[Memory, Integer] = field(default_factory=dict)
    # Straight after an if_scope: its arms so far, and whether a further one would be reached.
    otherwise: tuple[int, Reach] | None = None


def size_term(value: Integer) -> Term:
    value = whole(value, "A size")
    return Const(value, "size") if isinstance(value, int) else value._term


def offset_term(value: Integer) -> Term:
    """Always a Sum, so that addresses that differ by a constant have one form."""
    term = value._term if isinstance(value, Expr) else Sum((), Const(value, "int"), "int64")
    if isinstance(term, Sum) and term.dtype.startswith("int"):
        return term._replace(dtype="int64")
    return Sum(((term, 1),), ZERO, "int64")


def attained(value: Integer) -> tuple[int, int, list[int]] | None:
    """The least and greatest value, and the steps between values, if all are known now."""
    term = offset_term(value)
    assert isinstance(term, Sum) and isinstance(term.const, Const)
    lo = hi = term.const.value
    steps = []
    for variable, weight in term.terms:
        if not isinstance(variable, Variable) or not variable.values:
            return None
        ends = variable.values[0] * weight, variable.values[-1] * weight
        lo, hi = lo + min(ends), hi + max(ends)
        steps += [weight] * (len(variable.values) > 1)
    return lo, hi, steps


class InstructionUse(NamedTuple):
    """A call of an instruction, with its tensors' dtypes. A conversion has a rounding `mode`."""

    name: str
    dtypes: tuple[str, ...]
    mode: str | None
    where: Location


class Builder:
    """What instructions record into. `name` is the instruction now being recorded."""

    def __init__(self, profile: Dprofile) -> None:
        self.profile = profile
        self.name = ""
        self.frames = [Frame(Lifetime(self), [], Reach.ALWAYS)]
        self.gm: dict[str, TensorStorage] = {}
        self.repeated_names: set[str] = set()
        self.input_scalars: list[Variable] = []
        self.prologue: list[Command] = []
        self.registers: dict[str, TensorStorage] = {}
        self.reads_overflow = False
        self.uses: dict[InstructionUse, None] = {}
        self.unset: dict[Variable, Location] = {}  # Scalars declared without a value.
        # Whatever the entries of TensorAddrLists point at.
        self.pointed_at = TensorStorage("listed arrays", "uint64", GM, None, user_location())
        self.rpn_offset = Variable("rpn_offset", "float32")
        self.prologue.append(Assign(user_location(), self.rpn_offset, Const(1.0, "float"), True))
        self.atomic_mode = Variable("atomic_add", "int32")
        self.prologue.append(Assign(user_location(), self.atomic_mode, ZERO, declares=True))

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def chip(self) -> Chip:
        return self.profile._chip()

    def error(self, cause: str, fix: str = "", kind: type = KernelValueError) -> KernelError:
        return kind(f"{self.name}: {cause}", fix)

    def note_use(self, dtypes: tuple[str, ...], mode: str | None = None) -> None:
        if self.frame.reach is not Reach.NEVER:
            self.uses[InstructionUse(self.name, dtypes, mode, user_location())] = None

    def require_usable(self, tree: Any) -> None:
        for state in mentioned(tree):
            if state.lifetime is None:
                continue
            noun = "tensor" if isinstance(state, TensorStorage) else "scalar"
            if state.lifetime.owner is not self:
                raise KernelError(
                    f"The {noun} {state.name} belongs to another Tik object.",
                    "Declare it on the Tik object that uses it.",
                )
            if not state.lifetime.is_open:
                raise KernelError(
                    f"This {noun} is not defined in this scope.",
                    f"The scope of {state.name} has ended. Declare it before that scope opens.",
                    exact=True,
                )

    def add(self, node: Command) -> None:
        self.require_usable(node)
        self.append(node)

    def append(self, node: Command) -> None:
        """Add a node whose parts have been checked already."""
        self.frame.otherwise = None
        if self.frame.reach is not Reach.NEVER:
            self.frame.nodes.append(node)

    def call(self, run: Callable[..., None], *args: Any) -> None:
        self.add(InstructionCall(user_location(), self.name, run, args))

    def register(self, name: str, dtype: str, size: int) -> TensorStorage:
        """One of a core's flag registers, which lives as long as the program."""
        if name not in self.registers:
            storage = self.registers[name] = TensorStorage(
                name, dtype, FLAGS, size, user_location()
            )
            self.prologue.append(Allocate(storage.where, storage, size))
        return self.registers[name]

    @contextlib.contextmanager
    def scope(
        self, reach: Reach, nodes: list[Command], copies: int = 1, loop: str | None = None
    ) -> Iterator[Frame]:
        outer = self.frame
        if len({id(frame.nodes) for frame in self.frames} | {id(nodes)}) > MAX_NESTING + 1:
            raise KernelError(
                f"Loops and branches nest more than {MAX_NESTING} deep.", "Flatten the nest."
            )
        loops = outer.loops if loop is None else (*outer.loops, loop)
        frame = Frame(Lifetime(self), nodes, min(reach, outer.reach), outer.copies * copies, loops)
        self.frames.append(frame)
        try:
            yield frame
        finally:
            self.frames.pop()
            frame.lifetime.is_open = False

    @contextlib.contextmanager
    def when(self, test: Any, follows: bool = False, is_last: bool = False) -> Iterator[None]:
        """An if_scope, or an arm that `follows` one."""
        where, outer, test = user_location(), self.frame, condition(test)
        if follows and outer.otherwise is None:
            raise KernelError(
                "elif_scope and else_scope must come straight after an if_scope or elif_scope.",
                "Move the statements between them, or use a new if_scope.",
            )
        arms, left = outer.otherwise if follows and outer.otherwise else (0, Reach.ALWAYS)
        if arms > MAX_ARMS:
            raise KernelError(
                f"An if_scope has more than {MAX_ARMS} arms.", "Use separate if_scopes."
            )
        self.require_usable(term_of(test))
        taken = Reach.MAYBE if isinstance(test, Expr) else Reach(2 * test)
        nodes: list[Command] = []
        with self.scope(min(left, taken), nodes):
            yield
        branch = IfScope(where, term_of(test), tuple(nodes))
        if not arms:
            self.append(branch)
        elif outer.reach is not Reach.NEVER:
            last: Commands = branch.then if is_last else (branch,)
            outer.nodes[-1] = _with_last_arm(outer.nodes[-1], arms, last)
        outer.otherwise = None if is_last else (arms + 1, min(left, Reach(2 - taken)))

    def used_bytes(self, memory: Memory) -> Integer:
        return sum(frame.used.get(memory, 0) for frame in self.frames)

    def parameter(self, role: str, value: Any, lo: int, hi: int) -> Integer:
        """An integer parameter. An immediate is checked now, any other in a checked run."""
        value = whole(value, f"{self.name}: {role}")
        if isinstance(value, Expr):
            return Expr(Bounded(value._term, role, lo, hi), "int64", value)
        if not lo <= value <= hi and self.frame.reach is not Reach.NEVER:
            raise self.error(f"{role} is {value}, outside its range [{lo}, {hi}].")
        return min(max(value, lo), hi)

    def fixed(self, role: str, value: Any, lo: int, hi: int) -> int:
        """An integer parameter that must be an immediate."""
        value = self.parameter(role, value, lo, hi)
        if isinstance(value, Expr):
            raise self.error(f"{role} must be a Python number, not a Scalar or Expr.")
        return value

    def choice(self, role: str, value: Any, options: Sequence[Any]) -> Any:
        if isinstance(value, Expr) or value not in options:
            raise self.error(f"{role} is {value!r}.", f"Use one of {list(options)}.")
        return value

    def check_address(
        self, role: str, lanes: Addressing, offset: Integer, reach: Integer | None
    ) -> None:
        """Refuse a misaligned operand, and one whose `reach` elements must overrun."""
        storage, itemsize = lanes.storage, ITEMSIZE[lanes.dtype]
        is_certain = self.frame.reach is Reach.ALWAYS and isinstance(reach, int)
        known = attained(offset)
        if known is None or self.frame.reach is Reach.NEVER or (known[2] and not is_certain):
            return
        first, last, steps = known
        for at in (first, *(first + abs(step) for step in steps)):
            if at * itemsize % lanes.alignment:
                cause, fix = misaligned(self.name, lanes, at)
                raise KernelValueError(cause, fix)
        if not is_certain or not reach:
            return
        assert isinstance(reach, int)
        end = (last + reach) * itemsize
        if storage.furthest is None or end > storage.furthest[0]:
            storage.furthest = end, user_location()
        if lanes.is_target and end > (storage.furthest_write or (0,))[0]:
            storage.furthest_write = end, user_location()
        # A GM tensor's declared size may be a placeholder, so only the call's array bounds it.
        is_bounded = storage.size is not None and storage.memory is not GM
        size = (storage.size or 0) * ITEMSIZE[storage.dtype] if is_bounded else None
        if first < 0 or (size is not None and end > end_of(storage, size)):
            at = first if first < 0 else last
            holds = "" if size is None else f", which has {size // itemsize}"
            raise self.error(
                f"{role} reaches elements {at} to {at + reach - 1} of {storage.name}{holds}.",
                "Make the tensor larger, or the offset, the counts or the strides smaller.",
            )


def end_of(storage: TensorStorage, size: int) -> int:
    """The byte up to which a tensor of `size` bytes may be accessed: blocks overhang it."""
    if storage.memory.size_key:
        return int(round_up(size, storage.memory.alignment_for(storage.dtype)))
    return size + (BLOCK_BYTES - 1) * bool(storage.memory.tik_scope)


def misaligned(name: str, lanes: Addressing, offset: int) -> tuple[str, str]:
    itemsize, verb = ITEMSIZE[lanes.dtype], "writes" if lanes.is_target else "reads"
    return (
        f"{name} {verb} {lanes.storage.name} at byte {offset * itemsize}; "
        f"{lanes.storage.memory.label} needs a multiple of {lanes.alignment} here.",
        f"For {lanes.dtype}, make the offset a multiple of {lanes.alignment // itemsize}.",
    )


def _with_last_arm(branch: Command, arms: int, last: Commands) -> IfScope:
    assert isinstance(branch, IfScope)
    if arms > 1:
        last = (_with_last_arm(branch.otherwise[0], arms - 1, last),)
    return branch._replace(otherwise=last)
