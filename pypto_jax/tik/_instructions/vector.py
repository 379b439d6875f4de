"""The vector model: masks, repeats, block strides and repeat strides.

Lane `j` of repeat `r` is element `start + (r * rep_stride + j // E * blk_stride) * E + j % E`,
where a block holds `E` elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._ascend.chips import BLOCK_BYTES, ITEMSIZE, REPEAT_BYTES
from ...tracing.ir import scalars
from ...tracing.ir.program import Operand, Role
from ...tracing.ir.scalars import Index, Value
from .._elaborate.machine import Machine
from .._elaborate.memory import Axis, Region, recast
from .._elaborate.overflow import write_result
from .._elaborate.sweeps import sweep
from .._record.builder import Builder, Reach, size_term
from .._record.expr import Expr, Integer, Whole, is_same, number, whole
from .._record.tensor import Tensor, lanes, require_tensor
from .._tree import Addressing, Const, ScalarOp, Term

MAX_REPEATS = 255
SHORT_STRIDE, LONG_STRIDE = 255, 65535
# A count of lanes, or their bits as `[high, low]`.
Mask = Whole | Sequence[Whole]


def per_block(dtype: str) -> int:
    return BLOCK_BYTES // ITEMSIZE[dtype]


def per_repeat(dtype: str) -> int:
    return REPEAT_BYTES // ITEMSIZE[dtype]


class Repeats(NamedTuple):
    """A run of repeats that share a mask, after `done` earlier ones of the same call."""

    t: Builder
    mask: tuple[Term, ...]  # A count of lanes, or two words of bits.
    count: Integer  # type: ignore[assignment]
    width: int
    used: Integer  # Just past the last active lane.
    done: Integer = 0

    @property
    def is_tail(self) -> bool:
        return not is_same(self.done, 0)

    def operand(
        self,
        role: str,
        tensor: Tensor,
        blk_stride: Whole,
        rep_stride: Whole,
        most: int = LONG_STRIDE,
        is_target: bool = False,
    ) -> Addressing:
        t = self.t
        block = min(per_block(require_tensor(t, role, tensor).dtype), self.width)
        blk = t.parameter(f"{role}_blk_stride", blk_stride, 0, most) * block
        rep = t.parameter(f"{role}_rep_stride", rep_stride, 0, most) * per_block(tensor.dtype)
        axes = (self.count, rep), (self.width // block, blk), (block, 1)
        last = self.used - 1
        active = (self.count, rep), (last // block + 1, blk), (last % block + 1, 1)
        return lanes(
            t, role, tensor, axes, is_target=is_target, skip=self.done * rep, active=active
        )


def repeats(
    t: Builder,
    dtype: str,
    mask: Mask,
    repeat_times: Whole,
    stride_unit: Whole = 0,
    mask_mode: str = "normal",
    most: int = MAX_REPEATS,
) -> list[Repeats]:
    """The runs of one call, whose widest operand is of `dtype`."""
    width = per_repeat(dtype)
    if not is_same(stride_unit, 0):
        raise t.error(
            "no description of a stride_unit other than 0 is published.",
            "Give start-to-start strides in blocks, with stride_unit=0.",
        )
    if t.choice("mask_mode", mask_mode, ("normal", "counter")) == "counter":
        total = t.parameter("mask", mask, 1, 2**32 - 1)
        full, tail = total // width, total % width
        body = Repeats(t, (size_term(width),), full, width, width)
        end = Repeats(t, (size_term(tail),), whole(tail > 0, "mask"), width, tail, full)
        return [run for run in (body, end) if not is_same(run.count, 0)]
    count = t.parameter("repeat_times", repeat_times, 1, most)
    if not isinstance(mask, list | tuple):
        used = t.parameter("mask", mask, 1, width)
        return [Repeats(t, (size_term(used),), count, width, used)]
    if len(mask) != 2:
        raise t.error(f"a mask of bits is [high, low], but this one has {len(mask)} entries.")
    high, low = (_mask_word(t, word) for word in mask)
    if isinstance(high, Expr) or isinstance(low, Expr):
        used = high if isinstance(high, Expr) else low
    else:
        used = (high << 64 | low).bit_length()
        if not 0 < used <= width and t.frame.reach is not Reach.NEVER:
            raise t.error(
                f"the mask {list(mask)} must select some of the {width} lanes of {dtype}.",
                "For 32-bit data, the first word is 0.",
            )
    words = (Const(w, "size") if isinstance(w, int) else w._term for w in (high, low))
    return [Repeats(t, tuple(words), count, width, used)]


def _mask_word(t: Builder, word: Whole) -> Integer:
    word = number(word, f"{t.name}: a word of the mask")
    if isinstance(word, Expr) and "float" not in word.dtype:
        return Expr(ScalarOp("cast", (word._term,), "uint64"), "int64", word)
    return t.fixed("a word of the mask", word, -(2**63), 2**64 - 1) % 2**64


def unpack(words: Array, width: int) -> Array:
    """The first `width` bits of each row, lowest first."""
    data = recast(words, (len(words), words[0].size * words.dtype.itemsize), np.dtype(np.uint8))
    return jnp.unpackbits(data, axis=1, bitorder="little")[:, :width] != 0


def pack(flags: Array, dtype: np.dtype) -> Array:
    data = jnp.packbits(flags.reshape(len(flags), -1), axis=1, bitorder="little")
    return recast(data, (len(data), data.shape[1] // dtype.itemsize), dtype)


def _mask_bits(high: Array, low: Array, width: int) -> Array:
    return unpack(jnp.stack([low, high])[None], width)


def _first_lanes(count: Array, width: int) -> Array:
    return lax.broadcasted_iota(np.int32, (1, width), 1) < count


class Active(NamedTuple):
    """A mask, evaluated: the first `count` lanes, less those that `bits`, one row, turns off."""

    count: Index  # type: ignore[assignment]
    bits: Operand | None

    @property
    def width(self) -> int:
        return scalars.bounds(self.count)[1]


def narrowed(
    machine: Machine, mask: tuple[Index, ...], regions: Sequence[Region], in_blocks: bool = False
) -> tuple[Active, list[Region]]:
    """The vector operands, cut down to the lanes that the mask may select."""
    active = _evaluated(machine, mask, regions[0].shape[1] * regions[0].shape[2])

    def is_strided(region: Region) -> bool:
        return region.axes[1].stride != region.shape[2] and active.width > region.shape[2]

    if active.width and (in_blocks or any(map(is_strided, regions))):
        active = _in_whole_blocks(machine, active, max(region.shape[2] for region in regions))
    cut = []
    for region in regions:
        repeat, blocks, block = region.axes
        some_blocks = Axis(active.count // block.count, blocks.stride)
        axes = (some_blocks, block) if is_strided(region) else (Axis(active.count, 1),)
        cut.append(region.having(repeat, *axes))
    return active, cut


def _evaluated(machine: Machine, mask: tuple[Index, ...], width: int) -> Active:
    if len(mask) == 1:
        return Active(scalars.clamp(mask[0], 0, width), None)
    high, low = mask
    if not (isinstance(high, int) and isinstance(low, int)):
        words = (machine.scalars.array(word, "uint64") for word in mask)
        return Active(
            width, machine.recorder.compute(Role.LANE_MASK, _mask_bits, *words, width=width)
        )
    bits = (high << 64 | low) % 2**width
    flags = np.array([[bits >> j & 1 for j in range(bits.bit_length())]], bool)
    return Active(flags.size, None if flags.all() else flags)


def lane_flags(machine: Machine, mask: tuple[Index, ...], width: int) -> Operand:
    """A mask as one row of `width` booleans."""
    count, bits = _evaluated(machine, mask, width)
    if not isinstance(count, int):
        return machine.recorder.compute(Role.LANE_MASK, _first_lanes, count, width=width)
    if isinstance(bits, Value):
        return bits
    flags = np.zeros((1, width), bool)
    flags[:, :count] = True if bits is None else bits
    return flags


def _in_whole_blocks(machine: Machine, active: Active, block: int) -> Active:
    count = scalars.ceildiv(active.count, block) * block
    if count == active.count:
        return active
    width = scalars.bounds(count)[1]
    if not isinstance(active.count, int):
        bits = machine.recorder.compute(Role.LANE_MASK, _first_lanes, active.count, width=width)
        return Active(count, bits)
    flags = np.zeros((1, width), bool)
    flags[:, : active.count] = True if active.bits is None else active.bits
    return Active(count, flags)


def run_lanes(
    machine: Machine,
    function: Callable[..., Any],
    options: tuple[Any, ...],
    mask: tuple[Index, ...],
    *operands: Any,
) -> None:
    """`operands[0] = function(*operands[1:])`, lane by lane.

    A source is a vector operand, a scalar, or packed bits: a Region with two axes.
    """
    regions = [x for x in operands if isinstance(x, Region)]
    is_packed = [len(region.axes) == 2 for region in regions]
    active, vectors = narrowed(machine, mask, [r for r in regions if len(r.axes) == 3])
    memory, remaining = machine.memory, iter(vectors)

    def body(target: Region, *sources: Region) -> None:
        shape = (target.shape[0], active.width)
        shapes = {region.merged().shape for region in (target, *sources)}
        if len(shapes) == 1 and active.bits is None and not any(is_packed):
            (shape,) = shapes  # type: ignore[assignment]

        def read(region: Region, packed: bool) -> Operand:
            if not packed:
                return memory.read(region, shape)
            return machine.recorder.compute("bits", unpack, memory.read(region), width=active.width)

        loaded = map(read, sources, is_packed[1:])
        args = [next(loaded) if isinstance(x, Region) else x for x in operands[1:]]
        write_result(machine, target, function, args, dict(options), active.bits)

    if active.width:
        sweep(machine, [r if len(r.axes) == 2 else next(remaining) for r in regions], body)


def apply_lanes(
    run: Repeats, function: Callable[..., Any], dst: Addressing, *sources: Any, **fixed: Any
) -> None:
    """Record `dst = function(*sources, **fixed)` on the run's active lanes."""
    run.t.call(run_lanes, function, tuple(fixed.items()), run.mask, dst, *sources)
