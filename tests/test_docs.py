"""Every Python block of the manual runs, and every notebook."""

import re
import runpy

import pytest

from tests.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
SCRIPT = re.compile(r'^```python title="(\w+\.py)"\n(.*?)^```', re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_samples_run(page, tmp_path, monkeypatch):
    # Kernels need a source file, and a page's blocks build on one another.
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    monkeypatch.chdir(tmp_path)
    exec(compile(script.read_text("utf-8"), str(script), "exec"), {"__name__": "page"})


@pytest.mark.parametrize(
    "page", [p for p in PAGES if SCRIPT.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_scripts_for_the_chip_run(page, tmp_path):
    pytest.importorskip("torch")
    for name, text in SCRIPT.findall(page.read_text("utf-8")):
        (tmp_path / name).write_text(text, "utf-8")
        result = python("-m", "pypto_jax", "run", "--check", tmp_path / name)
        assert result.returncode == 0 and "KernelWarning" not in result.stderr, result.stderr


def test_the_readme_shows_what_its_first_sample_prints(tmp_path, capsys):
    text, script = PAGES[0].read_text("utf-8"), tmp_path / "readme.py"
    script.write_text(BLOCK.findall(text)[0], "utf-8")
    runpy.run_path(str(script))
    shown = re.findall(r"^```text\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[0]
    assert set(shown.splitlines()) <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
@pytest.mark.long
def test_notebooks_run(path, monkeypatch):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    for module in notebook.metadata.get("requires", []):
        pytest.importorskip(module)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    nbclient.NotebookClient(notebook, timeout=600, kernel_name="python3").execute()
    assert any(cell.get("outputs") for cell in notebook.cells)
