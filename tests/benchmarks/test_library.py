"""The benchmark's path for accelerators, on CPU at small sizes. It checks its own results."""

from benchmarks.accelerator_cases import accelerator_cases
from benchmarks.library import compare, misses


def test_the_accelerator_cases_match_numpy_and_get_a_verdict(capsys):
    cases = [case for case in accelerator_cases(11, 128, 32) if "131" not in case.label]
    times = compare(cases[6:], ["jax.numpy", "copy"], 1, is_queued=True)
    assert {label.split()[0] for label in times} == {case.name.split()[0] for case in cases}
    assert capsys.readouterr().out.count("torch not run") == 3


def test_a_target_is_met_only_against_every_rival():
    axpy = next(accelerator_cases(11, 128, 32))
    assert misses(axpy, {"ours": 1.1, "copy": 1, "torch": 1.1}) == "met"
    assert misses(axpy, {"ours": 1.12, "copy": 1, "torch": 2}) == "missed copy"
