"""Split a call's arguments into arrays, and a cache key made of everything else's contents."""

from __future__ import annotations

import copy
import enum
import functools
import inspect
import re
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from .._call.sources import is_array
from ..tracing.ir.errors import KernelValueError
from ..tracing.ir.libraries import is_library
from .snapshot import attributes_of
from .tensor import Tensor

MAX_ARGUMENT_DEPTH = 32

# Makes the argument again, with each array replaced by the next item.
Rebuild = Callable[[Iterator[Any]], Any]

_BY_VALUE = (int, str, bytes, type(None), enum.Enum, range, np.dtype)


class Flattener:
    def __init__(self) -> None:
        self.arrays: list[tuple[str, Any]] = []
        # What the key has by identity alone, so that guards must watch its contents.
        self.opaque: list[tuple[str, Any]] = []
        self.classes: set[type] = set()
        self._open: list[int] = []

    def flatten(self, value: Any, path: str) -> tuple[Any, Rebuild | None]:
        """A key for the value's contents, and how to rebuild it if it holds arrays."""
        kind = type(value)
        if isinstance(value, Tensor) or is_array(value):
            self.arrays.append((path, value))
            return Tensor, next
        if isinstance(value, float | complex | np.generic):
            return (kind, repr(value)), None  # Tells -0.0 from 0.0, and lets NaN equal itself.
        if isinstance(value, _BY_VALUE):
            return (kind, value), None
        if id(value) in self._open:
            return ("cycle", self._open.index(id(value))), None
        if len(self._open) == MAX_ARGUMENT_DEPTH:
            raise KernelValueError(
                f"`{path.partition('.')[0].partition('[')[0]}` nests more than "
                f"{MAX_ARGUMENT_DEPTH} levels deep.",
                "Pass the values that the kernel needs, in a flatter object.",
            )
        self._open.append(id(value))
        try:
            return self._container(value, path)
        finally:
            self._open.pop()

    def _container(self, value: Any, path: str) -> tuple[Any, Rebuild | None]:
        kind = type(value)
        if isinstance(value, list | tuple | dict):
            items = dict(value) if isinstance(value, dict) else dict(enumerate(value))
            parts = {k: self.flatten(item, f"{path}[{k!r}]") for k, item in items.items()}
            self.classes.add(kind)
            attributes = self._constants(getattr(value, "__dict__", {}))
            return self._assembled(value, parts, attributes, _with_items)
        if isinstance(value, set | frozenset):
            return (kind, frozenset(map(self._constants, value))), None
        if isinstance(value, types.MethodType):
            self.opaque.append(("", value.__func__))
            return (value.__func__, self._constants(value.__self__)), None
        if isinstance(value, functools.partial):
            return (kind, self._constants((value.func, value.args, value.keywords))), None
        is_named = isinstance(value, type | types.ModuleType | types.FunctionType)
        is_foreign = is_library(kind.__module__)
        if is_named or (is_foreign and isinstance(value, Hashable) and not _is_ours(kind)):
            self.opaque.append((re.split(r"\W", path)[0], value))
            return (kind, value), None
        fields = attributes_of(value)
        if not fields and is_foreign:
            return object(), None  # Its contents cannot be seen, so it never matches.
        self.classes.add(kind)
        parts = {name: self.flatten(item, f"{path}.{name}") for name, item in fields.items()}
        return self._assembled(value, parts, (), _with_attributes)

    def _assembled(
        self, value: Any, parts: dict[Any, Any], extra: Hashable, remake: Callable[..., Any]
    ) -> tuple[Any, Rebuild | None]:
        key = (type(value), tuple((name, part[0]) for name, part in parts.items()), extra)
        inner = {name: part[1] for name, part in parts.items() if part[1] is not None}
        if not inner:
            return key, None
        return key, lambda items: remake(value, {name: make(items) for name, make in inner.items()})

    def _constants(self, value: Any) -> Hashable:
        """A key for a value that cannot be rebuilt, so its arrays count as constants."""
        if isinstance(value, dict) and not value:
            return ()
        start = len(self.arrays)
        key, _ = self.flatten(value, "")
        held, self.arrays[start:] = self.arrays[start:], []
        self.opaque += (("", array) for _, array in held)
        return (key, *(id(array) for _, array in held))


def is_constant(default: object) -> bool:
    """Whether a parameter's default value can never change."""
    if isinstance(default, tuple | frozenset):
        return all(map(is_constant, default))
    return default is inspect.Parameter.empty or isinstance(
        default, (*_BY_VALUE, float, np.generic)
    )


def _is_ours(kind: type) -> bool:
    return kind.__name__ in ("Element", "SymbolicScalar")


def _with_items(value: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        items = [changes.get(k, item) for k, item in enumerate(value)]
        return getattr(type(value), "_make", type(value))(items)
    value = copy.copy(value)
    for key, item in changes.items():
        value[key] = item
    return value


def _with_attributes(value: Any, changes: dict[str, Any]) -> Any:
    value = copy.copy(value)
    for name, item in changes.items():
        object.__setattr__(value, name, item)  # Frozen dataclasses too.
    return value
