"""Every op against NumPy: eagerly and in a kernel, on whole tiles and on tail tiles."""

import pytest

from pypto_jax._ops.declare import OPS
from tests.pypto_jax.ops.cases import CASES
from tests.pypto_jax.ops.harness import Trial, eagerly, in_one_kernel

# test_number_formats.py and test_random.py have these.
TESTED_APART = {"quant_mx", "scaled_mm", "uniform", "normal"}
BATCH = 24


def check(run, trials):
    failures = []
    for trial, results in zip(trials, run(trials), strict=True):
        try:
            trial.check(results)
        except AssertionError as error:
            failures.append(f"{trial.case} in {trial.dtype}: {error}")
    assert not failures, "\n".join(failures)


def dtypes_of(case):
    """FP32 first, where the op takes it."""
    return sorted((dtype.dtype for dtype in OPS[case.name].dtypes), key=lambda d: d != "float32")


def test_every_op_has_a_case():
    assert {case.name for case in CASES} | TESTED_APART == set(OPS)


@pytest.mark.parametrize("start", range(0, len(CASES), BATCH))
@pytest.mark.parametrize("run", [eagerly, in_one_kernel])
def test_tail_tiles(run, start):
    check(run, [Trial(case, dtypes_of(case)[0], 0, True) for case in CASES[start : start + BATCH]])


@pytest.mark.parametrize("start", range(0, len(CASES), BATCH))
def test_whole_tiles_of_another_dtype(start):
    cases = enumerate(CASES[start : start + BATCH])
    others = [(case, k, dtypes_of(case)[1:] or dtypes_of(case)) for k, case in cases]
    check(
        in_one_kernel, [Trial(case, types[k % len(types)], 1, False) for case, k, types in others]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({case.name for case in CASES}))
@pytest.mark.parametrize(("run", "is_tail"), [(eagerly, False), (in_one_kernel, True)])
def test_every_dtype(name, run, is_tail):
    cases = [case for case in CASES if case.name == name]
    check(run, [Trial(case, d, 2 + is_tail, is_tail) for case in cases for d in dtypes_of(case)])
