"""`kernel.tune` ranks candidates, sets the faulty ones aside, and changes no argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax.testing import assert_fits
from tests.support import line_of, normal

CHIP, F32 = "Ascend910B1", np.float32


@pypto.jit
def saxpy(y, x, alpha):
    pypto.set_vec_tile_shapes(32, 32)
    y.axpy_(x, alpha)


@pypto.jit
def doubled(x, out, rows=8):
    if rows == 5:
        raise ValueError("five is unlucky")
    pypto.set_vec_tile_shapes(rows, 512)
    for i in pypto.loop(x.shape[0] // rows):  # Loses the tail if `rows` does not divide the height.
        out[i * rows :] = x[i * rows : (i + 1) * rows] * 2.0


@pytest.mark.parametrize("chip", [None, CHIP])
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_tuning_an_update_leaves_its_arrays_alone(chip, array):
    y, x = array(np.ones((64, 64), F32)), array(np.ones((64, 64), F32))
    best = saxpy.tune(y, x, 2.0, chip=chip).best
    assert (np.asarray(best(y, x, 2.0)) == 3).all()


@pytest.mark.parametrize("chip", [None, CHIP])
def test_a_candidate_that_fails_or_differs_is_never_chosen(chip):
    x, out = normal(128, 512), np.zeros((128, 512), F32)
    tuning = doubled.tune(x, out, over={"rows": [1, 5, 16, 24, 128]}, chip=chip)
    reasons = {each.parameters["rows"]: each.reason for each in tuning}
    assert "five is unlucky" in reasons[5] and "4,096 of the 65,536 elements" in reasons[24]
    assert reasons[1] is reasons[16] is None and not out.any()
    assert "does not fit" in reasons[128] if chip else reasons[128] is None
    times = [each.microseconds for each in tuning if each.reason is None]
    assert times == sorted(times) == [each.microseconds for each in tuning[: len(times)]]
    np.testing.assert_array_equal(tuning.best(x, out), 2 * x)


@pypto.jit
def layer(a, b):
    pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
    product = pypto.matmul(a, b, pypto.DT_FP32)
    pypto.set_vec_tile_shapes(128, 1024)
    return pypto.exp(product)


@pytest.mark.long
def test_the_search_prints_lines_that_fit_and_are_faster(capsys):
    x = jax.ShapeDtypeStruct((2048, 2048), np.float16)
    tuning = layer.tune(x, x, chip=CHIP)
    printed = capsys.readouterr()
    for setter in ("set_cube_tile_shapes", "set_vec_tile_shapes"):
        (line,) = (text for text in printed.out.splitlines() if setter in text)
        assert line.endswith(f"test_tuning.py:{line_of(layer.__wrapped__, setter)}")
    assert "Searching layer's tiles" in printed.err
    assert_fits(tuning.best, CHIP, x, x)
    assert tuning.best.estimate(x, x).microseconds < layer.estimate(x, x).microseconds / 4
    assert "does not fit" in tuning[-1].reason and tuning[-1].label == "as written"


@pytest.mark.parametrize(
    ("over", "words"),
    [
        ({"tile": [1]}, "no parameter 'tile'"),
        ({"rows": 8}, "lists no values"),
        ({"rows": range(10**12)}, "more than 1024 candidates"),
        ([8, 16], "must give parameters some values"),
    ],
)
def test_a_bad_search_is_refused(over, words):
    with pytest.raises(pypto.KernelError, match=words):
        doubled.tune(normal(8, 512), normal(8, 512), over=over)


def test_there_is_no_best_if_every_candidate_fails():
    tuning = doubled.tune(normal(8, 512), normal(8, 512), over={"rows": [5]})
    with pytest.raises(pypto.KernelError, match="No candidate can be chosen"):
        _ = tuning.best


@pypto.jit
def doubled_rows(x, out, tile, rereads=False):
    """It leaves out the rows past the last whole tile."""
    for i in pypto.loop(x.shape[0] // tile):
        out[i * tile :, 0:] = x[i * tile : (i + 1) * tile] * 2
    if rereads:
        out[:] = pypto.abs(out)


@pytest.mark.parametrize(
    ("dtype", "rereads"), [(np.float32, False), (np.float32, True), (np.int32, False)]
)
def test_an_output_that_holds_the_answer_excuses_no_tile(dtype, rereads):
    x = np.arange(96, dtype=dtype).reshape(12, 8)
    tuning = doubled_rows.tune(x, x * 2, 4, rereads, over={"tile": [7, 6]}, chip="Ascend910B1")
    assert [each.parameters["tile"] for each in tuning] == [6, 7]
    assert tuning[0].reason is None and "of the 96 elements of `out` differ" in tuning[1].reason


def test_candidates_that_disagree_need_a_call_that_is_known_to_be_right():
    x = np.ones((12, 8), np.float32)
    tuning = doubled_rows.tune(x, x * 2, over={"tile": [7, 6]}, chip="Ascend910B1")
    with pytest.raises(pypto.KernelError, match="known to be right"):
        tuning.best  # noqa: B018


def test_a_length_cannot_be_made_up():
    @pypto.jit
    def copy(x, length, out, tile=4):
        for i in pypto.loop(length[0] // tile):
            out[i * tile :] = x[i * tile : (i + 1) * tile]

    x, length = np.ones(12, np.float32), jax.ShapeDtypeStruct((1,), np.int32)
    with pytest.raises(pypto.KernelError, match="real array for `length`"):
        copy.tune(x, length, x.copy(), over={"tile": [4, 7]})
