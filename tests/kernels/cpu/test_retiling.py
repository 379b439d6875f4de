"""Tile loops that are rearranged to stream give NumPy's values, and touch nothing else."""

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.kernels.cpu.retiling import retiled
from pypto_jax.library._tiles import Free01
from pypto_jax.tracing.ir.program import For, accesses, walk
from tests.kernels.cases import optimised
from tests.kernels.cpu.native import HOST, fenced, needs_native

pytestmark = [needs_native, pytest.mark.cpu_form]
ROWS, WIDTH = TILE = [8, 128]


def integers(*shape):
    return np.random.default_rng(shape).integers(-4, 4, shape).astype(np.float32)


def rearranged(kernel, *args):
    program = optimised(kernel, *args).looped
    return retiled(program.body, frozenset(program.outputs), HOST)


@pypto.jit
def scaled(x: Free01, scale: Free01, bias: Free01, y: Free01):
    pypto.set_vec_tile_shapes(*TILE)
    for row in pypto.loop(0, x.shape[0], ROWS):
        factor = pypto.view(scale, [ROWS, 1], [row, 0]) + 1.0
        for column in pypto.loop(0, x.shape[1], WIDTH):
            tile = pypto.view(x, TILE, [row, column]) * factor + pypto.view(y, TILE, [row, column])
            pypto.assemble(tile + pypto.view(bias, [1, WIDTH], [0, column]), [row, column], y)


@pypto.jit
def from_above(y: Free01):
    """Each tile adds the one a row higher, which overlaps it."""
    pypto.set_vec_tile_shapes(*TILE)
    for column in pypto.loop(0, y.shape[1], WIDTH):
        total = pypto.view(y, TILE, [0, column]) + pypto.view(y, TILE, [1, column])
        pypto.assemble(total, [1, column], y)


@pytest.mark.parametrize("at_end", [False, True])
def test_rows_columns_and_an_update_in_place(at_end):
    for m, n in ((19, 300), (8, 256), (2, 5), (9, 129), (40, 100), (3, 1000)):
        x, scale, bias, y = integers(m, n), integers(m, 1), integers(1, n), integers(m, n)[::-1]
        got = scaled(*(fenced(array, at_end) for array in (x, scale, bias, y)))
        np.testing.assert_array_equal(got, x * (scale + 1) + y + bias)
        up = fenced(y, at_end)
        got = library.swiglu(fenced(x, at_end), up, fenced(0 * x, at_end))
        np.testing.assert_allclose(got, x / (1 + np.exp(-x)) * y, 1e-5)


def test_only_independent_rows_go_one_at_a_time():
    x = integers(19, 300)
    body = rearranged(scaled, x, integers(19, 1), integers(1, 300), x.copy())
    assert {s.window.shape for s in accesses(body) if s.window.buffer.name == "y"} == {(1, WIDTH)}
    expected = x.copy()
    expected[1:9] += x[:8]
    np.testing.assert_array_equal(from_above(x), expected)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_few_rows_times_a_large_matrix_are_one_product(rows):
    a, b, bias = integers(rows, 530), integers(530, 700), integers(700)
    out = np.zeros((rows, 700), np.float32)
    body = rearranged(library.matmul, a, b, out)
    assert not any(isinstance(s, For) and isinstance(s.count, int) for s in walk(body))
    got = library.matmul(fenced(a, True), fenced(b, True), fenced(out, True), bias)
    np.testing.assert_array_equal(got, a @ b + bias)
