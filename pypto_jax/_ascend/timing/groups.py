"""Operator fusion: PyPTO ops form groups, each of whose tiles is one core's work, and is priced.

Neighbouring vector ops that are cut alike fuse, and keep their values in the UB. A product is a
group of its own. Whatever passes from one group to another goes through GM:

    exp(a @ b) + c    is two groups: the product, then exp and add
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import fits
from ..chips import A2, BLOCK_BYTES, REPEAT_BYTES
from ..occupancy import cut, levels_of
from . import jobs, pipes
from .graph import OpGraph, Port, TiledOp
from .jobs import Pricer, Rows
from .pipes import Area, Passes, PipeJob, Swap, Work
from .reuse import Locality

Tiling = Mapping[fits.TileLine, tuple[Any, ...]]
# What an op with no tile shape is priced with: the guide's first choice, and 32 KiB of FP32.
DEFAULT_CUBE_TILE = (128, 128), (64, 256, 256), (128, 128), False
DEFAULT_VECTOR_LANES = 8192


def filled(domain: Sequence[int], lanes: int, width: int = 0) -> tuple[int, ...]:
    """A tile of at most `lanes`, which grows from the last axis. That takes `width` at most."""
    tile: list[int] = []
    for size in reversed(domain):
        most = width if width and not tile else size
        tile.insert(0, max(min(size, most, lanes // math.prod(tile)), 1))
    return tuple(tile)


class Cut(NamedTuple):
    """An op's domain in tiles. `sizes` is a full tile, and `means` an average one."""

    counts: tuple[int, ...]
    sizes: tuple[int, ...]
    means: tuple[float, ...]

    @staticmethod
    def of(extents: Sequence[float], shape: Sequence[int]) -> Cut:
        counts = tuple(math.ceil(n / step) for n, step in zip(extents, shape, strict=True))
        sizes = tuple(min(math.ceil(n), step) for n, step in zip(extents, shape, strict=True))
        return Cut(
            counts, sizes, tuple(n / max(c, 1) for n, c in zip(extents, counts, strict=True))
        )

    @property
    def tiles(self) -> int:
        return math.prod(self.counts)

    def box(self, port: Port) -> tuple[list[int], list[float]]:
        """A full tile of an operand, and an average one."""
        if port.axes is None:
            lanes = math.prod(port.layout.shape) / self.tiles
            full = list(filled(port.layout.shape, math.ceil(lanes)))
            return full, [lanes / math.prod(full[1:]), *full[1:]] if full else []
        return (
            [1 if axis is None else self.sizes[axis] for axis in port.axes],
            [1 if axis is None else self.means[axis] for axis in port.axes],
        )

    def nbytes(self, port: Port) -> int:
        """The room that a tile takes in the UB, where rows are whole blocks."""
        *outer, width = self.box(port)[0] or [1]
        return math.prod(outer) * jobs.padded(width * port.layout.itemsize, BLOCK_BYTES)

    def rows(self, port: Port, joins: bool = True) -> Rows:
        full, mean = self.box(port)
        rows = Rows.of(full, port.layout.strides, port.layout.itemsize, joins)
        return rows._replace(count=rows.count * math.prod(mean) / math.prod(full))


def tile_of(op: TiledOp, tiling: Tiling) -> tuple[Any, ...]:
    line = op.line
    tile = tiling.get(line, op.tile) if line is not None else op.tile
    if op.is_cube:
        return _with_room_for_sums(tile or DEFAULT_CUBE_TILE, *op.domain[-3:])
    return tile or filled(op.domain, DEFAULT_VECTOR_LANES)


def _with_room_for_sums(tile: Sequence[Any], m: int, n: int, k: int) -> tuple[Any, ...]:
    """Sums stay in L0C all along k. An L1 tile with more of them is worked through in parts."""
    (m0, m1), depths, (n0, n1), splits = tile
    while not splits and k > min(depths[1:]) and 4 * min(m1, m) * min(n1, n) > A2.l0c:
        if m1 >= 2 * m0 and (m1 >= n1 or n1 < 2 * n0):
            m1 = m1 // m0 // 2 * m0
        elif n1 >= 2 * n0:
            n1 = n1 // n0 // 2 * n0
        else:
            break
    return (m0, m1), depths, (n0, n1), splits


def task_shape(op: TiledOp, tiling: Tiling) -> tuple[int, ...]:
    """How much of each axis of the domain one task takes."""
    tile = tile_of(op, tiling)
    if not op.is_cube:
        return cut(op.domain, tile)
    m, k, n, splits = tile
    return *[1] * (len(op.domain) - 3), m[1], n[1], max(k[1:]) if splits else op.domain[-1]


@dataclass(eq=False)
class FusedGroup:
    """A group's tasks can start once those of lower `rank` in its run have made their inputs."""

    ops: list[TiledOp]
    rank: int
    loads: list[tuple[TiledOp, Port]] = field(default_factory=list)
    stores: list[tuple[TiledOp, Port]] = field(default_factory=list)

    @property
    def unit(self) -> str:
        return pipes.CUBE if self.ops[0].is_cube else pipes.VECTOR


def fused(graph: OpGraph, run: list[TiledOp], shapes: Mapping[TiledOp, Any]) -> list[FusedGroup]:
    counts = {op: Cut.of(op.domain, shapes[op]).counts for op in run}
    grids = {op: [count for count in counts[op] if count > 1] for op in run}
    producers = {op: {p for port in op.inputs for p in port.producers} for op in run}

    def is_apart(producer: TiledOp, consumer: TiledOp) -> bool:
        is_partial = any(counts[producer][axis] > 1 for axis in producer.reduced)
        is_mixed = producer.is_cube or consumer.is_cube
        return is_mixed or is_partial or grids[producer] != grids[consumer]

    ranks: dict[TiledOp, int] = {}
    for op in run:
        ranks[op] = max((ranks[p] + is_apart(p, op) for p in producers[op]), default=0)
    # An op that only reads GM waits for its consumer, so that its result need not be stored.
    latest: dict[TiledOp, int] = {}
    for op in reversed(run):
        if not ranks[op] and not op.is_cube:
            ranks[op] = latest.get(op, 0)
        for producer in producers[op]:
            rank = ranks[op] - is_apart(producer, op)
            latest[producer] = min(latest.get(producer, rank), rank)
    group_of = {op: FusedGroup([op], ranks[op]) for op in run}
    for op in run:
        for producer in producers[op]:
            kept, gone = group_of[producer], group_of[op]
            if kept is not gone and kept.rank == gone.rank and not is_apart(producer, op):
                kept.ops += gone.ops
                group_of.update(dict.fromkeys(gone.ops, kept))
    groups, order = list(dict.fromkeys(group_of.values())), {op: k for k, op in enumerate(run)}

    def stays(reader: TiledOp, port: Port) -> bool:
        own = group_of.get(reader)
        return bool(port.producers) and all(group_of.get(p) is own for p in port.producers)

    for group in groups:
        group.ops.sort(key=order.__getitem__)
        loads: dict[Any, tuple[TiledOp, Port]] = {}
        for op in group.ops:
            for k, port in enumerate(op.inputs):
                if not stays(op, port):
                    loads.setdefault((port.layout[:3], op.is_cube and k), (op, port))
            for port in op.outputs:
                readers = graph.readers.get(port.layout.buffer, ())
                if port.layout.buffer in graph.lasting or not all(stays(*r) for r in readers):
                    group.stores.append((op, port))
        group.loads = list(loads.values())
    return sorted(groups, key=lambda group: group.rank)


class TileWork(NamedTuple):
    work: Work
    peaks: dict[str, int]


def vector_tile(
    group: FusedGroup, cuts: Mapping[TiledOp, Cut], pricer: Pricer, places: Mapping[Port, Locality]
) -> TileWork:
    """One tile of each of the group's ops that `cuts` names."""
    loads = [(op, port) for op, port in group.loads if op in cuts]
    stores = [(op, port) for op, port in group.stores if op in cuts]
    room, needed = pricer.rates.chip.ub, _live_bytes(group, cuts)
    # A second copy of the inputs lets the next tile load early, and one of the results drain late.
    inward, outward = (sum(cuts[op].nbytes(port) for op, port in x) for x in (loads, stores))
    doubles_in = needed + inward <= room
    doubles_out = needed + inward * doubles_in + outward <= room
    tiles = max(each.tiles for each in cuts.values())
    sources, results = (Area("in"),), (Area("out"),)
    work: list[Any] = [Swap("in", 1 + doubles_in), Swap("out", 1 + doubles_out)]

    def copies(pipe: str, ports: list[tuple[TiledOp, Port]]) -> Iterator[PipeJob]:
        for op, port in ports:
            rows = cuts[op].rows(port)
            rows = rows._replace(count=rows.count * cuts[op].tiles / tiles)
            yield pricer.copy(pipe, port.where, rows, places[port])

    work += [job._replace(writes=sources) for job in copies(pipes.LOAD_UB, loads)]
    for op, own in cuts.items():
        ports = [*op.inputs, op.outputs[0]]
        itemsize = max(max(port.layout.itemsize for port in ports), 2)
        rows, width = math.prod(own.means[:-1]), own.means[-1]
        by_rows = len(op.domain) - 1 in op.reduced
        cycles = (
            0.0
            if op.is_copy
            else jobs.op_cycles(op.name, rows, width, itemsize, by_rows, pricer.vector_start)
        )
        share = own.tiles / tiles
        nbytes = sum(math.prod(own.box(port)[1]) * port.layout.itemsize for port in ports)
        busy, nbytes = cycles * pricer.rates.cycle * share, nbytes * share * (not op.is_copy)
        flaws = (jobs.SPLIT_REDUCTION,) * any(own.counts[axis] > 1 for axis in op.reduced)
        work.append(PipeJob(pipes.VECTOR, op.where, busy, nbytes, sources, results, flaws=flaws))
    if needed > room:  # Each op may fit, and yet what lives between them not.
        spilt, where = Rows(1, jobs.padded(needed - room, REPEAT_BYTES)), group.ops[0].where
        out = pricer.copy(pipes.STORE, where, spilt, Locality(0.0))
        back = pricer.copy(pipes.LOAD_UB, where, spilt, Locality(0.0))
        work += (
            out._replace(reads=results),
            back._replace(writes=results, flaws=(jobs.LARGE_TILES,)),
        )
    work += [job._replace(reads=results) for job in copies(pipes.STORE, stores)]
    peak = min(needed, room) + inward * doubles_in + outward * doubles_out
    return TileWork(tuple(work), {"UB": peak})


def _live_bytes(group: FusedGroup, cuts: Mapping[TiledOp, Cut]) -> int:
    """The most that one tile's values take of the UB at once."""
    spans: dict[Any, list[int]] = {}
    for step, (op, own) in enumerate(cuts.items()):
        for port in op.inputs:
            inside = [producer for producer in port.producers if producer in cuts]
            key = inside[-1] if inside else port.layout[:3]
            spans.setdefault(key, [own.nbytes(port), step, step])[2] = step
        is_in_place = any(port.layout[:3] == op.outputs[0].layout[:3] for port in op.inputs)
        if not (op.is_copy and op.inputs) and not is_in_place:
            spans[op] = [own.nbytes(op.outputs[0]), step, step]
    return max(levels_of(spans.values(), len(cuts)))


def cube_tile(
    group: FusedGroup,
    own: Cut,
    tile: Sequence[Any],
    pricer: Pricer,
    places: Mapping[Port, Locality],
) -> TileWork:
    """One tile of the result: its matrices go to L1 in lengths of k, and on to L0 in blocks."""
    (op,), (m_tiles, k_tiles, n_tiles, _), chip = group.ops, tile, pricer.rates.chip
    *_, m, n, k = own.means
    itemsize = op.use.itemsize
    *_, m_most, n_most, k_most = own.sizes
    used = [
        [min(size, most) for size in sizes]
        for sizes, most in ((m_tiles, m_most), (k_tiles, k_most), (n_tiles, n_most))
    ]
    needs = fits.cube_bytes(used, itemsize)
    if k_most > min(used[1][1:]):
        needs["L0C"] = 4 * jobs.padded(used[0][1]) * jobs.padded(used[2][1])
    copies = {name: 1 + (2 * size <= chip.capacity(name)) for name, size in needs.items()}

    def load(side: int, depth: float) -> Work:
        name, port = "ab"[side], op.inputs[side]
        piece = Cut(own.counts, (*own.sizes[:-1], used[1][1 + side]), (*own.means[:-1], depth))
        # Each row is asked for on its own, since it is dealt out among the fractals.
        job = pricer.copy(pipes.LOAD_L1, op.where, piece.rows(port, joins=False), places[port])
        return Swap(name, copies["L1"]), job._replace(writes=(Area(name),))

    rare = int(used[1][2] > used[1][1])  # The side that is loaded in the longer lengths.
    outer = math.ceil(k / used[1][1 + rare] - 1e-9)
    inner = math.ceil(k / outer / used[1][2 - rare] - 1e-9)
    depth, block, sums = k / outer / inner, [axis[0] for axis in used], Area("sums")
    product = pricer.product(op.where, (m, depth, n), block, itemsize, (Area("a"), Area("b")), sums)
    lengths = Passes(inner, (*load(1 - rare, depth), product))
    work: Work = Swap("sums", copies["L0C"]), Passes(outer, (*load(rare, k / outer), lengths))
    for _, port in group.stores:
        job = pricer.copy(pipes.FIXPIPE, port.where, own.rows(port, joins=False), places[port])
        work += (job._replace(reads=(sums,)),)
    return TileWork(work, {name: size * copies[name] for name, size in needs.items()})
