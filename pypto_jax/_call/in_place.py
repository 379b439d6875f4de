"""Run native code on NumPy's and torch's own memory, with no copy and no XLA."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..kernels.cpu.runtime import INTERRUPTED
from ..tracing.ir.errors import KernelError
from ..tracing.ir.program import Buffer, Program
from .sources import Host, Source, empty_tensor, host_view, is_traced, returns_tensors

# What JAX asks of memory that it takes over without a copy.
_ALIGNMENT = 64


def is_readable(array: Any) -> bool:
    """Whether a JAX array has one plain copy in memory."""
    if not isinstance(array, jax.Array) or is_traced(array):
        return False
    return len(array.sharding.device_set) == 1


def run(
    on_memory: Callable[[Sequence[int]], bool],
    program: Program,
    sources: Sequence[Source],
    keeps_arguments: bool,
) -> tuple[Any, ...]:
    """The Program's outputs. One that was written in place is its source's very array."""
    arrays: dict[Buffer, np.ndarray] = {}
    for buffer, source in zip(program.parameters, sources, strict=True):
        must_copy = keeps_arguments and buffer in program.outputs
        array = source.array if isinstance(source, Host) else np.asarray(source.array)
        arrays[buffer] = array if array.flags.c_contiguous and not must_copy else array.copy()
    outputs: list[Any] = []
    for buffer in program.outputs:
        is_status = program.faults and buffer is program.outputs[-1]
        if buffer in arrays:
            outputs.append(arrays[buffer])
        elif returns_tensors(sources) and not (is_status or keeps_arguments):
            outputs.append(empty_tensor(buffer.shape, buffer.dtype))
            arrays[buffer] = host_view(buffer.name, outputs[-1])
        else:
            outputs.append(arrays.setdefault(buffer, _aligned(buffer.shape, buffer.dtype)))
    if not on_memory([arrays[b].ctypes.data for b in (*program.parameters, *program.outputs)]):
        raise KernelError(INTERRUPTED, "The arrays that it writes may be partly written.")
    return tuple(outputs)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
