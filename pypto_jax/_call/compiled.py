"""One recorded Program, ready to run on any arguments of its signature."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..kernels.cpu.choice import for_native
from ..kernels.cpu.generate import Pattern
from ..kernels.cpu.native import MemoryRun, NativeCode, Strides, pattern_of
from ..kernels.deferred import on_any_mesh
from ..kernels.plan import Plan, dispatch, plan
from ..kernels.processor import this_processor
from ..kernels.report import Unsupported
from ..tracing.ir.errors import KernelError
from ..tracing.ir.fingerprint import fingerprint
from ..tracing.ir.program import Program
from ..tracing.jaxprs.compat import has_mesh, without_mesh
from ..tracing.jaxprs.dtypes import width_for
from ..tracing.passes.optimise import Optimised, optimise
from . import forks, in_place
from .functions import Recorded
from .sources import Host, Mutable, Source, is_traced
from .transforms import is_transformed, transformable

MAX_SHARED_PROGRAMS = 64


def platform_of(arrays: Sequence[Any]) -> str:
    """Where a call on these concrete arrays will run."""
    for array in arrays:
        if isinstance(array, jax.Array) and not is_traced(array):
            devices: Any = array.sharding.device_set
            return next(iter(devices)).platform
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def is_plain_on_cpu(sources: Sequence[Source]) -> bool:
    """Whether a call on these runs at once, on one CPU device."""
    if all(isinstance(source, Host) for source in sources):
        arrays = []
    elif any(is_traced(array := source.array) or isinstance(array, jax.Ref) for source in sources):
        return False
    else:
        arrays = [source.array for source in sources if isinstance(source.array, jax.Array)]
    is_whole = all(map(in_place.is_readable, arrays)) and not has_mesh(arrays)
    return is_whole and platform_of(arrays) == "cpu" and not is_transformed()


class Use(enum.Enum):
    """What a run may do to its arguments before it delivers its outputs."""

    READ = "nothing"
    WRITE = "write NumPy and torch arrays"
    DONATE = "that, and donate JAX arrays"


class Compiled:
    def __init__(self, program: Program, steps: frozenset[str], cpu: str) -> None:
        self.program, self.steps, self.cpu = program, steps, cpu
        parameters = program.parameters
        # For each parameter that the kernel updates, its place among the outputs.
        self.updates = {
            parameters.index(out): k for k, out in enumerate(program.outputs) if out in parameters
        }
        self.is_wide = any(b.dtype.itemsize == 8 for b in (*parameters, *program.outputs))
        self.plan: Callable[..., Plan] = functools.cache(self._plan)
        self.jitted = functools.cache(self._jit)
        self.memory_run = functools.cache(self._memory_run)

    @functools.cached_property
    def twin(self) -> Compiled:
        """The first of the recent equal Programs, whose compiled code this one runs."""
        key = fingerprint(self.program)
        return (
            self
            if key is None
            else _recent((type(self).__name__, self.steps, self.cpu, key)).setdefault(0, self)
        )

    @functools.cached_property
    def optimised(self) -> Optimised:
        with without_mesh(), self._own_faults():
            return optimise(self.program, self.steps)

    def _plan(self, platform: str, **options: Any) -> Plan:
        with self._own_faults():
            return plan(self.optimised, platform, cpu=self.cpu, **options)

    @contextlib.contextmanager
    def _own_faults(self, is_ours: Callable[[Exception], bool] = bool) -> Iterator[None]:
        """The Program was valid when it was recorded, so a failure to compile it is our own."""
        try:
            yield
        except (KernelError, MemoryError, Warning):
            raise
        except Exception as error:
            if not is_ours(error):
                raise
            other = "native" if isinstance(error, jax.errors.JaxRuntimeError) else "xla"
            raise KernelError(
                f"pypto_jax failed to compile {self.program.name}. The fault is pypto_jax's, not "
                f"the kernel's: {type(error).__name__}: {str(error).strip()[:300]}",
                f'Call `{self.program.name}.with_settings(steps=(), cpu="{other}")` instead, which '
                "runs it as written in the other form, or use `eager`. Please report this.",
            ) from error

    def _function_for(self, platform: str) -> Callable[..., tuple[Any, ...]]:
        return self.plan(platform).run

    @functools.cached_property
    def _anywhere(self) -> Callable[..., tuple[Any, ...]]:
        """The function for any platform, mesh and transformation."""
        return on_any_mesh(transformable(dispatch(self.optimised, self.plan), self.function))

    @functools.cached_property
    def function(self) -> Recorded:
        """What batches and derivatives are made from."""
        return Recorded(self.optimised, self.cpu)

    def _jit(self, platform: str | None, donated: tuple[int, ...], refs: tuple[int, ...]) -> Any:
        """The function for concrete arrays on `platform`, or for tracers if that is None."""
        if self.twin is not self:
            return self.twin.jitted(platform, donated, refs)

        def kernel(*arrays: Any) -> tuple[Any, ...]:
            values = [a[...] if k in refs else a for k, a in enumerate(arrays)]
            anywhere = platform is None or has_mesh(values)
            function = self._anywhere if anywhere else self._function_for(str(platform))
            with self._own_faults():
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

    def run(self, sources: Sequence[Source], deliver: Callable[..., Any], use: Use) -> Any:
        """Run on one source per parameter, and return `deliver(outputs)`."""
        forks.note_call()
        if not self.is_wide:
            return self._run(sources, deliver, use)
        with width_for(np.int64):
            return self._run(sources, deliver, use)

    def _run(self, sources: Sequence[Source], deliver: Callable[..., Any], use: Use) -> Any:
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

        platform, options = platform_of(arrays), self.options_for(sources)
        if options and self.memory_run(()):
            keeps_arguments = bool(self.program.faults) or use is Use.READ
            with self._own_faults():
                outputs = in_place.run(self.memory_run, self.program, sources, keeps_arguments)
            return deliver(self._without_status(outputs))
        donated = set(self.donated(use is Use.DONATE and not is_transformed())) - {*refs, *hosts}
        with self._own_faults(_is_from_the_compiler):
            outputs = self.jitted(platform, tuple(sorted(donated)), refs)(*arrays)
        if hosts:
            # The run reads the caller's memory, so it must end before they can change it.
            jax.block_until_ready((outputs, [arrays[k][...] for k in refs if k in self.updates]))
        return deliver(self._without_status(outputs))

    def options_for(self, sources: Sequence[Source]) -> dict[str, bool]:
        """What the plan must know of a call: whether it could run on NumPy's or torch's memory."""
        others = [k for k, source in enumerate(sources) if not isinstance(source, Host)]
        if len(others) == len(sources) or not self.updates.keys().isdisjoint(others):
            return {}
        arrays = [source.array for source in sources]
        is_readable = all(in_place.is_readable(arrays[k]) for k in others)
        return {"on_host": True} if is_readable and platform_of(arrays) == "cpu" else {}

    def copies(self, sources: Sequence[Source]) -> tuple[tuple[str, str], ...]:
        """For `explain`: the NumPy and torch arrays that a run on CPU copies, and why."""
        hosts = [k for k, source in enumerate(sources) if isinstance(source, Host)]
        reasons = dict.fromkeys(hosts, "XLA works on arrays of its own")
        if self.options_for(sources) and self.memory_run(()):
            taken = in_place.usable_strides(self.memory_run, self.program, sources, ())
            odd = (
                k for k in hosts if not (sources[k].array.flags.c_contiguous or k in dict(taken))
            )
            reasons = dict.fromkeys(odd, "native code cannot take its strides")
            kept = self.updates if self.program.faults else ()
            reasons |= dict.fromkeys(kept, "a fault must leave it untouched")
        return tuple(("copied", f"{sources[k].name}: {reason}") for k, reason in reasons.items())

    def _memory_run(self, strides: Strides) -> MemoryRun | None:
        """Native code for arrays that lie like this, if there can be any."""
        if self.twin is not self:
            return self.twin.memory_run(strides)
        if strides:
            return self._strided_run(strides)
        launches = self.plan("cpu", on_host=True).launches
        return launches[0].run_on_memory if launches else None

    def _strided_run(self, strides: Strides) -> MemoryRun | None:
        code = self._strided_code(pattern_of(strides))
        return code.on_memory((), strides) if code else None

    @functools.cached_property
    def _strided_code(self) -> Callable[[Pattern], NativeCode | None]:
        def code(pattern: Pattern) -> NativeCode | None:
            # A collapsed loop may see its arrays in a shape that their strides do not allow.
            for program in (for_native(self.optimised, this_processor()), self.optimised.looped):
                with contextlib.suppress(Unsupported):
                    return NativeCode(program, this_processor(), pattern)
            return None

        return functools.cache(code)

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


@functools.lru_cache(maxsize=MAX_SHARED_PROGRAMS)
def _recent(key: Hashable) -> dict[int, Compiled]:
    """Programs outlive their kernels here, since many are defined anew for every call."""
    return {}


forget_shared_code = _recent.cache_clear


def _is_from_the_compiler(error: Exception) -> bool:
    """Not one about the call, such as arrays on different devices or too little memory."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return str(error).startswith(("INTERNAL", "UNIMPLEMENTED")) and "allback" not in str(error)
    return isinstance(error, LookupError | AssertionError | NotImplementedError | RecursionError)


def is_tracing() -> bool:
    """Whether an enclosing transformation, such as jax.jit, would stage out a call."""
    return is_transformed() and is_traced(_probe())


_probe = jax.jit(lambda: np.True_)
