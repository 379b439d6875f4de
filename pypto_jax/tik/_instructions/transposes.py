"""Transposes of 16x16 matrices, of scattered blocks and of channels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._ascend.chips import ITEMSIZE
from ...tracing.ir.errors import KernelTypeError
from .._elaborate.machine import Machine
from .._elaborate.memory import Axis, Region
from .._elaborate.sweeps import run_function, run_whole, sweep
from .._record.builder import Builder
from .._record.expr import Whole, whole
from .._record.tensor import Tensor, lanes, require_dtype
from .declare import apply, instruction, since
from .vector import LONG_STRIDE, MAX_REPEATS, per_block

GROUP = "Transposes"
SIDE = 16
_16_BIT = ("float16", "int16", "uint16")
_SCATTERED = since("310", ("int8", "uint8", *_16_BIT)) | since(
    "310P", ("float32", "int32", "uint32")
)


def transposed(x: Array) -> Array:
    """Each repeat's matrix, transposed and written row by row in the same shape."""
    return jnp.swapaxes(x, 1, 2).reshape(x.shape)


@instruction(GROUP, _16_BIT)
def vtranspose(t: Builder, dst: Tensor, src: Tensor) -> None:
    """Transpose one contiguous 16x16 matrix."""
    vec_trans(t, dst, src, 1, 0, 0)


@instruction(GROUP, _16_BIT)
def vec_trans(
    t: Builder,
    dst: Tensor,
    src: Tensor,
    repeat_times: Whole,
    dst_rep_stride: Whole,
    src_rep_stride: Whole,
) -> None:
    """Transpose a 16x16 matrix in each repeat. The strides count matrices."""
    require_dtype(t, _16_BIT, dst=dst, src=src)
    count = t.parameter("repeat_times", repeat_times, 1, 4095)
    operands = []
    for role, tensor, stride in (("dst", dst, dst_rep_stride), ("src", src, src_rep_stride)):
        step = t.parameter(f"{role}_rep_stride", stride, 0, 4095) * SIDE * SIDE
        axes = (count, step), (SIDE, SIDE), (SIDE, 1)
        operands.append(lanes(t, role, tensor, axes, is_target=role == "dst"))
    apply(t, transposed, *operands)


def _joined(rows: Sequence[Region]) -> Region | None:
    """The rows as one region, if they are evenly spaced in one tensor."""
    first, gap = rows[0], rows[1].offset - rows[0].offset
    is_even = all(
        row == first._replace(offset=first.offset + k * gap) for k, row in enumerate(rows)
    )
    if not is_even or not isinstance(gap, int) or gap < 0:
        return None
    return first.having(first.axes[0], Axis(SIDE, gap), first.axes[1])


def _transposed_rows(*rows: Array) -> list[Any]:
    return list(jnp.unstack(transposed(jnp.stack(rows, axis=1)), axis=1))


def _run_scatter(machine: Machine, *rows: Region) -> None:
    dst, src = _joined(rows[:SIDE]), _joined(rows[SIDE:])
    if dst and src:
        run_function(machine, transposed, (), dst, src)
        return

    def body(*rows: Region) -> None:
        sources = map(machine.memory.read, rows[SIDE:])
        results = machine.recorder.compute_all(machine.name, _transposed_rows, *sources)
        for row, result in zip(rows[:SIDE], results, strict=True):
            machine.memory.write(row, result)

    sweep(machine, rows, body, in_order=True)


@instruction(GROUP, _SCATTERED, "vnchwconv", "`vec_trans_scatter`, under its older name.")
@instruction(GROUP, _SCATTERED)
def vec_trans_scatter(
    t: Builder,
    dst_high_half: bool,
    src_high_half: bool,
    dst_list: Sequence[Tensor],
    src_list: Sequence[Tensor],
    repeat_times: Whole,
    dst_rep_stride: Whole,
    src_rep_stride: Whole,
) -> None:
    """Transpose the 16 blocks at `src_list` into the 16 at `dst_list`; for 8-bit data, the chosen
    halves of them. When `repeat_times` is 1, the strides are added once to the addresses."""
    count = t.parameter("repeat_times", repeat_times, 1, MAX_REPEATS)
    sides = (
        ("dst", dst_list, dst_high_half, dst_rep_stride),
        ("src", src_list, src_high_half, src_rep_stride),
    )
    for role, tensors, _, _ in sides:
        if not isinstance(tensors, list | tuple) or len(tensors) != SIDE:
            raise t.error(f"{role}_list must be a list of 16 tensors.", kind=KernelTypeError)
    named = {f"{side[0]}_list[{k}]": x for side in sides for k, x in enumerate(side[1])}
    dtype = require_dtype(t, [*_SCATTERED], **named)
    width = min(per_block(dtype), SIDE)
    rows = []
    for role, tensors, is_high, stride in sides:
        step = t.parameter(f"{role}_rep_stride", stride, 0, LONG_STRIDE) * per_block(dtype)
        skip = whole(count == 1, "repeat_times") * step + SIDE * (
            ITEMSIZE[dtype] == 1 and bool(is_high)
        )
        axes, alignment = ((count, step), (width, 1)), width * ITEMSIZE[dtype]
        place: dict[str, Any] = {"is_target": role == "dst", "alignment": alignment, "skip": skip}
        rows += [lanes(t, f"{role}_list", tensor, axes, **place) for tensor in tensors]
    t.call(_run_scatter, *rows)


@instruction(GROUP, since("310P", [*_SCATTERED]), unconfirmed="The whole instruction.")
def v4dtrans(
    t: Builder, chw2hwc: bool, dst: Tensor, src: Tensor, m_len: Whole, channels: Whole
) -> None:
    """`(channels, m_len)` to `(m_len, channels)` if `chw2hwc`, else the reverse."""
    require_dtype(t, [*_SCATTERED], dst=dst, src=src)
    sizes = t.parameter("channels", channels, 1, 4095), t.parameter("m_len", m_len, 1, 4095)
    rows, columns = sizes if chw2hwc else sizes[::-1]
    target = lanes(t, "dst", dst, ((columns, rows), (rows, 1)), is_target=True)
    t.call(
        run_whole, jnp.transpose, (), target, lanes(t, "src", src, ((rows, columns), (columns, 1)))
    )
