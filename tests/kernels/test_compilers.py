"""The real TPU and GPU compilers, with no device. Skipped where their plugins are missing."""

import importlib.util
import re

import jax
import numpy as np
import pytest
from jax import P

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax._call import offline
from pypto_jax.kernels.plan import plan
from tests.kernels import library_calls
from tests.kernels.cases import BF16, F16, F32, Case, axpy, family, rotate, scan_between
from tests.kernels.compilers import compile_programs, compiled, every_target, needing
from tests.kernels.test_cpu import doubled
from tests.platforms import OFFLINE

slow = pytest.mark.slow


def test_the_suite_and_the_worker_keep_the_plugins_offline_alike():
    assert OFFLINE == offline.PLUGIN_ENVIRONMENT and OFFLINE["TPU_SKIP_MDS_QUERY"] == "1"


def test_a_missing_plugin_gets_the_install_command(monkeypatch):
    x = jax.ShapeDtypeStruct((8, 128), F32)
    axpy.explain(x, x, (8, 128))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for target, extra in (("tpu:v6e", "tpu"), ("gpu:h100", "cuda")):
        with pytest.raises(pypto.KernelError, match=re.escape(f'pip install ".[{extra}]"')):
            axpy.compile_for(target, x, x, (8, 128))
    with pytest.raises(ValueError, match="tpu:v5e, tpu:v6e, gpu:h100"):
        axpy.compile_for("npu", x, x, (8, 128))


@every_target
def test_compile_for_reports_memory(target):
    x = jax.ShapeDtypeStruct((4096, 4096), F32)
    result = axpy.compile_for(target, x, x, (256, 512))
    assert (result.alias_bytes, result.temp_bytes) == (2**26, 0) and result.plan.is_pallas
    assert result.argument_bytes == 2**27 and f"compiles for {target}" in str(result)


@pytest.mark.parametrize("target", needing("tpu:v5e"))
def test_compile_for_passes_on_the_compilers_refusal(target):
    x = jax.ShapeDtypeStruct((2**17, 2**15), F32)  # 16 GiB each.
    with pytest.raises(pypto.KernelError, match="(?si)does not compile for tpu:v5e.*hbm"):
        library.gelu.compile_for(target, x, x)


@pytest.mark.parametrize("target", needing("tpu:v5e"))
def test_compile_for_refuses_a_kernel_that_prints(target):
    with pytest.raises(pypto.KernelError, match="Remove the printing"):
        doubled.compile_for(target, np.ones(4, F32), True)


@every_target
def test_in_place_kernels_show_their_alias_and_no_temporary(target):
    sizes = [(4096, 4096), (1000, 3000)]
    cases = [case for size in sizes for dtype in (F32, BF16, F16) for case in family(*size, dtype)]
    cases += [
        Case(axpy, [(10**7 + 1,)] * 2, F32, ((1000,),)),
        Case(axpy, [(7, 9, 104, 1000), (1, 9, 1, 1000)], F32, ((2, 3, 5, 7),)),
        Case(rotate, [(4096, 128)] * 3, BF16),
    ]
    platform = target[:3]
    for case, result in zip(cases, compiled(target, [c.job(platform) for c in cases]), strict=True):
        chosen = case.plan(platform)
        assert chosen.is_pallas, chosen
        assert result.alias_bytes >= np.prod(case.shapes[0]) * np.dtype(case.dtype).itemsize
        # XLA copies float16 to turn it into the uint16 that Mosaic takes.
        assert result.temp_bytes == 0 or (platform, case.dtype) == ("tpu", F16), case
        if platform == "gpu" and case.shapes[1] == sizes[0]:
            assert chosen.backend == "Mosaic GPU"


@every_target
@pytest.mark.parametrize(
    ("dtype", "ragged"),
    [
        *[(F32, True), (BF16, False), (F16, True)],
        *(pytest.param(*rest, marks=slow) for rest in [(F32, False), (BF16, True), (F16, False)]),
    ],
)
def test_the_main_library_kernels_are_pallas_throughout(target, dtype, ragged):
    programs = library_calls.pallas_throughout(dtype, ragged)
    if target.startswith("tpu") and dtype != BF16:
        programs.append(library_calls.tik_add(dtype, 100_003 if ragged else 2**20))
    for chosen in compile_programs(target, programs):
        assert chosen.is_pallas and len(chosen.launches) == 1, chosen


@every_target
def test_the_rest_of_the_library_compiles(target):
    programs = [*library_calls.the_rest(), library_calls.tik_add(F16, 100_003)]
    programs.append(Case(scan_between, [(1000, 3000)] * 2).optimised)
    names = {chosen.name for chosen in compile_programs(target, programs)}
    names |= {o.recorded.name for o in library_calls.pallas_throughout(BF16, False)}
    assert names >= {*library.__all__, *library_calls.tik.__all__}


@every_target
def test_sharded_programs_compile_for_four_devices_with_no_gather(target):
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    specs = P(("a", "b")), P(), P(("a", "b"))
    types = [
        jax.ShapeDtypeStruct(shape, F32, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in zip([(4096, 512), (512,), (4096, 512)], specs, strict=True)
    ]

    def normalise(*arrays):
        return library.rms_norm(*arrays)

    mapped = jax.shard_map(normalise, in_specs=specs, out_specs=specs[0])
    results = compiled(target, [offline.Job(f, types, (2,)) for f in (normalise, mapped)])
    results.append(library.rms_norm.compile_for(target, *types))
    for result in results:
        assert result.alias_bytes == 1024 * 512 * 4 and "all-gather" not in result.text
    has_kernel = [bool(re.search("tpu_custom_call|mosaic_gpu", r.text)) for r in results]
    assert has_kernel == [False, True, False]


@pypto.jit
def rounded_chain(out, x):
    out[:] = pypto.cast(pypto.cumsum(x, 0) + 1.0, pypto.DT_FP32) * 2.0


@pytest.mark.parametrize("target", needing("gpu:h100"))
def test_fp32_products_and_float16_rounding_survive_on_gpu(target):
    a = jax.ShapeDtypeStruct((256, 256), F32)
    program = library_calls.optimised(library.matmul, a, a, a)
    text = str(jax.make_jaxpr(plan(program, "gpu").run)(a, a, a))
    assert "Precision.HIGHEST" in text and "bf16" not in text
    program = library_calls.optimised(rounded_chain, a, jax.ShapeDtypeStruct(a.shape, F16))
    as_xla = plan(program, "gpu", sharded=True)
    (result,) = compiled(target, [offline.job_of(program.recorded, as_xla)])
    # XLA drops the conversion itself, so the rounding must be an operation of its own.
    assert re.search(r"reduce-precision\(.*exponent_bits=5, mantissa_bits=10", result.text)
