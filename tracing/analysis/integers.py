"""Run the few statements of a Program that decide its lengths, in Python and NumPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from ..ir import program as ir
from ..ir import scalars
from ..ir.arithmetic import Arithmetic
from ..ir.effects import writes
from ..ir.scalars import Apply, Index, IndexExpr, Value
from ..jaxprs.compat import without_mesh
from ..jaxprs.dtypes import widest_in, width_for

# Nothing larger is read or computed.
MAX_ELEMENTS = 2**22

_ON_INTS = Arithmetic()


def is_readable(buffer: ir.Buffer) -> bool:
    """Whether an Evaluator may be given this argument."""
    return buffer.size <= (MAX_ELEMENTS if buffer.dtype.kind in "iub" else 1)


def too_large(program: ir.Program) -> list[Value | ir.Buffer]:
    """What an Evaluator must not read or compute."""
    values = [v for v in ir.defined_in(program.body) if math.prod(v.shape) > MAX_ELEMENTS]
    buffers = [buffer for buffer in writes(program.body) if buffer.size > MAX_ELEMENTS]
    return [*values, *buffers, *(b for b in program.parameters if not is_readable(b))]


def is_register(buffer: ir.Buffer) -> bool:
    return not buffer.shape and buffer.dtype.kind in "iub"


class Evaluator:
    """A 0-d integer is held as a Python int. A KeyError means that a Value is not known."""

    def __init__(self, data: Mapping[ir.Buffer, np.ndarray]) -> None:
        self.values: dict[Value, Any] = {}
        self.registers: dict[ir.Buffer, int] = {
            buffer: int(array) for buffer, array in data.items() if is_register(buffer)
        }
        self._given = data
        self._memory: dict[ir.Buffer, np.ndarray] = {}
        self._applied: dict[Apply, int] = {}

    def begin_pass(self, index: Value, position: int) -> None:
        self.values[index] = position
        self._applied = {}

    def number(self, index: Index) -> int:
        if isinstance(index, int):
            return index
        total, applied = index.const, self._applied
        for atom, weight in index.terms.items():
            if isinstance(atom, Value):
                total += weight * self.values[atom]
                continue
            if atom not in applied:
                applied[atom] = _ON_INTS.apply(atom, *map(self.number, atom.args))
            total += weight * applied[atom]
        return total

    def bounds(self, index: Index) -> tuple[int, int]:
        """What is left of an index's range, for one that has a Value that is not known."""
        known = {v: self.values[v] for v in scalars.values_in(index) if v in self.values}
        return scalars.bounds(scalars.substitute(index, known))

    def run(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Load(result=result, window=window) if is_register(window.buffer):
                held = self.registers.get(window.buffer, 0)
                self._define(result, np.full(result.shape, held) if result.shape else held)
            case ir.Load(result=result, window=window):
                places, is_inside = self._places(window)
                self._define(result, np.where(is_inside, self._array(window.buffer)[places], 0))
            case ir.Store():
                self._store(statement)
            case ir.Declare(buffer=buffer):
                self.registers.pop(buffer, None)
                self._memory.pop(buffer, None)
            case ir.Mask(result=result):
                masked = np.full(result.shape, statement.fill)
                box = tuple(slice(self.number(count)) for count in statement.valid)
                masked[box] = self._operand(statement.source)[box]
                self._define(result, masked)
            case ir.Compute():
                for result, value in zip(statement.results, self._results(statement), strict=True):
                    self._define(result, value)

    def _define(self, result: Value, value: Any) -> None:
        is_int = not result.shape and result.dtype.kind in "iub"
        self.values[result] = int(value) if is_int else np.asarray(value, result.dtype)

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, Value):
            return self.values[operand]
        return self.number(operand) if isinstance(operand, IndexExpr) else operand

    def _results(self, compute: ir.Compute) -> list[Any]:
        args, jaxpr = [self._operand(arg) for arg in compute.args], compute.jaxpr
        if compute.role is ir.Role.RESHAPE:
            return [np.reshape(args[0], compute.results[0].shape)]
        if compute.role is ir.Role.TABLE:
            return [args[0].take(args[1], mode="clip")]
        if not jaxpr.eqns and jaxpr.jaxpr.outvars == jaxpr.jaxpr.invars:
            return args
        types = zip(args, jaxpr.in_avals, strict=True)
        typed = [np.asarray(arg).astype(aval.dtype) for arg, aval in types]
        function, widest = _compiled(jaxpr)
        with width_for(widest), without_mesh(), jax.core.eval_context():
            return [np.asarray(result) for result in function(*typed)]

    def _array(self, buffer: ir.Buffer) -> np.ndarray:
        if buffer not in self._memory:
            given = self._given.get(buffer)
            is_blank = given is None or not buffer.size
            self._memory[buffer] = (
                np.zeros(max(buffer.size, 1), buffer.dtype) if is_blank else np.array(given).ravel()
            )
        return self._memory[buffer]

    def _places(self, window: ir.Window) -> tuple[Any, Any]:
        """Each lane's place in the flat buffer, and whether it is inside the frame."""
        lanes = np.indices(window.shape, sparse=True)
        places, is_inside = np.zeros(window.shape, np.int64), np.ones(window.shape, bool)
        for axis, size in enumerate(window.frame):
            at: int | np.ndarray = self.number(window.offsets[axis])
            for lane, dim in zip(lanes, window.dims, strict=True):
                at = at + lane * dim.stride if dim.axis == axis else at
            if window.indices and window.indices[axis] is not None:
                at = at + self._operand(window.indices[axis])
            places, is_inside = places * size + at, is_inside & (at >= 0) & (at < size)
        return np.where(is_inside, places, 0), is_inside

    def _store(self, store: ir.Store) -> None:
        window, value = store.window, self._operand(store.value)
        if is_register(window.buffer) and store.mode == "set" and store.mask is None:
            self.registers[window.buffer] = value if type(value) is int else int(np.sum(value))
            return
        places, is_on = self._places(window)
        for lane, count in zip(np.indices(window.shape, sparse=True), window.valid, strict=True):
            is_on = is_on & (lane < self.number(count))
        if store.mask is not None:
            is_on = is_on & np.asarray(self._operand(store.mask), bool)
        array = self._array(window.buffer)
        values = np.broadcast_to(value, window.shape)[is_on].astype(array.dtype)
        if store.mode == "set":
            array[places[is_on]] = values
        else:
            (np.add if store.mode == "add" else np.multiply).at(array, places[is_on], values)


@functools.lru_cache(maxsize=256)
def _compiled(jaxpr: ClosedJaxpr) -> tuple[Callable[..., Any], np.dtype]:
    return jax.jit(jaxpr_as_fun(jaxpr)), widest_in(jaxpr)
