"""The log of a whole run, for `pypto-jax run --report` and `--estimate`."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable

from .._ascend.estimate import Estimate
from .._ascend.rates import DEFAULT_CHIP
from ..tracing.checks.findings import Finding
from ..tracing.ir.errors import KernelError, Location
from .subject import Subject

MAX_REPORTED_CALLS = 20
MAX_PRINTED_ESTIMATES = 8  # Of one kernel.


class Log:
    """The distinct calls of a run, each with its findings, or None if it was never checked.

    Each is estimated on `chip` when it is first made, and with `prints` that is printed.
    """

    def __init__(self, chip: str = DEFAULT_CHIP, prints: bool = False) -> None:
        self.chip, self._prints = chip, prints
        self.estimates: dict[Subject, Estimate | str] = {}  # Or why there is none.
        self._printed: dict[tuple[str, Location | None], set[str]] = collections.defaultdict(set)
        self.calls: dict[Subject, tuple[Finding, ...] | None] = {}
        self.is_complete, self._lock = True, threading.Lock()

    def add_call(self, subject: Subject, estimate: Callable[[], Estimate]) -> None:
        with self._lock:
            self.add(subject)
            self._estimate(subject, estimate)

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

    def _estimate(self, subject: Subject, make: Callable[[], Estimate]) -> None:
        statements = subject.program.body
        printed = self._printed[
            subject.program.name, statements[-1].site.where if statements else None
        ]
        prints = self._prints and len(printed) <= MAX_PRINTED_ESTIMATES
        if subject in self.estimates or not (prints or subject in self.calls):
            return
        try:
            self.estimates[subject] = make()
            text = str(self.estimates[subject]) if prints else ""
        except KernelError as error:
            text = self.estimates[subject] = f"{subject.program.name} has no estimate. {error}"
        if prints and text not in printed:
            printed.add(text)
            is_over = len(printed) > MAX_PRINTED_ESTIMATES
            print(
                f"Further calls of {subject.program.name} are left out." if is_over else text,
                end="\n\n",
            )

    def _gravity(self, subject: Subject) -> int:
        return max((1 + finding.is_error for finding in self.calls[subject] or ()), default=0)


# Set by `pypto-jax run --report` and `--estimate`.
log: Log | None = None
