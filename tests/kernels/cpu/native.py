"""Run Programs natively, on arrays that lie against pages which nothing may touch."""

import ctypes
import dataclasses
import mmap

import numpy as np
import pytest

from pypto_jax.kernels.cpu.native import NativeProgram
from pypto_jax.kernels.processor import this_processor
from pypto_jax.tracing.ir.program import Buffer, Window
from pypto_jax.tracing.record.recorder import Recorder
from tests.tracing.generated import GLOBAL

HOST = dataclasses.replace(this_processor(), threads=2)
needs_native = pytest.mark.skipif(HOST.refusal is not None, reason=str(HOST.refusal))

# Where this CPU lacks a width, LLVM splits or narrows the vectors, and the loops stay the same.
WIDTHS = {
    "avx512": dataclasses.replace(HOST, lanes=16, registers=32),
    "avx2": dataclasses.replace(
        HOST,
        name="haswell" if HOST.is_x86 else HOST.name,
        features=frozenset({"avx2", "fma", "f16c"}) if HOST.is_x86 else HOST.features,
        lanes=8,
        registers=16,
    ),
    "neon": dataclasses.replace(HOST, lanes=4, registers=32),
}


def some_width(seed):
    return list(WIDTHS.values())[seed % len(WIDTHS)]


def fenced(array, at_end):
    """A copy whose first or last byte adjoins a protected page."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        fence = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def runner(program, processor=HOST):
    native = NativeProgram(program, processor)

    def run(*arrays, at_end=True):
        held = [fenced(array, at_end) for array in arrays]
        call = native.on_host(held, keeps=False)
        return [x.copy() for x in call(held, lambda *kind: fenced(np.ones(*kind), at_end))]

    return run


def program_of(function, *arrays):
    """A Program of one `jax.numpy` function."""
    recorder = Recorder()
    inputs = [Buffer("in", x.shape, x.dtype, GLOBAL) for x in arrays]
    results = recorder.compute_all("f", function, *(recorder.load(Window.whole(b)) for b in inputs))
    outputs = [Buffer("out", value.shape, value.dtype, GLOBAL) for value in results]
    for buffer, value in zip(outputs, results, strict=True):
        recorder.store(Window.whole(buffer), value)
    return recorder.finish("function", inputs, outputs)


def natively(function, *arrays, processor=HOST):
    results = runner(program_of(function, *arrays), processor)(*arrays)
    return results[0] if len(results) == 1 else results
