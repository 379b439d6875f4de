"""Preconditions that ops share. Most return the argument in the form that an op works with."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from .._lang import access
from .._lang.access import Tile
from .._lang.enums import data_type
from .._lang.state import sizes
from .._lang.symbolic import (
    Element,
    Scalar,
    SymInt,
    is_float_scalar,
    is_scalar,
    scalar_operand,
    static_int,
)
from .._lang.tensor import Tensor, content_of, sizes_of
from ..tracing.ir.errors import KernelTypeError, KernelValueError
from ..tracing.ir.program import Operand
from ..tracing.jaxprs.dtypes import is_float

Member = TypeVar("Member", bound=enum.Enum)


def require(condition: object, cause: str, fix: str) -> None:
    if not condition:
        raise KernelValueError(cause, fix)


def require_type(condition: object, cause: str, fix: str = "Convert it with pypto.cast.") -> None:
    if not condition:
        raise KernelTypeError(cause, fix)


def name_of(dtype: np.dtype) -> str:
    return data_type(dtype).name


def is_int(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def shape_of(tensor: Tensor, what: str = "input") -> tuple[int, ...]:
    """The shape of an operand. Only a dynamic axis, which a loop may skip, can be empty."""
    shape = content_of(access.require_tensor(tensor, what)).shape
    _require_elements(shape, what, tensor._dynamic_axes)
    return shape


def frame_of(tensor: Tensor, what: str = "input") -> tuple[int, ...]:
    """`shape_of`, for an op that takes only part of the tensor. Free sizes stay free."""
    frame = content_of(access.require_tensor(tensor, what)).frame
    _require_elements(frame, what, tensor._dynamic_axes)
    return frame


def fixed_but(frame: Sequence[int], *axes: int) -> tuple[int, ...]:
    return tuple(n if k in axes else sizes().number(n) for k, n in enumerate(frame))


def tile_of(given: Tensor | Scalar, what: str = "input") -> Tile:
    """The content of an operand."""
    tensor = access.require_tensor(given, what)
    _require_elements(content_of(tensor).shape, what)
    return access.read(tensor)


def _require_elements(shape: Sequence[int], what: str, exempt: Collection[int] = ()) -> None:
    require(
        all(size != 0 or axis in exempt for axis, size in enumerate(shape)),
        f"`{what}` of shape {list(shape)} is empty, and empty tensors are not supported.",
        "Skip the call when there is no data.",
    )


def numbers_of(tensor: Tensor | Scalar, what: str = "input") -> Tile:
    tile = tile_of(tensor, what)
    require_type(tile.dtype != np.bool_, f"`{what}` must hold numbers, not DT_BOOL.")
    return tile


def floats_of(tensor: Tensor, what: str = "input") -> Tile:
    tile = tile_of(tensor, what)
    require_type(is_float(tile.dtype), f"`{what}` must hold floats, not {name_of(tile.dtype)}.")
    return tile


def integers_of(tensor: Tensor, what: str = "index") -> Tile:
    tile = tile_of(tensor, what)
    require_type(is_int(tile.dtype), f"`{what}` must hold integers, not {name_of(tile.dtype)}.")
    return tile


def new_shape(given: Sequence[SymInt], what: str) -> tuple[int, ...]:
    """The shape of a result, as the user gave it."""
    shape = sizes_of(given, what)
    require(
        shape and all(shape),
        f"`{what}` {list(shape)} has no elements or no axes.",
        "Give one size or more, each at least 1.",
    )
    return shape


def axis_of(dim: SymInt, rank: int, what: str = "dim") -> int:
    axis = static_int(dim, what)
    require(
        -rank <= axis < rank,
        f"`{what}` {axis} is out of range for {rank} axes.",
        f"Use an axis from {-rank} to {rank - 1}.",
    )
    return axis % rank


def require_rank(shape: Sequence[int], what: str, lowest: int, highest: int | None = None) -> None:
    """The rank is `lowest`, or from there up to `highest`."""
    ranks = str(lowest) if highest is None else f"{lowest} to {highest}"
    require(
        lowest <= len(shape) <= (highest or lowest),
        f"`{what}` of shape {list(shape)} must have rank {ranks}.",
        "Reshape it.",
    )


def require_shape(shape: Sequence[int], what: str, *allowed: Sequence[int]) -> None:
    wanted = " or ".join(dict.fromkeys(str(list(option)) for option in allowed))
    require(
        tuple(shape) in map(tuple, allowed),
        f"`{what}` has shape {list(shape)}, but must have shape {wanted}.",
        "Reshape it, or take a view of that shape.",
    )


def same_dtype(**dtypes: np.dtype) -> np.dtype:
    """The one dtype of the operands named."""
    (first, dtype), *rest = dtypes.items()
    for what, other in rest:
        require_type(
            other == dtype,
            f"`{first}` is {name_of(dtype)} and `{what}` is {name_of(other)}, but their dtypes "
            "must be the same.",
            "Convert one with pypto.cast: nothing is promoted implicitly.",
        )
    return dtype


def member_of(kind: type[Member], value: Member, what: str) -> Member:
    require_type(
        isinstance(value, kind),
        f"`{what}` must be a {kind.__name__}, not {value!r}.",
        f"Use one of {', '.join(f'{kind.__name__}.{member.name}' for member in kind)}.",
    )
    return value


def known_number(value: Any) -> int | float | None:
    """A scalar's value, or None if it is known only when the kernel runs."""
    value = value.value if isinstance(value, Element) else value
    try:
        return float(value) if is_float_scalar(value) else int(value)
    except TypeError:
        return None


def scalar_of(value: object, dtype: np.dtype, what: str) -> Operand:
    """A scalar argument as a 0-d operand of `dtype`."""
    require_type(
        is_scalar(value),
        f"`{what}` must be a number, not a {type(value).__name__}.",
        "Pass an int, a float or an Element.",
    )
    number = known_number(value) if is_int(dtype) and is_float_scalar(value) else None
    require(
        number is None or math.isfinite(number),
        f"`{what}` is {number}, which {name_of(dtype)} cannot hold.",
        "Use a finite number, or a floating-point tensor.",
    )
    return scalar_operand(value, dtype)
