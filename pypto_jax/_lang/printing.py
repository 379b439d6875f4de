"""Printing from inside a running kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..tracing.ir.program import Operand
from . import access, portability
from .branches import BranchScope, truth
from .signatures import public
from .state import emitter
from .symbolic import FloatScalar, SymbolicScalar, SymInt
from .tensor import Tensor


def on_host(action: Callable[..., None], values: Sequence[Any]) -> None:
    """Call `action` when the run gets here, with tensors as their valid part."""
    operands: list[Operand] = []
    readers: list[Callable[[Iterator[Any]], Any]] = []
    for value in values:
        if isinstance(value, Tensor):
            tile = access.read(value)
            operands += [tile.value, *tile.valid]
            readers.append(_valid_box)
        elif isinstance(value, SymbolicScalar | FloatScalar):
            operands.append(value._value if isinstance(value, FloatScalar) else value._index)
            readers.append(lambda arrays: np.asarray(next(arrays))[()])
        else:
            readers.append(lambda _, text=str(value): text)  # type: ignore[misc]

    def show(*arrays: Any) -> None:
        remaining = iter(arrays)
        action(*[read(remaining) for read in readers])

    emitter().print(show, *operands)


def _valid_box(arrays: Iterator[Any]) -> np.ndarray:
    data = np.asarray(next(arrays))
    return data[tuple(slice(int(next(arrays))) for _ in data.shape)]


@contextlib.contextmanager
def when(test: SymInt) -> Iterator[bool]:
    condition = truth(test)
    if isinstance(condition, int):
        yield bool(condition)
        return
    scope = BranchScope(condition)
    yield True
    scope.switch()
    scope.join()


@public
def debug_print(*values: Any, cond: SymInt = 1) -> None:
    """Like `print`, but each time the running kernel gets here, with run-time values."""
    portability.note("Ascend has no `debug_print`.", "Write `pypto.pass_verify_print`.")
    pass_verify_print(*values, cond=cond)


@public
def pass_verify_print(*values: Any, cond: SymInt = 1) -> None:
    """PyPTO's name for `debug_print`."""
    with when(cond) as may_run:
        if may_run:
            on_host(lambda *items: print(*items, flush=True), values)
