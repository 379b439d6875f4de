"""What a checked run found, in the author's terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..ir.errors import KernelError, Location
from ..ir.program import Buffer


@dataclass(frozen=True)
class Finding:
    """One fault of a kernel, at its first occurrence.

    `kind` is "bounds", "unwritten", "race", "rule", "unfilled", "overhang", "nan", "portability",
    "device", "overflow" or "cancellation". `elements` are the first and last affected, counted
    row-major through `tensor`. `indices` are the enclosing loops' variables, outermost first, and
    `other` is the second line involved.
    """

    kind: str
    cause: str
    fix: str
    where: Location
    is_error: bool = True
    tensor: str = ""
    elements: tuple[int, int] | None = None
    indices: tuple[tuple[str, int], ...] = ()
    other: Location | None = None

    @property
    def summary(self) -> str:
        when = ", ".join(f"{name} = {number}" for name, number in self.indices)
        return f"{self.cause} This is at {when}." if when else self.cause

    @property
    def advice(self) -> str:
        return self.fix if self.other is None else f"and\n{self.other.quote()}\n{self.fix}"

    def __str__(self) -> str:
        return f"{self.summary}\n{self.where.quote()}\n{self.advice}".rstrip()


def unportable(cause: str, fix: str, where: Location) -> Finding:
    return Finding("portability", cause, fix, where, is_error=False)


class CheckError(KernelError):
    """The first error of a checked run. `findings` holds all that the run found."""

    def __init__(self, findings: tuple[Finding, ...]) -> None:
        first, *others = (finding for finding in findings if finding.is_error)
        super().__init__(first.summary, first.advice, first.where)
        self.findings = findings
        for finding in others:
            self.add_note(f"Also, at {finding.where}: {finding.summary}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.findings,)


def name_of(buffer: Buffer) -> str:
    return f"`{buffer.name}`" if buffer.name else f"a tensor of shape {list(buffer.shape)}"


def elements_of(buffer: Buffer, first: int, last: int) -> str:
    """Such as "elements 4-7 of `t`", with coordinates where the tensor has several axes."""
    text = f"element {first}" if first == last else f"elements {first}-{last}"
    if len(buffer.shape) > 1 and 0 <= first <= last < buffer.size:
        ends = (np.unravel_index(at, buffer.shape) for at in dict.fromkeys((first, last)))
        text += f" ({' to '.join(str([int(k) for k in end]) for end in ends)})"
    return f"{text} of {name_of(buffer)}"
