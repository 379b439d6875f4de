"""Teach torch the device "npu", whose tensors are CPU tensors.

torch's spare back end gets the name, and its allocators hand out CPU memory. Every factory and
every `.to` ends in one of those, in any thread, so none of them needs a wrapper.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

from ..._call.torch_compat import NPU_MARK
from ...tracing.ir.errors import warn
from ..imports import when_imported
from . import _compiling, _distributed, _moves, _operators, _placement, _registration, npu

_ALLOCATORS = ("empty.memory_format", "empty_strided", "tril_indices", "triu_indices")
_libraries: list[torch.library.Library] = []  # Their registrations last as long as they do.


def install() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        warn(f"torch's spare back end is {taken!r} already, so pypto_jax adds no NPU to torch.")
        return
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    _add_accelerator()
    _libraries.extend((_allocators(), _operators.library()))
    _moves.add_methods()
    _registration.redirect()
    if torch.distributed.is_available():
        _distributed.accept_hccl()
    _accept_npu(torch.autocast, "device_type", _default_to_float16)
    _accept_npu(torch.amp.GradScaler, "device")
    torch.Generator = _Generator
    torch.serialization.register_package(0, lambda storage: None, _restore)
    torch.fx.proxy.TracerBase.create_node = _compiling.on_cpu(torch.fx.proxy.TracerBase.create_node)
    when_imported("torch._dynamo", _compiling.extend_dynamo)


def _add_accelerator() -> None:
    """torch takes a renamed back end for the machine's accelerator, and asks for its streams."""
    for name in npu.ACCELERATOR_FUNCTIONS:
        if hasattr(getattr(torch, "accelerator", None), name):
            setattr(torch.accelerator, name, getattr(npu, name))
    if hasattr(torch._C, "_acc"):
        from torch.utils import backend_registration as stock

        torch._C._acc.register_python_privateuseone_hook(stock._DummyPrivateUse1Hook())
        torch._C._acc.register_python_privateuseone_device_guard(stock._DummyDeviceGuard())
        return
    # Before 2.10, only C++ can tell torch which NPU is current, so it must not have to ask.
    _device_constructors()  # `with torch.device(...)` remembers the factories at its first use.
    for owner, names in ((torch, "tensor as_tensor asarray"), (torch.Tensor, "new_tensor to")):
        for name in names.split():
            setattr(owner, name, _with_index(getattr(owner, name)))
    initialise = DeviceContext.__init__
    DeviceContext.__init__ = lambda self, device: initialise(self, _indexed(device))


def _indexed(device: Any) -> Any:
    is_npu = _placement.is_npu(device)
    return torch.device("npu", _placement.place_named(device)) if is_npu else device


def _with_index(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **options: Any) -> torch.Tensor:
        return factory(*map(_indexed, args), **{k: _indexed(v) for k, v in options.items()})

    return make


def _allocators() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in _ALLOCATORS:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, functools.partial(_allocate, operator), "PrivateUse1")
    return library


def _allocate(operator: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    on_cpu = options | {"device": _placement.CPU, "pin_memory": False}
    return _moves.placed(operator(*args, **on_cpu), _placement.place_named(options["device"]))


def _restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    if not _placement.is_npu(location):
        return None
    _moves.watch()
    setattr(storage, NPU_MARK, _placement.place_named(location))
    return storage


def _default_to_float16(arguments: dict[str, Any]) -> None:
    arguments["dtype"] = arguments.get("dtype") or torch.float16


def _accept_npu(
    kind: type, parameter: str, adjust: Callable[[dict[str, Any]], None] = lambda _: None
) -> None:
    """Let a class that keeps state for each device take "npu" for "cpu"."""
    original = kind.__init__  # type: ignore[misc]
    signature = inspect.signature(original)

    @functools.wraps(original)
    def initialise(*args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(*args, **kwargs).arguments
        if _placement.is_npu(arguments.get(parameter)):
            arguments[parameter] = "cpu"
            adjust(arguments)
        original(**arguments)

    kind.__init__ = initialise  # type: ignore[misc]


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return (torch._C.Generator if cls is _Generator else cls) in type(value).__mro__


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: _placement.Device = "cpu") -> torch.Generator:
        kind = torch._C.Generator if cls is _Generator else cls
        return torch._C.Generator.__new__(kind, _placement.as_cpu(device))
