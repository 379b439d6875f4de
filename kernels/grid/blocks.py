"""Tiling: cut a loop-free Program into a grid of blocks along its free axes, after its TileShape.

y = x - x.max(1), of shape [1000, 64]    with blocks of [128, 64] is a grid of 8 steps
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from ...tracing.ir import scalars
from ...tracing.ir.program import (
    Compute,
    Load,
    Mask,
    Program,
    Statement,
    Store,
    Window,
    accesses,
    equations_in,
)
from ...tracing.ir.scalars import Index, Value
from ...tracing.ir.shapes import cdiv
from ...tracing.jaxprs.axes import Labels, axes_of, resize_to
from ...tracing.jaxprs.dtypes import dtypes_of, width_for
from ...tracing.record.emitter import type_of
from ..report import Shape, Unsupported, blamed_on
from .depth import products, with_depth_loops
from .grid import Grid
from .registers import register_dtype

Blocks = dict[int, int]


class Tiling:
    """The axes of a loop-free Program. `cuttable` are those that every store runs along."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.labels, self.sizes, free = _label(program)
        moves = list(accesses(program.body))
        stores = [move for move in moves if isinstance(move, Store)]
        if not stores:
            raise Unsupported("the kernel writes nothing")
        self.main = max(map(self.labels_of, stores), key=lambda ls: self.count(ls, self.sizes))
        cuttable = [a for a in self.main if a in free and self.sizes[a] > 1]
        cuttable = [a for a in cuttable if all(a in self.labels_of(store) for store in stores)]
        self.cuttable = [a for a in cuttable if not any(self._is_fixed(m, a) for m in moves)]
        self.tile = next((s.site.tile for s in reversed(program.body) if s.site.tile), ())
        shapes = [self.main, *self.labels.values()]
        tiled = next((labels for labels in shapes if len(labels) == len(self.tile)), None)
        self.wanted = {} if tiled is None else dict(zip(tiled, self.tile, strict=True))
        names = {eqn.primitive.name for eqn in equations_in(program.body)}
        self.has_matmul = "dot_general" in names
        factors = (factor for found in products(program).values() for factor in found)
        self.depths = [self.labels[load][axis] for load, axis in factors]

    def labels_of(self, move: Load | Store) -> Labels:
        return self.labels[move]

    def _is_fixed(self, move: Load | Store, label: int) -> bool:
        """Whether cutting along the label would split a scratch buffer, or mix up blocks."""
        labels, buffer = self.labels_of(move), move.window.buffer
        if label not in labels:
            return False
        if buffer not in self.program.outputs:
            return buffer not in self.program.parameters
        others = [m for m in accesses(self.program.body) if m.window.buffer is buffer]
        return len({self._place(other, label) for other in others}) > 1

    def _place(self, move: Load | Store, label: int) -> Any:
        dims = dict(zip(self.labels_of(move), move.window.dims, strict=True))
        dim = dims.get(label)
        return dim and (dim.axis, dim.stride, move.window.offsets[dim.axis])

    @staticmethod
    def count(labels: Labels, blocks: Mapping[int, int]) -> int:
        return math.prod(blocks[label] for label in labels)

    def largest(self, blocks: Mapping[int, int]) -> int:
        """The most elements that any array of one step has."""
        return max(self.count(labels, blocks) for labels in self.labels.values())

    def choose(
        self,
        legal: Callable[[int, int], int],
        least: int,
        fits: Callable[[Blocks], bool],
        matmul: tuple[int, int],
    ) -> tuple[Blocks, list[str]]:
        """Blocks of at least `least` elements that fit, with what was done to the TileShape.

        `legal(label, size)` is the next size up that the platform takes, and `matmul` the side
        and depth of a product's block. The changes are the words "legal", "fast" and "fit".
        """
        side, depth = matmul
        asked = {a: min(self.wanted.get(a, 1), self.sizes[a]) for a in self.cuttable}
        if self.has_matmul:
            asked = {a: side if a in self.main[-2:] else 1 for a in self.cuttable}
        blocks = {**self.sizes, **{label: legal(label, size) for label, size in asked.items()}}
        blocks |= {label: min(depth, self.sizes[label]) for label in self.depths}
        changes = ["legal"] * any(blocks[label] != size for label, size in asked.items())
        for label in reversed(self.cuttable):
            while not self.has_matmul and self.largest(blocks) < least:
                if legal(label, 2 * blocks[label]) == blocks[label]:
                    break
                blocks[label] = legal(label, 2 * blocks[label])
                changes.append("fast")
        for label in self.cuttable:
            while not fits(blocks) and blocks[label] > legal(label, 1):
                unit = legal(label, 1)
                blocks[label] = legal(
                    label, unit << (((blocks[label] - 1) // unit).bit_length() - 1)
                )
                changes.append("fit")
        if not fits(blocks):
            whole = max((self.shape(ls, blocks) for ls in self.labels.values()), key=math.prod)
            raise Unsupported(f"even the smallest block, {whole}, does not fit on the chip")
        return blocks, changes

    def reason(self, changes: list[str], words: Mapping[str, str]) -> str:
        """Why the block is not the TileShape, given the platform's words for each change."""
        found = [words[change] for change in dict.fromkeys(changes)]
        if any(size < self.sizes[a] and a not in self.cuttable for a, size in self.wanted.items()):
            found.append("whole along the axes whose elements depend on each other")
        if self.has_matmul or not self.wanted:
            return "; ".join(["chosen without a TileShape of this rank", *found[-1:]])
        return "; ".join(found) or "the TileShape, within the array"

    def cut(self, blocks: Mapping[int, int], reason: str) -> Grid:
        counts = {label: cdiv(self.sizes[label], blocks[label]) for label in self.cuttable}
        indices = {a: Value((), np.int32, (0, n - 1)) for a, n in counts.items() if n > 1}
        starts = {label: scalars.symbol(index) * blocks[label] for label, index in indices.items()}
        sizes = {**self.sizes, **{label: blocks[label] for label in indices}}

        def valid_part(valid: Index, label: int) -> Index:
            return (
                scalars.clamp(valid - starts[label], 0, sizes[label]) if label in starts else valid
            )

        def moved(window: Window, labels: Labels) -> Window:
            offsets, dims = list(window.offsets), []
            for dim, label in zip(window.dims, labels, strict=True):
                offsets[dim.axis] += starts.get(label, 0) * dim.stride
                dims.append(dim._replace(size=sizes[label], valid=valid_part(dim.valid, label)))
            return replace(window, offsets=tuple(offsets), dims=tuple(dims))

        program = self._resized(sizes, moved, valid_part)
        if self.depths:
            program = with_depth_loops(program, max(blocks[label] for label in self.depths))
        return Grid(program, tuple(indices.values()), self.shape(self.main, sizes), reason)

    def flattened(self) -> Tiling:
        """The Program on flat arrays, if it treats all elements alike; otherwise itself."""
        long = [a for a in self.main if self.sizes[a] > 1]
        is_uniform = all(
            [a for a in labels if self.sizes[a] > 1] in (long, [])
            for labels in self.labels.values()
        )
        moves = (move for move in accesses(self.program.body) if math.prod(move.window.shape) > 1)
        if len(long) < 2 or long != self.cuttable or not is_uniform:
            return self
        if not all(m.window.is_whole for m in moves) or any(
            isinstance(statement, Mask) for statement in self.program.body
        ):
            return self
        sizes = {
            **self.sizes,
            **dict.fromkeys(long, 1),
            long[-1]: self.count(self.main, self.sizes),
        }

        def flat(window: Window, labels: Labels) -> Window:
            is_long = long[-1] in labels
            return Window.whole(window.buffer, self.shape(labels, sizes)) if is_long else window

        tiling = Tiling(self._resized(sizes, flat, lambda valid, _: valid))
        elements = math.prod(min(n, self.sizes[a]) for a, n in self.wanted.items())
        tiling.wanted = {tiling.cuttable[-1]: elements} if self.wanted else {}
        return tiling

    @staticmethod
    def shape(labels: Labels, sizes: Mapping[int, int]) -> Shape:
        return tuple(sizes[label] for label in labels)

    def _resized(
        self,
        sizes: Mapping[int, int],
        move: Callable[[Window, Labels], Window],
        valid_part: Callable[[Index, int], Index],
    ) -> Program:
        values = {
            value: Value(self.shape(labels, sizes), value.dtype) if labels else value
            for value, labels in self.labels.items()
            if isinstance(value, Value)
        }

        def rename(operand: Any) -> Any:
            return values[operand] if isinstance(operand, Value) else operand

        body: list[Statement] = []
        for old in self.program.body:
            new: Any = old.map(rename)
            if isinstance(old, Load | Store):
                new = replace(new, window=move(new.window, self.labels_of(old)))
            if isinstance(old, Mask):
                valid = tuple(map(valid_part, old.valid, self.labels[old.result]))
                new = replace(new, valid=valid)
            if isinstance(old, Load | Mask):
                new = replace(new, result=values[old.result])
            if isinstance(old, Compute):
                results = tuple(map(rename, old.results))
                shapes = [type_of(x)[0] for x in (*new.args, *results)]
                new = replace(new, results=results, jaxpr=resize_to(old.jaxpr, shapes))
            body.append(new)
        return replace(self.program, body=tuple(body))


def _label(program: Program) -> tuple[dict[Any, Labels], Mapping[int, int], frozenset[int]]:
    """The axes of each Value and of each access's lanes, their sizes, and the free ones."""
    for statement in program.body:
        with blamed_on(statement.site):
            for value in statement.defines:
                register_dtype(value.dtype)
            if any(isinstance(x, np.ndarray) and x.size != 1 for x in statement.operands):
                raise Unsupported("a Pallas kernel cannot hold a table of constants")
    moves = list(accesses(program.body))
    keys = [*moves, *(value for statement in program.body for value in statement.defines)]

    def tie(a: Any, b: Any) -> None:
        jax.lax.eq(a, b.astype(a.dtype))

    def dataflow(*lanes: Any) -> list[Any]:
        """The computations alone, with whatever must share axes tied by a comparison."""
        arrays: dict[Any, Any] = dict(zip(moves, lanes, strict=True))

        def read(operand: Any, dtype: Any = None) -> Any:
            if isinstance(operand, Value):
                return arrays[operand]
            return operand if isinstance(operand, np.ndarray) else np.zeros((), dtype)

        for s in program.body:
            if isinstance(s, Compute):
                args = (read(x, t.dtype) for x, t in zip(s.args, s.jaxpr.in_avals, strict=True))
                with width_for(*dtypes_of(s.jaxpr.jaxpr)):
                    arrays.update(zip(s.results, jaxpr_as_fun(s.jaxpr)(*args), strict=True))
            elif isinstance(s, Mask):
                arrays[s.result] = read(s.source)
            elif isinstance(s, Load | Store):
                for operand in s.operands:
                    if isinstance(operand, Value) and operand.shape:
                        tie(arrays[s], arrays[operand])
                arrays.update(dict.fromkeys(s.defines, arrays[s]))
        # Unrelated results of one shape can share a grid.
        first: dict[Shape, Any] = {}
        for store in (move for move in moves if isinstance(move, Store)):
            tie(first.setdefault(store.window.shape, arrays[store]), arrays[store])
        return [arrays[key] for key in keys]

    with width_for():
        specs = [jax.ShapeDtypeStruct(m.window.shape, m.window.buffer.dtype) for m in moves]
        axes = axes_of(jax.make_jaxpr(dataflow)(*specs))
    return dict(zip(keys, axes.outputs, strict=True)), axes.sizes, axes.free
