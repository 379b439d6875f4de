"""Build a graph's nodes and steps with array operations, folding what is trivial."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from ...tracing.ir.program import Buffer, Dim, Level, Scope, Site, Window
from ...tracing.ir.scalars import Index
from ...tracing.ir.shapes import replaced
from ...tracing.jaxprs.dtypes import constant, is_float
from ...tracing.jaxprs.expansions import identity_of
from ..processor import Processor
from . import formats
from .arithmetic import RULES
from .graph import (
    Constant,
    Convert,
    Define,
    Fold,
    Formula,
    Joined,
    Node,
    Pointwise,
    Read,
    Remap,
    Reshape,
    Step,
    Write,
)
from .indices import Place

Shape = Sequence[int]
AnyNode = TypeVar("AnyNode", bound=Node)

SCRATCH = Scope("scratch", Level.LOCAL)
BOOL, INT32, INT64, FLOAT32 = map(np.dtype, (np.bool_, np.int32, np.int64, np.float32))
# These give one of their operands, but perhaps for its sign.
_CHOICES = ("abs", "neg", "max", "min", "select_n")
_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "is_finite")


def arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    if not formats.is_narrow(dtype):
        return dtype
    return FLOAT32 if is_float(dtype) else np.dtype(np.int8)


def scratch(shape: Shape, dtype: np.dtype) -> Buffer:
    return Buffer("", tuple(shape), dtype, SCRATCH)


class GraphBuilder:
    def __init__(self, site: Site, processor: Processor) -> None:
        self.site, self.processor = site, processor
        self.steps: list[Step] = []
        self._in_bfloat16: set[Node] = set()

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Step]]:
        outer, self.steps = self.steps, []
        yield self.steps
        self.steps = outer

    def define(self, node: AnyNode) -> AnyNode:
        self.steps.append(Define(self.site, node))
        return node

    def constant(self, array: Any, dtype: Any = None) -> Node:
        array = np.asarray(array, dtype)
        if array.size > 1 and not any(array.strides):
            return self.broadcast(self.constant(array.flat[0], array.dtype), array.shape)
        return self.define(Constant(array.shape, array.dtype, (), array))

    def number(self, index: Index, dtype: np.dtype) -> Node:
        if isinstance(index, int) and -(2**63) <= index < 2**63:
            return self.convert(self.constant(index, INT64), dtype)
        return self.formula((), dtype, lambda _: index)

    def formula(self, shape: Shape, dtype: np.dtype, at: Callable[[Place], Index]) -> Node:
        if dtype.kind in "iu":
            return self.define(Formula(tuple(shape), dtype, (), at))
        return self.convert(self.formula(shape, INT32 if shape else INT64, at), dtype)

    def iota(self, shape: Shape, axis: int, dtype: np.dtype = INT32) -> Node:
        return self.formula(shape, dtype, lambda place: place[axis])

    def remap(self, x: Node, shape: Shape, source: Callable[..., Place]) -> Node:
        return self.define(Remap(tuple(shape), x.dtype, (x,), source))

    def lookup(
        self, x: Node, shape: Shape, source: Callable[..., Place], *picks: tuple[Node, int]
    ) -> Node:
        """`x` at `source(place, *coordinates)`. A pick is coordinates and their largest value."""
        if not x.size:
            return self.broadcast(self.constant(0, x.dtype), shape)
        operands = (x, *(self.broadcast(node, shape) for node, _ in picks))
        limits = tuple(limit for _, limit in picks)
        return self.define(Remap(tuple(shape), x.dtype, operands, source, limits))

    def broadcast(self, x: Node, shape: Shape, axes: Sequence[int] | None = None) -> Node:
        """`x`, whose axes become the result's `axes`, or its last ones."""
        kept = range(len(shape) - len(x.shape), len(shape)) if axes is None else axes
        if x.size == math.prod(shape) and list(kept) == sorted(kept):
            return self.reshape(x, shape)
        pairs = list(zip(kept, x.shape, strict=True))
        return self.remap(x, shape, lambda place: tuple(place[k] * (n > 1) for k, n in pairs))

    def reshape(self, x: Node, shape: Shape) -> Node:
        source = x.operands[0] if isinstance(x, Reshape) else x
        if source.shape == tuple(shape):
            return source
        if x.shape == tuple(shape):
            return x
        return self.define(Reshape(tuple(shape), x.dtype, (source,)))

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        shape, long = [x.shape[k] for k in order], [k for k in order if x.shape[k] != 1]
        if long == sorted(long):
            return self.reshape(x, shape)
        inverse = np.argsort(order).tolist()
        return self.remap(x, shape, lambda place: tuple(place[k] for k in inverse))

    def slice(
        self, x: Node, starts: Sequence[Index], shape: Shape, steps: Shape | None = None
    ) -> Node:
        moves = list(zip(starts, steps or [1] * len(shape), strict=True))
        if tuple(shape) == x.shape and all(move == (0, 1) for move in moves):
            return x
        return self.remap(
            x, shape, lambda place: tuple(a + place[k] * n for k, (a, n) in enumerate(moves))
        )

    def slice_along(self, x: Node, axis: int, start: Index, size: int) -> Node:
        starts = [start if k == axis else 0 for k in range(len(x.shape))]
        return self.slice(x, starts, [size if k == axis else n for k, n in enumerate(x.shape)])

    def convert(self, x: Node, dtype: Any) -> Node:
        if x.dtype == dtype:
            return x
        if isinstance(x, Constant) and x.size == 1 and dtype == FLOAT32 and x.dtype.itemsize <= 4:
            return self.constant(x.array, dtype)
        if dtype == jnp.bfloat16 and self.holds_bfloat16(x):
            return self.define(Pointwise(x.shape, np.dtype(dtype), (x,), formats.high_halves, 2))
        if isinstance(whole := self.reshape(x, x.shape), Joined):
            # The parts may then go straight to where they are stored.
            parts = tuple(self.convert(part, dtype) for part in whole.operands)
            return self.define(Joined(whole.shape, np.dtype(dtype), parts, whole.corners))
        return self.define(Convert(x.shape, np.dtype(dtype), (x,)))

    def bitcast(self, x: Node, dtype: Any) -> Node:
        """`x` as another dtype of the same width."""
        dtype = np.dtype(dtype)
        if x.dtype == dtype:
            return x
        if formats.is_nibble(dtype):
            low, shift = (15, "lshr") if dtype != jnp.int4 else (255, "ashr")
            return self.define(
                Pointwise(x.shape, dtype, (x,), lambda r: (r << 4).binary(shift, 4) & low)
            )
        kind = formats.register_kind(dtype)
        return self.define(Pointwise(x.shape, dtype, (x,), lambda reg: reg.bitcast(kind), 0))

    def apply(self, name: str, *operands: Node | float, **params: Any) -> Node:
        """An element-wise primitive. Python numbers take the dtype of the last node."""
        nodes = [x for x in operands if isinstance(x, Node)]
        dtype, shape = nodes[-1].dtype, np.broadcast_shapes(*(x.shape for x in nodes))
        nodes = [x if isinstance(x, Node) else self.constant(constant(x, dtype)) for x in operands]
        wide = dtype if name == "select_n" else arithmetic_dtype(dtype)
        if wide != dtype:
            nodes = [self.convert(x, wide) for x in nodes]
        if dtype == BOOL:
            name = {"add": "or", "mul": "and"}.get(name, name)
        rule, args = RULES[name], tuple(self.broadcast(x, shape) for x in nodes)
        emit = functools.partial(rule.emit, wide, **params)
        if name in _PREDICATES:
            return self.define(Pointwise(shape, BOOL, args, emit, rule.cost))
        node = self.define(Pointwise(shape, wide, args, emit, rule.cost))
        if name in _CHOICES and all(map(self.holds_bfloat16, args[name == "select_n" :])):
            self._in_bfloat16.add(node)
        return self.convert(node, dtype)

    def holds_bfloat16(self, x: Node) -> bool:
        """Whether an fp32 tile is known to need no rounding on its way to bf16."""
        while isinstance(x, Remap | Reshape):
            x = x.operands[0]
        if isinstance(x, Constant):
            return x.dtype == FLOAT32 and x.size == 1 and not x.array.view(np.uint32) & 0xFFFF
        is_widened = isinstance(x, Convert) and x.operands[0].dtype == jnp.bfloat16
        return x.dtype == FLOAT32 and (is_widened or x in self._in_bfloat16)

    def where(self, condition: Node, a: Node | float, b: Node | float) -> Node:
        return self.apply("select_n", condition, b, a)

    def fold(self, combine: str, x: Node, axes: Sequence[int]) -> Node:
        """The reduction, with its axes kept."""
        if all(x.shape[k] == 1 for k in axes):
            return x
        shape = tuple(1 if k in axes else n for k, n in enumerate(x.shape))
        wide = self.convert(x, arithmetic_dtype(x.dtype))
        if x.size:
            folded: Node = self.define(Fold(shape, wide.dtype, (wide,), combine, tuple(axes)))
        else:
            folded = self.broadcast(self.constant(identity_of(combine, wide.dtype)), shape)
        return self.convert(folded, x.dtype)

    def read(self, buffer: Buffer) -> Node:
        return self.define(Read(buffer.shape, buffer.dtype, (), Window.whole(buffer)))

    def write(
        self, buffer: Buffer, x: Node, starts: Sequence[Index] = (), steps: Shape | None = None
    ) -> None:
        """Put `x` into a box of the buffer. What overhangs is dropped."""
        strides = steps or [1] * len(x.shape)
        dims = tuple(Dim(n, k, strides[k], n) for k, n in enumerate(x.shape))
        window = Window(buffer, buffer.shape, tuple(starts) or (0,) * len(dims), dims)
        self.steps.append(Write(self.site, window, x))

    def copy_of(self, x: Node) -> Buffer:
        buffer = scratch(x.shape, x.dtype)
        self.write(buffer, x)
        return buffer

    def pad(self, x: Node, fill: Node, widths: Sequence[Sequence[int]]) -> Node:
        """Each width is the padding before, after and between the elements of an axis."""
        sizes = zip(x.shape, widths, strict=True)
        shape = [lo + hi + n + max(n - 1, 0) * gap for n, (lo, hi, gap) in sizes]
        if all(lo <= 0 and hi <= 0 and not gap for lo, hi, gap in widths):
            return self.slice(x, [-lo for lo, _, _ in widths], shape)
        if any(min(lo, hi) < 0 or gap for lo, hi, gap in widths):
            buffer = self.copy_of(self.broadcast(fill, shape))
            self.write(buffer, x, [lo for lo, _, _ in widths], [gap + 1 for _, _, gap in widths])
            return self.read(buffer)
        inner = tuple(lo for lo, _, _ in widths)
        boxes = [(x, inner)]
        for axis, (lo, hi, _) in enumerate(widths):
            for start, size in ((0, lo), (lo + x.shape[axis], hi)):
                if math.prod(margin := (*x.shape[:axis], size, *shape[axis + 1 :])):
                    corner = (*inner[:axis], start, *[0] * len(shape[axis + 1 :]))
                    boxes.append((self.broadcast(fill, margin), corner))
        return self.define(Joined(tuple(shape), x.dtype, *zip(*boxes, strict=True)))

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        *starts, end = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
        shape = replaced(parts[0].shape, axis, end)
        corners = tuple(replaced((0,) * len(shape), axis, start) for start in starts)
        return self.define(Joined(shape, parts[0].dtype, tuple(parts), corners))
