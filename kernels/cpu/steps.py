"""Take a Program's statements apart into a graph's steps."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ...tracing.analysis.coverage import early_reads
from ...tracing.ir import scalars
from ...tracing.ir.effects import live_into, writes
from ...tracing.ir.program import (
    GROWING,
    Block,
    Buffer,
    Compute,
    Declare,
    For,
    If,
    Load,
    Mask,
    Operand,
    Print,
    Program,
    Statement,
    Store,
    Window,
    walk,
)
from ...tracing.ir.scalars import Value, symbol
from ...tracing.ir.shapes import without_units
from ...tracing.ir.windows import lanes_are_distinct
from ..processor import Processor
from ..report import Unsupported, blamed_on
from .graph import (
    Bind,
    Clear,
    Conditional,
    Fold,
    Joined,
    Node,
    Read,
    Reinterpret,
    Repeat,
    Reserve,
    Reshape,
    Running,
    Step,
    Write,
    joined_parts,
)
from .indices import flattened
from .primitives import Primitives
from .threads import Sharing
from .tiles import INT64, arithmetic_dtype, scratch

# Proving that a smaller buffer needs no clearing takes longer than it can save.
_WORTH_A_PROOF = 1024
# These lie in memory just as an output does.
_IN_ONE_PIECE = Fold, Joined, Reinterpret, Running
# Ranking a row of a scatter takes as long as widening and narrowing this many elements.
_ELEMENTS_PER_RANK = 64


def steps_of(
    program: Program,
    processor: Processor,
    shared: Mapping[For, Sharing],
    strided: Collection[Buffer],
    filled: set[Buffer],
) -> list[Step]:
    """The `filled` buffers are wholly written before they are read, so need no clearing."""
    return _StepBuilder(program, processor, shared, strided, filled).steps


class _StepBuilder(Primitives):
    def __init__(
        self,
        program: Program,
        processor: Processor,
        shared: Mapping[For, Sharing],
        strided: Collection[Buffer],
        filled: set[Buffer],
    ) -> None:
        body = program.body
        super().__init__(body[0].site, processor)
        self._program, self._shared, self._strided = program, shared, strided
        self._nodes: dict[Value, Node] = {}
        self._buffers: dict[Buffer, Buffer] = {}
        self._writers = collections.Counter(
            buffer for s in walk(body) if not s.blocks for buffer in writes((s,))
        )
        self._top = self.steps
        self._private: Collection[Buffer] | None = None  # Those of the shared loop that is open.
        local = set(writes(body)) - {*program.parameters, *program.outputs}
        self._outermost = set(body)
        self._loaded = {s.window.buffer for s in walk(body) if isinstance(s, Load)}
        self._copies = self._final_copies(local)
        # What is written to a parameter that is no output must not reach the caller's array.
        local_copies = [b for b in writes(body) if b not in local and b not in program.outputs]
        large = {
            buffer for buffer in local if not buffer.is_free and buffer.nbytes >= _WORTH_A_PROOF
        }
        self._filled = large - {access.window.buffer for access in early_reads(body, large)}
        self._filled.update(filled, *(sharing.subtotals for sharing in shared.values()))
        live = live_into(body, program.outputs) - set(program.parameters)
        mentioned = (s.window.buffer for s in walk(body) if isinstance(s, Load | Store))
        flags = (s.until for s in walk(body) if isinstance(s, For) and s.until)
        for buffer in dict.fromkeys((*program.outputs, *mentioned, *flags)):
            if buffer in live:
                self._clear(buffer)
        for buffer in local_copies:
            self._buffers[buffer] = self.copy_of(self.read(buffer))
        self._block(body)

    def _clear(self, buffer: Buffer) -> None:
        if buffer not in self._filled and buffer.scope != GROWING:
            self.steps.append(Clear(self.site, self._buffers.get(buffer, buffer)))

    def _operand(self, operand: Operand, dtype: np.dtype) -> Node:
        if isinstance(operand, Value):  # Only a loop's index has no node.
            return self._nodes.get(operand) or self.number(symbol(operand), operand.dtype)
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        return self.number(operand, np.dtype(dtype))

    def _bind(self, value: Value, node: Node) -> None:
        self._nodes[value] = node
        if not value.shape and value.dtype.kind in "iub":
            self.steps.append(Bind(self.site, value, node))

    def _window(self, window: Window) -> tuple[Window, tuple[Node, ...]]:
        indices = (self._operand(index, index.dtype) for index in window.indices if index)
        if window.buffer.scope == GROWING:
            self.steps.append(Reserve(self.site, window.buffer, window.offsets[0] + 1))
        own = replace(window, buffer=self._buffers.get(window.buffer, window.buffer))
        return own, tuple(self.broadcast(index, window.shape) for index in indices)

    def _block(self, block: Block) -> None:
        for statement in block:
            self.site = statement.site
            with blamed_on(statement.site):
                self._statement(statement)

    def _inner(self, block: Block) -> list[Step]:
        with self.nested() as steps:
            self._block(block)
        return steps

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Load(result=result):
                window, indices = self._window(statement.window)
                self._bind(result, self.define(Read(result.shape, result.dtype, indices, window)))
            case Compute(jaxpr=jaxpr):
                pairs = zip(statement.args, jaxpr.in_avals, strict=True)
                results = self.call(jaxpr, [self._operand(x, aval.dtype) for x, aval in pairs])
                for value, node in zip(statement.results, results, strict=True):
                    self._bind(value, node)
            case Mask(result=result, valid=valid):
                source = self._operand(statement.source, result.dtype)
                if statement.is_optional:
                    # A node of its own, since other users may need the lanes that this one spares.
                    node = self.define(Reshape(source.shape, source.dtype, (source,)))
                    self.extents[node] = valid
                else:
                    node = self.padded(source, valid, self.constant(statement.fill))
                self._bind(result, node)
            case Store() if statement not in self._copies:
                self._store(statement)
            case Declare():
                self._clear(statement.buffer)
            case For():
                self._loop(statement)
            case If():
                arms = map(self._inner, statement.blocks)
                self.steps.append(Conditional(statement.site, statement.condition, *arms))
            case Print():
                raise Unsupported("printing calls the host, which native code cannot do")

    def _store(self, store: Store) -> None:
        window, indices = self._window(store.window)
        dtype = window.buffer.dtype
        value = self.broadcast(self._operand(store.value, dtype), window.shape)
        mask = None
        if store.mask is not None:
            mask = self.broadcast(self._operand(store.mask, np.dtype(bool)), window.shape)
        source = value.operands[0] if isinstance(value, Reshape) else value
        is_in_parts = mask is None and lanes_are_distinct(window)
        if original := self._original(store, source):
            self._buffers[store.window.buffer] = original
        elif indices and value.size and store.mode != "set" and arithmetic_dtype(dtype) != dtype:
            self._accumulate_wide(Write(self.site, window, value, indices, mask, store.mode))
        elif isinstance(source, _IN_ONE_PIECE) and not source.output and self._fills_output(store):
            source.output = window.buffer
        elif isinstance(value, Joined) and is_in_parts and not value.is_woven:
            for part in joined_parts(window, value):
                self.steps.append(Write(self.site, *part, mode=store.mode))
        else:
            self.steps.append(Write(self.site, window, value, indices, mask, store.mode))

    def _fills_output(self, store: Store) -> bool:
        """Whether an output is there only to take this value, which may then be made in place."""
        buffer = store.window.buffer
        is_plain = buffer in self._program.outputs and buffer not in (*self._strided, *self._loaded)
        is_only = self._writers[buffer] == 1 and store in self._outermost
        return is_plain and is_only and store.overwrites_buffer

    def _final_copies(self, local: Collection[Buffer]) -> set[Store]:
        """Stores that only copy a finished local buffer to an output, which now takes its place."""
        copies, later = set(), set[Buffer]()
        stores: dict[Value, Store] = {}
        for s in reversed(self._program.body):
            if isinstance(s, Store) and isinstance(s.value, Value) and self._fills_output(s):
                stores[s.value] = s
            if isinstance(s, Load) and s.result in stores and s.window.is_whole:
                buffer, output = s.window.buffer, stores[s.result].window.buffer
                is_free = buffer in local and buffer not in (*later, *self._buffers)
                if is_free and (buffer.size, buffer.dtype) == (output.size, output.dtype):
                    self._buffers[buffer] = output
                    copies.add(stores[s.result])
            later.update(writes((s,)))
        return copies

    def _original(self, store: Store, value: Node) -> Buffer | None:
        """The constant argument that a buffer only ever holds a copy of, as after `unsqueeze`."""
        buffer, program = store.window.buffer, self._program
        if not (store.overwrites_buffer and isinstance(value, Read) and value.window.is_whole):
            return None
        source = value.window.buffer
        if source in self._strided and without_units(source.shape) != without_units(buffer.shape):
            return None
        is_constant = source in program.parameters and not self._writers[source]
        is_only_store = self.steps is self._top and self._writers[buffer] == 1
        is_local = buffer not in (*program.parameters, *program.outputs, *self._buffers)
        return source if is_constant and is_only_store and is_local else None

    def _accumulate_wide(self, write: Write) -> None:
        """Narrow floats that meet in one element accumulate in fp32, and round once."""
        narrow, shape = write.window, write.value.shape
        dtype, rank = arithmetic_dtype(narrow.buffer.dtype), _scattered_rank(narrow)
        is_alone = self._private is None or narrow.buffer in self._private
        is_whole = is_alone and not narrow.buffer.is_free and narrow.buffer not in self._strided
        sparse_work = write.value.size + _ELEMENTS_PER_RANK * math.prod(shape[:rank])
        if is_whole and narrow.buffer.size <= sparse_work:
            self._accumulate_in_copy(write, dtype)
            return
        slots = self._slots(write, rank)
        frame = (slots.size, *shape[rank:])
        dims = tuple(
            dim._replace(axis=max(k + 1 - rank, 0), stride=int(k >= rank))
            for k, dim in enumerate(narrow.dims)
        )
        marks = (Value(slots.shape, slots.dtype), *[None] * len(frame[1:]))
        wide = Window(scratch(frame, dtype), frame, (0,) * len(frame), dims, marks)
        totals = replace(write, window=wide, indices=(self.broadcast(slots, shape),))

        def move(source: Write, target: Write) -> None:
            lanes = Read(shape, source.window.buffer.dtype, source.indices, source.window)
            moved = self.convert(self.define(lanes), target.window.buffer.dtype)
            self.steps.append(replace(target, value=moved, mode="set"))

        move(write, totals)
        self.steps.append(replace(totals, value=self.convert(write.value, dtype)))
        move(totals, write)

    def _accumulate_in_copy(self, write: Write, dtype: np.dtype) -> None:
        """The same, in a wide copy of the whole buffer. What stays the same keeps its bits."""
        buffer = write.window.buffer
        totals = self.copy_of(self.convert(self.read(buffer), dtype))
        window = replace(write.window, buffer=totals)
        self.steps.append(replace(write, window=window, value=self.convert(write.value, dtype)))
        old, new, bits = self.read(buffer), self.read(totals), f"u{dtype.itemsize}"
        is_same = self.apply(
            "eq", *(self.bitcast(self.convert(x, dtype), bits) for x in (old, new))
        )
        self.write(buffer, self.where(is_same, old, self.convert(new, buffer.dtype)))

    def _slots(self, write: Write, rank: int) -> Node:
        """For each row of a scatter, a number that it shares with the rows at the same place."""
        window, picks = write.window, iter(write.indices)
        lengths = [scalars.bounds(length)[1] for length in window.frame]
        if math.prod(length + 2 for length in lengths) >= 2**63:
            _require_fixed(window.buffer, "is summed into by an index")
        shape = (*window.shape[:rank], *[1] * len(window.shape[rank:]))
        key = self.constant(0, INT64)
        for axis, length in enumerate(lengths):
            steps = [dim.stride * (dim.axis == axis) for dim in window.dims]
            at = self.formula(shape, INT64, functools.partial(flattened, strides=steps))
            at = self.apply("add", at, self.number(window.offsets[axis], INT64))
            if window.indices[axis]:
                index = self.slice(next(picks), [0] * len(shape), shape)
                at = self.apply("add", at, self.convert(index, INT64))
            at = self.apply("min", self.apply("max", at, -1), length)
            key = self.apply("add", self.apply("mul", key, length + 2), at)
        return self.reshape(self.ranks(self.reshape(key, [key.size])), shape)

    def _loop(self, loop: For) -> None:
        sharing = self._shared.get(loop)
        if sharing is None:
            until = loop.until and self._buffers.get(loop.until, loop.until)
            loops = ((loop.index, loop.count),)
            self.steps.append(Repeat(loop.site, loops, self._inner(loop.body), until))
            return
        nest = [loop]
        while len(nest) < sharing.depth:
            assert isinstance(inner := nest[-1].body[0], For)
            nest.append(inner)
        for buffer in sharing.private:
            _require_fixed(buffer, "is needed once for each thread")
        private = {buffer: replace(buffer) for buffer in sharing.private}
        outer, self._buffers = self._buffers, self._buffers | private
        own = self._private = tuple(private.values())
        body, self._buffers, self._private = self._inner(nest[-1].body), outer, None
        levels = tuple((level.index, level.count) for level in nest)
        self.steps.append(Repeat(loop.site, levels, body, None, own, sharing.work))


def _require_fixed(buffer: Buffer, role: str) -> None:
    if buffer.is_free:
        raise Unsupported(f"`{buffer.name}` has a free size, and {role}")


def _scattered_rank(window: Window) -> int:
    """The number of leading dims that place a scatter's rows. The others lie along each row."""
    for k, dim in reversed(list(enumerate(window.dims))):
        is_own = sum(other.axis == dim.axis for other in window.dims) == 1
        is_indexed = window.indices[dim.axis] or any(
            at and at.shape[k] > 1 for at in window.indices
        )
        if dim.size > 1 and (is_indexed or not is_own or not dim.stride):
            return k + 1
    return 0
