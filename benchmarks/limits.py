"""What the cores can do at best: the bare multiply-add of each dtype, and reading memory."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding

from pypto_jax.kernels.cpu.dots import dot_for
from pypto_jax.kernels.cpu.graph import Node, Product
from pypto_jax.kernels.cpu.llvm import Reg, StackSlot, Writer
from pypto_jax.kernels.cpu.loader import compile_text
from pypto_jax.kernels.processor import this_processor

from .timing import Call

_TRIPS = 2**19
_LINES = 4


class Cores:
    def __init__(self, threads: int) -> None:
        self._threads, self._processor = threads, this_processor()
        self._pool = concurrent.futures.ThreadPoolExecutor(threads)
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        self._jit, self._libraries = binding.create_lljit_compiler(), list[Any]()

    def _compiled(self, body: Callable[[Reg, Reg], list[StackSlot]]) -> Any:
        """`body(memory, count)`, whose results are stored so that they must be computed."""
        ir, name = Writer(), f"loop{len(self._libraries)}"
        with ir.function(name, ("ptr", "i64", "ptr"), is_public=True) as (memory, count, sink):
            for k, total in enumerate(body(memory, count)):
                sink.offset(64 * k).store(total.get())
        image = compile_text(str(ir), self._processor)
        builder = binding.JITLibraryBuilder().add_object_img(image).export_symbol(name)
        self._libraries.append(builder.link(self._jit, name))
        kinds = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
        function, sink = kinds(self._libraries[-1][name]), np.empty(64 * 32, np.uint8)
        return lambda address, count: function(address, count, sink.ctypes.data)

    def _on_each(self, function: Callable[[int], None]) -> None:
        others = [self._pool.submit(function, k) for k in range(1, self._threads)]
        function(0)
        concurrent.futures.wait(others)

    def multiplying(self, dtype: np.dtype) -> tuple[Call, int]:
        """A call, and its operations. The instruction is the best of the vector unit's."""
        lanes, sums = self._processor.lanes, self._processor.registers * 3 // 4
        total, kind = (np.int32, "i32") if dtype == np.int8 else (np.float32, "float")
        operand = Node((1, 1), dtype, ())
        dot = dot_for(self._processor, Product((1, 1), np.dtype(total), (operand,) * 2, 1))

        def body(memory: Reg, count: Reg) -> list[StackSlot]:
            totals = [StackSlot(memory.offset(64 * k).load(kind, lanes)) for k in range(sums)]
            word = "i32" if dot.per_word > 1 else kind
            with memory.ir.count(memory.ir.constant(0), count):
                # Each sum has a pair of factors of its own, so that no product is shared.
                factors = [memory.offset(64 * k).load(word, lanes) for k in range(sums // 4 + 2)]
                pairs = itertools.combinations_with_replacement(factors, 2)
                for slot, pair in zip(totals, pairs, strict=False):
                    slot.set(dot.add(*pair, slot.get()))
            return totals

        loop, zeros = self._compiled(body), np.zeros(64 * sums, np.uint8)
        operations = 2 * self._threads * _TRIPS * sums * lanes * dot.per_word
        return lambda: self._on_each(lambda _: loop(zeros.ctypes.data, _TRIPS)), operations

    @functools.cached_property
    def _reader(self) -> Any:
        def body(memory: Reg, count: Reg) -> list[StackSlot]:
            total = StackSlot(memory.ir.constant(0, "i32").spread(16))
            with memory.ir.count(memory.ir.constant(0), count) as trip:
                for k in range(_LINES):
                    total.set(total.get() ^ memory.offset((trip * _LINES + k) * 64).load("i32", 16))
            return [total]

        return self._compiled(body)

    def reading(self, address: int, size: int) -> Call:
        """Each thread reads its own part of these bytes, from end to end."""
        trips, reader = size // (64 * _LINES * self._threads), self._reader
        return lambda: self._on_each(lambda k: reader(address + k * trips * 64 * _LINES, trips))
