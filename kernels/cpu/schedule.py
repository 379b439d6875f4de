"""Inlining and liveness, as in Halide: which tiles are stored, which recomputed, and for how long.

A tile is inlined into its users, unless that would repeat costly work or read overwritten memory:

    e = exp(x); y = e / sum(e)    stores e, which has two users, and gives back its scratch after y
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp

from ...tracing.ir.program import Buffer, Window
from ...tracing.ir.windows import lanes_are_distinct
from . import formats
from .graph import (
    Bind,
    Clear,
    Conditional,
    Constant,
    Convert,
    Define,
    Formula,
    Node,
    Padded,
    Pointwise,
    Product,
    Read,
    Remap,
    Repeat,
    Reshape,
    Step,
    Stored,
    Write,
)
from .packing import BLOCK_ROWS
from .streaming import FEW_ROWS

# A tile of this many instructions is recomputed by each user: storing it would cost as much.
_CHEAP = 3
# Tiles are evaluated recursively.
_MAX_DEPTH = 48
# Each reshape that splits or merges axes puts divisions around those of the reshapes after it.
_MAX_RESHAPES = 2


class _Consumer(NamedTuple):
    """A step evaluates a node, through these nodes that move elements about."""

    step: Step
    through: tuple[Node, ...] = ()
    repeats: bool = False


def own_cost(node: Node) -> int:
    match node:
        case Pointwise():
            return node.cost
        case Convert(dtype=dtype, operands=(source,)):
            is_software = formats.is_narrow(dtype) and dtype != jnp.float16
            is_small = source.dtype.itemsize == 1 and formats.is_narrow(source.dtype)
            return 8 if is_small else 5 if is_software else 1
        case Padded() | Formula():
            return 1
        case Remap() | Read():
            return 4 * len(node.operands) - 4 * isinstance(node, Remap)
    return 0


def is_plain(read: Read) -> bool:
    """Whether a window is a pointer and strides."""
    return not read.operands and read.size > 1


class Schedule:
    """Steps are numbered in the order in which they end."""

    def __init__(self, steps: list[Step], given: Collection[Buffer]) -> None:
        self.live: set[Node] = set()
        self.stored: set[Node] = set()
        self.in_place: set[Write] = set()  # These read the very lanes that they write.
        # The memory to set aside before a step, and to give back after it.
        self.begins: dict[Step, list[Buffer]] = collections.defaultdict(list)
        self.ends: dict[Step, list[Node | Buffer]] = collections.defaultdict(list)
        self._order: list[Step] = []
        self._last: dict[Step, int] = {}
        self._loops: dict[Step, tuple[Repeat, ...]] = {}
        self._writes: dict[Buffer, list[int]] = collections.defaultdict(list)
        self._mentions: dict[Buffer, list[Step]] = collections.defaultdict(list)
        self._number(steps, ())
        self._costs = self._estimate()
        self._decide()
        self._place_buffers(given)

    def position(self, step: Step) -> int:
        return self._last[step]

    def _number(self, steps: list[Step], loops: tuple[Repeat, ...]) -> None:
        for step in steps:
            self._loops[step] = loops
            match step:
                case Write(window=Window(buffer=buffer)) | Clear(buffer=buffer):
                    self._writes[buffer].append(len(self._order))
                    self._mentions[buffer].append(step)
                case Repeat():
                    self._number(step.body, (*loops, step))
                    if step.until:
                        self._mentions[step.until].append(step)
                case Conditional():
                    self._number(step.then + step.otherwise, loops)
            self._last[step] = len(self._order)
            self._order.append(step)

    def _estimate(self) -> dict[Node, int]:
        """What each node costs to evaluate, if only those that must be are stored."""
        costs: dict[Node, int] = {}
        depths: dict[Node, int] = {}
        reshapes: dict[Node, int] = {}
        for node in (step.node for step in self._order if isinstance(step, Define)):
            lazy = [x for x in node.operands if x not in self.stored]
            depths[node] = 1 + max((depths[x] for x in lazy), default=0)
            reshapes[node] = max((reshapes[x] for x in lazy), default=0)
            reshapes[node] += isinstance(node, Reshape) and node.regroups
            is_deep = depths[node] > _MAX_DEPTH or reshapes[node] > _MAX_RESHAPES
            # A costly tile that is broadcast will be stored.
            counted = {x for x in lazy if x.size >= node.size or costs[x] <= _CHEAP}
            costs[node] = min(own_cost(node) + sum(costs[x] for x in counted), 100)
            is_number = node.size == 1 and not isinstance(node, Constant)
            if isinstance(node, Stored) or is_number or is_deep:
                self.stored.add(node)
        return costs

    def _decide(self) -> None:
        uses: dict[Node, set[_Consumer]] = collections.defaultdict(set)
        for step in reversed(self._order):
            if isinstance(step, Bind):
                uses[step.node].add(_Consumer(step))
            elif isinstance(step, Write):
                uses[step.value].add(_Consumer(step))
                for node in (*step.indices, *filter(None, [step.mask])):
                    uses[node].add(_Consumer(step, (node,)))
            elif isinstance(step, Define):
                own = uses.pop(step.node, set())
                if isinstance(step.node, Stored) and step.node.output:
                    own.add(_Consumer(step))
                if not own:
                    continue
                self._settle(step, own)
                for operand, passed in self._passed_on(step, own):
                    uses[operand] |= passed

    def _end(self, define: Define, use: _Consumer) -> Step:
        """The step after which a use is over, which may be a loop around it."""
        deeper = self._loops[use.step][len(self._loops[define]) :]
        return deeper[0] if deeper else use.step

    def _settle(self, define: Define, uses: set[_Consumer]) -> None:
        node = define.node
        self.live.add(node)
        last = max((self._end(define, use) for use in uses), key=self._last.__getitem__)
        is_repeated = len(uses) > 1 or any(
            use.repeats or self._end(define, use) is not use.step for use in uses
        )
        if is_repeated and own_cost(node) and self._costs[node] > _CHEAP:
            self.stored.add(node)
        if isinstance(node, Read):
            if node not in self.stored and self._is_overwritten(define, uses, last):
                self.stored.add(node)
            self._mentions[node.window.buffer] += [define, define if node in self.stored else last]
        self.ends[last].append(node)

    def _is_overwritten(self, define: Define, uses: set[_Consumer], last: Step) -> bool:
        read = define.node
        assert isinstance(read, Read)
        writes = self._writes[read.window.buffer]
        first = bisect.bisect(writes, self._last[define])
        between = writes[first : bisect.bisect(writes, self._last[last])]
        if not between:
            return False
        if between != [self._last[last]] or not isinstance(last, Write):
            return True
        # A store may read the lanes that it writes, each just before it does.
        is_direct = all(not use.through for use in uses if use.step is last)
        windows = (read.window, last.window)
        is_same = all(w.is_whole for w in windows) or _all_lanes(windows[0]) == _all_lanes(
            windows[1]
        )
        if is_direct and is_same and lanes_are_distinct(last.window):
            self.in_place.add(last)
            return False
        return True

    def _passed_on(
        self, define: Define, uses: set[_Consumer]
    ) -> Iterator[tuple[Node, set[_Consumer]]]:
        node = define.node
        if isinstance(node, Product):
            # Each operand is evaluated once for each block of the other.
            rows, columns = node.shape[-2:]
            are_repeated = rows <= FEW_ROWS and columns > 512, rows > 2 * BLOCK_ROWS
            for operand, is_repeated in zip(node.operands, are_repeated, strict=True):
                yield operand, {_Consumer(define, (operand,), is_repeated)}
            return
        uses = {_Consumer(define)} if node in self.stored else uses
        for k, operand in enumerate(node.operands):
            if isinstance(node, Remap) and not k:
                repeats = node.size > operand.size
                yield (
                    operand,
                    {_Consumer(u.step, (*u.through, node), u.repeats or repeats) for u in uses},
                )
            else:
                yield operand, uses

    def _place_buffers(self, given: Collection[Buffer]) -> None:
        for buffer, steps in self._mentions.items():
            if buffer in given:
                continue
            # A buffer may carry values between iterations, so it outlives the loops that use it.
            # Those that a primitive's rule made inside a shared loop belong to one thread.
            paths = [(*self._loops[step], step) for step in steps]
            owners = (k + 1 for k, s in enumerate(paths[0]) if _owns(s, buffer, paths, k))
            depth = max(owners, default=0)
            outermost = sorted((path[depth] for path in paths), key=self._last.__getitem__)
            self.begins[outermost[0]].append(buffer)
            self.ends[outermost[-1]].append(buffer)


def _owns(step: Step, buffer: Buffer, paths: list[tuple[Step, ...]], depth: int) -> bool:
    if not isinstance(step, Repeat) or step.private is None:
        return False
    return all(len(path) > depth + 1 and path[depth] is step for path in paths)


def _all_lanes(window: Window) -> Window:
    return replace(window, dims=tuple(dim._replace(valid=dim.size) for dim in window.dims))
