"""What `kernel.rounding` returns, as text and as a picture."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._ascend.estimate import place
from ..tracing.checks.findings import Finding
from ..tracing.ir.errors import Location
from .estimates import bar_row, remark
from .markup import Markup, heading, shortened, tag

MAX_SHOWN_LINES = 12


class RoundedLine(NamedTuple):
    """`error` is that of the results if only this line rounds. The shares add up to 1."""

    where: Location
    error: float
    share: float


@dataclass(frozen=True, repr=False)
class RoundingErrors:
    """The lines that round to 16 bits, the most harmful first, and where numbers are lost.

    An error is the norm of a result's difference from its value in fp32, over that value's norm.
    """

    name: str
    error: float
    lines: tuple[RoundedLine, ...]
    findings: tuple[Finding, ...]

    @property
    def headline(self) -> str:
        if not self.lines:
            return "no line rounds to 16 bits"
        return f"16-bit rounding gives a relative error of {self.error:.2g}"

    def __repr__(self) -> str:
        rows = (
            f"{share:>6.0%}{error:>9.2g}  {place(where)}  {shortened(where.text, 70)}"
            for where, error, share in self.lines[:MAX_SHOWN_LINES]
        )
        head = [f"{'share':>6}{'alone':>9}  line"] if self.lines else []
        return "\n".join([f"{self.name}: {self.headline}", *head, *rows, *map(str, self.findings)])

    def section(self) -> Iterator[Markup]:
        yield heading("Rounding", self.headline, ". Each line's share, and its error alone.")
        for found in self.findings:
            text = f"{found.summary} {found.fix}"
            yield remark("warning", found.kind.title(), text, place(found.where))
        rows = (
            bar_row(f"{place(at)}  {shortened(at.text, 70)}", share, f"{share:.0%}", f"{error:.2g}")
            for at, error, share in self.lines[:MAX_SHOWN_LINES]
        )
        yield tag("table", rows)
