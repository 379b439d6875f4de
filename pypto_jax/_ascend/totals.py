"""The estimates of all the calls of a program: one table, and a timeline."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..tracing.ir.errors import Location
from .estimate import Estimate, duration, place, wrapped
from .timing.advice import Advice

MAX_CHANGES = 3
# Advice takes up to a second, so only the calls that take the most time are asked for it.
MAX_ADVISED = 24


@dataclass
class Totals:
    """`calls` are in order. A kernel that has no estimate is in `missing`, with the reason."""

    chip: str
    calls: list[Estimate] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)

    def times(self) -> collections.Counter[Estimate]:
        """The microseconds of all the calls that each estimate stands for."""
        counts = collections.Counter(self.calls)
        return collections.Counter({each: n * each.microseconds for each, n in counts.items()})

    def __str__(self) -> str:
        return "\n".join(self._text())

    def _text(self) -> Iterator[str]:
        times, counts = self.times(), collections.Counter(each.name for each in self.calls)
        total, width = times.total(), max(map(len, [*counts, "Kernel"]))
        kernels: dict[str, list[Estimate]] = collections.defaultdict(list)
        for each, _ in times.most_common():
            kernels[each.name].append(each)
        spent = {name: sum(times[each] for each in own) for name, own in kernels.items()}
        yield f"Estimated on {self.chip}"
        yield f"{'Kernel':<{width}}{'calls':>8}{'time':>10}{'share':>7}  bound"
        notes = []
        for name in sorted(spent, key=spent.__getitem__, reverse=True):
            heaviest = kernels[name][0]
            cells = f"{counts[name]:>8,}{duration(spent[name]):>10}{spent[name] / total:>7.0%}"
            caveat = f"  ({heaviest.caveat})" if heaviest.caveat else ""
            yield f"{name:<{width}}{cells}  {heaviest.bound}{caveat}"
            notes += [(name, note) for each in kernels[name] for note in _notes(each)]
        yield f"{'Total':<{width}}{len(self.calls):>8,}{duration(total):>10}"
        yield from (f"{name}: {note}" for name, note in dict.fromkeys(notes))
        yield from (f"{name} has no estimate. {why}" for name, why in self.missing.items())
        for number, (name, piece, saved) in enumerate(self._changes()[:MAX_CHANGES], 1):
            yield from ["\nThe changes that would gain most:"] * (number == 1)
            gain = f"saves {duration(saved)}, or {saved / total:.0%}"
            yield f"{number}. {name}, {piece.kind}, at {place(piece.where)}: {gain}"
            yield wrapped(piece.change)

    def _changes(self) -> list[tuple[str, Advice, float]]:
        """Each is worded as for the call on which it gains most."""
        saved: dict[tuple[str, Location], dict[Estimate, tuple[float, Advice]]] = {}
        for each, time in self.times().most_common(MAX_ADVISED):
            for piece in (piece for piece in each.advice if piece.gain > 0):
                gains = saved.setdefault((each.name, piece.where), {})
                gains.setdefault(each, (time * piece.gain, piece))
        changes = [
            (name, max(gains.values())[1], sum(time for time, _ in gains.values()))
            for (name, _), gains in saved.items()
        ]
        return sorted(changes, key=lambda change: -change[2])


def _notes(estimate: Estimate) -> Iterator[str]:
    for misfit in estimate.misfits[:1]:
        yield f"does not fit, so the chip would refuse it ({place(misfit.where)})."
    for where, guess in estimate.guesses.items():
        yield f"a guess, at {place(where)}: {guess}."
    if estimate.ignored:
        yield f"the estimate ignores {', '.join(estimate.ignored)}."
