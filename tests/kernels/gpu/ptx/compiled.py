"""Put the real compiler and the PTX interpreter where the simulator would run."""

import functools
import os
import pathlib
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from pypto_jax.kernels import compile_worker, offline
from pypto_jax.kernels.gpu.mosaic import kernel, simulated
from tests.kernels.gpu.ptx.machine import launch
from tests.kernels.gpu.ptx.sanitizer import POISON, Memory
from tests.kernels.gpu.ptx.syntax import Listing

TARGET = "gpu:h100"


@functools.cache
def _devices():
    name, platform, options = offline._topology(TARGET, 1)
    return topologies.get_topology_desc(name, platform, **options).devices


def ptx_of(job):
    """The PTX of each Mosaic GPU kernel in a job, unless this process has compiled it before."""

    def compile_it():
        compile_worker.compile_job(_devices(), *offline._packed(TARGET, job)[1:])

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as outside_any_trace:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTX="1"):
            outside_any_trace.submit(compile_it).result()
        return [path.read_text() for path in pathlib.Path(folder).glob("*.ptx")]


def _listing(step, *launch_options, read, changed, fresh):
    from jax.experimental.mosaic.gpu import utils
    from jaxlib.mlir.dialects import llvm

    from pypto_jax.kernels.gpu.mosaic import ptx

    def bind(position, memory):
        # The random comment keeps the kernel out of Mosaic's cache, which dumps nothing.
        pointer = llvm.ptrtoint(ptx._int(64), utils.memref_ptr(memory))
        ptx._asm(f"// BIND {position}, $0; // {uuid.uuid4()}", [], [pointer])

    def labelled(isa, number, shared, *memories):
        for position, memory in enumerate(memories):
            ptx._inline(functools.partial(bind, position), read=[memory])
        step(isa, number, shared, *memories)

    def on_device(*arrays):
        return ptx.call(labelled, *launch_options, arrays[: len(read)], arrays[len(read) :], fresh)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*read, *changed)]
    (text,) = ptx_of(offline.Job(offline.on_any_mesh(on_device), types))
    return Listing(text.replace("// BIND", "bind"))


def run_real_ptx(monkeypatch):
    """From now on, an interpreted kernel with our own layouts runs as its compiler's PTX.

    Returns a list that gets the Listing of each launch that ran with no finding.
    """
    launched, run_variant = [], kernel._Variant.run

    def call(step, steps, threads, shared_bytes, name, read, changed, fresh):
        options = steps, threads, shared_bytes
        listing = _listing(step, *options, name, read=read, changed=changed, fresh=fresh)
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*changed, *fresh)]

        def run(*arrays):
            data = [np.array(x).view(np.uint8) for x in arrays]
            data += [np.full(x.size * x.dtype.itemsize, POISON, np.uint8) for x in fresh]
            memories = [Memory(f"array {k}", x, k < len(read)) for k, x in enumerate(data)]
            launch(listing, *options, memories)
            launched.append(listing)
            results = zip(data[len(read) :], types, strict=True)
            return [x != 0 if kind.dtype == bool else x.view(kind.dtype) for x, kind in results]

        return jax.pure_callback(run, types, *read, *changed, vmap_method="sequential")

    def redirected(variant, how, *arrays):
        return run_variant(variant, call if how is simulated.call else how, *arrays)

    monkeypatch.setattr(kernel._Variant, "run", redirected)
    return launched
