"""Which CPU form is the faster for a Program, and which of its rewritings native code takes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ...tracing.ir.program import Compute, For, Load, Program, Store, walk
from ...tracing.jaxprs.compat import equations
from ...tracing.jaxprs.kinds import RESHAPES
from ...tracing.passes.optimise import Optimised
from ..processor import Processor, this_processor
from . import amx
from .arithmetic import RULES

_FREE = (*RESHAPES, "convert_element_type", "jit", "stop_gradient")


# XLA keeps up with memory for about this many instructions on each element.
_LIGHT = 8
# From here on, blocks chosen for the caches beat tiles that were chosen for the chip.
_LARGE_SIDE = 512


def _work(program: Program) -> list[JaxprEqn]:
    computes = (s for s in walk(program.body) if isinstance(s, Compute))
    eqns = (eqn for s in computes for eqn in equations(s.jaxpr.jaxpr))
    return [eqn for eqn in eqns if eqn.primitive.name not in _FREE]


def _is_large_product(eqn: JaxprEqn, dtypes: Collection[Any]) -> bool:
    operands: list[Any] = [atom.aval for atom in eqn.invars]
    return eqn.primitive.name == "dot_general" and all(
        aval.dtype in dtypes and aval.ndim == 2 and min(aval.shape) >= _LARGE_SIDE
        for aval in operands
    )


def _suits_xlas_library(eqn: JaxprEqn) -> bool:
    """A large product, or one fp32 row times a large matrix, which is best read in whole rows."""
    if eqn.primitive.name != "dot_general":
        return False
    row, matrix = (cast(Any, atom.aval) for atom in eqn.invars)
    is_by_one_row = row.dtype == np.float32 and row.shape[:-1] == (1,)
    processor = this_processor()
    # Without bf16 instructions, XLA's bf16 product takes half as long again as ours.
    lacks_bf16 = processor.is_x86 and "avx512bf16" not in processor.features
    dtypes = (np.float32,) if lacks_bf16 else (np.float32, jnp.bfloat16)
    return _is_large_product(eqn, dtypes) or (is_by_one_row and min(matrix.shape) >= _LARGE_SIDE)


def _has_loops(program: Program) -> bool:
    return any(isinstance(statement, For) for statement in walk(program.body))


def reason_for_xla(optimised: Optimised) -> str | None:
    """Why XLA runs the Program at least as fast, if it does."""
    program = optimised.tiled
    if _has_loops(program):
        return None
    windows = [s.window for s in walk(program.body) if isinstance(s, Load | Store)]
    work = _work(program)
    rules = [RULES.get(eqn.primitive.name) for eqn in work if not _suits_xlas_library(eqn)]
    if not all(rules) or sum(rule.cost for rule in rules if rule) > _LIGHT:
        return None
    if len(rules) < len(work):
        return "it is a large product, which XLA's library blocks for the caches"
    if all(window.is_whole for window in windows):
        return "it is one pass of light arithmetic over whole arrays, which runs at memory speed"
    return None


def for_native(optimised: Optimised, processor: Processor) -> Program:
    """Tiles keep a reduction's operands in cache. Element-wise work streams best without them,
    and a matrix unit outruns the packing of each tile."""
    program, dtypes = optimised.tiled, amx.dtypes_of(processor)
    work = (e.primitive.name in RULES or _is_large_product(e, dtypes) for e in _work(program))
    if not _has_loops(program) and all(work):
        return program
    return optimised.looped
