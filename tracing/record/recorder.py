"""Collect statements into a Program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..ir import scalars
from ..ir.effects import writes
from ..ir.errors import KernelError
from ..ir.program import (
    REGISTER,
    TEMPORARY,
    Block,
    Buffer,
    For,
    If,
    Load,
    LoopKind,
    Program,
    Site,
    Statement,
    Store,
    Window,
    has_free_size,
    values_read,
)
from ..ir.scalars import INT32_MAX, Index, IndexExpr, Value
from ..replay.evaluate import index_dtype
from .emitter import Emitter
from .sizes import SizeNeeded, Sizes

MAX_NESTING = 32


@dataclass(eq=False)
class OpenBlock:
    """A block under construction. A nested list holds a place for later insertions."""

    parent: OpenBlock | None = None
    loop: OpenBlock | None = None  # The innermost loop body that is, or holds, this region.
    items: list[Statement | list[Statement]] = field(default_factory=list)
    is_open: bool = True
    counter: Index = 0  # For a loop body: how many iterations came before this one.

    def reserve(self) -> list[Statement]:
        place: list[Statement] = []
        self.items.append(place)
        return place


class Recorder(Emitter):
    """Records one Program.

    A Value may be used after its loop or branch has closed: it then travels through a
    buffer, and holds what its statement last computed.
    """

    def __init__(
        self, tile: Callable[[], tuple[int, ...]] = tuple, sizes: Sizes | None = None
    ) -> None:
        super().__init__(tile)
        self.sizes = sizes or self.sizes
        self.root = self.region = OpenBlock()
        self._depth = 0
        self._homes: dict[Value, OpenBlock] = {}
        self._exports: dict[Value, Buffer] = {}
        self._arms: dict[int, list[OpenBlock]] = {}
        self._elements: dict[Buffer, dict[Window, tuple[Index, OpenBlock]]] = {}
        self._faults: list[KernelError] = []
        self._status = Buffer("status", (), np.dtype(np.int32), REGISTER)

    def emit(self, statement: Statement) -> None:
        if isinstance(statement, Load | Store) and has_free_size(statement.window.shape):
            raise SizeNeeded  # A tile's shape is constant.
        self.region.items.append(self._reachable(statement))
        self._homes.update(dict.fromkeys(statement.defines, self.region))
        for buffer in writes((statement,)):
            self._elements.pop(buffer, None)

    def element(self, window: Window) -> Index:
        # Two reads of one element are one symbol, so that `x[n[0] : n[0] + 1]` has length 1.
        known = self._elements.setdefault(window.buffer, {})
        if window not in known or not self.is_current(known[window][1]):
            known[window] = super().element(window), self.region
        return known[window][0]

    def is_current(self, region: OpenBlock) -> bool:
        """Whether what was recorded in `region` has surely run, with no loop entered since."""
        return region.is_open and region.loop is self.region.loop

    def varies_in(self, index: Index, body: OpenBlock) -> bool:
        """Whether it may differ from one iteration of this loop's body to the next."""
        regions: list[OpenBlock | None] = list(map(self._home, scalars.values_in(index)))
        while regions and body not in regions:
            regions = [region.parent for region in regions if region]
        return bool(regions)

    def _reachable(self, statement: Statement) -> Statement:
        """The statement, with Values of closed regions replaced by loads."""
        lost = [value for value in values_read(statement) if not self._home(value).is_open]
        if not lost:
            return statement
        loaded = {value: self._import(value, statement.site) for value in dict.fromkeys(lost)}
        symbols = {old: scalars.symbol(new) for old, new in loaded.items()}

        def change(operand: Any) -> Any:
            if isinstance(operand, IndexExpr):
                return scalars.substitute(operand, symbols)
            return loaded.get(operand, operand) if isinstance(operand, Value) else operand

        return statement.map(change)

    def _home(self, value: Value) -> OpenBlock:
        if value in self.sizes.given:
            return self.root
        if value not in self._homes:
            raise KernelError(
                "This value belongs to another kernel's recording, or to eager mode.",
                "Pass it to this kernel as an argument.",
            )
        return self._homes[value]

    def _import(self, value: Value, site: Site) -> Value:
        if value not in self._exports:
            scope = TEMPORARY if value.shape else REGISTER
            self._exports[value] = buffer = Buffer(value.name, value.shape, value.dtype, scope)
            self._homes[value].items.append(Store(site, Window.whole(buffer), value))
        # The buffer still holds zero if the region never ran.
        copy = Value(value.shape, value.dtype, (min(value.lo, 0), max(value.hi, 0)), value.name)
        self.emit(Load(site, copy, Window.whole(self._exports[value])))
        return copy

    @contextlib.contextmanager
    def _inside(self, region: OpenBlock) -> Iterator[None]:
        if self._depth == MAX_NESTING:
            raise KernelError(
                f"Loops and branches nest more than {MAX_NESTING} deep.",
                "Flatten the nest, or split the kernel.",
                self.where,
            )
        outer, self.region, region.is_open = self.region, region, True
        self._depth += 1
        try:
            yield
        finally:
            self.region, region.is_open = outer, False
            self._depth -= 1

    def _open(self, head: Statement, *regions: OpenBlock) -> None:
        self.region.items.append(head)
        self._arms[id(head)] = list(regions)

    @contextlib.contextmanager
    def loop(
        self,
        count: Index,
        name: str = "i",
        kind: LoopKind = "serial",
        until: Buffer | None = None,
        start: Index = 0,
        step: Index = 1,
    ) -> Iterator[Index]:
        """Record a loop's body once. Yields the user's variable, `start + step * index`."""
        count = scalars.maximum(count, 0)
        last = min(max(scalars.bounds(count)[1], 1), INT32_MAX) - 1
        index = Value((), np.int32, (0, last), name)
        self.sizes.counts[index] = count
        body = OpenBlock(self.region, counter=scalars.symbol(index))
        body.loop = self._homes[index] = body
        head = For(self.site(), index, count, (), kind, until, start, step)
        self._open(self._reachable(head), body)
        with self._inside(body):
            yield start + step * scalars.symbol(index)

    def branch(self, condition: Index) -> tuple[Any, Any]:
        """Two context managers, one for each arm. Enter the first, then the second if needed."""
        then, otherwise = (
            OpenBlock(self.region, self.region.loop, is_open=False) for _ in range(2)
        )
        head = If(self.site(), scalars.nonzero(condition), ())
        self._open(self._reachable(head), then, otherwise)
        return self._inside(then), self._inside(otherwise)

    def fail_unless(self, condition: Index, error: KernelError) -> None:
        """Make the call raise `error` if the condition is false when the run gets here."""
        # A fault would cost a copy of what the call writes; a guard costs nothing.
        with self.sizes.peeking():
            outcome = self.sizes.known(condition)
        if outcome == 1 and self.sizes.known(condition):
            return
        if outcome == 0 and self.sizes.decide(condition) and self.region is self.root:
            raise SizeNeeded  # With the numbers, the error can say more.
        self._faults.append(error)
        status = Window.whole(self._status)
        first = self.as_index(self.load(status))
        mine = scalars.select(condition, 0, len(self._faults))
        self.store(status, scalars.select(scalars.nonzero(first), first, mine))

    def finish(self, name: str, parameters: Sequence[Buffer], outputs: Sequence[Buffer]) -> Program:
        self.root.is_open = False
        outputs = (*outputs, self._status) if self._faults else tuple(outputs)
        body = self._close(self.root)
        faults, sizes = tuple(self._faults), tuple(self.sizes.given)
        return Program(name, tuple(parameters), body, outputs, faults, sizes)

    def _close(self, region: OpenBlock) -> Block:
        block: list[Statement] = []
        for item in region.items:
            if isinstance(item, list):
                block += item
            elif item.blocks:
                block.append(item.with_blocks([self._close(arm) for arm in self._arms[id(item)]]))
            else:
                block.append(item)
        return tuple(block)


class Cell:
    """An integer in `bounds` that can be assigned inside loops and branches.

    It stays a plain Index for as long as the last assignment is certain to be the one that
    a read sees. Only then does it take a register.
    """

    def __init__(self, recorder: Recorder, value: Index, bounds: tuple[int, int]) -> None:
        self._recorder, self._bounds = recorder, bounds
        self._register: Buffer | None = None
        self._unstored: list[tuple[list[Statement], Store]] = []
        self._spare = Buffer("extent", (), index_dtype(*bounds), REGISTER)
        self.set(value)

    def set(self, value: Index) -> None:
        recorder = self._recorder
        self._value, self._region = value, recorder.region
        store = recorder._reachable(Store(recorder.site(), Window.whole(self._spare), value))
        assert isinstance(store, Store)
        if self._register is None:
            self._unstored.append((recorder.region.reserve(), store))
        else:
            recorder.emit(store)

    def get(self) -> Index:
        recorder = self._recorder
        if recorder.is_current(self._region):
            return self._value
        self._register = self._spare
        while self._unstored:
            place, store = self._unstored.pop()
            place.append(store)
        value = Value((), self._register.dtype, (min(self._bounds[0], 0), self._bounds[1]))
        recorder.emit(Load(recorder.site(), value, Window.whole(self._register)))
        return scalars.symbol(value)
