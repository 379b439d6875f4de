"""Run native code on NumPy's and torch's own memory, with no copy and no XLA."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from ..kernels.cpu.native import MemoryRun, Strides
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


def strides_of(program: Program, sources: Sequence[Source]) -> Strides:
    """Those of the arrays that are not dense, and that native code could take as they lie."""
    found = []
    for k, (buffer, source) in enumerate(zip(program.parameters, sources, strict=True)):
        array = source.array
        if not isinstance(source, Host) or array.flags.c_contiguous:
            continue
        is_whole_steps = not any(step % array.itemsize for step in array.strides)
        if is_whole_steps and (buffer not in program.outputs or _has_distinct_elements(array)):
            steps = zip(array.shape, array.strides, strict=True)
            found.append((k, tuple(step // array.itemsize * (n > 1) for n, step in steps)))
    return tuple(found)


def _has_distinct_elements(array: np.ndarray) -> bool:
    reach = array.itemsize
    for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and step < reach:
            return False
        reach += step * (size - 1)
    return True


def usable_strides(
    memory_run: Callable[[Strides], MemoryRun | None],
    program: Program,
    sources: Sequence[Source],
    copied: Collection[Buffer],
) -> Strides:
    wanted = tuple(
        x for x in strides_of(program, sources) if program.parameters[x[0]] not in copied
    )
    return wanted if memory_run(wanted) else ()


def run(
    memory_run: Callable[[Strides], MemoryRun | None],
    program: Program,
    sources: Sequence[Source],
    keeps_arguments: bool,
) -> tuple[Any, ...]:
    """The Program's outputs. One that was written in place is its source's very array."""
    kept = set(program.outputs) if keeps_arguments else set()
    strides = usable_strides(memory_run, program, sources, kept)
    arrays: dict[Buffer, np.ndarray] = {}
    for k, (buffer, source) in enumerate(zip(program.parameters, sources, strict=True)):
        array = source.array if isinstance(source, Host) else np.asarray(source.array)
        is_usable = array.flags.c_contiguous or k in dict(strides)
        arrays[buffer] = array if is_usable and buffer not in kept else array.copy()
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
    on_memory = memory_run(strides)
    assert on_memory
    if not on_memory([arrays[b].ctypes.data for b in (*program.parameters, *program.outputs)]):
        raise interrupted()
    return tuple(outputs)


def interrupted() -> KernelError:
    return KernelError(INTERRUPTED, "The arrays that it writes may be partly written.")


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
