"""A TIK kernel's scopes as the TPU's memory spaces."""

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from pypto_jax import tik
from pypto_jax.kernels.plan import plan
from pypto_jax.library.tik import add
from pypto_jax.tracing.jaxprs.compat import equations
from tests.kernels.cases import optimised, pallas_calls

LENGTH = jax.ShapeDtypeStruct((), np.int32)


def test_the_tpu_jaxpr_has_hbm_vmem_and_smem_refs_and_explain_lists_them():
    x = jax.ShapeDtypeStruct((8192,), np.float32)
    chosen = add("float32", 1024).explain(x, x, LENGTH, out=x, platform="tpu")
    (call,) = pallas_calls(chosen.run, x, x, LENGTH, x)
    kernel = call.params["jaxpr"]
    assert {"hbm", "vmem", "smem"} <= {str(ref.aval.memory_space) for ref in kernel.invars}
    assert "dma_start" in {eqn.primitive.name for eqn in equations(kernel)}
    spaces = {(p.buffer.name, p.buffer.scope.name, p.space) for p in chosen.buffers}
    assert {("x", "gm", "HBM"), ("x_ub", "ubuf", "VMEM"), ("length", "gm", "SMEM")} <= spaces
    assert all(space in str(chosen) for space in ("HBM", "VMEM", "SMEM")) and chosen.is_pallas


@pytest.mark.parametrize(
    ("platform", "dtype", "mode"),
    [
        ("tpu", "float16", True),
        ("gpu", "float16", True),
        pytest.param("tpu", "float32", pltpu.InterpretParams(), marks=pytest.mark.slow),
    ],
)
def test_add_with_a_run_time_length(platform, dtype, mode):
    x, y, z = np.random.default_rng(0).standard_normal((3, 5000)).astype(dtype)
    chosen = plan(optimised(add(dtype, 384), x, y, LENGTH, out=z), platform, mode)
    run = jax.jit(chosen.run)
    assert platform == "gpu" or chosen.is_pallas
    for length in (4992, 1200, 16, 0, -5):
        want = np.where(np.arange(5000) < length, x + y, z)
        np.testing.assert_array_equal(run(x, y, np.int32(length), z)[0], want)


def test_copies_at_any_run_time_offset_with_64_bit_scalars():
    t = tik.Tik()
    x, y = (t.Tensor("int16", (5000,), tik.scope_gm, name) for name in "xy")
    source, target = (t.InputScalar("int64", name=name) for name in ("source", "target"))
    held = t.Tensor("int16", (320,), tik.scope_ubuf, "held")
    t.data_move(held, x[source], 0, 1, 20, 0, 0)
    held[131].set_as(held[300])
    t.data_move(y[target], held, 0, 1, 20, 0, 0)
    kernel = t.BuildCCE("move", inputs=[x], outputs=[y], flowtable=[source, target])
    data, offset = np.arange(5000, dtype=np.int16), jax.ShapeDtypeStruct((), np.int64)
    chosen = plan(
        optimised(kernel, data, offset, offset, out=-data), "tpu", pltpu.InterpretParams()
    )
    assert chosen.is_pallas and ("held", "VMEM") in {
        (p.buffer.name, p.space) for p in chosen.buffers
    }
    run = jax.jit(chosen.run)
    for start, to in [(0, 0), (1, 2047), (1920, 127), (4680, 4680)]:
        want = -data
        want[to : to + 320] = data[start : start + 320]
        want[to + 131] = data[start + 300]
        with jax.enable_x64(True):
            np.testing.assert_array_equal(run(data, np.int64(start), np.int64(to), -data)[0], want)


@pytest.mark.parametrize(
    ("dtype", "size", "copy"), [("float16", 8192, "as uint16"), ("float32", 8200, "to rows of 128")]
)
def test_explain_says_what_xla_copies(dtype, size, copy):
    x = jax.ShapeDtypeStruct((size,), dtype)
    chosen = add(dtype, 1024).explain(x, x, LENGTH, out=x, platform="tpu")
    assert str(chosen).count(f"HBM (copied {copy}, whole)") == 3
