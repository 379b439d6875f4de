"""`torch.npu`. Work is done when its call returns, so streams and events have nothing to order."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import threading
import time
import types
from collections.abc import Iterator

import jax
import torch

from ..._call.kernel import interceptor
from ...tracing.ir.errors import KernelValueError
from ._graphs import NPUGraph, graph  # noqa: F401
from ._missing import missing_from
from ._placement import Device, npu_device

NAME = "pypto_jax CPU"
# Those that `torch.accelerator` has too.
ACCELERATOR_FUNCTIONS = (
    "synchronize",
    "empty_cache",
    "memory_stats",
    "memory_allocated",
    "max_memory_allocated",
    "memory_reserved",
    "max_memory_reserved",
    "reset_peak_memory_stats",
)
# Of the Atlas A2. Programs size their launches by these.
_CUBE_CORES, _VECTOR_CORES = 24, 48

__getattr__ = missing_from("torch.npu")


class _Current(threading.local):
    device = 0
    stream: Stream | None = None


_current = _Current()


def _nothing(*args: object, **kwargs: object) -> None:
    """There is nothing to do on a CPU."""


def _yes(*args: object, **kwargs: object) -> bool:
    return True


def _no(*args: object, **kwargs: object) -> bool:
    return False


def _no_bytes(device: Device = None) -> int:
    """No memory is set aside for a device."""
    return 0


is_available = is_initialized = is_bf16_supported = _yes
_is_in_bad_fork = _no
is_jit_compile_false = _yes
init = _lazy_init = empty_cache = ipc_collect = set_compile_mode = set_option = _nothing
graph_pool_handle = set_per_process_memory_fraction = reset_peak_memory_stats = _nothing
reset_max_memory_allocated = reset_max_memory_cached = reset_accumulated_memory_stats = _nothing
memory_allocated = max_memory_allocated = memory_reserved = max_memory_reserved = _no_bytes
memory_cached = max_memory_cached = _no_bytes

FloatTensor, HalfTensor, BFloat16Tensor = torch.FloatTensor, torch.HalfTensor, torch.BFloat16Tensor
IntTensor, LongTensor, BoolTensor = torch.IntTensor, torch.LongTensor, torch.BoolTensor

config = types.SimpleNamespace(allow_internal_format=False)
matmul, conv = types.SimpleNamespace(allow_hf32=False), types.SimpleNamespace(allow_hf32=False)


def device_count() -> int:
    """One for each process that `torchrun` has started here."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def current_device() -> int:
    return _current.device


def _index(device: Device) -> int:
    index = npu_device(device).index
    return _current.device if index is None else index


def set_device(device: Device) -> None:
    """Any index will do, since programs take theirs from the machine that they were written on."""
    if not (isinstance(device, int) and device < 0):
        _current.device = _index(device)


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    before = _current.device
    set_device(device)
    try:
        yield
    finally:
        _current.device = before


def synchronize(device: Device = None) -> None:
    """Wait for what kernels print."""
    jax.effects_barrier()


def get_device_name(device: Device = None) -> str:
    return NAME


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and total bytes of this machine's memory."""
    total = os.sysconf("SC_PHYS_PAGES")
    free = os.sysconf("SC_AVPHYS_PAGES") if "SC_AVPHYS_PAGES" in os.sysconf_names else total
    return free * os.sysconf("SC_PAGE_SIZE"), total * os.sysconf("SC_PAGE_SIZE")


def get_device_limit(device: Device = None) -> dict[str, int]:
    return {"cube_core_num": _CUBE_CORES, "vector_core_num": _VECTOR_CORES}


npu_config = types.SimpleNamespace(get_device_limit=get_device_limit)


def get_device_properties(device: Device = None) -> types.SimpleNamespace:
    return types.SimpleNamespace(name=NAME, total_memory=mem_get_info()[1], **get_device_limit())


def memory_stats(device: Device = None) -> dict[str, int]:
    return collections.defaultdict(int)


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    return "NPU tensors are in the CPU's memory."


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def seed() -> None:
    torch.default_generator.seed()


manual_seed_all, seed_all, initial_seed = manual_seed, seed, torch.initial_seed


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    torch.set_rng_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    set_rng_state(new_states[0])


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


amp = types.SimpleNamespace(
    autocast=lambda enabled=True, dtype=None, cache_enabled=True: torch.autocast(
        "npu", dtype, enabled, cache_enabled
    ),
    GradScaler=functools.partial(torch.amp.GradScaler, "npu"),
)


class Event:
    """A moment on the host's clock."""

    def __init__(self, enable_timing: bool = False, *flags: bool, **named_flags: bool) -> None:
        self._seconds: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise KernelValueError("An event was never recorded.", "Call `record()` on both.")
        return 1000 * (end_event._seconds - self._seconds)

    wait = synchronize = _nothing
    query = _yes


class Stream:
    npu_stream = 0

    def __init__(self, device: Device = None, priority: int = 0, **options: object) -> None:
        self.device, self.priority = torch.device("npu", _index(device)), priority
        self._outer: list[Stream | None] = []

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> Stream:
        self._outer.append(_current.stream)
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.stream = self._outer.pop()

    wait_event = wait_stream = synchronize = _nothing
    query = _yes


def default_stream(device: Device = None) -> Stream:
    return _default_stream(_index(device))


_default_stream = functools.cache(Stream)


def current_stream(device: Device = None) -> Stream:
    return _current.stream or default_stream(device)


def is_current_stream_capturing() -> bool:
    return interceptor.get() is not None


def set_stream(stream: Stream) -> None:
    _current.stream = stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[object]:
    return stream or contextlib.nullcontext()
