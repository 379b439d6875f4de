"""A local search of the legal tile shapes of a PyPTO kernel's lines, for the lowest estimate."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...tracing.ir.shapes import round_up
from ..chips import BLOCK_BYTES, FRACTAL_SIDE
from ..fits import TileLine
from ..rates import Rates
from .graph import TiledOp
from .groups import Tiling, filled
from .jobs import Pricing
from .tasks import PyptoModel

Sizes = tuple[Any, ...]

# A smaller gain is not worth changing a line for.
_MIN_GAIN = 0.005
_MAX_LANES, _MAX_CUBE_SIDE, _MAX_DEPTH = 2**16, 512, 2048
_USUAL_CUBE_TILES = (
    ((128, 128), (64, 256, 256), (256, 256), False),
    ((128, 128), (128, 512, 512), (128, 128), False),
    ((16, 16), (256, 1024, 1024), (64, 64), False),
    ((64, 64), (128, 256, 256), (64, 64), False),
)


def _ladder(whole: int, unit: int, most: int) -> list[int]:
    """Powers of two that cut an axis, and the size that leaves it whole."""
    whole = round_up(whole, unit)
    return [n for n in (*(unit << k for k in range(17) if unit << k < whole), whole) if n <= most]


def _vector_shapes(ops: Sequence[TiledOp], rank: int) -> Iterator[Sizes]:
    domains = [((1,) * rank + op.domain)[-rank:] for op in ops]
    *outer, width = np.max(domains, axis=0).tolist()
    unit = BLOCK_BYTES // min(op.use.itemsize for op in ops)
    ladders = [_ladder(n, 1, _MAX_LANES) for n in outer]
    # Leading axes are cut only once those after them are whole, or else along one axis.
    rows = {filled(outer, 2**k) for k in range(17)}
    for axis, ladder in enumerate(ladders):
        rows |= {tuple(n if k == axis else 1 for k in range(rank - 1)) for n in ladder}
    for leading, last in itertools.product(sorted(rows), _ladder(width, unit, _MAX_LANES)):
        if math.prod(leading) * last <= _MAX_LANES:
            yield *leading, last


def _cube_shapes(ops: Sequence[TiledOp]) -> Iterator[Sizes]:
    m, n, k = np.max([op.domain[-3:] for op in ops], axis=0).tolist()
    unit = max(BLOCK_BYTES // min(op.use.itemsize for op in ops), FRACTAL_SIDE)

    def pairs(whole: int, unit: int, most: int, times: Sequence[int]) -> list[tuple[int, int]]:
        inner = _ladder(whole, unit, _MAX_CUBE_SIDE)
        return [(a, a * t) for a in inner for t in times if a * t <= most and a * t // 2 < whole]

    ms, ns = pairs(max(m, 9), FRACTAL_SIDE, 1024, (1, 2)), pairs(max(n, unit), unit, 1024, (1, 2))
    ks = pairs(max(k, unit), unit, _MAX_DEPTH, (1, 2, 4, 8))
    for rows, (inner, outer), columns in itertools.product(ms, ks, ns):
        for splits in (False, True) if outer < k and m * n <= 2**19 else (False,):
            yield rows, (inner, outer, outer), columns, splits


def _place(sizes: Sizes) -> list[float]:
    """Where a shape lies among the others. An L1 size counts as a multiple of its L0 size."""
    if not isinstance(sizes[0], tuple):
        return [math.log2(n) for n in sizes]
    *axes, splits = sizes
    return [*(math.log2(n) for a in axes for n in (a[0], a[1] / a[0])), splits]


class TileSearch:
    """Each step tries the untried shape that is nearest to the best so far."""

    def __init__(self, model: PyptoModel, rates: Rates) -> None:
        self._model, self._rates = model, rates
        self.ops: dict[TileLine, list[TiledOp]] = collections.defaultdict(list)
        for op in model.extents:
            if op.line is not None:
                self.ops[op.line].append(op)
        self.written = {line: tuple(ops[0].tile) for line, ops in self.ops.items()}
        # One op of each kind, since a Python loop records the same ones many times.
        self._kinds = {
            line: list({(op.use, op.is_copy): op for op in ops}.values())
            for line, ops in self.ops.items()
        }
        self._shapes: dict[TileLine, list[Sizes]] = {}
        self.tried: dict[frozenset[tuple[TileLine, Sizes]], Pricing] = {}

    def price(self, tiling: Tiling) -> Pricing:
        key = frozenset(tiling.items())
        if key not in self.tried:
            self.tried[key] = self._model.price(self._rates, tiling=tiling)
        return self.tried[key]

    def _allows(self, line: TileLine, sizes: Sizes) -> bool:
        return not any(any(op.misfits(sizes, self._rates.chip)) for op in self._kinds[line])

    def is_legal(self, line: TileLine, tiling: Tiling) -> bool:
        if line in tiling:
            return self._allows(line, tiling[line])
        return not any(any(op.misfits(op.tile, self._rates.chip)) for op in self.ops[line])

    def _shapes_of(self, line: TileLine) -> list[Sizes]:
        if line not in self._shapes:
            ops = self._kinds[line]
            shapes = _vector_shapes(ops, line.rank) if line.rank else _cube_shapes(ops)
            self._shapes[line] = list(shapes)
        return self._shapes[line]

    def _usual(self, line: TileLine) -> Sequence[Sizes]:
        """What the guides start from."""
        if not line.rank:
            return _USUAL_CUBE_TILES
        largest = max((op.domain for op in self._kinds[line]), key=math.prod)
        domain = ((1,) * line.rank + largest)[-line.rank :]
        return [filled(domain, lanes) for lanes in (8192, 16384, 2048)]

    def improve(
        self,
        lines: Sequence[TileLine],
        start: Tiling,
        steps: int,
        on_step: Callable[[], object] = lambda: None,
    ) -> Tiling:
        """`start`, with the best shape that was found for `lines`, which all get the same one."""
        shapes = self._shapes_of(lines[0])
        places, is_spent = np.array(list(map(_place, shapes))), np.zeros(len(shapes), bool)
        is_legal = all(self.is_legal(line, start) for line in lines)
        best, least = start, self.price(start).microseconds if is_legal else math.inf
        centre = _place(start.get(lines[0], self.written[lines[0]]))
        seeds = list(map(_place, self._usual(lines[0])))
        for _ in range(steps):
            distances = np.square(places - (seeds.pop(0) if seeds else centre)).sum(axis=1)
            for k in np.argsort(distances, kind="stable"):
                was_spent, is_spent[k] = is_spent[k], True
                if not was_spent and all(self._allows(line, shapes[k]) for line in lines):
                    break
            else:
                break
            tiling = {**start, **dict.fromkeys(lines, shapes[k])}
            tiling = {line: sizes for line, sizes in tiling.items() if not self._is_so(line, sizes)}
            if (time := self.price(tiling).microseconds) < least * (1 - _MIN_GAIN):
                best, least, centre = tiling, time, places[k]
            on_step()
        return best

    def _is_so(self, line: TileLine, sizes: Sizes) -> bool:
        return all(op.tile == sizes for op in self.ops[line])

    def moves(self) -> list[list[TileLine]]:
        """The lines, those that matter most first. Vector lines that are alike also go together."""
        times: dict[object, float] = collections.defaultdict(float)
        for (where, _, _), time in self.price({}).tally.times.items():
            times[where] += time

        def weight(lines: list[TileLine]) -> tuple[bool, float]:
            own = {op.where for line in lines for op in self.ops[line]}
            return not all(self.is_legal(line, {}) for line in lines), sum(times[at] for at in own)

        alike: dict[Sizes, list[TileLine]] = collections.defaultdict(list)
        for line, sizes in self.written.items():
            alike[sizes] += [line] * bool(line.rank)
        moves = [[line] for line in self.ops] + [each for each in alike.values() if len(each) > 1]
        return sorted(moves, key=weight, reverse=True)

    def shortlist(self, best: Tiling, count: int) -> list[Tiling]:
        """`best`, and the next legal tilings that are slower by enough to be told apart."""
        found = [best]
        for key in sorted(self.tried, key=lambda key: (self.tried[key].microseconds, len(key))):
            tiling, last = dict(key), self.price(found[-1]).microseconds
            is_next = len(found) < count and self.tried[key].microseconds > last * (1 + _MIN_GAIN)
            if is_next and all(self.is_legal(line, tiling) for line in self.ops):
                found.append(tiling)
        return [tiling for tiling in found if tiling]
