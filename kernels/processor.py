"""The CPU that machine code is generated for."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import pathlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

_X86_NEEDS = ("avx2", "fma", "f16c")


@dataclass(frozen=True)
class Processor:
    """A vector register holds `lanes` fp32 values, and a call may use up to `threads`.

    `features` are LLVM's names. `lacks` are those that are off, whatever the model `name` implies:
    a virtual machine may hide some.
    """

    triple: str
    name: str
    features: frozenset[str]
    lanes: int
    registers: int
    threads: int
    lacks: frozenset[str] = frozenset()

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
    def llvm_features(self) -> str:
        """LLVM applies them in order, so that what is off takes with it all that builds on it."""
        signed = (("+", self.features), ("-", self.lacks))
        return ",".join(sign + name for sign, names in signed for name in sorted(names))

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


def _cpu_quotas(root: pathlib.Path) -> Iterator[float]:
    """The limits, in cores, on this process's control group and on those around it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controller. In a container, the mount's top is the group itself.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        group = pathlib.Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                texts = ((mount / folder / name).read_text() for name in files)
                quota, period = map(int, " ".join(texts).split())
                if quota > 0:
                    yield quota / period


def usable_cores(root: pathlib.Path = pathlib.Path("/")) -> int:
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):
        cores = min([cores, *map(math.ceil, _cpu_quotas(root))])
    return cores


def omp_threads() -> int:
    """What OMP_NUM_THREADS asks for at the outermost level, or 0."""
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(first) if first.isdecimal() else 0


@functools.cache
def this_processor() -> Processor:
    from llvmlite import binding

    triple = binding.get_process_triple()
    # LLVM's report may leave out SVE where it is off, and on some ARM hosts there is no report.
    reported = {} if triple.startswith("x86_64") else {"sve": False}
    with contextlib.suppress(RuntimeError):
        reported |= binding.get_host_cpu_features()
    unusable = () if reported.get("avx512f") else ("avx512", "avx10", "amx")
    features = frozenset(x for x, is_on in reported.items() if is_on and not x.startswith(unusable))
    if "amx-tile" in features and not _is_granted_amx():
        features = frozenset(name for name in features if not name.startswith("amx"))
    threads = max(usable_cores(), omp_threads())
    processor = Processor.of(triple, binding.get_host_cpu_name(), features, threads)
    return replace(processor, lacks=frozenset(reported) - features)
