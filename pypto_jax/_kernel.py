"""The kernel that both languages give their users: its call, and all that may be asked of one."""

from __future__ import annotations

import abc
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from ._ascend.chips import find_soc
from ._ascend.fits import misfits_of, recorded_misfits
from ._call import checking, running, trapping
from ._call.checking import Outcome
from ._call.empties import written_elements
from ._call.kernel import interceptor
from ._call.signatures import Call, Signature
from ._call.sources import Host, Source, needs_operator, source_of
from ._call.torch_compat import is_in_torch_compile
from ._pictures import display, report
from ._pictures.roundings import RoundingErrors
from ._pictures.subject import Subject
from ._tuning.rounding import rounding_errors
from ._tuning.tunable import Tunable, integers_of
from .kernels import offline
from .kernels.plan import CPU_FORMS, PLATFORMS
from .kernels.report import Plan
from .tracing.checks.findings import Finding
from .tracing.checks.instrument import Checks
from .tracing.checks.taint import MARK
from .tracing.ir.errors import KernelValueError, Location, api_boundary, warn
from .tracing.passes.optimise import STEPS
from .tracing.passes.reverse.operations import floats_among

if TYPE_CHECKING:
    from ._call.in_torch.entries import TorchKernel


class Kernel(Tunable):
    """A PyPTO or TIK kernel. It records and compiles once for each signature of arguments."""

    # Whether a window must lie inside its tensor, or the language lets tiles overhang.
    _has_exact_windows = False
    # The line at which the language records copies and conversions of its own, if it has one.
    _where: Location | None = None

    def _call_in_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from ._call.in_torch.entries import call_in_place

        result = call_in_place(self, args, kwargs)
        if result is NotImplemented:
            return sys.modules["torch"].compiler.disable(self.__call__)(*args, **kwargs)
        return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable = None) -> Any:
        if is_in_torch_compile():
            return sys.modules["torch"].compiler.disable(self._call)(args, kwargs)
        if (intercept := interceptor.get()) is not None:
            return intercept(self, args, kwargs)
        if needs_operator((*args, *kwargs.values())):
            from ._call.in_torch.entries import call_in_place

            if (result := call_in_place(self, args, kwargs)) is not NotImplemented:
                return result
        if not checking.checks_every_call:
            # A shortcut would keep the next call from the log.
            return super()._call(args, kwargs, key if report.log is None else None)
        signature, sources = self._prepare(self._bind(args, kwargs), to_read=True)
        if checking.can_check(sources):
            return self._run_checked(signature, sources)
        warn(f"This call of {self.name} is not checked, because JAX is tracing it.")
        return super()._call(args, kwargs)

    def _prepare(
        self, call: Call, abstract: bool = False, to_read: bool = False
    ) -> tuple[Signature, list[Source]]:
        log = None if abstract else report.log
        signature, sources = super()._prepare(call, abstract, to_read or log is not None)
        if log is not None:
            estimate = functools.partial(self._estimate, signature, sources, log.chip)
            rounding = functools.partial(self._rounding, call)
            log.add_call(self._subject(signature, sources), estimate, rounding)
        return signature, sources

    @api_boundary
    def check(self, *args: Any, **kwargs: Any) -> Any:
        """The same call, with every check on. Nothing is donated.

        Raises a KernelError, whose `findings` lists everything found, before any data changes.
        """
        return self._run_checked(*self._prepare(self._bind(args, kwargs), to_read=True))

    @api_boundary
    def findings(self, *args: Any, **kwargs: Any) -> tuple[Finding, ...]:
        """What `check` would raise and warn of. The arguments are left as they are."""
        signature, sources = self._prepare(self._bind(args, kwargs), to_read=True)
        return self._inspect(signature, sources, lambda outcome, _: outcome.findings)

    @api_boundary
    def rounding(self, *args: Any, **kwargs: Any) -> RoundingErrors:
        """Rank the lines by the error that their rounding to 16 bits causes in the results.

        It also finds where a 16-bit op overflows or cancels. The arguments are left as they are.
        """
        wide = self.with_settings(fp32=True)  # Or TIK's instructions would saturate.
        return wide._rounding(wide._bind(args, kwargs))

    def _rounding(self, call: Call) -> RoundingErrors:
        signature, sources = super()._prepare(call, to_read=True)
        checks = Checks(self._has_exact_windows)
        return rounding_errors(signature.taken(sources), sources, checks, self._where)

    def _run_checked(self, signature: Signature, sources: list[Source], raises: bool = True) -> Any:
        signature.make_writable(sources)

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
        subject, supplied = self._subject(signature, sources), signature.supplied(sources)
        starts = {k: x for k, x in enumerate(map(written_elements, supplied)) if x is not None}
        checks = Checks(self._has_exact_windows, self._settings.find_nans, keep_writers, (*starts,))
        marks = [source_of("written", each.astype(MARK)) for each in starts.values()]

        def drawn(outcome: Outcome, outputs: Any) -> Any:
            findings = display.DrawnFindings.of(self._on_chip(signature, outcome.findings), subject)
            if report.log is not None:
                report.log.add(subject, findings)
            return deliver(outcome._replace(findings=findings), outputs)

        return signature.taken(sources).checked(checks).run([*supplied, *marks], drawn)

    def _on_chip(self, signature: Signature, findings: Sequence[Finding]) -> Iterable[Finding]:
        """A run's findings, by the rules of the chip that is named, if one is."""
        if (name := self._settings.chip or checking.default_chip) is None:
            return findings
        program, chip = signature.program, find_soc(name, "AiCore").chip
        # The run has tested sizes against the smallest buffers.
        superseded = {misfit.cause for misfit in recorded_misfits(program) if misfit.memory}
        misfits = (m for m in misfits_of(program, self._declared(program), chip) if m.memory)
        return [
            *(finding for finding in findings if finding.cause not in superseded),
            *(Finding("rule", f"On {name}: {m.cause}", m.fix, m.where, False) for m in misfits),
            *sorted(dict.fromkeys(self._unportable(signature, name)), key=lambda f: f.where),
        ]

    @abc.abstractmethod
    def _unportable(self, signature: Signature, chip: str) -> Iterable[Finding]:
        """All in the recording that runs here and not on the chip, whether or not a run met it."""

    def _subject(self, signature: Signature, sources: list[Source]) -> Subject:
        function, platform = signature.function, running.platform_of([s.array for s in sources])
        options = (
            {"on_host": True} if running.is_on_host(function, signature.supplied(sources)) else {}
        )
        return Subject(
            signature.program,
            (platform, *options),
            functools.partial(function.plan, platform, **options),
            self._has_exact_windows,
            self._where,
            functools.partial(self._declared, signature.program) if self._where else None,
            integers_of(signature, sources),
        )

    @api_boundary
    def explain(self, *args: Any, platform: str | None = None, **kwargs: Any) -> Plan:
        """The plan for this call on "cpu", "gpu" or "tpu". Runs nothing and donates nothing."""
        if platform not in (None, *PLATFORMS):
            raise KernelValueError(
                f"There is no platform {platform!r}.", f"Choose one of {', '.join(PLATFORMS)}."
            )
        call = self._bind(args, kwargs)
        drawn, sources = self._prepare(call, abstract=True, to_read=True)
        arrays = [source.array for source in sources]
        platform = platform or running.platform_of(arrays)
        signature = drawn
        if platform == "cpu":
            signature = self._prepare(call, abstract=True)[0].taken(sources)
        function, supplied = signature.function, signature.supplied(sources)
        options = {"sharded": True} if any(map(offline.spread_of, arrays)) else {}
        if platform == "cpu" and running.is_on_host(function, supplied):
            options["on_host"] = True
        plan = trapping.plan_of(function, platform, **options).with_facts(*signature.facts)
        if platform == "cpu":
            hosts = (k for k, source in enumerate(supplied) if isinstance(source, Host))
            on_host = running.host_call(function, supplied)
            reason = "XLA works on arrays of its own"
            copies = on_host.copies if on_host else dict.fromkeys(hosts, reason)
            plan = plan.with_facts(
                *(("copied", f"{supplied[k].name}: {copies[k]}") for k in copies)
            )
        return display.DrawnPlan.of(plan, self._subject(drawn, sources))

    @api_boundary
    def explain_backward(self, *args: Any, **kwargs: Any) -> Plan:
        """How this CPU would compute the gradients of this call's float arguments."""
        signature, sources = self._prepare(self._bind(args, kwargs), abstract=True)
        function = signature.function
        argnums = floats_among(function.inputs)
        if not (outnums := function.active_outputs(argnums)):
            raise KernelValueError(
                f"No result of {self.name} has a derivative.", "It needs float inputs and results."
            )
        options = {"on_host": True} if any(isinstance(s, Host) for s in sources) else {}
        return function.vjp(argnums, outnums).plan("cpu", **options)

    @api_boundary
    def compile_for(self, target: str, /, *args: Any, **kwargs: Any) -> offline.Compilation:
        """Compile this call for a chip such as "tpu:v5e" or "gpu:h100", with none at hand.

        Returns the plan and the memory needed, or raises what the compiler refused.
        """
        signature, sources = self._prepare(self._bind(args, kwargs), abstract=True, to_read=True)
        function, arrays = signature.function, [s.array for s in signature.supplied(sources)]
        donated = running.donatable(function, self._settings.donate)
        return offline.compile_for(target, function.optimised, donated, arrays)

    def as_torch(self) -> TorchKernel:
        """This kernel as a differentiable torch operator, which changes no argument."""
        from ._call.in_torch.entries import TorchKernel

        return TorchKernel(self)

    @api_boundary
    def with_settings(
        self,
        *,
        donate: bool | None = None,
        steps: Iterable[str] | None = None,
        fp32: bool | None = None,
        find_nans: bool | None = None,
        cpu: Literal["auto", "native", "xla"] | None = None,
        chip: str | None = None,
        pallas: bool | None = None,
    ) -> Self:
        """A copy of this kernel with other settings.

        `donate=False` keeps written JAX arrays alive. `steps` names the optimisation steps to
        run, out of "forward", "split", "collapse" and "batch"; `()` runs the kernel as written.
        `fp32=True` holds and computes every 16-bit float in fp32. With `find_nans=True`, `check`
        also warns of each op that makes a NaN or an infinity, the first one first. `cpu` forces
        native loops or the form that XLA compiles, where "auto" takes the faster. With a `chip`,
        such as "Ascend910B1", `check` uses its rules, and warns of all that would not run there.
        `pallas=False` runs plain XLA in place of any Pallas kernel, on a GPU or TPU above all.
        """
        if chip is not None:
            find_soc(chip, "AiCore")
        chosen = None if steps is None else frozenset(steps)
        given: dict[str, Any] = {
            "donate": donate,
            "steps": chosen,
            "fp32": fp32,
            "find_nans": find_nans,
            "cpu": cpu,
            "chip": chip,
            "pallas": pallas,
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
        return self._copy_with(settings)
