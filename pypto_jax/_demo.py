"""`pypto-jax demo`: y += 2 * x in each language under jax.jit, checked with chex."""

from __future__ import annotations

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

import pypto_jax as pypto
from pypto_jax import tik

ROWS, COLUMNS = 512, 1024
LANES = 64  # fp32 lanes in one repeat of a vector instruction.


@pypto.jit
def saxpy(y: pypto.Tensor, x: pypto.Tensor, alpha: float) -> None:
    pypto.set_vec_tile_shapes(8, COLUMNS)
    y.axpy_(x, alpha)


def build_tik_saxpy(alpha: float) -> Any:
    t = tik.Tik()
    y, x, z = (t.Tensor("float32", (ROWS, COLUMNS), tik.scope_gm, name) for name in "yxz")
    with t.for_range(0, ROWS) as row:
        y_ub = t.Tensor("float32", (COLUMNS,), tik.scope_ubuf, "y_ub")
        x_ub = t.Tensor("float32", (COLUMNS,), tik.scope_ubuf, "x_ub")
        t.data_move(y_ub, y[row, 0], 0, 1, COLUMNS // 8, 0, 0)
        t.data_move(x_ub, x[row, 0], 0, 1, COLUMNS // 8, 0, 0)
        t.vec_axpy(LANES, y_ub, x_ub, alpha, COLUMNS // LANES, 8, 8)
        t.data_move(z[row, 0], y_ub, 0, 1, COLUMNS // 8, 0, 0)
    return t.BuildCCE("tik_saxpy", inputs=[y, x], outputs=[z])


def demo() -> int:
    y, x = np.random.default_rng(0).standard_normal((2, ROWS, COLUMNS), np.float32)
    expected, tik_saxpy = y + 2 * x, build_tik_saxpy(2.0)
    print("No GPU or TPU has run pypto_jax yet. The plans for a TPU below are shown, not run.\n")

    print("PyPTO's `y.axpy_(x, 2.0)`. On a TPU, its TileShape gives the Pallas block spec:")
    print(saxpy.explain(y, x, 2.0, platform="tpu"))
    donated = jnp.array(y)
    address, path = donated.unsafe_buffer_pointer(), saxpy.explain(donated, donated + 1, 2.0).path
    result = jax.jit(saxpy, donate_argnums=0)(donated, x, 2.0)
    chex.assert_trees_all_close(result, expected, atol=1e-6)
    chex.assert_equal(result.unsafe_buffer_pointer(), address)
    print(f"PyPTO: matches NumPy under jax.jit here ({path}), in the donated buffer of y.\n")

    print("The same in TIK. Each Tensor in scope_ubuf lies in a Pallas memory space, VMEM:")
    print(tik_saxpy.explain(y, x, platform="tpu"))
    chex.assert_trees_all_close(jax.jit(tik_saxpy)(y, x), expected, atol=1e-6)
    print(f"TIK: matches NumPy under jax.jit here ({tik_saxpy.explain(y, x).path}).")
    return 0
