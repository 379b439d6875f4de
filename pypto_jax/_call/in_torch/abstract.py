"""What a kernel does with torch tensors of some shapes, found without touching any."""

from __future__ import annotations

import enum
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...tracing.ir.errors import KernelTypeError
from ..functions import Recorded
from ..kernel import Dispatcher
from ..lru import LruCache
from ..signatures import Call, Slot
from ..sources import Fresh, require_supported, source_of
from ..torch_compat import is_torch
from ..torch_memory import numpy_dtype, to_torch
from .symbolic import Shapes
from .texts import named, names_in, put_together

MAX_ABSTRACT_CALLS = 256
# Below this, a copy takes less time than proving that it is needless.
_WORTH_A_PROOF = 2**18


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def bound(
    kernel: Dispatcher, form: Any, types: Sequence[TensorType], numbers: Sequence[int]
) -> tuple[Call, list[int | None]]:
    """The call on stand-ins, and which tensor each of its arrays is."""
    dtypes = [numpy_dtype("A tensor", kind.dtype) for kind in types]
    # A kernel would take float64 from NumPy as a number, and not from torch.
    arrays = [
        np.broadcast_to(np.zeros((), np.float32 if dtype == np.float64 else dtype), kind.shape)
        for kind, dtype in zip(types, dtypes, strict=True)
    ]
    call = kernel._bind(*put_together(form, arrays, numbers))
    positions, found = {id(array): k for k, array in enumerate(arrays)}, []
    for argument in call.arguments:
        source = source_of(argument.name, argument.value)
        found.append(k := positions.get(id(source.original)))
        if k is not None:
            require_supported(argument.name, dtypes[k])
        elif not isinstance(source, Fresh):
            is_tensor = isinstance(source.original, torch.Tensor)
            what = (
                "lies inside an object" if is_tensor else f"is a {type(source.original).__name__}"
            )
            raise KernelTypeError(
                f"`{argument.name}` {what}, which a torch operator cannot follow.",
                "Pass torch tensors, bare or in lists, tuples, dicts and dataclasses.",
            )
    return call, found


class AbstractCall:
    """`gives` has, for each output, the position of the tensor that it replaces, or its type."""

    def __init__(
        self, kernel: Dispatcher, text: str, types: tuple[TensorType, ...], numbers: tuple[int, ...]
    ) -> None:
        self.kernel, self.form = kernel, json.loads(text)
        call, positions = bound(kernel, self.form, types, numbers)
        self.signature = signature = kernel._prepare(call)[0]
        pairs = zip(positions, call.arguments, signature.slots, strict=False)
        given = {k: (argument, slot) for k, argument, slot in pairs if k is not None}
        self.names = [given[k][0].name for k in range(len(types))]
        self.parameters = tuple(given[k][1].buffer for k in range(len(types)))
        self._hidden = tuple(slot.buffer for slot in signature.slots[len(positions) :])
        outputs = signature.outputs[: len(signature.outputs) - bool(signature.recorded.faults)]
        self.outputs = tuple(buffer for buffer in outputs if buffer not in self._hidden)
        self.writes_captured = len(self.outputs) < len(outputs)
        self.gives: list[Any] = [
            self.parameters.index(b) if b in self.parameters else [b.dtype.name, *b.shape]
            for b in self.outputs
        ]
        self.written = [k for k in self.gives if isinstance(k, int)]

    @property
    def depends_on_sizes(self) -> bool:
        """Whether other sizes may give other results than the written tensors themselves."""
        leaves = self.signature.leaves
        has_numbers = any(isinstance(leaf, int | float) for leaf in leaves)
        is_reshaped = any(isinstance(x, Slot) and x.shape != x.buffer.shape for x in leaves)
        return has_numbers or is_reshaped or len(self.written) < len(self.gives)

    def returned(
        self, tensors: Sequence[Any], outputs: Sequence[Any], shapes: Shapes, copies: bool
    ) -> Any:
        """What the call gives back. With `copies`, that is none of the tensors themselves."""
        wanted = iter(shapes[len(self.outputs) + bool(self.signature.recorded.faults) :])

        def leaf_of(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            if leaf.buffer in self.outputs:
                tensor = outputs[self.outputs.index(leaf.buffer)]
            else:
                tensor = tensors[self.parameters.index(leaf.buffer)]
                tensor = tensor.clone() if copies else tensor
            shape = next(wanted)
            return tensor if leaf.shape == leaf.buffer.shape else tensor.reshape(shape)

        return self.signature.tree.unflatten(map(leaf_of, self.signature.leaves))

    def captured(self) -> list[Tensor]:
        """Tensors themselves, whose changes autograd notices, and copies of other arrays."""
        pairs = ((source.original, source) for source in self.signature.captured)
        return [
            x
            if is_torch(x) and numpy_dtype("", x.dtype) == source.dtype
            else to_torch(source.array)
            for x, source in pairs
        ]

    @functools.cached_property
    def function(self) -> Recorded:
        """Its inputs are the tensors in their order, and then the captured arrays."""
        order = tuple(map(self.signature.inputs.index, (*self.parameters, *self._hidden)))
        return self.signature.function.reordered(order)

    @functools.cached_property
    def overwritten(self) -> frozenset[int]:
        """The written tensors whose old contents cannot matter."""
        is_large = any(self.parameters[k].nbytes >= _WORTH_A_PROOF for k in self.written)
        return self.function.overwritten if is_large else frozenset()


_recent = LruCache[list[AbstractCall]](MAX_ABSTRACT_CALLS)


@functools.lru_cache(MAX_ABSTRACT_CALLS)
def names_of(text: str) -> list[str]:
    return names_in(json.loads(text))


def abstract_call(
    kernel: str, text: str, types: Sequence[TensorType], numbers: Sequence[int]
) -> AbstractCall:
    if isinstance(found := named(kernel), AbstractCall):
        return found
    key = found, text, tuple(types), tuple(numbers)
    # Only the kernel can tell whether an object of another kind has changed since the last call.
    if not all(isinstance(named(name), enum.Enum) for name in names_of(text)):
        return AbstractCall(*key)
    latest = _recent.get(key, list)
    if not (latest and latest[0].signature.guards.hold()):
        latest[:] = [AbstractCall(*key)]
    return latest[0]
