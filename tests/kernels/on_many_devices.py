"""Checks that need a JAX with several devices, so `test_devices.py` runs them as a script."""

import itertools
import sys

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType

import pypto_jax as pypto
from pypto_jax import library
from pypto_jax.library.tik import add
from tests.kernels.cases import axpy, pallas_calls, running_sum
from tests.kernels.library_calls import sharded_calls

X, Y = np.random.default_rng(0).standard_normal((2, 64, 256)).astype(np.float32)
GAIN = X[0]
NORMALISED = X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-6)
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute")


def normalise(x, gain, out):
    return library.rms_norm(x, gain, out, eps=1e-6)


def placer(mesh):
    def place(array, *axes):
        sharding = jax.NamedSharding(mesh, P(*axes))
        # The copy is memory of JAX's own, which can be donated.
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__).copy()

    return place


def assert_shards(got, want):
    for shard in got.addressable_shards:
        np.testing.assert_allclose(shard.data, want[shard.index], 1e-4, 1e-4)


def addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def stays_sharded_and_in_place(mesh):
    place = placer(mesh)
    x, gain, out = place(X, "d"), place(GAIN), place(Y, "d")
    before = addresses(out)
    compiled = jax.jit(normalise, donate_argnums=2, keep_unused=True).lower(x, gain, out).compile()
    assert not any(name in compiled.as_text() for name in COLLECTIVES)
    got = compiled(x, gain, out)
    assert got.sharding.is_equivalent_to(x.sharding, 2) and addresses(got) == before
    assert_shards(got, NORMALISED * GAIN)

    y = place(Y, None, "d")
    before = addresses(y)
    got = axpy(y, place(X, None, "d"), (8, 8))
    assert addresses(got) == before
    assert_shards(got, Y + 2.5 * X)


def works_in_shard_map(mesh):
    place = placer(mesh)
    mapped = jax.shard_map(normalise, mesh=mesh, in_specs=(P("d"), P(), P("d")), out_specs=P("d"))
    assert_shards(jax.jit(mapped)(place(X, "d"), place(GAIN), place(Y, "d")), NORMALISED * GAIN)
    return mapped


def large_kernels_gather_nothing(mesh):
    """On one device these run in chunks, and a chunk of a sharded array would be gathered."""
    for function, types in sharded_calls(mesh):
        compiled = jax.jit(function, donate_argnums=len(types) - 1, keep_unused=True)
        compiled = compiled.lower(*types).compile()
        assert not any(name in compiled.as_text() for name in COLLECTIVES), types
        assert compiled.memory_analysis().alias_size_in_bytes, types


@pypto.jit
def best(x, largest):
    return tuple(pypto.topk(x, 5, -1, largest))


def sorting_stands_in_for_top_k(mesh):
    special = np.array([0, -0.0, 1, 1, -2, np.inf, -np.inf, np.nan], np.float32)
    floats = np.random.default_rng(0).choice(special, (16, 9))
    for x, largest in itertools.product((floats, (X[:16, :9] * 2).astype(np.int32)), (True, False)):
        # NaN is the largest, and of equal elements the first wins.
        key = np.nan_to_num(x.astype(np.float64), nan=1e9, posinf=1e8, neginf=-1e8)
        order = np.argsort(-key if largest else key, -1, stable=True)[:, :5]
        values, indices = best(placer(mesh)(x, "d"), largest)
        np.testing.assert_array_equal(indices, order)
        np.testing.assert_array_equal(values, np.take_along_axis(x, order, -1))


def attention_by_heads(mesh):
    q, k, v = np.random.default_rng(0).standard_normal((3, 8, 40, 16)).astype(np.float32)
    arrays = (placer(mesh)(x, "d") for x in (q, k, v, q))
    weights = np.tril(np.exp(q @ k.swapaxes(1, 2) / 4))
    got = library.flash_attention(*arrays, tile_q=16, tile_k=16)
    assert_shards(got, weights / weights.sum(-1, keepdims=True) @ v)


def eight_devices():
    jax.config.update("jax_num_cpu_devices", 8)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((8,), ("d",), (kind,))
        stays_sharded_and_in_place(mesh)
        attention_by_heads(mesh)
        large_kernels_gather_nothing(mesh)
        mapped, place = works_in_shard_map(mesh), placer(mesh)
    sorting_stands_in_for_top_k(mesh)
    assert pallas_calls(library.rms_norm.with_settings(cpu="xla"), X, GAIN, Y)

    # Here only the compiler learns of the shardings.
    rows = jax.NamedSharding(jax.make_mesh((8,), ("d",), (AxisType.Auto,)), P("d"))
    by_rows = jax.jit(lambda x, y: library.softmax(x, y), in_shardings=(rows, rows))
    half = jax.ShapeDtypeStruct((8200, 1024), np.float16)
    assert "all-gather" not in by_rows.lower(half, half).compile().as_text()

    # The gain is shared, so its gradient must be summed over the devices.
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda gain, x, y: (mapped(x, gain, y) * y).sum()))
        got = gradient(place(GAIN), place(X, "d"), place(Y, "d"))
    assert_shards(got, (NORMALISED * Y).sum(0))

    # Along an axis that is not parallel, the result is right all the same.
    assert_shards(running_sum(place(X, "d"), 2), X.reshape(32, 2, 256).cumsum(0).reshape(X.shape))
    assert "several devices" in str(running_sum.explain(place(X, "d"), 2, platform="tpu"))

    kernel = add("float32", 128)
    rows = jax.shard_map(
        jax.vmap(lambda x, y: kernel(x, y, 256, out=y)),
        mesh=mesh,
        in_specs=P("d"),
        out_specs=P("d"),
    )
    assert_shards(rows(place(X, "d"), place(Y, "d")), X + Y)


def two_processes(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    assert (jax.device_count(), jax.local_device_count()) == (4, 2)
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    stays_sharded_and_in_place(mesh)
    works_in_shard_map(mesh)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("checked")
