"""Each library kernel but the sorts is Pallas throughout, and passes its own test in that form."""

import functools
import math

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax._call import functions
from pypto_jax.kernels import offline
from pypto_jax.kernels.plan import plan
from tests.kernels import library_calls
from tests.kernels.cases import BF16, F16, F32, STRICT_TPU, optimised, pallas_calls, without_races
from tests.kernels.library_calls import SORTS
from tests.platforms import has_status, require_fixed_sizes
from tests.pypto_jax.library import test_kernels as kernels
from tests.pypto_jax.library import test_serving as serving
from tests.pypto_jax.models import test_kernels as tokens
from tests.pypto_jax.tik import test_library as tik

slow = pytest.mark.slow
both_platforms = pytest.mark.parametrize("platform", ["tpu", "gpu"])
SERVING = {"paged_decode_attention", "write_cache", "prefill_attention", "grouped_matmul"}
QUICK = [
    (serving.test_write_cache, "bfloat16"),
    (tokens.test_embed_with_a_ragged_tile_and_too_few_positions,),
]
THE_REST = [
    (serving.test_grouped_matmul, "float16", True),
    (kernels.test_paged_decode_attention, "bfloat16", (11, 0, 4)),
    (serving.test_write_cache, "int8"),
    (serving.test_grouped_matmul, "float32", False),
    (serving.test_prefill_attention, "float32", True),
    (serving.test_prefill_attention, "bfloat16", False),
    (serving.test_prefill_cuts_a_sequence_to_the_tokens_that_there_are,),
    (serving.test_gated_delta_rule, "float32", 29, 8),
    (serving.test_add_rms_norm_quantise, "bfloat16"),
    (kernels.test_decoding_skips_a_sequence_with_no_page_for_its_token,),
    (kernels.test_softmax, "float16"),
    (kernels.test_rms_norm, "float32"),
    (kernels.test_layer_norm, "bfloat16"),
    (kernels.test_gelu, "float32", False),
    (kernels.test_swiglu, "float16"),
    (kernels.test_rope, "float32"),
    (kernels.test_matmul, "float16", True),
    (kernels.test_quantised_matmul, "float32"),
    (kernels.test_flash_attention, "bfloat16", True, 37),
    (tokens.test_likeliest_takes_the_first_of_equals,),
    (tokens.test_cross_entropy_of_large_logits,),
    (tokens.test_cached_attention_ignores_the_unfilled_cache_and_marks_tokens_past_it,),
    (tik.test_add_with_a_fixed_and_a_traced_length,),
    (tik.test_softmax, 5, 203, "float16"),
    (tik.test_reduce_sum, 50_003),
    (tik.test_gather, 21, "float32"),
    (tik.test_transpose_keeps_every_bit, (288, 160)),
    (tik.test_matmul,),
]


def name_of(call):
    return "-".join([call[0].__name__[5:40], *map(str, call[1:])])


@both_platforms
@pytest.mark.parametrize(
    "call",
    [*QUICK, *(pytest.param(call, marks=slow) for call in THE_REST)],
    ids=name_of,
)
def test_values(monkeypatch, platform, call):
    # The strict interpreter calls Python at each access, and TIK's operators make thousands.
    is_strict = platform == "tpu" and call[0].__module__ != tik.__name__
    with without_races():
        passes_in_form(monkeypatch, platform, call, STRICT_TPU if is_strict else True)


def passes_in_form(monkeypatch, platform, call, mode=True):
    """Run a library kernel's own test, with the platform's form in place of the CPU's."""
    plans = []

    def interpreted(program, name, **options):
        if name != "cpu" or has_status(program):
            return plan(program, name, **options | {"cpu": "xla"})
        require_fixed_sizes(program)
        plans.append(plan(program, platform, mode))
        return plans[-1]

    monkeypatch.setattr(functions, "plan", interpreted)
    for name, kernel in vars(library).items():
        if isinstance(
            kernel, pypto.Kernel
        ):  # A copy has no code from other tests, and leaves none.
            monkeypatch.setattr(library, name, kernel.with_settings())
    call[0](*call[1:])
    assert plans and all(chosen.is_pallas for chosen in plans), "\n".join(map(str, plans))


@slow
@pytest.mark.parametrize("target", ["tpu:v5e", "tpu:v6e", "gpu:h100"])
@pytest.mark.parametrize("dtype", [F16, F32, BF16])
def test_at_a_models_sizes_no_line_is_left_to_xla_and_all_lower(target, dtype):
    programs = [*library_calls.the_rest(dtype), *library_calls.dense(dtype, True)]
    for program in programs:
        chosen = plan(program, target)
        assert library_calls.is_where_it_belongs(chosen), chosen
        assert chosen.name not in SERVING or math.prod(chosen.launches[-1].grid) >= 4, chosen
        if target.startswith("tpu"):  # The GPU's forms are compiled elsewhere.
            exported = offline.export(target, offline.job_of(program.recorded, chosen))
            assert b"tpu_custom_call" in exported.mlir_module_serialized or chosen.name in SORTS


def test_a_tpu_prefetches_the_page_table_and_leaves_the_cache_in_place():
    (program,) = (o for o in library_calls.the_rest(BF16) if "paged" in o.recorded.name)
    chosen = plan(program, "tpu")
    spaces = {place.buffer.name: place.space for place in chosen.buffers}
    assert spaces["page_table"] == spaces["lengths"] == "SMEM, prefetched"
    assert spaces["k_cache"] == "HBM, by the kernel's copies"
    calls = pallas_calls(chosen.run, *offline.job_of(program.recorded, chosen).types)
    assert [call.params["grid_mapping"].num_index_operands for call in calls] == [2, 2]


@pypto.jit
def ragged_update(y, x, bounds):
    for b in pypto.loop(bounds.shape[0]):
        for row in pypto.loop(bounds[b, 0], bounds[b, 1], 5):
            valid = [pypto.min(bounds[b, 1] - row, 5), 3, 40]
            part = pypto.view(x, [5, 3, 40], [row, 0, 0], valid)
            pypto.assemble(pypto.view(y, [5, 3, 40], [row, 0, 0]) * 2.0 + part, [row, 0, 0], y)


@pytest.mark.parametrize(("platform", "mode"), [("gpu", True), ("tpu", True), ("tpu", STRICT_TPU)])
def test_runs_that_meet_or_descend_take_effect_in_order(platform, mode):
    y, x = np.random.default_rng(0).integers(-9, 9, (2, 23, 3, 40)).astype(F32)
    chosen = plan(optimised(ragged_update, y, x, np.zeros((3, 2), np.int32)), platform, mode)
    assert chosen.is_pallas and math.prod(chosen.grid) >= 3
    run = jax.jit(chosen.run)
    for bounds in (
        [[9, 23], [0, 2], [2, 9]],
        [[4, 17], [-7, 6], [12, 40]],
        [[5, 5], [9, 2], [0, 1]],
    ):
        want = y.copy()
        for first, end in np.clip(bounds, 0, 23):
            want[first:end] = 2 * want[first:end] + x[first:end]
        np.testing.assert_array_equal(run(y, x, np.int32(bounds))[0], want)


@pytest.mark.parametrize("platforms", [["cuda"], ["rocm"], ["cpu", "cuda", "rocm", "tpu"]])
def test_an_export_has_only_calls_that_its_platforms_keep(platforms):
    x = jax.ShapeDtypeStruct((100, 300), F32)
    function = jax.jit(functools.partial(library.softmax.with_settings(donate=False)))
    exported = jax.export.export(function, platforms=platforms)(x, x)
    text = jax.export.deserialize(exported.serialize()).mlir_module()
    assert "triton" not in text and "mosaic_gpu" not in text and "exponential" in text
    assert ("tpu_custom_call" in text) == ("tpu" in platforms)
    if "cpu" in platforms:
        ones = np.ones(x.shape, F32)
        np.testing.assert_allclose(exported.call(ones, ones), ones / 300, 1e-6)
