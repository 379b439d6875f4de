"""Avoid the large temporaries that XLA's CPU compiler would allocate on every call."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir import scalars
from ..ir.effects import writes
from ..ir.program import Block, Compute, For, Load, Mask, Statement, Store, Window
from ..ir.scalars import Index, Value
from ..jaxprs.compat import equations
from ..record.emitter import trace
from .stretch import Strand, Stretcher, Unstretchable, cone, stored_strands, with_size

_LARGE_ELEMENTS = 2**22
_CHUNK_ELEMENTS = 2**20
_MAX_SELECTED_PARTS = 4


def without_large_temporaries(block: Block, may_chunk: bool) -> Block:
    definitions = {value: statement for statement in block for value in statement.defines}
    rewritten: list[Statement] = []
    for position, statement in enumerate(block):
        if isinstance(statement, Compute):
            rewritten.append(_rounded_late(_concat_as_select(statement)))
        elif isinstance(statement, Store) and may_chunk:
            rewritten += _in_chunks(statement, block[:position], definitions) or [statement]
        else:
            rewritten.append(statement)
    return tuple(rewritten)


def _concat_as_select(compute: Compute) -> Compute:
    """XLA computes the parts of a concatenation into temporaries, but fuses a select."""
    eqns = compute.jaxpr.eqns
    if len(eqns) != 1 or eqns[0].primitive.name != "concatenate":
        return compute
    is_plain = list(map(id, eqns[0].invars)) == list(map(id, compute.jaxpr.jaxpr.invars))
    is_large = math.prod(compute.results[0].shape) >= _CHUNK_ELEMENTS
    if not (is_plain and is_large and len(compute.args) <= _MAX_SELECTED_PARTS):
        return compute
    return replace(compute, jaxpr=trace(_selected, compute.args, axis=eqns[0].params["dimension"]))


def _selected(*parts: Any, axis: int) -> Any:
    total, start, result = sum(part.shape[axis] for part in parts), 0, None
    for part in parts:
        stop = start + part.shape[axis]
        widths = with_size([(0, 0, 0)] * part.ndim, axis, (start, total - stop, 0))
        padded = lax.pad(part, np.zeros((), part.dtype), widths)
        place = lax.broadcasted_iota(np.int32, padded.shape, axis)
        result, start = padded if result is None else jnp.where(place < start, result, padded), stop
    return result


def _rounded_late(compute: Compute) -> Compute:
    """A reduction's fusion stops at `reduce_precision`, and so writes an fp32 temporary."""
    jaxpr, result = compute.jaxpr.jaxpr, compute.results[0]
    names = [eqn.primitive.name for eqn in jaxpr.eqns]
    is_cast = names == ["reduce_precision", "convert_element_type"] and len(jaxpr.invars) == 1
    if not is_cast or result.dtype != jnp.bfloat16 or math.prod(result.shape) < _CHUNK_ELEMENTS:
        return compute
    return replace(compute, jaxpr=trace(_to_bfloat16, compute.args))


def _to_bfloat16(x: Any) -> Any:
    # XLA cannot carry the value on in fp32 past an operation on its bits.
    bits = lax.bitcast_convert_type(x.astype(jnp.bfloat16), np.uint16)
    return lax.bitcast_convert_type(bits | lax.optimization_barrier(np.uint16(0)), jnp.bfloat16)


def _in_chunks(store: Store, before: Block, definitions: dict[Value, Statement]) -> Block | None:
    """A row-wise expression on fp16 data, as a loop over chunks of rows.

    XLA widens whole fp16 operands of a reduction into fp32 temporaries first.
    """
    window = store.window
    if math.prod(window.shape) < _LARGE_ELEMENTS or window.indices or window.valid != window.shape:
        return None
    try:
        strands = cone(stored_strands(store, 0), lambda strand: definitions.get(strand[0]))
    except Unstretchable:
        return None
    statements = list(strands.values())
    loads = [statement for statement in statements if isinstance(statement, Load)]
    if None in statements or not any(map(reduces, statements)):
        return None
    if not any(load.result.dtype == np.float16 for load in loads):
        return None
    for (_, axis), statement in strands.items():
        if isinstance(statement, Mask) and statement.valid[axis] != window.shape[0]:
            return None
        if isinstance(statement, Load):
            # The load moves down to the store, and so past the store's earlier chunks.
            buffer = statement.window.buffer
            is_own = buffer is window.buffer and (statement.window, axis) != (window, 0)
            if (
                is_own
                or statement.window.indices
                or buffer in writes(before[before.index(statement) :])
            ):
                return None
    rows = max(_CHUNK_ELEMENTS * window.shape[0] // math.prod(window.shape), 1)
    count, rest = divmod(window.shape[0], rows)
    if count < 2:
        return None
    index = Value((), np.int32, (0, count - 1), "chunk")
    loop = For(store.site, index, count, _chunk(store, strands, scalars.symbol(index) * rows, rows))
    return (loop, *(_chunk(store, strands, count * rows, rest) if rest else ()))


def reduces(statement: Statement | None) -> bool:
    if not isinstance(statement, Compute):
        return False
    names = (eqn.primitive.name for eqn in equations(statement.jaxpr.jaxpr))
    return any(name in ("reduce_sum", "reduce_max", "reduce_min") for name in names)


def _chunk(store: Store, strands: dict[Strand, Any], start: Index, size: int) -> Block:
    stretcher = Stretcher(size)

    def moved(window: Window, axis: int) -> Window:
        dim = window.dims[axis]
        offsets = with_size(window.offsets, dim.axis, window.offsets[dim.axis] + start * dim.stride)
        return stretcher.window(replace(window, offsets=offsets), axis)

    stretcher.stretch_all(store, 0, strands, moved)
    return tuple(stretcher.statements)
