"""Linear layouts: which element of a tile is in each register of each thread.

With the registers [0, 1] and the weights [2, 4], threads 0 to 3 hold the elements (0, 1), (2, 3),
(4, 5) and (6, 7): each bit of a thread's number adds its weight to each register's place.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....tracing.ir.shapes import dense_strides
from ...report import Shape

LANE_BITS = 5  # A warp is the 32 threads that differ only in the low bits of their number.


class ThreadLayout:
    """Register `r` of thread `t` has the element at `registers[:, r] + weights @ bits_of(t)`.

    Both matrices have a row for each axis. A lane that lies outside the tile holds anything.
    Threads that differ only in bits of no weight hold the same elements.
    """

    def __init__(self, registers: np.ndarray, weights: np.ndarray) -> None:
        self.registers, self.weights = registers.astype(np.int64), weights.astype(np.int64)
        self._key = registers.shape, self.registers.tobytes(), self.weights.tobytes()

    @staticmethod
    def of(places: Sequence[Sequence[int]], weights: np.ndarray) -> ThreadLayout:
        """With a register for each combination of the axes' places, in row-major order."""
        return ThreadLayout(np.array(list(itertools.product(*places))).T, weights)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ThreadLayout) and self._key == other._key

    @property
    def count(self) -> int:
        return self.registers.shape[1]

    @property
    def idle_bits(self) -> int:
        return sum(1 << int(bit) for bit in np.flatnonzero(~self.weights.any(0)))

    def mapped(self, matrix: Any, origin: Any = 0) -> ThreadLayout:
        """The layout whose places are `matrix @ place + origin`."""
        matrix = np.asarray(matrix, np.int64)
        shift = np.reshape(origin, (-1, 1))
        return ThreadLayout(matrix @ self.registers + shift, matrix @ self.weights)

    def shifted(self, origin: Any) -> ThreadLayout:
        return self.mapped(np.eye(len(self.weights)), origin)

    def only(self, registers: Any) -> ThreadLayout:
        return ThreadLayout(self.registers[:, registers], self.weights)

    def distinct(self) -> tuple[ThreadLayout, np.ndarray]:
        """The layout with no register twice, and where each old one is in it."""
        if len(set(map(tuple, self.registers.T.tolist()))) == self.count:
            return self, np.arange(self.count)
        registers, places = np.unique(self.registers, axis=1, return_inverse=True)
        return ThreadLayout(registers, self.weights), places.reshape(-1)

    def reach(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Each register's least and greatest place along an axis, over all threads."""
        places, weights = self.registers[axis], self.weights[axis]
        return places + weights.clip(max=0).sum(), places + weights.clip(min=0).sum()

    def elements(self, shape: Shape) -> np.ndarray:
        """The row-major number of the element in each register and thread; -1 if outside."""
        bits = self.weights.shape[1]
        of_threads = self.weights @ (np.arange(2**bits) >> np.arange(bits)[:, None] & 1)
        places = self.registers[:, :, None] + of_threads[:, None, :]
        inside = ((places >= 0) & (places < np.reshape(shape, (-1, 1, 1)))).all(0)
        return np.where(inside, np.tensordot(dense_strides(shape), places, 1), -1)

    def source_in(self, other: ThreadLayout, shape: Shape) -> np.ndarray | None:
        """For each register, the one of `other` with its elements; None if threads must swap."""
        if self == other:
            return np.arange(self.count)
        wanted, held = self.elements(shape), other.elements(shape)
        witness = (wanted >= 0).argmax(1)
        found = (held[:, witness] == wanted[np.arange(self.count), witness]).argmax(0)
        return found if ((held[found] == wanted) | (wanted < 0)).all() else None

    def reshaped(self, old: Shape, new: Shape) -> ThreadLayout | None:
        """The same elements' places in another shape, if they are still sums."""
        strides = np.array(dense_strides(new))[:, None]

        def unravelled(places: np.ndarray) -> np.ndarray:
            flat = np.dot(dense_strides(old), places)
            digits = abs(flat) // strides
            first = next((axis for axis, size in enumerate(new) if size > 1), 0)
            digits[:first] = 0
            digits[first + 1 :] %= np.array(new[first + 1 :], np.int64)[:, None]
            return digits * np.sign(flat)

        moved = ThreadLayout(unravelled(self.registers), unravelled(self.weights))
        before = self.elements(old)
        return moved if ((moved.elements(new) == before) | (before < 0)).all() else None

    def is_separable(self) -> bool:
        """Whether each axis is laid out on its own, which a reduction needs."""
        counts = (len(set(places.tolist())) for places in self.registers)
        return math.prod(counts) == self.count and bool(((self.weights != 0).sum(0) <= 1).all())


def coalesced(shape: Shape, bits: int, run: int) -> ThreadLayout:
    """Neighbouring threads hold neighbouring runs of up to `run` elements, last axis first."""
    weights, places, used = np.zeros((len(shape), bits), np.int64), [], 0
    for axis, size in reversed(list(enumerate(shape))):
        if size == 1:
            places.append([0])
            continue
        while run > 1 and (size % run or math.prod(shape) < run << bits):
            run //= 2
        taken = min(bits - used, (size // run - 1).bit_length())
        weights[axis, used : used + taken] = run << np.arange(taken)
        places.append([at + k for at in range(0, size, run << taken) for k in range(run)])
        used, run = used + taken, 1
    return ThreadLayout.of(places[::-1], weights)
