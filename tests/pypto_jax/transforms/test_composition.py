"""vmap, scan, checkpoint, eval_shape, nested jit and export."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.library import tik
from tests.support import counting, normal, python


@pypto.jit
def add_rows(y, x):
    """y[1:] += 2 * x[:-1], a row at a time."""
    for row in pypto.loop(1, y.shape[0]):
        y[row:, 0:] = y[row : row + 1] + x[row - 1 : row] * 2.0


def added(y, x):
    y = np.array(y)
    y[..., 1:, :] += 2 * np.asarray(x)[..., :-1, :]
    return y


@pytest.mark.parametrize("axes", [(0, 0), (2, 1), (None, 0), (1, None)], ids=str)
def test_vmap_on_any_axes(axes):
    batches = counting(2, 3, 4), 100 + counting(2, 3, 4)
    pairs = list(zip(batches, axes, strict=True))
    given = [jnp.asarray(x[0] if axis is None else np.moveaxis(x, 0, axis)) for x, axis in pairs]
    wanted = added(*(x[[0, 0]] if axis is None else x for x, axis in pairs))
    np.testing.assert_array_equal(jax.vmap(add_rows, axes, 2)(*given), np.moveaxis(wanted, 0, 2))
    assert not any(array.is_deleted() for array in given)


def test_vmap_nests_and_commutes_with_grad():
    y, x = jnp.zeros((2, 2, 3, 4)), jnp.asarray(counting(2, 2, 3, 4))
    np.testing.assert_array_equal(jax.vmap(jax.vmap(add_rows))(y, x), added(y, x))
    wanted = np.broadcast_to(np.float32([[2], [2], [0]]), (2, 3, 4))
    outside = jax.grad(lambda x: jax.vmap(add_rows)(y[0], x).sum())
    inside = jax.vmap(jax.grad(lambda x: add_rows(y[0, 0], x).sum()))
    for gradient in (outside, inside):
        np.testing.assert_array_equal(jax.jit(gradient)(x[0]), wanted)


@pytest.mark.parametrize("language", ["pypto", "tik"])
def test_a_kernel_as_the_checkpointed_body_of_a_scan(language):
    add = tik.add("float32", 64)
    step = library.axpy if language == "pypto" else lambda x, y: add(x, y, 8, out=y)

    def total(y, xs):
        return jax.lax.scan(jax.checkpoint(lambda y, x: (step(x * x, y), None)), y, xs)[0]

    y, xs = jnp.ones(8), jnp.asarray(counting(3, 8))
    np.testing.assert_array_equal(total(y, xs), 1 + (counting(3, 8) ** 2).sum(0))
    np.testing.assert_array_equal(jax.grad(lambda xs: total(y, xs).sum())(xs), 2 * counting(3, 8))
    assert not y.is_deleted()


TRANSFORMATIONS = {
    "nested jit": lambda f, x: jax.jit(jax.jit(f))(x),
    "eval_shape": jax.eval_shape,
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,))[0],
    "vjp": lambda f, x: jax.vjp(f, x)[0],
    "vmap": lambda f, x: jax.vmap(f)(x[None])[0],
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_no_transformation_donates_an_array_that_it_closes_over(name):
    y, x = jnp.ones((3, 4)), jnp.asarray(counting(3, 4))
    # The second call sees no tracer at all, and is like one that has donated before.
    add_rows(jnp.ones((3, 4)), x)
    result = TRANSFORMATIONS[name](lambda x: add_rows(y, x) + add_rows(y, jnp.zeros((3, 4))), x)
    assert not y.is_deleted() and result.shape == (3, 4)
    if name != "eval_shape":
        np.testing.assert_array_equal(result, added(y, x) + 1)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_transformations_lower_for_other_platforms(platform):
    def everything(y, x):
        gradient = jax.grad(lambda x: add_rows(y, x).sum())(x)
        return gradient, jax.vmap(add_rows, (0, None))(y[None], x)

    traced = jax.jit(everything).trace(*[jax.ShapeDtypeStruct((8, 128), np.float32)] * 2)
    lowered = traced.lower(lowering_platforms=(platform,))
    assert [leaf.shape for leaf in lowered.out_info] == [(8, 128), (1, 8, 128)]


LOADER = """
import pathlib, sys
sys.modules["pypto_jax"] = None
import jax, numpy as np
loaded = jax.export.deserialize(bytearray(pathlib.Path("saved").read_bytes()))
x = np.load("x.npy")
np.save("results.npy", loaded.call(x))
np.save("gradient.npy", jax.grad(lambda x: loaded.call(x)[0].sum())(x))
"""


def test_a_process_without_the_package_runs_an_exported_kernel(tmp_path):
    pytest.importorskip("flatbuffers")
    x, softmax = normal(3, 8), tik.softmax(3, 8)
    both = jax.jit(lambda x: jnp.stack([add_rows(x * x, x), softmax(x)]))
    saved = jax.export.export(both, platforms=["cpu"])(x).serialize(vjp_order=1)
    (tmp_path / "saved").write_bytes(saved)
    np.save(tmp_path / "x.npy", x)
    process = python("-c", LOADER, cwd=tmp_path, PYTHONPATH="", JAX_PLATFORMS="cpu")
    assert process.returncode == 0, process.stderr
    wanted = added(x * x, x), np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(np.load(tmp_path / "results.npy"), wanted, 1e-5, 1e-6)
    slope = 2 * x + np.float32([[2], [2], [0]])
    np.testing.assert_allclose(np.load(tmp_path / "gradient.npy"), slope, 1e-5, 1e-6)


def test_an_export_for_tpu_holds_the_pallas_kernel():
    types = [jax.ShapeDtypeStruct((256, 256), np.float32)] * 2
    exported = jax.export.export(jax.jit(library.axpy), platforms=["tpu"])(*types)
    assert "tpu_custom_call" in exported.mlir_module()


def test_an_export_takes_a_symbolic_batch_under_vmap_and_refuses_a_symbolic_size():
    twice = pypto.jit(lambda x: x * 2.0)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4"), np.float32)
    exported = jax.export.export(jax.jit(jax.vmap(twice)))(batch)
    assert exported.call(np.ones((5, 4), np.float32)).tolist() == [[2] * 4] * 5
    with pytest.raises(pypto.KernelError, match="(?s)symbolic shape.*jax.vmap"):
        jax.export.export(jax.jit(twice))(batch)
