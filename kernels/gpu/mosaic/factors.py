"""Find the loads that feed matrix products, which are worth copying to shared memory."""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import Any

from ....tracing.ir import program as ir
from ....tracing.ir import scalars
from ....tracing.ir.rewriting import rewritten
from ....tracing.ir.scalars import Value
from ....tracing.ir.shapes import without_units
from ....tracing.jaxprs.kinds import RESHAPES


def with_factors(program: ir.Program) -> tuple[ir.Program, set[Value]]:
    """The loaded factors, and the Program with their masks made part of their loads.

    A Mosaic GPU load gives zeros past its valid lanes, so a copy needs no further masking.
    """
    users: dict[Value, list[ir.Statement]] = collections.defaultdict(list)
    for statement in ir.walk(program.body):
        for value in ir.values_read(statement):
            users[value].append(statement)

    def is_factor(value: Value) -> bool:
        return any(
            _multiplies(user, value) or (_keeps(user, value) and is_factor(user.defines[0]))
            for user in users[value]
        )

    factors, operands = set(), {*program.parameters, *program.outputs}
    changed: dict[ir.Statement, ir.Statement] = {}

    def search(block: ir.Block) -> None:
        for position, load in enumerate(block):
            for inner in load.blocks:
                search(inner)
            if not isinstance(load, ir.Load) or load.window.buffer not in operands:
                continue
            if len(without_units(load.result.shape)) < 2 or not is_factor(load.result):
                continue
            factors.add(load.result)
            later = {value for s in block[position:] for value in s.defines}
            value, window = load.result, load.window
            while len(users[value]) == 1 and _keeps(user := users[value][0], value):
                if isinstance(user, ir.Mask) and not user.is_optional:
                    narrower = _narrowed(window, user)
                    if (
                        user not in block
                        or later & set(ir.values_read(user)) - {value}
                        or not narrower
                    ):
                        break
                    window, changed[user] = narrower, replace(user, is_optional=True)
                value = user.defines[0]
            changed[load] = replace(load, window=window)

    search(program.body)
    body = rewritten(program.body, lambda s: [changed.get(s, s)])
    return replace(program, body=body), factors


def _multiplies(user: ir.Statement, value: Value) -> bool:
    if not isinstance(user, ir.Compute):
        return False
    jaxpr: Any = user.jaxpr.jaxpr
    given = [var for var, arg in zip(jaxpr.invars, user.args, strict=True) if arg is value]
    products = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general")
    return any(var is atom for eqn in products for atom in eqn.invars for var in given)


def _keeps(user: ir.Statement, value: Value) -> bool:
    """Whether the statement only zeros lanes, or adds or drops axes of length 1."""
    if isinstance(user, ir.Mask):
        return user.source is value and (user.is_optional or not any(user.fill.tobytes()))
    return (
        isinstance(user, ir.Compute)
        and len(user.args) == len(user.results) == 1
        and all(eqn.primitive.name in RESHAPES for eqn in user.jaxpr.eqns)
        and without_units(user.results[0].shape) == without_units(value.shape)
    )


def _narrowed(window: ir.Window, mask: ir.Mask) -> ir.Window | None:
    pairs = list(zip(mask.result.shape, mask.valid, strict=True))
    if any(size == 1 and valid != 1 for size, valid in pairs):
        return None
    limits = iter(scalars.maximum(valid, 0) for size, valid in pairs if size > 1)
    dims = tuple(
        dim._replace(valid=scalars.minimum(dim.valid, next(limits))) if dim.size > 1 else dim
        for dim in window.dims
    )
    return replace(window, dims=dims)
