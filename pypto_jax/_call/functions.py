"""A Program as a function of arrays, and the functions that follow from it: its vmap, VJP and JVP.

Each is planned like any other Program. A function at some sizes has a `template`, the same function
with free sizes, whose machine code it uses where it can:

    f = function_of(free_program).at((100,))
    f.vjp((0,), (0,)).plan("cpu")    # the code of template.vjp((0,), (0,)), given 100
"""

from __future__ import annotations

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from ..kernels.plan import plain_xla, plan, prints
from ..kernels.report import NATIVE, NOT_NATIVE, Plan, Run, Sizes, Unsupported, aliases
from ..kernels.sharding import partitionable
from ..tracing.analysis.tiling import is_overwritten
from ..tracing.checks.traps import raise_first, status_alone, traps_in, with_status
from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError
from ..tracing.ir.fingerprint import fingerprint
from ..tracing.ir.program import (
    Buffer,
    For,
    Program,
    Statement,
    Trap,
    accesses,
    equations_in,
    walk,
)
from ..tracing.jaxprs.compat import without_mesh
from ..tracing.jaxprs.dtypes import width_for
from ..tracing.jaxprs.float_mode import keeping_subnormals
from ..tracing.jaxprs.kinds import ELEMENTWISE, RESHAPES
from ..tracing.passes.bitcasts import without_lost_derivatives
from ..tracing.passes.optimise import Optimised, optimise
from ..tracing.passes.reverse.backward import active_outputs, backward
from ..tracing.passes.reverse.operations import floats_among
from ..tracing.passes.reverse.prepare import prepared, scatters_products, silent
from ..tracing.passes.rows import for_each, stacked
from ..tracing.passes.specialise import Specialiser
from ..tracing.record.sizes import SizeNeeded
from ..tracing.replay.replay import replay
from ..tracing.replay.wide_gradients import with_wide_repeats
from .garbage import collecting_seldom
from .lru import LruCache

Positions = tuple[int, ...]
Buffers = tuple[Buffer, ...]

MAX_SHARED_PROGRAMS, MAX_SIZES, _MAX_DERIVED = 64, 128, 32
# JAX goes back through a loop of unknown length by keeping state for every trip that it may make.
_FEW_TRIPS = 128
# In multiply-adds. From here on, compiling for one size costs only a few calls' time.
_LARGE_PRODUCT = 2**30
_WITHOUT_TILES = ELEMENTWISE | {*RESHAPES, "dot_general", "jit", "transpose"}


class ArrayFunction(abc.ABC):
    """`order` is how many derivatives lie between the kernel, `root`, and this."""

    template: ArrayFunction | None = None
    updates: dict[int, int] = {}  # For each input that is updated in place, its output.

    def __init__(self, root: Recorded, inputs: Buffers, outputs: Buffers, order: int) -> None:
        self.root, self.inputs, self.outputs, self.order = root, inputs, outputs, order
        cached = functools.lru_cache(_MAX_DERIVED)
        self.vmap = cached(functools.partial(Vmap, self))
        self.vjp = cached(functools.partial(Vjp, self))
        self.jvp = cached(functools.partial(Jvp, self))
        self.active_outputs = cached(self._active_outputs)
        self.plan: Callable[..., Plan] = functools.cache(self._plan)
        self._plan_or_refusal = functools.cache(self._tried_plan)
        self.wrappers: dict[Hashable, Any] = {}  # Its forms for JAX and for torch.

    @abc.abstractmethod
    def plain(self, *arrays: Any) -> tuple[Any, ...]:
        """The form for XLA."""

    @abc.abstractmethod
    def differentiable(self, *arrays: Any) -> tuple[Any, ...]:
        """The form that JAX can differentiate."""

    @property
    @abc.abstractmethod
    def looped(self) -> Program:
        """The form to take a batch of."""

    @property
    def for_native(self) -> Program:
        return self.looped

    @property
    def primal(self) -> Program:
        """The form to derive a backward pass from."""
        return self.looped

    @property
    def has_program(self) -> bool:
        return True

    @property
    def needs_program(self) -> bool:
        """Whether JAX's own reverse mode would fail on it, or keep too much."""
        return self.has_program and self.root.is_beyond_jax

    @property
    def faults(self) -> tuple[KernelError, ...]:
        """If there are any, the last output is a status, as a Program's is."""
        return () if self.order else self.root.source.faults

    @property
    def trapping(self) -> ArrayFunction:
        """The same function, with the status of the root's traps as one more output."""
        raise NotImplementedError

    @property
    @abc.abstractmethod
    def inspector(self) -> tuple[ArrayFunction, Positions]:
        """A function that gives that status alone, and which of the inputs it takes."""

    def tests_itself(self, **options: Any) -> bool:
        """Whether `trapping` runs in its place on CPU. XLA could batch no loop that has a trap."""
        if self.order or not self.root.traps or self.root.cpu == "xla":
            return False
        return self.trapping.plan("cpu", **options).backend == NATIVE

    def width(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which JAX keeps its 64-bit integers."""
        return width_for(*(buffer.dtype for buffer in (*self.inputs, *self.outputs)))

    def why_left_to_jax(self, platform: str = "cpu", **options: Any) -> str | None:
        """Why this is no Program of its own, but JAX's transformation of the XLA form."""
        if not self.has_program or (self.order > 1 and not self.needs_program):
            return "forward mode and higher derivatives are left to JAX"
        if platform != "cpu":
            return "only the CPU has a back end for derivatives and batches"
        if options.get("on_host") and self.root.cpu != "xla":
            return None
        root = self.root.trapping if self.root.tests_itself(**options) else self.root
        return root.plan(platform, **options).why_not_native

    def _plan(self, platform: str, **options: Any) -> Plan:
        with self.own_faults(), collecting_seldom():
            if self is not self.root and (reason := self.why_left_to_jax(platform, **options)):
                name = self.root.source.name + "_backward" * bool(self.order)
                return plain_xla(name, platform, self.plain, (NOT_NATIVE, reason))
            if not self.template or platform != "cpu":
                return self._own_plan(platform, **options)
            shared = self.why_sizes_are_fixed or self.template._plan_or_refusal(**options)
            if isinstance(shared, Plan):
                return shared.at(self.root.sizes).with_facts(
                    ("compiled", "once, for all free sizes")
                )
            fact = "compiled", f"for these sizes alone: {shared}"
            return self._own_plan(platform, **options).with_facts(fact)

    @property
    def why_sizes_are_fixed(self) -> str | None:
        if self.order and self.root.is_large_product:
            return "a large product's gradient is quicker whole than in tiles"
        return self.root.why_sizes_are_fixed

    def _own_plan(self, platform: str, **options: Any) -> Plan:
        return plan(
            Optimised(self.for_native), platform, cpu="native", fallback=self.plain, **options
        )

    def _tried_plan(self, **options: Any) -> Plan | str:
        try:
            return self._own_plan("cpu", **options)
        except Unsupported as refusal:
            return str(refusal)
        except SizeNeeded:
            return "a loop carries a tensor of a free size from one iteration to the next"

    @contextlib.contextmanager
    def own_faults(self, is_ours: Callable[[Exception], bool] = bool) -> Iterator[None]:
        """The Program was valid when it was recorded, so a failure to compile it is our own."""
        try:
            with keeping_subnormals():
                yield
        except (KernelError, MemoryError, Warning, FloatingPointError):  # The last is debug_nans'.
            raise
        except Exception as error:
            if not is_ours(error):
                raise
            name = self.root.source.name
            other = "native" if isinstance(error, jax.errors.JaxRuntimeError) else "xla"
            raise KernelError(
                f"pypto_jax failed to compile {name}. The fault is pypto_jax's, not the kernel's: "
                f"{type(error).__name__}: {str(error).strip()[:300]}",
                f'Call `{name}.with_settings(steps=(), cpu="{other}")` instead, which runs it as '
                "written in the other form, or use `eager`. Please report this.",
            ) from error

    @functools.cached_property
    def reversible(self) -> Program:
        with without_mesh():
            return prepared(self.primal)

    def _active_outputs(self, argnums: Positions) -> Positions:
        """The outputs that have a derivative with respect to these inputs."""
        if self.order:
            return floats_among(self.outputs)
        if self.template:
            return self.template.active_outputs(argnums)
        return active_outputs(self.reversible, argnums)


def _replay(optimised: Optimised, differentiable: bool = False) -> Run:
    """A transformation comes before shardings are known, so several devices must stand for them."""
    with without_mesh():
        program = (partitionable(optimised) if jax.device_count() > 1 else optimised).program
    return replay(program, differentiable)


def partial_in(function: Run, arrays: Sequence[Any], argnums: Positions) -> Run:
    """The function of just the arguments at these positions."""

    def partial(*chosen: Any) -> tuple[Any, ...]:
        changed = dict(zip(argnums, chosen, strict=True))
        return function(*(changed.get(k, array) for k, array in enumerate(arrays)))

    return partial


def _is_beyond_jax(statement: Statement) -> bool:
    if not isinstance(statement, For):
        return scatters_products(statement)
    is_fixed = isinstance(statement.count, int) and statement.until is None
    return not is_fixed and scalars.bounds(statement.count)[1] > _FEW_TRIPS


def _primitives(program: Program) -> set[str]:
    return {eqn.primitive.name for eqn in equations_in(program.body)}


def _needs_no_tiles(program: Program) -> bool:
    """Whether it has become products and element-wise work on whole arrays."""
    return _primitives(program) <= _WITHOUT_TILES and not program.has_control_flow


class Recorded(ArrayFunction):
    """A kernel's own Program, `source`, with `sizes` for its free sizes if it has a template.

    `steps` and `cpu` are the kernel's settings. Without `uses_pallas`, the XLA form is a plain
    replay: a checked Program is large, and gains nothing from a Pallas call around it.
    """

    template: Recorded | None

    def __init__(
        self,
        source: Program,
        steps: frozenset[str],
        cpu: str,
        uses_pallas: bool = True,
        template: Recorded | None = None,
        sizes: Sizes = (),
    ) -> None:
        self._numbers = dict(zip(source.sizes, sizes, strict=False))
        self._specialiser = Specialiser(self._numbers)
        inputs = tuple(map(self._specialiser.buffer, source.parameters))
        super().__init__(self, inputs, tuple(map(self._specialiser.buffer, source.outputs)), 0)
        self.source, self.steps, self.cpu, self._uses_pallas = source, steps, cpu, uses_pallas
        self.template, self.sizes, self.updates = template, sizes, aliases(source)
        self.at = functools.lru_cache(MAX_SIZES)(
            functools.partial(Recorded, source, steps, cpu, uses_pallas, self)
        )
        self.reordered = functools.cache(self._reordered)
        self._trapping_for = functools.cache(self._new_trapping)

    @functools.cached_property
    def _safe_if(self) -> dict[Trap, scalars.Index]:
        return self.template._safe_if if self.template else traps_in(self.source)

    @functools.cached_property
    def traps(self) -> tuple[Trap, ...]:
        """Those that may fail at these sizes."""
        known = {c: scalars.substitute(c, self._numbers) for c in set(self._safe_if.values())}
        return tuple(trap for trap, safe in self._safe_if.items() if known[safe] != 1)

    def raise_trap(self, status: Any, aftermath: str = "") -> None:
        raise_first(self.traps, self._numbers, status, aftermath)

    def _new_trapping(self, traps: tuple[Trap, ...]) -> Recorded:
        return Recorded(with_status(self.source, traps), self.steps, self.cpu, self._uses_pallas)

    @functools.cached_property
    def trapping(self) -> Recorded:
        if self.template:
            return self.template._trapping_for(self.traps).at(self.sizes)
        return self._trapping_for(self.traps)

    @functools.cached_property
    def _last_output(self) -> tuple[Recorded, Positions]:
        if self.template:
            function, argnums = self.template._last_output
            return function.at(self.sizes), argnums
        program = status_alone(self.source)
        argnums = tuple(map(self.source.parameters.index, program.parameters))
        return Recorded(program, self.steps, self.cpu, uses_pallas=False), argnums

    @property
    def inspector(self) -> tuple[ArrayFunction, Positions]:
        return self.trapping._last_output

    @functools.cached_property
    def program(self) -> Program:
        return self._specialiser.program(self.source) if self.template else self.source

    @functools.cached_property
    def optimised(self) -> Optimised:
        return optimise(self.program, self.steps)

    @functools.cached_property
    def prints(self) -> bool:
        return prints(self.source)

    @functools.cached_property
    def _free_lengths(self) -> set[scalars.Index]:
        windows = [access.window for access in accesses(self.source.body)]
        shapes = (shape for window in windows for shape in (window.frame, window.buffer.shape))
        return {n for shape in shapes for n in shape if not isinstance(n, int)}

    @property
    def why_sizes_are_fixed(self) -> str | None:
        """Code for free sizes takes each axis to have a first element."""
        lengths = self.template._free_lengths if self.template else ()
        is_empty = not all(scalars.substitute(length, self._numbers) for length in lengths)
        return "an array is empty" if is_empty else None

    def _own_plan(self, platform: str, **options: Any) -> Plan:
        fallback = None if self._uses_pallas else self._unbatched
        return plan(self.optimised, platform, cpu=self.cpu, fallback=fallback, **options)

    def _reordered(self, order: Positions) -> Recorded:
        """The same function, with these of its inputs first, second and so on."""
        if order == tuple(range(len(self.inputs))):
            return self
        if self.template:
            return self.template.reordered(order).at(self.sizes)
        parameters = tuple(self.source.parameters[k] for k in order)
        source = replace(self.source, parameters=parameters)
        return function_of(source, self.steps, self.cpu, self._uses_pallas)

    @functools.cached_property
    def overwritten(self) -> frozenset[int]:
        """The updated inputs whose old contents cannot matter."""
        if self.template:
            return self.template.overwritten
        program, updated = self.looped, () if self.faults else self.updates
        return frozenset(k for k in updated if is_overwritten(program.body, program.parameters[k]))

    @functools.cached_property
    def is_beyond_jax(self) -> bool:
        return any(map(_is_beyond_jax, walk(self.optimised.tiled.body)))

    @functools.cached_property
    def _with_derivatives(self) -> Program:
        program = with_wide_repeats(without_lost_derivatives(self.program))
        return silent(program) if self.is_beyond_jax else program

    @functools.cached_property
    def _differentiable(self) -> Optimised:
        with without_mesh():
            return optimise(self._with_derivatives, self.steps, differentiable=True)

    def _unbatched(self, *arrays: Any) -> tuple[Any, ...]:
        return replay(self.optimised.tiled)(*arrays)

    def plain(self, *arrays: Any) -> tuple[Any, ...]:
        return _replay(self.optimised)(*arrays)

    def differentiable(self, *arrays: Any) -> tuple[Any, ...]:
        return _replay(self._differentiable, True)(*arrays)

    @property
    def looped(self) -> Program:
        return self.optimised.looped

    @property
    def is_large_product(self) -> bool:
        sizes = sorted(buffer.size for buffer in {*self.inputs, *self.outputs})[-3:]
        if math.prod(sizes) < _LARGE_PRODUCT**2:  # Those of [m, k], [k, n] and [m, n].
            return False
        names = _primitives(self.source)
        return "dot_general" in names and names <= _WITHOUT_TILES and _needs_no_tiles(self.primal)

    @functools.cached_property
    def primal(self) -> Program:
        if _needs_no_tiles(self.optimised.tiled) and _needs_no_tiles(self._differentiable.tiled):
            return self._differentiable.tiled
        return optimise(silent(self._with_derivatives), frozenset(["forward"]), True).tiled


# Programs outlive their kernels here, since many kernels are defined anew for every call.
_shared = LruCache[Recorded](MAX_SHARED_PROGRAMS)
forget_shared_code = _shared.clear


def function_of(
    program: Program, steps: frozenset[str], cpu: str, uses_pallas: bool = True
) -> Recorded:
    """The one function of all recent Programs that equal this, with all its compiled code."""
    make = functools.partial(Recorded, program, steps, cpu, uses_pallas)
    key = fingerprint(program)
    return make() if key is None else _shared.get((key, steps, cpu, uses_pallas), make)


class Vmap(ArrayFunction):
    """The flagged inputs, and all outputs, have a leading axis of this size."""

    def __init__(self, each: ArrayFunction, size: int, flags: tuple[bool, ...]) -> None:
        pairs = list(zip(each.inputs, flags, strict=True))
        inputs = tuple(stacked(buffer, size) if flag else buffer for buffer, flag in pairs)
        outputs = tuple(stacked(buffer, size) for buffer in each.outputs)
        super().__init__(each.root, inputs, outputs, each.order)
        self._each, self._size, self._flags = each, size, flags
        self.updates = {k: output for k, output in each.updates.items() if flags[k]}

    @property
    def trapping(self) -> ArrayFunction:
        return self._each.trapping.vmap(self._size, self._flags)

    @property
    def inspector(self) -> tuple[ArrayFunction, Positions]:
        each, argnums = self._each.inspector
        flags = tuple(self._flags[k] for k in argnums)
        return each.vmap(self._size, flags) if any(flags) else each, argnums

    def _mapped(self, function: Run) -> Run:
        axes = [0 if flag else None for flag in self._flags]
        return jax.vmap(function, axes, axis_size=self._size)

    def plain(self, *arrays: Any) -> tuple[Any, ...]:
        return self._mapped(self._each.plain)(*arrays)

    def differentiable(self, *arrays: Any) -> tuple[Any, ...]:
        return self._mapped(self._each.differentiable)(*arrays)

    @property
    def has_program(self) -> bool:
        return self._each.has_program

    @functools.cached_property
    def looped(self) -> Program:
        return for_each(self._each.looped, self._size, self._flags)

    @functools.cached_property
    def primal(self) -> Program:
        return for_each(self._each.primal, self._size, self._flags)


class Vjp(ArrayFunction):
    """From the inputs and the cotangents of the outputs `outnums`, to those of `argnums`."""

    def __init__(self, of: ArrayFunction, argnums: Positions, outnums: Positions) -> None:
        inputs = (*of.inputs, *(of.outputs[k] for k in outnums))
        super().__init__(of.root, inputs, tuple(of.inputs[k] for k in argnums), of.order + 1)
        self._of, self._argnums, self._outnums = of, argnums, outnums
        if of.template and not of.order:
            self.template = of.template.vjp(argnums, outnums)
        # The cotangent of what is updated in place is updated in place too.
        updated = ((k, of.updates.get(argnum)) for k, argnum in enumerate(argnums))
        self.updates = {len(of.inputs) + outnums.index(j): k for k, j in updated if j in outnums}

    @property
    def inspector(self) -> tuple[ArrayFunction, Positions]:
        return self._of.inspector

    def _by_jax(self, *arrays: Any) -> tuple[Any, ...]:
        primals, cotangents = arrays[: len(self._of.inputs)], arrays[len(self._of.inputs) :]

        def chosen(*inputs: Any) -> tuple[Any, ...]:
            results = partial_in(self._of.differentiable, primals, self._argnums)(*inputs)
            return tuple(results[k] for k in self._outnums)

        return jax.vjp(chosen, *(primals[k] for k in self._argnums))[1](cotangents)

    @functools.cached_property
    def _optimised(self) -> Optimised:
        with without_mesh():
            return optimise(self.looped, self.root.steps & {"forward", "batch"})

    def plain(self, *arrays: Any) -> tuple[Any, ...]:
        return (_replay(self._optimised) if self.needs_program else self._by_jax)(*arrays)

    def differentiable(self, *arrays: Any) -> tuple[Any, ...]:
        return (replay(self.looped, True) if self.needs_program else self._by_jax)(*arrays)

    @property
    def has_program(self) -> bool:
        return self._of.has_program

    @functools.cached_property
    def looped(self) -> Program:
        with without_mesh():
            return backward(self._of.reversible, self._argnums, self._outnums)

    @functools.cached_property
    def for_native(self) -> Program:
        with without_mesh():
            return backward(self._of.reversible, self._argnums, self._outnums, may_grow=True)


class Jvp(ArrayFunction):
    """From the inputs and the tangents of `argnums`, to those of the outputs `outnums`."""

    def __init__(self, of: ArrayFunction, argnums: Positions, outnums: Positions) -> None:
        inputs = (*of.inputs, *(of.inputs[k] for k in argnums))
        super().__init__(of.root, inputs, tuple(of.outputs[k] for k in outnums), of.order + 1)
        self.of, self.argnums, self.outnums = of, argnums, outnums

    def differentiable(self, *arrays: Any) -> tuple[Any, ...]:
        primals, tangents = arrays[: len(self.of.inputs)], arrays[len(self.of.inputs) :]
        function = partial_in(self.of.differentiable, primals, self.argnums)
        results = jax.jvp(function, tuple(primals[k] for k in self.argnums), tangents)[1]
        return tuple(results[k] for k in self.outnums)

    plain = differentiable

    @property
    def inspector(self) -> tuple[ArrayFunction, Positions]:
        return self.of.inspector

    @property
    def has_program(self) -> bool:
        return False

    @property
    def looped(self) -> Program:
        raise Unsupported("forward mode has no Program")
