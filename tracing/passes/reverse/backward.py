"""A Program's backward pass, as a Program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...analysis.tiling import tiling_store
from ...ir.effects import reads, writes
from ...ir.program import (
    TEMPORARY,
    Block,
    Buffer,
    Load,
    Program,
    Statement,
    Store,
)
from ...ir.rewriting import rewritten
from ..builder import BlockBuilder
from ..forward import Forwarder
from ..rows import copied_whole
from .activity import active, varied
from .operations import adjoint_dtype
from .slices import needed
from .sweep import reverse
from .tapes import unset


def active_outputs(program: Program, argnums: Sequence[int]) -> tuple[int, ...]:
    """The outputs of a `prepared` Program that depend differentiably on these parameters."""
    found = varied(program.body, [program.parameters[k] for k in argnums])
    return tuple(k for k, buffer in enumerate(program.outputs) if buffer in found)


def backward(
    program: Program, argnums: Sequence[int], outnums: Sequence[int], may_grow: bool = False
) -> Program:
    """From the parameters of a `prepared` Program and the cotangents of its outputs at the
    positions `outnums`, to the cotangents of its parameters at the positions `argnums`.

    With `may_grow`, tapes may be of the scope GROWING.
    """
    inputs = [program.parameters[k] for k in argnums]
    outputs = [program.outputs[k] for k in outnums]
    between = active(varied(program.body, inputs), outputs)
    ends = {b: replace(b, name=f"d_{b.name}") for b in (*inputs, *outputs)}
    adjoints = {
        b: ends[b]
        if b in ends and adjoint_dtype(b.dtype) == b.dtype
        else Buffer(b.name and f"d_{b.name}", b.shape, adjoint_dtype(b.dtype), TEMPORARY)
        for b in between
        if isinstance(b, Buffer)
    }
    parameters = (*program.parameters, *(ends[buffer] for buffer in outputs))
    results = tuple(ends[buffer] for buffer in inputs)
    body = reverse(replace(program, outputs=tuple(outputs)), between, adjoints, may_grow)
    body = needed(body, frozenset(adjoints[b] for b in inputs if b in adjoints))
    for buffer in (b for b in ends if b in adjoints and body):
        body = _with_end(body, adjoints[buffer], ends[buffer], buffer in outputs, buffer in inputs)
    for _ in range(2):  # The first round also gives each copy of a statement Values of its own.
        zeroed = {*writes(body), *reads(body)} - set(parameters)
        body = needed(Forwarder(True, True, zeroed).run(body), frozenset(results))
    return Program(f"{program.name}_backward", parameters, body, results, sizes=program.sizes)


def _with_end(body: Block, adjoint: Buffer, end: Buffer, comes_in: bool, goes_out: bool) -> Block:
    """Connect an adjoint to the argument `end`, which is the same buffer unless it is narrower."""
    site = body[0].site
    if not comes_in and (only := tiling_store(body, adjoint)):
        builder = BlockBuilder(only.site)
        builder.store(replace(only.window, buffer=end), builder.cast(only.value, end.dtype))

        def set_once(s: Statement) -> list[Statement]:
            return (
                builder.statements if isinstance(s, Store) and s.window.buffer is adjoint else [s]
            )

        return (*unset(site, [end]), *rewritten(body, set_once))
    if adjoint is end:
        return body
    if comes_in and adjoint not in writes(body):
        return rewritten(body, lambda s: _widened_load(s, adjoint, end))
    first = copied_whole(site, end, adjoint) if comes_in else ()
    return (*first, *body, *(copied_whole(site, adjoint, end) if goes_out else ()))


def _widened_load(statement: Statement, wide: Buffer, narrow: Buffer) -> list[Statement]:
    if not (isinstance(statement, Load) and statement.window.buffer is wide):
        return [statement]
    builder = BlockBuilder(statement.site)
    builder.cast(builder.load(replace(statement.window, buffer=narrow)), wide.dtype)
    load, cast = builder.statements
    return [load, replace(cast, results=(statement.result,))]  # type: ignore[call-arg]
