"""Price a TIK kernel, whose author has placed every copy and every instruction."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...tracing.analysis.origins import Origins
from ...tracing.analysis.sampling import Probe, SampledLoop, Trace, Visit, sample
from ...tracing.analysis.traffic import multiply_adds
from ...tracing.ir import program as ir
from ...tracing.ir import scalars
from ...tracing.ir.errors import Location
from ...tracing.ir.scalars import Index
from .. import rates as figures
from ..chips import BLOCK_BYTES, GM, L0A, L0B, L1, L1OUT, REPEAT_BYTES, UB
from ..occupancy import Occupancy
from ..rates import Rates
from . import jobs, pipes
from .jobs import Pricer, Pricing, Rows
from .pipes import Area, Core, OnCores, Passes, PipeJob, Swap, Tally, Work
from .reuse import AccessStream, CacheModel, Locality, NestLevel

_MEMORIES = {memory.scope: memory for memory in (GM, UB, L1, L1OUT, L0A, L0B)}
# The block that `matmul` and `conv2d` are taken to feed the cube: m, k in bytes, and n.
_BLOCK = 128, 128, 256
_BLOCKS_IN_A_REPEAT = REPEAT_BYTES // BLOCK_BYTES
# With more kinds of pass than this, a loop's period is taken from one pass of each.
_MAX_SETTLED = 6


class _Issued(NamedTuple):
    """An instruction, or a scalar access. Its target, if it has one, is its first window."""

    name: str
    windows: tuple[ir.Window, ...]
    has_target: bool
    loops: tuple[ir.For, ...]
    multiply_adds: int = 0
    is_second_result: bool = False

    @property
    def is_scalar(self) -> bool:
        return not any(window.shape for window in self.windows)

    @property
    def in_gm(self) -> int | None:
        return next((k for k, w in enumerate(self.windows) if w.buffer.scope == GM.scope), None)

    def piece(self, where: Location) -> Index:
        """Above 0 if the Program runs an instruction in pieces, and this is not the first."""
        own = [loop for loop in self.loops if _is_piece(loop) and loop.site.where == where]
        return sum(scalars.minimum(scalars.symbol(loop.index), 1) for loop in own)


class _Lanes(NamedTuple):
    """A window on one visit. Strides and `start` are in bytes."""

    buffer: ir.Buffer
    counts: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    @property
    def itemsize(self) -> int:
        return self.buffer.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.counts) * self.itemsize

    @property
    def area(self) -> Area:
        reach = jobs.reach_of(self.counts, self.strides, self.itemsize)
        return Area(self.buffer, self.start, self.start + reach)

    @property
    def block_stride(self) -> int:
        """How many blocks apart the blocks of one repeat are."""
        has_blocks = len(self.counts) > 1 and self.counts[-1] * self.itemsize == BLOCK_BYTES
        return self.strides[-2] // BLOCK_BYTES if has_blocks and self.counts[-2] > 1 else 1

    @property
    def repeats(self) -> float:
        rows = Rows.of(self.counts, self.strides, self.itemsize)
        if rows.nbytes == BLOCK_BYTES and rows.count > 1:
            blocks = self.counts[-2] if len(self.counts) > 2 else _BLOCKS_IN_A_REPEAT
            return math.ceil(rows.count / min(blocks, _BLOCKS_IN_A_REPEAT))
        return rows.count * math.ceil(rows.nbytes / REPEAT_BYTES)


def _is_piece(loop: ir.For) -> bool:
    """Whether the loop is one instruction, which the Program runs a part at a time."""
    return loop.index.name == "repeat"


def _in_bytes(window: ir.Window) -> Index:
    return sum(window.offsets) * window.buffer.dtype.itemsize


def _issued(
    block: ir.Block, loops: tuple[ir.For, ...], origins: Origins, read: set[ir.Statement]
) -> Iterator[tuple[ir.Statement, _Issued]]:
    for statement in block:
        inside = (*loops, statement) if isinstance(statement, ir.For) else loops
        for inner in statement.blocks:
            yield from _issued(inner, inside, origins, read)
        if not isinstance(statement, ir.Load | ir.Store):
            continue
        if statement.window.buffer.scope not in _MEMORIES:
            continue
        if isinstance(statement, ir.Load):
            if not statement.window.shape:
                yield statement, _Issued("", (statement.window,), False, loops)
            continue
        origin = origins.of(statement.value)
        if any(load.window.buffer.scope.name == "saved" for load in origin.tiles):
            continue
        loads = [load for load in origin.tiles if load.window.buffer.scope in _MEMORIES]
        computes = [s for s in origin.computes if s.role is ir.Role.OP]
        name = next((s.name for s in computes if s.name != "broadcast"), "copy")
        windows = statement.window, *(load.window for load in loads)
        is_second = bool(loads) and read.issuperset(loads)
        read.update(loads)
        work = sum(map(multiply_adds, computes))
        yield statement, _Issued(name, windows, True, loops, work, is_second)


class TikModel:
    """`own_line` is where the front end recorded copies of its own, which the chip never makes."""

    def __init__(
        self,
        program: ir.Program,
        data: Mapping[ir.Buffer, np.ndarray],
        memories: Sequence[Occupancy],
        own_line: Location | None,
    ) -> None:
        self._issued = {
            statement: issued
            for statement, issued in _issued(
                program.body, (), Origins(ir.walk(program.body)), set()
            )
            if statement.site.where != own_line
        }
        self.peaks = {memory.memory.replace("L1OUT", "L0C"): memory.peak for memory in memories}
        self._declared = dict(_declarations(program.body, False))
        places = {
            (allocation.name, allocation.copies): sum(
                other.nbytes for other in memory.allocations[:k] if other.last >= allocation.first
            )
            for memory in memories
            for k, allocation in enumerate(memory.allocations)
        }
        self._places = {s.buffer: places.get((s.buffer.name, s.copies), 0) for s in self._declared}
        self._single = self._single_buffers()
        probes = {s: self._probe(s, issued) for s, issued in self._issued.items()}
        probes |= dict.fromkeys(self._declared, Probe())
        self.sample = sample(program, probes, data, in_pairs=True)
        self.unit = pipes.CUBE if self.peaks.keys() - {"UB"} else pipes.VECTOR
        self._visits = [pair for pair in self.sample.visits() if pair[0].statement in self._issued]
        self._has_work: dict[Trace, bool] = {}
        self.blocks = max(map(self._working_blocks, self._core_loops()), default=1)

    def _single_buffers(self) -> dict[ir.Statement, ir.Declare]:
        """The tensors that a loop's copies go through, and where each could take a second copy."""
        copies: dict[ir.Buffer, list[ir.Statement]] = collections.defaultdict(list)
        for statement, issued in self._issued.items():
            in_loop = any(loop.kind == "serial" and not _is_piece(loop) for loop in issued.loops)
            if issued.in_gm is not None and len(issued.windows) == 2 and in_loop:
                copies[issued.windows[1 - issued.in_gm].buffer].append(statement)
        # One that is declared outside the loop changes over after it is stored, or else before
        # it is loaded.
        return {
            declare if is_in_loop else copies[declare.buffer][-1]: declare
            for declare, is_in_loop in self._declared.items()
            if declare.copies == 1 and declare.buffer in copies
        }

    @staticmethod
    def _probe(statement: ir.Statement, issued: _Issued) -> Probe:
        lengths = tuple(count for window in issued.windows for count in window.valid)
        # A scalar access is taken to wait for all of its tensor, so its place does not matter.
        on_chip = [w.buffer.scope != GM.scope and not issued.is_scalar for w in issued.windows]
        marks = [_in_bytes(w) if on else 0 for w, on in zip(issued.windows, on_chip, strict=True)]
        addresses = () if issued.in_gm is None else (_in_bytes(issued.windows[issued.in_gm]),)
        return Probe(lengths, (*marks, issued.piece(statement.site.where)), addresses)

    def _core_loops(self) -> Iterator[SampledLoop]:
        for trace in self.sample.times:
            for item in trace.items:
                if isinstance(item, SampledLoop) and item.loop.kind == "cores":
                    yield item

    def _working_blocks(self, cores: SampledLoop) -> int:
        return max(sum(count for trace, count in cores.passes if self._works(trace)), 1)

    def _works(self, trace: Trace) -> bool:
        if trace not in self._has_work:
            self._has_work[trace] = any(
                item.statement in self._issued and all(item.lengths)
                if isinstance(item, Visit)
                else any(self._works(inner) for inner, _ in item.passes)
                for item in trace.items
            )
        return self._has_work[trace]

    def loops_around(self, where: Location) -> tuple[ir.For, ...]:
        own = (
            self._issued[v.statement] for v, _ in self._visits if v.statement.site.where == where
        )
        return tuple(loop for loop in next(own).loops if loop.site.where != where)

    def how_to_spread(self, busiest: Location, now: Pricing) -> tuple[Location, str]:
        """The line that keeps cores idle, and what to do about it."""
        loops = [*(item.loop for item in self._core_loops()), *self.loops_around(busiest)]
        cores = now.rates.cores(self.unit)
        change = f"Share the work evenly among the {cores} {self.unit} cores: block_num={cores}."
        return loops[0].site.where if loops else busiest, change

    def _lanes(self, visit: Visit) -> list[_Lanes]:
        lengths, found = iter(visit.lengths), []
        for window, start in zip(self._issued[visit.statement].windows, visit.marks, strict=False):
            counts = tuple(min(max(next(lengths), 0), size) for size in window.shape)
            # A stride that is known only at run time is taken to leave aligned gaps.
            unknown = math.prod(window.shape) * figures.LINE_BYTES if window.indices else 0
            itemsize = window.buffer.dtype.itemsize
            strides = tuple(dim.stride * itemsize or unknown for dim in window.dims)
            found.append(_Lanes(window.buffer, counts, strides, start))
        return found

    def _localities(self, cores: int) -> dict[ir.Statement, Locality]:
        totals: dict[ir.Statement, list[float]] = {}
        for visit, times in self._visits:
            if (k := self._issued[visit.statement].in_gm) is not None:
                lanes, total = self._lanes(visit)[k], totals.setdefault(visit.statement, [0] * 3)
                total[0] += times * bool(lanes.nbytes)
                total[1] += times * lanes.nbytes
                total[2] = max(total[2], lanes.area.stop)
        streams = {}
        for statement, issued in self._issued.items():
            times, nbytes, reach = totals.get(statement, (0, 0, 0))
            if not nbytes or issued.in_gm is None:
                continue
            window, nest = issued.windows[issued.in_gm], []
            for loop in issued.loops:
                count = max(round(self.sample.trips[loop]), 1)
                together = min(count, cores) if loop.kind == "cores" else 1
                nest.append(NestLevel(loop.index, count, together))
            address = self.sample.addresses[_in_bytes(window)]
            if address.is_scattered:
                address = address._replace(irregular=frozenset(level.index for level in nest))
            is_store = issued.has_target and not issued.in_gm
            streams[statement] = AccessStream(
                window.buffer, address, tuple(nest), nbytes / times, reach, times, is_store
            )
        found = CacheModel(list(streams.values())).localities()
        return {statement: found[stream] for statement, stream in streams.items()}

    def price(self, rates: Rates, fixed_flaws: frozenset[str] = frozenset()) -> Pricing:
        cores = rates.cores(self.unit)
        active = min(self.blocks, cores)
        pricer, places = Pricer(rates, active, fixed_flaws), self._localities(active)
        works: dict[Trace, Work] = {}
        priced: dict[Visit, Work] = {}

        def work_of(trace: Trace) -> Work:
            if trace not in works:
                works[trace] = tuple(part for item in trace.items for part in parts_of(item))
            return works[trace]

        def parts_of(item: Visit | SampledLoop) -> Work:
            if isinstance(item, Visit):
                if item not in priced:
                    priced[item] = self._work(item, pricer, places.get(item.statement, Locality()))
                return priced[item]
            blocks = tuple((work_of(trace), times) for trace, times in item.passes)
            if item.loop.kind == "cores":
                return (OnCores(blocks, cores),)
            return tuple(Passes(n, work, len(blocks) <= _MAX_SETTLED) for work, n in blocks)

        work, issue = work_of(self.sample.root), pricer.issue
        elapsed, tally = Core(issue).run(work).end, Tally().add(work, self.unit, issue=issue)
        for statement in self._single.values():
            tally.flaws.setdefault(jobs.SINGLE_BUFFER, {})[statement.site.where] = 0.0
        peaks = dict(self.peaks)
        for statement in self._single.values() if jobs.SINGLE_BUFFER in fixed_flaws else ():
            peaks[_MEMORIES[statement.buffer.scope].label.replace("L1OUT", "L0C")] += (
                statement.buffer.nbytes
            )
        # The blocks may be fewer than the cores, or leave the last wave part empty.
        occupied = self.blocks / math.ceil(self.blocks / cores) / cores
        launch, used = rates.launch(active / cores), {self.unit: active}
        return Pricing(elapsed, launch, tally, used, occupied, peaks, work, rates, self.peaks)

    def _work(self, visit: Visit, pricer: Pricer, place: Locality) -> Work:
        statement = visit.statement
        single = self._single.get(statement) if jobs.SINGLE_BUFFER in pricer.fixed_flaws else None
        if isinstance(statement, ir.Declare):
            return (Swap(statement.buffer, 2 if single else statement.copies),)
        issued, where, lanes = self._issued[statement], statement.site.where, self._lanes(visit)
        if not all(each.nbytes for each in lanes):
            return ()
        on_chip = [
            (k < issued.has_target, Area(each.buffer) if issued.is_scalar else each.area)
            for k, each in enumerate(lanes)
            if each.buffer.scope != GM.scope
        ]
        reads = tuple(area for is_target, area in on_chip if not is_target)
        writes = tuple(area for is_target, area in on_chip if is_target)
        if issued.multiply_adds:
            return self._product(issued, where, lanes, pricer, reads, writes)
        job = self._job(issued, where, lanes, pricer, place, is_first=not visit.marks[-1])
        job, swap = job._replace(reads=reads, writes=writes), single and Swap(single.buffer, 2)
        return (job,) if not swap else (swap, job) if writes else (job, swap)

    def _job(
        self,
        issued: _Issued,
        where: Location,
        lanes: list[_Lanes],
        pricer: Pricer,
        place: Locality,
        is_first: bool,
    ) -> PipeJob:
        cycle, target = pricer.rates.cycle, lanes[0]
        goal, *origins = (_MEMORIES[each.buffer.scope] for each in lanes)
        if issued.is_scalar:
            # The scalar unit reads GM through a small cache, a block at a time.
            waits = goal is GM and not issued.has_target
            stall = figures.L2_LATENCY * target.itemsize / BLOCK_BYTES * waits
            return PipeJob(
                pipes.SCALAR, where, (figures.SCALAR_ACCESS + stall) * cycle, target.nbytes
            )
        if issued.in_gm is not None:
            far = lanes[issued.in_gm]
            pipe = pipes.LOAD_UB if goal is UB else pipes.LOAD_L1
            if goal is GM:
                pipe = pipes.FIXPIPE if L1OUT in origins else pipes.STORE
            return pricer.copy(pipe, where, Rows.of(far.counts, far.strides, far.itemsize), place)
        if L1OUT in origins:
            nbytes = max(each.nbytes for each in lanes)
            return pricer.on_chip(pipes.FIXPIPE, where, nbytes, figures.FIXPIPE_ON_CHIP)
        if goal is not UB or L1 in origins:
            pipe = pipes.STORE if goal is L1 and UB in origins else pipes.MTE1
            rate = figures.TO_L0A if goal is L0A else figures.TO_L0B
            return pricer.on_chip(pipe, where, target.nbytes, rate)
        if issued.is_second_result:
            return PipeJob(pipes.VECTOR, where, pricer.vector_start * cycle)
        widest = max(lanes, key=lambda each: each.repeats)
        cycles = jobs.instruction_cycles(issued.name, widest.repeats, widest.itemsize)
        conflict = 1.0 if jobs.BANK_CONFLICT in pricer.fixed_flaws else self._slowdown(lanes)
        slowed = max(cycles, widest.repeats * conflict)
        busy = (pricer.vector_start * is_first + slowed) * cycle
        flaws = (jobs.BANK_CONFLICT,) * (slowed > cycles)
        return PipeJob(pipes.VECTOR, where, busy, sum(each.nbytes for each in lanes), flaws=flaws)

    def _slowdown(self, lanes: list[_Lanes]) -> float:
        """The cycles of one repeat, if tensors lie in the order in which they are declared."""
        groups = figures.BANK_GROUPS
        strides = (math.gcd(each.block_stride, groups) for each in lanes if each.block_stride)
        slowdown = max(max(strides, default=1) * _BLOCKS_IN_A_REPEAT / groups, 1.0)
        target, *sources = (self._places.get(each.buffer, 0) + each.start for each in lanes)

        def share_a_group(a: int, b: int) -> bool:
            return a != b and (a - b) // BLOCK_BYTES % groups == 0

        if len(sources) > 1 and share_a_group(*sources[:2]):
            return max(slowdown, figures.SAME_GROUP_SLOWDOWN)
        slab = figures.BANK_SLAB_BYTES
        if any(share_a_group(target, at) and target // slab == at // slab for at in sources):
            return max(slowdown, figures.SAME_BANK_SLOWDOWN)
        return slowdown

    def _product(
        self,
        issued: _Issued,
        where: Location,
        lanes: list[_Lanes],
        pricer: Pricer,
        reads: tuple[Area, ...],
        writes: tuple[Area, ...],
    ) -> Work:
        operands = [
            each for each in lanes[1:] if each.itemsize <= 2 and each.buffer.scope != L1OUT.scope
        ]
        b, a = operands[0], operands[-1]  # A chain is listed from its last operand.
        itemsize, sums = a.itemsize, math.prod(lanes[0].counts)
        k = math.sqrt(math.prod(a.counts) * math.prod(b.counts) / sums)
        if issued.name == "conv2d":
            k = issued.multiply_adds / sums
        n = math.prod(b.counts) / k
        if a.buffer.scope != L1.scope:
            return (
                pricer.cube(where, sums / n, k, n, itemsize)._replace(reads=reads, writes=writes),
            )
        block = _BLOCK[0], _BLOCK[1] // itemsize, _BLOCK[2]
        sources = tuple(each.area for each in operands)
        return (pricer.product(where, (sums / n, k, n), block, itemsize, sources, writes[0]),)


def _declarations(block: ir.Block, is_in_loop: bool) -> Iterator[tuple[ir.Declare, bool]]:
    """The on-chip tensors, and whether `thread_num` on a loop could give each a second copy."""
    for statement in block:
        if isinstance(statement, ir.Declare) and statement.buffer.scope in _MEMORIES.keys() - {
            GM.scope
        }:
            yield statement, is_in_loop
        is_serial = isinstance(statement, ir.For) and statement.kind == "serial"
        for inner in statement.blocks:
            yield from _declarations(inner, is_in_loop or is_serial)
