"""The geometry of windows and the bounds of indices, against listing all their values."""

import itertools
import random

import pytest

from pypto_jax.tracing.analysis.extremes import Extremes
from pypto_jax.tracing.analysis.overlap import are_apart, hull, is_box
from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.scalars import symbol
from pypto_jax.tracing.ir.windows import lanes_are_distinct, strides_nest, with_rows
from tests.tracing.analysis.loops import Loop, counter, elements, number, places


def windows(count):
    """Pairs on one frame, with the values of their loop's index."""
    for seed in range(count):
        made = Loop(seed)
        a, b = (made.window([], []) for _ in range(2))
        if a.frame == b.frame and not a.indices + b.indices:
            yield a, b, [{made.index: i} for i in range(made.loop.count)]


def test_boxes_that_are_apart_share_no_lane():
    apart = 0
    for a, b, iterations in windows(1500):
        apart += (is_apart := are_apart(hull(a), hull(b)))
        for values in iterations:
            own, box = list(places(a, values)), hull(a)
            ends = zip(box.offsets, box.valid, strict=True)
            sides = [range(number(at, values), number(at + n, values)) for at, n in ends]
            inside = list(itertools.product(*sides))
            assert own == inside if is_box(a) else set(own) <= set(inside), a
            assert not (is_apart and set(own) & set(places(b, values))), (a, b)
    assert apart > 100


@pytest.mark.parametrize("even_if_dense", [False, True])
def test_a_window_in_rows_has_the_same_elements(even_if_dense):
    changed = 0
    for window, _, iterations in windows(1000):
        in_rows = with_rows(window, even_if_dense)
        changed += in_rows != window
        for values in iterations:
            own = elements(window, values)
            assert elements(in_rows, values) == own, window
            assert not lanes_are_distinct(window) or len(own) == len(set(own)), window
    assert changed > 20


def test_strides_that_nest_give_distinct_addresses():
    options = list(itertools.product((1, 2, 3), (-3, 0, 1, 2, 4, 6)))
    for axes in itertools.combinations_with_replacement(options, 3):
        steps = ([k * stride for k in range(size)] for size, stride in axes)
        addresses = list(map(sum, itertools.product(*steps)))
        is_distinct = len(set(addresses)) == len(addresses)
        is_dense = is_distinct and max(addresses) - min(addresses) < len(addresses)
        assert is_dense <= strides_nest(axes) <= is_distinct, axes


def expression(rng, leaves, depth):
    if not depth:
        return rng.choice(leaves) * rng.choice([1, 1, 2, -1, 4]) + rng.choice([0, 0, 2, -3])
    a, b = (expression(rng, leaves, rng.randrange(depth)) for _ in range(2))
    choice = scalars.select(scalars.less(a, 2), a, b)
    by_constant = [a // rng.choice([2, 3, -2]), a % rng.choice([2, 6])]
    extremes = [scalars.minimum(a, b), scalars.maximum(a, b)]
    return rng.choice(
        [a + b, a - b, a * b, scalars.floordiv(a, b), choice, *by_constant, *extremes]
    )


def test_an_index_stays_within_its_extremes_and_keeps_its_alignment():
    outer, inner = counter(4), counter(4)
    extremes = Extremes({inner}, {inner: symbol(outer) + 1})
    for seed in range(600):
        index = expression(random.Random(seed), [symbol(outer), symbol(inner)], 3)
        ends, unit = (extremes.least(index), extremes.greatest(index)), scalars.alignment(index)
        for i in range(4):
            least, greatest = (number(end, {outer: i}) for end in ends)
            for value in (number(index, {outer: i, inner: j}) for j in range(i + 1)):
                assert least <= value <= min(greatest, scalars.upper_bound(index)), seed
                assert value % unit == 0 if unit else value == 0, seed
