"""Generate the LLVM module of a Program."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...tracing.analysis.tiling import is_overwritten
from ...tracing.ir import scalars
from ...tracing.ir.effects import writes
from ...tracing.ir.program import GROWING, Buffer, Load, Program, Store, Window, walk
from ...tracing.ir.scalars import INT32_MAX, Index
from ...tracing.ir.shapes import dense_strides
from ...tracing.passes.optimise import Note
from ...tracing.passes.rows import copied_whole, renamed
from ..processor import Processor
from ..report import Unsupported
from . import folds, formats, moves, products, sorts
from .demand import needed_rows
from .fusion import Fused, fuse, rows_of
from .graph import (
    Bind,
    Clear,
    Conditional,
    Constant,
    Convert,
    Define,
    Fold,
    Node,
    Pointwise,
    Product,
    Read,
    Reinterpret,
    Repeat,
    Reserve,
    Running,
    Sorted,
    Step,
    Stored,
    Write,
    operands_of,
    window_part,
)
from .indices import FAR, Place, flattened
from .lanes import Pointer, View
from .llvm import Reg, Writer
from .nests import Arena, Nests
from .retiling import retiled
from .runtime import TAPE_ENTRY_BYTES
from .schedule import Schedule, is_plain
from .steps import steps_of
from .threads import Threading

ENTRY = "kernel"
_CLEARED_AT_ONCE = 2**16

# For each parameter that is not dense: its position, and its strides, or None for a run-time one.
Pattern = tuple[tuple[int, tuple[int | None, ...]], ...]


class LlvmModule(NamedTuple):
    """A module whose entry takes a call with the Program's parameters, then its outputs.

    Between them is an array of int64, if there are sizes, offsets of `workspaces` or strides to
    give. The scratch is `common_bytes`, `private_bytes` for each of `threads`, then the workspaces.
    """

    text: str
    common_bytes: int
    private_bytes: int
    threads: int
    notes: tuple[Note, ...]
    workspaces: tuple[Buffer, ...]

    @property
    def scratch_bytes(self) -> int:
        return self.common_bytes + self.threads * self.private_bytes


def generate(program: Program, processor: Processor, pattern: Pattern = ()) -> LlvmModule:
    program = _with_own_inputs(program)
    arguments = (*program.parameters, *program.outputs)
    used = dict.fromkeys(s.window.buffer for s in walk(program.body) if isinstance(s, Load | Store))
    used |= dict.fromkeys(writes(program.body))
    workspaces = tuple(buffer for buffer in used if buffer.is_free and buffer not in arguments)
    tapes = tuple(buffer for buffer in used if buffer.scope == GROWING)
    threading = Threading()
    live = frozenset(program.outputs + workspaces)
    body = threading.rewrite(retiled(program.body, live, processor), live)
    strided = [program.parameters[k] for k, _ in pattern]
    fresh = (buffer for buffer in program.outputs if buffer not in program.parameters)
    filled = {buffer for buffer in fresh if is_overwritten(program.body, buffer)}
    steps = steps_of(replace(program, body=body), processor, threading.shared, strided, filled)
    ir = Writer(processor.features)
    with ir.function(ENTRY, ["ptr"], is_public=True) as (call,):
        nests = Nests(ir, processor, call)
        _bind_arguments(nests, program, workspaces, pattern)
        if tapes:
            table = nests.common.take(len(tapes) * TAPE_ENTRY_BYTES)
            nests.call.set_tapes(table.at(0, np.dtype(np.uint8)), tapes)
        schedule = Schedule(steps, arguments + workspaces + tapes)
        _CodeGenerator(nests, schedule, needed_rows(steps)).block(steps)
    threads, notes = processor.threads if nests.has_threads else 1, tuple(threading.notes)
    return LlvmModule(str(ir), nests.common.size, nests.private_bytes, threads, notes, workspaces)


def _with_own_inputs(program: Program) -> Program:
    """What is written to a parameter that is no output must not reach the caller's array."""
    written = (b for b in writes(program.body) if b in program.parameters)
    own = {b: replace(b) for b in written if b.is_free and b not in program.outputs}
    copies = (s for pair in own.items() for s in copied_whole(program.body[0].site, *pair))
    return replace(program, body=(*copies, *renamed(program.body, own)))


def _bind_arguments(
    nests: Nests, program: Program, workspaces: tuple[Buffer, ...], pattern: Pattern
) -> None:
    arrays = map(nests.call.array, itertools.count())
    nests.blocks.update({buffer: Pointer(next(arrays)) for buffer in program.parameters})
    has_numbers = program.sizes or any(None in strides for _, strides in pattern)
    table = next(arrays) if has_numbers else nests.ir.null
    nests.blocks.update({buffer: Pointer(next(arrays)) for buffer in program.outputs})
    numbers = (table.offset(k, "i64").load("i64") for k in itertools.count())
    for value in program.sizes:
        nests.indices.bind(value, next(numbers))
    for buffer in workspaces:
        nests.blocks[buffer] = Pointer(nests.call.scratch.offset(next(numbers)))
    for k, strides in pattern:
        nests.layouts[program.parameters[k]] = tuple(
            nests.indices.named(next(numbers), -FAR, FAR) if n is None else n for n in strides
        )


class _CodeGenerator:
    def __init__(self, nests: Nests, schedule: Schedule, needed: dict[Node, Index]) -> None:
        self._nests, self._schedule, self._needed = nests, schedule, needed
        self._held: dict[Node | Buffer, tuple[Arena, Pointer]] = {}

    def block(self, steps: list[Step]) -> None:
        for item in fuse(steps, self._schedule):
            parts = [*item.before, *item.members] if isinstance(item, Fused) else [item]
            for buffer in (b for step in parts for b in self._schedule.begins.get(step, ())):
                self._nests.blocks[buffer] = self._take(buffer, buffer.size)
            ending = [owner for step in parts for owner in self._schedule.ends.get(step, ())]
            if isinstance(item, Fused):
                self._fused(item, set(ending))
            else:
                self._step(item)
            for owner in ending:
                self._give_back(owner)

    def _give_back(self, owner: Node | Buffer) -> None:
        if held := self._held.pop(owner, None):
            held[0].give_back(held[1])

    def _frame(self, node: Node) -> tuple[int, ...]:
        if isinstance(node, Product):
            return products.frame_of(node, self._nests.processor)
        return node.shape

    def _fused(self, fused: Fused, ending: set[Node | Buffer]) -> None:
        nests = self._nests
        for step in fused.before:
            self._step(step)
        nodes = (step.node for step in fused.members if isinstance(step, Define))
        lasting = (x for x in nodes if x not in ending or (isinstance(x, Stored) and x.output))
        kept = {x: self._take(x, math.prod(self._frame(x))) for x in lasting}
        axis, size = fused.chunk()
        count, rest = divmod(fused.rows[axis], size)
        had_passes, nests.has_passes = nests.has_passes, self._has_passes(fused.members)
        for first, chunks, length in ((0, count, size), (count * size, 1, rest))[: 1 + bool(rest)]:
            work = 8 * fused.size // math.prod(fused.rows[: axis + 1]) * length
            with nests.loops([*fused.rows[:axis], chunks], work) as (*outer, chunk):
                self._chunk(fused, (*outer, first + chunk * length), (*[1] * axis, length), kept)
        nests.has_passes = had_passes
        nests.views.update({x: View.dense(block, self._frame(x)) for x, block in kept.items()})

    def _chunk(
        self, fused: Fused, corner: Place, sizes: tuple[int, ...], kept: dict[Node, Pointer]
    ) -> None:
        """A tile's view starts before its chunk's memory, so that places keep their meaning."""
        nests, own = self._nests, []
        for step in fused.members:
            if isinstance(step, Write):
                window = step.window
                for axis, cut in enumerate(zip(corner, sizes, strict=True)):
                    window = window_part(window, axis, *cut)
                value, *mask = (rows_of(x, corner, sizes, False) for x in operands_of(step))
                is_in_place = step in self._schedule.in_place
                moves.write(
                    nests, window, value, (), next(iter(mask), None), step.mode, is_in_place
                )
                continue
            node, strides = step.node, dense_strides(self._frame(step.node))
            nests.views.pop(node, None)
            part = rows_of(node, corner, sizes, isinstance(node, Stored))
            offset = nests.indices.evaluate(flattened(corner, strides[: len(corner)]))
            if node in kept:
                whole, block = kept[node], Pointer(kept[node].at(offset, node.dtype))
            else:
                block = self._take(part, math.prod(self._frame(part)))
                whole = Pointer(block.at(-offset, node.dtype))
                own.append(part)
            self._compute(part, block)
            nests.views[node] = View(whole, strides)
        for part in own:
            self._give_back(part)

    def _take(self, owner: Node | Buffer, size: int) -> Pointer:
        nests = self._nests
        if isinstance(owner, Stored) and owner.output:
            return nests.blocks[owner.output]
        if size == 1:
            return Pointer(nests.ir.stack(formats.memory_kind(owner.dtype)))
        self._held[owner] = nests.arena, nests.arena.take(size * owner.dtype.itemsize)
        return self._held[owner][1]

    def _step(self, step: Step) -> None:
        nests = self._nests
        match step:
            case Define(node=node) if node in self._schedule.live and node.size:
                self._define(node)
            case Bind(value=value, node=node):
                reg = nests.as_index(nests.value(node, ()), node.dtype)
                if (value.lo, value.hi) != _range_of(node.dtype):
                    reg = reg.intrinsic("smax", value.lo).intrinsic(
                        "smin", min(value.hi, 2**63 - 1)
                    )
                nests.indices.bind(value, reg)
            case Write():
                is_in_place = step in self._schedule.in_place
                moves.write(
                    nests, step.window, step.value, step.indices, step.mask, step.mode, is_in_place
                )
            case Reserve(buffer=buffer, rows=rows):
                size = nests.indices.evaluate(rows * (buffer.nbytes // buffer.shape[0]))
                nests.blocks[buffer] = Pointer(nests.call.reserve(buffer, size))
            case Clear():
                self._clear(step.buffer)
            case Repeat():
                outer = nests.innermost, nests.has_passes
                nests.innermost, nests.has_passes = step.loops[-1][0], self._has_passes(step.body)
                self._repeat(step)
                nests.innermost, nests.has_passes = outer
            case Conditional():
                arms = (functools.partial(self.block, arm) for arm in (step.then, step.otherwise))
                nests.ir.branch(nests.indices.holds(step.condition), *arms)

    def _has_passes(self, steps: Sequence[Step]) -> bool:
        """Whether these steps have several loops over tiles of about the largest size."""
        sizes, schedule = [], self._schedule
        for step in steps:
            if isinstance(step, Write):
                sizes.append(step.value.size)
            elif (
                isinstance(step, Define)
                and step.node in schedule.live
                and step.node in schedule.stored
            ):
                sizes.append(max(x.size for x in (step.node, *step.node.operands)))
            elif isinstance(step, Repeat):
                return True
        largest = max(sizes, default=0)
        return sum(8 * size > largest for size in sizes) > 1

    def _define(self, node: Node) -> None:
        nests, is_stored = self._nests, node in self._schedule.stored
        if isinstance(node, Constant) and node.size > 1:
            block = Pointer(nests.ir.data(formats.as_stored(node.array).tobytes()))
            nests.views[node] = View.dense(block, node.shape)
        elif isinstance(node, Read) and is_plain(node):
            if copy := moves.open_window(nests, node, is_stored):
                self._held[node] = nests.arena, copy
        elif is_stored and node.size == 1 and not isinstance(node, Stored):
            nests.numbers[node] = nests.value(node, (0,) * len(node.shape))
        elif is_stored:
            block = self._take(node, math.prod(self._frame(node)))
            self._compute(node, block)
            nests.views[node] = View.dense(block, self._frame(node))

    def _compute(self, node: Node, block: Pointer) -> None:
        match node:
            case Fold():
                folds.fold(self._nests, node, block)
            case Running():
                folds.running(self._nests, node, block)
            case Sorted():
                sorts.sort(self._nests, node, block)
            case Product():
                products.multiply(self._nests, node, block, self._needed.get(node))
            case Reinterpret():
                moves.fill(self._nests, block, node.operands[0])
            case Pointwise() | Convert() if node in self._needed and node.shape[-1] > 1:
                moves.fill(self._nests, block, node, rows=self._needed[node])
            case _:
                moves.fill(self._nests, block, node)

    def _clear(self, buffer: Buffer) -> None:
        nests, block = self._nests, self._nests.blocks[buffer]
        zero = np.zeros((), buffer.dtype)
        if buffer in nests.layouts or (buffer.is_free and any(zero.tobytes())):
            raise Unsupported(f"`{buffer.name}` cannot be cleared where it lies")
        if buffer.size == 1 or any(zero.tobytes()):  # One format has no zero.
            value = Constant((buffer.size,), buffer.dtype, (), zero)
            moves.write(nests, Window.whole(buffer, value.shape), value)
            return
        with nests.loops([scalars.ceildiv(buffer.size, _CLEARED_AT_ONCE)], _CLEARED_AT_ONCE) as (
            piece,
        ):
            start = piece * _CLEARED_AT_ONCE
            size = scalars.minimum(buffer.size - start, _CLEARED_AT_ONCE) * buffer.dtype.itemsize
            evaluate = nests.indices.evaluate
            nests.ir.clear(block.at(evaluate(start), buffer.dtype), evaluate(size))

    def _repeat(self, step: Repeat) -> None:
        nests, indices = self._nests, self._nests.indices
        counts: list[Index] = [
            indices.trusted(count, 0, min(index.hi + 1, INT32_MAX)) for index, count in step.loops
        ]
        if step.private is not None:
            with nests.shared(counts, step.work) as place:
                for (index, _), at in zip(step.loops, place, strict=True):
                    indices.bind(index, indices.evaluate(at))
                self.block(step.body)
            return

        def goes_on() -> Reg:
            assert step.until
            return nests.load(nests.blocks[step.until], 0, step.until.dtype).compare("eq", 0)

        stop = indices.evaluate(counts[0])
        with nests.ir.count(nests.ir.constant(0), stop, goes_on if step.until else None) as counter:
            indices.bind(step.loops[0][0], counter)
            nests.call.leave_if_interrupted()
            self.block(step.body)


def _range_of(dtype: np.dtype) -> tuple[int, int] | None:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype == np.bool_ else None
