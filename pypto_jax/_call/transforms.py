"""Give a kernel JAX's rules for `vmap`, `jvp` and `grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir

from ..kernels.deferred import Lowering, when_lowered
from ..kernels.report import Run
from ..tracing.jaxprs.compat import typed_like
from ..tracing.jaxprs.dtypes import width_for
from .functions import ArrayFunction, Slope, along

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_transformed() -> bool:
    """Whether a transformation encloses this call, even one whose tracers it never sees."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def transformable(run: Run, function: ArrayFunction) -> Run:
    """`run`, except that `vmap`, `jvp` and `grad` run what is derived from `function`."""
    batchable = custom_vmap(run)
    differentiable = jax.custom_jvp(lambda *arrays: batchable(*arrays))

    # The derivative's rule lies outside this one, so a batch needs no guards or masked trips.
    @batchable.def_vmap
    def batched(size: int, is_batched: list[bool], *arrays: Any) -> tuple[Any, Any]:
        batch = function.batched(size, tuple(is_batched))
        results = (batch.plain if batch.reason else _traceable(batch))(*arrays)
        return results, (True,) * len(results)

    def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
        # A tangent of real zeros would cost work, and make NaN where it met an infinite slope.
        moving = tuple(k for k, x in enumerate(tangents) if not isinstance(x, SymbolicZero))
        steps = [tangents[k] for k in moving]
        if not function.needs_program and (function.reason or function.order):
            moved = along(function.guarded, primals, moving)
            return jax.jvp(moved, [primals[k] for k in moving], steps)
        slope = function.pushforward(moving, function.moved(moving))
        with _width_of(slope):
            results = differentiable(*primals)
            found = _slope_p.bind(*primals, *steps, slope=slope) if slope.results else ()
        slopes = dict(zip(slope.results, found, strict=True))
        zeros = (zero_from_primal(result, symbolic_zeros=True) for result in results)
        return results, tuple(slopes.get(k, zero) for k, zero in enumerate(zeros))

    differentiable.defjvp(derivative, symbolic_zeros=True)
    return differentiable


def _width_of(function: ArrayFunction) -> Any:
    return width_for(*(kind.dtype for kind in (*function.inputs, *function.outputs)))


def _traceable(function: ArrayFunction) -> Run:
    """Native code where it is lowered for one CPU, and XLA elsewhere."""

    def on_cpu(lowering: Lowering) -> Run:
        if lowering.is_sharded or lowering.is_exported:
            return function.plain
        return function.plan(on_host=False).run

    def run(*arrays: Any) -> tuple[Any, ...]:
        cpu = when_lowered(on_cpu, function.outputs)
        other = when_lowered(lambda _: function.plain, function.outputs)
        return lax.platform_dependent(*arrays, cpu=cpu, default=other)

    def in_full_width(*arrays: Any) -> tuple[Any, ...]:
        with _width_of(function):
            return ruled(*arrays)

    if function.traceable is None:
        ruled, function.traceable = transformable(run, function), in_full_width
    return function.traceable


# Linear in the tangents. JAX would transpose its equations one by one; this runs a backward pass.
_slope_p = Primitive("pypto_slope")
_slope_p.multiple_results = True


@_slope_p.def_abstract_eval
def _types(*avals: Any, slope: Slope) -> list[Any]:
    return [typed_like(avals, kind.shape, kind.dtype) for kind in slope.outputs]


@_slope_p.def_impl
def _run(*arrays: Any, slope: Slope) -> Any:
    with _width_of(slope):
        return slope.plain(*arrays)


def _lower(ctx: Any, *operands: Any, slope: Slope) -> Any:
    with _width_of(slope):
        return mlir.lower_fun(slope.plain, multiple_results=True)(ctx, *operands)


def _transpose(cotangents: Sequence[Any], *arrays: Any, slope: Slope) -> list[Any]:
    count = len(slope.of.inputs)
    pairs = zip(slope.results, cotangents, strict=True)
    given = {k: x for k, x in pairs if type(x) is not ad.Zero}
    linear = [k for k in range(count, len(arrays)) if ad.is_undefined_primal(arrays[k])]
    if not given:
        return [None] * len(arrays)
    gradient = slope.of.pullback(tuple(slope.moving[k - count] for k in linear), tuple(given))
    found = dict(zip(linear, _traceable(gradient)(*arrays[:count], *given.values()), strict=True))
    return [found.get(k) for k in range(len(arrays))]


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], slope: Slope) -> tuple[Any, Any]:
    count, terms = len(slope.of.inputs), []
    moving = [k for k, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    if steps := [k for k in moving if k >= count]:
        part = slope.of.pushforward(tuple(slope.moving[k - count] for k in steps), slope.results)
        terms.append(_slope_p.bind(*arrays[:count], *(tangents[k] for k in steps), slope=part))
    if points := tuple(k for k in moving if k < count):
        curvature = slope.pushforward(points, tuple(range(len(slope.outputs))))
        with _width_of(slope):
            terms.append(curvature.guarded(*arrays, *(tangents[k] for k in points)))
    sums = [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]
    return _slope_p.bind(*arrays, slope=slope), sums


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], slope: Slope) -> tuple[Any, Any]:
    count, leading = len(slope.of.inputs), [0] * len(slope.outputs)
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    flags = [axis is not None for axis in axes]
    pairs = list(enumerate(slope.moving, count))
    with _width_of(slope):
        # Many directions from one point, as in a Jacobian, share the work at that point.
        if not slope.of.needs_program and any(flags[k] and not flags[at] for k, at in pairs):
            return jax.vmap(slope.guarded, tuple(axes))(*arrays), leading
        for k, at in pairs:
            flags[k] = flags[at] = flags[k] or flags[at]
        batch = slope.of.batched(size, tuple(flags[:count])).pushforward(
            slope.moving, slope.results
        )
        operands = (
            _in_front(x, axis, size) if flag else x
            for x, axis, flag in zip(arrays, axes, flags, strict=True)
        )
        return _slope_p.bind(*operands, slope=batch), leading


def _in_front(array: Any, axis: int | None, size: int) -> Any:
    return lax.broadcast(array, (size,)) if axis is None else jnp.moveaxis(array, axis, 0)


mlir.register_lowering(_slope_p, _lower)
ad.primitive_jvps[_slope_p] = _jvp
ad.primitive_transposes[_slope_p] = _transpose
batching.primitive_batchers[_slope_p] = _batch
