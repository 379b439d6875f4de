"""Where another process can find a kernel, a class or a function again: "module:name"."""

from __future__ import annotations

import enum
import functools
import sys
import traceback
from typing import Any


def found_at(import_path: str) -> Any:
    """What is there, or None. It imports nothing."""
    module, _, path = import_path.partition(":")
    start = sys.modules.get(module) if path else None
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), start)


def running_module() -> str:
    """The innermost module whose top level is running, which may be about to name a kernel."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    tops = (frame.f_globals for frame in frames if frame.f_code.co_name == "<module>")
    return next(tops, {}).get("__name__", "")


def import_path_of(value: Any) -> str | None:
    if isinstance(value, enum.Enum):
        path = import_path_of(type(value))
        return path and f"{path}.{value.name}"
    module, name = (getattr(value, key, None) for key in ("__module__", "__qualname__"))
    if found_at(path := f"{module}:{name}") is value:
        return path
    # A kernel that was assigned to a name, and not defined under it.
    module = getattr(value, "_made_in", "")
    members = vars(sys.modules[module]).copy() if module in sys.modules else {}
    return next((f"{module}:{name}" for name, x in members.items() if x is value), None)
