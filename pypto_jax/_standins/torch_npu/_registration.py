"""An operator that a program registers for the NPU is registered for the CPU."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...tracing.ir.errors import KernelError
from ._tracking import tracked

_CPU_KEYS = {
    f"{prefix}{name}": f"{prefix}CPU"
    for prefix in ("", "Autograd", "Autocast")
    for name in ("NPU", "PrivateUse1")
}


def redirect() -> None:
    library = torch.library.Library
    initialise, register, key_of = library.__init__, library.impl, torch.library._device_type_to_key

    @functools.wraps(initialise)
    def __init__(self: Any, ns: str, kind: str, dispatch_key: str = "") -> None:
        initialise(self, ns, kind, _CPU_KEYS.get(dispatch_key, dispatch_key))
        self.dispatch_key = dispatch_key

    @functools.wraps(register)
    def impl(
        self: Any, op_name: Any, fn: Callable[..., Any], dispatch_key: str = "", **options: Any
    ) -> None:
        key = dispatch_key or self.dispatch_key
        cpu_key = _CPU_KEYS.get(key, key)
        name = op_name if isinstance(op_name, str) else op_name.name()
        entry = self.ns, name.rpartition("::")[2], cpu_key
        if key == cpu_key:
            # Where an operator has both, the NPU's is the one under test.
            if not any(entry in each.npu_operators for each in owners if each.m is not None):
                register(self, op_name, fn, key, **options)
            return
        if self.ns == "aten":
            raise KernelError(
                f"An NPU is the CPU here, so this would replace torch's own `{name}` everywhere.",
                "Register the kernel as an operator in a namespace of your own.",
            )
        torch.library._impls.discard("/".join(entry))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            register(self, op_name, tracked(fn), cpu_key, **options)
        vars(self).setdefault("npu_operators", set()).add(entry)
        owners.add(self)

    owners: weakref.WeakSet[Any] = weakref.WeakSet()
    library.__init__, library.impl = __init__, impl
    torch.library._device_type_to_key = lambda name: name if name in _CPU_KEYS else key_of(name)
