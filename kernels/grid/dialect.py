"""Evaluate a jaxpr with only what one Pallas back end is known to compile.

Equations keep their own shapes and dtypes. The arrays that stand for them have register dtypes,
and whatever shape the back end holds them in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.typing import ArrayLike

from ...tracing.ir.shapes import replaced, without_units
from ...tracing.jaxprs import elementary
from ...tracing.jaxprs.compat import interpret as interpret_jaxpr
from ...tracing.jaxprs.dtypes import is_float
from ...tracing.jaxprs.expansions import identity_of, power
from ...tracing.jaxprs.kinds import ELEMENTWISE
from ...tracing.replay.exact import BARRIERS, BY_LIBM, ROUNDING, flushed, opaque
from ..backend import Interpret
from ..report import Shape, Unsupported
from . import arithmetic, expansions, registers
from .arithmetic import SIGN_BIT, as_number
from .registers import BOOL, F32, I32, register_dtype
from .wide import as_float, wide_of

Operations = dict[str, Callable[..., Array]]
# Those of an equation's operands, and then those of its results.
Types = Sequence[ShapedArray]


def types_of(eqn: JaxprEqn) -> Types:
    return cast(Types, [atom.aval for atom in (*eqn.invars, *eqn.outvars)])


def native(*names: str) -> Operations:
    return {name: getattr(lax, name) for name in names}


_ORDERING = native("lt", "le", "gt", "ge", "max", "min")
_MODULAR: Operations = native("add", "sub", "mul", "eq", "ne") | {
    "square": lambda x: x * x,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
}
_INTEGER = _MODULAR | _ORDERING | arithmetic.INTEGER
_UINT32 = {*_MODULAR, "not", "neg", "shift_left", "shift_right_logical"}
_BOOLEAN: Operations = {name: _MODULAR[name] for name in ("and", "or", "xor")} | {
    "not": lax.bitwise_not,
    "ne": lax.bitwise_xor,
    "eq": lambda a, b: ~(a ^ b),
    "max": lax.bitwise_or,
    "min": lax.bitwise_and,
}
FLOAT: Operations = (
    _MODULAR
    | _ORDERING
    | native("abs", "cos", "exp", "exp2", "log", "logistic", "rsqrt", "sin", "tanh")
    | arithmetic.FLOAT
)
# Their result is one of their operands, so it needs no rounding.
_EXACT = {"abs", "ceil", "floor", "max", "min", "neg", "sign"}
_MOST_BATCHED = 32  # Each product of a batch is code of its own.
_LOGICAL = {"reduce_or": "max", "reduce_and": "min"}
REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"} | _LOGICAL


def ignored_by(kind: str, dtype: np.dtype) -> Any:
    return identity_of("add" if kind == "sum" else kind, dtype)[()]


class Dialect:
    """What all back ends share. A `lower_x` method gets the primitive's types and parameters."""

    name: str
    floats: Operations = FLOAT

    def __init__(self, interpret: Interpret = False) -> None:
        self.interpret = interpret

    def refuse(self, what: str) -> Unsupported:
        return Unsupported(f"{self.name} has no {what}")

    def held(self, shape: Shape) -> Shape:
        """The shape in which the back end holds an array."""
        return shape

    def settle(self, x: Array, dtype: np.dtype) -> Array:
        """Registers, rounded or wrapped to a value of `dtype`."""
        if x.dtype == dtype:
            return x
        return x.astype(dtype).astype(F32) if is_float(dtype) else registers.wrap(x, dtype)

    def iota(self, shape: Shape, axis: int) -> Array:
        return lax.broadcasted_iota(I32, self.held(shape), axis)

    def spread(self, x: ArrayLike, shape: Shape) -> Array:
        """A scalar, or an array of the same rank, broadcast."""
        return jnp.broadcast_to(x, self.held(shape))

    def constant(self, array: ArrayLike, dtype: np.dtype) -> Array:
        array = np.asarray(array).astype(dtype)
        if not array.size:
            raise Unsupported("Pallas takes no empty array")
        if array.tobytes() != array.reshape(-1)[:1].tobytes() * array.size:
            return self.expanded(functools.partial(expansions.table, array), [])
        number = jnp.asarray(array.reshape(-1)[0].astype(register_dtype(dtype)))
        # The interpreter compiles with XLA, which would fold (x + c) - c to x.
        is_hidden = self.interpret is True and is_float(dtype)
        return self.spread(lax.optimization_barrier(number) if is_hidden else number, array.shape)

    def evaluate(self, jaxpr: ClosedJaxpr, args: Sequence[Array]) -> list[Any]:
        return interpret_jaxpr(jaxpr, args, self._apply, self.constant)

    def expanded(
        self, function: Callable[..., Array], types: Types, *args: Array, **params: Any
    ) -> Array:
        """A function of one result, by way of the primitives that it is written with."""
        specs = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in types[: len(args)]]
        return self.evaluate(jax.make_jaxpr(functools.partial(function, **params))(*specs), args)[0]

    def _apply(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name in ("optimization_barrier", "copy", "stop_gradient"):
            return args
        # A batched loop's jaxpr has XLA's barriers in it. Here `unmerged` does their job.
        if name in BARRIERS:
            return args[:1] or [self.constant(-0.0, F32)]
        rule = getattr(self, f"lower_{name}", None)
        if name in REDUCTIONS:
            rule = functools.partial(self._reduction, name)
        elif rule is None and name in expansions.EXPANSIONS:
            rule = functools.partial(self.expanded, expansions.EXPANSIONS[name])
        elif self.lacks(name):
            rule = functools.partial(self._elementary, elementary.FUNCTIONS[name])
        elif rule is None and name in ELEMENTWISE:
            rule = functools.partial(self._elementwise, name)
        if rule is None:
            raise self.refuse(name)
        types = types_of(eqn)
        if name == "convert_element_type" and _changes_width(*types):
            (x,), (source, target) = args, (aval.dtype for aval in types)
            x = wide_of(x, source == np.uint32)
            if target == F32:
                return [as_float(x)]
            return [x if target == np.int64 else registers.wrap(x.low, target)]
        for aval in types:
            register_dtype(aval.dtype)
            if 0 in aval.shape:
                raise Unsupported("Pallas takes no empty array")
        results = rule(types, *args, **eqn.params)
        return results if eqn.primitive.multiple_results else [results]

    def lacks(self, name: str) -> bool:
        """Whether an elementary function must be written out."""
        return name in elementary.FUNCTIONS and name not in self.floats

    def _elementary(
        self, function: Callable[..., Array], types: Types, *args: Array, **_: object
    ) -> Array:
        def in_fp32(*xs: Array) -> Array:
            return function(*(x.astype(F32) for x in xs)).astype(types[-1].dtype)

        return self.expanded(in_fp32, types, *args)

    def _elementwise(self, name: str, types: Types, *args: Array, **_: object) -> Array:
        dtype, result = types[0].dtype, types[-1]
        table = self.floats if is_float(dtype) else _BOOLEAN if dtype == BOOL else _INTEGER
        is_unsigned = dtype == np.uint32
        # Narrow signed integers are carried with copies of their sign bit above them.
        shifts_in_sign = name == "shift_right_logical" and dtype.kind == "i" and dtype != I32
        is_known = not is_unsigned or name in _UINT32 or name in _ORDERING
        if name not in table or not is_known or any(t.dtype != dtype for t in types[:-1]):
            raise self.refuse(f"{name} of {dtype.name}")
        if name == "shift_right_arithmetic" and dtype.kind == "u":
            args = (registers.wrap(args[0], np.dtype(f"i{dtype.itemsize}")), args[1])
        if shifts_in_sign:
            args = (registers.wrap(args[0], np.dtype(f"u{dtype.itemsize}")), args[1])
        if is_unsigned and name in _ORDERING:
            x = table[name](*(arg ^ SIGN_BIT for arg in args))
            return x if x.dtype == BOOL else x ^ SIGN_BIT
        args = tuple(self.spread(arg, result.shape) for arg in args)
        if self.interpret and name == "div" and is_float(dtype):
            args = (args[0], lax.select(args[0] != args[0], *args))  # Or XLA takes a reciprocal.
        if self.interpret and name in BY_LIBM and is_float(dtype):
            args = tuple(map(flushed, args))
        x = table[name](*args)
        if name in ROUNDING and is_float(result.dtype):
            x = self.unmerged(x, is_product=name in ("mul", "square"))
        return x if name in _EXACT and is_float(dtype) else self.settle(x, result.dtype)

    def unmerged(self, x: Array, is_product: bool) -> Array:
        """A real back end would fuse a product into the next sum; an interpreter's XLA, more."""
        return opaque(x) if is_product or self.interpret else x

    def lower_integer_pow(self, types: Types, x: Array, y: int) -> Array:
        one, dtype = jnp.ones_like(x), types[-1].dtype
        if not is_float(dtype):
            return self.settle(power(x, y, one), dtype)
        x = opaque(power(x, abs(y), one))
        return self.settle(opaque(self.floats["div"](one, x)) if y < 0 else x, dtype)

    def lower_round(self, types: Types, x: Array, rounding_method: lax.RoundingMethod) -> Array:
        return arithmetic.round_half(x, rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN)

    def lower_select_n(self, types: Types, which: Array, *cases: Array) -> Array:
        if types[0].dtype != BOOL or len(cases) != 2:
            raise self.refuse("selection by an integer")
        return self.select(self.spread(which, types[-1].shape), cases[1], cases[0])

    def select(self, condition: Array, a: Array, b: Array) -> Array:
        if a.dtype == BOOL:
            return (condition & a) | (~condition & b)
        return jnp.where(condition, a, b)

    def lower_convert_element_type(self, types: Types, x: Array, **_: object) -> Array:
        source, target = (aval.dtype for aval in types)
        if source == target:
            return x
        if BOOL in (source, target):
            return x != x.dtype.type(0) if target == BOOL else as_number(x, register_dtype(target))
        if is_float(source) != is_float(target) and np.uint32 in (source, target):
            raise self.refuse("conversion between uint32 and floats")
        if is_float(source) and not is_float(target):
            return registers.truncate(x, target)
        return self.settle(x.astype(register_dtype(target)), target)

    def lower_bitcast_convert_type(self, types: Types, x: Array, **_: object) -> Array:
        return registers.reinterpret(x, types[0].dtype, types[1].dtype)

    def lower_reduce_precision(
        self, types: Types, x: Array, exponent_bits: int, mantissa_bits: int
    ) -> Array:
        if (exponent_bits, mantissa_bits) != (8, 7):
            raise self.refuse("reduce_precision, other than to bfloat16")
        return registers.round_to_bfloat16(x)

    def lower_iota(self, types: Types, dimension: int, **_: object) -> Array:
        dtype = types[0].dtype
        return self.settle(
            self.iota(types[0].shape, dimension).astype(register_dtype(dtype)), dtype
        )

    def lower_broadcast_in_dim(
        self, types: Types, x: Array, shape: Shape, broadcast_dimensions: Sequence[int], **_: object
    ) -> Array:
        if types[0].shape:
            lengths = dict(zip(broadcast_dimensions, types[0].shape, strict=True))
            x = self.reshape(x, types[0].shape, tuple(lengths.get(k, 1) for k in range(len(shape))))
        return self.spread(x, shape)

    def lower_reshape(
        self, types: Types, x: Array, dimensions: Sequence[int] | None, **_: object
    ) -> Array:
        if dimensions is not None:
            raise self.refuse("reshape that transposes")
        return self.reshape(x, types[0].shape, types[1].shape)

    def lower_squeeze(self, types: Types, x: Array, **_: object) -> Array:
        return self.reshape(x, types[0].shape, types[1].shape)

    def reshape(self, x: Array, old: Shape, new: Shape) -> Array:
        if without_units(old) != without_units(new) and not self.can_regroup(old, new):
            raise self.refuse(f"reshape from {old} to {new}")
        if x.shape == self.held(new):
            return x
        if not x.shape:
            return self.spread(x, new)
        return as_numbers(lambda lanes: lanes.reshape(self.held(new)), x)

    def can_regroup(self, old: Shape, new: Shape) -> bool:
        return False

    def lower_transpose(self, types: Types, x: Array, permutation: Sequence[int]) -> Array:
        old, new = types[0].shape, types[1].shape
        moving = [axis for axis in permutation if old[axis] != 1]
        if moving == sorted(moving):
            return self.reshape(x, old, new)
        if len(moving) > 2:
            raise self.refuse("transpose of more than two axes")
        matrix = self.reshape(x, old, without_units(old))
        return self.reshape(as_numbers(jnp.transpose, matrix), without_units(new), new)

    def kind_of(self, name: str, dtype: np.dtype) -> str:
        """Whether a reduction is a "sum", "max" or "min" of registers."""
        is_unordered = dtype == np.uint32 and REDUCTIONS[name] != "sum"
        if is_unordered or (name in _LOGICAL and dtype != BOOL):
            raise self.refuse(f"{name} of {dtype.name}")
        return REDUCTIONS[name]

    def _reduction(
        self, name: str, types: Types, x: Array, axes: Sequence[int], **_: object
    ) -> Array:
        (source, result), kind = types, self.kind_of(name, types[0].dtype)

        def reduce(lanes: Array) -> Array:
            shape = source.shape
            for axis in sorted((axis for axis in axes if shape[axis] > 1), reverse=True):
                lanes = self.reduce(kind, lanes, shape, axis)
                shape = replaced(shape, axis, 1)
            return self.reshape(lanes, shape, result.shape)

        if kind == "sum":
            return self.settle(as_numbers(reduce, x), result.dtype)
        if not (self.interpret and is_float(source.dtype)):
            return as_numbers(reduce, x)
        # An interpreter's XLA drops NaN from a long row.
        marks = reduce(jnp.where(x != x, np.float32(1 if kind == "max" else -1), np.float32(0)))
        return jnp.where(marks != 0, np.float32(np.nan), reduce(x))

    def without_padding(self, x: Array, shape: Shape, axis: int, kind: str = "sum") -> Array:
        """Lanes held beyond the end of an axis, set to what a reduction ignores."""
        return jnp.where(self.iota(shape, axis) < shape[axis], x, ignored_by(kind, x.dtype))

    def reduce(self, kind: str, x: Array, shape: Shape, axis: int) -> Array:
        """The "sum", "max" or "min" along an axis, which keeps length 1."""
        return getattr(jnp, kind)(x, axis=axis, keepdims=True)

    def require_product(self, types: Types) -> None:
        dtype, result = types[0].dtype, types[2]
        if types[1].dtype != dtype or not (is_float(dtype) or dtype == np.int8):
            raise self.refuse(f"matmul of {dtype.name} and {types[1].dtype.name}")
        if register_dtype(result.dtype) != register_dtype(dtype):
            raise self.refuse(f"matmul of {dtype.name} into {result.dtype.name}")

    def lower_dot_general(self, types: Types, a: Array, b: Array, **params: Any) -> Array:
        self.require_product(types)
        contracted, batch = params["dimension_numbers"]
        count = math.prod(types[0].shape[axis] for axis in batch[0])
        if count > _MOST_BATCHED:
            raise self.refuse(f"batch of more than {_MOST_BATCHED} products in one tile")
        if count > 1:
            return self.expanded(expansions.batched_product, types, a, b, **params)
        matrices, axes = [], []
        for x, aval, summed in zip((a, b), types, contracted, strict=False):
            long = [axis for axis, size in enumerate(aval.shape) if size > 1]
            if len(summed) != 1 or len(set(long) - set(summed)) > 1:
                raise self.refuse("matmul of more than two axes")
            depth = aval.shape[summed[0]]
            axes.append(int(not long or long[-1] <= summed[0]))
            other = math.prod(aval.shape) // depth
            shape = (other, depth) if axes[-1] else (depth, other)
            matrices.append((self.reshape(x, aval.shape, shape), shape))
        dtype, result = types[0].dtype, types[2]
        (a, a_shape), (b, b_shape) = matrices
        product = self.matmul(a, b, (a_shape, b_shape), axes, dtype)
        product = self.reshape(product, (a_shape[1 - axes[0]], b_shape[1 - axes[1]]), result.shape)
        return self.settle(product, result.dtype)

    def matmul(
        self, a: Array, b: Array, shapes: tuple[Shape, Shape], axes: list[int], dtype: np.dtype
    ) -> Array:
        """The product of two matrices of `dtype`, summed along `axes` in 32 bits."""
        return lax.dot_general(
            a.astype(dtype),
            b.astype(dtype),
            (((axes[0],), (axes[1],)), ((), ())),
            precision=lax.Precision.HIGHEST if dtype == F32 else lax.Precision.DEFAULT,
            preferred_element_type=register_dtype(dtype),
        )

    def lower_slice(
        self,
        types: Types,
        x: Array,
        start_indices: Sequence[int],
        strides: Sequence[int] | None,
        **_: object,
    ) -> Array:
        shape = types[0].shape
        for axis, size in enumerate(types[1].shape):
            if size != shape[axis]:
                stride = strides[axis] if strides and size > 1 else 1
                cut = functools.partial(self.cut, shape, axis, start_indices[axis], size, stride)
                x, shape = as_numbers(cut, x), replaced(shape, axis, size)
        return x

    def lower_split(self, types: Types, x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
        starts = np.cumsum([0, *sizes]).tolist()
        return [
            as_numbers(functools.partial(self.cut, types[0].shape, axis, start, int(size), 1), x)
            for start, size in zip(starts, sizes, strict=False)
        ]

    def cut(self, shape: Shape, axis: int, start: int, size: int, stride: int, x: Array) -> Array:
        raise self.refuse("slices")

    def lower_concatenate(self, types: Types, *parts: Array, dimension: int) -> Array:
        shapes = [aval.shape for aval in types[:-1]]
        return as_numbers(lambda *lanes: self.join(lanes, shapes, dimension), *parts)

    def join(self, parts: Sequence[Array], shapes: Sequence[Shape], axis: int) -> Array:
        raise self.refuse("concatenation")


def _changes_width(source: ShapedArray, target: ShapedArray) -> bool:
    """Whether this converts an integer scalar to or from int64, or an int64 to fp32."""
    dtypes = (source.dtype,) if target.dtype == F32 else (source.dtype, target.dtype)
    is_integral = all(dtype.kind in "iu" and dtype != np.uint64 for dtype in dtypes)
    return is_integral and np.int64 in dtypes and not source.shape


def as_numbers(move: Callable[..., Array], *arrays: Array) -> Array:
    """Rearrange arrays. Booleans are masks in hardware, and travel as integers."""
    if arrays[0].dtype == BOOL:
        return move(*map(as_number, arrays)) != 0
    return move(*arrays)
