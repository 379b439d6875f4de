"""The log of a whole run, for `pypto-jax run --report`, `--estimate` and `--trace`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass

from .._ascend.estimate import Estimate
from .._ascend.rates import DEFAULT_CHIP
from .._ascend.totals import Totals
from ..tracing.checks.findings import Finding
from ..tracing.ir.errors import KernelError
from .roundings import RoundingErrors
from .subject import Subject

MAX_REPORTED_CALLS = 20
# Calls that differ only in their integers are priced anew, until there are this many; from then
# on, each time that their number has grown by one part in this many.
_PRICED_ANEW = 16


@dataclass
class _Priced:
    """The latest estimate of a Subject, or why there is none, and the call that it was made for."""

    estimate: Estimate | str
    data: list[bytes]
    number: int
    calls: int


class Log:
    """The distinct calls of a run, each with its findings, or None if it was never checked.

    With `sums`, every call is estimated on `chip`. With `draws`, those for the page are.
    """

    def __init__(self, chip: str = DEFAULT_CHIP, sums: bool = False, draws: bool = True) -> None:
        self.chip, self.sums, self._draws = chip, sums, draws
        self.totals = Totals(chip)
        self.estimates: dict[Subject, Estimate | str] = {}
        self.roundings: dict[Subject, RoundingErrors | None] = {}
        self.calls: dict[Subject, tuple[Finding, ...] | None] = {}
        self._priced: dict[Subject, _Priced] = {}
        self.is_complete, self._lock = True, threading.RLock()

    def add_call(
        self,
        subject: Subject,
        estimate: Callable[[], Estimate],
        rounding: Callable[[], RoundingErrors | None] = lambda: None,
    ) -> None:
        with self._lock:
            self.add(subject)
            is_drawn = self._draws and subject in self.calls
            if self.sums or (is_drawn and subject not in self.estimates):
                self._estimate(subject, estimate)
            if is_drawn and subject not in self.roundings:
                self.roundings[subject] = None
                with contextlib.suppress(KernelError):  # The call itself will raise it.
                    self.roundings[subject] = rounding()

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
        data, last = [array.tobytes() for array in subject.data.values()], self._priced.get(subject)
        number = last.calls + 1 if last else 1
        if last is None or (data != last.data and number > last.number * (1 + 1 / _PRICED_ANEW)):
            try:
                last = _Priced(make(), data, number, number)
            except KernelError as error:
                last = _Priced(f"{error.cause} {error.fix}", data, number, number)
        self._priced[subject], last.calls = last, number
        self.estimates.setdefault(subject, last.estimate)
        if isinstance(last.estimate, str):
            self.totals.missing[subject.program.name] = last.estimate
        else:
            self.totals.calls.append(last.estimate)

    def _gravity(self, subject: Subject) -> int:
        return max((1 + finding.is_error for finding in self.calls[subject] or ()), default=0)


# Set by `pypto-jax run`.
log: Log | None = None
