"""Partial evaluation: put numbers in place of some or all of a Program's free sizes.

What the numbers decide is folded, so that the result is the Program that a recording at those sizes
gives. With `n` at 16, the loop gets its count, and its tile loses its mask:

    for i in (n + 7) // 8: mask(x[8 * i], min(n - 8 * i, 8))    becomes    for i in 2: x[8 * i]
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from ..ir import scalars
from ..ir.program import (
    Block,
    Buffer,
    Compute,
    Declare,
    Expect,
    For,
    If,
    Length,
    Load,
    Mask,
    Program,
    Role,
    Statement,
    Store,
    ValidNote,
)
from ..ir.scalars import INT32_MAX, Atom, Index, IndexExpr, Value
from ..jaxprs.compat import interpret, rebind
from ..record.emitter import trace, type_of


class Specialiser:
    """`lengths` are further expressions whose values are known, though their atoms' are not."""

    def __init__(
        self, numbers: Mapping[Any, Index], lengths: Mapping[IndexExpr, int] | None = None
    ) -> None:
        self._atoms: dict[Atom, Index] = dict(numbers)
        self._lengths: Mapping[Any, int] = lengths or {}
        self._values: dict[Value, Any] = {}
        self._buffers: dict[Buffer, Buffer] = {}

    def shape(self, shape: Sequence[Length]) -> tuple[Length, ...]:
        return tuple(self._lengths.get(n, scalars.substitute(n, self._atoms)) for n in shape)

    def buffer(self, buffer: Buffer) -> Buffer:
        if buffer.is_free and buffer not in self._buffers:
            self._buffers[buffer] = replace(buffer, shape=self.shape(buffer.shape))
        return self._buffers.get(buffer, buffer)

    def outline(self, program: Program) -> Program:
        """The Program's parameters and outputs, without its body."""
        return replace(
            program,
            parameters=tuple(map(self.buffer, program.parameters)),
            outputs=tuple(map(self.buffer, program.outputs)),
            sizes=tuple(value for value in program.sizes if value not in self._atoms),
            body=(),
        )

    def program(self, program: Program) -> Program:
        return replace(self.outline(program), body=self._block(program.body))

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, IndexExpr):
            return scalars.substitute(operand, self._atoms)
        return self._values.get(operand, operand) if isinstance(operand, Value) else operand

    def _block(self, block: Block) -> Block:
        return tuple(new for old in block for new in self._statements(old))

    def _statements(self, original: Statement) -> Iterator[Statement]:
        statement = original.map(self._operand)
        match statement:
            case Load(window=window) | Store(window=window):
                buffer, frame = self.buffer(window.buffer), self.shape(window.frame)
                yield replace(statement, window=replace(window, buffer=buffer, frame=frame))
            case Declare():
                yield replace(statement, buffer=self.buffer(statement.buffer))
            case Mask() if statement.valid == statement.result.shape:
                self._values[statement.result] = statement.source
            case ValidNote():
                yield statement
            # One that held from the start is a hint for the estimate.
            case Expect(condition=1) if original.operands != statement.operands:
                pass
            case Compute(role=Role.MERGE, args=(int() as condition, then, otherwise)):
                self._values[statement.results[0]] = then if condition else otherwise
            case Compute(role=Role.SCALAR, args=(int() as number,)) if not statement.jaxpr.eqns:
                self._atoms[statement.results[0]] = number  # `shallow` made this copy.
                yield statement
            case Compute():
                yield _narrowed(statement)
            case If(condition=int() as condition):
                yield from self._block(statement.then if condition else statement.otherwise)
            case For(index=old):
                last = min(max(scalars.bounds(statement.count)[1], 1), INT32_MAX) - 1
                index = self._values[old] = Value((), old.dtype, (0, min(last, old.hi)), old.name)
                self._atoms[old] = scalars.symbol(index)
                yield replace(statement, index=index, body=self._block(statement.body))
            case _:
                yield statement.with_blocks([self._block(block) for block in statement.blocks])


def _narrowed(compute: Compute) -> Compute:
    """An integer that was traced in 64 bits, only to be converted, may now fit 32."""
    inner = compute.jaxpr.jaxpr
    pairs = zip(compute.args, inner.invars, strict=True)
    narrow = {id(var) for x, var in pairs if var.aval.dtype == np.int64 != type_of(x)[1]}
    if not narrow or any(aval.dtype.itemsize == 8 for aval in compute.jaxpr.out_avals):
        return compute
    users = (eqn for eqn in inner.eqns if not narrow.isdisjoint(map(id, eqn.invars)))
    if any(eqn.primitive.name != "convert_element_type" for eqn in users):
        return compute
    return replace(compute, jaxpr=trace(_again, compute.args, jaxpr=compute.jaxpr))


def _again(*args: Array, jaxpr: ClosedJaxpr) -> list[Any]:
    return interpret(jaxpr, args, rebind, calls=())
