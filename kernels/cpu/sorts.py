"""Sort rows of distinct int64s, each a key above its place, or find the smallest few.

It is a merge sort on vectors. A bitonic network orders each block of 16, and another merges two
blocks at a time. For the smallest `k`, a threshold first discards nearly all of the row:

    the minima of 2k disjoint groups are 2k keys, so no wanted key exceeds the kth of those
"""

from __future__ import annotations

from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import cdiv, dense_strides, round_up
from .graph import Sorted, part_of
from .indices import flattened
from .lanes import Pointer
from .llvm import Reg, StackSlot, Writer
from .moves import fill
from .nests import Nests
from .tiles import INT64

_BLOCK_BITS = 4
_BLOCK = 2**_BLOCK_BITS
_LARGEST = 2**63 - 1


def sort(nests: Nests, node: Sorted, target: Pointer) -> None:
    (source,), ir = node.operands, nests.ir
    length, count = source.shape[-1], node.shape[-1]
    groups, room = round_up(2 * count, _BLOCK), round_up(length, _BLOCK) + _BLOCK
    with (
        nests.loops(node.shape[:-1], 64 * length) as outer,
        nests.temporary((room,), INT64) as row,
        nests.temporary((room,), INT64) as spare,
    ):
        keys = row.at(0, INT64)
        _pad(keys, ir.constant(length))
        fill(nests, row, part_of(source, (*outer, 0), (length,)))
        if length <= _BLOCK:
            keys.store(_ordered(keys.load("i64", 1 << (length - 1).bit_length())))
        elif 4 * groups > length:
            keys = _merge_sort(keys, spare.at(0, INT64), ir.constant(length))
        else:
            limit = _threshold(nests, row, spare, length, groups, count)
            kept = _keep_up_to(keys, limit, length)
            keys = _merge_sort(keys, spare.at(0, INT64), kept)
        first = nests.indices.evaluate(flattened((*outer, 0), dense_strides(node.shape)))
        ir.copy(target.at(first, INT64), keys, ir.constant(8 * count))


def _pad(keys: Reg, length: Reg) -> None:
    keys.offset(length, "i64").store(keys.ir.constant(_LARGEST).spread(_BLOCK))


def _threshold(
    nests: Nests, row: Pointer, spare: Pointer, length: int, groups: int, count: int
) -> Reg:
    ir, lane = nests.ir, nests.indices.lane(_BLOCK)
    minima = spare.at(0, INT64)
    ir.copy(minima, row.at(0, INT64), ir.constant(8 * groups))
    with nests.loops([length // groups - 1, groups // _BLOCK]) as (turn, block):
        at: Index = block * _BLOCK + lane
        new = nests.load(row, (turn + 1) * groups + at, INT64)
        nests.store(spare, at, nests.load(spare, at, INT64).intrinsic("smin", new), INT64)
    ordered = _merge_sort(minima, spare.at(groups + _BLOCK, INT64), ir.constant(groups))
    return ordered.offset(count - 1, "i64").load("i64")


def _keep_up_to(keys: Reg, limit: Reg, length: int) -> Reg:
    """Move the keys up to `limit` to the front, and return their number."""
    ir, kept = keys.ir, StackSlot(keys.ir.constant(0))
    with ir.count(ir.constant(0), ir.constant(cdiv(length, _BLOCK))) as k:
        block = keys.offset(k * _BLOCK, "i64")
        left = StackSlot((block.load("i64", _BLOCK) <= limit).as_bits().resized("i64", False))
        with ir.while_(lambda: left.get() > 0):
            below = left.get() - 1
            lane = (below & ~left.get()).intrinsic("ctpop")
            keys.offset(kept.get(), "i64").store(block.offset(lane, "i64").load("i64"))
            kept.set(kept.get() + 1)
            left.set(left.get() & below)
    _pad(keys, kept.get())
    return kept.get()


def _exchanged(x: Reg, flips: int) -> Reg:
    """Each lane against the one whose number differs in these bits. The later gets the larger."""
    other, top = x.shuffled([k ^ flips for k in range(x.lanes)]), 1 << flips.bit_length() - 1
    picks = [k + x.lanes * bool(k & top) for k in range(x.lanes)]
    return x.intrinsic("smin", other).shuffled(picks, x.intrinsic("smax", other))


def _merged(x: Reg, run: int) -> Reg:
    """Each two neighbouring runs of this length as one."""
    x = _exchanged(x, 2 * run - 1)
    while run := run // 2:
        x = _exchanged(x, run)
    return x


def _ordered(x: Reg) -> Reg:
    for level in range(x.lanes.bit_length() - 1):
        x = _merged(x, 1 << level)
    return x


def _merge_sort(keys: Reg, spare: Reg, length: Reg) -> Reg:
    """Returns one of the two pointers. Each has a block of room beyond the padded keys."""
    if "merge_sort" not in keys.ir:
        _define_merge_sort(keys.ir)
    return keys.ir.call("merge_sort", "ptr", 1, (keys, spare, (length + (_BLOCK - 1)) & -_BLOCK))


def _define_merge_sort(ir: Writer) -> None:
    """It merges the runs that it finds, so that lists already in order cost only their merging."""
    with ir.function("merge_sort", ("ptr", "ptr", "i64"), "ptr") as (keys, spare, length):
        source, target = StackSlot(keys), StackSlot(spare)

        def key(k: Reg, lanes: int = 1) -> Reg:
            return source.get().offset(k, "i64").load("i64", lanes)

        def end_of_run(start: Reg) -> Reg:
            end = StackSlot((start + _BLOCK).intrinsic("smin", length))
            with ir.while_(lambda: (end.get() < length) & (key(end.get() - 1) <= key(end.get()))):
                end.set(end.get() + _BLOCK)
            return end.get()

        def merge(start: Reg, middle: Reg, stop: Reg) -> None:
            """The larger half of each two blocks waits for the next block, by its head."""
            left, right = StackSlot(start + _BLOCK), StackSlot(middle)
            waiting = StackSlot(key(start, _BLOCK))
            with ir.count(start >> _BLOCK_BITS, (stop >> _BLOCK_BITS) - 1) as done:
                a, b = left.get(), right.get()
                is_left = (a < middle) & ((b >= stop) | (key(a) < key(b)))
                step = is_left.cast("zext", "i64") * _BLOCK
                left.set(a + step)
                right.set(b + (step ^ _BLOCK))
                new = key(is_left.select(a, b), _BLOCK)
                both = _merged(waiting.get().shuffled(range(2 * _BLOCK), new), _BLOCK)
                target.get().offset(done * _BLOCK, "i64").store(both.shuffled(range(_BLOCK)))
                waiting.set(both.shuffled(range(_BLOCK, 2 * _BLOCK)))
            target.get().offset(stop - _BLOCK, "i64").store(waiting.get())

        keys.offset(length, "i64").store(ir.constant(_LARGEST))
        spare.offset(length, "i64").store(ir.constant(_LARGEST))
        with ir.count(ir.constant(0), length >> _BLOCK_BITS) as k:
            block = key(k * _BLOCK, _BLOCK)
            with ir.when((block > key(k * _BLOCK + 1, _BLOCK)).any()):
                keys.offset(k * _BLOCK, "i64").store(_ordered(block))
        with ir.while_(lambda: end_of_run(ir.constant(0)) < length):
            start = StackSlot(ir.constant(0))
            with ir.while_(lambda: start.get() < length):
                middle = end_of_run(start.get())
                stop = end_of_run(middle)
                merge(start.get(), middle, stop)
                start.set(stop)
            merged = target.get()
            target.set(source.get())
            source.set(merged)
        ir.leave(source.get())
