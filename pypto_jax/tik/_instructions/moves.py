"""Data movement: bursts, gaps, padding and atomic add."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._ascend.chips import BLOCK_BYTES, GM, ITEMSIZE, L1, L1OUT, UB, Memory
from ...tracing.ir import scalars
from ...tracing.ir.errors import KernelError, KernelTypeError, user_location
from ...tracing.ir.program import Operand
from ...tracing.ir.scalars import Index
from .._elaborate.machine import Machine
from .._elaborate.memory import Axis, Region, reach
from .._elaborate.overflow import write_result
from .._elaborate.sweeps import fit, is_recurrent, sweep
from .._record.addresses import Movable, PointedAt, resolved
from .._record.builder import Builder, offset_term
from .._record.expr import (
    Expr,
    Integer,
    Number,
    Whole,
    all_of,
    ceil_div,
    is_same,
    round_up,
    term_of,
)
from .._record.tensor import Tensor, lanes, require_dtype, require_tensor
from .._tree import ZERO, Addressing, Assign, ElementRead, Typed
from .convert import convert, dequantised
from .declare import ALL, instruction, scalar_operand, since
from .vector import per_block

GROUP = "Data movement"
MAX_BURSTS, MAX_BLOCKS = 4095, 65535
ATOMIC_DTYPES = {1: "float32", 2: "float16", 3: "int16", 4: "int32", 5: "int8"}
_ROUTES = ((GM, UB), (UB, GM), (UB, UB), (GM, L1), (UB, L1), (L1, UB), (L1OUT, UB), (UB, L1OUT))
# What `burst` counts, in elements, on the way into and out of L1OUT.
_L1OUT_UNITS = {"": 256, "m": 256, "v": 16}


def sweep_bursts(machine: Machine, dst: Region, src: Region, body: Callable[..., None]) -> None:
    """Call `body(dst, src)` on the bursts. Both regions have an axis of bursts, then of lanes."""
    bursts, length = dst.counts
    are_apart = machine.memory.buffers[dst.storage] is not machine.memory.buffers[src.storage]

    def one_burst(*regions: Region) -> None:
        flat = [region.having(Axis(regions[0].counts[0] * length, 1)) for region in regions]
        if is_recurrent(machine, flat):
            body(*fit(machine, flat))
        else:
            sweep(machine, flat, body)

    if bursts == 1 or (are_apart and dst.axes[0].stride == length == src.axes[0].stride):
        one_burst(dst, src)
    elif isinstance(length, int):
        sweep(machine, (dst, src), body)
    else:
        sweep(machine, (dst, src), one_burst, in_order=True)


def run_move(machine: Machine, dst: Region, src: Region, atomic_mode: Index) -> None:
    def move(mode: Any) -> None:
        def body(dst: Region, src: Region) -> None:
            machine.memory.write(dst, machine.memory.read(src, dst.merged().shape), mode=mode)

        sweep_bursts(machine, dst, src, body)

    if atomic_mode == 0:
        move("set")
        return
    own = next((mode for mode, dtype in ATOMIC_DTYPES.items() if dtype == dst.dtype), 0)
    error = KernelError(
        f"{machine.name} moves {dst.dtype} to {dst.storage.name} while set_atomic_add is on for "
        "another dtype.",
        f"Call set_atomic_add(0) first, or choose the mode for the dtype: {ATOMIC_DTYPES}.",
        machine.recorder.where,
    )
    is_off = scalars.equal(atomic_mode, 0)
    machine.require(scalars.maximum(is_off, scalars.equal(atomic_mode, own)), error)
    if is_off == 0:
        move("add")
        return
    for arm, mode in zip(machine.recorder.branch(is_off), ("set", "add"), strict=True):
        with arm:
            move(mode)


def run_converting_move(machine: Machine, dst: Region, src: Region, *scale: Operand) -> None:
    def body(dst: Region, src: Region) -> None:
        value = machine.memory.read(src, dst.merged().shape)
        fixed = {} if scale else {"mode": "none", "dtype": np.dtype(dst.dtype)}
        write_result(machine, dst, dequantised if scale else convert, (value, *scale), fixed)

    sweep_bursts(machine, dst, src, body)


def _route(t: Builder, dst: Tensor, src: Tensor, routes: Any = _ROUTES) -> tuple[Memory, Memory]:
    route = (
        require_tensor(t, "src", src)._storage.memory,
        require_tensor(t, "dst", dst)._storage.memory,
    )
    if route not in routes:
        legal = ", ".join(f"{a.label} to {b.label}" for a, b in routes)
        raise t.error(
            f"no move goes from {route[0].label} ({src.name}) to {route[1].label} ({dst.name}).",
            f"It moves {legal}.",
        )
    return route


def _bursts(
    t: Builder,
    role: str,
    tensor: Tensor,
    count: Integer,
    length: Integer,
    gap: Integer,
    **rest: Any,
) -> Addressing:
    memories = (tensor._storage.memory,)
    axes = (count, length + gap), (length, 1)
    operand = lanes(t, role, tensor, axes, memories, is_target=role == "dst", **rest)
    if isinstance(tensor, PointedAt):
        t.call(_require_inside, operand, term_of(tensor._end))
    return operand


def _leaves_array(name: str, verb: str) -> tuple[str, str]:
    cause = f"{name} {verb} outside the array that this entry of the TensorAddrList points at."
    return cause, "Pass a larger array, or check that the entry is among those passed."


def _require_inside(machine: Machine, region: Region, end: Index) -> None:
    """The listed arrays lie side by side, so a write past one must not go unnoticed."""
    last = (region.offset + reach(region.axes)) * ITEMSIZE[region.dtype]
    holds = scalars.minimum(scalars.less(last, end + BLOCK_BYTES), scalars.nonzero(end))
    for count in region.counts:
        holds = scalars.maximum(holds, scalars.equal(count, 0))
    if region.is_target:
        error = KernelError(*_leaves_array(machine.name, "writes"), machine.recorder.where)
        machine.require(holds, error)
    else:
        machine.recorder.expect(holds, functools.partial(_leaves_array, machine.name, "reads"))


def _in_one_dtype(dst: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
    """A move between dtypes copies the bytes."""
    dtype = min(dst.dtype, src.dtype, key=ITEMSIZE.__getitem__)
    return (
        (dst, src) if dst.dtype == src.dtype else (dst._as_address(dtype), src._as_address(dtype))
    )


def _copy(t: Builder, dst: Addressing, src: Addressing) -> None:
    t.call(run_move, dst, src, t.atomic_mode if dst.storage.memory is GM else ZERO)


@instruction(
    GROUP,
    unconfirmed='`block_mode="v"` counts rows of 16 elements in L1OUT, and `dst_stride` counts '
    "blocks on the way out of L1OUT.",
)
def tensor_mov(
    t: Builder,
    dst: Movable,
    src: Movable,
    block_mode: str,
    nburst: Whole,
    burst: Whole,
    dst_stride: Whole,
    src_stride: Whole,
    deqscale: Number | None = None,
) -> None:
    """`data_move`, with the destination's gap first."""
    dst, src = resolved(t, dst, src)
    source, goal = route = _route(t, dst, src)
    if L1OUT not in route:
        dst, src = _in_one_dtype(dst, src)
    t.choice("block_mode", block_mode, [*_L1OUT_UNITS])
    count = t.parameter("nburst", nburst, 1, MAX_BURSTS)
    burst = t.parameter("burst", burst, 1, MAX_BLOCKS)
    unit = _L1OUT_UNITS[block_mode] if L1OUT in route else per_block(src.dtype)
    dst_gap = t.parameter("dst_stride", dst_stride, 0, MAX_BLOCKS)
    dst_gap *= unit if goal is L1OUT else per_block(dst.dtype)
    src_gap = t.parameter("src_stride", src_stride, 0, MAX_BLOCKS)
    src_gap *= unit if source is L1OUT else per_block(src.dtype)
    converts = source is L1OUT and dst.dtype == "float16" and src.dtype in ("float32", "int32")
    if not converts:
        require_dtype(t, ALL, dst=dst, src=src)
    if (deqscale is not None) != (converts and src.dtype == "int32"):
        raise t.error(
            "deqscale goes with a move from int32 in L1OUT to float16, and with no other.",
            kind=KernelTypeError,
        )
    target = _bursts(t, "dst", dst, count, burst * unit, dst_gap)
    origin = _bursts(t, "src", src, count, burst * unit, src_gap)
    if converts:
        scale = (
            []
            if deqscale is None
            else [scalar_operand(t, "deqscale", deqscale, "float32", "float16")]
        )
        t.call(run_converting_move, target, origin, *scale)
    else:
        _copy(t, target, origin)


@instruction(GROUP, unconfirmed="To or from L1OUT, the stride in UB counts blocks.")
def data_move(
    t: Builder,
    dst: Movable,
    src: Movable,
    sid: Whole,
    nburst: Whole,
    burst: Whole,
    src_stride: Whole,
    dst_stride: Whole,
    *args: Any,
    **argv: Any,
) -> None:
    """Copy `nburst` bursts of `burst` blocks; the strides are the gaps between bursts. Bytes are
    not converted, whatever the dtypes. To or from L1OUT, `burst` and that side's stride count
    16x16 fractals. Out of it, a float16 `dst` converts from float32, or from int32 times
    `deqscale=`."""
    t.parameter("sid", sid, 0, 15)
    if argv.get("relu"):
        raise t.error("no description of relu= is published.", "Use vec_relu, or fixpipe.")
    tensor_mov(t, dst, src, "", nburst, burst, dst_stride, src_stride, argv.get("deqscale"))


@instruction(
    GROUP,
    since("310B", ALL),
)
def data_move_pad(
    t: Builder,
    dst: Movable,
    src: Movable,
    nburst: Whole,
    burst: Whole,
    dst_gap: Whole,
    src_gap: Whole,
    right_padding: Whole = 0,
    left_padding: Whole = 0,
    padding_value: Number | None = None,
) -> None:
    """Copy `nburst` bursts of `burst` bytes between GM and UB. The gap in GM counts bytes and
    the gap in UB blocks. Paddings count elements of `padding_value`, added on the way in.
    Filler then completes each burst's last block: `padding_value`, or with no paddings the burst's
    first element."""
    dst, src = resolved(t, dst, src)
    is_inward = _route(t, dst, src, _ROUTES[:2])[0] is GM
    dtype = require_dtype(t, ALL, dst=dst, src=src)
    count, size = t.parameter("nburst", nburst, 1, MAX_BURSTS), ITEMSIZE[dtype]
    burst = t.parameter("burst", burst, 1, 2**21 - 1)
    gaps = [t.parameter(*gap, 0, 2**32 - 1) for gap in (("dst_gap", dst_gap), ("src_gap", src_gap))]
    ub_gap, gm_gap = gaps if is_inward else gaps[::-1]
    left = t.parameter("left_padding", left_padding, 0, BLOCK_BYTES // size)
    right = t.parameter("right_padding", right_padding, 0, BLOCK_BYTES // size)
    if not is_inward and not (is_same(left, 0) and is_same(right, 0)):
        raise t.error("padding is added only on the way from GM to UB.")
    pitch = round_up(burst + (left + right) * size, BLOCK_BYTES) + ub_gap * BLOCK_BYTES
    if size == 8 and not isinstance(padding_value, Expr) and padding_value:
        raise t.error(f"for {dtype}, padding_value can only be 0.")

    def rows(tensor: Tensor, width: Integer, skip: Integer, is_target: bool = True) -> Addressing:
        axes = (count, pitch // ITEMSIZE[tensor.dtype]), (width, 1)
        return lanes(t, "dst", tensor, axes, is_target=is_target, alignment=1, skip=skip)

    def fill(width: Integer, skip: Integer, value: Addressing | Typed) -> None:
        if not is_same(width, 0):
            t.call(_run_fill, rows(dst, width, skip), value)

    def to_boundary(elements: Integer) -> Integer:
        return (per_block(dtype) - elements % per_block(dtype)) % per_block(dtype)

    if is_inward:
        with t.when(left + right != 0):
            value = _padding(t, padding_value, dtype)
            end = left + ceil_div(burst, size) + right
            fill(left, 0, value)
            fill(
                right + to_boundary(end) + ceil_div(burst % size, size), left + burst // size, value
            )

    def copy(dst: Tensor, src: Tensor, unit: int) -> None:
        length, skip = burst // unit, left * (size // unit)
        dst_gap, src_gap = (pitch // unit - length, gm_gap // unit)[:: 1 if is_inward else -1]
        aligned = BLOCK_BYTES if is_same(skip, 0) else 1
        target = _bursts(t, "dst", dst, count, length, dst_gap, skip=skip, alignment=aligned)
        _copy(t, target, _bursts(t, "src", src, count, length, src_gap))

    # Bytes that are no whole number of elements move as bytes.
    with t.when(burst % size + (0 if is_same(count, 1) else gm_gap % size) == 0):
        copy(dst, src, size)
    with t.when(True, follows=True, is_last=True):
        copy(dst._as_address("uint8"), src._as_address("uint8"), 1)
        if is_inward:
            with t.when(all_of(left + right == 0, burst % size != 0, burst > size)):
                part, data = burst % size, dst._as_address("uint8")
                width = (size - part) % size
                _copy(t, rows(data, width, burst), rows(data, width, part, False))
    if is_inward:
        with t.when(left + right == 0):
            end = ceil_div(burst, size)
            fill(to_boundary(end), end, rows(dst, 1, 0, False))


def _padding(t: Builder, value: Number | None, dtype: str) -> Typed:
    if value is not None:
        return scalar_operand(t, "padding_value", value, dtype)
    # The chip pads with anything. A checked run reports a use of what was never written.
    junk = t.register(f"{dtype} padding without a padding_value", dtype, 1)
    return Typed(ElementRead(Addressing(junk, dtype, offset_term(0))), dtype)


def _run_fill(machine: Machine, dst: Region, value: Operand | Region) -> None:
    """`value` is a number, or a region with an element for each row."""

    def body(rows: Region, *first: Region) -> None:
        filler = machine.memory.read(first[0]) if isinstance(value, Region) else value
        machine.memory.write(rows, machine.memory.spread(filler, rows.shape, rows.shape))

    if 0 not in dst.counts:
        sweep(machine, fit(machine, [dst, value] if isinstance(value, Region) else [dst]), body)


@instruction(
    GROUP,
    since("910", ["float32"])
    | since("310P", ["float16", "int16"])
    | since("310B", ["int32", "int8"]),
    unconfirmed="Modes 2 to 5.",
)
def set_atomic_add(t: Builder, mode: Whole) -> None:
    """From here on, moves to GM add: 1 float32, 2 float16, 3 int16, 4 int32, 5 int8. 0 stops."""
    mode = t.parameter("mode", mode, 0, max(ATOMIC_DTYPES))
    t.add(Assign(user_location(), t.atomic_mode, term_of(mode)))
