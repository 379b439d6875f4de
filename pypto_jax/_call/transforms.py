"""Give a kernel JAX's rules for `vmap`, `jvp` and `grad`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir

from ..kernels.plan import dispatch
from ..kernels.report import Run
from ..tracing.jaxprs.compat import typed_like
from .functions import ArrayFunction, Jvp, partial_in
from .trapping import guarded, traced_plan

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_transformed() -> bool:
    """Whether a transformation encloses this call, even one whose tracers it never sees."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def is_tracing() -> bool:
    """Whether an enclosing transformation, such as jax.jit, would stage out a call."""
    return is_transformed() and isinstance(_probe(), jax.core.Tracer)


_probe = jax.jit(lambda: np.True_)


def traceable(function: ArrayFunction) -> Run:
    """The function for any platform, on which `vmap`, `jvp` and `grad` run its derived ones."""
    if known := function.wrappers.get(traceable):
        return known
    is_kernel, tests_itself = function is function.root, function.tests_itself()
    planned = functools.partial(traced_plan, function) if tests_itself else function.plan
    if is_kernel and function.root.prints:  # A call that stays closed would hide its effects.
        run = planned("cpu").run
    else:
        run = dispatch(planned, function.inputs, function.outputs, is_shown=is_kernel)
    ruled = _with_rules(run if tests_itself else lambda *xs: run(*guarded(function, xs)), function)

    def in_full_width(*arrays: Any) -> tuple[Any, ...]:
        with function.width():
            return ruled(*arrays)

    return function.wrappers.setdefault(traceable, in_full_width)


def _with_rules(run: Run, function: ArrayFunction) -> Run:
    batchable = custom_vmap(run)
    differentiable = jax.custom_jvp(lambda *arrays: batchable(*arrays))

    # The derivative's rule lies outside this one, so a batch needs no masks for its padding.
    @batchable.def_vmap
    def batched(size: int, is_batched: list[bool], *arrays: Any) -> tuple[Any, Any]:
        is_symbolic = jax.export.is_symbolic_dim(size)
        batch = function.vmap(size, tuple(is_batched))
        if is_symbolic or batch.why_left_to_jax():
            results = batch.plain(*(arrays if is_symbolic else guarded(batch, arrays)))
        else:
            results = traceable(batch)(*arrays)
        return results, (True,) * len(results)

    def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
        # A tangent of real zeros would cost work, and make NaN where it met an infinite derivative.
        argnums = tuple(k for k, x in enumerate(tangents) if not isinstance(x, SymbolicZero))
        given = [tangents[k] for k in argnums]
        if (function.order or function.why_left_to_jax()) and not function.needs_program:
            primals = guarded(function, primals)
            partial = partial_in(function.differentiable, primals, argnums)
            return jax.jvp(partial, [primals[k] for k in argnums], given)
        jvp = function.jvp(argnums, function.active_outputs(argnums))
        with jvp.width():
            results = differentiable(*primals)
            found = _jvp_p.bind(*primals, *given, jvp=jvp) if jvp.outnums else ()
        nonzero = dict(zip(jvp.outnums, found, strict=True))
        zeros = (zero_from_primal(result, symbolic_zeros=True) for result in results)
        return results, tuple(nonzero.get(k, zero) for k, zero in enumerate(zeros))

    differentiable.defjvp(derivative, symbolic_zeros=True)
    return differentiable


# Linear in the tangents. JAX would transpose its equations one by one; this runs a backward pass.
_jvp_p = Primitive("pypto_jvp")
_jvp_p.multiple_results = True


@_jvp_p.def_abstract_eval
def _types(*avals: Any, jvp: Jvp) -> list[Any]:
    return [typed_like(avals, kind.shape, kind.dtype) for kind in jvp.outputs]


@_jvp_p.def_impl
def _run(*arrays: Any, jvp: Jvp) -> Any:
    with jvp.width():
        return jvp.plain(*guarded(jvp, arrays))


def _lower(ctx: Any, *operands: Any, jvp: Jvp) -> Any:
    with jvp.width():
        return mlir.lower_fun(_run, multiple_results=True)(ctx, *operands, jvp=jvp)


def _transpose(cotangents: Sequence[Any], *arrays: Any, jvp: Jvp) -> list[Any]:
    count = len(jvp.of.inputs)
    pairs = zip(jvp.outnums, cotangents, strict=True)
    given = {k: x for k, x in pairs if type(x) is not ad.Zero}
    linear = [k for k in range(count, len(arrays)) if ad.is_undefined_primal(arrays[k])]
    if not given:
        return [None] * len(arrays)
    gradient = jvp.of.vjp(tuple(jvp.argnums[k - count] for k in linear), tuple(given))
    found = dict(zip(linear, traceable(gradient)(*arrays[:count], *given.values()), strict=True))
    return [found.get(k) for k in range(len(arrays))]


def _jvp_rule(arrays: Sequence[Any], tangents: Sequence[Any], jvp: Jvp) -> tuple[Any, Any]:
    count, terms = len(jvp.of.inputs), []
    nonzero = [k for k, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    if linear := [k for k in nonzero if k >= count]:
        part = jvp.of.jvp(tuple(jvp.argnums[k - count] for k in linear), jvp.outnums)
        terms.append(_jvp_p.bind(*arrays[:count], *(tangents[k] for k in linear), jvp=part))
    if points := tuple(k for k in nonzero if k < count):
        curvature = jvp.jvp(points, tuple(range(len(jvp.outputs))))
        with jvp.width():
            terms.append(curvature.differentiable(*arrays, *(tangents[k] for k in points)))
    sums = [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]
    return _jvp_p.bind(*arrays, jvp=jvp), sums


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], jvp: Jvp) -> tuple[Any, Any]:
    count, leading = len(jvp.of.inputs), [0] * len(jvp.outputs)
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    flags = [axis is not None for axis in axes]
    pairs = list(enumerate(jvp.argnums, count))
    with jvp.width():
        # Many directions from one point, as in a Jacobian, share the work at that point.
        if not jvp.of.needs_program and any(flags[k] and not flags[at] for k, at in pairs):
            each = jax.vmap(lambda *xs: jvp.differentiable(*guarded(jvp, xs)), tuple(axes))
            return each(*arrays), leading
        for k, at in pairs:
            flags[k] = flags[at] = flags[k] or flags[at]
        batch = jvp.of.vmap(size, tuple(flags[:count])).jvp(jvp.argnums, jvp.outnums)
        operands = (
            _in_front(x, axis, size) if flag else x
            for x, axis, flag in zip(arrays, axes, flags, strict=True)
        )
        return _jvp_p.bind(*operands, jvp=batch), leading


def _in_front(array: Any, axis: int | None, size: int) -> Any:
    return lax.broadcast(array, (size,)) if axis is None else jnp.moveaxis(array, axis, 0)


mlir.register_lowering(_jvp_p, _lower)
ad.primitive_jvps[_jvp_p] = _jvp_rule
ad.primitive_transposes[_jvp_p] = _transpose
batching.primitive_batchers[_jvp_p] = _batch
