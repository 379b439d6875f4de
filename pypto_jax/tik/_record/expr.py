"""Expr: a formula over Scalars, loop variables and immediates, typed as in C."""

from __future__ import annotations

import dis
import functools
import numbers
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from ..._ascend.chips import FLOATS, ITEMSIZE
from ...tracing.ir.errors import KernelError, KernelTypeError, user_frame, warn
from ...tracing.jaxprs.dtypes import constant
from ...tracing.jaxprs.float_mode import keeping_subnormals
from .._tree import Const, ScalarOp, Sum, Term

# Terms are walked recursively, and a shared part is walked each time it occurs.
MAX_DEPTH, MAX_OPERATIONS = 120, 20_000
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Integers narrower than 32 bits promote to int32. Later entries win.
_RANKS = ("int32", "uint32", "int64", "uint64", "float16", "float32")
_NO_KEY = (
    "A Scalar or Expr has no value while the program is recorded, so Python cannot look it up in "
    "a dict or a set."
)
_INSTEAD_OF_A_KEY = "Compare it in an if_scope, or keep the table in a tensor."
_LOOKUPS_WITH_A_DEFAULT = ("get", "pop", "setdefault")
_BITWISE = ("and", "or", "xor", "lshift", "rshift", "mod")


def _operator(name: str, reflected: bool = False) -> Callable[[ExprLike, Number], Expr]:
    def method(self: ExprLike, other: Number) -> Any:
        if not isinstance(other, ExprLike | numbers.Real | np.bool_):
            return NotImplemented
        return binary(name, other, self) if reflected else binary(name, self, other)

    return method


class ExprLike:
    """Whatever can stand in an Expr."""

    __array_ufunc__ = None  # Makes NumPy numbers defer to our reflected operators.

    def _as_expr(self) -> Expr:
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")

    def __hash__(self) -> int:
        # A look-up by identity would quietly miss every key that the value equals at run time.
        # A Scalar is a key of `evaluates=`, though, so not every use of one can be refused.
        caller = sys._getframe(1)
        if caller is user_frame():
            operation = _operation_at(caller.f_code, caller.f_lasti)
            if operation == "CONTAINS_OP" or type(self) is Expr:
                raise KernelTypeError(_NO_KEY, _INSTEAD_OF_A_KEY)
            if operation in _LOOKUPS_WITH_A_DEFAULT:
                warn(f"{_NO_KEY} It matches only itself. {_INSTEAD_OF_A_KEY}")
        return object.__hash__(self)


@functools.lru_cache(maxsize=256)
def _operation_at(code: CodeType, offset: int) -> str:
    """The name of the method that this bytecode calls, or else that of the bytecode."""
    name = dis.opname[code.co_code[offset]]
    if "CALL" not in name:
        return name
    # A call starts where its callee does.
    spans = [(line, column) for line, _, column, _ in code.co_positions()]
    methods = (
        each.argval
        for each in dis.get_instructions(code)
        if each.opname in ("LOAD_METHOD", "LOAD_ATTR")
        and each.offset < offset
        and spans[each.offset // 2] == spans[offset // 2]
    )
    return [name, *methods][-1]


# An immediate, a Scalar, an Expr or a tensor's element. A `Whole` may be a float such as `n / 16`.
Number = int | float | np.number[Any] | ExprLike
Whole = Number


class Expr(ExprLike):
    """A formula, evaluated each time it is used."""

    def __init__(
        self, term: Term, dtype: str, *parts: Expr, depth: int = 0, operations: int = 0
    ) -> None:
        self._term, self.dtype = term, dtype
        self._depth: int = depth or 1 + max((part._depth for part in parts), default=0)
        self._operations: int = operations or 1 + sum(part._operations for part in parts)
        if self._depth > MAX_DEPTH or self._operations > MAX_OPERATIONS:
            raise KernelError(
                f"This Expr nests more than {MAX_DEPTH} deep, or has more than "
                f"{MAX_OPERATIONS} operations.",
                "Keep the running value in a Scalar, with set_as.",
            )

    def _as_expr(self) -> Expr:
        return self

    def __neg__(self) -> Expr:
        return binary("mul", self, -1)

    def __pos__(self) -> Expr:
        return self

    def __invert__(self) -> Expr:
        if self.dtype in FLOATS:
            raise KernelTypeError("`~` needs an integer, but this Expr is a float.")
        return binary("eq", self, 0) if self.dtype == "bool" else binary("sub", -1, self)

    def astype(self, dtype: str) -> Expr:
        """The value converted as in C."""
        dtype = dtype_name(dtype)
        return Expr(ScalarOp("cast", (self._term,), dtype), dtype, self)

    def __bool__(self) -> bool:
        raise KernelTypeError(
            "A Scalar or Expr has no value while the program is recorded, so Python cannot "
            "branch on it or count with it.",
            "Use if_scope for `if`, for_range for `range`, tik.all and tik.any for `and` and "
            "`or`, and scalar_min and scalar_max for `min` and `max`.",
        )

    __index__ = __int__ = __float__ = __bool__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype})"


Integer = int | Expr


def dtype_name(dtype: Any) -> str:
    name = dtype.name if isinstance(dtype, np.dtype) else dtype
    if not isinstance(name, str) or name not in ITEMSIZE:
        raise KernelTypeError(
            f"{dtype!r} is not a TIK dtype.", f"Use one of {', '.join(ITEMSIZE)}."
        )
    return name


def number(value: Any, role: str) -> int | float | Expr:
    """An immediate as a Python number; anything else as an Expr."""
    if isinstance(value, ExprLike):
        return value._as_expr()
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    if isinstance(value, numbers.Real):
        with keeping_subnormals():
            return float(value)
    raise KernelTypeError(f"{role} must be a number, a Scalar or an Expr, not {value!r}.")


def immediate(value: int | float, dtype: str) -> Const:
    """A Python number, rounded or wrapped to `dtype`."""
    if dtype in FLOATS:
        with keeping_subnormals():
            return Const(float(constant(value, dtype)), "float")
    if isinstance(value, float) and not np.isfinite(value):
        raise KernelTypeError(f"{value} has no {dtype} value.")
    return Const(int(constant(value, dtype)), "int")


def term_of(value: int | float | Expr, dtype: str = "int64") -> Term:
    return value._term if isinstance(value, Expr) else immediate(value, dtype)


def _rank(value: int | float | Expr, other: int | float | Expr) -> int:
    if isinstance(value, Expr):
        return _RANKS.index(value.dtype) if value.dtype in _RANKS else 0
    if isinstance(value, float):
        return 0 if isinstance(other, Expr) and other.dtype in FLOATS else len(_RANKS) - 1
    if -(2**31) <= value < 2**31:
        return 0
    if 0 <= value < 2**32 and isinstance(other, Expr) and other.dtype == "uint32":
        return 1
    return 2 if value < 2**63 else 3


def _linear(value: Integer, dtype: str) -> tuple[dict[Term, int], int, int]:
    """The weights, the constant and the depth of `value` as a part of a Sum in `dtype`."""
    if isinstance(value, int):
        return {}, value, 1
    term = value._term
    # An unsigned Sum wraps at its own width, so it stays whole inside any other.
    if isinstance(term, Sum) and (term.dtype == dtype or term.dtype.startswith("int")):
        assert isinstance(term.const, Const)
        return dict(term.terms), term.const.value, value._depth
    return {term: 1}, 0, value._depth + 1


def _sum(dtype: str, *weighted: tuple[Integer, int]) -> Expr:
    weights: dict[Term, int] = {}
    const = depth = operations = 0
    for value, factor in weighted:
        terms, offset, its_depth = _linear(value, dtype)
        const, depth = const + offset * factor, max(depth, its_depth)
        if isinstance(value, Expr) and not terms.keys() <= weights.keys():
            operations += value._operations
        for term, weight in terms.items():
            weights[term] = weights.get(term, 0) + weight * factor
    total = Sum(tuple(pair for pair in weights.items() if pair[1]), Const(const, "int"), dtype)
    return Expr(total, dtype, depth=depth, operations=operations)


def binary(name: str, left: Any, right: Any) -> Expr:
    a, b = number(left, "An operand"), number(right, "An operand")
    is_shift = name.endswith("shift")
    dtype = _RANKS[_rank(a, b) if is_shift else max(_rank(a, b), _rank(b, a))]
    if name in _BITWISE and max(_rank(a, b), _rank(b, a)) >= _RANKS.index("float16"):
        return binary(
            name, whole(a, f"An operand of `{name}`"), whole(b, f"An operand of `{name}`")
        )
    if name in ("div", "floordiv", "mod") and dtype not in FLOATS and is_same(b, 0):
        raise KernelError("This Expr divides an integer by zero.")
    if dtype not in FLOATS:
        assert not isinstance(a, float) and not isinstance(b, float)
        if name in ("add", "sub"):
            return _sum(dtype, (a, 1), (b, 1 if name == "add" else -1))
        if name == "mul" and isinstance(b, int):
            return _sum(dtype, (a, b))
        if name == "mul" and isinstance(a, int):
            return _sum(dtype, (b, a))
    exprs = [value for value in (a, b) if isinstance(value, Expr)]
    is_logical = name in ("and", "or") and [expr.dtype for expr in exprs] == ["bool", "bool"]
    term = ScalarOp(name, (term_of(a, dtype), term_of(b, dtype)), dtype)
    kind = "bool" if name in COMPARISONS or is_logical else dtype
    if dtype in FLOATS and name in ("add", "sub", "mul", "floordiv"):
        return _MaybeWhole(term, dtype, name, a, b)
    return Expr(term, kind, *exprs)


class _MaybeWhole(Expr):
    """A float Expr such as `i * (n / 16)`, which is exact arithmetic when used as an integer."""

    def __init__(self, term: Term, dtype: str, name: str, *operands: int | float | Expr) -> None:
        super().__init__(term, dtype, *(x for x in operands if isinstance(x, Expr)))
        self._recipe = name, operands


def whole(value: Any, role: str) -> Integer:
    """`value` as an int, or as a signed integer Expr that is not a constant."""
    if type(value) is int:
        return value
    value = number(value, role)
    if isinstance(value, _MaybeWhole):
        name, operands = value._recipe
        value = binary(name, *(whole(operand, role) for operand in operands))
    if not isinstance(value, Expr):
        if isinstance(value, float) and not value.is_integer():
            raise KernelTypeError(f"{role} must be a whole number, not {value}.")
        return int(value)
    if value.dtype in FLOATS:
        raise KernelTypeError(
            f"{role} must be an integer, but it is a {value.dtype} Scalar or Expr.",
            "Convert it with scalar_conv.",
        )
    term, is_unsigned = value._term, value.dtype.startswith("u")
    if isinstance(term, Sum) and not term.terms and isinstance(term.const, Const):
        return int(immediate(term.const.value, value.dtype if is_unsigned else "int64").value)
    return value.astype("int64") if is_unsigned else value


def is_same(a: Any, b: Any) -> bool:
    """Whether two numbers or Exprs are certain to be equal."""
    if isinstance(a, Expr) or isinstance(b, Expr):
        return isinstance(a, Expr) and isinstance(b, Expr) and a._term == b._term
    return bool(a == b)


def ceil_div(a: Integer, b: int) -> Integer:
    return (a + (b - 1)) // b


def round_up(a: Integer, b: int) -> Integer:
    return ceil_div(a, b) * b


def condition(value: Any) -> bool | Expr:
    if not isinstance(value, ExprLike):
        return bool(number(value, "A condition"))
    expr = value._as_expr()
    return expr if expr.dtype == "bool" else binary("ne", expr, 0)


def _combine(name: str, deciding: bool, values: tuple[Any, ...]) -> bool | Expr:
    conditions = [condition(value) for value in values]
    if any(each is deciding for each in conditions):
        return deciding
    exprs = [each for each in conditions if isinstance(each, Expr)]
    return functools.reduce(functools.partial(binary, name), exprs) if exprs else not deciding


def all_of(*conditions: Number) -> bool | Expr:
    """Whether every condition holds."""
    return _combine("and", False, conditions)


def any_of(*conditions: Number) -> bool | Expr:
    """Whether some condition holds."""
    return _combine("or", True, conditions)


def negate(value: Number) -> bool | Expr:
    """Whether the condition fails."""
    test = condition(value)
    return binary("eq", test, 0) if isinstance(test, Expr) else not test
