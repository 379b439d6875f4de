"""What float arithmetic gives when it overflows, and who is told."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...tracing.checks.findings import Finding
from ...tracing.ir import scalars
from ...tracing.ir.errors import Location
from ...tracing.ir.program import Operand, Window
from ...tracing.ir.scalars import Value
from ...tracing.replay.rounding import round_to, widen
from .memory import Region

if TYPE_CHECKING:
    from .machine import Machine

HALF_MAX = 65504.0
# "reveal" is "ieee" without even the clamp that conversions have on every chip.
Overflow = Literal["saturate", "ieee", "reveal"]
Function = TypeVar("Function", bound=Callable[..., Any])

_ARITHMETIC: set[Callable[..., Any]] = set()


def may_overflow(function: Function) -> Function:
    """Mark a function that takes the keyword `overflow`, which `write_result` supplies."""
    _ARITHMETIC.add(function)
    return function


def narrow(x: Array, dtype: np.dtype, overflow: Overflow) -> Array:
    """An exact result, rounded to `dtype`."""
    if overflow == "saturate" and dtype == np.float16:
        x = jnp.where(x == x, jnp.clip(x, -HALF_MAX, HALF_MAX), 0)
    return round_to(x, dtype)


def _not_finite(on: Array, *operands: Array, probed: Callable[..., Array], **options: Any) -> Array:
    return on & ~jnp.isfinite(widen(probed(*operands, **options, overflow="reveal")))


def _saturated(name: str, where: Location) -> Finding:
    cause = f"{name} saturates: in IEEE arithmetic, it would give an infinity or a NaN."
    fix = "Scale the operands, or compute in float32."
    return Finding("nan", cause, fix, where, is_error=False)


def write_result(
    machine: Machine,
    target: Region,
    function: Callable[..., Any],
    operands: Sequence[Operand],
    options: Mapping[str, Any],
    mask: Operand | None = None,
    index: Value | None = None,
) -> None:
    """Store `function(*operands, **options)` in the target's lanes that `mask` leaves on."""
    recorder, memory = machine.recorder, machine.memory
    compute = functools.partial(recorder.compute, machine.name, function, *operands, **options)
    if function not in _ARITHMETIC:
        result = compute()
    else:
        saturates = machine.saturates and target.dtype == "float16"
        result = compute(overflow="saturate" if saturates else "ieee")
        warns = saturates and machine.finds_nans
        if target.dtype.startswith("float") and (warns or machine.overflow_flag):
            on = np.array(True) if mask is None else mask
            probe = {"probed": function, **options}
            lanes = recorder.compute("overflow", _not_finite, on, *operands, **probe)
            _report(machine, target, lanes, warns)
    if not result.shape and mask is not None:
        shape = target.shape[0], int(np.prod(target.shape[1:]))
        result = memory.spread(result, shape, shape)
    memory.write(target, result, mask, index=index)


def _report(machine: Machine, target: Region, lanes: Value, warns: bool) -> None:
    recorder = machine.recorder
    if lanes.shape:
        lanes = recorder.mask(machine.memory.recast(lanes, target.shape, bool), target.counts, 0)
    happened = scalars.symbol(recorder.compute("overflow", jnp.any, lanes))
    if warns:
        recorder.expect(
            1 - happened, functools.partial(_saturated, machine.name, recorder.site().where)
        )
    if machine.overflow_flag:
        flag = Window(machine.memory.buffers[machine.overflow_flag], (1,), (0,), ())
        recorder.store(flag, scalars.maximum(scalars.symbol(recorder.load(flag)), happened))
