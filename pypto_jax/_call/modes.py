"""Compile only the tiling modes that calls take, as long as that is the cheaper way."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..tracing.ir.program import Program, Store, walk
from ..tracing.ir.scalars import Value
from ..tracing.passes.prune import Arms, Modes
from ..tracing.passes.split import size_of

_MAX_TILINGS = 256


class Pruned(NamedTuple):
    program: Program
    description: str


class PrunedPrograms:
    """`deciding` are the positions of the parameters whose values select one."""

    def __init__(self, program: Program) -> None:
        self._modes = Modes(program)
        self.deciding = tuple(map(program.parameters.index, self._modes.deciding))
        self._room = 2 * self._modes.size  # Beyond it, compiling the whole is less work.
        self._without = functools.cache(self._new)
        self._for_values = functools.lru_cache(_MAX_TILINGS)(self._select)

    def select(self, arrays: Sequence[np.ndarray], sizes: Mapping[Value, int]) -> Pruned | None:
        """For one array for each of `deciding`. None stands for the whole Program."""
        relevant = tuple(pair for pair in sizes.items() if pair[0] in self._modes.needed)
        return self._for_values(tuple(array.tobytes() for array in arrays), relevant)

    def _select(self, data: Sequence[bytes], sizes: Sequence[tuple[Value, int]]) -> Pruned | None:
        pairs = zip(self._modes.deciding, data, strict=True)
        arrays = {b: np.frombuffer(raw, b.dtype).reshape(b.shape) for b, raw in pairs}
        return self._without(self._modes.ruled_out(arrays, dict(sizes)))

    def _new(self, arms: Arms) -> Pruned | None:
        program, whole = self._modes.without(arms), self._modes.size
        size = size_of(program.body)
        if size > min(whole // 2, self._room) or _sums_floats(program):
            return None
        self._room -= size
        names = " and ".join(f"`{buffer.name}`" for buffer in self._modes.deciding)
        return Pruned(program, f"{size:,} of {whole:,} statements: {names} rules out the rest")


def _sums_floats(program: Program) -> bool:
    """Threads may share more of a pruned Program's loops, which would change the order of sums."""
    stores = (s for s in walk(program.body) if isinstance(s, Store) and s.mode != "set")
    return any(store.window.buffer.dtype.kind not in "iub" for store in stores)
