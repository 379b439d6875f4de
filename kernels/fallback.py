"""Prepare what Pallas cannot take to run as plain XLA on a GPU or TPU."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..tracing.compat import dtypes_of, equations, rebind
from ..tracing.evaluate import width_for
from ..tracing.optimise import Optimised
from ..tracing.program import Compute, Program, Statement
from .grid import rewritten
from .jaxprs import interpret

_HALF = np.finfo(np.float16)


def for_xla(program: Program, steps: frozenset[str]) -> Program:
    """The Program with its independent loops batched, and rounding that XLA cannot skip."""

    def change(statement: Statement) -> list[Statement]:
        if isinstance(statement, Compute):
            return [replace(statement, jaxpr=_keeping_rounding(statement.jaxpr))]
        return [statement]

    program = replace(program, body=rewritten(program.body, change))
    return Optimised(program, program, steps).program


def round_to_half(x: Any) -> Any:
    """An fp32 rounded to a float16's value. `reduce_precision` alone would flush subnormals."""
    step = np.float32(_HALF.smallest_subnormal)
    subnormal = jnp.round(x * (1 / step)) * step
    normal = lax.reduce_precision(x, _HALF.nexp, _HALF.nmant)
    return jnp.where(jnp.abs(x) < np.float32(_HALF.smallest_normal), subnormal, normal)


def _narrows(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type" or eqn.params["new_dtype"] != np.float16:
        return False
    source: Any = eqn.invars[0].aval
    return bool(source.dtype != np.float64)


@functools.lru_cache(maxsize=4096)
def _keeping_rounding(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """XLA on GPU drops a conversion to float16 that the next op widens again."""
    if not any(map(_narrows, equations(jaxpr.jaxpr))):
        return jaxpr
    with width_for(*dtypes_of(jaxpr.jaxpr)):
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
        return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, _apply))(*types)


def _apply(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    if _narrows(eqn):
        args = [round_to_half(lax.convert_element_type(args[0], np.float32))]
    return rebind(eqn, args)
