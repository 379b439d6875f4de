"""Generated Programs give NumPy's values with each optimisation step on and off."""

import jax
import numpy as np
import pytest

from pypto_jax.tracing.passes.optimise import STEPS, optimise
from pypto_jax.tracing.replay.replay import replay
from tests.tracing.generated import Generator, interpret
from tests.tracing.listing import listing

SELECTIONS = [frozenset(), *(STEPS - {step} for step in sorted(STEPS))]


def assert_matches_interpreter(seed, steps):
    program = Generator(seed).program()
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-9, 9, buffer.shape, dtype=np.int32) for buffer in program.parameters]
    optimised = optimise(program, steps).program
    results = jax.jit(replay(optimised))(*arrays)
    for got, expected in zip(results, interpret(program, arrays), strict=True):
        np.testing.assert_array_equal(
            got, expected, f"{listing(program)}\n->\n{listing(optimised)}"
        )


@pytest.mark.parametrize("seed", range(80))
def test_all_steps(seed):
    assert_matches_interpreter(seed, STEPS)


@pytest.mark.parametrize("seed", range(30))
def test_with_steps_off(seed):
    assert_matches_interpreter(seed, SELECTIONS[seed % len(SELECTIONS)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(80, 1500))
def test_sweep(seed):
    assert_matches_interpreter(seed, SELECTIONS[seed // 4 % 5] if seed % 4 == 0 else STEPS)


def test_generated_programs_reach_every_outcome():
    notes = [note.text for seed in range(80) for note in optimise(Generator(seed).program()).notes]
    for outcome in ("collapsed", "at a time", "runs in order"):
        assert sum(outcome in text for text in notes) >= 10
