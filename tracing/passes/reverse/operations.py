"""Computes of one primitive each, and their pullbacks, which JAX supplies."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from ...ir.program import Compute, Operand, Site
from ...ir.scalars import Value
from ...jaxprs.compat import callee, equations, interpret, rebind
from ...jaxprs.dtypes import is_float, widest_in
from ...record.emitter import trace
from ...replay.rounding import widen
from ..builder import BlockBuilder
from ..forward import operand_key

# Keeping the result of one of these takes less time than computing it again.
_COSTLY = frozenset(
    """conv_general_dilated cos cumsum dot_general erf exp exp2 expm1 log log1p logistic pow
    reduce_max reduce_min reduce_sum sin sort tanh top_k""".split()  # noqa: SIM905
)


def adjoint_dtype(dtype: np.dtype) -> np.dtype:
    """Gradients are summed in fp32 at least."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def is_costly(compute: Compute) -> bool:
    return any(eqn.primitive.name in _COSTLY for eqn in equations(compute.jaxpr.jaxpr))


class _Equation:
    """A primitive and its parameters, as a key under which equal ones share a trace."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.eqn, self._key = eqn, (eqn.primitive, *sorted(eqn.params.items()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Equation) and self._key == other._key

    def __repr__(self) -> str:
        return self.eqn.primitive.name


def _applied(*args: Any, operation: _Equation, widest: np.dtype) -> list[Any]:
    return rebind(operation.eqn, args)


def _same(x: Any) -> Any:
    return x


def _typed(avals: Sequence[Any]) -> list[Value]:
    return [Value(aval.shape, aval.dtype) for aval in avals]


def _has_plain_types(jaxpr: ClosedJaxpr) -> bool:
    """Random keys, for one, are no Values."""
    avals: list[Any] = [var.aval for eqn in equations(jaxpr.jaxpr) for var in eqn.outvars]
    return all(isinstance(getattr(aval, "dtype", None), np.dtype) for aval in avals)


class OperationBuilder(BlockBuilder):
    def __init__(self, site: Site, name: str = "") -> None:
        super().__init__(site)
        self._name = name
        self._known: dict[Any, tuple[Value, ...]] = {}

    def split(self, compute: Compute) -> None:
        """Emit the same results one primitive at a time, so each can be kept or dropped alone."""
        if not _has_plain_types(compute.jaxpr):
            self.emit(compute)
            return
        results = self._inline(compute.jaxpr, compute.args)
        made = {value for statement in self.statements for value in statement.defines}
        names: dict[Value, Value] = {}
        for old, new in zip(compute.results, results, strict=True):
            if isinstance(new, Value) and new in made and new not in names:
                names[new] = old
            else:
                same = trace(_same, [Value(old.shape, old.dtype)])
                self.emit(Compute(self.site(), (old,), self._name, same, (new,)))

        def named(x: Any) -> Any:
            return names.get(x, x) if isinstance(x, Value) else x

        computes: list[Any] = self.statements
        self.statements = [
            replace(s.map(named), results=tuple(map(named, s.results))) for s in computes
        ]

    def pull(self, compute: Compute, adjoints: dict[int, Value]) -> list[Operand | None]:
        """The adjoint of each operand, given those of the results at these positions."""
        eqns = compute.jaxpr.eqns
        if len(eqns) == 1 and eqns[0].primitive.name == "convert_element_type":
            wide = adjoint_dtype(compute.jaxpr.in_avals[0].dtype)
            if len(compute.args) == 1 and adjoints[0].dtype == wide:
                return [adjoints[0]]  # A cast need not round the gradient.
        self._known[compute.jaxpr, *map(operand_key, compute.args)] = compute.results
        jaxpr, reached = pullback(compute.jaxpr, tuple(adjoints))
        operands = [*compute.args, *adjoints.values()]
        if _has_plain_types(jaxpr):
            results: Sequence[Operand] = self._inline(jaxpr, operands)
        else:
            results = self._call(jaxpr, operands)
        found = dict(zip(floats_among(compute.jaxpr.in_avals), results, strict=True))
        return [found[k] if k in reached else None for k in range(len(compute.args))]

    def _inline(self, jaxpr: ClosedJaxpr, args: Sequence[Operand]) -> list[Operand]:
        return interpret(jaxpr, args, self._equation, np.asarray, calls=("jit",))

    def _equation(self, eqn: JaxprEqn, args: list[Operand]) -> Sequence[Value]:
        if (swapped := self._swapped_product(eqn, args)) is not None:
            return swapped
        avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        widest = max((np.dtype(aval.dtype) for aval in avals), key=lambda dtype: dtype.itemsize)
        jaxpr = trace(_applied, _typed(avals[: len(args)]), operation=_Equation(eqn), widest=widest)
        return self._call(jaxpr, args)

    def _swapped_product(self, eqn: JaxprEqn, args: list[Operand]) -> Sequence[Value] | None:
        """The transpose of a product, as the product of the same operands in the other order."""
        last = self.statements[-1] if self.statements else None
        if eqn.primitive.name != "transpose" or not isinstance(last, Compute):
            return None
        if [e.primitive.name for e in last.jaxpr.eqns] != ["dot_general"]:
            return None
        (depths, batches), order = last.jaxpr.eqns[0].params["dimension_numbers"], eqn.params
        start = len(batches[0])
        cut = len(last.jaxpr.in_avals[0].shape) - len(depths[0])
        wanted = (*range(start), *range(cut, len(order["permutation"])), *range(start, cut))
        if args[0] is not last.results[0] or tuple(order["permutation"]) != wanted:
            return None
        params = last.jaxpr.eqns[0].params | {"dimension_numbers": (depths[::-1], batches[::-1])}
        product = last.jaxpr.eqns[0]
        swapped = product.replace(invars=product.invars[::-1], params=params)
        return self._equation(swapped, [*last.args[::-1]])

    def _call(self, jaxpr: ClosedJaxpr, args: Sequence[Operand]) -> tuple[Value, ...]:
        key = (jaxpr, *map(operand_key, args))
        if key not in self._known:
            self._known[key] = tuple(_typed(jaxpr.out_avals))
            self.emit(Compute(self.site(), self._known[key], self._name, jaxpr, tuple(args)))
        return self._known[key]


def floats_among(arrays: Sequence[Any]) -> tuple[int, ...]:
    return tuple(k for k, array in enumerate(arrays) if is_float(array.dtype))


class Pullback(NamedTuple):
    """`jaxpr` maps the operands and some results' adjoints to those of the float operands.

    Only the operands at the positions `reached` get anything but zeros.
    """

    jaxpr: ClosedJaxpr
    reached: frozenset[int]


@functools.lru_cache(maxsize=4096)
def pullback(jaxpr: ClosedJaxpr, outnums: tuple[int, ...]) -> Pullback:
    results = [jaxpr.out_avals[k] for k in outnums]
    adjoints = [Value(aval.shape, adjoint_dtype(aval.dtype)) for aval in results]
    operands = [*_typed(jaxpr.in_avals), *adjoints]
    pulled = trace(_pulled, operands, jaxpr=jaxpr, outnums=outnums, widest=widest_in(jaxpr))
    flags = _depends(pulled, [k >= len(jaxpr.in_avals) for k in range(len(operands))])
    pairs = zip(floats_among(jaxpr.in_avals), flags, strict=True)
    return Pullback(pulled, frozenset(k for k, flag in pairs if flag))


def _pulled(*arrays: Any, jaxpr: ClosedJaxpr, outnums: tuple[int, ...], widest: np.dtype) -> Any:
    args, adjoints = arrays[: len(jaxpr.in_avals)], arrays[len(jaxpr.in_avals) :]
    argnums = floats_among(args)

    def function(*floats: Any) -> list[Any]:
        primals = dict(zip(argnums, floats, strict=True))
        results = jaxpr_as_fun(jaxpr)(*(primals.get(k, x) for k, x in enumerate(args)))
        return [results[k] for k in outnums]

    results, pull = jax.vjp(function, *(args[k] for k in argnums))
    cotangents = [g.astype(x.dtype) for g, x in zip(adjoints, results, strict=True)]
    return list(map(widen, pull(cotangents)))


def _depends(jaxpr: ClosedJaxpr, flags: Sequence[bool]) -> list[bool]:
    """For each result, whether it is computed from a flagged input."""
    marked = {var for var, flag in zip(jaxpr.jaxpr.invars, flags, strict=True) if flag}

    def is_marked(atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in marked

    for eqn in jaxpr.eqns:
        inputs = list(map(is_marked, eqn.invars))
        inner = callee(eqn)
        outputs = _depends(inner, inputs) if inner else [any(inputs)] * len(eqn.outvars)
        marked.update(var for var, flag in zip(eqn.outvars, outputs, strict=True) if flag)
    return list(map(is_marked, jaxpr.jaxpr.outvars))
