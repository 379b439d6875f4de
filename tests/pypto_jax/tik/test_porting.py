"""The table of docs/porting.md: its names exist, and each pair of arithmetic gives one result."""

import re

import numpy as np

import pypto_jax as pypto
from pypto_jax import tik
from tests.support import ROOT

from .bench import Bench, noise

TABLE = (ROOT / "docs/porting.md").read_text("utf-8").split("## ")[3]
ROWS = [
    [re.findall(r"`(\w+)`", cell) for cell in line.split("|")[1:3]]
    for line in TABLE.splitlines()
    if line.startswith("| `")
]


def test_the_names_exist():
    assert len(ROWS) > 10
    for instructions, ops in ROWS:
        assert all(hasattr(tik.Tik, x) for x in instructions) and all(
            hasattr(pypto, x) for x in ops
        )


def test_instructions_and_their_ops_agree():
    t, (a, b) = Bench(), abs(noise(0, (2, 1, 64), "float32")) + 1
    x, y, pairs = t.put(a), t.put(b), {row[0][0]: zip(*row, strict=True) for row in ROWS}
    a, b = pypto.from_numpy(a), pypto.from_numpy(b)
    for first, sources, strides, operands in [
        ("vadd", (x, y), (1, 1, 1, 8, 8, 8), (a, b)),
        ("vadds", (x, 1.5), (1, 1, 8, 8), (a, 1.5)),
        ("vabs", (x,), (1, 1, 8, 8), (a,)),
        ("vcadd", (x,), (1, 1, 8), (a, -1)),
    ]:
        for instruction, op in pairs[first]:
            getattr(t, instruction)(64, dst := t.new("float32", 64), *sources, 1, *strides)
            expected = np.asarray(getattr(pypto, op)(*operands)).ravel()
            t.expect(dst if expected.size > 1 else first_of(t, dst), expected, rtol=1e-6)
    t.verify()


def first_of(t, tensor):
    (first := t.new(tensor.dtype, 1))[0].set_as(tensor[0])
    return first
