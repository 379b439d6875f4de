"""Graph capture: note each operator and kernel call, and run them again on the same tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..._call.kernel import interceptor
from ..._call.signatures import Signature
from ..._call.sources import Host, Source
from ..._kernel import Kernel
from ...tracing.ir.errors import KernelError


def _tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _replayed(kernel: Kernel, signature: Signature, sources: list[Source]) -> Any:
    for source in (source for source in sources if isinstance(source, Host) and source.has_moved):
        raise KernelError(f"`{source.name}` was resized after its capture.", "Capture it again.")
    return kernel._run(signature, sources)


class _Capture(TorchDispatchMode):
    """Calls do run, for their results' shapes. `undo` then takes back what they wrote."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], None]] = []
        self.undo: list[Callable[[], object]] = []
        self._is_in_operator = False

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, parameters = kwargs or {}, operator._schema.arguments
        if torch.Tag.data_dependent_output in operator.tags:
            raise KernelError(
                "A graph that is being captured has no values for Python to read.",
                "Read the tensor after `replay()`.",
            )
        if (
            operator.is_view
            or torch.Tag.inplace_view in operator.tags
            or "::empty" in operator.name()
        ):
            return operator(*args, **kwargs)
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        self.undo += (functools.partial(x.detach().copy_, x.clone()) for x in _tensors_in(written))
        self._is_in_operator = True
        try:
            result = operator(*args, **kwargs)
        finally:
            self._is_in_operator = False
        # Detached, so that each keeps the shape that it has now.
        args, kwargs, kept = pytree.tree_map_only(
            torch.Tensor, torch.Tensor.detach, (args, kwargs, result)
        )
        self._add(lambda: operator(*args, **kwargs), kept)
        return result

    def call_kernel(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = interceptor.set(None)
        try:
            with _disable_current_modes():
                signature, sources = kernel._prepare(kernel._bind(args, kwargs))
                for source in (sources[k] for k in signature.updated):
                    if isinstance(source, Host) and source.array.flags.writeable:
                        array = source.array
                        self.undo.append(functools.partial(array.__setitem__, ..., array.copy()))
                result = kernel(*args, **kwargs)
        finally:
            interceptor.reset(token)
        if not self._is_in_operator:
            # This very recording, whatever becomes of the arguments' containers and the globals.
            self._add(functools.partial(_replayed, kernel, signature, sources), result)
        return result

    def _add(self, call: Callable[[], object], result: object) -> None:
        def step() -> None:
            for kept, new in zip(_tensors_in(result), _tensors_in(call()), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)

        self.steps.append(step)


class NPUGraph:
    """As on the chip, nothing takes effect until `replay`."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], None]] | None = None

    def capture_begin(self, *args: object, **options: object) -> None:
        self._capture = _Capture().__enter__()
        self._token = interceptor.set(self._capture.call_kernel)

    def capture_end(self) -> None:
        interceptor.reset(self._token)
        self._capture.__exit__(None, None, None)
        self._steps = self._capture.steps
        with torch.inference_mode():
            while self._capture.undo:
                self._capture.undo.pop()()

    def replay(self) -> None:
        if self._steps is None:
            raise KernelError("This graph holds nothing.", "Capture with `torch.npu.graph` first.")
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for step in self._steps:
                step()

    def reset(self) -> None:
        self._steps = None

    def pool(self) -> None:
        """Graphs share no memory."""


@contextlib.contextmanager
def graph(npu_graph: NPUGraph, *args: object, **options: object) -> Iterator[None]:
    npu_graph.capture_begin()
    try:
        yield
    finally:
        npu_graph.capture_end()
