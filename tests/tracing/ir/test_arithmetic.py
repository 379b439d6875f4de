"""The eight operations of an Index, in each kind of integer, against Python's."""

import itertools

import jax
import numpy as np
import pytest

from pypto_jax.tracing.analysis.integers import Evaluator
from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.program import Buffer, Window
from pypto_jax.tracing.record.recorder import Recorder
from pypto_jax.tracing.replay.replay import replay
from tests.kernels.cpu.native import needs_native, runner
from tests.tracing.generated import GLOBAL

PAIRS = np.int32(list(itertools.product([-(2**31), -7, -6, -1, 0, 1, 3, 7, 2**31 - 1], repeat=2)))
FORMULAS = [
    (lambda a, b: a * b, lambda a, b: a * b),
    (scalars.floordiv, lambda a, b: a // b if b else 0),
    (scalars.mod, lambda a, b: a % b if b else 0),
    (lambda a, b: a // 3 + b % 6 % 4, lambda a, b: a // 3 + b % 6 % 4),
    (scalars.minimum, min),
    (scalars.maximum, max),
    (scalars.equal, lambda a, b: a == b),
    (lambda a, b: scalars.select(scalars.less(a, 1), a, b), lambda a, b: a if a < 1 else b),
]


def in_python(program):
    def call(pairs):
        numbers, (loop,) = Evaluator({program.parameters[0]: pairs}), program.body
        for k in range(loop.count):
            numbers.begin_pass(loop.index, k)
            for statement in loop.body:
                numbers.run(statement)
        return [numbers._array(program.outputs[0]).reshape(program.outputs[0].shape)]

    return call


@pytest.mark.parametrize(
    "form", [in_python, lambda p: jax.jit(replay(p)), pytest.param(runner, marks=needs_native)]
)
def test_operations_floor_and_never_trap(form):
    pairs = Buffer("pairs", PAIRS.shape, PAIRS.dtype, GLOBAL)
    out = Buffer("out", (len(PAIRS), len(FORMULAS)), np.dtype(np.int64), GLOBAL)
    recorder = Recorder()
    with recorder.loop(len(PAIRS)) as i:
        a, b = (
            recorder.as_index(recorder.load(Window(pairs, pairs.shape, (i, k), ()))) for k in (0, 1)
        )
        for k, (symbolic, _) in enumerate(FORMULAS):
            recorder.store(Window(out, out.shape, (i, k), ()), symbolic(a, b))
    with jax.enable_x64(True):
        (found,) = form(recorder.finish("formulas", [pairs], [out]))(PAIRS)
    assert found.tolist() == [[plain(*pair) for _, plain in FORMULAS] for pair in PAIRS.tolist()]
