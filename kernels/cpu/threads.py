"""Automatic parallelisation: decide which loops of a Program threads share.

A loop is shared if a dependence test shows that its iterations touch different elements: at compile
time, or else at run time (inspector-executor). Scratch is privatised, and so are sums:

    for i: total += f(i)    becomes    parallel for s: for i in strip s: part[s] += f(i)
                                       for s: total += part[s]

Nothing here knows the number of threads. The code is the same for any, and so are its results.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np

from ...tracing.analysis.independence import Footprint, Obstacle, footprints
from ...tracing.analysis.runtime_dependence import (
    AccessRange,
    DependenceTest,
    are_disjoint,
    dependence_test_of,
)
from ...tracing.analysis.slices import Live
from ...tracing.ir import scalars
from ...tracing.ir.effects import live_into, with_liveness, writes
from ...tracing.ir.program import (
    STATUS,
    Block,
    Buffer,
    Compute,
    For,
    If,
    Statement,
    Store,
    Window,
    defined_in,
    walk,
)
from ...tracing.ir.rewriting import substituted
from ...tracing.ir.scalars import INT32_MAX, Apply, Index, IndexExpr, Value
from ...tracing.jaxprs.dtypes import constant
from ...tracing.passes.builder import BlockBuilder
from ...tracing.passes.optimise import Note
from ...tracing.passes.private import with_private_scratch
from ...tracing.passes.rows import copied, counter, in_row, in_rows, stacked
from .tiles import scratch

# Waking a thread takes about as long as this many instructions on single elements, vectorised.
WORTH_A_THREAD = 2**18
_PLENTY = 2**24
_GUESSED_TRIPS = 64
# A dependence test sorts this many ranges, and costs as much as waking a few threads.
_TESTED_AT_ONCE, _WORTH_A_TEST = 512, 8
_MAX_PARTIAL_SUMS, _MAX_STRIPS = 2**20, 64
# A loop of so few iterations would leave threads idle, so a loop inside it is shared if one can be.
_FEW_TRIPS = 4
_TOO_FEW = "it has too few iterations to share"


class Sharing(NamedTuple):
    """Threads share a loop and the `depth - 1` loops directly inside it.

    `work` is that of one iteration of the innermost. Where it is 0, the loops run in order.
    `subtotals` are buffers that the loop starts itself, so that they need no clearing.
    """

    depth: int
    private: tuple[Buffer, ...]
    work: Index
    subtotals: tuple[Buffer, ...] = ()


def work_of(block: Block, unknown: Collection[Value] = ()) -> Index:
    """A rough count of operations on single elements, in terms of what is known before the block.

    Beyond what is plenty for a thread, it stops counting.
    """
    unknown, total = {*unknown, *defined_in(block)}, cast(Index, 0)
    for statement in block:
        if isinstance(statement, For):
            total += _trips(statement, unknown) * work_of(statement.body, unknown)
            continue
        arms = (work_of(arm, unknown) for arm in statement.blocks)
        total += 8 + functools.reduce(scalars.maximum, arms, cast(Index, 0))
        operands = (*statement.defines, *statement.operands)
        size = max((math.prod(x.shape) for x in operands if isinstance(x, Value)), default=0)
        is_product = isinstance(statement, Compute) and any(
            eqn.primitive.name == "dot_general" for eqn in statement.jaxpr.eqns
        )
        total += size * (math.isqrt(size) // 2 + 1 if is_product else 1)
    return scalars.minimum(total, _PLENTY)


def _trips(loop: For, unknown: set[Value]) -> Index:
    if unknown.isdisjoint(scalars.values_in(loop.count)):
        return scalars.clamp(loop.count, 0, _PLENTY)
    return min(_most_trips(loop), _GUESSED_TRIPS)


def _most_trips(loop: For) -> int:
    return max(min(scalars.bounds(loop.count)[1], INT32_MAX), 0)


@dataclass
class Threading:
    """`rewrite` gives a block whose loops in `shared` may run in any order."""

    shared: dict[For, Sharing] = field(default_factory=dict)
    notes: dict[Note, None] = field(default_factory=dict)

    def rewrite(self, block: Block, live_after: Live) -> Block:
        rewritten: list[Statement] = []
        for position, (statement, live) in enumerate(with_liveness(block, live_after)):
            if isinstance(statement, For):
                rewritten += self._loop(statement, live_into(block[position + 1 :], live_after))
            else:
                arms = [self.rewrite(arm, live) for arm in statement.blocks]
                rewritten.append(statement.with_blocks(arms))
        return tuple(rewritten)

    def _note(self, loop: For, text: str) -> None:
        self.notes[Note(loop.site.where, text)] = None

    def _loop(self, loop: For, after: Live) -> Block:
        own = _with_private_scratch(loop, after)
        live = after | live_into(own.body, ())
        boxes = footprints(own, _ordered(live))
        if isinstance(boxes, Obstacle):
            if tested := self._tested(own, live):
                return tested
            line = "" if boxes.where == loop.site.where else f" ({boxes.where})"
            return self._in_order(loop, after, boxes.reason + line)
        if scalars.bounds(work_of((loop,)))[1] < 2 * WORTH_A_THREAD:
            self._note(loop, "loop runs in order: it is too short to be worth a thread")
            return (loop,)
        summed = _summed(boxes)
        if summed and (grouped := _in_groups(own, live)):
            own, summed = grouped, []
        if any(b.is_free for b in summed) or 2 * sum(b.size for b in summed) > _MAX_PARTIAL_SUMS:
            return self._in_order(loop, after, "its iterations add to the same elements")
        nest = [own] if summed else _independent_nest(own, live)
        if math.prod(map(_most_trips, nest)) <= _FEW_TRIPS:
            known = len(self.shared)
            inner = self._in_order(loop, after, _TOO_FEW)
            if len(self.shared) > known:
                return inner
            self.notes.pop(Note(loop.site.where, "loop runs in order: " + _TOO_FEW), None)
        for level in nest:
            self._note(level, "loop is shared among threads")
        private = tuple(buffer for buffer in writes(own.body) if buffer not in live)
        work = work_of(nest[-1].body, [level.index for level in nest])
        if summed:
            strips, totals = _with_partial_sums(own, summed, work)
            subtotals = tuple(set(writes(strips.body)) - set(writes(own.body)))
            self.shared[strips] = Sharing(1, private, WORTH_A_THREAD, subtotals)
            return strips, totals
        if len(nest) == 1 and scalars.bounds(loop.count)[0] <= _MAX_STRIPS:
            own = self._with_shared_loops(own, live)
        self.shared[own] = Sharing(len(nest), private, work)
        return (own,)

    def _with_shared_loops(self, loop: For, live: Live) -> For:
        """Threads share the long loops inside a shared one, in calls that give it few trips."""
        inner = (s for s in loop.body if isinstance(s, For) and isinstance(s.count, int))
        if all(scalars.bounds(work_of((s,)))[0] < _PLENTY for s in inner):
            return loop
        return replace(loop, body=self.rewrite(loop.body, live))

    def _tested(self, loop: For, live: Live) -> Block:
        """The loop in batches. Threads share those whose iterations' ranges do not meet."""
        dependence = dependence_test_of(loop, _ordered(live))
        if dependence is None or _most_trips(loop) < 2:
            return ()
        if scalars.bounds(work_of((loop,)))[1] < _WORTH_A_TEST * WORTH_A_THREAD:
            return ()
        known, notes = dict(self.shared), dict(self.notes)
        self.rewrite(loop.body, live)
        has_shared_loop, self.shared, self.notes = len(self.shared) > len(known), known, notes
        if has_shared_loop and isinstance(loop.count, int) and loop.count <= _FEW_TRIPS:
            return ()
        size, total = (
            min(_most_trips(loop), _TESTED_AT_ONCE),
            scalars.clamp(loop.count, 0, INT32_MAX),
        )
        batch = Value((), np.int32, (0, (_most_trips(loop) - 1) // size))
        start, index = scalars.symbol(batch) * size, Value((), np.int32, (0, size - 1))
        count = scalars.minimum(total - start, size)
        trip = {loop.index: scalars.minimum(start + scalars.symbol(index), loop.index.hi)}
        work = work_of(loop.body, [loop.index])
        passed, test = _test_of(dependence, For(loop.site, index, count, ()), trip)
        is_worthwhile = scalars.less_equal(_WORTH_A_TEST * WORTH_A_THREAD, count * work)
        before = BlockBuilder(loop.site)
        before.store(passed, 0)
        before.emit(If(loop.site, is_worthwhile * scalars.less(1, count), test))
        are_apart = before.as_index(before.load(passed))
        shared = For(loop.site, index, count, substituted(loop.body, trip))
        private = tuple(buffer for buffer in writes(loop.body) if buffer not in live)
        self.shared[shared] = Sharing(1, private, scalars.select(are_apart, work, 0))
        self._note(loop, f"loop is shared among threads {dependence.condition}")
        return (For(loop.site, batch, scalars.ceildiv(total, size), (*before.statements, shared)),)

    def _in_order(self, loop: For, after: Live, reason: str) -> Block:
        self._note(loop, f"loop runs in order: {reason}")
        tested = frozenset([loop.until] if loop.until else [])
        live = after | live_into(loop.body, ()) | tested
        return (replace(loop, body=self.rewrite(loop.body, live)),)


def _ordered(live: Live) -> Live:
    """The buffers in which the order of iterations matters."""
    return frozenset(buffer for buffer in live if buffer.scope != STATUS)


def _test_of(
    dependence: DependenceTest, loop: For, trip: Mapping[Value, Index]
) -> tuple[Window, Block]:
    """A flag, and statements that set it if the ranges of the empty loop's trips do not meet."""
    shape, at = (len(dependence.ranges), loop.index.hi + 1), scalars.symbol(loop.index)
    tables = [scratch(shape, np.dtype(np.int64)) for _ in AccessRange._fields]
    noted = [
        Store(loop.site, Window(table, shape, (row, at), ()), end)
        for row, touched in enumerate(dependence.ranges.values())
        for table, end in zip(tables, touched, strict=True)
    ]
    test, passed = BlockBuilder(loop.site), Window.whole(scratch((), np.dtype(np.bool_)))
    for table in tables:
        test.declare(table)
    test.emit(replace(loop, body=substituted((*dependence.statements, *noted), trip)))
    ends = (test.load(Window.whole(table)) for table in tables)
    test.store(passed, test.compute("are_disjoint", are_disjoint, *ends))
    return passed, tuple(test.statements)


def _with_private_scratch(loop: For, after: Live) -> For:
    if len(loop.body) == 1 and isinstance(inner := loop.body[0], For):
        # What the inner loop leaves behind is read only by itself, if at all.
        trial = replace(loop, body=(_with_private_scratch(inner, after),))
        if live_into(trial.body, ()).isdisjoint(set(writes(loop.body)) - after):
            return trial
    return with_private_scratch(loop, after)


def _independent_nest(loop: For, live: Live) -> list[For]:
    """The loop, and those directly inside it that are independent too, with unvarying counts."""
    nest = [loop]
    while len(body := nest[-1].body) == 1 and isinstance(inner := body[0], For):
        varies = any(level.index in scalars.values_in(inner.count) for level in nest)
        if varies or math.prod(map(_most_trips, (*nest, inner))) >= 2**62:
            break
        live |= live_into(inner.body, ())
        boxes = footprints(inner, _ordered(live))
        if isinstance(boxes, Obstacle) or _summed(boxes):
            break
        nest.append(inner)
    return nest


def _summed(boxes: Mapping[Buffer, Footprint]) -> list[Buffer]:
    return [buffer for buffer, box in boxes.items() if box.is_summed]


def _strip_mined(loop: For, length: Index, most: int = INT32_MAX) -> For:
    """A loop over strips of `length` iterations, of which there are never more than `most`."""
    total = scalars.clamp(loop.count, 0, INT32_MAX)
    count = scalars.minimum(scalars.ceildiv(total, length), most)
    outer, inner = counter(count), counter(length)
    start = scalars.symbol(outer) * length
    trip = start + scalars.symbol(inner)
    if most < INT32_MAX:  # This changes no value, and spares the body tests of its bounds.
        trip = scalars.minimum(trip, loop.index.hi)
    body = substituted(loop.body, {loop.index: trip})
    strip = For(loop.site, inner, scalars.minimum(total - start, length), body)
    return For(loop.site, outer, count, (strip,))


def _in_groups(loop: For, live: Live) -> For | None:
    """Strips that need no partial sums: heads that share their keys add at `index // n` alone."""
    offsets = (at for s in walk(loop.body) if isinstance(s, Store) for at in s.window.offsets)
    atoms = (atom for at in offsets if isinstance(at, IndexExpr) for atom in at.terms)
    pairs = (a.args for a in atoms if isinstance(a, Apply) and a.op == "floordiv")
    for n in sorted({n for x, n in pairs if x == scalars.symbol(loop.index) and type(n) is int}):
        boxes = footprints(grouped := _strip_mined(loop, n), _ordered(live))
        if not isinstance(boxes, Obstacle) and not _summed(boxes):
            return grouped
    return None


def _with_partial_sums(loop: For, summed: list[Buffer], work: Index) -> tuple[For, For]:
    """A loop over strips that each add to a row of their own, and what totals the rows in order.

    The first row starts from the buffer's contents, so one strip gives the bits of a plain loop.
    """
    site, size = loop.site, sum(buffer.size for buffer in summed)
    most = min(_MAX_PARTIAL_SUMS // max(size, 1), _MAX_STRIPS, _most_trips(loop))
    worthwhile = scalars.ceildiv(max(WORTH_A_THREAD, size), scalars.maximum(work, 1))
    even = scalars.ceildiv(scalars.clamp(loop.count, 1, INT32_MAX), most)
    strips = _strip_mined(loop, scalars.maximum(even, worthwhile), most)
    stacks = {buffer: stacked(buffer, most) for buffer in summed}
    own, other = scalars.symbol(strips.index), counter(strips.count)
    starts: list[Statement] = []
    totals: list[Statement] = []
    for buffer, stack in stacks.items():
        whole = Window.whole(buffer, (buffer.size,))
        row = in_row(whole, stack, own)
        zeros = Store(site, row, np.broadcast_to(constant(-0.0, buffer.dtype), whole.shape))
        starts.append(If(site, scalars.equal(own, 0), copied(site, whole, row), (zeros,)))
        load, store = copied(site, in_row(whole, stack, scalars.symbol(other)), whole)
        is_first = scalars.equal(scalars.symbol(other), 0)
        totals += (load, If(site, is_first, (store,), (replace(store, mode="add"),)))
    body = (*starts, *in_rows(strips.body, stacks, own))
    return replace(strips, body=body), For(site, other, strips.count, tuple(totals))
