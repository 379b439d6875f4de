"""A kernel as a torch function, whose backward pass is JAX's. Importing this imports torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import torch

from ..tracing.ir.errors import KernelTypeError
from ..tracing.jaxprs.dtypes import is_float, width_for
from .sources import host_view, is_array, is_torch, source_of, to_torch

if TYPE_CHECKING:
    from .kernel import Kernel

Function = Callable[..., Sequence[Any]]


def as_torch(kernel: Kernel) -> Callable[..., Any]:
    keeping = kernel.with_settings(donate=False)

    def function(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        # One tensor given twice stays one buffer.
        tensors = {id(leaf): leaf for leaf in leaves if is_torch(leaf)}
        for argument in kernel._bind(args, kwargs).arguments:
            source = source_of(argument.name, argument.value)
            _require_plain(argument.name, source.original, id(source.original) in tensors)
        returned: list[Any] = []

        def call(*arrays: Any) -> list[Any]:
            given = dict(zip(tensors, arrays, strict=True))
            positional, named = jax.tree.unflatten(tree, [given.get(id(x), x) for x in leaves])
            results, shape = jax.tree.flatten(keeping(*positional, **named))
            returned[:] = shape, [None if is_array(leaf) else leaf for leaf in results]
            return list(filter(is_array, results))

        outputs = iter(_InJax.apply(call, *tensors.values()))
        shape, constants = returned
        return shape.unflatten(next(outputs) if leaf is None else leaf for leaf in constants)

    function.__name__ = kernel.name
    return function


def _require_plain(name: str, value: Any, is_reached: bool) -> None:
    if not is_reached and not isinstance(value, jax.ShapeDtypeStruct):
        what = "lies inside an object" if is_torch(value) else f"is a {type(value).__name__}"
        raise KernelTypeError(
            f"`{name}` {what}, which a torch function cannot follow.",
            "Pass torch tensors, bare or in lists, tuples and dicts.",
        )


def _pulled_back(function: Function, count: int, moving: list[int], *arrays: Any) -> Sequence[Any]:
    """The gradients of the inputs in `moving`, from `count` inputs and the float results' own."""

    def floats(*chosen: Any) -> list[Any]:
        moved = dict(zip(moving, chosen, strict=True))
        results = function(*(moved.get(k, arrays[k]) for k in range(count)))
        return [result for result in results if is_float(result.dtype)]

    return jax.vjp(floats, *(arrays[k] for k in moving))[1](list(arrays[count:]))


class _InJax(torch.autograd.Function):
    """A function of JAX arrays. Its backward pass is one too, so any order of derivative works."""

    @staticmethod
    def forward(context: Any, function: Function, *tensors: Any) -> tuple[Any, ...]:
        views = [host_view("tensor", tensor) for tensor in tensors]
        with width_for(*(view.dtype for view in views)):
            results = function(*map(jnp.array, views))
        context.function, context.are_floats = function, [is_float(x.dtype) for x in results]
        context.save_for_backward(*tensors)
        return tuple(map(to_torch, results))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        inputs = context.saved_tensors
        moving = [k for k, is_needed in enumerate(context.needs_input_grad[1:]) if is_needed]
        given = [g for g, is_used in zip(gradients, context.are_floats, strict=True) if is_used]
        pull = functools.partial(_pulled_back, context.function, len(inputs), moving)
        found = dict(zip(moving, _InJax.apply(pull, *inputs, *given), strict=True))
        return None, *map(found.get, range(len(inputs)))
