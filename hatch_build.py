"""Put tracing/ and kernels/ inside the package.

A wheel takes them from the real folders, so that a checkout or a source distribution without the
two symlinks builds it too. An editable install follows the symlinks, and must hold no copy.
"""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# At the top level, so that pytest does not import JAX in projects that never ask for it.
_PLUGIN = {"pypto_jax/_pytest_plugin.py": "pytest_pypto_jax.py"}


class Folders(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        folders = () if version == "editable" else ("tracing", "kernels")
        build_data["force_include"] |= _PLUGIN | {name: f"pypto_jax/{name}" for name in folders}
