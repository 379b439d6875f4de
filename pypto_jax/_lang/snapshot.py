"""What Python objects held before a run-time branch or loop, and what its body did to them.

The body runs once, whatever happens at run time. So each object that it can reach is watched: a
change is either made to depend on the run-time condition, or reported.
"""

from __future__ import annotations

import collections
import functools
import gc
import numbers
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..tracing.ir.libraries import is_installed, is_library
from .bytecode import codes_in

MAX_WATCHED_OBJECTS = 100_000
MAX_WATCHED_ARRAY_BYTES = 2**20

Items = dict[Any, Any] | list[Any]

ATOMS = frozenset({int, float, bool, str, bytes, type(None), range, object})
# The parts of the standard library whose objects hold a program's data, not their own.
HOLDERS = ("builtins", "collections", "types", "argparse", "itertools", "array", "queue", "_queue")
# Names on the way to a draw from a module's own generator.
_DRAWS = ("random", "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal")
_NEVER_DATA = (types.FrameType, types.CodeType, types.TracebackType, BaseException)


@dataclass(eq=False)
class Watch:
    """The items or the attributes of one object. With no `write`, a change can only be reported."""

    owner: object
    read: Callable[[], Items]
    write: Callable[[Any], None] | None = None
    is_opaque: bool = False  # Its items only show whether it changed.
    is_variable: bool = False  # Reads of it cannot be seen.
    is_random: bool = False
    before: Items = field(init=False)
    # The keys whose old value, or absence, the body has seen.
    was_read: set[Hashable] = field(default_factory=set)
    was_scanned: bool = False

    def __post_init__(self) -> None:
        self.before = self.read()

    def has_changed(self) -> bool:
        now = self.read()
        return now != self.before if self.is_opaque else not is_identical(now, self.before)

    def restore(self, items: Items) -> None:
        if self.write is not None and not is_identical(self.read(), items):
            self.write(items)

    def note_read(self, key: object) -> None:
        """A key that is no int or string stands for any key."""
        before = self.before
        if type(key) is int and isinstance(before, list):
            key %= len(before) or 1
        keys = (key,) if isinstance(key, int | str) else () if self.was_scanned else by_key(before)
        self.was_scanned |= not isinstance(key, int | str)
        if unread := [k for k in keys if k not in self.was_read]:
            old, now = by_key(before), by_key(self.read())
            self.was_read.update(k for k in unread if now.get(k) is old.get(k))


def by_key(items: Items) -> dict[Any, Any]:
    return items if isinstance(items, dict) else dict(enumerate(items))


def is_identical(a: Items, b: Items) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(a[key] is b[key] for key in a)
    return len(a) == len(b) and all(map(operator.is_, a, b))


def is_log(before: Items, after: Items) -> bool:
    """Whether a list only gained strings, which tell of what was recorded."""
    if not (isinstance(before, list) and isinstance(after, list)):
        return False
    kept, added = after[: len(before)], after[len(before) :]
    return is_identical(before, kept) and all(isinstance(item, str) for item in added)


def is_same_constant(a: object, b: object) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(is_same_constant, a, b))
    return a is b or (
        isinstance(a, numbers.Real | str) and type(a) is type(b) and repr(a) == repr(b)
    )


class Snapshot:
    """`handled` names the variables that the caller merges itself."""

    def __init__(self, roots: Mapping[str, object] = {}, handled: Collection[str] = ()) -> None:
        self.watches: list[Watch] = []
        self.items: dict[int, Watch] = {}
        self.attributes: dict[int, Watch] = {}
        self._roots, self._handled, self._seen = roots, handled, set[int]()
        self._pending = collections.deque(roots.values())
        # What modules and classes hold outlives the kernel, so it never gets a run-time value.
        self._lasting: collections.deque[object] = collections.deque()
        self._is_lasting = False
        self._walk()
        self._pending, self._is_lasting = self._lasting, True
        self._walk()

    @classmethod
    def of(cls, frame: types.FrameType, handled: Collection[str]) -> Snapshot:
        """From a function's variables, and the globals that it names."""
        names = _names_in(frame.f_code)
        return cls(
            {name: frame.f_globals.get(name) for name in names} | dict(frame.f_locals), handled
        )

    def names_of(self, watch: Watch, keys: Iterable[Any] | None = None) -> set[str]:
        """The variables and attributes through which code can read these items, or what changed."""
        if watch.is_variable or self.attributes.get(id(watch.owner)) is watch:
            return set(changed_keys(watch) if keys is None else keys)
        names, owners = set(_DRAWS if watch.is_random else ()), [watch.owner]
        places = [(None, self._roots), *((w, by_key(w.before)) for w in self.watches)]
        for owner in owners:  # It grows, up to the containers that have a name.
            for holder, items in places:
                found = [key for key, x in items.items() if x is owner or _receiver(x) is owner]
                if holder is None or self.items.get(id(holder.owner)) is not holder:
                    names.update(key for key in found if isinstance(key, str))
                elif found and not any(holder.owner is known for known in owners):
                    owners.append(holder.owner)
        return names

    def changed(self) -> list[Watch]:
        return [watch for watch in self.watches if watch.has_changed()]

    def _walk(self) -> None:
        while self._pending and len(self._seen) < MAX_WATCHED_OBJECTS:
            value = self._pending.popleft()
            if type(value) not in ATOMS and id(value) not in self._seen:
                self._seen.add(id(value))
                self._visit(value)

    def _watch(self, watch: Watch, is_lasting: bool = False) -> Watch:
        if is_lasting or self._is_lasting:
            watch.write = None
        self.watches.append(watch)
        (self._lasting if is_lasting else self._pending).extend(by_key(watch.before).values())
        return watch

    def _visit(self, value: Any) -> None:
        kind = type(value)
        module = kind.__module__ or ""
        if (state := _random_state(value)) is not None:
            self.watches.append(Watch(value, lambda: [state()], is_opaque=True, is_random=True))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type | types.ModuleType):
            self._visit_namespace(value)
        elif isinstance(value, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= MAX_WATCHED_ARRAY_BYTES:
                self.watches.append(Watch(value, lambda: [value.tobytes()], is_opaque=True))
        elif is_library(module) and module not in HOLDERS:
            if callable(value):  # A kernel, or a decorated function.
                self._pending.append(getattr(value, "__dict__", {}).get("__wrapped__"))
        elif not isinstance(value, _NEVER_DATA):
            self._visit_object(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        namespace, code = function.__globals__, function.__code__
        self._pending.append(vars(function).get("__wrapped__"))
        if is_library(namespace.get("__name__")):
            return
        self._pending += function.__defaults__, function.__kwdefaults__, vars(function)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) in self._seen or name.startswith("_pypto_"):
                continue
            self._seen.add(id(cell))
            read = functools.partial(_cell_items, name, cell)
            if name in self._handled:
                self._pending.extend(read().values())
            else:
                self._watch(
                    Watch(cell, read, functools.partial(_fill_cell, cell), is_variable=True)
                )
        if not is_installed(namespace.get("__file__")):
            names = [name for name in _names_in(code) if name not in self._handled]
            watch = Watch(function, lambda: {n: namespace[n] for n in names if n in namespace})
            self._watch(watch, is_lasting=True).is_variable = True

    def _visit_namespace(self, space: type | types.ModuleType) -> None:
        name = space.__module__ if isinstance(space, type) else space.__name__
        if is_library(name) or is_installed(getattr(sys.modules.get(name), "__file__", None)):
            return

        def read() -> Items:
            return {
                key: item
                for key, item in vars(space).items()
                if callable(item) or not key.startswith(("__", "_abc_"))
            }

        self.attributes[id(space)] = self._watch(Watch(space, read), is_lasting=True)
        if isinstance(space, type):
            self._lasting += space.__bases__

    def _visit_object(self, value: Any) -> None:
        self._lasting.append(type(value))
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._pending += value.__self__, getattr(value, "__func__", None)
            return
        if hasattr(value, "__dict__") or slots_of(type(value)):
            self.attributes[id(value)] = self._watch(
                Watch(
                    value, lambda: attributes_of(value), functools.partial(_set_attributes, value)
                )
            )
            self._seen.add(id(getattr(value, "__dict__", None)))
        if isinstance(value, dict | list | collections.deque):
            watch = Watch(value, lambda: _items_of(value), functools.partial(_refill, value))
            self.items[id(value)] = self._watch(watch)
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif id(value) not in self.attributes or isinstance(value, set | bytearray):
            if not _is_running_loop(value):
                self.watches.append(Watch(value, lambda: _fingerprint(value), is_opaque=True))
            if not isinstance(value, types.GeneratorType):
                self._pending += gc.get_referents(value)


def _receiver(value: Any) -> object:
    return value.__self__ if isinstance(value, types.MethodType | types.BuiltinMethodType) else None


def _random_state(value: Any) -> Callable[[], Any] | None:
    """What reads the state of a generator of random numbers, or that of a module's own."""
    if (
        value is random
        or isinstance(value, random.Random)
        and type(value) is not random.SystemRandom
    ):
        return value.getstate
    if value is np or value is np.random or isinstance(value, np.random.RandomState):
        return lambda: pickle.dumps((np.random if value is np else value).get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return lambda: pickle.dumps(value.bit_generator.state)
    if (torch := sys.modules.get("torch")) and (
        value is torch or type(value).__name__ == "Generator" and hasattr(value, "initial_seed")
    ):
        return lambda: (
            (torch.get_rng_state() if value is torch else value.get_state()).numpy().tobytes()
        )
    return None


def _is_running_loop(value: object) -> bool:
    """A pypto.loop's own generator, which of course moves on."""
    frame = getattr(value, "gi_frame", None)
    return frame is not None and is_library(frame.f_globals.get("__name__"))


def _fingerprint(value: Any) -> list[object]:
    """What differs once an object of any type has changed: what it refers to, and its bytes."""
    if isinstance(value, types.GeneratorType):
        frame = value.gi_frame
        held = gc.get_referents(value) if frame is not None and not value.gi_running else ()
        return [frame and frame.f_lasti, *(_mark(x) for x in held)]
    marks: list[object] = [*map(_mark, gc.get_referents(value))]
    if isinstance(value, Iterator):
        marks += operator.length_hint(value), repr(value)
    try:
        return [*marks, bytes(memoryview(value))]
    except TypeError:
        return marks


def _mark(value: object) -> object:
    if isinstance(value, Iterator) and not isinstance(value, types.GeneratorType):
        return id(value), operator.length_hint(value)
    return repr(value) if type(value) in (int, float) else id(value)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for each in codes_in(code) for name in each.co_names))


def slots_of(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, item in vars(base).items()
        if isinstance(item, types.MemberDescriptorType) and not name.startswith("__")
    ]


def attributes_of(value: object) -> dict[str, Any]:
    filled = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
    return filled | getattr(value, "__dict__", {})


def _set_attributes(value: object, attributes: dict[str, Any]) -> None:
    slots = slots_of(type(value))
    for name in slots:
        if name in attributes:
            object.__setattr__(value, name, attributes[name])  # Frozen dataclasses too.
        elif hasattr(value, name):
            object.__delattr__(value, name)
    if hasattr(value, "__dict__"):
        _refill(vars(value), {k: item for k, item in attributes.items() if k not in slots})


def _items_of(container: Iterable[Any]) -> Items:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, items: Items) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(items)


def _cell_items(name: str, cell: types.CellType) -> dict[str, Any]:
    try:
        return {name: cell.cell_contents}
    except ValueError:
        return {}


def _fill_cell(cell: types.CellType, items: dict[str, Any]) -> None:
    if items:
        (cell.cell_contents,) = items.values()
    else:
        del cell.cell_contents


def changed_keys(watch: Watch) -> list[Any]:
    old, new = by_key(watch.before), by_key(watch.read())
    return [key for key in old | new if key not in old or new.get(key) is not old[key]]


def describe(watch: Watch) -> str:
    """What changed, in the program's words."""
    keys = changed_keys(watch) if isinstance(watch.before, dict) else ()
    return f"`{keys[0]}`" if keys else f"a {type(watch.owner).__name__}"
