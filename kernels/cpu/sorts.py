"""Sort rows of distinct int64s, each a key above its place, or select the smallest few."""

from __future__ import annotations

from ...tracing.ir.scalars import Index
from .folds import Combiner
from .graph import Sorted, part_of
from .indices import dense_strides, flattened
from .lanes import Block
from .llvm import Reg, Variable, Writer
from .moves import fill
from .nests import Nests
from .tiles import INT64

# Up to this many, a pass over the row for each beats sorting it.
_MOST_SELECTED = 32
_LARGEST = 2**63 - 1


def sort(nests: Nests, node: Sorted, target: Block) -> None:
    (source,), ir = node.operands, nests.ir
    length, count = source.shape[-1], node.shape[-1]
    with (
        nests.loops(node.shape[:-1], 128 * length) as outer,
        nests.temporary((2, length), INT64) as row,
    ):
        fill(nests, row, part_of(source, (*outer, 0), (length,)))
        first = flattened((*outer, 0), dense_strides(node.shape))
        if count <= _MOST_SELECTED and 2 * count <= length:
            _select(nests, row, length, count, target, first)
            return
        if "merge_sort" not in ir:
            _define_merge_sort(ir)
        args = (row.at(0, INT64), row.at(length, INT64), ir.constant(length))
        ordered = ir.call("merge_sort", "ptr", 1, args)
        ir.copy(target.at(nests.indices.evaluate(first), INT64), ordered, ir.constant(8 * count))


def _select(nests: Nests, row: Block, length: int, count: int, target: Block, first: Index) -> None:
    smallest = Combiner(nests, "min", INT64)
    width = min(2 * nests.processor.lanes, 1 << length.bit_length() - 1)

    def candidates(block: Index) -> Reg:
        return nests.load(row, nests.vector(block, width, length), INT64)

    with nests.loop(0, count) as k:
        best = smallest.across_lanes(smallest.over(-(-length // width), width, candidates))
        nests.store(target, first + k, best, INT64)
        place = nests.indices.clamped(best & 0xFFFFFFFF, 0, length - 1)
        nests.store(row, place, nests.ir.constant(_LARGEST), INT64)


def _define_merge_sort(ir: Writer) -> None:
    """Merges the runs that it finds, so that lists already in order cost only their merging.

    It takes the keys, as much spare memory and their number, and returns one of the two.
    """
    with ir.function("merge_sort", ("ptr", "ptr", "i64"), "ptr") as (keys, spare, length):
        source, target = Variable(keys), Variable(spare)

        def key(k: Reg) -> Reg:
            return source.get().offset(k.intrinsic("smin", length - 1), "i64").load("i64")

        def end_of_run(start: Reg) -> Reg:
            end = Variable((start + 1).intrinsic("smin", length))
            with ir.while_(lambda: (end.get() < length) & (key(end.get() - 1) < key(end.get()))):
                end.set(end.get() + 1)
            return end.get()

        with ir.while_(lambda: ir.constant(1, "i1")):
            start, merges = Variable(ir.constant(0)), Variable(ir.constant(0))
            with ir.while_(lambda: start.get() < length):
                middle = end_of_run(start.get())
                stop = end_of_run(middle)
                left, right = Variable(start.get()), Variable(middle)
                with ir.count(start.get(), stop) as k:
                    a = (left.get() < middle).select(key(left.get()), _LARGEST)
                    b = (right.get() < stop).select(key(right.get()), _LARGEST)
                    target.get().offset(k, "i64").store(a.intrinsic("smin", b))
                    is_left = (a <= b).cast("zext", "i64")
                    left.set(left.get() + is_left)
                    right.set(right.get() + (is_left ^ 1))
                start.set(stop)
                merges.set(merges.get() + 1)
            merged = target.get()
            with ir.when(merges.get() <= 1):
                ir.leave(merged)
            target.set(source.get())
            source.set(merged)
