"""Recognise a warm call in less time than jax.jit itself takes."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from .sources import is_traced
from .transforms import is_transformed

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


def shortcut_key(values: tuple[Any, ...], context: Hashable, names: Iterable[str]) -> Hashable:
    """A cheap key for distinct JAX arrays and plain constants; None for anything else."""
    key: list[Any] = [context, *names]
    arrays: list[int] = []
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
        elif isinstance(value, enum.Enum):
            key += (kind, value)
        elif issubclass(kind, jax.Array) and not is_traced(value):
            _CONCRETE_ARRAYS.add(kind)
            return shortcut_key(values, context, names)
        else:
            return None
    return tuple(key)
