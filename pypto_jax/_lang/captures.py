"""Arrays that a body wraps with `from_numpy` and the like, which become hidden operands."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from .._call.signatures import GM, Argument
from .._call.sources import Host, Source, is_traced
from ..tracing.ir.program import Buffer
from .enums import data_type
from .reachable import Reachable

# An array that the body made itself is a constant of the Program up to this size.
_MAX_CONSTANT_BYTES = 2**16


class Captures:
    """`outside` is what existed before the body ran. A write to anything else stays private."""

    def __init__(self, outside: Reachable, as_constants: bool) -> None:
        self._outside, self._as_constants = outside, as_constants
        self._buffers: dict[Hashable, Buffer] = {}
        self.operands: dict[Buffer, Argument] = {}

    def __call__(self, source: Source) -> Buffer | None:
        # An unpacked copy shares nothing, but what is written to it must reach its tensor.
        is_shared = isinstance(source, Host) and (
            source.memory is not source.array or self._outside.shares_memory_with(source.array)
        )
        is_small = source.array.size * source.dtype.itemsize <= _MAX_CONSTANT_BYTES
        if not is_traced(source.array) and (self._as_constants or (is_small and not is_shared)):
            return None
        if is_shared and source.identity in self._buffers:
            return self._buffers[source.identity]
        source.is_captured = True
        buffer = Buffer(source.name, source.shape, data_type(source.dtype).dtype, GM)
        self._buffers[source.identity] = buffer
        self.operands[buffer] = Argument(source.name, source, private=not is_shared)
        return buffer

    @property
    def memory(self) -> list[np.ndarray]:
        """What each run reads anew."""
        return [x.value.array for x in self.operands.values() if not x.private]
