"""Region proposals: packing, sorting, merging and non-maximum suppression.

A proposal is 8 elements: x1, y1, x2, y2, score, label and two spare. A repeat has 16.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._ascend.chips import FLOATS, ITEMSIZE, SCALARS
from ...tracing.ir import scalars
from ...tracing.ir.errors import KernelTypeError, user_location
from ...tracing.ir.program import Buffer, Window
from ...tracing.ir.scalars import Index
from ...tracing.replay.rounding import widen
from .._elaborate.machine import Machine
from .._elaborate.memory import Axis, Region
from .._elaborate.overflow import Overflow, may_overflow, narrow
from .._elaborate.sweeps import fit, run_function, sweep
from .._record.builder import Builder, offset_term, size_term
from .._record.expr import Expr, Integer, Number, Whole, number, term_of
from .._record.scalar import Scalar, ScalarArray, require_scalar
from .._record.tensor import Tensor, lanes, require_dtype
from .._tree import Addressing, Assign, Typed
from .declare import apply, instruction, scalar_operand, since
from .elementwise import identity
from .vector import LONG_STRIDE, MAX_REPEATS

GROUP = "Proposals"
FIELDS, SCORE, COUNT = 8, 4, 16
MAX_LIST = 4096
_MAX_ROWS = 2**17  # Of uint16, in the largest UB.
_SUPPORT = {"float16": "310", "float32": "310P"}


def _repeats(t: Builder, repeat_times: Whole, **tensors: Tensor) -> Integer:
    require_dtype(t, FLOATS, **tensors)
    return t.parameter("repeat_times", repeat_times, 1, MAX_REPEATS)


def _rows(
    t: Builder, role: str, tensor: Tensor, count: Integer, width: int, advances: bool = True
) -> Addressing:
    """16 dense rows of `width` elements in each repeat."""
    axes = (count, COUNT * width * advances), (COUNT, width), (width, 1)
    return lanes(t, role, tensor, axes, is_target=role == "dst")


def _field(t: Builder, role: str, tensor: Tensor, count: Integer, mode_number: Whole) -> Addressing:
    lanes(t, role, tensor, (), active=((0, 1),))
    skip = t.parameter("mode_number", mode_number, 0, 5)
    axes = (count, COUNT * FIELDS), (COUNT, FIELDS), (1, 1)
    return lanes(t, role, tensor, axes, is_target=role == "dst", alignment=1, skip=skip)


@instruction(GROUP, _SUPPORT)
def vconcat(t: Builder, dst: Tensor, src: Tensor, repeat_times: Whole, mode_number: Whole) -> None:
    """`dst[8 * k + mode_number] = src[k]`"""
    count = _repeats(t, repeat_times, dst=dst, src=src)
    apply(t, identity, _field(t, "dst", dst, count, mode_number), _rows(t, "src", src, count, 1))


@instruction(GROUP, _SUPPORT)
def vextract(t: Builder, dst: Tensor, src: Tensor, repeat_times: Whole, mode_number: Whole) -> None:
    """`dst[k] = src[8 * k + mode_number]`"""
    count = _repeats(t, repeat_times, dst=dst, src=src)
    apply(t, identity, _rows(t, "dst", dst, count, 1), _field(t, "src", src, count, mode_number))


def _sorted(proposals: Array) -> Array:
    order = jnp.argsort(widen(proposals[..., SCORE]), axis=1, stable=True, descending=True)
    return jnp.take_along_axis(proposals, order[..., None], axis=1, mode="clip")


@may_overflow
def _areas(proposals: Array, offset: Array, overflow: Overflow) -> Array:
    boxes = widen(proposals)
    areas = jnp.prod(boxes[..., 2:4] - boxes[..., :2] + offset, axis=2)
    return narrow(areas, proposals.dtype, overflow)


@may_overflow
def _intersections(first: Array, second: Array, offset: Array, overflow: Overflow) -> Array:
    a, b = widen(first)[:, :, None], widen(second)[:, None]
    sides = jnp.minimum(a[..., 2:4], b[..., 2:4]) - jnp.maximum(a[..., :2], b[..., :2]) + offset
    return narrow(jnp.prod(jnp.maximum(sides, 0), axis=3), first.dtype, overflow)


@may_overflow
def _outer_sums(a: Array, b: Array, overflow: Overflow) -> Array:
    return narrow(widen(a) + widen(b).swapaxes(1, 2), a.dtype, overflow)


def _side_offset(t: Builder, function: Callable[..., Any]) -> list[Typed]:
    return [Typed(t.rpn_offset, "float32")] * (function in (_areas, _intersections))


@instruction(GROUP, since("910", FLOATS), unconfirmed="The offset is 1 when a kernel starts.")
def set_rpn_offset(t: Builder, offset: Number) -> None:
    """Replace the `+ 1` in the sides of boxes, for later calls of `vrpac` and `viou`."""
    value = term_of(number(offset, "set_rpn_offset: offset"), "float32")
    t.add(Assign(user_location(), t.rpn_offset, value))


def _of_each(name: str, function: Callable[..., Any], width: int, *notes: str) -> None:
    @instruction(GROUP, _SUPPORT, name, *notes)
    def record(t: Builder, dst: Tensor, src: Tensor, repeat_times: Whole) -> None:
        count = _repeats(t, repeat_times, dst=dst, src=src)
        operands = _rows(t, "dst", dst, count, width), _rows(t, "src", src, count, FIELDS)
        apply(t, function, *operands, *_side_offset(t, function))


def _of_pairs(name: str, function: Callable[..., Any], width: int, *notes: str) -> None:
    @instruction(GROUP, _SUPPORT, name, *notes)
    def record(t: Builder, dst: Tensor, src0: Tensor, src1: Tensor, repeat_times: Whole) -> None:
        count = _repeats(t, repeat_times, dst=dst, src0=src0, src1=src1)
        sources = _rows(t, "src0", src0, count, width), _rows(t, "src1", src1, count, width, False)
        apply(t, function, _rows(t, "dst", dst, count, COUNT), *sources, *_side_offset(t, function))


_of_each("vrpsort16", _sorted, FIELDS, "Sort each 16 by descending score.", "The sort is stable.")
_of_each("vrpac", _areas, 1, "The areas `(x2 - x1 + 1) * (y2 - y1 + 1)`.", "The formula.")
_of_pairs(
    "viou",
    _intersections,
    FIELDS,
    "`dst[16 * a + b]` is the area that `src0[a]` and `src1[b]` share, for `b < 16`.",
    "Each side is `max(0, hi - lo + 1)`.",
)
_of_pairs("vaadd", _outer_sums, 1, "`dst[16 * a + b] = src0[a] + src1[b]`, for `b < 16`.")


def _merged(*operands: Array, suspends: bool, size: int) -> list[Any]:
    """The merged proposals, then how many each list gave. Operands are lists, then lengths."""
    half = len(operands) // 2
    lists, lengths = [x[0] for x in operands[:half]], operands[half:]
    places = [lax.iota(np.int32, len(x)) for x in lists]
    owner = np.concatenate([np.full(len(x), k, np.int32) for k, x in enumerate(lists)])
    left = jnp.concatenate([n - place for n, place in zip(lengths, places, strict=True)])
    # A merge takes heads only, so no proposal passes a lower one before it in its list.
    keys = jnp.concatenate([-lax.cummin(widen(x[:, SCORE])) for x in lists])
    # NaN sorts last, which is where the lanes past a list's end belong.
    keys = jnp.where(left > 0, jnp.where(keys == keys, keys, np.inf), np.nan)
    _, order = lax.sort((keys, lax.iota(np.int32, len(owner))), num_keys=1, is_stable=True)
    taken = [jnp.clip(n, 0, len(x)).astype(np.int32) for n, x in zip(lengths, lists, strict=True)]
    if suspends:
        is_last = left[order] == 1
        is_taken = (left[order] > 0) & (jnp.cumsum(is_last, dtype=np.int32) - is_last == 0)
        owners = jnp.asarray(owner)[order]
        taken = [jnp.sum(is_taken & (owners == k), dtype=np.int32) for k in range(half)]
    merged = jnp.concatenate(lists)[order]
    return [jnp.pad(merged, ((0, max(size - len(merged), 0)), (0, 0)))[None, :size], *taken]


def _run_merge(machine: Machine, suspends: bool, counters: Any, *regions: Region) -> None:
    recorder, memory = machine.recorder, machine.memory
    # Scalars cannot be assigned inside the loop over repeats, so the counts wait in memory.
    tally = recorder.declare(Buffer("merged", (4,), np.dtype(np.int32), SCALARS.scope))
    recorder.store(Window.whole(tally), 0)

    def body(dst: Region, *sources: Region) -> None:
        sources = tuple(fit(machine, [source], MAX_LIST)[0] for source in sources)
        lengths = [source.counts[1] for source in sources]
        total = sum(lengths)
        size = Axis(total, 0).size
        operands = *map(memory.read, sources), *lengths
        fixed = {"suspends": suspends, "size": size}
        merged, *taken = recorder.compute_all(machine.name, _merged, *operands, **fixed)
        if suspends:
            total = scalars.clamp(sum(map(scalars.symbol, taken)), 0, size)
        memory.write(dst.having(dst.axes[0], Axis(total, FIELDS), dst.axes[2]), merged)
        for k, count in enumerate(taken if counters else ()):
            recorder.store(Window(tally, (4,), (k,), ()), count)

    sweep(machine, regions, body, in_order=True)
    for k, counter in enumerate(counters):
        machine.assign(counter, scalars.symbol(recorder.load(Window(tally, (4,), (k,), ()))))


@instruction(GROUP, _SUPPORT, unconfirmed="The last parameter's name.")
def vmrgsort4(
    t: Builder,
    dst: Tensor,
    src_list: Sequence[Tensor],
    element_lengths: Sequence[Whole],
    if_exhausted_suspension: bool,
    valid_bit: Whole | str,
    repeat_times: Whole = 1,
    vms4_sr_scalar_array: ScalarArray | Sequence[Scalar] | None = None,
) -> None:
    """Merge up to four descending lists. With suspension, stop when one runs out. Further repeats
    move on by the total length. The last argument receives how many each list gave."""
    if isinstance(valid_bit, str) and valid_bit and set(valid_bit) <= {"0", "1"}:
        valid_bit = int(valid_bit, 2)
    is_run_time = isinstance(valid_bit, Expr)
    used = 4 if is_run_time else int(t.choice("valid_bit", valid_bit, (3, 7, 15))).bit_length()
    if not all(isinstance(x, list | tuple) and len(x) >= used for x in (src_list, element_lengths)):
        raise t.error(f"src_list and element_lengths need {used} entries.", kind=KernelTypeError)
    sources = {f"src_list[{k}]": src_list[k] for k in range(used)}
    count = _repeats(t, repeat_times, dst=dst, **sources)
    if is_run_time:  # A list that is switched off is an empty one, whatever its length says.
        bits = t.parameter("valid_bit", valid_bit, 3, 15)
        element_lengths = [n * (bits >> k & 1) for k, n in enumerate(element_lengths[:used])]
    lengths = [t.parameter("a list's length", n, 0, MAX_LIST) for n in element_lengths[:used]]
    total, alignment = sum(lengths), FIELDS * ITEMSIZE[dst.dtype]

    def proposals(role: str, tensor: Tensor, length: Integer, **rest: Any) -> Addressing:
        axes = (count, total * FIELDS), (length, FIELDS), (FIELDS, 1)
        return lanes(t, role, tensor, axes, alignment=alignment, **rest)

    active = ((0, 1),) if if_exhausted_suspension else None
    target = proposals("dst", dst, total, is_target=True, active=active)
    lists = [proposals(*named, n) for named, n in zip(sources.items(), lengths, strict=True)]
    counters = () if vms4_sr_scalar_array is None else vms4_sr_scalar_array
    if not isinstance(counters, list | tuple | ScalarArray):
        raise t.error("the last argument must hold four Scalars.", kind=KernelTypeError)
    places = tuple(require_scalar(t, "a count", scalar)._target() for scalar in [*counters][:4])
    t.call(_run_merge, bool(if_exhausted_suspension), places, target, *lists)


class SuppressionFlags:
    """The core's 16 suppression flags, as `set_rpn_cor_ir` and `rpn_cor` return them."""

    def __init__(self, t: Builder) -> None:
        self._storage = t.register("rpn_cor_ir", "uint16", 1)
        self._setters = t.register("rpn_cor_ir's rows", "int32", COUNT)

    def _rows(self, count: Integer, is_target: bool = False) -> Addressing:
        """For each flag, the address of the only row that set it, or else 0."""
        axes = (size_term(count), size_term(0)), (size_term(COUNT), size_term(1))
        return Addressing(self._setters, "int32", offset_term(0), axes, is_target)

    def _lanes(self, count: Integer, is_target: bool = False) -> Addressing:
        axes = ((size_term(count), size_term(0)),)
        return Addressing(self._storage, "uint16", offset_term(0), axes, is_target)


def _with_overlaps(flags: Array, rows: Array, suppressed: Array) -> Array:
    kept = jnp.where(suppressed == 0, rows, 0)
    return flags | lax.reduce(kept, np.uint16(0), lax.bitwise_or, (1,))


def _bits(words: Array) -> Array:
    return words[..., None] >> np.arange(COUNT, dtype=np.uint16) & 1


def _address(machine: Machine, rows: Region) -> Index:
    """A number above 0 for the first of the rows, which no other row in UB has."""
    return (list(machine.memory.buffers).index(rows.storage) + 1) * _MAX_ROWS + rows.offset


def _only_setters(old: Array, flags: Array, rows: Array, suppressed: Array, start: Array) -> Array:
    sets = _bits(jnp.where(suppressed == 0, rows, 0)) != 0
    count = jnp.sum(sets, 1, dtype=np.int32)
    addresses = start + np.arange(COUNT, dtype=np.int32)[:, None]
    row = jnp.sum(jnp.where(sets, addresses, 0), 1, dtype=np.int32)
    is_only = (count == 1) & ((_bits(flags) == 0) | (old == row))
    return jnp.where(count == 0, old, jnp.where(is_only, row, 0))


def _run_cor(machine: Machine, *regions: Region) -> None:
    memory, compute = machine.memory, machine.recorder.compute

    def body(setters: Region, flags: Region, rows: Region, suppressed: Region) -> None:
        old, *operands = map(memory.read, (setters, flags, rows, suppressed))
        start = machine.scalars.array(_address(machine, rows), "int32")
        memory.write(setters, compute(machine.name, _only_setters, old, *operands, start))
        memory.write(flags, compute(machine.name, _with_overlaps, *operands))

    sweep(machine, regions, body, in_order=True)


def _suppressed_by_others(flags: Array, setters: Array, rows: Array, start: Array) -> Array:
    """A box overlaps itself, so a flag that only the box's own row set does not count."""
    boxes = np.arange(COUNT, dtype=np.int32)
    own = jnp.where(setters == start + boxes, (1 << boxes).astype(np.uint16), 0)
    return _suppressed(flags & ~jnp.sum(own, 1, dtype=np.uint16), rows)


def _run_diagonal(
    machine: Machine, dst: Region, flags: Region, setters: Region, rows: Region
) -> None:
    start = machine.scalars.array(_address(machine, rows), "int32")
    run_function(machine, _suppressed_by_others, (), dst, flags, setters, rows, start)


def _suppressed(flags: Array, rows: Array) -> Array:
    for box in range(COUNT):
        later = np.uint16(0xFFFF & ~((2 << box) - 1))
        flags |= jnp.where(flags >> box & 1, 0, rows[:, box] & later)
    return _bits(flags)


_BIT_DETAILS = "The order and meaning of the bits."


@instruction(GROUP, ["uint16"], unconfirmed=_BIT_DETAILS)
def set_rpn_cor_ir(t: Builder, number: Whole) -> SuppressionFlags:
    """Set the 16 suppression flags, and return them."""
    flags = SuppressionFlags(t)
    apply(t, identity, flags._lanes(1, True), scalar_operand(t, "number", number, "uint16"))
    apply(t, identity, flags._rows(1, True), scalar_operand(t, "number", 0, "int32"))
    return flags


@instruction(GROUP, ["uint16"], unconfirmed=_BIT_DETAILS)
def rpn_cor(
    t: Builder,
    src0: Tensor,
    src1: Tensor,
    src0_stride: Whole,
    src1_stride: Whole,
    repeat_times: Whole,
) -> SuppressionFlags:
    """OR into the flags each `src0[a]` for which `src1[a]` is 0, and return them."""
    require_dtype(t, ["uint16"], src0=src0, src1=src1)
    flags, count = SuppressionFlags(t), t.parameter("repeat_times", repeat_times, 1, MAX_REPEATS)
    sources = []
    for role, tensor, stride in (("src0", src0, src0_stride), ("src1", src1, src1_stride)):
        step = t.parameter(f"{role}_stride", stride, 0, LONG_STRIDE) * COUNT
        sources.append(lanes(t, role, tensor, ((count, step), (COUNT, 1))))
    t.call(_run_cor, flags._rows(count, True), flags._lanes(count, True), *sources)
    return flags


@instruction(GROUP, ["uint16"], unconfirmed=_BIT_DETAILS)
def rpn_cor_diag(t: Builder, dst: Tensor, src: Tensor, ir: SuppressionFlags) -> None:
    """`dst[b]` is 1 if flag `b` is set, or if bit `b` of `src[a]` is for an earlier `a` that is not
    suppressed. A box never suppresses itself, even if `rpn_cor` was given these very rows."""
    require_dtype(t, ["uint16"], dst=dst, src=src)
    if not isinstance(ir, SuppressionFlags):
        raise t.error("the last argument must be what rpn_cor returned.", kind=KernelTypeError)
    axes = (1, 0), (COUNT, 1)
    target = lanes(t, "dst", dst, axes, is_target=True)
    t.call(_run_diagonal, target, ir._lanes(1), ir._rows(1), lanes(t, "src", src, axes))
