"""Race detection with shadow memory, which notes who last wrote and first read each element.

Every iteration of a loop that is marked parallel starts a new tick of one clock. An access is
stamped with the tick and the number of its statement. It races with the present access if its
tick lies in this run of such a loop, but before the current iteration:

    for i (parallel): y[i : i + 2] = ...    finds, at i = 1, the stamp of i = 0 on y[1]

The same stamps tell which elements of an output were never written.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..analysis.independence import Obstacle, footprints
from ..analysis.slices import Dependences
from ..ir import scalars
from ..ir.effects import reads, writes
from ..ir.errors import Location
from ..ir.program import (
    REGISTER,
    Buffer,
    For,
    Level,
    Load,
    Operand,
    Program,
    Store,
    Window,
    accesses,
    walk,
)
from ..ir.scalars import INT32_MAX, Index, Value
from .findings import Finding, elements_of
from .ledger import INT32, Ledger
from .taint import largest_where


class _WatchedLoop(NamedTuple):
    """A running loop that claims independence, and the buffers that could belie it."""

    loop: For
    shared: frozenset[Buffer]
    first_tick: Index
    tick: Index


class History:
    def __init__(self, ledger: Ledger, program: Program, outputs: list[Buffer]) -> None:
        self._ledger, self._program = ledger, program
        watched = (
            s for s in accesses(program.body) if s.window.buffer.scope.level is not Level.SCALAR
        )
        self._accesses = [None, *watched]
        self._numbers = {access: number for number, access in enumerate(self._accesses)}
        self._period = len(self._accesses)
        self._clock = Window.whole(Buffer("clock", (), INT32, REGISTER))
        self._watched: list[_WatchedLoop] = []
        self.writers = {buffer: self._stamps(buffer) for buffer in outputs}
        self._readers: dict[Buffer, Buffer] = {}

    @staticmethod
    def _stamps(buffer: Buffer) -> Buffer:
        return Buffer(f"{buffer.name} stamps", buffer.shape, INT32, buffer.scope)

    def line_of(self, stamp: int) -> Location | None:
        access = self._accesses[stamp % self._period]
        return None if access is None else access.site.where

    def _now(self) -> Index:
        value = self._ledger.load(self._clock)
        value.lo, value.hi = 0, INT32_MAX // self._period - 1
        return scalars.symbol(value)

    def begin(self, loop: For, live: frozenset[Buffer]) -> Callable[[], Any]:
        """Call before a loop; enter what it returns around the loop's body."""
        levels = (Level.GLOBAL,) if loop.kind == "cores" else (Level.GLOBAL, Level.LOCAL)
        shared = frozenset(b for b in writes(loop.body) if b in live and b.scope.level in levels)
        if loop.kind == "serial" or not shared or not isinstance(footprints(loop, live), Obstacle):
            return contextlib.nullcontext
        for buffer in (b for b in writes(loop.body) if b in shared):
            self.writers.setdefault(buffer, self._stamps(buffer))
            if buffer in reads(loop.body):
                self._readers.setdefault(buffer, self._stamps(buffer))
        return functools.partial(self._iteration, loop, shared, self._now() + 1)

    @contextlib.contextmanager
    def _iteration(self, loop: For, shared: frozenset[Buffer], first_tick: Index) -> Iterator[None]:
        ledger, tick = self._ledger, self._now() + 1
        last = INT32_MAX // self._period - 1
        cause = f"Races are checked for the first {last} parallel iterations only."
        limit = Finding("rule", cause, "Check a smaller size.", loop.site.where, is_error=False)
        ledger.note(scalars.less(last, tick), lambda: limit)
        tick = scalars.minimum(tick, last)
        ledger.store(self._clock, tick)
        self._watched.append(_WatchedLoop(loop, shared, first_tick, tick))
        yield
        self._watched.pop()

    def follow(self, access: Load | Store) -> None:
        """Called before a load or store takes effect."""
        ledger, window, buffer = self._ledger, access.window, access.window.buffer
        loops = [watched for watched in self._watched if buffer in watched.shared]
        for watched in loops:
            self._check(access, watched, self.writers[buffer])
            if isinstance(access, Store) and buffer in self._readers:
                self._check(access, watched, self._readers[buffer])
        if isinstance(access, Store) and buffer in self.writers:
            stamp = (self._now() if loops else 0) * self._period + self._numbers[access]
            ledger.store(replace(window, buffer=self.writers[buffer]), stamp, access.mask)
        elif isinstance(access, Load) and loops:
            dims = tuple(
                d._replace(valid=n) for d, n in zip(window.dims, access.lanes_used, strict=True)
            )
            stamps = replace(window, buffer=self._readers[buffer], dims=dims)
            stamp, since = (
                self._now() * self._period + self._numbers[access],
                loops[0].first_tick * self._period,
            )
            ledger.store(
                stamps, ledger.compute("stamps", _earliest, ledger.load(stamps), stamp, since)
            )

    def _check(self, access: Load | Store, watched: _WatchedLoop, history: Buffer) -> None:
        ledger, window = self._ledger, access.window
        stamps = ledger.load(replace(window, buffer=history))
        span = watched.first_tick * self._period, watched.tick * self._period
        if isinstance(access, Load):
            active = ledger.active(window, access.lanes_used)
        else:
            active = ledger.active(window, window.valid, access.mask)
            active = self._without_harmless(access, stamps, active)
        racing = ledger.compute("race", _between, stamps, *span, active)

        def witnesses() -> list[Operand]:
            stamp = ledger.compute("race", largest_where, stamps, racing)
            return [*ledger.extent(window, racing), stamp, watched.first_tick]

        ledger.note(
            ledger.any(racing), functools.partial(self._describe, access, watched.loop), witnesses
        )

    def _without_harmless(self, store: Store, stamps: Value, active: Value) -> Value:
        """Storing the value that is there already is no race, nor is adding to another's sum."""
        ledger = self._ledger
        if store.mode == "set":
            return ledger.compute("race", _changes, ledger.load(store.window), store.value, active)
        sums = np.array([isinstance(a, Store) and a.mode == store.mode for a in self._accesses])
        return ledger.compute("race", _not_among, stamps, sums, active)

    def _describe(
        self, access: Load | Store, loop: For, first: int, last: int, stamp: int, first_tick: int
    ) -> Finding:
        buffer, other = access.window.buffer, self._accesses[stamp % self._period]
        unit = "core" if loop.kind == "cores" else "iteration"
        is_innermost = all(s.kind == "serial" for s in walk(loop.body) if isinstance(s, For))
        who = (
            f"{unit} {stamp // self._period - first_tick}" if is_innermost else f"an earlier {unit}"
        )
        verbs = ["reads" if isinstance(a, Load) else "writes" for a in (access, other)]
        how = " with other values" if verbs == ["writes"] * 2 else ""
        elements = elements_of(buffer, first, last)
        cause = f"A race: this {verbs[0]} {elements}, which {who} {verbs[1]}{how}."
        fix = f"Give each {unit} elements of its own, or add with an atomic add."
        if loop.kind == "parallel":
            fix += " Or drop parallel=True."
        where = access.site.where
        return Finding(
            "race", cause, fix, where, True, buffer.name, (first, last), (), self.line_of(stamp)
        )

    def writer_at(self, buffer: Buffer, place: Index) -> Index:
        return self._ledger.element(
            Window.box(self.writers[buffer], (place,), (1,), frame=(buffer.size,))
        )

    def check_filled(self, buffer: Buffer, may_be_a_cache: bool) -> None:
        """At the end of the run, for an output that the kernel does not also read or add to."""
        stores = [a for a in self._accesses if isinstance(a, Store) and a.window.buffer is buffer]
        if buffer in reads(self._program.body) or any(
            s.mode != "set" or s.window.indices for s in stores
        ):
            return
        # An argument that is written where another's data says is a cache, and keeps the rest.
        offsets = (at for store in stores for at in store.window.offsets)
        sources = Dependences(self._program).backward_slice(offsets) & set(self._program.parameters)
        if may_be_a_cache and any(source.shape for source in sources):
            return
        ledger, whole = self._ledger, Window.whole(self.writers[buffer], (buffer.size,))
        never = ledger.compute("never", jnp.logical_not, ledger.load(whole))
        where = (stores[-1].site if stores else ledger.site()).where

        def witnesses() -> list[Operand]:
            return [*ledger.extent(whole, never), ledger.compute("count", jnp.count_nonzero, never)]

        def describe(first: int, last: int, count: int) -> Finding:
            among = "" if count == last - first + 1 else f"{count} among "
            cause = f"The kernel never writes {among}{elements_of(buffer, first, last)}."
            fix = "Check the loops' bounds and the tail, unless the old values are meant to stay."
            return Finding("unfilled", cause, fix, where, False, buffer.name, (first, last))

        ledger.note(ledger.any(never), describe, witnesses)


def _earliest(old: Array, stamp: Array, since: Array) -> Array:
    return jnp.where(old >= since, old, stamp).astype(INT32)


def _between(stamps: Array, start: Array, stop: Array, active: Array) -> Array:
    return active & (stamps >= start) & (stamps < stop)


def _changes(old: Array, new: Array, active: Array) -> Array:
    new = new.astype(old.dtype)
    if jnp.issubdtype(old.dtype, jnp.floating) and old.dtype.itemsize > 1:
        old, new = (
            lax.bitcast_convert_type(x, np.dtype(f"u{old.dtype.itemsize}")) for x in (old, new)
        )
    return active & (old != new)


def _not_among(stamps: Array, listed: Array, active: Array) -> Array:
    return active & ~listed[stamps % len(listed)]
