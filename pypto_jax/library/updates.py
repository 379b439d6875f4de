"""Updates in place."""

from __future__ import annotations

import math

import pypto_jax as pypto
from pypto_jax import Tensor

from ._tiles import has_no_work


@pypto.jit
def axpy(
    x: Tensor, y: Tensor, alpha: float = 1.0, tile_rows: int = 32, tile_width: int = 256
) -> None:
    """Add `alpha * x` to `y`: a residual connection, or a step of gradient descent."""
    if has_no_work(math.prod(map(int, y.shape)), y):
        return
    pypto.set_vec_tile_shapes(*[1, 1, tile_rows, tile_width][-y.dim :])
    pypto.axpy_(y, x, alpha)
