"""Provide, on request, the module names that unchanged PyPTO and TIK programs import."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from ..tracing.ir.errors import warn
from .imports import when_imported

_PACKAGE = __name__.partition(".")[0]
_TOOLKIT = ("pypto", "tbe", "te", "topi")
# These are useful without Ascend hardware, so an installed one is no surprise.
_COMPANIONS = ("tvm", "mindspore", "torch_npu")
# Users have packages of these names, so ours only fill in what no other finder has.
_LAST_RESORTS = ["acl", "impl"]
_OWN_MODULES = {"pypto": _PACKAGE, "torch_npu": f"{__package__}.torch_npu"}


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, roots: list[str]) -> None:
        self._roots = roots

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        root, dot, rest = fullname.partition(".")
        if root not in self._roots:
            return None
        source: object
        if root in _OWN_MODULES:
            own = _OWN_MODULES[root] + dot + rest
            source = own if own in sys.modules or importlib.util.find_spec(own) else None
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
            if module.__name__ == "torch_npu":
                importlib.import_module("torch")  # First, since that loads the stand-in.
            # The import system hands out whatever it then finds in sys.modules.
            sys.modules[module.__name__] = importlib.import_module(source)
        else:
            from .toolkit import fill

            fill(module, source)


def _is_installed(name: str) -> bool:
    if name in sys.modules:
        return True
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None  # A mere folder of that name has none.


def _add_npu() -> None:
    from .torch_npu import _backend

    _backend.install()


def alias_imports() -> None:
    if any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        return
    roots = [root for root in _TOOLKIT + _COMPANIONS if not _is_installed(root)]
    if kept := [root for root in _TOOLKIT if root not in roots]:
        warn(
            f"{', '.join(kept)} is installed or imported already, and stays. To run on pypto_jax, "
            "use an environment without it, or `import pypto_jax as pypto`."
        )
    sys.meta_path.insert(0, _Aliases(roots))
    sys.meta_path.append(_Aliases(_LAST_RESORTS))
    if "torch_npu" in roots:
        when_imported("torch", _add_npu)
