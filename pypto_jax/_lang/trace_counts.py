"""Let `chex.assert_max_traces`, put under `pypto.jit`, count a kernel's recordings."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax


def _is_limited(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and code.co_qualname.startswith("assert_max_traces.")


def trace_counter(function: Callable[..., Any]) -> Callable[[], Any]:
    """What to call at each recording of `function`.

    chex counts only calls that get a tracer, and a Tensor is none, so its limit would never be
    reached. A twin with the same limit is traced in step with the kernel.
    """
    limited = inspect.unwrap(function, stop=_is_limited)
    if not _is_limited(limited):
        return lambda: None
    import chex

    limit = inspect.getclosurevars(limited).nonlocals["n"]
    twin = chex.assert_max_traces(functools.wraps(limited)(lambda tracer: None), n=limit)
    return lambda: jax.eval_shape(lambda tracer: twin(tracer), 0)
