"""Write LLVM IR as text: typed registers, structured control flow, and functions.

Text is several times quicker to make than llvmlite's objects, and LLVM parses it either way.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

_LONG_FUNCTION = 10_000  # In lines.
_REGISTER = re.compile(r"%v\d+")
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
_FLOATS = ("half", "float", "double")


class Reg:
    """An SSA value of `lanes` elements of `kind`. One lane is a scalar, and broadcasts."""

    __slots__ = ("ir", "text", "kind", "lanes")

    def __init__(self, ir: Writer, text: str, kind: str, lanes: int = 1) -> None:
        self.ir, self.text, self.kind, self.lanes = ir, text, kind, lanes

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS

    @property
    def known_float(self) -> float | None:
        is_known = self.text.startswith("0x")
        return struct.unpack(">d", bytes.fromhex(self.text[2:]))[0] if is_known else None

    @property
    def suffix(self) -> str:
        """How the type is spelt in an intrinsic's name."""
        return f"v{self.lanes}" * (self.lanes > 1) + _SUFFIXES.get(self.kind, self.kind)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def binary(self, name: str, other: RegOrNumber) -> Reg:
        a, b = self.ir.alike(self, other)
        return self.ir.pure(a.kind, a.lanes, f"{name} {a}, {b.text}")

    def compare(self, predicate: str, other: RegOrNumber) -> Reg:
        a, b = self.ir.alike(self, other)
        return self.ir.pure("i1", a.lanes, f"{'fi'[not a.is_float]}cmp {predicate} {a}, {b.text}")

    def cast(self, name: str, kind: str) -> Reg:
        if kind == self.kind:
            return self
        return self.ir.pure(kind, self.lanes, f"{name} {self} to {type_name(kind, self.lanes)}")

    def bitcast(self, kind: str) -> Reg:
        return self.cast("bitcast", kind)

    def reinterpreted(self, kind: str, lanes: int) -> Reg:
        """The same bits, as another number of lanes."""
        return self.ir.pure(kind, lanes, f"bitcast {self} to {type_name(kind, lanes)}")

    def resized(self, kind: str, is_signed: bool = True) -> Reg:
        """An integer in another width."""
        grows = int(kind[1:]) > int(self.kind[1:])
        return self.cast(("sext" if is_signed else "zext") if grows else "trunc", kind)

    def intrinsic(self, name: str, *others: RegOrNumber) -> Reg:
        """An intrinsic whose operands and result all have one type."""
        args = self.ir.alike(self, *others)
        first = args[0]
        return self.ir.call(f"llvm.{name}.{first.suffix}", first.kind, first.lanes, args, pure=True)

    def select(self, if_true: RegOrNumber, if_false: RegOrNumber) -> Reg:
        a, b = self.ir.alike(if_true, if_false, lanes=self.lanes)
        return self.ir.pure(a.kind, a.lanes, f"select {self}, {a}, {b}")

    def spread(self, lanes: int) -> Reg:
        if lanes == self.lanes:
            return self
        if not self.text.startswith("%"):
            return Reg(self.ir, f"splat ({self})", self.kind, lanes)
        empty = Reg(self.ir, "poison", self.kind, lanes)
        return empty.with_lane(0, self).shuffled([0] * lanes)

    def shuffled(self, picks: Sequence[int], other: Reg | None = None) -> Reg:
        if len(picks) == 1:
            return self.lane(picks[0])
        second = other or f"{self.type} poison"
        order = self.ir.vector("i32", picks)
        return self.ir.pure(self.kind, len(picks), f"shufflevector {self}, {second}, {order}")

    def lane(self, k: int) -> Reg:
        if self.lanes == 1:
            return self
        return self.ir.pure(self.kind, 1, f"extractelement {self}, i32 {k}")

    def with_lane(self, k: int, element: Reg) -> Reg:
        return self.ir.pure(self.kind, self.lanes, f"insertelement {self}, {element}, i32 {k}")

    def offset(self, count: Reg | int, kind: str = "i8") -> Reg:
        """This pointer, `count` elements of `kind` further on."""
        if count == 0:
            return self
        step = count if isinstance(count, Reg) else self.ir.constant(count)
        return self.ir.pure("ptr", step.lanes, f"getelementptr {kind}, {self}, {step}")

    def load(self, kind: str, lanes: int = 1) -> Reg:
        return self.ir.result(kind, lanes, f"load {type_name(kind, lanes)}, {self}, align 1")

    def store(self, value: Reg) -> None:
        self.ir.line(f"store {value}, {self}, align 1")

    def prefetch(self) -> None:
        """Ask for this line in the second cache. It cannot fault, wherever it points."""
        self.ir.run("llvm.prefetch.p0", self, *(self.ir.constant(n, "i32") for n in (0, 2, 1)))

    def __add__(self, other: RegOrNumber) -> Reg:
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: RegOrNumber) -> Reg:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: RegOrNumber) -> Reg:
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: RegOrNumber) -> Reg:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Reg:
        return self.ir.constant(other, self.kind) / self

    def __neg__(self) -> Reg:
        if self.is_float:
            return self.ir.pure(self.kind, self.lanes, f"fneg {self}")
        return self.ir.constant(0, self.kind) - self

    def __and__(self, other: RegOrNumber) -> Reg:
        return self.binary("and", other)

    def __or__(self, other: RegOrNumber) -> Reg:
        return self.binary("or", other)

    def __xor__(self, other: RegOrNumber) -> Reg:
        return self.binary("xor", other)

    def __invert__(self) -> Reg:
        return self ^ -1

    def __lshift__(self, other: RegOrNumber) -> Reg:
        return self.binary("shl", other)

    def __rshift__(self, other: RegOrNumber) -> Reg:
        return self.binary("lshr", other)

    def __lt__(self, other: RegOrNumber) -> Reg:
        return self.compare("olt" if self.is_float else "slt", other)

    def __le__(self, other: RegOrNumber) -> Reg:
        return self.compare("ole" if self.is_float else "sle", other)

    def __gt__(self, other: RegOrNumber) -> Reg:
        return self.compare("ogt" if self.is_float else "sgt", other)

    def __ge__(self, other: RegOrNumber) -> Reg:
        return self.compare("oge" if self.is_float else "sge", other)

    def is_nan(self) -> Reg:
        return self.compare("uno", self)

    def as_bits(self) -> Reg:
        """Booleans as one integer, with a bit for each lane."""
        return self.ir.pure(f"i{self.lanes}", 1, f"bitcast {self} to i{self.lanes}")

    def any(self) -> Reg:
        return self.as_bits().compare("ne", 0)


RegOrNumber = Reg | int | float


def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


class StackSlot:
    """A value that changes. It is a stack slot, which LLVM turns into registers."""

    def __init__(self, first: Reg) -> None:
        self._kind, self._lanes = first.kind, first.lanes
        self._slot = first.ir.stack(first.type)
        self.set(first)

    def get(self) -> Reg:
        return self._slot.load(self._kind, self._lanes)

    def set(self, value: Reg) -> None:
        self._slot.store(value.spread(self._lanes))


@dataclass
class _OpenFunction:
    entry: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    defined: set[str] = field(default_factory=set)
    known: collections.ChainMap[Hashable, Reg] = field(default_factory=collections.ChainMap)


class Writer:
    """One module, for a CPU with these features. Instructions go to the function that is open."""

    def __init__(self, features: frozenset[str] = frozenset()) -> None:
        self.features = features
        self._globals: dict[str, str] = {}
        self._registers: dict[str, Reg] = {}
        self._numbers = itertools.count()
        self._function = _OpenFunction()

    def __str__(self) -> str:
        return "\n".join(self._globals.values())

    def __contains__(self, name: str) -> bool:
        return name in self._globals

    def line(self, text: str) -> None:
        self._function.lines.append(text)

    def _fresh(self, kind: str, lanes: int = 1) -> Reg:
        reg = Reg(self, f"%v{next(self._numbers)}", kind, lanes)
        self._registers[reg.text] = reg
        self._function.defined.add(reg.text)
        return reg

    def result(self, kind: str, lanes: int, text: str) -> Reg:
        reg = self._fresh(kind, lanes)
        self.line(f"{reg.text} = {text}")
        return reg

    def once(self, key: Hashable, make: Callable[[], Reg]) -> Reg:
        """`make()`, unless code that always runs before this point has made it."""
        known = self._function.known
        if (reg := known.get(key)) is None:
            reg = known[key] = make()
        return reg

    def pure(self, kind: str, lanes: int, text: str) -> Reg:
        return self.once(text, lambda: self.result(kind, lanes, text))

    def with_few_uses(self, pointer: Reg) -> Reg:
        """For each loop, LLVM visits every use of its pointers: in long code, they are copies."""
        if len(self._function.lines) < _LONG_FUNCTION:
            return pointer
        return self.pure("ptr", 1, f'call ptr asm "", "=r,0"({pointer}) memory(none)')

    def constant(self, number: float, kind: str = "i64") -> Reg:
        if kind in _FLOATS:
            exact = float(np.float32(number)) if kind == "float" else float(number)
            return Reg(self, "0x" + struct.pack(">d", exact).hex(), kind)
        half = 1 << int(kind[1:]) - 1
        return Reg(self, str((int(number) + half) % (2 * half) - half), kind)

    def vector(self, kind: str, numbers: Sequence[int]) -> Reg:
        items = ", ".join(f"{kind} {number}" for number in numbers)
        return Reg(self, f"<{items}>", kind, len(numbers))

    def alike(self, *numbers: RegOrNumber, lanes: int = 1) -> list[Reg]:
        """The numbers as registers of one type, which is that of the first register."""
        regs = [number for number in numbers if isinstance(number, Reg)]
        lanes = max(lanes, *(reg.lanes for reg in regs))
        typed = (n if isinstance(n, Reg) else self.constant(n, regs[0].kind) for n in numbers)
        return [reg.spread(lanes) for reg in typed]

    def call(
        self, callee: str | Reg, kind: str, lanes: int, args: Sequence[Reg], pure: bool = False
    ) -> Reg:
        """Call a pointer, or a function by name: one of this module's, LLVM's or libc's."""
        returns = type_name(kind, lanes)
        if isinstance(callee, str):
            types = ", ".join(arg.type for arg in args)
            self._globals.setdefault(callee, f"declare {returns} @{callee}({types})")
            callee = self.address(callee)
        text = f"call {returns} {callee.text}({', '.join(map(str, args))})"
        if kind == "void":
            self.line(text)
            return callee
        return (self.pure if pure else self.result)(kind, lanes, text)

    def run(self, callee: str | Reg, *args: Reg) -> None:
        self.call(callee, "void", 1, args)

    def address(self, name: str) -> Reg:
        return Reg(self, f"@{name}", "ptr")

    @property
    def null(self) -> Reg:
        return Reg(self, "null", "ptr")

    def data(self, contents: bytes) -> Reg:
        """A pointer to constant bytes."""
        name, escaped = f"data{next(self._numbers)}", contents.hex("\\")
        body = f'[{len(contents)} x i8] c"\\{escaped}"'
        self._globals[name] = f"@{name} = private unnamed_addr constant {body}, align 64"
        return self.address(name)

    def zeros(self, name: str, size: int) -> Reg:
        """A pointer to exported bytes that start as zeros, and may change."""
        self._globals[name] = f"@{name} = global [{size} x i8] zeroinitializer, align 64"
        return self.address(name)

    def stack(self, type_: str) -> Reg:
        slot = self._fresh("ptr")
        self._function.entry.append(f"{slot.text} = alloca {type_}, align 16")
        return slot

    def clear(self, target: Reg, size: Reg) -> None:
        zero, no = self.constant(0, "i8"), self.constant(0, "i1")
        self.run("llvm.memset.p0.i64", target, zero, size, no)

    def copy(self, target: Reg, source: Reg, size: Reg) -> None:
        self.run("llvm.memcpy.p0.p0.i64", target, source, size, self.constant(0, "i1"))

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    @contextlib.contextmanager
    def _block(self, label: str, successor: str) -> Iterator[None]:
        function = self._function
        function.known = function.known.new_child()
        self.line(f"{label}:")
        yield
        self.line(f"br label %{successor}")
        function.known = function.known.parents

    @contextlib.contextmanager
    def when(self, condition: Reg, is_rare: bool = False) -> Iterator[None]:
        then, after = self._labels(2)
        odds = ', !prof !{!"branch_weights", i32 1, i32 1000}' * is_rare
        self.line(f"br {condition}, label %{then}, label %{after}{odds}")
        with self._block(then, after):
            yield
        self.line(f"{after}:")

    def branch(self, condition: Reg, then: Callable[[], None], other: Callable[[], None]) -> None:
        yes, no, after = self._labels(3)
        self.line(f"br {condition}, label %{yes}, label %{no}")
        for label, arm in ((yes, then), (no, other)):
            with self._block(label, after):
                arm()
        self.line(f"{after}:")

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Reg]) -> Iterator[None]:
        head, body, after = self._labels(3)
        self.line(f"br label %{head}\n{head}:")
        self.line(f"br {condition()}, label %{body}, label %{after}")
        with self._block(body, head):
            yield
        self.line(f"{after}:")

    @contextlib.contextmanager
    def count(
        self, start: Reg, stop: Reg, goes_on: Callable[[], Reg] | None = None
    ) -> Iterator[Reg]:
        """The test stands at the end. LLVM's pass that moves it there takes quadratic time."""
        counter, function, (body, after) = StackSlot(start), self._function, self._labels(2)

        def enter_if_due(at: Reg) -> None:
            is_due = (at < stop) & goes_on() if goes_on else at < stop
            self.line(f"br {is_due}, label %{body}, label %{after}")

        enter_if_due(start)
        function.known = function.known.new_child()
        self.line(f"{body}:")
        yield (now := counter.get())
        counter.set(following := now.binary("add nsw", 1))
        enter_if_due(following)
        function.known = function.known.parents
        self.line(f"{after}:")

    def leave(self, value: Reg | None = None) -> None:
        """Return from the function."""
        self.line(f"ret {value or 'void'}\n{self._labels(1)[0]}:")

    @contextlib.contextmanager
    def function(
        self, name: str, kinds: Sequence[str], returns: str = "void", is_public: bool = False
    ) -> Iterator[list[Reg]]:
        outer, self._function = self._function, _OpenFunction()
        parameters = [self._fresh(kind) for kind in kinds]
        self._globals[name] = ""
        yield parameters
        linkage = "" if is_public else "internal "
        # Without the last attribute, x86 splits 512-bit vectors in two.
        traits = 'noinline nounwind "min-legal-vector-width"="512"'
        head = f"define {linkage}{returns} @{name}({', '.join(map(str, parameters))}) {traits} {{"
        end = "ret void" if returns == "void" else "unreachable"
        self._globals[name] = "\n".join(
            [head, *self._function.entry, *self._function.lines, end, "}"]
        )
        self._function = outer

    @contextlib.contextmanager
    def closure(self, kinds: Sequence[str], use: Callable[[Reg, Reg], None]) -> Iterator[list[Reg]]:
        """A function that may use the open one's registers, which its first parameter carries.

        Afterwards, `use` gets the function and that first argument.
        """
        name = f"closure{next(self._numbers)}"
        with self.function(name, ["ptr", *kinds]) as (carrier, *parameters):
            yield parameters
            inner = self._function
            used = dict.fromkeys(_REGISTER.findall("\n".join(inner.lines)))
            captured = [self._registers[text] for text in used if text not in inner.defined]
            for k, reg in enumerate(captured):
                place = self._fresh("ptr").text
                inner.entry.append(f"{place} = getelementptr i64, {carrier}, i64 {k}")
                inner.entry.append(f"{reg.text} = load {reg.type}, ptr {place}")
        carrier = self.stack(f"[{len(captured)} x i64]")
        for k, reg in enumerate(captured):
            carrier.offset(k, "i64").store(reg)
        use(self.address(name), carrier)

    @contextlib.contextmanager
    def discarded(self) -> Iterator[list[str]]:
        """Throw away what is written here, which only served to look at it."""
        outer, self._function = self._function, _OpenFunction()
        yield self._function.lines
        self._function = outer
