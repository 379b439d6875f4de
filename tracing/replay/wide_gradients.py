"""Make JAX sum the gradients of 16-bit floats in fp32. In bf16, a sum of ones stops at 256.

JAX sums in the dtype of what was used many times. So that is widened first, which changes no value:

    table[index]    becomes    table.astype(float32)[index].astype(bfloat16)
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from ..ir import program as ir
from ..ir.effects import reads
from ..ir.rewriting import rewritten
from ..jaxprs.compat import equations, interpret, rebind, without_mesh
from ..jaxprs.dtypes import is_half, widest_in, width_for


def widened(x: Any) -> Any:
    return x.astype(np.float32) if is_half(x.dtype) else x


def buffers_to_hold_wide(program: ir.Program) -> set[ir.Buffer]:
    """Those that are read. One that stores add to must round after each, so it stays narrow."""
    stores = (s for s in ir.accesses(program.body) if isinstance(s, ir.Store))
    summed = {store.window.buffer for store in stores if store.mode != "set"}
    return {buffer for buffer in reads(program.body) - summed if is_half(buffer.dtype)}


def _repeats_halves(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in ("gather", "broadcast_in_dim"):
        return False
    source: Any = eqn.invars[0]
    result: Any = eqn.outvars[0]
    repeats = eqn.primitive.name == "gather" or result.aval.size > source.aval.size
    return repeats and not isinstance(source, Literal) and is_half(source.aval.dtype)


def _apply(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    if not _repeats_halves(eqn):
        return rebind(eqn, args)
    return [rebind(eqn, [widened(args[0]), *args[1:]])[0].astype(args[0].dtype)]


@functools.lru_cache(maxsize=1024)
def repeating_in_fp32(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The same function, whose gathers and broadcasts work on fp32."""
    if not any(map(_repeats_halves, equations(jaxpr.jaxpr))):
        return jaxpr
    types = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals)
    with width_for(widest_in(jaxpr)), without_mesh():
        return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, _apply, calls=("jit",)))(*types)


def with_wide_repeats(program: ir.Program) -> ir.Program:
    def change(statement: ir.Statement) -> list[ir.Statement]:
        if isinstance(statement, ir.Compute) and statement.role is ir.Role.OP:
            return [replace(statement, jaxpr=repeating_in_fp32(statement.jaxpr))]
        return [statement]

    return replace(program, body=rewritten(program.body, change))
