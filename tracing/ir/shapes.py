"""Arithmetic on sizes and shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any


def cdiv(a: Any, b: int) -> int:
    """`a / b`, rounded up. For an Index, use `scalars.ceildiv`."""
    return -(-a // b)


def round_up(size: int, unit: int) -> int:
    return cdiv(size, unit) * unit


def dense_strides(shape: Sequence[int]) -> tuple[Any, ...]:
    """Row-major, in elements. Each is an int, or an Index if a free size follows its axis."""
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def replaced(entries: Iterable[Any], axis: int, entry: Any) -> tuple[Any, ...]:
    """A shape, or anything else with an entry for each axis, with one entry changed."""
    return tuple(entry if k == axis else old for k, old in enumerate(entries))


def without_units(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def even_size(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks, of about `most`, that cover `total`."""
    return min(round_up(cdiv(total, cdiv(total, most)), multiple), total)
