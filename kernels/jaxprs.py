"""Trace a function of a Program's parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from ..tracing.evaluate import width_for
from ..tracing.program import Program


def trace_program(function: Callable[..., Any], program: Program) -> ClosedJaxpr:
    """The jaxpr of a function of the Program's parameters."""
    with width_for(*(buffer.dtype for buffer in program.parameters)):
        specs = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in program.parameters]
        return jax.make_jaxpr(function)(*specs)
