"""The numbers behind the pictures, against values worked out by hand."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library, tik
from pypto_jax._pictures.tiles import place, rows_and_columns, tiles_of
from pypto_jax.library import tik as operators
from pypto_jax.tracing.analysis import dry_run, visits
from pypto_jax.tracing.ir import scalars
from pypto_jax.tracing.ir.program import Load, Store
from tests.pypto_jax.pictures.samples import saxpy, spec, tiled, two_cores


def traffic(kernel, *args, **kwargs):
    return kernel.explain(*args, **kwargs).subject.traffic()


def exactly(**counts):
    return {tuple(name.split("__")): (n, n) for name, n in counts.items()}


def arithmetic(found):
    totals = {}
    for op in found.operations:
        totals[op.name] = op.amount.plus(totals.get(op.name, visits.Count()))
    return totals


def tiles(found, name, kind):
    buffer = next(a.window.buffer for a in found.accesses if a.window.buffer.name == name)
    return tiles_of(found, buffer, kind)


def coverage(groups):
    """How many tiles lie over each element."""
    covered = np.zeros(rows_and_columns(groups[0].access.window.buffer), int)
    for group in groups:
        assert group.is_placed.all()
        for top, bottom, left, right, _ in zip(*group.boxes, strict=True):
            covered[top:bottom, left:right] += 1
    return covered


def test_ragged_tiles_move_only_what_is_inside():
    found = traffic(tiled, spec(20, 40), spec(20, 40))
    assert found.moved == exactly(gm__tile=20 * 40 * 4, tile__gm=20 * 40 * 4)
    assert arithmetic(found) == {"exp": (9 * 128,) * 2, "add": (9 * 128,) * 2}
    assert list(found.iterations_at.values()) == [(3, 3), (9, 9)]
    (written,) = tiles(found, "out", Store)
    assert (coverage([written]) == 1).all()
    assert written.is_ragged.tolist() == [0, 0, 1, 0, 0, 1, 1, 1, 1]
    assert written.label(5) == "i = 8, j = 32"


def test_a_kernel_without_loops_is_cut_by_its_tile_shape():
    found = traffic(saxpy, spec(100, 200), spec(1, 200))
    assert found.moved == exactly(gm__tile=(20000 + 200) * 4, tile__gm=20000 * 4)
    (y,), (x,) = tiles(found, "y", Store), tiles(found, "x", Load)
    assert (y.count, y.is_ragged.sum(), x.count) == ((4 * 7, 4 * 7), 4 + 7 - 1, (7, 7))
    assert (coverage([y]) == 1).all()


def test_an_accumulator_keeps_the_counts_exact():
    found = traffic(library.matmul, spec(300, 600), spec(600, 400), spec(300, 400))
    # 3 x 4 tiles of the result: a is read once for each column of them, and b for each row.
    read = (4 * 300 * 600 + 3 * 600 * 400) * 4
    assert found.moved == exactly(gm__tile=read, tile__gm=300 * 400 * 4)
    assert arithmetic(found)["matmul"] == (3 * 4 * 3 * 128 * 256 * 128,) * 2
    assert (coverage(tiles(found, "a", Load)) == 4).all()


def test_branches_and_triangular_loops():
    @pypto.jit
    def lower(x, out):
        for i in pypto.loop(6):
            for j in pypto.loop(i + 1):
                if (i + j) % 2 == 0:
                    out[i : i + 1, j : j + 1] = x[i : i + 1, j : j + 1]

    i, j = np.indices((6, 6))
    expected = (j <= i) & ((i + j) % 2 == 0)
    found = traffic(lower, spec(6, 6), spec(6, 6))
    assert (coverage(tiles(found, "out", Store)) == expected).all()
    assert found.moved == exactly(gm__tile=12 * 4, tile__gm=12 * 4)


def test_what_the_data_decides_is_a_bound_unless_the_data_is_given():
    @pypto.jit
    def some_rows(x, picks, out):
        for i in pypto.loop(picks[0].min(5)):
            out[i : i + 1, :] = pypto.view(x, [1, 8], [picks[i + 1], 0])

    found = traffic(some_rows, spec(9, 8), spec(6, dtype=np.int32), spec(5, 8))
    assert found.moved == {
        ("gm", "tile"): (0, 5 * 32),
        ("tile", "gm"): (0, 5 * 32),
        ("gm", "scalar"): (4, 4 + 5 * 4),
    }
    assert not tiles(found, "x", Load)[0].is_placed.any()

    found = traffic(some_rows, spec(9, 8), np.int32([3, 7, 0, 7, 1, 1]), spec(5, 8))
    assert found.moved == exactly(gm__tile=3 * 32, tile__gm=3 * 32, gm__scalar=4 * 4)
    assert coverage(tiles(found, "x", Load))[:, 0].tolist() == [1, 0, 0, 0, 0, 0, 0, 2, 0]


def test_a_large_ragged_product_is_still_counted_exactly():
    found = traffic(library.matmul, *[spec(8100, 8100)] * 3)
    assert found.moved["tile", "gm"] == (8100 * 8100 * 4,) * 2


def test_too_many_iterations_to_follow_still_give_true_counts(monkeypatch):
    monkeypatch.setattr(visits, "MAX_VISITS", 5)
    even = traffic(tiled, spec(24, 48), spec(24, 48))
    assert even.moved == exactly(gm__tile=24 * 48 * 4, tile__gm=24 * 48 * 4)
    least, most = traffic(tiled, spec(20, 40), spec(20, 40)).moved["tile", "gm"]
    assert least < 20 * 40 * 4 < most == 20 * 48 * 4


def test_tik_tail_moves_whole_blocks_and_adds_only_its_lanes():
    found = traffic(operators.add(), spec(30001), spec(30001), 30001, out=spec(30001))
    assert found.moved == exactly(gm__ubuf=2 * 30008 * 4, ubuf__gm=30008 * 4)
    assert arithmetic(found) == {"vec_add": (30001, 30001)}
    main, tail = tiles(found, "z", Store)
    assert (coverage([main, tail]) == 1).all()
    assert (main.count, main.is_ragged.any(), tail.is_ragged.tolist()) == ((7, 7), False, [True])
    assert tail.label(0) == "core = 1"


def test_tik_cube_path():
    half = np.float16
    found = traffic(
        operators.matmul(256, 512, 384), spec(256, 512, dtype=half), spec(384, 512, dtype=half)
    )
    loaded, result = (3 * 256 * 512 + 2 * 384 * 512) * 2, 256 * 384 * 4
    assert found.moved == exactly(
        gm__cbuf=loaded, cbuf__cbuf_out=loaded, cbuf_out__ubuf=result, ubuf__gm=result
    )
    assert arithmetic(found)["matmul"] == (256 * 512 * 384,) * 2
    assert (coverage(tiles(found, "c", Store)) == 1).all()
    assert (coverage(tiles(found, "a", Load)) == 3).all()


@hypothesis.given(
    st.sampled_from([(512,), (16, 32), (4, 8, 16), (64, 8), (2, 256)]),
    st.lists(st.integers(0, 90), min_size=1, max_size=5),
    st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 5)),
)
def test_strided_moves_cover_the_elements_that_they_address(shape, starts, move):
    bursts, length, gap = move
    t, expected = tik.Tik(), np.zeros(512, int)
    y = t.Tensor("float32", shape, name="y", scope=tik.scope_gm)
    ub = t.Tensor("float32", (256,), name="ub", scope=tik.scope_ubuf)
    for start in starts:
        t.data_move(y.reshape((512,))[start], ub, 0, bursts, length, 0, gap)
        for burst in range(bursts):
            expected[start + burst * (length + gap) * 8 :][: length * 8] += 1
    found = traffic(t.BuildCCE("moves", inputs=[], outputs=[y]))
    assert (coverage(tiles(found, "y", Store)).ravel() == expected).all()
    assert found.moved == exactly(ubuf__gm=expected.sum() * 4)


def test_a_scalar_that_a_loop_carries_is_never_taken_for_its_first_value(monkeypatch):
    t = tik.Tik()
    y = t.Tensor("float32", (1024,), name="y", scope=tik.scope_gm)
    ub = t.Tensor("float32", (1024,), name="ub", scope=tik.scope_ubuf)
    blocks = t.Scalar("int32", name="blocks", init_value=1)
    with t.for_range(0, 5):
        t.data_move(y, ub, 0, 1, blocks, 0, 0)
        blocks.set_as(blocks * 2)
    kernel, moved = t.BuildCCE("doubling", inputs=[], outputs=[y]), (1 + 2 + 4 + 8 + 16) * 32
    assert traffic(kernel).moved["ubuf", "gm"] == (moved, moved)
    monkeypatch.setattr(dry_run, "MAX_STATEMENTS", 12)
    least, most = traffic(kernel).moved["ubuf", "gm"]
    assert least < moved < most


def test_a_scalar_that_an_early_iteration_sets_is_not_taken_for_its_old_value():
    t = tik.Tik()
    y = t.Tensor("float32", (64,), name="y", scope=tik.scope_gm)
    ub = t.Tensor("float32", (64,), name="ub", scope=tik.scope_ubuf)
    blocks = t.Scalar("int32", name="blocks", init_value=1)
    with t.for_range(0, 5) as i, t.if_scope(i == 2):
        blocks.set_as(i * 3)
    t.data_move(y, ub, 0, 1, blocks, 0, 0)
    least, most = traffic(t.BuildCCE("early", inputs=[], outputs=[y])).moved["ubuf", "gm"]
    assert least == 6 * 32 == most


OPERATIONS = [
    (lambda a, b: a * b, lambda a, b: a * b),
    (scalars.floordiv, lambda a, b: b and a // b),
    (scalars.mod, lambda a, b: b and a % b),
    (scalars.minimum, min),
    (scalars.equal, lambda a, b: a == b),
    (scalars.less, lambda a, b: a < b),
    (lambda a, b: scalars.select(scalars.less(a, 0), a, b), lambda a, b: a if a < 0 else b),
]


@pytest.mark.parametrize(("symbolic", "plain"), OPERATIONS)
def test_ranges_hold_every_value_and_are_tight_on_exact_ones(symbolic, plain):
    cases = [(a, b) for a in range(-4, 5) for b in range(-4, 5)]
    a, b = (scalars.Value((), np.int32, (-4, 4)) for _ in range(2))
    index, each = symbolic(scalars.symbol(a), scalars.symbol(b)), visits.Visits(len(cases))
    each.known = dict(zip((a, b), map(visits.Interval.of, np.array(cases, float).T), strict=True))
    expected = [plain(*case) for case in cases]
    assert each.range(index).lo.tolist() == each.range(index).hi.tolist() == expected
    lo, hi = visits.Visits().range(index)
    assert lo <= min(expected) and max(expected) <= hi


def occupancy(kernel, *args):
    subject = kernel.explain(*args).subject
    return {each.memory: each for each in subject.occupancy(subject.traffic())}


def test_tik_occupancy_follows_scopes_alignment_and_double_buffering():
    t = tik.Tik()
    y = t.Tensor("float32", (8,), name="y", scope=tik.scope_gm)
    kept = t.Tensor("float32", (9,), name="kept", scope=tik.scope_ubuf)
    with t.new_stmt_scope():
        brief = t.Tensor("float16", (512,), name="brief", scope=tik.scope_ubuf)
        t.vec_dup(128, brief, 0, 4, 8)
    with t.for_range(0, 4, thread_num=2):
        twice = t.Tensor("float32", (64,), name="twice", scope=tik.scope_ubuf)
        t.vec_dup(64, twice, 0, 1, 8)
    t.data_move(y, kept, 0, 1, 1, 0, 0)
    (ub,) = occupancy(t.BuildCCE("scopes", inputs=[], outputs=[y])).values()
    assert ub.levels() == [64, 64 + 1024, 64 + 1024, 64 + 512, 64 + 512, 64]
    assert (ub.memory, ub.capacity, ub.is_bound) == ("UB", tik.get_soc_spec("UB_SIZE"), False)


def test_tensors_that_a_python_loop_declares_all_take_space():
    t = tik.Tik()
    y = t.Tensor("float32", (768,), name="y", scope=tik.scope_gm)
    for k in range(12):
        ub = t.Tensor("float32", (64,), name=f"ub{k}", scope=tik.scope_ubuf)
        t.data_move(y[k * 64], ub, 0, 1, 8, 0, 0)
    assert occupancy(t.BuildCCE("many", inputs=[], outputs=[y]))["UB"].peak == 12 * 256


def test_a_tensor_whose_shape_varies_is_a_bound():
    t = tik.Tik()
    y = t.Tensor("float32", (8,), name="y", scope=tik.scope_gm)
    with t.for_range(1, 5) as i:
        ub = t.Tensor("float32", (i * 8,), name="ub", scope=tik.scope_ubuf)
        t.data_move(y, ub, 0, 1, 1, 0, 0)
    ub = occupancy(t.BuildCCE("growing", inputs=[], outputs=[y]))["UB"]
    assert (ub.peak, ub.is_bound) == (4 * 32, True)


def test_each_tik_memory_has_its_own_chart():
    half = spec(256, 512, dtype=np.float16)
    peaks = {k: v.peak for k, v in occupancy(operators.matmul(256, 512, 256), half, half).items()}
    assert peaks == {"UB": 128 * 128 * 4, "L1": 2 * 2 * 128 * 256 * 2, "L1OUT": 128 * 128 * 4}
    assert occupancy(two_cores(), spec(256))["UB"].peak == 512


def test_pypto_occupancy_is_a_tile_of_each_live_operand():
    ub = occupancy(tiled, spec(20, 40), spec(20, 40))["UB"]
    assert ub.is_estimate and ub.levels() == [2 * 512, 3 * 512]


def test_places_are_worded_as_indices():
    (y,) = tiles(traffic(tiled, spec(20, 40), spec(20, 40)), "out", Store)
    buffer = y.access.window.buffer
    assert place(buffer, 8, 16, 32, 40) == "out[8:16, 32:40]"
    cube = type(buffer)("t", (4, 5, 6), buffer.dtype, buffer.scope)
    assert place(cube, 5, 15, 0, 6) == "t[1:3, 0:5, 0:6]"
    assert place(cube, 4, 6, 0, 6) == "t[0, 4, 0] to [1, 0, 5]"
