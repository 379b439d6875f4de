"""The benchmark of single ops, at small sizes. It checks its own results."""

import dataclasses

import pytest

from pypto_jax._ops.declare import OPS
from pypto_jax.tik._instructions.declare import INSTRUCTIONS

torch = pytest.importorskip("torch")

from benchmarks import ops, ops_tik  # noqa: E402


def test_every_op_has_a_rival_in_torch():
    assert {row.name for row in ops.ROWS if not row.is_tik} == set(OPS)


def test_every_family_of_instructions_has_a_rival_in_torch():
    timed = {INSTRUCTIONS[row.name].group for row in ops.ROWS if row.is_tik}
    assert timed == {each.group for each in INSTRUCTIONS.values()} - set(ops_tik.UNTIMED)


def test_a_wrong_result_stops_the_benchmark():
    with pytest.raises(SystemExit, match="differs from torch on abs float32"):
        ops.measure(dataclasses.replace(ops.ROWS[0], theirs=torch.neg), "small", ["torch"], 1)


def test_the_worst_rows_come_first_and_targets_are_judged(capsys):
    times = {"quick": 0.1, "slow": 1.2}
    rows = [ops.Result(label, "large", 1, {"torch": time}) for label, time in times.items()]
    ops.report({"large": rows}, ["torch"], None)
    text = capsys.readouterr().out
    assert text.index("slow") < text.index("quick")
    assert "| 1 of 2 | missed |" in text and "| 2.89× | met |" in text


@pytest.mark.slow
@pytest.mark.parametrize("row", ops.ROWS, ids=lambda row: row.label)
def test_each_row_agrees_with_torch(row):
    assert set(ops.measure(row, "small", ops.ARRAYS, 1).ours) == set(ops.ARRAYS)
