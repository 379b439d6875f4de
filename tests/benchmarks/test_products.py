"""The products' benchmark checks its own results."""

import numpy as np
import pytest

from benchmarks import targets
from tests.kernels.cpu.native import needs_native

pytestmark = [needs_native, pytest.mark.cpu_form, pytest.mark.long]


def test_a_row_is_checked_and_timed_against_its_limits():
    pytest.importorskip("torch")
    from benchmarks import limits, products

    cores = limits.Cores(2)
    call, operations = cores.multiplying(np.dtype(np.int8))
    label = "project_and_add, int8 weights, 16 tokens"
    row = next(row for row in products.rows() if row.label == label)
    times = products.measure(row, cores, operations / products.seconds(call), rounds=1)
    assert times["limit"] == max(times["reading"], times["peak"]) > 0
    assert (targets.FUSED_BLOCK.excess(times) <= 1) == (row.target.verdict(times) == "met")
    work = row.make()
    with pytest.raises(SystemExit, match="is off by"):
        products.measure(
            row._replace(make=lambda: work._replace(expected=-work.expected)), cores, 1, 1
        )
