"""A reuse-distance model of the L2 cache: which accesses to GM hit, and which cores share lines.

The cache starts empty. Data is found there again if all that was touched since would fit:

    for i: for j: a[i] @ b[j]    reads b from HBM once if all of b fits, and otherwise for each i
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...tracing.analysis.sampling import SeenAddress
from ...tracing.analysis.visits import Interval, Visits
from ...tracing.ir import scalars
from ...tracing.ir.program import Buffer
from ...tracing.ir.scalars import Index, IndexExpr, Value
from ...tracing.ir.shapes import cdiv
from ..rates import L2_BYTES

MAX_ENUMERATED = 2**15
# A cycle through this many times the cache's size has no hits.
_HOPELESS = 1.5


class NestLevel(NamedTuple):
    """A loop, or an axis of tiles, of whose `count` steps `together` run at once."""

    index: Value  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    together: int = 1


@dataclass(eq=False)
class AccessStream:
    """One statement's copies. Each moves `nbytes`, which lie within `reach` of its address."""

    buffer: Buffer
    address: SeenAddress
    nest: tuple[NestLevel, ...]
    nbytes: float
    reach: float
    times: float
    is_store: bool = False
    is_cached: bool = True
    # Of a temporary, which takes new space each time: how many exist at once.
    temporaries: int = 0

    def footprint(self, counts: Sequence[int]) -> float:
        """The distinct bytes of the first `counts` steps of each level."""
        address, moving, others = self.address, {}, 1
        values = scalars.values_in(address.regular)
        for level, count in zip(self.nest, counts, strict=True):
            if level.index in address.irregular:
                others *= count
            elif level.index in values:
                moving[level.index] = count
        distinct, span = _spread(address.regular, tuple(moving.items()))
        within = min(distinct * self.nbytes, span + self.reach) * others
        return min(within, self.room, self.times * self.nbytes)

    @property
    def room(self) -> float:
        return self.buffer.nbytes * max(self.temporaries, 1)

    def during(self, depth: int, steps: int = 1) -> list[int]:
        """The counts for `steps` of the level at `depth`, and all that runs beside and inside."""
        counts = [level.together if k < depth else level.count for k, level in enumerate(self.nest)]
        if 0 <= depth < len(counts):
            counts[depth] = min(max(steps, self.nest[depth].together), counts[depth])
        return counts

    @functools.cached_property
    def start(self) -> int:
        return _addresses(self.address.regular, {}).item(0)


class Locality(NamedTuple):
    missed: float = 1.0  # The share that comes from HBM, or for a store that goes on to it.
    sharers: float = 1.0  # The cores that ask for each line at one moment.
    staggered: float = 1.0  # The cores that ask for it at all, while they run side by side.
    alignment: int = 0  # Every address is a multiple of this.


def _addresses(address: Index, counts: Mapping[Value, int]) -> np.ndarray:
    visits = Visits()
    visits.known = dict.fromkeys(scalars.values_in(address), Interval.of(0.0))
    grid = np.indices(tuple(counts.values()), float, sparse=True)
    visits.known.update(zip(counts, map(Interval.of, grid), strict=True))
    return np.broadcast_to(visits.range(address).lo, tuple(counts.values())).ravel()


def _is_affine(address: Index) -> bool:
    return isinstance(address, int) or all(isinstance(atom, Value) for atom in address.terms)


@functools.lru_cache(maxsize=1024)
def _spread(address: Index, counts: tuple[tuple[Value, int], ...]) -> tuple[float, float]:
    """How many values an address takes, and how far apart the furthest two are."""
    if isinstance(address, int):
        return 1, 0
    if _is_affine(address):
        span = sum(abs(address.terms[index]) * (count - 1) for index, count in counts)
        return math.prod(count for _, count in counts), span
    fewer, scale = dict(counts), 1.0
    while math.prod(fewer.values()) > MAX_ENUMERATED:
        index = max(fewer, key=fewer.__getitem__)
        scale *= fewer[index] / (fewer[index] // 2)
        fewer[index] //= 2
    places = np.unique(_addresses(address, fewer))
    return len(places) * scale, (places[-1] - places[0]) * scale


@functools.lru_cache(maxsize=1024)
def _period(address: Index, index: Value, count: int) -> int:
    """After how many steps of one level an address comes round again."""
    if _is_affine(address) or index not in scalars.values_in(address):
        return 1
    places = _addresses(address, {index: min(count, MAX_ENUMERATED)})
    again = np.flatnonzero(places[1:] == places[0])
    return int(again[0]) + 1 if len(again) else 1


def stepped(address: SeenAddress, index: Value, step: int) -> SeenAddress:
    """The address of a tile, which also moves by `step` with `index`."""
    return address._replace(regular=address.regular + IndexExpr({index: 1}, 0) * step)


def _hits(working_set: float) -> float:
    return min(max((_HOPELESS - working_set / L2_BYTES) / (_HOPELESS - 1), 0.0), 1.0)


def _together(parts: Sequence[tuple[AccessStream, float]]) -> float:
    """The distinct bytes of several streams. Those that start at one place coincide."""
    places: dict[tuple[Buffer, int], float] = {}
    rooms: dict[Buffer, float] = {}
    for stream, nbytes in parts:
        if stream.is_cached:
            places[stream.buffer, stream.start] = max(
                places.get((stream.buffer, stream.start), 0), nbytes
            )
            rooms[stream.buffer] = max(rooms.get(stream.buffer, 0), stream.room)
    totals = dict.fromkeys(rooms, 0.0)
    for (buffer, _), nbytes in places.items():
        totals[buffer] += nbytes
    return sum(min(total, rooms[buffer]) for buffer, total in totals.items())


class CacheModel:
    """`streams` are in the order of the program."""

    def __init__(self, streams: Sequence[AccessStream]) -> None:
        self._streams = streams
        self._whole = {stream: stream.footprint(stream.during(-1)) for stream in streams}
        self._working_sets: dict[tuple[Value, int], float] = {}
        self._inside: dict[Value, list[tuple[AccessStream, int]]] = {}
        for stream in streams:
            for depth, level in enumerate(stream.nest):
                self._inside.setdefault(level.index, []).append((stream, depth))
        self._touched = _together(list(self._whole.items()))

    def localities(self) -> dict[AccessStream, Locality]:
        results = [stream for stream in self._streams if stream.is_store and not stream.temporaries]
        # Results stay in the cache, unless there is no room for them beside what was read.
        evicted = min(_together([(f, self._whole[f]) for f in results]), self._touched - L2_BYTES)
        stored = sum(stream.nbytes * stream.times for stream in results)
        written_back = max(evicted, 0) / max(stored, 1)
        found, written = {}, set()
        latest: dict[tuple[Buffer, int], int] = {}
        for position, stream in enumerate(self._streams):
            alignment = math.gcd(
                scalars.alignment(stream.address.regular), stream.address.alignment
            )
            fleeting = 1 - _hits(2 * stream.room)
            if stream.is_store:
                missed = fleeting if stream.temporaries else written_back
                found[stream] = Locality(missed if stream.is_cached else 1.0, alignment=alignment)
                written.add(stream.buffer)
            else:
                cold = fleeting if stream.temporaries or stream.buffer in written else 1.0
                if not stream.temporaries and (stream.buffer, stream.start) in latest:
                    cold = self._left_cold(latest[stream.buffer, stream.start], position)
                found[stream] = self._of_load(stream, cold)._replace(alignment=alignment)
            latest[stream.buffer, stream.start] = position
        return found

    def _left_cold(self, earlier: int, later: int) -> float:
        """The share of a stream's first touches that an earlier statement has not brought in."""
        first, second = self._streams[earlier], self._streams[later]
        pairs = zip(first.nest, second.nest, strict=False)
        depth = sum(a.index is b.index for a, b in pairs)

        def within_one_pass(stream: AccessStream) -> float:
            return stream.footprint(stream.during(depth - 1))

        covered = min(within_one_pass(first) / max(within_one_pass(second), 1), 1.0)
        if self._touched <= L2_BYTES:
            return 1 - covered
        between = self._streams[earlier:later]
        # A long unrolled loop is judged by a part of it.
        some = between[:: cdiv(len(between), 16)]
        since = _together([(stream, within_one_pass(stream)) for stream in some])
        return 1 - covered * _hits(since * len(between) / len(some))

    def _of_load(self, stream: AccessStream, cold: float) -> Locality:
        side_by_side = [level.together for level in stream.nest]
        cores, inner = math.prod(side_by_side), stream.footprint(side_by_side)
        sharers = min(max(min(cores, stream.times) * stream.nbytes / max(inner, 1), 1.0), cores)
        fresh, lost = 1 / sharers, 0.0  # The shares that are first touches, and that were evicted.
        for depth, level in reversed(list(enumerate(stream.nest))):
            outer = stream.footprint(stream.during(depth, level.count))
            new = min(outer * level.together / max(inner * level.count, 1), 1.0)
            if new < 1 and self._touched > L2_BYTES:
                steps = _period(stream.address.regular, level.index, level.count)
                lost += fresh * (1 - new) * (1 - _hits(self._working_set(level.index, steps)))
            fresh, inner = fresh * new, outer
        fresh = max(fresh, self._whole[stream] / max(stream.times * stream.nbytes, 1))
        missed = fresh * cold + lost if stream.is_cached else 1.0
        return Locality(min(missed, 1.0), sharers, max(self._staggered(stream), sharers))

    def _working_set(self, index: Value, steps: int) -> float:
        if (index, steps) not in self._working_sets:
            parts = [(f, f.footprint(f.during(depth, steps))) for f, depth in self._inside[index]]
            self._working_sets[index, steps] = _together(parts)
        return self._working_sets[index, steps]

    def _staggered(self, stream: AccessStream) -> float:
        depth = next((k for k, level in enumerate(stream.nest) if level.together > 1), None)
        if depth is None:
            return 1.0
        alone = [1 if k < depth or n.together > 1 else n.count for k, n in enumerate(stream.nest)]
        beside = [
            max(count, level.together) for count, level in zip(alone, stream.nest, strict=True)
        ]
        cores = math.prod(level.together for level in stream.nest)
        return min(cores * stream.footprint(alone) / max(stream.footprint(beside), 1), cores)
