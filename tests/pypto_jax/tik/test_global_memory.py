"""GM tensors whose declared size bounds nothing, and lists of addresses."""

import jax
import numpy as np
import pytest

from pypto_jax import KernelError, KernelWarning, tik

GM, UB = tik.scope_gm, tik.scope_ubuf


def copy(source, target, count=4):
    t = tik.Tik()
    x, y = t.Tensor("float32", (source,), GM, "x"), t.Tensor("float32", (target,), GM, "y")
    with t.new_scope():
        ub = t.Tensor("float32", (8 * count,), UB, "ub")
        for k in range(count):
            t.data_move(ub[8 * k], x[8 * k], 0, 1, 1, 0, 0)
        t.data_move(y, ub, 0, 1, count, 0, 0)
    return t.BuildCCE("copy", [x], [y])


@pytest.mark.parametrize("declared", [1, 8])
def test_a_placeholder_takes_the_size_of_its_array(declared):
    x, kernel = np.arange(32, dtype=np.float32), copy(declared, declared)
    np.testing.assert_array_equal(kernel.check(x, out=jax.ShapeDtypeStruct((32,), x.dtype)), x)
    told = pytest.raises if declared == 1 else pytest.warns
    with told(
        (KernelError, KernelWarning)[declared > 1],
        match=r"(?s)writes up to element 31 of `y`.*out=",
    ):
        kernel(x)


def test_a_placeholder_output_that_is_passed_at_run_time_is_an_error(t):
    y, at = t.Tensor("int32", (1,), GM, "y"), t.InputScalar("int32", "at")
    ub = t.Tensor("int32", (8,), UB, "ub")
    t.vec_dup(8, ub, 5, 1, 8)
    t.data_move(y[at], ub, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("fives", [at], [y])
    assert kernel(np.int32(0)).tolist() == [5]
    with pytest.raises(KernelError, match="declared with one element"):
        kernel(np.int32(8))


def test_a_read_past_the_end_runs_and_the_checked_run_reports_it():
    x, kernel = np.arange(1, 11, dtype=np.float32), copy(10, 32)
    np.testing.assert_array_equal(kernel(x), np.pad(x, (0, 22)))
    with pytest.raises(KernelError, match="reads elements 16 to 23 of `x`, which has 10"):
        kernel.check(x)


def test_of_two_tensors_with_one_name_the_later_is_the_argument(t):
    t.Tensor("int32", (64,), GM, "x")
    with pytest.warns(match="still in use"):
        x = t.Tensor("int32", (8,), GM, "x")
    t.BuildCCE("same", [x], [x])
    assert t.tikdb.start_debug({"x": np.arange(8, dtype=np.int32)})[0].tolist() == [*range(8)]


def doubling():
    """Doubles the second block of each of `count` arrays, through one list in UB."""
    t = tik.Tik()
    xs, ys = (t.TensorAddrList(4, GM, name) for name in ("xs", "ys"))
    count, addresses = t.InputScalar("int32", "count"), t.TensorAddrList(4, UB, "addresses")
    with t.for_range(0, count) as i:
        ub = t.Tensor("float16", (16,), UB, "ub")
        t.data_move(addresses, xs, 0, 1, 1, 0, 0)
        t.data_move(ub, addresses[i].value + 16, 0, 1, 1, 0, 0)
        t.vec_add(16, ub, ub, ub, 1, 0, 0, 0)
        t.data_move(addresses, ys, 0, 1, 1, 0, 0)
        t.data_move(addresses[i].value + i + 1, ub, 0, 1, 1, 0, 0)
    t.BuildCCE("doubling", [xs, count], [ys])
    return t


def test_a_list_of_addresses_takes_a_list_of_arrays():
    t, xs = doubling(), [np.arange(n, dtype=np.float16) + n for n in (32, 50, 33)]
    expected = [np.pad(2 * x[16:32], (k + 1, 3 - k), constant_values=1) for k, x in enumerate(xs)]
    ys = [np.ones(20, np.float16) for _ in xs]
    np.testing.assert_array_equal(
        t.tikdb.start_debug({"xs": xs, "count": 3, "ys": ys})[0], expected
    )
    assert all((y == 1).all() for y in ys)
    t.kernel(xs, np.int32(3), out=ys)
    np.testing.assert_array_equal(ys, expected)
    (fresh,) = jax.jit(lambda x: t.kernel([x], 1, out=[jax.ShapeDtypeStruct((17,), x.dtype)]))(
        xs[0]
    )
    assert fresh.tolist() == [0, *2 * xs[0][16:]]


def test_a_move_cannot_leave_its_listed_array_unnoticed():
    kernel, x = doubling().kernel, np.ones(32, np.float16)
    for count, ys in ((1, [np.zeros(1, x.dtype)]), (2, [np.zeros(32, x.dtype)])):
        with pytest.raises(KernelError, match="writes outside the array"):
            kernel([x, x], count, out=ys)
        assert not ys[0].any()
    with pytest.raises(KernelError, match="reads outside the array"):
        kernel.check([x[:8]], 1, out=[x.copy()])
    with pytest.raises(KernelError, match="takes a list of at most 4 arrays"):
        kernel([x], 1)


def test_a_finding_on_listed_arrays_names_the_lists():
    t = tik.Tik()
    xs, ys = (t.TensorAddrList(4, GM, name) for name in ("xs", "ys"))
    with t.for_range(0, 2, block_num=2) as core:
        addresses, ub = t.TensorAddrList(4, UB, "addresses"), t.Tensor("float16", (16,), UB, "ub")
        t.data_move(addresses, xs, 0, 1, 1, 0, 0)
        t.data_move(ub, addresses[0].value + 16 * core, 0, 1, 1, 0, 0)
        t.data_move(addresses, ys, 0, 1, 1, 0, 0)
        t.data_move(addresses[0].value, ub, 0, 1, 1, 0, 0)
    x, y = np.arange(32, dtype=np.float16), np.zeros(16, np.float16)
    (finding,) = t.BuildCCE("racing", [xs], [ys]).findings([x], out=[y])
    assert finding.kind == "race"
    assert "xs or ys" in str(finding)
    assert "listed arrays" not in str(finding)
