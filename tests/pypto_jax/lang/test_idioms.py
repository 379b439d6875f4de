"""One test for each habit of real PyPTO programs."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pypto_jax as pypto
from tests.support import counting, normal

FP32 = pypto.DT_FP32
pytestmark = pytest.mark.filterwarnings("error::pypto_jax.KernelWarning")


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def test_factories_and_options_mutated_after_decoration(run):
    def factory(shape, dtype, axis):
        options = {}

        @pypto.frontend.jit(runtime_options=options, new_ir=True)
        def kernel(x: pypto.Tensor(shape, dtype)):
            return pypto.sum(x, axis), pypto.get_runtime_options()["run_mode"]

        options["run_mode"] = pypto.RunMode.SIM
        return kernel

    for axis in (0, 1):
        total, mode = run(factory([2, 3], FP32, axis), counting(2, 3))
        assert_array_equal(total, counting(2, 3).sum(axis))
        assert mode == pypto.RunMode.SIM


def test_unhashable_constants(run):
    @dataclasses.dataclass
    class Config:
        tiles: list

    kernel, config = pypto.jit(lambda x, config: x[0 : config.tiles[0]]), Config([1])
    assert len(run(kernel, counting(4), config)) == 1
    config.tiles[0] = 3
    assert len(run(kernel, counting(4), config)) == 3


def double_odd_rows(x, out):
    for i in pypto.loop(x.shape[0]):
        if pypto.cond(i % 2):
            out[i] = twice(x[i])


@pypto.frontend.function
def twice(x):
    return x * 2


def test_undecorated_subroutines(run):
    out = run(lambda x, out: double_odd_rows(x, out), counting(4, 1), zeros(4, 1))
    assert_array_equal(out.T, [[0, 2, 0, 6]])


def test_tensors_in_containers(run):
    @dataclasses.dataclass(frozen=True)
    class Weights:
        gain: object

    def kernel(parts, weights, **outputs):
        local = {"sum": parts[0] + parts[1]["b"]}
        outputs["out"][:] = local["sum"] * weights.gain
        del local

    out = zeros(2)
    assert run(kernel, [counting(2), {"b": counting(2)}], Weights(counting(2) + 1), out=out) is out
    assert_array_equal(out, [0, 4])


def test_first_write_inside_a_branch(run):
    def kernel(x, out):
        for row in pypto.loop(0, 5, 2):
            total, spare = pypto.tensor([2, 1], FP32), pypto.tensor([2, 1], FP32)
            spare[:] = pypto.tensor([2, 1], FP32)
            for column in pypto.loop(0, 7, 3):
                part = pypto.sum(pypto.view(x, [2, 3], [row, column]), 1, True)
                if pypto.is_loop_begin(column):
                    total[:] = part
                else:
                    total[:] = total + part
                if pypto.is_loop_end(column):
                    pypto.assemble(total + spare, [row, 0], out)

    assert_array_equal(run(kernel, counting(5, 7), zeros(5, 1))[:, 0], counting(5, 7).sum(1))


def test_names_bound_in_both_arms(run):
    def kernel(x, out):
        for i in pypto.loop(2):
            if i == 0:
                wide, only_here = x[0:4], x[0:1]
                row = pypto.sum(wide, 0, True) + only_here
            else:
                wide = x[0:2]
                row = pypto.sum(wide, 0, True)
            out[i:] = row

    assert_array_equal(run(kernel, counting(4) + 1, zeros(2)), [11, 3])


def test_names_escape_loops(run):
    def kernel(t, out):
        for _ in pypto.loop(1):
            t = pypto.reshape(t, [6], inplace=True)
        out[:] = t[2:4]

    assert_array_equal(run(kernel, counting(2, 3), zeros(2)), [2, 3])


def test_a_loop_as_an_if(run):
    def kernel(n, out):
        for _ in pypto.loop(n[0] < 3):
            out[:] = out + 1
        for _ in pypto.loop(n[0]):
            pass

    for n in (2, 3):
        run(kernel, np.int32([n]), out := zeros(1))
        assert out[0] == (n < 3)


def test_data_dependent_control_does_not_record_again():
    recordings = []

    @pypto.jit
    def kernel(pages, table, length):
        recordings.append(None)
        total = pypto.zeros(1, 1)
        for k in pypto.loop(pypto.ceildiv(length[0], 4)):
            extent = (length[0] - k * 4).min(4)
            page = pypto.view(pages, [1, 4], [table[k].max(0), 0], valid_shape=[1, extent])
            total[:] = total + pypto.sum(page, 1, True)
        return total

    pages = counting(3, 4)
    for length in (0, 3, 6, 12):
        expected = pages[[2, 0, 1]].ravel()[:length].sum()
        assert kernel(pages, np.int32([2, -1, 1]), np.int32([length]))[0, 0] == expected
    assert len(recordings) == 1


def test_builtin_min_and_lengths_that_need_algebra(run):
    def kernel(x, n, out):
        for i in pypto.loop(3):
            tile = x[(i + n[0]) * 2 : (n[0] + 1 + i) * 2]
            out[2 * i :] = pypto.view(tile, [2], [0], valid_shape=[min(5 - 2 * i, 2)])

    assert_array_equal(run(kernel, counting(8), np.int32([1]), zeros(6)), [2, 3, 4, 5, 6, 0])


def test_shape_is_a_fresh_list_of_true_ints(run):
    def kernel(x):
        shape = x.shape
        shape[-1] //= 2
        width = x.shape[-1]
        return pypto.view(x, shape, [0, 0]) * width**-0.5 * math.sqrt(width) * len(range(width))

    assert_allclose(run(kernel, counting(1, 4)), [[0, 4]])


def test_a_slice_as_initial_state(run):
    def kernel(init, out):
        for b in pypto.loop(2):
            h = init[b, 1]
            for _ in pypto.loop(3):
                h[:] = h * 2
            out[b] = h

    init = counting(2, 2, 3)
    assert_array_equal(run(kernel, init, zeros(2, 3)), counting(2, 2, 3)[:, 1] * 8)
    assert_array_equal(init, counting(2, 2, 3))


def test_writes_through_an_in_place_reshape(run):
    def kernel(cache: pypto.Tensor([pypto.DYNAMIC, 2, 3], FP32), out):
        rows = pypto.reshape(cache, [cache.shape[0] * 2, 3], inplace=True)
        rows[3:4] = pypto.ones(1, 3)
        out[:] = cache[1]

    cache, out = run(kernel, zeros(2, 2, 3), zeros(2, 3))
    assert_array_equal(out, [[0, 0, 0], [1, 1, 1]])
    assert cache.sum() == cache[1, 1].sum() == 3


def update_cache(cache, index, rows, other=None):
    flat = pypto.reshape(cache, [cache.shape[0] * 2, 4], inplace=True)
    for i in pypto.loop(2):
        updated = pypto.scatter_update(flat, -2, index[i : i + 1], rows[i : i + 1])
        (cache if other is None else other).move(updated)


@pytest.mark.parametrize("has_other", [False, True])
def test_moving_an_updated_cache(run, has_other):
    cache, other, expected = zeros(3, 2, 4), zeros(3, 2, 4), zeros(6, 4)
    expected[[4, 1]] = normal(2, 4)
    run(update_cache, cache, np.int32([[4], [1]]), normal(2, 4), other if has_other else None)
    assert_array_equal(cache.reshape(6, 4), expected)
    assert_array_equal(other.reshape(6, 4), expected * has_other)


def test_a_moved_cache_is_copied_once_and_not_in_each_iteration():
    from pypto_jax.tracing.ir.effects import writes
    from pypto_jax.tracing.ir.program import For

    cache = jax.ShapeDtypeStruct((4096, 2, 4), np.float32)
    kernel, args = pypto.jit(update_cache), (cache, np.int32([[4], [1]]), normal(2, 4), cache)
    body = kernel._prepare(kernel._bind(args, {}), True)[0].function.optimised.program.body
    loops = [statement for statement in body if isinstance(statement, For)]
    assert loops and all(b.name != "other" for loop in loops for b in writes(loop.body))


def test_one_tensor_as_input_and_output(run):
    def kernel(src, dst):
        dst[:] = src * 2

    data = counting(3)
    assert run(kernel, data, data) is data
    assert_array_equal(data, [0, 2, 4])


def test_an_empty_tensor_means_absent(run):
    def kernel(x, bias):
        return x + bias if bias is not None and bias.shape[0] != 0 else x * 1

    results = [run(kernel, counting(1), bias)[0] for bias in (zeros(0), None, zeros(1) + 5)]
    assert results == [0, 0, 5]


def test_scratch_filled_piecewise(run):
    def kernel(x, lengths):
        scratch, end = pypto.tensor([8], FP32), 0
        for k in range(2):
            scratch[end:] = pypto.view(x, [4], [4 * k], valid_shape=[lengths[k]])
            end = end + lengths[k]
        return pypto.amin(pypto.view(scratch, [8], [0], valid_shape=[end]), 0), scratch

    least, scratch = run(kernel, counting(8) + 1, np.int32([2, 3]))
    assert least[0] == 1 and scratch.tolist() == [1, 2, 5, 6, 7, 0, 0, 0]


def test_oversized_and_reinterpreting_views(run):
    def kernel(cache, tokens, pages):
        short = pypto.view(cache, [1, 8], [0, 0])
        rows = pypto.experimental.gather_in_ub(short, tokens, pages, 2, -2)
        return pypto.view(rows, dtype=FP32)

    cache = counting(4, 1).view(np.int8)
    assert_array_equal(run(kernel, cache, np.int32([[1, 2]]), np.int32([[1, 0]])), [[3], [0]])


def test_a_view_that_was_written_is_gathered_from_itself(run):
    def kernel(cache, tokens, pages):
        copy = pypto.view(cache, [2, 1], [0, 0])
        copy[:] = copy + 10
        return pypto.experimental.gather_in_ub(copy, tokens, pages, 2, -2)

    assert_array_equal(run(kernel, counting(2, 1), np.int32([[1]]), np.int32([[0]])), [[11]])


def test_a_symbolic_scalar_of_a_python_value(run):
    def kernel(x, out, flag):
        for i in pypto.loop(2):
            if pypto.symbolic_scalar(flag):
                out[i:] = pypto.view(x, [1], [i * pypto.symbolic_scalar(8)]) + 1

    for flag in (True, False):
        run(kernel, counting(16), out := zeros(2), flag)
        assert_array_equal(out, [flag, 9 * flag])


def test_a_flag_set_in_a_branch(run):
    def kernel(table, out):
        flag = pypto.SymbolicScalar(0)
        for i in pypto.loop(3):
            if table[i] > 0:
                flag = pypto.SymbolicScalar("flag") + 1
        if flag > 0:
            out[:] = out + 1

    assert run(kernel, np.int32([1, 0, 0]), zeros(1))[0] == 1


def test_platform_probes_and_internals(run):
    from pypto_jax import pypto_impl
    from pypto_jax.operation import op_wrapper

    @op_wrapper
    def invert(x):
        return pypto_impl.ScalarDivS(x, pypto_impl.Element(FP32, 8.0), True)

    def kernel(x):
        return x if pypto.platform.npuarch == "DAV_3510" else invert(x)

    assert run(kernel, np.float32([2]))[0] == 4
    pypto.runtime._device_synchronize()
