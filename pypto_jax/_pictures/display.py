"""What the call layer hands out, so that a notebook can draw it. Drawing is imported late."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .._ascend.occupancy import Occupancy
from ..kernels.plan import Plan
from ..tracing.analysis.traffic import Traffic
from ..tracing.checks.findings import Finding

if TYPE_CHECKING:
    from .._call.compiled import Compiled
    from .._call.kernel import Kernel

MAX_REPORTED_CALLS = 20


class Subject(NamedTuple):
    """One signature of a kernel, on one platform. It holds no array."""

    kernel: Kernel
    compiled: Compiled
    platform: str

    def traffic(self) -> Traffic:
        return self.kernel._traffic(self.compiled.program)

    def occupancy(self, traffic: Traffic) -> list[Occupancy]:
        return self.kernel._occupancy(self.compiled.program, traffic)


def _html(subject: Subject, plan: Plan | None, findings: tuple[Finding, ...] | None) -> str:
    from .page import fragment

    return fragment(subject, plan, findings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrawnPlan(Plan):
    subject: Subject = dataclasses.field(repr=False, compare=False)

    @classmethod
    def of(cls, plan: Plan, subject: Subject) -> Self:
        given = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}
        return cls(**given, subject=subject)

    def _repr_html_(self) -> str:
        return _html(self.subject, self, None)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class DrawnFindings(tuple[Finding, ...]):
    """A tuple of findings, which a notebook shows on the tiles where they arose."""

    subject: Subject

    @classmethod
    def of(cls, findings: Iterable[Finding], subject: Subject) -> Self:
        drawn = cls(findings)
        drawn.subject = subject
        return drawn

    def _repr_html_(self) -> str:
        return _html(self.subject, None, self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("\n\n".join(map(str, self)) or "()")

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class Log:
    """The distinct calls of a run, each with its findings, or None if it was never checked."""

    def __init__(self) -> None:
        self.calls: dict[Subject, tuple[Finding, ...] | None] = {}
        self.is_complete = True

    def add(self, subject: Subject, findings: tuple[Finding, ...] | None = None) -> None:
        earlier = self.calls.setdefault(subject, None)
        if findings is not None:
            seen = {(f.kind, f.where, f.tensor) for f in earlier or ()}
            new = (f for f in findings if (f.kind, f.where, f.tensor) not in seen)
            self.calls[subject] = (*(earlier or ()), *new)
        if len(self.calls) > MAX_REPORTED_CALLS:
            # The latest of the least troubled calls makes room.
            del self.calls[min(reversed(self.calls), key=self._gravity)]
            self.is_complete = False

    def _gravity(self, subject: Subject) -> int:
        return max((1 + finding.is_error for finding in self.calls[subject] or ()), default=0)


# Set by `pypto-jax run --report`.
log: Log | None = None
