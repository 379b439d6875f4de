"""What all operators share: refusals, the place of their results, and `torch.ops.npu`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from ....tracing.ir.errors import KernelValueError
from .._placement import follow

Function = TypeVar("Function", bound=Callable[..., Any])
OPERATORS: dict[str, Callable[..., Any]] = {}
_SCHEMAS: dict[str, str] = {}
_SCHEMA_TYPES = {"torch.dtype": "ScalarType", "list[int]": "int[]", "list[bool]": "bool[]"}
_SCHEMA_TYPES |= {"list[Tensor]": "Tensor[]", "Tensor | list[int]": "Tensor"}


class Unimplemented(Exception):
    """Raised with the argument that an operator cannot take. `operator` adds its name."""


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    if value not in options:
        raise Unimplemented(f"`{name}={value!r}`")
    return value


def _schema_type(annotation: str) -> str:
    if annotation.startswith("tuple["):
        return f"({annotation[6:-1]})"
    plain = annotation.removesuffix(" | None")
    return _SCHEMA_TYPES.get(plain, plain) + "?" * (plain != annotation)


def _schema(signature: inspect.Signature) -> str:
    parts = []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if each.default is each.empty else f"={each.default!r}"
        parts.append(f"{_schema_type(each.annotation)} {each.name}{default}")
    return f"({', '.join(parts)}) -> {_schema_type(signature.return_annotation)}"


def operator(refuses: str = "", in_place: bool = False) -> Callable[[Function], Function]:
    """Declare an operator, which `torch.ops.npu` has too unless it works `in_place`.

    The parameters in `refuses` may only have their defaults. A keyword that the function does
    not have may only be None.
    """

    def declare(function: Function) -> Function:
        name, signature = function.__name__, inspect.signature(function)
        names = [*signature.parameters]
        defaults = {each: signature.parameters[each].default for each in refuses.split()}

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                for key, value in (*zip(names, args, strict=False), *kwargs.items()):
                    is_refused = key in defaults or key not in names
                    if is_refused and value is not None and value != defaults.get(key):
                        raise Unimplemented(f"`{key}`")
                result = function(*args, **{key: kwargs[key] for key in kwargs if key in names})
            except Unimplemented as error:
                raise KernelValueError(
                    f"`torch_npu.{name}` with {error} is missing from pypto_jax's stand-in for "
                    "torch_npu.",
                    "Write it with plain torch. docs/torch-npu.md lists what there is.",
                ) from None
            if not torch.compiler.is_compiling():
                follow(result, (args, kwargs))
            return result

        OPERATORS[name] = call
        if not in_place:
            _SCHEMAS[name] = _schema(signature)
        return call  # type: ignore[return-value]

    return declare


def library() -> torch.library.Library:
    operators = torch.library.Library("npu", "FRAGMENT")
    for name, schema in _SCHEMAS.items():
        operators.define(name + schema)
        operators.impl(name, OPERATORS[name], "CompositeImplicitAutograd")
    return operators
