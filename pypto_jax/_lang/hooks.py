"""What rewritten kernel code calls in place of `if`, `and`, `or`, `not`, `min` and `max`."""

from __future__ import annotations

import builtins
import functools
import numbers
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from ..tracing import scalars
from ..tracing.errors import Location, user_location, warn
from . import branches, rewrite
from .branches import NO_RESULT, BranchScope, conflicted, truth
from .containers import containers, is_library, items_of, reachable_from
from .loops import LoopScope
from .state import recorder, state
from .symbolic import FloatScalar, SymbolicScalar, index_of, is_integer, symbolic
from .tensor import Tensor

__all__ = ["NO_RESULT"]

_UNBOUND = object()


def _bindings(frame: types.FrameType, names: Sequence[str]) -> list[Any]:
    local, code = frame.f_locals, frame.f_code
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    return [(local if name in own else frame.f_globals).get(name, _UNBOUND) for name in names]


class If:
    """One execution of an `if` statement that may assign to `names`.

    With `then_exits`, the first arm stands for "the function has already returned".
    """

    def __init__(self, test: Any, names: Sequence[str], then_exits: bool = False) -> None:
        condition = truth(test)
        self.then, self.otherwise = condition != 0, condition != 1
        self._scope = None
        if not isinstance(condition, int):
            frame = sys._getframe(1)
            self._names, self._then_exits = names, then_exits
            self._before = _bindings(frame, names)
            self._scope = BranchScope(condition, reachable_from(frame))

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
        return self._scope.merge(a, b, f"`{name}`")

    def _has_returned(self, values: list[Any]) -> bool:
        return dict(zip(self._names, values, strict=True)).get(rewrite.RETURNED) is True


class For:
    """One execution of a `for` statement, which matters only if it is over a pypto.loop.

    `carried` maps the names that the body reads before it assigns them to that line.
    """

    def __init__(self, names: Sequence[str], carried: dict[str, int]) -> None:
        self._names, self._carried = names, carried
        self._depth = len(state.body.scopes)
        self._scope: LoopScope | None = None
        self._before: list[Any] = []
        self._held: list[tuple[Any, Any]] | None = None

    def step(self, goes_on: bool) -> bool:
        """Called before each pass and after the last. True if `bindings` must be assigned."""
        scopes, ended = state.body.scopes, self._scope
        if ended is None and len(scopes) == self._depth:
            return False
        frame = sys._getframe(1)
        now = _bindings(frame, self._names)
        if ended is not None:
            self._warn_of_carried(ended, frame.f_code.co_filename, now)
            now = [
                self._after(ended, *entry)
                for entry in zip(self._names, self._before, now, strict=True)
            ]
        is_ours = goes_on and len(scopes) > self._depth and isinstance(scopes[-1], LoopScope)
        self._scope, self._before = scopes[-1] if is_ours else None, now
        if self._held is None and self._scope is not None and self._scope.repeats:
            self._held = [(c, items_of(c)) for c in containers(reachable_from(frame))]
        if ended is None or scalars.bounds(ended.count)[0] > 0:
            return False
        unset = f"is not set by the loop at {ended.where}"
        pairs = zip(self._names, now, strict=True)
        self.bindings = [conflicted(f"`{n}`", unset) if v is _UNBOUND else v for n, v in pairs]
        return True

    def _after(self, loop: LoopScope, name: str, before: Any, now: Any) -> Any:
        """A name keeps its old meaning if the loop turns out not to run."""
        ran = scalars.less(0, loop.count)
        if ran == 1 or before is _UNBOUND or now is _UNBOUND or _is_reshape_of(now, before):
            return now
        if ran == 0:
            return before
        merged = branches.merge(ran, now, before, f"`{name}`", loop.where)
        # With no common type, the old value was a dead temporary of the same name.
        return now if isinstance(merged, Tensor) and merged._problem else merged

    def _warn_of_carried(self, loop: LoopScope, file: str, now: list[Any]) -> None:
        for name, before, after in zip(self._names, self._before, now, strict=True):
            is_state = isinstance(before, Tensor | SymbolicScalar | FloatScalar | numbers.Real)
            if not (loop.repeats and is_state and name in self._carried) or after is before:
                continue
            if _is_reshape_of(after, before) or getattr(after, "_is_valueless", False):
                continue
            _warn_of_state(name, before, Location(file, self._carried.pop(name)))
        for container, items in self._held or ():
            current = container if isinstance(container, dict) else dict(enumerate(container))
            for key, before in items.items() if isinstance(items, dict) else enumerate(items):
                after = current.get(key)
                if after is not before and _was_read_in(loop, before) and isinstance(after, Tensor):
                    _warn_of_state(
                        key if isinstance(key, str) else f"item {key}", before, loop.where
                    )
        self._held = self._held and []


def _was_read_in(loop: LoopScope, value: Any) -> bool:
    memories = value._content.memories if isinstance(value, Tensor) and value._content else ()
    return any(loop in (memory.read_in or ()) for memory in memories)


def _warn_of_state(name: str, before: Any, where: Location) -> None:
    fix = f"`{name}[:] = ...`" if isinstance(before, Tensor) else "an INT32 tensor"
    message = (
        f"`{name} = ...` in a pypto.loop carries nothing to the next iteration: the body is "
        f"recorded once, so each iteration reads `{name}` from before the loop. To accumulate, "
        f"use {fix}."
    )
    if recorder() is None:
        message += " Eager mode does accumulate here, so its result differs."
    warn(message, where)


def _is_reshape_of(new: Any, old: Any) -> bool:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor) and new._content and old._content):
        return False
    return new._content.memories == old._content.memories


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
    scope = BranchScope(condition)
    a = then()
    scope.switch()
    b = otherwise()
    scope.join()
    return scope.merge(a, b, "This expression")


def _is_condition(value: Any) -> bool:
    return is_integer(value) and set(scalars.bounds(index_of(value, "condition"))) <= {0, 1}


def _short_circuit(left: Any, right: Callable[[], Any], is_and: bool) -> Any:
    condition = truth(left)
    if isinstance(condition, int):
        return right() if condition == is_and else left
    scope = BranchScope(condition if is_and else 1 - condition)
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
    return not condition if isinstance(condition, int) else symbolic(1 - condition)


def chain(left: Any, *links: tuple[str, Callable[[], Any]]) -> Any:
    """`a < b <= c`, with each link an operator's name and its right operand."""
    (name, operand), *rest = links
    right = operand()
    result = getattr(operator, name)(left, right)
    return both(result, lambda: chain(right, *rest)) if rest else result


def _extreme(builtin: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def pick(a: Any, b: Any) -> Any:
        if is_integer(a) and is_integer(b):
            return getattr(SymbolicScalar(a), builtin.__name__)(b)
        return choose(beats(b, a), lambda: b, lambda: a)

    def extreme(*args: Any, **keywords: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        if "key" in keywords or not any(isinstance(x, SymbolicScalar | FloatScalar) for x in items):
            return builtin(items, **keywords)
        return functools.reduce(pick, items)

    return extreme


_MIN, _MAX = _extreme(builtins.min, operator.lt), _extreme(builtins.max, operator.gt)


def callee(function: Any) -> Any:
    """What to call in place of `function`: its rewritten form, if it is the user's."""
    if function is builtins.min or function is builtins.max:
        return _MIN if function is builtins.min else _MAX
    if isinstance(function, types.FunctionType):
        # A library's decorator must be rewritten too, to reach the function inside it.
        inner = getattr(function, "__wrapped__", function)
        if is_library(function.__globals__.get("__name__")) and is_library(inner.__module__):
            return function
        return rewrite.rewritten(function, sys.modules[__name__])
    if isinstance(function, types.MethodType):
        return types.MethodType(callee(function.__func__), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    call = getattr(type(function), "__call__", None)  # noqa: B004
    if isinstance(call, types.FunctionType) and not is_library(call.__module__):
        return types.MethodType(callee(call), function)
    return function
