"""Keep Python's collector from walking all of JAX again and again while we build large trees."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 100_000


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """It takes about a sixth off a long kernel's first call."""
    first, *older = gc.get_threshold()
    is_outermost = 0 < first < _ALLOCATIONS  # 0 means that the program has switched it off.
    if is_outermost:
        gc.set_threshold(_ALLOCATIONS, *older)
    try:
        yield
    finally:
        if is_outermost:
            gc.set_threshold(first, *older)
