"""See a window's buffer in the shape that makes the window a plain rectangle."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...tracing.ir import scalars
from ...tracing.ir.program import Load, Program, Store, Window
from ...tracing.ir.rewriting import rewritten


def with_boxes(program: Program) -> Program:
    def change(statement: Any) -> list[Any]:
        if isinstance(statement, Load | Store):
            return [replace(statement, window=_with_rows(statement.window))]
        return [statement]

    return replace(program, body=rewritten(program.body, change))


def _with_rows(window: Window) -> Window:
    """Split frame axes until no dim strides over another."""
    for k, dim in sorted(enumerate(window.dims), key=lambda pair: -pair[1].stride):
        axis, pitch = dim.axis, dim.stride
        if window.indices or dim.size == 1 or pitch <= 1 or window.frame[axis] % pitch:
            continue
        row, column = window.offsets[axis] // pitch, window.offsets[axis] % pitch
        if not scalars.proves_le(column + window.span(axis) - (dim.size - 1) * pitch, pitch):
            continue
        dims = [other._replace(axis=other.axis + (other.axis >= axis)) for other in window.dims]
        dims[k] = dim._replace(stride=1)
        before, after = slice(axis), slice(axis + 1, None)
        frame = (*window.frame[before], window.frame[axis] // pitch, pitch, *window.frame[after])
        offsets = (*window.offsets[before], row, column, *window.offsets[after])
        return _with_rows(Window(window.buffer, frame, offsets, tuple(dims)))
    return window
