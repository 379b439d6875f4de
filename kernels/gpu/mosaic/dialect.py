"""A jaxpr's primitives on tiles that the threads of a block share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ....tracing.ir.program import Site
from ....tracing.ir.scalars import INT32_MAX
from ....tracing.jaxprs.dtypes import is_float
from ....tracing.jaxprs.kinds import ELEMENTWISE
from ....tracing.replay.exact import BARRIERS, opaque
from ...grid import arithmetic
from ...grid.dialect import FLOAT, Dialect, Types, ignored_by, native, types_of
from ...grid.registers import BOOL, register_dtype
from ...report import Shape, blamed_on
from . import products
from .block import Limit, ThreadBlock, box
from .instructions import FUNCTIONS
from .layouts import LANE_BITS, ThreadLayout
from .tiles import REDUCED, Computed, Distributed, InRegisters, as_tile, lanes_of, simplest

_DEEPEST = 24  # A longer chain of postponed work is done at once.
_COMBINE = {"sum": lax.add, "max": lax.max, "min": lax.min}


class MosaicDialect(Dialect):
    """The base class's element-wise rules get scalars or registers; the others here get tiles.

    `by_rows` says that the kernel reduces, so a product should keep its rows together.
    """

    name = "Mosaic GPU"

    def __init__(self, block: ThreadBlock, interpret: bool, by_rows: bool) -> None:
        super().__init__(interpret)
        self.block, self.by_rows = block, by_rows
        self.site: Site | None = None
        self.addend: Any = None  # What the next product's sum starts from, if not zero.
        own = {name: functools.partial(block.isa.function, name) for name in FUNCTIONS}
        self.floats = FLOAT | native("erf") | own
        self.floats["square"] = lambda x: own["mul"](x, x)
        if not interpret:
            self.floats["logistic"] = lambda x: own["div"](jnp.ones_like(x), 1 + lax.exp(-x))

    def spread(self, x: Any, shape: Shape) -> Any:
        return x

    def unmerged(self, x: Any, is_product: bool) -> Any:
        return opaque(x) if self.interpret else x

    def product_of(self, dtype: np.dtype) -> Callable[..., Any]:
        return self.floats["mul"] if is_float(dtype) else lax.mul

    def lower_round(self, types: Types, x: Any, rounding_method: lax.RoundingMethod) -> Any:
        to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
        return arithmetic.round_half(x, to_even, self.floats["floor"])

    def _apply(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name, apply = eqn.primitive.name, super()._apply
        is_copy = name in (*BARRIERS, "copy", "stop_gradient")
        if name in ELEMENTWISE and not is_copy and not self.lacks(name):
            operand, *_, result = types_of(eqn)
            if name != "bitcast_convert_type" or operand.shape == result.shape:
                return [self.each(lambda *xs: apply(eqn, list(xs))[0], args, result)]
        return list(map(simplest, apply(eqn, args)))

    def each(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> Any:
        """An element-wise function of tiles and scalars, with the shape and dtype of `result`."""
        if not any(isinstance(x, Distributed) for x in args):
            return function(*args)
        block, site, shape = self.block, self.site, tuple(result.shape)
        args = [x.broadcast(shape) if isinstance(x, Distributed) else x for x in args]

        def make(layout: ThreadLayout) -> Any:
            operands = [lanes_of(block, x, layout) for x in args]
            with blamed_on(site):
                return function(*operands)

        tile = Computed(block, shape, result.dtype, make, args)
        held = [x for x in args if isinstance(x, InRegisters)]
        if not held:
            return tile if tile.depth < _DEEPEST else tile.materialised()
        best = max(held, key=lambda x: x.priority)
        return InRegisters(
            block, shape, tile.dtype, best.layout, tile.at(best.layout), best.priority
        )

    def within(self, limits: Sequence[Limit], inner: Any, outer: Any, result: Any) -> Any:
        """`inner` in the lanes within the limits, and `outer` in the others."""

        def test(layout: ThreadLayout) -> Any:
            inside = self.block.inside(layout, limits)
            return np.True_ if inside is None else inside

        inside = simplest(Computed(self.block, result.shape or (1,), BOOL, test))
        return self.each(self.select, [inside, inner, outer], result)

    def lower_iota(self, types: Types, dimension: int, **_: object) -> Any:
        shape, dtype = types[0].shape, types[0].dtype

        def make(layout: ThreadLayout) -> Any:
            line, order = layout.mapped(np.eye(len(shape))[[dimension]]).distinct()
            places = self.settle(self.block.places(line).astype(register_dtype(dtype)), dtype)
            return self.block.isa.take(places, order)

        return Computed(self.block, shape, dtype, make)

    def lower_broadcast_in_dim(
        self, types: Types, x: Any, shape: Shape, broadcast_dimensions: Sequence[int], **_: object
    ) -> Any:
        return x.broadcast(tuple(shape), broadcast_dimensions) if isinstance(x, Distributed) else x

    def reshape(self, x: Any, old: Shape, new: Shape) -> Any:
        return x.reshaped(tuple(new)) if isinstance(x, Distributed) else x

    def lower_transpose(self, types: Types, x: Any, permutation: Sequence[int]) -> Any:
        if not isinstance(x, Distributed):
            return x
        long = [axis for axis in permutation if x.shape[axis] > 1]
        # A load should run along memory, so it is done before the last axis changes.
        return (x if long[-1] == max(long) else x.materialised()).transposed(permutation)

    def _moved(self, x: Any, shape: Shape, strides: Any, origin: Any) -> Any:
        if not isinstance(x, Distributed):
            return x
        # Several slices of one tile would each repeat its work.
        return (x.materialised() if x.depth else x).viewed(shape, np.diag(strides), origin)

    def lower_slice(
        self,
        types: Types,
        x: Any,
        start_indices: Sequence[int],
        strides: Sequence[int] | None,
        **_: object,
    ) -> Any:
        shape = types[1].shape
        if shape == types[0].shape:
            return x
        return self._moved(x, shape, strides or [1] * len(shape), start_indices)

    def lower_split(self, types: Types, x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
        along = np.eye(len(types[0].shape), dtype=int)[axis]
        starts = zip(types[1:], np.cumsum([0, *sizes]), strict=False)
        return [self._moved(x, part.shape, along * 0 + 1, along * at) for part, at in starts]

    def lower_rev(self, types: Types, x: Any, dimensions: Sequence[int]) -> Any:
        shape = types[0].shape
        is_turned = np.isin(range(len(shape)), dimensions)
        return self._moved(x, shape, 1 - 2 * is_turned, np.subtract(shape, 1) * is_turned)

    def lower_concatenate(self, types: Types, *parts: Any, dimension: int) -> Any:
        block, result = self.block, types[-1]
        along = np.eye(len(result.shape), dtype=int)[dimension]
        starts = np.cumsum([0, *(kind.shape[dimension] for kind in types[:-2])])

        def make(layout: ThreadLayout) -> Any:
            ends = (np.searchsorted(starts, at, "right") - 1 for at in layout.reach(dimension))
            first, last = (owners.clip(min=0) for owners in ends)
            pieces: list[jax.Array] = []
            where = np.zeros((len(parts), layout.count), int)
            for k, part in enumerate(parts):
                if len(used := np.flatnonzero((first <= k) & (k <= last))):
                    where[k, used] = sum(map(len, pieces)) + np.arange(len(used))
                    pieces.append(
                        lanes_of(block, part, layout.only(used).shifted(-along * starts[k]))
                    )

            def nearest(k: int) -> Any:
                return block.isa.pick(pieces, where[np.clip(k, first, last), range(layout.count)])

            lanes = nearest(0)
            for k in range(1, len(parts)):
                if ((first < k) & (k <= last)).any():
                    is_later = block.inside(layout, [Limit(along, int(starts[k]), INT32_MAX)])
                    lanes = self.select(is_later, nearest(k), lanes)
            return lanes

        return Computed(block, result.shape, result.dtype, make, parts)

    def _reduction(self, name: str, types: Types, x: Any, axes: Sequence[int], **_: object) -> Any:
        (source, result), block = types, self.block
        kind = self.kind_of(name, source.dtype)
        if all(source.shape[axis] == 1 for axis in axes):
            return self.reshape(x, source.shape, result.shape)
        held = as_tile(block, x, source.shape, source.dtype).materialised()
        lanes = arithmetic.as_number(held.registers) if source.dtype == BOOL else held.registers
        inside = block.inside(held.layout, [box(source.shape)[axis] for axis in axes])
        if inside is not None:
            lanes = jnp.where(inside, lanes, ignored_by(kind, lanes.dtype))
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(source.shape))
        layout, lanes = _reduced(block, _COMBINE[kind], held.layout, lanes, shape, axes)
        lanes = lanes != 0 if source.dtype == BOOL else lanes
        lanes = self.settle(lanes, result.dtype) if kind == "sum" else lanes
        reduced = InRegisters(
            block, shape, result.dtype, layout, lanes, max(held.priority, REDUCED)
        )
        return self.reshape(simplest(reduced), shape, result.shape)

    def lower_dot_general(self, types: Types, a: Any, b: Any, **params: Any) -> Any:
        self.require_product(types)
        summed, shared = params["dimension_numbers"]
        left, right = map(
            functools.partial(products.factor, self.block), (a, b), types, shared, summed
        )
        result, addend, self.addend = types[2], self.addend, None
        addend = register_dtype(result.dtype).type(0) if addend is None else addend
        total = products.product(self.block, left, right, self.by_rows, addend)
        total.registers, total.dtype = self.settle(total.registers, result.dtype), result.dtype
        return self.reshape(simplest(total), total.shape, result.shape)


def _folded(block: ThreadBlock, combine: Callable[..., Any], lanes: Any, groups: np.ndarray) -> Any:
    """For each column of `groups`, its registers combined, as a tree."""
    isa, width = block.isa, groups.shape[1]
    while len(groups) > 1:
        half = len(groups) // 2
        pairs = combine(isa.take(lanes, groups[:half]), isa.take(lanes, groups[half : 2 * half]))
        if len(groups) % 2:
            order = np.concatenate([np.arange(len(pairs)), len(pairs) + groups[-1]])
            pairs = isa.pick([pairs, lanes], order)
        lanes, groups = pairs, np.arange(len(pairs)).reshape(-1, width)
    return isa.take(lanes, groups)


def _reduced(
    block: ThreadBlock,
    combine: Callable[..., Any],
    layout: ThreadLayout,
    lanes: Any,
    shape: Shape,
    axes: Sequence[int],
) -> tuple[ThreadLayout, Any]:
    """Within each thread, then each warp, then the block. Every thread gets the same result."""
    rank = len(shape)
    kept, order = layout.mapped(np.diag([axis not in axes for axis in range(rank)])).distinct()
    lanes = _folded(block, combine, lanes, np.argsort(order, stable=True).reshape(kept.count, -1).T)
    bits = np.flatnonzero(layout.weights[list(axes)].any(0))
    for bit in bits[bits < LANE_BITS].tolist():
        lanes = combine(lanes, block.isa.shuffle(lanes, bit))
    if not len(warps := bits[bits >= LANE_BITS]):
        return kept, lanes
    count, wider = 2 ** len(warps), kept.mapped(np.eye(rank + 1, rank, -1))
    weights = wider.weights.copy()
    weights[0, warps] = 1 << np.arange(len(warps))
    each = ThreadLayout(wider.registers, weights)
    every = np.concatenate([wider.shifted([k] + [0] * rank).registers for k in range(count)], 1)
    partial = InRegisters(block, (count, *shape), lanes.dtype, each, lanes)
    lanes = partial.at(ThreadLayout(every, wider.weights))
    return kept, _folded(block, combine, lanes, np.arange(len(lanes)).reshape(count, -1))
