"""Derivatives through bitcasts. JAX's is zero, so floats that travel as bits would lose theirs.

as_float(transpose(as_bits(x)))    is differentiated as transpose(x)
as_float(as_bits(x) + 1)           is an error when it is differentiated
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params

from ..ir.errors import Location
from ..ir.program import Block, Compute, Load, Mask, Program, Store, walk
from ..ir.rewriting import rewritten
from ..ir.scalars import IndexExpr, Value, values_in
from ..jaxprs.compat import callee, equations, interpret, rebind
from ..jaxprs.dtypes import is_float
from ..jaxprs.kinds import MOVES
from ..record.emitter import trace
from ..replay.refusals import no_derivative

_BITCAST = "bitcast_convert_type"

# The Computes that turned a float into the bits which an integer was made from.
Origins = frozenset[Compute]
_NONE: Origins = frozenset()


def without_lost_derivatives(program: Program) -> Program:
    """The Program, for differentiation: bits that become floats again lose no derivative."""
    computes = [s for s in walk(program.body) if isinstance(s, Compute) and _casts(s.jaxpr.eqns)]
    if not computes:
        return program
    direct = {s: trace(_moved_as_floats, _typed_args(s), jaxpr=s.jaxpr) for s in computes}
    body = _with_jaxprs(program.body, direct)
    refused = {
        s: trace(_refused, _typed_args(s), jaxpr=s.jaxpr, where=s.site.where)
        for s in _Flow(body).lossy
    }
    return replace(program, body=_with_jaxprs(body, refused))


def _typed_args(compute: Compute) -> list[Value]:
    return [Value(aval.shape, aval.dtype) for aval in compute.jaxpr.in_avals]


def _with_jaxprs(block: Block, jaxprs: dict[Compute, ClosedJaxpr]) -> Block:
    return rewritten(block, lambda s: [replace(s, jaxpr=jaxprs[s]) if s in jaxprs else s])


def _casts(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    nested = (eqn for outer in eqns for j in jaxprs_in_params(outer.params) for eqn in equations(j))
    return [eqn for eqn in (*eqns, *nested) if eqn.primitive.name == _BITCAST]


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that the results depend on."""
    wanted, eqns = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)):
            wanted.update(map(id, eqn.invars))
            eqns.append(eqn)
    return eqns[::-1]


def _is_float(atom: Any) -> bool:
    return is_float(atom.aval.dtype)


def _refused(*args: Any, jaxpr: ClosedJaxpr, where: Location) -> Any:
    refuse = functools.partial(
        no_derivative,
        cause="This line takes floats as bits that later become floats again, which has no "
        "derivative.",
        fix="Move and compute them in their own dtype, and give each dtype a tensor of its own; "
        "or hold the input fixed with jax.lax.stop_gradient.",
        where=where,
    )
    return jaxpr_as_fun(jaxpr)(*(refuse(x) if is_float(x.dtype) else x for x in args))


def _moved_as_floats(*args: Any, jaxpr: ClosedJaxpr) -> list[Any]:
    """The same results, but bits that are only moved about come back as the floats they were."""
    pairs = [(x, None) for x in args]
    return [x for x, _ in interpret(jaxpr, pairs, _with_floats, lambda x, _: (x, None), calls=())]


def _with_floats(eqn: JaxprEqn, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Each array comes with the floats that it holds as bits, or None."""
    operands, name = [x for x, _ in pairs], eqn.primitive.name
    results, dtypes = rebind(eqn, operands), {x.dtype for _, x in pairs if x is not None}
    if name == _BITCAST:
        source, dtype = pairs[0][not _is_float(eqn.invars[0])], eqn.params["new_dtype"]
        if source is not None and source.dtype.itemsize == dtype.itemsize:
            return [(source, None) if source.dtype == dtype else (results[0], source)]
    elif name in MOVES and MOVES[name] in (None, len(pairs)) and len(dtypes) == 1:
        parts = [lax.bitcast_convert_type(bits, *dtypes) if x is None else x for bits, x in pairs]
        return list(zip(results, rebind(eqn, parts), strict=True))
    return [(x, None) for x in results]


class _Flow:
    """Follows bits through a block. `lossy` made some that are later taken as floats."""

    def __init__(self, block: Block) -> None:
        self.lossy: set[Compute] = set()
        self._origins: dict[Any, Origins] = {}
        known = None
        while known != self._origins:
            known = dict(self._origins)
            for statement in walk(block):
                self._follow(statement)

    def _of(self, operand: Any) -> Origins:
        if isinstance(operand, IndexExpr):
            return _NONE.union(*map(self._of, values_in(operand)))
        return _NONE if isinstance(operand, np.ndarray) else self._origins.get(operand, _NONE)

    def _follow(self, statement: Any) -> None:
        match statement:
            case Load(result=result, window=window):
                self._origins[result] = self._of(window.buffer)
            case Mask(result=result, source=source):
                self._origins[result] = self._of(source)
            case Store(window=window, value=value):
                self._origins[window.buffer] = self._of(window.buffer) | self._of(value)
            case Compute(jaxpr=closed):
                own = frozenset([statement])
                given = zip(statement.args, closed.jaxpr.invars, strict=True)
                inputs = [own if _is_float(var) else self._of(arg) for arg, var in given]
                outputs = self._through(closed.jaxpr, inputs)
                for result, origins in zip(statement.results, outputs, strict=True):
                    self._origins[result] = _NONE if is_float(result.dtype) else origins

    def _through(self, jaxpr: Jaxpr, inputs: Sequence[Origins]) -> list[Origins]:
        """Inside a Compute, a float that may have a derivative has that Compute as its origin."""
        origins: dict[Any, Origins] = dict(zip(jaxpr.invars, inputs, strict=True))

        def of(atom: Any) -> Origins:
            return _NONE if isinstance(atom, Literal) else origins.get(atom, _NONE)

        for eqn in _needed(jaxpr):
            if (inner := callee(eqn)) is not None:
                results = self._through(inner.jaxpr, list(map(of, eqn.invars)))
                origins.update(zip(eqn.outvars, results, strict=True))
                continue
            casts = _casts([eqn])
            tangents = _NONE.union(*(of(atom) for atom in eqn.invars if _is_float(atom)))
            bits = _NONE.union(*(of(atom) for atom in eqn.invars if not _is_float(atom)))
            if any(_is_float(cast.invars[0]) for cast in casts):
                bits |= tangents
            for var in eqn.outvars:
                if _is_float(var):
                    origins[var] = _NONE if eqn.primitive.name == "stop_gradient" else tangents
                elif var.aval.dtype != bool:  # type: ignore[attr-defined]
                    origins[var] = bits
            if any(_is_float(cast.outvars[0]) for cast in casts):
                self.lossy |= bits
        return list(map(of, jaxpr.outvars))
