"""The reverse sweep: run what is needed of a block again, then its statements' adjoints backwards.

Each active buffer has an adjoint buffer. A load adds to that, and a store takes from it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...analysis.independence import Obstacle, footprints
from ...analysis.slices import Holder, Live
from ...ir.effects import live_into, reads, with_liveness, writes
from ...ir.program import (
    TEMPORARY,
    Block,
    Buffer,
    Compute,
    Declare,
    For,
    If,
    Load,
    Mask,
    Operand,
    Program,
    Statement,
    Store,
    Window,
    defined_in,
    walk,
)
from ...ir.rewriting import rewritten
from ...ir.scalars import Index, Value
from ...ir.windows import lanes_are_distinct
from ...record.sizes import SizeNeeded
from ..rows import copied_whole, renamed
from .growing import with_counted_loads
from .operations import OperationBuilder, adjoint_dtype
from .prepare import with_every_lane
from .slices import LoopSlicer, has_own_tiles
from .tapes import (
    TAPE_BYTES,
    Copies,
    Reversal,
    Sweeps,
    copies_of_loads,
    reading,
    unset,
    writing,
)

# The adjoints of the Values that one block defines; None until something is added.
Adjoints = dict[Value, Value | None]


def reverse(
    program: Program, active: set[Holder], adjoints: Mapping[Buffer, Buffer], may_grow: bool
) -> Block:
    """The block that turns the adjoints of the final contents into those of the initial ones."""
    body = rewritten(program.body, lambda s: [with_every_lane(s) if isinstance(s, Load) else s])
    return _Sweep(program, active, adjoints, may_grow).block(body)


class _Sweep:
    def __init__(
        self,
        program: Program,
        active: set[Holder],
        adjoints: Mapping[Buffer, Buffer],
        may_grow: bool,
    ) -> None:
        self._may_grow = may_grow  # Until a loop is entered.
        self._active, self._written = active, frozenset(writes(program.body))
        # Those of buffers, and of Values that a loop or a branch reads from outside.
        self._adjoints: dict[Holder, Buffer] = {**adjoints}  # type: ignore[dict-item]
        # A load may come to read a copy, but its adjoint goes to where it read at first.
        self._origins = {s.result: s.window for s in walk(program.body) if isinstance(s, Load)}
        self._private: dict[Value, list[Buffer]] = {}
        self._find_private(program.body, frozenset(program.outputs))
        arguments = (*program.parameters, *program.outputs)
        self._budget = max(TAPE_BYTES, *(b.nbytes for b in arguments if not b.is_free), 0)

    def _find_private(self, block: Block, live_after: Live) -> None:
        for statement, live in with_liveness(block, live_after):
            if isinstance(statement, For):
                self._private[statement.index] = [
                    b for b in writes(statement.body) if b not in live
                ]
            for inner in statement.blocks:
                self._find_private(inner, live)

    @property
    def _sinks(self) -> Live:
        return frozenset(self._adjoints.values())

    def block(self, block: Block) -> Block:
        own: Adjoints = {value: None for statement in block for value in statement.defines}
        parts: list[Sweeps] = []
        later: set[Buffer] = set()
        for statement in reversed(block):
            later.update(writes((statement,)))
            if statement.blocks:
                parts.append(self._nested(statement, later))
            else:
                parts.append(Sweeps((statement,), self._adjoint(statement, own)))
        sums = [(s, x) for s in block for x in s.defines if x in self._adjoints]
        return (*(Declare(s.site, self._adjoints[x]) for s, x in sums), *self._joined(parts[::-1]))

    def _joined(self, parts: Sequence[Sweeps]) -> Block:
        """The forward parts that are needed, then the backward parts from the last.

        A backward part reads buffers as its statement found them, from copies if they change.
        """
        slicer, sinks = LoopSlicer(), self._sinks
        backs = [slicer.block(part.backward, sinks) for part in parts]
        forward: Block = ()
        backward: list[Statement] = []
        live: Live = frozenset()
        changed: set[Buffer] = set()
        for part, (back, read) in reversed(list(zip(parts, backs, strict=True))):
            run, live = slicer.block(part.forward, live | (read & part.tapes))
            changed.update(writes(run))
            lost = read & changed & self._written
            copies = {b: replace(b, name="") for b in dict.fromkeys(_mentioned(back)) if b in lost}
            saves = (s for pair in copies.items() for s in copied_whole(back[0].site, *pair))
            forward = (*saves, *run, *forward)
            back = renamed(back, copies)
            backward += back
            changed.update(writes(back))
            live |= (read - part.tapes) & self._written
        return (*forward, *backward)

    def _nested(self, statement: Statement, changing: set[Buffer]) -> Sweeps:
        if self._active.isdisjoint([*writes((statement,)), *defined_in((statement,))]):
            return Sweeps((statement,))
        # It may read so little of a buffer that changes that it had better keep just that.
        copies = copies_of_loads((statement,), changing & live_into((statement,), ()), share=0.5)
        if isinstance(statement, For):
            may_grow, self._may_grow = self._may_grow, False
            if may_grow:
                copied = {self._origins[value].buffer for value in copies}
                statement, counted = with_counted_loads(statement, {*writes((statement,))} - copied)
                self._written, copies = self._written.union(writes((statement,))), copies | counted
            sweeps, self._may_grow = self._loop(statement, copies), may_grow
        else:
            assert isinstance(statement, If)
            arms = [self.block(reading(arm, copies)) for arm in statement.blocks]
            sweeps = Sweeps(writing((statement,), copies), (statement.with_blocks(arms),))
        tapes = [window.buffer for window in copies.values()]
        forward = (*unset(statement.site, tapes), *sweeps.forward)
        return Sweeps(forward, sweeps.backward, sweeps.tapes.union(tapes))

    def _loop(self, loop: For, copies: Copies) -> Sweeps:
        again = reading(loop.body, copies)
        carried = live_into(again, ())
        state = [b for b in writes(loop.body) if b in carried and not has_own_tiles(loop, b)]
        if any(buffer.is_free for buffer in state):
            raise SizeNeeded  # Tapes and checkpoints are laid out by the size of the state.
        kept = copies_of_loads(again, state, share=1)
        back = self.block(reading(again, kept))
        private = [self._adjoints[b] for b in self._private[loop.index] if b in self._adjoints]
        back = (*(Declare(loop.site, buffer) for buffer in private), *back)

        sums = (self._adjoints.get(value) for value in defined_in(loop.body))
        shared = (self._sinks - {*private, *sums}) | live_into(back, ()).difference(state)
        boxes = footprints(replace(loop, body=back, until=None), shared)
        first = replace(loop, body=writing(loop.body, copies))
        reversal = Reversal(first, again, back, kept, self._sinks, self._budget)
        read = live_into(back, ())
        reversal.keep_whole(buffer for buffer in state if buffer in read)
        return reversal.sweeps(in_any_order=not isinstance(boxes, Obstacle))

    def _adjoint(self, statement: Statement, own: Adjoints) -> Block:
        if self._active.isdisjoint([*statement.defines, *writes((statement,))]):
            return ()
        builder = OperationBuilder(statement.site, "adjoint")
        found = (self._total(builder, value, own) for value in statement.defines)
        cotangents = {k: adjoint for k, adjoint in enumerate(found) if adjoint is not None}
        match statement:
            case Declare(buffer=buffer):
                builder.declare(self._adjoints[buffer])
            case Store():
                self._store(builder, statement, own)
            case Load(result=result) if cotangents:
                builder.store(self._of_window(self._origins[result]), cotangents[0], mode="add")
            case Mask(source=source, valid=valid) if cotangents:
                self._add(builder, source, _within(builder, cotangents[0], valid), own)
            case Compute(args=args) if cotangents:
                for operand, adjoint in zip(args, builder.pull(statement, cotangents), strict=True):
                    self._add(builder, operand, adjoint, own)
        return tuple(builder.statements)

    def _of_window(self, window: Window) -> Window:
        return replace(window, buffer=self._adjoints[window.buffer])

    def _total(self, builder: OperationBuilder, value: Value, own: Adjoints) -> Value | None:
        if value in self._adjoints:
            self._add(builder, value, builder.load(Window.whole(self._adjoints[value])), own)
        return own[value]

    def _add(self, builder: OperationBuilder, to: Operand, term: Any, own: Adjoints) -> None:
        if term is None or not isinstance(to, Value) or to not in self._active:
            return
        if to in own:
            old = own[to]
            own[to] = term if old is None else builder.compute("add", lax.add, old, term)
            return
        if to not in self._adjoints:
            self._adjoints[to] = Buffer("", to.shape, adjoint_dtype(to.dtype), TEMPORARY)
        builder.store(Window.whole(self._adjoints[to]), term, mode="add")

    def _store(self, builder: OperationBuilder, store: Store, own: Adjoints) -> None:
        window = self._of_window(store.window)
        if isinstance(store.value, Value) and store.value in self._active:
            adjoint = builder.load(window)
            if store.mode == "set" and not lanes_are_distinct(window):
                adjoint = builder.compute("where", _where, _is_last(builder, store), adjoint)
            if store.mask is not None:
                adjoint = builder.compute("where", _where, store.mask, adjoint)
            self._add(builder, store.value, _within(builder, adjoint, window.valid), own)
        if store.overwrites_buffer:
            builder.declare(window.buffer)
        elif store.mode == "set":
            builder.store(window, builder.filled(0, window.shape, window.buffer.dtype), store.mask)


def _mentioned(block: Block) -> Iterable[Buffer]:
    """The buffers that a block reads, in a repeatable order."""
    loaded = [s.window.buffer for s in walk(block) if isinstance(s, Load)]
    return [*loaded, *(reads(block) - set(loaded))]


def _within(builder: OperationBuilder, adjoint: Value, valid: Sequence[Index]) -> Value:
    """Zeros outside the box. The optional mask lets a product skip those rows."""
    return builder.mask(builder.mask(adjoint, valid, 0), valid, 0, optional=True)


def _is_last(builder: OperationBuilder, store: Store) -> Value:
    """Of the lanes that meet in one element, which is the one that stays."""
    window = store.window
    owners = replace(window, buffer=Buffer("", window.buffer.shape, np.dtype(np.int32), TEMPORARY))
    lanes = builder.compute("lanes", _lanes, shape=window.shape)
    builder.statements += unset(store.site, [owners.buffer])
    builder.store(owners, lanes, store.mask)
    return builder.compute("eq", lax.eq, builder.load(owners), lanes)


def _lanes(shape: tuple[int, ...]) -> Any:
    return lax.iota(np.int32, int(np.prod(shape))).reshape(shape)


def _where(condition: Any, x: Any) -> Any:
    return jnp.where(condition != 0, x, np.zeros((), x.dtype))
