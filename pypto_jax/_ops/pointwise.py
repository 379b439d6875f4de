"""What element-wise ops share: broadcasting, valid extents and one rounding for each op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._lang.access import Tile, wrap
from .._lang.symbolic import Scalar, is_scalar
from .._lang.tensor import Tensor
from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelValueError
from ..tracing.ir.program import Operand
from ..tracing.ir.scalars import Index
from ..tracing.jaxprs.dtypes import is_float
from ..tracing.replay.rounding import narrow, widen
from .checks import require_type, same_dtype, scalar_of, tile_of
from .declare import compute

BOOLEAN, FLOAT32, INT32 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.int32)

ShapeAndValid = tuple[Sequence[int], Sequence[Index]]  # A shape and its valid extents.


def broadcast(*boxes: ShapeAndValid) -> tuple[list[int], list[Index]]:
    """The shape and valid extents of a result. A stretched axis sets no limit."""
    try:
        shape = list(np.broadcast_shapes(*(tuple(sizes) for sizes, _ in boxes)))
    except ValueError:
        shapes = " and ".join(str(list(sizes)) for sizes, _ in boxes)
        raise KernelValueError(
            f"The shapes {shapes} do not broadcast.",
            "Counting from the last axis, sizes must be equal or 1.",
        ) from None
    valid: list[Index] = list(shape)
    for sizes, counts in boxes:
        for axis in range(-len(sizes), 0):
            if sizes[axis] == shape[axis]:
                valid[axis] = scalars.minimum(counts[axis], valid[axis])
    return shape, valid


def common_extents(*tiles: Tile) -> list[Index]:
    """The box that is valid in all of the tiles, which have one rank."""
    axes = zip(*(tile.valid for tile in tiles), strict=True)
    return [functools.reduce(scalars.minimum, counts) for counts in axes]


def float_for(dtype: np.dtype) -> np.dtype:
    """The result type of a formula that has fractional values."""
    return dtype if is_float(dtype) else FLOAT32


def operands_of(fractional: bool = False, **arguments: Tensor | Scalar) -> list[Tile | Operand]:
    """Tensors of one dtype as Tiles, and scalars in that dtype (or its `float_for`)."""
    tiles = {what: tile_of(x, what) for what, x in arguments.items() if not is_scalar(x)}
    require_type(
        tiles,
        f"One of {' and '.join(f'`{what}`' for what in arguments)} must be a Tensor.",
        "Use Python's operators on scalars.",
    )
    dtype = same_dtype(**{what: tile.dtype for what, tile in tiles.items()})
    dtype = float_for(dtype) if fractional else dtype
    return [tiles.get(what) or scalar_of(x, dtype, what) for what, x in arguments.items()]


def dtype_of(operands: Sequence[Tile | Operand]) -> np.dtype:
    return next(operand.dtype for operand in operands if isinstance(operand, Tile))


def lanewise(function: Callable[..., Any], *operands: Tile | Operand, **static: Any) -> Tensor:
    """`function` of operands that broadcast, just as they are stored."""
    _, valid = broadcast(*((x.shape, x.valid) for x in operands if isinstance(x, Tile)))
    values = [x.guarded() if isinstance(x, Tile) else x for x in operands]
    return wrap(compute(function, *values, **static), valid)


def pointwise(
    formula: Callable[..., Any],
    *operands: Tile | Operand,
    dtype: DTypeLike | None = None,
    **static: Any,
) -> Tensor:
    """`formula` in fp32 or wider, rounded once to `dtype`: by default, that of the first Tile."""
    dtype = dtype_of(operands) if dtype is None else dtype
    return lanewise(_evaluate, *operands, formula=formula, dtype=dtype, **static)


def _evaluate(
    *arrays: jax.Array, formula: Callable[..., jax.Array], dtype: np.dtype, **static: Any
) -> jax.Array:
    def working(x: jax.Array) -> jax.Array:
        if is_float(dtype) and not is_float(x.dtype):
            return x.astype(jnp.float32)
        return x.astype(jnp.int8) if x.dtype == jnp.int4 else widen(x)

    return narrow(formula(*map(working, arrays), **static), dtype)
