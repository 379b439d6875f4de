"""Symbolic integers against Python's own arithmetic."""

import operator
import random

import numpy as np
import pytest

from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.scalars import Value, symbol
from pypto_jax.tracing.replay.evaluate import evaluate

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (scalars.floordiv, lambda a, b: a // b if b else 0),
    (scalars.mod, lambda a, b: a % b if b else 0),
    (scalars.ceildiv, lambda a, b: -(-a // b) if b else 0),
    (scalars.minimum, min),
    (scalars.maximum, max),
    (scalars.less, lambda a, b: int(a < b)),
    (scalars.equal, lambda a, b: int(a == b)),
    (lambda a, b: scalars.select(scalars.less(a, 2), a, b), lambda a, b: a if a < 2 else b),
]


@pytest.mark.parametrize("seed", range(20))
def test_simplified_expressions_keep_their_value_and_bounds(seed):
    rng = random.Random(seed)
    variables = [Value((), np.int32, bounds) for bounds in [(0, 7), (-9, 9), (1, 40), (0, 1)]]
    for _ in range(12):
        point = {variable: rng.randint(variable.lo, variable.hi) for variable in variables}
        pool = [(symbol(v), n) for v, n in point.items()] + [(n, n) for n in (-3, 0, 1, 4, 8)]
        for _ in range(8):
            symbolic, plain = rng.choice(OPERATIONS)
            (a, x), (b, y) = rng.choices(pool, k=2)
            pool.append((symbolic(a, b), plain(x, y)))
        for index, expected in pool[-8:]:
            lo, hi = scalars.bounds(index)
            assert lo <= expected <= hi
            assert scalars.substitute(index, point) == expected
            assert evaluate(index, lambda v, point=point: np.int32(point[v])) == expected


def test_slice_lengths_and_tail_extents_are_decided():
    i = symbol(Value((), np.int32, (0, 12)))
    assert (i + 1) * 8 - i * 8 == 8
    assert scalars.proves_le(i * 8 + scalars.minimum(8, 100 - i * 8), 100)
    assert not scalars.proves_le(i * 8 + 8, 100)


def test_products_past_32_bits_do_not_wrap():
    n = Value((), np.int32)
    assert int(evaluate(symbol(n) * 7864320, lambda _: np.int32(319))) == 2508718080


def test_messages_show_the_authors_names_and_no_internal_ones():
    row, loaded = (symbol(Value((), np.int32, (0, 9), name)) for name in ("row", ""))
    assert repr(8 * row - 1) == "8*row - 1"
    assert repr(loaded + 2) == "<run-time value> + 2"
