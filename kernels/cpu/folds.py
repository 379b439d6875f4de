"""Reductions and scans. Each lane keeps a total of its own, and a tree joins the lanes at the end.

sum(x[0:64]) with 16 lanes    is    t = x[0:16] + ... + x[48:64], then t[0:8] + t[8:16], ...
"""

from __future__ import annotations

import math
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
from .threads import WORTH_A_THREAD

# A float sum starts a fresh subtotal after this many steps, so that its error grows slowly.
_STEPS_PER_SUBTOTAL = 128
_FEWEST_TASKS = 32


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

    def over(self, count: Index, width: int, term: Callable[[Index], Reg]) -> Reg:
        """`term(0)`, `term(1)`... combined."""
        most, is_sum = scalars.bounds(count)[1], self._name == "add" and self._dtype.kind == "f"
        if not is_sum or most <= 2 * _STEPS_PER_SUBTOTAL:
            return self._from_to(0, count, most, width, term)

        def subtotal(part: Index) -> Reg:
            start = part * _STEPS_PER_SUBTOTAL
            stop = scalars.minimum(start + _STEPS_PER_SUBTOTAL, count)
            return self._from_to(start, stop, most, width, term)

        return self.over(scalars.ceildiv(count, _STEPS_PER_SUBTOTAL), width, subtotal)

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

    def prefixes(self, x: Reg) -> Reg:
        """Sklansky's scan of the lanes. Like a plain loop's, its sums of positives never fall."""
        nothing, lanes = self.identity.spread(x.lanes), range(x.lanes)
        for gap in (1 << level for level in range(x.lanes.bit_length() - 1)):
            x = self(
                x.shuffled([(k & -gap) - 1 if k & gap else x.lanes for k in lanes], nothing), x
            )
        return x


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
            term, evaluate = StackSlot(x.spread(width)), nests.indices.evaluate
            with nests.ir.when(evaluate(blocks[axis]) >= size // width, is_rare=True):
                is_new = evaluate(nests.indices.lane(width), "i32") >= -size % width
                term.set(is_new.select(x, combine.identity))
            return term.get()
        return x

    def finish(place: Place, result: Reg) -> None:
        if axis in node.axes:
            result = combine.across_lanes(result)
        else:
            place = replaced(place, axis, nests.vector(place[axis], width, size))
        offset = flattened(place, dense_strides(node.shape))
        nests.store(target, offset, combine.finished(result), node.dtype)

    kept = [1 if k in node.axes else count for k, count in enumerate(counts)]
    work = 2 * source.size // node.size * (1 if axis in node.axes else width)
    first, *others = sorted(node.axes, key=lambda k: (counts[k] == 1, k))
    parts = min(_FEWEST_TASKS // math.prod(kept), counts[first], work // WORTH_A_THREAD)
    if parts < 2:
        with nests.loops(kept, work) as place:
            finish(place, total(place, [first, *others]))
        return
    # Too few results to share among threads, so each is split. The parts are joined in order.
    length = cdiv(counts[first], parts)
    shape = (cdiv(counts[first], length), *kept, width)

    def slot(part: Index, place: Sequence[Index]) -> Index:
        return flattened((part, *place, nests.indices.lane(width)), dense_strides(shape))

    with nests.temporary(shape, node.dtype) as partial:
        with nests.loops(shape[:-1], work // parts) as (part, *at):
            start = part * length
            count = scalars.minimum(counts[first] - start, length)
            result = combine.over(
                count, width, lambda k: total(replaced(at, first, start + k), others)
            )
            nests.store(partial, slot(part, at), result, node.dtype)
        with nests.loops(kept) as place:
            joined = combine.over(
                shape[0], width, lambda k: nests.load(partial, slot(k, place), node.dtype)
            )
            finish(place, joined)


def running(nests: Nests, node: Running, target: Pointer) -> None:
    (source,), axis = node.operands, vector_axis(node.shape)
    size, is_along = node.shape[node.axis], axis in (None, node.axis)
    # Out of their order, products could overflow where they should not. Eight fit in fp64.
    is_widened = is_along and node.combine == "mul" and node.dtype == np.float32
    dtype = np.dtype(np.float64) if is_widened else node.dtype
    combine = Combiner(nests, node.combine, dtype)

    def value(place: Place) -> Reg:
        return formats.convert(nests.value(source, place), node.dtype, dtype)

    def put(place: Place, totals: Reg) -> None:
        result = formats.convert(combine.finished(totals), dtype, node.dtype)
        nests.store(target, flattened(place, dense_strides(node.shape)), result, node.dtype)

    def one_by_one(place: Place, start: int, total: StackSlot) -> None:
        with nests.loop(start, size) as k:
            total.set(combine(total.get(), value(place := replaced(place, node.axis, k))))
            put(place, total.get())

    if axis is not None and not is_along:
        width = nests.width([source], axis)
        counts = replaced(_counts(node.shape, axis, width), node.axis, 1)
        with nests.loops(counts, 4 * width * size) as place:
            place = replaced(place, axis, nests.vector(place[axis], width, node.shape[axis]))
            one_by_one(place, 0, StackSlot(combine.identity.spread(width)))
        return
    width = min(nests.processor.lanes, 64 // dtype.itemsize, 1 << size.bit_length() - 1)
    width = 1 if node.combine == "mul" and node.dtype == np.float64 else width
    with nests.loops(replaced(node.shape, node.axis, 1), 8 * size) as row:
        total = StackSlot(combine.identity)
        start, rest = 0, size % width
        for lanes in (width, 1 << max(rest.bit_length() - 1, 0)):
            with nests.loop(0, count := (size - start) // lanes) as block:
                place = replaced(row, node.axis, start + block * lanes + nests.indices.lane(lanes))
                prefixes = combine.prefixes(value(place).spread(lanes))
                put(place, combine(total.get(), prefixes))
                total.set(combine(total.get(), prefixes.lane(lanes - 1)))
            if (start := start + count * lanes) == size:
                return
        one_by_one(row, start, total)
