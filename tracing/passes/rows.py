"""Move buffers into the rows of larger ones, and with that run a Program on a batch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import writes
from ..ir.errors import user_location
from ..ir.rewriting import rewritten
from ..ir.scalars import Index, Value
from .builder import BlockBuilder

_COPIED_AT_ONCE = 4096


def counter(count: Index, name: str = "") -> Value:
    """The index of a loop of this length."""
    last = min(max(scalars.bounds(count)[1], 1), scalars.INT32_MAX) - 1
    return Value((), np.int32, (0, last), name)


def stacked(buffer: ir.Buffer, count: int) -> ir.Buffer:
    scope = ir.TEMPORARY if buffer.scope.level is ir.Level.SCALAR else buffer.scope
    return ir.Buffer(buffer.name, (count, *buffer.shape), buffer.dtype, scope)


def in_row(window: ir.Window, stack: ir.Buffer, row: Index) -> ir.Window:
    dims = tuple(dim._replace(axis=dim.axis + 1) for dim in window.dims)
    indices = window.indices and (None, *window.indices)
    return ir.Window(stack, (stack.shape[0], *window.frame), (row, *window.offsets), dims, indices)


def in_rows(block: ir.Block, stacks: Mapping[ir.Buffer, ir.Buffer], row: Index) -> ir.Block:
    """The block on one row of each stack, in place of the buffers. None may end a loop."""

    def change(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.Declare) and (buffer := statement.buffer) in stacks:
            zeros = np.broadcast_to(np.zeros((), buffer.dtype), buffer.shape)
            statement = ir.Store(statement.site, ir.Window.whole(buffer), zeros)
        if isinstance(statement, ir.Load | ir.Store) and (old := statement.window).buffer in stacks:
            return [replace(statement, window=in_row(old, stacks[old.buffer], row))]
        return [statement]

    return rewritten(block, change)


def renamed(block: ir.Block, names: Mapping[ir.Buffer, ir.Buffer]) -> ir.Block:
    def change(statement: ir.Statement) -> list[ir.Statement]:
        match statement:
            case ir.Load(window=window) | ir.Store(window=window) if window.buffer in names:
                return [replace(statement, window=replace(window, buffer=names[window.buffer]))]
            case ir.Declare(buffer=buffer) if buffer in names:
                return [replace(statement, buffer=names[buffer])]
            case ir.For(until=ir.Buffer() as flag) if flag in names:
                return [replace(statement, until=names[flag])]
        return [statement]

    return rewritten(block, change) if names else block


def copied(site: ir.Site, source: ir.Window, target: ir.Window) -> tuple[ir.Load, ir.Store]:
    value = Value(source.shape, source.buffer.dtype)
    return ir.Load(site, value, source), ir.Store(site, target, value)


def copied_whole(site: ir.Site, source: ir.Buffer, target: ir.Buffer) -> ir.Block:
    """A copy in the target's dtype. A tile's shape is constant, so a free size takes a loop."""
    builder, size = BlockBuilder(site), source.size
    count = scalars.ceildiv(size, _COPIED_AT_ONCE)
    window, index = ir.Window.whole(source), counter(count)
    if source.is_free:
        start = scalars.symbol(index) * _COPIED_AT_ONCE
        window = ir.Window.box(source, [start], [_COPIED_AT_ONCE], frame=[size])
    builder.store(replace(window, buffer=target), builder.cast(builder.load(window), target.dtype))
    body = tuple(builder.statements)
    return (ir.For(site, index, count, body),) if source.is_free else body


def for_each(program: ir.Program, size: int, is_batched: Sequence[bool]) -> ir.Program:
    """The Program on `size` sets of arguments. Those that are not batched are in every set."""
    batched = [b for b, flag in zip(program.parameters, is_batched, strict=True) if flag]
    changed = {*writes(program.body), *program.outputs}
    shared = {b: replace(b) for b in program.parameters if b in changed and b not in batched}
    stacks = {buffer: stacked(buffer, size) for buffer in (*batched, *program.outputs)}
    site = program.body[0].site if program.body else ir.Site(user_location())
    # A fresh output starts as zeros already.
    declared = tuple(itertools.takewhile(lambda s: isinstance(s, ir.Declare), program.body))
    body = (
        *(ir.Declare(site, b) for b in writes(program.body) if b not in stacks),
        *(s for b in shared for s in copied(site, ir.Window.whole(shared[b]), ir.Window.whole(b))),
        *program.body[len(declared) * set(writes(declared)).isdisjoint(program.parameters) :],
    )
    index = counter(size, "batch")
    loop = ir.For(site, index, size, in_rows(body, stacks, scalars.symbol(index)))
    parameters = tuple(shared.get(b) or stacks.get(b, b) for b in program.parameters)
    outputs = tuple(stacks[buffer] for buffer in program.outputs)
    return ir.Program(program.name, parameters, (loop,) * bool(size), outputs)
