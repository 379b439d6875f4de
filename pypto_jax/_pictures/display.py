"""What the call layer hands out, so that a notebook can draw it. Drawing is imported late."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .._ascend.estimate import Estimate
from .._ascend.occupancy import Occupancy
from .._ascend.rates import DEFAULT_CHIP
from ..kernels.plan import Plan
from ..tracing.analysis.traffic import Traffic
from ..tracing.checks.findings import Finding
from ..tracing.ir.errors import KernelError, Location

if TYPE_CHECKING:
    from .._call.compiled import Compiled
    from .._call.kernel import Kernel

MAX_REPORTED_CALLS = 20
MAX_PRINTED_ESTIMATES = 8  # Of one kernel.


class Subject(NamedTuple):
    """One signature of a kernel, on one platform. It holds no array."""

    kernel: Kernel
    compiled: Compiled
    platform: str
    on_host: bool = False  # Whether it may run on NumPy's or torch's own memory.

    def plan(self) -> Plan:
        return self.compiled.plan(self.platform, **({"on_host": True} if self.on_host else {}))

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


class DrawnEstimate(Estimate):
    def _repr_html_(self) -> str:
        from . import estimates, page

        return page.of_its_own(estimates.picture(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Log:
    """The distinct calls of a run, each with its findings, or None if it was never checked.

    Each is estimated on `chip` when it is first made, and with `prints` that is printed.
    """

    def __init__(self, chip: str = DEFAULT_CHIP, prints: bool = False) -> None:
        self.chip, self._prints = chip, prints
        self.estimates: dict[Subject, Estimate | str] = {}  # Or why there is none.
        self._printed: dict[tuple[str, Location | None], set[str]] = collections.defaultdict(set)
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

    def estimate(self, subject: Subject, make: Callable[[], Estimate]) -> None:
        statements = subject.compiled.program.body
        printed = self._printed[
            subject.kernel.name, statements[-1].site.where if statements else None
        ]
        prints = self._prints and len(printed) <= MAX_PRINTED_ESTIMATES
        if subject in self.estimates or not (prints or subject in self.calls):
            return
        try:
            self.estimates[subject] = make()
            text = str(self.estimates[subject]) if prints else ""
        except KernelError as error:
            text = self.estimates[subject] = f"{subject.kernel.name} has no estimate. {error}"
        if prints and text not in printed:
            printed.add(text)
            is_over = len(printed) > MAX_PRINTED_ESTIMATES
            print(
                f"Further calls of {subject.kernel.name} are left out." if is_over else text,
                end="\n\n",
            )

    def _gravity(self, subject: Subject) -> int:
        return max((1 + finding.is_error for finding in self.calls[subject] or ()), default=0)


# Set by `pypto-jax run --report` and `--estimate`.
log: Log | None = None
