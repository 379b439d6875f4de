"""Strip mining and `vmap`: the iterations of an independent loop run side by side, in batches.

for i < 1000: y[i] = f(x[i])    becomes    for k < 4: y[250k:][:250] = vmap(f)(x[250k:][:250])
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr

from ..analysis.independence import Footprint, Obstacle
from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import live_into
from ..ir.rewriting import with_windows
from ..ir.scalars import Index, Value
from ..ir.shapes import cdiv
from ..jaxprs.compat import equations
from ..jaxprs.kinds import REDUCTIONS
from ..replay.replay import Replay
from .builder import BlockBuilder

# What the iterations of one batch may hold at once. Larger batches fall out of the cache.
BATCH_BYTES = 16 * 2**20
# Each device holds only its share of a sharded batch.
_SHARDED_GROWTH = 8


def batch(
    loop: ir.For,
    boxes: Mapping[ir.Buffer, Footprint],
    differentiable: bool,
    max_bytes: int,
    is_sharded: bool,
) -> tuple[ir.Block, int] | Obstacle:
    """The statements that replace the loop, and how many iterations they run at a time.

    XLA gathers a sharded array to take a chunk of it, so such a loop runs whole if it can.
    """
    assert isinstance(loop.count, int)
    if not any(box.is_written for box in boxes.values()):
        return (), loop.count  # It writes only its own scratch, so the whole loop is dead.
    varying = _varying(loop, boxes)
    for statement in ir.walk(loop.body):
        if isinstance(statement, ir.For) and not varying.isdisjoint(
            [*ir.values_read(statement), statement.until]
        ):
            return Obstacle(
                statement.site.where, "its inner loop's length differs between iterations"
            )
    for box in boxes.values():
        moving = [extent for extent in box.ranges if extent.slope]
        if box.is_written and (len(moving) > 1 or any(extent.slope < 0 for extent in moving)):
            return Obstacle(
                loop.site.where, f"its tiles of `{box.buffer.name}` lie backwards or diagonally"
            )
    largest, total = _bytes_per_iteration(loop, boxes, varying)
    fits = largest * loop.count <= max_bytes * (_SHARDED_GROWTH if is_sharded else 1)
    fits = fits and (is_sharded or _streams(loop, boxes))
    size = loop.count if fits else _batch_size(loop.count, BATCH_BYTES // max(total, 1))
    if size < 2:
        return Obstacle(loop.site.where, "one iteration is large enough by itself")
    boxes = {buffer: _usable(box) for buffer, box in boxes.items()}
    rounds, rest = divmod(loop.count, size)
    index = Value((), np.int32, (0, rounds - 1), loop.index.name)
    body = _one_batch(loop, boxes, scalars.symbol(index) * size, size, differentiable)
    block = body if rounds == 1 else (ir.For(loop.site, index, rounds, body),)
    if rest:
        block += _one_batch(loop, boxes, rounds * size, rest, differentiable)
    return block, size


def _streams(loop: ir.For, boxes: Mapping[ir.Buffer, Footprint]) -> bool:
    """Whether XLA can fuse the whole loop into one pass, which beats any chunking."""
    computes = [statement for statement in loop.body if isinstance(statement, ir.Compute)]
    names = {eqn.primitive.name for s in computes for eqn in equations(s.jaxpr.jaxpr)}
    if any(s.blocks for s in loop.body) or names & {"while", "scan", "sort", "dot_general"}:
        return False
    return not (names.intersection(REDUCTIONS) or any(box.is_summed for box in boxes.values()))


def _batch_size(count: int, limit: int) -> int:
    """A size up to `limit`, by preference one that leaves no remainder to compile."""
    if count <= limit or limit < 2:
        return min(count, limit)
    rounds = cdiv(count, limit)
    even = (count // n for n in range(rounds, min(3 * rounds, rounds + 4096)) if count % n == 0)
    return next((size for size in even if size > 1), limit)


def _usable(box: Footprint) -> Footprint:
    """Only one axis can carry the batch; along the others the box must hold every iteration's."""
    ranges, has_batch = [], False
    for extent, length in zip(box.ranges, box.frame, strict=True):
        can_move = extent.slope >= extent.size and not has_batch
        has_batch |= can_move
        ranges.append(extent if can_move or not extent.slope else type(extent)(0, 0, length))
    return replace(box, ranges=tuple(ranges))


def _one_batch(
    loop: ir.For,
    boxes: Mapping[ir.Buffer, Footprint],
    first: Index,
    size: int,
    differentiable: bool,
) -> ir.Block:
    blocks = {b: ir.Buffer(b.name, box.shape, b.dtype, b.scope) for b, box in boxes.items()}

    def localised(window: ir.Window) -> ir.Window:
        box = boxes.get(window.buffer)
        return box.relative(window, blocks[box.buffer], loop.index) if box else window

    body = with_windows(loop.body, localised)
    needed = live_into(body, [blocks[box.buffer] for box in boxes.values()])
    given = [box for box in boxes.values() if blocks[box.buffer] in needed and not box.is_summed]
    written = [box for box in boxes.values() if box.is_written]
    parameters, outputs = ([blocks[box.buffer] for box in group] for group in (given, written))
    program = ir.Program("iteration", tuple(parameters), body, tuple(outputs))
    inner = ir.defined_in(body) | {loop.index}
    captured = [value for value in ir.use_counts(body) if value not in inner]

    def iteration(index: Any, values: Any, arrays: Any) -> Any:
        replay = Replay(program, differentiable)
        replay.values.update(zip([loop.index, *captured], [index, *values], strict=True))
        return replay.call(arrays)

    def all_iterations(start: Array, *operands: Array, widest: np.dtype) -> list[Any]:
        indices = start.astype(np.int32) + jax.lax.iota(np.int32, size)
        in_axes = (0, None, tuple(0 if box.moves else None for box in given))
        results = jax.vmap(iteration, in_axes)(
            indices, operands[: len(captured)], operands[len(captured) :]
        )
        return [
            x if box.moves else x.sum(0, dtype=x.dtype)
            for box, x in zip(written, results, strict=True)
        ]

    builder = BlockBuilder(loop.site)
    loaded = [builder.load(_window(box, first, size)) for box in given]
    widest = max((b.dtype for b in blocks.values()), key=lambda dtype: dtype.itemsize)
    results = builder.compute_all(
        ir.Role.BATCH, all_iterations, first, *captured, *loaded, widest=widest
    )
    for box, result in zip(written, results, strict=True):
        builder.store(_window(box, first, size), result, mode="add" if box.is_summed else "set")
    return tuple(builder.statements)


def _window(box: Footprint, first: Index, size: int) -> ir.Window:
    offsets = [extent.start + extent.slope * first for extent in box.ranges]
    window = ir.Window.box(box.buffer, offsets, box.shape, frame=box.frame)
    batch = [ir.Dim(size, axis, r.slope, size) for axis, r in enumerate(box.ranges) if r.slope]
    return replace(window, dims=(*batch, *window.dims))


def _varying(loop: ir.For, boxes: Mapping[ir.Buffer, Footprint]) -> set[Any]:
    """The Values and Buffers that differ between iterations."""
    varying: set[Any] = {loop.index}

    def visit(block: ir.Block, is_conditional: bool) -> None:
        for statement in block:
            differs = not varying.isdisjoint(ir.values_read(statement))
            if isinstance(statement, ir.Load):
                differs |= statement.window.buffer in varying
            if differs:
                varying.update(statement.defines)
            if isinstance(statement, ir.Store) and (differs or is_conditional):
                varying.add(statement.window.buffer)
            for inner in statement.blocks:
                visit(inner, is_conditional or (differs and isinstance(statement, ir.If)))

    known = 0
    while known != len(varying):
        known = len(varying)
        visit(loop.body, False)
    return varying


def _bytes_per_iteration(
    loop: ir.For, boxes: Mapping[ir.Buffer, Footprint], varying: set[Any]
) -> tuple[int, int]:
    """The largest value, and a rough total: XLA fuses most values away, and keeps a few."""
    largest = 0
    for statement in ir.walk(loop.body):
        if not varying.isdisjoint(statement.defines):
            largest = max(largest, *map(_nbytes, statement.defines))
            if ir.has_role(statement, ir.Role.BATCH):
                largest = max(largest, _largest_array(statement.jaxpr.jaxpr))
    private = sum(b.nbytes for b in varying if isinstance(b, ir.Buffer) and b not in boxes)
    blocks = sum(
        math.prod(b.shape) * b.buffer.dtype.itemsize
        for b in boxes.values()
        if b.moves or b.is_summed
    )
    return max(largest, private), 2 * largest + private + blocks


def _nbytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "dtype") else 0


@functools.lru_cache(maxsize=256)
def _largest_array(jaxpr: Jaxpr) -> int:
    return max((_nbytes(v.aval) for eqn in equations(jaxpr) for v in eqn.outvars), default=0)
