"""Comparison and selection.

Operands broadcast as in NumPy, and a scalar takes the tensor's dtype. Comparisons give BOOL.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._lang.access import Tile, reshape_value, wrap
from .._lang.signatures import public
from .._lang.symbolic import Element, Scalar, is_scalar
from .._lang.tensor import Tensor
from ..tracing.jaxprs.kinks import at_least, at_most, leaky
from .checks import (
    floats_of,
    name_of,
    require,
    require_shape,
    require_type,
    same_dtype,
    scalar_of,
    tile_of,
)
from .declare import BOOL, FLOATS, FP16, FP32, I8, I16, I32, U8, op
from .pointwise import BOOLEAN, FLOAT32, broadcast, lanewise, operands_of, pointwise

_COMPARABLE = FP16 + FP32 + I16


def _compare(test: Callable[..., Any], input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    return pointwise(test, *operands_of(input=input, other=other), dtype=BOOLEAN)


@op(_COMPARABLE)
def eq(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input == other`."""
    return _compare(jnp.equal, input, other)


@op(_COMPARABLE)
def ne(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input != other`."""
    return _compare(jnp.not_equal, input, other)


@op(_COMPARABLE, operator="lt")
def lt(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input < other`."""
    return _compare(jnp.less, input, other)


@op(_COMPARABLE, operator="le")
def le(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input <= other`."""
    return _compare(jnp.less_equal, input, other)


@op(_COMPARABLE, operator="gt")
def gt(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input > other`."""
    return _compare(jnp.greater, input, other)


@op(_COMPARABLE, operator="ge")
def ge(input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input >= other`."""
    return _compare(jnp.greater_equal, input, other)


@op(FLOATS + BOOL + I8 + U8 + I16 + I32)
def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both are nonzero. The dtypes may differ."""
    return pointwise(jnp.logical_and, tile_of(input), tile_of(other, "other"), dtype=BOOLEAN)


@op(FLOATS + I8 + U8 + I16 + I32)
def where(condition: Tensor, input: Tensor | Scalar, other: Tensor | Scalar) -> Tensor:
    """`input` where the BOOL `condition` holds, else `other`. Two bare scalars give FP32.

    As a method, it is `input.where(condition, other)`.
    """
    test = tile_of(condition, "condition")
    require_type(
        test.dtype == np.bool_,
        f"`condition` must be a DT_BOOL tensor, not {name_of(test.dtype)}.",
        "Make one with a comparison such as pypto.gt.",
    )
    arms = {"input": input, "other": other}
    if not all(map(is_scalar, arms.values())):
        return lanewise(jnp.where, test, *operands_of(input=input, other=other))
    typed = {what: x.dtype.dtype for what, x in arms.items() if isinstance(x, Element)}
    dtype = same_dtype(**typed) if typed else FLOAT32
    return lanewise(jnp.where, test, *(scalar_of(x, dtype, what) for what, x in arms.items()))


def _where_method(self: Tensor, condition: Tensor, y: Tensor | Scalar) -> Tensor:
    return where(condition, self, y)


Tensor.where = public(_where_method)  # type: ignore[method-assign]


def _clip(x: jax.Array, *bounds: jax.Array, steps: tuple[Any, ...]) -> jax.Array:
    for step, bound in zip(steps, bounds, strict=True):
        x = step(x, bound)
    return x


@op(FLOATS + I16 + I32)
def clip(
    input: Tensor, min: Tensor | Scalar | None = None, max: Tensor | Scalar | None = None
) -> Tensor:
    """`minimum(maximum(input, min), max)`. The bounds are both scalars or both tensors."""
    bounds = {what: x for what, x in (("min", min), ("max", max)) if x is not None}
    tile = tile_of(input)
    if not bounds:
        return wrap(*tile)
    require_type(
        len(set(map(is_scalar, bounds.values()))) == 1,
        "One bound is a tensor and the other a scalar.",
        "Give two tensors or two scalars, or use pypto.maximum and pypto.minimum.",
    )
    operands = operands_of(False, input=input, **bounds)
    for what, bound in zip(bounds, operands[1:], strict=True):
        if isinstance(bound, Tile):
            shape, _ = broadcast((tile.shape, tile.valid), (bound.shape, bound.valid))
            require(
                tuple(shape) == tile.shape,
                f"`{what}` of shape {list(bound.shape)} does not broadcast to the shape of "
                f"`input`, {list(tile.shape)}.",
                "Expand `input` first with pypto.expand_clone.",
            )
    steps = tuple(at_least if what == "min" else at_most for what in bounds)
    return pointwise(_clip, *operands, steps=steps)


@op(FLOATS)
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`input` where it is not negative, else `weight * input`, with weights along axis 1.

    A 1-D input takes a single weight.
    """
    tile, slopes = floats_of(input), tile_of(weight, "weight")
    same_dtype(input=tile.dtype, weight=slopes.dtype)
    require_shape(slopes.shape, "weight", tile.shape[1:2] or (1,))
    ones = (1,) * (len(tile.shape) - 2)
    column = Tile(reshape_value(slopes.value, slopes.shape + ones), slopes.valid + ones)
    return pointwise(leaky, tile, column)
