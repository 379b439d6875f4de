"""`pypto-jax demo`: y += 2 * x in each language, checked against NumPy."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

import pypto_jax as pypto
from pypto_jax import tik

ROWS, COLUMNS = 256, 1024
LANES = 64  # fp32 lanes in one repeat of a vector instruction.


@pypto.jit
def saxpy(y: pypto.Tensor, x: pypto.Tensor, alpha: float) -> None:
    pypto.set_vec_tile_shapes(32, 32)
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
    failures = 0
    for language, kernel, extra in (("PyPTO", saxpy, (2.0,)), ("TIK", build_tik_saxpy(2.0), ())):
        args = (jnp.array(y), jnp.array(x), *extra)
        print(kernel.explain(*args))
        error = np.abs(np.asarray(kernel(*args)) - (y + 2 * x)).max()
        matches = bool(error <= 1e-6)
        failures += not matches
        verdict = "matches" if matches else "DIFFERS FROM"
        print(f"{language}: {verdict} NumPy on {y.size} elements (largest error {error:.1g})\n")
    return failures
