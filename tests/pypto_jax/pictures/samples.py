"""Small kernels whose counts can be worked out by hand."""

import jax
import numpy as np

import pypto_jax as pypto
from pypto_jax import tik


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pypto.jit
def tiled(x, out, rows=8, columns=16):
    pypto.set_vec_tile_shapes(rows, columns)
    for i in pypto.loop(0, x.shape[0], rows, idx_name="i"):
        for j in pypto.loop(0, x.shape[1], columns, idx_name="j"):
            tile = pypto.view(x, [rows, columns], [i, j])
            pypto.assemble(pypto.exp(tile) + tile, [i, j], out)


@pypto.jit
def saxpy(y, x):
    pypto.set_vec_tile_shapes(32, 32)
    y.axpy_(x, 2.0)


def two_cores(pitch=128):
    """Each core doubles 128 elements, and writes them at `pitch * core`."""
    t = tik.Tik()
    x, y = (t.Tensor("float32", (256,), name=name, scope=tik.scope_gm) for name in "xy")
    with t.for_range(0, 2, block_num=2) as core:
        ub = t.Tensor("float32", (128,), name="ub", scope=tik.scope_ubuf)
        t.data_move(ub, x[core * 128], 0, 1, 16, 0, 0)
        t.vec_add(64, ub, ub, ub, 2, 8, 8, 8)
        t.data_move(y[core * pitch], ub, 0, 1, 16, 0, 0)
    return t.BuildCCE("two_cores", inputs=[x], outputs=[y])
