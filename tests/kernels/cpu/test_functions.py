"""Elementary functions are close to float64's over all of fp32, and have its special values."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pypto_jax.tracing.jaxprs import elementary
from tests.kernels.cpu.native import HOST, natively, needs_native, some_width
from tests.kernels.cpu.test_primitives import F32, SPECIAL, assert_same
from tests.support import normal

pytestmark = needs_native
REFERENCES = {
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rem": np.fmod,
}
# The most that each may be off, in units in the last place.
PLACES = {
    **dict.fromkeys(("exp", "log", "rsqrt", "cbrt", "acos"), 1.5),
    **dict.fromkeys(("sin", "cos", "expm1", "atan", "atan2", "asinh", "acosh", "atanh"), 2.5),
    **dict.fromkeys(("sinh", "cosh", "asin", "tan", "log1p"), 3),
    **{"tanh": 6, "erf": 7, "erfc": 7, "pow": 0.501, "rem": 0},
}


def arguments(name):
    everywhere = np.arange(0, 2**32, 65521, np.int64).astype(np.uint32).view(F32)
    if name not in ("atan2", "pow", "rem"):
        zeros = (np.arange(1, 4e5, 7) * np.pi / 2).astype(F32)
        beside_one = 1 + np.linspace(-1e-3, 1e-3, 3001, dtype=F32)
        parts = everywhere, SPECIAL, np.linspace(-105, 90, 30001, dtype=F32), normal(30001), zeros
        return [np.concatenate([*parts, beside_one, -beside_one, F32([1, -1])])]
    grid = np.meshgrid(
        *[np.concatenate([SPECIAL, F32([1, -1, 0.5, -0.5, 2, -2, 3, -3, 2**24])])] * 2
    )
    mixed = np.random.default_rng(0).permutation(everywhere)
    return [
        np.concatenate([everywhere, grid[0].ravel(), normal(30001) * 9, abs(normal(30001))]),
        np.concatenate([mixed, grid[1].ravel(), normal(30001)[::-1], normal(30001)[::-1] * 50]),
    ]


def assert_close(name, got, args, places):
    reference = REFERENCES.get(name) or getattr(np, name)
    with np.errstate(all="ignore"):
        exact = reference(*(x.astype(np.float64) for x in args))
        expected = exact.astype(F32)
        is_plain = np.isfinite(expected) & (exact != 0)
        errors = abs(got - exact) / np.spacing(np.minimum(abs(expected), F32(3e38)))
    assert_same(got[~is_plain], expected[~is_plain])
    assert errors[is_plain].max() <= places


@pytest.mark.parametrize("name", PLACES)
def test_native_functions(name):
    args = arguments(name)
    got = natively(getattr(lax, name), *args, processor=some_width(list(PLACES).index(name)))
    assert_close(name, got, args, PLACES[name])


@pytest.mark.long
@pytest.mark.parametrize("name", elementary.FUNCTIONS)
def test_shared_functions_need_no_fused_multiply_add(name):
    args = arguments(name)
    # In a graph of single primitives, each product is rounded.
    got = natively(elementary.FUNCTIONS[name], *args)
    assert_close(name, got, args, PLACES[name] + 1)


def test_powers_and_roots_that_fp32_holds_are_exact():
    whole = np.arange(-255, 256, dtype=F32)
    assert_same(natively(lax.cbrt, whole**3), whole)
    assert_same(natively(lax.pow, whole, np.full_like(whole, 3)), whole**3)
    assert_same(natively(lax.pow, whole**2, np.full_like(whole, 0.5)), abs(whole))


def test_a_huge_angle_does_not_change_its_neighbours():
    x = normal(1000) * 100
    mixed = np.where(np.arange(1000) % 7, x, F32(1e30))
    plain, beside = (natively(jnp.sin, angles, processor=HOST) for angles in (x, mixed))
    np.testing.assert_array_equal(plain[mixed == x], beside[mixed == x])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
def test_vectors_of_integers_divide_exactly(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    a, b = rng.integers(info.min, info.max, (2, 5000), endpoint=True)
    b = b >> rng.integers(0, info.bits, 5000)
    b[b == 0], a[:1000], a[1000:2000] = 1, info.max, info.min
    quotient, rest = natively(lambda a, b: (lax.div(a, b), lax.rem(a, b)), *np.array([a, b], dtype))
    np.testing.assert_array_equal(rest, np.fmod(a, b))
    np.testing.assert_array_equal(quotient, ((a - np.fmod(a, b)) // b).astype(dtype))
