"""The CPU that machine code is generated for."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from dataclasses import dataclass

_X86_NEEDS = ("avx2", "fma", "f16c")


@dataclass(frozen=True)
class Processor:
    """`features` are LLVM's names. A vector register holds `lanes` fp32 values."""

    triple: str
    name: str
    features: frozenset[str]
    lanes: int
    registers: int
    threads: int

    @staticmethod
    def of(triple: str, name: str, features: frozenset[str], threads: int = 1) -> Processor:
        if not triple.startswith("x86_64"):
            return Processor(triple, name, features, 4, 32, threads)
        lanes, registers = (16, 32) if "avx512bw" in features else (8, 16)
        return Processor(triple, name, features, lanes, registers, threads)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def refusal(self) -> str | None:
        """Why no code is generated for this processor, if none is."""
        if not any(system in self.triple for system in ("linux", "darwin", "macos")):
            return f"native code needs Linux or macOS, and this host is {self.triple}"
        if not self.triple.startswith(("x86_64", "aarch64", "arm64")):
            return f"native code needs x86-64 or AArch64, and this host is {self.triple}"
        if self.is_x86 and not self.features.issuperset(_X86_NEEDS):
            return "native code needs AVX2, FMA and F16C, which this CPU lacks"
        return None


def _is_granted_amx() -> bool:
    """Linux lets a process use the matrix unit only once it has asked."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(
        arch_prctl, request_permission, tile_data
    )


@functools.cache
def this_processor() -> Processor:
    from llvmlite import binding

    features = frozenset(name for name, is_on in binding.get_host_cpu_features().items() if is_on)
    if "amx-tile" in features and not _is_granted_amx():
        features = frozenset(name for name in features if not name.startswith("amx"))
    threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return Processor.of(
        binding.get_process_triple(), binding.get_host_cpu_name(), features, threads
    )
