"""Conversion between data types, by value or by bytes."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._lang import portability
from .._lang.access import Tile, reshape_value, wrap
from .._lang.enums import CastMode, DataType, SaturationMode, data_type
from .._lang.signatures import public
from .._lang.tensor import Tensor
from ..tracing.ir import scalars
from ..tracing.jaxprs.dtypes import is_float
from ..tracing.replay.rounding import TO_WHOLE, Rounding, convert, widen
from .checks import is_int, member_of, name_of, require, require_rank, require_type, tile_of
from .declare import ANY, FLOATS, INTS, LONGS, U8, compute, op
from .extents import require_at_run_time, reshaped_extents
from .pointwise import FLOAT32, lanewise, pointwise

_BYTE = np.dtype(np.uint8)
ROUNDINGS = {
    CastMode.CAST_RINT: Rounding.NEAREST_EVEN,
    CastMode.CAST_ROUND: Rounding.NEAREST_AWAY,
    CastMode.CAST_FLOOR: Rounding.FLOOR,
    CastMode.CAST_CEIL: Rounding.CEIL,
    CastMode.CAST_TRUNC: Rounding.TRUNCATE,
    CastMode.CAST_ODD: Rounding.ODD,
}


@op(ANY)
def cast(
    input: Tensor,
    dtype: DataType,
    mode: CastMode = CastMode.CAST_NONE,
    satmode: SaturationMode = SaturationMode.OFF,
) -> Tensor:
    """Convert to `dtype`, rounding by `mode`.

    By default floats become integers by truncation, and all else rounds to nearest even.
    Integers that overflow keep their low bits, or saturate with `SaturationMode.ON`; NaN gives
    0. With `ON`, a float type of smaller range saturates too, and NaN stays. FP32 to FP32 with an
    explicit mode rounds to a whole number. `CAST_ODD` applies from FP32 to FP16 only, and INT32
    to FP16 ignores the mode.
    """
    tile, target = tile_of(input), data_type(dtype).dtype
    member_of(CastMode, mode, "mode")
    saturate = member_of(SaturationMode, satmode, "satmode") == SaturationMode.ON
    pair = tile.dtype.name, target.name
    if pair == ("int32", "float16") or (
        mode == CastMode.CAST_ODD and pair != ("float32", "float16")
    ):
        mode = CastMode.CAST_NONE
    if tile.dtype == target:
        is_rounding = target == FLOAT32 and mode != CastMode.CAST_NONE
        return pointwise(TO_WHOLE[ROUNDINGS[mode]], tile) if is_rounding else wrap(*tile)
    if mode == CastMode.CAST_NONE:
        mode = CastMode.CAST_TRUNC if is_int(target) else CastMode.CAST_RINT
    if saturate and is_float(target) and _highest(target) < _highest(tile.dtype):
        return lanewise(_clipped, tile, dtype=target, mode=ROUNDINGS[mode])
    return lanewise(convert, tile, dtype=target, mode=ROUNDINGS[mode], saturate=saturate)


def _astype(self: Tensor, dtype: DataType) -> Tensor:
    portability.note("On Ascend, a Tensor has no `astype`.", "Write `pypto.cast(tensor, dtype)`.")
    return cast(self, dtype)


# Under NumPy's name, by which chex widens bf16 to compare it.
Tensor.astype = public(_astype)  # type: ignore[method-assign]


def _highest(dtype: np.dtype) -> float:
    return (
        1 if dtype == np.bool_ else float((jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype).max)
    )


def _clipped(x: jax.Array, dtype: np.dtype, mode: Rounding) -> jax.Array:
    top = _highest(dtype)
    x = widen(x) if is_float(x.dtype) else x.astype(FLOAT32)  # Exact, for all that is below `top`.
    return convert(jnp.where(x > top, top, jnp.where(x < -top, -top, x)), dtype, mode)


def _width(dtype: np.dtype) -> int:
    return 8 if dtype == np.bool_ else (jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype).bits


def _reinterpret(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == np.bool_:
        return _reinterpret(x, _BYTE) != 0
    x = x.astype(_BYTE) if x.dtype == np.bool_ else x
    rows, group = x.shape[:-1], _width(dtype) // _width(x.dtype)
    grouped = x.reshape(*rows, -1, group) if group > 1 else x
    return lax.bitcast_convert_type(grouped, dtype).reshape(*rows, -1)


def reinterpret(tile: Tile, dtype: np.dtype) -> Tile:
    """The same little-endian bytes as `dtype`. The last axis scales."""
    old, new = _width(tile.dtype), _width(dtype)
    require(
        tile.shape[-1] * old % new == 0,
        f"A row of {tile.shape[-1]} {name_of(tile.dtype)} elements is not a whole number of "
        f"{name_of(dtype)} elements.",
        f"Make the last axis a multiple of {new // old}.",
    )
    valid = (*tile.valid[:-1], scalars.floordiv(tile.valid[-1] * old, new))
    return Tile(compute(_reinterpret, tile.value, dtype=dtype), valid)


@op(FLOATS + INTS + LONGS, tile_rank_of="input")
def pack(self: Tensor) -> Tensor:
    """The tensor's little-endian bytes, row-major, as a 1-D UINT8 tensor."""
    tile = tile_of(self, "self")
    flat = (math.prod(tile.shape),)
    valid = reshaped_extents(tile.shape, tile.valid, flat)
    return wrap(*reinterpret(Tile(reshape_value(tile.value, flat), valid), _BYTE))


@op(U8)
def unpack(self: Tensor, dstDataType: DataType) -> Tensor:
    """The inverse of `pack`: a 1-D UINT8 tensor, read as a 1-D tensor of `dstDataType`."""
    tile, dtype = tile_of(self, "self"), data_type(dstDataType, "dstDataType").dtype
    require_rank(tile.shape, "self", 1)
    require_type(tile.dtype == _BYTE, f"`self` must be DT_UINT8, not {name_of(tile.dtype)}.")
    result = reinterpret(tile, dtype)
    require_at_run_time(
        scalars.equal(scalars.mod(tile.valid[0], dtype.itemsize), 0),
        f"The valid length of `self` is not a multiple of {dtype.itemsize} bytes.",
        "Give it a `valid_shape` of whole elements.",
    )
    return wrap(*result)
