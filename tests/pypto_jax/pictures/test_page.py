"""What a notebook shows and what `--report` writes, down to its pixels in a browser."""

import dataclasses
import html.parser
import os
import pickle
import re
import shutil
import subprocess

import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import _cli, library
from pypto_jax._pictures import maps, page, report
from tests.pypto_jax.pictures.samples import saxpy, spec, tiled, two_cores
from tests.support import counting, python


class Parsed(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(re.sub("<style>.*?</style>", "", markup))

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, **dict(attrs)})

    def handle_data(self, data):
        self.text += data

    def having(self, name):
        return [each for each in self.elements if name in each.get("class", "").split()]


def shown(value):
    return Parsed(value._repr_html_())


@pytest.fixture(scope="module")
def race():
    with pytest.raises(pypto.KernelError) as caught, pytest.warns(match="never writes"):
        two_cores(pitch=96).check(counting(256))
    return caught.value.findings


def test_explain_draws_every_part():
    plan = tiled.explain(spec(20, 40), spec(20, 40))
    picture = shown(plan)
    assert len(picture.having("ragged")) == 2 * 5
    for words in (
        "9 tiles, 5 ragged",
        "out[16:20, 32:40]; i = 16, j = 32",
        "peak ≈ 1.5 KiB of 192 KiB",
        "gm → tile3.125 KiB",
        "exp1,152 elements",
        "tile = pypto.view(x, [rows, columns], [i, j])3.125 KiBnative",
        "loop collapsed",
        str(plan),
    ):
        assert words in picture.text


def test_a_tensor_that_is_read_again_and_again_says_so():
    plan = library.matmul.explain(spec(256, 256), spec(256, 384), spec(256, 384))
    assert "6 tiles; 3× its size in all" in shown(plan).text


def test_lines_outside_pallas_are_marked():
    @pypto.jit
    def ordered(x, out):
        out[:] = pypto.topk(x, 4, -1)[0]

    plan = ordered.explain(spec(8, 128), spec(8, 4), platform="tpu")
    assert not plan.is_pallas and shown(plan).having("xla")
    assert not shown(saxpy.explain(spec(8, 128), spec(8, 128), platform="tpu")).having("xla")


def test_a_finding_is_marked_on_its_tile_and_its_elements(race):
    picture = shown(race)
    boxes = {
        kind: [
            (float(e["x"]), float(e["width"]))
            for e in picture.having(kind)
            if "error" in e["class"]
        ]
        for kind in ("mark", "elements")
    }
    scale = maps.WIDTH / 256
    assert boxes == {"mark": [(96 * scale, 128 * scale)], "elements": [(96 * scale, 32 * scale)]}
    assert "Error: A race" in picture.text and len(picture.having("found")) == 1
    assert pickle.loads(pickle.dumps(race)) == race


def test_a_tile_outside_its_tensor_is_marked_at_the_edge():
    @pypto.jit
    def one_too_many(x, out):
        for i in pypto.loop(3):
            out[i * 4 : i * 4 + 4, :] = pypto.view(x, [4, 8], [i * 4, 0])

    picture = shown(one_too_many.findings(counting(8, 8), spec(12, 8)))
    assert any(float(mark["y"]) == maps.MAX_HEIGHT * 7 / 8 for mark in picture.having("mark"))


def test_a_clean_check_says_so():
    findings = two_cores().findings(counting(256))
    assert findings == () and "found nothing" in shown(findings).text


def test_a_million_tiles_make_a_small_page():
    markup = tiled.explain(spec(8001, 16001), spec(8001, 16001))._repr_html_()
    assert "1,002,001 tiles, 2,001 ragged" in markup and len(markup) < 40_000


def test_users_text_stays_text():
    name = '</title><script>alert("$x$")</script>'

    def body(x, out):
        for i in pypto.loop(2, idx_name='"><img src=x>'):
            out[i : i + 1] = x[i : i + 1]  # </code><script>alert(1)</script>

    body.__name__ = name
    log = report.Log()
    log.add(pypto.jit(body).explain(spec(2), spec(2)).subject)
    parsed = Parsed(page.document(name, log))
    assert not {"script", "img"} & {element["tag"] for element in parsed.elements}
    for words in (name, '"><img src=x> = 1', "</code><script>alert(1)"):
        assert words in parsed.text


def test_styles_stay_inside_the_picture():
    rules = re.search("<style>(.*?)</style>", saxpy.explain(spec(8, 8), spec(8, 8))._repr_html_())[
        1
    ]
    selectors = ",".join(re.findall(r"([^{}]+)\{", rules)).split(",")
    assert len(selectors) > 20 and all(s.strip().startswith(".pypto-jax") for s in selectors)


def test_a_long_run_keeps_the_calls_with_findings(race):
    log = report.Log()
    for number in range(30):
        log.add(dataclasses.replace(race.subject, place=number))
    for _ in range(2):
        log.add(race.subject, race)
    assert len(log.calls) == report.MAX_REPORTED_CALLS and log.calls[race.subject] == race


SCRIPT = """
import os, numpy as np
from tests.pypto_jax.pictures.samples import two_cores
os.chdir("..")
good, x = two_cores(), np.arange(256, dtype=np.float32)
good(x), good(x + 1), two_cores(96)(x)
"""


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.long
def test_report_has_each_distinct_call_even_if_a_check_fails(tmp_path, check):
    (tmp_path / "job.py").write_text(SCRIPT)
    flags = ["--report", "out.html", *["--check"] * check]
    run = python("-m", "pypto_jax", "run", *flags, "job.py", cwd=tmp_path)
    assert run.returncode == check, run.stderr
    parsed = Parsed((tmp_path / "out.html").read_text("utf-8"))
    assert len(parsed.having("title")) == 2 and ("Error: A race" in parsed.text) == check
    assert not [each for each in parsed.elements if {"src", "href"} & each.keys()]


@pytest.mark.parametrize("target", ["missing/out.html", "job.py"])
def test_a_report_that_cannot_be_written_is_refused_before_the_run(tmp_path, target):
    script = tmp_path / "job.py"
    script.write_text("1 / 0")
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["run", "--report", str(tmp_path / target), str(script)])
    assert script.read_text() == "1 / 0"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_in_a_browser(tmp_path, race, theme):
    image = pytest.importorskip("PIL.Image")
    log = report.Log()
    log.add(race.subject, race)
    log.add(tiled.explain(spec(801, 1601), spec(801, 1601)).subject)
    (tmp_path / "page.html").write_text(page.document("job.py", log), "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync hide-scrollbars window-size=940,1400"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += f" blink-settings=preferredColorScheme={int(theme == 'light')}"
    files = f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'shot.png'}"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), *files]
    subprocess.run([*command, (tmp_path / "page.html").as_uri()], capture_output=True, timeout=120)
    pixels = np.asarray(image.open(tmp_path / "shot.png").convert("RGB"))

    def area(colour):
        return (pixels == list(bytes.fromhex(colour[1:]))).all(-1).sum()

    paper, ink = ("#ffffff", "#1d2127") if theme == "light" else ("#15181d", "#e2e5ea")
    assert area(paper) > pixels.size / 3 / 2 and area(ink) > 200
    assert area(maps.CORES[1]) > 5000  # The second core's halves of x and y.
    assert area("#e0343f") > 500  # The race.
    assert area(maps.RAMP_STOPS[0]) > 500  # The first of ten thousand tiles, in an image.
