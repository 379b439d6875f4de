"""What lets threads share a loop, against every element that each iteration touches."""

import collections
import itertools

import numpy as np
import pytest

from pypto_jax.tracing.analysis.independence import Obstacle, footprints
from pypto_jax.tracing.analysis.runtime_dependence import are_disjoint, dependence_test_of
from pypto_jax.tracing.ir.program import Declare, Store
from tests.tracing.analysis.loops import SIZE, Loop, number, run


def seeded(quick, wide):
    more = pytest.param(range(quick, wide), marks=pytest.mark.long)
    return pytest.mark.parametrize("seeds", [range(quick), more])


def shared_elements(events):
    """The buffers of which one iteration writes an element that another touches."""
    users, written = collections.defaultdict(set), set()
    for statement, indices, elements in events:
        is_declared = isinstance(statement, Declare)
        buffer = statement.buffer if is_declared else statement.window.buffer
        for element in range(SIZE) if is_declared else elements:
            users[buffer, element].add(indices[0])
            if is_declared or isinstance(statement, Store):
                written.add((buffer, element))
    return {buffer for buffer, element in written if len(users[buffer, element]) > 1}


@seeded(1000, 10000)
def test_iterations_that_are_called_independent_share_no_element(seeds):
    outcomes = collections.Counter()
    for seed in seeds:
        made = Loop(seed, with_data=0.1)
        boxes = footprints(made.loop, frozenset(made.buffers))
        events = list(run((made.loop,), made.memory()))
        outcomes[isinstance(boxes, Obstacle), bool(shared_elements(events))] += 1
        if isinstance(boxes, Obstacle):
            continue
        assert all(boxes[buffer].is_summed for buffer in shared_elements(events)), seed
        for statement, (i, *_), elements in events:
            box = boxes[statement.window.buffer]
            assert not box.is_summed or statement.mode == "add", seed
            assert box.is_written or not isinstance(statement, Store), seed
            for element in elements:
                place = np.unravel_index(element, box.frame)
                for at, (start, slope, size) in zip(place, box.ranges, strict=True):
                    assert 0 <= at - start - slope * i < size, seed
    assert min(outcomes[False, False], outcomes[True, True]) > len(seeds) // 10


@seeded(200, 2000)
def test_a_loop_that_passes_its_run_time_test_shares_no_element(seeds):
    outcomes = collections.Counter()
    for seed in seeds:
        made = Loop(seed, with_data=0.8)
        test = dependence_test_of(made.loop, frozenset(made.buffers))
        for memory in (made.memory() for _ in range(3 if test else 0)):
            ranges = collections.defaultdict(list)
            for i in range(made.loop.count):
                values = {made.index: i}
                list(run(test.statements, memory, values))
                for buffer, ends in test.ranges.items():
                    ranges[buffer].append(range(*(number(end, values) for end in ends)))
            pairs = (pair for own in ranges.values() for pair in itertools.combinations(own, 2))
            passes = not any(set(a) & set(b) for a, b in pairs)
            is_shared = bool(shared_elements(run((made.loop,), memory)))
            assert not (passes and is_shared), seed
            outcomes[passes, is_shared] += 1
    assert min(outcomes[True, False], outcomes[False, True]) > len(seeds) // 20


def test_sorting_both_ends_finds_every_pair_of_ranges_that_meet():
    ranges = [(0, 0), *itertools.combinations(range(5), 2)]
    cases = np.array(list(itertools.product(ranges, repeat=3)))
    found = np.vectorize(are_disjoint, signature="(n),(n)->()")(cases[::7, :, 0], cases[::7, :, 1])
    for case, is_disjoint in zip(cases[::7], found, strict=True):
        covered = [at for first, stop in case for at in range(first, stop)]
        assert is_disjoint == (len(covered) == len(set(covered))), case
