"""Padding and triangular masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang import access
from .._lang.access import Tile, wrap
from .._lang.signatures import public
from .._lang.state import emitter
from .._lang.symbolic import Scalar, SymInt, index_of, is_float_scalar, is_integer, static_int
from .._lang.tensor import MAX_RANK, Tensor
from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelValueError
from ..tracing.ir.program import Operand
from ..tracing.ir.scalars import Value
from .checks import is_int, name_of, require, require_rank, require_type, scalar_of, tile_of
from .declare import FLOATS, I8, I16, I32, INTS, U16, U32, compute, op
from .pointwise import BOOLEAN


def _filler(tile: Tile, mode: str, value: Scalar) -> Operand:
    require(mode == "constant", f"`mode` {mode!r} is not supported.", 'Use "constant".')
    try:
        value = float(value) if isinstance(value, str) else value
    except ValueError:
        raise KernelValueError(f"`value` {value!r} is no number.", "Pass a number.") from None
    return scalar_of(value, tile.dtype, "value")


def _filled_outside(tile: Tile, fill: Operand) -> Value:
    if isinstance(fill, np.ndarray):
        return emitter().mask(tile.value, tile.valid, fill.item())
    inside = emitter().mask(access.filled(tile.shape, True, BOOLEAN), tile.valid, False)
    return compute(jnp.where, inside, tile.value, fill)


@op(FLOATS + INTS)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar = 0) -> Tensor:
    """Add `(left, right)` or `(left, right, top, bottom)` elements of `value`.

    The input's own padding becomes `value` too, and the result is fully valid.
    """
    tile = tile_of(input)
    require_type(
        isinstance(pad, list | tuple) and all(map(is_integer, pad)),
        f"`pad` must be a sequence of ints, not {pad!r}.",
        "Give (left, right) or (left, right, top, bottom).",
    )
    amounts, rank = [static_int(amount, "pad") for amount in pad], len(tile.shape)
    require(
        len(amounts) in (2, 4) and len(amounts) <= 2 * rank,
        f"`pad` has {len(amounts)} entries for a tensor of rank {rank}.",
        "Give (left, right), or for rank 2 and above (left, right, top, bottom).",
    )
    require(min(amounts) >= 0, f"`pad` {amounts} has a negative amount.", "Crop with pypto.view.")
    require(
        not (is_int(tile.dtype) and is_float_scalar(value)),
        f"`value` is a float, but `input` is {name_of(tile.dtype)}.",
        "Pad with an int.",
    )
    fill = _filler(tile, mode, value)
    amounts += [0] * (2 * rank - len(amounts))
    widths = tuple((amounts[2 * k], amounts[2 * k + 1], 0) for k in reversed(range(rank)))
    return wrap(compute(lax.pad, _filled_outside(tile, fill), fill, padding_config=widths))


@op(FLOATS + INTS, max_rank=2)
def fillpad(input: Tensor, mode: str = "constant", value: Scalar = 0) -> Tensor:
    """Set everything outside the valid shape to `value`. The result is fully valid."""
    tile = tile_of(input)
    return wrap(_filled_outside(tile, _filler(tile, mode, value)))


def _keep_triangle(x: jax.Array, diagonal: jax.Array, test: Callable[..., jax.Array]) -> jax.Array:
    row, column = (lax.broadcasted_iota(np.int32, x.shape, x.ndim - back) for back in (2, 1))
    return lax.select(test(column - row, diagonal), x, jnp.zeros_like(x))


def _triangle(input: Tensor, diagonal: SymInt, test: Callable[..., jax.Array]) -> Tensor:
    tile = tile_of(input)
    require_rank(tile.shape, "input", 2, MAX_RANK)
    offset = scalars.clamp(index_of(diagonal, "diagonal"), -tile.shape[-2], tile.shape[-1])
    return wrap(compute(_keep_triangle, tile.value, offset, test=test), tile.valid)


_TRIANGULAR = FLOATS + I8 + I16 + I32 + U16 + U32


@op(_TRIANGULAR, method=True, max_rank=5)
def tril(input: Tensor, diagonal: SymInt = 0) -> Tensor:
    """Keep the elements with `column - row <= diagonal`, and zero the rest.

    The method `tril_` does so in place.
    """
    return _triangle(input, diagonal, jnp.less_equal)


@op(_TRIANGULAR, method=True, max_rank=5)
def triu(input: Tensor, diagonal: SymInt = 0) -> Tensor:
    """Keep the elements with `column - row >= diagonal`, and zero the rest.

    The method `triu_` does so in place.
    """
    return _triangle(input, diagonal, jnp.greater_equal)


def _in_place(function: Any) -> Any:
    def method(self: Tensor, diagonal: SymInt = 0) -> Tensor:
        access.move(self, function(self, diagonal))
        return self

    return public(method)


Tensor.tril_, Tensor.triu_ = _in_place(tril), _in_place(triu)  # type: ignore[method-assign]
