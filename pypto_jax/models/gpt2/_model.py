"""The network. JAX only cuts and rearranges arrays here; kernels do all the arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ... import library
from ..._call.sources import is_traced
from ...tracing.ir.errors import KernelValueError

# A prompt is read this many tokens at a time, so that one compilation serves every length.
PROMPT_CHUNK = 16

Cache = list[tuple[jax.Array, jax.Array]]
Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes of a GPT-2. Generation stops after `end_token`."""

    vocabulary: int
    positions: int
    width: int
    layers: int
    heads: int
    inner: int
    eps: float = 1e-5
    end_token: int | None = None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight, under its name in a checkpoint."""
        width, inner = self.width, self.inner
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        parts = {f"h.{k}.{name}": s for k in range(self.layers) for name, s in block.items()}
        shapes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocabulary, width),
            "wpe.weight": (self.positions, width),
        }
        for name, shape in (parts | {"ln_f": (width,)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        return shapes


def _fresh(*shape: int, dtype: DTypeLike = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Model:
    """A GPT-2 with fp32 weights. It is a pytree, so `jax.grad(Model.loss)` gives a Model."""

    config: Config = field(metadata={"static": True})
    weights: dict[str, jax.Array] = field(repr=False)

    @staticmethod
    def random(config: Config, seed: int = 0) -> Model:
        """An untrained model."""
        rng, weights = np.random.default_rng(seed), {}
        for name, shape in config.shapes().items():
            is_gain = len(shape) == 1 and name.endswith("weight")
            values = rng.normal(float(is_gain), config.width**-0.5, shape)
            weights[name] = jnp.asarray(values.astype(np.float32))
        return Model(config, weights)

    def logits(self, tokens: ArrayLike | Sequence[int]) -> jax.Array:
        """`[tokens, vocabulary]`: the scores of what follows each token."""
        return _logits(self, self._checked(tokens))

    def loss(self, tokens: ArrayLike | Sequence[int]) -> jax.Array:
        """The mean cross-entropy of each token after the first, given those before it."""
        return _loss(self, self._checked(tokens, least=2))

    def descend(self, tokens: ArrayLike | Sequence[int], rate: float) -> tuple[Model, jax.Array]:
        """One step of gradient descent, and the loss before it. These weights are donated."""
        return _descend(self, self._checked(tokens, least=2), np.float32(-rate))

    def generate(self, prompt: ArrayLike | Sequence[int], count: int) -> Iterator[int]:
        """Up to `count` more tokens, each the likeliest, as they are made."""
        if not isinstance(count, int | np.integer) or count < 0:
            raise KernelValueError(f"Cannot generate {count!r} tokens.", "Give a count from 0 up.")
        return self._generated(np.asarray(self._checked(prompt, more=count)), count)

    def _generated(self, prompt: np.ndarray, count: int) -> Iterator[int]:
        config = self.config
        shape = (config.heads, config.positions, config.width // config.heads)
        zeros = functools.partial(jnp.zeros, shape, np.float32)
        cache = [(zeros(), zeros()) for _ in range(config.layers)]
        padded = np.pad(prompt, (0, -len(prompt) % PROMPT_CHUNK))
        for start in range(0, len(prompt), PROMPT_CHUNK):
            # Later tokens overwrite the padding's keys before anything attends to them.
            chunk, last = (
                padded[start : start + PROMPT_CHUNK],
                min(len(prompt) - start, PROMPT_CHUNK),
            )
            cache, token = _advance(self, cache, chunk, np.int32(start), np.int32(last - 1))
        for made in range(count):
            if made:
                place = np.int32(len(prompt) + made - 1)
                cache, token = _advance(self, cache, token, place, np.int32(0))
            yield (number := token.item())
            if number == config.end_token:
                return

    def _checked(self, given: ArrayLike | Sequence[int], least: int = 1, more: int = 0) -> Any:
        config = self.config
        tokens: Any = given if is_traced(given) else np.asarray(given)
        if tokens.ndim != 1 or len(tokens) < least or tokens.dtype.kind not in "iu":
            raise KernelValueError(
                f"The tokens are {tokens.dtype}{list(tokens.shape)}.",
                f"Give one sequence of at least {least} integers. For a batch, use jax.vmap.",
            )
        if len(tokens) + more > config.positions:
            raise KernelValueError(
                f"The text would have {len(tokens) + more} tokens, but the model takes "
                f"{config.positions} at most.",
                "Give fewer tokens, or ask for fewer.",
            )
        if not is_traced(tokens) and not 0 <= tokens.min() <= tokens.max() < config.vocabulary:
            raise KernelValueError(
                f"Tokens must lie in 0 to {config.vocabulary - 1}, but these run from "
                f"{tokens.min()} to {tokens.max()}.",
                "Use the model's own tokenizer.",
            )
        return tokens.astype(np.int32)

    def _pair(self, name: str) -> tuple[jax.Array, jax.Array]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _normalised(self, name: str, x: jax.Array) -> jax.Array:
        rows = min(len(x), 8)
        return library.layer_norm(x, *self._pair(name), _fresh(*x.shape), self.config.eps, rows)

    def _linear(self, name: str, x: jax.Array) -> jax.Array:
        matrix, bias = self._pair(name)
        return library.matmul(x, matrix, _fresh(len(x), len(bias)), bias)

    def _hidden(self, tokens: jax.Array, start: ArrayLike, attend: Attend) -> jax.Array:
        config, count = self.config, len(tokens)
        tables = self.weights["wte.weight"], self.weights["wpe.weight"]
        x = library.embed(tokens, *tables, start, _fresh(count, config.width))
        for layer in range(config.layers):
            block = f"h.{layer}"
            qkv = self._linear(f"{block}.attn.c_attn", self._normalised(f"{block}.ln_1", x))
            heads = attend(layer, *qkv.reshape(count, 3, config.heads, -1).transpose(1, 2, 0, 3))
            joined = heads.transpose(1, 0, 2).reshape(x.shape)
            x = library.axpy(self._linear(f"{block}.attn.c_proj", joined), x)
            wide = self._linear(f"{block}.mlp.c_fc", self._normalised(f"{block}.ln_2", x))
            wide = library.gelu(wide, _fresh(*wide.shape), tanh=True, tile_rows=min(count, 32))
            x = library.axpy(self._linear(f"{block}.mlp.c_proj", wide), x)
        return x

    def _scores(self, hidden: jax.Array) -> jax.Array:
        table, x = self.weights["wte.weight"], self._normalised("ln_f", hidden)
        return library.matmul(x, table, _fresh(len(x), len(table)), b_trans=True)


@jax.jit
def _logits(model: Model, tokens: jax.Array) -> jax.Array:
    def attend(_: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return library.flash_attention(q, k, v, _fresh(*q.shape))

    return model._scores(model._hidden(tokens, 0, attend))


@jax.jit
def _loss(model: Model, tokens: jax.Array) -> jax.Array:
    return library.cross_entropy(_logits(model, tokens[:-1]), tokens[1:], _fresh(1)).reshape(())


@functools.partial(jax.jit, donate_argnums=0)
def _descend(model: Model, tokens: jax.Array, step: jax.Array) -> tuple[Model, jax.Array]:
    loss, gradient = jax.value_and_grad(_loss)(model, tokens)
    return jax.tree.map(lambda g, w: library.axpy(g, w, step), gradient, model), loss


@functools.partial(jax.jit, donate_argnums=1)
def _advance(
    model: Model, cache: Cache, tokens: jax.Array, start: jax.Array, last: jax.Array
) -> tuple[Cache, jax.Array]:
    """Cache the tokens from place `start` on, and choose what follows `tokens[last]`."""
    updated = []

    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        *pair, out = library.cached_attention(q, k, v, start, *cache[layer], _fresh(*q.shape))
        updated.append((pair[0], pair[1]))
        return out

    hidden = model._hidden(tokens, start, attend)
    hidden = jax.lax.dynamic_slice_in_dim(hidden, last, 1, allow_negative_indices=False)
    return updated, library.likeliest(model._scores(hidden), _fresh(1, dtype=np.int32))
