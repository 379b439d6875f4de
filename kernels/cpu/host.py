"""Call machine code on NumPy's and torch's own memory, with no XLA.

This is the one place where addresses are handed to a kernel. So each call tests here, however warm
it is, that the memory is there and that nothing which it writes overlaps another array.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...tracing.ir.errors import KernelError
from ...tracing.ir.program import STATUS, Buffer, Program
from ...tracing.ir.windows import strides_nest
from ..report import Allocate, Sizes, aliases
from .module import NativeModule, Strides
from .runtime import INTERRUPTED

Shape = tuple[int, ...]


def strides_of(program: Program, layouts: Mapping[int, tuple[Shape, Shape]]) -> Strides:
    """Of these parameters' shapes and strides in bytes, those that native code could take."""
    found = []
    for k, (shape, steps) in layouts.items():
        buffer, axes = program.parameters[k], list(zip(shape, steps, strict=True))
        size = buffer.dtype.itemsize
        is_distinct = buffer not in program.outputs or strides_nest([*axes, (size, 1)])
        if is_distinct and not any(step % size for step in steps):
            found.append((k, tuple(step // size * (n > 1) for n, step in axes)))
    return tuple(found)


def _reach(buffer: Buffer, steps: Shape | None) -> tuple[int, int]:
    """The bytes that an array covers, from the address of its first element."""
    if steps is None or not buffer.size:
        return 0, buffer.nbytes
    spans = [(n - 1) * step for n, step in zip(buffer.shape, steps, strict=True)]
    low, high = sum(min(span, 0) for span in spans), 1 + sum(max(span, 0) for span in spans)
    return low * buffer.dtype.itemsize, high * buffer.dtype.itemsize


class HostCall:
    """Machine code for arrays of given shapes and strides.

    `copies` says why it works on copies of some parameters. Those must be NumPy arrays.
    """

    def __init__(
        self, module: NativeModule, sizes: Sizes, strides: Strides, copies: Mapping[int, str]
    ) -> None:
        program, self._module, self.copies = module.program, module, copies
        numbers, self._scratch_bytes, outputs = module.at(sizes, strides)
        self._numbers = np.array(numbers, np.int64)
        self._table = [self._numbers.ctypes.data] * bool(numbers)
        parameters = list(map(module.shapes_at(sizes).buffer, program.parameters))
        reach = [_reach(buffer, dict(strides).get(k)) for k, buffer in enumerate(parameters)]
        self._ends = [high for _, high in reach]
        # Two arrays' bounds meet if the distance between their addresses lies in such a gap.
        self._gaps = [
            (k, j, low - reach[k][1], high - reach[k][0])
            for k in aliases(program)
            for j, (low, high) in enumerate(reach)
            if j != k and high and reach[k][1]
        ]
        # A call's arrays are the parameters, and then the outputs that it makes.
        pairs = zip(program.outputs, outputs, strict=True)
        made = {free: fixed for free, fixed in pairs if free not in program.parameters}
        self._made = [(b.shape, b.dtype, b.scope == STATUS) for b in made.values()]
        self._outputs = list(map((*program.parameters, *made).index, program.outputs))

    def __call__(self, given: Sequence[Any], empty: Allocate) -> list[Any] | None:
        """The outputs; one that was updated in place is the very array that was given.

        None, with nothing run, if a tensor has lost its memory or a written array overlaps another.
        """
        arrays, at = list(given), []
        for k in self.copies:
            arrays[k] = arrays[k].copy()
        for array, end in zip(arrays, self._ends, strict=True):
            if type(array) is np.ndarray:
                at.append(array.ctypes.data)
                continue
            # A tensor keeps its shape and its offset when its storage shrinks.
            storage, address = array.untyped_storage(), array.data_ptr()
            if end and not (address and address + end <= storage.data_ptr() + storage.nbytes()):
                return None
            at.append(address)
        for k, j, least, most in self._gaps:
            if least < at[k] - at[j] < most and not _interleave(arrays[k], arrays[j]):
                return None
        addresses = at + self._table
        for shape, dtype, is_status in self._made:
            arrays.append(array := np.empty(shape, dtype) if is_status else empty(shape, dtype))
            at.append(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())
        addresses += [at[k] for k in self._outputs]
        if not self._module.machine_code.run(addresses, self._scratch_bytes):
            raise KernelError(INTERRUPTED, "The arrays that it writes may be partly written.")
        return [arrays[k] for k in self._outputs]


def _interleave(first: Any, second: Any) -> bool:
    """Whether two arrays within the same bounds are known to share no element."""
    return type(first) is type(second) is np.ndarray and not np.shares_memory(first, second)
