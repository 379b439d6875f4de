"""Run a call with every check on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..tracing.checks.findings import CheckError, Finding
from ..tracing.checks.instrument import Checks, instrument
from ..tracing.ir.errors import KernelError, Location, user_location, warn
from ..tracing.ir.program import Buffer, Program
from . import running
from .functions import function_of
from .sources import Source, is_traced, snapshots
from .torch_compat import NPU_MARK, is_torch, storage_of
from .transforms import is_tracing

# Whether plain calls are checked too. `--check` and `--pypto-jax-check` set it for a process.
checks_every_call = False
# The chip of each kernel that names none. `--chip` and `--pypto-jax-chip` set it.
default_chip: str | None = None


class Outcome(NamedTuple):
    findings: tuple[Finding, ...]
    # With `Checks.keep_writers`: for an output, which line last wrote an element of it.
    writers: dict[Buffer, Callable[[tuple[int, ...]], Location | None]]


def can_check(sources: Sequence[Source]) -> bool:
    return not (any(is_traced(source.array) for source in sources) or is_tracing())


class Checked:
    """A Program with shadow state. It donates nothing, and changes nothing before `deliver`."""

    def __init__(self, program: Program, given: Iterable[Buffer], checks: Checks, cpu: str) -> None:
        self._count = len(program.outputs) - bool(program.faults)
        self._instrumented = instrument(program, given, checks)
        self._function = function_of(
            replace(self._instrumented.program, runs_once=True), frozenset({"forward"}), cpu, False
        )

    def run(self, sources: Sequence[Source], deliver: Callable[[Outcome, Any], Any]) -> Any:
        """Return `deliver(outcome, outputs)`, for one source for each parameter."""
        if not can_check(sources):
            raise KernelError(
                "A checked run needs real data, but JAX is tracing.",
                "Call `check` outside jax.jit, grad and vmap.",
            )

        def finish(outputs: Sequence[Any]) -> Any:
            table, *stamps = outputs[self._count :]
            writers = zip(self._instrumented.writers, map(self._writer, stamps), strict=True)
            findings = *_misplaced(sources), *self._instrumented.findings(np.asarray(table))
            return deliver(Outcome(findings, dict(writers)), outputs[: self._count])

        return running.run(self._function, snapshots(sources), finish, running.Use.READ)

    def _writer(self, stamps: Any) -> Callable[[tuple[int, ...]], Location | None]:
        return lambda place: self._instrumented.line_of(int(np.asarray(stamps)[place]))


def _misplaced(sources: Sequence[Source]) -> Iterator[Finding]:
    tensors = (source for source in sources if is_torch(source.original))
    names = {getattr(storage_of(x.original), NPU_MARK, None): x.name for x in tensors}
    if len(names) > 1:
        places = (
            f"`{x}` is on {'the host' if k is None else f'npu:{k}'}" for k, x in names.items()
        )
        cause = f"A kernel's tensors must be on one device, but {' and '.join(places)}."
        yield Finding("device", cause, "Move them with `.to(device)` first.", user_location())


def report(findings: tuple[Finding, ...], raises: bool) -> None:
    """Warn of each finding, or with `raises`, raise the errors."""
    for finding in findings:
        if not (raises and finding.is_error):
            warn(f"{finding.summary}\n{finding.advice}", finding.where)
    if raises and any(finding.is_error for finding in findings):
        raise CheckError(findings)
