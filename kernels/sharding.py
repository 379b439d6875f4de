"""The form of a Program that XLA can partition along its parallel axes, with no gather."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..tracing.ir.program import Compute, Statement
from ..tracing.ir.rewriting import rewritten
from ..tracing.jaxprs.compat import equations, interpret, rebind
from ..tracing.jaxprs.dtypes import widest_in
from ..tracing.passes.optimise import Optimised
from ..tracing.record.emitter import trace


def partitionable(optimised: Optimised) -> Optimised:
    def change(statement: Statement) -> list[Statement]:
        if isinstance(statement, Compute) and any(map(_is_top_k, equations(statement.jaxpr.jaxpr))):
            old = statement.jaxpr
            jaxpr = trace(_by_sorting, statement.args, jaxpr=old, widest=widest_in(old))
            return [replace(statement, jaxpr=jaxpr)]
        return [statement]

    tiled = replace(optimised.tiled, body=rewritten(optimised.tiled.body, change))
    return replace(optimised, settled=tiled, is_sharded=True)


def _is_top_k(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "top_k"


def _by_sorting(*args: Any, jaxpr: ClosedJaxpr, widest: np.dtype) -> list[Any]:
    return interpret(jaxpr, args, _apply, calls=("jit",))


def _apply(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    """XLA gathers every row for `top_k`, and none for a sort."""
    if not _is_top_k(eqn):
        return rebind(eqn, args)
    (x,), axis = args, eqn.params["axis"]
    key = x
    if x.dtype == np.float32:  # `top_k` tells the signs of zero and of NaN apart; `sort` does not.
        bits = lax.bitcast_convert_type(x, np.int32)
        key = bits ^ ((bits >> 31) & np.iinfo(np.int32).max)
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    _, *ordered = lax.sort((~key, x, places), axis, is_stable=True)
    return [lax.slice_in_dim(part, 0, eqn.params["k"], axis=axis) for part in ordered]
