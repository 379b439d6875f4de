"""Bring a Program into the few forms that the reverse sweep has rules for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jax import lax

from ...ir import scalars
from ...ir.effects import live_into, with_liveness
from ...ir.program import (
    Block,
    Buffer,
    Compute,
    Expect,
    For,
    Load,
    Mask,
    Print,
    Program,
    Statement,
    Store,
)
from ...ir.rewriting import rewritten
from ...ir.scalars import Value
from ...ir.shapes import replaced
from ...ir.windows import lanes_are_distinct
from ...jaxprs.dtypes import is_float
from ...replay.rounding import round_to, widen
from ..builder import BlockBuilder
from ..private import with_private_scratch
from ..rows import counter
from .operations import OperationBuilder, floats_among


def silent(program: Program) -> Program:
    """A derivative runs parts of the kernel again, but must not print again."""
    body = rewritten(program.body, lambda s: [] if isinstance(s, Print | Expect) else [s])
    return replace(program, body=body)


def prepared(program: Program) -> Program:
    body = _with_own_scratch(silent(program).body, frozenset(program.outputs))
    return replace(program, body=rewritten(rewritten(body, _without_products), _simplified))


def _with_own_scratch(block: Block, live_after: frozenset[Buffer]) -> Block:
    """What an iteration fills before it reads is no state that has to be kept."""
    rewritten = []
    for position, (statement, live) in enumerate(with_liveness(block, live_after)):
        if isinstance(statement, For):
            after = live_into(block[position + 1 :], live_after) | ({statement.until} & live)
            statement = with_private_scratch(statement, after)  # type: ignore[arg-type]
            live = after | live_into(statement.body, ())  # type: ignore[assignment]
        rewritten.append(
            statement.with_blocks([_with_own_scratch(b, live) for b in statement.blocks])
        )
    return tuple(rewritten)


def _simplified(statement: Statement) -> list[Statement]:
    match statement:
        case Compute(jaxpr=jaxpr) if floats_among(jaxpr.in_avals):
            builder = OperationBuilder(statement.site, statement.name)
            builder.split(statement)
            return builder.statements
        case Mask(is_optional=True, result=result):
            # Here the padding does matter. The optional mask stays, so products skip those rows.
            filled = Value(result.shape, result.dtype)
            masked = replace(statement, result=filled, is_optional=False)
            return [masked, replace(statement, source=filled)]
    return [statement]


def with_every_lane(load: Load) -> Load:
    """A lane that reads as anything could be a NaN, which a gradient of zero would not cancel."""
    if not is_float(load.result.dtype):
        return load
    dims = tuple(dim._replace(valid=dim.size) for dim in load.window.dims)
    return replace(load, window=replace(load.window, dims=dims))


def scatters_products(statement: Statement) -> bool:
    """Whether it multiplies into elements that several lanes may share."""
    is_product = isinstance(statement, Store) and statement.mode == "multiply"
    return is_product and not lanes_are_distinct(statement.window)  # type: ignore[attr-defined]


def _without_products(store: Statement) -> list[Statement]:
    if not (isinstance(store, Store) and store.mode == "multiply"):
        return [store]
    window, builder = store.window, BlockBuilder(store.site)
    if not is_float(window.buffer.dtype):
        return [store]
    long = [k for k, size in enumerate(window.shape) if size > 1]
    if lanes_are_distinct(window) or not long:
        product = builder.compute("mul", _multiplied, builder.load(window), store.value)
        return [*builder.statements, replace(store, value=product, mode="set")]
    axis, dim = long[0], window.dims[long[0]]
    index = counter(dim.valid)
    at = scalars.symbol(index)

    def lane(x: Any) -> Any:
        if not getattr(x, "shape", ()) or x.shape[axis] == 1:
            return x
        return builder.compute("lane", lax.dynamic_index_in_dim, x, at, axis=axis)

    offsets = tuple(o + at * dim.stride * (k == dim.axis) for k, o in enumerate(window.offsets))
    dims = replaced(window.dims, axis, dim._replace(size=1, valid=1))
    one = replace(window, offsets=offsets, dims=dims, indices=tuple(map(lane, window.indices)))
    rest = _without_products(
        Store(store.site, one, lane(store.value), lane(store.mask), "multiply")
    )
    return [For(store.site, index, dim.valid, (*builder.statements, *rest))]


def _multiplied(old: Any, factor: Any) -> Any:
    return round_to(widen(old) * widen(factor.astype(old.dtype)), old.dtype)
