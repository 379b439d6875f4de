"""The invariants of a Program, which the tests check after recording and after every pass."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pypto_jax.tracing.ir.program import (
    Block,
    Compute,
    For,
    Load,
    Mask,
    Program,
    Statement,
    Store,
    Window,
    values_read,
)
from pypto_jax.tracing.ir.scalars import IndexExpr, Value, bounds
from tests.tracing.listing import lines


class InvalidProgram(AssertionError):
    pass


def verify(program: Program) -> None:
    if undefined := free_values(program.body) - set(program.sizes):
        raise InvalidProgram(f"{program.name} reads {undefined}, which nothing defines")


def free_values(block: Block) -> set[Value]:
    """The Values that a block reads from outside. Raises if a statement of it is malformed."""
    defined: set[Value] = set()
    free: set[Value] = set()
    for statement in block:
        read = set(values_read(statement)).union(*map(free_values, statement.blocks))
        free |= read - defined - ({statement.index} if isinstance(statement, For) else set())
        faults = list(_faults(statement))
        if any(value in defined or value in free for value in statement.defines):
            faults.append("its result was defined or read before")
        if faults:
            raise InvalidProgram(f"{faults[0]}: {next(lines((statement,)))}")
        defined.update(statement.defines)
    return free


def _faults(statement: Statement) -> Iterator[str]:
    match statement:
        case Load(result=result, window=window):
            yield from _window_faults(window)
            if (result.shape, result.dtype) != (window.shape, window.buffer.dtype):
                yield "the result is not of the window's type"
        case Store(window=window, value=value, mask=mask):
            yield from _window_faults(window)
            is_index = isinstance(value, int | IndexExpr)
            if not is_index and _type(value) != (window.shape, window.buffer.dtype):
                yield "the value is not of the window's type"
            if mask is not None and not _broadcasts(_type(mask)[0], window.shape):
                yield "the mask does not broadcast to the window"
        case Compute(jaxpr=jaxpr, args=args, results=results):
            if [_type(x)[0] for x in args] != [aval.shape for aval in jaxpr.in_avals]:
                yield "the operands are not of the jaxpr's shapes"
            if list(map(_type, results)) != list(map(_type, jaxpr.out_avals)):
                yield "the results are not of the jaxpr's types"
        case Mask(result=result, source=source, valid=valid):
            if _type(source)[0] != result.shape or len(valid) != len(result.shape):
                yield "the source, the extents and the result differ in shape"
        case For(index=index):
            if index.shape or index.lo:
                yield "the index is no scalar that starts at 0"


def _window_faults(window: Window) -> Iterator[str]:
    rank = len(window.frame)
    if not window.buffer.is_free and math.prod(window.frame) != window.buffer.size:
        yield "the frame is not the size of the buffer"
    if len(window.offsets) != rank or len(window.indices) not in (0, rank):
        yield "the frame needs one offset for each axis"
    for dim in window.dims:
        if dim.stride < 0 or (dim.stride and not 0 <= dim.axis < rank):
            yield "a dim runs backwards, or along no axis"
        if bounds(dim.valid)[1] < 0 or bounds(dim.valid)[0] > dim.size:
            yield "a valid extent lies outside its dim"
    if not all(index is None or _broadcasts(index.shape, window.shape) for index in window.indices):
        yield "an index tensor does not broadcast to the window"


def _type(operand: object) -> tuple[tuple[int, ...], object]:
    return getattr(operand, "shape", ()), getattr(operand, "dtype", None)


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) == len(to) and all(n in (1, m) for n, m in zip(shape, to, strict=True))
