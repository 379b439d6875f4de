"""What rewritten kernel code calls in place of `if`, `and`, `or`, `not`, `min` and `max`."""

from __future__ import annotations

import builtins
import functools
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError, Location, user_location
from ..tracing.ir.libraries import is_library
from ..tracing.ir.scalars import Index
from . import carried, portability, rewrite
from .branches import NO_RESULT, BranchScope, conflicted, truth
from .bytecode import names_of
from .flows import RESULT, call_of, sinks_of
from .scopes import LoopScope
from .snapshot import Snapshot
from .state import emitter, recorder, sizes, state
from .symbolic import (
    FloatScalar,
    SizeFloat,
    SymbolicScalar,
    acts_as_int,
    floored,
    index_of,
    is_integer,
    is_python_int,
    plain,
    symbolic,
)
from .tensor import ShapeList, Tensor

__all__ = ["NO_RESULT"]

_UNBOUND = object()

_KEYED_METHODS = ("get", "setdefault", "pop")
_WRITING_METHODS = ("__setitem__", "update", "append", "extend", "clear")

T = TypeVar("T")


def _bindings(frame: types.FrameType, names: Sequence[str]) -> list[Any]:
    local, code = frame.f_locals, frame.f_code
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return [(local if name in own else frame.f_globals).get(name, _UNBOUND) for name in names]


class IfHook:
    """One execution of an `if` statement that may assign to `names`.

    With `then_exits`, the first arm stands for "the function has already returned".
    `appends` says that an arm adds to a list, so it must not run where fixed sizes rule it out.
    Every path assigns to the `certain` names, which are None if the statement has no `else`.
    """

    def __init__(
        self,
        test: Any,
        names: Sequence[str],
        then_exits: bool,
        appends: bool,
        certain: Sequence[str] | None,
    ) -> None:
        condition = truth(test)
        if not isinstance(condition, int) and not then_exits:
            portability.note_branch(test)
        if appends and isinstance(outcome := sizes().at_fixed_sizes(condition), int):
            condition = outcome
        self.then, self.otherwise = condition != 0, condition != 1
        self._scope = None
        if not isinstance(condition, int):
            frame = sys._getframe(1)
            self._names, self._then_exits = names, then_exits
            self._before = _bindings(frame, names)
            self._certain = certain or ()
            self._scope = BranchScope(condition, Snapshot.of(frame, names), certain is None)

    def switch(self) -> bool:
        """End the first arm. True if `bindings` must now be assigned to the names."""
        if self._scope is not None:
            self._after_then = _bindings(sys._getframe(1), self._names)
            self._scope.switch()
            self.bindings = list(map(self._bound, self._names, self._before))
        return self._scope is not None

    def join(self) -> bool:
        """End the second arm. True if `bindings` must now be assigned to the names."""
        if self._scope is not None:
            after_else = _bindings(sys._getframe(1), self._names)
            self._scope.join()
            self.bindings = list(map(self._merged, self._names, self._after_then, after_else))
        return self._scope is not None

    def _bound(self, name: str, value: Any) -> Any:
        assert self._scope is not None
        if value is not _UNBOUND:
            return value
        return conflicted(
            f"`{name}`", f"is set in one arm only of the branch at {self._scope.where}"
        )

    def _merged(self, name: str, a: Any, b: Any) -> Any:
        assert self._scope is not None
        a, b = self._bound(name, a), self._bound(name, b)
        if name == rewrite.RETURNED:
            return self._scope.merge(True if self._then_exits else a, b, name)
        if name == rewrite.RESULT:
            return self._scope.merge(a, b, "The function's result")
        # What an arm that has returned left in other names no longer matters.
        if self._then_exits or self._has_returned(self._after_then):
            return b
        if self._has_returned(_bindings(sys._getframe(2), self._names)):
            return a
        old = NO_RESULT if name in self._certain else self._before[self._names.index(name)]
        return self._scope.merge(a, b, f"`{name}`", old)

    def _has_returned(self, values: list[Any]) -> bool:
        return dict(zip(self._names, values, strict=True)).get(rewrite.RETURNED) is True


class ForHook:
    """One execution of a `for` statement, which matters only if it is over a pypto.loop.

    `matter` has, for the names that flow anywhere, the line that assigns them and their sinks.
    `early` are those that the body may read before that line, `kept` those that other code may
    read, and `tested` those that a later comparison reads. `targets` has the statement's own.
    """

    def __init__(
        self,
        names: Sequence[str],
        matter: dict[str, tuple[int, list[str]]],
        early: Sequence[str],
        kept: Sequence[str],
        tested: Sequence[str],
        targets: dict[str, list[str]],
    ) -> None:
        self._names, self._matter, self._early = names, matter, early
        self._kept, self._tested, self._targets = kept, tested, targets
        self._depth = len(state.body.scopes)
        self._scope: LoopScope | None = None
        self._before: list[Any] = []
        self._snapshot: Snapshot | None = None
        self._is_first = True
        self._counter = ""  # The iterator around the loop, if it has state of its own.

    def over(self, iterable: Iterable[T], variable: str) -> Iterator[T]:
        iterator = iter(iterable)
        is_plain = isinstance(iterator, types.GeneratorType) and iterator.__name__ != "<genexpr>"
        state.body.loop_variable = variable if is_plain else ""
        self._counter = type(iterator).__name__ if carried.counts_in_python(iterator) else ""
        return iterator

    def step(self, goes_on: bool) -> bool:
        """Called before each pass and after the last. True if `bindings` must be assigned."""
        scopes, ended = state.body.scopes, self._scope
        state.body.loop_variable = ""
        if ended is None and len(scopes) == self._depth:
            return False
        frame = sys._getframe(1)
        now = _bindings(frame, self._names)
        if ended is not None:
            now = self._end(ended, frame.f_code.co_filename, now)
        is_ours = goes_on and len(scopes) > self._depth and isinstance(scopes[-1], LoopScope)
        self._scope, self._before = scopes[-1] if is_ours else None, now
        if self._scope is not None:
            self._begin(self._scope, frame)
        if ended is None or scalars.bounds(ended.count)[0] > 0:
            return False
        unset = f"is not set by the loop at {ended.where}"
        pairs = zip(self._names, now, strict=True)
        self.bindings = [conflicted(f"`{n}`", unset) if v is _UNBOUND else v for n, v in pairs]
        return True

    def _begin(self, loop: LoopScope, frame: types.FrameType) -> None:
        targets = self._targets if self._counter and loop.repeats else {}
        for sinks, value in zip(targets.values(), _bindings(frame, [*targets]), strict=True):
            if not isinstance(value, SymbolicScalar):
                _suspect(sinks, carried.once_error(f"The step of `{self._counter}`", loop.where))
        pairs = zip(self._names, self._before, strict=True)
        loop.before |= {name: x for name, x in pairs if name in self._matter and x is not _UNBOUND}
        # In eager mode, the first iteration shows all that there is to report.
        if recorder() is not None or self._is_first:
            self._snapshot = Snapshot.of(frame, self._names)
            loop.snapshots.append(self._snapshot)
        self._is_first = False

    def _end(self, loop: LoopScope, file: str, now: list[Any]) -> list[Any]:
        if self._snapshot is not None:
            carried.settle_objects(loop, self._snapshot)
            self._snapshot = None
        settled = []
        for name, before, after in zip(self._names, self._before, now, strict=True):
            if before is not _UNBOUND and after is not _UNBOUND:
                after = self._after(loop, file, name, before, after)
            settled.append(after)
        return settled

    def _after(self, loop: LoopScope, file: str, name: str, before: Any, after: Any) -> Any:
        uses = name in self._kept, name in self._tested
        if not (loop.repeats and name in self._matter and carried.is_carried(before, after)):
            return carried.after_loop(loop, name, before, after, *uses)
        line, sinks = self._matter[name]
        error = carried.state_error(name, before, Location(file, line))
        if name in loop.read and name in self._early:
            _suspect(sinks, error)
        settled = carried.after_loop(loop, name, before, after, *uses)
        if carried.keeps_old_value(loop, after, before, at_end=True):
            state.body.stale[name] = settled, sinks, error
        return settled


def seen(name: str, value: T) -> T:
    """Called when a variable that some loop assigns is read."""
    if (stale := state.body.stale.get(name)) and stale[0] is value:
        _suspect(*stale[1:])
    for loop in (s for s in state.body.scopes if isinstance(s, LoopScope) and name in s.before):
        if value is loop.before[name] or carried.keeps_old_value(loop, value, loop.before[name]):
            loop.read.add(name)
    return value


def _suspect(sinks: Collection[str], error: KernelError) -> None:
    if RESULT in sinks:
        raise error
    if sinks:
        state.body.suspects.append((set(sinks), error))


def refuse_suspects() -> None:
    """Raise for a change that a loop or a branch made once, if it can reach a result."""
    ran = [code for code, _ in state.body.ran.values()]
    codes = [code for code in ran if rewrite.HOOKS not in code.co_freevars]
    harmful = {RESULT, *(call_of(code.co_name) for code in ran)}
    for names, error in state.body.suspects:
        unknown = ({name: {RESULT} for name in names_of(code).looked_into} for code in codes)
        graphs = [rewrite.flows_in(code) or rest for code, rest in zip(codes, unknown, strict=True)]
        if not names or harmful & sinks_of(names, graphs):
            raise error


def reading(owner: T, key: object, is_attribute: bool) -> T:
    """Called on the object whose attribute or item is about to be read. None stands for any key."""
    for scope in state.body.scopes:
        for snapshot in scope.snapshots if isinstance(scope, LoopScope) else ():
            if is_attribute and (watch := snapshot.attributes.get(id(owner))):
                watch.note_read(key)
            if watch := snapshot.items.get(id(owner)):
                if not is_attribute:
                    watch.note_read(key)
                elif key not in _KEYED_METHODS + _WRITING_METHODS:
                    watch.note_read(None)
    return owner


def _keyed(function: Callable[..., T], is_attribute: bool) -> Callable[..., T]:
    """`getattr(owner, key)` or `owner.get(key)`, with the read noted."""

    def call(*args: Any, **kwargs: Any) -> T:
        owner, key, *_ = *(args if is_attribute else (function.__self__, *args)), None, None  # type: ignore[attr-defined]
        reading(owner, key, is_attribute)
        return function(*args, **kwargs)

    return call


def collecting(iterable: Iterable[T]) -> Iterator[T]:
    """The source of a list, set or dict comprehension."""
    depth = len(state.body.scopes)
    for item in iterable:
        for scope in state.body.scopes[depth:]:
            if scope.repeats and recorder() is not None:
                raise carried.once_error("Collecting items", scope.where)
        yield item


def contains(item: object, container: Any) -> Any:
    """`item in container`."""
    if not isinstance(item, SymbolicScalar | FloatScalar) or not isinstance(container, Collection):
        return item in reading(container, item, is_attribute=False)
    if isinstance(item, SymbolicScalar) and isinstance(container, Mapping) and item.is_concrete():
        return item.concrete() in container
    if isinstance(container, range) and isinstance(item, SymbolicScalar):
        steps = container if container.step > 0 else container[::-1]
        at = item._index - steps.start
        is_inside = scalars.minimum(
            scalars.less_equal(0, at), scalars.less(item._index, steps.stop)
        )
        is_member = symbolic(scalars.minimum(is_inside, scalars.equal(at % steps.step, 0)))
        return bool(is_member) if is_python_int(item) else is_member
    found: Index = 0
    for member in container:
        found = emitter().shallow(scalars.maximum(found, truth(item == member)))
    return bool(found) if isinstance(found, int) else symbolic(found)


def rebinding(name: str) -> None:
    """Called just before a function assigns to the name of one of its parameters."""
    old = sys._getframe(1).f_locals.get(name)
    if isinstance(old, Tensor):
        state.body.rebound.append((old, name, user_location()))


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if test else otherwise()`."""
    condition = truth(test)
    if isinstance(condition, int):
        return then() if condition else otherwise()
    portability.note(
        "On Ascend, `a if c else b` takes no run-time condition.", "Write an `if` statement."
    )
    scope = BranchScope(condition, Snapshot({"": (then, otherwise)}))
    a = then()
    scope.switch()
    b = otherwise()
    scope.join()
    return scope.merge(a, b, "This expression")


def _is_condition(value: Any) -> bool:
    return is_integer(value) and set(scalars.bounds(index_of(value, "condition"))) <= {0, 1}


def _note_logic() -> None:
    portability.note(
        "On Ascend, `and`, `or`, `not` and chained comparisons take no run-time condition.",
        "Conditions are 0 or 1: write `a * b`, `a + b` or `1 - a`, or nest the `if`s.",
    )


def _short_circuit(left: Any, right: Callable[[], Any], is_and: bool) -> Any:
    condition = truth(left)
    if isinstance(condition, int):
        return right() if condition == is_and else left
    _note_logic()
    scope = BranchScope(condition if is_and else 1 - condition, Snapshot({"": right}), True)
    value = right()
    scope.switch()
    scope.join()
    if _is_condition(left) and _is_condition(value):
        combine = scalars.minimum if is_and else scalars.maximum
        return symbolic(combine(condition, index_of(value, "condition")))
    return scope.merge(value, left, "This expression")


both = functools.partial(_short_circuit, is_and=True)
either = functools.partial(_short_circuit, is_and=False)


def negate(value: Any) -> Any:
    condition = truth(value)
    if isinstance(condition, int):
        return not condition
    _note_logic()
    return symbolic(1 - condition)


def chain(left: Any, *links: tuple[str, Callable[[], Any]]) -> Any:
    """`a < b <= c`, with each link an operator's name and its right operand."""
    (name, operand), *rest = links
    right = operand()
    result = getattr(operator, name)(left, right)
    return both(result, lambda: chain(right, *rest)) if rest else result


def _extreme(builtin: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def pick(a: Any, b: Any) -> Any:
        x, y = floored(a), floored(b)
        if x is None or y is None:
            return choose(beats(b, a), lambda: b, lambda: a)
        index = scalars.minimum(x, y) if builtin is builtins.min else scalars.maximum(x, y)
        if is_integer(a) and is_integer(b):
            return symbolic(index, a, b)
        return SizeFloat(builtin, a, b, index)

    def extreme(*args: Any, **keywords: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        ours = SymbolicScalar | FloatScalar | SizeFloat
        if "key" in keywords or not any(isinstance(x, ours) for x in items):
            return builtin(items, **keywords)
        return functools.reduce(pick, items)

    return extreme


_MIN, _MAX = _extreme(builtins.min, operator.lt), _extreme(builtins.max, operator.gt)


def _example(value: object) -> object:
    """A value of the type that this one would have, were no axis DYNAMIC."""
    if isinstance(value, SymbolicScalar) and acts_as_int(value):
        return 0
    return 0.0 if isinstance(value, SizeFloat) else value


def subject(value: Any) -> Any:
    """What a `match` with a pattern such as `int()` should see."""
    if type(value) in (tuple, list, ShapeList):
        return type(value)(map(subject, value))
    return value if _example(value) is value else plain(value)


def _isinstance(value: object, kinds: Any, /) -> bool:
    return isinstance(value, kinds) or isinstance(_example(value), kinds)


def _type(value: Any, /, *rest: Any, **keywords: Any) -> type:
    return type(_example(value), *rest, **keywords)


def _range(*bounds: Any) -> range:
    if any(isinstance(x, SymbolicScalar) and not isinstance(x._index, int) for x in bounds):
        portability.note("On Ascend, `range` takes no DYNAMIC size.", "Write `pypto.loop`.")
    return range(*bounds)


def callee(function: Any) -> Any:
    """What to call in place of `function`: its rewritten form, if it is the user's."""
    if function is builtins.min or function is builtins.max:
        return _MIN if function is builtins.min else _MAX
    if function is builtins.range:
        return _range
    if function is builtins.isinstance or function is builtins.type:
        return _isinstance if function is builtins.isinstance else _type
    if function is builtins.getattr or function is builtins.hasattr:
        return _keyed(function, is_attribute=True)
    if isinstance(function, types.BuiltinMethodType) and function.__name__ in _KEYED_METHODS:
        return _keyed(function, is_attribute=False)
    if isinstance(function, types.FunctionType):
        # A library's decorator must be rewritten too, to reach the function inside it.
        inner = getattr(function, "__wrapped__", function)
        if is_library(function.__globals__.get("__name__")) and is_library(inner.__module__):
            return function
        state.body.ran[id(function.__code__)] = function.__code__, function.__globals__
        return rewrite.rewritten(function, sys.modules[__name__])
    if isinstance(function, types.MethodType):
        return types.MethodType(callee(function.__func__), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    call = getattr(type(function), "__call__", None)  # noqa: B004
    if isinstance(call, types.FunctionType) and not is_library(call.__module__):
        return types.MethodType(callee(call), function)
    return function
