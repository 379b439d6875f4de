"""What a Tensor holds: a buffer with valid extents, or one of two, chosen at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..tracing import scalars
from ..tracing.emitter import Emitter
from ..tracing.errors import KernelError
from ..tracing.program import Buffer, Operand, StoreMode, Window
from ..tracing.recorder import Cell
from ..tracing.scalars import Index, Value
from .state import emitter, recorder, state

MAX_CHOICE_DEPTH = 64


@dataclass(eq=False)
class Memory:
    """A buffer and its history, shared by every in-place reshape of it."""

    buffer: Buffer
    owner: Emitter | None  # The recorder that the buffer belongs to; None in eager mode.
    born_in: tuple[Any, ...] = ()  # The loops and branches that were open at its creation.
    is_parameter: bool = False
    is_shared: bool = False
    # The loops and branches that were open at the last load; None before the first.
    read_in: tuple[Any, ...] | None = None
    was_written: bool = False


class Storage:
    def __init__(self, memory: Memory, shape: Sequence[int], valid: Sequence[Index]) -> None:
        self.memory, self.shape, self.dtype = memory, tuple(shape), memory.buffer.dtype
        self._valid = tuple(valid)
        self._cells: list[Cell] = []
        active = recorder()
        if active is not None and not memory.is_parameter:
            pairs = zip(valid, shape, strict=True)
            self._cells = [Cell(active, count, (0, size)) for count, size in pairs]

    depth = 0

    @property
    def memories(self) -> list[Memory]:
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
    """What a name holds after a run-time branch bound it to a different tensor in each arm.

    It is no copy: reads and writes reach whichever tensor the condition picks.
    """

    def __init__(self, condition: Index, a: Content, b: Content) -> None:
        self.condition, self.a, self.b = condition, a, b
        self.shape: tuple[int, ...] = a.shape
        self.dtype: np.dtype = a.dtype
        self.depth: int = 1 + max(a.depth, b.depth)
        if self.depth > MAX_CHOICE_DEPTH:
            raise KernelError(
                f"One name is rebound in more than {MAX_CHOICE_DEPTH} run-time branches in a row.",
                "Update the tensor with `name[:] = ...` instead.",
            )

    @property
    def memories(self) -> list[Memory]:
        return self.a.memories + self.b.memories

    def _arms(self) -> Any:
        active = recorder()
        assert active is not None
        return zip(active.branch(self.condition), (self.a, self.b), strict=True)

    def valid(self) -> tuple[Index, ...]:
        pairs = zip(self.a.valid(), self.b.valid(), strict=True)
        return tuple(emitter().shallow(scalars.select(self.condition, *pair)) for pair in pairs)

    def set_valid(self, valid: Sequence[Index]) -> None:
        for arm, content in self._arms():
            with arm:
                content.set_valid(valid)

    def load(self, window: Window, used: Sequence[Index] = ()) -> Value:
        both = self.a.load(window, used), self.b.load(window, used)
        return emitter().compute("if", _pick, self.condition, *both)

    def element(self, window: Window) -> Index:
        return scalars.select(self.condition, self.a.element(window), self.b.element(window))

    def store(self, window: Window, value: Operand, mask: Operand | None, mode: StoreMode) -> None:
        for arm, content in self._arms():
            with arm:
                content.store(window, value, mask, mode)

    def reshaped(self, shape: Sequence[int], valid: Sequence[Index]) -> Choice:
        return Choice(self.condition, self.a.reshaped(shape, valid), self.b.reshaped(shape, valid))


Content = Storage | Choice
