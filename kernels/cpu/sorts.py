"""Sort rows of distinct int64s, each a key above its place, or select the smallest few."""

from __future__ import annotations

from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, dense_strides
from .folds import Combiner
from .graph import Sorted, part_of
from .indices import flattened
from .lanes import Pointer
from .llvm import Reg, StackSlot, Writer
from .moves import fill
from .nests import Nests
from .tiles import INT64

# Up to this many, a pass over the row for each beats sorting it.
_MOST_SELECTED = 32
# Up to this many, comparing every pair beats merging.
_MOST_RANKED = 32
_LARGEST = 2**63 - 1


def sort(nests: Nests, node: Sorted, target: Pointer) -> None:
    (source,), ir = node.operands, nests.ir
    length, count = source.shape[-1], node.shape[-1]
    with (
        nests.loops(node.shape[:-1], 128 * length) as outer,
        nests.temporary((2, length), INT64) as row,
    ):
        fill(nests, row, part_of(source, (*outer, 0), (length,)))
        first = flattened((*outer, 0), dense_strides(node.shape))
        if count == length <= _MOST_RANKED:
            _rank(nests, row, length, target, first)
            return
        if count <= _MOST_SELECTED and 2 * count <= length:
            _select(nests, row, length, count, target, first)
            return
        if "merge_sort" not in ir:
            _define_merge_sort(ir)
        args = (row.at(0, INT64), row.at(length, INT64), ir.constant(length))
        ordered = ir.call("merge_sort", "ptr", 1, args)
        ir.copy(target.at(nests.indices.evaluate(first), INT64), ordered, ir.constant(8 * count))


def _rank(nests: Nests, row: Pointer, length: int, target: Pointer, first: Index) -> None:
    width = 1 << (length - 1).bit_length()
    spare = nests.indices.evaluate(nests.indices.lane(width)) >= length
    keys = spare.select(_LARGEST, nests.load(row, nests.indices.lane(width), INT64))
    with nests.loop(0, length) as k:
        key = nests.load(row, k, INT64)
        bits = nests.ir.pure(f"i{width}", 1, f"bitcast {keys < key} to i{width}")
        smaller = bits.intrinsic("ctpop").resized("i64", is_signed=False)
        nests.store(target, first + nests.indices.named(smaller, 0, length - 1), key, INT64)


def _select(
    nests: Nests, row: Pointer, length: int, count: int, target: Pointer, first: Index
) -> None:
    smallest = Combiner(nests, "min", INT64)
    width = min(2 * nests.processor.lanes, 1 << length.bit_length() - 1)

    def candidates(block: Index) -> Reg:
        return nests.load(row, nests.vector(block, width, length), INT64)

    with nests.loop(0, count) as k:
        best = smallest.across_lanes(smallest.over(cdiv(length, width), width, candidates))
        nests.store(target, first + k, best, INT64)
        place = nests.indices.clamped(best & 0xFFFFFFFF, 0, length - 1)
        nests.store(row, place, nests.ir.constant(_LARGEST), INT64)


def _define_merge_sort(ir: Writer) -> None:
    """Merges the runs that it finds, so that lists already in order cost only their merging.

    It takes the keys, as much spare memory and their number, and returns one of the two.
    """
    with ir.function("merge_sort", ("ptr", "ptr", "i64"), "ptr") as (keys, spare, length):
        source, target = StackSlot(keys), StackSlot(spare)

        def key(k: Reg) -> Reg:
            return source.get().offset(k, "i64").load("i64")

        def end_of_run(start: Reg) -> Reg:
            end = StackSlot((start + 1).intrinsic("smin", length))

            def ascends() -> Reg:
                at = end.get().intrinsic("smin", length - 1)
                return (end.get() < length) & (key(end.get() - 1) < key(at))

            with ir.while_(ascends):
                end.set(end.get() + 1)
            return end.get()

        with ir.while_(lambda: ir.constant(1, "i1")):
            start, merges = StackSlot(ir.constant(0)), StackSlot(ir.constant(0))
            with ir.while_(lambda: start.get() < length):
                middle = end_of_run(start.get())
                stop = end_of_run(middle)
                left, right = StackSlot(start.get()), StackSlot(middle)
                with ir.while_(lambda: (left.get() < middle) & (right.get() < stop)):
                    a, b = key(left.get()), key(right.get())
                    place = target.get().offset(left.get() + right.get() - middle, "i64")
                    place.store(a.intrinsic("smin", b))
                    is_left = (a <= b).cast("zext", "i64")
                    left.set(left.get() + is_left)
                    right.set(right.get() + (is_left ^ 1))
                done = left.get() + right.get() - middle
                rest = source.get().offset((left.get() < middle).select(left.get(), done), "i64")
                ir.copy(target.get().offset(done, "i64"), rest, (stop - done) * 8)
                start.set(stop)
                merges.set(merges.get() + 1)
            merged = target.get()
            with ir.when(merges.get() <= 1):
                ir.leave(merged)
            target.set(source.get())
            source.set(merged)
