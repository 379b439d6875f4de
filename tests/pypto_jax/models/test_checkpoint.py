"""Loading from a folder, and the command line."""

import json
import sys

import numpy as np
import pytest

from pypto_jax import KernelError
from pypto_jax.models import gpt2
from pypto_jax.models.gpt2.__main__ import main
from tests.pypto_jax.models import reference
from tests.pypto_jax.models.reference import TINY

SETTINGS = {
    "vocab_size": 53,
    "n_positions": 40,
    "n_embd": 16,
    "n_layer": 2,
    "n_head": 2,
    "n_inner": 24,
}


@pytest.fixture
def folder(tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    tokenizers = pytest.importorskip("tokenizers")
    weights = {f"transformer.{k}": np.array(x) for k, x in gpt2.Model.random(TINY).weights.items()}
    safetensors.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{k}": k for k in range(53)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_the_command_continues_a_text_with_progress(folder, capsys):
    pytest.importorskip("tqdm")
    assert main(["w7 w2", "--model", str(folder), "--tokens", "5"]) == 0
    wanted = [7, 2, *reference.continuation(gpt2.Model.random(TINY), [7, 2], 5)]
    printed = capsys.readouterr()
    assert printed.out.split() == [f"w{token}" for token in wanted] and "5/5" in printed.err
    assert main(["w7", "--model", str(folder), "--tokens", "40"]) == 1
    assert "takes 40 at most" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.json", json.dumps(SETTINGS | {"activation_function": "relu"}), "'relu'"),
        ("config.json", json.dumps(SETTINGS | {"n_head": 3}), "sizes of a GPT-2"),
        ("config.json", json.dumps(SETTINGS | {"n_layer": 3}), "no h.2.ln_1.weight"),
        ("config.json", json.dumps(SETTINGS | {"n_inner": 8}), r"of shape \[16, 8\]"),
        ("config.json", "{", "not a JSON object"),
        ("model.safetensors", "cut short", "Cannot read"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(folder, file, text, message):
    (folder / file).write_text(text)
    with pytest.raises(KernelError, match=message):
        gpt2.load(folder)


def test_a_missing_folder_or_package_is_named(folder, monkeypatch):
    with pytest.raises(KernelError, match="no file .*absent"):
        gpt2.load(str(folder / "absent"))
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(KernelError, match=r"\.\[models\]"):
        gpt2.load(folder)
