"""A Program as text, for reading and for tests."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from pypto_jax.tracing.ir.program import (
    Block,
    Compute,
    Declare,
    For,
    If,
    Load,
    Mask,
    Program,
    Store,
    Window,
)
from pypto_jax.tracing.ir.scalars import spelled


def listing(program: Program) -> str:
    return "\n".join(lines(program.body))


def lines(block: Block, indent: str = "") -> Iterator[str]:
    for statement in block:
        results = ", ".join(f"{_operand(value)}{list(value.shape)}" for value in statement.defines)
        match statement:
            case Load():
                text = f"{results} = {_window(statement.window)}"
            case Store():
                sign = {"set": "=", "add": "+=", "multiply": "*="}[statement.mode]
                mask = "" if statement.mask is None else f" where {_operand(statement.mask)}"
                text = f"{_window(statement.window)} {sign} {_operand(statement.value)}{mask}"
            case Compute() | Mask():
                name = statement.name if isinstance(statement, Compute) else "mask"
                text = f"{results} = {name}({', '.join(map(_operand, statement.operands))})"
            case Declare():
                text = f"declare {_window(Window.whole(statement.buffer))}"
            case For():
                text = f"for {_operand(statement.index)} < {_operand(statement.count)}:"
            case If():
                text = f"if {_operand(statement.condition)}:"
            case _:
                text = type(statement).__name__.lower()
        yield indent + text
        for position, inner in enumerate(statement.blocks):
            yield from [f"{indent}else:"] if position and inner else []
            yield from lines(inner, indent + "  ")


def _operand(operand: Any) -> str:
    is_table = isinstance(operand, np.ndarray) and operand.shape
    if is_table:
        return f"constant{list(operand.shape)}"
    return spelled(operand, lambda value: f"v{id(value) >> 4 & 0xFFF:03x}")


def _window(window: Window) -> str:
    name = window.buffer.name or f"t{id(window.buffer) >> 4 & 0xFFF:03x}"
    if window.is_whole:
        return name
    dims = (f"{_operand(d.valid)} of {d.size} by {d.stride} on {d.axis}" for d in window.dims)
    places = ", ".join(map(_operand, [*window.offsets, *filter(None, window.indices)]))
    return f"{name}[at [{places}]: {', '.join(dims)}]"
