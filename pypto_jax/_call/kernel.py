"""The route of every call: bind, look up or record, run, deliver."""

from __future__ import annotations

import abc
import copy
import functools
import importlib
import pickle
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Self

from ..tracing.ir.errors import KernelError, hide_our_frames
from ..tracing.record.forks import require_working_jax
from . import running
from .cache import MAX_CACHED_SIGNATURES, Recordings
from .discarded import is_result_discarded
from .guards import NO_GUARDS, Guards
from .import_paths import found_at, import_path_of, running_module
from .shortcuts import Shortcuts, shortcut_for, shortcut_key
from .signatures import Arguments, Call, Settings, Signature
from .sources import Immutable, Source, note_donation, source_of
from .torch_compat import is_in_torch_compile
from .transforms import is_transformed

# Takes over kernel calls while torch captures a graph.
interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)


class Dispatcher(abc.ABC):
    """The part of a kernel that is called. It records once for each signature of arguments."""

    # Whether the arguments as given decide the recording; a default value may be changed in place.
    _takes_shortcuts = True
    # Whether recording runs none of the user's code, so that it may be repeated for fixed sizes.
    _records_again = False

    def __init__(self, name: str, donate: bool = True) -> None:
        self.name = name
        self._settings = Settings(donate)
        self._made_in = running_module()
        self._forget()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # As for a function, so that an object holding a kernel can be copied.

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is pickled, or else by what it was made from."""
        path = import_path_of(self)
        # What a script names under `if __name__ == "__main__"` has no name in its workers.
        if path and not (path.startswith("__main__:") and self._can_be_remade()):
            return _imported, (path,)
        return self._remade()

    def _can_be_remade(self) -> bool:
        return True

    @abc.abstractmethod
    def _remade(self) -> tuple[Any, ...]: ...

    def __getstate__(self) -> dict[str, Any]:
        return {k: x for k, x in vars(self).items() if k not in ("_shortcuts", "_recordings")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def _copy_with(self, settings: Settings) -> Self:
        other = copy.copy(self)
        other._settings, other._made_in = settings, running_module()
        other._forget()
        return other

    def _forget(self) -> None:
        self._shortcuts = Shortcuts()
        self._recordings = Recordings(self.name, self._settings, self._shortcuts.clear)

    @abc.abstractmethod
    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call: ...

    @abc.abstractmethod
    def _call_in_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call as `torch.compile` reads it."""

    def _guards_for(self, arguments: list[Any]) -> Guards:
        """Those of a recording that is given these objects, as far as they are known before it."""
        return NO_GUARDS

    def _context(self) -> Hashable:
        """Whatever a call depends on beside its arguments."""
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The warm call is made here, because JAX's dispatch costs more for each frame above it.
        if is_in_torch_compile():
            return self._call_in_graph(args, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        key = None if interceptor.get() else shortcut_key(values, self._context(), kwargs)
        shortcut = self._shortcuts.get(key)
        try:
            if shortcut and (result := shortcut(values)) is not NotImplemented:
                return result
            return self._call(args, kwargs, key if self._takes_shortcuts else None)
        except Exception as error:
            hide_our_frames(error)
            raise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable = None) -> Any:
        """The long way. With a `key`, it leaves a shortcut for the next call."""
        signature, sources = self._prepare(self._bind(args, kwargs))
        signature = signature.taken(sources)
        result = self._run(signature, sources)
        values, donate = (*args, *kwargs.values()), self._settings.donate
        if key is not None and (shortcut := shortcut_for(signature, sources, values, donate)):
            if len(self._shortcuts) >= MAX_CACHED_SIGNATURES:
                self._shortcuts.clear()
            self._shortcuts[key] = shortcut
        return result

    def _run(self, signature: Signature, sources: list[Source]) -> Any:
        signature.make_writable(sources)
        written = [sources[k] for k in signature.updated]
        immutable = [source.name for source in written if type(source) is Immutable]
        if immutable and is_transformed() and is_result_discarded():
            raise KernelError(
                f"The result of {self.name} is not used, so what it writes to `{immutable[0]}` is "
                "lost: a JAX array cannot change in place.",
                f"Use what it returns, as in `{immutable[0]} = {self.name}(...)`.",
            )
        result = running.run(
            signature.function,
            signature.supplied(sources),
            functools.partial(signature.deliver, sources),
            running.Use.DONATE if self._settings.donate else running.Use.WRITE,
        )
        note_donation([source.array for source in written], self.name)
        return result

    def _prepare(
        self, call: Call, abstract: bool = False, to_read: bool = False
    ) -> tuple[Signature, list[Source]]:
        """With `abstract`, a ShapeDtypeStruct stands for an array, not for zeros.

        `to_read` says that the Program will be analysed, and not just run.
        """
        require_working_jax()
        sources = [source_of(argument.name, argument.value) for argument in call.arguments]
        # Only native code takes free sizes. Other forms gain from a recording with numbers.
        fixes_sizes = self._records_again and (
            to_read or self._settings.cpu == "xla" or not running.is_plain_on_cpu(sources)
        )
        signature = self._recordings.find(Arguments(call, sources, abstract), fixes_sizes)
        return signature, [*sources, *signature.captured]


def _imported(path: str) -> Any:
    importlib.import_module(path.partition(":")[0])
    if (kernel := found_at(path)) is None:
        raise pickle.UnpicklingError(f"There is no kernel {path} any more.")
    return kernel
