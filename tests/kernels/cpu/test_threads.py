"""How many threads a call uses, and that no result depends on it."""

import dataclasses
import importlib.util
import os
import sys

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.kernels import processor
from pypto_jax.kernels.cpu.generate import generate
from pypto_jax.library import tik
from pypto_jax.library._tiles import Free0
from tests.kernels.cases import optimised
from tests.kernels.cpu.native import HOST, needs_native
from tests.support import normal, python

pytestmark = [needs_native, pytest.mark.cpu_form]


@pypto.jit
def column_sums(x: Free0, total):
    pypto.set_vec_tile_shapes(8, 512)
    for row in pypto.loop(x.shape[0]):
        pypto.atomic_add(pypto.view(x, [1, x.shape[1]], [row, 0]), [0, 0], total)


def test_sums_across_a_free_number_of_iterations_are_shared():
    x = np.random.default_rng(0).integers(-9, 9, (5000, 512)).astype(np.float32)
    assert "shared among threads" in str(column_sums.explain(x, x[:1].copy()))
    for rows in (5000, 2, 129, 4097):
        got = column_sums(x[:rows], np.ones((1, 512), np.float32))
        np.testing.assert_array_equal(got[0], x[:rows].sum(0) + 1)


def test_the_code_is_the_same_for_any_number_of_threads():
    x = normal(3, 2**18)
    for kernel, *args in ((column_sums, x, x[:1].copy()), (library.softmax, x, x.copy())):
        program = optimised(kernel, *args).looped
        hosts = (dataclasses.replace(HOST, threads=n) for n in (1, 2, 64))
        assert len({generate(program, host).text for host in hosts}) == 1


def results():
    import jax

    x, tall, weights = normal(3000, 512), normal(2**21 + 3), normal(1100, 1300)
    yield tik.reduce_sum(tall.size)(tall)
    for array in (np.array, jax.numpy.array):
        yield column_sums(array(x), array(normal(1, 512)))
    for rows in (1, 300):
        yield library.matmul(normal(rows, 1100), weights, normal(rows, 1300))

    def loss(x, gamma):
        return (library.rms_norm(x, gamma, x * 0) * normal(3000, 512, seed=1)).sum()

    yield from jax.grad(loss, (0, 1))(x, normal(512))


DIGESTS = """
import hashlib, threading, numpy
from tests.kernels.cpu.test_threads import results
print(*(hashlib.sha256(numpy.asarray(x).tobytes()).hexdigest() for x in results()))
print(1 + sum(thread.name == "pypto_jax" for thread in threading.enumerate()))
"""


@pytest.mark.long
def test_omp_num_threads_sizes_the_pool_and_changes_no_bit():
    digests = set()
    for count in "1238":
        done = python("-c", DIGESTS, OMP_NUM_THREADS=count, PJRT_NPROC=count)
        assert done.returncode == 0, done.stderr
        digest, pool = done.stdout.splitlines()
        assert pool == count
        digests.add(digest)
    assert len(digests) == 1


TORCH = """
import threading, time, torch
from pypto_jax import library

def helpers_seconds():
    helpers = (thread for thread in threading.enumerate() if thread.name == "pypto_jax")
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in helpers)

x, out = torch.ones(2048, 2048), torch.ones(2048, 2048)
for count in (1, 3, 1, 2):
    torch.set_num_threads(count)
    before = -1
    while before != (before := helpers_seconds()):  # On a busy machine they spin for long.
        time.sleep(0.3)
    for _ in range(100):
        library.softmax(x, out)
    print(helpers_seconds() > before)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads each thread's clock")
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_the_pool_follows_torch_between_calls():
    done = python("-c", TORCH, OMP_NUM_THREADS="3")
    assert done.stdout.split() == ["False", "True", "False", "True"], done.stderr


V1 = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/a", V1 | {"cpu/cpu.cfs_quota_us": "50000"}, 1),
        ("2:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 16),
        ("0::/", {}, 16),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert processor.usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("text", "count"), [("3", 3), (" 4,2", 4), ("", 0), ("-1", 0), ("x", 0)])
def test_omp_num_threads_is_read_as_openmp_reads_it(monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert processor.omp_threads() == count
