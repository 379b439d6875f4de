"""Mosaic's slow moves between lanes, for the tiles of a loop that would otherwise go to XLA.

From the v5 on, it folds the last axes of a 32-bit array into one, and unfolds them, at any size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...tracing.ir.shapes import without_units
from ..grid.dialect import Types, as_numbers
from ..report import Shape
from .dialect import TpuDialect

MOST_REGROUPED = 2**17


class RegroupingDialect(TpuDialect):
    def reshape(self, x: Array, old: Shape, new: Shape) -> Array:
        is_plain = without_units(old) == without_units(new) or self.can_regroup(old, new)
        if is_plain or math.prod(old) > MOST_REGROUPED:
            return super().reshape(x, old, new)
        return as_numbers(lambda lanes: lanes.reshape(1, -1).reshape(new), x)

    def lower_transpose(self, types: Types, x: Array, permutation: Sequence[int]) -> Array:
        old, new = types[0].shape, types[1].shape
        wanted = [axis for axis in permutation if old[axis] != 1]
        if len(wanted) < 3:
            return super().lower_transpose(types, x, permutation)
        order, x = sorted(wanted), self.reshape(x, old, without_units(old))
        for place, axis in enumerate(wanted):
            for k in range(order.index(axis), place, -1):  # Only neighbouring axes can be swapped.
                x = as_numbers(lambda lanes, k=k: jnp.swapaxes(lanes, k - 1, k), x)
                order[k - 1], order[k] = order[k], order[k - 1]
        return self.reshape(x, without_units(new), new)

    def lower_dot_general(self, types: Types, a: Array, b: Array, **params: Any) -> Array:
        summed, shared = params["dimension_numbers"]
        if shared[0] or all(kind.ndim <= 2 for kind in types[:2]) and len(summed[0]) == 1:
            return super().lower_dot_general(types, a, b, **params)
        return self.expanded(_as_matrices, types, a, b, summed=summed, result=types[2])

    def cut(self, shape: Shape, axis: int, start: int, size: int, stride: int, x: Array) -> Array:
        if stride == 1:
            return super().cut(shape, axis, start, size, stride, x)
        before, after = shape[:axis], shape[axis + 1 :]
        x = lax.slice_in_dim(x, start, start + (size - 1) * stride + 1, axis=axis)
        x = lax.concatenate([x, jnp.zeros((*before, stride - 1, *after), x.dtype)], axis)
        x = self.reshape(x, x.shape, (*before, size, stride, *after))
        x = lax.slice_in_dim(x, 0, 1, axis=axis + 1)
        return self.reshape(x, x.shape, (*before, size, *after))


def _as_matrices(a: Array, b: Array, summed: Sequence[Sequence[int]], result: Any) -> Array:
    def matrix(x: Array, axes: Sequence[int]) -> Array:
        moved = jnp.moveaxis(x, tuple(axes), tuple(range(-len(axes), 0)))
        return moved.reshape(-1, math.prod(x.shape[axis] for axis in axes))

    numbers = ((1,), (1,)), ((), ())
    left, right = map(matrix, (a, b), summed)
    return lax.dot_general(left, right, numbers, None, result.dtype).reshape(result.shape)
