"""Read a GPT-2 in Hugging Face's format, from the hub or from a folder."""

from __future__ import annotations

import importlib
import json
import os
import pathlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...tracing.ir.errors import KernelError, KernelValueError
from ._model import Config, Model

DEFAULT_MODEL = "distilbert/distilgpt2"

PathOrName = str | os.PathLike[str]

# Settings that would change the arithmetic, with the one value that the model implements.
_FIXED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "add_cross_attention": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}
_SIZES = {
    "vocabulary": "vocab_size",
    "positions": "n_positions",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
}


def extra(module: str) -> Any:
    """A package of the `models` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise KernelError(
            f"This needs the package {module}.",
            'In a checkout of pypto_jax, run: pip install ".[models]"',
        ) from error


def _file(source: PathOrName, name: str) -> str:
    folder = pathlib.Path(source).expanduser()
    if (folder / name).is_file():
        return str(folder / name)
    fix = "Name a model on the Hugging Face hub, or a folder that `save_pretrained` wrote."
    if folder.exists() or not isinstance(source, str) or source.startswith((".", "/", "~")):
        raise KernelValueError(f"There is no file {folder / name}.", fix)
    try:
        return extra("huggingface_hub").hf_hub_download(source, name)
    except (OSError, ValueError) as error:
        raise KernelValueError(f"Cannot fetch {name} of {source}: {error}", fix) from error


def _config(source: PathOrName) -> Config:
    path, fix = _file(source, "config.json"), "Use a plain GPT-2 checkpoint."
    try:
        settings = dict(json.loads(pathlib.Path(path).read_text("utf-8")))
    except (TypeError, ValueError) as error:
        raise KernelValueError(f"{path} is not a JSON object: {error}", fix) from error
    for key, value in _FIXED.items():
        if settings.get(key, value) != value:
            raise KernelValueError(f"{source} has {key} {settings[key]!r}, not {value!r}.", fix)
    sizes: dict[str, Any] = {name: settings.get(key) for name, key in _SIZES.items()}
    if not all(type(n) is int and n > 0 for n in sizes.values()) or sizes["width"] % sizes["heads"]:
        raise KernelValueError(f"{path} does not give the sizes of a GPT-2: {sizes}.", fix)
    return Config(
        **sizes,
        inner=settings.get("n_inner") or 4 * sizes["width"],
        eps=settings.get("layer_norm_epsilon", Config.eps),
        end_token=settings.get("eos_token_id"),
    )


def load(source: PathOrName = DEFAULT_MODEL) -> Model:
    """The model in a folder, or else the one of that name on the hub."""
    safetensors, config = extra("safetensors"), _config(source)
    path, weights = _file(source, "model.safetensors"), {}
    fix = "Use the weights that were saved with this config.json."
    try:
        opened = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise KernelValueError(f"Cannot read {path}: {error}", fix) from error
    with opened as file:
        stored = {key.removeprefix("transformer."): key for key in file.keys()}  # noqa: SIM118
        for name, shape in config.shapes().items():
            if name not in stored or (array := file.get_tensor(stored[name])).shape != shape:
                raise KernelValueError(f"{path} has no {name} of shape {list(shape)}.", fix)
            weights[name] = jnp.array(array.astype(np.float32, copy=False))
    return Model(config, weights)


def load_tokenizer(source: PathOrName = DEFAULT_MODEL) -> Any:
    """The model's `tokenizers.Tokenizer`: use `encode(text).ids` and `decode(tokens)`."""
    return extra("tokenizers").Tokenizer.from_file(_file(source, "tokenizer.json"))
