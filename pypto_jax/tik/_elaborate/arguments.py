"""The caller's arrays and numbers, as the GM tensors and InputScalars of one elaboration."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from jax import Array, lax

from ..._ascend.chips import FLOATS, GM, ITEMSIZE
from ..._call.signatures import Slot
from ...tracing.ir import scalars
from ...tracing.ir.errors import KernelError, KernelTypeError, KernelValueError, warn
from ...tracing.ir.program import Buffer, Window
from ...tracing.ir.scalars import INT32_MAX, INT32_MIN, Index
from ...tracing.jaxprs.dtypes import constant
from ...tracing.record.sizes import SizeNeeded
from .._record.builder import end_of
from .._record.expr import term_of
from .._record.scalar import InputScalar
from .._record.tensor import Tensor
from .._tree import TensorStorage
from .arithmetic import INT64_MAX, ScalarValue, fits
from .machine import UNSIZED, Machine
from .memory import storage_dtype

_GIVE_SIZE = (
    "Pass out=jax.ShapeDtypeStruct(shape, dtype) or an array; for start_debug, feed an array under "
    "the output's name."
)


def checked_number(declared: InputScalar, value: int | float) -> int | float:
    if declared.dtype in FLOATS:
        return float(value)
    if (isinstance(value, float) and not value.is_integer()) or not fits(
        int(value), declared.dtype
    ):
        raise KernelValueError(f"`{declared.name}` is {declared.dtype}, which cannot hold {value}.")
    return int(value)


def as_size(declared: InputScalar, value: int | float) -> int:
    """A number as one of a call's sizes: itself, or a float's bits."""
    if declared.dtype not in FLOATS:
        return int(value)
    return int(constant(value, np.dtype(declared.dtype)).astype(np.float32).view(np.int32))


def free_number(machine: Machine, declared: InputScalar, number: int) -> ScalarValue:
    """What `as_size` gave, as the InputScalar's value."""
    sizes, dtype = machine.recorder.sizes, np.dtype(declared.dtype)
    if declared.dtype not in FLOATS:
        limits = np.iinfo(dtype)
        lowest = 0 if number >= 0 else limits.min
        return sizes.new(declared.name, number, lowest, min(limits.max, INT64_MAX))
    bits = sizes.new(declared.name, number, INT32_MIN, INT32_MAX)
    if isinstance(bits, int):
        return float(np.int32(bits).view(np.float32))
    return machine.recorder.compute("bits", _from_bits, bits, dtype=dtype)


def _from_bits(bits: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(bits, np.float32).astype(dtype)


def takes_any_size(declared: object) -> bool:
    """Whether this is a tensor whose declared size is a placeholder, or a formula."""
    if not isinstance(declared, Tensor):
        return False
    size = declared._storage.size
    return size in (None, 1) or size >= UNSIZED


def loaded_number(machine: Machine, declared: InputScalar, slot: Slot) -> ScalarValue:
    buffer = slot.buffer
    kinds = "fiu" if declared.dtype in FLOATS else "iub"
    if buffer.size != 1 or buffer.dtype.kind not in kinds:
        raise KernelTypeError(
            f"`{declared.name}` is one {declared.dtype}, but it was given a {buffer.dtype} array "
            f"of shape {slot.shape}.",
            "Pass a Python number, or a 0-d array for a value that changes from call to call.",
        )
    value = machine.recorder.load(Window(buffer, (1,), (0,), ()))
    return machine.scalars.number(value)


class GlobalArrays:
    """Gives each input and output tensor its Buffer, sized by the array that was passed."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._slots: dict[TensorStorage, Slot] = {}
        self._outputs: list[tuple[TensorStorage, Slot | None]] = []
        # Arrays that are accessed in units narrower than their dtype are worked on as a copy.
        self._copies: dict[Buffer, Buffer] = {}

    def add(self, tensor: Tensor, slot: Slot) -> None:
        storage, buffer = tensor._storage, slot.buffer
        if buffer.dtype != tensor.dtype:
            raise KernelTypeError(
                f"`{storage.name}` is declared {tensor.dtype}, but its array is {buffer.dtype}.",
                f"Convert it with .astype('{tensor.dtype}').",
            )
        self._slots[storage] = slot
        self._machine.on_declaration[storage] = functools.partial(self._check_size, storage)

    def add_output(self, tensor: Tensor, slot: Slot | None) -> None:
        storage = tensor._storage
        given = self._slots.get(storage)
        self._outputs.append((storage, slot))
        if given is None and slot is not None:
            self.add(tensor, slot)
        elif given is None:
            self._machine.on_declaration[storage] = functools.partial(self._make, tensor)
            if storage.size is not None:
                self._make(tensor, storage.size)
                self._machine.on_declaration[storage] = lambda _: None
        elif slot is None or slot.buffer is not given.buffer:
            # One tensor is both input and output: the result starts as a copy of the input.
            source = given.buffer
            fresh = slot or Slot(
                Buffer(source.name, source.shape, source.dtype, GM.scope), given.shape
            )
            if fresh.buffer.size != source.size:
                raise KernelValueError(
                    f"`{storage.name}` has another size in out= than as an input."
                )
            self.add(tensor, fresh)
            self._copy(fresh.buffer, source)

    def _check_size(self, storage: TensorStorage, size: Index) -> None:
        """An array may be smaller than its tensor, as long as the kernel stays inside it."""
        buffer, sizes = self._slots[storage].buffer, self._machine.recorder.sizes
        if not (isinstance(size, int) or sizes.decide(size)) or sizes.at_most(UNSIZED, size):
            return
        if sizes.at_most(size, buffer.size):
            self._check_writes(storage, buffer)
            return
        if sizes.given:
            raise SizeNeeded
        cause = (
            f"`{storage.name}` was given an array of {buffer.size} elements, but is declared with "
            f"{size}, and the kernel goes past the array's end."
        )
        end, where = storage.furthest or (0, storage.where)
        error = KernelValueError(cause, "Pass an array of the declared size.", where)
        if end > end_of(storage, buffer.nbytes):
            raise error
        self._machine.memory.short[storage] = error

    def _check_writes(self, storage: TensorStorage, buffer: Buffer) -> None:
        """The chip lets a write pass a tensor's end, but what lands there is not returned."""
        end, where = storage.furthest_write or (0, storage.where)
        sizes = self._machine.recorder.sizes
        if sizes.at_most(end - end_of(storage, 0), buffer.nbytes):
            return
        if sizes.given:
            raise SizeNeeded
        cause = (
            f"This writes up to element {end // ITEMSIZE[storage.dtype] - 1} of `{storage.name}`, "
            f"which has {buffer.size}."
        )
        fix = f"Correct the offset or the count, unless its size is a placeholder. {_GIVE_SIZE}"
        if storage.size == 1:
            raise KernelValueError(cause, fix, where)
        warn(f"{cause} The rest is dropped.\n{fix}", where)

    def _check_use(self, storage: TensorStorage, buffer: Buffer) -> None:
        """An array may be larger than its tensor if the declared size is a placeholder."""
        declared = (storage.size or UNSIZED) * ITEMSIZE[storage.dtype]
        may_go_on = self._machine.memory.furthest.get(storage, 0) > end_of(storage, declared)
        sizes = self._machine.recorder.sizes
        if storage.size in (None, 1) or sizes.at_most(buffer.nbytes, declared):
            return
        if sizes.given:
            raise SizeNeeded
        if not may_go_on:
            raise KernelValueError(
                f"`{storage.name}` was given an array of {buffer.size} elements, but is declared "
                f"with {storage.size}, and the kernel goes no further.",
                "Pass an array of the declared size.",
            )

    def _make(self, tensor: Tensor, size: Index) -> None:
        storage, machine = tensor._storage, self._machine
        shape: list[Any] = [machine.value(term_of(dim)) for dim in tensor._dims]
        sizes = machine.recorder.sizes
        is_known = all(isinstance(dim, int) or sizes.decide(dim) for dim in shape)
        if not is_known or sizes.at_most(UNSIZED, math.prod(shape)):
            raise KernelError(
                f"The size of the output `{storage.name}` is not known before the run.",
                _GIVE_SIZE,
                storage.where,
            )
        shape = [sizes.length(scalars.maximum(dim, 0)) for dim in shape]
        buffer = Buffer(storage.name, tuple(shape), np.dtype(tensor.dtype), GM.scope)
        self._check_writes(storage, buffer)
        if storage.size == 1:
            cause = f"The output `{storage.name}` is declared with one element, but gets more."
            machine.memory.short[storage] = KernelError(cause, _GIVE_SIZE, storage.where)
        self._slots[storage] = Slot(machine.recorder.declare(buffer), buffer.shape)
        if storage.size is None:
            self._place(storage)

    def enter(self) -> None:
        for storage in self._slots:
            self._place(storage)

    def _place(self, storage: TensorStorage) -> None:
        machine, buffer = self._machine, self._slots[storage].buffer
        sharing = (other for other, slot in self._slots.items() if slot.buffer is buffer)
        views = {view for other in sharing for view in machine.views.get(other, ())}
        dtype = storage_dtype(buffer.dtype, views)
        if dtype != buffer.dtype and buffer not in self._copies:
            size = buffer.nbytes // dtype.itemsize
            self._copies[buffer] = Buffer(buffer.name, (size,), dtype, GM.scope)
            self._copy(self._copies[buffer], buffer)
        buffer = machine.memory.buffers[storage] = self._copies.get(buffer, buffer)
        if storage.is_atomic_add and any(storage is output for output, _ in self._outputs):
            if buffer.is_free:
                machine.recorder.declare(buffer)
            else:
                machine.recorder.store(Window.whole(buffer, (buffer.size,)), 0)

    def leave(self, writes_inputs: bool) -> list[Slot]:
        """The outputs."""
        for storage, given in self._slots.items():
            self._check_use(storage, given.buffer)
        for storage, _ in self._outputs:
            if storage not in self._slots:
                raise KernelError(
                    f"The output `{storage.name}` is declared in code that never runs.",
                    where=storage.where,
                )
        results = [slot or self._slots[storage] for storage, slot in self._outputs]
        for buffer in self._copies if writes_inputs else dict.fromkeys(x.buffer for x in results):
            if buffer in self._copies:
                self._copy(buffer, self._copies[buffer])
        return results

    def _copy(self, *buffers: Buffer) -> None:
        self._machine.memory.copy(*(Window.whole(buffer, (buffer.size,)) for buffer in buffers))
