"""Kernels in source files as people really save them."""

import functools
import importlib.util
import linecache

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pypto_jax as pypto

PROGRAM = '''\
import pypto_jax as pypto

class 工具:
    def __选择(self, 序号):
        """说明:
多行字符串。"""
        if 序号 > 1:  # 运行时分支
            return 7
        return 序号

    def 取值(self, 序号):
        return self.__选择(序号)

@pypto.jit
def kernel(输出):
    for 序号 in pypto.loop(4):
        输出[序号] = 工具().取值(序号)
'''
SAVED = {
    "plain": PROGRAM.encode(),
    "byte-order mark": PROGRAM.encode("utf-8-sig"),
    "coding line": f"# -*- coding: gbk -*-\n{PROGRAM}".encode("gbk"),
    "crlf": PROGRAM.replace("\n", "\r\n").encode(),
    "tabs": PROGRAM.replace("    ", "\t").encode(),
    "form feed, no last newline": f"\f\n{PROGRAM}".rstrip().encode(),
    "postponed annotations": f"from __future__ import annotations\n{PROGRAM}".encode(),
}


def load(path, data):
    path.write_bytes(data)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def zeros():
    return np.zeros(4, np.int32)


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_every_way_of_saving_gives_the_same_result(tmp_path, data):
    assert_array_equal(load(tmp_path / "算子.py", data).kernel(zeros()), [0, 1, 7, 7])


def test_a_file_edited_after_import_is_not_trusted(tmp_path):
    module = load(tmp_path / "edited.py", PROGRAM.encode())
    (tmp_path / "edited.py").write_text(PROGRAM.replace("return 7", "return 88"), "utf-8")
    with pytest.raises(pypto.KernelError, match="unchanged since import"):
        module.kernel(zeros())


def test_code_without_source_runs_unless_it_branches():
    namespace = {}
    exec(PROGRAM + "@pypto.jit\ndef plain(x):\n for i in pypto.loop(4): x[i] = i", namespace)
    assert_array_equal(namespace["plain"](zeros()), [0, 1, 2, 3])
    with pytest.raises(pypto.KernelError, match="not exec or the plain REPL"):
        namespace["kernel"](zeros())


def test_a_cell_that_is_run_again_takes_effect():
    for number in (7, 9):
        name, text = f"<cell {number}>", PROGRAM.replace("7", str(number))
        linecache.cache[name] = (len(text), None, text.splitlines(True), name)
        exec(compile(text, name, "exec"), namespace := {})
        assert_array_equal(namespace["kernel"](zeros()), [0, 1, number, number])


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Base:
    def limit(self):
        return 1


class Layer(Base):
    def __init__(self, value):
        self.value = value

    def __call__(self, i):
        return self.value if i > super().limit() else 0

    @logged
    @pypto.jit
    @pypto.options(pass_options={"sg_set_scope": 1})
    @logged
    def stacked(self, out):
        for i in pypto.loop(4):
            if i != 3:
                out[i] = functools.partial(self, i)()

    @pypto.jit
    def method(self, out):
        self.stacked(out)


def test_methods_stacked_decorators_and_kernels_inside_kernels():
    layer = Layer(5)
    assert_array_equal(layer.stacked(zeros()), [0, 0, 5, 0])
    layer.value = 6
    assert_array_equal(layer.method(zeros()), [0, 0, 6, 0])
    assert_array_equal(layer.method.eager(zeros()), [0, 0, 6, 0])


def test_ordinary_python_means_the_same_after_the_rewrite():
    def helper(items, *, limit=3):
        global seen_globally
        found = []
        for item in items:
            if item is None or (size := len(item)) > limit:
                continue
            try:
                if not item:
                    break
                found.append(size and item[0])
            finally:
                seen_globally = item
        else:
            return "no break"
        squares = (n * n for n in range(4) if n and n != 2)
        match found:
            case [first, *_] if 0 < first < 5:
                return found, list(squares), max([], default=None), min("b", "a", key=str)
        return None

    kernel = pypto.jit(lambda x, items: helper(items))
    for items in ([[1], None, [1, 2, 3, 4], [2, 3], []], [[1]], [[9], []]):
        assert kernel(zeros(), items) == helper(items)


def test_a_long_elif_chain(tmp_path):
    arms = "".join(f"  elif i == {k}: out[i] = {k * k}\n" for k in range(1, 25))
    text = f"import pypto_jax as p\ndef f(out):\n for i in p.loop(25):\n  if i < 0: pass\n{arms}"
    function = load(tmp_path / "chain.py", text.encode()).f
    assert_array_equal(pypto.jit(function)(np.zeros(25, np.int32)), np.arange(25) ** 2)
