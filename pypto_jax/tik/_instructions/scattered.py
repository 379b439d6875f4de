"""`scatter_v*`: vector instructions whose operands are lists of block addresses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from ..._ascend.chips import ITEMSIZE
from ...tracing.ir.errors import KernelTypeError
from ...tracing.ir.program import Role
from ...tracing.ir.scalars import Index
from .._elaborate.machine import Machine
from .._elaborate.memory import Region
from .._elaborate.overflow import write_result
from .._elaborate.sweeps import sweep
from .._record.builder import Builder
from .._record.expr import Number, Whole, ceil_div
from .._record.tensor import Tensor, lanes, require_dtype, require_tensor
from .._tree import Addressing, Typed
from .convert import SOURCES, conversion
from .declare import instruction, scalar_operand
from .elementwise import BINARY, FILLS, UNARY, WITH_SCALAR, Operation, identity, rounded
from .vector import LONG_STRIDE, Mask, lane_flags, per_block, repeats

GROUP = "Lists of blocks"
_UNCONFIRMED = "The whole instruction."


def _part(flags: Array, number: int, width: int) -> Array:
    return flags[:, number * width : (number + 1) * width]


def _run(
    machine: Machine,
    function: Callable[..., Array],
    options: Any,
    mask: tuple[Index, ...],
    *blocks: Sequence[Any],
) -> None:
    """Each of `blocks` holds one block's target, then its operands."""
    regions = [x for block in blocks for x in block if isinstance(x, Region)]
    width = regions[0].shape[1]
    flags = lane_flags(machine, mask, 8 * width)

    def body(*regions: Region) -> None:
        now = (x if x.is_target else machine.memory.read(x) for x in regions)
        loaded: list[Any] = [[next(now) if isinstance(x, Region) else x for x in b] for b in blocks]
        for k, (target, *operands) in enumerate(loaded):
            on = machine.recorder.compute(Role.LANE_MASK, _part, flags, number=k, width=width)
            write_result(machine, target, function, operands, dict(options), on)

    sweep(machine, regions, body, in_order=True)


def _first(t: Builder, role: str, tensors: Sequence[Tensor]) -> Tensor:
    if not isinstance(tensors, list | tuple) or not 1 <= len(tensors) <= 8:
        raise t.error(f"{role}_list must be a list of 1 to 8 tensors.", kind=KernelTypeError)
    return require_tensor(t, f"{role}_list[0]", tensors[0])


def _record(
    t: Builder,
    function: Callable[..., Any],
    options: dict[str, Any],
    mask: Mask,
    repeat_times: Whole,
    lists: dict[str, tuple[Sequence[Tensor], Whole]],
    numbers: Sequence[Typed] = (),
    accumulates: bool = False,
    high_half: bool = False,
) -> None:
    """`lists` holds each operand's addresses and repeat stride, `dst` first."""
    dtypes = {role: _first(t, role, tensors).dtype for role, (tensors, _) in lists.items()}
    widest = max(dtypes.values(), key=ITEMSIZE.__getitem__)
    (run,), width = repeats(t, widest, mask, repeat_times), per_block(widest)
    given = min(len(tensors) for tensors, _ in lists.values())
    needed = ceil_div(run.used, width) if isinstance(run.used, int) else given
    assert isinstance(needed, int)
    if needed > given:
        raise t.error(f"the mask covers {needed} blocks, but a list has only {given} addresses.")

    def operand(role: str, k: int) -> Addressing:
        (tensors, stride), dtype = lists[role], dtypes[role]
        require_dtype(t, [dtype], **{f"{role}_list[{k}]": tensors[k]})
        step = t.parameter(f"{role}_rep_stride", stride, 0, LONG_STRIDE) * per_block(dtype)
        skip = width * (bool(high_half) and per_block(dtype) > width)
        axes, alignment = ((run.count, step), (width, 1)), width * ITEMSIZE[dtype]
        place: dict[str, Any] = {"is_target": role == "dst", "alignment": alignment, "skip": skip}
        return lanes(t, f"{role}_list", tensors[k], axes, **place)

    blocks = []
    for k in range(needed):
        dst, *sources = (operand(role, k) for role in lists)
        blocks.append((dst, *sources, *numbers, *[dst._replace(is_target=False)] * accumulates))
    if blocks:
        t.call(_run, function, tuple(options.items()), run.mask, *blocks)


def _arithmetic(
    t: Builder,
    op: Operation,
    mask: Mask,
    repeat_times: Whole,
    *scalars: Number,
    **lists: tuple[Sequence[Tensor], Whole],
) -> None:
    firsts = {role: _first(t, role, tensors) for role, (tensors, _) in lists.items()}
    dtype = require_dtype(t, [*op.support], **firsts)
    numbers = [scalar_operand(t, "scalar", value, dtype) for value in scalars]
    options = {"formula": op.formula, "dtype": np.dtype(dtype)}
    _record(t, rounded, options, mask, repeat_times, lists, numbers, op.accumulates)


def _declare(name: str, op: Operation) -> Callable[[Any], Any]:
    summary = f"`dst = {op.result}`; lane `j` is element `j % E` of the block `list[j // E]`."
    unconfirmed = "The parameters' names." if name == "mul" else _UNCONFIRMED
    return instruction(GROUP, op.support, f"scatter_v{name}", summary, unconfirmed)


# fmt: off
def _unary(name: str, op: Operation) -> None:
    @_declare(name, op)
    def record(t: Builder, mask: Mask, dst_list: Sequence[Tensor], src_list: Sequence[Tensor],
               repeat_times: Whole, dst_rep_stride: Whole, src_rep_stride: Whole) -> None:
        _arithmetic(t, op, mask, repeat_times, dst=(dst_list, dst_rep_stride),
                    src=(src_list, src_rep_stride))


def _binary(name: str, op: Operation) -> None:
    @_declare(name, op)
    def record(t: Builder, mask: Mask, dst_list: Sequence[Tensor], src0_list: Sequence[Tensor],
               src1_list: Sequence[Tensor], repeat_times: Whole, dst_rep_stride: Whole,
               src0_rep_stride: Whole, src1_rep_stride: Whole) -> None:
        _arithmetic(t, op, mask, repeat_times, dst=(dst_list, dst_rep_stride),
                    src0=(src0_list, src0_rep_stride), src1=(src1_list, src1_rep_stride))


def _with_scalar(name: str, op: Operation) -> None:
    @_declare(name, op)
    def record(t: Builder, mask: Mask, dst_list: Sequence[Tensor], src_list: Sequence[Tensor],
               scalar: Number, repeat_times: Whole, dst_rep_stride: Whole,
               src_rep_stride: Whole) -> None:
        _arithmetic(t, op, mask, repeat_times, scalar, dst=(dst_list, dst_rep_stride),
                    src=(src_list, src_rep_stride))


@instruction(GROUP, FILLS, unconfirmed=_UNCONFIRMED)
def scatter_vector_dup(t: Builder, mask: Mask, dst_list: Sequence[Tensor], scalar: Number,
                       repeat_times: Whole, dst_rep_stride: Whole) -> None:
    """`dst = scalar`; lane `j` is element `j % E` of the block `dst_list[j // E]`."""
    dtype = require_dtype(t, [*FILLS], dst_list=_first(t, "dst", dst_list))
    number = scalar_operand(t, "scalar", scalar, dtype)
    _record(t, identity, {}, mask, repeat_times, {"dst": (dst_list, dst_rep_stride)}, [number])


@instruction(GROUP, SOURCES,
             unconfirmed="The parameters' names, and any conversion but float32 to float16.")
def scatter_vconv(t: Builder, mask: Mask, round_mode: str, dst_list: Sequence[Tensor],
                  src_list: Sequence[Tensor], repeat_times: Whole, dst_rep_stride: Whole,
                  src_rep_stride: Whole, deqscale: Number | None = None,
                  ldst_high_half: bool = False) -> None:
    """Convert each block of `src_list` into that of `dst_list`. The narrower dtype takes the low
    half of its blocks, or with `ldst_high_half` the high half."""
    firsts = _first(t, "dst", dst_list), _first(t, "src", src_list)
    function, scale, options = conversion(t, round_mode, *firsts, deqscale)
    lists = {"dst": (dst_list, dst_rep_stride), "src": (src_list, src_rep_stride)}
    _record(t, function, options, mask, repeat_times, lists, scale, high_half=ldst_high_half)
# fmt: on


for _family, _table in ((_unary, UNARY), (_binary, BINARY), (_with_scalar, WITH_SCALAR)):
    for _entry in _table.items():
        _family(*_entry)
