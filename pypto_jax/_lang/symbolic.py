"""Scalars: run-time integers, run-time floats and typed constants.

A DYNAMIC size is a SymbolicScalar that means what the Python int would. With `n` at 12:

    n * 2 + 1      stays an expression of the size, and serves every call
    n > 4          is True, under the size guard "n > 4"
    n * 0.3        is Python's 3.5999999999999996, under the size guard "n == 12"
"""

from __future__ import annotations

import math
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
from .state import emitter, sizes, state

_UNKNOWN = "This value is known only when the kernel runs"
# fp32 holds every integer up to this one.
_MAX_EXACT = 2**24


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
            if hasattr(int, name) and (number := plain(self)) is not self:
                return getattr(number, name)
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
    # Were no axis DYNAMIC, this would be a Python int.
    _is_python_int = False
    # In Python this would be an int, but which one is known only when the kernel runs.
    _is_chosen_int = False
    # For a loop's own index: the conditions for its first and last iteration.
    _loop_ends: tuple[Index, Index] | None = None

    def __init__(self, arg0: Any = None, arg1: Any = None) -> None:
        if isinstance(arg0, SymbolicScalar):
            vars(self).update(vars(arg0), _is_python_int=False, _is_chosen_int=False)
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
        is_bare = isinstance(scalars.as_atom(self._index), Value) and not self.is_concrete()
        return bool(self._name) or is_bare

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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(number := self._known, int):
            return np.array(number, dtype)
        held = np.empty((), object)
        held[()] = self
        return held

    def __hash__(self) -> int:
        return hash(self._known) if isinstance(self._known, int) else super().__hash__()

    def __neg__(self) -> SymbolicScalar:
        return symbolic(-self._index, self)

    def __pos__(self) -> SymbolicScalar:
        return self

    def __abs__(self) -> SymbolicScalar:
        return self.max(-self)

    def __invert__(self) -> int:
        return ~self.__index__()

    def __round__(self, digits: int | None = None) -> SymInt:
        return self if digits is None else round(self.__index__(), digits)

    __ceil__ = __floor__ = __trunc__ = __pos__

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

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
        def __pow__(self, other: SymInt | float) -> Any: ...
        def __lt__(self, other: SymInt | float) -> SymbolicScalar: ...
        def __le__(self, other: SymInt | float) -> SymbolicScalar: ...
        def __gt__(self, other: SymInt | float) -> SymbolicScalar: ...
        def __ge__(self, other: SymInt | float) -> SymbolicScalar: ...


SymInt = int | SymbolicScalar
Scalar: TypeAlias = "float | SymbolicScalar | FloatScalar | Element | np.generic"


def unknown_truth() -> KernelError:
    return KernelError(
        f"{_UNKNOWN}, so Python cannot branch on it here.",
        "Use `if`, `and`, `or`, `min` or `max`, and pypto.loop in place of `while`. The function's "
        "source must be readable, and unchanged since import. So not exec or the plain REPL: save "
        "it in a file and import it, or use IPython. Under jax.jit, use a @pypto.jit kernel.",
    )


def symbolic(index: Index, *sources: object) -> SymbolicScalar:
    """The user's view of an Index that was computed from `sources`."""
    scalar = SymbolicScalar.__new__(SymbolicScalar)
    scalar._index = emitter().shallow(index)
    if any(isinstance(source, SymbolicScalar) and source._is_valueless for source in sources):
        scalar._is_valueless = True
    if sources and all(map(is_python_int, sources)):
        scalar._is_python_int = True
    elif sources and all(map(acts_as_int, sources)):
        scalar._is_chosen_int = True
    return scalar


def chosen_int(index: Index, a: object, b: object) -> SymbolicScalar:
    """One of two integers, as a run-time condition decides."""
    scalar = symbolic(index)
    scalar._is_chosen_int = acts_as_int(a) and acts_as_int(b)
    return scalar


def acts_as_int(value: object) -> bool:
    """Whether the program wrote it as a Python int, so that `/` does not floor it."""
    return is_python_int(value) or (isinstance(value, SymbolicScalar) and value._is_chosen_int)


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
    if isinstance(value, SizeFloat) and value._whole is not None:
        _note_reading("floored")
        return value._whole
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


class SizeFloat:
    """The Python float `function(a, b)` of sizes, which fixes them only when it is looked at.

    On the chip, `/` of sizes is `//`, and programs count trips with it. `whole` is that reading.
    It holds where only an integer will do, and where Python's float would be an error.
    """

    __array_priority__ = 100

    def __init__(self, function: Callable[..., Any], a: Any, b: Any, whole: Index | None) -> None:
        self._function, self._operands, self._whole = function, (a, b), whole

    def _exact(self) -> Any:
        operands = (x._exact() if isinstance(x, SizeFloat) else plain(x) for x in self._operands)
        a, b = operands
        is_run_time = isinstance(a, SymbolicScalar) or isinstance(b, SymbolicScalar)
        return _float_operation(self._function, a, b) if is_run_time else self._function(a, b)

    def _quotient(self) -> tuple[Any, ...]:
        """The two sizes of which this is the quotient, if a float holds them exactly."""
        is_quotient = self._function is operator.truediv and all(map(is_python_int, self._operands))
        return self._operands * (is_quotient and all(_fits(x, 2**53) for x in self._operands))

    def __ceil__(self) -> Any:
        return -(-pair[0] // pair[1]) if (pair := self._quotient()) else math.ceil(self._exact())

    def __floor__(self) -> Any:
        return pair[0] // pair[1] if (pair := self._quotient()) else math.floor(self._exact())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._exact(), digits)

    def __int__(self) -> int:
        return int(self._exact())

    __trunc__ = __int__

    def __index__(self) -> int:
        return static_int(self, "This number")

    def __neg__(self) -> Any:
        return _applied("mul", self, -1)

    def __repr__(self) -> str:
        return repr(self._exact())

    def __format__(self, spec: str) -> str:
        return format(self._exact(), spec)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(plain(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(
            plain(self) if hasattr(float, name) else symbolic(index_of(self, name)), name
        )


numbers.Number.register(SymbolicScalar)
numbers.Real.register(SizeFloat)


def plain(value: Any) -> Any:
    """The Python number that `value` stands for, which fixes its sizes. Else `value` itself."""
    if isinstance(value, SymbolicScalar) and isinstance(number := value._known, int):
        return number
    if not isinstance(value, SizeFloat):
        return value
    exact = value._exact()
    if value._whole is not None and (
        isinstance(exact, FloatScalar) or exact != sizes().known(value._whole)
    ):
        _note_reading("exact")
    return exact


def _note_reading(reading: str) -> None:
    if state.in_kernel:
        state.body.quotient_readings.add(reading)
    if len(state.body.quotient_readings) > 1:
        raise KernelValueError(
            "This kernel uses `/` of sizes both as a whole number, as the chip does, and as a "
            "fraction, as Python does. At these sizes the two differ.",
            "Write `n // 8` for a whole number, and `n / 8.0` for a fraction.",
        )


def _fits(value: Any, limit: int) -> bool:
    """Whether an integer that sizes decide lies within `limit` of zero."""
    index = index_of(value, "value")
    return sizes().at_most(-limit, index) and sizes().at_most(index, limit)


def _is_exact_in_fp32(value: Any) -> bool:
    if type(value) is float:
        return 2**-60 < abs(value) < 2**60 and float(np.float32(value)) == value
    return is_integer(value) and _fits(value, _MAX_EXACT)


def _float_operation(function: Callable[..., Any], a: Any, b: Any) -> Any:
    if not (is_scalar(a) and is_scalar(b)):
        return NotImplemented
    operands = [scalar_operand(x, np.dtype(np.float32)) for x in (a, b)]
    value = emitter().compute(function.__name__, function, *operands)
    return symbolic(emitter().as_index(value)) if value.dtype == bool else FloatScalar(value)


def _divides_by_zero(dividend: int) -> tuple[str, str]:
    return f"This divides {dividend} by zero.", "Put it under an `if` that tests the divisor."


def _nonzero_divisor(divide: Callable[[Index, Index], Index]) -> Callable[[Index, Index], Index]:
    def checked(a: Index, b: Index) -> Index:
        if sizes().known(scalars.equal(b, 0)) == 1:
            raise KernelValueError("Division of a scalar by zero.", "Check the divisor first.")
        if not sizes().decide(b):
            emitter().trap(scalars.nonzero(b), _divides_by_zero, a)
        return divide(a, b)

    return checked


_INTEGER_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": _nonzero_divisor(scalars.floordiv),
    "truediv": _nonzero_divisor(scalars.floordiv),
    "mod": _nonzero_divisor(scalars.mod),
}
_COMPARISONS: dict[str, Callable[[Index, Index], Index]] = {
    "lt": scalars.less,
    "le": scalars.less_equal,
    "gt": lambda a, b: scalars.less(b, a),
    "ge": lambda a, b: scalars.less_equal(b, a),
    "eq": scalars.equal,
    "ne": lambda a, b: 1 - scalars.equal(a, b),
}
_BITWISE = ("and", "or", "xor", "lshift", "rshift")


def floored(value: Any) -> Index | None:
    """What the chip would have for this value, if that is an integer."""
    if isinstance(value, SizeFloat):
        return value._whole
    return index_of(value, "value") if is_integer(value) else None


def _compared(name: str, a: Any, b: Any) -> Any:
    """An integer against a number, exactly as Python compares them."""
    if not is_integer(b):
        if not math.isfinite(b) or (name in ("eq", "ne") and b != int(b)):
            holds = getattr(operator, name)(0.0 if math.isinf(b) else math.nan, b)
            return holds if is_python_int(a) else symbolic(int(holds))
        b = math.ceil(b) if name in ("lt", "ge") else math.floor(b)
    result = symbolic(_COMPARISONS[name](index_of(a, name), index_of(b, name)))
    return bool(result) if is_python_int(a) and is_python_int(b) else result


def _applied(name: str, a: Any, b: Any) -> Any:
    """The operator `name` on two operands, of which one at least is a scalar of ours."""
    function = getattr(operator, f"__{name}__")
    if not all(is_scalar(x) or isinstance(x, numbers.Number | np.ndarray) for x in (a, b)):
        return NotImplemented
    if isinstance(a, FloatScalar) or isinstance(b, FloatScalar):
        return NotImplemented if name in _BITWISE else _float_operation(function, a, b)
    has_own_rules = any(map(_has_own_rules, (a, b)))
    if name in _INTEGER_OPERATIONS and not has_own_rules:
        if (result := _free_arithmetic(name, a, b)) is not None:
            return result
    elif name in _COMPARISONS and not has_own_rules:
        b = plain(b) if isinstance(b, SizeFloat) else b
        if isinstance(a, SymbolicScalar) and (is_integer(b) or isinstance(b, float)):
            return _compared(name, a, b)
    # Python or NumPy gives the result, wherever sizes decide an operand.
    fixed = plain(a), plain(b)
    if fixed[0] is not a or fixed[1] is not b:
        return function(*fixed)
    if name in _COMPARISONS and is_integer(a) and isinstance(b, numbers.Real | np.bool_):
        return _compared(name, a, b)
    if name in _INTEGER_OPERATIONS and is_integer(a) and is_integer(b):
        return _free_arithmetic(name, a, b)
    return NotImplemented if name in _BITWISE else _float_operation(function, a, b)


def _has_own_rules(value: Any) -> bool:
    """Whether this is an array or a number of NumPy's that wraps or rounds as Python's do not."""
    is_numpy = isinstance(value, np.generic | np.ndarray)
    return is_numpy and not isinstance(value, np.int32 | np.int64 | np.float64)


def _free_arithmetic(name: str, a: Any, b: Any) -> Any:
    """The result, if it can be had without fixing a size. Else None."""
    function, x, y = getattr(operator, name), floored(a), floored(b)
    is_quotient = name == "truediv" and acts_as_int(a) and acts_as_int(b)
    if is_integer(a) and is_integer(b) and not is_quotient:
        return symbolic(_INTEGER_OPERATIONS[name](index_of(a, name), index_of(b, name)), a, b)
    is_division = name in ("truediv", "floordiv", "mod")
    if is_division and y is not None and sizes().known(scalars.equal(y, 0)) == 1:
        return None
    if x is not None and y is not None:
        return SizeFloat(function, a, b, _INTEGER_OPERATIONS[name](x, y))
    # One correctly rounded step in fp32 gives what Python's result rounds to.
    is_free = any(index is not None and sizes().decide(index) for index in (x, y))
    if is_free and sizes().freedom is Freedom.FULL and name not in ("floordiv", "mod"):
        return SizeFloat(function, a, b, None) if all(map(_is_exact_in_fp32, (a, b))) else None
    return None


def _add_operators() -> None:
    def method(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
        if is_reflected:
            return lambda self, other: _applied(name, other, self)
        return lambda self, other: _applied(name, self, other)

    for kind in (SymbolicScalar, FloatScalar, SizeFloat):
        for name in (*_INTEGER_OPERATIONS, *_COMPARISONS, *_BITWISE, "pow"):
            setattr(kind, f"__{name}__", method(name, False))
            if name not in _COMPARISONS:  # Python reflects those by itself.
                setattr(kind, f"__r{name}__", method(name, True))
    for function in (bool, float, hash, abs, operator.pos):
        forced = lambda self, function=function: function(plain(self))  # noqa: E731
        setattr(SizeFloat, f"__{function.__name__}__", forced)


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
    if isinstance(value, SizeFloat) and value._whole is None and dtype == np.float32:
        pair = (scalar_operand(x, dtype) for x in value._operands)
        return emitter().compute(Role.SCALAR, value._function, *pair)
    is_size = isinstance(value, SymbolicScalar) and sizes().decide(value._index)
    # A conversion at run time may round twice, by way of fp32.
    if isinstance(value, SizeFloat) or (is_size and not _fits(value, _MAX_EXACT)):
        value = plain(value)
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
    is_plain = not any(isinstance(x, SymbolicScalar | SizeFloat) for x in (a, b))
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
