"""What a loop keeps on its way forward, so that it can be gone through backwards.

Each iteration leaves a row on a tape: the state that it loaded, and results that are costly to
compute again. A loop with more trips than the tape has rows runs in segments, and fills the tape
again for each from a checkpoint. Checkpoints are a stack as deep as the digit sum of the segment's
number, so they grow with the logarithm of the trips.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from ...analysis.slices import Live
from ...ir import scalars
from ...ir.effects import live_into, reads, writes
from ...ir.program import (
    GROWING,
    REGISTER,
    TEMPORARY,
    Block,
    Buffer,
    Compute,
    Dim,
    For,
    If,
    Load,
    Scope,
    Site,
    Statement,
    Store,
    Window,
)
from ...ir.rewriting import rewritten, substituted
from ...ir.scalars import Index, Value
from ...ir.shapes import cdiv
from ...record.sizes import SizeNeeded
from ..builder import BlockBuilder
from ..rows import copied, counter, in_row, in_rows, stacked
from .operations import is_costly
from .slices import needed

# What a tape may take, and checkpoints as much again, however small the arguments are.
TAPE_BYTES = 4 * 2**20
MAX_SEGMENT = 4096
_RADIXES = (256, 64, 16, 8, 4, 2)

# Where Values are kept.
Copies = dict[Value, Window]


class Sweeps(NamedTuple):
    """One statement's two runs. The first leaves `tapes` for the second."""

    forward: Block
    backward: Block = ()
    tapes: Live = frozenset()


def unset(site: Site, buffers: Iterable[Buffer]) -> Block:
    """Start the buffers' lives afresh, without the cost of clearing them."""
    builder = BlockBuilder(site)
    for buffer in buffers:
        # No tile is that large. A back end may still see that it is overwritten.
        if buffer.is_free or buffer.scope == GROWING:
            builder.declare(buffer)
            continue
        anything = builder.compute("empty", _empty, shape=buffer.shape, dtype=buffer.dtype)
        builder.store(Window.whole(buffer), anything)
    return tuple(builder.statements)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return lax.empty(shape, dtype)


def copies_of_loads(block: Block, buffers: Collection[Buffer], share: float) -> Copies:
    """A place for all that the block loads from each buffer, if at most this share of it."""
    places: dict[Buffer, Copies] = {buffer: {} for buffer in buffers}
    for load, indices in _loads(block, ()):
        if load.window.buffer in places:
            places[load.window.buffer][load.result] = place(load.result, indices)
    most = {buffer: TAPE_BYTES if buffer.is_free else share * buffer.nbytes for buffer in places}
    small = (own for buffer, own in places.items() if _bytes(_buffers(own)) <= most[buffer])
    return {value: window for own in small for value, window in own.items()}


def _loads(block: Block, indices: tuple[Value, ...]) -> Iterator[tuple[Load, tuple[Value, ...]]]:
    for statement in block:
        if isinstance(statement, Load):
            yield statement, indices
        inner = (*indices, statement.index) if isinstance(statement, For) else indices
        for part in statement.blocks:
            yield from _loads(part, inner)


def place(value: Value, indices: tuple[Value, ...] = (), scope: Scope = TEMPORARY) -> Window:
    frame = (*(index.hi + 1 for index in indices), *value.shape)
    offsets = (*map(scalars.symbol, indices), *[0] * len(value.shape))
    dims = tuple(Dim(n, len(indices) + k, 1, n) for k, n in enumerate(value.shape))
    return Window(Buffer("", frame, value.dtype, scope), frame, offsets, dims)


def _buffers(copies: Copies) -> list[Buffer]:
    return [window.buffer for window in copies.values()]


def _bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def writing(block: Block, copies: Copies) -> Block:
    """The block, leaving copies of these Values."""

    def change(s: Statement) -> list[Statement]:
        return [s, *(Store(s.site, copies[x], x) for x in s.defines if x in copies)]

    return rewritten(block, change) if copies else block


def reading(block: Block, copies: Copies) -> Block:
    """The block, taking these Values from their copies."""

    def change(s: Statement) -> list[Statement]:
        return [Load(s.site, x, copies[x]) for x in s.defines if x in copies] or [s]

    return rewritten(block, change) if copies else block


@dataclass
class Reversal:
    """Runs `back`, the backward pass of one iteration, for each iteration from the last.

    `loop` runs forward the first time, and `again` is its body for later times. `kept` is what
    `back` may read of its iteration. `sinks` are the buffers that `back` is run for.
    """

    loop: For
    again: Block
    back: Block
    kept: Copies
    sinks: Live
    budget: int

    def keep_whole(self, buffers: Iterable[Buffer]) -> None:
        """Keep these buffers as each iteration finds them."""
        for buffer in buffers:
            load, store = copied(self.loop.site, Window.whole(buffer), Window.whole(buffer))
            self.kept = self.kept | {load.result: place(load.result)}
            self.loop = replace(self.loop, body=(load, *self.loop.body))
            self.again = (load, *self.again)
            self.back = (*reading((load, store), self.kept), *self.back)

    def sweeps(self, in_any_order: bool) -> Sweeps:
        self._prune()
        self._keep_costly()
        loop, before, after = self.loop, tuple[Statement, ...](), tuple[Statement, ...]()
        count = scalars.clamp(loop.count, 0, loop.index.hi + 1)
        trips, most = count, max(scalars.upper_bound(count), 1)
        loop = replace(loop, count=count, body=writing(loop.body, self.kept))
        if loop.until is not None:
            register = Window.whole(Buffer("trips", (), np.dtype(np.int32), REGISTER))
            made = Value((), np.int32, (0, most))
            before, after = (Store(loop.site, register, 0),), (Load(loop.site, made, register),)
            mark = Store(loop.site, register, scalars.symbol(loop.index) + 1)
            loop, trips = replace(loop, body=(mark, *loop.body)), scalars.symbol(made)
        if most * _bytes(_buffers(self.kept)) > self.budget:
            sweeps = _Segments(self, loop, trips, most).sweeps()
        else:
            stacks = {buffer: stacked(buffer, most) for buffer in _buffers(self.kept)}
            index = scalars.symbol(loop.index)
            back = replace(loop, count=trips, body=in_rows(self.back, stacks, index), until=None)
            sweeps = Sweeps(
                (replace(loop, body=in_rows(loop.body, stacks, index)),),
                (back if in_any_order else _descending(back),),
                frozenset(stacks.values()),
            )
        tapes = unset(loop.site, (b for b in writes(sweeps.forward) if b in sweeps.tapes))
        return sweeps._replace(forward=(*before, *tapes, *sweeps.forward, *after))

    def _prune(self) -> None:
        self.back = needed(self.back, self.sinks)
        read = reads(self.back)
        self.kept = {value: at for value, at in self.kept.items() if at.buffer in read}

    def refill(self) -> Block:
        """The part of the body that fills the tape."""
        loop = replace(self.loop, body=writing(self.again, self.kept), until=None)
        sliced = needed((loop,), frozenset(_buffers(self.kept)))
        return sliced[0].blocks[0] if sliced else ()

    def _keep_costly(self) -> None:
        """Keep results that both sweeps would compute, unless they make the tape too long."""
        twice = {x for s in self.refill() if isinstance(s, Compute) for x in s.defines}
        computes = (s for s in self.back if isinstance(s, Compute) and is_costly(s))
        costly = {
            x: place(x) for s in computes if len(s.results) == 1 for x in twice & {*s.results}
        }
        most, state = self.loop.index.hi + 1, _bytes(_buffers(self.kept))
        if most * state <= self.budget < most * (state + _bytes(_buffers(costly))):
            return
        self.kept, self.back = self.kept | costly, reading(self.back, costly)
        self._prune()


def _descending(loop: For) -> For:
    index = counter(loop.count, loop.index.name)
    at = scalars.clamp(loop.count - 1 - scalars.symbol(index), 0, loop.index.hi)
    return For(loop.site, index, loop.count, substituted(loop.body, {loop.index: at}))


class _Segments:
    def __init__(self, reversal: Reversal, loop: For, trips: Index, most: int) -> None:
        self._loop, self._trips, self._back = loop, trips, reversal.back
        self._refill, row = reversal.refill(), _buffers(reversal.kept)
        live = live_into(self._refill, ()) | live_into(self._back, ())
        state = [buffer for buffer in writes(self._refill) if buffer in live and buffer not in row]
        if any(buffer.is_free for buffer in state):
            raise SizeNeeded
        # A checkpoint should cost no more than the segment that follows it.
        rows = max(min(TAPE_BYTES // _bytes(row), MAX_SEGMENT), _bytes(state) // _bytes(row), 1)
        self._rows, self._most = min(rows, most), cdiv(most, min(rows, most))
        for self._radix in _RADIXES:  # noqa: B020
            self._units = [self._radix**k for k in range(31) if self._radix**k < self._most] or [1]
            slots = 1 + sum(min(self._radix - 1, (self._most - 1) // n) for n in self._units)
            if slots * _bytes(state) <= TAPE_BYTES:
                break
        self._stacks = {buffer: stacked(buffer, self._rows) for buffer in row}
        self._checkpoints = {buffer: stacked(buffer, slots) for buffer in state}

    def sweeps(self) -> Sweeps:
        loop, site = self._loop, self._loop.site
        first = counter(self._most)
        run = self._from_checkpoint(scalars.symbol(first), loop.body, loop.count, loop.until)
        forward = For(site, first, scalars.ceildiv(loop.count, self._rows), run, until=loop.until)

        index, count = counter(self._most), scalars.ceildiv(self._trips, self._rows)
        segment = scalars.symbol(index)
        # The checkpoints of the segments since the last round number have been written over.
        since: Index = 1 + sum(
            (unit - unit // self._radix) * scalars.equal((segment + 1) % unit, 0)
            for unit in self._units[1:]
        )
        step, start = counter(self._most), scalars.maximum(segment + 1 - since, 0)
        at = scalars.minimum(start + scalars.symbol(step), self._most - 1)
        again = For(site, step, since, self._from_checkpoint(at, self._refill, self._trips))
        # Each iteration may have a tile of its own in these, which it needs as it first found it.
        tiled = self._checkpoints.keys() & live_into(self._back, ())
        body = (
            If(site, scalars.less(segment + 1, count), (*self._restored(start), again)),
            *self._restored(segment, tiled),
            _descending(self._segment(segment, self._back, self._trips)),
        )
        tapes = frozenset([*self._stacks.values(), *self._checkpoints.values()])
        return Sweeps((forward,), (_descending(For(site, index, count, body)),), tapes)

    def _slots(self, segment: Index) -> Iterator[tuple[Window, Window]]:
        slot: Index = sum(segment // unit % self._radix for unit in self._units)
        for buffer, stack in self._checkpoints.items():
            yield Window.whole(buffer), in_row(Window.whole(buffer), stack, slot)

    def _restored(self, segment: Index, only: Collection[Buffer] | None = None) -> Block:
        pairs = (p for p in self._slots(segment) if only is None or p[0].buffer in only)
        return tuple(s for whole, slot in pairs for s in copied(self._loop.site, slot, whole))

    def _from_checkpoint(
        self, segment: Index, body: Block, trips: Index, until: Buffer | None = None
    ) -> Block:
        saves = (s for pair in self._slots(segment) for s in copied(self._loop.site, *pair))
        return (*saves, replace(self._segment(segment, body, trips), until=until))

    def _segment(self, segment: Index, body: Block, trips: Index) -> For:
        loop, index = self._loop, counter(self._rows)
        row = scalars.symbol(index)
        at = scalars.minimum(segment * self._rows + row, loop.index.hi)
        body = substituted(in_rows(body, self._stacks, row), {loop.index: at})
        return For(
            loop.site, index, scalars.clamp(trips - segment * self._rows, 0, self._rows), body
        )
