"""Code sinking: move out of a loop the work of which only the last iteration counts.

for i < n: (s += x[i]; if i == n - 1: y = s)    becomes    (for i < n: s += x[i]); y = s
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import reads, writes
from ..ir.rewriting import rewritten
from ..ir.scalars import Value
from .builder import BlockBuilder


def sink_copy(loop: ir.For) -> ir.Block | None:
    """Copy one whole buffer to another after the loop, not in each iteration that changes it."""
    for block in [loop.body, *(inner for s in ir.walk(loop.body) for inner in s.blocks)]:
        definitions = {value: statement for statement in block for value in statement.defines}
        for store in block:
            if not (isinstance(store, ir.Store) and store.overwrites_buffer and store.window.shape):
                continue
            load = definitions.get(store.value) if isinstance(store.value, Value) else None
            if ir.has_role(load, ir.Role.RESHAPE):
                load = definitions.get(load.args[0]) if isinstance(load.args[0], Value) else None
            if (
                isinstance(load, ir.Load)
                and load.window.is_whole
                and _can_sink(loop, block, load, store)
            ):
                return _with_copy_after(loop, load, store)
    return None


def _can_sink(loop: ir.For, block: ir.Block, load: ir.Load, store: ir.Store) -> bool:
    source, target = load.window.buffer, store.window.buffer
    before = set(ir.walk(block[: block.index(load)]))
    leaves = [statement for statement in ir.walk(loop.body) if not statement.blocks]
    source_writers = {s for s in leaves if source in writes((s,))}
    is_only_use = [s for s in leaves if target in writes((s,))] == [store]
    is_partial = all(isinstance(s, ir.Store) and not s.overwrites_buffer for s in source_writers)
    return (
        is_only_use and is_partial and source_writers <= before and target not in reads(loop.body)
    )


def _with_copy_after(loop: ir.For, load: ir.Load, store: ir.Store) -> ir.Block:
    copied = ir.Window.whole(ir.Buffer("copied", (), np.dtype(np.int32), ir.REGISTER))

    body = rewritten(loop.body, lambda s: [ir.Store(store.site, copied, 1) if s is store else s])

    after, copy = BlockBuilder(store.site), BlockBuilder(store.site)
    copy.store(store.window, copy.reshaped(copy.load(load.window), store.window.shape))
    flag = scalars.symbol(after.load(copied))
    after.emit(ir.If(store.site, scalars.nonzero(flag), tuple(copy.statements)))
    return (ir.Store(store.site, copied, 0), replace(loop, body=body), *after.statements)


def overwritten_stores(loop: ir.For) -> set[ir.Statement]:
    """Stores that the next iteration repeats in the same place, with no load in between."""
    inner, loaded = ir.defined_in(loop.body) | {loop.index}, reads(loop.body)
    found: set[ir.Statement] = set()
    for store in loop.body:
        if (
            isinstance(store, ir.Store)
            and store.window.buffer not in loaded
            and store.mode == "set"
        ):
            place = replace(store, value=0)
            if inner.isdisjoint(ir.values_read(place)):
                found.add(store)
    return found


def sink_last_case(loop: ir.For) -> ir.Block | None:
    """Move a closing `if this is the last iteration` to after the loop."""
    last = scalars.equal(scalars.symbol(loop.index), loop.count - 1)
    branch = loop.body[-1] if loop.body else None
    if not isinstance(branch, ir.If) or branch.condition != last or branch.otherwise:
        return None
    needed = set(ir.use_counts(branch.then))
    rest = loop.body[:-1]
    # A value that was just stored whole can be read back from there.
    reloads: list[ir.Statement] = []
    for position, store in enumerate(rest):
        if not (isinstance(store, ir.Store) and store.overwrites_buffer):
            continue
        is_final = store.window.buffer not in writes(rest[position + 1 :])
        if is_final and isinstance(store.value, Value) and store.value in needed:
            reloads.append(ir.Load(store.site, store.value, store.window))
            needed.remove(store.value)
    if not needed.isdisjoint(ir.defined_in(rest) | {loop.index}):
        return None
    return (replace(loop, body=rest), *reloads, *branch.then)
