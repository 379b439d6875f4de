"""Scalars: run-time integers, run-time floats and typed constants."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import jax
import numpy as np

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError, KernelTypeError, KernelValueError, MissingName
from ..tracing.ir.program import Operand, Role
from ..tracing.ir.scalars import Index, Value
from ..tracing.jaxprs.dtypes import constant
from ..tracing.record.sizes import Freedom
from ..tracing.replay.rounding import round_to
from .enums import DataType, data_type
from .signatures import public, public_methods
from .state import emitter, sizes

_UNKNOWN = "This value is known only when the kernel runs"


class _RunTimeScalar:
    __array_priority__ = 100

    def __hash__(self) -> int:
        raise KernelTypeError(
            f"{_UNKNOWN}, so Python cannot look it up in a dict or a set.",
            "Compare it with `==` or `in`, or keep the table in a tensor.",
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_"):
                raise AttributeError(name)
            raise MissingName(
                f"A scalar has no `{name}`. An array of rank 0 counts as a scalar, not a tensor.",
                "Give a tensor 1 to 4 dimensions, as in `reshape(1)`.",
            )


@public_methods
class SymbolicScalar(_RunTimeScalar):
    """A run-time integer: a loop index, a dynamic size, an extent or an element of a tensor."""

    _index: Index
    _name = ""
    # A name that was never given a value reads as 0; see `branches.merge`.
    _is_valueless = False
    # With fixed sizes this would be a Python int, for which `/` gives a float.
    _is_python_int = False
    # For a loop's own index: the conditions for its first and last iteration.
    _loop_ends: tuple[Index, Index] | None = None

    def __init__(self, arg0: Any = None, arg1: Any = None) -> None:
        if isinstance(arg0, SymbolicScalar):
            vars(self).update(vars(arg0))
        elif isinstance(arg0, str):
            self._name, self._is_valueless = arg0, arg1 is None
            self._index = 0 if arg1 is None else index_of(arg1, "arg1")
        else:
            self._index = 0 if arg0 is None else index_of(arg0, "arg0")

    def is_concrete(self) -> bool:
        is_known = isinstance(self._index, int) or sizes().decide(self._index)
        return is_known and not self._is_valueless

    def concrete(self) -> int:
        if not self.is_concrete():
            raise KernelValueError(f"{_UNKNOWN}: {self}.", "Test `is_concrete()` first.")
        return self.__index__()

    @property
    def _known(self) -> Index:
        """The number, if it is a constant or depends only on sizes, which this then fixes."""
        return sizes().known(self._index)

    def is_immediate(self) -> bool:
        return self.is_concrete() and not self._name

    def is_symbol(self) -> bool:
        return bool(self._name) or isinstance(scalars.as_atom(self._index), Value)

    def is_expression(self) -> bool:
        return not (self.is_immediate() or self.is_symbol())

    def as_variable(self) -> None:
        """A hint to the Ascend compiler, with no effect here."""

    def min(self, other: SymInt) -> SymbolicScalar:
        return symbolic(scalars.minimum(self._index, index_of(other, "other")), self, other)

    def max(self, other: SymInt) -> SymbolicScalar:
        return symbolic(scalars.maximum(self._index, index_of(other, "other")), self, other)

    def __bool__(self) -> bool:
        if not isinstance(holds := sizes().known(scalars.nonzero(self._index)), int):
            raise unknown_truth()
        return bool(holds)

    def __index__(self) -> int:
        if not isinstance(number := self._known, int):
            raise KernelTypeError(
                f"{_UNKNOWN}, so it cannot be a Python number, a list index or a bound of range().",
                "Loop with pypto.loop, and keep tables in tensors.",
            )
        return number

    def __float__(self) -> float:
        return float(self.__index__())

    def __hash__(self) -> int:
        return hash(self._known) if isinstance(self._known, int) else super().__hash__()

    def __neg__(self) -> SymbolicScalar:
        return symbolic(-self._index, self)

    def __pos__(self) -> SymbolicScalar:
        return self

    def __abs__(self) -> SymbolicScalar:
        return self.max(-self)

    def __pow__(self, exponent: Any) -> Any:
        is_fraction = isinstance(exponent, float) and sizes().freedom is Freedom.FULL
        if isinstance(self._index, int) or not is_fraction and isinstance(self._known, int):
            return self.__index__() ** exponent
        return _float_operation(operator.pow, self, exponent)

    def __repr__(self) -> str:
        return self._name or repr(self._known)

    def __format__(self, spec: str) -> str:
        return format(self._known, spec) if self.is_immediate() else repr(self)

    if TYPE_CHECKING:  # Set below, from one table. With a float, the result is a float.

        def __add__(self, other: SymInt | float) -> Any: ...
        def __radd__(self, other: SymInt | float) -> Any: ...
        def __sub__(self, other: SymInt | float) -> Any: ...
        def __rsub__(self, other: SymInt | float) -> Any: ...
        def __mul__(self, other: SymInt | float) -> Any: ...
        def __rmul__(self, other: SymInt | float) -> Any: ...
        def __floordiv__(self, other: SymInt | float) -> Any: ...
        def __rfloordiv__(self, other: SymInt | float) -> Any: ...
        def __truediv__(self, other: SymInt | float) -> Any: ...
        def __rtruediv__(self, other: SymInt | float) -> Any: ...
        def __mod__(self, other: SymInt | float) -> Any: ...
        def __rmod__(self, other: SymInt | float) -> Any: ...
        def __lt__(self, other: SymInt | float) -> SymbolicScalar: ...
        def __le__(self, other: SymInt | float) -> SymbolicScalar: ...
        def __gt__(self, other: SymInt | float) -> SymbolicScalar: ...
        def __ge__(self, other: SymInt | float) -> SymbolicScalar: ...


SymInt = int | SymbolicScalar
Scalar: TypeAlias = "float | SymbolicScalar | FloatScalar | Element | np.generic"


def unknown_truth() -> KernelError:
    return KernelError(
        f"{_UNKNOWN}, so Python cannot branch on it here.",
        "Use `if`, `and`, `or`, `min` or `max` in a function whose source file is readable and "
        "unchanged since import (not exec or the plain REPL). In place of `while`, use "
        "pypto.loop. Under jax.jit, put the code in a @pypto.jit kernel.",
    )


def symbolic(index: Index, *sources: object) -> SymbolicScalar:
    """The user's view of an Index that was computed from `sources`."""
    scalar = SymbolicScalar.__new__(SymbolicScalar)
    scalar._index = emitter().shallow(index)
    if any(isinstance(source, SymbolicScalar) and source._is_valueless for source in sources):
        scalar._is_valueless = True
    if sources and all(map(is_python_int, sources)):
        scalar._is_python_int = True
    return scalar


def as_python_int(index: Index) -> Any:
    """What stands for the Python int that a recording with fixed sizes would have here."""
    return index if isinstance(index, int) else symbolic(index, 0)


def is_python_int(value: object) -> bool:
    return value._is_python_int if isinstance(value, SymbolicScalar) else is_integer(value)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral | np.bool_ | SymbolicScalar)


def index_of(value: Any, what: str) -> Index:
    """The Index behind an int or a SymbolicScalar that the user gave as `what`."""
    if isinstance(value, SymbolicScalar):
        return value._index
    if not is_integer(value):
        raise KernelTypeError(
            f"`{what}` must be an int or a SymbolicScalar, not {value!r}.",
            "Divide with // to keep a size whole.",
        )
    return int(value)


def static_int(value: Any, what: str) -> int:
    """An integer that must be known while recording, such as a tile's size."""
    index = sizes().known(index_of(value, what))
    if not isinstance(index, int):
        raise KernelValueError(
            f"`{what}` must be a constant, but {value} is known only when the kernel runs.",
            "Use a fixed size, and give the run-time extent as `valid_shape`.",
        )
    return index


class FloatScalar(_RunTimeScalar):
    """A run-time fp32 number: a 0-d array argument, or arithmetic on run-time values."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __neg__(self) -> Any:
        return _float_operation(operator.mul, self, -1.0)

    def __abs__(self) -> FloatScalar:
        return FloatScalar(emitter().compute("abs", operator.abs, self._value))

    def __bool__(self) -> bool:
        raise unknown_truth()

    def __float__(self) -> float:
        raise KernelTypeError(
            f"{_UNKNOWN}, so it cannot be a Python number.",
            "Use operators on it, or pass a Python float, which is a constant.",
        )

    def __repr__(self) -> str:
        return "<run-time float>"


def _float_operation(function: Callable[..., Any], a: Any, b: Any) -> Any:
    if not (is_scalar(a) and is_scalar(b)):
        return NotImplemented
    operands = [scalar_operand(x, np.dtype(np.float32)) for x in (a, b)]
    value = emitter().compute(function.__name__, function, *operands)
    return symbolic(emitter().as_index(value)) if value.dtype == bool else FloatScalar(value)


def _nonzero_divisor(divide: Callable[[Index, Index], Index]) -> Callable[[Index, Index], Index]:
    def checked(a: Index, b: Index) -> Index:
        if sizes().known(scalars.equal(b, 0)) == 1:
            raise KernelValueError("Division of a scalar by zero.", "Check the divisor first.")
        return divide(a, b)

    return checked


_INTEGER_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": _nonzero_divisor(scalars.floordiv),
    "truediv": _nonzero_divisor(scalars.floordiv),
    "mod": _nonzero_divisor(scalars.mod),
    "lt": scalars.less,
    "le": scalars.less_equal,
    "gt": lambda a, b: scalars.less(b, a),
    "ge": lambda a, b: scalars.less_equal(b, a),
    "eq": scalars.equal,
    "ne": lambda a, b: 1 - scalars.equal(a, b),
}


def _operator(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        a, b = (other, self) if is_reflected else (self, other)
        if name == "truediv" and is_python_int(a) and is_python_int(b):
            return int(a) / int(b)
        if is_integer(a) and is_integer(b):
            return symbolic(_INTEGER_OPERATIONS[name](index_of(a, name), index_of(b, name)), a, b)
        if all(isinstance(x, numbers.Real) or _is_known(x) for x in (a, b)):
            return getattr(operator, name)(float(a), float(b))
        return _float_operation(getattr(operator, name), a, b)

    return method


def _is_known(value: Any) -> bool:
    if not isinstance(value, SymbolicScalar):
        return False
    return isinstance(value._index if sizes().freedom is Freedom.FULL else value._known, int)


def _add_operators() -> None:
    for name in _INTEGER_OPERATIONS:
        for kind in (SymbolicScalar, FloatScalar):
            setattr(kind, f"__{name}__", _operator(name, False))
            if len(name) > 2:  # Python reflects comparisons by itself.
                setattr(kind, f"__r{name}__", _operator(name, True))
    setattr(FloatScalar, "__pow__", _operator("pow", False))  # noqa: B010


_add_operators()


@public_methods
@dataclass(frozen=True, init=False)
class Element:
    """A constant with a data type."""

    dtype: DataType
    value: int | float

    def __init__(self, dtype: DataType, value: int | float) -> None:
        if not is_scalar(value):
            raise KernelTypeError(f"An Element holds a number, not {value!r}.", "Pass a number.")
        object.__setattr__(self, "dtype", data_type(dtype))
        object.__setattr__(self, "value", value)


def is_scalar(value: object) -> bool:
    """Whether this can stand next to a tensor as a number."""
    if isinstance(value, np.generic | np.ndarray):
        return value.shape == () and value.dtype.kind in "biufV"
    return isinstance(value, numbers.Real | SymbolicScalar | FloatScalar | Element) or (
        isinstance(value, jax.Array) and value.shape == ()
    )


def is_float_scalar(value: object) -> bool:
    if isinstance(value, Element):
        return jax.numpy.issubdtype(value.dtype.dtype, jax.numpy.floating)
    if isinstance(value, np.ndarray | jax.Array):
        return value.dtype.kind not in "biu"
    return is_scalar(value) and not is_integer(value)


def scalar_operand(value: Any, dtype: np.dtype) -> Operand:
    """Any scalar as a 0-d operand of `dtype`."""
    operand: Operand
    if isinstance(value, Element):
        value = value.value
    if isinstance(value, FloatScalar):
        operand = value._value
    elif isinstance(value, jax.core.Tracer):
        operand = Value((), value.dtype)
        operand.data = value
    elif isinstance(value, SymbolicScalar) and not isinstance(value._index, int):
        operand = value._index
    else:
        return constant(float(value) if is_float_scalar(value) else int(value), dtype)
    if isinstance(operand, Value) and operand.dtype == dtype:
        return operand
    return emitter().compute(Role.SCALAR, round_to, operand, dtype=np.dtype(dtype))


def _on_integers(function: Callable[[Index, Index], Index], a: SymInt, b: SymInt) -> Any:
    index = function(index_of(a, "a"), index_of(b, "b"))
    is_plain = not isinstance(a, SymbolicScalar) and not isinstance(b, SymbolicScalar)
    return index if is_plain else symbolic(index, a, b)


@public
def minimum(a: SymInt, b: SymInt) -> Any:
    """The smaller of two integers; an int if both are ints."""
    return _on_integers(scalars.minimum, a, b)


@public
def maximum(a: SymInt, b: SymInt) -> Any:
    """The larger of two integers; an int if both are ints."""
    return _on_integers(scalars.maximum, a, b)


@public
def ceildiv(a: SymInt, b: SymInt) -> Any:
    """`(a + b - 1) // b`; an int if both are ints."""
    return _on_integers(lambda a, b: _INTEGER_OPERATIONS["floordiv"](a + b - 1, b), a, b)
