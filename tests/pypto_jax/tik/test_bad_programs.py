"""Each fault is named at the user's line, as early as it can be known."""

import jax.numpy as jnp
import numpy as np
import pytest

from pypto_jax import KernelError, tik
from pypto_jax.tracing.ir.program import Expect
from tests.pypto_jax.tik.bench import Bench

BAD = {
    "t.vec_abs(64, f[1], f, 1, 8, 8)": "writes f at byte 4; UB needs a multiple of 32",
    "t.data_move(f, gm, 0, 1, 17, 0, 0)": "dst reaches elements 0 to 135 of f, which has 128",
    "t.data_move(f, gm[-129], 0, 1, 2, 0, 0)": "the index -129 of gm is outside",
    "t.vec_dup(64, f[72], 0, 1, 8)": "reaches elements 72 to 135",
    "t.vabs(9, f, f, 1, 1, 16, 8, 8)": "src reaches elements 0 to 128",
    "with t.for_range(0, 3) as i: t.vec_dup(64, f[i * 64], 0, 1, 8)": "elements 128 to 191",
    "with t.for_range(0, 2) as i: t.vec_dup(8, f[i * 4], 0, 1, 8)": "at byte 16",
    "with t.for_range(0, 2) as i: f[i - 1].set_as(0)": "elements -1 to -1",
    "f.reshape((2, 64))[0, 64].set_as(0)": "index 64 of f is outside [-64, 64)",
    "t.data_move(gm, gm, 0, 1, 1, 0, 0)": "no move goes from GM (gm) to GM (gm)",
    "t.data_move(f, gm, 16, 1, 1, 0, 0)": "sid is 16, outside its range [0, 15]",
    "t.data_move(f, gm, 0, 1, 0, 0, 0)": "burst is 0",
    "t.data_move(f, gm, 0, 1, 1.5, 0, 0)": "burst must be a whole number",
    "t.data_move(f, gm, 0, 1, 1)": "missing a required argument: 'src_stride'",
    "t.vec_add(64, f, gm, f, 1, 8, 8, 8)": "src0, gm, is in GM; it must be in UB",
    "t.vec_add(64, f, 1.0, f, 1, 8, 8, 8)": "src0 must be a Tensor",
    "t.vec_add(65, f, f, f, 1, 8, 8, 8)": "mask is 65, outside its range [1, 64]",
    "t.vec_add([1, 0], f, f, f, 1, 8, 8, 8)": "some of the 64 lanes",
    "t.vec_add(64, f, f, f, 0, 8, 8, 8)": "repeat_times is 0",
    "t.vec_add(64, f, f, f, 256, 0, 0, 0)": "repeat_times is 256",
    "t.vec_add(64, f, f, f, 1, 256, 8, 8)": "dst_rep_stride is 256",
    "t.vabs(64, f, f, 1, 1, 1, 8, 8, 2)": "stride_unit other than 0",
    "t.vec_not(64, f, f, 1, 8, 8)": "Use int16 or uint16",
    "t.vec_muls(64, f, f, t.Scalar('float16'), 1, 8, 8)": "scalar is a float16 Scalar",
    "t.vec_axpy(64, h, f, 1, 1, 8, 8)": "dst is float16 but src is float32",
    "t.vec_conv(64, 'floor', f, h, 1, 8, 4)": "no rounding mode 'floor'",
    "t.vec_conv(64, '', h, f.reinterpret_cast_to('int32'), 1, 4, 8)": "deqscale goes with",
    "t.vec_conv(64, '', h.reinterpret_cast_to('int8'), f, 1, 4, 8)": "no conversion from",
    "t.vec_ln_high_preci(128, h, h, t.new('float16', 2559), 2, 8, 8)": "needs 2560",
    "t.vec_ln_high_preci([3, 2**64 - 1], h, h, t.new('float16', 2079), 2, 8, 8)": "needs 2080",
    "t.vec_rec_high_preci(128, h, h, t.new('float16', 1023), 2, 8, 8)": "needs 1024",
    "t.vec_rec_high_preci(64, f, f, t.new('float32', 255), 2, 8, 8)": "needs 256",
    "t.matmul(f, h, h, 16, 16, 16)": "a, h, is in UB; it must be in L1",
    "t.h_add(f, f[:8], f)": "does not match",
    "t.call_module(f)": "call_module is not implemented",
    "t.scatter_vabs(9, [f], [f], 1, 0, 0)": "the mask covers 2 blocks, but a list has only 1",
    "t.load3dv1(h, h, [0] * 4, 4, 4, *[0] * 5, *[1] * 9, csize=1)": "layout with csize=1",
    "t.col2img(f, f, [0] * 4, 4, 4, *[0] * 4, 1, 1, 5, 1, 1, 1, 1)": "wider than the padded image",
    "t.printf('%d %d', s)": "2 conversions, but 1 values",
    "gm[0].set_as(1)": "is in GM; it must be in UB",
    "f[::2]": "step of 1",
    "f[0, 0]": "1 dimensions, but 2 indices",
    "f.reshape((3, 5))": "cannot take the shape",
    "f[t.Scalar('float32')]": "must be an integer",
    "1 if s > 0 else 2": "Use if_scope",
    "range(s)": "has no value while the program is recorded",
    "s / 0": "by zero",
    "for _ in range(200): s = s * s": "Keep the running value in a Scalar",
    "t.InputScalar().set_as(1)": "read-only",
    "t.ScalarArray(length=2)[2]": "reaches elements 2 to 2",
    "tik.Tik().Scalar(init_value=s)": "another Tik object",
    "with t.for_range(0, 2) as i: pass\ns.set_as(i)": "not defined in this scope",
    "with t.for_range(0, s): s.set_as(1)": "its endt depends on",
    "with t.for_range(0, 3, block_num=2): pass": "from 0 to 2",
    "with t.for_range(0, 2, block_num=2, thread_num=2): pass": "both block_num and thread_num",
    "with t.for_range(0, 2, thread_num=5): pass": "thread_num is 5",
    "with t.if_scope(s): pass\ns.set_as(1)\nwith t.else_scope(): pass": "straight after",
    "t.tik_break()": "no for_range",
    "t.BuildCCE('k', [f], [])": "must be GM tensors or InputScalars",
    "t.BuildCCE('k', [gm, gm], [])": "twice",
    "t.BuildCCE('k', [], [gm[8:]])": "is a slice",
    "t.BuildCCE('k', [gm] * 65, [])": "the most is 64",
    "s.set_as(t.InputScalar(name='n'))\nt.BuildCCE('k', [], [])": "n is in neither",
    "t.tikdb.start_debug({})": "Call BuildCCE first",
}


@pytest.mark.parametrize("source", BAD)
def test_refused_while_recording(source):
    t = Bench()
    names = {"t": t, "tik": tik, "s": t.Scalar(init_value=4)}
    names["gm"] = t.Tensor("float32", (128,), tik.scope_gm, "gm")
    names["f"] = t.Tensor("float32", (128,), tik.scope_ubuf, "f")
    names["h"] = t.Tensor("float16", (256,), tik.scope_ubuf, "h")
    with pytest.raises(KernelError) as caught:
        exec(compile(source, "operator.py", "exec"), names)
    assert BAD[source] in str(caught.value)
    assert caught.value.where == ("operator.py", source.count("\n") + 1)


def test_a_run_time_overrun_neither_shifts_nor_spreads():
    t, x = Bench(), np.arange(1, 33, dtype=np.float32)
    before, ub, after, gm = t.put(x), t.put(x), t.put(x), t.gm(x)
    late, early, far = t.unknown(24, -8, 2**31 - 8)
    t.data_move(read := t.new("float32", 16), gm[late], 0, 1, 2, 0, 0)
    t.expect(read, [*x[24:], *[0] * 8])
    for at, value in ((late, -1), (early, -2), (far, -3)):
        t.vec_dup(16, ub[at], value, 1, 8)
    t.expect(ub, [-2] * 8 + [*x[8:24]] + [-1] * 8)
    t.expect(before, x)
    t.expect(after, x)
    t.verify()


def test_run_time_rules_are_left_for_a_checked_run():
    t = Bench()
    ub, wrong, fine = t.new("float32", 128), t.Scalar(init_value=1), t.Scalar(init_value=8)
    t.vec_dup(fine, ub[fine], 0, 1, 8)
    t.vec_dup(wrong - 1, ub[wrong], 0, wrong - 1, 8)
    t.vec_dup(wrong + 64, ub[wrong], 0, 1, 8)
    t.BuildCCE("k", [], [])
    rules = [s for s in t.statements() if isinstance(s, Expect)]
    assert [(rule.condition, rule.describe(*rule.witnesses)[0]) for rule in rules] == [
        (0, "vec_dup: mask is 65, outside its range [1, 64]."),
        (0, "vec_dup writes x1 at byte 4; UB needs a multiple of 32 here."),
    ]


@pytest.mark.parametrize(
    ("feed", "text"),
    [
        ({"X": np.ones(32, np.float32), "n": 1}, "no entry for x"),
        (
            {"x": np.ones(32, np.float16), "n": 1},
            "`x` is declared float32, but its array is float16",
        ),
        ({"x": np.ones(32), "n": 1}, "`x`.*float64"),
        ({"x": np.ones(40, np.float32), "n": 1}, "`x` was given an array of 40 elements"),
        ({"x": np.ones(8, np.float32), "n": 1}, "`x` was given an array of 8 elements"),
        (
            {"x": np.ones(16, np.float32), "n": jnp.int32(3)},
            "`x` was given an array of 16 elements",
        ),
        ({"x": np.ones(32, np.float32), "n": 2**40}, "`n` is int32"),
        ({"x": np.ones(32, np.float32), "n": np.float32(1)}, "`n` is one int32"),
    ],
)
def test_a_bad_feed_is_named(t, feed, text):
    x, y = (t.Tensor("float32", (32,), tik.scope_gm, name) for name in "xy")
    n, ub = t.InputScalar("int32", "n"), t.Tensor("float32", (32,), tik.scope_ubuf, "ub")
    t.data_move(ub, x, 0, 1, 2, 0, 0)
    t.data_move(ub, x, 0, 1, n, 0, 0)
    t.data_move(y, ub, 0, 1, 4, 0, 0)
    t.BuildCCE("k", [x, n], [y])
    with pytest.raises(KernelError, match=text):
        t.tikdb.start_debug(feed)


def test_a_bad_call_is_named(t):
    x, y = (t.Tensor("float32", (8,), tik.scope_gm, name) for name in "xy")
    kernel, array = t.BuildCCE("k", [x], [y]), jnp.ones(8)
    for call, text in (
        (lambda: kernel(), "`x` is missing"),
        (lambda: kernel(array, array), "got 2 arguments"),
        (lambda: kernel(array, y=array), "`y=` is unexpected"),
        (lambda: kernel(array, out=[array, array]), "out= gives 2"),
        (lambda: kernel(array, workspace={"w": 1}), "workspace= gives 'w'"),
    ):
        with pytest.raises(KernelError, match=text):
            call()
    assert not array.is_deleted()
