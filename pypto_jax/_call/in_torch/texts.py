"""A call as text, since an operator takes only tensors, numbers and strings.

The text is JSON. It names a kernel and never holds code, so a saved graph finds a module-level
kernel again in any process that has imported its module.
"""

from __future__ import annotations

import enum
import functools
import json
import types
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch

from ...tracing.ir.errors import KernelError
from ...tracing.ir.libraries import is_library
from ..import_paths import found_at, import_path_of

# A tensor, a plain constant, or a tuple that starts with the kind of thing that it stands for.
Form = Any

_MAX_DEPTH = 32
_PLAIN = (bool, int, float, str, type(None))
_CONSTANTS = (enum.Enum, type, types.FunctionType, types.ModuleType, range)

_by_name: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_names: dict[int, str] = {}
_paths_taken: set[str] = set()
_kept: dict[str, Any] = {}


def name_of(value: Any) -> str:
    return f"{_name_of(value)}"  # torch.compile would try to guard on the string itself.


@torch.compiler.assume_constant_result
def _name_of(value: Any) -> str:
    if (name := _names.get(id(value))) is not None:
        return name
    name = import_path_of(value)
    if name is None or name in _paths_taken:  # As when a notebook's cell is run again.
        label = getattr(value, "__name__", None) or getattr(value, "name", type(value).__name__)
        name = f"{label}#{uuid.uuid4().hex[:12]}"
    else:
        _paths_taken.add(name)
    try:
        _by_name[name] = value
        weakref.finalize(value, _names.pop, id(value), None)
    except TypeError:
        _kept[name] = value
    _names[id(value)] = name
    return name


def named(name: str) -> Any:
    value = _by_name.get(name, _kept.get(name))
    if value is None and (value := found_at(name)) is None:
        module, has_path, _ = name.partition(":")
        raise KernelError(
            f"This graph uses `{name}`, which this process does not have.",
            f"Import {module} first." if has_path else "Define it at the top level of a module.",
        )
    return value


def names_in(form: Form) -> list[str]:
    if not isinstance(form, list):
        return []
    own = form[1:2] if form[0] in ("named", "record", "object") else []
    return own + [name for part in form[1:] for name in names_in(part)]


@functools.lru_cache(1024)
def tensor_count(arguments: str) -> int:
    def positions(form: Form) -> set[int]:
        if not isinstance(form, list):
            return set()
        return {form[1]} if form[0] == "tensor" else set().union(*map(positions, form[1:]))

    return len(positions(json.loads(arguments)))


def keep(names: Sequence[str]) -> None:
    """For a graph, which may outlive everything else that refers to these."""
    _kept.update({name: named(name) for name in names})


def taken_apart(value: Any, opaque: list[Any], depth: int = 0) -> Form:
    """`torch.compile` reads this, and so comes to guard on every constant in a call.

    `opaque` gets whatever may hold arrays that torch cannot follow.
    """
    kind = type(value)
    if kind in _PLAIN or isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat)):
        return value
    if isinstance(value, _CONSTANTS):
        return ("named", name_of(value))
    if kind is jax.ShapeDtypeStruct:
        return ("zeros", name_of(value.dtype.type), *value.shape)
    if isinstance(value, np.generic):
        return ("scalar", name_of(kind), value.item())
    head: tuple[str, ...] = ()
    if kind in (tuple, list, torch.Size):
        head, parts = ("list" if kind is list else "tuple",), value
    elif kind is dict:
        head, parts = ("dict",), [x for pair in value.items() for x in pair]
    elif isinstance(value, tuple) and hasattr(kind, "_fields"):
        head, parts = ("record", name_of(kind)), value
    elif kind is types.SimpleNamespace or (_is_plain_class(kind) and not callable(value)):
        head, parts = ("object", name_of(kind)), [x for p in value.__dict__.items() for x in p]
    if head and depth < _MAX_DEPTH:
        return (*head, *[taken_apart(part, opaque, depth + 1) for part in parts])
    opaque.append(value)
    return ("opaque", len(opaque) - 1)


@torch.compiler.assume_constant_result
def _is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its `__dict__`."""
    own = [base for base in kind.__mro__ if base is not object]
    modules = {base.__module__ for base in own} - {"abc", "typing"}
    has_slots = any(vars(base).get("__slots__") for base in own)
    return bool(own) and not (has_slots or any(map(is_library, modules)))


def without_operands(
    form: Form, opaque: Sequence[str], tensors: list[torch.Tensor], numbers: list[Any]
) -> Form:
    """The form as JSON holds it. Its tensors and symbolic integers go to the two lists."""
    if isinstance(form, torch.Tensor):
        # One tensor given twice stays one buffer.
        if not any(form is known for known in tensors):
            tensors.append(form)
        return ["tensor", next(k for k, known in enumerate(tensors) if form is known)]
    if isinstance(form, torch.SymInt):
        numbers.append(form)
        return ["number", len(numbers) - 1]
    if isinstance(form, torch.SymFloat):
        return float(form)
    if not isinstance(form, tuple | list):
        return form
    if form[0] == "opaque":
        return ["named", opaque[form[1]]]
    return [without_operands(part, opaque, tensors, numbers) for part in form]


def put_together(form: Form, arrays: Sequence[Any], numbers: Sequence[int]) -> Any:
    if not isinstance(form, list):
        return form
    kind, *parts = (put_together(part, arrays, numbers) for part in form)
    match kind:
        case "tensor":
            return arrays[parts[0]]
        case "number":
            return numbers[parts[0]]
        case "list":
            return parts
        case "tuple":
            return tuple(parts)
        case "dict":
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case "named":
            return named(parts[0])
        case "zeros":
            return jax.ShapeDtypeStruct(parts[1:], named(parts[0]))
        case "scalar":
            return np.dtype(named(parts[0])).type(parts[1])
        case "record":
            return named(parts[0])._make(parts[1:])
    cls = named(parts[0])
    value = cls.__new__(cls)
    vars(value).update(zip(parts[1::2], parts[2::2], strict=True))
    return value
