"""Decide which loops of a Program threads share. Independence is proved, never taken on trust."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...tracing.analysis.independence import Obstacle, footprints
from ...tracing.ir import scalars
from ...tracing.ir.effects import live_into, with_liveness, writes
from ...tracing.ir.program import Block, Buffer, Compute, Dim, For, Load, Statement, Store, Window
from ...tracing.ir.scalars import Value
from ...tracing.jaxprs.dtypes import constant
from ...tracing.passes.optimise import Note
from ...tracing.passes.private import with_private_scratch
from .tiles import scratch

# Waking a thread takes about as long as this many instructions on single elements, vectorised.
WORTH_A_THREAD = 2**18
_GUESSED_TRIPS = 64
_MAX_PARTIAL_SUMS = 2**20
_TOO_FEW = "it has too few iterations to share"

Live = frozenset[Buffer]


class Sharing(NamedTuple):
    """Threads share a loop and the `depth - 1` loops directly inside it."""

    depth: int
    private: tuple[Buffer, ...]


def work_of(block: Block) -> int:
    """A rough count of operations on single elements."""
    total = 0
    for statement in block:
        if isinstance(statement, For):
            total += _trips(statement) * work_of(statement.body)
            continue
        total += 8 + max(map(work_of, statement.blocks), default=0)
        operands = (*statement.defines, *statement.operands)
        size = max((math.prod(x.shape) for x in operands if isinstance(x, Value)), default=0)
        is_product = isinstance(statement, Compute) and any(
            eqn.primitive.name == "dot_general" for eqn in statement.jaxpr.eqns
        )
        total += size * (math.isqrt(size) // 2 + 1 if is_product else 1)
    return total


def _trips(loop: For) -> int:
    most = scalars.bounds(loop.count)[1]
    return max(most if most < 2**20 or isinstance(loop.count, int) else _GUESSED_TRIPS, 0)


@dataclass
class Threading:
    """`rewrite` gives a block whose loops in `shared` may run in any order."""

    threads: int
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
        boxes = footprints(own, live)
        if isinstance(boxes, Obstacle):
            line = "" if boxes.where == loop.site.where else f" ({boxes.where})"
            return self._in_order(loop, after, boxes.reason + line)
        if work_of((loop,)) < 2 * WORTH_A_THREAD:
            self._note(loop, "loop runs in order: it is too short to be worth a thread")
            return (loop,)
        summed = [buffer for buffer, box in boxes.items() if box.is_summed]
        if summed and not (
            isinstance(loop.count, int)
            and loop.count * sum(buffer.size for buffer in summed) <= _MAX_PARTIAL_SUMS
        ):
            return self._in_order(loop, after, "its iterations add to the same elements")
        nest = [own] if summed else _independent_nest(own, live)
        if 2 * math.prod(map(_trips, nest)) <= self.threads:
            known = len(self.shared)
            inner = self._in_order(loop, after, _TOO_FEW)
            if len(self.shared) > known:
                return inner
            self.notes.pop(Note(loop.site.where, "loop runs in order: " + _TOO_FEW), None)
        for level in nest:
            self._note(level, "loop is shared among threads")
        private = tuple(buffer for buffer in writes(own.body) if buffer not in live)
        before, own, totals = _with_partial_sums(own, summed)
        self.shared[own] = Sharing(len(nest), private)
        return (*before, own, *totals)

    def _in_order(self, loop: For, after: Live, reason: str) -> Block:
        self._note(loop, f"loop runs in order: {reason}")
        tested = frozenset([loop.until] if loop.until else [])
        live = after | live_into(loop.body, ()) | tested
        return (replace(loop, body=self.rewrite(loop.body, live)),)


def _with_private_scratch(loop: For, after: Live) -> For:
    if len(loop.body) == 1 and isinstance(inner := loop.body[0], For):
        # What the inner loop leaves behind is read only by itself, if at all.
        trial = replace(loop, body=(_with_private_scratch(inner, after),))
        if live_into(trial.body, ()).isdisjoint(set(writes(loop.body)) - after):
            return trial
    return with_private_scratch(loop, after)


def _independent_nest(loop: For, live: Live) -> list[For]:
    """The loop, and those directly inside it that are independent too, with fixed counts."""
    inner = loop.body[0]
    if len(loop.body) > 1 or not isinstance(inner, For) or not isinstance(inner.count, int):
        return [loop]
    live |= live_into(inner.body, ())
    boxes = footprints(inner, live)
    if isinstance(boxes, Obstacle) or any(box.is_summed for box in boxes.values()):
        return [loop]
    nest = [loop, *_independent_nest(inner, live)]
    return nest if math.prod(scalars.bounds(level.count)[1] for level in nest) < 2**62 else [loop]


def _with_partial_sums(loop: For, summed: list[Buffer]) -> tuple[Block, For, Block]:
    """Each iteration adds to a row of its own. Totalling the rows in order is repeatable."""
    if not summed:
        return (), loop, ()
    count, site = loop.count, loop.site
    assert isinstance(count, int)
    partial = {buffer: scratch((count, buffer.size), buffer.dtype) for buffer in summed}

    def redirected(statement: Statement) -> Statement:
        if not isinstance(statement, Store) or statement.window.buffer not in partial:
            return statement.with_blocks([tuple(map(redirected, b)) for b in statement.blocks])
        old = statement.window
        window = Window(
            partial[old.buffer],
            (count, *old.frame),
            (scalars.symbol(loop.index), *old.offsets),
            tuple(dim._replace(axis=dim.axis + 1) for dim in old.dims),
            old.indices and (None, *old.indices),
        )
        return replace(statement, window=window)

    before: list[Statement] = []
    totals: list[Statement] = []
    for buffer, rows in partial.items():
        zeros = np.broadcast_to(constant(-0.0, buffer.dtype), rows.shape)
        before.append(Store(site, Window.whole(rows), zeros))
        index, row = Value((), np.int32, (0, count - 1)), Value((buffer.size,), buffer.dtype)
        dims = (Dim(buffer.size, 1, 1, buffer.size),)
        load = Load(site, row, Window(rows, rows.shape, (scalars.symbol(index), 0), dims))
        add = Store(site, Window.whole(buffer, row.shape), row, mode="add")
        totals.append(For(site, index, count, (load, add)))
    return tuple(before), replace(loop, body=tuple(map(redirected, loop.body))), tuple(totals)
