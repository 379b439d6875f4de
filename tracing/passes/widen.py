"""Widening, as in a vectoriser: rebuild an expression with one of its axes at another length.

This works where each statement of the backward slice is pointwise along that axis:

    a = x[0:8]; b = exp(a)    widened to 32 is    a = x[0:32]; b = exp(a)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..ir.program import Compute, Load, Mask, Role, Statement, Store, Window
from ..ir.scalars import Index, Value
from ..ir.shapes import cdiv, replaced
from ..jaxprs.axes import axes_of, resize
from .builder import BlockBuilder

# A value, and which of its axes is being widened.
ValueAxis = tuple[Value, int]


class CannotWiden(Exception):
    """The expression mixes lanes along the axis, or treats them unequally."""


def stored_axes(store: Store, axis: int) -> list[ValueAxis]:
    """The operands of a store that have the store's lanes along `axis`."""
    operands = (store.value, store.mask)
    size = store.window.shape[axis]
    if any(isinstance(x, np.ndarray) and x.shape[axis : axis + 1] == (size,) for x in operands):
        raise CannotWiden
    return [(x, axis) for x in operands if isinstance(x, Value) and x.shape[axis] == size]


def sources(statement: Statement, value_axis: ValueAxis) -> list[int | None]:
    """For each operand of a Compute, or the source of a Mask, its axis behind `value_axis`."""
    value, axis = value_axis
    if isinstance(statement, Mask):
        return [axis]
    assert isinstance(statement, Compute)
    if statement.role is Role.PREFIX and _is_prefix_along(statement, axis):
        return [axis]
    axes = axes_of(statement.jaxpr)
    label = axes.outputs[statement.results.index(value)][axis]
    if label not in axes.free or any(label not in labels for labels in axes.outputs):
        raise CannotWiden
    return [labels.index(label) if label in labels else None for labels in axes.inputs]


def _is_prefix_along(compute: Compute, axis: int) -> bool:
    source: Any = compute.args[0]
    return replaced(source.shape, axis, 0) == replaced(compute.results[0].shape, axis, 0)


def inputs(statement: Statement) -> tuple[Any, ...]:
    return (statement.source,) if isinstance(statement, Mask) else statement.operands


def slice_along(
    roots: Iterable[ValueAxis], definition: Callable[[ValueAxis], Statement | None]
) -> dict[ValueAxis, Statement | None]:
    """The axes behind `roots`, operands before their users. None marks a leaf."""
    found: dict[ValueAxis, Statement | None] = {}
    stack = [(value_axis, False) for value_axis in roots][::-1]
    while stack:
        value_axis, is_ready = stack.pop()
        statement = definition(value_axis)
        if is_ready or statement is None or isinstance(statement, Load):
            found.setdefault(value_axis, statement)
        elif value_axis not in found:
            stack.append((value_axis, True))
            for operand, axis in zip(
                inputs(statement), sources(statement, value_axis), strict=True
            ):
                if axis is not None and not isinstance(operand, Value):
                    raise CannotWiden
                if axis is not None:
                    stack.append(((operand, axis), False))
    return found


class Widener(BlockBuilder):
    """Emits widened copies of statements. `widened` maps each axis to its new value."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.widened: dict[ValueAxis, Value] = {}

    def _result(self, value: Value, axis: int) -> Value:
        self.widened[value, axis] = new = Value(replaced(value.shape, axis, self.size), value.dtype)
        return new

    def window(self, window: Window, axis: int, valid: Index | None = None) -> Window:
        dim = window.dims[axis]._replace(
            size=self.size, valid=self.size if valid is None else valid
        )
        return replace(window, dims=replaced(window.dims, axis, dim))

    def widen_load(self, load: Load, axis: int, window: Window) -> None:
        self.emit(replace(load, result=self._result(load.result, axis), window=window))

    def widen_mask(self, mask: Mask, axis: int, valid: Index) -> None:
        source = self.widened[mask.source, axis]  # type: ignore[index]
        result = self._result(mask.result, axis)
        self.emit(
            replace(mask, result=result, source=source, valid=replaced(mask.valid, axis, valid))
        )

    def widen_compute(self, compute: Compute, value_axis: ValueAxis) -> None:
        if value_axis in self.widened:
            return
        pairs: Any = zip(compute.args, sources(compute, value_axis), strict=True)
        args = tuple(x if axis is None else self.widened[x, axis] for x, axis in pairs)
        if compute.role is Role.PREFIX and _is_prefix_along(compute, value_axis[1]):
            self.widened[value_axis] = args[0]
            return
        axes = axes_of(compute.jaxpr)
        label = axes.outputs[compute.results.index(value_axis[0])][value_axis[1]]
        outputs = zip(compute.results, axes.outputs, strict=True)
        results = tuple(self._result(value, labels.index(label)) for value, labels in outputs)
        jaxpr = resize(compute.jaxpr, {label: self.size})
        self.emit(replace(compute, results=results, jaxpr=jaxpr, args=args))

    def _widen(
        self,
        statement: Any,
        value_axis: ValueAxis,
        window_for: Callable[[Window, int], Window],
        valid_for: Callable[[Index], Index],
    ) -> None:
        axis = value_axis[1]
        if isinstance(statement, Load):
            self.widen_load(statement, axis, window_for(statement.window, axis))
        elif isinstance(statement, Mask):
            self.widen_mask(statement, axis, valid_for(statement.valid[axis]))
        else:
            self.widen_compute(statement, value_axis)

    def widen_needed(
        self,
        statement: Statement,
        needed: Mapping[ValueAxis, Any],
        window_for: Callable[[Window, int], Window],
        valid_for: Callable[[Index], Index],
    ) -> None:
        """Widen one statement of a loop's body along each axis that `slice_along` has for it."""
        whole = replace(statement, used=()) if isinstance(statement, Load) else statement
        for value_axis in (value_axis for value_axis, s in needed.items() if s is statement):
            self._widen(whole, value_axis, window_for, valid_for)

    def widen_all(
        self,
        store: Store,
        axis: int,
        value_axes: Mapping[ValueAxis, Any],
        window_for: Callable[[Window, int], Window],
    ) -> None:
        """Widen a store and its slice, which has no leaves and no padding along the axis."""
        for value_axis, statement in value_axes.items():
            self._widen(statement, value_axis, window_for, lambda _: self.size)
        self.widen_store(store, axis, window_for(store.window, axis))

    def repeat(self, value_axis: ValueAxis, period: int) -> None:
        """Widen a value that is the same for every tile, by repeating its first lanes."""
        value, axis = value_axis
        self.widened[value_axis] = self.compute(
            "repeat", _repeat, value, axis=axis, period=period, size=self.size
        )

    def widen_store(self, store: Store, axis: int, window: Window) -> None:
        value_axes: Mapping[Any, Value] = {
            v: self.widened[v, k] for v, k in stored_axes(store, axis)
        }

        def pick(operand: Any) -> Any:
            return value_axes.get(operand, operand) if isinstance(operand, Value) else operand

        self.emit(replace(store, window=window, value=pick(store.value), mask=pick(store.mask)))


def _repeat(x: Array, axis: int, period: int, size: int) -> Array:
    x = x[(*[slice(None)] * axis, slice(period))]
    if period == 1:
        return jnp.broadcast_to(x, replaced(x.shape, axis, size))
    repeated = jnp.tile(x, replaced([1] * x.ndim, axis, cdiv(size, period)))
    return repeated[(*[slice(None)] * axis, slice(size))]


def is_uniform(statement: Statement | None, value_axis: ValueAxis) -> bool:
    """Whether a statement makes the same lanes all along the axis, as a fill does."""
    try:
        return isinstance(statement, Compute) and set(sources(statement, value_axis)) <= {None}
    except CannotWiden:
        return False
