"""Small tools for tracing a Program and walking the jaxpr."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from ..tracing.compat import callee
from ..tracing.evaluate import width_for
from ..tracing.program import Program


def trace_program(function: Callable[..., Any], program: Program) -> ClosedJaxpr:
    """The jaxpr of a function of the Program's parameters."""
    with width_for(*(buffer.dtype for buffer in program.parameters)):
        specs = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in program.parameters]
        return jax.make_jaxpr(function)(*specs)


def interpret(
    jaxpr: ClosedJaxpr,
    args: Sequence[Any],
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    constant: Callable[[Any, Any], Any] = lambda array, _dtype: array,
) -> list[Any]:
    """Evaluate a jaxpr, its calls inlined, with one's own equations and constants."""
    inner: Any = jaxpr.jaxpr
    arrays = dict(zip(inner.invars, args, strict=True))
    for var, const in zip(inner.constvars, jaxpr.consts, strict=True):
        arrays[var] = constant(const, var.aval.dtype)

    def read(atom: Any) -> Any:
        aval = atom.aval
        return constant(atom.val, aval.dtype) if isinstance(atom, Literal) else arrays[atom]

    for eqn in inner.eqns:
        operands, called = list(map(read, eqn.invars)), callee(eqn)
        results = interpret(called, operands, apply, constant) if called else apply(eqn, operands)
        arrays.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, inner.outvars))
