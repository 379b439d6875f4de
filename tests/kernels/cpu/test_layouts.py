"""Long chains of reshapes and transposes give NumPy's values, from code of a size to match."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.kernels.cpu.generate import generate
from pypto_jax.kernels.cpu.indices import flattened, unflattened
from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.shapes import dense_strides
from tests.kernels.cpu.native import HOST, natively, needs_native, program_of, some_width
from tests.support import counting
from tests.tracing.generated import layout_chain

pytestmark = needs_native


def applied(steps, xp, x):
    return functools.reduce(lambda x, step: step(xp, x), steps, x)


@pytest.mark.parametrize(
    "seed", [pytest.param(k, marks=[pytest.mark.slow] * (k >= 3)) for k in range(200)]
)
def test_generated_chains(seed):
    x = counting(*[(64, 32), (256, 512), (1024, 1024)][seed % 3], dtype=np.int32)
    steps = layout_chain(seed, x.shape, 7 + seed % 20)
    got = natively(functools.partial(applied, steps, jnp), x, processor=some_width(seed // 3))
    np.testing.assert_array_equal(got, applied(steps, np, x))


@pytest.mark.parametrize("length", [7, pytest.param(40, marks=pytest.mark.long)])
def test_the_same_shuffle_many_times(length):
    @pypto.jit
    def shuffle(x, out):
        for _ in range(length):
            pypto.set_vec_tile_shapes(8, 8, 8)
            cube = pypto.transpose(pypto.reshape(x, [32, 128, 256]), 0, 2)
            x = pypto.reshape(cube, [1024, 1024])
        out[:] = x

    expected = counting(1024, 1024)
    got = shuffle(expected, np.zeros_like(expected))
    for _ in range(length):
        expected = expected.reshape(32, 128, 256).T.reshape(1024, 1024)
    np.testing.assert_array_equal(got, expected)


def test_bounds_do_not_widen_along_a_chain():
    flat = scalars.symbol(scalars.Value((), np.int64, (0, 2**20 - 1)))
    for _ in range(9):
        flat = flattened(unflattened(flat, (256, 128, 32))[::-1], dense_strides((32, 128, 256)))
        assert scalars.bounds(flat) == (0, 2**20 - 1)


def test_code_grows_in_step_with_a_chain():
    x, cycle = counting(256, 256), layout_chain(0, (256, 256), 5)
    programs = (program_of(functools.partial(applied, cycle * n, jnp), x) for n in (2, 8))
    short, long = (generate(program, HOST).text.count("\n") for program in programs)
    assert long < 5 * short
