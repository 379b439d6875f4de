"""What `kernel.tune` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

from .._ascend.estimate import Estimate, duration, place
from .._pictures.markup import tag
from ..tracing.ir.errors import KernelValueError, Location

MAX_PRINTED_CANDIDATES = 40


@dataclass(frozen=True)
class Candidate:
    """One form of a kernel. With a `reason` it is never chosen, and may have no time."""

    parameters: dict[str, Any]
    lines: dict[Location, str]  # What to write in place of each line that sets a tile shape.
    kernel: Any = field(repr=False)
    microseconds: float | None = None
    reason: str | None = None
    estimate: Estimate | None = field(default=None, repr=False)

    @property
    def label(self) -> str:
        parts = [f"{name}={value!r}" for name, value in self.parameters.items()]
        parts += [f"line {at.line}: {text[text.index('(') :]}" for at, text in self.lines.items()]
        return " ".join(", ".join(parts).split()) or "as written"


@dataclass(frozen=True, repr=False)
class Tuning(Sequence[Candidate]):
    """The candidates: the fastest first, and those that cannot be chosen last."""

    name: str
    measure: str
    candidates: tuple[Candidate, ...]

    @overload
    def __getitem__(self, position: int) -> Candidate: ...
    @overload
    def __getitem__(self, position: slice) -> Sequence[Candidate]: ...
    def __getitem__(self, position: int | slice) -> Candidate | Sequence[Candidate]:
        return self.candidates[position]

    def __len__(self) -> int:
        return len(self.candidates)

    @property
    def best(self) -> Any:
        """The first candidate, as a kernel."""
        if self[0].reason is not None:
            raise KernelValueError(f"No candidate can be chosen.\n{self}", "Offer other values.")
        return self[0].kernel

    @property
    def to_paste(self) -> str:
        """The lines that make the kernel its best candidate, each with the place that it takes."""
        lines = self[0].lines if self[0].reason is None else {}
        return "\n".join(f"{text}  # {place(where)}" for where, text in lines.items())

    def with_kernels(self, change: Callable[[Any], Any]) -> Tuning:
        changed = (replace(each, kernel=change(each.kernel)) for each in self)
        return replace(self, candidates=tuple(changed))

    def __repr__(self) -> str:
        return "\n".join(self._text())

    def _repr_html_(self) -> str:
        return str(tag("pre", (line + "\n" for line in self._text())))

    def _text(self) -> Iterator[str]:
        yield f"{self.name}, {self.measure}"
        for each in self[:MAX_PRINTED_CANDIDATES]:
            if each.reason is None and each.microseconds is not None:
                bound = f" ({each.estimate.bound})" if each.estimate else ""
                yield f"{duration(each.microseconds):>10}  {each.label}{bound}"
            else:
                time = f"({duration(each.microseconds)})" if each.microseconds else "-"
                yield f"{time:>10}  {each.label}: {each.reason}"
        if more := self[MAX_PRINTED_CANDIDATES:]:
            yield f"and {len(more)} more"
