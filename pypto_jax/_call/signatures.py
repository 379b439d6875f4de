"""A call as a language hands it over, and how its arguments map to a recorded Program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ..tracing.checks.findings import Finding
from ..tracing.checks.instrument import Checks
from ..tracing.ir.effects import writes
from ..tracing.ir.errors import Location
from ..tracing.ir.program import Buffer, Declare, Level, Program, Scope
from ..tracing.ir.scalars import Value
from ..tracing.jaxprs.float_mode import keeping_subnormals
from ..tracing.passes.fp32 import in_fp32
from ..tracing.passes.optimise import STEPS
from ..tracing.passes.specialise import Specialiser
from ..tracing.record.recorder import Recorder
from ..tracing.record.sizes import Sizes
from .checking import Checked
from .discarded import is_result_discarded
from .functions import Recorded, function_of
from .guards import NO_GUARDS, Guards
from .modes import Pruned, PrunedPrograms
from .running import is_plain_on_cpu
from .sources import (
    Fresh,
    Immutable,
    Source,
    lost_write,
    require_writable,
    result_converter,
    thawed,
)

GM = Scope("gm", Level.GLOBAL)


class Argument(NamedTuple):
    """An array of the user's. If `private`, what the kernel writes to it is thrown away."""

    name: str
    value: Any
    private: bool = False
    free_axes: frozenset[int] = frozenset()
    dtype: str | None = None  # The one that the kernel declares.


@dataclass(frozen=True, eq=False)
class Slot:
    """A buffer seen in some shape: an argument, or a result that the kernel made."""

    buffer: Buffer
    shape: tuple[int, ...]


class Remarks(NamedTuple):
    """What a body did that matters only on the chip. `options` are by group and key."""

    unportable: Sequence[Finding] = ()
    options: Mapping[tuple[str, str], Location] = {}
    renamed: Collection[int] = ()  # The arguments that an in-place reshape gave a second name.


class Recording(NamedTuple):
    """`returned` is what a call gives back: any pytree, with Slots where arrays go.

    `captured` are the arrays that the body reached by itself, and `guards` all else that it read.
    """

    recorder: Recorder
    returned: Any
    runs: bool = True
    guards: Guards = NO_GUARDS
    captured: Mapping[Buffer, Argument] = {}
    remarks: Remarks = Remarks()


class Call(NamedTuple):
    """`record` gets a Slot for each argument, and makes a size of each of `numbers`, in order.

    `key` is all else that it depends on.
    """

    arguments: list[Argument]
    key: Hashable
    record: Callable[[Sequence[Slot], Sizes], Recording]
    numbers: tuple[int, ...] = ()
    on_recording: Callable[[], Any] = lambda: None  # Once, however many attempts it takes.


@dataclass(frozen=True)
class Settings:
    donate: bool = True
    steps: frozenset[str] = STEPS
    fp32: bool = False
    find_nans: bool = False
    cpu: str = "auto"
    embeds_captures: bool = False  # Whether captured arrays are constants, and no operands.
    chip: str | None = None
    pallas: bool = True


class Arguments:
    """What a recording may depend on, of one call's arrays."""

    def __init__(self, call: Call, sources: Sequence[Source], abstract: bool) -> None:
        """With `abstract`, a ShapeDtypeStruct stands for an array, not for zeros."""
        self.call, self.sources = call, sources
        first: dict[Hashable, int] = {}
        # For each argument, the first that is the same array.
        self.owners = tuple(first.setdefault(s.identity, k) for k, s in enumerate(sources))
        self.kinds = tuple(Immutable if abstract and type(s) is Fresh else type(s) for s in sources)
        self.key = self._key([s.shape for s in sources]), call.numbers
        self.has_sizes = bool(call.numbers) or any(x.free_axes for x in call.arguments)

    def _key(self, shapes: Sequence[tuple[int | None, ...]]) -> Hashable:
        dtypes = (source.dtype for source in self.sources)
        return self.call.key, self.owners, self.kinds, *dtypes, *shapes

    @functools.cached_property
    def free_axes(self) -> list[tuple[int, int]]:
        """Each as an argument and one of its axes. All mentions of an array must agree."""
        axes = {k: set(range(len(self.sources[k].shape))) for k in self.owners}
        for owner, argument, source in zip(
            self.owners, self.call.arguments, self.sources, strict=True
        ):
            axes[owner] &= (
                argument.free_axes if source.shape == self.sources[owner].shape else set()
            )
        return [(k, axis) for k, own in axes.items() for axis in sorted(own)]

    @property
    def numbers(self) -> list[int]:
        """The values of the free sizes."""
        return [*(self.sources[k].shape[axis] for k, axis in self.free_axes), *self.call.numbers]

    @property
    def template_key(self) -> Hashable:
        """Equal for calls that differ in nothing but those."""
        shapes = [
            tuple(
                None if (owner, axis) in self.free_axes else n
                for axis, n in enumerate(source.shape)
            )
            for owner, source in zip(self.owners, self.sources, strict=True)
        ]
        return self._key(shapes), len(self.call.numbers)


@dataclass(frozen=True)
class Signature:
    """How the arguments of one kind of call map to a Program, and its outputs back.

    The Program is `recorded`, with `sizes` for its free sizes if it has a `template`.
    """

    recorded: Program
    settings: Settings
    slots: tuple[Slot, ...]
    parameters: tuple[int, ...]  # The argument that supplies each parameter.
    updated: dict[int, int]  # For each argument that changes, the output that it gets.
    leaves: list[Any]
    tree: Any
    guards: Guards
    captured: tuple[Source, ...]  # They count as further arguments.
    remarks: Remarks
    facts: tuple[tuple[str, str], ...] = ()  # What `explain` says of its sizes.
    assumed: Sizes | None = None  # The guards of a recording with free sizes.
    template: Signature | None = None
    sizes: tuple[int, ...] = ()
    decided_by: tuple[int, ...] = ()  # The arguments for whose present values alone it holds.
    specialiser: Specialiser = field(default_factory=lambda: Specialiser({}))

    @functools.cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(map(self.specialiser.buffer, self.recorded.parameters))

    @functools.cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(map(self.specialiser.buffer, self.recorded.outputs))

    @functools.cached_property
    def program(self) -> Program:
        """The one to read. It has this Signature's buffers, and the rules for a checked run."""
        program = self.specialiser.program(self.recorded) if self.template else self.recorded
        return in_fp32(program) if self.settings.fp32 else program

    @functools.cached_property
    def function(self) -> Recorded:
        """The one to run, which other kernels may share."""
        if self.template and not self.settings.fp32:
            return self.template.function.at(self.sizes)
        settings = self.settings
        return function_of(self.program, settings.steps, settings.cpu, settings.pallas)

    @functools.cached_property
    def checked(self) -> Callable[[Checks], Checked]:
        def make(checks: Checks) -> Checked:
            # PyPTO's fresh outputs are zeros by definition; on the chip, TIK's hold anything.
            zeroed = [] if checks.exact_windows else [slot.buffer for slot in self.slots]
            return Checked(self.program, [*self.inputs, *zeroed], checks, self.settings.cpu)

        return functools.cache(make)

    @functools.cached_property
    def _pruned(self) -> PrunedPrograms:
        return self.template._pruned if self.template else PrunedPrograms(self.recorded)

    @functools.cached_property
    def _pruned_to(self) -> Callable[[Pruned], Signature]:
        return functools.cache(
            lambda pruned: replace(
                self,
                recorded=pruned.program,
                facts=(*self.facts, ("pruned to", pruned.description)),
                template=self.template and self.template._pruned_to(pruned),
                decided_by=tuple(self.parameters[k] for k in self._pruned.deciding),
            )
        )

    def taken(self, sources: Sequence[Source]) -> Signature:
        """Without the long branches that the values of these arguments rule out."""
        deciding = [sources[self.parameters[k]] for k in self._pruned.deciding]
        are_known = all(isinstance(source.array, np.ndarray | jax.Array) for source in deciding)
        if not (deciding and are_known and is_plain_on_cpu(sources)):
            return self
        sizes = dict(zip(self.recorded.sizes, self.sizes, strict=False))
        pruned = self._pruned.select([np.asarray(source.array) for source in deciding], sizes)
        return self._pruned_to(pruned) if pruned else self

    def supplied(self, sources: Sequence[Source]) -> list[Source]:
        """The source of each parameter."""
        return [sources[k] for k in self.parameters]

    def make_writable(self, sources: list[Source]) -> None:
        """Raise unless the run's writes can be delivered, if only as arrays that it returns."""
        returned = {leaf.buffer for leaf in self.leaves if isinstance(leaf, Slot)}
        for k in (k for k in self.updated if self.slots[k].buffer in returned):
            if (copy := thawed(sources[k])) is not sources[k] and not is_result_discarded():
                sources[k] = copy
        require_writable([sources[k] for k in self.updated], sources)

    def deliver(self, sources: Sequence[Source], outputs: Sequence[Any]) -> Any:
        delivered = {k: sources[k].deliver(outputs[out]) for k, out in self.updated.items()}
        convert = result_converter(sources)

        def returned(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            if leaf in self.slots and not isinstance(sources[k := self.slots.index(leaf)], Fresh):
                return delivered.get(k, sources[k].original)
            array = outputs[self.outputs.index(leaf.buffer)]
            return convert(array if array.shape == leaf.shape else array.reshape(leaf.shape))

        return self.tree.unflatten(map(returned, self.leaves))

    def specialised(self, specialiser: Specialiser, /, **changes: Any) -> Signature:
        """With the slots that `specialiser` makes of these."""
        slots = {
            slot: Slot(specialiser.buffer(slot.buffer), specialiser.shape(slot.shape))
            for slot in (*self.slots, *self.leaves)
            if isinstance(slot, Slot)
        }
        leaves = [slots[leaf] if isinstance(leaf, Slot) else leaf for leaf in self.leaves]
        return replace(
            self, slots=tuple(map(slots.__getitem__, self.slots)), leaves=leaves, **changes
        )

    def at(self, numbers: Mapping[Value, int]) -> Signature:
        """For a call with these values of the free sizes. Nothing walks the Program yet."""
        if not self.recorded.sizes:
            return self
        specialiser, sizes = Specialiser(numbers), tuple(numbers[n] for n in self.recorded.sizes)
        return self.specialised(specialiser, template=self, sizes=sizes, specialiser=specialiser)


@keeping_subnormals()
def record(name: str, arguments: Arguments, sizes: Sizes, settings: Settings) -> Signature:
    call, sources, kinds = arguments.call, arguments.sources, arguments.kinds
    shapes = {k: list(sources[k].shape) for k in arguments.owners}
    for k, axis in arguments.free_axes:
        size = sizes.new(f"{sources[k].name}.shape[{axis}]", shapes[k][axis])
        shapes[k][axis] = sizes.length(size)
    buffers = {
        k: Buffer(sources[k].name, tuple(shape), np.dtype(sources[k].dtype), GM)
        for k, shape in shapes.items()
    }
    slots = tuple(
        Slot(buffers[k], buffers[k].shape if buffers[k].is_free else source.shape)
        for k, source in zip(arguments.owners, sources, strict=True)
    )
    recorder, returned, runs, guards, captured, remarks = call.record(slots, sizes)
    buffers |= dict(enumerate(captured, len(slots)))
    slots += tuple(Slot(buffer, buffer.shape) for buffer in captured)
    hidden = tuple(argument.value for argument in captured.values())
    sources, kinds = [*sources, *hidden], (*kinds, *map(type, hidden))
    leaves, tree = jax.tree.flatten(returned)
    supplied = tuple(k for k in buffers if kinds[k] is not Fresh)
    parameters = [buffers[k] for k in supplied]
    handed_back = [leaf.buffer for leaf in leaves if isinstance(leaf, Slot)]
    program = recorder.finish(name, parameters, ())

    written = set(writes(program.body)) & set(parameters)
    public = [
        k
        for k, argument in enumerate((*call.arguments, *captured.values()))
        if not argument.private
    ]
    changed = [k for k in public if slots[k].buffer in written]
    for k in changed:
        if kinds[k] is Immutable and slots[k].buffer not in handed_back:
            raise lost_write(sources[k].name)
    made = [buffer for buffer in handed_back if buffer not in parameters]
    outputs = tuple(dict.fromkeys([slots[k].buffer for k in changed] + made))
    zeroed = tuple(Declare(recorder.site(), buffers[k]) for k in buffers if k not in supplied)
    body = zeroed + program.body if runs else ()
    program = replace(program, body=body, outputs=outputs + program.outputs)
    updated = {k: outputs.index(slots[k].buffer) for k in changed}
    return Signature(
        program, settings, slots, supplied, updated, leaves, tree, guards, hidden, remarks
    )
