"""The estimate against published timings, and against sums worked from the chip's figures."""

import json
import statistics

import jax
import numpy as np
import pytest

import pypto_jax as pypto
from benchmarks import estimate as benchmark
from benchmarks import published
from pypto_jax import library, tik
from pypto_jax.testing import assert_fits
from tests.support import line_of, python

F16, F32, MIB = np.float16, np.float32, 2**20


def like(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


@pypto.jit
def add(a, b, out, tile):
    pypto.set_vec_tile_shapes(*tile)
    out[:] = a + b


@pypto.jit
def row_sums(x, tile):
    pypto.set_vec_tile_shapes(*tile)
    return pypto.sum(x, -1, keepdim=True)


@pypto.jit
def product(a, b, tiles, dtype=pypto.DT_FP32, split_k=False):
    pypto.set_cube_tile_shapes(*tiles, enable_split_k=split_k)
    return pypto.matmul(a, b, dtype)


CUBE = [128, 128], [64, 256], [256, 256]


def test_the_solid_published_timings():
    rows = list(benchmark.compare([p for p in published.POINTS if p.detail == "solid"]))
    for own in (rows, [row for row in rows if not row.is_fitted]):
        errors = [abs(row.error) for row in own]
        assert len(own) >= 14 and statistics.median(errors) < 0.15 and max(errors) < 0.5
    pairs = benchmark.clear_pairs(rows)
    assert len(pairs) > 30 and all(slow.predicted() > fast.predicted() for slow, fast in pairs)
    assert all(row.is_in_range for row in rows)


def test_a_large_add_moves_its_bytes_at_the_speed_of_hbm():
    x = like(F32, 16384, 8192)
    found = add.estimate(x, x, x, (1, 8192))
    assert found.bound == "HBM" and found.cores == {"vector": 48} and found.fits
    assert (
        found.pipes["MTE2 to UB"].nbytes == 1024 * MIB and found.pipes["MTE3"].nbytes == 512 * MIB
    )
    # Reads reach 1.49 TB/s, and nothing passes 1.8. L2 may keep 192 MiB of the result.
    assert 1344 * MIB / 1.8e6 < found.microseconds < 1536 * MIB / 1.49e6 * 1.1
    assert found.range[0] < found.microseconds < found.range[1]
    assert [where.line for where in found.lines] == [line_of(add.__wrapped__, "a + b")]


def test_the_cube_does_4096_multiply_adds_in_a_cycle_on_each_core():
    x = like(F16, 4096, 4096)
    for chip, cores, megahertz in (("Ascend910B1", 24, 1850), ("Ascend910B4", 20, 1500)):
        found, least = product.estimate(x, x, CUBE, chip=chip), 4096**2 / cores / megahertz
        assert least <= found.pipes["cube"].microseconds < 1.2 * least < 2 * found.microseconds
        assert found.cores["cube"] == cores and found.peaks["L0C"] == 128 * 256 * 4


def test_a_tiny_kernel_is_bound_by_its_launch():
    x = like(F32, 1, 8)
    assert add.estimate(x, x, x, (1, 8)).bound == "launch"


def test_the_answer_takes_no_longer_for_more_trips():
    x = like(F32, 2**30, 8)
    found = library.gelu.estimate(x, x, tile_rows=1, tile_width=8)
    assert found.pipes["MTE3"].nbytes >= 2**35 and "EiB" not in str(found)


def test_lengths_come_from_real_arrays_or_are_asked_for():
    x = like(F16, 4096, 8, 128)
    with pytest.raises(pypto.KernelError, match="Pass real values for `starts`"):
        library.prefill_attention.estimate(x, x, x, like(np.int32, 5), x)
    one, four = (
        library.prefill_attention.estimate(x, x, x, np.int32(starts), x, False).pipes["cube"]
        for starts in ([0, 0, 0, 0, 4096], range(0, 4097, 1024))
    )
    assert one.microseconds / four.microseconds == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize("chip", ["Ascend310", "Ascend950", 910])
def test_a_chip_with_no_figures_is_refused_by_name(chip):
    with pytest.raises(pypto.KernelError, match=f"no performance figures for the chip {chip!r}"):
        row_sums.estimate(like(F32, 8, 8), (8, 8), chip=chip)


@pytest.mark.parametrize(
    ("kernel", "shape", "tile", "kind"),
    [
        (add, (4096, 4096), (1, 16), "tiles too small"),
        (add, (4096, 4096), (64, 512), "tiles too large"),
        (row_sums, (4096, 4096), (64, 64), "split reduction"),
    ],
)
def test_advice_has_a_line_to_paste_that_gains_what_it_says(kernel, shape, tile, kind):
    arrays = [like(F32, *shape)] * (3 if kernel is add else 1)
    piece = kernel.estimate(*arrays, tile).advice[0]
    assert piece.kind == kind and piece.where.line == line_of(kernel.__wrapped__, "set_vec")
    sizes = piece.change.partition("set_vec_tile_shapes(")[2].partition(")")[0].split(",")
    better = kernel.estimate(*arrays, tuple(map(int, sizes)))
    assert better.fits and better.microseconds == pytest.approx(piece.microseconds, rel=0.01)


def scaled_rows(cores=48, copies=1, gap=16, pitch=8192):
    t = tik.Tik()
    x, y = (t.Tensor("float16", (9600, pitch), name=name, scope=tik.scope_gm) for name in "xy")
    with (
        t.for_range(0, cores, block_num=cores) as core,
        t.for_range(0, 9600 // cores // 8, thread_num=copies) as i,
    ):
        ub = t.Tensor("float16", (2 * 8192 + 256,), name="ub", scope=tik.scope_ubuf)
        row = core * (9600 // cores) + 8 * i
        t.data_move(ub, x[row, 0], 0, 8, 64, pitch // 16 - 64, 0)
        for _ in range(6):
            t.vec_add(128, ub, ub, ub[8192 + gap * 8], 64, 8, 8, 8)
        t.data_move(y[row, 0], ub, 0, 8, 64, 0, pitch // 16 - 64)
    return t.BuildCCE("scaled_rows", [x], [y]).estimate(like(F16, 9600, pitch))


@pytest.mark.parametrize(
    ("flaw", "kind"),
    [
        ({"cores": 4}, "too few tasks"),
        ({"copies": 1}, "no double buffering"),
        ({"gap": 0}, "bank conflict"),
        ({"pitch": 8208}, "misaligned rows"),
    ],
)
def test_each_flaw_of_a_tik_kernel_costs_time_and_is_named(flaw, kind):
    good, bad = scaled_rows(copies=2), scaled_rows(**{"copies": 2} | flaw)
    assert kind in [piece.kind for piece in bad.advice]
    assert kind not in [piece.kind for piece in good.advice]
    assert bad.microseconds > good.microseconds


def test_only_double_buffering_overlaps_the_pipes():
    def overlaps(found):
        loads, work = ([b for b in found.timeline if b.pipe == p] for p in ("MTE2 to UB", "vector"))
        assert loads and work
        return any(a.start < b.stop and b.start < a.stop for a in loads for b in work)

    assert overlaps(scaled_rows(copies=2)) and not overlaps(scaled_rows(copies=1))


@pytest.mark.parametrize(
    ("kernel", "args", "words"),
    [
        (add, [(64, 512)], f"{3 * 64 * 512 * 4} bytes"),
        (add, [(8, 12)], "multiple of 32 bytes"),
        (product, [([256, 256], [256, 256], [64, 64])], "L0A"),
        (product, [([256, 256], [64, 64], [256, 256])], "L0C"),
        (product, [([128, 128], [64, 96], [128, 128])], "multiple of its L0 tile"),
        (product, [([128, 1024], [64, 256], [128, 1024])], "L1"),
        (product, [CUBE, pypto.DT_FP16, True], "must give DT_FP32 or DT_INT32"),
    ],
)
def test_the_assertion_the_checked_run_and_the_estimate_agree(kernel, args, words):
    arrays = [np.ones((64, 512), F32) for _ in "abc"] if kernel is add else []
    arrays = arrays or [np.ones((32, 32), F16)] * 2
    with pytest.raises(AssertionError, match=words):
        assert_fits(kernel, "Ascend910B1", *arrays, *args)
    assert any(words in finding.cause for finding in kernel.findings(*arrays, *args))
    found = kernel.estimate(*arrays, *args)
    assert not found.fits and words in " ".join(str(found).split())


def test_the_picture_escapes_the_users_text():
    @pypto.jit
    def marked(x):
        pypto.set_vec_tile_shapes(8, 128)
        return x * len("<script>")

    page = marked.estimate(like(F32, 512, 128))._repr_html_()
    assert "<svg" in page and "&lt;script&gt;" in page and "<script>" not in page


SCRIPT = """
import numpy as np
import pypto

@pypto.jit
def double(x):
    pypto.set_vec_tile_shapes(8, 128)
    x[:] = x + x

for _ in range(3):
    double(np.ones((64, 128), np.float32))
"""


def test_the_command_prints_each_kernel_once_and_draws_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    options = "--estimate", "--chip", "Ascend910B3", "--report", tmp_path / "page.html"
    result = python("-m", "pypto_jax", "run", *options, tmp_path / "script.py")
    assert result.returncode == 0 and result.stdout.count("on Ascend910B3") == 1, result.stderr
    assert "on Ascend910B3" in (tmp_path / "page.html").read_text("utf-8")


MODEL = """
import numpy as np
import pypto
from pypto_jax import library

@pypto.jit(pass_options={"cube_l1_reuse_setting": {-1: 4}})
def double(x, rows):
    pypto.set_vec_tile_shapes(1, 64)
    for i in pypto.loop(rows[0], unroll_list=[4]):
        x[i * 64 :, 0:] = x[i * 64 : (i + 1) * 64] * 1.0

q, x = np.ones((2, 64, 32), np.float32), np.ones((512, 1024), np.float32)
lengths = [np.int32([n]) for n in (1, 8, 8, 8)]
for rows in lengths:
    double(x, rows)
library.flash_attention(q, q, q, q.copy())
print(sum(double.estimate(x, rows).microseconds for rows in lengths))
"""


@pytest.mark.long
def test_a_model_gets_one_table_and_a_trace(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    options = "--estimate", "--trace", tmp_path / "trace.json"
    result = python("-m", "pypto_jax", "run", *options, tmp_path / "model.py")
    expected, _, _, double, attention, total, *rest = result.stdout.splitlines()
    assert double.split()[:2] == ["double", "4"] and total.split()[:2] == ["Total", "5"]
    assert "far from the kernels compared" in attention and "compared" not in double
    assert "double: the estimate ignores cube_l1_reuse_setting, unroll_list." in rest
    assert any(line.startswith("1. double, ") for line in rest) and len(rest) < 12
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = [event for event in events if event["ph"] == "X" and event["tid"] == 1]
    assert sum(call["dur"] for call in calls[:4]) == pytest.approx(float(expected), abs=0.01)
    assert [call["name"] for call in calls] == ["double"] * 4 + ["flash_attention"]
    assert any(event["name"] == "model.py:10" for event in events)
