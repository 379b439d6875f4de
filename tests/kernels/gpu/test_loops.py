"""Loops as grids on GPU: run-time lengths, loops on the host, and spilled scratch."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import tik
from pypto_jax.kernels import devices, forms
from pypto_jax.kernels.grid import loops
from pypto_jax.kernels.plan import plan
from pypto_jax.library.tik import add, reduce_sum
from pypto_jax.tracing.ir.program import Buffer, Window
from pypto_jax.tracing.passes.optimise import optimise
from pypto_jax.tracing.record.recorder import Recorder
from tests.kernels.cases import F32, optimised
from tests.tracing.generated import GLOBAL, INT, LOCAL

LENGTH = jax.ShapeDtypeStruct((), np.int32)


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    """So that each step takes several trips at small sizes too."""
    monkeypatch.setattr(loops, "busy_steps", lambda _: 9)
    monkeypatch.setattr(forms, "_WIDER", 2)


def with_cache(monkeypatch, room):
    """A chip with next to no shared memory, so that scratch lies in global memory."""
    device = replace(devices.ACCELERATORS["gpu:h100"], fast_bytes=32, cache_bytes=3 * room)
    monkeypatch.setattr(devices, "named", lambda _: device)


def interpreted(kernel, *args, **kwargs):
    chosen = plan(optimised(kernel, *args, **kwargs), "gpu", True)
    assert chosen.is_pallas, chosen
    return chosen, jax.jit(chosen.run)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.long
def test_the_tik_add_launches_a_grid_and_a_tail_for_each_core(dtype):
    x, y, z = np.random.default_rng(0).standard_normal((3, 9000)).astype(dtype)
    chosen, run = interpreted(add(dtype, 384), x, y, LENGTH, out=z)
    assert [kernel.grid for kernel in chosen.launches] == [(9,), ()]
    assert "launched by the loop at" in str(chosen) and "shared memory" in str(chosen)
    for length in (8992, 7680, 1200, 16, 0, -5):
        want = np.where(np.arange(9000) < length, x + y, z)
        np.testing.assert_array_equal(run(x, y, np.int32(length), z)[0], want)


@pypto.jit
def halve_rows(y, first: int, count: int):
    for i in pypto.loop(count):
        y[first + i] = y[first + i] * 0.5


@pypto.jit
def sum_down(y, first: int, count: int):
    for i in pypto.loop(count):
        y[first + i + 1] = y[first + i + 1] + y[first + i]


def test_only_an_independent_run_time_loop_is_shared_out():
    y = np.random.default_rng(0).integers(-9, 9, (40, 50)).astype(F32)
    halved, summed = (interpreted(kernel, y, LENGTH, LENGTH) for kernel in (halve_rows, sum_down))
    assert (halved[0].grid, summed[0].grid) == ((9,), ())
    for first, count in [(3, 31), (0, 9), (5, 1), (5, 0)]:
        rows, more, want = slice(first, first + count), slice(first, first + count + 1), y.copy()
        want[rows] /= 2
        np.testing.assert_array_equal(halved[1](y, first, count)[0], want)
        want = y.copy()
        want[more] = y[more].cumsum(0)
        np.testing.assert_array_equal(summed[1](y, first, count)[0], want)


@pypto.jit
def minus_first_row(y, count: int):
    first = y[0] * 1.0
    for i in pypto.loop(count):
        y[i] = y[i] - first


def test_no_step_loads_what_another_overwrites():
    y = np.random.default_rng(0).standard_normal((30, 20)).astype(F32)
    chosen, run = interpreted(minus_first_row, y, LENGTH)
    np.testing.assert_array_equal(run(y, 30)[0], y - y[0])
    assert [kernel.grid for kernel in chosen.launches] == [(), (9,)]


def modes():
    """A mode and a length, both 64-bit, choose which loop runs and how far."""
    t = tik.Tik()
    x, y = (t.Tensor("float32", (30, 64), tik.scope_gm, name) for name in "xy")
    tiling = t.Tensor("int64", (4,), tik.scope_gm, "tiling")
    held = t.Tensor("int64", (4,), tik.scope_ubuf, "held")
    t.data_move(held, tiling, 0, 1, 1, 0, 0)
    mode, rows = (t.Scalar("int64", init_value=held[k]) for k in range(2))

    def each_row(instruction):
        with t.for_range(0, rows) as i:
            row = t.Tensor("float32", (64,), tik.scope_ubuf, "row")
            t.data_move(row, x[i, 0], 0, 1, 8, 0, 0)
            instruction(64, row, row, 3, 1, 8, 8)
            t.data_move(y[i, 0], row, 0, 1, 8, 0, 0)

    with t.if_scope(mode == 2**32):
        each_row(t.vec_adds)
    with t.else_scope():
        each_row(t.vec_muls)
    return t.BuildCCE("modes", [x, tiling], [y])


def test_a_branch_on_64_bit_tiling_data_stays_on_the_host():
    x = np.random.default_rng(0).standard_normal((30, 64)).astype(F32)
    chosen = plan(optimised(modes(), x, np.zeros(4, np.int64)), "gpu", True)
    assert ["Scalar(" in note.where.text for note in chosen.as_xla] == [True]
    run = jax.jit(chosen.run)
    assert [kernel.grid for kernel in chosen.launches] == [(9,), (9,)]
    for mode, want in [(2**32, x + 3), (0, x * 3)]:
        with jax.enable_x64(True):
            (got,) = run(x, np.array([mode, 25, 0, 0]))
        np.testing.assert_array_equal(got, np.where(np.arange(30)[:, None] < 25, want, 0))


def marked_rows():
    """Each row gets one lane, at a place that only the run knows, in a tensor of zeros."""
    t = tik.Tik()
    places = t.Tensor("int32", (21, 8), tik.scope_gm, "places")
    y = t.Tensor("int32", (21, 200), tik.scope_gm, "y")
    with t.for_range(0, 21) as i:
        row, at = (t.Tensor("int32", (n,), tik.scope_ubuf, f"held{n}") for n in (200, 8))
        t.vec_dup(40, row, 0, 5, 5)
        t.data_move(at, places[i, 0], 0, 1, 1, 0, 0)
        row[t.Scalar("int32", init_value=at[0])].set_as(i + 1)
        t.data_move(y[i, 0], row, 0, 1, 25, 0, 0)
    return t.BuildCCE("marked_rows", [places], [y])


@pytest.mark.parametrize(("room", "grid"), [(2**20, (21,)), (5 * 900, (5,))])
def test_each_step_has_its_own_scratch_within_a_bound(monkeypatch, room, grid):
    with_cache(monkeypatch, room)
    places = np.random.default_rng(0).integers(0, 200, (21, 8), np.int32)
    chosen, run = interpreted(marked_rows(), places)
    want = (np.arange(200) == places[:, :1]) * np.arange(1, 22)[:, None]
    assert chosen.grid == grid
    np.testing.assert_array_equal(run(places)[0], want)


def test_a_long_sum_is_left_to_xla_and_a_short_one_is_not():
    short, long = (np.random.default_rng(0).integers(-9, 9, n).astype(F32) for n in (9000, 300_000))
    np.testing.assert_array_equal(
        interpreted(reduce_sum(short.size), short)[1](short)[0], short.sum()
    )
    chosen = plan(optimised(reduce_sum(long.size), long), "gpu", True)
    assert any("side by side" in note.text for note in chosen.as_xla)
    np.testing.assert_array_equal(jax.jit(chosen.run)(long)[0], long.sum())


def test_merged_steps_each_find_their_scratch_as_zeros(monkeypatch):
    with_cache(monkeypatch, 64)
    x, y = Buffer("x", (1, 4), INT, GLOBAL), Buffer("y", (12, 4), INT, GLOBAL)
    part, recorder = Window.box(Buffer("held", (1, 8), INT, LOCAL), (0, 0), (1, 4)), Recorder()
    recorder.store(part, recorder.load(Window.whole(x)), mode="add")
    with recorder.loop(12) as i:
        recorder.store(Window.box(y, (i, 0), (1, 4)), recorder.load(part))
    chosen = plan(optimise(recorder.finish("rows", [x], [y]), frozenset()), "gpu", True)
    row = np.array([[1, 2, 3, 4]], INT)
    assert chosen.is_pallas and chosen.grid == (2,)
    np.testing.assert_array_equal(jax.jit(chosen.run)(row)[0], row.repeat(12, 0))


def test_a_mask_with_gaps_between_repeats_runs_as_written():
    t = tik.Tik()
    x, y = (t.Tensor("float32", (256,), tik.scope_gm, name) for name in "xy")
    held = t.Tensor("float32", (256,), tik.scope_ubuf, "held")
    t.data_move(held, x, 0, 1, 32, 0, 0)
    t.vec_adds(27, held, held, 5, 2, 8, 8)
    t.data_move(y, held, 0, 1, 32, 0, 0)
    data = np.arange(256, dtype=F32)
    _, run = interpreted(t.BuildCCE("gaps", [x], [y]), data)
    np.testing.assert_array_equal(run(data)[0], data + 5 * ((data % 64 < 27) & (data < 128)))
