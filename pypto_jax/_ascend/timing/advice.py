"""What to change in a kernel. Each gain comes from pricing the kernel again with that change."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...tracing.ir.errors import Location
from ..fits import TileLine
from . import jobs, pipes
from .groups import Tiling, task_shape
from .instructions import TikModel
from .jobs import Pricing
from .search import TileSearch
from .tasks import PyptoModel

Model = PyptoModel | TikModel

# The share of the whole time, or of the flawed pipe's, that a change must save to be mentioned.
_MIN_GAIN, _MIN_PIPE_GAIN = 0.02, 0.2
# In units of `PyptoModel.effort`, so that an estimate stays well under a second.
_SEARCH_EFFORT, _MAX_TRIALS, _MIN_TRIALS = 3000, 16, 3

_CHANGES = {
    jobs.MISALIGNED: "Start each row at a multiple of 512 bytes in GM: pad the tensor's last axis, "
    "and cut it at such multiples.",
    jobs.SHORT_ROWS: "Copy rows of 512 bytes or more: widen the tile's last axis.",
    jobs.SAME_ADDRESS: "Many cores ask for these addresses at once. Start each at another place, "
    "or make the block of tiles that run together nearly square.",
    jobs.BANK_CONFLICT: "Keep the operands out of one group of UB banks: start them 256 bytes "
    "further apart, and use an odd block stride.",
    jobs.SINGLE_BUFFER: "Give the loop around this tensor thread_num=2, so that copies overlap "
    "with arithmetic.",
    jobs.CACHED_ONCE: "These inputs are read once and crowd the L2 cache. Call {}.",
    jobs.SMALL_TILES: f"Fixed costs dominate. Take {jobs.GROWTH} times as much in each step of "
    "this loop.",
}


class Advice(NamedTuple):
    """With `change` made at the line `where`, the estimate is `microseconds`."""

    kind: str
    where: Location
    change: str
    microseconds: float
    gain: float  # The share of the time that it saves.


def advise(model: Model, now: Pricing) -> tuple[Advice, ...]:
    """The largest gain first. Gains do not add up."""

    def piece(kind: str, where: Location, change: str, time: float) -> Advice:
        return Advice(kind, where, change, time, 1 - time / now.microseconds)

    found = [piece(*each) for each in _of_flaws(model, now)]
    tiles = (
        [piece(*each) for each in _of_tiles(model, now)] if isinstance(model, PyptoModel) else []
    )
    for each in (piece(*each) for each in _of_loops(model, now)):
        # What a tile shape can fix needs no other change.
        if each.gain >= _MIN_GAIN + max((tile.gain for tile in tiles), default=0) * 1.25:
            found.append(each)
    return tuple(sorted(tiles + found, key=lambda each: -each.gain))


_Found = Iterator[tuple[str, Location, str, float]]


def _is_worth(time: float, now: Pricing) -> bool:
    return time <= now.microseconds * (1 - _MIN_GAIN)


def _of_flaws(model: Model, now: Pricing) -> _Found:
    flaws = {kind: lines for kind, lines in now.tally.flaws.items() if kind in _CHANGES}
    calls = ""
    if isinstance(model, PyptoModel) and now.tally.transfer.to_hbm and (once := model.read_once()):
        flaws[jobs.CACHED_ONCE] = {op.where: buffer.nbytes for buffer, op in once.items()}
        call = ".set_cache_policy(pypto.CachePolicy.NONE_CACHEABLE, True)"
        calls = " and ".join(f"`{buffer.name}{call}`" for buffer in once)
    for kind, lines in flaws.items():
        then, change = model.price(now.rates, frozenset([kind])), _CHANGES[kind].format(calls)
        if any(size > now.rates.chip.capacity(name) for name, size in then.peaks.items()):
            change += " Halve the tensors to make room."
        is_hidden = kind in (jobs.BANK_CONFLICT, jobs.MISALIGNED) and (
            now.tally.busy - then.tally.busy >= _MIN_PIPE_GAIN * sum(lines.values())
        )
        if not _is_worth(then.microseconds, now) and is_hidden:
            change += " Another pipe hides most of this cost for now."
        if _is_worth(then.microseconds, now) or is_hidden:
            yield kind, max(lines, key=lines.__getitem__), change, then.microseconds


def _of_loops(model: Model, now: Pricing) -> _Found:
    if not now.lines:
        return
    busiest = max(now.lines, key=lambda where: now.lines[where].microseconds)
    loops = model.loops_around(busiest)
    has_room = all(2 * size <= now.rates.chip.capacity(name) for name, size in now.staged.items())
    serial = [loop for loop in loops if loop.kind != "cores" and model.sample.trips[loop] > 2]
    if serial and has_room:
        time = model.price(now.rates, frozenset([jobs.SMALL_TILES])).microseconds
        if time < 0.9 * now.microseconds:
            yield jobs.SMALL_TILES, serial[-1].site.where, _CHANGES[jobs.SMALL_TILES], time
    if now.occupied < 0.8 and _is_worth(now.spread_out, now):
        where, change = model.how_to_spread(busiest, now)
        yield jobs.FEW_TASKS, where, change, now.spread_out


def _of_tiles(model: PyptoModel, now: Pricing) -> _Found:
    search = TileSearch(model, now.rates)
    search.tried[frozenset()] = now
    moves, left = search.moves(), _SEARCH_EFFORT // model.effort
    trials, advised = (
        min(max(left // max(len(moves), 1), _MIN_TRIALS), _MAX_TRIALS),
        set[TileLine](),
    )
    for lines in moves:
        is_legal = all(search.is_legal(line, {}) for line in lines)
        if advised.intersection(lines) or (left < trials and is_legal) or left < -2 * trials:
            continue
        left -= trials
        tiling = search.improve(lines, {}, trials)
        then = search.price(tiling)
        if tiling and (not is_legal or _is_worth(then.microseconds, now)):
            advised.update(lines)
            line, *others = tiling
            change = f"Write `{line.spelt(tiling[line])}`"
            change += "".join(f", here and on line {other.where.line}" for other in others[:1])
            change += "".join(f" and {other.where.line}" for other in others[1:])
            kind = _kind(search, line, tiling, now, then)
            yield (
                kind,
                line.where,
                change + ("." if is_legal else ", which fits."),
                then.microseconds,
            )


def _kind(search: TileSearch, line: TileLine, tiling: Tiling, now: Pricing, then: Pricing) -> str:
    ops = search.ops[line]
    misfits = [each for op in ops for each in op.misfits(op.tile, now.rates.chip)]
    if misfits:
        is_large = any(each.memory or "over the limit" in each.cause for each in misfits)
        return jobs.LARGE_TILES if is_large else jobs.BROKEN_RULE
    wheres = {op.where for op in ops}

    def fixes(flaw: str) -> bool:
        before, after = (wheres.intersection(p.tally.flaws.get(flaw, ())) for p in (now, then))
        return bool(before) and not after

    old, new = (max(math.prod(task_shape(op, each)) for op in ops) for each in ({}, tiling))
    if fixes(jobs.SPLIT_REDUCTION):
        return jobs.SPLIT_REDUCTION
    unit = pipes.VECTOR if line.rank else pipes.CUBE
    if new < old:
        return jobs.FEW_TASKS if then.cores[unit] > now.cores[unit] else jobs.LARGE_TILES
    if new > old:
        return jobs.SMALL_TILES
    return next(filter(fixes, (jobs.MISALIGNED, jobs.SHORT_ROWS)), jobs.TILE_SHAPE)
