"""Loop nests over tiles, the threads that share them, and their scratch memory."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.scalars import Index, Value
from ...tracing.ir.shapes import replaced, round_up
from ..processor import Processor
from .graph import Node
from .indices import Place
from .lanes import Pointer, TileEvaluator
from .llvm import Reg, Writer
from .runtime import ALIGNMENT, CallFrame
from .threads import WORTH_A_THREAD

_NEVER = 2**62 - 1
# So many threads' worth of work in an inner loop is a reason to share it, and not the outer one.
_WORTH_WAITING_FOR = 16
# Short bodies take several registers' worth at a time, so that their latencies overlap.
_LINES_FOR_FOUR, _LINES_FOR_TWO = 80, 200


class Arena:
    """Scratch bytes, laid out while the code is generated."""

    def __init__(self, base: Reg, around: Arena | None = None) -> None:
        """It avoids what is taken `around` it, which may be the same thread's memory."""
        self.base, self.size = base, 0
        self._taken: dict[int, int] = dict(around._taken) if around else {}

    def take(self, size: int) -> Pointer:
        size, start = round_up(max(size, 1), ALIGNMENT), 0
        for other in sorted(self._taken):
            if other - start >= size:
                break
            start = other + self._taken[other]
        self._taken[start] = size
        self.size = max(self.size, start + size)
        return Pointer(self.base, start)

    def give_back(self, block: Pointer) -> None:
        del self._taken[block.start]


def vector_axis(shape: Sequence[int]) -> int | None:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=None)


class Nests(TileEvaluator):
    def __init__(self, ir: Writer, processor: Processor, call: Reg) -> None:
        super().__init__(ir)
        self.processor, self.call = processor, CallFrame(call)
        self.arena = self.common = Arena(self.call.scratch)
        self.private_bytes = 0
        self.has_threads = False
        self._inner_trips = 0  # The most of any large shared loop inside the one that is open.
        self.innermost: Value | None = None  # The index of the Program's loop that is open.

    @contextlib.contextmanager
    def temporary(self, shape: Sequence[int], dtype: np.dtype) -> Iterator[Pointer]:
        block = self.arena.take(math.prod(shape) * dtype.itemsize)
        yield block
        self.arena.give_back(block)

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, most: int | None = None) -> Iterator[Index]:
        """`start` is never negative, and `stop` never passes `most`."""
        if isinstance(start, int) and stop == start + 1:
            yield start
            return
        most = scalars.bounds(stop)[1] if most is None else most
        with self.ir.count(self.indices.evaluate(start), self.indices.evaluate(stop)) as counter:
            yield self.indices.named(counter, max(scalars.bounds(start)[0], 0), most - 1)

    @contextlib.contextmanager
    def loops(self, counts: Sequence[Index], work: int = 0) -> Iterator[Place]:
        """A nest of loops. Given the `work` of an iteration, they are independent, and threads
        share them if that pays."""
        most = math.prod(max(scalars.bounds(count)[1], 0) for count in counts)
        if most > 1 and most * work >= (2 if self.arena is self.common else 8) * WORTH_A_THREAD:
            with self.shared(counts, work) as place:
                yield place
            return
        with contextlib.ExitStack() as stack:
            yield tuple(stack.enter_context(self.loop(0, count)) for count in counts)

    @contextlib.contextmanager
    def shared(self, counts: Sequence[Index], work: Index) -> Iterator[Place]:
        """Where `work` is 0, the caller alone runs the iterations, in order.

        Inside another shared loop, threads share this one only while one runs that alone.
        """
        sizes = [self.indices.evaluate(count).intrinsic("smax", 0) for count in counts]
        total = functools.reduce(operator.mul, sizes)
        each = scalars.ceildiv(WORTH_A_THREAD, scalars.maximum(work, 1))
        least = self.indices.evaluate(scalars.select(scalars.nonzero(work), each, _NEVER))
        self.has_threads, outer, beside, self._inner_trips = True, self.arena, self._inner_trips, 0
        around = None if outer is self.common else outer

        def share(task: Reg, captures: Reg) -> None:
            own = around.base if around else self.ir.null
            self.call.share(task, captures, own, total, least, self._inner_trips)

        with self.ir.closure(("ptr", "i64", "i64"), share) as (scratch, first, last):
            self.arena = Arena(scratch, around)
            with self.ir.count(first, last) as rest:
                self.call.leave_if_interrupted()
                place = []
                for count, size in zip(counts[:0:-1], self._resized(counts, sizes), strict=True):
                    place.append(self._counter(rest.binary("urem", size), count))
                    rest = rest.binary("udiv", size)
                yield (self._counter(rest, counts[0]), *reversed(place))
            self.private_bytes = max(self.private_bytes, self.arena.size)
            self.arena = outer
        most = math.prod(max(scalars.bounds(count)[1], 0) for count in counts)
        is_large = most * scalars.bounds(work)[1] >= _WORTH_WAITING_FOR * WORTH_A_THREAD
        self._inner_trips = max(beside, self._inner_trips, min(most, _NEVER) * is_large)
        self.call.leave_if_interrupted()

    def _resized(self, counts: Sequence[Index], sizes: Sequence[Reg]) -> list[Reg | int]:
        """The inner counts, innermost first; as constants where they are, to divide quickly."""
        pairs = zip(counts[:0:-1], sizes[:0:-1], strict=True)
        return [max(count, 1) if isinstance(count, int) else size for count, size in pairs]

    def _counter(self, reg: Reg, count: Index) -> Index:
        return self.indices.named(reg, 0, scalars.bounds(count)[1] - 1)

    def probe(
        self, nodes: Sequence[Node], axis: int, width: int, is_aligned: bool = True
    ) -> tuple[int, int]:
        """For one vector along an axis: how many instructions, and how many go lane by lane."""
        shape, before = nodes[0].shape, self.scattered + self.indices.divisions
        with self.ir.discarded() as lines:
            unknown = Reg(self.ir, "undef", "i64")
            place = tuple(self.indices.named(unknown, 0, size - 1) for size in shape)
            block = self.indices.named(unknown, 0, (shape[axis] - 1) // width)
            first = self.first_lane(block, width, shape[axis])
            first = first if is_aligned else self.indices.named(unknown, 0, shape[axis] - width)
            self.values(replaced(place, axis, first + self.indices.lane(width)), *nodes)
        return len(lines), self.scattered + self.indices.divisions - before

    def is_scattered(self, node: Node, axis: int, is_aligned: bool = True) -> bool:
        width = min(self.processor.lanes, power_below(node.shape[axis]))
        return width == 1 or self.probe([node], axis, width, is_aligned)[1] > 0

    def width(self, nodes: Sequence[Node], axis: int) -> int:
        """How many elements along an axis to take at a time."""
        size, lanes = nodes[0].shape[axis], self.processor.lanes
        width = min(4 * lanes, power_below(size))
        while width > lanes:
            lines, scattered = self.probe(nodes, axis, width)
            is_long = lines > (_LINES_FOR_FOUR if width > 2 * lanes else _LINES_FOR_TWO)
            if not (scattered or is_long or (size % width and size < 8 * width)):
                break
            width //= 2
        return width

    def first_lane(self, block: Index, width: int, size: int) -> Index:
        """A last block that would overhang steps back instead, so every lane is in the tile."""
        return scalars.minimum(block * width, size - width)

    def vector(self, block: Index, width: int, size: int) -> Index:
        return self.first_lane(block, width, size) + self.indices.lane(width)

    def when(self, tests: Sequence[Reg]) -> contextlib.AbstractContextManager[None]:
        return self.ir.when(self.all(tests)) if tests else contextlib.nullcontext()

    def choose(self, condition: Index, then: Callable[[], None], other: Callable[[], None]) -> None:
        if isinstance(condition, int):
            (then if condition else other)()
        else:
            self.ir.branch(self.indices.holds(condition), then, other)


def power_below(size: int) -> int:
    return 1 << size.bit_length() - 1
