"""The callable that both languages give their users."""

from __future__ import annotations

import abc
import copy
import functools
import importlib
import pickle
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from .._ascend.occupancy import Occupancy, estimated_occupancy
from .._pictures import display
from ..kernels.plan import CPU_FORMS, PLATFORMS, Plan
from ..tracing.analysis.traffic import Traffic, traffic_of
from ..tracing.checks.findings import Finding
from ..tracing.checks.instrument import Checks
from ..tracing.ir.errors import KernelValueError, warn
from ..tracing.ir.program import Program
from ..tracing.passes.optimise import STEPS
from ..tracing.passes.reverse.operations import floats_among
from . import checking, forks, offline
from .cache import MAX_CACHED_SIGNATURES, Recordings
from .checking import Checked, Outcome
from .compiled import Use, is_plain_on_cpu, platform_of
from .homes import found_at, home_of, running_module
from .shortcuts import Shortcut, on_host_memory, same_call_as, shortcut_key, through_jit
from .signatures import Arguments, Call, Settings, Signature
from .sources import (
    Host,
    Source,
    is_in_torch_compile,
    needs_operator,
    note_donation,
    require_writable,
    source_of,
)
from .templates import Sized
from .transforms import is_transformed
from .tuning import Tunable

if TYPE_CHECKING:
    from .in_torch.entries import TorchKernel

# Takes over kernel calls while torch captures a graph.
interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)


class Kernel(Tunable, abc.ABC):
    """A PyPTO or TIK kernel. It records and compiles once for each signature of arguments."""

    # Whether a window must lie inside its tensor, or the language lets tiles overhang.
    _has_exact_windows = False
    # Whether the arguments as given decide the recording; a default value may be changed in place.
    _takes_shortcuts = True
    # Whether recording runs none of the user's code, so that it may be repeated for fixed sizes.
    _records_again = False

    def __init__(self, name: str, donate: bool = True) -> None:
        self.name = name
        self._settings = Settings(donate)
        self._made_in = running_module()
        self._forget()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # As for a function, so that an object holding a kernel can be copied.

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is pickled, or else by what it was made from."""
        home = home_of(self)
        # What a script names under `if __name__ == "__main__"` has no name in its workers.
        if home and not (home.startswith("__main__:") and self._can_be_remade()):
            return _imported, (home,)
        return self._remade()

    def _can_be_remade(self) -> bool:
        return True

    @abc.abstractmethod
    def _remade(self) -> tuple[Any, ...]: ...

    def __getstate__(self) -> dict[str, Any]:
        caches = ("_shortcuts", "_recordings", "_latest", "_lock")
        return {name: value for name, value in vars(self).items() if name not in caches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def _forget(self) -> None:
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._recordings = Recordings(
            self.name, self._settings, self._records_again, self._shortcuts.clear
        )
        self._forget_shortcuts()
        forks.forget_in_child(self)

    def _forget_shortcuts(self) -> None:
        self._shortcuts.clear()
        # The newest shortcut: its context, the test of its arguments, and itself.
        self._latest: tuple[Any, Any, Any] = (object(), None, None)
        self._lock = threading.Lock()

    @abc.abstractmethod
    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_in_torch_compile():
            return self._call_in_graph(args, kwargs)
        return self._call(args, kwargs, None)

    def _call_in_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from .in_torch.entries import call_in_place

        result = call_in_place(self, args, kwargs)
        if result is NotImplemented:
            return sys.modules["torch"].compiler.disable(self.__call__)(*args, **kwargs)
        return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], context: Hashable) -> Any:
        """`context` is whatever, beside the arguments, the recording depends on."""
        if is_in_torch_compile():
            return sys.modules["torch"].compiler.disable(self._call)(args, kwargs, context)
        if (intercept := interceptor.get()) is not None:
            return intercept(self, args, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        key = shortcut_key(values, context, kwargs)
        shortcut = self._shortcuts.get(key)
        if shortcut and not is_transformed() and (result := shortcut(values)) is not NotImplemented:
            return result
        if needs_operator(values):
            from .in_torch.entries import call_in_place

            if (result := call_in_place(self, args, kwargs)) is not NotImplemented:
                return result
        call = self._bind(args, kwargs)
        signature, sources = self._prepare(call, to_run=not checking.checks_every_call)
        if checking.checks_every_call:
            if checking.can_check(sources):
                return self._run_checked(signature, sources)
            warn(f"This call of {self.name} is not checked, because JAX is tracing it.")
        _require_writable(signature, sources)
        result = signature.compiled.run(
            [sources[k] for k in signature.parameters],
            functools.partial(signature.deliver, sources),
            Use.DONATE if self._settings.donate else Use.WRITE,
        )
        note_donation([sources[k].array for k in signature.updated], self.name)
        if key is not None and self._takes_shortcuts and not checking.checks_every_call:
            added = self._add_shortcut(key, signature, sources, values)
            if added and not kwargs and not any(isinstance(s, Host) for s in sources):
                self._latest = context, same_call_as(args), added
        return result

    def check(self, *args: Any, **kwargs: Any) -> Any:
        """The same call, with every check on. Nothing is donated.

        Raises a KernelError, whose `findings` lists everything found, before any data changes.
        """
        return self._run_checked(*self._prepare(self._bind(args, kwargs)))

    def findings(self, *args: Any, **kwargs: Any) -> tuple[Finding, ...]:
        """What `check` would raise and warn of. The arguments are left as they are."""
        signature, sources = self._prepare(self._bind(args, kwargs))
        return self._inspect(signature, sources, lambda outcome, _: outcome.findings)

    def _run_checked(self, signature: Signature, sources: list[Source], raises: bool = True) -> Any:
        _require_writable(signature, sources)

        def deliver(outcome: Outcome, outputs: Sequence[Any]) -> Any:
            checking.report(outcome.findings, raises)
            return signature.deliver(sources, outputs)

        return self._inspect(signature, sources, deliver)

    def _inspect(
        self,
        signature: Signature,
        sources: list[Source],
        deliver: Callable[[Outcome, Any], Any],
        keep_writers: bool = False,
    ) -> Any:
        """Run with shadow state, and return `deliver(outcome, outputs)`."""
        checks = Checks(self._has_exact_windows, self._settings.find_nans, keep_writers)
        if checks not in signature.checked:
            program = signature.compiled.program
            # PyPTO's fresh outputs are zeros by definition; on the chip, TIK's hold anything.
            zeroed = [] if self._has_exact_windows else [slot.buffer for slot in signature.slots]
            signature.checked[checks] = Checked(
                program, [*program.parameters, *zeroed], checks, self._settings.cpu
            )
        subject = self._subject(signature, sources)

        def drawn(outcome: Outcome, outputs: Any) -> Any:
            if display.log is not None:
                display.log.add(subject, outcome.findings)
            findings = display.DrawnFindings.of(outcome.findings, subject)
            return deliver(outcome._replace(findings=findings), outputs)

        return signature.checked[checks].run([sources[k] for k in signature.parameters], drawn)

    def _traffic(self, program: Program) -> Traffic:
        return traffic_of(program, self._has_exact_windows, None)

    def _occupancy(self, program: Program, traffic: Traffic) -> list[Occupancy]:
        return list(estimated_occupancy(traffic))

    def _subject(self, signature: Signature, sources: list[Source]) -> display.Subject:
        compiled, platform = signature.compiled, platform_of([s.array for s in sources])
        options = compiled.options_for([sources[k] for k in signature.parameters])
        return display.Subject(self, compiled, platform, "on_host" in options)

    def explain(self, *args: Any, platform: str | None = None, **kwargs: Any) -> Plan:
        """The plan for this call on "cpu", "gpu" or "tpu". Runs nothing and donates nothing."""
        if platform not in (None, *PLATFORMS):
            raise KernelValueError(
                f"There is no platform {platform!r}.", f"Choose one of {', '.join(PLATFORMS)}."
            )
        call = self._bind(args, kwargs)
        signature, sources = self._prepare(call, abstract=True)
        arrays = [source.array for source in sources]
        sharded = any(map(offline.spread_of, arrays))
        options = signature.compiled.options_for([sources[k] for k in signature.parameters])
        platform = platform or platform_of(arrays)
        running = self._prepare(call, abstract=True, to_run=platform == "cpu" and not sharded)[0]
        if isinstance(running.compiled, Sized):
            (launch,) = running.compiled.plan("cpu").launches
            plan = signature.compiled.plan("cpu", on_host=True)
            plan = replace(plan, run=launch.run, launches=(launch,), notes=launch.notes)
            plan = replace(plan, facts=launch.facts)
        else:
            plan = signature.compiled.plan(platform, sharded=sharded, **options)
        copies = running.compiled.copies([sources[k] for k in running.parameters])
        plan = replace(plan, facts=(*plan.facts, *running.facts, *copies * (platform == "cpu")))
        return display.DrawnPlan.of(plan, self._subject(signature, sources))

    def explain_backward(self, *args: Any, **kwargs: Any) -> Plan:
        """How this CPU would compute the gradients of this call's float arguments."""
        signature, sources = self._prepare(self._bind(args, kwargs), abstract=True)
        function = signature.compiled.function
        moving = floats_among(function.inputs)
        if not (given := function.moved(moving)):
            raise KernelValueError(
                f"No result of {self.name} has a derivative.", "It needs float inputs and results."
            )
        on_host = any(isinstance(source, Host) for source in sources)
        return function.pullback(moving, given).plan(on_host)

    def compile_for(self, target: str, /, *args: Any, **kwargs: Any) -> offline.Compilation:
        """Compile this call for a chip such as "tpu:v5e" or "gpu:h100", with none at hand.

        Returns the plan and the memory needed, or raises what the compiler refused.
        """
        signature, sources = self._prepare(self._bind(args, kwargs), abstract=True)
        compiled, arrays = signature.compiled, [sources[k].array for k in signature.parameters]
        donated = compiled.donated(self._settings.donate)
        return offline.compile_for(target, compiled.optimised, donated, arrays)

    def as_torch(self) -> TorchKernel:
        """This kernel as a differentiable torch operator, which changes no argument."""
        from .in_torch.entries import TorchKernel

        return TorchKernel(self)

    def with_settings(
        self,
        *,
        donate: bool | None = None,
        steps: Iterable[str] | None = None,
        fp32: bool | None = None,
        find_nans: bool | None = None,
        cpu: Literal["auto", "native", "xla"] | None = None,
    ) -> Self:
        """A copy of this kernel with other settings.

        `donate=False` keeps written JAX arrays alive. `steps` names the optimisation steps to
        run, out of "forward", "split", "collapse" and "batch"; `()` runs the kernel as written.
        `fp32=True` holds and computes every 16-bit float in fp32. With `find_nans=True`, `check`
        also warns of each op that makes a NaN or an infinity, the first one first. `cpu` forces
        native loops or the form that XLA compiles, where "auto" takes the faster.
        """
        chosen = None if steps is None else frozenset(steps)
        given: dict[str, Any] = {
            "donate": donate,
            "steps": chosen,
            "fp32": fp32,
            "find_nans": find_nans,
            "cpu": cpu,
        }
        settings = replace(self._settings, **{k: v for k, v in given.items() if v is not None})
        if not settings.steps <= STEPS:
            raise KernelValueError(
                f"There are no steps {sorted(settings.steps - STEPS)}.",
                f"Give a list out of {sorted(STEPS)}.",
            )
        if settings.cpu not in CPU_FORMS:
            raise KernelValueError(
                f"There is no CPU form {settings.cpu!r}.", f"Choose one of {', '.join(CPU_FORMS)}."
            )
        other = copy.copy(self)
        other._settings, other._made_in = settings, running_module()
        other._forget()
        return other

    def _prepare(
        self, call: Call, abstract: bool = False, to_run: bool = False
    ) -> tuple[Signature, list[Source]]:
        """With `abstract`, a ShapeDtypeStruct stands for an array, not for zeros.

        The Program has fixed sizes. Only `to_run` it, it may be an outline with no body.
        """
        forks.require_working_jax(self.name)
        sources = [source_of(argument.name, argument.value) for argument in call.arguments]
        arguments = Arguments(call, sources, abstract)
        if to_run and arguments.has_sizes and display.log is None and is_plain_on_cpu(sources):
            return self._recordings.on_cpu(arguments), sources
        signature = self._recordings.fixed(arguments)
        if display.log is not None and not abstract:
            with self._lock:
                subject, chip = self._subject(signature, sources), display.log.chip
                display.log.add(subject)
                display.log.estimate(subject, lambda: self._estimate(signature, sources, chip))
        return signature, sources

    def _add_shortcut(
        self, key: Hashable, signature: Signature, sources: list[Source], values: tuple[Any, ...]
    ) -> Shortcut | None:
        """Let later calls go straight to the compiled code."""
        positions = {id(value): k for k, value in enumerate(values)}
        picks = [positions.get(id(source.original), -1) for source in sources]
        if -1 in picks or signature.compiled.program.faults:
            return None
        shortcut = through_jit(signature, sources, picks, self._settings.donate)
        shortcut = shortcut or on_host_memory(signature, sources, picks)
        if shortcut and isinstance(signature.compiled, Sized):
            shortcut = signature.compiled.until_earned(shortcut)
        if len(self._shortcuts) >= MAX_CACHED_SIGNATURES:
            self._shortcuts.clear()
        if shortcut:
            self._shortcuts[key] = shortcut
        return shortcut


def _imported(home: str) -> Any:
    importlib.import_module(home.partition(":")[0])
    if (kernel := found_at(home)) is None:
        raise pickle.UnpicklingError(f"There is no kernel {home} any more.")
    return kernel


def _require_writable(signature: Signature, sources: list[Source]) -> None:
    require_writable([sources[k] for k in signature.updated], sources)
