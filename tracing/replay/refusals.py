"""An identity that raises a KernelError where JAX would differentiate wrongly, or not at all."""

from __future__ import annotations

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..ir.errors import KernelError, Location

refusal_p = Primitive("pypto_no_derivative")


def no_derivative(array: Any, cause: str, fix: str, where: Location, forward: bool = False) -> Any:
    """`array`, unless it is differentiated. With `forward`, only reverse mode is refused."""
    return refusal_p.bind(array, error=(cause, fix, where), forward=forward)


def _jvp(tangent: Any, _: Any, error: Any, forward: bool) -> Any:
    if not forward:
        raise KernelError(*error)
    return refusal_p.bind(tangent, error=error, forward=forward)


def _transpose(*_: Any, error: Any, forward: bool) -> Any:
    raise KernelError(*error)


refusal_p.def_impl(lambda array, **_: array)
refusal_p.def_abstract_eval(lambda aval, **_: aval)
mlir.register_lowering(refusal_p, lambda _, operand, **__: [operand])
batching.defvectorized(refusal_p)
ad.defjvp(refusal_p, _jvp)
ad.primitive_transposes[refusal_p] = _transpose
