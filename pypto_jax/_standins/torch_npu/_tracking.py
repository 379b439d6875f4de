"""Pass a place on from operands to results, from the time that a program first uses an NPU.

A torch function mode sees every call from Python. torch keeps such modes for each thread, and sets
them aside while it handles a call, so the mode is put back wherever the program's own code resumes:
in new threads, in a backward pass, and inside its operators.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._device import DeviceContext

from ..._call.in_torch.entries import TorchKernel
from ..._kernel import Kernel
from ..._lang.kernel import PyptoKernel
from ._placement import Place, follow, mark, place_named, place_of, tensors_in

_LIKE_FIRST = {torch._C.TensorBase.grad.__get__, torch.Tensor.__deepcopy__}
_RESULTS = (torch.Tensor, tuple, list)


class _Tracker(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, _RESULTS):
            return result
        if kwargs and kwargs.get("device") is not None:
            if (place := place_named(kwargs["device"])) is not None:
                follow(result, args, place)
        elif function in _LIKE_FIRST:
            mark(result, place_of(args[0]))
        elif function is torch.autograd.grad:
            for gradient, primal in zip(result, args[1], strict=True):
                if gradient is not None and isinstance(primal, torch.Tensor):
                    mark(gradient, place_of(primal))
        elif type(result) is not torch.Size:
            follow(result, (*args, *kwargs.values()) if kwargs else args)
        return result


TRACKER = _Tracker()


class _Thread(threading.local):
    is_tracked = False
    # In a backward pass or a compiled graph: the place of what it makes, and its inputs.
    unseen: tuple[Place, Any] = None, ()


_thread = _Thread()


def is_on() -> bool:
    return bool(_extend.cache_info().currsize)


def start() -> None:
    """In this thread, and in all that start from now on."""
    _extend()
    if not _thread.is_tracked:
        _thread.is_tracked = True
        _set_modes([TRACKER, *_get_current_function_mode_stack()])


def _set_modes(modes: list[TorchFunctionMode]) -> None:
    """torch insists that a default device is the lowest."""
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in sorted(modes, key=lambda mode: not isinstance(mode, DeviceContext)):
        _push_mode(mode)


@contextlib.contextmanager
def _resumed() -> Iterator[None]:
    is_due = is_on() and TRACKER not in _get_current_function_mode_stack()
    with TRACKER if is_due else contextlib.nullcontext():
        yield


def paused(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _get_current_function_mode_stack()[-1:] != [TRACKER]:
        return function(*args, **kwargs)
    _pop_mode()
    try:
        return function(*args, **kwargs)
    finally:
        _push_mode(TRACKER)


@contextlib.contextmanager
def making_on(place: Place, inputs: Any = ()) -> Iterator[None]:
    """While torch makes tensors where no mode sees it."""
    outer, _thread.unseen = _thread.unseen, (place, inputs)
    try:
        yield
    finally:
        _thread.unseen = outer


def _place_unseen(*arguments: Any) -> None:
    place, inputs = _thread.unseen
    if place is not None:
        follow(arguments, inputs, place)


def tracked(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the program's code that torch calls back."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        _place_unseen(args, kwargs)
        with _resumed():
            return function(*args, **kwargs)

    return call


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def _thread_started(original: Callable[..., None], thread: threading.Thread) -> None:
    start()
    try:
        original(thread)
    finally:
        _set_modes([])  # torch would release them after Python has left the thread.


def _default_device_left(original: Callable[..., None], *args: Any) -> None:
    _set_modes(_get_current_function_mode_stack())
    original(*args)


def _backward_run(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    with making_on(next(map(place_of, tensors_in((outputs,))), None)), _resumed():
        return original(outputs, *args, **kwargs)


def _as_one_op(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For what makes its results out of the mode's sight, and reads many attributes on the way."""
    if torch.compiler.is_dynamo_compiling():
        return original(*args, **kwargs)
    _place_unseen(args, kwargs)
    result = paused(original, *args, **kwargs)
    paused(follow, result, (*args, *kwargs.values()))
    return result


@functools.cache
def _extend() -> None:
    _around(threading.Thread, "_bootstrap_inner", _thread_started)
    _around(DeviceContext, "__exit__", _default_device_left)
    _around(torch.autograd, "_engine_run_backward", _backward_run)
    step = torch.autograd.function.BackwardCFunction
    step.apply = tracked(step.apply)
    for kind in (Kernel, TorchKernel, torch._C.ScriptFunction, torch._C.ScriptMethod):
        _around(kind, "__call__", _as_one_op)
    _around(Kernel, "check", _as_one_op)
    _around(PyptoKernel, "eager", _as_one_op)
