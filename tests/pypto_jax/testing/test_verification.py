"""Golden data, saved tensors, expected intermediates, and the ranking of rounding errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import tik
from pypto_jax._pictures import page, report
from pypto_jax.testing import assert_intermediates
from tests.support import counting, line_of, normal

Rows = pypto.Tensor([pypto.DYNAMIC, 4])
ON = {"enable_pass_verify": True}


def body(x: Rows, out: Rows, wrong_from=99):
    for row in pypto.loop(0, x.shape[0], 4):
        tile = x[row : row + 4]
        scaled = pypto.mul(
            tile + 1.0,
            2.0,
        )
        if row >= wrong_from:
            scaled[:] = scaled + 0.5
        pypto.pass_verify_save(scaled, "scaled_$row", row > 0, row=row, part="a/b")
        out[row:, 0:] = scaled


X = counting(10, 4)
GOLDEN = (X + 1) * 2


@pytest.fixture
def verified_kernel(tmp_path):
    return pypto.jit(body, verify_options=ON | {"pass_verify_save_tensor_dir": tmp_path})


@pytest.mark.parametrize("kind", [np.array, jnp.array, lambda x: jax.new_ref(jnp.array(x))])
def test_a_wrong_kernel_fails_its_golden_data(kind, verified_kernel):
    verified_kernel(X, kind(X), 8)  # A warm call must be verified too.
    pypto.set_verify_golden_data(goldens=[None, GOLDEN])
    with pytest.raises(pypto.KernelError, match="`out`: 8 of 40 elements differ") as caught:
        verified_kernel(X, kind(X), 8)
    assert caught.value.where.line == line_of(body, "out[row:")
    verified_kernel(X, kind(X), 8)  # The goldens were for one call.
    pypto.set_verify_golden_data(goldens=[X, GOLDEN])
    verified_kernel(X, kind(X))


def test_the_tolerance_and_the_number_of_goldens(verified_kernel):
    pypto.set_verify_golden_data(goldens=[GOLDEN])
    with pytest.raises(pypto.KernelError, match="has the tensors x, out"):
        verified_kernel(X, X.copy())
    pypto.set_verify_options(pass_verify_error_tol=[0, 0.6])
    pypto.set_verify_golden_data(goldens=[None, GOLDEN])
    assert verified_kernel(X, X.copy(), 8)[9, 0] == GOLDEN[9, 0] + 0.5


def test_nothing_is_compared_or_saved_until_the_option_is_on(tmp_path):
    kernel = pypto.jit(body)
    pypto.set_verify_options(pass_verify_save_tensor_dir=tmp_path)
    pypto.set_verify_golden_data(goldens=[None, X])
    kernel(X, X.copy())
    assert not [*tmp_path.iterdir()]
    pypto.set_verify_options(**ON)
    kernel(X, X.copy())
    assert sorted(p.name for p in tmp_path.iterdir()) == ["scaled_4_a_b.npy", "scaled_8_a_b.npy"]
    np.testing.assert_array_equal(np.load(tmp_path / "scaled_8_a_b.npy"), GOLDEN[8:])


def test_the_first_line_and_iteration_that_departs():
    kernel, out = pypto.jit(body), np.zeros_like(X)
    expected = {
        name: lambda row, y=y: y[row : row + 4]
        for name, y in (("tile", X), ("scaled", GOLDEN), ("out", GOLDEN))
    }
    assert_intermediates(kernel, expected, X, out)
    with pytest.raises(AssertionError, match=r"(?s)at row = 4:.*scaled \+ 0.5.*16 of 16"):
        assert_intermediates(kernel, expected, X, out, 4)
    with pytest.raises(AssertionError, match=r"(?s)at row = 0:.*pypto.mul\("):
        assert_intermediates(kernel, {line_of(body, "pypto.mul"): 0.0}, X, out)
    with pytest.raises(pypto.KernelError, match="no tensor 'tiel'"):
        assert_intermediates(kernel, {"tiel": X}, X, out)
    assert not out.any()


def squares():
    t = tik.Tik()
    x, y = (t.Tensor("float16", (2, 128), name=name, scope=tik.scope_gm) for name in "xy")
    with t.for_range(0, 2, name="row") as row:
        ub = t.Tensor("float16", (128,), name="ub", scope=tik.scope_ubuf)
        square = t.Tensor("float16", (128,), name="square", scope=tik.scope_ubuf)
        t.data_move(ub, x[row * 128], 0, 1, 8, 0, 0)
        t.vec_mul(128, square, ub, ub, 1, 8, 8, 8)
        t.vec_muls(128, ub, square, 0.125, 1, 8, 8)
        t.data_move(y[row * 128], ub, 0, 1, 8, 0, 0)
    return t.BuildCCE("squares", [x], [y])


def test_both_in_tik():
    x = np.float16([[3] * 128, [300] * 128])
    with pytest.raises(AssertionError, match=r"(?s)at row = 1:.*vec_mul\("):
        assert_intermediates(squares(), {"square": lambda row: np.minimum(x[row], 200) ** 2}, x)
    errors = squares().rounding(x)
    (finding,) = errors.findings
    assert (finding.kind, finding.indices) == ("overflow", (("row", 1),))
    assert errors.lines[0] == (finding.where, np.inf, 1) and "vec_mul(" in finding.where.text


@pypto.jit
def variance(x: pypto.Tensor([pypto.DYNAMIC, 64]), out: pypto.Tensor([pypto.DYNAMIC, 1])):
    for row in pypto.loop(0, x.shape[0], 4):
        tile = pypto.cast(x[row : row + 4], pypto.DT_FP32)
        mean = pypto.sum(tile, -1, True) / 64
        squared = pypto.cast(mean * mean, x.dtype)
        second = pypto.cast(pypto.sum(tile * tile, -1, True) / 64, x.dtype)
        out[row:, 0:] = second - squared


@pytest.mark.long
def test_each_lines_error_is_that_of_rounding_it_alone():
    x = (normal(10, 64) + np.float32([0] * 4 + [20] * 6)[:, None]).astype(np.float16)
    errors, wide = variance.rounding(x, np.zeros((10, 1), np.float16)), x.astype(np.float64)
    terms = {"squared =": wide.mean(-1) ** 2, "second =": (wide**2).mean(-1)}
    for text, term in terms.items():
        (line,) = (line for line in errors.lines if text in line.where.text)
        expected = np.linalg.norm(term.astype(np.float16) - term) / np.linalg.norm(wide.var(-1))
        assert line.error == pytest.approx(expected, rel=0.01)
    assert len(errors.lines) == 3 and sum(line.share for line in errors.lines) == pytest.approx(1)
    (finding,) = errors.findings
    assert (finding.kind, finding.indices) == ("cancellation", (("row", 4),))
    assert "loses 8 of float16's 11 bits" in finding.cause


def test_an_fp32_kernel_has_no_such_line():
    assert variance.rounding(normal(4, 64), normal(4, 1)).lines == ()


@pytest.mark.long
def test_the_report_shows_the_ranking(monkeypatch):
    monkeypatch.setattr(report, "log", log := report.Log())
    variance(normal(4, 64, dtype=np.float16) + 20, np.zeros((4, 1), np.float16))
    html = page.document("title", log)
    assert "16-bit rounding gives a relative error" in html and "Cancellation" in html


@pytest.mark.long
def test_the_report_shows_an_overflow_that_the_chip_saturates(monkeypatch):
    monkeypatch.setattr(report, "log", log := report.Log())
    assert np.isfinite(squares()(np.float16([[3] * 128, [300] * 128]))).all()
    (errors,) = log.roundings.values()
    assert [(f.kind, f.indices) for f in errors.findings] == [("overflow", (("row", 1),))]
    assert "Overflow" in page.document("title", log)
