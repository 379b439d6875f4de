"""An emitter for passes, and the few computations that they themselves introduce."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..ir.program import Operand, Role, Site, Statement
from ..ir.scalars import Value
from ..record.emitter import Emitter
from ..replay.rounding import round_to


class BlockBuilder(Emitter):
    def __init__(self, site: Site | None = None) -> None:
        super().__init__()
        self.at = site
        self.statements: list[Statement] = []

    def emit(self, statement: Statement) -> None:
        self.statements.append(statement)

    def site(self) -> Site:
        assert self.at is not None
        return self.at

    def filled(self, number: Operand, shape: Sequence[int], dtype: np.dtype) -> Value:
        return self.compute(Role.FILL, _filled, number, shape=tuple(shape), dtype=dtype)

    def reshaped(self, value: Any, shape: Sequence[int]) -> Any:
        if value.shape == tuple(shape):
            return value
        return self.compute(Role.RESHAPE, jnp.reshape, value, shape=tuple(shape))

    def sliced(self, value: Any, starts: Sequence[int], shape: Sequence[int]) -> Any:
        if not any(starts) and value.shape == tuple(shape):
            return value
        name: str | Role = "slice" if any(starts) else Role.PREFIX
        return self.compute(name, _sliced, value, starts=tuple(starts), shape=tuple(shape))

    def cast(self, value: Any, dtype: np.dtype) -> Any:
        return value if value.dtype == dtype else self.compute("cast", round_to, value, dtype=dtype)

    def joined(self, values: Sequence[Any], axis: int) -> Value:
        return self.compute(Role.PIECES, _joined, *values, axis=axis)


def _filled(number: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return jnp.broadcast_to(number.astype(dtype), shape)


def _sliced(x: Array, starts: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    stops = [
        min(at + size, length) for at, size, length in zip(starts, shape, x.shape, strict=True)
    ]
    x = lax.slice(x, starts, stops)
    if x.shape == shape:
        return x
    widths = [(0, size - length, 0) for size, length in zip(shape, x.shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), widths)


def _joined(*parts: Array, axis: int) -> Array:
    return lax.concatenate(parts, axis)
