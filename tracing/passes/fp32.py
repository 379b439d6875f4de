"""The same Program with every 16-bit float held and computed in fp32."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..ir import program as ir
from ..ir.effects import reads, writes
from ..ir.errors import user_location
from ..ir.rewriting import rewritten
from ..ir.scalars import Value
from ..jaxprs.compat import interpret, rebind
from ..jaxprs.dtypes import widest_in
from ..record.emitter import trace
from .rows import copied_whole, renamed

_FP32 = np.dtype(np.float32)
# These depend on the exact type, or hold jaxprs of their own, so they run as they were.
_AS_THEY_ARE = ("bitcast_convert_type", "nextafter", "while", "scan", "cond")


def _wide(dtype: Any) -> np.dtype:
    return _FP32 if dtype in (np.float16, jnp.bfloat16) else dtype


def in_fp32(program: ir.Program) -> ir.Program:
    """Outputs are rounded once, at the end."""
    used = {*program.parameters, *program.outputs, *reads(program.body), *writes(program.body)}
    buffers = {b: replace(b, dtype=_FP32) for b in used if _wide(b.dtype) != b.dtype}
    values: dict[Value, Value] = {}

    def changed(x: Any) -> Any:
        if isinstance(x, Value) and _wide(x.dtype) != x.dtype:
            return values.setdefault(x, Value(x.shape, _FP32))
        return x.astype(_wide(x.dtype)) if isinstance(x, np.ndarray) else x

    def widened(original: ir.Statement) -> list[ir.Statement]:
        s: Any = original.map(changed)
        if isinstance(s, ir.Load | ir.Mask):
            s = replace(s, result=changed(s.result))
        if isinstance(s, ir.Mask):
            s = replace(s, fill=changed(s.fill))
        elif isinstance(s, ir.Compute):
            jaxpr = trace(_run_wide, s.args, jaxpr=s.jaxpr, widest=widest_in(s.jaxpr))
            s = replace(s, results=tuple(map(changed, s.results)), jaxpr=jaxpr)
        return [s]

    site = program.body[0].site if program.body else ir.Site(user_location())
    before = (copied_whole(site, b, buffers[b]) for b in program.parameters if b in buffers)
    after = (copied_whole(site, buffers[b], b) for b in program.outputs if b in buffers)
    body = renamed(rewritten(program.body, widened), buffers)
    return replace(program, body=sum((*before, body, *after), ()))


def _run_wide(*args: Any, jaxpr: ClosedJaxpr, widest: np.dtype) -> list[Any]:
    def held(x: Any, dtype: np.dtype) -> Any:
        return jnp.asarray(x, _wide(dtype))

    dtypes = (aval.dtype for aval in jaxpr.in_avals)
    return interpret(jaxpr, list(map(held, args, dtypes)), _apply_wide, held)


def _apply_wide(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name == "reduce_precision":
        return inputs
    if name in _AS_THEY_ARE or name.startswith("scatter-"):
        avals: list[Any] = [atom.aval for atom in eqn.invars]
        narrow = [x.astype(aval.dtype) for x, aval in zip(inputs, avals, strict=True)]
        return [x.astype(_wide(x.dtype)) for x in rebind(eqn, narrow)]
    dtypes = {key: _wide(v) for key, v in eqn.params.items() if isinstance(v, np.dtype)}
    return rebind(eqn, inputs, **dtypes)
