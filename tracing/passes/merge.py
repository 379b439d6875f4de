"""Store merging: neighbouring stores of one expression, such as a main part and its tail, join.

y[0:32] = exp(x[0:32]); y[32:35] = exp(x[32:35])    becomes    y[0:35] = exp(x[0:35])
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..analysis.overlap import clears_itself
from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import reads, writes
from ..ir.scalars import Value
from ..ir.shapes import replaced
from ..jaxprs.axes import axes_of, resize
from .forward import operand_key
from .widen import CannotWiden, ValueAxis, Widener, inputs, slice_along, sources, stored_axes


@dataclass
class _StoreRun:
    """Stores that continue one another along `axis`, covering `lanes` so far."""

    stores: list[ir.Store]
    axis: int = 0
    lanes: int = 0
    loads: set[ir.Statement] = field(default_factory=set)


def merge_stores(block: ir.Block, outer: Mapping[Value, ir.Statement]) -> ir.Block:
    merger = _Merger(block, outer)
    runs: dict[ir.Buffer, list[_StoreRun]] = {}
    for store in block:
        if isinstance(store, ir.Store):
            own = runs.setdefault(store.window.buffer, [])
            if not (own and merger.extend(own[-1], store)):
                own.append(_StoreRun([store]))
    replacements: dict[ir.Statement, list[ir.Statement]] = {}
    touched: set[ir.Buffer] = set()
    for buffer, own in runs.items():
        for run in own:
            # A run was checked against where the other stores stood, so it is skipped if it reads
            # a buffer whose stores have just been moved.
            sources_read = {load.window.buffer for load in run.loads if isinstance(load, ir.Load)}
            if len(run.stores) > 1 and not touched & (sources_read - {buffer}):
                replacements |= {store: [] for store in run.stores}
                replacements[run.stores[-1]] = merger.join(run)
                touched.add(buffer)
    return tuple(new for statement in block for new in replacements.get(statement, [statement]))


class _Merger:
    def __init__(self, block: ir.Block, outer: Mapping[Value, ir.Statement]) -> None:
        self.block = block
        self.positions = {statement: k for k, statement in enumerate(block)}
        self.definitions = {**outer, **{v: s for s in block for v in s.defines}}
        self.readers: dict[ir.Buffer, list[int]] = {}
        self.writers: dict[ir.Buffer, list[int]] = {}
        for position, statement in enumerate(block):
            for buffer in reads((statement,)):
                self.readers.setdefault(buffer, []).append(position)
            for buffer in writes((statement,)):
                self.writers.setdefault(buffer, []).append(position)

    def _slice(self, store: ir.Store, axis: int) -> dict[ValueAxis, Any]:
        found = slice_along(
            stored_axes(store, axis), lambda value_axis: self.definitions.get(value_axis[0])
        )
        if any(
            s is None or (isinstance(s, ir.Load) and s not in self.positions)
            for s in found.values()
        ):
            raise CannotWiden
        return found

    def extend(self, run: _StoreRun, store: ir.Store) -> bool:
        first = run.stores[0]
        for axis in [run.axis] if run.lanes else range(len(first.window.dims)):
            try:
                lanes = run.lanes or _lanes(first.window, axis)
                shift = _shift(first.window, store.window, axis)
                if not 0 < shift <= lanes or self._form(first, axis, 0) != self._form(
                    store, axis, shift
                ):
                    continue
                loads = {
                    s
                    for x in (first, store)
                    for s in self._slice(x, axis).values()
                    if isinstance(s, ir.Load)
                }
                longer = _StoreRun([*run.stores, store], axis, lanes, run.loads | loads)
                if not self._can_wait(longer, overlaps=not clears_itself(lanes, shift)):
                    continue
                longer.lanes = max(lanes, shift + _lanes(store.window, axis))
            except CannotWiden:
                continue
            vars(run).update(vars(longer))
            return True
        return False

    def _form(self, store: ir.Store, axis: int, shift: int) -> list[Any]:
        """What a store computes, whatever its length, with its windows moved back by `shift`."""
        lanes, numbers, form = _lanes(store.window, axis), dict[ValueAxis, int](), list[Any]()
        for value_axis, statement in self._slice(store, axis).items():
            along = value_axis[1]
            if isinstance(statement, ir.Load):
                entry: Any = _placed(statement.window, along, shift)
            else:
                pairs: Any = list(
                    zip(inputs(statement), sources(statement, value_axis), strict=True)
                )
                args = [operand_key(x) if k is None else ("lanes", numbers[x, k]) for x, k in pairs]
                is_cut = ir.has_role(statement, ir.Role.PREFIX)
                if is_cut and replaced(pairs[0][0].shape, along, 0) == replaced(
                    value_axis[0].shape, along, 0
                ):
                    numbers[value_axis] = numbers[pairs[0]]
                    continue
                entry = (args, _operation(statement, value_axis, lanes))
            if value_axis[0].shape[along] < lanes:
                raise CannotWiden
            numbers[value_axis] = len(form)
            form.append(entry)
        operands = [
            numbers.get((x, axis), x) if isinstance(x, Value) else operand_key(x)
            for x in (store.value, store.mask)
        ]
        return [*form, operands, store.mode, _placed(store.window, axis, shift)]

    def _can_wait(self, run: _StoreRun, overlaps: bool) -> bool:
        """Whether all of the run can load and store at the place of its last store."""
        first, last = run.stores[0], self.positions[run.stores[-1]]
        target, own = first.window.buffer, {self.positions[store] for store in run.stores}
        if overlaps and first.mode != "set":
            return False
        start = min(own)
        for load in run.loads:
            assert isinstance(load, ir.Load)
            since, buffer = self.positions[load], load.window.buffer
            if any(since < k < last and k not in own for k in self.writers.get(buffer, ())):
                return False
        in_place = [
            s
            for s in self._slice(first, run.axis).items()
            if isinstance(s[1], ir.Load) and s[1].window.buffer is target
        ]
        placed = _placed(first.window, run.axis, 0)
        if any(
            overlaps or _placed(load.window, along, 0) != placed for (_, along), load in in_place
        ):
            return False
        allowed = own | {self.positions[load] for load in run.loads}
        others = (*self.readers.get(target, ()), *self.writers[target])
        return not any(start < k < last and k not in allowed for k in others)

    def join(self, run: _StoreRun) -> list[ir.Statement]:
        first, widener = run.stores[0], Widener(run.lanes)
        widener.widen_all(first, run.axis, self._slice(first, run.axis), widener.window)
        return widener.statements


def _lanes(window: ir.Window, axis: int) -> int:
    valid = window.dims[axis].valid
    if not isinstance(valid, int) or window.indices:
        raise CannotWiden
    return valid


def _shift(a: ir.Window, b: ir.Window, axis: int) -> int:
    """How many lanes along a dim `b` starts after `a`."""
    dim = a.dims[axis]
    if (a.frame, len(a.dims)) != (b.frame, len(b.dims)) or not dim.stride:
        raise CannotWiden
    gap = b.offsets[dim.axis] - a.offsets[dim.axis]
    alone = all(other.axis != dim.axis or other.size == 1 for other in a.dims if other is not dim)
    if not isinstance(gap, int) or gap % dim.stride or not alone:
        raise CannotWiden
    return gap // dim.stride


def _placed(window: ir.Window, axis: int, shift: int) -> ir.Window:
    if window.indices:
        raise CannotWiden
    dim = window.dims[axis]
    offsets = replaced(window.offsets, dim.axis, window.offsets[dim.axis] - shift * dim.stride)
    return replace(
        window, offsets=offsets, dims=replaced(window.dims, axis, dim._replace(size=0, valid=0))
    )


def _operation(statement: ir.Mask | ir.Compute, value_axis: ValueAxis, lanes: int) -> Any:
    value, axis = value_axis
    if isinstance(statement, ir.Mask):
        if not scalars.proves_le(lanes, statement.valid[axis]):
            raise CannotWiden
        return (
            replaced(statement.valid, axis, 0),
            operand_key(statement.fill),
            statement.is_optional,
        )
    which = statement.results.index(value)
    jaxpr = resize(statement.jaxpr, {axes_of(statement.jaxpr).outputs[which][axis]: 2})
    return which, axis, _text(jaxpr), [operand_key(np.asarray(const)) for const in jaxpr.consts]


_text = functools.lru_cache(maxsize=1024)(str)
