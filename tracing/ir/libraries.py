"""Tell the user's code from libraries."""

from __future__ import annotations

import sys

_LIBRARIES = frozenset({"jax", "jaxlib", "numpy", "torch", "chex", "pytest", "_pytest"})
# Our example kernels are treated like anybody else's.
_AS_USER_CODE = ("pypto_jax.library", "pypto_jax.models", "pypto_jax._demo")


def is_library(module: str | None) -> bool:
    """Whether a module is one that never holds a user's kernel code."""
    name = module or ""
    top = name.partition(".")[0]
    if top == "pypto_jax":
        return not name.startswith(_AS_USER_CODE)
    if top in sys.stdlib_module_names:
        # A user's own `select.py` or `queue.py` is no library.
        file = getattr(sys.modules.get(name), "__file__", None)
        return file is None or file.startswith(sys.base_prefix)
    return top in _LIBRARIES


def is_installed(file: str | None) -> bool:
    return file is not None and ("site-packages" in file or "dist-packages" in file)
