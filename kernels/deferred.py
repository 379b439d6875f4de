"""Calls that stay closed until they are lowered, when the platform and the devices are known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir, xla

from ..tracing.jaxprs import compat
from ..tracing.jaxprs.dtypes import is_float, width_for
from .report import Run

sealed_p = Primitive("pypto_kernel")
sealed_p.multiple_results = True


class Lowering(NamedTuple):
    """Whether the compiler must partition a call over devices, and whether it is exported.

    `device_kind` is the device that the mesh in force names, if it names one.
    """

    is_sharded: bool = False
    is_exported: bool = False
    device_kind: str | None = None


def when_lowered(choose: Callable[[Lowering], Run], types: Sequence[Any], **shown: Any) -> Run:
    """`choose` is called, and its function traced, only if this call is lowered.

    In `shown`, `platform` is the only one that the call will run on. The rest is for whoever reads
    the jaxpr.
    """
    results = tuple((kind.shape, kind.dtype) for kind in types)
    return lambda *arrays: tuple(sealed_p.bind(*arrays, choose=choose, results=results, **shown))


def on_any_mesh(function: Run) -> Run:
    """`function`, for arrays whose types name mesh axes, as inside `jax.shard_map`.

    A Program's operations were traced with no mesh, and would fail JAX's checks there.
    """

    def call(*arrays: Any) -> tuple[Any, ...]:
        if not compat.has_mesh(arrays):
            return function(*arrays)
        traced = _traced(function, arrays)
        if traced.effects:
            return function(*arrays)
        varying = frozenset().union(*map(compat.varying_axes, arrays))
        uniform = (compat.vary(array, varying) for array in arrays)
        return when_lowered(lambda _: function, traced.out_avals)(*uniform)

    return call


def _plain(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _traced(function: Run, arrays: Sequence[Any]) -> ClosedJaxpr:
    with compat.without_mesh():
        return jax.make_jaxpr(function)(*map(_plain, arrays))


def _sealed(function: Run, arrays: Sequence[Any]) -> tuple[Any, ...]:
    return when_lowered(lambda _: function, _traced(function, arrays).out_avals)(*arrays)


@sealed_p.def_abstract_eval
def _types(*avals: Any, results: Any, **_: Any) -> list[Any]:
    return [compat.typed_like(avals, shape, dtype) for shape, dtype in results]


def _lower(
    ctx: Any, *operands: Any, choose: Callable[[Lowering], Run], platform: str = "", **_: Any
) -> Any:
    ctx = compat.only_for(platform, ctx) if platform else ctx
    avals_in, avals_out = (
        [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    with (
        compat.without_mesh(keep_device=True),
        width_for(*(aval.dtype for aval in avals_in + avals_out)),
    ):
        device = jax.sharding.get_abstract_mesh().abstract_device
        kind = device.device_kind if device and device.platform != "cpu" else None
        function = choose(Lowering(compat.is_partitioned(ctx), compat.is_for_export(ctx), kind))
        lower = mlir.lower_fun(function, multiple_results=True)
        return lower(ctx.replace(avals_in=avals_in, avals_out=avals_out), *operands)


def _with(arrays: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    changed = dict(zip(positions, others, strict=True))
    return [changed.get(k, array) for k, array in enumerate(arrays)]


def _jvp(primals: Any, tangents: Any, choose: Any, results: Any, **shown: Any) -> tuple[Any, Any]:
    moving = [k for k, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    floats = [k for k, (_, dtype) in enumerate(results) if is_float(dtype)]

    def derivative(*arrays: Any) -> tuple[Any, ...]:
        at, steps = arrays[: len(primals)], arrays[len(primals) :]
        _, slopes = jax.jvp(
            lambda *xs: choose(Lowering())(*_with(at, moving, xs)),
            tuple(at[k] for k in moving),
            steps,
        )
        return tuple(slopes[k] for k in floats)

    outputs = sealed_p.bind(*primals, choose=choose, results=results, **shown)
    slopes = _sealed(derivative, [*primals, *(tangents[k] for k in moving)])
    zeros = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    return outputs, _with(zeros, floats, slopes)


def _transpose(cotangents: Any, *arrays: Any, choose: Any, **_: Any) -> list[Any]:
    linear = [k for k, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    known = [k for k in range(len(arrays)) if k not in linear]
    types = [_plain(arrays[k].aval) for k in linear]
    nothing = [None] * len(arrays)

    def pulled_back(*given: Any) -> tuple[Any, ...]:
        fixed = _with(nothing, known, given[: len(known)])
        origin = (jnp.zeros(kind.shape, kind.dtype) for kind in types)
        _, pull = jax.vjp(lambda *xs: choose(Lowering())(*_with(fixed, linear, xs)), *origin)
        return pull(given[len(known) :])

    operands = [*(arrays[k] for k in known), *map(ad.instantiate_zeros, cotangents)]
    return _with(nothing, linear, _sealed(pulled_back, operands))


def _batch(arrays: Any, dims: Any, choose: Any, results: Any, **_: Any) -> tuple[Any, Any]:
    return _sealed(jax.vmap(choose(Lowering()), tuple(dims)), arrays), [0] * len(results)


sealed_p.def_impl(functools.partial(xla.apply_primitive, sealed_p))
mlir.register_lowering(sealed_p, _lower)
ad.primitive_jvps[sealed_p] = _jvp
ad.primitive_transposes[sealed_p] = _transpose
batching.primitive_batchers[sealed_p] = _batch
