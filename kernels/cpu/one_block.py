"""The CPU form that XLA compiles: the pure replay as the body of a Pallas call with one block."""

from __future__ import annotations

from typing import Any

import jax
from jax.experimental import pallas as pl

from ...tracing.ir.program import Program
from ...tracing.jaxprs.compat import output_type
from ...tracing.jaxprs.dtypes import dtypes_of
from ...tracing.replay.replay import replay, trace_program
from ..report import Launch, Unsupported, aliases


def one_block(program: Program) -> Launch:
    if not program.outputs or not all(b.size for b in (*program.parameters, *program.outputs)):
        raise Unsupported("Pallas takes no empty array, and no kernel without an output")
    closed = trace_program(replay(program), program)
    if any(dtype.itemsize == 8 for dtype in dtypes_of(closed.jaxpr)):
        raise Unsupported("Pallas's interpreter narrows 64-bit types unless x64 is on everywhere")
    if not all(const.size for const in closed.consts):
        raise Unsupported("Pallas takes no empty array")
    count = len(program.parameters)

    def kernel(*refs: Any) -> None:
        arrays = [ref[...] for ref in refs[: count + len(closed.consts)]]
        results = jax.core.eval_jaxpr(closed.jaxpr, arrays[count:], *arrays[:count])
        for ref, result in zip(refs[len(arrays) :], results, strict=True):
            ref[...] = result

    call = pl.pallas_call(
        kernel,
        out_shape=[output_type(b.shape, b.dtype) for b in program.outputs],
        input_output_aliases=aliases(program),
        interpret=True,
        name=program.name,
    )

    def run(*arrays: Any) -> tuple[Any, ...]:
        # A kernel may capture no array, so constants travel as operands.
        return tuple(call(*arrays, *closed.consts))

    reason = "tiles merge into one block, since a grid on CPU copies whole arrays at each step"
    return Launch("compiled by XLA", run, (), (), reason, (), "scratch")
