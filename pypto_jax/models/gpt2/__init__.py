"""GPT-2 in PyPTO kernels. Loading a checkpoint needs the `models` extra.

`python -m pypto_jax.models.gpt2 "Some text"` continues a text.
"""

from ._checkpoint import load, load_tokenizer
from ._model import Config, Model

__all__ = ["Config", "Model", "load", "load_tokenizer"]
