"""The one-block form costs nothing over the plain replay, and says when it cannot be Pallas."""

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.kernels import forms
from pypto_jax.kernels.cpu import choice
from pypto_jax.kernels.processor import Processor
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
@pytest.mark.parametrize(
    ("rows", "dtype", "feature", "is_xla"),
    [
        (512, "float32", "avx2", True),
        (512, "bfloat16", "avx512bf16", True),
        (512, "bfloat16", "avx2", False),
        (1, "float32", "avx2", True),
        (8, "float32", "avx2", False),
    ],
)
def test_large_products_go_to_xlas_library(rows, dtype, feature, is_xla, monkeypatch):
    processor = Processor.of("x86_64-linux", "some", frozenset({feature}))
    monkeypatch.setattr(choice, "this_processor", lambda: processor)
    a, b = (jax.ShapeDtypeStruct((n, 512), jax.numpy.dtype(dtype)) for n in (rows, 512))
    fixed = library.matmul.with_settings(steps=["forward", "split", "collapse"])
    assert ("large product" in str(fixed.explain(a, b, a, platform="cpu"))) == is_xla
