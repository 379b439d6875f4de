"""Reductions and scans. Each lane keeps a total of its own, and a tree joins the lanes at the end.

sum(x[0:64]) with 16 lanes    is    t = x[0:16] + ... + x[48:64], then t[0:8] + t[8:16], ...
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, dense_strides, replaced
from ...tracing.jaxprs.expansions import identity_of
from . import formats
from .arithmetic import RULES
from .graph import Fold, Running
from .indices import Place, flattened
from .lanes import Pointer
from .llvm import Reg, StackSlot
from .nests import Nests, vector_axis

# A float sum starts a fresh subtotal after this many steps, so that its error grows slowly.
_STEPS_PER_SUBTOTAL = 128


class Combiner:
    def __init__(self, nests: Nests, name: str, dtype: np.dtype) -> None:
        self._nests, self._name, self._dtype = nests, name, dtype

    @property
    def identity(self) -> Reg:
        return formats.literal(self._nests.ir, identity_of(self._name, self._dtype))

    def __call__(self, total: Reg, x: Reg) -> Reg:
        if not x.is_float or self._name not in ("max", "min"):
            return RULES[self._name].emit(self._dtype, total, x)
        # Setting every bit makes a NaN that stays, at a third of the cost of an exact maximum.
        best = (x > total if self._name == "max" else x < total).select(x, total)
        bits = f"i{8 * self._dtype.itemsize}"
        return (best.bitcast(bits) | x.is_nan().cast("sext", bits)).bitcast(x.kind)

    def finished(self, total: Reg) -> Reg:
        is_extreme = total.is_float and self._name in ("max", "min")
        return total.is_nan().select(np.nan, total) if is_extreme else total

    def across_lanes(self, vector: Reg) -> Reg:
        while vector.lanes > 1:
            half = vector.lanes // 2
            vector = self(vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
        return vector

    def over(self, count: int, width: int, term: Callable[[Index], Reg]) -> Reg:
        """`term(0)`, `term(1)`... combined."""
        is_long = (
            self._name == "add" and self._dtype.kind == "f" and count > 2 * _STEPS_PER_SUBTOTAL
        )
        if not is_long:
            return self._from_to(0, count, count, width, term)

        def subtotal(part: Index) -> Reg:
            start = part * _STEPS_PER_SUBTOTAL
            stop = scalars.minimum(start + _STEPS_PER_SUBTOTAL, count)
            return self._from_to(start, stop, count, width, term)

        return self.over(cdiv(count, _STEPS_PER_SUBTOTAL), width, subtotal)

    def _from_to(
        self, start: Index, stop: Index, most: int, width: int, term: Callable[[Index], Reg]
    ) -> Reg:
        if most == 1:
            return term(0).spread(width)
        total = StackSlot(self.identity.spread(width))
        with self._nests.loop(start, stop, most) as k:
            x = term(k)
            total.set(self(total.get(), x))
        return total.get()


def _counts(shape: Sequence[int], axis: int | None, width: int) -> list[int]:
    return [cdiv(n, width) if k == axis else n for k, n in enumerate(shape)]


def fold(nests: Nests, node: Fold, target: Pointer) -> None:
    (source,), combine = node.operands, Combiner(nests, node.combine, node.dtype)
    axis = vector_axis(source.shape)
    assert axis is not None
    size, width = source.shape[axis], nests.width([source], axis)
    counts = _counts(source.shape, axis, width)

    def total(blocks: Place, axes: Sequence[int]) -> Reg:
        if axes:
            k, *rest = axes
            return combine.over(counts[k], width, lambda at: total(replaced(blocks, k, at), rest))
        lanes = nests.vector(blocks[axis], width, size)
        x = nests.value(source, replaced(blocks, axis, lanes))
        if axis in node.axes and size % width and node.combine in ("add", "mul"):
            # The last vector stepped back, over lanes that were counted already.
            is_new = nests.indices.evaluate(lanes - blocks[axis] * width, "i32") >= 0
            return is_new.select(x, combine.identity)
        return x

    kept = [1 if k in node.axes else count for k, count in enumerate(counts)]
    work = 2 * source.size // node.size * (1 if axis in node.axes else width)
    with nests.loops(kept, work) as place:
        result = total(place, sorted(node.axes))
        if axis in node.axes:
            result = combine.across_lanes(result)
        else:
            place = replaced(place, axis, nests.vector(place[axis], width, size))
        offset = flattened(place, dense_strides(node.shape))
        nests.store(target, offset, combine.finished(result), node.dtype)


def running(nests: Nests, node: Running, target: Pointer) -> None:
    (source,), combine = node.operands, Combiner(nests, node.combine, node.dtype)
    axis = vector_axis(node.shape)
    axis = None if axis == node.axis else axis
    width = 1 if axis is None else nests.width([source], axis)
    counts = replaced(_counts(node.shape, axis, width), node.axis, 1)
    with nests.loops(counts, 32 * node.shape[node.axis]) as place:
        if axis is not None:
            place = replaced(place, axis, nests.vector(place[axis], width, node.shape[axis]))
        total = StackSlot(combine.identity.spread(width))
        with nests.loop(0, node.shape[node.axis]) as k:
            place = replaced(place, node.axis, k)
            total.set(combine(total.get(), nests.value(source, place)))
            offset = flattened(place, dense_strides(node.shape))
            nests.store(target, offset, combine.finished(total.get()), node.dtype)
