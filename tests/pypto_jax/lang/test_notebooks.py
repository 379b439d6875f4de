"""Errors are short, and kernels work in cells that a magic compiles."""

import traceback

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import tik
from tests.support import python


def helper(x, fault):
    if fault is KeyError:
        raise KeyError("mine")
    return x + pypto.cast(x, pypto.DT_FP16)


@pypto.jit
def faulty(x, fault):
    for _ in pypto.loop(2):
        helper(x, fault)


def frames_of(caught):
    steps = traceback.extract_tb(caught.value.__traceback__)
    return [step.name if step.filename == __file__ else None for step in steps][1:]


@pytest.mark.parametrize("fault", [pypto.KernelError, KeyError])
@pytest.mark.parametrize("method", ["__call__", "check", "eager", "explain", "estimate"])
def test_a_traceback_has_the_users_frames_alone(method, fault):
    call, x = getattr(faulty, method), np.ones(2, np.float32)
    with pytest.raises(fault) as caught:
        call(x, fault)
    assert frames_of(caught) == ["faulty", "helper"]
    jax.config.update("jax_traceback_filtering", "off")
    try:
        with pytest.raises(fault) as caught:
            call(x, fault)
    finally:
        jax.config.update("jax_traceback_filtering", "auto")
    assert frames_of(caught).count(None) > 3


def test_so_has_that_of_an_eager_op_and_of_a_tik_instruction():
    t = tik.Tik()
    for call, args in ((pypto.exp, ("text",)), (t.vec_exp, (1, None, None, 1, 8, 8))):
        with pytest.raises(pypto.KernelError) as caught:
            call(*args)
        assert frames_of(caught) == []


TIMED = """
from IPython.core.interactiveshell import InteractiveShell

InteractiveShell.instance().run_cell('''%%time
import numpy as np, pypto_jax as pypto

@pypto.jit
def evens(out):
    for i in pypto.loop(4):
        if i % 2 == 0:
            out[i] = 7

print(evens(np.zeros(4, np.int32)))
''', store_history=True)
"""


@pytest.mark.long
def test_a_kernel_may_branch_in_a_timed_cell(tmp_path):
    done = python("-c", TIMED, IPYTHONDIR=str(tmp_path))
    assert done.stdout.startswith("[7 0 7 0]"), done.stdout + done.stderr
