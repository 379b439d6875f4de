"""Tell the user's code from libraries."""

from __future__ import annotations

import sys

_LIBRARIES = frozenset({"jax", "jaxlib", "numpy", "torch", "chex", "pytest", "_pytest"})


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


def is_installed(file: str | None) -> bool:
    return file is not None and ("site-packages" in file or "dist-packages" in file)
