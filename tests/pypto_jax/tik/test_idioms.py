"""What real operators rely on, beyond the manual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax
from pypto_jax import KernelError, KernelWarning, tik
from tests.pypto_jax.tik.bench import Bench, noise

GM, UB, F16, F32 = tik.scope_gm, tik.scope_ubuf, np.float16, np.float32


@pytest.fixture
def t():
    return Bench()


def test_1_blocks_overhang_gm_tensors(t):
    for size in (1, 13):
        t.expect(t.put(np.arange(1, size + 1, dtype=F32)), range(1, size + 1))
    t.verify()


def test_2_overlapping_gm_writes_keep_program_and_core_order(t):
    out, ub = t.new(F32, 21, GM), t.new(F32, 8)
    with t.for_range(0, 4, block_num=4) as core:
        t.vec_dup(8, ub, core + 1, 1, 8)
        t.data_move(out[core * 5], ub, 0, 1, 1, 0, 0)
    t.expect(out, [1] * 5 + [2] * 5 + [3] * 5 + [4] * 6)
    t.verify()


def test_3_each_declaration_of_a_name_is_new(t):
    with pytest.warns(KernelWarning, match="still in use"):
        tensors = [t.Tensor("float32", (8,), UB, "same") for _ in range(3)]
    for k, tensor in enumerate(tensors):
        t.vec_dup(8, tensor, t.Scalar("float32", "same", k), 1, 8)
    for k, tensor in enumerate(tensors):
        t.expect(tensor, [k] * 8)
    t.verify()


def test_4_whole_floats_and_numpy_integers(t):
    x = noise(0, 64)
    gm, ub = t.gm(x), t.Tensor("float16", (128 / 2,), UB, "ub")
    with t.for_range(np.int64(0), 64 / 32) as i:
        t.data_move(ub[i * (64 / 2)], gm[np.int32(32) * i], 0, np.uint8(1), 32 / 16, 0.0, 0)
    t.expect(ub, x)
    t.expect_values([t.unknown(7) / 2 * 2], [6])
    t.verify()


def test_5_one_index_is_a_flat_address(t):
    x = noise(0, (4, 16))
    t.vec_abs(32, ub := t.new(F16, 32), t.put(x)[16], 1, 8, 8)
    t.expect(ub, abs(x[1:3]))
    t.verify()


def test_6_folding_accumulation_broadcast_and_short_repeats(t):
    x = np.round(noise(0, (8, 64), F32) * 9) + 0
    folded, src, total, shifted = t.put(x), t.put(x), t.put(x[0]), t.put(x)
    for n in (256, 128, 64):
        t.vec_add(64, folded, folded[:n], folded[n:], n // 64, 8, 8, 8)
    t.expect(folded[:64], x.sum(0))
    t.vec_max(64, total, src, total, 8, 0, 8, 0)
    t.expect(total, x.max(0))
    t.vec_add(64, total, src, total, t.unknown(8), 0, 8, 0)
    t.expect(total, x.max(0) + x.sum(0))
    t.vec_add(64, shifted[64], shifted, shifted[64], 7, 8, 8, 8)
    t.expect(shifted, x.cumsum(0))
    t.vec_sub(8, src, src, t.put(x[0, :8]), 64, 1, 1, 0)
    t.expect(src, x.reshape(-1, 8) - x[0, :8])
    t.verify()


def test_7_inactive_lanes_may_lie_outside(t):
    small, neighbour = t.put(np.ones(8, F32)), t.put(np.ones(64, F32))
    t.vec_muls(8, small, small, 2, 1, 8, 8)
    t.vec_muls(t.unknown(8), small, small, 2, 1, 8, 8)
    t.expect(small, [4] * 8)
    t.expect(neighbour, [1] * 64)
    t.verify()


def test_8_junk_neither_traps_nor_leaks(t):
    junk = t.new(F32, 64)
    t.vec_ln(64, junk, junk, 1, 8, 8)
    t.vec_sub(64, junk, junk, junk, 1, 8, 8, 8)
    t.vec_dup(5, junk, 2, 1, 8)
    t.vcadd(5, total := t.new(F32, 1), junk, 1, 1, 1, 8)
    t.expect(total, 10)
    t.verify()


def test_9_bits_are_not_values(t):
    x = noise(0, 128)
    t.vcmax(128, found := t.new(F16, 16), t.put(x), 1, 1, 1, 8)
    index, wide = t.Scalar("uint16", init_value=found[1]), t.Scalar("int64")
    wide.set_as(t.put(np.array([-3], np.int16)))
    t.expect_values([index, wide], [x.argmax(), -3])
    patterns = np.array([1, 0x7F800001, 0xFFC12345, 0x80000000, 0x7C01FC01], np.uint32).view(F32)
    src, dst, halves = t.put(patterns), t.new(F32, 5), t.new(F32, 5)
    with t.for_range(0, t.unknown(5)) as i:
        dst[i].set_as(t.Scalar("float32", init_value=src[i]))
    with t.for_range(0, 10) as i:
        halves.reinterpret_cast_to("float16")[i] = src.reinterpret_cast_to("float16")[i]
    t.expect(dst, patterns)
    t.expect(halves, patterns)
    t.verify()


def test_10_dead_code_may_be_out_of_range(t):
    ub, zero = t.put(np.ones(64, F32)), t.unknown(0)
    t.vec_dup(64, ub[64], 0, zero, 8)
    t.vec_dup(64, ub[255 * 64], 0, t.Scalar(init_value=0), 8)
    for scope in (t.if_scope(zero), t.if_scope(False), t.for_range(0, 0), t.for_range(0, zero)):
        with scope:
            t.vec_dup(64, ub[1024], 0, 9, 8)
    with t.if_scope(False):
        t.vec_dup(0, ub[3], 0, 0, 8)
    t.expect(ub, [1] * 64)
    t.verify()


def test_11_everything_may_come_from_data(t):
    x = noise(0, (6, 128))
    at, burst, gap, repeats, stride, size = t.unknown(128, 8, 8, 2, 8, 256)
    mask = t.unknown(2**63 + 1, 2**40, dtype="uint64")
    ub, out = t.Tensor("float16", (size,), UB, "ub"), t.new(F16, 256)
    t.data_move(ub, t.gm(x)[at], 0, repeats, burst, gap, 0)
    t.vec_abs(mask, out, ub, repeats, stride, stride)
    t.expect(out, np.where(np.isin(np.arange(128), [40, 64, 127]), abs(x[[1, 3]]), 0))
    t.verify()


def test_12_rebinding_is_not_assignment(t):
    rebound, carried, out = t.Scalar(init_value=1), t.Scalar(init_value=1), t.new("int64", (3, 2))
    with t.for_range(0, 3) as i:
        rebound += i * 10
        carried.set_as(carried + i * 10)
        out[i, 0], out[i, 1] = rebound, carried
    t.expect(out, [1, 1, 11, 11, 21, 31])
    t.verify()


def test_13_gm_is_sized_by_the_arrays(t):
    x, y, work = (t.Tensor("float32", (2**40,), GM, name) for name in ("x", "y", "work"))
    tiling, ub = t.Tensor("int64", (16,), GM, "tiling"), t.new(F32, 64)
    t.data_move(sizes := t.new("int64", 4), tiling, 0, 1, 1, 0, 0)
    burst = t.Scalar(init_value=sizes[0]) / 8
    for dst, src in ((ub, x), (work, ub), (ub, work), (y, ub)):
        t.data_move(dst, src, 0, 1, burst, 0, 0)
    kernel = t.BuildCCE("copy", [x], [y], flowtable=[tiling])
    feed = {"x": noise(0, (3, 8), F32), "tiling": np.array([24, 0])}
    with pytest.raises(KernelError, match="size of the output `y`"):
        t.tikdb.start_debug(feed)
    with pytest.raises(KernelError, match="workspace={'work'"):
        kernel(*feed.values(), out=np.zeros(24, F32))
    (got,) = t.tikdb.start_debug(feed | {"y": np.zeros((3, 8), F32), "work": np.empty(24)})
    np.testing.assert_array_equal(got, feed["x"])


def test_14_outputs_alias_inputs(t):
    table, out = (t.Tensor("float32", (4, 8), GM, name) for name in ("table", "out"))
    t.data_move(ub := t.new(F32, 8), table[1, 0], 0, 1, 1, 0, 0)
    t.vec_adds(8, ub, ub, 1, 1, 8, 8)
    t.data_move(out[1, 0], ub, 0, 1, 1, 0, 0)
    kernel, x = t.BuildCCE("bump", [table], [out]), np.ones((4, 8), F32)
    expected, on_device = x + (np.arange(4) == 1)[:, None], jnp.ones((4, 8))
    np.testing.assert_array_equal(kernel(on_device, out=on_device), expected)
    fed = x.copy()
    np.testing.assert_array_equal(t.tikdb.start_debug({"table": fed, "out": fed})[0], expected)
    assert on_device.is_deleted() and (fed == expected).all()
    assert kernel(x, out=x) is x and (x == expected).all()


def test_15_bare_tensors_and_undeclared_scratch(t):
    scratch, y = t.new(F32, 8, GM), t.new(F32, 8, GM)
    t.vec_dup(8, ub := t.new(F32, 8), 3, 1, 8)
    t.data_move(scratch, ub, 0, 1, 1, 0, 0)
    t.data_move(back := t.new(F32, 8), scratch, 0, 1, 1, 0, 0)
    t.data_move(y, back, 0, 1, 1, 0, 0)
    assert t.BuildCCE("threes", inputs=[], outputs=y)().tolist() == [3] * 8


OPERATOR = """
from te import platform as tbe_platform, tik
from te.utils.op_utils import *

@check_op_params(REQUIRED_INPUT, REQUIRED_OUTPUT, KERNEL_NAME)
def square(x, y, kernel_name="square"):
    check_dtype(x["dtype"], ("float32"), param_name="x")
    cores = tbe_platform.get_soc_spec(tbe_platform.CORE_NUM)
    inst = tik.Tik(tik.Dprofile(), False)
    src = inst.Tensor(x["dtype"], x["shape"], name="src", scope=tik.scope_gm)
    dst = inst.Tensor(y["dtype"], y["shape"], name="dst", scope=tik.scope_gm)
    with inst.for_range(0, cores, block_num=cores) as core:
        ub = inst.Tensor("float32", (src.size / cores,), name="ub", scope=tik.scope_ubuf)
        inst.data_move(ub, src[core * ub.size], 0, 1, ub.size / 8, 0, 0)
        inst.vmul(64, ub, ub, ub, ub.size / 64, 1, 1, 1, 8, 8, 8)
        inst.pipe_barrier("PIPE_ALL")
        inst.data_move(dst[core * ub.size], ub, 0, 1, ub.size / 8, 0, 0)
    inst.BuildCCE(kernel_name, inputs=src, outputs=dst, config={"save_temp_cce_file": True})
"""


def test_16_an_entry_function_that_returns_nothing():
    pypto_jax.alias_imports()
    exec(OPERATOR, module := {})
    x = noise(0, (4, 64), F32)
    described = {"shape": x.shape, "dtype": "float32", "format": "ND"}
    assert module["square"](described, described) is None
    np.testing.assert_array_equal(jax.jit(tik.last_kernel())(x), x * x)


def test_17_each_core_runs_the_outside_code_on_its_own_ub(t):
    first, second, once = (t.new(F32, (3, 8), GM) for _ in range(3))
    ub, place = t.put(np.full(8, 10, F32)), t.Scalar(init_value=0)
    with t.for_range(0, 3, block_num=3) as core:
        t.vec_adds(8, ub, ub, core, 1, 8, 8)
        place.set_as(place + core)
    t.data_move(first[place, 0], ub, 0, 1, 1, 0, 0)
    with t.for_range(0, 3, block_num=3) as core:
        t.vec_add(8, ub, ub, ub, 1, 8, 8, 8)
        t.data_move(second[core, 0], ub, 0, 1, 1, 0, 0)
    t.data_move(tail := t.new(F32, 24), once, 0, 1, 3, 0, 0)
    t.vec_adds(24, tail, tail, 1, 1, 8, 8)
    t.data_move(once, tail, 0, 1, 3, 0, 0)
    t.expect(first, np.repeat([10, 11, 12], 8))
    t.expect(second, np.repeat([20, 22, 24], 8))
    t.expect(once, [1] * 24)
    t.verify()


def test_18_the_soc_may_be_set_late_or_differ_from_the_profile(t):
    tik.Tik(tik.Dprofile("v100", "cloud")).Tensor("int8", (262144,), UB, "full")
    tik.set_current_compile_soc_info("Ascend910")
    tik.Tik(tik.Dprofile("v100", "mini")).Tensor("int8", (262144,), UB, "full")
    t.Tensor("int8", (tik.get_soc_spec("UB_SIZE"),), UB, "full")
    with pytest.raises(KernelError, match=r"available buffer size\(0B\)"):
        t.Tensor("int8", (1,), UB, "more")


def test_19_stride_conventions(t):
    x = np.arange(1, 49, dtype=F32).reshape(6, 8)
    src, zeros = t.put(x), np.zeros(8)
    t.data_move(dst := t.new(F32, 24), src, 0, 2, 1, 2, 1)
    t.expect(dst, [x[0], zeros, x[3]])
    t.tensor_mov(dst := t.new(F32, 32), src, "", 2, 1, 2, 1)
    t.expect(dst, [x[0], zeros, zeros, x[2]])
    t.vec_abs(8, dst := t.new(F32, 24), src, 2, 2, 1)
    t.expect(dst, [x[0], zeros, x[1]])
    t.vcadd(8, dst := t.new(F32, 3), src, 2, 2, 1, 1)
    t.expect(dst, [x[0].sum(), 0, x[1].sum()])
    t.verify()


def test_20_keyword_calls(t):
    x = noise(0, 128)
    gm, ub = t.gm(x), t.Tensor(dtype="float16", shape=(128,), scope=UB, name="ub")
    with t.for_range(begint=0, endt=1, name="i", thread_num=2, dtype="int64"):
        t.data_move(dst=ub, src=gm, sid=0, nburst=1, burst=8, src_stride=0, dst_stride=0)
    strides = {"dst_rep_stride": 8, "src_rep_stride": 8}
    t.vec_muls(mask=128, dst=ub, src=ub, scalar=2, repeat_times=1, **strides)
    t.expect(ub, 2 * x)
    t.verify()


@pytest.mark.parametrize("view", ["float32", "uint16"])
def test_start_debug_writes_an_input_back_and_a_call_does_not(view):
    t = tik.Tik()
    x, y = (t.Tensor("float32", (16,), tik.scope_gm, name) for name in "xy")
    ub = t.Tensor("float32", (16,), tik.scope_ubuf, "ub")
    t.data_move(ub, x, 0, 1, 2, 0, 0)
    t.data_move(y, ub, 0, 1, 2, 0, 0)
    t.data_move(x.reinterpret_cast_to(view), ub[8:].reinterpret_cast_to(view), 0, 1, 1, 0, 0)
    kernel, data, first = t.BuildCCE("shift", [x], [y]), np.arange(16, dtype=F32), [*range(16)]
    assert kernel(data).tolist() == data.tolist() == first
    assert t.tikdb.start_debug({"x": data})[0].tolist() == first
    assert data.tolist() == first[8:] * 2
