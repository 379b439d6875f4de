"""Packing chosen lanes together, and gathering by byte offsets."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._ascend.chips import ITEMSIZE
from ...tracing.ir import scalars
from ...tracing.ir.scalars import Index
from .._elaborate.machine import Machine
from .._elaborate.memory import Axis, Region
from .._elaborate.sweeps import fit, sweep
from .._record.builder import Builder, size_term
from .._record.expr import Whole, ceil_div, is_same
from .._record.scalar import Scalar, require_scalar
from .._record.tensor import Tensor, lanes, require_dtype
from .compare import packed_bits
from .declare import UNSIGNED, instruction, since
from .vector import MAX_REPEATS, Mask, narrowed, per_block, per_repeat, repeats, unpack

GROUP = "Compaction and gather"
_DTYPES = ("float16", "int16", "uint16", "float32", "int32", "uint32")
# The first lane and the step of each numbered pattern.
_PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}


def _every(x: Array, first: int, step: int) -> Array:
    return x.reshape(-1)[first::step]


def _chosen(x: Array, words: Array, total: Array) -> tuple[Any, Any]:
    lane = lax.iota(np.int32, x.size)
    on = unpack(words, x[0].size).reshape(-1) & (lane < total)
    place = jnp.cumsum(on, dtype=np.int32)
    packed = jnp.zeros(x.size, x.dtype).at[jnp.where(on, place - 1, x.size)]
    return packed.set(x.reshape(-1), mode="drop"), place[-1]


def _run_reduce(
    machine: Machine, src: Region, pattern: Any, dst: Region, total: Index, *counter: Any
) -> None:
    is_tensor = isinstance(pattern, Region)
    src, *bits = fit(machine, [src, *[pattern] * is_tensor], MAX_REPEATS)
    x = machine.memory.read(src)
    total = scalars.clamp(total, 0, int(np.prod(src.shape)))
    if is_tensor:
        words = machine.memory.read(bits[0])
        packed, kept = machine.recorder.compute_all(machine.name, _chosen, x, words, total)
        kept.lo, kept.hi = 0, packed.shape[0]
        count = scalars.symbol(kept)
    else:
        first, step = _PATTERNS[pattern]
        packed = machine.recorder.compute(machine.name, _every, x, first=first, step=step)
        count = scalars.ceildiv(total - first, step)
    target = dst.having(Axis(count, 1))
    if target.shape != packed.shape:
        packed = machine.recorder.compute("slice", _start, packed, size=target.shape[0])
    machine.memory.write(target, packed)
    for scalar in counter:
        machine.assign(scalar, count)


def _start(x: Array, size: int) -> Array:
    return x[:size]


# fmt: off
@instruction(GROUP, since("310P", _DTYPES),
             unconfirmed="The parameters' names. In counter mode, `repeat_times` is ignored, and "
             "the pattern's bits are consecutive if it or `src1_rep_stride` is 1.")
def vreduce(t: Builder, mask: Mask, dst: Tensor, src0: Tensor, src1_pattern: Tensor | int,
            repeat_times: Whole, src0_blk_stride: Whole, src0_rep_stride: Whole,
            src1_rep_stride: Whole, stride_unit: int = 0, rsvd_scalar: Scalar | None = None,
            mask_mode: str = "normal") -> None:
    """Pack the chosen lanes densely, and store their count in `rsvd_scalar`. The pattern is a bit
    tensor, or 1 for even lanes, 2 for odd, 3 to 6 for `j % 4 == pattern - 3`, 7 for all."""
    dtype = require_dtype(t, _DTYPES, dst=dst, src0=src0)
    width, is_counter = per_repeat(dtype), mask_mode == "counter"
    t.choice("mask_mode", mask_mode, ("normal", "counter"))
    (run,) = repeats(t, dtype, width, 1 if is_counter else repeat_times, stride_unit)
    total = t.parameter("mask", mask, 1, 2**32 - 1) if is_counter else run.count * width
    is_one_repeat = is_counter and is_same(repeat_times, 1)
    if is_counter:
        run = run._replace(count=ceil_div(total, width), used=1)
    if is_one_repeat:
        src0_rep_stride = src0_blk_stride * 8
    source = run.operand("src0", src0, src0_blk_stride, src0_rep_stride)
    pattern: Any
    if isinstance(src1_pattern, Tensor):
        block = per_block(require_dtype(t, UNSIGNED, src1_pattern=src1_pattern))
        step = t.parameter("src1_rep_stride", src1_rep_stride, 0, 65535) * block
        # Operators that filter by a comparison's bits pass a stride of 1 in counter mode.
        is_dense = is_one_repeat or (is_counter and is_same(src1_rep_stride, 1))
        pattern = packed_bits(t, "src1_pattern", src1_pattern, run, None if is_dense else step)
    else:
        pattern = t.fixed("src1_pattern", src1_pattern, 1, max(_PATTERNS))
    kept: Any = 0
    if isinstance(pattern, int):
        kept = ceil_div(total - _PATTERNS[pattern][0], _PATTERNS[pattern][1])
    target = lanes(t, "dst", dst, (), is_target=True, active=((kept, 1),))
    counter = [] if rsvd_scalar is None else [require_scalar(t, "rsvd_scalar", rsvd_scalar)]
    t.call(_run_reduce, source, pattern, target, size_term(total), *(s._target() for s in counter))


@instruction(GROUP, since("310P", _DTYPES), unconfirmed="The whole instruction.")
def vgather(t: Builder, mask: Mask, dst: Tensor, src: Tensor, offsets: Tensor, repeat_times: Whole,
            dst_rep_stride: Whole, base_addr: Whole = 0, stride_unit: int = 0,
            mask_mode: str = "normal") -> None:
    """Each lane reads `src` at the byte offset `base_addr + offsets[k]`."""
    dtype = require_dtype(t, _DTYPES, dst=dst, src=src)
    require_dtype(t, ("int32", "uint32"), offsets=offsets)
    base = size_term(t.parameter("base_addr", base_addr, 0, 2**31 - 1))
    for run in repeats(t, dtype, mask, repeat_times, stride_unit, mask_mode):
        target = run.operand("dst", dst, 1, dst_rep_stride, is_target=True)
        places = run.operand("offsets", offsets, 1, run.width // per_block("int32"))
        t.call(_run_gather, run.mask, target, places, lanes(t, "src", src, ()), base)
# fmt: on


def _element_numbers(offsets: Array, base: Array, itemsize: int) -> Array:
    return (offsets.astype(np.int32) + base.astype(np.int32)) // itemsize


def _run_gather(
    machine: Machine,
    mask: tuple[Index, ...],
    dst: Region,
    offsets: Region,
    src: Region,
    base: Index,
) -> None:
    active, regions = narrowed(machine, mask, (dst, offsets))
    memory, itemsize = machine.memory, ITEMSIZE[src.dtype]

    def body(dst: Region, offsets: Region) -> None:
        places = memory.read(offsets)
        index = machine.recorder.compute(
            "address", _element_numbers, places, base, itemsize=itemsize
        )
        anywhere = src.having(*(Axis(count, 0) for count in dst.counts))
        memory.write(dst, memory.read(anywhere, index=index), active.bits)

    if active.width:
        sweep(machine, regions, body, in_order=dst.storage is src.storage)
