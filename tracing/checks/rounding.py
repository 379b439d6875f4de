"""Sensitivity analysis of a 16-bit Program: the error that each line's rounding causes alone.

All is held in fp32, and one more parameter chooses the line whose results are rounded after all:

    t = a + b    becomes    t = round(a + b) if chosen in (1, EVERY_LINE) else a + b

So one compilation serves every line. The same Program states rules against overflow and
cancellation, which a checked run tests.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..analysis.origins import Origin, Origins
from ..analysis.traffic import is_arithmetic
from ..ir import program as ir
from ..ir import scalars
from ..ir.errors import Location
from ..ir.rewriting import rewritten
from ..ir.scalars import Value
from ..jaxprs.dtypes import is_half
from ..passes.builder import BlockBuilder
from ..passes.fp32 import in_fp32
from ..replay.rounding import Rounding, keep_mantissa
from .findings import Finding

NO_LINE, EVERY_LINE = 0, -1
KINDS = ("overflow", "cancellation")
# A sum has cancelled if, over a tile, it is this many bits smaller than its first operand.
_CANCELLED_BITS = 4
_SUMS = re.compile(r"(v|vec_)?(add|sub)s?")
_FP32 = np.dtype(np.float32)


class Selective(NamedTuple):
    """The last parameter is the chosen line, counted from 1 in `lines`. Outputs are unrounded."""

    program: ir.Program
    lines: list[Location]


def selectively_rounded(program: ir.Program, skipped: Location | None) -> Selective:
    """`skipped` is a line at which the front end recorded statements of its own."""
    origins, lines = Origins(ir.walk(program.body)), dict[Location, int]()
    extents = ir.valid_extents(program.body)
    choice = ir.Buffer("chosen line", (), np.dtype(np.int32), ir.Scope("gm", ir.Level.GLOBAL))

    def changed(store: Any) -> list[ir.Statement]:
        if not isinstance(store, ir.Store) or not isinstance(store.value, Value):
            return [] if isinstance(store, ir.Print | ir.Expect) else [store]
        window, origin, out = store.window, origins.of(store.value), BlockBuilder(store.site)
        # A copy rounds nothing that was not rounded already.
        rounds = store.mode != "set" or any(map(_makes_numbers, origin.computes))
        if not (rounds and is_half(window.buffer.dtype)) or store.site.where == skipped:
            return [store]
        number = lines.setdefault(store.site.where, len(lines) + 1)
        value, chosen = store.value, out.load(ir.Window.whole(choice))
        if store.mode != "set":
            out.emit(store)
            value = out.load(window)
        _state_rules(out, store, extents[store], value, origin)
        value = out.compute("round", _rounded, value, chosen, np.array(number, np.int32))
        out.store(window, value, store.mask)
        return out.statements

    body = rewritten(program.body, changed)
    if not lines:
        return Selective(program, [])
    out, outputs = BlockBuilder(body[-1].site), list(program.outputs)
    for k, buffer in enumerate(outputs):
        if is_half(buffer.dtype):
            outputs[k] = replace(buffer, dtype=_FP32)
            wide = out.cast(out.load(ir.Window.whole(buffer)), _FP32)
            out.store(ir.Window.whole(outputs[k]), wide)
    selective = replace(
        program,
        parameters=(*program.parameters, choice),
        body=(*body, *out.statements),
        outputs=tuple(outputs),
    )
    return Selective(in_fp32(selective), [*lines])


def _makes_numbers(compute: ir.Compute) -> bool:
    is_narrowing = any(isinstance(x, Value) and x.dtype.itemsize > 2 for x in compute.args[:1])
    return is_arithmetic(compute) or (is_narrowing and compute.role is ir.Role.OP)


def _state_rules(
    out: BlockBuilder,
    store: ir.Store,
    extents: Sequence[scalars.Index],
    value: Value,
    origin: Origin,
) -> None:
    def valid(tile: Value) -> Value:
        tile = out.mask(tile, extents, 0)
        return tile if store.mask is None else out.compute("lanes", _kept, tile, store.mask)

    where, result = store.site.where, valid(value)
    fits = scalars.symbol(out.compute("overflow", _fits, result))
    out.expect(fits, functools.partial(_overflow, where, value.dtype), is_error=False)
    operands = [load.result for load in origin.tiles if load.result.shape == value.shape]
    if operands and any(_SUMS.fullmatch(compute.name) for compute in origin.computes):
        bits = scalars.symbol(out.compute("cancelled", _lost_bits, result, valid(operands[0])))
        describe = functools.partial(_cancellation, where, value.dtype)
        out.expect(scalars.less(bits, _CANCELLED_BITS), describe, bits, is_error=False)


def _kept(x: Array, mask: Array) -> Array:
    return jnp.where(mask, x, 0)


def _as_narrow(x: Array) -> Array:
    """In fp32, and by arithmetic, so that `in_fp32` leaves the rounding in."""
    info = jnp.finfo(x.dtype)
    near = keep_mantissa(x.astype(_FP32), info.nmant, Rounding.NEAREST_EVEN, float(info.tiny))
    return jnp.where(jnp.abs(near) > float(info.max), near * jnp.inf, near)


def _rounded(x: Array, chosen: Array, number: Array) -> Array:
    is_on = (chosen == number) | (chosen == EVERY_LINE)
    return jnp.where(is_on, _as_narrow(x), x.astype(_FP32)).astype(x.dtype)


def _fits(x: Array) -> Array:
    return ~(jnp.isinf(_as_narrow(x)) & jnp.isfinite(x.astype(_FP32))).any()


def _lost_bits(result: Array, operand: Array) -> Array:
    after, before = (jnp.abs(x.astype(_FP32)).sum() for x in (result, operand))
    ratio = jnp.where((after > 0) & jnp.isfinite(before) & (before > after), before / after, 1)
    return jnp.log2(ratio).astype(np.int32)


def _overflow(where: Location, dtype: np.dtype) -> Finding:
    cause = f"This overflows {dtype.name}, whose largest number is {float(jnp.finfo(dtype).max):g}."
    return Finding("overflow", cause, "Compute it in fp32, or scale it down first.", where, False)


def _cancellation(where: Location, dtype: np.dtype, bits: int) -> Finding:
    digits = jnp.finfo(dtype).nmant + 1
    cause = f"Its operands cancel, which loses {min(bits, digits)} of {dtype.name}'s {digits} bits."
    return Finding("cancellation", cause, "Keep its operands in fp32.", where, False)
