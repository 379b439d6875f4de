"""Rules of the Ascend chip that PyPTO programs can break here unharmed. Checked runs test them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from .._ascend.chips import PYPTO_UB_BYTES
from ..tracing.checks.bounds import BLOCK_BYTES
from ..tracing.checks.findings import Finding
from ..tracing.ir import scalars
from ..tracing.ir.errors import Location, user_location
from ..tracing.ir.scalars import Index
from .enums import DataType, Size, TileOpFormat
from .state import emitter, recorder, state
from .tensor import Tensor, content_of

# Of the Atlas A2, the smallest chip that runs PyPTO.
L0_BYTES, L0C_BYTES, L1_BYTES = 64 * 1024, 128 * 1024, 512 * 1024
MAX_REDUCTION_TILE_BYTES = 64 * 1024
_REDUCTIONS = ("sum", "prod", "amax", "amin", "argmax", "argmin")


def expect_inside(
    tensor: Tensor, verb: str, offsets: Sequence[Index], counts: Sequence[Index], may_overhang: bool
) -> None:
    """A box with any lanes must start inside the tensor and, unless it may overhang, end there."""
    if recorder() is None:
        return
    shape = content_of(tensor).shape
    is_empty = scalars.equal(functools.reduce(scalars.minimum, counts), 0) if counts else 0
    for axis, (at, count, size) in enumerate(zip(offsets, counts, shape, strict=True)):
        fits = scalars.less(at, size) if may_overhang else scalars.less_equal(at + count, size)
        holds = scalars.maximum(scalars.minimum(scalars.less_equal(0, at), fits), is_empty)
        describe = functools.partial(_out_of_bounds, tensor.name, shape, verb, axis)
        emitter().expect(holds, describe, count, *offsets)


def _out_of_bounds(
    name: str, shape: tuple[int, ...], verb: str, axis: int, count: int, *offsets: int
) -> Finding:
    at = offsets[axis]
    first, last = (at, min(at + count, 0) - 1) if at < 0 else (max(at, shape[axis]), at + count - 1)
    places = f"index {first}" if first == last else f"indices {first} to {last}"
    what = f"`{name}`" if name else "a tensor"
    cause = f"This {verb} {places} on axis {axis} of {what}, whose shape is {list(shape)}."
    fix = "Correct the offset or the valid shape. Only a tile's end may overhang its tensor."
    pitches = [math.prod(shape[k + 1 :]) for k in range(len(shape))]
    corner = sum(offset * pitch for offset, pitch in zip(offsets, pitches, strict=True))
    elements = corner + (first - at) * pitches[axis], corner + (last - at) * pitches[axis]
    return Finding("bounds", cause, fix, Location("", 0), True, name, elements)


def _warn(cause: str, fix: str) -> None:
    if recorder() is not None and cause not in state.body.warned:
        state.body.warned.add(cause)
        emitter().expect(0, lambda: (cause, fix), is_error=False)


def expect_dtype(claim: str, dtype: DataType, allowed: Sequence[DataType]) -> None:
    if dtype not in allowed:
        names = ", ".join(option.name for option in allowed)
        _warn(f"On Ascend, {claim} {names}; not {dtype.name}.", "Convert with pypto.cast.")


def _need(buffer: str, size: int) -> None:
    if state.needs is not None:
        state.needs.append((buffer, size, user_location()))


def expect_as_annotated(tensor: Tensor, annotation: Tensor) -> None:
    shape, dims = content_of(tensor).shape, annotation._dims
    fixed = dims[:-1] if dims and dims[-1] is ... else dims
    has_rank = not dims or (len(shape) == len(dims) if fixed is dims else len(shape) >= len(fixed))
    has_sizes = all(isinstance(n, Size) or n == size for n, size in zip(fixed, shape, strict=False))
    fix = "Correct the annotation or the argument: the Ascend compiler trusts the annotation."
    if not (has_rank and has_sizes):
        _warn(f"`{tensor.name}` has shape {list(shape)}, but is annotated {list(dims)}.", fix)
    if annotation._dtype not in (None, tensor.dtype):
        _warn(
            f"`{tensor.name}` is {tensor.dtype.name}, but is annotated {annotation.dtype.name}.",
            fix,
        )


def expect_vector_tile(name: str, tensor: Tensor, max_rank: int | None = 4) -> None:
    """`tensor` is the operand or the result whose rank the TileShape must have."""
    tile, content = state.ambient.vec_tile, content_of(tensor)
    rank, itemsize = len(content.shape), content.dtype.itemsize
    cut = map(min, tile, content.shape) if len(tile) == rank else content.shape
    _need("UB", math.prod(cut) * itemsize)
    if max_rank is not None and rank > max_rank:
        _warn(f"On Ascend, {name} takes {max_rank} axes at most, not {rank}.", "Reshape first.")
    if tensor.format == TileOpFormat.TILEOP_NZ:
        _warn(f"On Ascend, {name} takes no TILEOP_NZ tensor.", "Use TILEOP_ND.")
    if not tile:
        _warn("On Ascend, vector ops need a TileShape.", "Call pypto.set_vec_tile_shapes first.")
        return
    if len(tile) > rank and (name == "cast" or tensor.size == 1):
        return  # Published kernels do this. Which of the sizes then count is not documented.
    if len(tile) != rank:
        _warn(
            f"On Ascend, the TileShape {list(tile)} must have the rank of {name}'s tensor, {rank}.",
            f"Call pypto.set_vec_tile_shapes with {rank} sizes first.",
        )
    elif tile[-1] * itemsize % BLOCK_BYTES and tile[-1] < content.shape[-1]:
        _warn(
            f"On Ascend, the TileShape {list(tile)} must end in a multiple of {BLOCK_BYTES} bytes.",
            f"For {tensor.dtype.name}, make its last size a multiple of {BLOCK_BYTES // itemsize}.",
        )
    limit = MAX_REDUCTION_TILE_BYTES if name in _REDUCTIONS else PYPTO_UB_BYTES
    if (size := math.prod(map(min, tile, content.shape)) * itemsize) > limit:
        _warn(
            f"On Ascend, a tile of {size} bytes is over the limit of {limit}.", "Use smaller tiles."
        )


def expect_cube_tile(tensor: Tensor) -> None:
    if not state.ambient.cube_tile:
        _need("L0A", math.prod(content_of(tensor).shape) * content_of(tensor).dtype.itemsize)
        _warn(
            "On Ascend, matrix products need tile shapes.", "Call pypto.set_cube_tile_shapes first."
        )
        return
    m, k, n, _ = state.ambient.cube_tile
    itemsize, fix = content_of(tensor).dtype.itemsize, "Change pypto.set_cube_tile_shapes."
    for name, (inner, *outer) in zip("mkn", (m, k, n), strict=True):
        if any(size % inner for size in outer):
            _warn(
                f"On Ascend, the L1 tile of {name} must be a multiple of its L0 tile, {inner}.", fix
            )
        if name != "m" and inner * itemsize % BLOCK_BYTES:
            _warn(
                f"On Ascend, the L0 tile of {name} must be a multiple of {BLOCK_BYTES} bytes.", fix
            )
    needs: dict[str, Any] = {
        "L0A": (m[0] * k[0] * itemsize, L0_BYTES),
        "L0B": (k[0] * n[0] * itemsize, L0_BYTES),
        "L0C": (m[0] * n[0] * 4, L0C_BYTES),
        "L1": ((m[1] * k[1] + k[2] * n[1]) * itemsize, L1_BYTES),
    }
    for buffer, (size, capacity) in needs.items():
        _need(buffer, size)
        if size > capacity:
            _warn(
                f"On Ascend, these cube tiles take {size} bytes of {buffer}, which has {capacity}.",
                fix,
            )


def expect_same_rank_in_view() -> None:
    _warn("On Ascend, a view keeps the rank of its input.", "Use pypto.reshape.")


def expect_conv_tile() -> None:
    if not state.ambient.conv_tile:
        _warn("On Ascend, conv needs tile shapes.", "Call pypto.set_conv_tile_shapes first.")
