"""One machine code gives NumPy's values at every size, on arrays that lie in any way."""

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.kernels import plan
from pypto_jax.kernels.cpu.native import NativeProgram
from pypto_jax.library._tiles import Free01
from pypto_jax.tracing.passes.optimise import optimise
from pypto_jax.tracing.passes.specialise import Specialiser
from tests.kernels.cpu.native import HOST, fenced, needs_native, some_width
from tests.tracing.generated import Generator, interpret

pytestmark = needs_native

# Each gives a larger array, and how to see the wanted one in it.
LAYOUTS = (
    (lambda x: x, lambda x: x),
    (lambda x: x.T.copy(), lambda x: x.T),
    (lambda x: x[::-1].copy(), lambda x: x[::-1]),
    (lambda x: x.repeat(2, -1)[..., :-1].copy(), lambda x: x[..., ::2]),
    (lambda x: x.repeat(3, 0)[:-2].copy(), lambda x: x[::3]),
)


def assert_matches_at_every_size(seed):
    free = Generator(seed, is_free=True).program()
    native = NativeProgram(optimise(free).tiled, some_width(seed))
    rng = np.random.default_rng(seed)
    layouts = [LAYOUTS[rng.integers(len(LAYOUTS)) * (seed % 2)] for _ in free.parameters]
    for rows in (2, 5, 16, 31) + (1,) * (seed % 2 == 0):
        fixed = Specialiser({free.sizes[0]: rows}).program(free)
        arrays = [rng.integers(-9, 9, buffer.shape, np.int32) for buffer in fixed.parameters]
        pairs = list(zip(arrays, layouts, strict=True))
        bases = [fenced(spread(x), at_end=rows % 2) for x, (spread, _) in pairs]
        expected_bases = [base.copy() for base in bases]
        views = [see(base) for base, (_, see) in zip(bases, layouts, strict=True)]
        call = native.on_host(views, keeps=False, sizes=(rows,))
        assert not call.copies and call(views, np.empty)
        results = interpret(fixed, arrays)
        for base, (_, see), result in zip(expected_bases, layouts, results, strict=True):
            see(base)[...] = result
        for got, expected in zip(bases, expected_bases, strict=True):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("seed", range(24))
def test_generated_programs(seed):
    assert_matches_at_every_size(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24, 600))
def test_sweep(seed):
    assert_matches_at_every_size(seed)


def test_threads_share_a_whole_nest_of_free_lengths(monkeypatch):
    monkeypatch.setattr(plan, "this_processor", lambda: HOST)

    @pypto.jit
    def centred(x: Free01, out: Free01):
        for i in pypto.loop(x.shape[0]):
            for j in pypto.loop(x.shape[1]):
                row = pypto.view(x, [1, 1, 8], [i, j, 0])
                pypto.assemble(row - pypto.amax(row, -1, True), [i, j, 0], out)

    x = np.random.default_rng(0).standard_normal((3, 9000, 8)).astype(np.float32)
    assert [note.text for note in centred.explain(x, x.copy()).notes] == [
        "loop is shared among threads"
    ] * 2
    for part in (x, x[:1, :5].copy()):
        out = np.zeros_like(part)
        centred(part, out)
        np.testing.assert_array_equal(out, part - part.max(-1, keepdims=True))
