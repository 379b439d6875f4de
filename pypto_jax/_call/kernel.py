"""The callable that both languages give their users."""

from __future__ import annotations

import abc
import collections
import copy
import functools
import operator
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np

from .._ascend.occupancy import Occupancy, estimated_occupancy
from .._pictures import display
from ..kernels.plan import CPU_FORMS, PLATFORMS, Plan
from ..tracing.analysis.traffic import Traffic, traffic_of
from ..tracing.checks.findings import Finding
from ..tracing.checks.instrument import Checks
from ..tracing.ir.effects import writes
from ..tracing.ir.errors import KernelValueError, warn
from ..tracing.ir.program import Buffer, Declare, Level, Program, Scope
from ..tracing.jaxprs.compat import without_mesh
from ..tracing.passes.optimise import STEPS
from ..tracing.passes.widening import in_fp32
from ..tracing.record.recorder import Recorder
from . import checking, forks, offline
from .checking import Checked, Outcome
from .compiled import Compiled, Use, platform_of
from .shortcuts import same_call_as, shortcut_key
from .sources import (
    Fresh,
    Immutable,
    Source,
    is_in_torch_compile,
    lost_write,
    note_donation,
    require_writable,
    result_converter,
    source_of,
)
from .transforms import is_transformed
from .tuning import Tunable

GM = Scope("gm", Level.GLOBAL)
MAX_CACHED_SIGNATURES = 128
# Takes over kernel calls while torch captures a graph.
interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)


class Argument(NamedTuple):
    """An array of the user's. If `private`, what the kernel writes to it is thrown away."""

    name: str
    value: Any
    private: bool = False


@dataclass(frozen=True, eq=False)
class Slot:
    """A buffer seen in some shape: an argument, or a result that the kernel made."""

    buffer: Buffer
    shape: tuple[int, ...]


class Recording(NamedTuple):
    """`returned` is what a call gives back: any pytree, with Slots where arrays go."""

    recorder: Recorder
    returned: Any
    runs: bool = True


class Call(NamedTuple):
    """`record` gets a Slot for each argument; `key` is all else that it depends on."""

    arguments: list[Argument]
    key: Hashable
    record: Callable[[Sequence[Slot]], Recording]


@dataclass(frozen=True)
class Settings:
    donate: bool = True
    steps: frozenset[str] = STEPS
    fp32: bool = False
    find_nans: bool = False
    cpu: str = "auto"


@dataclass(frozen=True)
class Signature:
    """How the arguments of one kind of call map to a Program, and its outputs back."""

    compiled: Compiled
    slots: tuple[Slot, ...]
    parameters: tuple[int, ...]  # The argument that supplies each parameter.
    updated: dict[int, int]  # For each argument that changes, the output that it gets.
    leaves: list[Any]
    tree: Any
    checked: dict[Checks, Checked] = field(default_factory=dict)

    def deliver(self, sources: Sequence[Source], outputs: Sequence[Any]) -> Any:
        delivered = {k: sources[k].deliver(outputs[out]) for k, out in self.updated.items()}
        convert = result_converter(sources)

        def returned(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            if leaf in self.slots and not isinstance(sources[k := self.slots.index(leaf)], Fresh):
                return delivered.get(k, sources[k].original)
            array = outputs[self.compiled.program.outputs.index(leaf.buffer)]
            return convert(array if array.shape == leaf.shape else array.reshape(leaf.shape))

        return self.tree.unflatten(map(returned, self.leaves))


class Kernel(Tunable, abc.ABC):
    """A PyPTO or TIK kernel. It records and compiles once for each signature of arguments."""

    # Whether a window must lie inside its tensor, or the language lets tiles overhang.
    _has_exact_windows = False
    # Whether the arguments as given decide the recording; a default value may be changed in place.
    _takes_shortcuts = True

    def __init__(self, name: str, donate: bool = True) -> None:
        self.name = name
        self._settings = Settings(donate)
        self._forget()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # As for a function, so that an object holding a kernel can be copied.

    def _forget(self) -> None:
        self._signatures: collections.OrderedDict[Any, Signature] = collections.OrderedDict()
        self._forget_shortcuts()
        forks.forget_in_child(self)

    def _forget_shortcuts(self) -> None:
        self._shortcuts: dict[Hashable, Callable[..., Any]] = {}
        # The newest shortcut: its context, the test of its arguments, and itself.
        self._latest: tuple[Any, Any, Any] = (object(), None, None)
        self._lock = threading.Lock()

    @abc.abstractmethod
    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, None)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], context: Hashable) -> Any:
        """`context` is whatever, beside the arguments, the recording depends on."""
        if is_in_torch_compile():
            return sys.modules["torch"].compiler.disable(self._call)(args, kwargs, context)
        if (intercept := interceptor.get()) is not None:
            return intercept(self, args, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        key = shortcut_key(values, context, kwargs)
        shortcut = self._shortcuts.get(key)
        if shortcut is not None and not is_transformed():
            return shortcut(values)
        signature, sources = self._prepare(self._bind(args, kwargs))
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
            self._add_shortcut(key, signature, sources, values)
            if not kwargs and (added := self._shortcuts.get(key)):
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
        return display.Subject(self, signature.compiled, platform_of([s.array for s in sources]))

    def explain(self, *args: Any, platform: str | None = None, **kwargs: Any) -> Plan:
        """The plan for this call on "cpu", "gpu" or "tpu". Runs nothing and donates nothing."""
        if platform not in (None, *PLATFORMS):
            raise KernelValueError(
                f"There is no platform {platform!r}.", f"Choose one of {', '.join(PLATFORMS)}."
            )
        signature, sources = self._prepare(self._bind(args, kwargs), abstract=True)
        arrays = [source.array for source in sources]
        sharded = any(map(offline.spread_of, arrays))
        options = signature.compiled.options_for([sources[k] for k in signature.parameters])
        plan = signature.compiled.plan(platform or platform_of(arrays), sharded=sharded, **options)
        return display.DrawnPlan.of(plan, self._subject(signature, sources))

    def compile_for(self, target: str, /, *args: Any, **kwargs: Any) -> offline.Compilation:
        """Compile this call for "tpu:v5e", "tpu:v6e" or "gpu:h100", with no such device at hand.

        Returns the plan and the memory needed, or raises what the compiler refused.
        """
        signature, sources = self._prepare(self._bind(args, kwargs), abstract=True)
        compiled, arrays = signature.compiled, [sources[k].array for k in signature.parameters]
        donated = compiled.donated(self._settings.donate)
        return offline.compile_for(target, compiled.optimised, donated, arrays)

    def as_torch(self) -> Callable[..., Any]:
        """This kernel as a differentiable torch function, which changes no argument."""
        from .torch_function import as_torch

        return as_torch(self)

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
        other._settings = settings
        other._forget()
        return other

    def _prepare(self, call: Call, abstract: bool = False) -> tuple[Signature, list[Source]]:
        """With `abstract`, a ShapeDtypeStruct stands for an array, not for zeros."""
        forks.require_working_jax(self.name)
        sources = [source_of(argument.name, argument.value) for argument in call.arguments]
        first: dict[Hashable, int] = {}
        owners = [first.setdefault(source.identity, k) for k, source in enumerate(sources)]
        kinds = [Immutable if abstract and type(s) is Fresh else type(s) for s in sources]
        types = tuple((s.shape, s.dtype) for s in sources)
        key = (call.key, tuple(owners), tuple(kinds), types)
        with self._lock:
            signature = self._signatures.get(key)
        if signature is None:
            with without_mesh():
                signature = self._record(call, sources, owners, kinds)
        with self._lock:
            self._signatures[key] = signature
            self._signatures.move_to_end(key)
            if len(self._signatures) > MAX_CACHED_SIGNATURES:
                self._signatures.popitem(last=False)
                self._shortcuts.clear()
            if display.log is not None and not abstract:
                display.log.add(self._subject(signature, sources))
        return signature, sources

    def _record(
        self, call: Call, sources: list[Source], owners: list[int], kinds: list[type]
    ) -> Signature:
        buffers = {
            k: Buffer(sources[k].name, sources[k].shape, np.dtype(sources[k].dtype), GM)
            for k in dict.fromkeys(owners)
        }
        slots = tuple(Slot(buffers[k], s.shape) for k, s in zip(owners, sources, strict=True))
        recorder, returned, runs = call.record(slots)
        leaves, tree = jax.tree.flatten(returned)
        supplied = tuple(k for k in buffers if kinds[k] is not Fresh)
        parameters = [buffers[k] for k in supplied]
        handed_back = [leaf.buffer for leaf in leaves if isinstance(leaf, Slot)]
        program = recorder.finish(self.name, parameters, ())

        written = set(writes(program.body)) & set(parameters)
        public = [k for k, argument in enumerate(call.arguments) if not argument.private]
        changed = [k for k in public if slots[k].buffer in written]
        for k in changed:
            if kinds[k] is Immutable and slots[k].buffer not in handed_back:
                raise lost_write(sources[k].name)
        made = [buffer for buffer in handed_back if buffer not in parameters]
        outputs = tuple(dict.fromkeys([slots[k].buffer for k in changed] + made))
        zeroed = tuple(Declare(recorder.site(), buffers[k]) for k in buffers if k not in supplied)
        body = zeroed + program.body if runs else ()
        program = replace(program, body=body, outputs=outputs + program.outputs)
        updated = {k: outputs.index(slots[k].buffer) for k in changed}
        compiled = Compiled(
            in_fp32(program) if self._settings.fp32 else program,
            self._settings.steps,
            self._settings.cpu,
        )
        return Signature(compiled, slots, supplied, updated, leaves, tree)

    def _add_shortcut(
        self, key: Hashable, signature: Signature, sources: list[Source], values: tuple[Any, ...]
    ) -> None:
        """Let later calls on plain JAX arrays go straight to the jitted function."""
        compiled, outputs = signature.compiled, signature.compiled.program.outputs
        positions = {id(value): k for k, value in enumerate(values)}
        is_plain = all(type(s) is Immutable and id(s.original) in positions for s in sources)
        returns_outputs = all(
            isinstance(leaf, Slot) and leaf.buffer in outputs and leaf.shape == leaf.buffer.shape
            for leaf in signature.leaves
        )
        if not (is_plain and returns_outputs) or compiled.is_wide or compiled.program.faults:
            return
        picks = [positions[id(source.original)] for source in sources]
        results = [outputs.index(leaf.buffer) for leaf in signature.leaves]
        platform = platform_of([source.array for source in sources])
        jitted = compiled.jitted(platform, compiled.donated(self._settings.donate), ())
        names, unflatten = [source.name for source in sources], signature.tree.unflatten

        pick = operator.itemgetter(*picks) if len(picks) > 1 else lambda v: [v[k] for k in picks]
        taken = [picks[k] for k in compiled.donated(self._settings.donate)]
        only = results[0] if signature.tree == jax.tree.structure(0) else None

        def shortcut(values: tuple[Any, ...]) -> Any:
            try:
                arrays = jitted(*pick(values))
            except (RuntimeError, ValueError):
                for name, k in zip(names, picks, strict=True):
                    source_of(name, values[k])  # Names an array that was already donated.
                raise
            for k in taken:
                values[k].donated_to = self.name
            return unflatten([arrays[k] for k in results]) if only is None else arrays[only]

        if len(self._shortcuts) >= MAX_CACHED_SIGNATURES:
            self._shortcuts.clear()
        self._shortcuts[key] = shortcut


def _require_writable(signature: Signature, sources: list[Source]) -> None:
    require_writable([sources[k] for k in signature.updated], sources)
