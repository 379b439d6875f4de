"""Run a Program under JAX's tracer, with buffers as values: a pure function of arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from ..ir import program as ir
from ..ir import scalars
from ..ir.effects import with_liveness, writes
from ..ir.scalars import INT32_MAX, Value
from ..jaxprs.dtypes import is_float, is_half, width_for
from . import hazards, memory
from .evaluate import evaluate, repeat
from .exact import Ops
from .refusals import no_derivative
from .wide_gradients import buffers_to_hold_wide, widened

BufferArrays = dict[ir.Buffer, Any]

# A loop of unknown length differentiates by running this many masked iterations at most.
MAX_MASKED_TRIPS = 2**16


def dtypes_in(program: ir.Program) -> set[np.dtype]:
    buffers = (*program.parameters, *program.outputs, *writes(program.body))
    defined = (value for statement in ir.walk(program.body) for value in statement.defines)
    return {buffer.dtype for buffer in buffers} | {value.dtype for value in defined}


def _apart(function: Callable[[Any], Any], stand_in: Callable[[Any], Any], array: Any) -> Any:
    """`function(array)`, in a branch that XLA can neither fold nor fuse with anything."""
    return lax.cond(lax.optimization_barrier(np.True_), function, stand_in, array)


def _fence(array: Any) -> Any:
    """An update that XLA fuses with a reshape is no longer in place."""
    return _apart(lax.optimization_barrier, lambda a: a, array)


def _forward_only(array: Any, loop: ir.For) -> Any:
    return no_derivative(
        array,
        f"This loop's length is known only at run time, and may pass {MAX_MASKED_TRIPS}, so "
        "reverse mode cannot go back through its forward-mode derivative.",
        "Take jax.jvp of the gradient instead of the gradient of jax.jvp; or bound its length, "
        "with `pypto.min(count, 128)` or TIK's `scalar_min`.",
        loop.site.where,
        forward=True,
    )


def replay(program: ir.Program, differentiable: bool = False) -> Callable[..., tuple[Any, ...]]:
    """The function from the arrays of `program.parameters` to those of `program.outputs`."""

    def run(*arrays: Any) -> tuple[Any, ...]:
        return Replay(program, differentiable).call(arrays)

    run.__name__ = program.name
    return run


def trace_program(function: Callable[..., Any], program: ir.Program) -> ClosedJaxpr:
    """The jaxpr of a function of the Program's parameters."""
    with width_for(*(buffer.dtype for buffer in program.parameters)):
        specs = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in program.parameters]
        return jax.make_jaxpr(function)(*specs)


class Replay:
    """One pass over a Program. Other interpreters override its per-statement methods.

    The differentiable form gives up in-place tricks and bounds its loops, so that JAX can
    transform it.
    """

    def __init__(self, program: ir.Program, differentiable: bool = False) -> None:
        self.program = program
        self.differentiable = differentiable
        self.values: dict[Value, Any] = {}
        self.memory: BufferArrays = {}
        self.isolated = set() if differentiable else hazards.loads_to_isolate(program)
        self.reshaping = set() if differentiable else hazards.reshaping_loads(program)
        self.as_bits = set() if differentiable else hazards.buffers_to_hold_as_bits(program)
        self.as_fp32 = buffers_to_hold_wide(program) if differentiable else set()
        self.frames = {} if differentiable else hazards.frames_to_hold(program)

    def call(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        program = self.program
        with width_for(*dtypes_in(program)), jax.numpy_dtype_promotion("standard"):
            self.ops = Ops(s.jaxpr for s in ir.walk(program.body) if isinstance(s, ir.Compute))
            self._hold_wide(list(self.values))
            for buffer, array in zip(program.parameters, arrays, strict=True):
                held = self._fenced(buffer, jnp.asarray(array).reshape(self._frame(buffer)))
                self.memory[buffer] = self._packed(buffer, held)
            self.block(program.body, program.outputs)
            return tuple(map(self._output, program.outputs))

    def _hold_wide(self, values: Iterable[Value]) -> None:
        if self.differentiable:
            self.values |= {v: widened(self.values[v]) for v in values if is_half(v.dtype)}

    def _frame(self, buffer: ir.Buffer) -> tuple[int, ...]:
        return self.frames.get(buffer, buffer.shape)

    def _fenced(self, buffer: ir.Buffer, array: Any) -> Any:
        return _fence(array) if buffer in self.frames else array

    def _output(self, buffer: ir.Buffer) -> Any:
        array = self._fenced(buffer, self.contents(buffer))
        return self._unpacked(buffer, array).reshape(buffer.shape)

    def _packed(self, buffer: ir.Buffer, x: Any) -> Any:
        x = widened(x) if buffer in self.as_fp32 else x
        return lax.bitcast_convert_type(x, np.uint16) if buffer in self.as_bits else x

    def _unpacked(self, buffer: ir.Buffer, x: Any) -> Any:
        x = x.astype(buffer.dtype) if buffer in self.as_fp32 else x
        return lax.bitcast_convert_type(x, buffer.dtype) if buffer in self.as_bits else x

    def contents(self, buffer: ir.Buffer) -> Any:
        if buffer in self.memory:
            return self.memory[buffer]
        dtype = np.float32 if buffer in self.as_fp32 else buffer.dtype
        return jnp.zeros(self._frame(buffer), np.uint16 if buffer in self.as_bits else dtype)

    def lookup(self, value: Value) -> Any:
        array = self.values[value]
        return array.astype(value.dtype) if self.differentiable and is_half(value.dtype) else array

    def operand(self, operand: ir.Operand, dtype: Any = None) -> Any:
        if isinstance(operand, Value):
            return self.lookup(operand)
        if not isinstance(operand, np.ndarray):
            return jnp.asarray(evaluate(operand, self.lookup, dtype))
        # XLA folds (x + c) - c to x when it can see c, which breaks a common rounding trick.
        array = jnp.asarray(operand)
        return lax.optimization_barrier(array) if is_float(operand.dtype) else array

    def block(self, block: ir.Block, live_after: Iterable[ir.Buffer]) -> None:
        for statement, live in with_liveness(block, live_after):
            self.statement(statement, live)
            self._hold_wide(statement.defines)

    def statement(self, statement: ir.Statement, live: frozenset[ir.Buffer]) -> None:
        match statement:
            case ir.Load():
                self.values[statement.result] = self.load(statement)
            case ir.Compute():
                self.values.update(zip(statement.results, self.compute(statement), strict=True))
            case ir.Mask():
                self.values[statement.result] = self.mask(statement)
            case ir.Store():
                self.store(statement)
            case ir.Declare():
                self.memory.pop(statement.buffer, None)
            case ir.For():
                self.loop(statement, live)
            case ir.If():
                self.branch(statement, live)
            case ir.Print():
                args = map(self.operand, statement.args)
                jax.debug.callback(statement.show, *args, ordered=True)

    def load(self, load: ir.Load) -> Any:
        window, buffer = load.window, load.window.buffer
        array = self.contents(buffer)
        if load in self.reshaping:
            self.memory[buffer] = array = _fence(array)
        if load not in self.isolated:
            return self._unpacked(buffer, memory.load(array, window, self.lookup))
        # With the buffer threaded through, the load ends before the next store begins.
        self.memory[buffer], lanes = _apart(
            lambda a: (lax.optimization_barrier(a), memory.load(a, window, self.lookup)),
            lambda a: (a, jnp.zeros(window.shape, a.dtype)),
            array,
        )
        return self._unpacked(buffer, lanes)

    def compute(self, compute: ir.Compute) -> Sequence[Any]:
        pairs = zip(compute.args, compute.jaxpr.in_avals, strict=True)
        dtypes = [aval.dtype for aval in (*compute.jaxpr.in_avals, *compute.jaxpr.out_avals)]
        with width_for(*dtypes):
            return self.ops.run(compute.jaxpr, [self.operand(x, aval.dtype) for x, aval in pairs])

    def mask(self, mask: ir.Mask) -> Any:
        source = self.operand(mask.source)
        inside = memory.lanes_within(mask.result.shape, mask.valid, self.lookup)
        if inside is None or (mask.is_optional and not self.differentiable):
            return source
        return lax.select(inside, source, jnp.full_like(source, mask.fill))

    def store(self, store: ir.Store) -> None:
        window, buffer = store.window, store.window.buffer
        value = jnp.broadcast_to(self.operand(store.value, buffer.dtype), window.shape)
        value = self._packed(buffer, value)
        if store.overwrites_buffer:
            self.memory[buffer] = value.reshape(self._frame(buffer))
            return
        mask = None if store.mask is None else self.operand(store.mask)
        array = self.contents(buffer)
        self.memory[buffer] = memory.store(array, window, value, self.lookup, mask, store.mode)

    def nested(
        self, block: ir.Block, carried: Sequence[ir.Buffer], live: frozenset[ir.Buffer]
    ) -> Callable[[list[Any]], list[Any]]:
        """A block as a function of the buffers that it changes and that outlive it."""

        def run(arrays: list[Any]) -> list[Any]:
            outer = self.memory
            self.memory = outer | dict(zip(carried, arrays, strict=True))
            try:
                self.block(block, live)
                return [self.contents(buffer) for buffer in carried]
            finally:
                self.memory = outer

        return run

    def loop(self, loop: ir.For, live: frozenset[ir.Buffer]) -> None:
        carried = [buffer for buffer in writes(loop.body) if buffer in live]
        body = self.nested(loop.body, carried, live)
        count = scalars.clamp(loop.count, 0, INT32_MAX)
        limit = scalars.bounds(count)[1]
        trips = evaluate(count, self.lookup)

        def iteration(index: Any, arrays: list[Any]) -> list[Any]:
            self.values[loop.index] = index
            return body(arrays)

        def goes_on(index: Any, arrays: list[Any]) -> Any:
            if loop.until is None:
                return index < trips
            is_carried = loop.until in carried
            flag = arrays[carried.index(loop.until)] if is_carried else self.contents(loop.until)
            return (index < trips) & (flag == 0)

        def masked_iteration(index: Any, arrays: list[Any]) -> list[Any]:
            return lax.cond(goes_on(index, arrays), iteration, lambda _, same: same, index, arrays)

        arrays = [self.contents(buffer) for buffer in carried]
        if isinstance(count, int) and loop.until is None:
            arrays = repeat(count, self._recomputed(iteration, loop), arrays)
        elif self.differentiable and limit <= MAX_MASKED_TRIPS:
            arrays = repeat(limit, self._recomputed(masked_iteration, loop), arrays)
        else:
            _, arrays = lax.while_loop(
                lambda state: goes_on(*state),
                lambda state: (state[0] + 1, iteration(*state)),
                (np.int32(0), arrays),
            )
            if self.differentiable:
                arrays = [_forward_only(x, loop) if is_float(x.dtype) else x for x in arrays]
        self.memory.update(zip(carried, arrays, strict=True))

    def _recomputed(self, iteration: Callable[..., Any], loop: ir.For) -> Callable[..., Any]:
        """For a gradient, running an iteration again is quicker than keeping all its values."""
        if not self.differentiable or any(isinstance(s, ir.Print) for s in ir.walk(loop.body)):
            return iteration
        return jax.checkpoint(iteration, prevent_cse=False)

    def branch(self, branch: ir.If, live: frozenset[ir.Buffer]) -> None:
        taken = evaluate(scalars.nonzero(branch.condition), self.lookup) != 0
        changed = live.intersection(writes(branch.otherwise))
        if not any(buffer.nbytes >= hazards.LARGE_BYTES for buffer in changed):
            self._cond(taken, branch.then, branch.otherwise, live)
            return
        # XLA updates a buffer in place only in the true arm of a conditional.
        if branch.then:
            self._cond(taken, branch.then, (), live)
        self._cond(~taken, branch.otherwise, (), live)

    def _cond(
        self, taken: Any, then: ir.Block, otherwise: ir.Block, live: frozenset[ir.Buffer]
    ) -> None:
        carried = [buffer for buffer in writes(then + otherwise) if buffer in live]
        arms = [self.nested(block, carried, live) for block in (then, otherwise)]
        arrays = lax.cond(taken, arms[0], arms[1], [self.contents(buffer) for buffer in carried])
        self.memory.update(zip(carried, arrays, strict=True))
