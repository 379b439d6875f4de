"""Provide, on request, the module names that unchanged PyPTO and TIK programs import."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..tracing.errors import warn

_PACKAGE = __name__.partition(".")[0]
_TOOLKIT = ("pypto", "tbe", "te", "topi")
# These are useful without Ascend hardware, so an installed one always wins.
_UNLESS_INSTALLED = ("tvm", "mindspore")


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, roots: list[str]) -> None:
        self._roots = roots

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, dot, rest = fullname.partition(".")
        if root not in self._roots:
            return None
        if root == "pypto":
            own = _PACKAGE + dot + rest
            source: Any = own if own in sys.modules or importlib.util.find_spec(own) else None
        else:
            from .toolkit import MODULES

            source = MODULES.get(fullname)
        if source is None:
            return None
        return ModuleSpec(fullname, self, loader_state=source, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        source = module.__spec__.loader_state
        if isinstance(source, str):
            # The import system hands out whatever it then finds in sys.modules.
            sys.modules[module.__name__] = importlib.import_module(source)
        else:
            from .toolkit import fill

            fill(module, source)


def alias_imports() -> None:
    if any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        return
    imported = [root for root in _TOOLKIT if root in sys.modules]
    if imported:
        warn(f"{', '.join(imported)} is imported already, and stays. Call alias_imports() first.")
    roots = [root for root in _TOOLKIT if root not in imported]
    roots += [
        r for r in _UNLESS_INSTALLED if r not in sys.modules and not importlib.util.find_spec(r)
    ]
    sys.meta_path.insert(0, _Aliases(roots))
