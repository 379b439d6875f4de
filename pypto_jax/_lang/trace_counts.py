"""Let `chex.assert_max_traces`, put under `pypto.jit`, count a kernel's recordings."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import jax

from ..tracing.ir.errors import KernelTypeError


def _is_limited(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_qualname.startswith("assert_max_traces.")


def trace_counter(function: Callable[..., Any]) -> Callable[[], Any]:
    """What to call at each recording of `function`.

    chex counts only calls that get a tracer, and a Tensor is none. So it gets one more call, with
    tracers that do not fit the signature: chex counts it, and the body never starts.
    """
    limited = inspect.unwrap(function, stop=_is_limited)
    if not _is_limited(limited):
        return lambda: None
    signature = inspect.signature(limited)
    for args, kwargs in (((), {"": 0}), ((0,) * (len(signature.parameters) + 1), {})):
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            break
    else:
        raise KernelTypeError(
            "chex.assert_max_traces cannot count a kernel that takes any arguments at all.",
            "Name one of its parameters.",
        )

    def count() -> None:
        with contextlib.suppress(TypeError):
            jax.eval_shape(lambda args, kwargs: limited(*args, **kwargs), args, kwargs)

    return count
