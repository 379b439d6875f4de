"""A thread's flush-to-zero mode changes no recording."""

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import tik

torch = pytest.importorskip("torch")


def in_pypto():
    return pypto.jit(lambda x: x + pypto.full([8], 1e-41, pypto.DT_FP32) + np.float32(2e-41))


def in_tik():
    t = tik.Tik()
    x, y = (t.Tensor("float32", (8,), tik.scope_gm, name) for name in "xy")
    a = t.Tensor("float32", (8,), tik.scope_ubuf, "a")
    t.data_move(a, x, 0, 1, 1, 0, 0)
    t.vec_adds(8, a, a, 1e-41, 1, 8, 8)
    t.vec_adds(8, a, a, t.Scalar("float32", init_value=2e-41), 1, 8, 8)
    t.data_move(y, a, 0, 1, 1, 0, 0)
    return t.BuildCCE("tiny", [x], [y])


@pytest.mark.cpu_form
@pytest.mark.parametrize("build", [in_pypto, in_tik])
def test_subnormal_constants_survive(build):
    x, expected = np.zeros(8, np.float32), np.float32(1e-41) + np.float32(2e-41)
    if not torch.set_flush_denormal(True):
        pytest.skip("This CPU has no such mode.")
    try:
        kernel = build()
        first = kernel(x)
        assert np.float32(1e-30) * np.float32(1e-10) == 0  # The thread has its mode back.
    finally:
        torch.set_flush_denormal(False)
    assert np.asarray(first).tolist() == np.asarray(kernel(x)).tolist() == [expected] * 8
