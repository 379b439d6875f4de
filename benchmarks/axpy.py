"""`axpy_` against a donated `y + alpha * x` in jax.numpy, and torch's `add_`."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pypto_jax as pypto

from .timing import begin, best_of, feeding_back, print_table, seconds

ALPHA = 0.5


@pypto.jit
def saxpy(y: pypto.Tensor, x: pypto.Tensor, alpha: float, rows: int, columns: int) -> None:
    pypto.set_vec_tile_shapes(rows, columns)
    y.axpy_(x, alpha)


plain = jax.jit(lambda y, x: y + ALPHA * x, donate_argnums=0)


def rivals(
    shape: tuple[int, int], dtype: str, tile: tuple[int, int]
) -> dict[str, Callable[[], Any]]:
    y, x = np.random.default_rng(0).standard_normal((2, *shape), np.float32).astype(dtype)
    on_device = jnp.array(x)
    expected = y.astype(np.float32) + ALPHA * x.astype(np.float32)
    np.testing.assert_allclose(saxpy(jnp.array(y), on_device, ALPHA, *tile), expected, 1e-3, 1e-6)
    # One buffer for both, since where an array lies in memory shifts its time by a fifth.
    held = [jnp.array(y)]

    def update(function: Callable[..., Any], *constants: Any) -> Any:
        held[0] = function(held[0], on_device, *constants)
        return held[0]

    calls = {"ours": lambda: update(saxpy, ALPHA, *tile), "jax.numpy": lambda: update(plain)}
    if importlib.util.find_spec("torch"):
        import torch

        device = "cpu" if jax.default_backend() == "cpu" else "cuda"
        y_torch, x_torch = torch.tensor(y, device=device), torch.tensor(x, device=device)
        # Reading one element waits for a GPU.
        calls["torch"] = lambda: y_torch.add_(x_torch, alpha=ALPHA)[0, 0].item()
    return calls


def bandwidth() -> None:
    rows = []
    for dtype in ("float32", "float16"):
        for shape, tile in [
            ((4096, 4096), (32, 32)),
            ((4096, 4096), (256, 512)),
            ((4093, 4099), (32, 32)),
        ]:
            times = best_of(rivals(shape, dtype, tile), rounds=60)
            spec = jax.ShapeDtypeStruct(shape, dtype)
            jitted = jax.jit(lambda y, x, tile=tile: saxpy(y, x, ALPHA, *tile), donate_argnums=0)
            temporary = jitted.lower(spec, spec).compile().memory_analysis().temp_size_in_bytes
            ours = times.pop("ours")
            ratios = [f"{ours / other:.2f}×" for other in times.values()]
            rows.append(
                [dtype, str(shape), str(tile), f"{ours * 1e3:.2f}", *ratios, str(temporary)]
            )
    print_table(
        ["dtype", "shape", "TileShape", "ms", *(f"of {n}" for n in times), "temporary bytes"], rows
    )


def growth() -> None:
    sizes = {str(n): rivals((n, 4096), "float32", (32, 32))["ours"] for n in (8192, 81920)}
    small, large = best_of(sizes).values()
    print(f"Ten times the elements (128 MiB to 1.25 GiB an array): {large / small:.1f}× the time")


def overhead() -> None:
    y, x = jnp.ones((1, 3)), jnp.ones((1, 3))
    jax.block_until_ready(plain(jnp.ones((1, 3)), x))
    print(f"First call: {seconds(lambda: saxpy(jnp.copy(y), x, ALPHA, 32, 32)):.2f} s")

    def ours(y: jax.Array) -> jax.Array:
        for _ in range(1000):
            y = saxpy(y, x, ALPHA, 32, 32)
        return y

    def bare(y: jax.Array) -> jax.Array:
        for _ in range(1000):
            y = plain(y, x)
        return y

    times = best_of({f.__name__: feeding_back(f, jnp.copy(y)) for f in (ours, bare)}, rounds=25)
    ratio = times["ours"] / times["bare"]
    print(f"Warm call on [1, 3]: {times['ours'] * 1e3:.1f} µs, {ratio:.2f}× a bare jax.jit call\n")


if __name__ == "__main__":
    begin()
    overhead()
    bandwidth()
    growth()
