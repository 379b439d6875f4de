"""Reusable JAX buffers through which NumPy and torch data reaches a kernel on CPU.

JAX cannot donate memory that it does not own, and copies an unaligned array into fresh
pages on every call. Copying into a kept buffer is several times faster than either.
"""

from __future__ import annotations

import ctypes
import threading

import jax
import jax.numpy as jnp
import numpy as np

# What XLA asks of memory that it reads where it lies.
ALIGNMENT = 64
MAX_KEPT_BYTES = 2**30
MAX_KEPT_BUFFERS = 64

_kept: list[jax.Array] = []
_lock = threading.Lock()


def is_usable_in_place(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0


def memory_of(array: jax.Array) -> np.ndarray:
    """A writable view that, unlike np.asarray, does not stop the array being donated."""
    array.block_until_ready()
    raw = (ctypes.c_char * array.nbytes).from_address(array.unsafe_buffer_pointer())
    return np.frombuffer(memoryview(raw), array.dtype).reshape(array.shape)


def stage(source: np.ndarray, copy: bool = True) -> jax.Array:
    """A buffer that nobody else holds; with `copy`, filled from `source`."""
    with _lock:
        fits = (
            k for k, a in enumerate(_kept) if (a.shape, a.dtype) == (source.shape, source.dtype)
        )
        position = next(fits, None)
        buffer = None if position is None else _kept.pop(position)
    if buffer is None:
        with jax.ensure_compile_time_eval():
            buffer = jnp.zeros(
                source.shape, source.dtype, device=jax.local_devices(backend="cpu")[0]
            )
    if copy:
        np.copyto(memory_of(buffer), source)
    return buffer


def keep(buffer: jax.Array) -> None:
    """Take back a buffer that no computation still uses."""
    with _lock:
        _kept.append(buffer)
        while len(_kept) > MAX_KEPT_BUFFERS or sum(a.nbytes for a in _kept) > MAX_KEPT_BYTES:
            del _kept[0]
