"""Sums, maxima and minima: of all repeats, of each repeat, of each block and of each pair."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._ascend.chips import BLOCK_BYTES, FLOATS, ITEMSIZE
from ...tracing.ir import scalars
from ...tracing.ir.program import Role
from ...tracing.ir.scalars import Index
from ...tracing.replay.rounding import widen
from .._elaborate.machine import Machine
from .._elaborate.memory import Axis, Region
from .._elaborate.overflow import Overflow, may_overflow, narrow, write_result
from .._elaborate.sweeps import fit, sweep
from .._record.builder import Builder
from .._record.expr import Whole, ceil_div, is_same
from .._record.tensor import Tensor, lanes, require_dtype
from .declare import instruction
from .vector import LONG_STRIDE, Active, Mask, narrowed, per_block, per_repeat, repeats

GROUP = "Reductions"
MAX_REPEATS = 4095


class Kind(NamedTuple):
    reduce: Callable[..., Any]
    neutral: float


KINDS = {"add": Kind(jnp.sum, 0), "max": Kind(jnp.max, -np.inf), "min": Kind(jnp.min, np.inf)}


def _pair_sums(x: Array, overflow: Overflow) -> Array:
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)])
    return narrow(widen(x[..., 0::2]) + widen(x[..., 1::2]), x.dtype, overflow)


def _tree_sum(x: Array, overflow: Overflow) -> Array:
    """Neighbours are added in the data's own dtype, as on the chip."""
    if x.shape[-1] == 1:
        return narrow(widen(x[..., 0]), x.dtype, overflow)
    while x.shape[-1] > 1:
        x = _pair_sums(x, overflow)
    return x[..., 0]


def reduced(x: Array, kind: str, overflow: Overflow) -> Array:
    """Along the last axis. A float32 sum is one operation, in any order."""
    if kind == "add" and x.dtype == np.float16:
        return _tree_sum(x, overflow)
    if kind != "add" and overflow == "reveal":
        return jnp.zeros(x.shape[:-1], x.dtype)  # Choosing a value never overflows.
    return narrow(KINDS[kind].reduce(widen(x), axis=-1), x.dtype, overflow)


def _with_place(
    x: Array, on: Array, kind: str, place: Callable[[Any], Any], overflow: Overflow
) -> Array:
    """The extreme of each row, then the bits of the place of its first active occurrence."""
    if overflow == "reveal":
        return jnp.zeros((len(x), 2), x.dtype)
    best = KINDS[kind].reduce(widen(x), axis=-1)
    lane = lax.argmax(on & ((widen(x) == best[:, None]) | (x != x)), 1, np.int32)
    bits = np.dtype(f"u{x.dtype.itemsize}")
    pair = lax.bitcast_convert_type(narrow(best, x.dtype, overflow), bits), place(lane).astype(bits)
    return lax.bitcast_convert_type(jnp.stack(pair, axis=1), x.dtype)


def _whole_repeats(x: Array, kind: str) -> Array:
    missing = per_repeat(x.dtype.name) - x.shape[1]
    return lax.pad(x, np.array(KINDS[kind].neutral, x.dtype), ((0, 0, 0), (0, missing, 0)))


@may_overflow
def _of_repeats(x: Array, on: Array, kind: str, overflow: Overflow) -> Array:
    if kind == "add":
        return reduced(x, kind, overflow)[:, None]
    return _with_place(x, on, kind, lambda j: j, overflow)


@may_overflow
def _of_blocks(x: Array, on: Array, kind: str, overflow: Overflow, fills: bool = False) -> Array:
    x = _whole_repeats(x, kind) if fills else x
    return reduced(x.reshape(len(x), -1, per_block(x.dtype.name)), kind, overflow)


@may_overflow
def _of_pairs(x: Array, on: Array, kind: str, overflow: Overflow) -> Array:
    return _pair_sums(_whole_repeats(x, kind), overflow)


@may_overflow
def _of_all(
    x: Array, on: Array, pitch: Array, kind: str, with_place: bool, overflow: Overflow
) -> Array:
    if kind == "add":
        return _tree_sum(_tree_sum(x, overflow), overflow)[None]
    if not with_place:
        return reduced(x.reshape(1, -1), kind, overflow)
    width, on = x.shape[1], jnp.broadcast_to(on, x.shape).reshape(1, -1)

    def place(lane: Array) -> Array:
        return lane // width * pitch + lane % width

    return _with_place(x.reshape(1, -1), on, kind, place, overflow)[0]


def _any_in_block(on: Array, block: int) -> Array:
    return on.reshape(1, -1, block).any(axis=2)


def _active_lanes(machine: Machine, src: Region, active: Active, kind: str) -> tuple[Any, Any]:
    """The source, neutral in its inactive lanes; and the mask's bits."""
    recorder, neutral = machine.recorder, KINDS[kind].neutral
    x = machine.memory.read(src, (src.shape[0], active.width))
    x = recorder.mask(x, (src.counts[0], active.count), neutral)
    if active.bits is None:
        return x, np.array(True)
    fill = np.array(neutral, src.dtype)
    return recorder.compute(Role.LANE_MASK, jnp.where, active.bits, x, fill), active.bits


def _run_each(
    machine: Machine,
    function: Callable[..., Array],
    kind: str,
    mask: tuple[Index, ...],
    dst: Region,
    src: Region,
) -> None:
    active, (src,) = narrowed(machine, mask, [src], in_blocks=function is _of_blocks)
    written, options = None, dict[str, Any](kind=kind)
    if function is _of_blocks and machine.chip.fills_masked_blocks:
        options["fills"] = True
    elif function is _of_blocks:
        block = per_block(src.dtype)
        dst = dst.having(dst.axes[0], Axis(active.count // block, 1))
        if len(mask) == 2 and active.bits is not None:
            written = machine.recorder.compute(
                Role.LANE_MASK, _any_in_block, active.bits, block=block
            )

    def body(dst: Region, src: Region) -> None:
        operands = _active_lanes(machine, src, active, kind)
        write_result(machine, dst, function, operands, options, written)

    if active.width:
        sweep(machine, (dst, src), body)


def _run_all(
    machine: Machine, kind: str, mask: tuple[Index, ...], src: Region, dst: Region, *work: Region
) -> None:
    active, (src,) = narrowed(machine, mask, [src])
    if not active.width or src.counts[0] == 0:
        return
    (src,) = fit(machine, [src], MAX_REPEATS)
    operands = *_active_lanes(machine, src, active, kind), src.axes[0].stride
    for sums in work:
        target = sums.having(Axis(src.counts[0], 1))
        write_result(machine, target, _of_repeats, operands[:2], {"kind": kind})
    fixed = {"kind": kind, "with_place": dst.shape[0] == 2}
    runs = scalars.less(0, src.counts[0])
    write_result(machine, dst.having(Axis(runs * dst.shape[0], 1)), _of_all, operands, fixed)


def _reduce_all(t: Builder, kind: str, mask: Mask, tensors: Sequence[Tensor], *rest: Any) -> None:
    (dst, src, work_tensor), (repeat_times, src_rep_stride, cal_index) = tensors, rest
    dtype = require_dtype(t, FLOATS, dst=dst, src=src, work_tensor=work_tensor)
    (run,) = repeats(t, dtype, mask, repeat_times, most=MAX_REPEATS)
    t.require_usable(lanes(t, "work_tensor", work_tensor, (), alignment=1))
    alignment = ITEMSIZE[dtype] if kind == "add" else 4
    axes = ((1 + bool(cal_index), 1),)
    active = ((run.count, 0), *axes)
    target = lanes(t, "dst", dst, axes, is_target=True, alignment=alignment, active=active)
    source, work = run.operand("src", src, 1, src_rep_stride), []
    if kind == "add" and not is_same(run.count, 1):
        # Operators read the sum of each repeat from here.
        work = [lanes(t, "work_tensor", work_tensor, (), is_target=True, alignment=1)]
    t.call(_run_all, kind, run.mask, source, target, *work)


# fmt: off
@instruction(GROUP, FLOATS, unconfirmed="The A2 chips order the sum across repeats differently.")
def vec_reduce_add(t: Builder, mask: Mask, dst: Tensor, src: Tensor, work_tensor: Tensor,
                   repeat_times: Whole, src_rep_stride: Whole) -> None:
    """`dst[0]` is the sum of all active lanes, added as a tree of neighbours: within each
    repeat, then across repeats. With several repeats, `work_tensor[r]` is left holding the sum of
    repeat `r`."""
    _reduce_all(t, "add", mask, (dst, src, work_tensor), repeat_times, src_rep_stride, False)


def _declare_extreme(kind: str) -> None:
    @instruction(GROUP, {"float16": "310", "float32": "310P"}, f"vec_reduce_{kind}",
                 f"`dst[0]` is the {kind}imum of all active lanes. With `cal_index`, `dst[1]` "
                 "holds the bits of its first index.",
                 "The index counts elements from the start of `src`.")
    def record(t: Builder, mask: Mask, dst: Tensor, src: Tensor, work_tensor: Tensor,
               repeat_times: Whole, src_rep_stride: Whole, cal_index: bool = False) -> None:
        _reduce_all(t, kind, mask, (dst, src, work_tensor), repeat_times, src_rep_stride, cal_index)


def _declare_each(name: str, function: Callable[..., Array], kind: str, unit: Callable[[str], int],
                  summary: str, unconfirmed: str = "") -> None:
    """A repeat writes `unit(dtype)` elements, and dst_rep_stride counts such units."""
    @instruction(GROUP, FLOATS, name, summary, unconfirmed)
    def record(t: Builder, mask: Mask, dst: Tensor, src: Tensor, repeat_times: Whole,
               dst_rep_stride: Whole, src_blk_stride: Whole, src_rep_stride: Whole,
               stride_unit: int = 0, mask_mode: str = "normal") -> None:
        dtype = require_dtype(t, FLOATS, dst=dst, src=src)
        count = unit(dtype)
        step = t.parameter("dst_rep_stride", dst_rep_stride, 0, LONG_STRIDE) * count
        for run in repeats(t, dtype, mask, repeat_times, stride_unit, mask_mode):
            used = ceil_div(run.used, run.width // count) if count > 2 else count
            target = lanes(t, "dst", dst, ((run.count, step), (count, 1)), is_target=True,
                           alignment=min(count * ITEMSIZE[dtype], BLOCK_BYTES),
                           skip=run.done * step, active=((run.count, step), (used, 1)))
            source = run.operand("src", src, src_blk_stride, src_rep_stride)
            t.call(_run_each, function, kind, run.mask, target, source)


_declare_each("vcadd", _of_repeats, "add", lambda _: 1,
              "Each repeat writes its sum. float16 is added as a tree of neighbours.")
for _kind in ("max", "min"):
    _declare_extreme(_kind)
    _declare_each(f"vc{_kind}", _of_repeats, _kind, lambda _: 2,
                  f"Each repeat writes its {_kind}imum, then the bits of that lane's number.",
                  "The first lane wins a tie.")
for _kind, _noun in (("add", "sum"), ("max", "maximum"), ("min", "minimum")):
    _declare_each(f"vcg{_kind}", _of_blocks, _kind, lambda _: 8,
                  f"Each repeat writes the {_noun} of each of its 8 blocks. A wholly masked block "
                  "writes nothing; on the 310B it gives 0, or the lowest or highest value.",
                  "A wholly masked block on the 310, the 910 and the 310P.")
_declare_each("vcpadd", _of_pairs, "add", lambda dtype: per_repeat(dtype) // 2,
              "Each repeat writes the sums of neighbouring lanes.", "Masked lanes count as 0.")
# fmt: on
