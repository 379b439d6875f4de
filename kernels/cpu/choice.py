"""Which CPU form is the faster for a Program, and which of its rewritings native code takes."""

from __future__ import annotations

from ...tracing.ir.program import Compute, For, Load, Program, Store, walk
from ...tracing.jaxprs.compat import equations
from ...tracing.passes.optimise import Optimised
from .arithmetic import RULES

_MOVES = ("broadcast_in_dim", "convert_element_type", "jit", "reshape", "squeeze", "stop_gradient")


def _primitives(program: Program) -> set[str]:
    computes = (s for s in walk(program.body) if isinstance(s, Compute))
    return {eqn.primitive.name for s in computes for eqn in equations(s.jaxpr.jaxpr)}


def _has_loops(program: Program) -> bool:
    return any(isinstance(statement, For) for statement in walk(program.body))


def reason_for_xla(optimised: Optimised) -> str | None:
    """Why XLA runs the Program at least as fast, if it does."""
    program = optimised.tiled
    if _has_loops(program):
        return None
    windows = [s.window for s in walk(program.body) if isinstance(s, Load | Store)]
    is_cheap = all(
        name in _MOVES or name in RULES and RULES[name].cost <= 2 for name in _primitives(program)
    )
    if is_cheap and all(window.is_whole for window in windows):
        return "it is one pass of light arithmetic over whole arrays, which runs at memory speed"
    return None


def for_native(optimised: Optimised) -> Program:
    """Tiles keep a reduction's operands in cache. Element-wise work streams best without them."""
    program = optimised.tiled
    if not _has_loops(program) and all(
        name in _MOVES or name in RULES for name in _primitives(program)
    ):
        return program
    return optimised.looped
