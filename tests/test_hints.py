"""Whatever a message tells the user to write exists, and the hints made at run time work."""

import ast
import inspect
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import testing, tik
from pypto_jax._lang.hints import _INSTEAD
from pypto_jax._lang.kernel import PyptoKernel

ROOT = Path(__file__).parent.parent
SOURCES = [
    p for folder in ("pypto_jax", "tracing", "kernels") for p in (ROOT / folder).rglob("*.py")
]
TREES = [ast.parse(path.read_text()) for path in SOURCES]
NODES = [node for tree in TREES for node in ast.walk(tree)]
STRINGS = [n.value for n in NODES if isinstance(n, ast.Constant) and isinstance(n.value, str)]
# Sentences, as opposed to names of modules and keys.
TEXTS = [text for text in STRINGS if " " in text]


def named(pattern):
    return sorted({found for text in TEXTS for found in re.findall(pattern, text)})


def resolves(root, path):
    for name in path.split("."):
        if not hasattr(root, name):
            return False
        root = getattr(root, name)
    return True


@pytest.mark.parametrize("root", [pypto, tik, jax, np], ids=["pypto", "tik", "jax", "np"])
def test_dotted_names_exist(root):
    prefix = {pypto: "pypto", tik: "tik", jax: "jax", np: "np"}[root]
    paths = named(rf"(?<![\w./\"-]){prefix}\.(?!md\b)([A-Za-z]\w*(?:\.[A-Za-z]\w*)*)")
    assert paths and [path for path in paths if not resolves(root, path)] == []


def test_constants_pages_and_extras_exist():
    assert [x for x in named(r"\bDT_[A-Z0-9_]+") if not hasattr(pypto, x)] == []
    assert [x for x in named(r"docs/[\w-]+\.md") if not (ROOT / x).exists()] == []
    extras = re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert set(named(r'pip install "\.\[(\w+)')) <= set(extras)


def hints():
    """The text of the second argument of each error."""
    for node in NODES:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            name = node.func.id
            at = 2 if name in ("require", "require_type") else 1
            if re.search("Error$|^MissingName$|^require(_type)?$", name) and len(node.args) > at:
                parts = (n for n in ast.walk(node.args[at]) if isinstance(n, ast.Constant))
                yield " ".join(n.value for n in parts if isinstance(n.value, str))


def test_methods_and_keywords_in_hints_exist():
    owners = pypto, pypto.experimental, pypto.Tensor, pypto.SymbolicScalar, PyptoKernel, tik
    members = {name: getattr(x, name, None) for x in (*owners, tik.Tik, testing) for name in dir(x)}
    members |= {name: getattr(tik.Scalar, name) for name in dir(tik.Scalar)}
    functions = [x for x in members.values() if inspect.isfunction(x)] + [tik.Tik.Tensor]
    keywords = {name for x in functions for name in inspect.signature(x).parameters}
    torchs = {"no_grad", "to_dense", "resolve_neg", "mark_static"}
    others = {"get_context", "multiprocessing_context", "runtime_options", "bias_tensor", "d_out"}
    references = Path(pypto.__file__).with_name("_standins").glob("torch_npu/_operators/*.py")
    nodes = (node for path in references for node in ast.walk(ast.parse(path.read_text())))
    keywords |= {node.arg for node in nodes if isinstance(node, ast.arg)}  # Without torch.
    known = {*members, *keywords, *torchs, *others, "pypto_jax", "if_scopes"}
    words = {word for hint in hints() for word in re.findall(r"\b[a-z]+(?:_[a-z0-9]+)+\b", hint)}
    assert len(words) > 40 and sorted(words - known) == []


@pytest.mark.parametrize("name", [*_INSTEAD, "tanh", "bogus"])
def test_the_hint_for_a_missing_method_runs(name):
    tensor = pypto.from_numpy(x := np.float32([[1, 2, 6]]))
    with pytest.raises(AttributeError) as caught:
        getattr(tensor, name)
    fix, scope = caught.value.fix, {"dim": 1, "shape": [2, 3], "dtype": pypto.DT_FP16}
    if name not in _INSTEAD:
        assert ("pypto.tanh" if name == "tanh" else "docs/pypto-reference.md") in fix
        return
    result = eval(fix.split("`")[1], {"pypto": pypto, "tensor": tensor, **scope})
    assert isinstance(result, pypto.Tensor)
    if name in ("mean", "max", "min"):
        assert np.asarray(result) == getattr(x, name)()


def test_numpy_functions_name_the_op_to_use():
    x = np.ones(4, np.float32)
    for function, fix in ((np.exp, "pypto.exp"), (np.isnan, "pypto.isnan")):
        with pytest.raises(pypto.KernelError, match=rf"no data while(.|\n)*{fix}"):
            pypto.jit(lambda x, f: f(x))(x, function)
    assert pypto.jit(lambda x: np.float32(3) - x)(x).tolist() == [2] * 4
    assert np.exp(pypto.zeros(2)).tolist() == [1, 1]


def casts(x, steps):
    pypto.set_vec_tile_shapes(32)
    for step in steps:
        x = pypto.cast(x, step)
    return x


@pytest.mark.parametrize(
    ("source", "target"), [("INT8", "FP32"), ("FP16", "BF16"), ("INT32", "BF16"), ("FP32", "INT8")]
)
def test_the_casts_advised_for_an_illegal_one_are_legal(source, target):
    source, target = (pypto.DataType[f"DT_{name}"] for name in (source, target))
    kernel, x = pypto.jit(casts), np.arange(-16, 16).astype(source.dtype)
    (finding,) = kernel.findings(x, (target,))
    steps = tuple(getattr(pypto, name) for name in re.findall(r"DT_\w+", finding.fix))
    assert not kernel.findings(x, steps)
    np.testing.assert_array_equal(kernel(x, steps), x.astype(np.float32).astype(target.dtype))
