"""Give a Pallas kernel the derivative and batching rules of its pure forms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import get_opaque_trace_state

from ..kernels.sharding import partitionable
from ..tracing.ir.program import Program
from ..tracing.passes.bitcasts import without_lost_derivatives
from ..tracing.passes.optimise import Optimised, optimise
from ..tracing.replay.replay import replay

Function = Callable[..., tuple[Any, ...]]

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_transformed() -> bool:
    """Whether a transformation encloses this call, even one whose tracers it never sees."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def _program_of(optimised: Optimised) -> Program:
    """A transformation comes before shardings are known, so several devices must stand for them."""
    return (partitionable(optimised) if jax.device_count() > 1 else optimised).program


def transformable(kernel: Function, optimised: Optimised) -> Function:
    """`kernel`, except that `vmap`, `jvp` and `grad` transform a replay of its Program."""

    @functools.cache
    def guarded() -> Function:
        program = without_lost_derivatives(optimised.recorded)
        return replay(_program_of(optimise(program, optimised.steps, differentiable=True)), True)

    plain = functools.cache(lambda: replay(_program_of(optimised)))
    batchable = custom_vmap(kernel)
    differentiable = jax.custom_jvp(lambda *arrays: batchable(*arrays))

    # The derivative's rule lies outside this one, so a batch needs no guards or masked trips.
    @batchable.def_vmap
    def batched(size: int, is_batched: list[bool], *arrays: Any) -> tuple[Any, Any]:
        in_axes = [0 if flag else None for flag in is_batched]
        results = jax.vmap(plain(), in_axes, axis_size=size)(*arrays)
        return results, (True,) * len(results)

    def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
        # A tangent of real zeros would cost work, and make NaN where it met an infinite slope.
        moving = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def along(*arrays: Any) -> tuple[Any, ...]:
            moved = dict(zip(moving, arrays, strict=True))
            return guarded()(*(moved.get(k, primal) for k, primal in enumerate(primals)))

        return jax.jvp(along, [primals[k] for k in moving], [tangents[k] for k in moving])

    differentiable.defjvp(derivative, symbolic_zeros=True)
    return differentiable
