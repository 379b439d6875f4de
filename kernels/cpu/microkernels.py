"""The functions that a blocked product calls on packed operands. A module has each only once.

A row of the packed left operand is one vector that its sums start from, and then its words. A
packed panel of the right operand is `[depth][columns]` words; for an inner product,
`[columns][depth]`.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from .dots import Dot, exponent_of, least_magnitude, sums_of_lanes
from .lanes import LINE_BYTES
from .llvm import Reg, StackSlot, Writer

UNROLLED, FULL_RATE = 2, 256


def piece_bytes(lanes: int) -> int:
    """What a micro-kernel prefetches in each trip."""
    return max(16 * lanes, LINE_BYTES)


class Prefetch(NamedTuple):
    """Rows of `2 ** shift` pieces, `pitch` bytes apart. A CPU drops prefetches that come too fast,
    so they are spread out: trip `first + n` asks for piece `(first + n) * rate // FULL_RATE`."""

    start: Reg
    pitch: Reg
    shift: Reg
    first: Reg
    rate: Reg

    def piece(self, trip: Reg, lanes: int) -> None:
        number = ((self.first + trip) * self.rate).binary("udiv", FULL_RATE)
        row, size = number >> self.shift, piece_bytes(lanes)
        start = self.start.offset(row * self.pitch + (number - (row << self.shift)) * size)
        for line in range(0, size, LINE_BYTES):
            start.offset(line).prefetch()


class MicroKernel(NamedTuple):
    """It keeps `rows` by `vectors` sums of `kind` in registers.

    In an outer product, lanes are columns, and a word of the left operand is broadcast. In an inner
    product, each vector is one column, lanes lie along the depth, and they are summed at the end.
    """

    dot: Dot
    kind: str
    lanes: int
    rows: int
    vectors: int
    is_inner: bool

    @property
    def word(self) -> str:
        return "i32" if self.dot.per_word > 1 else self.kind

    @property
    def unit(self) -> int:
        """How many words of depth one vector holds."""
        return self.lanes if self.is_inner else 1

    def defined_in(self, ir: Writer, prefetches: bool) -> str:
        """Its parameters: the left operand, its pitch, and whether it is past its rows' starts; the
        panel, its columns' pitch, its last column and its depth; the results, their pitch, and
        whether to add to them; and perhaps a `Prefetch`."""
        name = f"{'inner' if self.is_inner else 'outer'}_{self.dot.name}_{self.rows}x{self.vectors}"
        if (name := name + "_prefetching" * prefetches) in ir:
            return name
        kinds = "ptr i64 i64  ptr i64 i64 i64  ptr i64 i64" + "  ptr i64 i64 i64 i64" * prefetches
        with ir.function(name, kinds.split()) as parameters:
            a, a_pitch, is_past, b, b_pitch, last, depth, c, c_pitch, adds, *coming = parameters
            lefts = [a.offset(a_pitch * r, self.word) for r in range(self.rows)]
            totals = [self._first_sums(left, is_past) for left in lefts]
            rights = [b.offset(v * self.lanes, self.word) for v in range(self.vectors)]
            if self.is_inner:
                rights = [
                    b.offset(last.intrinsic("smin", v) * b_pitch, self.word)
                    for v in range(self.vectors)
                ]
            with ir.count(ir.constant(0), depth.binary("udiv", UNROLLED)) as group:
                if prefetches:
                    Prefetch(*coming).piece(group, self.lanes)
                for k in range(UNROLLED):
                    self._add(totals, lefts, rights, group * UNROLLED + k)
            results = [self._results([total.get() for total in sums]) for sums in totals]

            def put(adds: bool) -> None:
                for r, row in enumerate(results):
                    for v, new in enumerate(row):
                        place = c.offset(c_pitch * r + v * self.lanes, self.kind)
                        place.store(new + place.load(self.kind, new.lanes) if adds else new)

            ir.branch(adds > 0, lambda: put(True), lambda: put(False))
        return name

    def _first_sums(self, left: Reg, is_past: Reg) -> list[StackSlot]:
        first = left.ir.constant(0, self.kind).spread(self.lanes)
        if self.dot.is_biased:
            given = left.offset(-self.lanes, self.kind).load(self.kind, self.lanes)
            first = (is_past > 0).select(first, given)
        return [StackSlot(first) for _ in range(self.vectors)]

    def _add(
        self, totals: list[list[StackSlot]], lefts: list[Reg], rights: list[Reg], k: Reg
    ) -> None:
        word, lanes, width = self.word, self.lanes, self.unit
        line = k * (lanes if self.is_inner else self.vectors * lanes)
        right = [start.offset(line, word).load(word, lanes) for start in rights]
        for left, sums in zip(lefts, totals, strict=True):
            factor = left.offset(k * width, word).load(word, width)
            for vector, total in zip(right, sums, strict=True):
                total.set(self.dot.add(factor, vector, total.get()))

    def _results(self, sums: list[Reg]) -> list[Reg]:
        if not self.is_inner:
            return sums
        folded = sums_of_lanes(sums)
        return [folded[0].shuffled(range(self.vectors), folded[-1])]


def scan(ir: Writer, lanes: int) -> str:
    """Gives the least exponent of bf16 rows, from their start, pitch, number and vectors."""
    if (name := f"least_exponent_{lanes}") in ir:
        return name
    with ir.function(name, ("ptr", "i64", "i64", "i64"), "i32") as (start, pitch, rows, vectors):
        least = StackSlot(ir.constant(-1, "i16").spread(2 * lanes))
        with ir.count(ir.constant(0), rows) as row, ir.count(ir.constant(0), vectors) as k:
            bits = start.offset(row * pitch + k * lanes, "i32").load("i16", 2 * lanes)
            least.set(least_magnitude(least.get(), bits))
        ir.leave(exponent_of(least.get()))
    return name


def unbias(kernel: MicroKernel, ir: Writer) -> str:
    """Starts each row's sums from -128 times its own. The parameters are those of `scan`."""
    lanes = kernel.lanes
    if (name := f"unbias_{kernel.is_inner}") in ir:
        return name
    with (
        ir.function(name, ("ptr", "i64", "i64", "i64")) as (start, pitch, rows, vectors),
        ir.count(ir.constant(0), rows) as row,
    ):
        words, total = start.offset(row * pitch, "i32"), StackSlot(ir.vector("i32", [0] * lanes))
        with ir.count(ir.constant(0), vectors) as k:
            factors = words.offset(k * lanes, "i32").load("i32", lanes)
            total.set(total.get() - kernel.dot.add(factors, *_bias_and_zero(ir, lanes)))
        first = total.get() if kernel.is_inner else sums_of_lanes([total.get()])[0]
        words.offset(-lanes, "i32").store(first.spread(lanes))
    return name


def _bias_and_zero(ir: Writer, lanes: int) -> tuple[Reg, Reg]:
    return ir.constant(0x80808080, "i32"), ir.constant(0, "i32").spread(lanes)


def transpose(kernel: MicroKernel, ir: Writer) -> str:
    """Turns each square of words in a panel, from the panel and how many squares deep it is."""
    lanes, word, vectors = kernel.lanes, kernel.word, kernel.vectors
    if (name := f"transpose_{word}_{vectors}") in ir:
        return name
    with (
        ir.function(name, ("ptr", "i64")) as (panel, squares),
        ir.count(ir.constant(0), squares) as down,
        ir.count(ir.constant(0), ir.constant(vectors)) as across,
    ):
        corner = panel.offset((down * (lanes * vectors) + across) * lanes, word)
        places = [corner.offset(k * vectors * lanes, word) for k in range(lanes)]
        turned = interleaved([place.load(word, lanes) for place in places])
        for place, row in zip(places, turned, strict=True):
            place.store(row)
    return name


def interleaved(vectors: list[Reg]) -> list[Reg]:
    """Lane 0 of each, then lane 1 of each, and so on, by perfect shuffles."""
    half, lanes = len(vectors) // 2, vectors[0].lanes
    if lanes == 1:
        return vectors
    zipped = list(itertools.chain(*zip(range(lanes), range(lanes, 2 * lanes), strict=True)))
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffled(zipped[k : k + lanes], b) for a, b in pairs for k in (0, lanes)]
    return vectors
