"""The replay with a kernel's operands as Pallas refs: the body of a GPU or TPU kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...tracing.ir import program as ir
from ...tracing.ir import scalars
from ...tracing.ir.effects import live_into, with_liveness
from ...tracing.ir.scalars import Index, Value
from ...tracing.ir.windows import lanes_are_distinct
from ...tracing.jaxprs.dtypes import is_float
from ...tracing.record.emitter import trace
from ...tracing.replay import memory
from ...tracing.replay.replay import Replay
from ..report import Shape, Unsupported, blamed_on
from .arithmetic import as_number
from .dialect import Dialect
from .registers import BOOL, I32, register_dtype, wrap
from .wide import Wide, WideIndices, wide_of


class PallasBody(Replay):
    """Subclasses move lanes from and to the buffers in `refs`. The others stay values."""

    stores_int64 = False
    scratch: Collection[ir.Buffer] = ()  # Those in refs that each step must find as zeros.

    def __init__(self, program: ir.Program, dialect: Dialect, refs: Iterable[ir.Buffer]) -> None:
        super().__init__(program)
        self.dialect = dialect
        self.in_refs = frozenset(refs)
        self.indices = WideIndices(self.lookup)

    def read(self, window: ir.Window) -> Any:
        raise NotImplementedError

    def write(self, window: ir.Window, lanes: Any, mask: Any) -> None:
        raise NotImplementedError

    def clear(self, buffer: ir.Buffer) -> None:
        raise NotImplementedError

    def run(self, indices: Iterable[tuple[Value, Any]]) -> None:
        """One step of the grid."""
        self.values.update(indices)
        for buffer in filter(live_into(self.program.body, ()).__contains__, self.scratch):
            self.clear(buffer)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            self.block(self.program.body, ())

    def block(self, block: ir.Block, live_after: Iterable[ir.Buffer]) -> None:
        outer, self.indices = self.indices, WideIndices(self.lookup, self.indices)
        for statement, live in with_liveness(block, live_after):
            with blamed_on(statement.site):
                self.statement(statement, live - self.in_refs)
        self.indices = outer

    def statement(self, statement: ir.Statement, live: frozenset[ir.Buffer]) -> None:
        if isinstance(statement, ir.Declare) and statement.buffer in self.in_refs:
            if statement.buffer not in self.scratch:
                raise Unsupported(f"`{statement.buffer.name}` is cleared while the kernel runs")
            self.clear(statement.buffer)
        if isinstance(statement, ir.For):
            count = self._evaluated(scalars.clamp(statement.count, 0, scalars.INT32_MAX))
            statement = replace(statement, count=count)
        if isinstance(statement, ir.If):
            condition = self._evaluated(scalars.nonzero(statement.condition))
            statement = replace(statement, condition=condition)
        if not isinstance(statement, ir.Expect):
            super().statement(statement, live)

    def _evaluated(self, index: Index) -> Index:
        """The same number, as an index that the replay can evaluate in 32 bits."""
        if isinstance(index, int):
            return index
        value = Value((), I32, scalars.bounds(index))
        self.values[value] = self.index(index)
        return scalars.symbol(value)

    def index(self, index: Index) -> Any:
        if not scalars.fits_int32(index):
            raise Unsupported("an offset may need 64 bits, which Pallas kernels do not have")
        return self.indices.low(index)

    def number(self, index: Index) -> Any:
        """An index into a ref, where a constant must stay a Python int."""
        return index if isinstance(index, int) else self.index(index)

    def operand(self, operand: ir.Operand, dtype: Any = None) -> Any:
        if isinstance(operand, Value):
            return self.lookup(operand)
        if isinstance(operand, np.ndarray):
            is_wide = operand.dtype == np.int64 and not operand.shape
            return (
                wide_of(int(operand)) if is_wide else self.dialect.constant(operand, operand.dtype)
            )
        dtype = np.dtype(dtype or I32)
        if dtype == np.int64:
            return self.indices.wide(operand)
        if dtype == BOOL:
            return self.index(scalars.nonzero(operand)) != 0
        number = self.index(operand) if is_float(dtype) else self.indices.low(operand)
        return self.dialect.settle(number.astype(register_dtype(dtype)), dtype)

    def contents(self, buffer: ir.Buffer) -> Any:
        if buffer.dtype == np.int64:
            return jax.tree.map(
                lambda x: lax.mul(x, I32.type(1)), wide_of(self.memory.get(buffer, 0))
            )
        # A loop cannot carry a mask, so booleans are kept as integers.
        dtype = I32 if buffer.dtype == BOOL else register_dtype(buffer.dtype)
        array = self.memory.get(buffer)
        array = self.dialect.spread(dtype.type(0), buffer.shape) if array is None else array
        # Triton fails on a branch that returns a literal, so scalars are multiplied by 1.
        return array if array.shape else lax.mul(array, dtype.type(1))

    def within(self, shape: Shape, lows: Sequence[Index], highs: Sequence[Index]) -> Any:
        """Which lanes lie in a box; None if all certainly do."""
        tests = []
        for axis, (low, high) in enumerate(zip(lows, highs, strict=True)):
            if not scalars.proves_le(low, 0):
                tests.append(
                    self.dialect.iota(shape, axis) >= self.index(scalars.clamp(low, 0, shape[axis]))
                )
            if not scalars.proves_le(shape[axis], high):
                tests.append(
                    self.dialect.iota(shape, axis) < self.index(scalars.clamp(high, 0, shape[axis]))
                )
        return all_of(tests)

    def is_in_frame(self, window: ir.Window) -> Any:
        """Whether a window's first lane lies in its frame; None if it certainly does."""
        places = zip(window.offsets, window.frame, strict=True)
        tests = (t for at, n in places for t in (scalars.less_equal(0, at), scalars.less(at, n)))
        return all_of(self.index(test) != 0 for test in tests if test != 1)

    def zero_outside(self, inside: Any, lanes: Any) -> Any:
        return self.dialect.select(inside, lanes, jnp.zeros_like(lanes))

    def compute(self, compute: ir.Compute) -> Sequence[Any]:
        pairs = zip(compute.args, compute.jaxpr.in_avals, strict=True)
        return self.dialect.evaluate(compute.jaxpr, [self.operand(x, t.dtype) for x, t in pairs])

    def mask(self, mask: ir.Mask) -> Any:
        source, shape = self.operand(mask.source), mask.result.shape
        inside = None if mask.is_optional else self.within(shape, [0] * len(shape), mask.valid)
        if inside is None:
            return source
        return self.dialect.select(inside, source, self.operand(mask.fill))

    def load(self, load: ir.Load) -> Any:
        window, buffer = load.window, load.window.buffer
        if buffer in self.in_refs:
            return self.read(window)
        array = self.contents(buffer)
        if isinstance(array, Wide):
            return array
        array = array != 0 if buffer.dtype == BOOL else array
        if spans_buffer(window):
            return self.dialect.reshape(array, buffer.shape, window.shape)
        if scalars.values_in(*window.offsets) or window.indices:
            raise Unsupported("an on-chip tensor is indexed at run time")
        fixed = window.map(lambda operand: operand if isinstance(operand, int) else 0)
        jaxpr = trace(_fixed_load, [Value(buffer.shape, buffer.dtype)], window=fixed)
        return self.dialect.evaluate(jaxpr, [array])[0]

    def store(self, store: ir.Store) -> None:
        window, buffer, dialect = store.window, store.window.buffer, self.dialect
        lanes = self.operand(store.value, buffer.dtype)
        is_plain = store.mode == "set" and store.mask is None
        if isinstance(lanes, Wide) and is_plain and buffer not in self.in_refs:
            self.memory[buffer] = lanes
            return
        if isinstance(lanes, Wide) and (store.mode != "set" or not self.stores_int64):
            raise Unsupported("Pallas kernels have no int64")
        lanes = jax.tree.map(lambda part: dialect.spread(part, window.shape), lanes)
        mask = (
            None if store.mask is None else dialect.spread(self.operand(store.mask), window.shape)
        )
        if store.mode != "set":
            old = self.load(ir.Load(store.site, Value(window.shape, buffer.dtype), window))
            lanes = dialect.settle(
                old + lanes if store.mode == "add" else old * lanes, buffer.dtype
            )
        if not lanes_are_distinct(window):
            raise Unsupported("lanes of a scatter may meet, and must then take effect in order")
        if buffer in self.in_refs:
            self.write(window, lanes, mask)
            return
        if not spans_buffer(window):
            raise Unsupported("an on-chip tensor is written in part")
        lanes = as_number(lanes) if buffer.dtype == BOOL else lanes
        mask = all_of([mask, self.within(window.shape, [0] * len(window.dims), window.valid)])
        if mask is not None:
            old = dialect.reshape(self.contents(buffer), buffer.shape, window.shape)
            lanes = jnp.where(mask, lanes, old)
        self.memory[buffer] = dialect.reshape(lanes, window.shape, buffer.shape)


def all_of(tests: Iterable[Any]) -> Any:
    """The conjunction of the tests that are not None; None if there are none."""
    tests = [test for test in tests if test is not None]
    return functools.reduce(operator.and_, tests) if tests else None


def widened(lanes: Any) -> Any:
    """Lanes fresh from memory, in their register dtype."""
    wide = lanes.astype(register_dtype(lanes.dtype))
    # Not every back end extends an unsigned integer with zeros.
    return wrap(wide, lanes.dtype) if lanes.dtype.kind == "u" else wide


def _fixed_load(array: Any, window: ir.Window) -> Any:
    no_values: dict[Value, Any] = {}
    return memory.load(array, window, no_values.__getitem__)


def spans_buffer(window: ir.Window) -> bool:
    dims = tuple(dim._replace(valid=dim.size) for dim in window.dims)
    return ir.Window(window.buffer, window.frame, window.offsets, dims, window.indices).is_whole
