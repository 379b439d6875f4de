"""Loop vectorisation: a loop over tiles becomes one expression over all of them, tail included.

for i < 4: y[8 * i : 8 * i + 8] = exp(x[8 * i : 8 * i + 8])    becomes    y[0:32] = exp(x[0:32])
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ..analysis.independence import Footprint
from ..ir import program as ir
from ..ir import scalars
from ..ir.scalars import INT32_MAX, Index, Value
from . import sums
from .widen import (
    CannotWiden,
    ValueAxis,
    Widener,
    inputs,
    is_uniform,
    slice_along,
    sources,
    stored_axes,
)


def collapse(
    loop: ir.For,
    boxes: Mapping[ir.Buffer, Footprint],
    definitions: Mapping[Value, ir.Statement],
    max_bytes: int,
) -> ir.Block | None:
    """The statements that do all of an independent loop at once, or None.

    None too if that would make a temporary of more than `max_bytes`.
    """
    if not all(isinstance(s, ir.Load | ir.Compute | ir.Mask | ir.Store) for s in loop.body):
        return None
    try:
        return _Collapse(loop, boxes, definitions, max_bytes).run()
    except CannotWiden:
        return None


class _Collapse:
    def __init__(
        self,
        loop: ir.For,
        boxes: Mapping[ir.Buffer, Footprint],
        definitions: Mapping[Value, ir.Statement],
        max_bytes: int,
    ) -> None:
        assert isinstance(loop.count, int)
        self.loop, self.count, self.boxes, self.max_bytes = loop, loop.count, boxes, max_bytes
        self.definitions = {**definitions, **{v: s for s in loop.body for v in s.defines}}
        self.varying = {loop.index}
        for statement in loop.body:
            if not self.varying.isdisjoint(ir.values_read(statement)):
                self.varying.update(statement.defines)
        # What replaces each statement, so that loads and stores keep their order.
        self.replacements: dict[ir.Statement, list[ir.Statement]] = {s: [] for s in loop.body}

    def run(self) -> ir.Block:
        for statement in self.loop.body:
            if statement.defines and statement.defines[0] not in self.varying:
                self.replacements[statement].append(statement)
        for store in self.loop.body:
            if isinstance(store, ir.Store):
                box = self.boxes.get(store.window.buffer)
                if box is None:
                    raise CannotWiden
                self._sum(store) if box.is_summed else self._map(store)
        return tuple(new for group in self.replacements.values() for new in group)

    def _map(self, store: ir.Store) -> None:
        axis, tile = self._moving_dim(store.window)
        widener = Widener(self._total(store.window.valid[axis], tile))
        value_axes = stored_axes(store, axis)
        self._require_fixed(
            x for x in (store.value, store.mask) if all(x is not v for v, _ in value_axes)
        )
        self._widen(widener, value_axes, tile, store)
        widener.widen_store(store, axis, self._window(widener, store.window, axis, tile))
        self._place(widener, store)

    def _sum(self, store: ir.Store) -> None:
        """Sums of sums, or of matrix products, are one longer sum or product."""
        self._require_fixed([*store.window.operands, store.mask])
        term = self.definitions.get(store.value) if isinstance(store.value, Value) else None
        axes = sums.summed_axes(term.jaxpr) if isinstance(term, ir.Compute) else None
        if not isinstance(term, ir.Compute) or axes is None:
            raise CannotWiden
        value_axes = [
            (x, axis) for x, axis in zip(term.args, axes, strict=True) if isinstance(x, Value)
        ]
        if len(value_axes) != len(axes):
            raise CannotWiden
        tile = value_axes[0][0].shape[axes[0]]
        widener = Widener(max(self._nonzero_terms(value_axis, tile) for value_axis in value_axes))
        self._widen(widener, value_axes, tile, store)
        total = Value(term.results[0].shape, term.results[0].dtype)
        jaxpr = sums.with_longer_sum(term.jaxpr, axes, widener.size)
        args = tuple(widener.widened[value_axis] for value_axis in value_axes)
        widener.emit(replace(term, results=(total,), jaxpr=jaxpr, args=args))
        widener.emit(replace(store, value=total))
        self._place(widener, store)

    def _nonzero_terms(self, value_axis: ValueAxis, tile: int) -> int:
        mask = self.definitions.get(value_axis[0])
        if isinstance(mask, ir.Mask) and mask.fill == 0 and not mask.is_optional:
            return self._total(mask.valid[value_axis[1]], tile)
        return self._total(tile, tile)

    def _definition(self, value_axis: ValueAxis) -> ir.Statement | None:
        statement = self.definitions.get(value_axis[0])
        return (
            statement
            if value_axis[0] in self.varying or is_uniform(statement, value_axis)
            else None
        )

    def _widen(self, widener: Widener, roots: list[ValueAxis], tile: int, user: ir.Store) -> None:
        for value_axis, statement in slice_along(roots, self._definition).items():
            value, axis = value_axis
            widener.at = user.site
            if value.shape[axis] < tile:
                raise CannotWiden
            if isinstance(statement, ir.Load):
                window = self._window(widener, statement.window, axis, tile)
                widener.widen_load(statement, axis, window)
                # A load must keep its order among the stores. Computations can wait for their user.
                self._place(widener, statement, only_last=True)
            elif statement is None:
                widener.repeat(value_axis, tile)
            else:
                pairs = zip(inputs(statement), sources(statement, value_axis), strict=True)
                self._require_fixed(operand for operand, follows in pairs if follows is None)
                self._require_small(value_axis, widener.size)
                if isinstance(statement, ir.Mask):
                    self._require_fixed(n for k, n in enumerate(statement.valid) if k != axis)
                    valid = min(self._total(statement.valid[axis], tile), widener.size)
                    widener.widen_mask(statement, axis, valid)
                elif isinstance(statement, ir.Compute):
                    widener.widen_compute(statement, value_axis)

    def _require_small(self, value_axis: ValueAxis, length: int) -> None:
        value, axis = value_axis
        size = math.prod(value.shape) // value.shape[axis] * length
        if size * value.dtype.itemsize > self.max_bytes:
            raise CannotWiden

    def _place(self, widener: Widener, at: ir.Statement, only_last: bool = False) -> None:
        start = len(widener.statements) - 1 if only_last else 0
        self.replacements[at] += widener.statements[start:]
        del widener.statements[start:]

    def _require_fixed(self, operands: Iterable[object]) -> None:
        for operand in operands:
            values = (
                scalars.values_in(operand) if isinstance(operand, scalars.IndexExpr) else [operand]
            )
            if any(isinstance(value, Value) and value in self.varying for value in values):
                raise CannotWiden

    def _slopes(self, window: ir.Window) -> list[tuple[int, Index]]:
        forms = [scalars.affine_in(at, self.loop.index) for at in window.offsets]
        if window.indices or None in forms:
            raise CannotWiden
        return [form for form in forms if form is not None]

    def _moving_dim(self, window: ir.Window) -> tuple[int, int]:
        """The dim that successive iterations continue, and its lanes in each."""
        slopes = self._slopes(window)
        for k, dim in enumerate(window.dims):
            tile = scalars.bounds(dim.valid)[1]
            if 0 < tile * dim.stride == slopes[dim.axis][0]:
                return k, tile
        raise CannotWiden

    def _window(self, widener: Widener, window: ir.Window, axis: int, tile: int) -> ir.Window:
        slopes, dim = self._slopes(window), window.dims[axis]
        expected = [tile * dim.stride * (k == dim.axis) for k in range(len(slopes))]
        if [slope for slope, _ in slopes] != expected:
            raise CannotWiden
        window = widener.window(replace(window, offsets=tuple(rest for _, rest in slopes)), axis)
        self._require_fixed(window.operands)
        return window

    def _total(self, valid: Index, tile: int) -> int:
        """The valid lanes of all iterations, if only the last tile can be short."""
        index = self.loop.index
        earlier = scalars.symbol(Value((), np.int32, (0, self.count - 2)))
        last = scalars.substitute(valid, {index: self.count - 1})
        if not (
            isinstance(last, int)
            and scalars.proves_le(tile, scalars.substitute(valid, {index: earlier}))
        ):
            raise CannotWiden
        total = tile * (self.count - 1) + min(last, tile)
        if total > INT32_MAX:
            raise CannotWiden
        return total
