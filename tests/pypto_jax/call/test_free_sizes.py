"""DYNAMIC axes and TIK's InputScalars are recorded and compiled once."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import KernelError, library, tik
from pypto_jax.kernels.cpu import loader
from pypto_jax.library import tik as operators

Rows = pypto.Tensor([pypto.DYNAMIC, ...])
Both = pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC, ...])
SIZES = (13, 1, 8, 0, 130, 131)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def facts(kernel, *args, **kwargs):
    return dict(kernel.explain(*args, **kwargs).facts)


@pytest.fixture
def compilations(monkeypatch):
    """The machine code of kernels, as LLVM compiles it."""
    loader.process()
    texts, compile_text = [], loader.compile_text
    monkeypatch.setattr(loader, "compile_text", lambda *a: texts.append(a) or compile_text(*a))
    return texts


def once(function, times=1):
    """A kernel that fails if its body runs more often."""
    runs = []

    @functools.wraps(function)
    def counted(*args):
        runs.append(None)
        assert len(runs) <= times
        return function(*args)

    return pypto.jit(counted)


def mean_of_rows(x: Rows, out):
    total = pypto.zeros(1, 5)
    for row in pypto.loop(0, x.shape[0], 8):
        total[:] = total + pypto.sum(pypto.view(x, [8, 5], [row, 0]), 0, keepdim=True)
    out[:] = total * (1.0 / pypto.max(x.shape[0], 1))


def unrolled(x: Rows, out: Rows):
    for row, count in pypto.loop_unroll(x.shape[0], unroll_list=[16, 4]):
        rows = count
        out[row:, :] = x[row : row + rows, :] * 2.0


def branched(x: Rows, out: Rows):
    for row in pypto.loop(x.shape[0]):
        tile = x[row : row + 1]
        if x.shape[0] % 2 == 0:
            tile = tile + 1.0
        out[row:] = tile


def reversed_through_a_workspace(x: Rows):
    n = x.shape[0]
    held, out = pypto.Tensor([n, 5], x.dtype), pypto.Tensor([n + 1, 5], x.dtype)
    for row in pypto.loop(0, n, 4):
        held[row:] = x[row : row + 4] + 1.0
    for row in pypto.loop(n):
        out[row:] = held[n - 1 - row : n - row]
    return out


def columns(x: Rows, out: Rows):
    flat, target = pypto.unsqueeze(x, 0), pypto.reshape(out, [out.shape[0] * 5], inplace=True)
    for at in pypto.loop(0, x.shape[0], 2):
        tile = pypto.view(flat, [1, 2, 5], [0, at, 0])
        pypto.assemble(pypto.reshape(pypto.neg(tile), [10]), [at * 5], target)


def outside(x: Rows, out: Rows):
    for row in pypto.loop(x.shape[0]):
        out[row:] = pypto.concat([pypto.zeros(2, 5), pypto.view(x, [1, 5], [row, 0])], 0)
        out[row:] = pypto.view(out, [3, 5], [row, 0], valid_shape=[3, 5])[2:3]


CASES = {
    mean_of_rows: (lambda n: [(1, 5)], lambda x: x.sum(0, keepdims=True) / max(len(x), 1)),
    unrolled: (lambda n: [(n, 5)], lambda x: x * 2),
    branched: (lambda n: [(n, 5)], lambda x: x + (len(x) % 2 == 0)),
    reversed_through_a_workspace: (lambda n: [], lambda x: np.vstack([x[::-1] + 1, [[0] * 5]])),
    columns: (lambda n: [(n, 5)], lambda x: -x),
    # What was stored past the end reads back as zeros.
    outside: (lambda n: [(n, 5)], lambda x: x * (np.arange(len(x)) < len(x) - 2)[:, None]),
}


@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_one_recording_serves_every_size_and_kind_of_call(body):
    # Each arm of a branch on sizes is a recording.
    times = 2 if body is branched else 1
    kernel, (shapes, expected) = once(body, times), CASES[body]
    for n in SIZES:
        x = normal(n, 5)
        got = kernel(x, *(np.ones(shape, np.float32) for shape in shapes(n)))
        np.testing.assert_allclose(got, expected(x), atol=1e-5)
    kernel = once(body, times)
    for n, call in ((3, kernel), (9, kernel), (10, jax.jit(kernel))):
        x = normal(n, 5)
        got = call(jnp.array(x), *map(jnp.ones, shapes(n)))
        np.testing.assert_allclose(got, expected(x), atol=1e-5)


@pytest.mark.cpu_form
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_one_machine_code_serves_every_size(compilations, array):
    @pypto.jit
    def scaled(x: Both, out: Both):
        flat, target = (pypto.reshape(t, [-1, 3], inplace=True) for t in (x, out))
        for row in pypto.loop(0, flat.shape[0], 8):
            target[row:] = flat[row : row + 8] * (3.0 + (array is np.array))

    for shape in ((2, 7, 3), (1, 1, 3), (5, 40, 3)):
        x = normal(*shape)
        got = scaled(array(x), array(np.zeros_like(x)))
        np.testing.assert_array_equal(got, x * np.float32(3 + (array is np.array)))
    assert len(compilations) == 1
    said = facts(scaled, array(x), array(x * 0))
    assert said["compiled"] == "once, for all free sizes"
    assert said["x.shape[0]"].startswith("free")


def test_a_size_that_the_body_needs_is_fixed_alone():
    recordings = []

    @pypto.jit
    def sums(x: Both, out: Rows):
        recordings.append(None)
        for row in pypto.loop(x.shape[0]):
            for column in range(x.shape[1]):
                pypto.atomic_add(x[row : row + 1, column : column + 1], [row, 0], out)

    for shape in ((4, 2), (9, 2), (9, 3), (2, 3)):
        x, out = normal(*shape), np.zeros((shape[0], 1), np.float32)
        np.testing.assert_allclose(sums(x, out), x.sum(1, keepdims=True), atol=1e-6)
    assert len(recordings) == 2
    said = facts(sums, x, out)
    assert said["x.shape[0]"] == "free"
    assert said["x.shape[1]"].startswith("fixed at 3 by")
    assert said["x.shape[1]"].endswith("for column in range(x.shape[1]):")


def python_numbers(n):
    k = 1 if n > 4 else 2
    return 1 / k + n**2 + math.ceil(n * 0.3) + {3: 7}.get(n, 0) + len(f"{n}")


def python_objects(n):
    mode = "long" if n > 4 else None
    steps = []
    if n % 2:
        steps.append(5)
    return (mode == "long") + sum(steps)


@pytest.mark.parametrize("formula", [python_numbers, python_objects])
def test_python_on_a_size_gives_what_it_does_on_a_number(formula):
    @pypto.jit
    def kernel(x: Rows):
        return pypto.full([1], formula(x.shape[0]), pypto.DT_FP32)

    for n in (3, 4, 5, 12):
        assert kernel(normal(n, 2))[0] == formula(n)


def numbers_of(formula, *lengths, times=9):
    def body(x: Rows):
        return pypto.full([1], formula(x.shape[0]), pypto.DT_FP32)

    kernel = once(body, times)
    return [kernel(normal(n, 2))[0] for n in lengths]


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: math.ceil(n / 8),
        lambda n: math.floor((n + 1) / 3),
        lambda n: sum(divmod(n, 5)),
        lambda n: 1.0 / n,
        lambda n: n * 0.5,
        lambda n: n * n * n * n % 7,
        lambda n: isinstance(n, int) + isinstance(n / 2, float),
    ],
)
def test_common_arithmetic_leaves_a_size_free(formula):
    lengths = 12, 16, 3, 49
    assert numbers_of(formula, *lengths, times=1) == [np.float32(formula(n)) for n in lengths]


@pytest.mark.parametrize("n, share, trips", [(50, 0.3, 15), (30, 0.1, 3), (100, 0.07, 8)])
def test_a_loops_index_is_compared_with_a_float_as_python_does(n, share, trips):
    @pypto.jit
    def marked(x: Rows):
        for i in pypto.loop(x.shape[0]):
            if i < x.shape[0] * share:
                x[i] = 1

    assert marked(np.zeros(n, np.int32)).sum() == trips


def test_only_the_arm_that_sizes_choose_runs():
    steps = []

    @pypto.jit
    def logged(x: Rows):
        steps.append("double" if x.shape[0] > 100 else "plain")
        if x.shape[0] > 100:
            steps.append("long")

    for n in (3, 4, 101, 200):
        logged(normal(n, 2))
    assert steps == ["plain", "double", "long"]


def test_a_quotient_of_sizes_counts_trips_as_on_the_chip():
    @once
    def marked(x: Rows):
        for i in pypto.loop(min((x.shape[0] + 3) / 4 - 1, 99)):
            x[i * (8 * x.shape[0] / x.shape[0] / 2)] = 1

    for n in (12, 14):
        assert np.flatnonzero(marked(np.zeros(n, np.int32))).tolist() == [*range(0, n - 4, 4)]


def test_a_quotient_cannot_be_both_whole_and_a_fraction():
    @pypto.jit
    def last(x: Rows):
        trips = x.shape[0] / 8
        for i in pypto.loop(trips):
            if i == trips - 1:
                x[i] = 1

    assert last(np.zeros(16, np.int32)).argmax() == 1
    with pytest.raises(KernelError, match="both as a whole number.*\n.*\n.*i == trips - 1"):
        last(np.zeros(12, np.int32))


def test_a_negative_size_counts_from_the_end_and_a_loop_that_does_not_run_sets_nothing():
    @pypto.jit
    def kernel(x: Rows):
        tile = x[x.shape[0] - 4]
        for _ in pypto.loop(x.shape[0] - 3):
            tile = x[0:2]
        return tile

    for n, expected in ((5, slice(2)), (3, -1)):
        np.testing.assert_array_equal(kernel(x := normal(n, 2)), x[expected])


def test_a_wrong_annotation_is_reported_with_this_calls_shape():
    @once
    def kernel(x: pypto.Tensor([pypto.DYNAMIC, 3])):
        pass

    for n in (4, 5):
        assert f"has shape [{n}, 2]" in kernel.findings(normal(n, 2))[0].cause


def test_whole_tensors_and_written_reshapes_keep_their_meaning():
    @pypto.jit
    def kernel(x: Rows):
        before = pypto.unsqueeze(x, 0)
        x[:] = x + 1.0
        return before[0] - x

    for n in (2, 3):
        np.testing.assert_allclose(kernel(normal(n, 4)), -np.ones((n, 4)), atol=1e-6)


def test_a_limit_on_a_size_is_checked_at_each_call_before_anything_is_written():
    @pypto.jit
    def limited(x: Rows, y: Rows):
        x[0:1] = x[0:1] + 1.0
        assert x.shape[0] == y.shape[0], "unequal"
        if x.shape[0] > 8:
            raise ValueError(f"{x.shape[0]} rows are too many")

    limited(normal(4, 2), normal(4, 2))
    for rows, others, message in ((9, 9, "9 rows are too many"), (4, 5, "unequal")):
        x = np.zeros((rows, 2), np.float32)
        with pytest.raises((ValueError, AssertionError), match=message):
            limited(x, normal(others, 2))
        assert not x.any()
    assert limited(np.zeros((5, 2), np.float32), normal(5, 2)).sum() == 2


def test_a_checked_run_reports_this_calls_shape():
    @pypto.jit
    def overrun(x: Rows):
        pypto.set_vec_tile_shapes(1, 8)
        x[6:] = x[0:1]

    overrun.check(normal(7, 8))
    with pytest.raises(KernelError, match=r"index 6 on axis 0 of `x`, whose shape is \[5, 8\]"):
        overrun.check(normal(5, 8))


def test_rows_of_a_free_table_are_gathered_and_scattered():
    @once
    def moved(table: Rows, rows, slots):
        taken = pypto.index_select(table, 0, rows)
        pypto.scatter_update(table, -2, pypto.reshape(slots, [1, 2]), taken)

    for n in (4, 6, 9):
        table = normal(n, 3)
        expected = table.copy()
        expected[[0, n - 2]] = table[[n - 1, 1]]
        rows, slots = np.int32([n - 1, 1]), np.int32([0, n - 2])
        np.testing.assert_array_equal(moved(table, rows, slots), expected)
        with pytest.raises(pypto.KernelError, match=f"index {n} on axis 0 .* length is {n}"):
            moved(table, rows + 1, slots)


@pytest.mark.cpu_form
def test_tik_takes_any_length_with_one_compilation(compilations):
    add = operators.add("float32", tile=192)
    for n in (1000, 8, 4096, 200):
        x, y, z = normal(n), normal(n + 1)[1:], np.zeros(n, np.float32)
        np.testing.assert_array_equal(add(x, y, n, out=z), x + y)
    assert len(compilations) == 1


@pytest.mark.cpu_form
def test_tik_scalars_size_an_output_and_scale_it(compilations):
    t = tik.Tik()
    blocks, factor = t.InputScalar("int32", "blocks"), t.InputScalar("float32", "factor")
    x, y = (t.Tensor("float32", (blocks, 8), tik.scope_gm, name) for name in "xy")
    ub = t.Tensor("float32", (8,), tik.scope_ubuf, "ub")
    with t.for_range(0, blocks) as i:
        t.data_move(ub, x[i, 0], 0, 1, 1, 0, 0)
        t.vec_muls(8, ub, ub, factor, 1, 8, 8)
        t.data_move(y[i, 0], ub, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("scaled", [x], [y], flowtable=[blocks, factor])
    for n, number in ((3, 0.1), (1, -2.5), (40, 0.0)):
        data = normal(n, 8)
        np.testing.assert_array_equal(kernel(data, n, number), data * np.float32(number))
    assert len(compilations) == 1
    with pytest.raises(KernelError, match="array of 16 elements, but is declared with 24"):
        kernel(normal(2, 8), 3, 1.0)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_the_square_of_a_tik_scalar_is_pythons_in_every_dtype(dtype):
    t = tik.Tik()
    n, y = t.InputScalar(dtype, "n"), t.Tensor("int64", (4,), tik.scope_gm, "y")
    ub = t.Tensor("int64", (4,), tik.scope_ubuf, "ub")
    ub[0].set_as(t.Scalar("int64", init_value=n * n))
    t.data_move(y, ub, 0, 1, 1, 0, 0)
    kernel = t.BuildCCE("square", [], [y], flowtable=[n])
    for number in (50, 7):
        assert kernel(number, out=np.zeros(4, np.int64))[0] == number**2


def _calls(n):
    f, i = (lambda *s: normal(*s)), (lambda *s: np.zeros(s, np.int32))
    cache = n, 1, 4, 8
    return {
        "softmax": (f(n, 8), f(n, 8)),
        "swiglu": (f(n, 8), f(n, 8), f(n, 8)),
        "layer_norm": (f(n, 8), f(8), f(8), f(n, 8)),
        "rope": (f(2, n, 8), f(n, 4), f(n, 4), f(2, n, 8)),
        "matmul": (f(n, 8), f(8, 8), f(n, 8)),
        "grouped_matmul": (f(n, 8), f(2, 8, 8), i(2), f(n, 8)),
        "flash_attention": [f(2, n, 8) for _ in range(4)],
        "prefill_attention": (f(n, 1, 8), f(n, 1, 8), f(n, 1, 8), i(2), f(n, 1, 8)),
        "cached_attention": (*(f(1, n, 8) for _ in "qkv"), 0, *(f(1, n, 8) for _ in "kvo")),
        "write_cache": (f(n, 1, 8), i(n), f(*cache)),
        "cross_entropy": (f(n, 8), i(n), f(1)),
        "embed": (i(n), f(4, 8), f(64, 8), 0, f(n, 8)),
    }


@pytest.mark.cpu_form
@pytest.mark.parametrize("name", _calls(1))
def test_the_librarys_batch_and_token_axes_are_free(name):
    said = facts(getattr(library, name), *_calls(41)[name])
    assert said["compiled"] == "once, for all free sizes"
    assert not any(text.startswith("fixed") for text in said.values()), said
