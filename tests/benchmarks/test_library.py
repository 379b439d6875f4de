"""The benchmark at small sizes. It checks its own results."""

import dataclasses

import pytest

from benchmarks import few_rows, targets
from benchmarks.cases import accelerator_cases, cpu_cases
from benchmarks.library import compare
from pypto_jax import library


@pytest.mark.long
def test_the_accelerator_cases_match_numpy_and_get_a_verdict(capsys):
    cases = [case for case in accelerator_cases(11, 128, 32) if "131" not in case.label]
    results = compare(cases[6:], ["jax.numpy", "copy"], 1, queued=2)
    assert {r.label.split()[0] for r in results} == {case.label.split()[0] for case in cases}
    assert all("jax.numpy" in result.times for result in results)
    assert capsys.readouterr().out.count("\n| ") == len(results) + 1


def test_a_wrong_result_stops_the_benchmark():
    gelu = list(accelerator_cases(11, 128, 32))[1]
    with pytest.raises(SystemExit, match="the kernel differs from NumPy on gelu"):
        compare([dataclasses.replace(gelu, formula=lambda xp, x: x)], [], 1)


def test_every_library_kernel_has_a_row():
    names = {case.label.removeprefix("TIK ").split()[0] for case in cpu_cases()}
    assert names == {*library.__all__, *library.tik.__all__}


def test_few_rows_are_checked_and_judged():
    verdicts = few_rows.compare(lambda label: "int8" in label, 2**14, 2**15)
    assert len(verdicts) == len(few_rows.KERNELS)


@pytest.mark.parametrize(
    ("target", "rivals", "verdict"),
    [
        (targets.PRODUCT, {"jax.numpy": 1, "torch": 2}, "met"),
        (targets.PRODUCT, {"jax.numpy": 0.9, "torch": 2}, "missed"),
        (targets.PRODUCT, {"jax.numpy": 1}, "not run"),
        (targets.STREAMING, {"copy": 0.5, "torch.compile": 1.1}, "met"),
        (targets.STREAMING, {"copy": 0.5, "torch.compile": 0.9}, "missed"),
        (targets.STREAMING, {"copy": 0.5}, "not run"),
    ],
)
def test_verdicts(target, rivals, verdict):
    assert target.verdict({"ours": 1, **rivals}) == verdict
