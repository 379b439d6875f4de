"""A Program taken apart for code generation: tiles of one primitive each, and steps in order.

Most tiles are never stored. Each is a function from a place to a vector, and a chain of them
becomes the body of one loop nest.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.program import Buffer, Site, StoreMode, Window
from ...tracing.ir.scalars import Index, Value
from ...tracing.ir.shapes import dense_strides, without_units
from .indices import Place, flattened, unflattened
from .llvm import Reg


@dataclass(eq=False)
class Node:
    shape: tuple[int, ...]
    dtype: np.dtype
    operands: tuple[Node, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Constant(Node):
    array: np.ndarray


@dataclass(eq=False)
class Formula(Node):
    """Integers that follow from the place, such as an iota."""

    at: Callable[[Place], Index]


@dataclass(eq=False)
class Pointwise(Node):
    """The operands have the node's shape. `cost` is in instructions."""

    emit: Callable[..., Reg]
    cost: int = 1


@dataclass(eq=False)
class Convert(Node):
    pass


@dataclass(eq=False)
class Remap(Node):
    """The first operand, at `source(place, *coordinates)`.

    The other operands have the node's shape, and give the coordinates, clamped to `[0, limit]`.
    """

    source: Callable[..., Place]
    limits: tuple[int, ...] = ()


@dataclass(eq=False)
class Reshape(Node):
    limits = ()

    @property
    def regroups(self) -> bool:
        """Whether it splits or merges axes, and does not just add or drop those of length 1."""
        return without_units(self.operands[0].shape) != without_units(self.shape)

    def source(self, place: Place) -> Place:
        old = self.operands[0].shape
        if self.regroups:
            return unflattened(flattened(place, dense_strides(self.shape)), old)
        long = (at for at, n in zip(place, self.shape, strict=True) if n != 1)
        return tuple(0 if n == 1 else next(long) for n in old)


@dataclass(eq=False)
class Padded(Node):
    """The first operand within the box `valid`, and the second outside it."""

    valid: tuple[Index, ...]


@dataclass(eq=False)
class Read(Node):
    """The operands are the window's index tensors, broadcast to its shape."""

    window: Window


@dataclass(eq=False)
class Stored(Node):
    """A tile that is computed whole: into scratch, or into the `output` that it fills."""

    output: Buffer | None = field(default=None, kw_only=True)


@dataclass(eq=False)
class Reinterpret(Stored):
    """The operand's bytes."""


@dataclass(eq=False)
class Joined(Stored):
    """The operands side by side, each from its corner on."""

    corners: tuple[tuple[int, ...], ...]

    @property
    def is_woven(self) -> bool:
        """Whether a few operands take turns, element by element."""
        thin, count = (*self.shape[:-1], 1), len(self.operands)
        is_few = count in (2, 4) and count == self.shape[-1] < self.size
        return is_few and all(part.shape == thin for part in self.operands)


@dataclass(eq=False)
class Fold(Stored):
    """`combine` names an arithmetic rule. The shape is the operand's, with 1 along `axes`."""

    combine: str
    axes: tuple[int, ...]


@dataclass(eq=False)
class Running(Stored):
    """The fold of each prefix along an axis."""

    combine: str
    axis: int


@dataclass(eq=False)
class Sorted(Stored):
    """The smallest of each row of distinct int64s, ascending."""


@dataclass(eq=False)
class Product(Stored):
    """`[..., m, k] @ [..., k, n]`, of which only the first `rows` rows matter.

    The operands may be narrower than the result.
    """

    rows: Index


@dataclass(eq=False)
class Step:
    site: Site


@dataclass(eq=False)
class Define(Step):
    node: Node


@dataclass(eq=False)
class Bind(Step):
    """Make a scalar available to Indices."""

    value: Value
    node: Node


@dataclass(eq=False)
class Write(Step):
    """`mask` and the window's `indices` are broadcast to its shape."""

    window: Window
    value: Node
    indices: tuple[Node, ...] = ()
    mask: Node | None = None
    mode: StoreMode = "set"


@dataclass(eq=False)
class Clear(Step):
    buffer: Buffer


@dataclass(eq=False)
class Reserve(Clear):
    """Make room for these rows of a GROWING buffer, and find out where it now lies."""

    rows: Index


@dataclass(eq=False)
class Repeat(Step):
    """A nest of loops, each an index and its count. Threads share it if it has `private` buffers.

    `work` estimates the instructions of one iteration.
    """

    loops: tuple[tuple[Value, Index], ...]
    body: list[Step]
    until: Buffer | None = None
    private: tuple[Buffer, ...] | None = None
    work: Index = 0


@dataclass(eq=False)
class Conditional(Step):
    condition: Index
    then: list[Step]
    otherwise: list[Step] = field(default_factory=list)


def part_of(x: Node, corner: Sequence[Index], shape: Sequence[int]) -> Node:
    """A box of a tile. Its leading axes may be left out of `shape`, and then have length 1."""
    fixed, moved = corner[: -len(shape)], corner[-len(shape) :]
    return Remap(tuple(shape), x.dtype, (x,), lambda at: (*fixed, *map(operator.add, moved, at)))


def converted(x: Node, dtype: np.dtype) -> Node:
    return x if x.dtype == dtype else Convert(x.shape, dtype, (x,))


def operands_of(step: Define | Bind | Write) -> tuple[Node, ...]:
    if isinstance(step, Write):
        return (step.value, *step.indices, *filter(None, [step.mask]))
    return step.node.operands if isinstance(step, Define) else (step.node,)


def window_part(window: Window, axis: int, start: Index, size: int) -> Window:
    """`size` lanes of one of a window's dims, from `start` on."""
    dim = window.dims[axis]
    valid = size if dim.valid == dim.size else scalars.clamp(dim.valid - start, 0, size)
    dims = (*window.dims[:axis], dim._replace(size=size, valid=valid), *window.dims[axis + 1 :])
    offsets = (at + start * dim.stride * (k == dim.axis) for k, at in enumerate(window.offsets))
    return replace(window, offsets=tuple(offsets), dims=dims)


def joined_parts(window: Window, node: Joined) -> Iterator[tuple[Window, Node]]:
    for part, corner in zip(node.operands, node.corners, strict=True):
        box = window
        for axis, (start, size) in enumerate(zip(corner, part.shape, strict=True)):
            box = box if size == node.shape[axis] else window_part(box, axis, start, size)
        yield box, part
