"""`axpy_`: the in-place update that is a donated-buffer Pallas kernel even in eager mode."""

from __future__ import annotations

import math

import jax
import numpy as np

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelTypeError, KernelValueError
from ..tracing.ir.scalars import INT32_MAX, Value
from ..tracing.replay.rounding import round_to, widen
from . import access, rules
from .enums import DataType, TileOpFormat
from .kernel import jit
from .signatures import public
from .state import emitter, recorder, vec_tile
from .symbolic import is_scalar, scalar_operand
from .tensor import Tensor, content_of, window_of

_FP32, _FP16 = DataType.DT_FP32, DataType.DT_FP16
_DTYPE_PAIRS = ((_FP32, _FP32), (_FP16, _FP16), (_FP32, _FP16))


@public
def axpy_(y: Tensor, x: Tensor, alpha: int | float = 1.0) -> Tensor:
    """Add `alpha * x` to `y` in place, and return `y`. `x` may broadcast to `y`.

    `alpha` is rounded to the dtype of `y`; the sum is computed in fp32 and rounded once.
    """
    _require_operands(y, x)
    if not is_scalar(alpha) or isinstance(alpha, bool | np.bool_):
        raise KernelTypeError(
            f"axpy_: `alpha` must be an int or a float, not {type(alpha).__name__}.",
            "Pass a number. To scale by a tensor, use pypto.mul first.",
        )
    factor = scalar_operand(alpha, y.dtype.dtype)
    if recorder() is None:
        # As an array, alpha is a run-time value, so a new one does not recompile.
        _eager_axpy._launch(y, x, factor.data if isinstance(factor, Value) else factor)
        content_of(y).memories[0].was_written = True
        return y
    rules.expect_vector_tile("axpy_", y)
    old, step = access.read(y), access.read(x)
    axes = zip(old.valid, step.valid, old.shape, step.shape, strict=True)
    valid = [a if m != n else scalars.minimum(a, b) for a, b, m, n in axes]
    new = emitter().compute("axpy_", _scaled_add, old.guarded(), step.guarded(), factor)
    access.store(y, window_of(y, valid=valid), new)
    return y


def _scaled_add(y: jax.Array, x: jax.Array, alpha: jax.Array) -> jax.Array:
    return round_to(widen(y) + widen(alpha) * widen(x), y.dtype)


@jit
def _eager_axpy(y: Tensor, x: Tensor, alpha: float) -> None:
    axpy_(y, x, alpha)


_eager_axpy.name = "axpy_"


def _require_operands(y: Tensor, x: Tensor) -> None:
    for name, tensor in (("y", y), ("x", x)):
        shape = list(content_of(access.require_tensor(tensor, name)).shape)
        if not 1 <= len(shape) <= 4:
            raise KernelValueError(
                f"axpy_: `{name}` has rank {len(shape)}, but must have 1 to 4 dimensions.",
                "Reshape it.",
            )
        if 0 in shape:
            raise KernelValueError(
                f"axpy_: `{name}` of shape {shape} is empty, and empty tensors are not supported.",
                "Skip the call when there is nothing to add.",
            )
        if math.prod(shape) > INT32_MAX:
            raise KernelValueError(
                f"axpy_: `{name}` of shape {shape} has more than INT32_MAX ({INT32_MAX}) elements.",
                "Update it in parts.",
            )
    if (y.dtype, x.dtype) not in _DTYPE_PAIRS:
        pairs = ", ".join(f"({a.name}, {b.name})" for a, b in _DTYPE_PAIRS)
        raise KernelTypeError(
            f"axpy_: `y` is {y.dtype.name} and `x` is {x.dtype.name}, but the dtype pair (y, x) "
            f"must be one of {pairs}.",
            "Convert with pypto.cast.",
        )
    _require_shapes(list(content_of(y).shape), list(content_of(x).shape))
    if y.format != x.format:
        raise KernelValueError(
            f"axpy_: `y` has format {y.format.name} and `x` has {x.format.name}, but their formats "
            "must be the same.",
            "Use pypto.TileOpFormat.TILEOP_ND for both.",
        )
    if y.format == TileOpFormat.TILEOP_NZ:
        raise KernelValueError(
            "axpy_: `y` and `x` have format TILEOP_NZ, which is not supported.",
            "Use pypto.TileOpFormat.TILEOP_ND.",
        )


def _require_shapes(y: list[int], x: list[int]) -> None:
    if len(y) != len(x):
        raise KernelValueError(
            f"axpy_: `y` has rank {len(y)} and `x` has rank {len(x)}, but they must have the same "
            "number of dimensions.",
            "Give `x` axes of size 1 with reshape or unsqueeze.",
        )
    for axis, (m, n) in enumerate(zip(y, x, strict=True)):
        if n not in (1, m):
            rule = "`y` would have to broadcast" if m == 1 else "`x` does not broadcast to `y`"
            raise KernelValueError(
                f"axpy_: {rule} on axis {axis}: `y` has shape {y} and `x` has shape {x}.",
                "Each axis of `x` must be 1 or as long as that of `y`; only `x` may broadcast.",
            )
    tile = vec_tile()
    if tile and len(tile) != len(y):
        raise KernelValueError(
            f"axpy_: the TileShape {list(tile)} has rank {len(tile)}, but must have the rank of "
            f"the output `y`, {len(y)}.",
            f"Call pypto.set_vec_tile_shapes with {len(y)} sizes first.",
        )


Tensor.axpy_ = axpy_  # type: ignore[method-assign, assignment]
