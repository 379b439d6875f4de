"""`pypto-jax selftest`, and the setting that its message gives."""

import os
import time

import jax
import numpy as np
import pytest

from pypto_jax import library
from pypto_jax._cli import main
from pypto_jax._selftest import selftest, trials
from pypto_jax.library import tik


def test_every_kernel_of_the_library_has_a_trial():
    assert {*library.__all__, *(f"tik_{name}" for name in tik.__all__)} <= set(trials.TRIALS)


@pytest.mark.long
def test_all_match_numpy(capsys):
    assert main(["selftest"]) == 0
    assert capsys.readouterr().out.count("| ok ") == len(trials.TRIALS)


def wrong(n):
    return trials.axpy(n)._replace(formula=lambda _, x, y: y + 1.02 * x)


def hangs(n):
    time.sleep(600)


def crashes(n):
    os._exit(1)


def raises(n):
    raise RuntimeError("an illegal address")


@pytest.mark.long
def test_no_failure_ends_it(capsys):
    some = {make.__name__: make for make in (wrong, hangs, crashes, raises, trials.axpy)}
    assert selftest(some, patience=8) == 1
    printed = capsys.readouterr().out
    results = [line.split("|")[2].strip() for line in printed.splitlines() if line[:2] == "| "]
    assert results == ["result", "wrong", "hung", "crashed", "error", "ok"]
    assert printed.count("with_settings(pallas=False") == 4 and "illegal address" in printed


def test_the_setting_leaves_a_kernel_to_xla():
    x, plain = np.ones((8, 256), np.float32), library.softmax.with_settings(pallas=False, cpu="xla")
    for platform in ("cpu", "gpu", "tpu"):
        assert plain.explain(x, x, platform=platform).path == "plain XLA"
    assert library.softmax.explain(x, x, platform="gpu").is_pallas
    function = jax.jit(lambda x: plain(x, x))
    assert "mosaic" not in function.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    np.testing.assert_array_equal(function(x), x / 256)
