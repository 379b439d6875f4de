import pytest

from pypto_jax import _cli
from tests.support import python

SCRIPT = """\
import sys
import numpy as np
import pypto
import tvm
from tbe import tik
from neighbour import clip_odd

@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.SIM})
def kernel(x: pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32)):
    for i in pypto.loop(x.shape[0]):
        clip_odd(x, i)

if __name__ == "__main__":
    print(kernel(np.arange(4, dtype=sys.argv[2])), sys.argv[1], tik.scope_gm is not None)
"""
NEIGHBOUR = "def clip_odd(x, i):\n    if i % 2:\n        x[i] = 9\n"


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    (tmp_path / "main.py").write_text(SCRIPT)
    return tmp_path / "main.py"


def test_demo_checks_both_languages(capsys):
    assert _cli.main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "PyPTO: matches NumPy" in output and "TIK: matches NumPy" in output
    assert all(words in output for words in ("TileShape", "donated", "ubuf  VMEM", "No GPU or TPU"))


def test_run_executes_an_unchanged_program_with_its_arguments(script):
    result = python("-m", "pypto_jax", "run", script, "--flag", "int32")
    assert (result.returncode, result.stdout) == (0, "[0 9 2 9] --flag True\n")


def test_run_shows_only_the_users_lines_of_an_error(script):
    result = python("-m", "pypto_jax", "run", script, "--flag", "float32")
    assert result.returncode == 1
    assert "neighbour.py:3" in result.stderr and "_lang" not in result.stderr.split("Error")[0]


def test_run_names_a_missing_script(capsys):
    with pytest.raises(SystemExit):
        _cli.main(["run", "absent.py"])
    assert "absent.py is not a file" in capsys.readouterr().err


@pytest.mark.long
def test_the_pytest_flag_provides_the_imports_only_on_request(tmp_path):
    (tmp_path / "conftest.py").write_text("import pypto")
    (tmp_path / "test_it.py").write_text("from te import tik\ndef test_it():\n    assert tik.Tik()")
    command = ["-m", "pytest", "-q", "-p", "pypto_jax._pytest_plugin"]
    codes = [
        python(*command, *flag, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").returncode
        for flag in (["--pypto-jax"], [])
    ]
    assert codes[0] == 0 and codes[1] != 0
