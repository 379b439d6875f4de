"""Match a call's arguments to a kernel's parameters and their annotations."""

from __future__ import annotations

import contextlib
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._call.sources import Source, source_of
from ..tracing.ir.errors import KernelTypeError, user_frame
from ..tracing.ir.scalars import Index
from . import hooks, interop, rules
from .arguments import Flattener
from .enums import DataType, Size, TileOpFormat
from .symbolic import SizeFloat, plain
from .tensor import Tensor, content_of


class Binding:
    """One call's arguments, as arrays and the constants around them."""

    def __init__(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self.bound = kernel.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise KernelTypeError(
                f"{kernel.name}(): {error}.",
                f"It takes ({', '.join(kernel.__signature__.parameters)}).",
            ) from None
        self.bound.apply_defaults()
        flattener = Flattener()
        self.parts = {n: flattener.flatten(v, n) for n, v in self.bound.arguments.items()}
        self.opaque, self.classes = flattener.opaque, flattener.classes
        self.names = [name for name, _ in flattener.arrays]
        self.values = [value for _, value in flattener.arrays]
        self.annotations = [kernel.annotations.get(name) for name in self.names]
        self.is_scalar = [
            not isinstance(value, Tensor) and not value.shape and annotation is None
            for value, annotation in zip(self.values, self.annotations, strict=True)
        ]

    def source(self, k: int) -> Source:
        name, value = self.names[k], self.values[k]
        if isinstance(value, Tensor):
            return interop.source_of_tensor(name, value)
        if self.is_scalar[k] and isinstance(value, np.ndarray) and value.dtype == np.float64:
            value = value.astype(np.float32)
        return source_of(name, value)

    def traits(self, k: int) -> Any:
        """What a Tensor argument brings, beyond its buffer."""
        value = self.values[k]
        if not isinstance(value, Tensor):
            return None
        content = content_of(value)
        is_plain = content.shape == content.valid() == content.memories[0].buffer.shape
        return (
            None if is_plain else (content.shape, content.valid()),
            value.format,
            value._dynamic_axes,
        )

    def extents(self, k: int, shape: tuple[int, ...]) -> tuple[Sequence[int], Sequence[Index]]:
        """The shape in which an argument's buffer is seen, and how much of that is valid."""
        traits = self.traits(k)
        return traits and traits[0] or (shape, shape)

    def dynamic_axes(self, k: int) -> frozenset[int]:
        given, annotation = self.values[k], self.annotations[k]
        dims = enumerate(annotation._dims if annotation is not None else ())
        axes = frozenset(axis for axis, size in dims if size is Size.DYNAMIC)
        return axes | given._dynamic_axes if isinstance(given, Tensor) else axes

    def free_axes(self, k: int) -> frozenset[int]:
        traits = self.traits(k)
        return frozenset() if traits and traits[0] else self.dynamic_axes(k)

    def dtype(self, k: int) -> str | None:
        """The one that the annotation asks for."""
        annotation = self.annotations[k]
        declared = None if annotation is None else annotation._dtype
        return None if declared is None else declared.dtype.name

    def annotate(self, k: int, tensor: Tensor) -> Tensor:
        given, annotation = self.values[k], self.annotations[k]
        tensor.name, tensor._dynamic_axes = self.names[k], self.dynamic_axes(k)
        if isinstance(given, Tensor):
            tensor.format = given.format
        if annotation is not None:
            rules.expect_as_annotated(tensor, annotation)
            if annotation.format != TileOpFormat.TILEOP_ND:
                tensor.format = annotation.format
        return tensor

    def call(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        """Call the function with `items` in place of the arrays."""
        remaining = iter(items)
        arguments = {
            name: self.bound.arguments[name] if rebuild is None else rebuild(remaining)
            for name, (_, rebuild) in self.parts.items()
        }
        bound = inspect.BoundArguments(self.bound.signature, arguments)
        result = hooks.callee(function)(*bound.args, **bound.kwargs)
        return jax.tree.map(lambda x: plain(x) if isinstance(x, SizeFloat) else x, result)


def tensor_annotations(
    signature: inspect.Signature, function: Any
) -> tuple[dict[str, Tensor], set[str]]:
    """By parameter, and those of the parameters that are spelt with `Annotated`."""
    found, annotated = {}, set()
    for name, parameter in signature.parameters.items():
        annotation = parameter.annotation
        if isinstance(annotation, str):
            # Postponed annotations may name a factory's variables, which exist only now.
            namespace = getattr(inspect.unwrap(function), "__globals__", {})
            with contextlib.suppress(NameError, SyntaxError):
                annotation = eval(annotation, namespace, dict(user_frame().f_locals))
        if typing.get_origin(annotation) is typing.Annotated and annotation.__origin__ is Tensor:
            annotation = _from_metadata(annotation.__metadata__)
            annotated.add(name)
        if annotation is Tensor or isinstance(annotation, Tensor):
            found[name] = annotation if isinstance(annotation, Tensor) else Tensor()
    return found, annotated


def _from_metadata(items: Sequence[object]) -> Tensor:
    """`Annotated[Tensor, shape, dtype, format]`. Each is optional, and others are not ours."""

    def first(kind: Any, default: object = None) -> Any:
        return next((item for item in items if isinstance(item, kind)), default)

    spelt = Tensor(
        first(list | tuple), first(DataType), format=first(TileOpFormat, TileOpFormat.TILEOP_ND)
    )
    return first(Tensor, spelt)
