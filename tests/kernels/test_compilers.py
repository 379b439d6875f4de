"""The real TPU and GPU compilers, with no device. Skipped where their plugins are missing."""

import importlib.util
import os
import re

import jax
import numpy as np
import pytest
from jax import P

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.kernels import offline
from pypto_jax.kernels.plan import plan
from tests.kernels import library_calls
from tests.kernels.cases import (
    BF16,
    F16,
    F32,
    Case,
    axpy,
    family,
    optimised,
    rotate,
    row_max,
    scan_between,
)
from tests.kernels.compilers import compile_programs, compiled, main_targets, needing
from tests.kernels.cpu.test_one_block import doubled
from tests.kernels.gpu.test_loops import marked_rows, modes
from tests.kernels.test_sweeps import noisy

slow = pytest.mark.slow
BEYOND_TRITON = {"cross_entropy", "gated_delta_rule", "grouped_matmul", "likeliest"}
BEYOND_TRITON |= {"matmul", "transpose"}  # TIK's.


def test_the_suite_and_the_worker_keep_the_plugins_offline_alike(pytestconfig):
    assert offline.PLUGIN_ENVIRONMENT["TPU_SKIP_MDS_QUERY"] == "1"
    if not pytestconfig.getoption("accelerator"):
        assert {key: os.getenv(key) for key in offline.PLUGIN_ENVIRONMENT} == (
            offline.PLUGIN_ENVIRONMENT
        )


def test_a_missing_plugin_gets_the_install_command(monkeypatch):
    x = jax.ShapeDtypeStruct((8, 128), F32)
    axpy.explain(x, x, (8, 128))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for target, extra in (("tpu:v6e", "tpu-compiler"), ("gpu:h100", "cuda-compiler")):
        with pytest.raises(pypto.KernelError, match=re.escape(f'pip install ".[{extra}]"')):
            axpy.compile_for(target, x, x, (8, 128))
    with pytest.raises(ValueError, match="tpu:v5e, tpu:v6e, gpu:h100"):
        axpy.compile_for("npu", x, x, (8, 128))


@main_targets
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


@main_targets
def test_in_place_kernels_show_their_alias_and_no_temporary(target):
    # A smaller temporary could hide in VMEM. A TPU holds the last shape transposed.
    even, ragged, turned = (16384, 8192), (10001, 12000), (12032, 10001)
    cases = [*family(*even, F16), *family(*ragged, F32), *family(*turned, BF16)[1:3]]
    cases += [
        *(family(*shape, dtype)[0] for shape in (ragged, turned) for dtype in (F32, F16)),
        *(Case(axpy, [(10**8 + 1,)] * 2, dtype, ((1024,),)) for dtype in (F32, F16)),
        Case(row_max, [(4096, 128, 1), (4096, 128, 128)], BF16),
        Case(axpy, [(70, 19, 104, 1000), (1, 19, 1, 1000)], F16, ((2, 3, 5, 7),)),
        Case(rotate, [(2**20, 128)] * 3, BF16),
    ]
    platform = target[:3]
    for case, result in zip(cases, compiled(target, [c.job(platform) for c in cases]), strict=True):
        chosen = case.plan(platform)
        assert chosen.is_pallas, chosen
        assert result.alias_bytes >= np.prod(case.shapes[0]) * np.dtype(case.dtype).itemsize
        assert result.temp_bytes == 0, case
        if platform == "gpu" and case.shapes[1] == even:
            assert chosen.backend == "Mosaic GPU"


@pytest.mark.parametrize("target", needing(*offline.TARGETS))
@pytest.mark.parametrize(
    ("dtype", "ragged"),
    [(F16, True), *(pytest.param(*rest, marks=slow) for rest in [(F32, True), (BF16, False)])],
)
def test_the_library_compiles_with_no_line_left_to_xla(target, dtype, ragged):
    programs = [*library_calls.dense(dtype, ragged), *library_calls.the_rest(dtype)]
    programs += [library_calls.tik_add(dtype, 100_003)] if dtype != BF16 else []
    plans = compile_programs(target, programs)
    left = [chosen for chosen in plans if not library_calls.is_where_it_belongs(chosen)]
    if target == "gpu:t4":
        assert all("compute capability" in str(chosen) for chosen in plans)
    elif plans[0].backend == "Triton":
        assert {chosen.name for chosen in left} <= BEYOND_TRITON
    else:
        assert not left, "\n".join(map(str, left))
    everything = {*library.__all__, *library_calls.tik.__all__}
    assert dtype != F16 or {chosen.name for chosen in plans} == everything


@main_targets
def test_stages_branches_on_the_host_and_private_scratch_compile(target):
    programs = [Case(scan_between, [(1000, 3000)] * 2).optimised]
    programs.append(optimised(modes(), np.zeros((30, 64), F32), np.zeros(4, np.int64)))
    programs.append(optimised(marked_rows(), np.zeros((21, 8), np.int32)))
    assert all(chosen.launches for chosen in compile_programs(target, programs))


@main_targets
def test_random_numbers_compile(target):
    x = np.zeros((16, 128), F32)
    programs = [optimised(noisy, x, draw) for draw in (pypto.uniform, pypto.normal)]
    assert all(chosen.as_xla for chosen in compile_programs(target, programs))


@main_targets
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
    jobs = [
        offline.Job(f, types, (len(types) - 1,))
        for f, types in library_calls.sharded_calls(mesh)[:-1]
    ]
    for result in compiled(target, jobs):
        assert result.alias_bytes and not re.search("all-gather|all-to-all", result.text)


@pytest.fixture
def ptx(monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path} --xla_dump_emitter_re=.*")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")

    def of(target, kernel, *args):
        for path in tmp_path.glob("*.ptx"):
            path.unlink()
        assert kernel.compile_for(target, *args).plan.is_pallas
        return "".join(path.read_text() for path in tmp_path.glob("*.ptx"))

    return of


@pytest.mark.parametrize("target", needing("gpu:h100", "gpu:a100", "gpu:l4", "gpu:b200"))
def test_16_bit_products_use_tensor_cores_and_copy_ahead(target, ptx):
    half, heads = jax.ShapeDtypeStruct((512, 512), F16), jax.ShapeDtypeStruct((2, 512, 64), BF16)
    for kernel, args in ((library.matmul, [half] * 3), (library.flash_attention, [heads] * 4)):
        code = ptx(target, kernel, *args)
        assert re.search(r"mma\.sync\S*f16", code)
        assert "cp.async" in code or kernel.explain(*args, platform=target).backend == "Triton"


@pytest.mark.parametrize("target", needing("gpu:h100"))
def test_the_ptx_has_wide_accesses_and_fp32_stays_fp32(target, ptx):
    single = jax.ShapeDtypeStruct((256, 256), F32)
    assert "cp.async.bulk" in ptx(target, axpy, single, single, (32, 32))
    for dtype in (F32, F16):
        ragged = jax.ShapeDtypeStruct((250, 1000), dtype)
        accesses = re.findall(r"(?:ld|st)\.global\S*", ptx(target, axpy, ragged, ragged, (32, 32)))
        assert set(accesses) == {"ld.global.v4.b32", "st.global.v4.b32"}
    product = ptx(target, library.matmul, single, single, single)
    assert "fma.rn.f32" in product and not re.search("tf32|bf16|mma", product)
    division = ptx(target, quotient, single, single)
    assert "div.rn.f32" in division and not re.search(r"div\.(full|approx)", division)


@pypto.jit
def quotient(a, b):
    return a / b


@pypto.jit
def rounded_chain(x):
    return pypto.exp(pypto.cast(x + 1.0, pypto.DT_FP32))


@pytest.mark.parametrize("target", needing("tpu:v5e", "gpu:h100"))
def test_float16_rounding_survives_xla_under_every_transformation(target):
    def eager(x):
        return pypto.cast(pypto.from_jax(x) + 1.0, pypto.DT_FP32).to_jax()

    gradient = jax.grad(lambda x: rounded_chain(x).sum())
    x = jax.ShapeDtypeStruct((8, 256), F16)
    jobs = [offline.Job(function, [x]) for function in (jax.vmap(rounded_chain), gradient, eager)]
    as_xla = plan(optimised(rounded_chain, x), target[:3], sharded=True)
    for result in compiled(target, [*jobs, offline.Job(as_xla.run, [x])]):
        # XLA drops the conversion itself, so the rounding must be an operation of its own.
        assert re.search(r"reduce-precision\(.*exponent_bits=5, mantissa_bits=10", result.text)
