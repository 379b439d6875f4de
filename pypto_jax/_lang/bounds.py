"""A tile must start inside its tensor, and an index must lie inside its axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..tracing.checks.findings import Finding
from ..tracing.checks.traps import LARGEST
from ..tracing.ir import scalars
from ..tracing.ir.errors import Location
from ..tracing.ir.scalars import Index
from .state import emitter, recorder
from .tensor import Tensor, content_of


@dataclass(frozen=True)
class Outside:
    """Describes a trap from its index and the length of the axis."""

    doing: str
    place: str
    fix: str

    def __call__(self, index: int, length: int) -> tuple[str, str]:
        more = " or beyond" * (abs(index) >= LARGEST)
        return f"This {self.doing} {index}{more} {self.place} {length}.", self.fix


def axis_named(tensor: Tensor, axis: int) -> str:
    what = f"`{tensor.name}`" if tensor.name else "a tensor"
    return f"on axis {axis} of {what}, whose length is"


def is_within(index: Index, length: Index) -> Index:
    return scalars.minimum(scalars.less_equal(0, index), scalars.less(index, length))


def none_among(counts: Sequence[Index]) -> Index:
    """Whether a box with these extents has no lanes."""
    return scalars.equal(functools.reduce(scalars.minimum, counts), 0) if counts else 0


def require_start_inside(
    tensor: Tensor, verb: str, offsets: Sequence[Index], counts: Sequence[Index], may_overhang: bool
) -> None:
    """A trap for the start of a box. A checked run tests its end too, unless it may overhang."""
    expect_inside(tensor, verb, offsets, counts, may_overhang)
    fix = "Correct the offset. To skip a tile, put it under an `if`, or give it a valid shape of 0."
    for axis, (at, size) in enumerate(zip(offsets, content_of(tensor).frame, strict=True)):
        if (inside := is_within(at, size)) != 1:
            describe = Outside(f"{verb} a tile that starts at index", axis_named(tensor, axis), fix)
            holds = scalars.maximum(inside, none_among(counts))
            emitter().trap(holds, describe, at, size, is_error=False)


def expect_inside(
    tensor: Tensor, verb: str, offsets: Sequence[Index], counts: Sequence[Index], may_overhang: bool
) -> None:
    """A box with any lanes must start inside the tensor and, unless it may overhang, end there."""
    if recorder() is None:
        return
    shape, is_empty = content_of(tensor).frame, none_among(counts)
    for axis, (at, count, size) in enumerate(zip(offsets, counts, shape, strict=True)):
        fits = scalars.less(at, size) if may_overhang else scalars.less_equal(at + count, size)
        holds = scalars.maximum(scalars.minimum(scalars.less_equal(0, at), fits), is_empty)
        describe = functools.partial(_out_of_bounds, tensor.name, verb, axis)
        emitter().expect(holds, describe, count, *offsets, *shape)


def _out_of_bounds(name: str, verb: str, axis: int, count: int, *numbers: int) -> Finding:
    offsets, shape = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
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
