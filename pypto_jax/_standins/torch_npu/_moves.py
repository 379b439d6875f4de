"""A tensor's `device`, and the methods that move it. A move copies when it would on the chip."""

from __future__ import annotations

import functools
from typing import Any

import torch

from . import _tracking
from ._placement import (
    CPU,
    Device,
    Place,
    disguised,
    is_ours,
    is_program,
    mark,
    npu_device,
    place_named,
    place_of,
)

_BASE = torch._C.TensorBase
_module_to = torch.nn.Module.to


def placed(tensor: torch.Tensor, place: Place) -> torch.Tensor:
    """Note where a tensor now is."""
    watch()
    return mark(tensor, place)


def _device(tensor: torch.Tensor) -> torch.device:
    if (place := place_of(tensor)) is None:
        return _BASE.device.__get__(tensor)
    return torch.device("npu", place) if is_program(1) else disguised(place)


def _moved(tensor: torch.Tensor, converted: torch.Tensor, place: Place) -> torch.Tensor:
    if converted is tensor and place == place_of(tensor):
        return tensor
    return mark(tensor.clone() if converted is tensor else converted, place)


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    target = kwargs.get("device", args[0] if args else None)
    if isinstance(target, torch.Tensor) and target.is_cpu:
        return _moved(tensor, _BASE.to(tensor, *args, **kwargs), place_of(target))
    if not (type(target) is int or is_ours(target)) or not tensor.is_cpu:
        return _BASE.to(tensor, *args, **kwargs)
    place = place_named(target)
    if "device" in kwargs:
        kwargs["device"] = CPU
    else:
        args = (CPU, *args[1:])
    converted = _BASE.to(tensor, *args, **kwargs)
    # To a library, the CPU may be what it has seen of any NPU.
    return converted if place is None and not is_program(1) else _moved(tensor, converted, place)


def _cpu(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    converted = _BASE.cpu(tensor, *args, **kwargs)
    return _moved(tensor, converted, None) if is_program(1) else converted


def _get_device(tensor: torch.Tensor) -> int:
    place = place_of(tensor) if is_program(1) else None
    return _BASE.get_device(tensor) if place is None else place


def _type_as(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return _to(tensor, other)


def _module_cpu(module: torch.nn.Module) -> torch.nn.Module:
    return module._apply(lambda tensor: _moved(tensor, _BASE.cpu(tensor), None))


@functools.wraps(_module_to)
def _module_moved(module: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.nn.Module:
    _module_to(module, *args, **kwargs)
    is_to_host = torch._C._nn._parse_to(*args, **kwargs)[0] == CPU and is_program(1)
    return module.cpu() if is_to_host and not any(map(torch.is_tensor, args)) else module


def watch() -> None:
    """Until a program first puts something on an NPU, its tensors are torch's own."""
    if not _tracking.is_on():
        torch.Tensor.device = property(_device)
        methods: dict[str, Any] = {
            "to": _to,
            "cpu": _cpu,
            "type_as": _type_as,
            "get_device": _get_device,
        }
        for name, method in methods.items():
            setattr(torch.Tensor, name, functools.wraps(getattr(_BASE, name))(method))
        torch.nn.Module.cpu, torch.nn.Module.to = _module_cpu, _module_moved
    _tracking.start()


def _tensor_npu(
    tensor: torch.Tensor, device: Device = None, non_blocking: bool = False, **options: Any
) -> torch.Tensor:
    return tensor.to(npu_device(device), **options)


def _module_npu(module: torch.nn.Module, device: Device = None) -> torch.nn.Module:
    return module.to(npu_device(device))


def add_methods() -> None:
    torch.Tensor.npu, torch.nn.Module.npu = _tensor_npu, _module_npu
    torch.Tensor.is_npu = property(lambda tensor: place_of(tensor) is not None)
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
    torch.Tensor.record_stream = lambda tensor, stream: None
