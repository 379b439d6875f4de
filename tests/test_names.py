import ast
import collections
import pathlib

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
