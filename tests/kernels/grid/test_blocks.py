"""TileShape to grid and block, and the refusals that keep a grid right."""

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.kernels import offline
from tests.kernels.cases import (
    F16,
    F32,
    STRICT_TPU,
    TRITON,
    Case,
    axpy,
    chain,
    needs_triton,
    pallas_calls,
    running_sum,
    softmax,
)

LARGE = (4096, 4096)


def axpy_of(tile, shape=LARGE, dtype=F32):
    return Case(axpy, [shape, shape], dtype, (tile,))


def test_a_legal_tile_shape_is_the_block_in_the_tpu_jaxpr():
    case = axpy_of((256, 512))
    chosen = case.plan("tpu")
    (call,) = pallas_calls(chosen.run, *case.types)
    mapping = call.params["grid_mapping"]
    assert [block.block_aval.shape for block in mapping.block_mappings] == [(256, 512)] * 3
    assert mapping.grid == chosen.grid == (16, 8)
    assert tuple(call.params["input_output_aliases"]) == ((0, 0),)
    assert chosen.tile == chosen.block == (256, 512) and chosen.aliased == ("y",)


def test_the_tpu_interpreter_is_given_the_specs_of_the_device():
    # The blocks are whole: a ragged output is padded for the interpreter, by `with_room`.
    case = Case(chain, [LARGE] * 3)

    def specs(interpret):
        (call,) = pallas_calls(case.plan("tpu", interpret).run, *case.types)
        blocks = call.params["grid_mapping"].block_mappings
        return [(str(block.block_aval), str(block.index_map_jaxpr)) for block in blocks]

    on_device = specs(False)
    assert specs(STRICT_TPU) == on_device
    assert "<any>" in on_device[0][0], "the overwritten output is fetched"


@pytest.mark.parametrize(
    ("tile", "words"),
    [((32, 32), "(8, 128) registers"), ((24, 384), "hide the cost"), (LARGE, "fit VMEM")],
)
def test_other_tile_shapes_are_merged_or_cut_with_a_reason(tile, words):
    chosen = axpy_of(tile).plan("tpu")
    rows, columns = chosen.block
    assert rows % 8 == columns % 128 == 0 and 2**17 <= rows * columns <= 2**19
    assert words in chosen.block_reason and str(tile) in str(chosen)
    assert tile == LARGE or (
        rows % tile[0] == 0 and columns in (4096, columns // tile[1] * tile[1])
    )


def test_a_reduced_axis_is_never_cut():
    assert Case(softmax, [LARGE, LARGE]).plan("tpu").block[1] == 4096


@pytest.mark.parametrize(
    ("target", "shape", "call"),
    [
        ("tpu:v5e", (1000, 3000), b"tpu_custom_call"),
        ("gpu:h100", LARGE, b"mosaic_gpu"),
        ("gpu:b200", (1000, 3001), b"mosaic_gpu"),
        pytest.param(TRITON, (1000, 3001), b"triton", marks=needs_triton),
    ],
)
def test_the_grids_lower_without_a_plugin(target, shape, call):
    job = axpy_of((32, 32), shape, F16).job(target)
    assert call in offline.export(target, job).mlir_module_serialized


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_a_loop_that_reads_earlier_iterations_is_no_grid(platform):
    chosen = Case(running_sum, [(64, 128)], F32, (8,)).plan(platform)
    assert chosen.is_pallas and chosen.grid == ()


@pypto.jit
def squares(arrays):
    return [x * x for x in arrays]


def test_many_unrelated_results_share_one_grid_of_smaller_blocks():
    arrays = [jax.ShapeDtypeStruct((2048, 2048), F32) for _ in range(24)]
    chosen = squares.explain(arrays, platform="tpu")
    assert len(chosen.launches) == 1 and "fit VMEM" in chosen.block_reason
    assert 2 * 48 * np.prod(chosen.block) * 4 < 40 * 2**20


@pypto.jit
def shifted_down(y):
    y[1:] = y[:-1] + 1.0


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_an_axis_along_which_an_update_shifts_is_not_cut(platform):
    chosen = shifted_down.explain(np.ones((65, 8192), F32), platform=platform)
    assert chosen.is_pallas and chosen.block[0] == 64 and chosen.block[1] < 8192


@pypto.jit
def incremented(y):
    y[:] = y + 1


@pytest.mark.parametrize(("columns", "is_pallas"), [(2**16 - 1, True), (2**16 + 1, False)])
def test_gpu_offsets_cannot_wrap(columns, is_pallas):
    y = jax.ShapeDtypeStruct((2**15, columns), np.int8)
    chosen = incremented.explain(y, platform="gpu")
    assert chosen.is_pallas == is_pallas
    assert is_pallas or "would wrap" in str(chosen)
