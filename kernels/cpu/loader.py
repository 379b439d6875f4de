"""Compile modules with LLVM, load them into this process, and free them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
import pathlib
import signal
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import llvmlite
import numpy as np
from llvmlite import binding

from ..processor import Processor, omp_threads, this_processor
from . import runtime
from .generate import ENTRY, LlvmModule

TARGET = "pypto_jax_native"

# From this size on, NumPy asks Linux for huge pages, which are far quicker to touch.
_LARGE_SCRATCH = 2**22

_lock = threading.RLock()


@functools.cache
def _machine(processor: Processor, optimises: bool = True) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.llvm_features, opt=2 * optimises, reloc="pic", codemodel="small"
    )


def compile_text(
    text: str, processor: Processor, optimises: bool = True, as_assembly: bool = False
) -> Any:
    """An object file. The loops are vectors already, so a few light passes are enough."""
    with _lock:
        machine = _machine(processor, optimises)
        context = binding.create_context()
        with binding.parse_assembly(text, context) as module:
            module.triple, module.data_layout = processor.triple, str(machine.target_data)
            options = binding.create_pipeline_tuning_options(speed_level=1)
            with (
                binding.create_pass_builder(machine, options) as builder,
                binding.create_new_module_pass_manager() as passes,
            ):
                passes.add_verifier()
                if optimises:
                    passes.add_sroa_pass()
                    passes.add_instruction_combine_pass()
                    passes.add_simplify_cfg_pass()
                passes.run(module, builder)
            return machine.emit_assembly(module) if as_assembly else machine.emit_object(module)


def _identity(text: str, processor: Processor) -> bytes:
    """The same in every process, so that caches on disk know the code again."""
    facts = (processor.triple, processor.name, processor.llvm_features, llvmlite.__version__)
    return hashlib.sha256(f"{facts}{text}".encode()).digest()


def _object_code(text: str, processor: Processor, optimises: bool) -> bytes:
    """Compiled, or from a folder in JAX's persistent cache. An entry starts with its checksum."""
    config: Any = jax.config
    folder = config.jax_enable_compilation_cache and config.jax_compilation_cache_dir
    if not folder or "://" in str(folder):
        return compile_text(text, processor, optimises)
    identity = _identity(f"{optimises}{text}", processor)
    path = pathlib.Path(folder, "pypto_jax", identity.hex())
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(identity + entry[32:]).digest():
            return entry[32:]
    code = compile_text(text, processor, optimises)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(identity + code).digest() + code)
    return code


class MachineCode:
    """A loaded kernel. While this lives, XLA's FFI target runs it for the attribute `key`."""

    def __init__(self, process: _Process, entry: runtime.Entry) -> None:
        self.key: int = entry.key
        self._process, self._entry, self._threads = process, ctypes.addressof(entry), entry.threads

    def run(self, addresses: Sequence[int], scratch_bytes: int) -> bool:
        """Run on the parameters' and the outputs' memory, without XLA. False after Ctrl-C."""
        threads = 1 if self._threads == 1 else self._process.ready_threads(self._threads)
        scratch = 0
        if scratch_bytes >= _LARGE_SCRATCH:
            memory = np.empty(scratch_bytes + runtime.ALIGNMENT, np.uint8)
            scratch = memory.ctypes.data
        request = _packer(len(addresses))(self._entry, threads, scratch, scratch_bytes, *addresses)
        status = self._process.run_on_memory(request)
        if status == runtime.EXHAUSTED:
            raise MemoryError(f"The kernel needs at least {scratch_bytes:,} bytes of scratch.")
        return not status


@functools.cache
def _packer(arrays: int) -> Callable[..., bytes]:
    """What makes a `runtime.Request`. As one argument, it takes ctypes the least time."""
    return struct.Struct(f"{len(runtime.Request._fields_) + arrays}P").pack


class _Process:
    """The runtime as loaded here, with its table of kernels."""

    def __init__(self) -> None:
        processor = this_processor()
        self._jit = binding.create_lljit_compiler(_machine(processor), use_jit_link=True)
        self._names = itertools.count()
        symbols = ("handler", "run_on_memory", "serve", "table", "globals")
        self._library = library = self._link(runtime.runtime_text(processor), processor, *symbols)
        self._table = (ctypes.c_void_p * runtime.BUCKETS).from_address(library["table"])
        self._globals = runtime.Globals.from_address(library["globals"])
        self._entries: dict[int, runtime.Entry] = {}
        self._libraries: dict[int, Any] = {}
        self._owners: weakref.WeakValueDictionary[int, MachineCode] = weakref.WeakValueDictionary()
        signature = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)
        self.run_on_memory = signature(library["run_on_memory"])
        self._globals.threads = self._default_threads = omp_threads() or sys.maxsize
        self._jobs, self._globals.job_pipe = _pipe()
        self._pool_size = 1  # The caller counts as one.
        self._watch_signals()
        handler = ctypes.cast(library["handler"], ctypes.CFUNCTYPE(None))
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
        os.register_at_fork(after_in_child=self._leave_pipes)

    def _link(self, text: str, processor: Processor, *symbols: str, optimises: bool = True) -> Any:
        code = _object_code(text, processor, optimises)
        builder = binding.JITLibraryBuilder().add_object_img(code)
        builder = functools.reduce(type(builder).export_symbol, symbols, builder)
        return builder.add_current_process().link(self._jit, f"library{next(self._names)}")

    def _leave_pipes(self) -> None:
        self._globals.signal_pipe = self._globals.job_pipe = -1

    def ready_threads(self, most: int) -> int:
        """How many threads a call outside XLA is to use. Those that are missing are started."""
        ask_torch = getattr(sys.modules.get("torch"), "get_num_threads", None)
        threads = min(ask_torch() if ask_torch else self._default_threads, most)
        while self._pool_size < threads:
            self._pool_size += 1
            serve = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._library["serve"])
            threading.Thread(target=serve, args=[self._jobs], name="pypto_jax", daemon=True).start()
        return threads

    def _watch_signals(self) -> None:
        """Stop the calls that a Ctrl-C found running, unless the program handles it itself."""
        self._globals.python_handler = _pythons_handler()
        reader, self._globals.signal_pipe = _pipe()

        def confirm() -> None:
            while message := os.read(reader, 8):
                if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                    number = int.from_bytes(message, sys.byteorder)
                    self._globals.confirmed = max(self._globals.confirmed, number)

        threading.Thread(target=confirm, name="pypto_jax Ctrl-C", daemon=True).start()

    def load(self, source: LlvmModule, processor: Processor, optimises: bool = True) -> MachineCode:
        key = int.from_bytes(_identity(repr((source[:4], optimises)), processor)[:8], signed=True)
        with _lock:
            if code := self._owners.get(key):
                return code
            if key not in self._libraries:
                self._libraries[key] = self._link(
                    source.text, processor, ENTRY, optimises=optimises
                )
            if key not in self._entries:
                bucket, sizes = key % runtime.BUCKETS, source[1:4]
                self._entries[key] = runtime.Entry(self._table[bucket], key, None, 0, *sizes)
                self._table[bucket] = ctypes.addressof(self._entries[key])
            self._entries[key].code = self._libraries[key][ENTRY]
            self._owners[key] = code = MachineCode(self, self._entries[key])
            self._free_unused()
        return code

    def _free_unused(self) -> None:
        """Free the code that nothing holds. A finaliser could not: it may run inside JAX."""
        unused = [key for key in self._libraries if key not in self._owners]
        # A computation that is still queued may outlive its executable.
        if unused and all(array.is_ready() for array in jax.live_arrays("cpu")):
            for key in unused:
                self._entries[key].code = None
                if not self._entries[key].running:
                    self._libraries.pop(key).close()

    def loaded(self) -> int:
        """How many kernels' code is in memory."""
        return len(self._libraries)


def _pythons_handler() -> int | None:
    """The C function behind Python's handlers. A job in the background starts without one."""
    getter = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    current = signal.getsignal(signal.SIGINT)
    if callable(current):
        return getter(signal.SIGINT)
    if current is None or threading.current_thread() is not threading.main_thread():
        return None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    address = getter(signal.SIGINT)
    signal.signal(signal.SIGINT, current)
    return address


def _pipe() -> tuple[int, int]:
    """One whose writer never waits."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    return reader, writer


_process = functools.cache(_Process)


def process() -> _Process:
    with _lock:
        return _process()
