"""Tensors as flat Buffers, and an operand's lanes as canonical Windows on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ..._ascend.chips import BLOCK_BYTES, GM, ITEMSIZE
from ...tracing.ir import scalars
from ...tracing.ir.errors import KernelError
from ...tracing.ir.program import Buffer, Dim, Operand, Role, StoreMode, Window
from ...tracing.ir.scalars import INT32_MAX, Index, Value
from ...tracing.record.emitter import type_of
from ...tracing.record.recorder import Recorder
from .._tree import TensorStorage


class Axis(NamedTuple):
    count: Index  # type: ignore[assignment]
    stride: Index

    @property
    def size(self) -> int:
        """The lanes that are computed, of which the first `count` matter."""
        return max(scalars.bounds(self.count)[1], 1)


class Region(NamedTuple):
    """Lanes, evaluated."""

    storage: TensorStorage
    dtype: str
    offset: Index
    axes: tuple[Axis, ...]
    is_target: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def counts(self) -> tuple[Index, ...]:
        return tuple(axis.count for axis in self.axes)

    def having(self, *axes: Axis) -> Region:
        return self._replace(axes=axes)

    def merged(self) -> Region:
        """The same lanes in the same order, with as few axes as possible."""
        axes: list[Axis] = []
        for axis in reversed(self.axes):
            if axis.count == 1:
                continue
            inner = axes[0] if axes else None
            if inner and isinstance(inner.count, int) and axis.stride == inner.stride * inner.count:
                axes[0] = Axis(axis.count * inner.count, inner.stride)
            else:
                axes.insert(0, axis)
        return self.having(*axes)


def reach(axes: Sequence[Axis]) -> Index:
    """The distance from the first lane to just past the last, if there are any."""
    return sum(((axis.count - 1) * axis.stride for axis in axes), 1)


def recast(x: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """The same bytes in another shape and dtype."""
    if dtype.itemsize != x.dtype.itemsize:
        # XLA joins two changes of width into one of the wrong shape, which it then refuses.
        x = lax.optimization_barrier(x)
    if dtype.itemsize > x.dtype.itemsize:
        x = x.reshape(*shape, dtype.itemsize // x.dtype.itemsize)
    return lax.bitcast_convert_type(x, dtype).reshape(shape)


def _spread(x: Array, over: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x, over).reshape(shape)


def _places(*strides: Array, along: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    steps = zip(along, strides, strict=True)
    first, *rest = (lax.broadcasted_iota(np.int32, shape, axis) * step for axis, step in steps)
    return sum(rest, first)


def _scaled(index: Array, factor: int) -> Array:
    return index[..., None] * factor


def storage_dtype(own: np.dtype, views: set[str]) -> np.dtype:
    """A dtype that every view of a tensor is a whole number of."""
    narrowest = min((ITEMSIZE[view] for view in views), default=own.itemsize)
    return own if narrowest >= own.itemsize else np.dtype(f"u{narrowest}")


class Buffers:
    """The Buffers of one elaboration."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.buffers: dict[TensorStorage, Buffer] = {}
        # Arrays that are smaller than their tensors, and the error if the run passes their end.
        self.short: dict[TensorStorage, KernelError] = {}
        # For each GM tensor, the most bytes into it that any access may reach.
        self.furthest: dict[TensorStorage, int] = {}

    def capacity(self, region: Region) -> int:
        """The elements of the region's dtype that its buffer holds. A block may overhang GM."""
        overhang = BLOCK_BYTES * (region.storage.memory is GM)
        return (self.buffers[region.storage].max_nbytes + overhang) // ITEMSIZE[region.dtype]

    def read(
        self, region: Region, shape: Sequence[int] | None = None, index: Value | None = None
    ) -> Value:
        """The lanes, in `shape` or the region's own. `index` moves each by so many elements."""
        value = self._recorder.load(self._window(region, index))
        return self.recast(value, region.shape if shape is None else shape, region.dtype)

    def write(
        self,
        region: Region,
        value: Operand,
        mask: Operand | None = None,
        mode: StoreMode = "set",
        index: Value | None = None,
    ) -> None:
        """Store as many values as there are lanes, or one for all. `mask` broadcasts to them."""
        window, shape = self._window(region, index), type_of(value)[0]
        if not shape and region.shape:
            shape = region.merged().shape if mask is None else region.shape
            value = self.spread(value, shape, shape)
        if mode != "set" and window.buffer.dtype != region.dtype:
            old = self.read(region, shape, index)
            value, mode = self._recorder.compute("add", jnp.add, old, value), "set"
        if mask is not None and window.shape != shape:
            parts = math.prod(window.shape) // math.prod(shape)
            column = self.recast(mask, (*type_of(mask)[0], 1), np.dtype(bool))
            mask = self.spread(column, (*shape, parts), window.shape)
        value = self.recast(value, window.shape, window.buffer.dtype)
        self._recorder.store(window, value, mask, mode)

    def recast(self, value: Any, shape: Sequence[int], dtype: DTypeLike) -> Any:
        shape, dtype = tuple(shape), np.dtype(dtype)
        if type_of(value) == (shape, dtype):
            return value
        if isinstance(value, np.ndarray):
            return value.reshape(-1).view(dtype).reshape(shape)
        if value.dtype == dtype:
            return self._recorder.compute(Role.RESHAPE, lax.reshape, value, new_sizes=shape)
        return self._recorder.compute(Role.REINTERPRET, recast, value, shape=shape, dtype=dtype)

    def copy(self, target: Window, source: Window) -> None:
        """The same bytes, whatever the two dtypes."""
        if 0 not in source.shape:
            value = self.recast(self._recorder.load(source), target.shape, target.buffer.dtype)
            self._recorder.store(target, value)

    def spread(self, value: Operand, over: tuple[int, ...], shape: tuple[int, ...]) -> Value:
        return self._recorder.compute("broadcast", _spread, value, over=over, shape=shape)

    def _window(self, region: Region, index: Value | None = None) -> Window:
        buffer = self.buffers[region.storage]
        self._require_fed(region, buffer)
        parts = ITEMSIZE[region.dtype] // buffer.dtype.itemsize
        if parts > 1:
            scaled = (Axis(axis.count, axis.stride * parts) for axis in region.axes)
            region = region._replace(offset=region.offset * parts).having(*scaled, Axis(parts, 1))
            index = index and self._recorder.compute("address", _scaled, index, factor=parts)
        axes = region.axes if index else region.merged().axes
        axes = tuple(axis if axis.size > 1 else Axis(axis.count, 1) for axis in axes)
        unknown = tuple(k for k, axis in enumerate(axes) if not isinstance(axis.stride, int))
        if unknown:
            strides = (
                scalars.minimum(axes[k].stride, min(scalars.bounds(buffer.size)[1], INT32_MAX))
                for k in unknown
            )
            shape = tuple(axis.size if k in unknown else 1 for k, axis in enumerate(axes))
            index = self._recorder.compute("address", _places, *strides, along=unknown, shape=shape)
        dims = tuple(
            Dim(axis.size, 0, axis.stride if isinstance(axis.stride, int) else 0, axis.count)
            for axis in axes
        )
        frame = (self._recorder.sizes.length(buffer.size),)
        return Window(buffer, frame, (region.offset,), dims, (index,) if index else ())

    def _require_fed(self, region: Region, buffer: Buffer) -> None:
        storage = region.storage
        if storage.memory is not GM:
            return
        end = (region.offset + reach(region.axes)) * ITEMSIZE[region.dtype]
        self.furthest[storage] = max(self.furthest.get(storage, 0), scalars.bounds(end)[1])
        if storage not in self.short:
            return
        holds = scalars.less(end, buffer.nbytes + BLOCK_BYTES)
        for count in region.counts:
            holds = scalars.maximum(holds, scalars.equal(count, 0))
        self._recorder.fail_unless(holds, self.short[region.storage])
