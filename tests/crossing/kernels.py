"""The kernels of the crossing test. Each maps `x`, `[rows, 16]`, and `w`, `[16, 16]`, to an array
of the shape of `x`. Asked for two results, it also gives `-x`.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import pypto_jax as pypto
from pypto_jax import library, tik
from pypto_jax.library import tik as operators
from tests.crossing import generators

WIDTH = 16
RESULTS = ("one written", "two written", "one returned", "two returned")


@dataclass(frozen=True)
class Case:
    """`build(seed, results, rows)` gives a kernel, with free sizes if `rows` is None.

    `reference(seed, x, w)` is NumPy's first result.
    """

    build: Callable
    reference: Callable
    # Lays out a call: `arguments(x, w, outs)` gives `args` and `kwargs`.
    arguments: Callable = lambda x, w, outs: ((x, w, *outs), {})
    results: tuple = RESULTS
    is_exact: bool = False  # It has NumPy's very bits.
    stays_free: bool = True  # One compilation serves all long inputs.
    is_tik: bool = False


def _negate(x, out):
    pypto.set_vec_tile_shapes(8, WIDTH)
    for row in pypto.loop(0, x.shape[0], 8):
        out[row:] = pypto.view(x, [8, WIDTH], [row, 0]) * -1.0


def _pypto_kernel(body_of, seed, results, rows):
    body, Rows = body_of(seed), pypto.Tensor([pypto.STATIC if rows else pypto.DYNAMIC, WIDTH])

    def one_written(x: Rows, w, out: Rows):
        pypto.set_vec_tile_shapes(8, WIDTH)
        body(x, w, out)

    def two_written(x: Rows, w, out: Rows, negated: Rows):
        one_written(x, w, out)
        _negate(x, negated)

    def one_returned(x: Rows, w):
        out = pypto.Tensor(x.shape, x.dtype)
        one_written(x, w, out)
        return out

    def two_returned(x: Rows, w):
        out, negated = pypto.Tensor(x.shape, x.dtype), pypto.Tensor(x.shape, x.dtype)
        two_written(x, w, out, negated)
        return out, negated

    forms = one_written, two_written, one_returned, two_returned
    return pypto.jit(forms[RESULTS.index(results)])


def written(body, reference, **facts):
    """`body(x, w, out)` is PyPTO, and `reference(x, w)` is NumPy."""
    build = functools.partial(_pypto_kernel, lambda _: body)
    return Case(build, lambda _, x, w: reference(x, w), **facts)


NUMPY_OPS = types.SimpleNamespace(
    tanh=np.tanh,
    amax=lambda x, axis, keepdim: x.max(axis, keepdims=keepdim),
    sum=lambda x, axis, keepdim: x.sum(axis, keepdims=keepdim),
)


def generated(generator, ours, numpys, **facts):
    """The reference is the same body, run by Python on NumPy arrays."""

    def reference(seed, x, w):
        generator(seed)(x, w, out := np.zeros_like(x), **numpys)
        return out

    build = functools.partial(
        _pypto_kernel, lambda seed: functools.partial(generator(seed), **ours)
    )
    return Case(build, reference, **facts)


def _double(x, w, out):
    for row in pypto.loop(0, x.shape[0], 8):
        out[row:] = x[row : row + 8] * 2


def _whole(x, w, out):
    out[:] = x * w[0:1]


def _product(x, w, out):
    pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
    for row in pypto.loop(0, x.shape[0], 32):
        out[row:] = pypto.matmul(x[row : row + 32], w, pypto.DT_FP32)


def _softmax(x, w):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _layer_norm(x, w):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w[0] + w[1]


def _tik_rows(seed, results, rows):
    """Doubles as many rows as a random formula of their number says, and copies the rest."""
    t = tik.Tik()
    given = t.InputScalar(("int32", "int64", "uint32", "uint64")[seed % 4], "rows")
    n = rows or given
    x, y, z = (t.Tensor("float32", (n, WIDTH), tik.scope_gm, name) for name in "xyz")
    outputs = [y, z] if results.startswith("two") else [y]
    limit = t.Scalar("int32", init_value=generators.on_scalars(seed)(n))
    with t.for_range(0, n) as i:
        row, result = (t.Tensor("float32", (WIDTH,), tik.scope_ubuf, name) for name in "ab")
        t.data_move(row, x[i, 0], 0, 1, 2, 0, 0)
        with t.if_scope(i < limit):
            t.vec_muls(WIDTH, result, row, 2.0, 1, 8, 8)
            t.data_move(y[i, 0], result, 0, 1, 2, 0, 0)
        with t.else_scope():
            t.data_move(y[i, 0], row, 0, 1, 2, 0, 0)
        if len(outputs) == 2:
            t.vec_muls(WIDTH, result, row, -1.0, 1, 8, 8)
            t.data_move(z[i, 0], result, 0, 1, 2, 0, 0)
    return t.BuildCCE("doubled", [x], outputs, flowtable=[given])


def _doubled(seed, x, w):
    return np.where(np.arange(len(x))[:, None] < generators.on_scalars(seed)(len(x)), x * 2, x)


def _out(outs):
    return {"out": outs[0] if len(outs) == 1 else tuple(outs)} if outs else {}


KERNELS = {
    "double": written(_double, lambda x, w: x * 2, is_exact=True),
    "whole": written(_whole, lambda x, w: x * w[0], is_exact=True, stays_free=False),
    "product": written(_product, np.matmul),
    "matmul": written(library.matmul, np.matmul),
    "softmax": written(lambda x, w, out: library.softmax(x, out), _softmax),
    "layer_norm": written(lambda x, w, out: library.layer_norm(x, w[0], w[1], out), _layer_norm),
    "on_sizes": generated(
        generators.on_sizes, {"loop": pypto.loop}, {"loop": range}, is_exact=True, stays_free=False
    ),
    "on_tiles": generated(
        generators.on_tiles,
        {"loop": pypto.loop, "ops": pypto},
        {"loop": range, "ops": NUMPY_OPS},
        stays_free=False,
    ),
    "tik_rows": Case(
        _tik_rows,
        _doubled,
        lambda x, w, outs: ((x, x.shape[0]), _out(outs)),
        is_exact=True,
        is_tik=True,
    ),
    "tik_add": Case(
        lambda *_: operators.add("float32", tile=192),
        lambda _, x, w: x + x,
        lambda x, w, outs: ((x, x, x.shape[0] * WIDTH), _out(outs)),
        ("one written",),
        is_exact=True,
        is_tik=True,
    ),
}
