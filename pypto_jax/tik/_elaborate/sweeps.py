"""Vectorise an instruction's repeats, unless one may read what an earlier one wrote.

vec_adds(t[0], t[64], ...) over 4 repeats of 64    is one load and one store of 256 lanes
vec_adds(t[64], t[0], ...)                         is a loop of 4, each reading the last's result
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ..._ascend.chips import ITEMSIZE
from ...tracing.ir import scalars
from ...tracing.ir.program import Dim, Window
from ...tracing.ir.scalars import Index, proves_le
from ...tracing.ir.shapes import cdiv
from ...tracing.ir.windows import lanes_are_distinct
from .machine import Machine
from .memory import Axis, Region, reach
from .overflow import write_result

# A run-time amount with no useful bound moves in pieces of this size, so that the cost
# follows the amount.
CHUNK_BYTES = 8192


def _in_bytes(region: Region) -> tuple[Index, Index, Index]:
    """The start, the step between repeats and the reach of one repeat."""
    itemsize = ITEMSIZE[region.dtype]
    inner = reach(region.axes[1:])
    return region.offset * itemsize, region.axes[0].stride * itemsize, inner * itemsize


def _may_read_earlier_write(machine: Machine, target: Region, source: Region) -> bool:
    buffers = machine.memory.buffers
    if buffers[target.storage] is not buffers[source.storage]:
        return False
    (dst, dst_step, dst_reach), (src, src_step, src_reach) = map(_in_bytes, (target, source))
    last = target.axes[0].count - 1
    if proves_le(src + last * src_step + src_reach, dst):
        return False
    # Each read lies beyond all that was written before it.
    if all(proves_le(dst + (r - 1) * dst_step + dst_reach, src + r * src_step) for r in (1, last)):
        return False
    if dst_step != src_step or not isinstance(dst_step, int) or not dst_step:
        return True
    column = (src - dst) % dst_step
    if proves_le(dst_reach, column) and proves_le(column + src_reach, dst_step):
        return False
    strides: list[Any] = [axis.stride for axis in target.axes]
    if target[1:4] != source[1:4] or not all(isinstance(stride, int) for stride in strides):
        return True
    dims = tuple(Dim(n, 0, stride, n) for n, stride in zip(target.shape, strides, strict=True))
    return not lanes_are_distinct(Window(buffers[target.storage], (1,), (0,), dims))


def is_recurrent(machine: Machine, regions: Sequence[Region]) -> bool:
    """Whether a repeat may read what an earlier one wrote."""
    targets = [region for region in regions if region.is_target]
    sources = [region for region in regions if not region.is_target]
    return any(_may_read_earlier_write(machine, t, s) for t in targets for s in sources)


def _room(machine: Machine, region: Region, axis: Axis) -> float:
    """How many steps along an axis fit in the region's tensor."""
    least = scalars.bounds(axis.stride)[0]
    # The step that passes the end of a short array must stay, to be reported.
    spare = region.storage in machine.memory.short
    return cdiv(machine.memory.capacity(region), least) + spare if least else math.inf


def _overruns(name: str, room: int, count: int) -> tuple[str, str]:
    cause = f"{name} takes {count} steps through a tensor that has room for {room}."
    return cause, "Make the tensor larger, or the count smaller."


def fit(machine: Machine, regions: Sequence[Region], limit: int = 2**16) -> list[Region]:
    """The regions, with each run-time count bounded by what their tensors can hold."""
    rooms: dict[Index, float] = {}
    for region in regions:
        for axis in region.axes:
            if not isinstance(axis.count, int):
                room = _room(machine, region, axis)
                rooms[axis.count] = min(rooms.get(axis.count, math.inf), room)
    bounded = {}
    for count, room in rooms.items():
        most = limit if room == math.inf else int(room)
        describe = functools.partial(_overruns, machine.name, most)
        machine.recorder.expect(scalars.less_equal(count, most), describe, count)
        bounded[count] = scalars.minimum(count, most)
    return [
        region.having(*(Axis(bounded.get(count, count), stride) for count, stride in region.axes))
        for region in regions
    ]


def sweep(
    machine: Machine,
    regions: Sequence[Region],
    body: Callable[..., None],
    in_order: bool = False,
) -> None:
    """Call `body(*regions)` for the steps of the regions' first axis, which share a count.

    `body` reads before it writes. With `in_order`, it is given one step at a time.
    """
    count = regions[0].axes[0].count
    most = scalars.bounds(count)[1]
    if most < 1:
        return
    if most == 1:
        body(*(region.having(Axis(count, 0), *region.axes[1:]) for region in regions))
        return
    is_regular = all(isinstance(region.axes[0].stride, int) for region in regions)
    if in_order or not is_regular or is_recurrent(machine, regions):
        _in_pieces(machine, regions, body, 1)
        return
    room = min(_room(machine, region, region.axes[0]) for region in regions)
    step_bytes = max(math.prod(region.shape[1:]) * ITEMSIZE[region.dtype] for region in regions)
    chunk = max(CHUNK_BYTES // step_bytes, 1)
    if isinstance(count, int) or most <= (chunk if room == math.inf else room):
        body(*regions)
    elif room <= 2 * chunk:
        body(*fit(machine, regions))
    else:
        _in_pieces(machine, regions, body, chunk)


def _in_pieces(
    machine: Machine, regions: Sequence[Region], body: Callable[..., None], piece: int
) -> None:
    count = regions[0].axes[0].count
    with machine.recorder.loop(scalars.ceildiv(count, piece), "repeat") as k:
        now = 1 if piece == 1 else scalars.clamp(count - k * piece, 0, piece)
        pieces = []
        for region in regions:
            stride = region.axes[0].stride
            moved = region._replace(offset=region.offset + k * piece * stride)
            pieces.append(moved.having(Axis(now, stride if piece > 1 else 0), *region.axes[1:]))
        body(*pieces)


def run_function(
    machine: Machine, function: Callable[..., Any], options: tuple[Any, ...], *operands: Any
) -> None:
    """The usual instruction: `operands[0] = function(*operands[1:])`, a row for each repeat."""
    body = functools.partial(_computed, machine, function, options, operands)
    sweep(machine, [x for x in operands if isinstance(x, Region)], body)


def run_whole(
    machine: Machine, function: Callable[..., Any], options: tuple[Any, ...], *operands: Any
) -> None:
    """`operands[0] = function(*operands[1:])` in one step, whatever the operands' axes mean."""
    regions = fit(machine, [x for x in operands if isinstance(x, Region)])
    if 0 not in regions[0].counts:
        _computed(machine, function, options, operands, *regions)


def _computed(
    machine: Machine,
    function: Callable[..., Any],
    options: tuple[Any, ...],
    operands: tuple[Any, ...],
    target: Region,
    *sources: Region,
) -> None:
    loaded = map(machine.memory.read, sources)
    args = [next(loaded) if isinstance(x, Region) else x for x in operands[1:]]
    write_result(machine, target, function, args, dict(options))
