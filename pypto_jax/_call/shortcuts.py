"""Recognise a warm call, and make it, in less time than jax.jit itself takes."""

from __future__ import annotations

import enum
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from . import in_place
from .compiled import platform_of
from .signatures import Signature, Slot
from .sources import (
    Host,
    Immutable,
    Source,
    empty_tensor,
    is_torch,
    is_traced,
    is_watched_by_torch,
    source_of,
)
from .transforms import is_transformed

# It takes a call's values. It gives NotImplemented for a call that must go the long way.
Shortcut = Callable[[tuple[Any, ...]], Any]

_PLAIN = frozenset({int, bool, str, type(None)})
_CONCRETE_ARRAYS: set[type] = set()  # JAX does not export the class, so it is noted when met.


def same_call_as(values: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], bool]:
    """A test, quicker still than a key, of whether an untransformed call is just like this."""
    count = len(values)
    kind: Any = next(iter(_CONCRETE_ARRAYS), None)
    arrays = [(k, value.aval) for k, value in enumerate(values) if type(value) is kind]
    constants = [(k, value) for k, value in enumerate(values) if type(value) is not kind]
    pairs = list(itertools.combinations([k for k, _ in arrays], 2))
    placed = [(k, values[k].sharding) for k, _ in arrays[:1]]

    def is_same(others: tuple[Any, ...]) -> bool:
        if len(others) != count:
            return False
        for k, constant in constants:
            if others[k] is not constant:
                return False
        for k, aval in arrays:
            if type(others[k]) is not kind or others[k].aval is not aval:
                return False
        for k, j in pairs:
            if others[k] is others[j]:
                return False
        for k, sharding in placed:
            if others[k].sharding != sharding:
                return False
        return not is_transformed()

    return is_same


def _has_tangents(torch: Any) -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def shortcut_key(values: tuple[Any, ...], context: Hashable, names: Iterable[str]) -> Hashable:
    """A cheap key for arrays and plain constants; None for anything else."""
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
            if not has_tensors and (is_watched_by_torch() or _has_tangents(torch)):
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
    return tuple(key)


def through_jit(
    signature: Signature, sources: Sequence[Source], picks: Sequence[int], donate: bool
) -> Shortcut | None:
    """For plain JAX arrays, which `picks` places among the values."""
    compiled, outputs = signature.compiled, signature.compiled.program.outputs
    returns_outputs = all(
        isinstance(leaf, Slot) and leaf.buffer in outputs and leaf.shape == leaf.buffer.shape
        for leaf in signature.leaves
    )
    if not (all(type(s) is Immutable for s in sources) and returns_outputs) or compiled.is_wide:
        return None
    results = [outputs.index(leaf.buffer) for leaf in signature.leaves]
    platform, name = platform_of([source.array for source in sources]), compiled.program.name
    jitted = compiled.jitted(platform, compiled.donated(donate), ())
    names, unflatten = [source.name for source in sources], signature.tree.unflatten
    pick = operator.itemgetter(*picks) if len(picks) > 1 else lambda v: [v[k] for k in picks]
    taken = [picks[k] for k in compiled.donated(donate)]
    only = results[0] if signature.tree == jax.tree.structure(0) else None

    def shortcut(values: tuple[Any, ...]) -> Any:
        try:
            arrays = jitted(*pick(values))
        except (RuntimeError, ValueError):
            for each, k in zip(names, picks, strict=True):
                source_of(each, values[k])  # Names an array that was already donated.
            raise
        for k in taken:
            values[k].donated_to = name
        return unflatten([arrays[k] for k in results]) if only is None else arrays[only]

    return shortcut


def _bytes_reached(array: np.ndarray) -> tuple[int, int]:
    """From the first element's address."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return low - array.ctypes.data, high - array.ctypes.data


def on_host_memory(
    signature: Signature, sources: Sequence[Source], picks: Sequence[int]
) -> Shortcut | None:
    """For distinct NumPy arrays and torch tensors that native code takes where they lie."""
    compiled, program = signature.compiled, signature.compiled.program
    is_plain = all(type(source) is Host for source in sources)
    if not (is_plain and len(sources) == len(program.parameters) and compiled.options_for(sources)):
        return None
    strides = in_place.strides_of(program, sources)
    run = compiled.memory_run(()) and compiled.memory_run(strides)
    made = [buffer for buffer in program.outputs if buffer not in program.parameters]
    are_tensors = [is_torch(source.original) for source in sources]
    if not run or len(strides) != sum(not source.array.flags.c_contiguous for source in sources):
        return None
    slots = [leaf for leaf in signature.leaves if isinstance(leaf, Slot)]
    if made and not (any(are_tensors) and all(s.shape == s.buffer.shape for s in slots)):
        return None
    # Positions among the arguments, and then the arrays that the call makes.
    place = (*program.parameters, *made).index
    outputs, count = list(map(place, program.outputs)), len(sources)
    versioned = [k for k in signature.updated if are_tensors[k]]
    are_tensors += [True] * len(made)
    reach = [_bytes_reached(source.array) for source in sources]
    gaps = [
        (k, j, reach[j][0] - reach[k][1], reach[j][1] - reach[k][0])
        for k, j in itertools.product(signature.updated, range(count))
        if k != j
    ]
    leaves = [(place(x.buffer) if isinstance(x, Slot) else None, x) for x in signature.leaves]
    unflatten = signature.tree.unflatten
    bump = sys.modules["torch"].autograd.graph.increment_version if versioned else None

    def shortcut(values: tuple[Any, ...]) -> Any:
        arrays = [values[k] for k in picks] + [empty_tensor(b.shape, b.dtype) for b in made]
        at = [
            x.data_ptr() if t else x.ctypes.data for x, t in zip(arrays, are_tensors, strict=True)
        ]
        if 0 in at:  # A tensor whose memory was freed, or an empty one.
            return NotImplemented
        for k, j, least, most in gaps:
            if least < at[k] - at[j] < most:
                return NotImplemented
        if not run(at[:count] + [at[k] for k in outputs]):
            raise in_place.interrupted()
        for k in versioned:
            if bump and not arrays[k].is_inference():
                bump(arrays[k])
        return unflatten([leaf if k is None else arrays[k] for k, leaf in leaves])

    return shortcut
