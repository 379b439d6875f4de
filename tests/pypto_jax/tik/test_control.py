"""Loops, branches, jumps, cores, and the rolling of unrolled Python loops."""

import numpy as np
import pytest

from pypto_jax import KernelError, tik
from pypto_jax.tracing.ir.program import For, Level, Load, Store
from tests.pypto_jax.tik.bench import Bench, noise


def test_scalars_carried_through_loops_and_branches():
    t, data = Bench(), np.array([3, -1, 4, 1, -5, 9, 2, 6], np.int32)
    x, n = t.put(data), t.unknown(7)
    total, step, kind, last, byte = (t.Scalar(d, init_value=0) for d in ["int32"] * 4 + ["uint8"])
    with t.for_range(1, n) as i:
        step.set_as(step + 2)
        byte.set_as(byte + 100)
        with t.if_scope(x[i] < 0):
            kind.set_as(kind * 10 + 1)
        with t.elif_scope(x[i] < 3):
            kind.set_as(kind * 10 + 2)
        with t.elif_scope(False):
            kind.set_as(0)
        with t.else_scope():
            kind.set_as(kind * 10 + 3)
            last.set_as(x[i])
        total.set_as(total + step * last)
    t.expect_values([total, step, kind, last, byte], [16 + 24 + 32 + 90 + 108, 12, 132132, 9, 88])
    t.verify()


def test_break_continue_and_return():
    t = Bench()
    count, out = t.Scalar(init_value=0), t.new("int64", (3, 4), tik.scope_gm)
    marks = t.put(np.arange(3, dtype=np.int64).repeat(4))

    def mark(row, column, value):
        t.data_move_pad(out[row, column], marks[4 * value], 1, 8, 0, 0)

    with t.for_range(0, 100) as i:
        with t.if_scope(i % 2 == 0):
            t.tik_continue()
        with t.for_range(0, 100) as j:
            with t.if_scope(j == i):
                t.tik_break()
            count.set_as(count + 1)
        with t.if_scope(i == 5):
            t.tik_break()
    t.expect_values([count], [1 + 3 + 5])
    with t.for_range(0, 3, block_num=3) as core:
        with t.for_range(0, 3) as i:
            with t.if_scope(i > 2 * core):
                t.tik_return()
            mark(core, i, 1)
        mark(core, 3, 2)
    t.expect(out, [[1, 0, 0, 0], [1, 1, 1, 2], [1, 1, 1, 2]])
    with t.if_scope(t.unknown(1)):
        t.tik_return()
    mark(0, 0, 2)
    t.verify()


def test_barriers_keep_each_cores_own_state():
    t = Bench()
    sync, shared, out = (t.new("int32", (4, 8), tik.scope_gm) for _ in range(3))
    with t.for_range(0, 4, block_num=4) as core:
        mine, theirs = t.new("int32", 8), t.new("int32", 8)
        weight = t.Scalar("int32", init_value=core + 1)
        t.vec_dup(8, mine, weight, 1, 8)
        with t.for_range(0, 2) as step:
            t.data_move(shared[core, 0], mine, 0, 1, 1, 0, 0)
            t.block_barrier(sync)
            t.data_move(theirs, shared[(core + step + 1) % 4, 0], 0, 1, 1, 0, 0)
            t.block_barrier(sync)
            t.vec_add(8, mine, mine, theirs, 1, 8, 8, 8)
        t.vec_muls(8, mine, mine, weight, 1, 8, 8)
        t.data_move(out[core, 0], mine, 0, 1, 1, 0, 0)
    t.expect(out, np.repeat([10, 20, 30, 40], 8))
    t.verify()


def test_a_core_that_returned_skips_the_code_after_its_loop():
    t = Bench()
    sync, out = (t.new("int32", (3, 8), tik.scope_gm) for _ in range(2))
    ub, place = t.put(np.full(8, 5, np.int32)), t.Scalar(init_value=0)
    with t.for_range(0, 3, block_num=3) as core:
        place.set_as(core)
        t.block_barrier(sync)
        t.vec_adds(8, ub, ub, core, 1, 8, 8)
        with t.if_scope(core == 1):
            t.tik_return()
    t.data_move(out[place, 0], ub, 0, 1, 1, 0, 0)
    t.expect(out, np.repeat([5, 0, 7], 8))
    t.verify()


def test_a_barrier_that_some_cores_may_skip_is_refused():
    t = Bench()
    sync = t.new("int64", 8, tik.scope_gm)
    with t.for_range(0, 2, block_num=2) as core, t.if_scope(core == 0):
        t.block_barrier(sync)
    with pytest.raises(KernelError, match="not every core"):
        t.BuildCCE("k", [], [])


def test_offsets_stay_affine_and_operands_are_single_slices():
    t, x = Bench(), noise(0, 8 * 4096, "float32")
    gm, out, at = t.gm(x), t.new("float32", x.size, tik.scope_gm), t.Scalar("int32", init_value=0)
    with t.for_range(0, 8) as i:
        ub, start = t.new("float32", 4096), t.Scalar("int32", init_value=i * 8192 / 2)
        t.data_move(ub, gm[start], 0, 1, 512, 0, 0)
        t.vec_add(64, ub, ub, ub, 64, 8, 8, 8)
        t.data_move(out[at], ub, 0, 4, 128, 0, 0)
        at.set_as(at + 4096)
    t.expect(out, 2 * x)
    t.verify()
    statements = t.statements()
    windows = [s.window for s in statements if isinstance(s, Load | Store)]
    assert {(window.shape, window.indices) for window in windows} == {((4096,), ())}
    assert all(window.buffer.scope.level is not Level.SCALAR for window in windows)
    assert sum(isinstance(s, For) for s in statements) == 1


def test_python_loops_are_rolled_with_their_values_intact():
    t, x = Bench(), noise(0, (20, 30, 8), "float32")
    src, nested, scattered, ragged = (t.put(x) for _ in range(4))
    for i, j in np.ndindex(20, 30):
        t.vec_adds(8, nested[i, j, 0], src[19 - i, j, 0], j / 4, 1, 8, 8)
    t.expect(nested, x[::-1] + np.arange(30, dtype=np.float32)[:, None] / 4)

    order = np.random.default_rng(0).permutation(600)
    total, halves = t.Scalar("int32", init_value=0), [t.new("float32", 8) for _ in range(2)]
    for k, row in enumerate(order):
        fresh, at = t.new("float32", 8), t.Scalar("int32", init_value=8 * row)
        t.data_move(halves[k % 2], src[at], 0, 1, 1, 0, 0)
        with t.for_range(0, 2):
            t.vec_add(8, fresh, fresh, halves[k % 2], 1, 8, 8, 8)
        t.data_move(scattered[8 * k], fresh, 0, 1, 1, 0, 0)
        total.set_as(total + at)
    t.expect(scattered, 2 * x.reshape(-1, 8)[order])
    t.expect_values([total, at], [8 * order.sum(), 8 * order[-1]])

    for k in range(60):
        t.vec_dup(k + 1, ragged[80 * k], 0, 1, 8)
    t.expect(ragged, np.where(np.arange(80) <= np.arange(60)[:, None], 0, x.reshape(60, 80)))
    t.verify()
    assert len(t.statements()) < 150


def test_a_long_run_with_no_period_is_rolled():
    t, rng, x = Bench(), np.random.default_rng(0), noise(0, (16, 64), "int32")
    ub, x = t.put(x), x.copy()
    for kind, a, b, mask in rng.integers([0, 0, 0, 1], [3, 16, 16, 65], (600, 4)):
        if kind == 2:
            t.vec_adds(64, ub[a, 0], ub[b, 0], mask, 1, 8, 8)
            x[a] = x[b] + mask
        else:
            (t.vec_add, t.vec_sub)[kind](mask, ub[a, 0], ub[a, 0], ub[b, 0], 1, 8, 8, 8)
            x[a, :mask] = (np.add, np.subtract)[kind](x[a, :mask], x[b, :mask])
    t.expect(ub, x)
    t.verify()
    assert len(t.statements()) < 120


def test_a_jump_in_a_rolled_run_leaves_the_users_loop():
    t = Bench()
    count, limit = t.Scalar(init_value=0), t.unknown(57)
    with t.for_range(0, 5):
        for _ in range(40):
            count.set_as(count + 1)
            with t.if_scope(count == limit):
                t.tik_break()
    t.expect_values([count], [57])
    t.verify()
    assert len(t.statements()) < 40


def test_a_long_elif_chain():
    t = Bench()
    key, found = t.unknown(35), t.Scalar(init_value=-1)
    for k in range(40):
        with (t.elif_scope if k else t.if_scope)(key <= k):
            found.set_as(k * k)
            key.set_as(0)
    with t.else_scope():
        found.set_as(0)
    t.expect_values([found], [35 * 35])
    t.verify()
