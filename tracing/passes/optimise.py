"""Rewrite a Program into a faster one with the same results, up to the order of sums.

- forward: stores reach their loads as values, so scratch buffers disappear.
- split: a loop is cut where its branches and ragged extents change.
- collapse: a loop over tiles becomes one expression over the whole array.
- batch: other independent loops run many iterations at once. This is for the CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..analysis.independence import Obstacle, footprints
from ..analysis.slices import Live
from ..ir.effects import live_into, with_liveness, writes
from ..ir.errors import Location
from ..ir.program import TEMPORARY, Block, Buffer, For, Level, Program, Statement, walk
from ..ir.scalars import Index, Value
from . import sink, split, sums
from .batch import batch
from .collapse import collapse
from .dead import without_dead_code
from .forward import Forwarder
from .merge import merge_stores
from .pieces import MAX_PIECES
from .private import with_private_scratch

STEPS = frozenset({"forward", "split", "collapse", "batch"})

# In statements. From here on, the time to compile matters as much as the time to run.
LONG_PROGRAM = 400
_MIN_TEMPORARY_BYTES = 16 * 2**20
# Splitting copies code, so it stops when a Program has this many statements.
_MAX_SPLIT_SIZE = 1500
_MAX_ROUNDS = 12


class Note(NamedTuple):
    """What became of a line of the user's program, for `explain`."""

    where: Location
    text: str


@dataclass(frozen=True)
class Optimised:
    """A Program as recorded and as rewritten, with the same parameters and outputs.

    `tiled` keeps the independent loops that `program` batches, for a grid to take.
    """

    recorded: Program
    steps: frozenset[str] = frozenset()
    differentiable: bool = False
    is_sharded: bool = False
    settled: Program | None = None  # `tiled`, if the caller has it already.

    @functools.cached_property
    def _tiled(self) -> tuple[Program, tuple[Note, ...]]:
        if self.settled:
            return self.settled, ()
        optimiser = _Optimiser(self.recorded, self.steps, self.differentiable)
        body = optimiser.settled(self.recorded.body, frozenset(self.recorded.outputs), top=True)
        return replace(self.recorded, body=body), (*optimiser.notes,)

    @property
    def tiled(self) -> Program:
        return self._tiled[0]

    @property
    def tiled_notes(self) -> tuple[Note, ...]:
        return self._tiled[1]

    @functools.cached_property
    def _batched(self) -> tuple[Program, tuple[Note, ...]]:
        optimiser = _Optimiser(self.tiled, self.steps, self.differentiable, self.is_sharded)
        outputs = frozenset(self.tiled.outputs)
        body = optimiser.batched(self.tiled.body, outputs)
        if "batch" in self.steps and not self.differentiable:
            body = without_dead_code(body, outputs)
        return replace(self.tiled, body=body), (*self.tiled_notes, *optimiser.notes)

    @functools.cached_property
    def looped(self) -> Program:
        """The loops as written. Optional masks stay, since they tell which lanes nobody needs."""
        if self.differentiable and self.steps <= {"forward"}:
            return self.tiled
        return optimise(self.recorded, self.steps & {"forward"}, differentiable=True).tiled

    @property
    def program(self) -> Program:
        return self._batched[0]

    @property
    def notes(self) -> tuple[Note, ...]:
        return tuple(sorted(self._batched[1]))


def optimise(
    program: Program, steps: frozenset[str] = STEPS, differentiable: bool = False
) -> Optimised:
    if program.sizes:  # The other steps need numbers.
        steps, differentiable = steps & {"forward"}, True
    return Optimised(program, steps, differentiable)


def as_written(program: Program) -> Program:
    """The Program with its own tensors and loops, and only its scalars forwarded."""
    zeroed = set(writes(program.body)) - set(program.parameters)
    body = Forwarder(False, False, zeroed, through_registers=True).run(program.body)
    return replace(program, body=without_dead_code(body, frozenset(program.outputs)))


@dataclass
class _Optimiser:
    program: Program
    steps: frozenset[str]
    differentiable: bool
    is_sharded: bool = False
    notes: dict[Note, None] = field(default_factory=dict)
    definitions: dict[Value, Statement] = field(default_factory=dict)
    changes: int = 0
    room: int = _MAX_SPLIT_SIZE

    @property
    def _max_bytes(self) -> int:
        """The largest value that merging iterations may make: an argument, widened to fp32."""
        arguments = (*self.program.parameters, *self.program.outputs)
        sizes = (max(b.nbytes, 4 * b.size) for b in arguments if not b.is_free)
        return max([_MIN_TEMPORARY_BYTES, *sizes])

    def _note(self, loop: For, text: str) -> None:
        self.notes[Note(loop.site.where, text)] = None

    def _cleaned(
        self,
        block: Block,
        live: Live,
        zeroed: Iterable[Buffer] = (),
        indices: dict[Value, Index] | None = None,
    ) -> Block:
        # A load that spans several stores can be forwarded as their concatenation. That costs more
        # than the load, and pays only by letting a loop collapse.
        joins = MAX_PIECES if "collapse" in self.steps else 0
        forwarder = Forwarder("forward" in self.steps, self.differentiable, zeroed, False, joins)
        return without_dead_code(forwarder.run(block, indices), live)

    def settled(self, block: Block, live: Live, top: bool = False) -> Block:
        """Apply every step but batching until nothing more changes."""
        if not self.steps:
            return block
        zeroed = set(writes(block)) - set(self.program.parameters) if top else ()
        for _ in range(_MAX_ROUNDS):
            before = self.changes
            block = self._cleaned(block, live, zeroed)
            if "collapse" in self.steps or split.size_of(block) < LONG_PROGRAM:
                # Once a load's unused lanes are dropped, it may lie within one store.
                block = self._cleaned(block, live, zeroed)
            block = self._improved(block, live)
            if self.changes == before:
                return block
        return self._cleaned(block, live, zeroed)

    def _improved(self, block: Block, live_after: Live) -> Block:
        self.definitions.update({value: s for s in block for value in s.defines})
        rewritten: list[Statement] = []
        for position, (statement, live) in enumerate(with_liveness(block, live_after)):
            before = self.changes
            if statement.blocks:
                statement = statement.with_blocks(
                    [self._improved(b, live) for b in statement.blocks]
                )
            # A loop whose body just changed waits for the next round's cleaning.
            if isinstance(statement, For) and self.changes == before:
                replacement = self._loop(statement, live_into(block[position + 1 :], live_after))
                if replacement is not None:
                    self.changes += 1
                    rewritten += replacement
                    continue
            rewritten.append(statement)
        if "collapse" not in self.steps:
            return tuple(rewritten)
        merged = merge_stores(tuple(rewritten), self.definitions)
        self.changes += merged != tuple(rewritten)
        return merged

    def _loop(self, loop: For, live_after: Live) -> Block | None:
        if loop.until is not None:
            return None
        replacement = sink.sink_copy(loop) if "forward" in self.steps else None
        if replacement or not isinstance(loop.count, int) or loop.count < 2:
            return replacement
        if "collapse" in self.steps:
            replacement = self._collapsed(loop, live_after)
        if replacement is None and "split" in self.steps:
            replacement = self._split(loop, live_after)
        return replacement

    def _collapsed(self, loop: For, live_after: Live) -> Block | None:
        summed = replace(loop, body=sums.as_sums(loop.body, loop.index))
        boxes = footprints(summed, live_after | live_into(summed.body, ()))
        if isinstance(boxes, Obstacle):
            return None
        block = collapse(summed, boxes, self.definitions, self._max_bytes)
        if block is not None:
            self._note(loop, "loop collapsed into one expression over all its tiles")
        return block

    def _split(self, loop: For, live_after: Live) -> Block | None:
        moved = sink.sink_last_case(loop) or sums.without_first_case(loop)
        if moved is not None:
            return moved
        assert isinstance(loop.count, int)
        size = split.size_of(loop.body)
        if size > self.room:
            return None
        repeated = sink.overwritten_stores(loop)
        if repeated:
            self.room -= size
            rest = tuple(statement for statement in loop.body if statement not in repeated)
            early, last = self._subranges(loop, [loop.count - 1], live_after, first_body=rest)
            return early + last
        carried = set(writes(loop.body)) & live_into(loop.body, ())
        is_stateless = not any(
            b.scope.level is Level.SCALAR or b.scope == TEMPORARY for b in carried
        )
        points = split.cuts(loop, control_only=True)
        if points and is_stateless:
            self.room -= size * len(points)
            return sum(self._subranges(loop, points, live_after), ())
        points = split.cuts(loop, control_only=False)
        if not points or "collapse" not in self.steps or not is_stateless:
            return None
        # Cutting off a ragged tail copies the body, which pays only if the parts then collapse.
        trial = replace(self, notes={}, room=0)
        block = trial.settled(sum(self._subranges(loop, points, live_after), ()), live_after)
        if any(isinstance(statement, For) for statement in walk(block)):
            return None
        self.notes |= trial.notes
        return block

    def _subranges(
        self, loop: For, points: list[int], live_after: Live, first_body: Block | None = None
    ) -> list[Block]:
        live, blocks = live_after | live_into(loop.body, ()), []
        for k, (part, indices) in enumerate(split.subranges(loop, points)):
            body = loop.body if k or first_body is None else first_body
            blocks.append((replace(part, body=self._cleaned(body, live, indices=indices)),))
        return list(blocks)

    def batched(self, block: Block, live_after: Live) -> Block:
        rewritten: list[Statement] = []
        for position, (statement, live) in enumerate(with_liveness(block, live_after)):
            if not isinstance(statement, For):
                rewritten.append(
                    statement.with_blocks([self.batched(b, live) for b in statement.blocks])
                )
                continue
            after = live_into(block[position + 1 :], live_after)
            loop = with_private_scratch(statement, after) if "batch" in self.steps else statement
            loop = replace(loop, body=self.batched(loop.body, after | live_into(loop.body, ())))
            outcome = self._batch(loop, after)
            if isinstance(outcome, Obstacle):
                line = "" if outcome.where == loop.site.where else f" ({outcome.where})"
                self._note(loop, f"loop runs in order: {outcome.reason}{line}")
                rewritten.append(loop)
            else:
                self._note(
                    loop, f"loop's iterations are independent, and run {outcome[1]} at a time"
                )
                rewritten += outcome[0]
        return tuple(rewritten)

    def _batch(self, loop: For, live_after: Live) -> tuple[Block, int] | Obstacle:
        if "batch" not in self.steps:
            return Obstacle(loop.site.where, "batching is switched off")
        summed = replace(loop, body=sums.as_sums(loop.body, loop.index))
        boxes = footprints(summed, live_after | live_into(summed.body, ()))
        if isinstance(boxes, Obstacle):
            return boxes
        if not isinstance(loop.count, int):
            return Obstacle(loop.site.where, "its length is known only at run time")
        return batch(summed, boxes, self.differentiable, self._max_bytes, self.is_sharded)
