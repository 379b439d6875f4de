"""JAX's less stable corners, in one place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

# Primitives that only call a jaxpr, with the parameter that holds it.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


def callee(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The jaxpr whose results are this equation's, if it is a plain call."""
    return eqn.params.get(_CALLS.get(eqn.primitive.name, ""))


def rebind(eqn: JaxprEqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation's primitive to other arguments, with some parameters changed."""
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changes))
    return list(results) if eqn.primitive.multiple_results else [results]


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, nested ones too."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def dtypes_of(jaxpr: Jaxpr) -> set[Any]:
    """The dtype of every array that a jaxpr takes, holds or computes."""
    inner = (atom for eqn in equations(jaxpr) for atom in (*eqn.invars, *eqn.outvars))
    avals: list[Any] = [atom.aval for atom in (*jaxpr.invars, *jaxpr.outvars, *inner)]
    return {aval.dtype for aval in avals if hasattr(aval, "dtype")}
