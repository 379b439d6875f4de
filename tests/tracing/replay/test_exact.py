"""The barriers that correct XLA's rounding and division on an accelerator."""

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.tracing.replay.exact import refine_quotient
from tests.support import temporary_bytes

F32 = np.float32


def moved(x, places):
    return (x.view(np.int32) + np.int32(places)).view(F32)


@pytest.mark.parametrize("places", [-2, -1, 0, 1, 2])
def test_a_quotient_two_places_off_comes_right(places):
    rng = np.random.default_rng(0)
    whole, b = rng.integers(1, 4000, (2, 50_000)).astype(F32)
    a = np.append(whole * b, rng.standard_normal(50_000) * 1e3).astype(F32)
    b = np.append(b, rng.standard_normal(50_000)).astype(F32)
    near = moved(a / b, places)
    # Op by op, nothing is fused.
    np.testing.assert_array_equal(refine_quotient(*map(jax.numpy.asarray, (near, a, b))), a / b)


def test_special_quotients_stay_as_they_are():
    special = np.array([0, -0.0, 1, -3, 1.2345678e-36, 3e38, np.inf, -np.inf, np.nan], F32)
    a, b = np.meshgrid(special, special[[0, 1, 2, 3, 6, 7, 8]])
    with np.errstate(all="ignore"):
        want = a / b
    got = np.asarray(jax.jit(refine_quotient)(want, a, b))
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


@pypto.jit
def ratio(a, b):
    return pypto.cast(a / b, pypto.DT_FP32)


def test_only_an_accelerator_pays_for_the_mending():
    x = jax.ShapeDtypeStruct((4, 8), np.float16)
    traced = jax.jit(jax.vmap(ratio.with_settings(cpu="xla"))).trace(x, x)
    on_cpu, on_gpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda"))
    assert "reduce_precision" in on_gpu and "reduce_precision" not in on_cpu
    assert (on_cpu.count("stablehlo.divide"), on_gpu.count("stablehlo.divide")) == (1, 2)


@pypto.jit
def chain(x):
    x[:] = pypto.log(pypto.exp(x * 3.0 + 1.0)) - 2.0


@pytest.mark.cpu_form
def test_ops_that_are_kept_apart_still_share_one_pass_over_memory():
    kernel, x = chain.with_settings(cpu="xla"), jax.ShapeDtypeStruct((256, 256), F32)
    assert temporary_bytes(kernel, x) == 0
    assert kernel(jax.numpy.array([[0.0, 40.0]])).tolist() == [[pytest.approx(-1), np.inf]]
    exported = jax.export.export(jax.jit(lambda x: kernel(x)), platforms=["rocm"])(x)
    barriers = [line for line in exported.mlir_module().splitlines() if "_barrier %" in line]
    assert barriers and not any("256x256" in line for line in barriers)


def test_a_tiny_divisor_does_not_spoil_a_right_quotient():
    a, b = np.float32([[0.5, -1e-20], [1.175494490952134e-38, -3.5264833e-38]])
    np.testing.assert_array_equal(jax.jit(refine_quotient)(a / b, a, b), a / b)
