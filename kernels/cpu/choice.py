"""Which CPU form a Program takes, and which of its rewritings native code takes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from jax.extend.core import JaxprEqn

from ...tracing.ir.program import Compute, Program, accesses, equations_in, walk
from ...tracing.jaxprs.kinds import RESHAPES
from ...tracing.passes.optimise import LONG_PROGRAM, Note, Optimised
from ...tracing.passes.split import size_of
from ..processor import Processor
from . import amx
from .arithmetic import RULES

_FREE = (*RESHAPES, "convert_element_type", "jit", "stop_gradient")
# XLA keeps up with memory for about this many instructions on each element.
_LIGHT = 8
# From here on, blocks chosen for the caches beat tiles that were chosen for the chip.
_LARGE_SIDE = 512


def _work(program: Program) -> list[JaxprEqn]:
    return [eqn for eqn in equations_in(program.body) if eqn.primitive.name not in _FREE]


def _is_large_product(eqn: JaxprEqn, dtypes: Collection[Any]) -> bool:
    operands: list[Any] = [atom.aval for atom in eqn.invars]
    return eqn.primitive.name == "dot_general" and all(
        aval.dtype in dtypes and aval.ndim == 2 and min(aval.shape) >= _LARGE_SIDE
        for aval in operands
    )


def reason_for_xla(optimised: Optimised) -> str | None:
    """Why the Program is a Pallas kernel even on CPU, if it is.

    No other Program is left to XLA by choice, because XLA takes subnormal numbers for zero.
    """
    if not any(isinstance(s, Compute) and s.name == "axpy_" for s in walk(optimised.recorded.body)):
        return None
    program = optimised.tiled
    rules = [RULES.get(eqn.primitive.name) for eqn in _work(program)]
    if not all(rules) or sum(rule.cost for rule in rules if rule) > _LIGHT:
        return None
    is_whole = all(access.window.is_whole for access in accesses(program.body))
    # Whether loops over free sizes collapse is known only once the sizes are numbers.
    if program.sizes or (is_whole and not program.has_control_flow):
        return "`axpy_` on whole JAX arrays is a Pallas kernel, which runs at memory speed"
    return None


def for_native(optimised: Optimised, processor: Processor) -> tuple[Program, tuple[Note, ...]]:
    """Tiles keep a reduction's operands in cache. Element-wise work streams best without them,
    and a matrix unit outruns the packing of each tile."""
    if "collapse" not in optimised.steps or size_of(optimised.recorded.body) >= LONG_PROGRAM:
        return optimised.looped, ()
    program, dtypes = optimised.tiled, amx.dtypes_of(processor)
    work = (e.primitive.name in RULES or _is_large_product(e, dtypes) for e in _work(program))
    is_better = not program.has_control_flow and all(work)
    return (program, optimised.tiled_notes) if is_better else (optimised.looped, ())
