"""Dependence analysis of a loop, by the box of each buffer that an iteration touches.

A written box must move, along some axis, by at least its own length in each iteration:

    for i: y[8 * i : 8 * i + 8] = ...    is independent, and with 8 * i + 9 it is not

An author's `parallel=True` or `block_num` is never taken on trust.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import writes
from ..ir.errors import Location
from ..ir.scalars import Index, IndexExpr, Value
from ..ir.windows import with_rows
from .overlap import clears_itself


class Obstacle(NamedTuple):
    """Why a loop must run in order. `buffer` is set if iterations may meet in it."""

    where: Location
    reason: str
    buffer: ir.Buffer | None = None


class MovingRange(NamedTuple):
    """Iteration `i` stays within `size` elements from `start + slope * i`."""

    start: Index
    slope: int
    size: int


@dataclass(frozen=True)
class Footprint:
    """The box of a buffer, seen as `frame`, that one iteration touches. It may overhang.

    A written one is disjoint from every other iteration's, unless it is only summed into.
    """

    buffer: ir.Buffer
    frame: tuple[int, ...]
    ranges: tuple[MovingRange, ...]
    is_written: bool = False
    is_summed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(extent.size for extent in self.ranges)

    @property
    def moves(self) -> bool:
        return any(extent.slope for extent in self.ranges)

    def relative(self, window: ir.Window, block: ir.Buffer, index: Value) -> ir.Window:
        """A window of the loop's body, as a window of a buffer that holds just this box."""
        if window.frame != self.frame and with_rows(window).frame == self.frame:
            window = with_rows(window)
        if window.frame != self.frame:
            return replace(window, buffer=block)
        pairs = zip(window.offsets, self.ranges, strict=True)
        offsets = tuple(at - r.start - scalars.symbol(index) * r.slope for at, r in pairs)
        return replace(window, buffer=block, frame=self.shape, offsets=offsets)


def footprints(loop: ir.For, live: frozenset[ir.Buffer]) -> dict[ir.Buffer, Footprint] | Obstacle:
    """The boxes of the buffers that iterations share, or what makes them depend on each other.

    `live` is what `effects.with_liveness` gives for the loop. A buffer that the body writes
    and that is not live is private to each iteration, and is left out.
    """
    if loop.until is not None:
        return Obstacle(loop.site.where, "it can end early")
    statements = list(ir.walk(loop.body))
    private = set(writes(loop.body)) - live
    accesses: dict[ir.Buffer, list[ir.Load | ir.Store]] = {}
    for statement in statements:
        if isinstance(statement, ir.Print):
            return Obstacle(statement.site.where, "it prints")
        if isinstance(statement, ir.Declare) and statement.buffer not in private:
            return Obstacle(
                statement.site.where, f"{_name(statement.buffer)} outlives its iteration"
            )
        if isinstance(statement, ir.Load | ir.Store) and statement.window.buffer not in private:
            accesses.setdefault(statement.window.buffer, []).append(statement)
    inner = ir.defined_in(loop.body)
    found = {}
    for buffer, group in accesses.items():
        footprint = _footprint(buffer, group, loop.index, inner)
        if isinstance(footprint, Obstacle):
            return footprint
        found[buffer] = footprint
    return found


def _name(buffer: ir.Buffer) -> str:
    is_scalar = buffer.scope.level is ir.Level.SCALAR
    return f"`{buffer.name}`" if buffer.name else "a scalar" if is_scalar else "a tensor"


def _footprint(
    buffer: ir.Buffer, group: list[ir.Load | ir.Store], index: Value, inner: set[Value]
) -> Footprint | Obstacle:
    stores = [access for access in group if isinstance(access, ir.Store)]
    plain = [access.window for access in group]
    box = Footprint(buffer, buffer.shape, tuple(MovingRange(0, 0, n) for n in buffer.shape))
    for windows in (list(map(with_rows, plain)), plain):
        if len({window.frame for window in windows}) > 1:
            continue
        frame = windows[0].frame
        ranges = tuple(_range(windows, axis, index, inner) for axis in range(len(frame)))
        candidate = Footprint(buffer, frame, ranges)
        if any(clears_itself(extent.size, extent.slope) for extent in ranges):
            return replace(candidate, is_written=bool(stores))
        box = candidate if windows is plain else box
    if not stores:
        return box
    # Sums may be reordered only where each step does not round to a narrow type.
    is_exact = buffer.dtype.itemsize >= 4 or buffer.dtype.kind in "iu"
    if len(stores) == len(group) and is_exact and all(store.mode == "add" for store in stores):
        return replace(box, is_written=True, is_summed=True)
    loads = [access for access in group if isinstance(access, ir.Load)]
    if loads:
        reason = f"it may read what another iteration writes to {_name(buffer)}"
        return Obstacle(loads[0].site.where, reason, buffer)
    reason = f"iterations may write the same elements of {_name(buffer)}"
    return Obstacle(stores[0].site.where, reason, buffer)


def _range(windows: Iterable[ir.Window], axis: int, index: Value, inner: set[Value]) -> MovingRange:
    shapes, lows, highs = set(), [], []
    for window in windows:
        whole = MovingRange(0, 0, window.frame[axis])
        form = scalars.affine_in(window.offsets[axis], index)
        if form is None or (window.indices and window.indices[axis] is not None):
            return whole
        slope, rest = form
        terms = rest.terms if isinstance(rest, IndexExpr) else {}
        outer = {atom: w for atom, w in terms.items() if inner.isdisjoint(atom.values)}
        base: Index = IndexExpr(outer, 0) if outer else 0
        shapes.add((slope, base))
        end = rest - base + 1 + window.last(axis) - window.offsets[axis]
        lows.append(scalars.bounds(rest - base)[0])
        highs.append(scalars.upper_bound(end))
    size = max(max(highs) - min(lows), 1)
    if len(shapes) > 1 or size >= (2 if slope else 1) * scalars.bounds(whole.size)[1]:
        return whole
    return MovingRange(base + min(lows), slope, size)
