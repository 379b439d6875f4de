"""An inline cache: recognise a warm call, and make it, in less time than jax.jit itself takes.

A key says all that binding would find out about plain arrays and constants. Under it lies the run
that the long way chose, and where among the call's values its arrays and results are:

    kernel(x, out, 2.0)    (tile shapes, x's type, out's type, 2.0) -> run(x, out), return out
"""

from __future__ import annotations

import enum
import operator
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from ..tracing.ir.errors import KernelError
from . import running
from .signatures import Signature, Slot
from .sources import Host, Immutable, Source, is_traced, result_converter, source_of
from .torch_compat import has_dual_level, is_torch, is_watched_by_torch
from .transforms import is_transformed

# It takes a call's values. It gives NotImplemented for a call that must go the long way.
Shortcut = Callable[[tuple[Any, ...]], Any]

_PLAIN = frozenset({int, bool, str, type(None)})
_CONCRETE_ARRAYS: set[type] = set()  # JAX does not export the class, so it is noted when met.


class Shortcuts(dict[Hashable, Shortcut]):
    """One kernel's table. A warm call tests nothing else, so a forked child starts with none."""

    _all: weakref.WeakValueDictionary[int, Shortcuts] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._all[id(self)] = self

    @classmethod
    def clear_all(cls) -> None:
        for table in list(cls._all.values()):
            table.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Shortcuts.clear_all)


def shortcut_key(values: tuple[Any, ...], context: Hashable, names: Iterable[str]) -> Hashable:
    """A cheap key for an untransformed call on arrays and plain constants; otherwise None."""
    key: list[Any] = [context, *names]
    arrays: list[int] = []
    has_tensors = False
    for value in values:
        kind: Any = type(value)
        if kind in _CONCRETE_ARRAYS:
            if id(value) in arrays:
                return None
            # The first array's sharding tells the platform; JAX refuses a mix of them.
            key.append(value.aval if arrays else (value.aval, value.sharding))
            arrays.append(id(value))
        elif kind in _PLAIN:
            key += (kind, value)
        elif kind is float:
            key += (kind, value or repr(value))  # 0.0 equals -0.0.
        elif kind is np.ndarray:
            key += (value.dtype, value.shape, value.strides, value.flags.writeable)
        elif (torch := sys.modules.get("torch")) and kind in (torch.Tensor, torch.nn.Parameter):
            if not value.is_cpu or value.layout is not torch.strided or value.is_neg():
                return None
            if not has_tensors and (is_watched_by_torch() or has_dual_level()):
                return None
            has_tensors, is_followed = True, value.requires_grad and torch.is_grad_enabled()
            key += (value.dtype, value.shape, value.stride(), is_followed)
        elif isinstance(value, enum.Enum):
            key += (kind, value)
        elif issubclass(kind, jax.Array) and not is_traced(value):
            _CONCRETE_ARRAYS.add(kind)
            return shortcut_key(values, context, names)
        else:
            return None
    return None if is_transformed() else tuple(key)


def shortcut_for(
    signature: Signature, sources: Sequence[Source], values: tuple[Any, ...], donate: bool
) -> Shortcut | None:
    """For distinct arrays of one kind among the values, and results in their own shapes."""
    positions = {id(value): k for k, value in enumerate((*values, *signature.captured))}
    picks = [positions.get(id(s if s.is_captured else s.original), -1) for s in sources]
    slots = (leaf for leaf in signature.leaves if isinstance(leaf, Slot))
    is_plain = -1 not in picks and len(signature.parameters) == len(sources)
    if not is_plain or signature.function.faults or any(x.shape != x.buffer.shape for x in slots):
        return None
    kinds = {type(source) for source in sources if not source.is_captured}
    written = [sources[k] for k in signature.updated if sources[k].is_captured]
    if not set(map(type, signature.captured)) <= {Host, Immutable} or any(
        is_torch(source.original) or kinds != {Host} for source in written
    ):
        return None
    if any(is_traced(source.array) for source in signature.captured):
        return None
    shortcut = None
    if kinds == {Host}:
        shortcut = _on_host(signature, sources, picks)
    elif kinds <= {Immutable} and not running.is_on_host(signature.function, sources):
        shortcut = _under_jit(signature, sources, picks, donate)
    if not shortcut or not signature.decided_by:
        return shortcut
    return _for_these_values(shortcut, [picks[k] for k in signature.decided_by], values)


def _for_these_values(
    shortcut: Shortcut, positions: Sequence[int], values: tuple[Any, ...]
) -> Shortcut | None:
    def contents(values: tuple[Any, ...]) -> list[Any]:
        return [values[k].tolist() for k in positions]

    if max(positions) >= len(values):  # A captured array is not among them.
        return None
    expected = contents(values)
    return lambda values: shortcut(values) if contents(values) == expected else NotImplemented


def _test_of(signature: Signature) -> Callable[[], bool] | None:
    return signature.guards.hold if signature.guards.all else None


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[k] for k in positions]


def _returner(signature: Signature) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
    """What makes the call's result from the function's outputs and inputs."""
    buffers, leaves = (*signature.outputs, *signature.inputs), signature.leaves
    places = [
        buffers.index(leaf.buffer) if isinstance(leaf, Slot) else len(buffers) + k
        for k, leaf in enumerate(leaves)
    ]
    if signature.tree == jax.tree.structure(0) and places[0] < len(signature.outputs):
        return lambda outputs, _, place=places[0]: outputs[place]  # type: ignore[misc]
    pick, unflatten = _picker(places), signature.tree.unflatten
    return lambda outputs, inputs: unflatten(pick((*outputs, *inputs, *leaves)))


def _under_jit(
    signature: Signature, sources: Sequence[Source], picks: Sequence[int], donate: bool
) -> Shortcut:
    function, names = signature.function, [source.name for source in sources]
    donated, kernel = running.donatable(function, donate), function.source.name
    jitted = running.jitted(function, running.platform_of([s.array for s in sources]), donated)
    if any(buffer.dtype.itemsize == 8 for buffer in (*signature.inputs, *signature.outputs)):
        jitted = jax.enable_x64(True)(jitted)
    pick, returned, hold = _picker(picks), _returner(signature), _test_of(signature)
    captured = tuple(source.array for source in signature.captured)
    reads_host = any(isinstance(source, Host) for source in sources)

    def shortcut(values: tuple[Any, ...]) -> Any:
        if hold and not hold():
            return NotImplemented
        inputs = pick(values + captured)
        try:
            outputs = jitted(*inputs)
        except KernelError:
            raise
        except (RuntimeError, ValueError):
            for name, array in zip(names, inputs, strict=True):
                source_of(name, array)  # Names an array that was already donated.
            raise
        for k in donated:
            inputs[k].donated_to = kernel
        return returned(jax.block_until_ready(outputs) if reads_host else outputs, inputs)

    return shortcut


def _on_host(
    signature: Signature, sources: Sequence[Source], picks: Sequence[int]
) -> Shortcut | None:
    call = running.host_call(signature.function, sources)
    if call is None or call.copies:
        return None
    pick, returned, hold = _picker(picks), _returner(signature), _test_of(signature)
    captured = tuple(np.asarray(source.array) for source in signature.captured)
    empty, convert = running.allocator(sources), result_converter(sources)
    made = [k for k, buffer in enumerate(signature.outputs) if buffer not in signature.inputs]
    versioned = [k for k in signature.updated if is_torch(sources[k].original)]
    bump = sys.modules["torch"].autograd.graph.increment_version if versioned else None

    def shortcut(values: tuple[Any, ...]) -> Any:
        inputs = pick(values + captured)
        if (hold and not hold()) or (outputs := call(inputs, empty)) is None:
            return NotImplemented
        for k in versioned:
            if bump and not inputs[k].is_inference():
                bump(inputs[k])
        for k in made:
            outputs[k] = convert(outputs[k])
        return returned(outputs, inputs)

    return shortcut
