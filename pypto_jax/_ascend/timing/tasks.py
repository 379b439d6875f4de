"""Price a PyPTO kernel: the tiles of its groups are tasks, which any free core may take.

A task waits only for its inputs, so the iterations of a loop run side by side unless one needs
what another wrote.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...tracing.analysis.independence import Obstacle, footprints
from ...tracing.analysis.sampling import SampledLoop, Trace, Visit, sample
from ...tracing.ir.errors import Location
from ...tracing.ir.program import Buffer, For, Level, Program, Statement
from ...tracing.ir.scalars import Value
from .. import rates as figures
from ..rates import Rates
from . import jobs, pipes
from .graph import OpGraph, Port, TiledOp
from .groups import (
    Cut,
    FusedGroup,
    TileWork,
    Tiling,
    cube_tile,
    fused,
    task_shape,
    tile_of,
    vector_tile,
)
from .jobs import Pricer, Pricing
from .pipes import Core, Passes, PipeJob, Tally
from .reuse import AccessStream, CacheModel, Locality, NestLevel, stepped

UNITS = (pipes.CUBE, pipes.VECTOR)
_Visits = tuple[Visit, ...]


class _Demand(NamedTuple):
    """What a part of a kernel asks of each kind of core, and how long it takes on its own."""

    work: np.ndarray
    tiles: np.ndarray
    alone: float = 0.0
    lead: float = 0.0  # How long its busiest kind of core waits for the other, at the two ends.

    def spread(self, cores: np.ndarray) -> float:
        """The time that the work takes in whole waves of tasks."""
        return float(np.max(np.ceil(self.tiles / cores) * self.work / np.maximum(self.tiles, 1)))


_NOTHING = _Demand(np.zeros(2), np.zeros(2))


class _PricedGroup(NamedTuple):
    group: FusedGroup
    tile: TileWork
    tiles: int
    tasks: int  # The compiler merges a group's tiles into one task for each core.
    first: float  # The time of a core's first tile.
    period: float  # That of each later one.
    dispatch: float  # What each task costs, whatever it does.

    @property
    def work(self) -> float:
        return self.tiles * self.period + self.tasks * self.dispatch


class PyptoModel:
    def __init__(self, program: Program, data: Mapping[Buffer, np.ndarray]) -> None:
        self.graph = graph = OpGraph(program)
        self.sample = sample(program, {s: op.probe for s, op in graph.ops.items()}, data)
        self._run_of: dict[Statement, int] = {
            op.store: k for k, run in enumerate(graph.runs) for op in run
        }
        self.parts = {trace: list(self._parts(trace)) for trace in self.sample.times}
        self.run_times: dict[_Visits, float] = collections.defaultdict(float)
        for trace, parts in self.parts.items():
            for part in parts:
                if not isinstance(part, SampledLoop):
                    self.run_times[part] += self.sample.times[trace]
        self.times: dict[TiledOp, float] = collections.defaultdict(float)
        sums: dict[TiledOp, np.ndarray] = {}
        for visits, times in self.run_times.items():
            for visit in visits:
                op = graph.ops[visit.statement]
                self.times[op] += times
                sums[op] = sums.get(op, 0) + np.array(visit.lengths, float) * times
        self.extents = {
            op: (total / self.times[op]).round(6).tolist() for op, total in sums.items()
        }
        self.carried = {loop: self._carried(loop) for loop in self.sample.trips}
        self.tile_indices = {op: [Value((), np.int32) for _ in op.domain] for op in self.extents}

    @property
    def effort(self) -> int:
        """In proportion to the time that `price` takes."""
        return sum(len(visits) + 8 for visits in self.run_times) + len(self.parts) // 4

    def _parts(self, trace: Trace) -> Iterator[_Visits | SampledLoop]:
        def run(item: Visit | SampledLoop) -> int | None:
            return self._run_of[item.statement] if isinstance(item, Visit) else None

        for _, group in itertools.groupby(trace.items, run):
            items = list(group)
            yield from (item for item in items if isinstance(item, SampledLoop))
            if visits := tuple(v for v in items if isinstance(v, Visit) and min(v.lengths) > 0):
                yield visits

    def _carried(self, loop: For) -> set[Buffer]:
        """The tensors through which each iteration waits for the one before."""
        if loop.kind == "parallel":
            return set()
        return {
            buffer
            for buffer in self.sample.carried[loop]
            if buffer.scope.level is not Level.SCALAR
            and buffer in self.graph.readers
            and isinstance(footprints(loop, frozenset([buffer])), Obstacle)
        }

    def price(
        self, rates: Rates, fixed_flaws: frozenset[str] = frozenset(), tiling: Tiling | None = None
    ) -> Pricing:
        """With `tiling`, some lines have other tile shapes than they were recorded with."""
        return _Scheduler(self, rates, fixed_flaws, tiling or {}).pricing()

    def loops_around(self, where: Location) -> tuple[For, ...]:
        return next((op.loops for op in self.extents if op.where == where), ())

    def how_to_spread(self, busiest: Location, now: Pricing) -> tuple[Location, str]:
        """The line that keeps cores idle, and what to do about it."""
        for loop in self.loops_around(busiest):
            if self.carried[loop] and self.sample.trips[loop] > 1:
                return loop.site.where, (
                    "Each iteration of this loop waits for the one before, and cores stand idle. "
                    "Give them independent work: more iterations of an outer loop, or parts of "
                    "this one that are combined afterwards."
                )
        return busiest, "Cores stand idle. Cut this work into more tiles, or more iterations."

    def read_once(self) -> dict[Buffer, TiledOp]:
        """The cached arguments that are read once and never written, and an op that reads each."""
        written = {port.layout.buffer for op in self.extents for port in op.outputs}
        found = {}
        for buffer, readers in self.graph.readers.items():
            if buffer in written or buffer.name in self.graph.uncached:
                continue
            live = [(op, port) for op, port in readers if op in self.extents]
            boxes = {
                (op.loops, port.layout[:3]): self.times[op] * math.prod(port.layout.shape)
                for op, port in live
            }
            is_stretched = any(op.is_cube or None in (port.axes or ()) for op, port in live)
            if live and not is_stretched and sum(boxes.values()) < 1.5 * buffer.size:
                found[buffer] = live[0][0]
        return found


class _Scheduler:
    """One pricing of a model."""

    def __init__(
        self, model: PyptoModel, rates: Rates, fixed_flaws: frozenset[str], tiling: Tiling
    ) -> None:
        self._model, self._rates, self._mended, self._tiling = model, rates, fixed_flaws, tiling
        self._cores = np.array([rates.cores(unit) for unit in UNITS])
        self._issue = Pricer(rates, fixed_flaws=fixed_flaws).issue
        self._dispatch = rates.task * Pricer(rates, fixed_flaws=fixed_flaws).fixed
        self._task_shapes = {op: task_shape(op, tiling) for op in model.graph.ops.values()}
        self._uncached = model.graph.uncached
        if jobs.CACHED_ONCE in fixed_flaws:
            self._uncached = self._uncached | {buffer.name for buffer in model.read_once()}
        self._group_of: dict[TiledOp, FusedGroup] = {}
        self._active: dict[FusedGroup, int] = {}
        streams: dict[Port, AccessStream] = {}
        for run in model.graph.runs:
            groups = fused(model.graph, run, self._task_shapes)
            self._group_of |= {op: group for group in groups for op in group.ops}
            streams.update(self._streams(groups))
        found = CacheModel(list(streams.values())).localities()
        self._places: dict[Port, Locality] = {
            port: found[stream] for port, stream in streams.items()
        }
        self._priced: dict[tuple[FusedGroup, _Visits], _PricedGroup] = {}
        self._alike: dict[object, tuple[float, float]] = {}
        self._runs = {visits: self._run(visits) for visits in model.run_times}
        self._demands: dict[Trace, _Demand] = {}

    def _streams(self, groups: list[FusedGroup]) -> Iterator[tuple[Port, AccessStream]]:
        model = self._model
        cuts = {
            op: Cut.of(model.extents[op], self._task_shapes[op])
            for group in groups
            for op in group.ops
            if op in model.extents
        }
        tiles = {g: max((cuts[op].tiles for op in g.ops if op in cuts), default=0) for g in groups}
        beside: dict[tuple[int, str], int] = collections.Counter()
        for group in groups:
            beside[group.rank, group.unit] += tiles[group]
        for group in filter(tiles.get, groups):
            loops = [(loop, max(round(model.sample.trips[loop]), 1)) for loop in group.ops[0].loops]
            free = math.prod(count for loop, count in loops if not model.carried[loop])
            width = free * beside[group.rank, group.unit]
            self._active[group] = min(width, self._rates.cores(group.unit))
            for ports, is_store in ((group.loads, False), (group.stores, True)):
                for op, port in ports:
                    if op in cuts:
                        siblings = beside[group.rank, group.unit] / tiles[group]
                        yield port, self._stream(op, port, cuts[op], loops, siblings, is_store)

    def _stream(
        self,
        op: TiledOp,
        port: Port,
        own: Cut,
        loops: list[tuple[For, int]],
        siblings: float,
        is_store: bool,
    ) -> AccessStream:
        model, layout, indices = self._model, port.layout, self._model.tile_indices[op]
        # Tasks are handed out in order, so those that run together are neighbours.
        left, nest = float(self._active[self._group_of[op]]), list[NestLevel]()
        for index, count in reversed(list(zip(indices, own.counts, strict=True))):
            nest.insert(0, NestLevel(index, count, max(min(count, round(left)), 1)))
            left /= nest[0].together
        left /= siblings
        for loop, count in reversed(loops):
            together = 1 if model.carried[loop] else max(min(count, round(left)), 1)
            nest.insert(0, NestLevel(loop.index, count, together))
            left /= together
        address = model.sample.addresses[layout.offset]
        irregular = set(
            address.irregular if port.axes is not None else [*address.irregular, *indices]
        )
        for axis, stride in zip(port.axes or (), layout.strides, strict=False):
            if axis is not None and own.counts[axis] > 1:
                address = stepped(address, indices[axis], stride * self._task_shapes[op][axis])
        if address.is_scattered or layout.is_scattered:
            irregular |= {loop.index for loop, _ in loops}
        temporaries = 0
        if layout.buffer not in model.graph.lasting:
            born = {loop.index for loop in model.graph.born_in.get(layout.buffer, ())}
            temporaries = math.prod(level.together for level in nest if level.index in born)
            irregular |= born
        full, mean = own.box(port)
        return AccessStream(
            layout.buffer,
            address._replace(irregular=frozenset(irregular)),
            tuple(nest),
            math.prod(mean) * layout.itemsize,
            jobs.reach_of(full, layout.strides, layout.itemsize),
            model.times[op] * own.tiles,
            is_store,
            layout.buffer.name not in self._uncached,
            temporaries,
        )

    def _run(self, visits: _Visits) -> list[_PricedGroup]:
        by_group: dict[FusedGroup, list[Visit]] = collections.defaultdict(list)
        for visit in visits:
            by_group[self._group_of[self._model.graph.ops[visit.statement]]].append(visit)
        keys = [(group, tuple(own)) for group, own in by_group.items()]
        for key in keys:
            if key not in self._priced:
                self._priced[key] = self._price(*key)
        return [self._priced[key] for key in keys]

    def _price(self, group: FusedGroup, visits: _Visits) -> _PricedGroup:
        ops = [self._model.graph.ops[visit.statement] for visit in visits]
        cuts = {
            op: Cut.of(v.lengths, self._task_shapes[op]) for op, v in zip(ops, visits, strict=True)
        }
        pricer = Pricer(self._rates, self._active[group], self._mended)
        largest = max(cuts.values(), key=lambda each: (each.tiles, math.prod(each.sizes)))
        if group.unit == pipes.CUBE:
            tile = cube_tile(group, largest, tile_of(ops[0], self._tiling), pricer, self._places)
        else:
            tile = vector_tile(group, cuts, pricer, self._places)
        # A Python loop records many groups that differ only in their addresses.
        if tile.work not in self._alike:
            core = Core(self._issue)
            ends = [core.run(tile.work).end for _ in range(3 if group.unit == pipes.CUBE else 5)]
            self._alike[tile.work] = ends[0], (ends[-1] - ends[-3]) / 2
        first, period = self._alike[tile.work]
        if largest.tiles <= self._rates.cores(group.unit):  # The fullest tile is what counts.
            first *= math.prod(largest.sizes) / math.prod(largest.means)
        tasks = min(largest.tiles, self._rates.cores(group.unit))
        return _PricedGroup(
            group, tile, largest.tiles, tasks, first + self._dispatch, period, self._dispatch
        )

    def _of_groups(self, groups: Sequence[_PricedGroup]) -> _Demand:
        """Groups of later rank start as soon as their first inputs are there."""
        work, tiles, firsts = np.zeros(2), np.zeros(2), 0.0
        waves, longest = [0.0, 0.0], 0.0
        by_rank = sorted(groups, key=lambda each: each.group.rank)
        for _, alike in itertools.groupby(by_rank, lambda each: each.group.rank):
            rank = list(alike)
            first = max(each.first for each in rank)
            firsts, longest = firsts + first, max(longest, first)
            for k, unit in enumerate(UNITS):
                own = [each for each in rank if each.group.unit == unit]
                if count := sum(each.tiles for each in own):
                    total = sum(each.tiles * each.period for each in own)
                    waves[k] += (math.ceil(count / self._cores[k]) - 1) * total / count
                    work[k] += sum(each.work for each in own)
                    tiles[k] += count
        return _Demand(work, tiles, firsts + max(waves), firsts - longest)

    def _of_trace(self, trace: Trace) -> _Demand:
        if trace not in self._demands:
            parts = [
                self._of_loop(part)
                if isinstance(part, SampledLoop)
                else self._of_groups(self._runs[part])
                for part in self._model.parts[trace]
            ]
            work, tiles, alone, lead = zip(_NOTHING, *parts, strict=True)
            self._demands[trace] = _Demand(np.sum(work, 0), np.sum(tiles, 0), sum(alone), max(lead))
        return self._demands[trace]

    def _of_loop(self, sampled: SampledLoop) -> _Demand:
        passes = [(self._of_trace(trace), times) for trace, times in sampled.passes]
        work = sum((demand.work * times for demand, times in passes), np.zeros(2))
        tiles = sum((demand.tiles * times for demand, times in passes), np.zeros(2))
        total = _Demand(work, tiles, lead=max(demand.lead for demand, _ in passes))
        alone = max(demand.alone for demand, _ in passes)
        if carried := self._model.carried[sampled.loop]:
            waits = [(self._recurrence(trace, carried), times) for trace, times in sampled.passes]
            alone += sum(wait * times for wait, times in waits) - max(wait for wait, _ in waits)
        return total._replace(alone=max(alone, total.spread(self._cores) + total.lead))

    def _recurrence(self, trace: Trace, carried: set[Buffer]) -> float:
        """How long after one iteration the next can end."""
        parts = self._model.parts[trace]
        if len(parts) != 1 or isinstance(parts[0], SampledLoop):
            return self._of_trace(trace).alone
        groups, longest = self._runs[parts[0]], 0.0
        for buffer in carried:
            ranks = [
                each.group.rank
                for each in groups
                for _, port in (*each.group.loads, *each.group.stores)
                if port.layout.buffer is buffer
            ]
            if ranks:
                cycle = [each for each in groups if min(ranks) <= each.group.rank <= max(ranks)]
                longest = max(longest, self._of_groups(cycle).alone)
        return longest

    def pricing(self) -> Pricing:
        total, tally = self._of_trace(self._model.sample.root), Tally()
        times: dict[int, float] = collections.defaultdict(float)
        for visits, groups in self._runs.items():
            for each in groups:
                times[id(each)] += self._model.run_times[visits]
        peaks: dict[str, int] = {}
        cores: dict[str, int] = {}
        for each in self._priced.values():
            unit, count = each.group.unit, times[id(each)]
            dispatch = PipeJob(pipes.SCALAR, each.group.ops[0].where, each.dispatch)
            tally.add(each.tile.work, unit, count * each.tiles, self._issue)
            tally.add((dispatch,), unit, count * each.tasks)
            cores[unit] = max(cores.get(unit, 0), self._active[each.group])
            for name, peak in each.tile.peaks.items():
                peaks[name] = max(peaks.get(name, 0), peak)
        showcase: pipes.Work = ()
        if self._priced:
            most = max(
                self._priced.values(),
                key=lambda each: times[id(each)] * each.work / self._rates.cores(each.group.unit),
            )
            turns = times[id(most)] * most.tiles / self._active[most.group]
            showcase = (Passes(min(math.ceil(turns), 8), most.tile.work),)
        share = max((count / self._rates.cores(unit) for unit, count in cores.items()), default=0)
        launch = self._rates.launch(share) + figures.FIRST_TASK
        occupied = float(np.max(total.work / self._cores)) / total.alone if total.alone else 0.0
        return Pricing(
            total.alone, launch, tally, cores, occupied, peaks, showcase, self._rates, {}
        )
