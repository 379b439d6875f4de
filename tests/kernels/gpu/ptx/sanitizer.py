"""Memory that knows who last touched each byte, and objects to what a device leaves undefined."""

import numpy as np

POISON = 0xFF  # As a float of any width, this is NaN.
_NOBODY, _SEVERAL, _IN_FLIGHT = -1, -2, -3


class Finding(Exception):
    """What a device would fault on, hang at, or give no certain result for."""


class Memory:
    """An access is by `thread` of `block`, after `phase` barriers. Each has a row for each access.

    Two accesses to a byte race if one writes, unless a barrier of their one block lies between.
    """

    def __init__(self, name, data, is_read_only=False):
        self.name, self.data, self.is_read_only = name, data, is_read_only
        if not is_read_only:
            self.writer, self.reader = np.full((2, 3, len(data)), _NOBODY, np.int32)

    def _object(self, is_wrong, what):
        if np.any(is_wrong):
            raise Finding(f"{what} ({self.name})")

    def _require_order(self, last, cells, who, what, matters=True):
        (block, phase, thread), (old_block, old_phase, old_thread) = who, last[:, cells]
        self._object(old_block == _IN_FLIGHT, "an access to a copy's target before its wait")
        self._object((old_block != _NOBODY) & (old_block != block), f"blocks race: {what}")
        is_race = (old_block == block) & (old_phase == phase) & (old_thread != thread)
        self._object(is_race & matters, f"threads race: {what}")

    def read(self, cells, who):
        if not self.is_read_only:
            self._require_order(self.writer, cells, who, "a read after a write")
            (block, phase, thread), (blocks, phases, threads) = who, self.reader
            old = blocks[cells]
            other_block = (old != _NOBODY) & (old != block)
            other_thread = (phases[cells] == phase) & (threads[cells] != thread)
            blocks[cells], phases[cells], threads[cells] = who
            # Of those that read a byte at once, only one has left its mark.
            blocks[cells[other_block | (blocks[cells] != block)]] = _SEVERAL
            threads[cells[other_thread | (threads[cells] != thread)]] = _SEVERAL
        return self.data[cells]

    def write(self, cells, who, values):
        self._object(self.is_read_only, "a write to an input")
        changes = self.data[cells] != values
        self._require_order(self.writer, cells, who, "a write after a write", changes)
        self._require_order(self.reader, cells, who, "a write after a read")
        self.land(cells, who, values)
        self._object(self.data[cells] != values, "threads race: different values for one place")

    def expect(self, cells, who):
        """A copy starts, and may write at any time until it lands."""
        self._require_order(self.writer, cells, who, "a copy after a write")
        self.write(cells, who, POISON)
        self.writer[0, cells] = _IN_FLIGHT

    def land(self, cells, who, values):
        self.data[cells] = values
        for marks, mark in zip(self.writer, who, strict=True):
            marks[cells] = mark
