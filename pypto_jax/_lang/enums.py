"""PyPTO's data types and other enumerations."""

from __future__ import annotations

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..tracing.ir.errors import KernelError, KernelTypeError
from .signatures import public


class _Named(enum.Enum):
    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class DataType(_Named):
    """An element type. `.dtype` is its NumPy counterpart."""

    DT_BOOL = "bool"
    DT_INT4 = "int4"
    DT_INT8 = "int8"
    DT_INT16 = "int16"
    DT_INT32 = "int32"
    DT_INT64 = "int64"
    DT_UINT8 = "uint8"
    DT_UINT16 = "uint16"
    DT_UINT32 = "uint32"
    DT_UINT64 = "uint64"
    DT_FP16 = "float16"
    DT_BF16 = "bfloat16"
    DT_FP32 = "float32"
    DT_DOUBLE = "float64"
    DT_FP8E4M3 = "float8_e4m3fn"
    DT_FP8E5M2 = "float8_e5m2"
    DT_FP8E8M0 = "float8_e8m0fnu"
    DT_FP4E2M1 = "float4_e2m1fn"
    DT_FP4_E2M1 = "float4_e2m1fn"
    # Two values to a byte is a layout; shapes count values, as for DT_FP4E2M1.
    DT_FP4_E2M1X2 = "float4_e2m1fn"
    # No public description of these formats exists.
    DT_FP8 = "undescribed fp8"
    DT_HF8 = "undescribed hf8"
    DT_HF4 = "undescribed hf4"
    DT_FP4_E1M2X2 = "undescribed e1m2"

    def __eq__(self, other: object) -> bool:
        """As NumPy's dtypes do, it also equals the scalar type that it stands for."""
        if isinstance(other, np.dtype | type):
            return self.value == (getattr(other, "name", None) or getattr(other, "__name__", None))
        return self is other

    __hash__ = enum.Enum.__hash__

    @property
    def dtype(self) -> np.dtype:
        if self.value.startswith("undescribed"):
            raise KernelError(
                f"{self.name} is not supported: PyPTO does not document its bit format.",
                "Use DT_FP8E4M3, DT_FP8E5M2 or DT_FP4E2M1.",
            )
        return jnp.dtype(self.value)


def data_type(dtype: Any, what: str = "dtype") -> DataType:
    """A DataType, given as one or as the NumPy or JAX type that it stands for."""
    if isinstance(dtype, DataType):
        return dtype
    try:
        return DataType(jnp.dtype(dtype).name if dtype is not None else None)
    except (TypeError, ValueError):
        raise KernelTypeError(
            f"`{what}` must be a PyPTO data type, not {dtype!r}.", "Use one such as pypto.DT_FP32."
        ) from None


@public
def bytes_of(dtype: DataType) -> int:
    """The size of one element. Types narrower than a byte give 1."""
    dtype = data_type(dtype)
    return 1 if dtype.value.startswith("undescribed") else dtype.dtype.itemsize


class Size(_Named):
    """What an annotation may say of an axis, in place of a number."""

    DYNAMIC = -1
    STATIC = -2


class RunMode(enum.IntEnum):
    NPU = 0
    SIM = 1


class CastMode(_Named):
    CAST_NONE, CAST_RINT, CAST_ROUND, CAST_FLOOR, CAST_CEIL, CAST_TRUNC, CAST_ODD = range(7)


class SaturationMode(_Named):
    OFF, ON = range(2)


class PrecisionType(_Named):
    INTRINSIC, HIGH_PRECISION = range(2)


class TransMode(_Named):
    CAST_NONE, CAST_RINT, CAST_ROUND = range(3)


class ReLuType(_Named):
    NO_RELU, RELU = range(2)


class ConvReLuType(_Named):
    NO_RELU, RELU = range(2)


class TileOpFormat(_Named):
    TILEOP_ND, TILEOP_NZ = range(2)


class CachePolicy(_Named):
    PREFETCH, NONE_CACHEABLE = range(2)


class TopKAlgo(_Named):
    MERGE_SORT, RADIX_SELECT = range(2)


class DequantScaleRoundingMode(_Named):
    ROUND_DOWN, ROUND_UP = range(2)


class LogBaseType(_Named):
    LOG_E, LOG_2, LOG_10 = range(3)


class OpType(_Named):
    EQ, NE, LT, LE, GT, GE = range(6)


class OutType(_Named):
    BOOL, BIT = range(2)


class ReduceMode(_Named):
    ATOMIC_ADD = 0


class ScatterMode(_Named):
    NONE, ADD, MULTIPLY = range(3)


class CompStage(_Named):
    ALL_COMPLETE, TENSOR_GRAPH, TILE_GRAPH, EXECUTE_GRAPH = range(4)
    CODEGEN_INSTRUCTION, CODEGEN_BINARY = range(4, 6)


class PassConfigKey(_Named):
    KEY_DUMP_GRAPH = 0
