"""Find all of Python's state that a kernel's body can read, and make a guard for each part of it.

The walk starts at the function. It follows the globals that its bytecode names, closures, the items
of containers, and those attributes that some function on the way names:

    def body(x): return x * cfg.scale    guards globals["cfg"] and cfg.scale, and not cfg.history

A function that it meets may name more attributes, so it is repeated until it meets no new one.
"""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import os
import sys
import types
from array import ArrayType
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from .._call.guards import Guard, Guards
from .._call.sources import is_traced
from .._call.torch_compat import is_torch, namespaces_of
from .._call.torch_memory import host_view
from ..tracing.ir.errors import KernelError
from ..tracing.ir.libraries import is_installed, is_library
from .bytecode import Names, names_of
from .snapshot import ATOMS, HOLDERS, slots_of

_ABSENT = object()
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# Attributes through which a library's wrapper reaches the user's function or data.
_WRAPPED = ("__wrapped__", "func", "fget", "__func__", "__self__", "_kernel", "_instance")
# Python calls no other special method for the sake of a value that a kernel could use.
_SPECIAL = {
    *(name for kind in (int, list, dict) for name in dir(kind) if name.startswith("__")),
    *("__call__", "__get__", "__getattr__", "__matmul__", "__rmatmul__", "__next__", "__missing__"),
    *("__enter__", "__exit__", *_CONSTRUCTORS),
} - {"__repr__", "__setattr__", "__delattr__", "__init_subclass__", "__dir__", "__getstate__"}
# Past so many of one package, the walk has strayed into a framework. The rest count as installed.
_MAX_FUNCTIONS = 200
_CONTAINERS = (list, set, dict, collections.deque, bytearray, ArrayType)


class _Exposure(enum.IntEnum):
    """How much of an array the body may depend on."""

    LAYOUT = 0
    WRAPPED = 1  # Python hands it to `from_numpy` or the like, and reads no element.
    READ = 2


class Reachable:
    """`roots` are the body, and what else it gets, each under the name that the body has for it.

    `classes` are those of its arguments. `ran` has the code and the globals of the functions that
    the body is known to have called.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        classes: Collection[type] = (),
        ran: Iterable[tuple[types.CodeType, dict[str, Any]]] = (),
    ) -> None:
        self._names, self._codes = Names(), set[int]()
        self._counts = collections.Counter[str]()
        roots, ran, known = list(roots), list(ran), -1
        while known < (known := len(self._codes)):
            self._guards: dict[Hashable, Guard] = {}
            self.arrays: dict[int, tuple[Any, _Exposure]] = {}
            self._seen: set[Hashable] = set()
            self._pending = collections.deque((value, name, not name) for name, value in roots)
            for kind in classes:
                self._class(kind, is_called=False)
            for code, namespace in ran:
                self._code(code, namespace)
            while self._pending:
                self._visit(*self._pending.popleft())

    def guards(self, operands: list[np.ndarray] | None = None) -> Guards:
        """`operands` is the memory that a run reads anew, so that its contents need no guard.

        Before the body has run, all that it only wraps is taken for that.
        """
        guards = list(self._guards.values())
        for array, use in self.arrays.values():
            reader = functools.partial(_layout, array)
            if use is _Exposure.READ or (
                use is _Exposure.WRAPPED and _is_constant(array, operands)
            ):
                reader = functools.partial(_layout_and_contents, array)
            guards.append(Guard(array, None, reader, reader()))
        return Guards(guards, bool(self.arrays))

    def shares_memory_with(self, memory: np.ndarray) -> bool:
        return any(_is_among(array, [memory]) for array, _ in self.arrays.values())

    def _guard(self, owner: Any, key: Hashable, read: Callable[[], Any]) -> Any:
        if (place := (id(owner), key)) not in self._guards:
            self._guards[place] = Guard(owner, key, read, read())
        return self._guards[place].value

    def _items(
        self, owner: Any, space: Mapping[str, Any], keys: Iterable[str], whole: bool
    ) -> None:
        for key in keys:
            value = self._guard(owner, key, functools.partial(space.get, key, _ABSENT))
            self._pending.append((value, key, whole))

    def _attribute(self, owner: Any, key: str, name: str, whole: bool = False) -> None:
        value = self._guard(owner, key, functools.partial(getattr, owner, key, _ABSENT))
        self._pending.append((value, name, whole))

    def _visit(self, value: Any, name: str, whole: bool) -> None:
        """With `whole`, code that we do not read may look at all of it."""
        kind, names = type(value), self._names
        is_read = whole or names.is_reflective or name in names.looked_into
        is_used = is_read or name in names.used
        mark = id(value), is_read, is_used, whole, name in names.handed_on
        if kind in ATOMS or mark in self._seen:
            return
        self._seen.add(mark)
        if isinstance(value, np.ndarray | jax.Ref) or is_torch(value):
            known = self.arrays.get(id(value), (value, _Exposure.LAYOUT))[1]
            self.arrays[id(value)] = value, max(known, _Exposure(is_used + is_read))
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value, is_called=True)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                keys = self._names.attributes & vars(value).keys()
                if not is_installed(vars(value).get("__file__")):
                    keys = {*self._named(vars(value), False)}
                self._items(value, vars(value), keys, False)
        elif not isinstance(value, jax.Array):
            if is_used and isinstance(
                value, (*_CONTAINERS, tuple, frozenset, types.MappingProxyType)
            ):
                self._container(value, name, whole)
            if kind not in (*_CONTAINERS, tuple):
                self._object(value, name, whole)

    def _container(self, value: Any, name: str, whole: bool) -> None:
        read = functools.partial(_entries if isinstance(value, Mapping) else tuple, value)
        items = value if type(value) is tuple else self._guard(value, None, read)
        self._pending += ((item, name, whole) for item in items if type(item) not in ATOMS)

    def _named(self, space: Mapping[str, Any], whole: bool) -> list[str]:
        keys = [key for key in self._names.attributes if key in space or key in self._names.probed]
        if whole or self._names.is_reflective:
            keys += (key for key in space if not str(key).startswith(("__", "_abc_")))
        return keys

    def _function(self, function: types.FunctionType) -> None:
        self._pending.append((vars(function).get("__wrapped__"), "", False))
        is_new = id(function.__code__) not in self._codes
        is_far = is_new and self._counts[_package_of(function.__globals__)] >= _MAX_FUNCTIONS
        if _is_ours(function.__globals__) or is_far or is_installed(function.__code__.co_filename):
            cells = (_contents(cell) for cell in function.__closure__ or ())
            self._pending += ((x, "", False) for x in cells if isinstance(x, types.FunctionType))
            if _is_ours(function.__globals__) or not self._is_kernel_code(function):
                return
        code = function.__code__
        self._attribute(function, "__code__", "")
        for key in ("__defaults__", "__kwdefaults__"):
            self._attribute(function, key, "", whole=getattr(function, key) is not None)
        self._items(function, vars(function), self._named(vars(function), False), False)
        self._code(code, function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if _contents(cell) is not _ABSENT and self._is_loaded(name):
                self._attribute(cell, "cell_contents", name)

    def _is_kernel_code(self, function: types.FunctionType) -> bool:
        """An installed package may be large, so only its modules that use PyPTO are followed."""
        modules = (x for x in function.__globals__.values() if isinstance(x, types.ModuleType))
        return any(module.__name__ in ("pypto", "pypto_jax") for module in modules)

    def _is_loaded(self, name: str) -> bool:
        return name not in self._names.counted or name in self._names.used

    def _code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if _is_ours(namespace):
            return
        own = names_of(code)
        if id(code) not in self._codes:
            self._codes.add(id(code))
            self._counts[_package_of(namespace)] += 1
            self._names.add(own)
        named = self._named(namespace, True) if "globals" in own.globals else ()
        self._items(namespace, namespace, filter(self._is_loaded, (*own.globals, *named)), False)
        for module in (m for m in own.modules if not is_library(m)):
            self._items(sys.modules, sys.modules, (module, module.partition(".")[0]), False)
        if not {"environ", "getenv"}.isdisjoint(own.globals | own.attributes):
            for key in filter(str.isidentifier, own.strings):
                self._guard(os.environ, key, functools.partial(os.environ.get, key))

    def _class(self, kind: type, is_called: bool) -> None:
        for base in (b for b in kind.__mro__ if not is_library(b.__module__)):
            space, keys = vars(base), self._named(vars(base), False)
            if not _is_installed_class(base):
                special = (key for key, x in space.items() if key in _SPECIAL and _is_written(x))
                keys += (key for key in special if is_called or key not in _CONSTRUCTORS)
                # An attribute that a class gains would hide that of its base.
                keys += (k for k in self._names.attributes if k not in space and hasattr(base, k))
            self._items(base, space, keys, False)

    def _object(self, value: Any, name: str, whole: bool) -> None:
        kind, names = type(value), self._names
        if callable(value) or isinstance(value, property | classmethod | functools.cached_property):
            held = (getattr(value, key, None) for key in _WRAPPED if _has(value, key))
            self._pending += ((x, "self", isinstance(value, types.BuiltinMethodType)) for x in held)
        if isinstance(value, functools.partial):
            self._pending += (value.args, "", True), (value.keywords, "", True)
        if not is_library(kind.__module__):
            self._guard(value, "__class__", functools.partial(type, value))
            self._class(kind, is_called=False)
        elif kind.__module__.partition(".")[0] not in (*HOLDERS, "torch"):
            return
        is_foreign = is_library(kind.__module__) or _is_installed_class(kind)
        is_handed_on = name in names.handed_on and name not in ("self", "cls")
        if is_handed_on and not is_foreign and hasattr(kind, "forward"):
            self._pending.append((kind.forward, "", False))  # What calling a torch module runs.
        # A library's code reads attributes that we see no name for.
        whole |= is_foreign and is_handed_on
        shows_all = whole or (is_handed_on and hasattr(kind, "__dataclass_fields__"))
        shows_all |= _is_installed_class(kind) and _computes_attributes(kind, names.attributes)
        spaces = namespaces_of(value)
        for k, space in enumerate(spaces):
            owner = space if k else value
            self._items(owner, space, self._named(space, shows_all), whole)
            if is_foreign and hasattr(kind, "__getitem__") and bool(k) == (len(spaces) > 1):
                self._container(space, name, whole)  # Its items go by its own name.
            elif shows_all or names.is_reflective:
                self._guard(space, None, functools.partial(tuple, space))
        if spaces:  # An attribute that the instance gains would hide that of its class.
            shadowed = (k for k in names.attributes if k not in spaces[0] and hasattr(kind, k))
            self._items(value, spaces[0], shadowed, False)
            self._guard(value, "__dict__", functools.partial(getattr, value, "__dict__"))
        slots = dict.fromkeys(slots_of(kind))
        for key in filter(slots.__contains__, self._named(slots, shows_all)):
            self._attribute(value, key, key, whole)


def _computes_attributes(kind: type, names: Iterable[str]) -> bool:
    """Whether code of the class stands behind one of these attributes."""
    own = [vars(base) for base in kind.__mro__ if not is_library(base.__module__)]
    keys = (*names, "__getattr__", "__getattribute__")
    return any(hasattr(space.get(key), "__get__") for space in own for key in keys)


def _has(value: Any, key: str) -> bool:
    """Without running a `__getattr__`."""
    return inspect.getattr_static(value, key, None) is not None


def _is_ours(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a library, or of our own example kernels."""
    module = namespace.get("__name__") or ""
    return is_library(module) or module.startswith("pypto_jax.")


def _package_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _is_installed_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return not is_library(kind.__module__) and is_installed(getattr(module, "__file__", None))


def _is_written(method: Any) -> bool:
    """Whether a person wrote it. What a dataclass is given names all its fields."""
    code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
    return code is not None and "__create_fn__" not in code.co_qualname


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _entries(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return (*mapping, *mapping.values())


def _memory_of(array: Any) -> np.ndarray | None:
    try:
        return None if isinstance(array, jax.Ref) else host_view("array", array)
    except KernelError:  # It is on another device, say.
        return None


def _is_among(array: Any, operands: list[np.ndarray]) -> bool:
    memory = _memory_of(array)
    return memory is not None and any(np.may_share_memory(memory, x) for x in operands)


def _is_constant(array: Any, operands: list[np.ndarray] | None) -> bool:
    return operands is not None and not _is_among(array, operands)


def _layout(array: Any) -> tuple[Any, ...]:
    if is_torch(array) and array.is_cpu and not array.is_sparse:
        return array.dtype, *array.shape, array.stride(), array.data_ptr()
    return array.dtype, *array.shape, getattr(array, "strides", None)


def _layout_and_contents(array: Any) -> tuple[Any, ...]:
    if isinstance(array, jax.Ref):
        data = array[...]
        return *_layout(array), data if is_traced(data) else np.asarray(data).tobytes()
    if (memory := _memory_of(array)) is None:
        return *_layout(array), None if array.is_meta else tuple(
            array.cpu().to_dense().flatten().tolist()
        )
    return *_layout(array), memory.tobytes()
