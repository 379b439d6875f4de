"""Run an op's jaxpr so that XLA gives each primitive's own rounded result.

Left alone, XLA fuses a product into the next sum, folds `log(exp(x))`, divides by multiplying and
drops NaN from a long maximum. On an accelerator it also skips conversions to float16, and its
quotients may be two places off. The primitives here prevent all that when they are lowered. They
are added on the way to XLA, so a recorded jaxpr says only what its op means.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from ..jaxprs.compat import FUSES_ACROSS_BARRIERS, HAS_OLD_XLA, equations, interpret, rebind
from ..jaxprs.dtypes import is_float
from ..jaxprs.kinds import ELEMENTWISE, REDUCTIONS

# The primitives that round, which XLA may merge with their neighbours.
ROUNDING = ELEMENTWISE - frozenset(
    """abs bitcast_convert_type ceil clamp convert_element_type copy floor max min neg nextafter
    reduce_precision round select_n sign stop_gradient""".split()  # noqa: SIM905
)
_ALSO_MERGED = ("reduce_prod", "cumprod", "custom_jvp_call")
# `_hidden_p` stops XLA's own rewrites, but LLVM may still fuse a product into a following sum.
# A second barrier stops that. It is needless after the first of these, and before the second.
_END_IN_NO_PRODUCT = ("add", "sub", "div", "rem", "sqrt", "convert_element_type")
_START_WITH_NO_SUM = ("mul", "square", "div", "exp", "erf", "dot_general", "reduce_precision")
# The C library's routines give nonsense for a subnormal while XLA has the CPU read those as zero.
BY_LIBM = ("atan2", "cbrt", "pow")
_SHORT_ROW = 8
_FUSED_SIZE = 4096  # An element-wise op on fewer elements stays out of the routine of a reduction.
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


def refine_quotient(near: Any, a: Any, b: Any) -> Any:
    """`a / b` from a `near` quotient and its exact remainder."""
    rest = a
    for x, y in itertools.product(_halves(near), _halves(b)):
        rest -= x * y
    step = rest * (1 / b)
    # Zeros keep their signs, and where a product left fp32's range the step means nothing.
    is_sound = lax.abs(step) < lax.abs(near) * np.float32(2**-21)
    # The last bits of tiny numbers' products are subnormal, and flushed.
    is_sound &= lax.min(lax.min(lax.abs(a), lax.abs(b)), lax.abs(near)) > np.float32(2**-78)
    return jnp.where(is_sound, near + step, near)


def opaque(x: Any) -> Any:
    """The same floats, out of a selection that no compiler looks through."""
    return jnp.where(x != x, x.dtype.type(np.nan), x)


def flushed(x: Any) -> Any:
    """With a true zero for each subnormal that the CPU reads as zero."""
    tiny = jnp.finfo(jnp.promote_types(x.dtype, np.float32)).tiny
    return jnp.where(lax.abs(x) < x.dtype.type(tiny), x * x.dtype.type(0), x)


def _first(first: Any, *_: Any) -> Any:
    return first


def _behind_barrier(first: Any, *_: Any) -> Any:
    return lax.optimization_barrier(first)


def _plus_hidden_zero(x: Any) -> Any:
    """As good as a barrier against rewrites, but no array has to go through memory."""
    return x + lax.optimization_barrier(np.float32(-0.0)).astype(x.dtype)


def _barrier(name: str, on_cpu: Callable[..., Any], elsewhere: Callable[..., Any]) -> Primitive:
    """An optimisation barrier: a primitive that means its first operand, and is lowered by hand.

    Any other operands have the same shape, or are scalars.
    """
    primitive = Primitive(name)
    primitive.def_abstract_eval(_first)
    primitive.def_impl(jax.jit(primitive.bind))
    mlir.register_lowering(primitive, mlir.lower_fun(on_cpu, multiple_results=False))
    for platform in ("cuda", "rocm", "tpu"):
        lowering = mlir.lower_fun(elsewhere, multiple_results=False)
        mlir.register_lowering(primitive, lowering, platform)

    def batched(arrays: Sequence[Any], axes: Sequence[int | None]) -> tuple[Any, int | None]:
        if not any(jnp.ndim(x) for x in arrays[1:]) and axes[0] is not None:
            return primitive.bind(*arrays), axes[0]
        in_front = jax.vmap(jnp.broadcast_arrays, tuple(axes))(*arrays)
        return primitive.bind(*in_front), 0

    batching.primitive_batchers[primitive] = batched
    ad.primitive_jvps[primitive] = lambda xs, tangents: (primitive.bind(*xs), tangents[0])
    return primitive


_half_p = _barrier("keep_half", _first, round_to_half)
_quotient_p = _barrier("keep_quotient", _first, refine_quotient)
_opaque_p = _barrier("keep_opaque", opaque, opaque)
_flushed_p = _barrier("keep_flushed", flushed, _first)
_result_p = _barrier(
    "keep_result", lambda x, zero: x + zero.astype(x.dtype), lambda x, _: opaque(x)
)
_hidden_p = _barrier(
    "keep_hidden",
    _behind_barrier if FUSES_ACROSS_BARRIERS else _plus_hidden_zero,
    _plus_hidden_zero,
)
# A real `optimization_barrier`, so XLA cannot see that its operand was broadcast or transposed.
_apart_p = _barrier("keep_apart", _behind_barrier, _behind_barrier)


def _unknown_zero() -> Any:
    # LLVM sees through a barrier alone, but not into the result of a branch.
    arms = lambda: np.float32(-0.0), lambda: np.float32(1)
    return lax.cond(lax.optimization_barrier(np.True_), *arms)


_zero_p = Primitive("negative_zero")
_zero_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.float32))
_zero_p.def_impl(lambda: jnp.float32(-0.0))
mlir.register_lowering(_zero_p, mlir.lower_fun(_unknown_zero, multiple_results=False))


BARRIERS = {p.name for p in (_opaque_p, _flushed_p, _result_p, _hidden_p, _apart_p, _zero_p)}


def as_half(x: Any) -> Any:
    return _half_p.bind(lax.convert_element_type(x, np.float32)).astype(np.float16)


class Ops:
    """Runs the ops of one traced function. Make it outside that function's loops."""

    def __init__(self, jaxprs: Iterable[ClosedJaxpr]) -> None:
        # LLVM fuses `a * b + c` into one rounding. A selection between them prevents that, but XLA
        # then runs a reduction as a separate pass. So a function that reduces uses
        # `(a * b + -0.0) + c`, where it is the harmless addition that is fused.
        self._reduces = any(map(_reduces, jaxprs))
        self._zero = _zero_p.bind()
        self._products: dict[
            int, tuple[Any, Any]
        ] = {}  # By id: the product behind its barrier, and without.
        self._extremes: dict[int, tuple[Any, Any, Any]] = {}  # The same, and its sum of squares.

    def run(self, jaxpr: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        if _is_a_replay(jaxpr):
            return jaxpr_as_fun(jaxpr)(*args)
        return interpret(jaxpr, args, self._apply, calls=("jit",))

    def _apply(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        name, args = eqn.primitive.name, [self._operand(eqn, x) for x in args]
        if _narrows(eqn):
            results = [as_half(args[0])]
        elif name == "div" and is_float(_types(eqn)[1].dtype):
            results = [_divide(*args)]
        elif name == "dot_general" and HAS_OLD_XLA and _types(eqn)[0].dtype.itemsize < 4:
            # XLA would fold a transpose into it, and then find that it has no routine for that.
            results = rebind(eqn, [_apart_p.bind(x) for x in args])
        elif name in BY_LIBM:
            results = rebind(eqn, [_flushed_p.bind(x) if is_float(x.dtype) else x for x in args])
        elif name == "custom_jvp_call":  # It stays closed, to keep its derivative.
            results = [as_half(x) if x.dtype == np.float16 else x for x in rebind(eqn, args)]
        else:
            results = rebind(eqn, args)
        if _may_drop_nan(eqn):
            # XLA sums squares in the routine that finds the maximum. Only a NaN makes them NaN.
            squares = lax.reduce_sum(lax.square(lax.stop_gradient(args[0])), eqn.params["axes"])
            return [self._extreme(_with_nan_of(results[0], squares), results[0], squares)]
        if name in ("broadcast_in_dim", "reshape") and id(args[0]) in self._extremes:
            parts = (rebind(eqn, [part])[0] for part in self._extremes[id(args[0])][1:])
            return [self._extreme(results[0], *parts)]
        if not _may_be_merged(eqn):
            return results
        return [self._kept(name, x) if is_float(x.dtype) else x for x in results]

    def _kept(self, name: str, x: Any) -> Any:
        hidden = _hidden_p.bind(x)
        if name in _END_IN_NO_PRODUCT:
            return hidden
        kept = _result_p.bind(hidden, self._zero) if self._reduces else _opaque_p.bind(hidden)
        self._products[id(kept)] = kept, hidden
        return kept

    def _extreme(self, kept: Any, bare: Any, squares: Any) -> Any:
        self._extremes[id(kept)] = kept, bare, squares
        return kept

    def _operand(self, eqn: JaxprEqn, x: Any) -> Any:
        """`x`, in a form that does not split the routine of a reduction, where that is safe."""
        if id(x) not in self._products and id(x) not in self._extremes:
            return x
        name, (operand, result) = eqn.primitive.name, _types(eqn)
        if id(x) in self._extremes:
            if name not in ROUNDING or not x.size < _FUSED_SIZE <= result.size:
                return x
            spread = (jnp.broadcast_to(part, result.shape) for part in self._extremes[id(x)][1:])
            return _with_nan_of(*map(_apart_p.bind, spread))
        # A long sum is rounded in no fixed order anyway.
        is_long = name in REDUCTIONS and operand.size > _SHORT_ROW * result.size
        return self._products[id(x)][1] if is_long or name in _START_WITH_NO_SUM else x


@functools.lru_cache(maxsize=4096)
def _is_a_replay(jaxpr: ClosedJaxpr) -> bool:
    """Whether its ops have been through here already, as those of a batched loop have."""
    return any(eqn.primitive is _zero_p for eqn in equations(jaxpr.jaxpr))


@functools.lru_cache(maxsize=4096)
def _reduces(jaxpr: ClosedJaxpr) -> bool:
    eqns = (eqn for eqn in equations(jaxpr.jaxpr) if eqn.primitive.name in REDUCTIONS)
    return any(is_float(_types(eqn)[1].dtype) for eqn in eqns)


def _types(eqn: JaxprEqn) -> tuple[Any, Any]:
    """Those of the first operand and the first result."""
    return eqn.invars[0].aval, eqn.outvars[0].aval


def _narrows(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type" or eqn.params["new_dtype"] != np.float16:
        return False
    return _types(eqn)[0].dtype not in (np.float16, np.float64)


def _may_be_merged(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "convert_element_type":  # A product with a mask would become a selection.
        return _types(eqn)[0].dtype == np.bool_ and is_float(_types(eqn)[1].dtype)
    if name == "dot_general":  # With one term, it becomes a plain product.
        (left, result), (summed, _) = _types(eqn), eqn.params["dimension_numbers"][0]
        return is_float(result.dtype) and all(left.shape[axis] == 1 for axis in summed)
    return (name in ROUNDING or name in _ALSO_MERGED) and is_float(_types(eqn)[1].dtype)


def _may_drop_nan(eqn: JaxprEqn) -> bool:
    is_extreme = eqn.primitive.name in ("reduce_max", "reduce_min")
    return HAS_OLD_XLA and is_extreme and is_float(_types(eqn)[1].dtype)


def _with_nan_of(x: Any, squares: Any) -> Any:
    return _result_p.bind(x, squares.dtype.type(-0.0) / (squares + 1))


def _divide(a: Any, b: Any) -> Any:
    a, b = jnp.broadcast_arrays(a, b if HAS_OLD_XLA else _hidden_p.bind(b))
    # The barrier hides that a divisor is broadcast, even if `vmap` is what broadcasts it.
    near = lax.div(a, _apart_p.bind(b, a) if HAS_OLD_XLA else b)
    return _quotient_p.bind(near, a, b) if near.dtype == np.float32 else near
