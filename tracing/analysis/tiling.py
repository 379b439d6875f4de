"""Prove that a store in a nest of loops reaches every element of its buffer exactly once."""

from __future__ import annotations

import math

from ..ir import scalars
from ..ir.effects import reads, writes
from ..ir.program import Block, Buffer, For, Store, Window
from ..ir.scalars import IndexExpr, Value
from ..ir.windows import strides_nest


def tiling_store(block: Block, buffer: Buffer) -> Store | None:
    """That store, if nothing else in the block reads or writes the buffer."""
    if buffer in reads(block):
        return None
    counts: dict[Value, int] = {}
    while True:
        writers = [statement for statement in block if buffer in writes((statement,))]
        match writers:
            case [For(count=int(count), until=None) as loop]:
                counts[loop.index], block = count, loop.body
            case [Store(mask=None) as store] if _tiles(store.window, counts):
                return store
            case _:
                return None


def _tiles(window: Window, counts: dict[Value, int]) -> bool:
    if window.indices or any(d.valid != 1 for d in window.dims if not d.stride or d.size == 1):
        return False
    unused = dict(counts)
    for axis, (at, length) in enumerate(zip(window.offsets, window.frame, strict=True)):
        terms = at.terms if isinstance(at, IndexExpr) else {}
        if (at.const if isinstance(at, IndexExpr) else at) or not terms.keys() <= unused.keys():
            return False
        dims = [d for d in window.dims if d.axis == axis and d.size > 1]
        if any(d.stride and d.valid != d.size for d in dims[1:]) or any(not d.stride for d in dims):
            return False
        for dim in dims[:1]:
            ends = scalars.minimum(dim.size, scalars.ceildiv(length - at, dim.stride))
            if not scalars.proves_le(ends, dim.valid):
                return False
        axes = [(unused.pop(atom), weight) for atom, weight in terms.items()]  # type: ignore[arg-type]
        axes += [(dim.size, dim.stride) for dim in dims]
        # As many distinct addresses as lie up to the last one leave no gap.
        count, last = math.prod(n for n, _ in axes), sum((n - 1) * stride for n, stride in axes)
        if not strides_nest(axes) or not length <= count == last + 1:
            return False
    return not unused
