"""The GPUs and TPUs that kernels are planned for, as data."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

import jax

from ..tracing.jaxprs.compat import DescribedGpu

KIB, MIB = 2**10, 2**20


@dataclass(frozen=True)
class Accelerator:
    """`backend` and `kind` are JAX's names for the platform and the device.

    `fast_bytes` is the shared memory that one GPU block may have, or a TPU core's VMEM.
    `capability` is CUDA's compute capability, and is empty where it is not known.
    """

    backend: str
    kind: str
    fast_bytes: int
    capability: tuple[int, ...] = ()
    cores: int = 1
    cache_bytes: int = 0

    @property
    def platform(self) -> str:
        return "tpu" if self.backend == "tpu" else "gpu"


ACCELERATORS = {
    "tpu:v5e": Accelerator("tpu", "TPU v5 lite", 128 * MIB),
    "tpu:v6e": Accelerator("tpu", "TPU v6 lite", 128 * MIB),
    "gpu:h100": Accelerator("cuda", "NVIDIA H100 80GB HBM3", 227 * KIB, (9, 0), 132, 50 * MIB),
    "gpu:a100": Accelerator("cuda", "NVIDIA A100-SXM4-80GB", 163 * KIB, (8, 0), 108, 40 * MIB),
    "gpu:l4": Accelerator("cuda", "NVIDIA L4", 99 * KIB, (8, 9), 58, 48 * MIB),
    "gpu:b200": Accelerator("cuda", "NVIDIA B200", 227 * KIB, (10, 0), 148, 126 * MIB),
    "gpu:t4": Accelerator("cuda", "Tesla T4", 64 * KIB, (7, 5), 40, 4 * MIB),
}
_AMD = Accelerator("rocm", "an AMD GPU", 64 * KIB, (), 104, 4 * MIB)
_USUAL = {"tpu": ACCELERATORS["tpu:v5e"], "cuda": ACCELERATORS["gpu:h100"], "rocm": _AMD}
# The least that any device of the platform has.
_LEAST = {
    "tpu": Accelerator("tpu", "any TPU", 16 * MIB),
    "cuda": Accelerator("cuda", "any NVIDIA GPU", 48 * KIB, (), 16, 2 * MIB),
    "rocm": _AMD,
}
_BY_KIND = {
    **{kind: Accelerator("tpu", kind, 64 * MIB) for kind in ("TPU v5", "TPU v5p", "TPU7x")},
    **{accelerator.kind: accelerator for accelerator in ACCELERATORS.values()},
}
# A GPU that is not listed is taken for the latest of these that its compute capability reaches.
_FAMILIES = (
    _LEAST["cuda"],
    *(accelerator for accelerator in ACCELERATORS.values() if accelerator.capability),
    Accelerator("cuda", "NVIDIA A10", 99 * KIB, (8, 6), 72, 6 * MIB),
    Accelerator("cuda", "NVIDIA GeForce RTX 5070", 99 * KIB, (12, 0), 48, 48 * MIB),
)


def skip_cuda_checks_without_a_gpu() -> None:
    """With only CUDA's compiler installed, JAX's plugin would print a traceback about cuDNN."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg"))):
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def abstract_device(device: Accelerator) -> jax.sharding.AbstractDevice:
    """What tells JAX to lower for a chip that is not attached."""
    if not device.capability:
        return jax.sharding.AbstractDevice(device.kind, 1, device.backend)
    return DescribedGpu(device.kind, None, device.backend, ".".join(map(str, device.capability)))


def attached() -> list[Accelerator]:
    return [_described(device) for device in jax.local_devices() if device.platform != "cpu"]


def _described(device: Any) -> Accelerator:
    version = str(getattr(device, "compute_capability", ""))
    backend = "tpu" if device.platform == "tpu" else "rocm" if version[:3] == "gfx" else "cuda"
    known = _of_kind(backend, device.device_kind)
    if backend != "cuda" or not version:
        return known
    capability = tuple(map(int, version.split(".")))
    if known.kind not in _BY_KIND:
        older = (family for family in _FAMILIES if family.capability <= capability)
        known = replace(max(older, key=lambda family: family.capability), kind=known.kind)
    return replace(
        known,
        capability=capability,
        fast_bytes=getattr(device, "shared_memory_per_block_optin", known.fast_bytes),
        cores=getattr(device, "core_count", known.cores),
    )


def _of_kind(backend: str, kind: str) -> Accelerator:
    known = _BY_KIND.get(kind)
    return known if known and known.backend == backend else replace(_LEAST[backend], kind=kind)


def named(name: str) -> Accelerator:
    """A chip such as "gpu:l4". Plain "gpu" or "tpu" is the attached one, else an H100 or a v5e."""
    if name in ACCELERATORS:
        return ACCELERATORS[name]
    present = [device for device in attached() if device.platform == name]
    return _weakest(present) if present else _USUAL["cuda" if name == "gpu" else name]


def for_lowering(backend: str, kind: str | None, is_exported: bool) -> Accelerator:
    """The chip that code is being lowered for. `kind` is the one that a mesh names, if any."""
    present = [d for d in attached() if d.backend == backend and kind in (None, d.kind)]
    if is_exported and kind is None and backend != "tpu":
        return _LEAST[backend]
    if present:
        return _weakest(present)
    return _USUAL[backend] if kind is None else _of_kind(backend, kind)


def _weakest(devices: list[Accelerator]) -> Accelerator:
    """One plan serves all the devices of a platform."""
    oldest = min(devices, key=lambda device: device.capability)
    return replace(oldest, fast_bytes=min(device.fast_bytes for device in devices))
