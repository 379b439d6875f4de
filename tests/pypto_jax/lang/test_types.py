"""What editors and findings know of an author's program."""

import inspect
from typing import Annotated

import pytest

import pypto_jax as pypto
from pypto_jax import _cli
from pypto_jax._lang import methods
from pypto_jax._ops import declare
from tests.pypto_jax.lang import typed_kernels
from tests.support import counting, python


def test_the_typed_file_runs():
    assert typed_kernels.main() == [2.125] * 48


@pytest.mark.slow
def test_the_typed_file_passes_mypy():
    pytest.importorskip("mypy")
    result = python("-m", "mypy", "--strict", "--follow-imports=silent", typed_kernels.__file__)
    assert result.returncode == 0, result.stdout


def test_type_checkers_know_every_method():
    ops = {name for name, op in declare.OPS.items() if op.is_method}
    assert {name for name in vars(methods.TensorMethods) if name[0] != "_"} == ops | {"concat"}

    def parameters(function):
        each = list(inspect.signature(function).parameters.values())[1:]
        return [(x.name, x.kind, x.default is x.empty) for x in each]

    for name in ops:
        assert parameters(getattr(methods.TensorMethods, name)) == parameters(getattr(pypto, name))


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[pypto.Tensor, [pypto.DYNAMIC, 4], pypto.DT_FP16],
        Annotated[pypto.Tensor, "rows", pypto.DT_FP16, (pypto.DYNAMIC, 4)],
        Annotated[pypto.Tensor, pypto.Tensor([pypto.DYNAMIC, 4], pypto.DT_FP16)],
    ],
)
def test_annotated_means_what_pyptos_own_annotation_does(annotation):
    @pypto.jit
    def kernel(x: annotation):
        assert isinstance(x.shape[0], pypto.SymbolicScalar) and type(x.shape[1]) is int

    shape, dtype = kernel.findings(counting(2, 3))
    assert "has shape [2, 3]" in shape.summary and "annotated DT_FP16" in dtype.summary


def test_findings_name_the_authors_loop_variables():
    def columns():
        for column in pypto.loop(2):
            yield column * 1

    @pypto.jit
    def kernel(x):
        pypto.set_vec_tile_shapes(1, 8)
        for row, _ in pypto.loop_unroll(3, name="LOOP_ROWS"):
            for at in columns():
                x[row:, at:] = pypto.ones(1, 1)

    (finding,) = (finding for finding in kernel.findings(counting(2, 2)) if finding.is_error)
    assert "row = 2, column = 0" in str(finding)


def test_the_demo_cites_its_own_source(capsys):
    _cli.main(["demo"])
    assert __file__ not in capsys.readouterr().out
