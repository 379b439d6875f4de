"""The user's lists, dicts and objects, through which values can leave a branch or a loop."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from typing import Any

_LIBRARIES = frozenset({"jax", "jaxlib", "numpy", "torch", "chex", "pytest", "_pytest"})
_CONTAINER_DEPTH = 4


def is_library(module: str | None) -> bool:
    """Whether a module is one that never holds a user's kernel code."""
    name = module or ""
    top = name.partition(".")[0]
    if top == "pypto_jax":
        return not name.startswith(("pypto_jax.library", "pypto_jax.models"))
    if top in sys.stdlib_module_names:
        # A user's own `select.py` or `queue.py` is no library.
        file = getattr(sys.modules.get(name), "__file__", None)
        return file is None or file.startswith(sys.base_prefix)
    return top in _LIBRARIES


def reachable_from(frame: types.FrameType) -> list[Any]:
    """The values of a function's variables, and of the globals that it names."""
    return [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]


def containers(roots: Iterable[Any]) -> list[Any]:
    """The lists and dicts, attribute dicts too, through which an arm could leave a value."""
    found: dict[int, Any] = {}
    level = list(roots)
    for _ in range(_CONTAINER_DEPTH):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, types.SimpleNamespace) or not is_library(type(value).__module__):
                value = (
                    value if isinstance(value, list | dict) else getattr(value, "__dict__", value)
                )
            if isinstance(value, list | dict) and id(value) not in found:
                found[id(value)] = value
                inner += value.values() if isinstance(value, dict) else value
            elif isinstance(value, tuple):
                inner += value
        level = inner
    return list(found.values())


def refill(container: Any, items: Any) -> None:
    if not _same_items(container, items):
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(items)


def items_of(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _same_items(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(a[key] is b[key] for key in a)
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))
