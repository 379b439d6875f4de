"""A Program as a grid of independent steps, and the block of each buffer that a step touches."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...tracing.analysis.overlap import hull, is_box
from ...tracing.ir import program as ir
from ...tracing.ir import scalars
from ...tracing.ir.effects import live_into, writes
from ...tracing.ir.rewriting import substituted
from ...tracing.ir.scalars import Apply, Index, IndexExpr, Value
from ...tracing.ir.shapes import cdiv
from ...tracing.ir.windows import strides_nest
from ...tracing.jaxprs.dtypes import width_for
from ...tracing.replay.evaluate import evaluate
from ..report import Shape, Unsupported
from .runtime_dependence import GridTest


class Span(NamedTuple):
    """Along one axis, a step stays within `[number * size, (number + 1) * size)`."""

    size: int
    number: Index


@dataclass(frozen=True)
class Grid:
    """`program.body` is one step; it runs for each combination of `indices`, in any order.

    `is_proven` says that the steps are known to write different elements. With a
    `test`, they share a loop only if that passes.
    """

    program: ir.Program
    indices: tuple[Value, ...] = ()
    block: Shape = ()
    reason: str = ""
    is_proven: bool = False
    test: GridTest | None = None

    @property
    def shape(self) -> Shape:
        return tuple(index.hi + 1 for index in self.indices)

    @property
    def operands(self) -> tuple[ir.Buffer, ...]:
        return tuple(dict.fromkeys((*self.program.parameters, *self.program.outputs)))

    @property
    def name(self) -> str:
        """The kernel's name, as an identifier that every compiler takes."""
        return re.sub(r"\W|^(?=\d)", "_", self.program.name, flags=re.ASCII)

    def contents(self, arrays: Sequence[Any]) -> Callable[[ir.Buffer], Any]:
        """Each operand's array before the kernel runs, given those of the parameters."""
        with width_for(*(buffer.dtype for buffer in self.program.parameters)):
            given = dict(zip(self.program.parameters, map(jnp.asarray, arrays), strict=True))
        return lambda b: given[b] if b in given else jnp.zeros(b.shape, b.dtype)

    def windows(self, buffer: ir.Buffer) -> list[ir.Window]:
        return [s.window for s in ir.accesses(self.program.body) if s.window.buffer is buffer]

    def spans(self, windows: Sequence[ir.Window]) -> list[Span | None]:
        """For each axis of the windows' frame; None where a step may go anywhere along it."""
        if len({window.frame for window in windows}) > 1:
            raise Unsupported(f"`{windows[0].buffer.name}` is written, and seen in several shapes")
        return [self._span(windows, axis) for axis in range(len(windows[0].frame))]

    def index_map(self, numbers: Sequence[Index]) -> Callable[..., tuple[Any, ...]]:
        """A BlockSpec's function from the grid's indices to the block with these numbers."""

        def block_at(*ids: Any) -> tuple[Any, ...]:
            lookup = dict(zip(self.indices, ids, strict=False)).__getitem__
            return tuple(n if isinstance(n, int) else evaluate(n, lookup) for n in numbers)

        return block_at

    def _span(self, windows: Sequence[ir.Window], axis: int) -> Span | None:
        moves = {self._moving_part(window.offsets[axis]) for window in windows}
        move = moves.pop()
        if moves or isinstance(move, int) or any(window.indices for window in windows):
            return None
        size = math.gcd(*move.terms.values())
        first = min(scalars.bounds(window.offsets[axis] - move)[0] for window in windows) // size
        start = move + first * size
        if all(scalars.proves_le(w.offsets[axis] + w.span(axis), start + size) for w in windows):
            return Span(size, start // size)
        return None

    def _moving_part(self, offset: Index) -> Index:
        terms = offset.terms.items() if isinstance(offset, IndexExpr) else ()
        moving = {atom: n for atom, n in terms if set(atom.values) <= set(self.indices)}
        return IndexExpr(moving, 0) if moving else 0

    def require_apart(self, buffer: ir.Buffer, spans: Iterable[Span | None]) -> None:
        """Refuse unless no two steps share a block of a buffer that they write."""
        known = {atom for span in spans if span for atom in _digits(span.number)}
        parts = {(atom.op, atom.args) for atom in known if isinstance(atom, Apply)}
        known |= {
            scalars.as_atom(a[0]) for op, a in parts if op == "mod" and ("floordiv", a) in parts
        }
        if not known.issuperset(self.indices):
            raise Unsupported(f"different steps may touch the same part of `{buffer.name}`")

    def overwrites(self, buffer: ir.Buffer, spans: Sequence[Span | None]) -> bool:
        """Whether each step begins by replacing all of its block, so needs none of it."""
        first = next(s for s in ir.accesses(self.program.body) if s.window.buffer is buffer)
        if not isinstance(first, ir.Store) or first not in self.program.body:
            return False
        window = first.window
        if first.mask is not None or first.mode != "set" or not is_box(window):
            return False
        for span, at, valid, length in zip(
            spans, window.offsets, hull(window).valid, window.frame, strict=True
        ):
            size, index = span or (length, 0)
            if at != index * size or not reaches_edge(at, valid, size, length):
                return False
        return True

    def fills(self, buffer: ir.Buffer) -> bool:
        """Whether the steps together replace the whole buffer without reading it."""
        windows = self.windows(buffer)
        if len({window.frame for window in windows}) > 1:
            return False
        spans, blocks = self.spans(windows), 1
        for span, length in zip(spans, windows[0].frame, strict=True):
            count = cdiv(length, span.size) if span else 1
            blocks *= count if not span or scalars.bounds(span.number) == (0, count - 1) else 0
        return blocks == math.prod(self.shape) and self.overwrites(buffer, spans)

    def merged(self, factors: Mapping[Value, int], site: ir.Site) -> Grid:
        """Each step runs several of the old ones, in a loop."""
        # Scratch that one step found as zeros must be so for the next too.
        body, indices = (*self._declarations(site), *self.program.body), []
        for index in reversed(self.indices):
            count = index.hi + 1
            factor = min(factors.get(index, 1), count)
            if factor == 1:
                indices.append(index)
                continue
            outer = Value((), np.int32, (0, (count - 1) // factor), index.name)
            inner = Value((), np.int32, (0, factor - 1), index.name)
            first = scalars.symbol(outer) * factor
            body = substituted(body, {index: first + scalars.symbol(inner)})
            body = (ir.For(site, inner, scalars.minimum(factor, count - first), body),)
            indices += [outer] if outer.hi else []
        return replace(self, program=replace(self.program, body=body), indices=tuple(indices[::-1]))

    def _declarations(self, site: ir.Site) -> ir.Block:
        zeroed = live_into(self.program.body, ()).difference(self.operands)
        return tuple(ir.Declare(site, b) for b in writes(self.program.body) if b in zeroed)


def reaches_edge(at: Index, valid: Index, size: int, length: int) -> bool:
    """Whether, of `size` lanes from `at` on, all that lie before `length` are valid."""
    edge = scalars.minimum(size, length - at)
    return valid in (edge, scalars.maximum(edge, 0)) or scalars.proves_le(edge, valid)


def _digits(index: Index) -> list[Any]:
    """The atoms of an index, if their values can all be told from its own."""
    terms = index.terms if isinstance(index, IndexExpr) else {}
    return list(terms) if strides_nest((a.hi - a.lo + 1, w) for a, w in terms.items()) else []
