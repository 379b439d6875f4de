"""Compile for a TPU or GPU that is not there, with its real compiler."""

from __future__ import annotations

import importlib.util
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ..tracing.ir.errors import KernelError, KernelValueError
from ..tracing.ir.program import Program
from ..tracing.jaxprs import compat
from ..tracing.jaxprs.dtypes import width_for
from ..tracing.passes.optimise import Optimised
from . import compile_worker
from .deferred import on_any_mesh
from .devices import ACCELERATORS, abstract_device
from .plan import Plan, plan, prints

# Without these the plugins look for hardware, and libtpu asks a cloud metadata server.
# A compiler opens no device, so it need not have libtpu to itself.
PLUGIN_ENVIRONMENT = {
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
}

# XLA's GpuTargetConfigProto, as text.
_GPU = """
platform_name: "CUDA"  device_description_str: "{device.kind}"
dnn_version_info {{ major: 9 minor: 4 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {device.capability[0]} minor: {device.capability[1]} }}
  core_count: {device.cores}  fpus_per_core: 128  clock_rate_ghz: 1.5
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: {threads}
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {device.fast_bytes}
  shared_memory_per_core: {device.fast_bytes}  l2_cache_size: {device.cache_bytes}
  device_memory_size: {memory}  memory_bandwidth: {bandwidth}
}}
"""
# Threads on one multiprocessor, memory in GB, and its bandwidth in GB/s.
_GPU_SIZES = {
    "gpu:h100": (2048, 80, 3350),
    "gpu:a100": (2048, 80, 2039),
    "gpu:l4": (1536, 24, 300),
    "gpu:b200": (2048, 180, 8000),
    "gpu:t4": (1024, 16, 320),
}
_TPU_SLICES = {4: "2x2", 8: "2x4", 16: "4x4"}
# By JAX's name for the platform, which also begins the name of the extra that installs it.
_PLUGINS = {"tpu": ("libtpu",), "cuda": ("jax_cuda13_plugin", "jax_cuda12_plugin")}
TARGETS = ACCELERATORS


class Job(NamedTuple):
    """A function, its arguments' types (which may be sharded), and those to donate."""

    function: Callable[..., Any]
    types: Sequence[jax.ShapeDtypeStruct]
    donated: tuple[int, ...] = ()


@dataclass(frozen=True)
class Compilation:
    """What a compiler made of a kernel: its memory on each device, or else its `error`."""

    target: str
    error: str = ""
    argument_bytes: int = 0
    output_bytes: int = 0
    alias_bytes: int = 0
    temp_bytes: int = 0
    text: str = field(default="", repr=False)
    plan: Plan | None = field(default=None, repr=False)

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes - self.alias_bytes + self.temp_bytes

    def __str__(self) -> str:
        if self.error:
            return f"does not compile for {self.target}: {self.error}"
        summary = (
            f"compiles for {self.target}, and needs {self.total_bytes:,} bytes: arguments "
            f"{self.argument_bytes:,}, outputs {self.output_bytes:,} ({self.alias_bytes:,} in "
            f"place), temporaries {self.temp_bytes:,}"
        )
        return f"{summary}\n{self.plan}" if self.plan else summary


def is_installed(target: str) -> bool:
    return any(map(importlib.util.find_spec, _PLUGINS[TARGETS[target].backend]))


def require_target(target: str) -> None:
    if not isinstance(target, str) or target not in TARGETS:
        raise KernelValueError(
            f"There is no target {target!r}.", f"Choose one of {', '.join(TARGETS)}."
        )
    if not is_installed(target) or not importlib.util.find_spec("flatbuffers"):
        raise KernelError(
            f"Compiling for {target} needs its compiler plugin, which is not installed.",
            f'In a checkout of pypto_jax, run: pip install ".[{TARGETS[target].backend}-compiler]"',
        )


def spread_of(array: Any) -> Any:
    """The sharding of an array that lies on several devices; otherwise None."""
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) and sharding.mesh.size > 1 else None


def compile_for(
    target: str, optimised: Optimised, donated: tuple[int, ...], arrays: Sequence[Any]
) -> Compilation:
    """Compile a Program for arguments sharded like `arrays`, or raise the compiler's refusal."""
    require_target(target)
    if prints(optimised.program):
        raise KernelError(
            "A kernel that prints calls its host, so it compiles only where the device is.",
            "Remove the printing before calling `compile_for`.",
        )
    spread = list(map(spread_of, arrays))
    chosen = plan(optimised, target, sharded=any(spread))
    (compilation,) = compile_all(target, [job_of(optimised.recorded, chosen, donated, spread)])
    if compilation.error:
        raise KernelError(
            f"`{chosen.name}` {compilation}",
            "If it ran out of memory, use smaller arrays or shard them; `explain` shows the plan.",
        )
    return replace(compilation, plan=chosen)


def job_of(
    program: Program, chosen: Plan, donated: tuple[int, ...] = (), shardings: Sequence[Any] = ()
) -> Job:
    pairs = itertools.zip_longest(program.parameters, shardings)
    types = [jax.ShapeDtypeStruct(b.shape, b.dtype, sharding=sharding) for b, sharding in pairs]
    return Job(on_any_mesh(chosen.run), types, donated)


def compile_all(target: str, jobs: Sequence[Job]) -> list[Compilation]:
    """One Compilation for each job, from one start of the compiler."""
    require_target(target)
    found: dict[int, dict[str, Any]] = {}
    exported = {}
    for k, job in enumerate(jobs):
        try:
            exported[k] = _packed(target, job)
        except Exception as error:  # Each back end's lowering raises types of its own.
            found[k] = {"error": f"{type(error).__name__}: {error}"}
    while waiting := [k for k in exported if k not in found]:
        count = max(_mesh_of(jobs[k]).size for k in waiting)
        outcomes = _run_worker(_topology(target, count), [exported[k] for k in waiting])
        found.update(zip(waiting, outcomes, strict=False))
    return [Compilation(target, **found[k]) for k in range(len(jobs))]


def _mesh_of(job: Job) -> Any:
    meshes = (kind.sharding.mesh for kind in job.types if kind.sharding is not None)
    return next(meshes, jax.sharding.AbstractMesh((1,), ("device",)))


def _partitions(job: Job) -> list[tuple[Any, ...]]:
    return [() if kind.sharding is None else tuple(kind.sharding.spec) for kind in job.types]


def export(target: str, job: Job) -> jax.export.Exported:
    """The job, lowered for a target. This much needs no plugin."""
    backend, device, mesh = TARGETS[target].backend, abstract_device(TARGETS[target]), _mesh_of(job)
    automatic = (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    mesh = jax.sharding.AbstractMesh(
        mesh.axis_sizes, mesh.axis_names, automatic, abstract_device=device
    )
    # Only this very JAX will read it.
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(name) for name in compat.UNSTABLE_CALLS]
    function = jax.jit(job.function, keep_unused=True)
    with jax.sharding.use_abstract_mesh(mesh), width_for(*(kind.dtype for kind in job.types)):
        shardings = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in _partitions(job))
        types = [
            jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding)
            for kind, sharding in zip(job.types, shardings, strict=True)
        ]
        return jax.export.export(function, platforms=[backend], disabled_checks=unchecked)(*types)


def _packed(target: str, job: Job) -> tuple[Any, ...]:
    """The job as the worker reads it."""
    exported, mesh = export(target, job), _mesh_of(job)
    is_wide = any(aval.dtype.itemsize == 8 for aval in (*exported.in_avals, *exported.out_avals))
    layout = mesh.axis_sizes, mesh.axis_names, _partitions(job)
    return is_wide, bytes(exported.serialize()), job.donated, layout


def _topology(target: str, count: int) -> tuple[str, str, dict[str, str]]:
    if TARGETS[target].backend == "cuda":
        threads, memory, bandwidth = _GPU_SIZES[target]
        sizes = {"threads": threads, "memory": memory * 10**9, "bandwidth": bandwidth * 10**9}
        config = _GPU.format(device=TARGETS[target], **sizes)
        return target[4:], "cuda", {"target_config": config, "topology": f"1x1x{count}"}
    if count > max(_TPU_SLICES):
        raise KernelValueError(
            f"The arguments lie on {count} devices, and at most {max(_TPU_SLICES)} are described.",
            "Compile for a smaller mesh.",
        )
    chips = next(name for size, name in _TPU_SLICES.items() if size >= count)
    return f"{target.partition(':')[2]}:{chips}", "tpu", {}


def _run_worker(topology: tuple[Any, ...], jobs: list[Any]) -> list[dict[str, Any]]:
    """The outcomes of the first jobs, at least one. If the compiler dies, that is the last."""
    with tempfile.TemporaryDirectory() as folder:
        jobs_file, outcomes_file = Path(folder, "jobs"), Path(folder, "outcomes")
        jobs_file.write_bytes(pickle.dumps((*topology, jobs)))
        command = [
            sys.executable,
            "-P",
            compile_worker.__file__,
            str(jobs_file),
            str(outcomes_file),
        ]
        finished = subprocess.run(
            command,
            env=os.environ | PLUGIN_ENVIRONMENT,
            capture_output=True,
            text=True,
            check=False,
        )
        if not outcomes_file.exists():
            raise KernelError(
                f"The compiler plugin did not start:\n{finished.stderr[-2000:]}",
                "Install the plugin for this JAX.",
            )
        outcomes = []
        with outcomes_file.open("rb") as stream:
            while stream.peek(1):
                outcomes.append(pickle.load(stream))
    died = {"error": f"the compiler stopped:\n{finished.stderr[-2000:]}"}
    return outcomes + [died] * (len(outcomes) < len(jobs))
