"""Make a call on CPU raise if one of its kernel's traps fails, and leave all other calls alone.

Native code tests its traps as it goes. Every other form, and every derivative, stays as it is, and
the function's `inspector` runs beside it. Under JAX's tracing the error comes from a callback that
is added only when the call is lowered, so a jaxpr has no effect and an export no callback.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from ..kernels.report import Allocate, OnHost, Plan
from ..tracing.jaxprs import compat
from .functions import ArrayFunction


def status_of(function: ArrayFunction, arrays: Sequence[Any]) -> Any:
    inspector, argnums = function.inspector
    with inspector.width():
        return inspector.plan("cpu").run(*(arrays[k] for k in argnums))[0]


def plan_of(function: ArrayFunction, platform: str, **options: Any) -> Plan:
    """For `explain`: the plan that a call takes, and which lines it tests."""
    lines = dict.fromkeys(f"{t.site.where}  {t.site.where.text}" for t in function.root.traps)
    if lines and (platform != "cpu" or options.get("sharded")):
        fact = "not tested", "indices and divisors: only a call on one CPU device can raise"
        return function.plan(platform, **options).with_facts(fact)
    running = function.trapping if function.tests_itself(**options) else function
    return running.plan(platform, **options).with_facts(*(("tested", x.rstrip()) for x in lines))


def _aftermath(function: ArrayFunction, positions: Iterable[int], what: str) -> str:
    names = " and ".join(f"`{function.inputs[k].name}`" for k in sorted(positions))
    return f"The kernel ran to its end, and {what} {names}." if names else "No argument changed."


class RaisingOnHost:
    """A run on host memory whose last output is a status."""

    def __init__(self, function: ArrayFunction, call: OnHost) -> None:
        self._call, self._function, self.copies = call, function, call.copies

    def __call__(self, arrays: Sequence[Any], empty: Allocate, /) -> list[Any] | None:
        outputs = self._call(arrays, empty)
        if outputs is not None and np.count_nonzero(status := outputs.pop()):
            written = self._function.updates.keys() - self.copies.keys()
            self._function.root.raise_trap(status, _aftermath(self._function, written, "wrote"))
        return outputs


def raising(
    function: ArrayFunction, jitted: Any, donated: Sequence[int], refs: Sequence[int]
) -> Callable[..., Any]:
    """For a jitted function of concrete arrays whose last output is a status, or None."""

    def call(*arrays: Any) -> Any:
        *outputs, status = jitted(*arrays)
        if status is not None and np.count_nonzero(np.asarray(status)):
            taken = {*donated, *function.updates.keys() & refs}
            what = "wrote the donated" if not refs else "wrote"
            function.root.raise_trap(status, _aftermath(function, taken, what))
        return outputs

    call.lower = jitted.lower  # type: ignore[attr-defined]
    return call


def _raise_when_run(function: ArrayFunction, status: Any) -> None:
    report = functools.partial(jax.debug.callback, function.root.raise_trap, status)
    lax.cond(status.any(), report, lambda: None)


def traced_plan(function: ArrayFunction, platform: str, **options: Any) -> Plan:
    """The plan of a function that `tests_itself`. It raises if it is this process's CPU alone."""
    if platform != "cpu" or options:
        return function.plan(platform, **options)
    plan = function.trapping.plan("cpu")

    def run(*arrays: Any) -> tuple[Any, ...]:
        *outputs, status = plan.run(*arrays)
        _raise_when_run(function, status)
        return tuple(outputs)

    return replace(plan, run=run)


def guarded(function: ArrayFunction, arrays: Sequence[Any]) -> Sequence[Any]:
    """The function's arguments, unchanged, if they set off none of its traps."""
    return _guard_p.bind(*arrays, function=function) if function.root.traps else arrays


def _lower(ctx: Any, *operands: Any, function: ArrayFunction) -> Any:
    def test(*arrays: Any) -> list[Any]:
        _raise_when_run(function, status_of(function, arrays))
        return []

    if not (compat.is_for_export(ctx) or compat.is_partitioned(ctx)):
        avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        with compat.without_mesh(keep_device=True), function.width():
            lower = mlir.lower_fun(test, multiple_results=True)
            lower(ctx.replace(avals_in=avals, avals_out=[]), *operands)
    return operands


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], function: ArrayFunction) -> Any:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    if jax.export.is_symbolic_dim(size):
        return arrays, axes
    fronted = [x if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in pairs]
    batch = function.vmap(size, tuple(axis is not None for axis in axes))
    return guarded(batch, fronted), [None if axis is None else 0 for axis in axes]


_guard_p = Primitive("pypto_guard")
_guard_p.multiple_results = True
_guard_p.def_abstract_eval(lambda *avals, function: avals)
_guard_p.def_impl(functools.partial(xla.apply_primitive, _guard_p))
mlir.register_lowering(_guard_p, lambda ctx, *operands, function: operands)
mlir.register_lowering(_guard_p, _lower, "cpu")
ad.primitive_jvps[_guard_p] = lambda xs, tangents, function: (guarded(function, xs), tangents)
ad.primitive_transposes[_guard_p] = lambda cotangents, *xs, function: [
    ct if ad.is_undefined_primal(x) else None for ct, x in zip(cotangents, xs, strict=True)
]
batching.primitive_batchers[_guard_p] = _batch
