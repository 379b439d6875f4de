"""Run an op's jaxpr so that XLA on an accelerator rounds and divides as it does on CPU.

It drops a conversion to float16 that the next op widens again, and its quotients may be two
places off. The primitives here mend that when they are lowered, and vanish on CPU.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from .compat import equations, interpret, rebind

_HALF = np.finfo(np.float16)


def round_to_half(x: Any) -> Any:
    """An fp32 rounded to a float16's value. `reduce_precision` alone would flush subnormals."""
    step = np.float32(_HALF.smallest_subnormal)
    subnormal = jnp.round(x * (1 / step)) * step
    normal = lax.reduce_precision(x, _HALF.nexp, _HALF.nmant)
    return jnp.where(jnp.abs(x) < np.float32(_HALF.smallest_normal), subnormal, normal)


def _halves(x: Any) -> tuple[Any, Any]:
    """Two parts of 12 bits each, whose products fp32 holds exactly."""
    bits = lax.bitcast_convert_type(x, np.int32) & np.int32(-(2**12))
    high = lax.bitcast_convert_type(bits, np.float32)
    return high, x - high


def refine_quotient(near: Any, a: Any, b: Any, has_fma: bool = False) -> Any:
    """`a / b` from a `near` quotient and its exact remainder, which a fused multiply-add gives."""
    rest = a
    for x, y in [(near, b)] if has_fma else itertools.product(_halves(near), _halves(b)):
        rest -= x * y
    step = rest * (1 / b)
    # Zeros keep their signs, and where a product left fp32's range the step means nothing.
    is_sound = lax.abs(step) < lax.abs(near) * np.float32(2**-21)
    return jnp.where(is_sound, near + step, near)


def _mending(name: str, mend: Callable[..., Any]) -> Primitive:
    """A primitive of alike arrays that gives its first, or `mend` of them all off the CPU."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda first, *_: first)
    primitive.def_impl(jax.jit(primitive.bind))
    mlir.register_lowering(primitive, lambda _, first, *__: [first])
    for platform in ("cuda", "rocm", "tpu"):
        mlir.register_lowering(primitive, mlir.lower_fun(mend, multiple_results=False), platform)

    def batched(arrays: Sequence[Any], axes: Sequence[int | None]) -> tuple[Any, int]:
        in_front = jax.vmap(lambda *each: each, tuple(axes))(*arrays)
        return primitive.bind(*in_front), 0

    batching.primitive_batchers[primitive] = batched
    ad.primitive_jvps[primitive] = lambda xs, slopes: (primitive.bind(*xs), slopes[0])
    return primitive


_half_p = _mending("keep_half", round_to_half)
_quotient_p = _mending("keep_quotient", refine_quotient)


def as_half(x: Any) -> Any:
    return _half_p.bind(lax.convert_element_type(x, np.float32)).astype(np.float16)


def run_op(jaxpr: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    if not _needs_mending(jaxpr):
        return jaxpr_as_fun(jaxpr)(*args)
    return interpret(jaxpr, args, _apply, calls=("jit",))


@functools.lru_cache(maxsize=4096)
def _needs_mending(jaxpr: ClosedJaxpr) -> bool:
    eqns = list(equations(jaxpr.jaxpr))
    is_mended = any(eqn.primitive in (_half_p, _quotient_p) for eqn in eqns)
    return not is_mended and any(_narrows(eqn) or _divides(eqn) for eqn in eqns)


def _narrows(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type" or eqn.params["new_dtype"] != np.float16:
        return False
    source: Any = eqn.invars[0].aval
    return source.dtype not in (np.float16, np.float64)


def _divides(eqn: JaxprEqn) -> bool:
    result: Any = eqn.outvars[0].aval if eqn.primitive.name == "div" else None
    return result is not None and result.dtype == np.float32


def _apply(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
    if _narrows(eqn):
        return [as_half(args[0])]
    results = rebind(eqn, args)
    if _divides(eqn):
        return [_quotient_p.bind(*jnp.broadcast_arrays(*results, *args))]
    if eqn.primitive.name == "custom_jvp_call":  # It stays closed, to keep its derivative.
        return [as_half(x) if x.dtype == np.float16 else x for x in results]
    return results
