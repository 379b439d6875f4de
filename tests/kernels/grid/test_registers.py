"""Narrow and wide numbers in 32-bit registers, against NumPy and Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pypto_jax.kernels.grid import arithmetic, registers
from pypto_jax.kernels.grid.wide import Wide, WideIndices
from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.scalars import Value
from pypto_jax.tracing.replay.exact import round_to_half

HALVES = np.arange(2**16, dtype=np.uint16)


def test_every_float16_survives_bit_for_bit():
    wide = jax.jit(registers.from_half_bits)(HALVES.astype(np.int32))
    np.testing.assert_array_equal(wide, HALVES.view(np.float16).astype(np.float32))
    np.testing.assert_array_equal(jax.jit(registers.to_half_bits)(wide), HALVES)


def test_rounding_at_and_around_every_tie():
    # Every fp32 whose low 12 bits are zero, and its two neighbours.
    bits = (np.arange(2**20, dtype=np.uint32) << 12)[:, None] + np.array([0, 1, 0xFFF], np.uint32)
    x = bits.view(np.float32)
    with np.errstate(all="ignore"):
        half, brain = x.astype(np.float16), x.astype(jnp.bfloat16).astype(np.float32)
    got = np.asarray(jax.jit(registers.to_half_bits)(x)).astype(np.uint16).view(np.float16)
    np.testing.assert_array_equal(got, half)
    np.testing.assert_array_equal(jax.jit(round_to_half)(x), half.astype(np.float32))
    np.testing.assert_array_equal(jax.jit(registers.round_to_bfloat16)(x), brain)


def test_functions_that_a_back_end_lacks():
    x = np.concatenate([np.linspace(-6, 6, 4801), [1e-20, np.inf, -np.inf, np.nan]]).astype("f")
    np.testing.assert_array_equal(jax.jit(lambda x: arithmetic.round_half(x, True))(x), np.round(x))
    x = np.append(x, np.finfo("f").max)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(jax.jit(arithmetic.sqrt)(x), np.sqrt(x), 3e-7)


class Python:
    minimum, maximum = min, max
    less, equal = int.__lt__, int.__eq__


@pytest.mark.parametrize(
    "formula",
    [
        lambda s, a, b: a * b - 2**40 * a + 7,
        lambda s, a, b: (a * 1000 + b) // 4096 + b % 2**33,
        lambda s, a, b: (a - b) // 48_000 + (b + 5) % 7,
        lambda s, a, b: s.minimum(a * 3, b) + s.maximum(a, b - 1),
        lambda s, a, b: s.less(a, b) + 2 * s.equal(a, b),
    ],
)
def test_64_bit_indices(formula):
    a, b = Value((), np.int32), Value((), np.int64, (-(2**62), 2**62))
    index = formula(scalars, scalars.symbol(a), scalars.symbol(b))
    edges = [0, 1, -1, 2**31 - 1, -(2**31), 123_456_789]
    pairs = [(x, y) for x in edges for y in (*edges, 2**32, 2**32 - 1, -(2**45) - 3, 2**61 + 5)]
    xs, ys = np.array(pairs, np.int64).T

    def evaluated(x, high, low):
        return WideIndices({a: x, b: Wide(high, low)}.__getitem__).wide(index)

    wide = jax.jit(jax.vmap(evaluated))(*(v.astype(np.int32) for v in (xs, ys >> 32, ys)))
    got = (np.int64(wide.high) << 32 | np.asarray(wide.low).view(np.uint32)).view(np.uint64)
    assert got.tolist() == [formula(Python, *pair) % 2**64 for pair in pairs]
