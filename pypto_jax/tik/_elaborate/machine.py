"""Walk the tree once, evaluating its terms, and emit a Program's statements."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from ..._ascend.chips import BLOCK_BYTES, GM, ITEMSIZE, Chip
from ...tracing.ir import scalars
from ...tracing.ir.errors import KernelError
from ...tracing.ir.program import Buffer, Role, Window
from ...tracing.ir.scalars import INT32_MAX, Index, IndexExpr
from ...tracing.ir.shapes import round_up
from ...tracing.record.recorder import Recorder
from ...tracing.record.sizes import Sizes
from .. import _tree as tree
from .._record.allocation import out_of_space
from .._record.builder import end_of, misaligned
from .._tree import Commands, Const, TensorStorage, Variable
from .arithmetic import ScalarArithmetic, ScalarValue, fits
from .memory import Axis, Buffers, Region, storage_dtype
from .variables import Variables

# A GM tensor this large stands for "as large as the caller's array".
UNSIZED = 2**30
# Deeper than this, the arms of an elif chain follow one another instead of nesting.
MAX_CHAIN_DEPTH = 6


def _pick(table: Array, position: Array) -> Array:
    return lax.dynamic_index_in_dim(table, position, keepdims=False)


def _out_of_range(name: str, rule: tree.Bounded, value: int) -> tuple[str, str]:
    cause = f"{name}: {rule.role} is {value}, outside its range [{rule.lo}, {rule.hi}]."
    return cause, "Split the work, or skip the instruction with if_scope."


class _Requirement(NamedTuple):
    """What an operand must satisfy. With no repeats, only `holds_when_idle` is tested."""

    holds: Index
    describe: Callable[..., tuple[str, str]]
    witness: Index
    holds_when_idle: Index = 1


def views_of(body: Commands) -> dict[TensorStorage, set[str]]:
    """The dtypes that each tensor is accessed as."""
    views = defaultdict(set)
    for part in tree.parts(body):
        if isinstance(part, tree.Addressing):
            views[part.storage].add(part.dtype)
    return views


class Machine:
    """One elaboration. An instruction's `run` function is handed it, and evaluated operands."""

    def __init__(
        self,
        chip: Chip,
        views: dict[TensorStorage, set[str]],
        initial: dict[Variable, ScalarValue],
        sizes: Sizes,
    ) -> None:
        self.chip, self.saturates = chip, chip.saturates
        self.finds_nans = False
        self.overflow_flag: TensorStorage | None = None  # Kept only for a kernel that reads it.
        self.recorder = Recorder(sizes=sizes)
        sizes.where = lambda: self.recorder.site().where
        self.memory = Buffers(self.recorder)
        self.scalars = ScalarArithmetic(self.recorder)
        self.variables = Variables(self.recorder, self.scalars)
        self.name = ""
        self.views = views
        self.sizes: dict[TensorStorage, int] = {}  # Of GM scratch, as the caller gave them.
        # For the kernel's own tensors: what to do once a declaration has given their size.
        self.on_declaration: dict[TensorStorage, Callable[[Index], None]] = {}
        self.banks: dict[Any, Buffer] = {}
        self._initial = initial
        self._depth = 0
        self._evaluated: dict[Any, Any] = {}
        self._rules: list[_Requirement] = []

    def value(self, term: tree.Term) -> Any:
        match term:
            case Const():
                return term.value
            case Variable():
                return self.variables.get(term)
            case tree.Sum():
                parts = (self.value(part) * weight for part, weight in term.terms)
                return self.scalars.wrapped(sum(parts, self.value(term.const)), term.dtype)
            case tree.ScalarOp(name="cast"):
                return self.scalars.convert(self.value(term.args[0]), term.dtype)
            case tree.ScalarOp(name="bits"):
                return self.scalars.bits(self.value(term.args[0]), term.dtype)
            case tree.ScalarOp():
                return self.scalars.apply(term.name, [*map(self.value, term.args)], term.dtype)
        # A table of ints would compare equal to one of whole floats.
        key = term, type(term.values[0]) if isinstance(term, tree.Table) else None
        if key not in self._evaluated:
            self._evaluated[key] = self._fetch(term)
        return self._evaluated[key]

    def _fetch(self, term: tree.Term) -> ScalarValue:
        if isinstance(term, tree.ElementRead):
            return self.scalars.number(self.memory.read(self.region(term.lanes)))
        if isinstance(term, tree.Bounded):
            value = self.value(term.term)
            holds = scalars.minimum(*map(scalars.less_equal, (term.lo, value), (value, term.hi)))
            describe = functools.partial(_out_of_range, self.name, term)
            least = min(term.lo, 0)
            self._rules.append(
                _Requirement(holds, describe, value, scalars.less_equal(least, value))
            )
            return scalars.maximum(value, least)
        assert isinstance(term, tree.Table)
        lo, hi = min(term.values), max(term.values)
        if isinstance(lo, float):
            table = np.array(term.values, np.float32)
        else:
            dtype = next(d for d in ("int32", "int64", "uint64") if fits(lo, d) and fits(hi, d))
            table = np.array(term.values, dtype)
        entry = self.recorder.compute(Role.TABLE, _pick, table, self.value(term.position))
        entry.lo, entry.hi = (0, 1) if isinstance(lo, float) else (lo, hi)
        return self.scalars.number(entry)

    def region(self, lanes: tree.Addressing) -> Region:
        offset = self.value(lanes.offset)
        aligned = scalars.equal(offset * ITEMSIZE[lanes.dtype] % lanes.alignment, 0)
        if aligned != 1:
            describe = functools.partial(misaligned, self.name, lanes)
            self._rules.append(_Requirement(aligned, describe, offset))
        axes = (Axis(*(scalars.maximum(self.value(n), 0) for n in axis)) for axis in lanes.axes)
        return Region(lanes.storage, lanes.dtype, offset, tuple(axes), lanes.is_target)

    def argument(self, argument: Any) -> Any:
        if isinstance(argument, tree.Addressing):
            return self.region(argument)
        if isinstance(argument, tree.Typed):
            return self.scalars.array(self.value(argument.term), argument.dtype)
        if isinstance(argument, tree.Term):
            return self.value(argument)
        return tuple(map(self.argument, argument)) if type(argument) is tuple else argument

    def assign(self, target: tree.Assigned | Region, value: ScalarValue) -> None:
        if isinstance(target, Region):
            self.memory.write(target, self.scalars.array(value, target.dtype))
        else:
            self.variables.set(target.variable, value)

    def block(self, nodes: Commands) -> None:
        for node in nodes:
            self.recorder.where = node.where
            self._evaluated, self._rules = {}, []
            match node:
                case tree.InstructionCall():
                    self._call(node)
                case tree.Assign():
                    is_given = node.is_initial and node.variable in self._initial
                    value = self._initial[node.variable] if is_given else self.value(node.value)
                    self.variables.set(node.variable, value)
                case tree.Allocate():
                    self._declare(node)
                case tree.Loop():
                    self._loop(node)
                case tree.IfScope():
                    self._branch(node)

    def _call(self, call: tree.InstructionCall) -> None:
        self.name = call.name
        args = self.argument(call.args)
        first = next((arg for arg in args if isinstance(arg, Region) and arg.axes), None)
        is_idle = 0 if first is None else scalars.equal(first.axes[0].count, 0)
        for holds, describe, witness, holds_when_idle in self._rules:
            excused = scalars.minimum(is_idle, holds_when_idle)
            self.recorder.expect(scalars.maximum(holds, excused), describe, witness)
        call.run(self, *args)

    def require(self, condition: Index, error: KernelError) -> None:
        """Raise `error` now if it is certain, else when a run gets here and the test fails."""
        if condition == 0 and not self._depth:
            raise error
        self.recorder.fail_unless(condition, error)

    def _declare(self, node: tree.Allocate) -> None:
        storage, itemsize = node.storage, ITEMSIZE[node.storage.dtype]
        size = node.size if isinstance(node.size, int) else self.value(node.size)
        wanted = storage.max_bytes or size * itemsize
        if storage.max_bytes:
            fix = f"The shape of {storage.name} needs more than {wanted} bytes. Raise the limit."
            error = KernelError("The space required exceeds max_mem_size", fix, node.where, True)
            self.require(scalars.less_equal(size * itemsize, wanted), error)
        if storage in self.on_declaration:
            self.on_declaration[storage](size)
            return
        if storage.memory is GM and storage not in self.views:
            return
        # Nothing else bounds GM scratch.
        most = scalars.bounds(self.recorder.sizes.known(wanted) if node.room is None else wanted)[1]
        if node.room is not None:
            most = min(most, self._require_room(node, wanted))
        if storage.memory is GM:
            most = self.sizes.get(storage, 0) * itemsize or most
            is_placeholder = storage.size == 1 and (storage.furthest or (0,))[0] > BLOCK_BYTES
            if storage not in self.sizes and (is_placeholder or most >= UNSIZED * itemsize):
                raise KernelError(
                    f"The size of the GM scratch tensor {storage.name} is not known.",
                    f"Pass workspace={{'{storage.name}': elements}} in the call, or declare a "
                    "real size or max_mem_size.",
                    node.where,
                )
        dtype = storage_dtype(np.dtype(storage.dtype), self.views.get(storage, set()))
        if storage.memory.size_key:
            most = end_of(storage, max(most, 1))
        elif storage.memory is GM:
            most = round_up(max(most, 1), BLOCK_BYTES)
        buffer = Buffer(storage.name, (most // dtype.itemsize,), dtype, storage.memory.scope)
        self.memory.buffers[storage] = self.recorder.declare(buffer, storage.copies)
        if storage.is_atomic_add:
            self.recorder.store(Window.whole(buffer), 0)

    def _require_room(self, node: tree.Allocate, wanted: Index) -> int:
        """Check that a tensor of `wanted` bytes fits. Returns the most that can."""
        assert node.room is not None
        storage, room = node.storage, self.value(node.room)
        unit = storage.memory.alignment_for(storage.dtype)
        taken = scalars.ceildiv(wanted, unit) * unit
        if isinstance(taken, int) and isinstance(room, int):
            error = out_of_space(storage, taken, room, node.where)
        else:
            error = KernelError(
                f"The run-time shape of {storage.name}, or of a tensor before it, takes more "
                f"{storage.memory.label} space than there is.",
                "Work in smaller tiles.",
                node.where,
            )
        self.require(scalars.less_equal(taken, room), error)
        return scalars.bounds(room)[1]

    def _nested(self, nodes: Commands) -> None:
        self._depth += 1
        self.block(nodes)
        self._depth -= 1

    def _branch(self, branch: tree.IfScope) -> None:
        is_open: Index = 1
        while True:
            self.recorder.where, self._evaluated = branch.where, {}
            condition = scalars.nonzero(self.value(branch.condition))
            rest = branch.otherwise
            goes_on = len(rest) == 1 and isinstance(rest[0], tree.IfScope)
            if is_open == 1 and not (goes_on and self._depth >= MAX_CHAIN_DEPTH):
                self._arms(branch, condition, branch.then, rest)
                return
            self._arms(branch, scalars.minimum(is_open, condition), branch.then, ())
            is_open = self.recorder.shallow(scalars.minimum(is_open, 1 - condition))
            if not goes_on:
                self._arms(branch, is_open, rest, ())
                return
            branch = rest[0]  # type: ignore[assignment]

    def _arms(self, branch: tree.IfScope, condition: Index, *blocks: Commands) -> None:
        if isinstance(condition, int):
            self.block(blocks[not condition])
            return
        self.recorder.where = branch.where
        before, arms = self.variables.known, []
        for arm, nodes in zip(self.recorder.branch(condition), blocks, strict=True):
            self.variables.known = dict(before)
            with arm:
                self._nested(nodes)
            arms.append(self.variables.known)
        self.recorder.where = branch.where
        self.variables.merge(condition, before, arms, _assigned(blocks[0] + blocks[1]))

    def _loop(self, loop: tree.Loop) -> None:
        start, variables = self.value(loop.start), self.variables
        count = scalars.clamp(self.value(loop.stop) - start, 0, INT32_MAX)
        if count == 0:
            return
        if count == 1:
            variables.known[loop.variable] = start
            self.block(loop.body)
            return
        assigned = _assigned(loop.body)
        steps = self._regular_variables(loop, assigned, count)
        before = {v: held for v, held in variables.known.items() if v not in assigned}
        until = None if loop.until is None else variables.register(loop.until)
        self.recorder.where = loop.where
        name, is_cores = loop.variable.name, loop.kind == "cores"
        kind: Any = "cores" if is_cores else "serial"
        with self.recorder.loop(count, name, kind, until, start) as index:
            variables.known = before | {loop.variable: index}
            for variable, (first, step) in steps.items():
                variables.known[variable] = first + step * (index - start)
            self._nested(loop.body)
        variables.known = before
        for variable, (first, step) in steps.items():
            if loop.until is None or step == 0:
                before[variable] = first + step * count

    def _regular_variables(
        self, loop: tree.Loop, assigned: list[Variable], count: Index
    ) -> dict[Variable, tuple[Index, Index]]:
        """The first value and the step of each Scalar that every pass moves on by as much."""
        last: dict[Variable, tuple[int, tree.Command]] = {}
        for node in loop.body:
            for variable in _assigned((node,)):
                last[variable] = last.get(variable, (0,))[0] + 1, node
        steps: dict[Variable, tuple[Index, Index]] = {}
        for variable, (times, node) in last.items():
            first = self.variables.known.get(variable)
            if not isinstance(node, tree.Assign) or not isinstance(first, int | IndexExpr):
                continue
            if node.declares or node.is_initial:
                continue
            if isinstance(node.value, Const) and node.value.value == first:
                steps[variable] = first, 0
            elif times == 1 and (rest := _increment(node, {*assigned, loop.variable})):
                step = self.value(rest)
                if fits(first + step * count, variable.dtype):
                    steps[variable] = first, step
        return steps


def _assigned(nodes: Commands) -> list[Variable]:
    return [state for state in tree.written(nodes) if isinstance(state, Variable)]


def _increment(node: tree.Assign, changing: set[Variable]) -> tree.Sum | None:
    """`step`, if the node is `s.set_as(s + step)` and no pass changes `step`."""
    total = node.value
    if not isinstance(total, tree.Sum) or (node.variable, 1) not in total.terms:
        return None
    others = tuple(pair for pair in total.terms if pair[0] is not node.variable)
    rest = tree.Sum(others, total.const, "int64")
    varies = any(
        isinstance(state, TensorStorage) or state in changing for state in tree.mentioned(rest)
    )
    return None if varies else rest
