"""Run each statement as it is emitted, on the data that Values and Buffers hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.typing import DTypeLike

from ..ir import scalars
from ..ir.errors import KernelError
from ..ir.program import (
    REGISTER,
    Buffer,
    Compute,
    Declare,
    Load,
    Mask,
    Operand,
    Print,
    Statement,
    Store,
    StoreMode,
    Trap,
    Window,
)
from ..ir.scalars import Index, Value
from ..jaxprs.dtypes import width_for
from ..replay import memory
from ..replay.evaluate import evaluate, index_dtype
from ..replay.exact import Ops
from ..replay.wide_gradients import repeating_in_fp32, widened
from .emitter import Emitter
from .forks import require_working_jax


class Contents(Protocol):
    """What `Buffer.data` holds in eager mode."""

    def read(self) -> Any: ...

    def write(self, array: Array) -> None: ...


class Held:
    """Contents that are a JAX array or a tracer. Loads of a tracer share one `wide` copy."""

    def __init__(self, array: Any) -> None:
        self.write(array)

    def read(self) -> Any:
        if not isinstance(self.array, jax.core.Tracer) and self.array.is_deleted():
            raise KernelError(
                "The JAX array behind this Tensor was donated to an in-place update.",
                "Use the Tensor or the array that the update returned, or wrap a copy.",
            )
        return self.array

    def write(self, array: Array) -> None:
        self.array = array
        self.wide = widened(array) if isinstance(array, jax.core.Tracer) else None


class Eager(Emitter):
    """No two buffers ever share one array here, so any of them may be donated."""

    def emit(self, statement: Statement) -> None:
        require_working_jax()
        match statement:
            case Declare(buffer=buffer):
                with width_for(buffer.dtype):
                    buffer.data = Held(jnp.zeros(buffer.shape, buffer.dtype))
            case Load(result=result, window=window):
                result.data = _load(window)
            case Store():
                _store(statement)
            case Compute(jaxpr=jaxpr):
                with width_for(*(aval.dtype for aval in (*jaxpr.in_avals, *jaxpr.out_avals))):
                    pairs = zip(statement.args, jaxpr.in_avals, strict=True)
                    args = [_operand(x, aval.dtype) for x, aval in pairs]
                    is_traced = any(isinstance(arg, jax.core.Tracer) for arg in args)
                    arrays = _compiled(repeating_in_fp32(jaxpr) if is_traced else jaxpr)(*args)
                for result, array in zip(statement.results, arrays, strict=True):
                    result.data = array
            case Mask(result=result):
                with width_for(result.dtype):
                    valid = [_operand(count, np.int32) for count in statement.valid]
                    result.data = _masked(_operand(statement.source), valid, statement.fill)
            case Trap(condition=0) if all(isinstance(n, int) for n in statement.witnesses):
                cause, fix = statement.describe(*statement.witnesses)
                raise KernelError(cause, fix, statement.site.where)
            case Print():
                args = [_operand(arg) for arg in statement.args]
                if any(isinstance(arg, jax.core.Tracer) for arg in args):
                    jax.debug.callback(statement.show, *args, ordered=True)
                else:
                    statement.show(*map(np.asarray, args))

    def as_index(self, value: Value) -> Index:
        return scalars.symbol(value) if isinstance(value.data, jax.core.Tracer) else int(value.data)


def _data(value: Value) -> Any:
    if value.data is None:
        raise KernelError(
            "This value exists only inside the kernel that computed it.",
            "Write it to an output tensor there.",
        )
    return value.data


def _operand(operand: Operand, dtype: DTypeLike | None = None) -> Any:
    if isinstance(operand, Value):
        return _data(operand)
    return operand if isinstance(operand, np.ndarray) else evaluate(operand, _data, dtype)


@functools.lru_cache(maxsize=2048)
def _compiled(jaxpr: ClosedJaxpr) -> Callable[..., Any]:
    return jax.jit(lambda *args: Ops([jaxpr]).run(jaxpr, args))


@jax.jit
def _masked(source: Array, valid: list[Any], fill: Any) -> Array:
    for axis, count in enumerate(valid):
        source = jnp.where(
            jax.lax.broadcasted_iota(np.int32, source.shape, axis) < count, source, fill
        )
    return source


@functools.cache
def _slot(position: int, shape: tuple[int, ...], dtype: np.dtype, limit: int | None) -> Value:
    return Value(shape, dtype, None if limit is None else (0, limit))


_ANY_BUFFER = Buffer("", (), np.dtype(bool), REGISTER)


def _generalise(window: Window) -> tuple[Window, tuple[Value, ...], list[Any]]:
    """A window whose operands are run-time slots, so one compilation serves every tile."""
    slots: dict[Value, Any] = {}

    def slot(operand: Any, limit: int | None = None) -> Any:
        is_value = isinstance(operand, Value)
        shape, dtype = (operand.shape, operand.dtype) if is_value else ((), index_dtype(operand))
        value = _slot(len(slots), shape, dtype, limit)
        slots[value] = _operand(operand)
        return value if is_value else scalars.symbol(value)

    offsets = tuple(0 if at == 0 else slot(at) for at in window.offsets)
    dims = [
        d if d.valid == d.size else d._replace(valid=slot(d.valid, d.size)) for d in window.dims
    ]
    indices = tuple(None if index is None else slot(index) for index in window.indices)
    general = replace(
        window, buffer=_ANY_BUFFER, offsets=offsets, dims=tuple(dims), indices=indices
    )
    return general, tuple(slots), list(slots.values())


@functools.partial(jax.jit, static_argnums=(0, 1))
def _load_lanes(
    window: Window, slots: tuple[Value, ...], operands: list[Any], array: Array
) -> Array:
    return memory.load(array, window, dict(zip(slots, operands, strict=True)).__getitem__)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _store_lanes(
    window: Window,
    slots: tuple[Value, ...],
    mode: StoreMode,
    operands: list[Any],
    array: Array,
    value: Array,
    mask: Array | None,
) -> Array:
    lookup = dict(zip(slots, operands, strict=True)).__getitem__
    return memory.store(array, window, jnp.broadcast_to(value, window.shape), lookup, mask, mode)


def _load(window: Window) -> Any:
    data = window.buffer.data
    if isinstance(data, Held) and data.wide is not None and data.wide is not data.array:
        return _lanes(window, data.wide).astype(data.array.dtype)
    return _lanes(window, data.read())


def _lanes(window: Window, array: Any) -> Any:
    if window.is_whole and window.shape == array.shape:
        return array
    general, slots, operands = _generalise(window)
    with width_for(array.dtype, *(slot.dtype for slot in slots)):
        return _load_lanes(general, slots, operands, array)


def _store(store: Store) -> None:
    window, buffer = store.window, store.window.buffer
    value = _operand(store.value, buffer.dtype)
    general, slots, operands = _generalise(window)
    with width_for(buffer.dtype, *(slot.dtype for slot in slots)):
        if store.overwrites_buffer:
            array = jnp.array(value).reshape(buffer.shape)
        else:
            mask = None if store.mask is None else _operand(store.mask)
            old = buffer.data.read()
            array = _store_lanes(general, slots, store.mode, operands, old, value, mask)
    if buffer.data is None:
        buffer.data = Held(array)
    else:
        buffer.data.write(array)
