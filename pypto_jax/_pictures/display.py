"""What the call layer hands out, so that a notebook can draw it. Drawing is imported late."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from .._ascend.estimate import Estimate
from ..kernels.report import Plan
from ..tracing.checks.findings import Finding
from .roundings import RoundingErrors
from .subject import Subject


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


class DrawnRoundingErrors(RoundingErrors):
    def _repr_html_(self) -> str:
        from . import page

        return page.of_its_own(*self.section())
