"""Give a Pallas kernel the derivative and batching rules of its pure form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap

Function = Callable[..., tuple[Any, ...]]


def transformable(kernel: Function, pure: Function) -> Function:
    """`kernel`, except that `jvp`, `grad` and `vmap` transform `pure` in its place."""
    batchable = custom_vmap(kernel)

    @batchable.def_vmap
    def batched(size: int, is_batched: list[bool], *arrays: Any) -> tuple[Any, Any]:
        in_axes = [0 if flag else None for flag in is_batched]
        results = jax.vmap(pure, in_axes, axis_size=size)(*arrays)
        return results, (True,) * len(results)

    differentiable = jax.custom_jvp(lambda *arrays: batchable(*arrays))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(pure, primals, tangents))
    return differentiable
