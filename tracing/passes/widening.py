"""The same Program with every 16-bit float held and computed in fp32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from ..ir.effects import reads, writes
from ..ir.errors import user_location
from ..ir.program import Block, Buffer, Compute, Declare, Load, Mask, Program, Site, Store, Window
from ..ir.scalars import Value
from ..jaxprs.compat import callee, rebind
from ..jaxprs.dtypes import widest_in
from ..record.emitter import trace
from ..replay.rounding import round_to
from .builder import Builder

_FP32 = np.dtype(np.float32)
# These depend on the exact type, or hold jaxprs of their own, so they run as they were.
_AS_THEY_ARE = ("bitcast_convert_type", "nextafter", "while", "scan", "cond")


def _wide(dtype: Any) -> np.dtype:
    return _FP32 if dtype in (np.float16, jnp.bfloat16) else dtype


def in_fp32(program: Program) -> Program:
    """Outputs are rounded once, at the end."""
    used = {*program.parameters, *program.outputs, *reads(program.body), *writes(program.body)}
    buffers = {b: replace(b, dtype=_FP32) for b in used if _wide(b.dtype) != b.dtype}
    values: dict[Value, Value] = {}

    def changed(x: Any) -> Any:
        if isinstance(x, Value) and _wide(x.dtype) != x.dtype:
            return values.setdefault(x, Value(x.shape, _FP32))
        return x.astype(_wide(x.dtype)) if isinstance(x, np.ndarray) else x

    def widened(block: Block) -> Block:
        rewritten = []
        for original in block:
            s: Any = original.map(changed).with_blocks([*map(widened, original.blocks)])
            if isinstance(s, Load | Store):
                s = replace(
                    s,
                    window=replace(s.window, buffer=buffers.get(s.window.buffer, s.window.buffer)),
                )
            if isinstance(s, Load | Mask):
                s = replace(s, result=changed(s.result))
            if isinstance(s, Mask):
                s = replace(s, fill=changed(s.fill))
            elif isinstance(s, Declare):
                s = replace(s, buffer=buffers.get(s.buffer, s.buffer))
            elif isinstance(s, Compute):
                jaxpr = trace(_run_wide, s.args, jaxpr=s.jaxpr, widest=widest_in(s.jaxpr))
                s = replace(s, results=tuple(map(changed, s.results)), jaxpr=jaxpr)
            rewritten.append(s)
        return tuple(rewritten)

    def copies(pairs: Sequence[tuple[Buffer, Buffer]]) -> Block:
        builder = Builder(program.body[0].site if program.body else Site(user_location()))
        for source, target in pairs:
            value = builder.compute(
                "cast", round_to, builder.load(Window.whole(source)), dtype=target.dtype
            )
            builder.store(Window.whole(target), value)
        return tuple(builder.statements)

    before = copies([(b, buffers[b]) for b in program.parameters if b in buffers])
    after = copies([(buffers[b], b) for b in program.outputs if b in buffers])
    return replace(program, body=before + widened(program.body) + after)


def _run_wide(*args: Any, jaxpr: ClosedJaxpr, widest: np.dtype | None = None) -> list[Any]:
    inner: Any = jaxpr.jaxpr
    pairs = zip((*inner.constvars, *inner.invars), (*jaxpr.consts, *args), strict=True)
    known = {var: jnp.asarray(x).astype(_wide(var.aval.dtype)) for var, x in pairs}

    def read(atom: Any) -> Any:
        aval: Any = atom.aval
        return np.asarray(atom.val, _wide(aval.dtype)) if isinstance(atom, Literal) else known[atom]

    for eqn in inner.eqns:
        name, inputs, called = eqn.primitive.name, list(map(read, eqn.invars)), callee(eqn)
        if called is not None:
            results = _run_wide(*inputs, jaxpr=called)
        elif name == "reduce_precision":
            results = inputs
        elif name in _AS_THEY_ARE or name.startswith("scatter-"):
            narrow = [x.astype(atom.aval.dtype) for x, atom in zip(inputs, eqn.invars, strict=True)]
            results = [x.astype(_wide(x.dtype)) for x in rebind(eqn, narrow)]
        else:
            dtypes = {key: _wide(v) for key, v in eqn.params.items() if isinstance(v, np.dtype)}
            results = rebind(eqn, inputs, **dtypes)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, inner.outvars))
