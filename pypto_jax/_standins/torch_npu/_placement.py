"""Where a program believes its tensors to be.

All of them are in CPU memory, and only those that were made on an NPU or moved to one are known to
be there. So a tensor's device equals both, and a move between the two is a copy, as on the chip,
unless the tensor is known to have arrived already.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ...tracing.ir.libraries import is_library

Device: TypeAlias = torch.device | str | int | None

CPU = torch.device("cpu")
_BASE = torch._C.TensorBase
_HOST = -1  # In place of an NPU's index.
# These test for an NPU in order to call operators that only the chip has.
_FRAMEWORKS = ("transformers", "accelerate", "safetensors", "diffusers")


def is_npu(device: object) -> bool:
    if isinstance(device, str):
        return str.partition(device, ":")[0] == "npu"
    return isinstance(device, torch.device) and device.type == "npu"


def as_cpu(device: Any) -> Any:
    return CPU if is_npu(device) else device


def _is_framework(module: str) -> bool:
    return is_library(module) or module.startswith(_FRAMEWORKS)


def is_program(depth: int) -> bool:
    """Whether the caller, `depth` frames up, is the user's code. Libraries see the plain CPU."""
    return not _is_framework(sys._getframe(depth + 1).f_globals.get("__name__") or "")


class _EitherType(str):
    """The type of a tensor's device."""

    def __hash__(self) -> int:
        return hash("npu")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in ("cpu", "npu")

    def __ne__(self, other: object) -> bool:
        return not self == other


class _EitherDevice(str):
    """A tensor's device. It is a string, because torch takes one for a device anywhere."""

    def __hash__(self) -> int:
        return hash(torch.device("npu", 0))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.device

    @property
    def type(self) -> str:
        return _EitherType(self.partition(":")[0])

    @property
    def index(self) -> int:  # type: ignore[override]
        return int(self.partition(":")[2] or torch.npu.current_device())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.device) and other.type in ("cpu", "npu")

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __enter__(self) -> torch.device:
        return torch.device(self).__enter__()

    def __exit__(self, *error: object) -> None:
        torch.device(self).__exit__(*error)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return torch.device, (str(self),)


def _storage(tensor: torch.Tensor) -> object:
    """What views share. Sparse tensors and the wrappers of `torch.func` have none."""
    with torch._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            return tensor


def _place_of(tensor: torch.Tensor) -> int | None:
    return getattr(_storage(tensor), "_npu_index", None)


def placed(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Note where a tensor now is."""
    watch_moves()
    index = _HOST if device.type == "cpu" else device.index
    _storage(tensor)._npu_index = torch.npu.current_device() if index is None else index  # type: ignore[attr-defined]
    return tensor


def _device(tensor: torch.Tensor) -> Device:
    device = _BASE.device.__get__(tensor)
    if device != CPU or not is_program(1) or (index := _place_of(tensor)) == _HOST:
        return device
    return _EitherDevice("cpu" if index is None else f"npu:{index}")


def _is_npu(tensor: torch.Tensor) -> bool:
    return _is_in_use() and tensor.is_cpu and _place_of(tensor) != _HOST


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    target = kwargs.get("device", args[0] if args else None)
    if not isinstance(target, str | torch.device) or not tensor.is_cpu:
        return _BASE.to(tensor, *args, **kwargs)
    device, place = torch.device(target), _place_of(tensor)
    if device.type not in ("cpu", "npu"):
        return _BASE.to(tensor, *args, **kwargs)
    if "device" in kwargs:
        kwargs["device"] = CPU
    else:
        args = (CPU, *args[1:])
    moved = _BASE.to(tensor, *args, **kwargs)
    if type(target) is _EitherDevice and (place is None or device.type == "cpu"):
        return moved  # `y.to(x.device)` is mostly a precaution, with both on the NPU.
    if device.type == "cpu" and not is_program(1):
        return moved
    return _arrived(tensor, moved, device)


def _arrived(tensor: torch.Tensor, moved: torch.Tensor, device: torch.device) -> torch.Tensor:
    place = _place_of(tensor)
    if moved is tensor and place is not None and (place == _HOST) == (device.type == "cpu"):
        return tensor
    return placed(tensor.clone() if moved is tensor else moved, device)


def _cpu(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    moved = _BASE.cpu(tensor, *args, **kwargs)
    return _arrived(tensor, moved, CPU) if is_program(1) else moved


def _is_in_use() -> bool:
    return bool(watch_moves.cache_info().currsize)


@functools.cache
def watch_moves() -> None:
    """Until a program first puts something on an NPU, its tensors are torch's own."""
    torch.Tensor.device = property(_device)
    for name, method in (("to", _to), ("cpu", _cpu)):
        setattr(torch.Tensor, name, functools.wraps(getattr(_BASE, name))(method))


def npu_device(device: Device) -> torch.device:
    if device is None or isinstance(device, int):
        return torch.device("npu", device)
    return torch.device("npu", torch.device(device).index)


def _tensor_npu(
    tensor: torch.Tensor, device: Device = None, non_blocking: bool = False, **options: Any
) -> torch.Tensor:
    return tensor.to(npu_device(device), **options)


def _module_npu(module: torch.nn.Module, device: Device = None) -> torch.nn.Module:
    return module.to(npu_device(device))


def add_methods() -> None:
    torch.Tensor.npu, torch.nn.Module.npu = _tensor_npu, _module_npu
    torch.Tensor.is_npu = property(_is_npu)
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    torch.Tensor.record_stream = lambda tensor, stream: None


def show_to_compiler() -> None:
    """In a compiled function, a tensor's device is a real `torch.device`: the NPU."""
    from torch._dynamo.variables import ConstantVariable, TensorVariable

    device_of: Callable[..., object] = TensorVariable.method_attr_device

    def device(tensor: Any, translator: Any) -> object:
        module = translator.f_globals.get("__name__") or ""
        if tensor.device == CPU and _is_in_use() and not _is_framework(module):
            return ConstantVariable.create(torch.device("npu", torch.npu.current_device()))
        return device_of(tensor, translator)

    TensorVariable.method_attr_device = device
    TensorVariable.method_attr_is_npu = lambda tensor, translator: ConstantVariable.create(
        tensor.device == CPU and _is_in_use()
    )
