"""Indexing, slots, aliasing and valid shapes."""

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pypto_jax as pypto
from tests.support import counting, line_of

FP32, INT32 = pypto.DT_FP32, pypto.DT_INT32


def test_assembling_a_row_keeps_the_rest(run):
    def kernel(out):
        pypto.assemble(pypto.ones(1, 8), [2, 0], out)

    assert run(kernel, np.full((4, 8), 7, np.float32)).sum() == 176


def test_an_overhanging_view_does_not_shift(run):
    def kernel(x, at):
        return pypto.view(x, [4], [8]), pypto.fillpad(pypto.view(x, [4], [at[0]]), value=-1)

    constant, moving = run(kernel, counting(10), np.int32([8]))
    assert_array_equal(constant, [8, 9])
    assert_array_equal(moving, [8, 9, -1, -1])


def test_padding_never_reaches_a_maximum_or_a_product(run):
    def largest(x):
        best = pypto.full([1], float("-inf"), FP32)
        for i in pypto.loop(0, 10, 8):
            best[:] = pypto.maximum(best, pypto.amax(pypto.view(x, [8], [i]), 0, True))
        return best

    def product(a, b):
        total = pypto.zeros(16, 16)
        for k in pypto.loop(0, 384, 256):
            left, right = pypto.view(a, [16, 256], [0, k]), pypto.view(b, [256, 16], [k, 0])
            total[:] = total + pypto.matmul(left / left, right / right, FP32)
        return total

    assert_array_equal(run(largest, np.full(10, -5, np.float32)), [-5])
    assert (run(product, jnp.ones((16, 384)), jnp.ones((384, 16))) == 384).all()


def test_each_op_rounds_to_its_dtype_and_products_accumulate_in_fp32(run):
    assert run(lambda x: pypto.cast(x + 1, FP32), jnp.full(1, 256, jnp.bfloat16))[0] == 256
    assert run(lambda x: pypto.cast(x + 1, FP32), jnp.full(1, 2048, jnp.float16))[0] == 2048
    a = jnp.ones((16, 4096), jnp.float16)
    assert (run(lambda a, b: pypto.matmul(a, b, FP32), a, a.T) == 4096).all()


def test_the_add_and_subtract_rounding_trick_survives(run):
    assert_array_equal(run(lambda x: x + 12582912.0 - 12582912.0, jnp.array([1.3, 2.7])), [1, 3])


def test_division_by_a_scalar_or_a_column_is_correctly_rounded(run):
    x = (counting(200, 1) + 1) * np.ones(64, np.float32)
    by_scalar, by_column = run(lambda x: (x / 41.0, x / x[:, 0:1]), x)
    assert_array_equal(by_scalar, x / np.float32(41))
    assert (by_column == 1).all()


KEYS = [
    np.s_[1:3],
    np.s_[-1],
    np.s_[1, 2],
    np.s_[..., 1:-1],
    np.s_[:2, ..., 3],
    np.s_[1, :, -2:],
]


def test_reading_and_writing_by_key_match_numpy(run):
    def kernel(x, outs):
        for key, out in zip(KEYS, outs, strict=True):
            out[key] = x[key] + 1

    x = counting(4, 3, 5)
    outs = [np.zeros_like(x) for _ in KEYS]
    run(kernel, x, outs)
    for key, out in zip(KEYS, outs, strict=True):
        expected = np.zeros_like(x)
        expected[key] = x[key] + 1
        assert_array_equal(out, expected)


def test_only_the_starts_of_a_written_slice_count(run):
    def kernel(out):
        out[1:, 1:2] = pypto.ones(1, 2)
        out[2:3, 0:2] = 5.0

    assert_array_equal(run(kernel, np.zeros((3, 3), np.float32)), [[0, 0, 0], [0, 1, 1], [5, 5, 0]])


def test_elements_are_scalars_and_reads_past_the_end_do_not_trap(run):
    def kernel(table, out):
        for i in pypto.loop(4):
            out[i, 0] = table[i] * 2 + i

    assert_array_equal(
        run(kernel, np.int32([5, 6, 7]), np.zeros((4, 1), np.int32)).T, [[10, 13, 16, 3]]
    )


def test_a_tensor_as_the_stop_gathers_and_scatters(run):
    def kernel(x, index, out):
        out[0:index] = x[0:index] * 2

    out = run(kernel, counting(4), np.int32([3, 1]), np.zeros(4, np.float32))
    assert_array_equal(out, [0, 2, 0, 6])


@pytest.mark.parametrize(
    "key, message",
    [
        (np.s_[::2], "no step"),
        (True, "not bool"),
        (np.s_[0, 0, 0], "too many entries"),
        (np.s_[2:2], "is empty"),
        (np.s_[0, 0], "DT_INT32"),
        (pypto.tensor([1], INT32), "not Tensor"),
    ],
)
def test_bad_keys(key, message):
    with pytest.raises(pypto.KernelError, match=message):
        pypto.ones(4, 4)[key]


def test_a_slice_must_have_a_constant_length():
    def kernel(x):
        for i in pypto.loop(4):
            x[0 : i + 1]

    with pytest.raises(pypto.KernelError, match="not a constant") as caught:
        pypto.jit(kernel)(counting(4))
    assert caught.value.where.line == line_of(kernel, "x[0 : i + 1]")


def test_a_slot_is_seen_by_every_name_but_not_by_earlier_results(run):
    def kernel(x):
        a = x + 0
        same, earlier, piece = a, a + 0, a[0:2]
        a[:] = a * 2
        piece[:] = piece + 100
        return same, earlier, piece

    same, earlier, piece = run(kernel, counting(3))
    assert_array_equal([same, earlier], [[0, 2, 4], [0, 1, 2]])
    assert_array_equal(piece, [100, 101])


def test_a_local_takes_the_type_and_extent_of_its_new_content(run):
    def kernel(x):
        local, blank = pypto.zeros(2, 2, dtype=INT32), pypto.Tensor()
        local[:] = pypto.view(pypto.cast(x, pypto.DT_BF16), [4], [1])
        blank.move(local)
        return blank

    result = run(kernel, counting(3))
    assert result.dtype == jnp.bfloat16 and result.tolist() == [1, 2]


def test_a_parameter_takes_only_the_valid_region_and_keeps_its_dtype(run):
    def kernel(x, out):
        out[:] = pypto.view(x, [4], [1])

    assert_array_equal(run(kernel, counting(3), np.full(4, 9, np.float32)), [1, 2, 9, 9])
    with pytest.raises(pypto.KernelError, match="DT_FP32 tensor cannot be written into a DT_FP16"):
        run(kernel, counting(3), np.zeros(4, np.float16))


def test_a_declaration_in_a_loop_is_fresh_each_time(run):
    def kernel(out):
        for i in pypto.loop(3):
            scratch = pypto.tensor([3], FP32)
            scratch[i : i + 1] = pypto.ones(1)
            out[i] = scratch

    assert_array_equal(run(kernel, np.full((3, 3), 9, np.float32)), np.eye(3))


def test_an_extent_is_carried_from_one_iteration_to_the_next(run):
    def kernel(x, out):
        last = pypto.zeros(4)
        for i in pypto.loop(3):
            out[i] = last.valid_shape[0]
            last[:] = pypto.view(x, [4], [0], valid_shape=[i + 1])

    assert_array_equal(run(kernel, counting(4), np.zeros(3, np.int32)), [4, 1, 2])


def test_an_explicit_extent_may_widen_again(run):
    def kernel(x):
        return pypto.view(pypto.view(x, [4], [0], valid_shape=[1]), [4], [0], valid_shape=[3])

    assert_array_equal(run(kernel, counting(4)), [0, 1, 2])


def test_rebinding_an_output_writes_nothing_and_warns(run):
    def kernel(x, y):
        y = x + 1  # noqa: F841

    y = np.zeros(2, np.float32)
    with pytest.warns(pypto.KernelWarning, match=r"`y\[:\] = \.\.\.`") as caught:
        assert run(kernel, counting(2), y) is None
    assert (caught[0].filename, caught[0].lineno) == (__file__, line_of(kernel, "y = x + 1"))
    assert_array_equal(y, [0, 0])


@pytest.mark.filterwarnings("error")
def test_rebinding_an_input_is_no_fault(run):
    def kernel(x, y):
        x = x * 2
        y[:] = x

    assert_array_equal(run(kernel, counting(2), np.zeros(2, np.float32)), [0, 2])


ANNOTATIONS = [
    pypto.Tensor,
    pypto.Tensor(),
    pypto.Tensor[...],
    pypto.tensor([], FP32),
    pypto.Tensor([...], FP32),
    pypto.Tensor[[...], FP32],
    pypto.Tensor[(2, 3), FP32],
    pypto.Tensor[[pypto.STATIC, ...]],
    pypto.Tensor([7, 7], INT32, format=pypto.TileOpFormat.TILEOP_NZ),
    pypto.Tensor[[2, 3], FP32, {"format": pypto.TileOpFormat.TILEOP_NZ}],
    pypto.Tensor[[2, 3], FP32, pypto.TileOpFormat.TILEOP_NZ],
    "pypto.Tensor([pypto.STATIC, 3], FP32)",
]


@pytest.mark.parametrize("annotation", ANNOTATIONS, ids=map(str, range(len(ANNOTATIONS))))
def test_shape_and_dtype_come_from_the_argument(annotation):
    def kernel(x: annotation):
        return [type(size) for size in x.shape], list(x.shape), x.dtype, x.dim

    assert pypto.frontend.jit()(kernel)(counting(2, 3)) == ([int, int], [2, 3], FP32, 2)


@pytest.mark.parametrize("marker", [pypto.DYNAMIC, pypto.DYN, -1])
def test_a_dynamic_axis_reads_as_a_symbolic_scalar(run, marker):
    def kernel(x: pypto.Tensor([marker, 3], FP32)):
        rows = x.shape[0]
        assert isinstance(rows, pypto.SymbolicScalar) and f"{x} {rows}"
        chex.assert_shape(x, (None, 3))
        chex.assert_shape(x, (int(rows), 3))
        chex.assert_rank(x, 2)
        chex.assert_type(x, float)
        return pypto.full([rows.min(4)], 1.0 / rows, FP32)

    assert_array_equal(run(kernel, counting(2, 3)), [0.5] * 2)
    assert_array_equal(run(kernel, counting(8, 3)), [0.125] * 4)


def test_properties():
    a, b = pypto.Tensor([2, 3], pypto.DT_BF16, "a"), pypto.tensor([1])
    a.name = "renamed"
    a.set_cache_policy(pypto.CachePolicy.PREFETCH, True)
    assert (a.name, a.dim, a.format, b.dtype) == ("renamed", 2, pypto.TileOpFormat.TILEOP_ND, FP32)
    assert a.id != b.id and a.shape is not a.shape and a.valid_shape == [2, 3]
    assert [t.get_cache_policy(pypto.CachePolicy.PREFETCH) for t in (a, b)] == [True, False]
    with pytest.raises(AttributeError, match="pypto.cast"):
        a.to(FP32)
    with pytest.raises(pypto.KernelError, match="at most 8 axes"):
        pypto.tensor([1] * 9)


def test_tensors_do_not_cross_a_kernels_border_unnoticed():
    outside, leaked = pypto.ones(2), []
    with pytest.raises(pypto.KernelError, match="made outside the kernel"):
        pypto.jit(lambda x: x + outside)(counting(2))
    pypto.jit(lambda x: leaked.append(x + 1))(counting(2))
    with pytest.raises(pypto.KernelError, match="only inside the kernel"):
        leaked[0] + 1
