"""Guards, as in `torch.compile`: what a recording read of Python's state, to test before each use.

    SCALE = 2.0; kernel(x)    records, and notes  globals["SCALE"] is 2.0
    SCALE = 3.0; kernel(x)    fails that guard, and records again

What a body changes itself, such as a count of its recordings, is no reason to record it again.
"""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

_BY_VALUE = (int, float, complex, str, bytes)


@dataclass(slots=True)
class Guard:
    """`read` gives the attribute or item `key` of `owner` or, with no key, a copy of all of it."""

    owner: Any
    key: Hashable
    read: Callable[[], Any]
    value: Any

    @property
    def place(self) -> Hashable:
        return id(self.owner), self.key

    def holds(self) -> bool:
        try:
            return _is_same(self.read(), self.value)
        except (ValueError, RuntimeError):  # A closure's cell was emptied, or a tensor freed.
            return False


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_is_same, a, b)))
    # Only the text tells 0.0 from -0.0.
    return type(a) in _BY_VALUE and a == b and (bool(a) or repr(a) == repr(b))


class Guards:
    """`holds_arrays` says that keeping these for later would keep a user's arrays alive."""

    def __init__(self, guards: list[Guard], holds_arrays: bool = False) -> None:
        self.all, self.holds_arrays = guards, holds_arrays
        self._own: list[Guard] = []  # Those of what the body changes.
        self._copies = [guard for guard in guards if guard.key is None]
        self._index()

    def _index(self) -> None:
        single = [guard for guard in self.all if guard.key is not None]
        self._reads, self._values = [g.read for g in single], [g.value for g in single]

    def hold(self) -> bool:
        try:
            are_identical = all(map(operator.is_, map(operator.call, self._reads), self._values))
        except ValueError:
            return False
        return all(map(Guard.holds, self._copies if are_identical else self.all))

    def excuse_changes_since(self, before: Guards) -> None:
        """What differs from `before` is the body's own doing, and may be so again."""
        changed = {guard.place for guard in before.all if not guard.holds()}
        self._own = [guard for guard in self.all if guard.place in changed]
        if self._own:
            _with_own_changes.add(self)


NO_GUARDS = Guards([])
_with_own_changes: weakref.WeakSet[Guards] = weakref.WeakSet()


@contextlib.contextmanager
def while_a_body_runs() -> Iterator[None]:
    """Earlier recordings stay valid if this one only changes what they changed too."""
    holding = [(each, [g for g in each._own if g.holds()]) for each in list(_with_own_changes)]
    try:
        yield
    finally:
        for guards, own in holding:
            for guard in own:
                with contextlib.suppress(ValueError):
                    guard.value = guard.read()
            guards._index()
