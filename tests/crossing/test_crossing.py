"""Every way of asking a kernel gives one answer.

The choices are the rows of a covering array, in which every two that can go together do. Each row
is tried with fixed sizes and with free ones. A kernel joins by an entry in `kernels.KERNELS`, a
kind of array in `ways.ARRAYS`, and a feature by a function under `@way`.
"""

import itertools
import random

import pytest
from allpairspy import AllPairs

from tests.crossing.generators import RULES
from tests.crossing.kernels import KERNELS, RESULTS
from tests.crossing.ways import ARRAYS, WAYS, Trial, estimate, plain

pytestmark = [pytest.mark.cpu_form, pytest.mark.filterwarnings("ignore::pypto_jax.KernelWarning")]

FACTORS = [list(WAYS), list(KERNELS), list(ARRAYS), list(RESULTS)]


def is_possible(row):
    """Whether a row, or the start of one, can be asked."""
    way, kernel, arrays, results = (*row, None, None, None)[:4]
    return (
        (kernel is None or WAYS[way].applies(KERNELS[kernel]))
        and (arrays is None or arrays.split()[0] in WAYS[way].arrays)
        and (results is None or results in KERNELS[kernel].results)
    )


def pairs_in(rows):
    return {pair for row in rows for pair in itertools.combinations(row, 2)}


def covering_rows():
    """AllPairs is greedy, and under constraints stops short. The pairs that it missed follow."""
    rows = [tuple(row) for row in AllPairs(FACTORS, filter_func=is_possible)]
    possible = list(filter(is_possible, itertools.product(*FACTORS)))
    random.Random(0).shuffle(possible)
    covered = pairs_in(rows)
    for least in (3, 2, 1):
        for row in possible:
            if len(new := pairs_in([row]) - covered) >= least:
                rows.append(row)
                covered |= new
    return rows


def marked(rows):
    """One row of each way that needs no torch is quick."""
    quick = {
        row[0]: row for row in random.Random(1).sample(rows, len(rows)) if "torch" not in row[2]
    }
    for seed, row in enumerate(rows):
        marks = [] if row in quick.values() else [pytest.mark.long]
        yield pytest.param(seed, *row, marks=marks, id="-".join(row).replace(" ", "_"))


@pytest.mark.parametrize("seed, way, kernel, arrays, results", list(marked(covering_rows())))
def test_one_answer(seed, way, kernel, arrays, results):
    for is_free in (True, False):
        WAYS[way].check(Trial(kernel, results, arrays, is_free, seed))


def seeds(quick, long, total):
    marks = [[]] * quick + [[pytest.mark.long]] * (long - quick) + [[pytest.mark.slow]] * total
    return [pytest.param(1000 + k, marks=marks[k]) for k in range(total)]


@pytest.mark.parametrize("seed", seeds(30, 2 * len(RULES), 2000))
def test_python_on_a_free_size_gives_what_it_does_on_an_int(seed):
    plain(Trial("on_sizes", "one written", "numpy", True, seed))


@pytest.mark.parametrize("seed", seeds(3, 30, 200))
def test_a_free_size_changes_no_estimate(seed):
    estimate(Trial("on_tiles", RESULTS[seed % 4], "numpy", True, seed))


@pytest.mark.parametrize("seed", seeds(4, 24, 200))
def test_tik_computes_with_a_free_scalar_as_python_does(seed):
    plain(Trial("tik_rows", "one written", "numpy", True, seed))
