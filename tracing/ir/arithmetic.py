"""What the eight non-linear operations of an Index mean, for any way of holding an integer.

`Arithmetic` itself works on Python ints. A back end overrides the few things that its integers
spell differently, and gets the rest, such as floor division from a division that truncates.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from .scalars import Apply, bounds


class Arithmetic:
    """Its integers have the operators `+`, `-`, `*`, `<` and `>=`."""

    minimum: Callable[..., Any] = staticmethod(min)
    maximum: Callable[..., Any] = staticmethod(max)
    is_zero: Callable[..., Any] = staticmethod(operator.not_)
    as_number: Callable[..., Any] = staticmethod(int)  # A condition as 0 or 1.

    def select(self, condition: Any, a: Any, b: Any) -> Any:
        return a if condition else b

    def apply(self, atom: Apply, *args: Any) -> Any:
        a, b = args[0], args[-1]
        match atom.op:
            case "mul":
                return a * b
            case "min":
                return self.minimum(a, b)
            case "max":
                return self.maximum(a, b)
            case "ge0":
                return self.as_number(a >= 0)
            case "eq0":
                return self.as_number(self.is_zero(a))
            case "select":
                return self.select(self.is_zero(a), b, args[1])
        return self.divide(atom, a, b)

    def divide(self, atom: Apply, a: Any, b: Any) -> Any:
        """The "floordiv" or the "mod". A zero divisor gives 0."""
        is_zero = self.is_zero(b)
        return self.select(is_zero, b, getattr(operator, atom.op)(a, b + is_zero))


class MachineArithmetic(Arithmetic):
    """For integers whose division rounds toward zero, and traps on 0 or overflow."""

    def truncated(self, op: str, a: Any, b: Any, is_signed: bool) -> Any:
        """The machine's quotient for "floordiv", or its remainder for "mod"."""
        raise NotImplementedError

    def divide(self, atom: Apply, a: Any, b: Any) -> Any:
        dividend, divisor = atom.args
        is_constant = isinstance(divisor, int)  # The normal form makes it positive.
        if is_constant and bounds(dividend)[0] >= 0:
            return self.truncated(atom.op, a, b, is_signed=False)
        may_trap = None if is_constant else self.is_zero(b) | self.is_zero(b + 1)
        safe = b if is_constant else self.select(may_trap, b * 0 + 1, b)
        rest = self.truncated("mod", a, safe, is_signed=True)
        was_rounded_up = rest < 0 if is_constant else ~self.is_zero(rest) & ((rest ^ b) < 0)
        if atom.op == "mod":
            return self.select(was_rounded_up, rest + b, rest)
        quotient = self.truncated(atom.op, a, safe, is_signed=True) - self.as_number(was_rounded_up)
        return quotient if is_constant else self.select(may_trap, a * b, quotient)
