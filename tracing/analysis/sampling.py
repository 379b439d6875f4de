"""Sampled execution, so that the cost of following a Program does not grow with trip counts.

A loop runs at both ends and at a few places between, and each pass stands for its neighbours:

    for i < 1000: copy min(64, 63990 - 64 * i)    gives about 999 passes of 64, and one of 54

Only what decides lengths, branches and addresses is evaluated. Integer arguments may take part;
an array of floats is never read.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..ir import scalars
from ..ir.effects import reads, writes
from ..ir.errors import KernelValueError, Location
from ..ir.program import Block, Buffer, Declare, For, If, Program, Statement, Store, walk
from ..ir.scalars import Index, IndexExpr, Value
from .integers import Evaluator, is_register, too_large
from .slices import Dependences, Holder

# A sample aims to run BUDGET statements. Past HARD_LIMIT, each further loop gets a single pass.
BUDGET, HARD_LIMIT = 12_000, 50_000
MIN_SAMPLES, MAX_SAMPLES = 4, 64
# A loop whose length is not known is taken at its bound, if that is no more than this.
MAX_GUESSED_TRIPS = 2**16
_GOLDEN = (math.sqrt(5) - 1) / 2


class Probe(NamedTuple):
    """What to find out at a statement. `lengths` and `marks` tell its runs apart."""

    lengths: tuple[Index, ...] = ()
    marks: tuple[Index, ...] = ()
    addresses: tuple[Index, ...] = ()


class Visit(NamedTuple):
    statement: Statement
    lengths: tuple[int, ...]
    marks: tuple[int, ...]


class SampledLoop(NamedTuple):
    """Each of `passes` is a Trace, and how many times in a row it stands."""

    loop: For
    passes: tuple[tuple[Trace, int], ...]


@dataclass(frozen=True, eq=False)
class Trace:
    """One run of a block, with branches resolved. Equal runs are one object."""

    items: tuple[Visit | SampledLoop, ...]


class SeenAddress(NamedTuple):
    """An address in terms of loop indices. It also moves, in no known way, with `irregular`."""

    regular: Index
    irregular: frozenset[Value]
    is_scattered: bool  # Data that is not known decides it.
    alignment: int  # Every value that it was seen to take is a multiple of this.


@dataclass
class Sample:
    root: Trace = Trace(())
    times: dict[Trace, float] = field(default_factory=dict)
    trips: dict[For, float] = field(default_factory=dict)  # On average.
    addresses: dict[Index, SeenAddress] = field(default_factory=dict)
    carried: dict[For, set[Buffer]] = field(default_factory=dict)
    guesses: dict[Location, str] = field(default_factory=dict)

    def visits(self) -> Iterator[tuple[Visit, float]]:
        for trace, times in self.times.items():
            yield from ((item, times) for item in trace.items if isinstance(item, Visit))


def sample(
    program: Program,
    probes: Mapping[Statement, Probe],
    data: Mapping[Buffer, np.ndarray],
    in_pairs: bool = False,
) -> Sample:
    """With `in_pairs`, a serial loop whose passes may alternate is sampled two at a time."""
    sampler = _Sampler(program, probes, data, in_pairs)
    found = sampler.found
    found.root = sampler.trace(program.body, BUDGET)
    times: dict[Trace, float] = collections.defaultdict(float, {found.root: 1.0})
    # A Trace is made after all those inside it.
    for trace in reversed(sampler.traces.values()):
        for item in trace.items if trace in times else ():
            if isinstance(item, SampledLoop):
                for inner, count in item.passes:
                    times[inner] += times[trace] * count
    found.times = dict(times)
    found.trips = {loop: sum(counts) / len(counts) for loop, counts in sampler.counts.items()}
    return found


class _LoopPlan(NamedTuple):
    varies: bool  # Whether passes may differ at all.
    matters: bool  # Whether they may differ in more than their marks.
    state: frozenset[Buffer]  # What a skipped pass would have changed.
    width: int
    has_branch: bool


class _Sampler:
    def __init__(
        self,
        program: Program,
        probes: Mapping[Statement, Probe],
        data: Mapping[Buffer, np.ndarray],
        in_pairs: bool,
    ) -> None:
        self._probes, self._in_pairs, self._numbers = probes, in_pairs, Evaluator(data)
        self._flow = flow = Dependences(program)
        self.found = Sample(carried=flow.carried)
        self.traces: dict[tuple[Visit | SampledLoop, ...], Trace] = {}
        self.counts: dict[For, list[int]] = collections.defaultdict(list)
        self._work, self._jitter = 0, 0.5
        statements = list(walk(program.body))
        loops = [s for s in statements if isinstance(s, For)]
        self._opaque = opaque = flow.forward_slice(too_large(program))
        self._absent = [b for b in program.parameters if b not in data and b not in opaque]

        deciding = {s: s.count if isinstance(s, For) else s.condition for s in _heads(statements)}
        lengths = [n for probe in probes.values() for n in probe.lengths]
        marks = [n for probe in probes.values() for n in probe.marks]
        addresses = [n for probe in probes.values() for n in probe.addresses]
        flags = [loop.until for loop in loops if loop.until is not None]
        ending = [scalars.symbol(value) for s in statements for value in _stored_in(s, flags)]
        self._sizing = flow.backward_slice([*deciding.values(), *lengths, *ending], opaque) | {
            *flags
        }
        self._varying = self._sizing | flow.backward_slice(marks, opaque)
        placing = flow.backward_slice([*addresses, *marks], opaque)
        self._needed = (self._varying | placing) - opaque
        self._ask_for_data(deciding, placing)
        self._indices = {loop.index for loop in loops}
        self._alternating = _under_remainders([*deciding.values(), *marks], flow)
        self._readers = collections.Counter(b for s in statements for b in _loaded(s))
        self._blocks: dict[int, list[Statement]] = {}
        self._sizes: dict[For, tuple[int, int]] = {}
        self._plans = {loop: self._plan(loop) for loop in loops}

    def _ask_for_data(self, deciding: Mapping[For | If, Index], placing: set[Holder]) -> None:
        """Zeros can stand in for a table of places, but not for lengths."""
        if not self._sizing.intersection(self._absent):
            return
        uses: list[tuple[Statement, tuple[Index, ...], set[Holder]]]
        uses = [(statement, (index,), set()) for statement, index in deciding.items()]
        uses += [(statement, probe.lengths, placing) for statement, probe in self._probes.items()]
        for statement, indices, excused in uses:
            behind = self._flow.backward_slice(indices, self._opaque) - excused
            if names := [f"`{buffer.name}`" for buffer in self._absent if buffer in behind]:
                raise KernelValueError(
                    f"How much work this line does depends on the values in {' and '.join(names)}.",
                    f"Pass real values for {' and '.join(names)}, outside jax.jit. Other arguments "
                    "may stay ShapeDtypeStructs.",
                    statement.site.where,
                )

    def _plan(self, loop: For) -> _LoopPlan:
        inside = list(walk(loop.body))
        own = {s.buffer for s in inside if isinstance(s, Declare)}
        read_here = collections.Counter(buffer for s in inside for buffer in _loaded(s))
        outliving = {b for b in writes(loop.body) if self._readers[b] > read_here[b]} - own
        state = frozenset((self._flow.carried[loop] | outliving) & self._varying)
        matters = loop.index in self._sizing or loop.until is not None or bool(state)
        alternates = loop.index in self._alternating or bool(state & self._flow.carried[loop])
        width = 2 if self._in_pairs and alternates and loop.kind == "serial" else 1
        has_branch = any(isinstance(statement, If) for statement in inside)
        return _LoopPlan(matters or loop.index in self._varying, matters, state, width, has_branch)

    def _kept(self, block: Block) -> list[Statement]:
        if id(block) not in self._blocks:
            self._blocks[id(block)] = [
                s for s in block if s.blocks or s in self._probes or self._is_needed(s)
            ]
        return self._blocks[id(block)]

    def _is_needed(self, statement: Statement) -> bool:
        if isinstance(statement, Store):
            return statement.window.buffer in self._needed
        made = [statement.buffer] if isinstance(statement, Declare) else statement.defines
        return not self._needed.isdisjoint(made)

    def _size(self, loop: For) -> tuple[int, int]:
        """The statements that a pass runs, and how deep the loops that vary nest inside it."""
        if loop not in self._sizes:
            inside = list(walk(loop.body))
            inner = [s for s in inside if isinstance(s, For)]
            depth = max((self._size(s)[1] + self._plans[s].varies for s in inner), default=0)
            size = sum(s in self._probes or self._is_needed(s) for s in inside)
            self._sizes[loop] = size + 1, depth
        return self._sizes[loop]

    def trace(self, block: Block, budget: float) -> Trace:
        return self._interned(tuple(self._items(block, budget)))

    def _interned(self, items: tuple[Visit | SampledLoop, ...]) -> Trace:
        return self.traces.setdefault(items, Trace(items))

    def _items(self, block: Block, budget: float) -> Iterator[Visit | SampledLoop]:
        kept = self._kept(block)
        self._work += len(kept) + 1
        for statement in kept:
            if isinstance(statement, For):
                if passes := self._passes(statement, budget):
                    yield SampledLoop(statement, passes)
            elif isinstance(statement, If):
                yield from self._items(self._arm(statement), budget)
            else:
                if self._is_needed(statement):
                    self._run(statement)
                if (probe := self._probes.get(statement)) is not None:
                    yield self._visit(statement, probe)

    def _run(self, statement: Statement) -> None:
        try:
            self._numbers.run(statement)
        except KeyError:
            for value in statement.defines:
                self._numbers.values.pop(value, None)

    def _most(self, index: Index, statement: Statement, guess: str) -> int:
        try:
            return self._numbers.number(index)
        except KeyError:
            least, most = self._numbers.bounds(index)
            if least < most and guess:
                self.found.guesses.setdefault(statement.site.where, guess)
            return most if guess else 0

    def _arm(self, branch: If) -> Block:
        try:
            return branch.then if self._numbers.number(branch.condition) else branch.otherwise
        except KeyError:
            least, most = self._numbers.bounds(branch.condition)
            if least == most:
                return branch.then if most else branch.otherwise
            guess = "the data decides this branch, which is taken to run its longer arm"
            self.found.guesses.setdefault(branch.site.where, guess)
            return max(branch.blocks, key=lambda arm: sum(1 for _ in walk(arm)))

    def _visit(self, statement: Statement, probe: Probe) -> Visit:
        for address in probe.addresses:
            seen = self.found.addresses.get(address) or self._first_seen(address)
            if seen.irregular or seen.is_scattered:
                seen = seen._replace(
                    alignment=math.gcd(seen.alignment, self._most(address, statement, ""))
                )
            self.found.addresses[address] = seen
        guess = "the data decides a length, which is taken at its largest"
        lengths = tuple([self._most(length, statement, guess) for length in probe.lengths])
        return Visit(statement, lengths, tuple([self._most(n, statement, "") for n in probe.marks]))

    def _first_seen(self, address: Index) -> SeenAddress:
        others = [value for value in scalars.values_in(address) if value not in self._indices]
        behind = self._flow.backward_slice(map(scalars.symbol, others))
        irregular = frozenset(index for index in self._indices if index in behind)
        is_scattered = not behind.isdisjoint(self._absent) or not behind.isdisjoint(self._opaque)
        known = {value: self._numbers.values.get(value, 0) for value in others}
        alignment = 0
        if is_scattered and isinstance(address, IndexExpr):
            alignment = math.gcd(*address.terms.values())
        return SeenAddress(scalars.substitute(address, known), irregular, is_scattered, alignment)

    def _passes(self, loop: For, budget: float) -> tuple[tuple[Trace, int], ...]:
        guess = "the data decides this loop's length, which is taken at its largest"
        count, plan = self._most(loop.count, loop, guess), self._plans[loop]
        if loop.until in self._opaque:
            self.found.guesses.setdefault(loop.site.where, guess)
        if count > MAX_GUESSED_TRIPS and self.found.guesses.get(loop.site.where) == guess:
            raise KernelValueError(
                "This loop's length is computed from data, and an estimate runs nothing on data.",
                "Pass the length as an integer argument, or give it a bound with `min`.",
                loop.site.where,
            )
        if count <= 0:
            return ()
        if not plan.varies:
            passes = [(self._pass(loop, 0, 1, budget), count)]
        else:
            passes, count = self._sampled(loop, count, budget)
        self.counts[loop].append(count)
        runs = itertools.groupby((each for each in passes if each[1]), key=lambda each: each[0])
        return tuple((trace, sum(times for _, times in run)) for trace, run in runs)

    def _pass(self, loop: For, first: int, width: int, budget: float) -> Trace:
        items: list[Visit | SampledLoop] = []
        for position in range(first, first + width):
            if not self._has_ended(loop):
                self._numbers.begin_pass(loop.index, position)
                items += self._items(loop.body, budget)
        return self._interned(tuple(items))

    def _has_ended(self, loop: For) -> bool:
        return loop.until is not None and bool(self._numbers.registers.get(loop.until))

    def _sampled(self, loop: For, count: int, budget: float) -> tuple[list[tuple[Trace, int]], int]:
        """The passes, and how many iterations ran."""
        plan, (size, depth) = self._plans[loop], self._size(loop)
        width = plan.width
        groups = count // width
        wanted = int(budget / size / width / MIN_SAMPLES**depth) if plan.matters else 0
        wanted = MAX_SAMPLES if loop.kind == "cores" and wanted >= 16 else wanted
        places = self._places(groups, min(max(wanted, MIN_SAMPLES), MAX_SAMPLES))
        budget /= max(len(places), 1) * width
        seen: dict[int, Trace] = {}
        change: dict[Buffer, int] = {}
        has_tables = not all(map(is_register, plan.state))
        is_moving, done = has_tables, 0

        def run(group: int) -> Trace:
            nonlocal change
            registers = self._numbers.registers
            before = {buffer: registers.get(buffer, 0) for buffer in plan.state}
            trace = self._pass(loop, group * width, width, budget)
            change = {b: step for b in plan.state if (step := registers.get(b, 0) - before[b])}
            return trace

        for place in places:
            # What a pass leaves for the next cannot be skipped, unless it has stopped changing.
            while done < place and (change or has_tables) and not self._has_ended(loop):
                if self._work > HARD_LIMIT:
                    self._extrapolate(loop, change, place - done)
                    break
                run(done)
                done, is_moving = done + 1, is_moving or bool(change)
            if self._has_ended(loop):
                groups, count = done, done * width
                break
            seen[place], done = run(place), place + 1
        if plan.has_branch and plan.matters and not is_moving and loop.until is None:
            kept = dict(self._numbers.registers)
            for _ in range(16):
                if (middle := _widest_change(seen)) is None or self._work > HARD_LIMIT:
                    break
                seen[middle] = run(middle)
            self._numbers.registers = kept
        order = sorted(seen)
        edges = [0, *((a + b + 1) // 2 for a, b in itertools.pairwise(order)), groups]
        passes = [(seen[place], edges[k + 1] - edges[k]) for k, place in enumerate(order)]
        if count % width:
            passes.append((self._pass(loop, count - 1, 1, budget), 1))
        return passes, count

    def _extrapolate(self, loop: For, change: Mapping[Buffer, int], passes: int) -> None:
        guess = "this loop is too long to follow, so its Scalars are taken to change steadily"
        self.found.guesses.setdefault(loop.site.where, guess)
        for buffer, step in change.items():
            self._numbers.registers[buffer] += step * passes

    def _places(self, count: int, wanted: int) -> list[int]:
        """Both ends, where tiles are ragged, and a spread between that follows no period."""
        if self._work > HARD_LIMIT:
            return [count // 2] if count else []
        if count <= wanted:
            return list(range(count))
        inner, places = wanted - MIN_SAMPLES, {0, 1, count - 2, count - 1}
        for k in range(inner):
            self._jitter = (self._jitter + _GOLDEN) % 1
            places.add(2 + int((k + self._jitter) * (count - MIN_SAMPLES) / inner))
        return sorted(places)


def _widest_change(seen: Mapping[int, Trace]) -> int | None:
    """The middle of the longest gap across which the passes change, as at a threshold."""
    gaps = [(b - a, a) for a, b in itertools.pairwise(sorted(seen)) if seen[a] is not seen[b]]
    length, start = max(gaps, default=(0, 0))
    return start + length // 2 if length > 1 else None


def _heads(statements: list[Statement]) -> Iterator[For | If]:
    return (statement for statement in statements if isinstance(statement, For | If))


def _loaded(statement: Statement) -> set[Buffer]:
    return set() if statement.blocks else reads((statement,))


def _stored_in(statement: Statement, buffers: list[Buffer]) -> tuple[Value, ...]:
    if isinstance(statement, Store) and statement.window.buffer in buffers:
        value = statement.value
        return scalars.values_in(value) if isinstance(value, IndexExpr) else ()
    return ()


def _under_remainders(indices: list[Index], flow: Dependences) -> set[Holder]:
    """What the indices take a remainder by 2 of, as a loop that swaps two buffers does."""
    atoms = scalars.applications(indices)
    return flow.backward_slice(a.args[0] for a in atoms if a.op == "mod" and a.args[1] == 2)
