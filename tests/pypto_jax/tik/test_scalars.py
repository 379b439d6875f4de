"""Scalars, Exprs and the scalar instructions, against C's arithmetic."""

import math
import operator

import jax
import numpy as np
import pytest

from pypto_jax import KernelError, KernelWarning, tik
from tests.pypto_jax.tik.bench import Bench


def wrapped(value, dtype):
    return np.array(int(value) % 2**64, np.uint64).astype(dtype).item()


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


IN_C = {
    operator.truediv: quotient,
    operator.floordiv: quotient,
    operator.mod: lambda a, b: a - quotient(a, b) * b,
}
NAMES = "add sub mul truediv mod and_ or_ xor lt ge eq"
OPERATORS = [getattr(operator, name) for name in NAMES.split()]


@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [
        ("int8", -128, 7),
        ("int32", -1_000_003, -16),
        ("uint32", 2**32 - 5, 2**31 + 3),
        ("int64", -(2**40) - 1, 2**20 - 1),
        ("uint64", 2**64 - 3, 2**33 + 7),
    ],
)
def test_integer_operators_on_known_and_unknown_values(dtype, a, b):
    t = Bench()
    loaded = t.unknown(a, b, dtype=dtype)
    for x, y in (loaded, (loaded[0], b), (t.Scalar(dtype, init_value=a), b)):
        results = [op(x, y) for op in OPERATORS] + [x >> 3, x << 5, ~x, -x, x >> (y & 7), x // y]
        expected = [IN_C.get(op, op)(a, b) for op in OPERATORS]
        expected += [a >> 3, a << 5, ~a, -a, a >> (b & 7), quotient(a, b)]
        # Through a Scalar, so that the wrap is the store's and not the tensor's.
        stored = [t.Scalar(dtype, init_value=result) for result in results]
        wide = "uint64" if dtype == "uint64" else "int64"
        t.expect_values(stored, [wrapped(value, dtype) for value in expected], wide)
    t.verify()


def test_promotion_floats_and_conversion():
    t = Bench()
    byte, n = t.unknown(200, dtype="uint8"), t.unknown(-7)
    x, big = t.unknown(-2.75, dtype="float32"), t.unknown(2**63 + 2**40, dtype="uint64")
    values = [byte + byte, byte - 201, n / 2, n.astype("uint8"), t.Scalar("int32", init_value=x)]
    values += [
        x < n,
        tik.all(x < 0, n, True),
        tik.any(False, n > 0),
        tik.negate(n > 0),
        1 << (byte // 5),
    ]
    t.expect_values(values, [400, -1, -3, 249, -2, 0, 1, 0, 1, 2**40])
    floats = [n / 2.0, x * n + 1, 1 / x, x // 2, big, t.Scalar("float16", init_value=0.1)]
    expected = [
        -3.5,
        20.25,
        np.float32(1) / np.float32(-2.75),
        -2,
        2.0**63 + 2**40,
        np.float16(0.1),
    ]
    t.expect_values(floats, expected, "float32")
    t.verify()


def test_scalar_instructions():
    t = Bench()
    word, n = t.unknown(2**40 + 7, dtype="uint64"), t.unknown(-(2**62) + 1, dtype="int64")
    results = t.ScalarArray("int64", 7, init_value=5)
    t.scalar_countbit1(results[0], word)
    t.scalar_countbit0(results[1], word)
    t.scalar_countleading0(results[2], word)
    t.scalar_abs(results[3], n)
    t.scalar_sqrt(results[4], n)
    t.scalar_min(results[t.unknown(5)], n, 3)
    t.expect_values([*results], [4, 60, 23, 2**62 - 1, math.isqrt(2**62 - 1), -(2**62) + 1, 5])
    root, top, half = t.Scalar("float32"), t.Scalar("float32"), t.Scalar("float16")
    t.scalar_sqrt(root, 6.25)
    t.scalar_max(top, root, 3)
    t.scalar_conv("ceil", half, root + 2**-12)
    t.expect_values([root, top, half], [2.5, 3, 2.5 + 2**-9], "float32")
    t.verify()


def test_the_documented_table_of_scalar_conv():
    t = Bench()
    values = [1.8, 1.5, 1.2, 0.8, 0.5, 0.2, -0.2, -0.5, -0.8, -1.2, -1.5, -1.8, 1.4]
    table = {
        "round": [2, 2, 1, 1, 0, 0, 0, 0, -1, -1, -2, -2, 1],
        "floor": [1, 1, 1, 0, 0, 0, -1, -1, -1, -2, -2, -2, 1],
        "ceil": [2, 2, 2, 1, 1, 1, 0, 0, 0, -1, -1, -1, 2],
        "away-zero": [2, 2, 2, 1, 1, 1, -1, -1, -1, -2, -2, -2, 2],
        "to-zero": [1, 1, 1, 0, 0, 0, 0, 0, 0, -1, -1, -1, 1],
        "odd": [2, 1, 1, 1, 1, 0, 0, -1, -1, -1, -1, -2, 1],
    }
    source = t.put(np.array(values, np.float32))
    for mode, expected in table.items():
        out = t.new("int32", len(values))
        with t.for_range(0, len(values)) as i:
            t.scalar_conv(mode, n := t.Scalar("int32"), t.Scalar("float32", init_value=source[i]))
            out[i] = n
        t.expect(out, expected)
    t.verify()


def test_an_expr_is_evaluated_where_it_is_used():
    t = Bench()
    s = t.Scalar(init_value=1)
    e = s + 1
    other, long = t.Scalar(init_value=2), s
    for _ in range(12_000):
        long += s - other
    s.set_as(7)
    t.expect_values([e, long], [8, 60_007])
    t.verify()


def test_input_scalars_and_evaluates(t):
    n, scale = t.InputScalar("uint64", "n"), t.InputScalar("float32", "scale")
    pinned, y = t.Scalar("int32", init_value=1), t.Tensor("float32", (8,), tik.scope_gm, "y")
    ub = t.Tensor("float32", (8,), tik.scope_ubuf, "ub")
    t.vec_dup(8, ub, scale * (n % 10 + pinned), 1, 8)
    t.data_move(y, ub, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("k", [n], [y], flowtable=[scale], evaluates={pinned: 4})
    assert t.tikdb.start_debug({"n": 2**64 - 1, "scale": 0.5})[0][0] == 4.5
    assert kernel(np.uint64(2**64 - 1), scale=2)[0] == 18
    assert jax.jit(kernel)(13, 0.5)[0] == 3.5
    assert not jax.config.jax_enable_x64


def test_printing_in_order(t, capsys):
    values = t.Tensor("int64", (2,), tik.scope_ubuf, "values")
    with t.for_range(0, 2) as i:
        values[i] = 2**40 * i - 1
        t.printf("%s %d: %d | %.1f %x 100%%\n", "pass", i, values, i / 2.0, i + 254)
        t.tikdb.debug_print("'sum', int(values.sum() + i)")
    t.BuildCCE("k", [], [])
    t.tikdb.start_debug({})
    jax.effects_barrier()
    assert capsys.readouterr().out.splitlines() == [
        "pass 0: -1 0 | 0.0 fe 100%",
        "('sum', -1)",
        f"pass 1: -1 {2**40 - 1} | 0.5 ff 100%",
        f"('sum', {2**40 - 1})",
    ]


def _unset_findings(program, *args):
    t = tik.Tik()
    n, total = t.InputScalar("int32", "n"), t.Scalar("int32", "total")
    out, ub = (
        t.Tensor("int32", (8,), tik.scope_gm, "out"),
        t.Tensor("int32", (8,), tik.scope_ubuf, "ub"),
    )
    program(t, n, total)
    t.vec_dup(8, ub, total, 1, 8)
    t.data_move(out, ub, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("unset", [n], [out])
    return [[(f.kind, f.tensor) for f in kernel.findings(np.int32(arg))] for arg in args]


def test_a_checked_run_reports_a_scalar_that_is_read_before_it_is_set():
    def in_one_arm(t, n, total):
        with t.if_scope(n > 0):
            t.scalar_abs(total, n)

    def in_a_loop(t, n, total):
        with t.for_range(0, n):
            total.set_as(1)

    def from_the_last_pass(t, n, total):
        with t.for_range(0, n + 1) as i:
            inner = t.Scalar("int32", "total")
            with t.if_scope(i == 0):
                inner.set_as(1)
            total.set_as(inner)

    def in_an_array(t, n, total):
        entries = t.ScalarArray("int32", 2, "total")
        entries[1].set_as(3)
        total.set_as(entries[n])

    found = [("unwritten", "total")]
    assert _unset_findings(lambda t, n, total: total.set_as(total + 1), 0) == [found]
    for program in (in_one_arm, in_a_loop, in_an_array):
        assert _unset_findings(program, 0, 1) == [found, []]
    assert _unset_findings(from_the_last_pass, 0, 1) == [[], found]


def test_a_table_is_not_quietly_missed_by_a_value_of_the_run(recwarn):
    t, table = tik.Tik(), {1: 10, 3: 10}
    scalar = t.Scalar("int32", init_value=1)
    for look_up in (lambda: scalar in table, lambda: table.get(scalar + 2, 20)):
        with pytest.raises(KernelError, match="cannot look it up"):
            look_up()
    evaluates = dict([(scalar, 1)]) | {scalar: 1}  # noqa: C406
    assert evaluates[scalar] == 1 and not recwarn
    with pytest.warns(KernelWarning, match="matches only itself"):
        table.get(scalar, 20)
