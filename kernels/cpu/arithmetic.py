"""JAX's element-wise primitives on registers of fp32, fp64, integers and booleans.

No instruction carries a fast-math flag, so LLVM neither fuses nor reorders them. None can trap.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ...tracing.jaxprs import elementary
from ...tracing.jaxprs.compat import callee, interpret, without_mesh
from ...tracing.jaxprs.expansions import power
from . import formats, transcendental
from .llvm import Reg


class Rule(NamedTuple):
    """`emit` takes the operands' dtype, then their registers. `cost` is in instructions."""

    emit: Callable[..., Reg]
    cost: int = 1


def _plain(function: Callable[..., Reg], cost: int = 1) -> Rule:
    return Rule(lambda _, *args, **params: function(*args), cost)


def _ordering(name: str) -> Rule:
    def emit(dtype: np.dtype, a: Reg, b: Reg) -> Reg:
        if a.is_float:
            return a.compare("une" if name == "ne" else f"o{name}", b)
        return a.compare(name if name in ("eq", "ne") else _sign_letter(dtype) + name, b)

    return Rule(emit)


def _sign_letter(dtype: np.dtype) -> str:
    return "s" if formats.is_signed(dtype) else "u"


def _extreme(name: str) -> Rule:
    def emit(dtype: np.dtype, a: Reg, b: Reg) -> Reg:
        for x, limit in ((a, b), (b, a)):
            # Against a number that is no zero, only the other's NaN needs care.
            if abs(limit.known_float or 0) > 0:
                return (x < limit if name == "max" else x > limit).select(limit, x)
        return a.intrinsic(f"{name}imum" if a.is_float else _sign_letter(dtype) + name, b)

    return Rule(emit, 4)


def _divided(name: str, dtype: np.dtype, a: Reg, b: Reg) -> Reg:
    """XLA's quotient or remainder: by zero they are -1 and `a`."""
    if a.is_float:
        return a / b if name == "div" else _function("fmod", a, b)
    by_zero, by_minus_one = b.compare("eq", 0), b.compare("eq", -1)
    is_signed = formats.is_signed(dtype)
    divisor = (by_zero | by_minus_one if is_signed else by_zero).select(1, b)
    result = a.binary(_sign_letter(dtype) + name, divisor)
    if dtype.itemsize <= 4 and result.lanes > 1:
        # No CPU divides vectors of integers, and a float with enough bits truncates to the same.
        # For a constant, LLVM multiplies instead.
        wide = np.dtype(np.float64 if dtype.itemsize == 4 else np.float32)
        x, y = (formats.convert(reg, dtype, wide) for reg in (a, divisor))
        whole = (x / y).cast("fptosi" if is_signed else "fptoui", a.kind)
        is_constant = a.ir.call(f"llvm.is.constant.{b.suffix}", "i1", 1, [b], pure=True)
        result = is_constant.select(result, whole if name == "div" else a - whole * divisor)
    result = by_minus_one.select(-a, result) if is_signed and name == "div" else result
    return by_zero.select(-1 if name == "div" else a, result)


def _shift(name: str) -> Rule:
    def emit(dtype: np.dtype, a: Reg, b: Reg) -> Reg:
        width = 8 * dtype.itemsize
        shifted = a.binary(name, b.intrinsic("umin", width - 1))
        return shifted if name == "ashr" else b.compare("ult", width).select(shifted, 0)

    return Rule(emit)


def _sign(dtype: np.dtype, x: Reg) -> Reg:
    if x.is_float:
        return x.compare("one", 0).select(x.ir.constant(1, x.kind).intrinsic("copysign", x), x)
    if formats.is_signed(dtype):
        return x.intrinsic("smin", 1).intrinsic("smax", -1)
    return x.intrinsic("umin", 1)


def _abs(dtype: np.dtype, x: Reg) -> Reg:
    if x.is_float:
        return x.intrinsic("fabs")
    return x.intrinsic("smax", -x) if formats.is_signed(dtype) else x


def _high_product(dtype: np.dtype, a: Reg, b: Reg) -> Reg:
    width = 8 * dtype.itemsize
    x, y = (reg.resized(f"i{2 * width}", formats.is_signed(dtype)) for reg in (a, b))
    return (x * y >> width).resized(a.kind)


def _round(_: np.dtype, x: Reg, rounding_method: Any) -> Reg:
    return x.intrinsic("roundeven" if rounding_method.name == "TO_NEAREST_EVEN" else "round")


def _select(_: np.dtype, which: Reg, *cases: Reg) -> Reg:
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = (which if which.kind == "i1" else which >= k).select(case, chosen)
    return chosen


def _clz(x: Reg) -> Reg:
    zero_is_poison = x.ir.constant(0, "i1")
    return x.ir.call(f"llvm.ctlz.{x.suffix}", x.kind, x.lanes, (x, zero_is_poison), pure=True)


@functools.cache
def _scalar_jaxpr(function: Callable[..., Any], count: int) -> ClosedJaxpr:
    with without_mesh():
        return jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), np.float32)] * count)


def _in_registers(jaxpr: ClosedJaxpr, args: Sequence[Reg]) -> list[Reg]:
    """A jaxpr of scalars, on every lane."""

    def equation(eqn: JaxprEqn, regs: list[Reg]) -> list[Reg]:
        avals: list[Any] = [atom.aval for atom in (eqn.invars[-1], eqn.outvars[0])]
        (source, target), name = (aval.dtype for aval in avals), eqn.primitive.name
        if eqn.params.get("name") == "multiply_add":
            return [regs[0].intrinsic("fma", *regs[1:])]
        if called := callee(eqn):
            return _in_registers(called, regs)
        if name == "bitcast_convert_type":
            return [regs[0].bitcast(formats.register_kind(target))]
        if name == "convert_element_type":
            return [formats.convert(regs[0], source, target)]
        return [RULES[name].emit(source, *regs)]

    def number(value: Any, dtype: np.dtype) -> Reg:
        return args[0].ir.constant(value, formats.register_kind(dtype))

    return interpret(jaxpr, args, equation, number, calls=())


def _function(name: str, *args: Reg) -> Reg:
    """In vectors, for fp32. The chip has no fp64, so that is left to the C library."""
    if args[0].kind == "float" and name in transcendental.FUNCTIONS:
        return transcendental.FUNCTIONS[name](*args)
    if args[0].kind == "float" and name in elementary.FUNCTIONS:
        return _in_registers(_scalar_jaxpr(elementary.FUNCTIONS[name], len(args)), args)[0]
    return transcendental.from_libm(name, *args)


_FUNCTIONS = (*elementary.FUNCTIONS, *"exp log sin cos tan pow exp2 nextafter".split())  # noqa: SIM905

RULES: dict[str, Rule] = {
    **{name: _plain(getattr(operator, name)) for name in ("add", "sub", "mul", "neg", "xor")},
    **{name: _ordering(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: Rule(functools.partial(_divided, name), 8) for name in ("div", "rem")},
    **{name: _plain(functools.partial(_function, name), 20) for name in _FUNCTIONS},
    "add_any": _plain(operator.add),
    "one_minus_square": _plain(lambda x: (x + 1) * (-x + 1), 3),
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "not": _plain(operator.invert),
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
    "mulhi": Rule(_high_product, 5),
    "clz": _plain(_clz, 8),
    "population_count": _plain(lambda x: x.intrinsic("ctpop"), 8),
    "abs": Rule(_abs),
    "sign": Rule(_sign, 3),
    "floor": _plain(lambda x: x.intrinsic("floor")),
    "ceil": _plain(lambda x: x.intrinsic("ceil")),
    "round": Rule(_round, 2),
    "is_finite": _plain(lambda x: x.intrinsic("fabs") < np.inf, 2),
    "square": _plain(lambda x: x * x),
    "integer_pow": Rule(lambda _, x, y: power(x, y, x.ir.constant(1, x.kind)), 2),
    "sqrt": _plain(lambda x: x.intrinsic("sqrt"), 8),
    "rsqrt": _plain(lambda x: 1 / x.intrinsic("sqrt"), 16),
    "logistic": _plain(lambda x: 1 / (_function("exp", -x) + 1), 28),
    "reduce_precision": Rule(lambda _, x, **bits: formats.reduce_precision(x, **bits), 6),
    "select_n": Rule(_select),
}
