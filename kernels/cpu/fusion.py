"""Loop fusion by strip mining: steps on large tiles go a few rows at a time, and so stay in cache.

m = max(x, -1); y = x - m    becomes    for rows: m[rows] = max(x[rows], -1)
                                                  y[rows] = x[rows] - m[rows]
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.program import Buffer
from ...tracing.ir.scalars import Index, Value
from ...tracing.ir.windows import lanes_are_distinct
from .graph import (
    Bind,
    Define,
    Fold,
    Joined,
    Node,
    Product,
    Read,
    Remap,
    Reshape,
    Running,
    Step,
    Stored,
    Write,
    operands_of,
    part_of,
)
from .indices import Place
from .schedule import Schedule, is_plain

_LARGE = 2**17
_CHUNK = 2**14


@dataclass
class Fused:
    """`members` share the leading axes `rows`, and each needs only the others' same rows.

    `before` are the steps among them that depend on none of them.
    """

    rows: tuple[int, ...]
    members: list[Define | Write] = field(default_factory=list)
    before: list[Step] = field(default_factory=list)
    size: int = 0  # Of the largest tile.

    def chunk(self) -> tuple[int, int]:
        """The axis to cut, and how much of it to take at a time."""
        sizes = [self.size // math.prod(self.rows[: k + 1]) for k in range(len(self.rows))]
        axis = next((k for k, size in enumerate(sizes) if size <= _CHUNK), len(sizes) - 1)
        length = self.rows[axis]
        most = min(max(_CHUNK // sizes[axis], 1), length)
        # A divisor spares the second copy of the code that a remainder needs.
        return axis, next((n for n in range(most, most // 4, -1) if length % n == 0), most)


def shape_of(step: Define | Write) -> tuple[int, ...]:
    return step.node.shape if isinstance(step, Define) else step.window.shape


def rows_of(node: Node, corner: Place, sizes: Sequence[int], computes: bool) -> Node:
    """Some rows of a node: a view of them or, if it `computes`, the same operation on rows."""

    def cut(x: Node) -> Node:
        rest = x.shape[len(sizes) :]
        return part_of(x, (*corner, *[0] * len(rest)), (*sizes, *rest))

    if not computes:
        return cut(node)
    assert isinstance(node, Stored)
    return replace(
        node, shape=cut(node).shape, operands=tuple(map(cut, node.operands)), output=None
    )


def _own_axes(step: Define | Write) -> int:
    """How many leading axes a step could be cut along."""
    if isinstance(step, Write):
        return len(step.window.shape) - 1 if lanes_are_distinct(step.window) else 0
    match node := step.node:
        case Fold():
            return min(node.axes)
        case Running():
            return node.axis
        case Product():
            return len(node.shape) - 2
        case Joined() | Read():
            return 0
    return len(node.shape) - 1


def _unknown(size: int) -> Index:
    return scalars.symbol(Value((), np.int64, (0, max(size - 1, 0))))


class _Finder:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.fused = Fused(())
        self._reads: dict[Read, int] = {}

    def _sources(self, step: Define | Bind | Write) -> dict[Node, int]:
        """The stored tiles and windows that a step reads, and along how many leading axes it
        reads only its own rows of each."""
        found: dict[Node, int] = {}
        is_lazy = isinstance(step, Define) and not isinstance(step.node, Stored)
        for operand in (step.node,) if isinstance(step, Define) and is_lazy else operands_of(step):
            own = tuple(map(_unknown, operand.shape))
            pending, seen = [(operand, own)], set()
            while pending:
                if (item := pending.pop()) in seen:
                    continue
                seen.add(item)
                node, place = item
                is_stored = node in self._schedule.stored and not (is_lazy and node is operand)
                if is_stored or isinstance(node, Read):
                    same = _common(
                        zip(place, node.shape, strict=True), zip(own, operand.shape, strict=True)
                    )
                    found[node] = min(found.get(node, same), same)
                for k, source in enumerate(() if is_stored else node.operands):
                    at = place
                    if isinstance(node, Remap | Reshape) and not k:
                        at = node.source(place, *(_unknown(limit + 1) for limit in node.limits))
                    pending.append((source, at))
        return found

    def takes(self, step: Step) -> bool:
        fused, schedule = self.fused, self._schedule
        if not isinstance(step, Define | Write | Bind):
            return False
        if isinstance(step, Define):
            node = step.node
            if isinstance(node, Read) and self._is_written(node.window.buffer):
                return False
            is_opened = isinstance(node, Read) and is_plain(node)
            if (
                node not in schedule.live
                or node not in schedule.stored
                or is_opened
                or not node.size
            ):
                fused.before.append(step)
                return True
        size = max(
            [x.size for x in operands_of(step)] + [node.size if isinstance(step, Define) else 0]
        )
        if not fused.members and (size < _LARGE or not isinstance(step, Define)):
            return False
        sources = self._sources(step)
        members = {m.node for m in fused.members if isinstance(m, Define)} & sources.keys()
        if not isinstance(step, Bind) and (members or not fused.members):
            shape = shape_of(step)
            depth = min(_own_axes(step), *(sources[node] for node in members), len(shape))
            depth = min(depth, _common(shape, fused.rows)) if fused.members else depth
            reads = dict(self._reads)
            for node in sources.keys() - schedule.stored:
                assert isinstance(node, Read)
                reads[node] = min(reads.get(node, sources[node]), sources[node])
            if isinstance(step, Write):
                depth = min(depth, self._safe_axes(step, reads))
            if math.prod(shape[:depth]) >= min(math.prod(fused.rows or (2,)), 8):
                fused.rows, fused.size, self._reads = shape[:depth], max(fused.size, size), reads
                fused.members.append(step)
                return True
        if members or not fused.members or isinstance(step, Write):
            return False
        fused.before.append(step)
        return True

    def _is_written(self, buffer: Buffer) -> bool:
        writes = (step for step in self.fused.members if isinstance(step, Write))
        return any(write.window.buffer is buffer for write in writes)

    def _safe_axes(self, write: Write, reads: dict[Read, int]) -> int:
        """Rows may be written early only if no other rows' work reads or writes them."""
        window = write.window
        if self._is_written(window.buffer):
            return 0
        own = (
            same if read.window == window else 0
            for read, same in reads.items()
            if read.window.buffer is window.buffer
        )
        return min(own, default=len(window.shape))


def _common(a: Iterable[object], b: Iterable[object]) -> int:
    """The length of the prefix that two sequences share."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, a, b)))


def fuse(steps: Sequence[Step], schedule: Schedule) -> Iterator[Step | Fused]:
    finder = _Finder(schedule)

    def flush() -> Iterator[Step | Fused]:
        nonlocal finder
        fused, finder = finder.fused, _Finder(schedule)
        if len(fused.members) > 1:
            yield fused
        else:
            taken = {*fused.before, *fused.members}
            yield from sorted(taken, key=schedule.position)

    for step in steps:
        if not finder.takes(step):
            had_members = bool(finder.fused.members)
            yield from flush()
            if not (had_members and finder.takes(step)):
                yield step
    yield from flush()
