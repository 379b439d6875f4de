"""Where a program believes its tensors to be.

All of them are in CPU memory. A storage that stands for an NPU's is marked with that NPU's index,
so views share a place, and whatever has no mark is the host's.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

from ..._call.torch_compat import NPU_MARK, storage_of
from ...tracing.ir.libraries import is_library

Device: TypeAlias = torch.device | str | int | None
# An NPU's index, or None for the host.
Place: TypeAlias = int | None

CPU = torch.device("cpu")
# These test for an NPU in order to call operators that only the chip has.
_FRAMEWORKS = ("transformers", "accelerate", "safetensors", "diffusers")
# Libraries see the CPU, but as one object for each NPU, which is known again when they hand it on.
_disguises: dict[int, torch.device] = {}


def is_npu(device: object) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "npu"
    return isinstance(device, torch.device) and device.type == "npu"


def as_cpu(device: Any) -> Any:
    return CPU if is_npu(device) else device


def is_ours(device: object) -> bool:
    """Whether it names the host or an NPU."""
    return isinstance(device, str | torch.device) and torch.device(as_cpu(device)).type == "cpu"


def npu_device(device: Device) -> torch.device:
    if device is None or isinstance(device, int):
        return torch.device("npu", device)
    return torch.device("npu", torch.device(device).index)


def disguised(index: int) -> torch.device:
    return _disguises.setdefault(index, torch.device("cpu"))


def place_named(device: Device) -> Place:
    if not (is_npu(device) or isinstance(device, int)):
        return next((index for index, known in _disguises.items() if known is device), None)
    index = npu_device(device).index
    return torch.npu.current_device() if index is None else index


def is_framework(module: str) -> bool:
    return is_library(module) or module.startswith(_FRAMEWORKS)


def is_program(depth: int) -> bool:
    """Whether the caller, `depth` frames up, is the user's code. Libraries see the plain CPU."""
    frame = sys._getframe(depth + 1)
    is_from_fx = frame.f_code.co_filename.startswith("<eval_with_key>")
    return not (is_from_fx or is_framework(frame.f_globals.get("__name__") or ""))


def place_of(tensor: torch.Tensor) -> Place:
    return getattr(storage_of(tensor), NPU_MARK, None)


def mark(tensor: torch.Tensor, place: Place) -> torch.Tensor:
    setattr(storage_of(tensor), NPU_MARK, place)
    return tensor


def tensors_in(items: Iterable[Any]) -> Iterator[torch.Tensor]:
    for item in items:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple | dict):
            yield from tensors_in(item.values() if isinstance(item, dict) else item)


def follow(result: Any, operands: Iterable[Any], place: Place = None) -> None:
    """Put the new tensors of a result in this place, or else on the first operand's NPU."""
    given = [storage_of(tensor) for tensor in tensors_in(operands)]
    for storage in given:
        place = getattr(storage, NPU_MARK, None) if place is None else place
    if place is not None:
        for storage in (storage_of(tensor) for tensor in tensors_in((result,)) if tensor.is_cpu):
            if id(storage) not in map(id, given):
                setattr(storage, NPU_MARK, place)
