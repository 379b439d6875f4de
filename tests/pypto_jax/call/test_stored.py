"""What users saved with version 0.1.0 still opens. The files in `stored/` are never made anew."""

import io
import lzma
import pathlib
import pickle
import sys

import jax
import numpy as np
import pytest
import scipy.special

from pypto_jax import library
from tests.kernels.instruction_calls import one_call
from tests.support import normal

X = normal(3, 8)
SOFTMAX = scipy.special.softmax(X, -1)
same_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="a TIK kernel's pickle holds Python 3.11's bytecode"
)


def stored(name):
    return lzma.decompress((pathlib.Path(__file__).parent / "stored" / f"{name}.xz").read_bytes())


def unpickled(name):
    return pickle.loads(pickle.loads(stored("kernels.pickle"))[name])


def test_pypto_kernels():
    assert unpickled("named") is library.softmax
    kernel, out = unpickled("settings"), jax.numpy.zeros((3, 8))
    np.testing.assert_allclose(kernel(X, out), SOFTMAX, rtol=1e-5)
    assert not out.is_deleted() and kernel.explain(X, out, platform="cpu").path != "native loops"
    np.testing.assert_allclose(kernel.check(X, X * 0), SOFTMAX, rtol=1e-5)


def test_an_export():
    got = jax.export.deserialize(bytearray(stored("exported.jax"))).call(X, X * 0)
    np.testing.assert_allclose(got, SOFTMAX, rtol=1e-5)


@same_bytecode
def test_a_tik_kernel():
    kernel = unpickled("tik")
    for call in (kernel, kernel.check):
        np.testing.assert_allclose(call(X), SOFTMAX, rtol=1e-5)
    assert kernel.estimate(X).microseconds > 0


@same_bytecode
@pytest.mark.long
def test_every_tik_instruction():
    for pair, saved in pickle.loads(stored("instructions.pickle")).items():
        kernel, arrays = one_call(*pair.split())
        old, new = (each(*arrays) for each in (pickle.loads(saved), kernel))
        for pair_of_results in zip(*map(jax.tree.leaves, (old, new)), strict=True):
            assert len({np.asarray(x).tobytes() for x in pair_of_results}) == 1, pair


@pytest.mark.long
def test_a_torch_operator_and_a_graph():
    torch = pytest.importorskip("torch")
    import pypto_jax.torch_ops  # noqa: F401

    x = torch.tensor(X)
    np.testing.assert_allclose(unpickled("operator")(x, x * 0), SOFTMAX, rtol=1e-5)
    if torch.__version__ >= "2.13":  # It was saved by that version.
        graph = torch.export.load(io.BytesIO(stored("graph.pt2"))).module()
        np.testing.assert_allclose(graph(x), 2 * SOFTMAX, rtol=1e-5)
