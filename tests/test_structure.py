import ast
import collections
import graphlib
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parent.parent
# Each language has its own, under the name that its manual gives it.
OF_BOTH_LANGUAGES = {"Tensor"}


def test_each_class_name_has_one_meaning():
    folders = (ROOT / name for name in ("pypto_jax", "tracing", "kernels"))
    files = {path.resolve() for folder in folders for path in folder.rglob("*.py")}
    homes = collections.defaultdict(list)
    for path in files:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path.name)
    assert {name for name, found in homes.items() if len(found) > 1} == OF_BOTH_LANGUAGES


def test_no_modules_import_one_another_in_a_circle():
    """Late imports and those for type checkers count too."""
    graph = pytest.importorskip("grimp").build_graph("pypto_jax", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_importing_the_package_loads_no_back_end():
    code = "import sys, pypto_jax.tik; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert b"pypto_jax.kernels.plan" in loaded.split()
    assert not {b"llvmlite", b"jax.experimental.pallas", b"torch"} & set(loaded.split())
