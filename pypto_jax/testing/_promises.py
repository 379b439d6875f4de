"""Assertions about what a call would do. They record the kernel, and run nothing."""

from __future__ import annotations

from typing import Any

import jax

from .._call import running
from .._call.signatures import Signature, Slot
from .._kernel import Kernel
from ..tracing.ir.errors import KernelTypeError

# Loop counters, indices and the like, which even a kernel with no copy needs.
_SLACK_BYTES = 4096


def recorded(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    if not isinstance(kernel, Kernel):
        raise KernelTypeError(f"{kernel!r} is not a kernel.", "Pass a PyPTO or TIK kernel.")
    return kernel._prepare(kernel._bind(args, kwargs), abstract=True, to_read=True)[0]


def assert_in_place(kernel: Kernel, /, *args: Any, **kwargs: Any) -> None:
    """On JAX arrays like these, the call updates its arguments in their own memory.

    It is compiled for the default device. It must write an argument, reuse the memory of all
    that it writes, and need less temporary memory than a copy of the largest (or than 4 KiB).
    """
    function = recorded(kernel, args, kwargs).function
    parameters = function.inputs
    written = [parameters[k] for k in function.updates]
    names = ", ".join(f"`{buffer.name}`" for buffer in written)
    if not written:
        raise AssertionError(f"{kernel.name} writes none of its arguments.")
    donated = running.donatable(function, kernel._settings.donate)
    if not donated:
        why = "it may fail at run time" if kernel._settings.donate else "it has donate=False"
        raise AssertionError(f"{kernel.name} works on a copy of {names}, because {why}.")
    with function.width():
        types = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in parameters]
        jitted = running.jitted(function, jax.default_backend(), donated)
        memory = jitted.lower(*types).compile().memory_analysis()
    sizes = [buffer.nbytes for buffer in written]
    if memory.alias_size_in_bytes < sum(sizes):
        raise AssertionError(
            f"{kernel.name} reuses only {memory.alias_size_in_bytes} of the {sum(sizes)} bytes "
            f"of {names}."
        )
    if memory.temp_size_in_bytes >= max(*sizes, _SLACK_BYTES):
        raise AssertionError(
            f"{kernel.name} needs {memory.temp_size_in_bytes} bytes of temporary memory to update "
            f"{names}, of which the largest has {max(sizes)}."
        )


def assert_output_shapes(kernel: Kernel, expected: Any, /, *args: Any, **kwargs: Any) -> None:
    """The call returns arrays of the `expected` shapes, nested as its results are.

    A shape is as for `chex.assert_shape`, with None, sets and `...`. A ShapeDtypeStruct in its
    place asserts the dtype too.
    """
    import chex

    signature = recorded(kernel, args, kwargs)
    results = [
        jax.ShapeDtypeStruct(leaf.shape, leaf.buffer.dtype) if isinstance(leaf, Slot) else leaf
        for leaf in signature.leaves
    ]
    message = f"{kernel.name} returns {signature.tree.unflatten(results)}, not {expected}"
    try:
        shapes = signature.tree.flatten_up_to(expected)
    except ValueError:
        raise AssertionError(message) from None
    for result, shape in zip(results, shapes, strict=True):
        if isinstance(shape, jax.ShapeDtypeStruct):
            chex.assert_type(result, shape.dtype, custom_message=message)
            shape = shape.shape
        chex.assert_shape([result], [shape], custom_message=message)
