"""torch's private names, in one place. Nothing here imports torch before the program has."""

from __future__ import annotations

import contextlib
import sys
from typing import Any


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_in_torch_compile() -> bool:
    """Whether `torch.compile` is reading this very code, which it cannot follow into JAX."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def is_watched_by_torch() -> bool:
    """Whether torch traces or transforms what runs now, and would miss a write to memory."""
    native = sys.modules["torch"]._C
    return bool(
        native._len_torch_dispatch_stack()
        or native._are_functorch_transforms_active()
        or native._is_tracing()
    )


def has_dual_level() -> bool:
    """Whether tensors may carry tangents."""
    return sys.modules["torch"].autograd.forward_ad._current_level >= 0


def is_wrapped_by_torch_func(tensor: Any) -> bool:
    return sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor)


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return sys.modules["torch"]._C._AutoDispatchBelowAutograd()


def hint_of(size: Any) -> int:
    """The size at which torch traces, found without making the graph depend on it."""
    hint = size.node.hint if isinstance(size, sys.modules["torch"].SymInt) else size
    return int(size if hint is None else hint)
