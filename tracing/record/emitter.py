"""What a front end calls to load, compute and store, whether recording or running at once."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from ..ir import scalars
from ..ir.errors import Location, user_location
from ..ir.program import (
    Buffer,
    Compute,
    Declare,
    Expect,
    Load,
    Mask,
    Operand,
    Print,
    Role,
    Site,
    Statement,
    Store,
    StoreMode,
    Trap,
    Window,
)
from ..ir.scalars import Index, IndexExpr, Value
from ..jaxprs.compat import without_mesh
from ..jaxprs.dtypes import constant, is_float, width_for
from ..jaxprs.float_mode import keeping_subnormals
from ..replay.evaluate import index_dtype
from .sizes import Sizes

# Exprs are walked recursively, so deeper ones are cut into a computed Value.
MAX_EXPR_DEPTH = 24


def type_of(operand: Operand) -> tuple[tuple[int, ...], np.dtype]:
    if isinstance(operand, int | IndexExpr):
        return (), index_dtype(operand)
    return operand.shape, operand.dtype


def trace(function: Callable[..., Any], operands: Sequence[Operand], **static: Any) -> ClosedJaxpr:
    """The jaxpr of `function(*operands, **static)`; the same object for the same request."""
    options = tuple(static.items())
    # The repr tells 1 from 1.0 and 0.0 from -0.0, which compare equal.
    return _trace(function, tuple(map(type_of, operands)), options, repr(options))


@functools.lru_cache(maxsize=4096)
def _trace(
    function: Callable[..., Any], types: tuple[Any, ...], options: tuple[Any, ...], _spelling: str
) -> ClosedJaxpr:
    dtypes = [dtype for _, dtype in types] + [v for _, v in options if isinstance(v, np.dtype)]
    with (
        width_for(*dtypes),
        without_mesh(),
        keeping_subnormals(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        specs = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types]
        return jax.make_jaxpr(lambda *args: _strong(function(*args, **dict(options))))(*specs)


def _strong(results: Any) -> list[Any]:
    """Weakly typed results would change type when a loop carries them."""
    arrays = map(jax.numpy.asarray, jax.tree.leaves(results))
    return [x.astype(x.dtype) if x.weak_type else x for x in arrays]


def _same(x: Array) -> Array:
    return x


class Emitter(abc.ABC):
    """Builds statements. A subclass decides what happens to each."""

    where: Location | None = None  # Set by a front end that knows the user's line already.

    def __init__(self, tile: Callable[[], tuple[int, ...]] = tuple) -> None:
        self._tile, self.sizes = tile, Sizes()

    @abc.abstractmethod
    def emit(self, statement: Statement) -> None: ...

    def site(self) -> Site:
        return Site(self.where or user_location(), self._tile())

    def declare(self, buffer: Buffer, copies: int = 1) -> Buffer:
        self.emit(Declare(self.site(), buffer, copies))
        return buffer

    def load(self, window: Window, used: Sequence[Index] = ()) -> Value:
        result = Value(window.shape, window.buffer.dtype)
        self.emit(Load(self.site(), result, window, tuple(used)))
        return result

    def store(
        self, window: Window, value: Operand, mask: Operand | None = None, mode: StoreMode = "set"
    ) -> None:
        if not isinstance(value, int | IndexExpr):
            assert type_of(value) == (window.shape, window.buffer.dtype), (type_of(value), window)
        self.emit(Store(self.site(), window, value, mask, mode))

    def compute_all(
        self, name: str | Role, function: Callable[..., Any], /, *operands: Operand, **static: Any
    ) -> tuple[Value, ...]:
        """The results of `function(*operands, **static)`, a pure `jax.numpy` function.

        Traces are cached by `function` and the hashable `static`, so prefer a module-level
        function to a closure. 64-bit types are on if an operand, or a NumPy dtype among
        `static`, has 64 bits.
        """
        jaxpr = trace(function, operands, **static)
        results = tuple(Value(aval.shape, aval.dtype) for aval in jaxpr.out_avals)
        name, role = (name.value, name) if isinstance(name, Role) else (name, Role.OP)
        self.emit(Compute(self.site(), results, name, jaxpr, operands, role))
        return results

    def compute(
        self, name: str | Role, function: Callable[..., Any], /, *operands: Operand, **static: Any
    ) -> Value:
        """`compute_all` for a function with one result."""
        (result,) = self.compute_all(name, function, *operands, **static)
        return result

    def mask(
        self, value: Value, valid: Sequence[Index], fill: Any, optional: bool = False
    ) -> Value:
        """`value` with `fill` outside the box `valid`. See `Mask` for `optional`."""
        if tuple(valid) == value.shape or (optional and not is_float(value.dtype)):
            return value
        result = Value(value.shape, value.dtype)
        filler = constant(fill, value.dtype)
        self.emit(Mask(self.site(), result, value, tuple(valid), filler, optional))
        return result

    def as_index(self, value: Value) -> Index:
        """A 0-d integer or boolean Value, for use in offsets, extents and conditions."""
        return scalars.symbol(value)

    def element(self, window: Window) -> Index:
        """The one lane of a window of an integer buffer."""
        return self.as_index(
            self.compute(Role.RESHAPE, jax.numpy.reshape, self.load(window), shape=())
        )

    def shallow(self, index: Index, max_depth: int = MAX_EXPR_DEPTH) -> Index:
        """The same number, in a form that further arithmetic can safely build on."""
        is_shallow = scalars.depth(index) <= max_depth
        if is_shallow and max(map(abs, scalars.bounds(index))) < 2**63:
            return index
        if self.sizes.decide(index):
            # Python's integers do not wrap, and a computed Value would hide that sizes decide it.
            fits = self.sizes.at_most(-(2**62), index) and self.sizes.at_most(index, 2**62)
            return index if is_shallow and fits else self.sizes.known(index)
        if is_shallow:
            return index
        value = self.compute(Role.SCALAR, _same, index)
        value.lo, value.hi = scalars.bounds(index)
        return self.as_index(value)

    def print(self, show: Callable[..., None], *operands: Operand) -> None:
        self.emit(Print(self.site(), show, operands))

    def expect(
        self,
        condition: Index,
        describe: Callable[..., Any],
        *witnesses: Index,
        is_error: bool = True,
    ) -> None:
        """State a rule for checked runs. See `Expect`."""
        if condition != 1:
            self.emit(Expect(self.site(), condition, describe, witnesses, is_error))

    def trap(
        self,
        condition: Index,
        describe: Callable[..., tuple[str, str]],
        *witnesses: Index,
        is_error: bool = True,
    ) -> None:
        """State a rule for every run on CPU. See `Trap`."""
        if condition != 1:
            self.emit(Trap(self.site(), condition, describe, witnesses, is_error))
