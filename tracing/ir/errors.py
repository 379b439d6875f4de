"""Source locations, and the errors and warnings that carry them."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import jax

from .libraries import is_library

Function = TypeVar("Function", bound=Callable[..., Any])


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def file_name(self) -> str:
        """A notebook's cell lives in a file with a meaningless name."""
        folder, name = os.path.split(self.file)
        is_cell = os.path.basename(folder).startswith("ipykernel_") or name.startswith("<ipython")
        return "cell" if is_cell else name

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def quote(self) -> str:
        """The place and, where the source can be read, the line itself."""
        return f"  {self}\n    {self.text}" if self.text else f"  {self}"


def is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def user_frame() -> FrameType:
    """The innermost frame that runs the user's code."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return frame


def user_location() -> Location:
    frame = user_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno)


class KernelError(RuntimeError):
    """A fault in a user's program: its cause, its line and the way out.

    With `exact=True`, `str(error)` is the cause alone, as the language's manual words it,
    and the line and the advice follow as a note.
    """

    def __init__(
        self, cause: str, fix: str = "", where: Location | None = None, exact: bool = False
    ) -> None:
        self.cause, self.fix, self.exact = cause, fix, exact
        self.where = where or user_location()
        context = f"{self.where.quote()}\n{fix}".rstrip()
        super().__init__(cause if exact else f"{cause}\n{context}")
        if exact:
            self.add_note(context)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.fix, self.where, self.exact)


class KernelValueError(KernelError, ValueError):
    """A KernelError that the language documents as a ValueError."""


class KernelTypeError(KernelError, TypeError):
    """A KernelError that the language documents as a TypeError."""


class MissingName(KernelError, AttributeError):
    """An attribute that programs may expect, and that is not there."""


class KernelWarning(UserWarning):
    """A program that runs, but may not do what its author meant."""


def warn(message: str, where: Location | None = None) -> None:
    """Issue a KernelWarning at the user's line."""
    file, line = where or user_location()
    warnings.warn_explicit(message, KernelWarning, file, line)


def hide_our_frames(error: Exception) -> None:
    """Leave the user's frames in the traceback, unless JAX's setting asks for all of them.

    Any other error that is raised in our own code is our fault, and keeps its frames.
    """
    steps, step = [], error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    config: Any = jax.config
    is_expected = isinstance(error, KernelError) or not _is_ours(steps[-1].tb_frame)
    if is_expected and config.jax_traceback_filtering != "off":
        error.__traceback__ = None
        for step in (step for step in reversed(steps) if not _is_ours(step.tb_frame)):
            step.tb_next, error.__traceback__ = error.__traceback__, step


def _is_ours(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__") or ""
    return module.partition(".")[0] in ("pypto_jax", "contextlib") and is_library(module)


def api_boundary(function: Function) -> Function:
    """For a function that users call: its errors show none of our frames."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_our_frames(error)
            raise

    return cast(Function, call)
