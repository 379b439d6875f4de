"""The library is there to be copied, so its tiles must be ones that the chip takes."""

import numpy as np
import pytest

from pypto_jax import library
from pypto_jax._ascend.chips import A2
from pypto_jax._ascend.fits import misfits_of
from pypto_jax.tracing.ir.program import Expect, walk
from tests.kernels import library_calls
from tests.kernels.cases import F16, F32


@pytest.mark.parametrize("dtype", [F16, F32])
def test_every_kernel_fits_at_a_models_sizes(dtype):
    calls = [*library_calls.dense(dtype, False), *library_calls.the_rest(dtype)]
    programs = [o.recorded for o in calls if o.recorded.name in library.__all__]
    assert {program.name for program in programs} == set(library.__all__)
    broken = [
        f"{program.name}: {statement.describe()[0]} ({statement.site.where})"
        for program in programs
        for statement in walk(program.body)
        if isinstance(statement, Expect) and statement.condition == 0
    ]
    assert not broken, "\n".join(dict.fromkeys(broken))
    assert not any(misfits_of(program, [], A2) for program in programs)


def test_a_cache_that_is_written_only_at_its_slots_is_no_finding():
    new, cache = np.ones((3, 2, 8), F32), np.zeros((4, 2, 4, 8), F32)
    assert library.write_cache.findings(new, np.int32([1, 9, 4]), cache) == ()
