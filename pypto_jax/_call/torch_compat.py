"""torch's private names, in one place. Nothing here imports torch before the program has."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

# The attribute of a storage that stands for an NPU's memory: that NPU's index.
NPU_MARK = "_npu_index"


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def storage_of(tensor: Any) -> Any:
    """What views share. A sparse tensor stands for its own."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            if is_wrapped_by_torch_func(tensor):
                return storage_of(sys.modules["torch"]._C._functorch.get_unwrapped(tensor))
            return tensor


def is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def namespaces_of(value: Any) -> list[dict[str, Any]]:
    """Where an object keeps its attributes. A torch module has three more such places."""
    own = getattr(value, "__dict__", None)
    others = ("_parameters", "_buffers", "_modules") if is_module(value) else ()
    return [own, *(own[name] for name in others if name in own)] if isinstance(own, dict) else []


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


def has_dispatch_mode() -> bool:
    return bool(sys.modules["torch"]._C._len_torch_dispatch_stack())


def makes_a_graph() -> bool:
    """Whether operators are being traced, or given tensors that have no data."""
    native = sys.modules["torch"]._C
    keys = native._TorchDispatchModeKey
    modes = (native._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return any(modes) or sys.modules["torch"].compiler.is_compiling()


def may_outlive_its_state() -> bool:
    """Whether the graph is torch.compile's, whose backward part runs after other Python code."""
    torch = sys.modules["torch"]
    is_exported = getattr(torch.compiler, "_is_exporting_flag", False)
    is_compiled = torch._guards.TracingContext.try_get() is not None and not is_exported
    return is_compiled and not torch._C._are_functorch_transforms_active()


def pending_writes() -> set[tuple[int, Any]]:
    """What the code that `torch.compile` has read so far assigns to: the id of each object, with
    the attribute or the global, or with None for a container."""
    translator = sys.modules["torch"]._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    effects, found = translator.output.side_effects, set[tuple[int, Any]]()
    for number, variable in effects.id_to_variable.items():
        if variable.source is not None and effects.is_modified(variable):
            keys = effects.store_attr_mutations.get(variable) or [None]
            is_global = type(variable).__name__ == "NewGlobalVariable"
            found.update((id(translator.f_globals) if is_global else number, key) for key in keys)
    return found
