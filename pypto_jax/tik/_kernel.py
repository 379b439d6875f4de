"""A built TIK program as a Kernel: its arguments, and the GM buffers behind its tensors."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._ascend.chips import GM
from .._ascend.occupancy import Occupancy
from .._ascend.timing.instructions import TikModel
from .._call import checking
from .._call.signatures import Argument, Call, Recording, Signature, Slot
from .._kernel import Kernel
from .._pictures.roundings import RoundingErrors
from ..tracing.checks.findings import Finding
from ..tracing.ir.errors import (
    KernelError,
    KernelTypeError,
    KernelValueError,
    Location,
    user_location,
    warn,
)
from ..tracing.ir.program import Buffer, Program
from ..tracing.record.sizes import Sizes
from . import _tree as tree
from ._elaborate.arguments import (
    GlobalArrays,
    as_size,
    checked_number,
    free_number,
    loaded_number,
    takes_any_size,
)
from ._elaborate.cores import separate_cores
from ._elaborate.jumps import without_jumps
from ._elaborate.listed import ListedArrays
from ._elaborate.machine import Machine, views_of
from ._elaborate.rolling import rolled
from ._elaborate.unset import with_unset_checks
from ._instructions.status import with_overflow_marks
from ._occupancy import declared_occupancy
from ._portability import unportable_uses
from ._record.addresses import TensorAddrList
from ._record.builder import Builder, InstructionUse
from ._record.expr import Expr, number
from ._record.scalar import InputScalar, Scalar
from ._record.tensor import Tensor
from ._tree import Variable

MAX_ARGUMENTS = 64

_last_built: TikKernel | None = None


def last_kernel() -> TikKernel:
    """The kernel of the latest BuildCCE, for an operator whose entry function returns nothing."""
    if _last_built is None:
        raise KernelError(
            "No TIK kernel has been built yet.", "Call the operator's function first."
        )
    return _last_built


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]


def build(
    builder: Builder, name: Any, inputs: Any, flowtable: Any, outputs: Any, evaluates: Any
) -> TikKernel:
    global _last_built
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
        raise builder.error(f"{name!r} is not a valid kernel_name.", "Use letters, digits and _.")
    if any(frame.nodes is not builder.frames[0].nodes for frame in builder.frames):
        raise builder.error("it is inside a for_range or if_scope.", "Call it after they end.")
    inputs, outputs = _listed(inputs) + _listed(flowtable), _listed(outputs)
    for role, given in (("inputs", inputs), ("outputs", outputs)):
        _check_arguments(builder, role, given)
    initial = {}
    for scalar, value in (evaluates or {}).items():
        given = number(value, "A value of evaluates")
        if not isinstance(scalar, Scalar) or isinstance(given, Expr):
            raise builder.error("evaluates maps Scalars to Python numbers.", kind=KernelTypeError)
        if not isinstance(scalar._place, Variable):
            raise builder.error("evaluates cannot set an entry of a ScalarArray.")
        initial[scalar._place] = given
    body = (*builder.prologue, *builder.frames[0].nodes)
    listed = {x._place for x in inputs if isinstance(x, InputScalar)} | initial.keys()
    if unlisted := [variable for variable in builder.input_scalars if variable not in listed]:
        used = set(tree.mentioned(body))
        for variable in filter(used.__contains__, unlisted):
            raise builder.error(
                f"the InputScalar {variable.name} is in neither inputs nor flowtable."
            )
    _last_built = TikKernel(name, builder, body, inputs, outputs, initial)
    return _last_built


def _check_arguments(builder: Builder, role: str, given: list[Any]) -> None:
    if len(given) > MAX_ARGUMENTS:
        raise builder.error(f"there are {len(given)} {role}; the most is {MAX_ARGUMENTS}.")
    seen: set[str] = set()
    for argument in given:
        value = argument._table if isinstance(argument, TensorAddrList) else argument
        is_gm = isinstance(value, Tensor) and value._storage.memory is GM
        if not is_gm and not (role == "inputs" and isinstance(value, InputScalar)):
            kinds = "GM tensors or InputScalars" if role == "inputs" else "GM tensors"
            raise builder.error(f"{role} must be {kinds}, not {value!r}.", kind=KernelTypeError)
        if value._builder is not builder:
            raise builder.error(f"{value.name} belongs to another Tik object.")
        if is_gm and value._storage.is_workspace:
            raise builder.error(
                f"{value.name} is a workspace, so it cannot be among the {role}.",
                "Leave it out, or drop is_workspace.",
            )
        if is_gm and not (value._is_dense and isinstance(value._offset, int) and not value._offset):
            raise builder.error(f"{role} must be whole tensors, but {value.name} is a slice.")
        if value.name in seen:
            raise builder.error(f"the name {value.name} is among the {role} twice.")
        seen.add(value.name)


def _arguments(declared: Any, value: Any, private: bool = False) -> list[Argument]:
    """The arrays that were given for one input or output."""
    if not isinstance(declared, TensorAddrList):
        value = np.asarray(value) if isinstance(value, np.generic) else value
        free = frozenset(
            range(len(getattr(value, "shape", ()))) if takes_any_size(declared) else ()
        )
        return [Argument(declared.name, value, private, free, declared.dtype)] * (
            private or value is not None
        )
    most = declared.size if isinstance(declared.size, int) else math.inf
    if not isinstance(value, list | tuple) or len(value) > most:
        raise KernelTypeError(
            f"`{declared.name}` is a TensorAddrList, so it takes a list of at most {most} arrays.",
            "For an output, give arrays or ShapeDtypeStructs in out=, or feed them under its name.",
        )
    return [Argument(f"{declared.name}[{k}]", each, private) for k, each in enumerate(value)]


def _unpickled(state: bytes) -> TikKernel:
    kernel = object.__new__(TikKernel)
    kernel.__setstate__(pickle.loads(state))
    return kernel


class TikKernel(Kernel):
    """Call it with the inputs, then the flowtable; it returns the outputs.

    `out=` gives the arrays to write them into, or ShapeDtypeStructs for their sizes.
    `workspace={name: elements}` sizes GM scratch that is declared without a real size.
    """

    _has_exact_windows = True
    _records_again = True
    _where: Location
    _uses: Sequence[InstructionUse] = ()

    def __init__(
        self,
        name: str,
        builder: Builder,
        body: tree.Commands,
        inputs: list[Any],
        outputs: list[Any],
        initial: dict[Variable, Any],
    ) -> None:
        super().__init__(name)
        self._as_written, self._uses = body, tuple(builder.uses)
        self._chip, self._pointed_at = builder.chip, builder.pointed_at
        self._overflow_flag = builder.registers["overflow"] if builder.reads_overflow else None
        if self._overflow_flag:
            body = with_overflow_marks(body, self._overflow_flag)
        body = with_unset_checks(
            body, {v: at for v, at in builder.unset.items() if v not in initial}
        )
        body = separate_cores(without_jumps(rolled(body, frozenset(initial))))
        self._body, self._inputs, self._outputs, self._initial = body, inputs, outputs, initial
        self._where = user_location()
        self._views = views_of(body)
        listed = {x._storage for x in (*inputs, *outputs) if isinstance(x, Tensor)}
        listed |= {x._table._storage for x in (*inputs, *outputs) if isinstance(x, TensorAddrList)}
        listed.add(self._pointed_at)
        self._scratch = {s.name: s for s in self._views if s.memory is GM and s not in listed}

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(x.name for x in xs) for xs in (self._inputs, self._outputs))
        return f"<TIK kernel {self.name}({inputs}) -> ({outputs})>"

    def _remade(self) -> tuple[Any, ...]:
        import cloudpickle  # The instructions hold functions that have no name.

        return _unpickled, (cloudpickle.dumps(self.__getstate__()),)

    def _declared(self, program: Program) -> list[Occupancy]:
        return list(declared_occupancy(self._as_written, program))

    def _unportable(self, signature: Signature, chip: str) -> Iterable[Finding]:
        return unportable_uses(self._uses, chip)

    def _model(self, program: Program, data: Mapping[Buffer, np.ndarray]) -> TikModel:
        return TikModel(program, data, self._declared(program), self._where)

    def _parameters(self) -> tuple[list[str], list[str]]:
        return [x.name for x in self._inputs], []

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], writes_inputs: bool = False
    ) -> Call:
        names, kwargs = self._parameters()[0], self._with_presets(args, kwargs)
        given = dict(zip(names, args, strict=False))
        given |= {name: value for name, value in kwargs.items() if name in names[len(args) :]}
        options = {name: value for name, value in kwargs.items() if name not in names[len(args) :]}
        outs, workspace = options.pop("out", None), options.pop("workspace", None) or {}
        if len(args) > len(names) or len(given) < len(names) or options:
            problem = [f"`{name}` is missing" for name in names if name not in given]
            problem += [f"`{name}=` is unexpected" for name in options]
            raise KernelTypeError(
                f"{self.name} takes ({', '.join(names)}), but "
                f"{' and '.join(problem) or f'got {len(args)} arguments'}.",
                "Pass the inputs, then the flowtable. Outputs are returned, or go in out=.",
            )
        outs = [None] * len(self._outputs) if outs is None else _listed(outs)
        is_one_list = [type(x) for x in self._outputs] == [TensorAddrList]
        if is_one_list and outs and not isinstance(outs[0], list | tuple | None):
            outs = [outs]
        if len(outs) != len(self._outputs):
            raise KernelValueError(
                f"{self.name} has {len(self._outputs)} outputs, but out= gives {len(outs)}."
            )
        for name, size in workspace.items():
            if name not in self._scratch or not isinstance(size, numbers.Integral) or size < 1:
                raise KernelValueError(
                    f"workspace= gives {name!r} the size {size!r}.",
                    f"Map names among {[*self._scratch]} to numbers of elements.",
                )
        constants, inputs = list[int](), list[list[Argument]]()
        for declared in self._inputs:
            value = given[declared.name]
            if isinstance(declared, InputScalar) and type(value) in (int, float, bool):
                constants.append(as_size(declared, checked_number(declared, value)))
                inputs.append([])
            else:
                inputs.append(_arguments(declared, value, private=not writes_inputs))
        outputs = [_arguments(*pair) for pair in zip(self._outputs, outs, strict=True)]
        counts = tuple(map(len, inputs + outputs))
        key = counts, writes_inputs, *workspace.items()
        record = functools.partial(
            self._elaborate, counts, constants, dict(workspace), writes_inputs
        )
        return Call([x for group in inputs + outputs for x in group], key, record, tuple(constants))

    def _rounding(self, call: Call) -> RoundingErrors:
        """A recording that saturates hides its overflows, so the call is made again in fp32."""
        if self._settings.fp32:
            return super()._rounding(call)
        assert isinstance(call.record, functools.partial)
        wide = self.with_settings(fp32=True)
        record = functools.partial(wide._elaborate, *call.record.args)
        return wide._rounding(call._replace(record=record))

    def _elaborate(
        self,
        counts: tuple[int, ...],
        numbers: Sequence[int],
        workspace: dict[str, int],
        writes_inputs: bool,
        slots: Sequence[Slot],
        sizes: Sizes,
    ) -> Recording:
        """`counts` says how many of the slots belong to each input, then to each output."""
        machine = Machine(self._chip, self._views, self._initial, sizes)
        machine.recorder.where = self._where
        machine.sizes = {self._scratch[name]: int(size) for name, size in workspace.items()}
        machine.saturates &= not self._settings.fp32
        machine.finds_nans, machine.overflow_flag = self._settings.find_nans, self._overflow_flag
        arrays, remaining = GlobalArrays(machine), iter(slots)
        groups = [list(itertools.islice(remaining, count)) for count in counts]
        given = list(zip(self._inputs + self._outputs, groups, strict=True))
        inputs, outputs = given[: len(self._inputs)], given[len(self._inputs) :]
        constants, given_numbers = dict[Any, Any](), iter(numbers)
        for declared, group in inputs:
            if isinstance(declared, Tensor):
                arrays.add(declared, *group)
            elif isinstance(declared, InputScalar) and group:
                constants[declared._place] = loaded_number(machine, declared, *group)
            elif isinstance(declared, InputScalar):
                constants[declared._place] = free_number(machine, declared, next(given_numbers))
        for variable, value in (constants | self._initial).items():
            machine.variables.set(variable, value)
        for declared, group in outputs:
            if isinstance(declared, Tensor):
                arrays.add_output(declared, group[0] if group else None)
        arrays.enter()
        lists = [pair for pair in given if isinstance(pair[0], TensorAddrList)]
        listed = ListedArrays(machine, self._pointed_at, lists)
        machine.block(self._body)
        machine.recorder.where = self._where
        tensors, returned = iter(arrays.leave(writes_inputs)), list[Slot | list[Slot]]()
        for declared, group in given if writes_inputs else outputs:
            if isinstance(declared, TensorAddrList):
                listed.copy_back(group)
        for declared, group in outputs:
            returned.append(next(tensors) if isinstance(declared, Tensor) else group)
        return Recording(machine.recorder, returned[0] if len(returned) == 1 else tuple(returned))

    def _run_feed(self, feed: Mapping[str, Any]) -> list[np.ndarray]:
        if not isinstance(feed, Mapping):
            raise KernelTypeError("feed_dict must map the inputs' names to arrays.")
        names = [x.name for x in self._inputs]
        if missing := [name for name in names if name not in feed]:
            raise KernelValueError(
                f"feed_dict has no entry for {', '.join(missing)}; its keys are {[*feed]}.",
                "Key it by each input's name=, not by its Python variable.",
            )
        known = {*names, *self._scratch, *(x.name for x in self._outputs)}
        if unknown := [name for name in feed if name not in known]:
            warn(f"feed_dict has entries that {self.name} does not take: {unknown}.")
        # The run works on copies. One array fed under two names stays one.
        fed = [feed[name] for name in names], [feed.get(x.name) for x in self._outputs]
        copies = {id(x): np.array(x) for x in jax.tree.leaves(fed) if hasattr(x, "shape")}
        inputs, outs = jax.tree.map(lambda x: copies.get(id(x), x), fed)
        sizes = {name: np.size(feed[name]) for name in self._scratch if name in feed}
        call = self._bind(tuple(inputs), {"out": outs, "workspace": sizes}, writes_inputs=True)
        results = self._run_checked(
            *self._prepare(call, to_read=True), raises=checking.checks_every_call
        )
        for array in jax.tree.leaves(fed[0]):
            if isinstance(array, np.ndarray) and array.flags.writeable:
                np.copyto(array, copies[id(array)])
        results = [results] if len(outs) == 1 else results
        return jax.tree.map(np.array, list(results)) if outs else [np.zeros(1, np.int64)]
