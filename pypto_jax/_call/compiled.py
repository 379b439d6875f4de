"""One recorded Program, ready to run on any arguments of its signature."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels.plan import Plan, dispatch, plan
from ..kernels.sealed import on_any_mesh
from ..tracing.compat import has_mesh, without_mesh
from ..tracing.effects import live_into
from ..tracing.errors import KernelError
from ..tracing.evaluate import width_for
from ..tracing.optimise import Optimised, optimise
from ..tracing.program import Buffer, Program
from . import staging
from .sources import Host, Mutable, Source, is_traced
from .transforms import is_transformed, transformable

# Smaller host arrays are quicker for JAX to copy than for us to stage.
_STAGE_FROM_BYTES = 64 * 1024


def platform_of(arrays: Sequence[Any]) -> str:
    """Where a call on these concrete arrays will run."""
    for array in arrays:
        if isinstance(array, jax.Array) and not is_traced(array):
            devices: Any = array.sharding.device_set
            return next(iter(devices)).platform
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


class Compiled:
    def __init__(self, program: Program, steps: frozenset[str]) -> None:
        self.program, self.steps = program, steps
        parameters = program.parameters
        # For each parameter that the kernel updates, its place among the outputs.
        self.updates = {
            parameters.index(out): k for k, out in enumerate(program.outputs) if out in parameters
        }
        self.is_wide = any(b.dtype.itemsize == 8 for b in (*parameters, *program.outputs))
        self.plan: Callable[..., Plan] = functools.cache(self._plan)
        self.jitted = functools.cache(self._jit)

    @functools.cached_property
    def optimised(self) -> Optimised:
        with without_mesh():
            return optimise(self.program, self.steps)

    @functools.cached_property
    def _needed(self) -> frozenset[Buffer]:
        return live_into(self.optimised.tiled.body, self.program.outputs)

    def _plan(self, platform: str, **options: Any) -> Plan:
        return plan(self.optimised, platform, **options)

    def _function_for(self, platform: str) -> Callable[..., tuple[Any, ...]]:
        return self.plan(platform).run

    @functools.cached_property
    def _anywhere(self) -> Callable[..., tuple[Any, ...]]:
        """The function for any platform, mesh and transformation."""
        return on_any_mesh(transformable(dispatch(self.optimised), self.optimised))

    def _jit(self, platform: str | None, donated: tuple[int, ...], refs: tuple[int, ...]) -> Any:
        """The function for concrete arrays on `platform`, or for tracers if that is None."""

        def kernel(*arrays: Any) -> tuple[Any, ...]:
            values = [a[...] if k in refs else a for k, a in enumerate(arrays)]
            anywhere = platform is None or has_mesh(values)
            function = self._anywhere if anywhere else self._function_for(str(platform))
            results = list(function(*values))
            for k in refs:
                if k in self.updates:
                    new, results[self.updates[k]] = results[self.updates[k]], None
                    if self.program.faults:
                        new = jnp.where(results[-1] == 0, new, arrays[k][...])
                    arrays[k][...] = new
            return tuple(results)

        kernel.__name__ = self.program.name
        return jax.jit(kernel, donate_argnums=donated, keep_unused=True)

    def donated(self, donate: bool) -> tuple[int, ...]:
        # A fault is known only after the run, and must find the caller's arrays alive.
        return tuple(self.updates) if donate and not self.program.faults else ()

    def run(self, sources: Sequence[Source], donate: bool, deliver: Callable[..., Any]) -> Any:
        """Run on one source per parameter, and return `deliver(outputs)`."""
        if not self.is_wide:
            return self._run(sources, donate, deliver)
        with width_for(np.int64):
            return self._run(sources, donate, deliver)

    def _run(self, sources: Sequence[Source], donate: bool, deliver: Callable[..., Any]) -> Any:
        arrays = [source.array for source in sources]
        refs = tuple(k for k, source in enumerate(sources) if isinstance(source, Mutable))
        hosts = [k for k, source in enumerate(sources) if isinstance(source, Host)]
        if any(map(is_traced, arrays)) or is_tracing():
            for k in set(hosts) & set(self.updates):
                raise KernelError(
                    f"The kernel writes `{sources[k].name}`, a NumPy or torch array, while JAX is "
                    "tracing, when there is no value to write yet.",
                    "Pass a JAX array, and use the result.",
                )
            return deliver(self._without_status(self.jitted(None, (), refs)(*arrays)))

        platform = platform_of(arrays)
        staged = [k for k in hosts if platform == "cpu" and self._is_worth_staging(k, arrays[k])]
        for k in staged:
            arrays[k] = staging.stage(arrays[k], self.program.parameters[k] in self._needed)
        ours = {k for k in staged if k in self.updates}
        donated = ours | (set(self.donated(donate and not is_transformed())) - {*refs, *hosts})
        outputs = self.jitted(platform, tuple(sorted(donated)), refs)(*arrays)
        if hosts:
            # The run reads the caller's memory, so it must end before they can change it.
            jax.block_until_ready((outputs, [arrays[k][...] for k in refs if k in self.updates]))
        results = list(self._without_status(outputs))
        for k in ours:
            arrays[k] = outputs[self.updates[k]]
            results[self.updates[k]] = staging.memory_of(arrays[k])
        returned = deliver(results)
        for k in staged:
            staging.keep(arrays[k])
        return returned

    def _is_worth_staging(self, position: int, array: np.ndarray) -> bool:
        if array.nbytes < _STAGE_FROM_BYTES:
            return False
        return position in self.updates or not staging.is_usable_in_place(array)

    def _without_status(self, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.program.faults:
            return outputs
        if is_traced(outputs[-1]):
            jax.debug.callback(self._raise_fault, outputs[-1])
        else:
            self._raise_fault(outputs[-1])
        return outputs[:-1]

    def _raise_fault(self, status: Any) -> None:
        if status:
            raise self.program.faults[int(status) - 1].with_traceback(None)


def is_tracing() -> bool:
    """Whether an enclosing transformation, such as jax.jit, would stage out a call."""
    return is_traced(_probe())


_probe = jax.jit(lambda: np.True_)
