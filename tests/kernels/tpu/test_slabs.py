"""Arrays that XLA must repack for Mosaic reach the kernel a slab at a time."""

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.kernels.plan import plan
from pypto_jax.kernels.tpu import blocked as tpu
from pypto_jax.kernels.tpu import slabs as tpu_slabs
from tests.kernels.cases import BF16, F16, F32, Case, axpy, family, optimised, product
from tests.kernels.compilers import compile_where_installed

SLABS = "a slab at a time"


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(tpu, "FAST_ELEMENTS", 1024)
    monkeypatch.setattr(tpu_slabs, "SLAB_BYTES", 2**16)


@pytest.mark.parametrize(
    ("case", "how"),
    [
        *((case, "as uint16") for case in family(150, 384, F16)),
        (Case(axpy, [(100_001,)] * 2, F16, ((1024,),)), "as uint16"),
        (Case(axpy, [(3, 9, 20, 250), (1, 9, 1, 250)], F16, ((2, 1, 5, 7),)), "as uint16"),
        (product(700, 128, 128, 64, F16), "as uint16"),
        (family(512, 65, F32)[0], "to row-major order"),
        (family(1024, 65, BF16)[2], "to row-major order"),
    ],
    ids=str,
)
def test_values(small, case, how):
    chosen = case.check("tpu")
    assert chosen.is_pallas and f"copied {how}, {SLABS}" in str(chosen)


@pypto.jit
def first_rows(y, flags, x):
    top = pypto.view(x, [160, 384], [0, 0], valid_shape=[141, 384])
    pypto.assemble(top + 1.0, [0, 0], y)
    flags[:] = x > 0.0


def test_a_step_knows_its_place_and_what_it_skips_stays(small):
    y, x = np.random.default_rng(0).standard_normal((2, 160, 384)).astype(F16)
    chosen = plan(optimised(first_rows, y, y > 0, x), "tpu", True)
    assert SLABS in str(chosen)
    got, flags = jax.jit(chosen.run)(y, y > 0, x)
    np.testing.assert_array_equal(got, np.concatenate([x[:141] + 1, y[141:]]))
    np.testing.assert_array_equal(flags, x > 0)


def test_arrays_that_need_no_repacking_get_one_launch():
    assert "copied" not in str(family(16384, 8192, F32)[0].plan("tpu"))


def test_a_kernel_in_slabs_can_be_exported():
    case = family(16384, 8192, F16)[0]
    assert SLABS in str(case.plan("tpu"))
    function = jax.jit(lambda y, x: axpy(y, x, *case.constants))
    device = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        text = jax.export.export(function, platforms=["tpu"])(*case.types).mlir_module()
    assert "tpu_custom_call" in text and "LayoutConstraint" not in text


@pytest.mark.slow
def test_a_last_slab_of_any_size_compiles(small):
    cases = [Case(axpy, [(2**16 + n,)] * 2, F16, ((1024,),)) for n in (1, 129, 513, 1024)]
    cases += [case for n in (1, 3, 9) for case in family(160 + n, 384, F16)[::2]]
    cases += [Case(axpy, [(40, 8192 + n)] * 2, F16, ((64, 128),)) for n in (1, 128)]
    assert all(SLABS in str(case.plan("tpu")) for case in cases)
    compile_where_installed("tpu", [case.optimised for case in cases])
