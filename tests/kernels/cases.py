"""Kernels of each shape that the accelerator forms handle, with NumPy references."""

import contextlib
import importlib.util
import io
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

import pypto_jax as pypto
from pypto_jax.kernels.offline import job_of
from pypto_jax.kernels.plan import plan
from pypto_jax.tracing.jaxprs.compat import OLDEST_MOSAIC_GPU, equations

F32, F16, BF16 = np.float32, np.float16, jnp.bfloat16
TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
# Where JAX has Triton, it serves the chips that are too old for that JAX's Mosaic GPU.
TRITON = "gpu:a100"
needs_triton = pytest.mark.skipif(
    not importlib.util.find_spec("jax.experimental.pallas.triton") or OLDEST_MOSAIC_GPU < (9, 0),
    reason="this JAX needs no Triton",
)
# Pallas's strictest way to run a TPU kernel. Its two cores take the steps in a random order.
STRICT_TPU = pltpu.InterpretParams(
    detect_races=True, uninitialized_memory="nan", num_cores_or_threads=2, random_seed=0
)


@contextlib.contextmanager
def without_races():
    """Pallas's interpreters only print the races that they find."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
        jax.effects_barrier()
    assert "RACE DETECTED" not in printed.getvalue(), printed.getvalue()[:2000]


@pypto.jit
def axpy(y, x, tile):
    pypto.set_vec_tile_shapes(*tile)
    y.axpy_(x, 2.5)


@pypto.jit
def chain(out, x, bias):
    shifted = x + bias
    out[:] = pypto.maximum(shifted * pypto.sigmoid(shifted), pypto.tanh(x))


@pypto.jit
def softmax(out, x):
    weights = pypto.exp(x - pypto.amax(x, -1, True))
    out[:] = weights / pypto.sum(weights, -1, True)


@pypto.jit
def rms_norm(out, x, gamma):
    wide = pypto.cast(x, pypto.DT_FP32)
    mean = pypto.sum(wide * wide, -1, True) / x.shape[-1]
    out[:] = pypto.cast(wide / pypto.sqrt(mean + 1e-5), x.dtype) * gamma


@pypto.jit
def row_max(out, x):
    out[:] = pypto.amax(x, -1, True)


@pypto.jit
def rotate(out, x, angle):
    half = x.shape[-1] // 2
    doubled = x + x
    turned = pypto.concat([pypto.neg(doubled[:, half:]), doubled[:, :half]], -1)
    out[:] = doubled * pypto.cos(angle) + turned * pypto.sin(angle)


@pypto.jit
def matmul(out, a, b, tile):
    (rows, depth), columns = a.shape, b.shape[1]
    for i in pypto.loop(pypto.ceildiv(rows, tile)):
        for j in pypto.loop(pypto.ceildiv(columns, tile)):
            total = pypto.zeros([tile, tile], dtype=pypto.DT_FP32)
            for k in pypto.loop(pypto.ceildiv(depth, tile)):
                left = pypto.view(a, [tile, tile], [i * tile, k * tile])
                right = pypto.view(b, [tile, tile], [k * tile, j * tile])
                total[:] = total + pypto.matmul(left, right, pypto.DT_FP32)
            pypto.assemble(pypto.cast(total, out.dtype), [i * tile, j * tile], out)


@pypto.jit
def running_sum(y, rows):
    for i in pypto.loop(1, y.shape[0] // rows):
        y[i * rows : (i + 1) * rows] = y[i * rows : (i + 1) * rows] + y[(i - 1) * rows : i * rows]


@pypto.jit
def scan_between(out, x):
    scanned = pypto.cumprod(pypto.tanh(x), 1)
    out[:] = scanned * x + 1.0


def _softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _rotate(x, angle):
    first, second = np.split(2 * x, 2, -1)
    return 2 * x * np.cos(angle) + np.concatenate([-second, first], -1) * np.sin(angle)


REFERENCES = {
    axpy: lambda y, x, _: y + 2.5 * x,
    chain: lambda _, x, b: np.maximum((x + b) / (1 + np.exp(-x - b)), np.tanh(x)),
    softmax: lambda _, x: _softmax(x),
    rms_norm: lambda _, x, gamma: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gamma,
    row_max: lambda _, x: x.max(-1, keepdims=True),
    rotate: lambda _, x, angle: _rotate(x, angle),
    matmul: lambda _, a, b, tile: a @ b,
    running_sum: lambda y, rows: y.reshape(-1, rows, y.shape[1]).cumsum(0).reshape(y.shape),
    scan_between: lambda _, x: np.tanh(x).cumprod(1) * x + 1,
}


class Case(NamedTuple):
    """A kernel whose first arguments are arrays of these shapes, and the rest constants."""

    kernel: Callable
    shapes: list
    dtype: type = F32
    constants: tuple = ()

    def __str__(self):
        sizes = "x".join(map(str, self.shapes[0]))
        return "-".join(
            [self.kernel.name, sizes, np.dtype(self.dtype).name, *map(str, self.constants)]
        )

    @property
    def types(self):
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]

    @property
    def optimised(self):
        return optimised(self.kernel, *self.types, *self.constants)

    def plan(self, platform, interpret=False, **options):
        return plan(self.optimised, platform, interpret, **options)

    def job(self, platform):
        return job_of(self.optimised.recorded, self.plan(platform), (0,))

    def check(self, platform, interpret=True, **options):
        """Run the platform's form on CPU, compare with NumPy, and return its plan."""
        rng = np.random.default_rng(0)
        arrays = [rng.standard_normal(shape).astype(self.dtype) for shape in self.shapes]
        want = REFERENCES[self.kernel](*(x.astype(np.float64) for x in arrays), *self.constants)
        chosen = self.plan(platform, interpret, **options)
        with without_races():
            (got,) = jax.block_until_ready(jax.jit(chosen.run)(*arrays))
        tolerance = TOLERANCE[got.dtype.name]
        assert got.dtype == self.dtype
        np.testing.assert_allclose(
            np.asarray(got, F32), want, tolerance, tolerance * np.abs(want).max()
        )
        return chosen


def optimised(kernel, *args, **kwargs):
    signature, _ = kernel._prepare(kernel._bind(args, kwargs), abstract=True)
    return signature.function.optimised


def family(rows, columns, dtype=F32):
    """One case of each loop-free kind."""
    full, row = (rows, columns), (1, columns)
    return [
        Case(axpy, [full, full], F32 if dtype == BF16 else dtype, ((32, 32),)),
        Case(chain, [full, full, row], dtype),
        Case(softmax, [full, full], dtype),
        Case(rms_norm, [full, full, row], dtype),
        Case(row_max, [(rows, 1), full], dtype),
    ]


def product(rows, depth, columns, tile, dtype=F32):
    return Case(matmul, [(rows, columns), (rows, depth), (depth, columns)], dtype, (tile,))


def pallas_calls(function, *types):
    jaxpr = jax.make_jaxpr(function)(*types).jaxpr
    return [eqn for eqn in equations(jaxpr) if eqn.primitive.name == "pallas_call"]
