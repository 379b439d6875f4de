import subprocess
import sys
from pathlib import Path

import pytest

from docs import tik_reference


def test_the_reference_page_is_current():
    assert tik_reference.PAGE.read_text() == tik_reference.page(), "python -m docs.tik_reference"
    assert tik_reference.STUB.read_text() == tik_reference.stub(), "python -m docs.tik_reference"


def test_the_typed_operator_is_right():
    from tests.pypto_jax.tik.typed_operator import main

    assert main() == [2.0 * k for k in range(256)]


@pytest.mark.slow
def test_a_users_file_passes_a_strict_type_check(tmp_path):
    pytest.importorskip("mypy")
    sample = Path(__file__).with_name("typed_operator.py")
    options = "--strict", "--follow-imports=silent", "--config-file=", f"--cache-dir={tmp_path}"
    root = tik_reference.PAGE.parent.parent
    subprocess.run([sys.executable, "-m", "mypy", *options, sample], check=True, cwd=root)
