"""The arrays behind TensorAddrLists, laid side by side for the run and copied back after it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..._ascend.chips import BLOCK_BYTES, GM, ITEMSIZE
from ..._call.signatures import Slot
from ...tracing.ir.errors import KernelValueError
from ...tracing.ir.program import Buffer, Window
from ...tracing.ir.shapes import cdiv, round_up
from .._record.addresses import END_SHIFT, TensorAddrList
from .._tree import TensorStorage
from .machine import Machine


class ListedArrays:
    def __init__(
        self,
        machine: Machine,
        storage: TensorStorage,
        lists: Sequence[tuple[TensorAddrList, list[Slot]]],
    ) -> None:
        self._machine = machine
        buffers = dict.fromkeys(slot.buffer for _, slots in lists for slot in slots)
        dtypes = {*map(np.dtype, machine.views.get(storage, ())), *(b.dtype for b in buffers)}
        narrowest = min((dtype.itemsize for dtype in dtypes), default=1)
        dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(f"u{narrowest}")
        self._starts: dict[Buffer, int] = {}
        total = BLOCK_BYTES
        for buffer in buffers:
            if buffer.dtype.name not in ITEMSIZE:
                raise KernelValueError(f"`{buffer.name}` is {buffer.dtype}, which TIK lacks.")
            self._starts[buffer] = total
            # A spare block takes the overhang of the array's last move.
            total += (cdiv(buffer.nbytes, BLOCK_BYTES) + 1) * BLOCK_BYTES
        if total >= 2**END_SHIFT:
            raise KernelValueError("The arrays of all TensorAddrLists must total less than 2 GiB.")
        name = " or ".join(declared._table._storage.name for declared, _ in lists)
        self._all = Buffer(name, (total // dtype.itemsize,), dtype, GM.scope)
        machine.memory.buffers[storage] = self._all
        for buffer in buffers:
            self._machine.memory.copy(self._place(buffer), Window.whole(buffer, (buffer.size,)))
        for declared, slots in lists:
            self._fill_table(declared._table._storage, slots)

    def _fill_table(self, table: TensorStorage, slots: list[Slot]) -> None:
        entries = np.zeros(round_up(table.size or len(slots), 4), np.int64)
        for k, slot in enumerate(slots):
            start = self._starts[slot.buffer]
            entries[k] = start + slot.buffer.nbytes << END_SHIFT | start
        buffer = Buffer(table.name, entries.shape, entries.dtype, GM.scope)
        self._machine.recorder.store(Window.whole(buffer), entries)
        self._machine.memory.buffers[table] = buffer
        self._machine.on_declaration[table] = lambda _: None

    def _place(self, buffer: Buffer) -> Window:
        unit = self._all.dtype.itemsize
        return Window.box(self._all, (self._starts[buffer] // unit,), (buffer.nbytes // unit,))

    def copy_back(self, slots: list[Slot]) -> None:
        for buffer in dict.fromkeys(slot.buffer for slot in slots):
            self._machine.memory.copy(Window.whole(buffer, (buffer.size,)), self._place(buffer))
