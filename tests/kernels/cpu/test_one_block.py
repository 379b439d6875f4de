"""The one-block form costs nothing over the plain replay, and says when it cannot be Pallas."""

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.kernels import forms
from pypto_jax.tracing.jaxprs.compat import equations
from pypto_jax.tracing.replay.replay import replay
from tests.kernels.cases import F16, F32, Case, axpy, pallas_calls, running_sum, softmax

FULL = (512, 512)


@pytest.mark.parametrize(
    "case",
    [
        Case(axpy, [FULL, FULL], F16, ((32, 32),)),
        Case(softmax, [FULL, FULL]),
        Case(running_sum, [FULL], F32, (2,)),
    ],
    ids=str,
)
@pytest.mark.cpu_form
def test_one_aliased_block_with_no_more_temporaries_than_the_replay(case):
    chosen = case.check("cpu", cpu="xla")
    (call,) = pallas_calls(chosen.run, *case.types)
    assert call.params["grid_mapping"].grid == () and chosen.is_pallas
    assert tuple(call.params["input_output_aliases"]) == ((0, 0),)
    ours, plain = (
        jax.jit(run, donate_argnums=0).lower(*case.types).compile().memory_analysis()
        for run in (chosen.run, replay(case.optimised.program))
    )
    assert ours.temp_size_in_bytes <= plain.temp_size_in_bytes
    assert ours.alias_size_in_bytes == 512 * 512 * np.dtype(case.dtype).itemsize


@pypto.jit
def doubled(y, prints):
    y[:] = y + y
    if prints:
        pypto.debug_print(y)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize(
    ("dtype", "prints", "reason"), [(np.int64, False, "64"), (F32, True, "calls the host")]
)
def test_plain_xla_comes_with_the_line_and_the_reason(platform, dtype, prints, reason):
    chosen = doubled.with_settings(cpu="xla").explain(np.ones(4, dtype), prints, platform=platform)
    assert chosen.path == "plain XLA" and not chosen.is_pallas
    assert reason in str(chosen) and "y[:] = y + y" in str(chosen)


@pytest.mark.cpu_form
def test_lowering_for_cpu_builds_no_accelerator_form(monkeypatch):
    built = []
    build = forms.build
    monkeypatch.setattr(forms, "build", lambda *a, **k: built.append(k) or build(*a, **k))
    traced = jax.jit(lambda y, x: axpy(y, x, (8, 3))).trace(*[np.ones((24, 128), F32)] * 2)
    assert "pallas_call" in {eqn.primitive.name for eqn in equations(traced.jaxpr.jaxpr)}
    assert "custom_call" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert not built
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert [options["target"].platform for options in built] == ["gpu"]


@pytest.mark.cpu_form
@pytest.mark.parametrize("rows", [4, pypto.DYNAMIC])
def test_only_axpy_is_left_to_xla_so_that_other_kernels_keep_subnormals(rows):
    def tiled(update):
        def kernel(x: pypto.Tensor([rows, 8])):
            for row in pypto.loop(0, x.shape[0], 2):
                tile = x[row : row + 2]
                x[row:] = update(tile)

        return pypto.jit(kernel)

    double, tiny = tiled(lambda tile: tile * 2.0), np.full((4, 8), 1e-39, F32)
    for call in (double, double, jax.jit(double)):
        assert np.asarray(call(jax.numpy.array(tiny))).tobytes() == (tiny * 2).tobytes()
    assert tiled(lambda tile: tile.axpy_(tile)).explain(jax.numpy.array(tiny)).is_pallas
