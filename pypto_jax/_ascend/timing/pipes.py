"""A timing simulation of one core: pipes that each work in order, and wait for one another's data.

With a load of 3 µs and an add of 2 µs on one buffer, a pass takes 5 µs. With two copies of the
buffer, the next load runs beside the add, and a pass takes 3 µs.
"""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...tracing.ir.errors import Location

SCALAR, VECTOR, CUBE = "scalar", "vector", "cube"
LOAD_UB, LOAD_L1, MTE1, STORE, FIXPIPE = "MTE2 to UB", "MTE2 to L1", "MTE1", "MTE3", "fixpipe"
PIPES = (SCALAR, LOAD_L1, MTE1, CUBE, FIXPIPE, LOAD_UB, VECTOR, STORE)

# Past this many jobs, a loop's period is taken from a single pass.
MAX_JOBS = 12_000
MAX_TIMELINE_JOBS, MAX_TIMELINE_BARS = 3000, 160
_MAX_MARKS = 16


class Area(NamedTuple):
    """A range of an on-chip buffer."""

    buffer: Hashable
    start: float = 0
    stop: float = math.inf


class Transfer(NamedTuple):
    """What a copy asks of GM, in bytes. Whole lines count, where rows are misaligned."""

    from_hbm: float = 0.0
    from_l2: float = 0.0
    to_l2: float = 0.0
    to_hbm: float = 0.0


class PipeJob(NamedTuple):
    """It holds its pipe for `busy`, and its result is ready `latency` after that."""

    pipe: str
    where: Location
    busy: float
    nbytes: float = 0.0
    reads: tuple[Area, ...] = ()
    writes: tuple[Area, ...] = ()
    latency: float = 0.0
    transfer: Transfer | None = None
    flaws: tuple[str, ...] = ()  # What makes it slower than it need be.


class Swap(NamedTuple):
    """Go on to the next of a buffer's copies."""

    buffer: Hashable
    copies: int


class Passes(NamedTuple):
    times: float
    body: Work
    settles: bool = True  # Whether it is worth several passes to see its period.


class OnCores(NamedTuple):
    """Blocks of work, each some number of times, for `cores` cores to share."""

    blocks: tuple[tuple[Work, int], ...]
    cores: int


Work = tuple["PipeJob | Swap | Passes | OnCores", ...]


class Busy(NamedTuple):
    """A bar of the timeline, in microseconds from the core's start."""

    pipe: str
    start: float
    stop: float
    where: Location


class Core:
    """Runs Work. A long loop runs until it has settled, and time then skips ahead."""

    def __init__(self, issue: float) -> None:
        self._issue = issue  # What the scalar unit spends to start a job on another pipe.
        self._free = dict.fromkeys(PIPES, 0.0)
        self._done = dict.fromkeys(PIPES, 0.0)
        self._copy: dict[Hashable, int] = {}
        # For each copy of a buffer: (start, stop, pipe, is_write) -> (time, number of the job).
        self._marks: dict[Hashable, dict[tuple[float, float, str, bool], tuple[float, int]]] = {}
        self._jobs, self._depth = 0, 2

    @property
    def end(self) -> float:
        return max(self._done.values())

    def run(self, work: Work) -> Core:
        for item in work:
            if isinstance(item, PipeJob):
                self._job(item)
            elif isinstance(item, Swap):
                self._copy[item.buffer] = (self._copy.get(item.buffer, 0) + 1) % item.copies
                self._depth = max(self._depth, item.copies)
            elif isinstance(item, Passes):
                self._passes(item)
            else:
                self._cores(item)
        return self

    def _job(self, job: PipeJob) -> float:
        """Returns when it starts."""
        pipe, free = job.pipe, self._free
        if pipe != SCALAR:
            free[SCALAR] += self._issue
        start, touched = max(free[pipe], free[SCALAR]), []
        for areas, is_write in ((job.reads, False), (job.writes, True)):
            for buffer, lo, hi in areas:
                marks = self._marks.setdefault((buffer, self._copy.get(buffer, 0)), {})
                touched.append((marks, (lo, hi, pipe, is_write)))
                for (first, last, other, wrote), (time, _) in marks.items():
                    if time > start and other != pipe and (wrote or is_write):
                        start = time if first < hi and lo < last else start
        free[pipe] = start + job.busy
        self._done[pipe] = done = free[pipe] + job.latency
        self._jobs += 1
        for marks, key in touched:
            marks.pop(key, None)
            marks[key] = done, self._jobs
            if len(marks) > _MAX_MARKS:
                del marks[next(iter(marks))]
        return start

    def _passes(self, passes: Passes) -> None:
        left, first_job, measured = passes.times, self._jobs, 1
        if passes.settles and self._jobs < MAX_JOBS and left >= 3:
            self.run(passes.body)
            warming = min(self._depth, int(left) // 2)
            for _ in range(warming - 1):
                self.run(passes.body)
            left -= warming
            measured = min(self._depth, int(left))
        before = dict(self._free)
        began = self.end
        for _ in range(measured):
            self.run(passes.body)
        if left > measured:
            # A first pass may have waited for what came before the loop, which the next will not.
            most = math.inf if measured > 1 else max(self.end - began, _longest_pipe(passes.body))
            periods = {p: min((self._free[p] - before[p]) / measured, most) for p in PIPES}
            self._skip(
                {pipe: time * (left - measured) for pipe, time in periods.items()}, first_job
            )

    def _skip(self, by: dict[str, float], first_job: int) -> None:
        for pipe, time in by.items():
            self._free[pipe] += time
            self._done[pipe] += time
        for marks in self._marks.values():
            for key, (time, number) in marks.items():
                if number > first_job:
                    marks[key] = time + by[key[2]], number

    def _cores(self, shared: OnCores) -> None:
        times: dict[int, float] = {}
        for work, _ in shared.blocks:
            if id(work) not in times:
                core = Core(self._issue)
                core._jobs = self._jobs
                times[id(work)], self._jobs = core.run(work).end, core._jobs
        end = self.end + makespan([(times[id(w)], n) for w, n in shared.blocks], shared.cores)
        self._free, self._done = dict.fromkeys(PIPES, end), dict.fromkeys(PIPES, end)


def _longest_pipe(work: Work) -> float:
    totals: dict[str, float] = collections.defaultdict(float)
    for job in work:
        if isinstance(job, PipeJob):
            totals[job.pipe] += job.busy
    return max(totals.values(), default=0.0)


def makespan(blocks: Sequence[tuple[float, int]], cores: int) -> float:
    """How long cores take over blocks, each a time and a count, that are handed out in order."""
    count, longest = sum(n for _, n in blocks), max(time for time, _ in blocks)
    if count > 16 * cores:
        total = sum(time * n for time, n in blocks)
        return max(longest, total / count * math.ceil(count / cores))
    ends = [0.0] * cores
    for time, n in blocks:
        for _ in range(n):
            heapq.heapreplace(ends, ends[0] + time)
    return max(ends)


class _Watched(Core):
    """Skips nothing, and stops when it has enough to draw."""

    def __init__(self, issue: float) -> None:
        super().__init__(issue)
        self.bars: list[Busy] = []
        self._latest: dict[str, int] = {}

    @property
    def _is_full(self) -> bool:
        return self._jobs >= MAX_TIMELINE_JOBS or len(self.bars) >= MAX_TIMELINE_BARS

    def _job(self, job: PipeJob) -> float:
        if self._is_full:
            return 0.0
        start = super()._job(job)
        bar, k = Busy(job.pipe, start, start + job.busy, job.where), self._latest.get(job.pipe)
        # A run of jobs with nothing in between on any other pipe is one bar.
        if k == len(self.bars) - 1 and start - self.bars[-1].stop <= self._issue:
            self.bars[-1] = self.bars[-1]._replace(stop=bar.stop)
        else:
            self._latest[job.pipe] = len(self.bars)
            self.bars.append(bar)
        return start

    def _passes(self, passes: Passes) -> None:
        for _ in range(math.ceil(passes.times)):
            before = self._jobs
            if self.run(passes.body)._jobs == before:
                break

    def _cores(self, shared: OnCores) -> None:
        works = {id(work): work for work, _ in shared.blocks}.values()
        self.run(max(works, key=lambda work: Tally().add(work, VECTOR).busy))


def timeline(work: Work, issue: float) -> tuple[Busy, ...]:
    """The start of the work, on the busiest core."""
    core = _Watched(issue)
    core.run(work)
    return tuple(core.bars)


def _totals() -> dict[tuple[Location, str, str], float]:
    return collections.defaultdict(float)


@dataclass
class Tally:
    """Totals over all the cores. The keys are a line, a pipe and the kind of core."""

    times: dict[tuple[Location, str, str], float] = field(default_factory=_totals)
    nbytes: dict[tuple[Location, str, str], float] = field(default_factory=_totals)
    transfer: Transfer = Transfer()
    # For each flaw, the time of the jobs that have it on each line.
    flaws: dict[str, dict[Location, float]] = field(default_factory=dict)

    @property
    def busy(self) -> float:
        return sum(self.times.values())

    def add(self, work: Work, unit: str, times: float = 1.0, issue: float = 0.0) -> Tally:
        for item in work:
            if isinstance(item, PipeJob):
                self._job(item, unit, times, issue)
            elif isinstance(item, Passes):
                self.add(item.body, unit, times * item.times, issue)
            elif isinstance(item, OnCores):
                for block, count in item.blocks:
                    self.add(block, unit, times * count, issue)
        return self

    def _job(self, job: PipeJob, unit: str, times: float, issue: float) -> None:
        self.times[job.where, job.pipe, unit] += job.busy * times
        self.nbytes[job.where, job.pipe, unit] += job.nbytes * times
        if issue and job.pipe != SCALAR:
            self.times[job.where, SCALAR, unit] += issue * times
        if job.transfer is not None:
            pairs = zip(self.transfer, job.transfer, strict=True)
            self.transfer = Transfer(*[total + more * times for total, more in pairs])
        for flaw in job.flaws:
            lines = self.flaws.setdefault(flaw, {})
            lines[job.where] = lines.get(job.where, 0.0) + job.busy * times
