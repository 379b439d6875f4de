"""Windows of an image as columns and back, its channels, and its interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._ascend.chips import BLOCK_BYTES, FLAGS, FLOATS, FRACTAL_BYTES, L0A, L0B, L1, UB
from ...tracing.ir import scalars
from ...tracing.ir.errors import KernelTypeError
from ...tracing.ir.program import Buffer, Operand, Window
from ...tracing.ir.scalars import Index
from ...tracing.replay.rounding import widen
from .._elaborate.machine import Machine
from .._elaborate.memory import Axis, Region
from .._elaborate.overflow import HALF_MAX, Overflow, narrow, write_result
from .._elaborate.sweeps import fit, sweep
from .._record.builder import Builder, size_term
from .._record.expr import Expr, Number, Whole, is_same, number, term_of
from .._record.tensor import Tensor, lanes, require_dtype
from .._tree import Typed
from .declare import apply, instruction, scalar_operand, since
from .elementwise import identity, rounded
from .transposes import SIDE
from .vector import LONG_STRIDE, MAX_REPEATS, Mask, narrowed, per_block, repeats

GROUP = "Images"
_PIXELS = ("float16", "int8", "uint8")


class Windows(NamedTuple):
    """Where the windows lie on an image, and the tap to start at."""

    left: Any
    right: Any
    l1_h: Any
    l1_w: Any
    c1_index: Any
    fetch_filter_w: Any
    fetch_filter_h: Any
    left_top_w: Any
    left_top_h: Any
    stride_w: Any
    stride_h: Any
    filter_w: Any
    filter_h: Any
    dilation_filter_w: Any
    dilation_filter_h: Any
    repeat_mode: Any

    @property
    def slack(self) -> Any:
        """How far a window can move along a padded row."""
        span = self.dilation_filter_w * (self.filter_w - 1) + 1
        return self.l1_w + self.left + self.right - span


_RANGES = {
    "l1": (1, 32767),
    "c1": (0, 4095),
    "fetch": (0, 254),
    "left": (-255, 32767),
    "stride": (1, 63),
    "filter": (1, 255),
    "dilation": (1, 255),
    "repeat": (0, 1),
}


def _windows(t: Builder, pad: Sequence[Whole], *given: Whole) -> tuple[Typed, ...]:
    if not isinstance(pad, list | tuple) or len(pad) != 4:
        raise t.error("pad must be a list: left, right, top, bottom.", kind=KernelTypeError)
    sides = [t.parameter("pad", side, 0, 255) for side in pad][:2]
    named = zip(Windows._fields[2:], given, strict=True)
    w = Windows(*sides, *(t.parameter(k, x, *_RANGES[k.partition("_")[0]]) for k, x in named))
    if isinstance(w.slack, int) and w.slack < 0 and t.frame.reach:
        raise t.error("the dilated filter is wider than the padded image.")
    return tuple(Typed(term_of(x), "int32") for x in w)


def _pixels(*numbers: Array, count: int, channels: int) -> tuple[Array, Array]:
    """For each repeat and row: the offset of its pixel, or 0, and whether that is in the image."""
    w = Windows(*numbers)
    repeat, row = (lax.broadcasted_iota(np.int32, (count, SIDE, 1), axis) for axis in (0, 1))
    stride_w, filter_w, filter_h = (jnp.maximum(n, 1) for n in (w.stride_w, w.filter_w, w.filter_h))
    across = jnp.maximum(w.slack // stride_w + 1, 1)
    window = (w.left_top_w + w.left) // stride_w + row + SIDE * repeat * w.repeat_mode
    tap = (w.c1_index * filter_h + w.fetch_filter_h) * filter_w + w.fetch_filter_w + repeat
    moving = tap // (filter_h * filter_w), tap // filter_w % filter_h, tap % filter_w
    fixed = w.c1_index, w.fetch_filter_h, w.fetch_filter_w
    c1, kh, kw = (jnp.where(w.repeat_mode == 0, *pair) for pair in zip(moving, fixed, strict=True))
    y = w.left_top_h + window // across * w.stride_h + kh * w.dilation_filter_h
    x = window % across * stride_w - w.left + kw * w.dilation_filter_w
    inside = (y >= 0) & (y < w.l1_h) & (x >= 0) & (x < w.l1_w)
    return jnp.where(inside, ((c1 * w.l1_h + y) * w.l1_w + x) * channels, 0), inside


def _located(
    machine: Machine, image: Region, columns: Region, numbers: Sequence[Operand]
) -> tuple[Region, Region, Any, Any]:
    """The image, in the shape of the columns; the columns; and what `_pixels` gives."""
    (columns,) = fit(machine, [columns], MAX_REPEATS)
    count, _, channels = columns.shape
    places = machine.recorder.compute_all(
        "address", _pixels, *numbers, count=count, channels=channels
    )
    pixels = image.having(Axis(columns.counts[0], 0), Axis(SIDE, 0), Axis(channels, 1))
    return pixels, columns, places[0], places[1]


def _run_load3d(
    machine: Machine, dst: Region, src: Region, fill: Operand, numbers: Sequence[Operand]
) -> None:
    if dst.counts[0] != 0:
        src, dst, index, inside = _located(machine, src, dst, numbers)
        pixels = machine.memory.read(src, index=index)
        write_result(machine, dst, jnp.where, (inside, pixels, fill), {})


def _run_col2img(machine: Machine, src: Region, dst: Region, numbers: Sequence[Operand]) -> None:
    if src.counts[0] == 0:
        return
    dst, src, index, inside = _located(machine, dst, src, numbers)
    columns = machine.memory.read(src)
    if dst.dtype == "float32" and not machine.overflow_flag:
        machine.memory.write(dst, columns, inside, "add", index)
        return
    operands = machine.memory.read(dst, index=index), columns
    options = {"formula": jnp.add, "dtype": np.dtype(dst.dtype)}
    write_result(machine, dst, rounded, operands, options, inside, index)


# fmt: off
@instruction(GROUP, _PIXELS, last="310P",
             unconfirmed="The parameters' names, that `jump_stride` counts fractals, and that mode "
             "0 carries on into the next channel group.")
def load3dv1(t: Builder, dst: Tensor, src: Tensor, pad: Sequence[Whole], l1_h: Whole, l1_w: Whole,
             c1_index: Whole, fetch_filter_w: Whole, fetch_filter_h: Whole, left_top_w: Whole,
             left_top_h: Whole, stride_w: Whole, stride_h: Whole, filter_w: Whole, filter_h: Whole,
             dilation_filter_w: Whole, dilation_filter_h: Whole, jump_stride: Whole,
             repeat_mode: Whole, repeat_time: Whole, csize: int = 0, pad_value: Number = 0) -> None:
    """Image to columns, from `[C1, l1_h, l1_w, K0]` in L1 to UB or L0A. Each repeat writes one tap
    of 16 windows; the next takes the next tap in mode 0, the next 16 windows in mode 1. `pad` is
    left, right, top, bottom, and reads as `pad_value`."""
    dtype = require_dtype(t, _PIXELS, dst=dst, src=src)
    if not is_same(csize, 0) or dst._storage.memory is L0B:
        raise t.error("no description of the layout with csize=1, or in L0B, is published.",
                      "Load into UB or L0A with csize=0, and pad the channels to a block.")
    numbers = _windows(t, pad, l1_h, l1_w, c1_index, fetch_filter_w, fetch_filter_h, left_top_w,
                       left_top_h, stride_w, stride_h, filter_w, filter_h, dilation_filter_w,
                       dilation_filter_h, repeat_mode)
    count, channels = t.parameter("repeat_time", repeat_time, 1, MAX_REPEATS), per_block(dtype)
    step = t.parameter("jump_stride", jump_stride, 1, 127) * SIDE * channels
    alignment = BLOCK_BYTES if dst._storage.memory is UB else FRACTAL_BYTES
    target = lanes(t, "dst", dst, ((count, step), (SIDE, channels), (channels, 1)), (UB, L0A), True,
                   alignment)
    fill = number(pad_value, "load3dv1: pad_value")
    if dtype == "float16" and not isinstance(fill, Expr) and np.isfinite(fill):
        fill = min(max(fill, -HALF_MAX), HALF_MAX)
    source = lanes(t, "src", src, (), (L1,), active=((count, 0),))
    t.call(_run_load3d, target, source, scalar_operand(t, "pad_value", fill, dtype), numbers)


@instruction(GROUP, FLOATS, last="310P",
             unconfirmed="The parameters' names, float16, and that what falls outside the image is "
             "dropped.")
def col2img(t: Builder, dst: Tensor, src: Tensor, pad: Sequence[Whole], l1_h: Whole, l1_w: Whole,
            fetch_filter_w: Whole, fetch_filter_h: Whole, left_top_w: Whole, left_top_h: Whole,
            stride_w: Whole, stride_h: Whole, filter_w: Whole, filter_h: Whole,
            dilation_filter_w: Whole, dilation_filter_h: Whole, repeat_time: Whole) -> None:
    """The reverse of `load3dv1` in mode 1: add one tap of `16 * repeat_time` windows into the
    image `dst`, which is `[l1_h, l1_w, 16]`."""
    require_dtype(t, FLOATS, dst=dst, src=src)
    numbers = _windows(t, pad, l1_h, l1_w, 0, fetch_filter_w, fetch_filter_h, left_top_w,
                       left_top_h, stride_w, stride_h, filter_w, filter_h, dilation_filter_w,
                       dilation_filter_h, 1)
    count = t.parameter("repeat_time", repeat_time, 1, MAX_REPEATS)
    source = lanes(t, "src", src, ((count, SIDE * SIDE), (SIDE, SIDE), (SIDE, 1)))
    target = lanes(t, "dst", dst, (), is_target=True, active=((count, 0),))
    t.call(_run_col2img, source, target, numbers)


@instruction(GROUP, _PIXELS, unconfirmed="8-bit data.")
def vmrgch(t: Builder, dst: Tensor, src: Tensor, repeat_times: Whole) -> None:
    """Keep the first quarter of each of a repeat's 8 blocks, and pack those densely."""
    block = per_block(require_dtype(t, _PIXELS, dst=dst, src=src))
    count, kept = t.parameter("repeat_times", repeat_times, 1, MAX_REPEATS), block // 4
    target = lanes(t, "dst", dst, ((count, 8 * kept), (8, kept), (kept, 1)), is_target=True)
    apply(t, identity, target, lanes(t, "src", src, ((count, 8 * block), (8, block), (kept, 1))))


@instruction(GROUP, since("310P", ["float16"]), last="310P",
             unconfirmed="The parameters' names, and that each product and sum is rounded.")
def vbi(t: Builder, mask: Mask, dst: Tensor, src0: Tensor, src1: Tensor, src0_offset: Tensor,
        dst_blk_stride: Whole, vertical_repeat_times: Whole, horizontal_repeat_times: Whole,
        repeat_mode: int, vertical_repeat_offset: Whole) -> None:
    """Each vertical repeat sums, over its horizontal repeats, 8 blocks of `src0` at the byte
    offsets `src0_offset`, times weights from `src1`: one for each repeat in mode 0, one for each
    block in mode 1. Results lie `vertical_repeat_offset` elements apart."""
    require_dtype(t, ["float16"], dst=dst, src0=src0, src1=src1)
    require_dtype(t, ("int32", "uint32"), src0_offset=src0_offset)
    (run,) = repeats(t, "float16", mask, vertical_repeat_times)
    across = t.parameter("horizontal_repeat_times", horizontal_repeat_times, 1, MAX_REPEATS)
    step = t.parameter("vertical_repeat_offset", vertical_repeat_offset, 128, 2**31 - 1)
    blk = t.parameter("dst_blk_stride", dst_blk_stride, 0, LONG_STRIDE) * SIDE
    first = (run.count, step), (1, 1)
    target = lanes(t, "dst", dst, ((run.count, step), (8, blk), (SIDE, 1)), is_target=True,
                   active=first)
    tables, per_block_weights = [], t.fixed("repeat_mode", repeat_mode, 0, 1)
    for role, table, width in (("src0_offset", src0_offset, 8),
                               ("src1", src1, 8 if per_block_weights else 1)):
        axes = (run.count, across * width), (width, 1)
        tables.append(lanes(t, role, table, axes, active=(axes[0], (across, width))))
    t.call(_run_vbi, run.mask, size_term(across), target, *tables, lanes(t, "src0", src0, ()))
# fmt: on


def _block_starts(offsets: Array) -> Array:
    return offsets.astype(np.int32)[..., None] // 2


def _weighted(total: Array, blocks: Array, weights: Array, overflow: Overflow) -> Array:
    product = narrow(widen(blocks) * widen(weights)[..., None], total.dtype, overflow)
    return narrow(widen(total) + widen(product).reshape(total.shape), total.dtype, overflow)


def _run_vbi(
    machine: Machine, mask: tuple[Index, ...], across: Index, dst: Region, *sources: Region
) -> None:
    recorder, memory, (offsets, weights, image) = machine.recorder, machine.memory, sources
    active, (dst,) = narrowed(machine, mask, [dst], in_blocks=True)
    blocks = active.count // SIDE

    def step(table: Region, h: Index) -> Region:
        rows, (width, _) = table.axes
        moved = table._replace(offset=table.offset + h * width)
        return moved.having(rows, Axis(scalars.minimum(blocks, width), 1))

    def body(dst: Region, offsets: Region, weights: Region) -> None:
        sums = Buffer("vbi", (dst.shape[0], active.width), np.dtype(np.float16), FLAGS.scope)
        recorder.store(Window.whole(sums), 0)
        pixels = image.having(Axis(dst.counts[0], 0), Axis(blocks, 0), Axis(SIDE, 1))
        with recorder.loop(across, "repeat") as h:
            index = recorder.compute("address", _block_starts, memory.read(step(offsets, h)))
            terms = memory.read(pixels, index=index), memory.read(step(weights, h))
            mode = "saturate" if machine.saturates else "ieee"
            total = recorder.load(Window.whole(sums))
            total = recorder.compute(machine.name, _weighted, total, *terms, overflow=mode)
            recorder.store(Window.whole(sums), total)
        memory.write(dst, recorder.load(Window.whole(sums)), active.bits)

    if active.width:
        sweep(machine, (dst, offsets, weights), body)
