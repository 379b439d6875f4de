"""Prove that a store in a nest of loops reaches every element of its buffer exactly once."""

from __future__ import annotations

from ..ir import scalars
from ..ir.effects import reads, writes
from ..ir.program import Block, Buffer, Declare, For, Store, Window
from ..ir.scalars import Index, IndexExpr, Value, values_in


def tiling_store(block: Block, buffer: Buffer) -> Store | None:
    """That store, if nothing else in the block uses the buffer once it has been declared."""
    if buffer in reads(block):
        return None
    counts: dict[Value, Index] = {}
    while True:
        writers = [statement for statement in block if buffer in writes((statement,))]
        if not counts and writers and isinstance(writers[0], Declare):
            del writers[0]
        match writers:
            case [For(until=None) as loop] if counts.keys().isdisjoint(values_in(loop.count)):
                counts[loop.index], block = loop.count, loop.body
            case [Store(mask=None) as store] if _tiles(store.window, counts):
                return store
            case _:
                return None


def is_overwritten(block: Block, buffer: Buffer) -> bool:
    """Whether what the buffer holds before the block cannot matter."""
    store = tiling_store(block, buffer)
    return store is not None and store.mode == "set"


def _tiles(window: Window, counts: dict[Value, Index]) -> bool:
    if window.indices or any(not d.stride and (d.size, d.valid) != (1, 1) for d in window.dims):
        return False
    unused = dict(counts)
    for axis, (at, length) in enumerate(zip(window.offsets, window.frame, strict=True)):
        terms = at.terms if isinstance(at, IndexExpr) else {}
        if (at.const if isinstance(at, IndexExpr) else at) or not terms.keys() <= unused.keys():
            return False
        dims = [d for d in window.dims if d.axis == axis and (d.size, d.valid) != (1, 1)]
        if any(d.valid != d.size for d in dims[1:]):
            return False
        for dim in dims[:1]:
            ends = scalars.minimum(dim.size, scalars.ceildiv(length - at, dim.stride))
            if not scalars.proves_le(ends, dim.valid):
                return False
        axes = [(weight, unused.pop(atom)) for atom, weight in terms.items()]  # type: ignore[arg-type]
        axes += [(dim.stride, dim.size) for dim in dims if dim.size > 1]
        if not _count_to(length, [(stride, n) for stride, n in axes if n != 1]):
            return False
    return not unused


def _count_to(length: Index, axes: list[tuple[int, Index]]) -> bool:
    """Whether these strides and counts are the digits of a number that runs up to `length`."""
    *inner, (last, count) = sorted(axes, key=lambda axis: axis[0]) or [(1, 1)]
    reached: Index = 1
    for stride, n in inner:
        if stride != reached:
            return False
        reached *= n
    return last == reached and scalars.proves_le(scalars.ceildiv(length, last), count)
