"""Recognise a warm call in less time than jax.jit itself takes."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable
from typing import Any

import jax

from .sources import is_traced

_PLAIN = frozenset({int, bool, str, type(None)})
_CONCRETE_ARRAYS: set[type] = set()  # JAX does not export the class, so it is noted when met.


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
