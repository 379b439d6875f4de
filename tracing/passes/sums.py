"""Reduction recognition, so that a loop of sums or products can become one longer one.

for k: acc = acc + a[k] @ b[k]    becomes    for k: acc += a[k] @ b[k], which has no load of acc
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal

from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import reads, writes
from ..ir.scalars import Value
from ..ir.shapes import replaced
from ..ir.windows import lanes_are_distinct
from ..jaxprs.compat import interpret, rebind
from ..jaxprs.dtypes import width_for
from ..jaxprs.kinds import RESHAPES


def as_sums(block: ir.Block, index: Value) -> ir.Block:
    """Turn `acc = acc + x` into a store that adds, where `acc` stays put as `index` runs."""
    definitions = {value: statement for statement in block for value in statement.defines}
    uses = ir.use_counts(block)
    rewritten = list(block)
    for position, store in enumerate(block):
        if not (
            isinstance(store, ir.Store) and store.mode == "set" and isinstance(store.value, Value)
        ):
            continue
        total = definitions.get(store.value)
        if index in scalars.values_in(*store.window.offsets):
            continue
        if not (isinstance(total, ir.Compute) and _is_add(total) and uses[store.value] == 1):
            continue
        for old, term in (total.args, total.args[::-1]):
            load = definitions.get(old) if isinstance(old, Value) else None
            if not (isinstance(load, ir.Load) and uses[load.result] == 1):
                continue
            dims = tuple(
                a._replace(valid=b.valid)
                for a, b in zip(load.window.dims, store.window.dims, strict=False)
            )
            between = block[block.index(load) : position]
            is_same = replace(load.window, dims=dims) == store.window
            if (
                is_same
                and lanes_are_distinct(store.window)
                and store.window.buffer not in writes(between)
            ):
                rewritten[position] = replace(store, value=term, mode="add")
                rewritten[block.index(load)] = rewritten[block.index(total)] = None  # type: ignore[call-overload]
    return tuple(statement for statement in rewritten if statement is not None)


def _is_add(compute: ir.Compute) -> bool:
    jaxpr = compute.jaxpr.jaxpr
    if len(jaxpr.eqns) != 1 or jaxpr.eqns[0].primitive.name != "add" or len(jaxpr.invars) != 2:
        return False
    is_plain = all(getattr(x, "shape", None) == compute.results[0].shape for x in compute.args)
    return is_plain and set(map(id, jaxpr.eqns[0].invars)) == set(map(id, jaxpr.invars))


def without_first_case(loop: ir.For) -> ir.Block | None:
    """Rewrite `acc = x if first else acc + x` as a zeroed `acc` and a plain sum."""
    is_first = scalars.equal(scalars.symbol(loop.index), 0)
    for position, branch in enumerate(loop.body):
        if not isinstance(branch, ir.If) or branch.condition not in (is_first, 1 - is_first):
            continue
        first, later = branch.blocks[:: 1 if branch.condition == is_first else -1]
        later = as_sums(later, loop.index)
        stores = [s for s in first if isinstance(s, ir.Store) and s.overwrites_buffer]
        others = loop.body[:position] + loop.body[position + 1 :]
        started = {store.window.buffer for store in stores}
        sums = tuple(replace(s, mode="add") if s in stores else s for s in first)
        is_used_early = started & (reads(loop.body[:position] + first) | set(writes(others)))
        if len(stores) == len(started) > 0 and not is_used_early and _is_same_code(sums, later):
            body = loop.body[:position] + later + loop.body[position + 1 :]
            return (
                *(ir.Declare(s.site, s.window.buffer) for s in stores),
                replace(loop, body=body),
            )
    return None


def _is_same_code(a: ir.Block, b: ir.Block) -> bool:
    """Whether two blocks without control flow are equal but for the names of their Values."""
    names: dict[Value, Value] = {}

    def renamed(operand: ir.Operand) -> ir.Operand:
        return names.get(operand, operand) if isinstance(operand, Value) else operand

    def essence(statement: ir.Statement) -> Any:
        fields = vars(statement).items()
        return [(k, _plain(v)) for k, v in fields if k not in ("site", "result", "results")]

    for x, y in zip(a, b, strict=False):
        if x.blocks or essence(x.map(renamed)) != essence(y):
            return False
        names.update(zip(x.defines, y.defines, strict=True))
    return len(a) == len(b)


def _plain(field: Any) -> Any:
    if isinstance(field, tuple):
        return tuple(map(_plain, field))
    return (field.dtype, field.tobytes()) if isinstance(field, np.ndarray) else field


def summed_axes(jaxpr: ClosedJaxpr) -> list[int] | None:
    """If the function is one sum or matrix product, the axis of each input that it sums over."""
    inner = jaxpr.jaxpr
    origins: dict[Any, Any] = {v: (k, range(len(v.aval.shape))) for k, v in enumerate(inner.invars)}
    found: dict[int, int] | None = None
    for eqn in inner.eqns:
        name = eqn.primitive.name
        if any(isinstance(atom, Literal) for atom in eqn.invars):
            return None
        if found is not None:
            keeps_type = eqn.outvars[0].aval.dtype == eqn.invars[0].aval.dtype
            if name not in (*RESHAPES, "transpose", "convert_element_type") or not keeps_type:
                return None
        elif not all(atom in origins for atom in eqn.invars):
            return None
        elif name in ("convert_element_type", "transpose"):
            k, dims = origins[eqn.invars[0]]
            order = eqn.params.get("permutation", range(len(dims)))
            origins[eqn.outvars[0]] = (k, [dims[d] for d in order])
        elif name in ("dot_general", "reduce_sum"):
            summed = (
                [eqn.params["axes"]] if "axes" in eqn.params else eqn.params["dimension_numbers"][0]
            )
            if any(len(dims) != 1 for dims in summed):
                return None
            pairs = zip(map(origins.get, eqn.invars), summed, strict=True)
            found = {k: dims[d] for (k, dims), (d,) in pairs}  # type: ignore[misc]
            if len(found) != len(eqn.invars):
                return None
        else:
            return None
    is_complete = found is not None and len(found) == len(inner.invars) and len(inner.outvars) == 1
    return [found[k] for k in sorted(found)] if found and is_complete else None


def with_longer_sum(jaxpr: ClosedJaxpr, axes: list[int], size: int) -> ClosedJaxpr:
    """The same sum or product over `size` terms."""

    def run(*args: Array) -> list[Any]:
        return interpret(jaxpr, args, rebind)

    pairs = zip(jaxpr.in_avals, axes, strict=True)
    specs = [jax.ShapeDtypeStruct(replaced(a.shape, axis, size), a.dtype) for a, axis in pairs]
    with width_for(*(aval.dtype for aval in (*jaxpr.in_avals, *jaxpr.out_avals))):
        return jax.make_jaxpr(run)(*specs)
