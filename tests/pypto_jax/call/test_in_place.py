"""NumPy and torch arrays are used where they lie, on the first call and on warm ones."""

import threading
import tracemalloc

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import KernelError, library
from pypto_jax.kernels.cpu import generate, module

pytestmark = pytest.mark.cpu_form

VIEWS = {
    "columns": lambda x: x[:, 3:259],
    "transposed": lambda x: x[:256].T,
    "backwards": lambda x: x[::-1, 511:255:-1],
    "every other": lambda x: x[:, ::2],
    "misaligned": lambda x: x.view(np.uint8).ravel()[1 : 2**19 + 1].view(x.dtype).reshape(512, 256),
}


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_is_read_and_written_with_no_copy(view):
    base, x = np.zeros((512, 512), np.float32), view(np.zeros((512, 512), np.float32))
    x[...] = normal(512, 256)
    y, expected = view(base), base.copy()
    library.axpy(x, y, 2.0)
    tracemalloc.start()
    library.axpy(x, y, 2.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    view(expected)[...] = 4 * x
    assert base.tobytes() == expected.tobytes()
    assert peak < y.nbytes / 4
    assert "copied" not in dict(library.axpy.explain(x, y, 2.0).facts)


def test_products_and_reductions_take_strides_at_any_size():
    for rows in (40, 70):
        a, b, out = normal(rows, 90)[:, :48], normal(33, 48).T, np.zeros((33, rows), np.float32).T
        np.testing.assert_allclose(library.matmul(a, b, out), a @ b, atol=1e-4)
        weights = np.exp(a)
        got = library.softmax(a, np.zeros((rows, 96), np.float32)[:, ::2])
        np.testing.assert_allclose(got, weights / weights.sum(1, keepdims=True), rtol=1e-5)


def test_strides_that_native_code_cannot_take_are_copied_and_explained():
    @pypto.jit
    def bumped(x):
        flat = pypto.reshape(x, [12], inplace=True)
        flat[2:7] = flat[2:7] + 1.0

    base = np.zeros((4, 8), np.float32)
    for _ in range(2):
        bumped(base[:, :3])
    assert base[:, :3].ravel().tolist() == [0, 0, 2, 2, 2, 2, 2, 0, 0, 0, 0, 0]
    assert base.sum() == 10
    assert "strides" in dict(bumped.explain(base[:, :3]).facts)["copied"]


@pytest.mark.parametrize("library_name", ["numpy", "torch"])
def test_a_warm_call_still_sees_overlap_and_one_array_passed_twice(library_name):
    xp = pytest.importorskip(library_name)

    @pypto.jit
    def shifted(x, y):
        y[1:] = x[:7] + 1.0
        y[:1] = x[1:2]

    def zeros(n):
        return xp.zeros(n, dtype=xp.float32)

    for _ in range(3):
        assert shifted(zeros(8), zeros(8)).tolist() == [0] + [1] * 7
    same, whole = zeros(8), zeros(16)
    assert shifted(same, same).tolist() == [1] * 8
    with pytest.raises(KernelError, match="overlaps"):
        shifted(whole[:8], whole[7:15])
    assert not whole.any()
    assert shifted(whole[:8], whole[8:]).tolist() == [0] + [1] * 7


def test_a_warm_call_refuses_a_read_only_array():
    x, y = normal(4, 4), normal(4, 4)
    for _ in range(3):
        library.axpy(x, y)
    y.flags.writeable = False
    with pytest.raises(KernelError, match="read-only"):
        library.axpy(x, y)


def test_a_warm_call_on_torch_makes_new_results_and_tells_autograd():
    torch = pytest.importorskip("torch")

    @pypto.jit
    def both(x):
        x[:] = x + 1.0
        return x, x * 2.0, "done"

    x = torch.zeros(3)
    calls = [both(x) for _ in range(4)]
    assert all(first is x and word == "done" for first, _, word in calls)
    assert [second[0].item() for _, second, _ in calls] == [2, 4, 6, 8]
    assert x._version == 4


def test_other_threads_run_while_a_kernel_does():
    @pypto.jit
    def wait_for(flag, seen):
        for _ in pypto.loop(2**16):
            for _ in pypto.loop(pypto.max(1 - flag[0], 0) * 2**14):
                seen[:] = seen * 0.5 + 1.0

    flag, seen = np.ones(1, np.int32), np.zeros(64, np.float32)
    wait_for(flag, seen)
    flag[0], alive = 0, []

    def release():
        while not seen[0]:
            pass
        alive.append(caller.is_alive())
        flag[0] = 1

    caller = threading.Thread(target=wait_for, args=(flag, seen))
    caller.start()
    release()
    caller.join()
    assert alive == [True]


def test_a_kernel_that_is_defined_again_generates_no_code(monkeypatch):
    generated = []
    monkeypatch.setattr(module, "generate", lambda *a: generated.append(a) or generate.generate(*a))

    def forward(x, factor):
        @pypto.jit
        def scaled(x: pypto.Tensor([pypto.DYNAMIC, 4])):
            for row in pypto.loop(x.shape[0]):
                x[row:] = x[row : row + 1] * factor

        return scaled(x)

    for rows, factor, count in ((3, 2.0, 1), (3, 2.0, 1), (5, 2.0, 1), (3, -0.0, 2), (3, 0.0, 3)):
        x = normal(rows, 4)
        assert forward(x.copy(), factor).tobytes() == (x * np.float32(factor)).tobytes()
        assert len(generated) == count
