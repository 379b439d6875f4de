from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from pypto_jax.tracing.ir.program import TEMPORARY, Buffer, Window
from pypto_jax.tracing.ir.scalars import Value
from pypto_jax.tracing.record.recorder import Recorder
from tests.tracing.verify import InvalidProgram, verify


def negation():
    recorder, buffer = Recorder(), Buffer("x", (8,), np.dtype(np.float32), TEMPORARY)
    with recorder.loop(2) as i:
        window = Window.box(buffer, [4 * i], [4])
        recorder.store(window, recorder.compute("neg", jnp.negative, recorder.load(window)))
    return recorder.finish("negation", [buffer], [buffer])


FAULTS = {
    "nothing defines": lambda load, neg, store: (neg, store),
    "defined or read before": lambda load, neg, store: (neg, load, store),
    "value is not of the window's type": lambda load, neg, store: (
        replace(store, value=np.zeros(4, np.int32)),
    ),
    "frame is not the size": lambda load, neg, store: (
        replace(load, window=replace(load.window, frame=(9,))),
    ),
    "results are not of the jaxpr's": lambda load, neg, store: (
        load,
        replace(neg, results=(Value((5,), np.float32),)),
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_named(message):
    program = negation()
    verify(program)
    (loop,) = program.body
    with pytest.raises(InvalidProgram, match=message):
        verify(replace(program, body=(replace(loop, body=FAULTS[message](*loop.body)),)))


def test_a_value_does_not_outlive_its_loop():
    program = negation()
    with pytest.raises(InvalidProgram, match="nothing defines"):
        verify(replace(program, body=(*program.body, program.body[0].body[-1])))
