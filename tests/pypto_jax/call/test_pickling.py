"""Kernels can be pickled, whatever they have compiled."""

import concurrent.futures
import multiprocessing
import pickle

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.library import tik
from pypto_jax.tracing.ir.program import walk
from tests.kernels.instruction_calls import PAIRS, one_call


def _triple(x):
    x[:] = x * 3.0


@pypto.jit
def decorated(x):
    _triple(x)


assigned = pypto.jit(lambda x: x * 3.0)
built = tik.softmax(2, 8)


class Layer:
    factor = 3.0

    @pypto.jit
    def scale(self, x):
        x[:] = x * self.factor


def again(value):
    return pickle.loads(pickle.dumps(value))


def test_a_module_level_kernel_comes_back_as_itself():
    for kernel in (decorated, assigned, built, library.softmax, Layer.scale):
        assert again(kernel) is kernel


@pytest.mark.parametrize(
    "kernel",
    [decorated, decorated.with_settings(donate=False), pypto.jit(_triple), Layer().scale],
    ids=["decorated", "settings", "unnamed", "method"],
)
def test_before_and_after_a_call(kernel):
    for _ in range(2):
        copy = again(kernel)
        assert copy._settings == kernel._settings
        for each in (copy, kernel):
            assert each(np.ones(2, np.float32)).tolist() == [3, 3]


def test_a_tik_kernel_with_no_name_is_pickled_by_value():
    pytest.importorskip("cloudpickle")
    kernel, x = tik.softmax(3, 8), np.ones((3, 8), np.float32)
    for _ in range(2):
        assert (again(kernel)(x) == 1 / 8).all() and (kernel(x) == 1 / 8).all()


@pytest.mark.slow
def test_every_tik_instruction_survives():
    pytest.importorskip("cloudpickle")

    def outline(kernel, arrays):
        program = kernel._prepare(kernel._bind(tuple(arrays), {}))[0].program
        return [(type(s), s.site, str(getattr(s, "jaxpr", ""))) for s in walk(program.body)]

    for name, dtype in dict(PAIRS).items():
        kernel, arrays = one_call(name, dtype)
        assert outline(again(kernel), arrays) == outline(kernel, arrays), name


@pytest.mark.slow
def test_a_spawned_worker_runs_kernels():
    x = np.ones((2, 8), np.float32)
    decorated(x.copy())
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert (pool.submit(decorated, x).result() == 3).all()
        assert (pool.submit(built, x).result() == 1 / 8).all()
