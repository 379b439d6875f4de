"""A call with the wrong arguments is a KernelError that shows the right ones."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..tracing.ir.errors import KernelError, KernelTypeError, api_boundary

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def _name(function: Callable[..., object]) -> str:
    is_constructor = function.__name__ in ("__init__", "__new__")
    return function.__qualname__.partition(".")[0] if is_constructor else function.__name__


def spelling(function: Callable[..., object]) -> str:
    """The function's name and parameters, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{_name(function)}{inspect.Signature(bare)}"


def wrong_call(function: Callable[..., object], error: TypeError) -> KernelTypeError:
    cause = re.sub(r"^[\w.<>]+\(\) ", "", str(error))
    name = _name(function)
    return KernelTypeError(f"{name}: {cause}.", f"Call it as {spelling(function)}.")


def public(function: Function) -> Function:
    """Mark a function of the language that is no op."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        try:
            return function(*args, **kwargs)
        except KernelError:
            raise
        except TypeError as error:
            raise wrong_call(function, error) from error

    return api_boundary(cast(Function, call))


def public_methods(kind: Class) -> Class:
    """`public`, for the constructor and the methods that programs call."""
    for name, member in list(vars(kind).items()):
        method = member.__func__ if isinstance(member, staticmethod) else member
        if inspect.isfunction(method) and (name in ("__init__", "__new__") or name[0] != "_"):
            setattr(
                kind, name, public(method) if method is member else staticmethod(public(method))
            )
    return kind
