"""Run a function on one call's arrays: on their own memory if its plan can, and else under jit."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels.deferred import on_any_mesh
from ..kernels.report import Allocate, OnHost
from ..tracing.ir.errors import KernelError
from ..tracing.jaxprs.compat import has_mesh
from . import trapping
from .functions import ArrayFunction
from .sources import Fresh, Host, Mutable, Source, is_traced, returns_tensors
from .torch_memory import empty_tensor
from .transforms import is_tracing, is_transformed, traceable

# What JAX asks of memory that it takes over without a copy.
_ALIGNMENT = 64
_CHEAP_TO_COPY = 2**20


class Use(enum.Enum):
    """What a run may do to its arguments before it delivers its outputs."""

    READ = "nothing"
    WRITE = "write NumPy and torch arrays"
    DONATE = "that, and donate JAX arrays"


def platform_of(arrays: Sequence[Any]) -> str:
    """Where a call on these concrete arrays will run."""
    for array in arrays:
        if isinstance(array, jax.Array) and not is_traced(array):
            devices: Any = array.sharding.device_set
            return next(iter(devices)).platform
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def _are_in_one_piece(arrays: Sequence[Any]) -> bool:
    """Whether these are concrete JAX arrays, each with one copy in the CPU's memory."""
    are_concrete = all(isinstance(array, jax.Array) and not is_traced(array) for array in arrays)
    is_whole = are_concrete and all(len(array.sharding.device_set) == 1 for array in arrays)
    return is_whole and platform_of(arrays) == "cpu"


def is_plain_on_cpu(sources: Sequence[Source]) -> bool:
    """Whether a call on these runs at once, on one CPU device."""
    arrays = [source.array for source in sources if not isinstance(source, Host | Fresh)]
    return _are_in_one_piece(arrays) and not is_transformed()


def is_on_host(function: ArrayFunction, sources: Sequence[Source]) -> bool:
    """Whether the call could run on NumPy's or torch's memory. It may have JAX arrays too."""
    others = [k for k, source in enumerate(sources) if not isinstance(source, Host)]
    if len(others) == len(sources) or not _are_in_one_piece([sources[k].array for k in others]):
        return False
    # Then a JAX array that it writes is copied. Under XLA the host's arrays would be.
    written = [sources[k].array.nbytes for k in _written_in_jax(function, sources)]
    hosts = sum(source.array.nbytes for source in sources if isinstance(source, Host))
    return not written or hosts > max(4 * sum(written), _CHEAP_TO_COPY)


def _written_in_jax(function: ArrayFunction, sources: Sequence[Source]) -> list[int]:
    return [k for k in function.updates if not isinstance(sources[k], Host)]


def host_call(
    function: ArrayFunction, sources: Sequence[Source], keeps: bool = False
) -> OnHost | None:
    """What runs on the arrays where they lie, if anything can."""
    if not is_on_host(function, sources):
        return None
    is_tested = _is_tested(function, "cpu")
    if is_tested and not function.tests_itself(on_host=True):
        return None
    on_host = (function.trapping if is_tested else function).plan("cpu", on_host=True).on_host
    keeps |= bool(_written_in_jax(function, sources))
    with function.own_faults():
        call = on_host([np.asarray(s.array) for s in sources], keeps) if on_host else None
    return trapping.RaisingOnHost(function, call) if call and is_tested else call


def _is_tested(function: ArrayFunction, platform: str | None) -> bool:
    """Whether a call on concrete arrays has a status. A derivative follows a call that had one."""
    return platform == "cpu" and not function.order and bool(function.root.traps)


def allocator(sources: Sequence[Source]) -> Allocate:
    return empty_tensor if returns_tensors(sources) else _aligned


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def donatable(function: ArrayFunction, donate: bool) -> tuple[int, ...]:
    # A fault is known only after the run, and must find the caller's arrays alive.
    return tuple(function.updates) if donate and not function.faults else ()


def jitted(
    function: ArrayFunction,
    platform: str | None,
    donated: tuple[int, ...] = (),
    refs: tuple[int, ...] = (),
) -> Any:
    """The function for concrete arrays on `platform`, or for tracers if that is None."""
    if known := function.wrappers.get(key := (platform, donated, refs)):
        return known
    is_tested = _is_tested(function, platform)

    def kernel(*arrays: Any) -> tuple[Any, ...]:
        values = [a[...] if k in refs else a for k, a in enumerate(arrays)]
        is_placed = platform is not None and not has_mesh(values)
        results: list[Any]
        with function.own_faults():
            if not is_placed:
                results = [*on_any_mesh(traceable(function))(*values), *[None] * is_tested]
            elif is_tested and function.tests_itself():
                results = list(function.trapping.plan("cpu").run(*values))
            else:
                status = [trapping.status_of(function, values)] if is_tested else []
                results = [*function.plan(platform).run(*values), *status]
        for k in (k for k in refs if k in function.updates):
            new, results[function.updates[k]] = results[function.updates[k]], None
            arrays[k][...] = jnp.where(results[-1], arrays[k][...], new) if function.faults else new
        return tuple(results)

    kernel.__name__ = function.root.source.name
    call: Any = jax.jit(kernel, donate_argnums=donated, keep_unused=True)
    call = trapping.raising(function, call, donated, refs) if is_tested else call
    return function.wrappers.setdefault(key, call)


def run(
    function: ArrayFunction, sources: Sequence[Source], deliver: Callable[..., Any], use: Use
) -> Any:
    """Run on one source for each input, and return `deliver(outputs)`."""
    with function.width():
        outputs = _outputs(function, sources, use)
        if not function.faults:
            return deliver(outputs)
        report = functools.partial(_raise_fault, function.faults)
        jax.debug.callback(report, outputs[-1]) if is_traced(outputs[-1]) else report(outputs[-1])
        return deliver(outputs[:-1])


def _outputs(function: ArrayFunction, sources: Sequence[Source], use: Use) -> Sequence[Any]:
    arrays = [source.array for source in sources]
    refs = tuple(k for k, source in enumerate(sources) if isinstance(source, Mutable))
    hosts = [k for k, source in enumerate(sources) if isinstance(source, Host)]
    if any(map(is_traced, arrays)) or is_tracing():
        for k in set(hosts) & set(function.updates):
            raise KernelError(
                f"The kernel writes `{sources[k].name}`, a NumPy or torch array, while JAX is "
                "tracing, when there is no value to write yet.",
                "Pass a JAX array, and use the result.",
            )
        return jitted(function, None, (), refs)(*arrays)
    donated = {*donatable(function, use is Use.DONATE and not is_transformed())} - {*refs, *hosts}
    # A JAX array may be a view of a NumPy array that is written. Then the run works on a copy.
    for keeps in (use is Use.READ, True):
        if (call := host_call(function, sources, keeps)) is None:
            break
        with function.own_faults():
            empty = _aligned if use is Use.READ else allocator(sources)
            if (outputs := call(list(map(np.asarray, arrays)), empty)) is not None:
                for k in _written_in_jax(function, sources):
                    outputs[function.updates[k]] = jnp.asarray(outputs[function.updates[k]])
                for k in donated:
                    arrays[k].delete()
                return outputs
    # What a callback raises comes back as an internal error too, and is not ours.
    calls_back = function.root.prints or (function.root.traps and has_mesh(arrays))
    with function.own_faults(lambda error: _is_internal(error) and not calls_back):
        outputs = jitted(function, platform_of(arrays), tuple(sorted(donated)), refs)(*arrays)
    if hosts:
        # The run reads the caller's memory, so it must end before they can change it.
        jax.block_until_ready((outputs, [arrays[k][...] for k in refs if k in function.updates]))
    return outputs


def _raise_fault(faults: Sequence[KernelError], status: Any) -> None:
    """A batch has a status for each of its members."""
    for number in np.trim_zeros(np.asarray(status).ravel())[:1]:
        raise faults[number - 1].with_traceback(None)


def _is_internal(error: Exception) -> bool:
    """Not one about the call, such as arrays on different devices or too little memory."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return str(error).startswith(("INTERNAL", "UNIMPLEMENTED"))
    return isinstance(error, LookupError | AssertionError | NotImplementedError | RecursionError)
