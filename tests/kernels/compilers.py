"""Giving kernels to the real compilers."""

import pytest

from pypto_jax.kernels import offline
from pypto_jax.kernels.plan import plan


def needing(*targets):
    """The targets as test parameters, each skipped without its plugin."""
    return [
        pytest.param(t, marks=pytest.mark.skipif(not offline.is_installed(t), reason="no plugin"))
        for t in targets
    ]


MAIN_TARGETS = "tpu:v5e", "tpu:v6e", "gpu:h100"
main_targets = pytest.mark.parametrize("target", needing(*MAIN_TARGETS))


def compiled(target, jobs):
    results = offline.compile_all(target, jobs)
    assert not [result.error[:1500] for result in results if result.error]
    return results


def compile_programs(target, programs):
    """Compile optimised Programs, and return their plans."""
    plans = [plan(program, target) for program in programs]
    jobs = [offline.job_of(o.recorded, chosen) for o, chosen in zip(programs, plans, strict=True)]
    results = zip(plans, offline.compile_all(target, jobs), strict=True)
    errors = [f"{chosen}\n{str(result)[:1500]}" for chosen, result in results if result.error]
    assert not errors, "\n\n".join(errors)
    return plans


def compile_where_installed(platform, programs):
    for target in MAIN_TARGETS:
        if target.startswith(platform) and offline.is_installed(target):
            compile_programs(target, programs)
