"""What `kernel.estimate` returns."""

from __future__ import annotations

import functools
import json
import math
import os
import pathlib
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from ..tracing.analysis.traffic import multiply_adds
from ..tracing.ir.errors import Location
from ..tracing.ir.program import Compute, Program, equations_in, walk
from . import rates as figures
from .fits import Misfit
from .timing import pipes
from .timing.advice import Advice, Model, advise
from .timing.jobs import PipeUse
from .timing.tasks import PyptoModel

MAX_PRINTED_LINES = 8
_COLUMNS = 64
_ALONG_AN_AXIS = ("reduce_", "argm", "cum", "sort", "top_k")
# How far off the time on the cores may be, either way. Published timings test the first kind of
# work, in large kernels, and hardly the second. The third is for lengths that had to be guessed.
_TESTED, _UNTESTED, _GUESSED = 1.3, 1.7, 3.0


class Estimate:
    """A call's time on an Ascend chip, by a model of the chip. docs/estimate.md has the fields."""

    def __init__(
        self,
        name: str,
        model: Model,
        rates: figures.Rates,
        misfits: Sequence[Misfit],
        ignored: Sequence[str] = (),
        caveat: str = "",
    ) -> None:
        self.ignored, self.caveat = tuple(ignored), caveat
        self._model, self._pricing = model, model.price(rates)
        self.name, self.chip, self.misfits = name, rates.name, tuple(misfits)
        self.microseconds: float = self._pricing.microseconds
        self.pipes: dict[str, PipeUse] = self._pricing.pipes
        self.lines: dict[Location, PipeUse] = self._pricing.lines
        self.cores: dict[str, int] = self._pricing.cores
        self.peaks: dict[str, int] = dict(self._pricing.peaks)
        for misfit in filter(lambda each: each.memory, misfits):
            self.peaks[misfit.memory] = max(self.peaks.get(misfit.memory, 0), misfit.nbytes)
        self.guesses: dict[Location, str] = model.sample.guesses

    @property
    def fits(self) -> bool:
        return not self.misfits

    @property
    def launch(self) -> float:
        """The part of `microseconds` that starting the cores takes."""
        return self._pricing.launch

    @property
    def memory(self) -> dict[str, PipeUse]:
        """The bytes that HBM and L2 each serve, and the least time that they need for it."""
        pricing, moved = self._pricing, self._pricing.tally.transfer
        return {
            "HBM": PipeUse(pricing.hbm, round(moved.from_hbm + moved.to_hbm)),
            "L2": PipeUse(pricing.l2, round(moved.from_l2 + moved.to_l2)),
        }

    @property
    def available(self) -> dict[str, int]:
        """The chip's cores of each kind in `cores`, and its bytes of each buffer in `peaks`."""
        rates = self._pricing.rates
        cores = {unit: rates.cores(unit) for unit in self.cores}
        return cores | {name: rates.chip.capacity(name) for name in self.peaks}

    @functools.cached_property
    def bound(self) -> str:
        """What limits the call: "HBM", "L2", one of `pipes`, "launch" or "idle cores"."""
        pricing = self._pricing
        working = self.microseconds - self.launch
        if self.launch >= working:
            return "launch"
        if pricing.memory >= 0.8 * working:
            return "HBM" if pricing.hbm >= pricing.l2 else "L2"
        if pricing.occupied < 0.55 and pricing.spread_out < 0.75 * self.microseconds:
            return "idle cores"
        return max(self.pipes, key=lambda pipe: self.pipes[pipe].microseconds)

    @functools.cached_property
    def range(self) -> tuple[float, float]:
        """The least and the most microseconds that would be no surprise."""
        ends, rates = [self._pricing] * 2, self._pricing.rates
        if isinstance(self._model, PyptoModel):
            ends = [self._model.price(rates._replace(task=cost)) for cost in figures.TASK_RANGE]
        working = max(self.microseconds - self.launch, 1e-9)
        loose = [self.pipes.get(pipe, PipeUse()) for pipe in (pipes.VECTOR, pipes.SCALAR)]
        share = min(max(use.microseconds for use in loose) / working, 1.0)
        spread = _GUESSED if self.guesses else _TESTED + share * (_UNTESTED - _TESTED)
        low, high = (end.microseconds - end.launch for end in ends)
        return self.launch / 3 + low / spread, max(2 * self.launch, self.launch + 5) + high * spread

    @functools.cached_property
    def timeline(self) -> tuple[pipes.Busy, ...]:
        """When each pipe of one core is busy, from the start of the call's heaviest part."""
        return pipes.timeline(self._pricing.showcase, self._pricing.issue)

    @functools.cached_property
    def advice(self) -> tuple[Advice, ...]:
        return advise(self._model, self._pricing)

    @property
    def headline(self) -> str:
        low, high = self.range
        return (
            f"{duration(self.microseconds)} on {self.chip} ({duration(low)} to {duration(high)}), "
            f"bound by {self.bound}" + (f" ({self.caveat})" if self.caveat else "")
        )

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as a JSON trace, which ui.perfetto.dev opens."""
        write_trace([self], path)

    def __repr__(self) -> str:
        return f"<Estimate of {self.name}: {self.headline}>"

    def __str__(self) -> str:
        return "\n".join(self._text())

    def _text(self) -> Iterator[str]:
        yield f"{self.name}: {self.headline}"
        for misfit in self.misfits:
            yield f"Does not fit, so the chip would refuse it. {place(misfit.where)}:"
            yield wrapped(f"{misfit.cause} {misfit.fix}")
        for where, guess in self.guesses.items():
            yield f"A guess, at {place(where)}: {guess}."
        if self.ignored:
            yield f"Ignored, though they may matter on the chip: {', '.join(self.ignored)}."
        room = self.available
        cores = (f"{count} of {room[unit]} {unit}" for unit, count in self.cores.items())
        yield f"Cores: {', '.join(cores) or 'none'}. Launch: {duration(self.launch)}."
        peaks = [f"{name} {size(peak)} of {size(room[name])}" for name, peak in self.peaks.items()]
        yield from [f"Buffers: {', '.join(peaks)}."] * bool(peaks)
        if not self.lines:
            return
        yield f"\n{'Busy, on average':<18}{'time':>10}{'bytes':>12}"
        for name, use in (self.memory | self.pipes).items():
            yield f"  {name:<16}{_cells(use)}"
        yield f"\n{'Line':<18}{'time':>10}{'bytes':>12}"
        heaviest = sorted(self.lines, key=lambda where: -self.lines[where].microseconds)
        for where in sorted(heaviest[:MAX_PRINTED_LINES]):
            yield f"  {place(where)[-16:]:<16}{_cells(self.lines[where])}  {where.text[:56]}"
        if more := heaviest[MAX_PRINTED_LINES:]:
            yield f"  and {len(more)} lighter ones, in `lines`"
        yield from self._strips()
        for number, piece in enumerate(self.advice, 1):
            yield (
                "\n" * (number == 1)
                + f"{piece.kind.capitalize()}, at {place(piece.where)}: {gain(piece)}"
            )
            yield wrapped(piece.change)

    def _strips(self) -> Iterator[str]:
        end = max((bar.stop for bar in self.timeline), default=0)
        if not end:
            return
        yield f"\nOne core, over {duration(end)}"
        for pipe in filter({bar.pipe for bar in self.timeline}.__contains__, pipes.PIPES):
            shares = [0.0] * _COLUMNS
            for bar in (bar for bar in self.timeline if bar.pipe == pipe):
                start, stop = bar.start / end * _COLUMNS, bar.stop / end * _COLUMNS
                for k in range(int(start), min(math.ceil(stop), _COLUMNS)):
                    shares[k] += min(stop, k + 1) - max(start, k)
            yield f"  {pipe:<12}|{''.join(' -#'[(s > 0.02) + (s > 0.5)] for s in shares)}|"


def caveat_for(program: Program, is_tik: bool) -> str:
    """How the kernel differs from those with published timings, if it is far from them."""
    computes = [s for s in walk(program.body) if isinstance(s, Compute)]
    names = {eqn.primitive.name for eqn in equations_in(program.body)}
    reduces = any(name.startswith(_ALONG_AN_AXIS) for name in names - {"reduce_precision"})
    if reduces and any(map(multiply_adds, computes)):
        return "far from the kernels compared: hand-fused attention ran 3 to 5 times as fast"
    if reduces:
        return "no reduction or sort was compared with a chip"
    return "no TIK kernel was compared with a chip" if is_tik else ""


def write_trace(calls: Sequence[Estimate], path: str | os.PathLike[str]) -> None:
    """In the Trace Event Format: the calls end to end, and one core's pipes in each new one."""
    tracks, drawn, clock = ["calls", *pipes.PIPES], set(), 0.0
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": k, "args": {"name": name}}
        for k, name in enumerate(tracks, 1)
    ]

    def add(track: str, name: str, start: float, length: float, **args: str) -> None:
        # In whole nanoseconds, or rounding would make neighbours overlap.
        first, last = round(start * 1000), round((start + length) * 1000)
        times = {"ts": first / 1000, "dur": (last - first) / 1000, "args": args}
        events.append({"ph": "X", "name": name, "pid": 1, "tid": tracks.index(track) + 1} | times)

    for call in calls:
        add("calls", call.name, clock, call.microseconds, bound=call.bound, caveat=call.caveat)
        for pipe, start, stop, where in () if call in drawn else call.timeline:
            if (room := call.microseconds - call.launch - start) > 0:
                at = clock + call.launch + start
                add(pipe, place(where), at, min(stop - start, room), line=where.text)
        drawn.add(call)
        clock += call.microseconds
    pathlib.Path(path).write_text(json.dumps({"traceEvents": events}), "utf-8")


def wrapped(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ")


def _cells(use: PipeUse) -> str:
    return f"{duration(use.microseconds):>10}{size(use.nbytes):>12}"


def place(where: Location) -> str:
    return f"{where.file_name}:{where.line}"


def gain(piece: Advice) -> str:
    change = f"{piece.gain:.0%} less" if piece.gain >= 0 else f"{-piece.gain:.0%} more"
    return f"{duration(piece.microseconds)}, {change}"


def _three_digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 999.5 else f"{number:.3g}"


def duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= 0.9995 * scale:
            return f"{_three_digits(microseconds / scale)} {unit}"
    return f"{_three_digits(round(microseconds, 3))} µs"


def size(nbytes: int) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 5)
    return (
        f"{_three_digits(nbytes / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"
    )
