"""One block of threads while its code is traced: its memory, its barriers, and what it knows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ....tracing.ir.shapes import round_up
from ...grid.body import all_of
from ...report import Shape, Unsupported
from .instructions import InstructionSet
from .layouts import ThreadLayout, coalesced

WIDEST_ACCESS = 16  # In bytes. Every region starts on a multiple of it.
MOST_REGISTERS = 128  # Of one tile, in one thread. The time to compile grows with it.


class ByteRange(NamedTuple):
    """Bytes of a memory. `owner` names that memory, or is None if no thread ever writes it."""

    memory: Any
    owner: Hashable
    start: int = 0
    size: int = 1


class Limit(NamedTuple):
    """The lanes with `low <= weights @ place < high`. A bound is an int or an int32 scalar."""

    weights: Any
    low: Any
    high: Any


@dataclass
class Stack:
    """Memory that is taken and given back in order. `origin` is this block's first byte in it."""

    memory: Any
    name: str
    room: int
    origin: Any = 0
    top: int = 0
    peak: int = 0

    def take(self, size: int) -> ByteRange:
        region = ByteRange(self.memory, self.name, self.top, size)
        self.top += round_up(size, WIDEST_ACCESS)
        self.peak = max(self.peak, self.top)
        if self.top > self.room:
            raise NoRoom(f"the tiles of one step do not fit {self.room:,} bytes of {self.name}")
        return region

    @property
    def free(self) -> int:
        return self.room - self.top


class NoRoom(Unsupported):
    """The same kernel may fit if it keeps less in shared memory."""


def box(highs: Iterable[Any]) -> list[Limit]:
    highs = list(highs)
    return [Limit(row, 0, high) for row, high in zip(np.eye(len(highs)), highs, strict=True)]


class ThreadBlock:
    """`run` is how many neighbouring elements of a tile a thread holds, unless told otherwise."""

    def __init__(self, isa: InstructionSet, shared: Stack, overflow: Stack, run: int) -> None:
        self.isa, self.shared, self.overflow, self.run = isa, shared, overflow, run
        self.bits = isa.threads.bit_length() - 1
        self._thread = isa.thread()
        self._known: dict[Hashable, Any] = {}
        self._unsynchronised: set[tuple[Hashable, int, int, bool]] = set()
        self._may_be_copying = False

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    @contextlib.contextmanager
    def inner(self) -> Iterator[None]:
        """The body of a loop whose trips need no barrier between them."""
        outer, self._known = self._known, dict(self._known)
        yield
        self._known = outer

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """The body of any loop or branch. Call `synchronise` before entering it."""
        self._may_be_copying = True
        with self.inner(), self.temporaries():
            yield
        self.synchronise()
        self._may_be_copying = True

    @contextlib.contextmanager
    def temporaries(self) -> Iterator[None]:
        tops = self.shared.top, self.overflow.top
        yield
        self.shared.top, self.overflow.top = tops

    def stack_for(self, size: int) -> Stack:
        return self.shared if size <= self.shared.free else self.overflow

    def touch(self, region: ByteRange, is_write: bool) -> None:
        """Call before an access, since another thread may have had the same bytes."""
        if region.owner is None:
            return
        start, stop = region.start, region.start + region.size
        if any(
            owner == region.owner and first < stop and start < last and (is_write or was_write)
            for owner, first, last, was_write in self._unsynchronised
        ):
            self.synchronise()
        self._unsynchronised.add((region.owner, start, stop, is_write))

    def synchronise(self) -> None:
        if self._unsynchronised:
            self.isa.barrier()
            self._unsynchronised.clear()

    def sent(self, region: ByteRange) -> None:
        """The region is being filled, and is not read until `arrive`."""
        self._unsynchronised.discard((region.owner, region.start, region.start + region.size, True))
        self._may_be_copying = True

    def arrive(self) -> None:
        """Wait until every thread's copies have landed."""
        if self._may_be_copying:
            self.isa.wait()
            self.isa.barrier()
            self._unsynchronised.clear()
            self._may_be_copying = False

    def usual(self, shape: Shape) -> ThreadLayout:
        layout = self.once(("usual", shape), lambda: coalesced(shape, self.bits, self.run))
        if layout.count > 2 * MOST_REGISTERS or np.prod(shape) > MOST_REGISTERS << self.bits:
            raise Unsupported(f"an array of shape {shape} does not fit a block's registers")
        return layout

    def of_thread(self, weights: np.ndarray) -> Any:
        """One register with the weighted sum of the bits of each thread's number."""

        def make() -> Any:
            total, bit = self.isa.spread(np.int32(0), 1), 0
            while bit < len(weights):
                stop = bit + 1
                while stop < len(weights) and weights[stop] == 2 * weights[stop - 1]:
                    stop += 1
                if weights[bit]:
                    field = (self._thread >> np.int32(bit)) & np.int32(2 ** (stop - bit) - 1)
                    total += field * weights[bit].astype(np.int32)
                bit = stop
            return total

        return self.once(("thread", weights.tobytes()), make)

    def places(self, line: ThreadLayout) -> Any:
        """The place of each lane of a layout with one axis."""
        each = self.isa.take(self.of_thread(line.weights[0]), np.zeros(line.count, int))
        return each + self.isa.table(line.registers[0]) if line.registers.any() else each

    def inside(self, layout: ThreadLayout, limits: Iterable[Limit]) -> Any:
        """Which lanes are within all the limits; None if all certainly are."""
        tests = []
        for weights, low, high in limits:
            line, order = layout.mapped([weights]).distinct()
            least, most = line.reach(0)
            has_low = not isinstance(low, int) or least.min() < low
            has_high = not isinstance(high, int) or most.max() >= high
            if has_low or has_high:
                at = self.places(line)
                test = all_of([at >= low if has_low else None, at < high if has_high else None])
                tests.append(self.isa.take(test, order))
        return all_of(tests)

    def is_first_holder(self, layout: ThreadLayout) -> Any:
        """Of the threads that hold the same elements, the one that stores them."""
        if not layout.idle_bits:
            return None
        is_first = (self._thread & np.int32(layout.idle_bits)) == 0
        return self.isa.take(is_first, np.zeros(layout.count, int))
