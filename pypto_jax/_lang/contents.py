"""What a Tensor holds: a buffer with valid extents, or one of several, chosen at run time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError
from ..tracing.ir.program import Buffer, Operand, Role, StoreMode, Window, has_free_size
from ..tracing.ir.scalars import INT32_MAX, Index, Value
from ..tracing.record.emitter import Emitter
from ..tracing.record.recorder import Cell
from .state import emitter, recorder, state

MAX_REBINDINGS = 64

T = TypeVar("T")


@dataclass(eq=False)
class Backing:
    """A buffer and its history, shared by every in-place reshape of it."""

    buffer: Buffer
    owner: Emitter | None  # The recorder that the buffer belongs to; None in eager mode.
    born_in: tuple[Any, ...] = ()  # The loops and branches that were open at its creation.
    is_parameter: bool = False
    is_shared: bool = False
    is_returned: bool = False
    # The loops and branches that were open at the last load; None before the first.
    read_in: tuple[Any, ...] | None = None
    was_written: bool = False


class Storage:
    """`frame` may hold free sizes. Asking for `shape` fixes them."""

    def __init__(self, memory: Backing, shape: Sequence[int], valid: Sequence[Index]) -> None:
        self.memory, self.frame, self.dtype = memory, tuple(shape), memory.buffer.dtype
        self._valid = tuple(valid)
        self._cells: list[Cell] = []
        active = recorder()
        if active is not None and not memory.is_parameter:
            limits = [(0, min(scalars.bounds(size)[1], INT32_MAX)) for size in shape]
            self._cells = [Cell(active, *each) for each in zip(valid, limits, strict=True)]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.memory.owner is None or not has_free_size(self.frame):
            return self.frame
        return tuple(map(self.memory.owner.sizes.number, self.frame))

    @property
    def memories(self) -> list[Backing]:
        return [self.memory]

    def _emitter(self) -> Emitter:
        if self.memory.owner is recorder():
            return emitter()
        if self.memory.owner is None:
            raise KernelError(
                "This Tensor was made outside the kernel, which would keep a stale copy of it.",
                "Pass it to the kernel as an argument.",
            )
        raise KernelError(
            "This Tensor exists only inside the kernel call that made it.",
            "Write it to an output argument there, or return it.",
        )

    def valid(self) -> tuple[Index, ...]:
        if not self._cells:
            return self._valid
        self._emitter()
        return tuple(cell.get() for cell in self._cells)

    def set_valid(self, valid: Sequence[Index]) -> None:
        if not self.memory.is_parameter:
            self._valid = tuple(valid)
            for cell, count in zip(self._cells, valid, strict=False):
                cell.set(count)

    def load(self, window: Window, used: Sequence[Index] = ()) -> Value:
        self.memory.read_in = tuple(state.body.scopes)
        return self._emitter().load(replace(window, buffer=self.memory.buffer), used)

    def element(self, window: Window) -> Index:
        self.memory.read_in = tuple(state.body.scopes)
        return self._emitter().element(replace(window, buffer=self.memory.buffer))

    def store(self, window: Window, value: Operand, mask: Operand | None, mode: StoreMode) -> None:
        self._emitter().store(replace(window, buffer=self.memory.buffer), value, mask, mode)
        self.memory.was_written = True

    def reshaped(self, shape: Sequence[int], valid: Sequence[Index]) -> Storage:
        self.memory.is_shared = True
        return Storage(self.memory, shape, valid)


def _pick(condition: Any, a: Any, b: Any) -> Any:
    return jnp.where(condition != 0, a, b)


class Choice:
    """What a name holds after run-time branches bound it to different tensors.

    It is no copy: reads and writes reach whichever storage the branches picked. `options` gives
    the condition for each, and exactly one holds.
    """

    def __init__(self, options: dict[Storage, Index]) -> None:
        self.options = options
        first = next(iter(options))
        self.shape = self.frame = first.shape
        self.dtype: np.dtype = first.dtype
        if len(options) > MAX_REBINDINGS + 1:
            raise KernelError(
                f"One name is rebound in more than {MAX_REBINDINGS} run-time branches in a row.",
                "Update the tensor with `name[:] = ...` instead.",
            )

    @property
    def memories(self) -> list[Backing]:
        return [storage.memory for storage in self.options]

    def _arms(self) -> Iterator[tuple[Any, Storage]]:
        active = recorder()
        assert active is not None
        if len(self.options) == 2:
            condition = next(iter(self.options.values()))
            yield from zip(active.branch(condition), self.options, strict=True)
        else:
            for storage, condition in self.options.items():
                yield active.branch(condition)[0], storage

    def _picked(self, read: Callable[[Storage], T], pick: Callable[[Index, T, T], T]) -> T:
        *others, (_, result) = [(when, read(storage)) for storage, when in self.options.items()]
        for condition, value in reversed(others):
            result = pick(condition, value, result)
        return result

    def valid(self) -> tuple[Index, ...]:
        return self._picked(
            Storage.valid, lambda when, a, b: tuple(map(functools.partial(_select, when), a, b))
        )

    def set_valid(self, valid: Sequence[Index]) -> None:
        for arm, storage in self._arms():
            with arm:
                storage.set_valid(valid)

    def load(self, window: Window, used: Sequence[Index] = ()) -> Value:
        pick = functools.partial(emitter().compute, Role.MERGE, _pick)
        return self._picked(lambda storage: storage.load(window, used), pick)

    def element(self, window: Window) -> Index:
        return self._picked(lambda storage: storage.element(window), _select)

    def store(self, window: Window, value: Operand, mask: Operand | None, mode: StoreMode) -> None:
        for arm, storage in self._arms():
            with arm:
                storage.store(window, value, mask, mode)

    def reshaped(self, shape: Sequence[int], valid: Sequence[Index]) -> Choice:
        return Choice({s.reshaped(shape, valid): when for s, when in self.options.items()})


Content = Storage | Choice


def _select(condition: Index, a: Index, b: Index) -> Index:
    return emitter().shallow(scalars.select(condition, a, b))


def choice(condition: Index, a: Content, b: Content) -> Choice:
    """`a` where the condition, which is 0 or 1, holds, and `b` elsewhere."""
    then, otherwise = (x.options if isinstance(x, Choice) else {x: 1} for x in (a, b))

    def when(storage: Storage) -> Index:
        pair = then.get(storage, 0), otherwise.get(storage, 0)
        if pair in ((1, 0), (0, 1)):
            return condition if pair[0] else 1 - condition
        # Every use of the name repeats the condition, so it must stay short.
        return emitter().shallow(scalars.select(condition, *pair), max_depth=2)

    return Choice({storage: when(storage) for storage in then | otherwise})
