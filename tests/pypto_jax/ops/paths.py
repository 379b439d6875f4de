"""Every way in which a body can be run, as functions from arrays to a list of arrays."""

import jax
import numpy as np

import pypto_jax as pypto
from pypto_jax.kernels.plan import plan
from tests.kernels.cases import optimised


def _kernel(body):
    return pypto.jit(lambda *tensors: body(*tensors))


def _on_cpu(form):
    return lambda body, *arrays: _kernel(body).with_settings(cpu=form)(*arrays)


def _under_vmap(body, *arrays):
    """Only the first operand is batched, so that the others are broadcast."""
    twice = np.stack([arrays[0]] * 2)
    batched = jax.vmap(_kernel(body), (0, *[None] * len(arrays[1:])))
    return [result[1] for result in jax.jit(batched)(twice, *arrays[1:])]


def _under_grad(body, *arrays):
    return jax.jit(lambda *xs: jax.vjp(_kernel(body), *xs)[0])(*arrays)


def _on_constants(body, *arrays):
    return jax.jit(lambda first: _kernel(body)(first, *arrays[1:]))(arrays[0])


def _interpreted(platform):
    def run(body, *arrays):
        program = optimised(_kernel(body), *arrays)
        return jax.jit(plan(program, platform, interpret=True).run)(*arrays)

    return run


PATHS = {
    "xla": _on_cpu("xla"),
    "native": _on_cpu("native"),
    "eager": lambda body, *arrays: body(*(pypto.from_numpy(x.copy()) for x in arrays)),
    "constants": _on_constants,
    "vmap": _under_vmap,
    "grad": _under_grad,
    "gpu": _interpreted("gpu"),
    "tpu": _interpreted("tpu"),
}
# The others may take an FP32 or BF16 subnormal for zero.
KEEP_SUBNORMALS = ("native",)


def run(path, body, *arrays):
    """`body` takes a Tensor for each array, and returns a list of Tensors."""
    return [np.asarray(result) for result in PATHS[path](body, *arrays)]
