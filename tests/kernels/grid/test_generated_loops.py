"""Generated loop nests give NumPy's values in each platform's form."""

import jax
import numpy as np
import pytest

from pypto_jax.kernels import forms
from pypto_jax.kernels.grid import loops
from pypto_jax.kernels.plan import plan
from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.passes.optimise import STEPS, optimise
from tests.kernels.compilers import compile_where_installed
from tests.tracing.generated import Generator, interpret


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(loops, "busy_steps", lambda _: 3)
    monkeypatch.setattr(forms, "_WIDER", 2)


class OfRunTimeLength(Generator):
    def loop(self, base, length, depth):
        if depth == 0:
            first = self.compute("first", self.recorder.load(self.window(self.arrays[1], 0)))
            length -= scalars.clamp(scalars.symbol(first), 0, 6)
        super().loop(base, length, depth)


def check(platform, seed):
    program = (OfRunTimeLength if seed % 2 else Generator)(seed).program()
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-9, 9, buffer.shape, dtype=np.int32) for buffer in program.parameters]
    optimised = optimise(program, STEPS if seed % 3 else frozenset({"forward"}))
    chosen = plan(optimised, platform, True)
    for got, want in zip(jax.jit(chosen.run)(*arrays), interpret(program, arrays), strict=True):
        np.testing.assert_array_equal(got, want, f"seed {seed}\n{chosen}")
    return optimised, chosen


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
@pytest.mark.long
def test_a_few(platform):
    plans = [check(platform, seed)[1] for seed in range(12)]
    assert sum(chosen.is_pallas for chosen in plans) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "gpu"])
@pytest.mark.parametrize("start", range(12, 412, 50))
def test_many(platform, start):
    programs = [check(platform, seed)[0] for seed in range(start, start + 50)]
    compile_where_installed(platform, programs[:15])
