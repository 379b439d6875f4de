"""A kernel's gradient beside jax.numpy's, and its vmap beside the kernel on the whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pypto_jax import library

from .timing import begin, best_of, print_table

Function = Callable[..., Any]


def like(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def fresh(kernel: Function, **options: Any) -> Function:
    """The kernel, with an output like its first input."""
    return lambda *inputs: kernel(*inputs, like(inputs[0]), **options)


def matmul(a: Any, b: Any) -> Any:
    return library.matmul(a, b, jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype))


def softmax(x: Any) -> Any:
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias


def attention(q: Any, k: Any, v: Any) -> Any:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf)) @ v


ROWS, RAGGED, HEADS = (2048, 2048), (2000, 2001), (8, 512, 64)
# The kernel, its formula, the inputs' shapes, and how many of the inputs have the batch axis.
CASES: dict[str, tuple[Function, Function, list[tuple[int, ...]], int]] = {
    "axpy": (lambda x, y: library.axpy(x, y, 2.0), lambda x, y: y + 2 * x, [ROWS] * 2, 2),
    "gelu": (fresh(library.gelu, tanh=True), jax.nn.gelu, [ROWS], 1),
    "gelu, ragged": (fresh(library.gelu, tanh=True), jax.nn.gelu, [RAGGED], 1),
    "softmax": (fresh(library.softmax), softmax, [ROWS], 1),
    "layer_norm": (fresh(library.layer_norm), layer_norm, [ROWS, ROWS[1:], ROWS[1:]], 1),
    "matmul": (matmul, jnp.matmul, [(1024, 1024)] * 2, 1),
    "flash_attention": (fresh(library.flash_attention), attention, [HEADS] * 3, 3),
}
BATCH = 8


def ratio(name: str, ours: Callable[[], Any], peer: Callable[[], Any]) -> list[str]:
    for got, wanted in zip(jax.tree.leaves(ours()), jax.tree.leaves(peer()), strict=True):
        if not jnp.abs(got.reshape(wanted.shape) - wanted).max() <= 1e-3 * jnp.abs(wanted).max():
            raise SystemExit(f"{name} differs from its peer")
    best = best_of({"ours": ours, "peer": peer})
    return [f"{1e3 * best['ours']:.1f} ms", f"{best['ours'] / best['peer']:.2f}×"]


def gradient(function: Function, inputs: list[Any], cotangent: Any) -> Callable[[], Any]:
    pull = jax.jit(lambda cotangent, *inputs: jax.vjp(function, *inputs)[1](cotangent))
    return functools.partial(pull, cotangent, *inputs)


def main() -> None:
    begin()
    rng, rows = np.random.default_rng(0), []
    for name, (kernel, formula, shapes, mapped) in CASES.items():
        cotangent, *inputs = (
            jnp.asarray(rng.standard_normal(s, np.float32)) for s in [shapes[0], *shapes]
        )
        pair = (gradient(function, inputs, cotangent) for function in (kernel, jax.jit(formula)))
        split = [x.reshape(BATCH, -1, *x.shape[1:]) for x in inputs[:mapped]] + inputs[mapped:]
        batched = jax.vmap(kernel, [0 if k < mapped else None for k in range(len(inputs))])
        calls = (
            functools.partial(jax.jit(batched), *split),
            functools.partial(jax.jit(kernel), *inputs),
        )
        rows.append([name, *ratio(name, *pair), *ratio(name, *calls)])
    print_table(("Kernel", "Gradient", "Against jax.numpy", "vmap", "Against one call"), rows)


if __name__ == "__main__":
    main()
