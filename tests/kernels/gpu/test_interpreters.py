"""What stands in for a GPU can fail, and chips are planned for by what they can do."""

import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.kernels import devices, offline
from pypto_jax.kernels.gpu.mosaic import simulated
from pypto_jax.kernels.gpu.mosaic.instructions import Addresses
from pypto_jax.kernels.grid import search
from pypto_jax.kernels.grid.grid import Grid
from pypto_jax.kernels.plan import plan
from tests.kernels.cases import F32, TRITON, needs_triton, optimised


@pypto.jit
def last_row_wins(out, x):
    for i in pypto.loop(4):
        out[:] = x[i : i + 1]


@pytest.mark.parametrize("target", ["gpu:h100", pytest.param(TRITON, marks=needs_triton)])
def test_steps_run_from_last_to_first_so_a_false_claim_of_independence_shows(monkeypatch, target):
    x = np.arange(4, dtype=F32).repeat(32).reshape(4, 32)
    program = optimised(last_row_wins.with_settings(steps=["forward"]), x[:1], x)

    def winner():
        return int(jax.jit(plan(program, target, True).run)(x[:1], x)[0][0, 0])

    def all_at_once(part, _):
        (loop,) = part.body
        yield Grid(dataclasses.replace(part, body=loop.body), (loop.index,), is_proven=True)

    assert winner() == 3
    monkeypatch.setattr(search, "grids_of_loops", all_at_once)
    assert winner() == 0


@pytest.mark.parametrize(("first", "is_fault"), [(0, False), (-4, True), (8, True), (1, True)])
def test_the_simulator_stops_at_a_stray_or_misaligned_store(first, is_fault):
    def step(isa, number, shared, memory):
        at = Addresses(memory, np.dtype(F32), 4 * isa.thread() + first, np.zeros(1), run=4)
        isa.store(at, isa.spread(F32(1), 4))

    def run():
        (got,) = simulated.call(step, 1, 128, 0, "k", [], [np.zeros(516, F32)], [])
        jax.effects_barrier()
        return got

    if is_fault:
        with pytest.raises(Exception, match="stray or misaligned"):
            run()
    else:
        assert run().tolist() == [1] * 512 + [0] * 4


@pytest.mark.parametrize(
    ("kind", "capability", "shared_kib", "cache_mib"),
    [
        ("H200", "9.0", 227, 50),
        ("L40S", "8.9", 99, 48),
        ("A40", "8.6", 99, 6),
        ("B300", "10.3", 227, 126),
    ],
)
def test_a_gpu_that_is_not_listed_goes_by_its_capability(kind, capability, shared_kib, cache_mib):
    device = SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    found = devices._described(device)
    assert (found.kind, found.fast_bytes, found.cache_bytes) == (
        kind,
        shared_kib << 10,
        cache_mib << 20,
    )
    device.core_count, device.shared_memory_per_block_optin = 77, 50_000
    found = devices._described(device)
    assert (found.cores, found.fast_bytes) == (77, 50_000)


@pytest.mark.long
@pytest.mark.skipif(not offline.is_installed("gpu:h100"), reason="no plugin")
def test_the_compiler_alone_prints_no_traceback():
    plain = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    # Only CUDA's plugin is asked for: libtpu, if it is installed, must not look for a TPU.
    program = "import pypto_jax, jax; from jax_plugins import xla_cuda13; xla_cuda13.initialize()"
    done = subprocess.run(
        [sys.executable, "-c", program], env=plain, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
