"""Run-time branches: record both arms, then merge what Python bound in each."""

from __future__ import annotations

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError, Location, user_location
from ..tracing.ir.program import Role
from ..tracing.ir.scalars import Index
from .contents import Content, choice
from .signatures import public
from .snapshot import Snapshot, Watch, by_key, describe
from .state import emitter, recorder, sizes, state
from .symbolic import (
    Element,
    FloatScalar,
    SizeFloat,
    SymbolicScalar,
    SymInt,
    chosen_int,
    index_of,
    is_integer,
    scalar_operand,
    unknown_truth,
)
from .tensor import Tensor, tensor_of

# Stands for a function's result before any `return` has run.
NO_RESULT = object()


@public
def cond(scalar: SymInt) -> Any:
    """Mark a run-time condition, as in `if pypto.cond(i < n):`. A plain `if` does the same."""
    index_of(scalar, "scalar")
    if recorder() is not None:
        state.body.conds[id(scalar)] = scalar
    return scalar


def unfinished(where: Location, what: str) -> KernelError:
    return KernelError(
        f"This {what} was left before its end, by `break`, `continue`, `return` or a caught "
        "exception. Its body is recorded once, for every case, so it must run through.",
        "Put the rest of the body under an `if` instead.",
        where,
    )


def conflicted(name: str, reason: str) -> Tensor:
    """A stand-in that is harmless until it is used."""
    tensor = Tensor()
    tensor._problem = KernelError(
        f"{name} {reason}, so it has no single meaning here.",
        "Give it the same type on every path, or declare a tensor first and fill it with `[:] =`.",
    )
    return tensor


def truth(test: Any) -> Index:
    """A Python condition as 0, 1 or a run-time condition."""
    if isinstance(test, SizeFloat | FloatScalar):
        test = test != 0
    if not isinstance(test, SymbolicScalar):
        return int(bool(test))
    # Where sizes decide, only one arm runs in Python, as it would with fixed sizes.
    return sizes().known(scalars.nonzero(test._index))


def merge(condition: Index, a: Any, b: Any, name: str, where: Location) -> Any:
    """The value that is `a` where the condition holds, and `b` elsewhere."""
    if a is b or b is NO_RESULT:
        return a
    if a is NO_RESULT:
        return b
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a._problem or b._problem:
            return a if a._problem else b
        if a._content and b._content and _agree(a._content, b._content):
            return tensor_of(choice(condition, a._content, b._content), a.format)
    elif isinstance(a, numbers.Real | str | Element) and type(a) is type(b) and repr(a) == repr(b):
        return a
    elif is_integer(a) and is_integer(b):
        # Programs set a flag to a valueless symbol to mean "this may have happened".
        flags = [x for x in (a, b) if isinstance(x, SymbolicScalar) and x._is_valueless]
        picked = scalars.select(condition, index_of(a, name), index_of(b, name))
        return flags[0] if flags else chosen_int(picked, a, b)
    elif all(isinstance(x, numbers.Real | SymbolicScalar | FloatScalar) for x in (a, b)):
        pair = (scalar_operand(x, np.dtype(np.float32)) for x in (a, b))
        return FloatScalar(emitter().compute(Role.MERGE, jnp.where, condition, *pair))
    elif type(a) is type(b) and isinstance(a, list | tuple) and len(a) == len(b):
        items = [merge(condition, x, y, name, where) for x, y in zip(a, b, strict=True)]
        return getattr(type(a), "_make", type(a))(items)
    elif type(a) is type(b) is dict and a.keys() == b.keys():
        return {key: merge(condition, a[key], b[key], name, where) for key in a}
    return conflicted(name, f"is {_describe(a)} or {_describe(b)} after the branch at {where}")


def origin_of(value: Any) -> tuple[Any, Index]:
    """What a value was before the branches that may have replaced it, and when it still is."""
    return state.body.merged.get(id(value), (value, value, 1))[1:]


def _agree(a: Content, b: Content) -> bool:
    return (len(a.frame), a.dtype) == (len(b.frame), b.dtype) and a.shape == b.shape


def _describe(value: Any) -> str:
    with sizes().peeking():
        return (
            repr(value) if isinstance(value, Tensor | str | None) else f"a {type(value).__name__}"
        )


class BranchScope:
    """An open run-time `if`. The caller runs one arm, calls `switch`, runs the other, `join`s."""

    repeats = False

    def __init__(
        self, condition: Index, snapshot: Snapshot | None = None, is_one_armed: bool = False
    ) -> None:
        active = recorder()
        if active is None:
            raise unknown_truth()
        self.condition, self.where = condition, user_location()
        self.retyped: dict[Tensor, Content] = {}
        self._snapshot, self._is_one_armed = snapshot or Snapshot(), is_one_armed
        self._ambient = state.ambient
        self._arms = active.branch(condition)
        self._arms[0].__enter__()
        state.body.scopes.append(self)

    def _leave(self, arm: Any) -> None:
        if state.body.scopes[-1] is not self:
            raise unfinished(state.body.scopes[-1].where, "loop or run-time branch")
        arm.__exit__(None, None, None)

    def switch(self) -> None:
        self._leave(self._arms[0])
        self._then_items = {watch: watch.read() for watch in self._editable_changes()}
        for watch in self._then_items:
            watch.restore(watch.before)
        self._then_contents = {tensor: tensor._content for tensor in self.retyped}
        for tensor, old in self.retyped.items():
            tensor._content = old
        self._ambient, state.ambient = state.ambient, self._ambient
        self._else_ambient = state.ambient
        self._arms[1].__enter__()

    def join(self) -> None:
        self._leave(self._arms[1])
        state.body.scopes.pop()
        if state.ambient == self._else_ambient:
            state.ambient = self._ambient
        for tensor, old in self.retyped.items():
            pair = self._then_contents.get(tensor, old), tensor._content
            a, b = (tensor_of(content) if content else tensor for content in pair)
            merged = self.merge(a, b, "A tensor")
            tensor._content, tensor._problem = merged._content, merged._problem
        for watch in dict.fromkeys([*self._then_items, *self._editable_changes()]):
            then = self._then_items.get(watch, watch.before)
            watch.restore(self._merge_items(watch, then, watch.read()))

    def _editable_changes(self) -> list[Watch]:
        """What the arm changed and can be merged. The rest must not reach a result."""
        changed = [watch for watch in self._snapshot.changed() if not watch.is_random]
        for watch in (watch for watch in changed if watch.write is None):
            self._suspect(watch)
            watch.before = watch.read()
        return [watch for watch in changed if watch.write is not None]

    def _suspect(self, watch: Watch) -> None:
        error = KernelError(
            f"This run-time branch changes {describe(watch)} while it is recorded, so the change "
            "holds whichever arm runs.",
            "Keep the value in a local variable, or in a tensor.",
            self.where,
        )
        state.body.suspects.append((self._snapshot.names_of(watch), error))

    def merge(self, a: Any, b: Any, name: str, old: Any = NO_RESULT) -> Any:
        """`old` is what was there before the branch, if an arm may have left that."""
        merged, origin = merge(self.condition, a, b, name, self.where), origin_of(old)[0]
        then, otherwise = (is_old if x is origin else 0 for x, is_old in map(origin_of, (a, b)))
        if old is not NO_RESULT and merged is not a and (then, otherwise) != (0, 0):
            is_old = emitter().shallow(scalars.select(self.condition, then, otherwise))
            state.body.merged[id(merged)] = merged, origin, is_old
        return merged

    def _merge_items(self, watch: Watch, a: Any, b: Any) -> Any:
        before = watch.before
        old = by_key(before) if self._is_one_armed else {}
        if isinstance(a, dict):
            return {
                key: self.merge(a[key], b[key], f"`{key}`", old.get(key, NO_RESULT))
                if key in a and key in b
                else conflicted(f"`{key}`", f"is set in one arm only of the branch at {self.where}")
                for key in a | b
            }
        added = a[len(before) :] + b[len(before) :]
        if len(a) == len(b) and not any(isinstance(item, str) for item in added):
            pairs = enumerate(zip(a, b, strict=True))
            return [self.merge(*xs, "An item of a list", old.get(k, NO_RESULT)) for k, xs in pairs]
        self._suspect(watch)
        return before + added  # A log of what was recorded.
