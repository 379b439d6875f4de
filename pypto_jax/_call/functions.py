"""A Program as a function of arrays, and the functions that follow from it: its batch, its
pullback and its pushforward. Each has a form for XLA and, if it can, one for native code."""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any

import jax

from ..kernels.backend import Target
from ..kernels.cpu import choice
from ..kernels.cpu.native import MemoryRun, Native
from ..kernels.plan import prints
from ..kernels.processor import this_processor
from ..kernels.report import NATIVE, XLA, Launch, Placement, Plan, Run, Unsupported
from ..kernels.sharding import partitionable
from ..tracing.ir import scalars
from ..tracing.ir.program import Compute, For, Program, Statement, walk
from ..tracing.jaxprs.compat import equations, without_mesh
from ..tracing.jaxprs.kinds import ELEMENTWISE, RESHAPES
from ..tracing.passes.bitcasts import without_lost_derivatives
from ..tracing.passes.optimise import Optimised, optimise
from ..tracing.passes.reverse.backward import active_outputs, backward
from ..tracing.passes.reverse.operations import floats_among
from ..tracing.passes.reverse.prepare import prepared, scatters_products, silent
from ..tracing.passes.rows import for_each
from ..tracing.replay.replay import replay

Positions = tuple[int, ...]
Types = tuple[jax.ShapeDtypeStruct, ...]

# JAX goes back through a loop of unknown length by keeping state for every trip that it may make.
_FEW_TRIPS = 128
_MAX_CACHED = 32
_WITHOUT_TILES = ELEMENTWISE | {*RESHAPES, "dot_general", "jit", "transpose"}


class ArrayFunction(abc.ABC):
    """`refusal` is why it cannot be native code, and `reason` why JAX's arrays should not be."""

    def __init__(self, root: Recorded, inputs: Types, outputs: Types, order: int) -> None:
        self.root, self.inputs, self.outputs = root, inputs, outputs
        self.order = order  # How many derivatives lie between the kernel and this.
        cached = functools.lru_cache(_MAX_CACHED)
        self.batched = cached(functools.partial(Batched, self))
        self.pullback = cached(functools.partial(Gradient, self))
        self.pushforward = cached(functools.partial(Slope, self))
        self.moved = cached(self._moved)
        self.traceable: Run | None = None  # `transforms.py` keeps its function here.

    @abc.abstractmethod
    def plain(self, *arrays: Any) -> tuple[Any, ...]:
        """The form for XLA."""

    @abc.abstractmethod
    def guarded(self, *arrays: Any) -> tuple[Any, ...]:
        """The form that JAX can differentiate."""

    @property
    @abc.abstractmethod
    def program(self) -> Program:
        """The form for native code."""

    @property
    @abc.abstractmethod
    def source(self) -> Program:
        """The form to derive a backward pass from."""

    @property
    def has_program(self) -> bool:
        return True

    @property
    def needs_program(self) -> bool:
        """Whether JAX's own reverse mode would fail on it, or keep too much."""
        return self.has_program and self.root.is_beyond_jax

    @property
    def refusal(self) -> str | None:
        if self.root.cpu == "xla":
            return 'the setting is cpu="xla"'
        if not self.has_program or (self.order > 1 and not self.needs_program):
            return "forward mode and higher derivatives are left to JAX"
        return this_processor().refusal

    @property
    def reason(self) -> str | None:
        return self.refusal or self.root.preference

    @functools.cached_property
    def native(self) -> Launch | str:
        """The machine code, or why there is none."""
        if self.refusal:
            return self.refusal
        try:
            with without_mesh():
                return Native().launch(self.program, Target(this_processor()))
        except Unsupported as refusal:
            return refusal.reason + (f" ({refusal.site.where})" if refusal.site else "")

    @functools.cached_property
    def on_memory(self) -> MemoryRun | None:
        """What runs the machine code on the addresses of torch's tensors."""
        return None if isinstance(self.native, str) else self.native.run_on_memory

    @functools.cached_property
    def jitted(self) -> Run:
        return jax.jit(self.plain)

    @functools.cached_property
    def reversible(self) -> Program:
        with without_mesh():
            return prepared(self.source)

    def _moved(self, moving: Positions) -> Positions:
        """The outputs that have a slope along these inputs."""
        if self.order:
            return floats_among(self.outputs)
        return active_outputs(self.reversible, moving)

    def plan(self, on_host: bool) -> Plan:
        """How it runs on this CPU. `on_host` says that the arrays are torch's."""
        launch = (None if on_host else self.reason) or self.native
        if isinstance(launch, str):
            name, facts = self.root.optimised.recorded.name, (("not native", launch),)
            return Plan(
                name=f"{name}_backward",
                platform="cpu",
                path="plain XLA",
                backend=XLA,
                run=self.plain,
                facts=facts,
            )
        operands = dict.fromkeys((*self.program.parameters, *self.program.outputs))
        return Plan(
            name=self.program.name,
            platform="cpu",
            path="native loops",
            backend=NATIVE,
            run=launch.run,
            block_reason=launch.block_reason,
            buffers=tuple(Placement(buffer, "operand") for buffer in operands),
            launches=(launch,),
            notes=launch.notes,
            facts=launch.facts,
        )


def _types(arrays: Sequence[Any]) -> Types:
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def _replay(optimised: Optimised, differentiable: bool = False) -> Run:
    """A transformation comes before shardings are known, so several devices must stand for them."""
    with without_mesh():
        program = (partitionable(optimised) if jax.device_count() > 1 else optimised).program
    return replay(program, differentiable)


def _with(arrays: Sequence[Any], positions: Positions, others: Sequence[Any]) -> list[Any]:
    changed = dict(zip(positions, others, strict=True))
    return [changed.get(k, array) for k, array in enumerate(arrays)]


def along(function: Run, arrays: Sequence[Any], moving: Positions) -> Run:
    """The function of just the arguments at these positions."""
    return lambda *moved: function(*_with(arrays, moving, moved))


def _is_beyond_jax(statement: Statement) -> bool:
    if not isinstance(statement, For):
        return scatters_products(statement)
    is_fixed = isinstance(statement.count, int) and statement.until is None
    return not is_fixed and scalars.bounds(statement.count)[1] > _FEW_TRIPS


def _needs_no_tiles(program: Program) -> bool:
    """Whether it has become products and element-wise work on whole arrays."""
    computes = (s for s in program.body if isinstance(s, Compute))
    names = {eqn.primitive.name for s in computes for eqn in equations(s.jaxpr.jaxpr)}
    return names <= _WITHOUT_TILES and not any(statement.blocks for statement in program.body)


class Recorded(ArrayFunction):
    """The kernel itself. `cpu` is its setting."""

    def __init__(self, optimised: Optimised, cpu: str) -> None:
        program = optimised.recorded
        super().__init__(self, _types(program.parameters), _types(program.outputs), 0)
        self.optimised, self.cpu = optimised, cpu

    @functools.cached_property
    def is_beyond_jax(self) -> bool:
        return any(map(_is_beyond_jax, walk(self.optimised.tiled.body)))

    @functools.cached_property
    def preference(self) -> str | None:
        if prints(self.optimised.tiled):
            return "the kernel prints"
        return choice.reason_for_xla(self.optimised) if self.cpu == "auto" else None

    @functools.cached_property
    def _checked(self) -> Program:
        program = without_lost_derivatives(self.optimised.recorded)
        return silent(program) if self.is_beyond_jax else program

    @functools.cached_property
    def _differentiable(self) -> Optimised:
        with without_mesh():
            return optimise(self._checked, self.optimised.steps, differentiable=True)

    def plain(self, *arrays: Any) -> tuple[Any, ...]:
        return _replay(self.optimised)(*arrays)

    def guarded(self, *arrays: Any) -> tuple[Any, ...]:
        return _replay(self._differentiable, True)(*arrays)

    @functools.cached_property
    def program(self) -> Program:
        return choice.for_native(self.optimised, this_processor())

    @functools.cached_property
    def source(self) -> Program:
        if _needs_no_tiles(self.optimised.tiled) and _needs_no_tiles(self._differentiable.tiled):
            return self._differentiable.tiled
        return optimise(silent(self._checked), frozenset(["forward"]), differentiable=True).tiled


class Batched(ArrayFunction):
    """The flagged inputs, and all outputs, have a leading axis of this size."""

    def __init__(self, each: ArrayFunction, size: int, flags: tuple[bool, ...]) -> None:
        def stacked(kind: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size, *kind.shape), kind.dtype)

        inputs = tuple(
            stacked(x) if flag else x for x, flag in zip(each.inputs, flags, strict=True)
        )
        super().__init__(each.root, inputs, tuple(map(stacked, each.outputs)), each.order)
        self._each, self._size, self._flags = each, size, flags

    def _mapped(self, function: Run) -> Run:
        axes = [0 if flag else None for flag in self._flags]
        return jax.vmap(function, axes, axis_size=self._size)

    def plain(self, *arrays: Any) -> tuple[Any, ...]:
        return self._mapped(self._each.plain)(*arrays)

    def guarded(self, *arrays: Any) -> tuple[Any, ...]:
        return self._mapped(self._each.guarded)(*arrays)

    @property
    def has_program(self) -> bool:
        return self._each.has_program

    @functools.cached_property
    def program(self) -> Program:
        return for_each(self._each.program, self._size, self._flags)

    @functools.cached_property
    def source(self) -> Program:
        return for_each(self._each.source, self._size, self._flags)


class Gradient(ArrayFunction):
    """From the inputs and the gradients of the outputs `given`, to those of the inputs `moving`."""

    def __init__(self, of: ArrayFunction, moving: Positions, given: Positions) -> None:
        inputs = (*of.inputs, *(of.outputs[k] for k in given))
        super().__init__(of.root, inputs, tuple(of.inputs[k] for k in moving), of.order + 1)
        self._of, self._moving, self._given = of, moving, given

    def _by_jax(self, *arrays: Any) -> tuple[Any, ...]:
        primals, cotangents = arrays[: len(self._of.inputs)], arrays[len(self._of.inputs) :]

        def chosen(*moved: Any) -> tuple[Any, ...]:
            results = along(self._of.guarded, primals, self._moving)(*moved)
            return tuple(results[k] for k in self._given)

        return jax.vjp(chosen, *(primals[k] for k in self._moving))[1](cotangents)

    @functools.cached_property
    def _optimised(self) -> Optimised:
        with without_mesh():
            return optimise(self.program, self.root.optimised.steps & {"forward", "batch"})

    def plain(self, *arrays: Any) -> tuple[Any, ...]:
        return (_replay(self._optimised) if self.needs_program else self._by_jax)(*arrays)

    def guarded(self, *arrays: Any) -> tuple[Any, ...]:
        return (replay(self.program, True) if self.needs_program else self._by_jax)(*arrays)

    @property
    def has_program(self) -> bool:
        return self._of.has_program

    @functools.cached_property
    def program(self) -> Program:
        with without_mesh():
            return backward(self._of.reversible, self._moving, self._given)

    @property
    def source(self) -> Program:
        return self.program


class Slope(ArrayFunction):
    """From the inputs and the tangents of those `moving`, to those of the outputs `moved`."""

    def __init__(self, of: ArrayFunction, moving: Positions, moved: Positions) -> None:
        inputs = (*of.inputs, *(of.inputs[k] for k in moving))
        super().__init__(of.root, inputs, tuple(of.outputs[k] for k in moved), of.order + 1)
        self.of, self.moving, self.results = of, moving, moved

    def guarded(self, *arrays: Any) -> tuple[Any, ...]:
        primals, tangents = arrays[: len(self.of.inputs)], arrays[len(self.of.inputs) :]
        function = along(self.of.guarded, primals, self.moving)
        slopes = jax.jvp(function, tuple(primals[k] for k in self.moving), tangents)[1]
        return tuple(slopes[k] for k in self.results)

    plain = guarded

    @property
    def has_program(self) -> bool:
        return False

    @property
    def program(self) -> Program:
        raise Unsupported("forward mode has no Program")

    source = program
