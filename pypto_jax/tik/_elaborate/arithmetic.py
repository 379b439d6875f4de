"""C's scalar arithmetic: on Indexes wherever they can express it, else as Computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._ascend.chips import FLOATS, ITEMSIZE
from ...tracing.ir import scalars
from ...tracing.ir.program import Operand, Role
from ...tracing.ir.scalars import Index, IndexExpr, Value
from ...tracing.jaxprs.dtypes import constant
from ...tracing.record.recorder import Recorder
from ...tracing.replay.rounding import widen

# An integer is an Index. A float is a Python float or a 0-d Value.
ScalarValue = Index | float | Value
INT64_MAX = 2**63 - 1


def _quotient(a: Index, b: Index) -> Index:
    """`a / b`, truncated."""
    (a_lo, a_hi), (b_lo, b_hi) = scalars.bounds(a), scalars.bounds(b)
    if (a_lo >= 0 and b_lo >= 0) or (a_hi <= 0 and b_hi <= 0) or scalars.mod(a, b) == 0:
        return scalars.floordiv(a, b)
    if b_lo >= 0:
        return scalars.floordiv(a + scalars.select(scalars.less(a, 0), b - 1, 0), b)
    return _signed_like(b, _quotient(a, _magnitude(b)))


def _remainder(a: Index, b: Index) -> Index:
    return _signed_like(a, scalars.mod(_magnitude(a), _magnitude(b)))


def _magnitude(a: Index) -> Index:
    return scalars.maximum(scalars.maximum(a, -a), 0)


def _signed_like(sign: Index, value: Index) -> Index:
    return scalars.select(scalars.less(sign, 0), -value, value)


def _is_flag(index: Index) -> bool:
    lo, hi = scalars.bounds(index)
    return lo >= 0 and hi <= 1


def _and(a: Index, b: Index) -> Index | None:
    if _is_flag(a) and _is_flag(b):
        return scalars.minimum(a, b)
    if isinstance(a, int):
        return a & b if isinstance(b, int) else _and(b, a)
    if isinstance(b, int) and 0 <= b < 2**62 and not b & (b + 1):
        return scalars.mod(a, b + 1)
    return None


def _or(a: Index, b: Index) -> Index | None:
    if isinstance(a, int) and isinstance(b, int):
        return a | b
    return scalars.maximum(a, b) if _is_flag(a) and _is_flag(b) else None


def _is_shift(b: Index) -> bool:
    return isinstance(b, int) and 0 <= b < 63


# Each gives None where an Index cannot express the result.
_ON_INDICES: dict[str, Callable[..., Index | None]] = {
    "mul": lambda a, b: a * b,
    "div": _quotient,
    "floordiv": _quotient,
    "mod": _remainder,
    "min": scalars.minimum,
    "max": scalars.maximum,
    "abs": _magnitude,
    "and": _and,
    "or": _or,
    "xor": lambda a, b: a ^ b if isinstance(a, int) and isinstance(b, int) else None,
    "lshift": lambda a, b: a * 2**b if _is_shift(b) else None,
    "rshift": lambda a, b: a // 2**b if _is_shift(b) else None,
    "eq": scalars.equal,
    "ne": lambda a, b: 1 - scalars.equal(a, b),
    "lt": scalars.less,
    "le": scalars.less_equal,
    "gt": lambda a, b: scalars.less(b, a),
    "ge": lambda a, b: scalars.less_equal(b, a),
}


def _is_float(x: Array) -> bool:
    return bool(x.dtype.kind == "f")


def _sqrt(x: Array) -> Array:
    if _is_float(x):
        return jnp.sqrt(x)
    # Bit by bit, because a float would round a 64-bit integer.
    square, root = jnp.abs(x).astype(np.uint64), jnp.zeros((), np.uint64)
    for bit in reversed(range(32)):
        trial = root | np.uint64(1 << bit)
        root = jnp.where(trial * trial <= square, trial, root)
    return root


def _or_zero(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(a, b) if _is_float(a) else jnp.where(b == 0, 0, function(a, b))


_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": _or_zero(lax.div),
    "floordiv": _or_zero(lambda a, b: jnp.floor(a / b) if _is_float(a) else lax.div(a, b)),
    "mod": _or_zero(lax.rem),
    "min": jnp.minimum,
    "max": jnp.maximum,
    "abs": jnp.abs,
    "sqrt": _sqrt,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
    "lshift": jnp.left_shift,
    "rshift": jnp.right_shift,
    "countbit0": lambda x: lax.population_count(~x),
    "countbit1": lax.population_count,
    "countleading0": lax.clz,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}


def _apply(*args: Array, operation: str, dtype: np.dtype) -> Array:
    result = _ON_ARRAYS[operation](*(widen(arg.astype(dtype)) for arg in args))
    return result.astype(np.int32 if result.dtype == bool else dtype)


def _convert(x: Array, via: np.dtype, dtype: np.dtype) -> Array:
    return x.astype(via).astype(dtype)


def _bits(x: Array, dtype: np.dtype) -> Array:
    if _is_float(x):
        return lax.bitcast_convert_type(x, f"u{x.dtype.itemsize}").astype(dtype)
    return lax.bitcast_convert_type(x.astype(f"u{dtype.itemsize}"), dtype)


def fits(index: Index, dtype: str) -> bool:
    (lo, hi), limits = scalars.bounds(index), np.iinfo(dtype)
    return limits.min <= lo and hi <= limits.max


class ScalarArithmetic:
    """Signed intermediate results have 64 bits; unsigned ones wrap at their own width."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def number(self, value: Value) -> ScalarValue:
        return value if value.dtype.kind == "f" else scalars.symbol(value)

    def convert(self, value: ScalarValue, dtype: str) -> ScalarValue:
        """`value` as C converts it to `dtype`."""
        if isinstance(value, int | float):
            if isinstance(value, float) and dtype not in FLOATS:
                limits = np.iinfo(dtype if ITEMSIZE[dtype] >= 4 else np.int32)
                value = min(max(value, limits.min), limits.max) if value == value else 0
            return constant(value, dtype).item()
        if isinstance(value, IndexExpr) and dtype not in FLOATS:
            sizes, limits = self._recorder.sizes, np.iinfo(dtype)
            if fits(value, dtype):
                return value
            if sizes.decide(value):
                lo, hi = limits.min, min(limits.max, INT64_MAX)  # An Index is signed.
                if sizes.at_most(lo, value) and sizes.at_most(value, hi):
                    return scalars.clamp(value, lo, hi)
        return self.number(self._converted(value, dtype))

    def _converted(self, value: IndexExpr | Value, dtype: str) -> Value:
        atom = scalars.as_atom(value) if isinstance(value, IndexExpr) else value
        if isinstance(atom, Value) and atom.dtype == dtype:
            return atom
        via = dtype
        if isinstance(value, IndexExpr) and value.lo >= 0 and value.hi > INT64_MAX:
            via = "uint64"
        elif isinstance(value, Value) and dtype not in FLOATS and ITEMSIZE[dtype] < 4:
            via = "int32"
        types = {"via": np.dtype(via), "dtype": np.dtype(dtype)}
        return self._recorder.compute(Role.SCALAR, _convert, value, **types)

    def array(self, value: ScalarValue, dtype: str) -> Operand:
        """`value` as a 0-d array of `dtype`."""
        if isinstance(value, int | float):
            return np.array(self.convert(value, dtype), dtype)
        return self._converted(value, dtype)

    def bits(self, element: ScalarValue, dtype: str) -> ScalarValue:
        assert not isinstance(element, float)
        return self.number(
            self._recorder.compute(Role.SCALAR, _bits, element, dtype=np.dtype(dtype))
        )

    def wrapped(self, value: Index, dtype: str) -> ScalarValue:
        """An intermediate result of type `dtype`."""
        value = self._recorder.shallow(value)
        return self.convert(value, dtype) if dtype.startswith("u") else value

    def apply(self, name: str, args: list[ScalarValue], dtype: str) -> ScalarValue:
        if dtype in FLOATS:
            return self._computed(name, [self.array(arg, dtype) for arg in args], dtype)
        indices: list[Any] = [self.wrapped(arg, dtype) for arg in args]  # type: ignore[arg-type]
        # An Index is evaluated in signed 64-bit arithmetic.
        is_exact = dtype != "uint64" or all(fits(index, "int64") for index in indices)
        if name in _ON_INDICES and (is_exact or all(isinstance(i, int) for i in indices)):
            result = _ON_INDICES[name](*indices)
            if result is not None and name == "lshift" and dtype.startswith("int"):
                return self.convert(result, "int64")
            if result is not None:
                return self.wrapped(result, dtype)
        is_narrow = name not in ("lshift", "sqrt") and all(fits(i, "int32") for i in indices)
        width = dtype if dtype.startswith("u") else "int32" if is_narrow else "int64"
        return self._computed(name, indices, width)

    def _computed(self, name: str, args: list[Any], dtype: str) -> ScalarValue:
        value = self._recorder.compute(
            Role.SCALAR, _apply, *args, operation=name, dtype=np.dtype(dtype)
        )
        if name in ("eq", "ne", "lt", "le", "gt", "ge"):
            value.lo, value.hi = 0, 1
        elif name.startswith("count"):
            value.lo, value.hi = 0, 64
        elif name == "and":
            tops = [hi for lo, hi in map(scalars.bounds, args) if lo >= 0]
            value.lo, value.hi = (0, min(value.hi, *tops)) if tops else (value.lo, value.hi)
        return self.number(value)
