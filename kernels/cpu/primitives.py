"""Turn a jaxpr into nodes: one rule for each primitive that is not element-wise."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ...tracing.ir import scalars
from ...tracing.ir.program import Dim, Window
from ...tracing.ir.scalars import INT32_MAX, Index, Value
from ...tracing.ir.shapes import replaced
from ...tracing.jaxprs.compat import equations, interpret, scan_counts
from ...tracing.jaxprs.dtypes import is_float
from ...tracing.jaxprs.expansions import EXPANSIONS, expansion_of
from ..report import Unsupported
from . import formats
from .arithmetic import RULES
from .convolutions import convolution
from .graph import (
    Bind,
    Conditional,
    Joined,
    Node,
    Padded,
    Product,
    Reinterpret,
    Repeat,
    Running,
    Sorted,
    Write,
)
from .indices import Place
from .tiles import BOOL, INT32, INT64, GraphBuilder, arithmetic_dtype, scratch

# What only tells XLA or a derivative something.
_IDENTITIES = ("copy", "copy_p", "optimization_barrier", "stop_gradient", "pypto_no_derivative")
_FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}
_MOST_UNROLLED = 512  # In equations.
_KEPT_PARAMETERS = ("y", "rounding_method", "exponent_bits", "mantissa_bits")


class Primitives(GraphBuilder):
    """A method `_on_<primitive>` takes the result's shape, the operands and the parameters."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The leading lanes of a node that matter to its users, where that is not all of them.
        self.extents: dict[Node, tuple[Index, ...]] = {}
        self._unrounded: dict[Node, Node] = {}

    def call(self, jaxpr: ClosedJaxpr, args: Sequence[Node]) -> list[Node]:
        return interpret(jaxpr, args, self._equation, self.constant)

    def _equation(self, eqn: JaxprEqn, args: list[Node]) -> Sequence[Node]:
        name, params = eqn.primitive.name.replace("-", "_"), eqn.params
        aval: Any = eqn.outvars[0].aval
        rule: Callable[..., Any] | None = getattr(self, f"_on_{name}", None)
        if name in _IDENTITIES:
            return args
        if name in EXPANSIONS:
            return self.call(expansion_of(eqn), args)
        if rule:
            result = rule(tuple(aval.shape), *args, **params)
        elif name in RULES:
            kept = {key: params[key] for key in _KEPT_PARAMETERS if key in params}
            result = self.apply(name, *args, **kept)
        elif combine := _FOLDS.get(name.removeprefix("reduce_")):
            result = self.reshape(self.fold(combine, args[0], params["axes"]), aval.shape)
        elif combine := _FOLDS.get(name.removeprefix("cum")):
            result = self._running(combine, args[0], params["axis"], params["reverse"])
        else:
            raise Unsupported(f"there is no native code for JAX's `{name}`")
        return result if eqn.primitive.multiple_results else [self.convert(result, aval.dtype)]

    def _on_convert_element_type(self, _: Any, x: Node, *, new_dtype: Any, **__: Any) -> Node:
        return self.convert(
            self._unrounded.get(x, x) if new_dtype == jnp.bfloat16 else x, new_dtype
        )

    def _on_reduce_precision(self, _: Any, x: Node, **bits: int) -> Node:
        if x.dtype.itemsize == 8:
            raise Unsupported("there is no native code that reduces the precision of fp64")
        rounded = self.apply("reduce_precision", x, **bits)
        if (bits["exponent_bits"], bits["mantissa_bits"]) == (8, 7):
            self._unrounded[rounded] = x  # Converting it to bf16 rounds alike.
        return rounded

    def _on_bitcast_convert_type(self, shape: Any, x: Node, *, new_dtype: Any) -> Node:
        dtype = np.dtype(new_dtype)
        if shape == x.shape:
            return self.bitcast(x, dtype)
        if formats.is_nibble(dtype) or formats.is_nibble(x.dtype):
            raise Unsupported("there is no native code that packs 4-bit values into bytes")
        return self.define(Reinterpret(shape, dtype, (x,)))

    def _on_pow(self, _: Any, x: Node, y: Node) -> Node:
        return self.apply("pow", x, self.convert(y, x.dtype))

    def _on_empty(self, shape_: Any, *, dtype: Any, **_: Any) -> Node:
        """A join of no parts, so that storing it writes nothing."""
        return self.define(Joined(shape_, np.dtype(dtype), (), ()))

    def _on_iota(self, shape_: Any, *, dtype: Any, dimension: int, **_: Any) -> Node:
        return self.iota(shape_, dimension, np.dtype(dtype))

    def _on_broadcast_in_dim(
        self, shape_: Any, x: Node, *, broadcast_dimensions: Any, **_: Any
    ) -> Node:
        return self.broadcast(x, shape_, broadcast_dimensions)

    def _on_reshape(self, shape: Any, x: Node, *, dimensions: Any, **_: Any) -> Node:
        return self.reshape(self.transpose(x, dimensions) if dimensions else x, shape)

    def _on_squeeze(self, shape: Any, x: Node, **_: Any) -> Node:
        return self.reshape(x, shape)

    def _on_transpose(self, _: Any, x: Node, *, permutation: Any) -> Node:
        return self.transpose(x, permutation)

    def _on_rev(self, shape: Any, x: Node, *, dimensions: Any) -> Node:
        starts = [n - 1 if k in dimensions else 0 for k, n in enumerate(shape)]
        return self.slice(x, starts, shape, [-1 if start else 1 for start in starts])

    def _on_slice(self, shape: Any, x: Node, *, start_indices: Any, strides: Any, **_: Any) -> Node:
        return self.slice(
            x, list(map(int, start_indices)), shape, strides and list(map(int, strides))
        )

    def _on_tile(self, shape: Any, x: Node, **_: Any) -> Node:
        pairs = [(whole // max(n, 1), n) for whole, n in zip(shape, x.shape, strict=True)]
        spread = self.broadcast(x, sum(pairs, ()), range(1, 2 * len(shape), 2))
        return self.reshape(spread, shape)

    def _on_concatenate(self, _: Any, *parts: Node, dimension: int) -> Node:
        return self.concatenate(parts, dimension)

    def _on_stack(self, shape: Any, *parts: Node, axis: int) -> Node:
        thin = (*shape[:axis], 1, *shape[axis + 1 :])
        return self.concatenate([self.reshape(part, thin) for part in parts], axis)

    def _on_unstack(self, shape: Any, x: Node, *, axis: int) -> list[Node]:
        return [self.reshape(self.slice_along(x, axis, k, 1), shape) for k in range(x.shape[axis])]

    def _on_split(self, _: Any, x: Node, *, sizes: Any, axis: int) -> list[Node]:
        bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
        return [self.slice_along(x, axis, start, stop - start) for start, stop in bounds]

    def _on_pad(self, _: Any, x: Node, fill: Node, *, padding_config: Any) -> Node:
        return self.pad(x, fill, [tuple(map(int, widths)) for widths in padding_config])

    def _index(self, x: Node, highest: int) -> Index:
        """A scalar node as an Index, clamped to `[0, highest]`."""
        value = Value((), np.int64, (0, highest))
        self.steps.append(Bind(self.site, value, x))
        return scalars.symbol(value)

    def _starts(self, starts: Sequence[Node], x: Node, shape: Sequence[int]) -> list[Index]:
        return [self._index(at, n - m) for at, n, m in zip(starts, x.shape, shape, strict=True)]

    def _on_dynamic_slice(self, shape: Any, x: Node, *starts: Node, **_: Any) -> Node:
        return self.slice(x, self._starts(starts, x, shape), shape)

    def _on_dynamic_update_slice(self, _: Any, x: Node, part: Node, *starts: Node) -> Node:
        buffer = self.copy_of(x)
        self.write(buffer, part, self._starts(starts, x, part.shape))
        return self.read(buffer)

    def _coordinates(
        self, indices: Node, shape: Any, axes: Sequence[int], limits: Sequence[int]
    ) -> tuple[list[Node], Node]:
        """Each column of `indices`, along `axes` of `shape`; and where all are within limits."""
        columns = self._on_unstack(indices.shape[:-1], indices, axis=len(indices.shape) - 1)
        inside = self.constant(True)
        for column, limit in zip(columns, limits, strict=True):
            wide = self.bitcast(self.convert(column, INT64), np.uint64)
            inside = self.apply("and", inside, self.apply("le", wide, limit))
        spread = [self.broadcast(column, shape, axes) for column in columns]
        return spread, self.broadcast(inside, shape, axes if columns else ())

    def _on_gather(self, shape: Any, x: Node, indices: Node, **params: Any) -> Node:
        numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
        batch = [k for k in range(len(shape)) if k not in numbers.offset_dims]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        sliced = [axis for axis in range(len(x.shape)) if axis not in dropped]
        follows = dict(zip(sliced, numbers.offset_dims, strict=True))
        paired = zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
        )
        follows |= {axis: batch[k] for axis, k in paired}
        limits = [x.shape[axis] - sizes[axis] for axis in numbers.start_index_map]
        columns, inside = self._coordinates(indices, shape, batch, limits)

        def source(place: Place, *coordinates: Index) -> Place:
            starts = dict(zip(numbers.start_index_map, coordinates, strict=True))
            return tuple(
                starts.get(axis, 0) + (place[follows[axis]] if axis in follows else 0)
                for axis in range(len(x.shape))
            )

        found = self.lookup(x, shape, source, *zip(columns, limits, strict=True))
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return found
        return self.where(inside, found, self.constant(params["fill_value"], x.dtype))

    def _scatter(self, how: Any, _: Any, x: Node, indices: Node, new: Node, **params: Any) -> Node:
        numbers, rank = params["dimension_numbers"], len(new.shape)
        batch = [k for k in range(rank) if k not in numbers.update_window_dims]
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        sliced = [axis for axis in range(len(x.shape)) if axis not in dropped]
        moves = dict(zip(numbers.update_window_dims, sliced, strict=True))
        sizes = {axis: new.shape[k] for k, axis in moves.items()}
        paired = zip(
            numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True
        )
        moves |= {batch[k]: axis for k, axis in paired}
        axes = numbers.scatter_dims_to_operand_dims
        limits = [x.shape[axis] - sizes.get(axis, 1) for axis in axes]
        columns, inside = self._coordinates(indices, new.shape, batch, limits)
        if is_clipped := params["mode"] == lax.GatherScatterMode.CLIP:
            pairs = zip(columns, limits, strict=True)
            columns = [self.apply("min", self.apply("max", at, 0), limit) for at, limit in pairs]
        picked = dict(sorted(zip(axes, columns, strict=True)))
        varying = Value([n if k in batch else 1 for k, n in enumerate(new.shape)], indices.dtype)
        dims = tuple(Dim(n, moves.get(k, 0), int(k in moves), n) for k, n in enumerate(new.shape))
        marks = tuple(varying if axis in picked else None for axis in range(len(x.shape)))
        window = Window(self.copy_of(x), x.shape, (0,) * len(x.shape), dims, marks)
        mask = None if is_clipped else inside
        self.steps.append(Write(self.site, window, new, tuple(picked.values()), mask, how))
        return self.read(window.buffer)

    _on_scatter = functools.partialmethod(_scatter, "set")
    _on_scatter_add = functools.partialmethod(_scatter, "add")
    _on_scatter_mul = functools.partialmethod(_scatter, "multiply")

    def _running(self, combine: str, x: Node, axis: int, reverse: bool) -> Node:
        flipped = (axis,) * reverse
        wide = self.convert(self._on_rev(x.shape, x, dimensions=flipped), arithmetic_dtype(x.dtype))
        totals = self.define(Running(x.shape, wide.dtype, (wide,), combine, axis))
        return self._on_rev(x.shape, totals, dimensions=flipped)

    def _words(self, x: Node, has_one_zero: bool) -> list[Node]:
        """int32 keys that order as `x` does, the most significant first."""
        x = self.convert(x, arithmetic_dtype(x.dtype))
        whole = np.dtype(f"i{max(x.dtype.itemsize, 4)}")
        if is_float(x.dtype):
            if has_one_zero:  # And one NaN, which comes last.
                x = self.where(self.apply("ne", x, x), math.nan, self.apply("add", x, 0))
            bits = self.bitcast(x, whole)
            x = self.where(
                self.apply("lt", bits, 0), self.apply("xor", bits, np.iinfo(whole).max), bits
            )
        elif x.dtype.kind == "u" and x.dtype.itemsize >= 4:
            x = self.apply("xor", self.bitcast(x, whole), np.iinfo(whole).min)
        if whole == INT32:
            return [self.convert(x, INT32)]
        high = self.convert(self.apply("shift_right_logical", x, 32), INT32)
        return [high, self.apply("xor", self.convert(x, INT32), -(2**31))]

    def _take(self, x: Node, order: Node) -> Node:
        """`x` along its last axis, in this order."""
        last = len(x.shape) - 1
        pick = (order, x.shape[last] - 1)
        return self.lookup(x, order.shape, lambda place, at: replaced(place, last, at), pick)

    def _order(self, words: Sequence[Node], count: int) -> Node:
        """The first `count` places of a stable sort of each row, one word at a time."""
        order, shape = None, words[0].shape
        for k, word in reversed(list(enumerate(words))):
            key = self.convert(self._take(word, order) if order else word, INT64)
            places = self.iota(shape, len(shape) - 1, INT64)
            packed = self.apply("or", self.apply("shift_left", key, 32), places)
            kept = shape if k else (*shape[:-1], count)
            moves = self.convert(self.define(Sorted(kept, INT64, (packed,))), INT32)
            order = self._take(order, moves) if order else moves
        assert order
        return order

    def ranks(self, keys: Node) -> Node:
        """For each of a vector's keys, how many are smaller."""
        (count,), order = keys.shape, self._order(self._words(keys, False), keys.size)
        ordered = self._take(keys, order)
        before = self._take(ordered, self.formula(keys.shape, INT32, lambda at: at[0] - 1))
        starts = self.where(self.apply("ne", ordered, before), self.iota(keys.shape, 0), 0)
        inverse = self._order([order], count)
        return self._take(self._running("max", starts, 0, False), inverse)

    def _to_last(self, x: Node, axis: int) -> Node:
        """`x` with an axis and its last one swapped."""
        order = list(range(len(x.shape)))
        order[axis], order[-1] = order[-1], order[axis]
        return self.transpose(x, order)

    def _on_sort(self, shape: Any, *xs: Node, dimension: int, num_keys: int, **_: Any) -> Any:
        rows = [self._to_last(x, dimension) for x in xs]
        words = [word for key in rows[:num_keys] for word in self._words(key, True)]
        order = self._order(words, shape[dimension])
        return [self._to_last(self._take(x, order), dimension) for x in rows]

    def _on_top_k(self, _: Any, x: Node, *, k: int, axis: int, **__: Any) -> list[Node]:
        rows = self._to_last(x, axis)
        order = self._order([self.apply("not", word) for word in self._words(rows, False)], k)
        return [self._to_last(part, axis) for part in (self._take(rows, order), order)]

    def _product(self, a: Node, b: Node, dtype: np.dtype, rows: Index) -> Node:
        shape, depth = (*a.shape[:-1], b.shape[-1]), a.shape[-1]
        if not depth or not math.prod(shape):
            return self.broadcast(self.constant(0, dtype), shape)
        total = arithmetic_dtype(dtype) if is_float(dtype) else max(INT32, dtype, key=_width)
        return self.define(Product(shape, total, (a, b), rows))

    def _on_dot_general(self, shape: Any, a: Node, b: Node, **params: Any) -> Node:
        (depth_a, depth_b), (batch_a, batch_b) = params["dimension_numbers"]
        free_a = [k for k in range(len(a.shape)) if k not in (*depth_a, *batch_a)]
        free_b = [k for k in range(len(b.shape)) if k not in (*depth_b, *batch_b)]

        def matrices(x: Node, batch: Any, *groups: Any) -> Node:
            sizes = [math.prod(x.shape[k] for k in group) for group in groups]
            ordered = self.transpose(x, [*batch, *itertools.chain(*groups)])
            return self.reshape(ordered, [*(x.shape[k] for k in batch), *sizes])

        left, right = matrices(a, batch_a, free_a, depth_a), matrices(b, batch_b, depth_b, free_b)
        extents = self.extents.get(a, a.shape)
        rows = extents[free_a[0]] if len(free_a) == 1 else left.shape[-2]
        dtype = np.dtype(params["preferred_element_type"] or a.dtype)
        return self.reshape(self._product(left, right, dtype, rows), shape)

    def padded(self, x: Node, valid: Sequence[Index], fill: Node) -> Node:
        node = Padded(x.shape, x.dtype, (x, self.broadcast(fill, x.shape)), tuple(valid))
        if x in self.extents:
            axes = zip(self.extents[x], valid, x.shape, strict=True)
            self.extents[node] = tuple(old if new == n else n for old, new, n in axes)
        return self.define(node)

    def _on_conv_general_dilated(self, shape: Any, x: Node, weight: Node, **params: Any) -> Node:
        return convolution(self, self._product, shape, x, weight, params)

    def _on_scan(self, _: Any, *args: Node, jaxpr: Any, length: int, **params: Any) -> list[Node]:
        fixed, carried = scan_counts(params)
        is_plain = len(args) == fixed + carried == fixed + len(jaxpr.out_avals)
        if is_plain and length * sum(1 for _ in equations(jaxpr.jaxpr)) <= _MOST_UNROLLED:
            for _ in range(length):  # The state then stays in registers.
                args = (*args[:fixed], *self.call(jaxpr, args))
            return list(args[fixed:])
        states = [self.copy_of(x) for x in args[fixed : fixed + carried]]
        stacks = [scratch((length, *a.shape), a.dtype) for a in jaxpr.out_avals[carried:]]
        index = Value((), np.int32, (0, max(length - 1, 0)))
        at = length - 1 - scalars.symbol(index) if params["reverse"] else scalars.symbol(index)
        with self.nested() as body:
            rows = args[fixed + carried :]
            rows = tuple(self.reshape(self.slice_along(x, 0, at, 1), x.shape[1:]) for x in rows)
            results = self.call(jaxpr, [*args[:fixed], *map(self.read, states), *rows])
            for stack, row in zip(stacks, results[carried:], strict=True):
                self.write(stack, self.reshape(row, (1, *row.shape)), (at, *[0] * len(row.shape)))
            for state, result in zip(states, results, strict=False):
                self.write(state, result)
        self.steps.append(Repeat(self.site, ((index, length),), body))
        return [self.read(buffer) for buffer in (*states, *stacks)]

    def _on_while(
        self, _: Any, *args: Node, cond_jaxpr: Any, body_jaxpr: Any, **counts: int
    ) -> Any:
        first = counts["cond_nconsts"]
        second = first + counts["body_nconsts"]
        states, is_done = [self.copy_of(x) for x in args[second:]], scratch((), BOOL)

        def test() -> None:
            (goes_on,) = self.call(cond_jaxpr, [*args[:first], *map(self.read, states)])
            self.write(is_done, self.apply("not", goes_on))

        test()
        with self.nested() as body:
            results = self.call(body_jaxpr, [*args[first:second], *map(self.read, states)])
            for state, result in zip(states, results, strict=True):
                self.write(state, result)
            test()
        index = Value((), np.int32, (0, INT32_MAX - 1))
        self.steps.append(Repeat(self.site, ((index, INT32_MAX),), body, is_done))
        return [self.read(state) for state in states]

    def _on_cond(self, _: Any, which: Node, *args: Node, branches: Any, **params: Any) -> Any:
        if params.get("branches_platforms"):
            raise Unsupported("there is no native code for an op that differs between platforms")
        index = self._index(which, len(branches) - 1)
        results = [scratch(aval.shape, aval.dtype) for aval in branches[0].out_avals]
        for k, branch in enumerate(branches):
            with self.nested() as arm:
                for buffer, result in zip(results, self.call(branch, args), strict=True):
                    self.write(buffer, result)
            self.steps.append(Conditional(self.site, scalars.equal(index, k), arm))
        return [self.read(buffer) for buffer in results]


def _width(dtype: np.dtype) -> int:
    return dtype.itemsize
