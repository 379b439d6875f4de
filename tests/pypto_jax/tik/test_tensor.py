"""Declaring tensors: every parameter and rule of the manual's page."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pypto_jax import KernelError, KernelWarning, tik
from tests.pypto_jax.tik.bench import Bench, noise

GM, UB, L1, L1OUT = tik.scope_gm, tik.scope_ubuf, tik.scope_cbuf, tik.scope_cbuf_out
DTYPES = [
    "uint8",
    "int8",
    "uint16",
    "int16",
    "float16",
    "uint32",
    "int32",
    "float32",
    "uint64",
    "int64",
]


def message(declare):
    with pytest.raises(RuntimeError) as caught:
        declare()
    assert isinstance(caught.value, KernelError) and caught.value.where.file == __file__
    return str(caught.value)


def test_a_tensor_larger_than_its_buffer(t):
    text = message(lambda: t.Tensor("int8", (1025 * 1024,), name="data_a", scope=L1))
    assert text == "Applied buffer size(1049600B) more than available buffer size(1048576B)."


def test_a_tensor_used_after_its_scope(t):
    data_a = t.Tensor("float16", (128,), name="data_a", scope=GM)
    with t.new_stmt_scope():
        data_a_l1 = t.Tensor("float16", (128,), name="data_a_l1", scope=L1)
    text = message(lambda: t.data_move(data_a_l1, data_a, 0, 1, 128 // 16, 0, 0))
    assert text == "This tensor is not defined in this scope."


def test_space_is_freed_when_a_scope_ends(t):
    t.Tensor("int8", (124 * 1024,), name="data_a", scope=UB)
    with t.for_range(0, 2):
        t.Tensor("int8", (62 * 1024,), name="data_a_ub1", scope=UB)
        t.Tensor("int8", (62 * 1024,), name="data_a_ub2", scope=UB)
    assert message(lambda: t.Tensor("int8", (125 * 1024,), name="data_b_ub", scope=UB)) == (
        "Tensor data_b_ub applies buffer size(128000B) more than available buffer size(126976B)."
    )
    t.Tensor("int8", (124 * 1024,), name="data_b_ub", scope=UB)
    t.BuildCCE(kernel_name="fits", inputs=[], outputs=[])
    assert np.array_equal(t.tikdb.start_debug({}), [[0]])


@pytest.mark.parametrize(
    ("scope", "dtype", "unit", "total"),
    [
        (UB, "int8", 32, 253952),
        (L1, "int8", 512, 1048576),
        (L1OUT, "float16", 512, 262144),
        (L1OUT, "float32", 1024, 262144),
    ],
)
def test_alignment_counts_against_capacity(t, scope, dtype, unit, total):
    t.Tensor(dtype, (1,), scope, "first")
    rest = (total - unit) // np.dtype(dtype).itemsize
    assert f"available buffer size({total - unit}B)" in message(
        lambda: t.Tensor(dtype, (rest + 1,), scope, "second")
    )
    t.Tensor(dtype, (rest,), scope, "second")


def test_double_buffering_doubles_the_space(t):
    with t.for_range(0, 4, thread_num=2):
        t.Tensor("int8", (124 * 1024,), UB, "half")
        assert "available buffer size(0B)" in message(lambda: t.Tensor("int8", (1,), UB, "more"))


def test_every_dtype_moves_bit_for_bit_through_ub_and_l1():
    t = Bench()
    for dtype in DTYPES:
        data = noise(0, 256, "uint8").view(dtype)
        ub = t.new(dtype, data.shape)
        t.data_move(ub, t.put(data, L1), 0, 1, 8, 0, 0)
        t.expect(ub, data)
    t.verify()


def test_attributes_and_the_kinds_of_dimension(t):
    x = t.Tensor("float32", [2, 4.0, np.int64(3), 1, 1, 1, 1, 2], UB, "_x9", True)
    assert (x.shape, x.size, x.dtype) == ([2, 4, 3, 1, 1, 1, 1, 2], 48, "float32")
    assert (x.name, x.scope, type(x.shape[1])) == ("_x9", UB, int)
    assert isinstance(x, tik.Tensor)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"dtype": "float64"}, "not a TIK dtype"),
        ({"dtype": "bool"}, "not a TIK dtype"),
        ({"shape": 8}, "list or a tuple"),
        ({"shape": (1,) * 9}, "1 to 8 dimensions"),
        ({"shape": ()}, "1 to 8 dimensions"),
        ({"shape": (0,)}, "at least 1"),
        ({"shape": (2.5,)}, "whole number"),
        ({"shape": ("8",)}, "must be a number"),
        ({"scope": "ub"}, "not a scope"),
        ({"name": "9lives"}, "not a valid name"),
        ({"name": "a-b"}, "not a valid name"),
        ({"name": "é"}, "not a valid name"),
        ({"name": 3}, "must be a string"),
        ({"name": "__fake_tensor"}, "may not be named"),
        ({"scope": UB, "is_workspace": True}, "is_workspace needs tik.scope_gm"),
        ({"scope": L1, "is_atomic_add": True}, "is_atomic_add needs tik.scope_gm"),
        ({"is_workspace": "yes"}, "True or False"),
        ({"max_mem_size": 64}, "takes 32 bytes"),
        ({"init_value": 1}, "reserved"),
    ],
)
def test_a_bad_parameter_is_named(t, changes, text):
    parameters = {"dtype": "float32", "shape": (8,), "scope": GM, "name": "x"} | changes
    assert text in message(lambda: t.Tensor(**parameters))


def test_no_gm_tensor_inside_a_loop(t):
    with t.for_range(0, 2), t.if_scope(True):
        assert "inside a for_range" in message(lambda: t.Tensor("int8", (8,), GM, "x"))


def test_a_name_in_use_is_a_warning(t):
    t.Tensor("int8", (8,), GM, "x")
    with pytest.warns(KernelWarning, match="still in use"):
        t.Tensor("int8", (8,), GM, "x")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            with t.new_stmt_scope():
                t.Tensor("int8", (8,), UB, "__fake_tensor")
        t.Tensor("int8", (8,), UB, "y")
    with pytest.warns(KernelWarning, match="still in use"):
        t.Tensor("int8", (8,), UB, "y")


def test_rules_of_max_mem_size_and_workspaces(t):
    n = t.Scalar(init_value=8)
    t.Tensor("float32", (8,), GM, "exact", max_mem_size=32)
    work = t.Tensor("float32", (8,), GM, "work", is_workspace=True)
    assert "needs max_mem_size" in message(lambda: t.Tensor("int8", (n,), GM, "w", False, True))
    assert "multiple of 4" in message(lambda: t.Tensor("int32", (n,), UB, "u", max_mem_size=34))
    assert "an integer" in message(lambda: t.Tensor("int8", (t.Scalar("float32"),), UB, "u"))
    assert "is a workspace" in message(lambda: t.BuildCCE("k", [work], []))
    assert "is a workspace" in message(lambda: t.BuildCCE("k", [], [work]))


def doubling(t, **limit):
    """`y = 2 * x` for `8 * rows` elements, through UB and a workspace of run-time shapes."""
    rows = t.InputScalar("int32", "rows")
    x, y = (t.Tensor("float32", (rows, 8), GM, name) for name in "xy")
    work = t.Tensor("float32", (rows * 8,), GM, "work", is_workspace=True, max_mem_size=4096)
    ub = t.Tensor("float32", (rows, 8), UB, "ub", **limit)
    t.data_move(ub, x, 0, 1, rows, 0, 0)
    t.data_move(work, ub, 0, 1, rows, 0, 0)
    t.vec_add(8, ub, ub, ub, rows, 1, 1, 1)
    t.data_move(y, ub, 0, 1, rows, 0, 0)
    return t.BuildCCE("doubling", [x], [y], flowtable=[rows])


@pytest.mark.parametrize("limit", [{}, {"max_mem_size": 256}])
def test_shapes_known_only_at_run_time(t, limit):
    kernel, x = doubling(t, **limit), noise(0, (5, 8), "float32")
    np.testing.assert_array_equal(t.tikdb.start_debug({"x": x, "rows": 5})[0], 2 * x)
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    traced = jax.jit(lambda x, rows: kernel(x, rows, out=out))(x, 3)
    np.testing.assert_array_equal(traced, 2 * x * (np.arange(5) < 3)[:, None])
    assert "size of the output `y`" in message(lambda: kernel(x, jnp.int32(3)))


@pytest.mark.parametrize("rows", [9, np.int32(9)])
def test_a_run_time_shape_past_max_mem_size(t, rows):
    kernel, x = doubling(t, max_mem_size=256), noise(0, (9, 8), "float32")
    out = np.ones_like(x)
    assert message(lambda: kernel(x, rows, out=out)) == "The space required exceeds max_mem_size"
    assert (out == 1).all()


def test_run_time_shapes_share_the_capacity(t):
    n = t.InputScalar("int32", "n")
    t.Tensor("int8", (n,), UB, "varying")
    t.Tensor("int8", (200 * 1024,), UB, "fixed")
    kernel = t.BuildCCE("k", [n], [])
    assert kernel(48 * 1024) == ()
    assert message(lambda: kernel(48 * 1024 + 1)) == (
        "Tensor fixed applies buffer size(204800B) more than available buffer size(204768B)."
    )
    assert "more UB space" in message(lambda: kernel(np.int32(49 * 1024)))


@pytest.mark.parametrize("is_atomic_add", [False, True])
def test_is_atomic_add_zeroes_even_a_given_output(t, is_atomic_add):
    x = t.Tensor("float32", (8,), GM, "x")
    y = t.Tensor("float32", (16,), GM, "y", is_atomic_add=is_atomic_add)
    ub = t.Tensor("float32", (8,), UB, "ub")
    t.data_move(ub, x, 0, 1, 1, 0, 0)
    t.data_move(y, ub, 0, 1, 1, 0, 0)
    got = t.BuildCCE("k", [x], [y])(jnp.arange(8.0), out=jnp.full(16, 7.0))
    assert got.tolist() == [*range(8)] + [0 if is_atomic_add else 7] * 8


@pytest.mark.parametrize(
    ("soc", "figures"),
    [
        (("Ascend310",), (2, 253952, 1048576, 262144)),
        (("Ascend910",), (32, 262144, 1048576, 262144)),
        (("Ascend310P3",), (8, 262144, 1048576, 262144)),
        (("Ascend310P3", "VectorCore"), (7, 262144, 0, 0)),
        (("Ascend910B4",), (20, 196608, 524288, 131072)),
        (("Ascend310B1",), (1, 253952, 1048576, 131072)),
    ],
)
def test_the_six_product_families(t, soc, figures):
    tik.set_current_compile_soc_info(*soc)
    keys = "SOC_VERSION", "CORE_NUM", "UB_SIZE", "L1_SIZE", "L0C_SIZE"
    assert tuple(map(tik.get_soc_spec, keys)) == (soc[0], *figures)
    for scope, size in zip((UB, L1, L1OUT), figures[1:], strict=True):
        too_large = message(lambda: t.Tensor("int8", (size + 1,), scope, "x"))  # noqa: B023
        assert too_large.endswith(f"available buffer size({size}B).")


def test_indexing_and_reinterpretation():
    t, data = Bench(), np.arange(64, dtype=np.int32).reshape(4, 16)
    x, (one, four) = t.put(data), t.unknown(1, 4)
    views = [x[20], x[1, 4], x[-1], x[-3, -12], x[one, four], x[1, :], x[8:][3], x[1:3, 4:8][5]]
    views += [x.reshape((8, -1))[2, 4], x.flatten()[21:], x[2:, 1:][one, four]]
    t.expect_values(views, [20, 20, 63, 20, 20, 16, 11, 37, 20, 21, 53], "int32")
    assert (x[1:3, 4:8].shape, x[5].shape, x[one : one + 8].shape) == ((2, 4), (1,), (8,))
    halves, longs = x.reinterpret_cast_to("uint16"), x.reinterpret_cast_to("int64")
    assert (halves.shape, longs.shape) == ((4, 32), (4, 8))
    t.expect_values([halves[1, 2], longs[1]], [17, 3 << 32 | 2])
    halves[1] = 1
    x[0, 2].reinterpret_cast_to("int64").set_as(-1)
    data = data.copy()
    data[0, :4] = 65536, 1, -1, -1
    t.expect(x, data)
    t.verify()


def test_documented_reinterpretations(t):
    assert t.Tensor("float16", (128,), UB, "a").reinterpret_cast_to("float32").size == 64
    column = t.Tensor("float16", (128, 1), UB, "b")
    assert message(lambda: column.reinterpret_cast_to("float32")) == (
        "Last dimension can't be divided."
    )


def test_a_gm_argument_seen_in_narrower_units(t):
    x, y = (t.Tensor("float32", (16,), GM, name) for name in "xy")
    ub = t.Tensor("uint8", (32,), UB, "ub")
    t.data_move(ub, x.reinterpret_cast_to("uint8")[3], 0, 1, 1, 0, 0)
    t.data_move(y.reinterpret_cast_to("uint8")[6], ub, 0, 1, 1, 0, 0)
    data, expected = noise(0, 16, "float32"), np.ones(16, np.float32)
    expected.view(np.uint8)[6:38] = data.view(np.uint8)[3:35]
    got = t.BuildCCE("k", x, y)(data, out=np.ones(16, np.float32))
    assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "uint64"])
def test_a_slice_between_run_time_ends_may_have_a_known_length(t, dtype):
    x, start = t.Tensor("float32", (4096,), UB, "x"), t.Scalar(dtype, init_value=1) // 2 * 64
    assert x[start : start + 128].shape == (128,)
