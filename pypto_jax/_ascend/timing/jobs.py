"""What one copy, one vector instruction or one matrix product costs. Both languages use these."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...tracing.ir.errors import Location
from .. import rates as figures
from ..chips import BLOCK_BYTES, FRACTAL_SIDE, REPEAT_BYTES
from ..rates import LINE_BYTES, Rates
from . import pipes
from .pipes import Area, Passes, PipeJob, Swap, Transfer, Work
from .reuse import Locality

# Flaws. To see what one costs, a kernel is priced again with it among `fixed_flaws`.
MISALIGNED, SHORT_ROWS, SAME_ADDRESS = "misaligned rows", "short rows", "same address"
BANK_CONFLICT, SINGLE_BUFFER, CACHED_ONCE = "bank conflict", "no double buffering", "L2 bypass"
SMALL_TILES, LARGE_TILES = "tiles too small", "tiles too large"
SPLIT_REDUCTION, FEW_TASKS = "split reduction", "too few tasks"
TILE_SHAPE, BROKEN_RULE = "tile shape", "broken rule"
# Small tiles are fixed by making them this many times as large.
GROWTH = 4

MAX_REPEATS = 255
_BYTES_PER_CYCLE = {
    pipes.LOAD_UB: figures.TO_UB,
    pipes.LOAD_L1: figures.TO_L1,
    pipes.STORE: figures.TO_UB,
    pipes.FIXPIPE: figures.FIXPIPE_TO_GM,
}


class Rows(NamedTuple):
    """The runs of bytes that a copy moves. They start multiples of `alignment` apart."""

    count: float  # type: ignore[assignment]
    nbytes: int
    alignment: int = 0

    @staticmethod
    def of(
        counts: Sequence[int], strides: Sequence[int], itemsize: int, joins: bool = True
    ) -> Rows:
        """Of a box with `strides` in bytes. With `joins`, rows that touch are one row."""
        axes = [(n, stride) for n, stride in zip(counts, strides, strict=True) if n != 1]
        run = itemsize
        while axes and axes[-1][1] == run and (joins or run == itemsize):
            run *= axes.pop()[0]
        return Rows(math.prod(n for n, _ in axes), run, math.gcd(*(stride for _, stride in axes)))


def reach_of(counts: Sequence[float], strides: Sequence[int], itemsize: int) -> float:
    return itemsize + sum(max(n - 1, 0) * stride for n, stride in zip(counts, strides, strict=True))


class Recipe(NamedTuple):
    """How many times an op goes over its elements with each kind of vector instruction."""

    simple: float = 0
    slow: float = 0  # exp, ln, sqrt and div.
    reduce: float = 0
    gather: float = 0
    sort: float = 0


# Where an op is no single instruction, the counts are those of its usual expansion.
_RECIPES = {
    "exp ln log sqrt div": Recipe(slow=1),
    "exp2 expm1 log2 log10 log1p expand_exp_dif": Recipe(1, 1),
    "floor_div ceil_div remainder fmod hypot": Recipe(3, 1),
    "pow cbrt sigmoid sinh cosh atanh": Recipe(3, 2),
    "tanh gelu asinh acosh": Recipe(6, 2),
    "erf erfc sin cos tan asin acos atan atan2": Recipe(14, 1),
    "mla madd maddrelu clip lrelu prelu round ceil floor trunc isnan dequantize": Recipe(2),
    "sign signbit isfinite logical_and logical_not quantize one_hot": Recipe(3),
    "rec_high_preci rsqrt_high_preci ln_high_preci expm1_high_preci": Recipe(8, 1),
    "gcd uniform normal": Recipe(40),
    "sum prod amax amin reduce_add reduce_sum reduce_max reduce_min": Recipe(reduce=1),
    "cadd cmax cmin": Recipe(reduce=1),
    "argmax argmin var quant_mx": Recipe(2, reduce=1),
    "softmax online_softmax": Recipe(1, 2, 2),
    "rms_norm": Recipe(2, 1, 1),
    "online_softmax_update": Recipe(4),
    "cumsum cumprod": Recipe(8),
    "reduce gathermask interleave deinterleave": Recipe(2),
    "gather scatter scatter_ index_add_ub index_add__ub": Recipe(gather=1),
    "topk argsort rpsort16 mrgsort4": Recipe(sort=1),
}
RECIPES = {name: recipe for names, recipe in _RECIPES.items() for name in names.split()}
_PREFIX = re.compile(r"^(vec_|scatter_v|h_|v)")
_REDUCE_CYCLES, _SLOW_LANES, _GATHER_LANES, _SORT_LANES, _SORTED_RUN = 7, 32, 5, 2, 32


def recipe_of(name: str) -> Recipe:
    """For a PyPTO op or a TIK instruction."""
    return RECIPES.get(name) or RECIPES.get(_PREFIX.sub("", name), Recipe(1))


def instruction_cycles(name: str, repeats: float, itemsize: int) -> float:
    """A TIK instruction's cycles, after its start."""
    recipe, lanes = recipe_of(name), REPEAT_BYTES / itemsize
    if name in ("vcgadd", "vcgmax", "vcgmin") and itemsize == 2:
        recipe = Recipe(reduce=1)
    by_lane = recipe.slow / _SLOW_LANES + recipe.gather / _GATHER_LANES
    by_lane += recipe.sort / _SORT_LANES / 8  # Eight elements make one proposal.
    return repeats * (recipe.simple + recipe.reduce * _REDUCE_CYCLES + by_lane * lanes)


def op_cycles(
    name: str, rows: float, width: float, itemsize: int, by_rows: bool, start: float
) -> float:
    """A PyPTO op's cycles on one tile. With `by_rows`, it works along each row on its own."""
    recipe = recipe_of(name)
    row_bytes = math.ceil(width * itemsize / BLOCK_BYTES) * BLOCK_BYTES
    in_a_row = math.ceil(row_bytes / REPEAT_BYTES)
    repeats = math.ceil(rows * row_bytes / REPEAT_BYTES)
    lanes = repeats * REPEAT_BYTES / itemsize
    starts = start * math.ceil(repeats / MAX_REPEATS)
    cycles = recipe.simple * (starts + repeats) + recipe.slow * (starts + lanes / _SLOW_LANES)
    cycles += recipe.gather * (starts + lanes / _GATHER_LANES)
    if recipe.reduce and by_rows:  # Rows are folded in halves, down to one repeat each.
        folds = start * (1 + math.ceil(math.log2(in_a_row)))
        cycles += recipe.reduce * (folds + rows * (in_a_row - 1 + _REDUCE_CYCLES))
    elif recipe.reduce:
        cycles += recipe.reduce * (start * math.log2(max(rows, 2)) + repeats)
    if recipe.sort:  # Runs are merged four at a time, each value with its index.
        passes = 1 + math.ceil(math.log2(max(width / _SORTED_RUN, 1)) / 2)
        cycles += rows * passes * (figures.VECTOR_START + 2 * width / _SORT_LANES)
    return cycles


def padded(size: float, unit: int = FRACTAL_SIDE) -> int:
    return math.ceil(size / unit - 1e-9) * unit


class Pricer(NamedTuple):
    """The costs on a chip of which `active` cores are at work."""

    rates: Rates
    active: float = 1
    fixed_flaws: frozenset[str] = frozenset()

    @property
    def fixed(self) -> float:
        """The share that is paid of each cost that does not grow with a tile."""
        return 1 / GROWTH if SMALL_TILES in self.fixed_flaws else 1.0

    @property
    def issue(self) -> float:
        return figures.SCALAR_ISSUE * self.rates.cycle * self.fixed

    @property
    def vector_start(self) -> float:
        return figures.VECTOR_START * self.fixed

    def copy(self, pipe: str, where: Location, rows: Rows, place: Locality) -> PipeJob:
        """A copy between GM and a core."""
        rates, fitted, nbytes = self.rates, self.rates.fitted, rows.count * rows.nbytes
        flaws, is_load = [], pipe in (pipes.LOAD_UB, pipes.LOAD_L1)
        alignment = math.gcd(LINE_BYTES, rows.alignment, place.alignment)
        needed = math.ceil(rows.nbytes / LINE_BYTES)
        lines = 1 + (rows.nbytes - 1) // alignment * alignment / LINE_BYTES  # On average.
        waste = 1.0 if MISALIGNED in self.fixed_flaws else max(lines / needed, 1.0)
        flaws += [MISALIGNED] * (waste > 1.05)
        requests = rows.count * needed * waste
        if rows.count > 1 and rows.nbytes < LINE_BYTES:
            flaws.append(SHORT_ROWS)
            requests = nbytes / LINE_BYTES if SHORT_ROWS in self.fixed_flaws else requests
        alone = max(
            requests * fitted.request_ns / 1e3,
            max(nbytes / _BYTES_PER_CYCLE[pipe], figures.COPY_ISSUE * self.fixed) * rates.cycle,
        )
        moved, missed = nbytes * waste, nbytes * waste * place.missed
        latency = figures.L2_LATENCY * rates.cycle
        if is_load:
            transfer = Transfer(missed, moved - missed)
            share = self.active * (missed / figures.HBM_READS + (moved - missed) / rates.l2)
            waits = min(place.missed * place.sharers, 1.0)
            latency += waits * (fitted.hbm_latency_ns / 1e3 - latency)
        else:
            transfer, share = Transfer(to_l2=moved, to_hbm=missed), self.active * moved / rates.l2
        later = 0.0 if SAME_ADDRESS in self.fixed_flaws else place.sharers - 1
        rivals = max(later, fitted.staggered_share * (place.staggered - 1))
        flaws += [SAME_ADDRESS] * (place.sharers > 1.5)
        # The core, the memory and the other readers each make a queue; the longest counts most.
        busy = math.hypot(alone, share, requests * rivals * fitted.shared_request_ns / 1e3)
        latency *= self.fixed
        return PipeJob(pipe, where, busy, nbytes, (), (), latency, transfer, tuple(flaws))

    def on_chip(self, pipe: str, where: Location, nbytes: float, per_cycle: int) -> PipeJob:
        start = figures.FIXPIPE_START if pipe == pipes.FIXPIPE else figures.MTE1_START
        return PipeJob(pipe, where, (start + nbytes / per_cycle) * self.rates.cycle, nbytes)

    def cube(self, where: Location, m: float, k: float, n: float, itemsize: int) -> PipeJob:
        """One product of blocks in L0."""
        m, k, n = padded(m), padded(k, max(BLOCK_BYTES // itemsize, 1)), padded(n)
        cycles = m * k * n / figures.MULTIPLY_ADDS_PER_CYCLE[min(itemsize, 4)]
        busy = (self.rates.fitted.cube_start_cycles + cycles) * self.rates.cycle
        return PipeJob(pipes.CUBE, where, busy, (m + n) * k * itemsize)

    def product(
        self,
        where: Location,
        sizes: Sequence[float],
        block: Sequence[int],
        itemsize: int,
        sources: tuple[Area, ...],
        target: Area,
    ) -> Passes:
        """The `(m, k, n)` product of two matrices in L1, through L0 a block at a time."""
        counts = [math.ceil(size / most - 1e-9) for size, most in zip(sizes, block, strict=True)]
        m, k, n = (size / count for size, count in zip(sizes, counts, strict=True))
        work: Work = ()
        for name, rows, most, rate in (
            ("L0A", m, block[0], figures.TO_L0A),
            ("L0B", n, block[2], figures.TO_L0B),
        ):
            fits_twice = 2 * padded(most) * padded(block[1]) * itemsize <= self.rates.chip.l0ab
            load = self.on_chip(pipes.MTE1, where, padded(rows) * padded(k) * itemsize, rate)
            work += Swap(name, 1 + fits_twice), load._replace(reads=sources, writes=(Area(name),))
        product = self.cube(where, m, k, n, itemsize)
        product = product._replace(reads=(Area("L0A"), Area("L0B")), writes=(target,))
        return Passes(math.prod(counts), (*work, product))


class PipeUse(NamedTuple):
    """Busy time, on average over the cores in use, and bytes, in total."""

    microseconds: float = 0.0
    nbytes: int = 0


@dataclass(frozen=True)
class Pricing:
    """A whole call, in either language."""

    on_cores: float  # If the memory kept up with the pipes.
    launch: float
    tally: pipes.Tally
    cores: dict[str, int]  # In use, of each kind.
    occupied: float  # The share of the time that the cores of the busier kind have work.
    peaks: dict[str, int]
    showcase: Work  # What one core does, for the timeline.
    rates: Rates
    staged: dict[str, int]  # The part of each peak that grows with a loop's step.

    @property
    def issue(self) -> float:
        return Pricer(self.rates).issue

    @functools.cached_property
    def pipes(self) -> dict[str, PipeUse]:
        uses = self._uses(1)
        return {pipe: uses[pipe] for pipe in pipes.PIPES if pipe in uses}

    @functools.cached_property
    def lines(self) -> dict[Location, PipeUse]:
        return dict(sorted(self._uses(0).items()))

    def _uses(self, field: int) -> dict[Any, PipeUse]:
        totals: dict[Any, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
        for key, time in self.tally.times.items():
            totals[key[field]][0] += time / self.cores[key[2]]
            totals[key[field]][1] += self.tally.nbytes[key]
        return {key: PipeUse(time, round(nbytes)) for key, (time, nbytes) in totals.items()}

    @property
    def spread_out(self) -> float:
        """The time if no core were ever idle."""
        launch = self.launch + self.rates.launch(1) - self.rates.launch(self.share_of_cores)
        return launch + max(self.on_cores * self.occupied, self.memory)

    @property
    def share_of_cores(self) -> float:
        return max((n / self.rates.cores(unit) for unit, n in self.cores.items()), default=0)

    @property
    def hbm(self) -> float:
        moved = self.tally.transfer
        return moved.from_hbm / figures.HBM_READS + moved.to_hbm / figures.HBM_PEAK

    @property
    def l2(self) -> float:
        return (self.tally.transfer.from_l2 + self.tally.transfer.to_l2) / self.rates.l2

    @property
    def memory(self) -> float:
        """The least time in which GM can serve all the cores. Stores go on beside HBM's reads."""
        return max(self.hbm + self.tally.transfer.from_l2 / self.rates.l2, self.l2)

    @property
    def microseconds(self) -> float:
        return self.launch + max(self.on_cores, self.memory)
