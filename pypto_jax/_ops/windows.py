"""Views and writes: tiles out of a tensor, and back into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._lang import access, rules
from .._lang.access import extents_of, indices_of
from .._lang.enums import DataType, data_type
from .._lang.signatures import public
from .._lang.symbolic import SymInt
from .._lang.tensor import Tensor
from ..tracing.ir.program import StoreMode
from .casting import reinterpret
from .checks import frame_of, new_shape, require, require_type, shape_of, tile_of
from .declare import ANY, FLOATS, I8, I16, I32, Unit, op
from .layout import reshape


@op(ANY, method=True, unit=Unit.NONE, max_rank=None)
def view(
    input: Tensor,
    shape: Sequence[SymInt] | None = None,
    offsets: Sequence[SymInt] | None = None,
    valid_shape: Sequence[SymInt] | None = None,
    *,
    dtype: DataType | None = None,
) -> Tensor:
    """The tile of constant `shape` at `offsets`, as it is now.

    The tile may overhang. It never shifts, and is valid as far as `input` is, unless
    `valid_shape` says otherwise. With `dtype`, its bytes are then read as that type, and the
    last axis scales.
    """
    whole = frame_of(input)
    sizes = new_shape(shape_of(input) if shape is None else shape, "shape")
    if (
        len(sizes) != len(whole)
        and math.prod(sizes) == math.prod(shape_of(input))
        and (valid_shape, dtype) == (None, None)
        and all(isinstance(at, int) and not at for at in offsets or ())
    ):
        rules.expect_same_rank_in_view()  # Published programs flatten a tensor this way.
        return reshape(input, sizes)
    require(
        len(sizes) == len(whole),
        f"`shape` {list(sizes)} must have the rank of `input`, whose shape is {list(whole)}.",
        "Give one size for each axis, and reshape the result if need be.",
    )
    starts = indices_of([0] * len(whole) if offsets is None else offsets, len(whole), "offsets")
    valid = None if valid_shape is None else extents_of(valid_shape, sizes)
    result = access.view(input, sizes, starts, valid)
    if dtype is None or data_type(dtype) == result.dtype:
        return result
    return access.wrap(*reinterpret(access.read(result), data_type(dtype).dtype))


def _write(
    source: Tensor, offsets: Sequence[SymInt], target: Tensor, what: str, mode: StoreMode = "set"
) -> None:
    starts = indices_of(offsets, len(frame_of(target, what)), "offsets")
    access.assemble(tile_of(source), starts, target, mode)


@op(ANY, unit=Unit.NONE, max_rank=None)
def assemble(
    input: Any = None,
    offsets: Any = None,
    out: Any = None,
    parallel: bool = False,
    *,
    inputs: Any = None,
) -> None:
    """Write the valid part of `input` into `out` at `offsets`. What falls outside is dropped.

    `assemble(inputs, out)` writes a list of `(tensor, offsets)` pairs in order. As a method, it
    is `out.assemble(input, offsets)`.
    """
    if inputs is None and not isinstance(input, list | tuple):
        access.require_tensor(input, "input")
        return _write(input, offsets, out, "out")
    for pair in input if inputs is None else inputs:
        require_type(
            isinstance(pair, list | tuple) and len(pair) == 2,
            "`inputs` must be a list of (tensor, offsets) pairs.",
            "Call it as assemble([(tile, [0, 0]), ...], out).",
        )
        _write(pair[0], pair[1], out if offsets is None else offsets, "out")
    return None


def _assemble_method(self: Tensor, input: Tensor, offsets: Sequence[SymInt]) -> None:
    assemble(input, offsets, self)


Tensor.assemble = public(_assemble_method)  # type: ignore[method-assign]


@op(FLOATS + I8 + I16 + I32, unit=Unit.NONE, max_rank=None)
def atomic_add(src: Tensor, offsets: Sequence[SymInt], dst: Tensor) -> None:
    """Add the valid part of `src` to `dst` at `offsets`."""
    _write(access.require_tensor(src, "src"), offsets, dst, "dst", "add")
