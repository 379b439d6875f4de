"""The kinds of array that a kernel accepts, and how each is read and written back."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..tracing.ir.errors import KernelError, KernelTypeError, KernelValueError
from ..tracing.ir.scalars import INT32_MAX
from .torch_compat import has_dual_level, is_torch, is_watched_by_torch
from .torch_memory import (
    TensorMemory,
    host_view,
    is_packed,
    memory_of,
    packed_pairs,
    pairs_of,
    to_torch,
)


def is_array(value: Any) -> bool:
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct, jax.Ref)
    return isinstance(value, kinds) or is_torch(value) or is_flax_array(value)


def is_flax_array(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    is_variable = isinstance(value, getattr(nnx, "Variable", ()))
    return is_variable and isinstance(value.get_value(), jax.Array | np.ndarray)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def needs_operator(values: Sequence[Any]) -> bool:
    """Whether a plain call on these must go through torch's dispatcher."""
    if "torch" not in sys.modules:
        return False
    tensors = [leaf for leaf in _leaves(values) if is_torch(leaf)]
    plain = sys.modules["torch"].Tensor.__torch_dispatch__
    is_odd = any(x.is_meta or type(x).__torch_dispatch__ is not plain for x in tensors)
    return is_odd or is_watched_by_torch()


def _leaves(values: Iterable[Any]) -> list[Any]:
    """One level deep, which is enough to find fake tensors that are used outside their mode."""
    return [x for value in values for x in (value if type(value) in (list, tuple) else (value,))]


def is_followed_by_autograd(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return has_dual_level() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def require_unseen_by_autograd(name: str, tensor: Any) -> None:
    if is_followed_by_autograd(tensor):
        raise KernelError(
            f"The kernel writes `{name}`, which requires grad. Autograd would not see the write, "
            "and give a wrong gradient.",
            "Call `kernel.as_torch()(...)` and use what it returns. If no gradient should pass, "
            "call the kernel under `torch.no_grad()` or in a `torch.autograd.Function`.",
        )


def returns_tensors(sources: Sequence[Source]) -> bool:
    """Whether the arrays that a call makes are torch's. Otherwise they are JAX's."""
    given = [source.original for source in sources if not source.is_captured]
    return any(map(is_torch, given)) and not any(isinstance(x, jax.Array | jax.Ref) for x in given)


def result_converter(sources: Sequence[Source]) -> Callable[[Any], Any]:
    """What a call does to the arrays that it made."""
    if returns_tensors(sources):
        return lambda array: array if is_traced(array) or is_torch(array) else to_torch(array)
    return lambda array: jax.device_put(array) if isinstance(array, np.ndarray) else array


def require_supported(name: str, dtype: Any) -> None:
    if dtype == np.float64:
        raise KernelTypeError(
            f"`{name}` is float64, which kernels do not take.",
            f"Convert it first: `{name}.astype(np.float32)`, or `{name}.float()` in torch.",
        )
    is_real = any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))
    if not (is_real and dtype.isnative):
        raise KernelTypeError(
            f"`{name}` has dtype {dtype}, which kernels do not take.",
            "Convert it to a real number type in this machine's byte order.",
        )


class Source:
    """One array argument. `original` is the object that the user passed."""

    is_captured = False  # Whether the body reached it by itself.

    def __init__(self, name: str, original: Any, array: Any) -> None:
        self.name, self.original, self.array = name, original, array
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.dtype: np.dtype = array.dtype
        if any(map(jax.export.is_symbolic_dim, self.shape)):
            raise KernelValueError(
                f"`{name}` has the symbolic shape {list(self.shape)}, but the form that XLA "
                "compiles needs a number for each size.",
                "Export once for each size, or map the kernel over that axis with `jax.vmap`.",
            )
        if max(self.shape, default=0) > INT32_MAX:
            raise KernelValueError(
                f"`{name}` has shape {list(self.shape)}; no axis may pass INT32_MAX ({INT32_MAX}).",
                "Split it, or give it more axes.",
            )

    @property
    def identity(self) -> Hashable:
        """Equal for arguments that are the same elements in the same order."""
        return id(self.array)

    def require_writable(self) -> None:
        """Raise unless a result can be written back."""

    def deliver(self, result: Any) -> Any:
        """Write `result` back, and give what the call returns for this argument."""
        return result if result.shape == self.shape else result.reshape(self.shape)


class Immutable(Source):
    """A JAX array or tracer. Its new value exists only as the call's result."""

    def __init__(self, name: str, original: Any, array: Any) -> None:
        super().__init__(name, original, array)
        if not is_traced(array) and array.is_deleted():
            kernel = getattr(array, "donated_to", None)
            taker = f"of the kernel `{kernel}`" if kernel else "of a jitted function, or deleted"
            raise KernelValueError(
                f"`{name}` was donated to an earlier call {taker}, so its data is gone.",
                f"Use what that call returned, as in `{name} = kernel({name}, ...)`, "
                "or keep arguments alive with `donate=False`.",
            )


class _FlaxVariable(Immutable):
    """A Flax variable, such as an nnx.Param. It takes its new value, as Flax's updates give it."""

    def deliver(self, result: Any) -> Any:
        self.original.set_value(super().deliver(result))
        return self.original


class Fresh(Source):
    """A ShapeDtypeStruct, which stands for zeros."""

    @property
    def identity(self) -> Hashable:
        return id(self)


class Mutable(Source):
    """A jax.Ref, which the compiled function itself updates if it gives no result for it."""

    def deliver(self, result: Any) -> Any:
        if result is not None:
            self.array[...] = result
        return self.original


class Host(Source):
    """Memory that NumPy or torch owns."""

    @property
    def identity(self) -> Hashable:
        array = self.memory
        layout = array.size if array.flags.c_contiguous else (array.shape, array.strides)
        return array.ctypes.data, array.dtype, layout, array is self.array

    @property
    def memory(self) -> np.ndarray:
        """Where the elements lie."""
        return self.array

    @property
    def has_moved(self) -> bool:
        """Whether torch has given the tensor other memory since."""
        owner: Any = self.memory
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return isinstance(owner, TensorMemory) and owner.has_moved

    def require_writable(self) -> None:
        array = self.memory
        if is_torch(self.original):
            require_unseen_by_autograd(self.name, self.original)
        repeats = any(
            n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)
        )
        if not array.flags.writeable or (repeats and array.size):
            state = "a broadcast view" if array.flags.writeable else "read-only"
            raise KernelValueError(
                f"The kernel writes `{self.name}`, but that array is {state}.",
                f"Pass a copy: `{self.name}.copy()`, or `{self.name}.clone()` in torch.",
            )

    def require_apart_from(self, other: Host) -> None:
        if not np.shares_memory(self.memory, other.memory):
            return
        if self.is_captured != other.is_captured:
            given = other if self.is_captured else self
            raise KernelError(
                f"`{given.name}` is also an array that the kernel captures, and one is written.",
                "Pass that array as an argument both times.",
            )
        if self.identity != other.identity:
            raise KernelError(
                f"The kernel writes `{self.name}`, which overlaps `{other.name}` in part.",
                f"Pass a copy of `{other.name}`, or the very same array for both.",
            )

    def deliver(self, result: Any) -> Any:
        if result is not self.array:
            np.copyto(self.array, result.reshape(self.shape))
        if is_torch(self.original) and not self.original.is_inference():
            # Autograd must learn that what it saved from this tensor is out of date.
            sys.modules["torch"].autograd.graph.increment_version(self.original)
        return self.original


class _Negated(Host):
    """A tensor such as `z.conj().imag`, whose memory holds the negatives of its elements."""

    @functools.cached_property
    def memory(self) -> np.ndarray:
        return memory_of(self.name, self.original)

    def deliver(self, result: Any) -> Any:
        np.negative(np.asarray(result).reshape(self.shape), out=self.memory)
        return super().deliver(self.array)


class _PairsOfFp4(Host):
    """A tensor of FP4 pairs. The kernel sees a last axis that is twice as long."""

    @functools.cached_property
    def memory(self) -> np.ndarray:
        return pairs_of(self.name, self.original)

    def deliver(self, result: Any) -> Any:
        self.memory[...] = packed_pairs(np.reshape(result, self.shape)).reshape(self.memory.shape)
        return super().deliver(self.array)


def thawed(source: Source) -> Source:
    """A copy of NumPy's view of a JAX array, which can no more be written than that array."""
    if type(source) is not Host or source.is_captured or source.array.flags.writeable:
        return source
    owner = source.array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    # JAX owns the memory through the array itself or a capsule.
    if not isinstance(owner, jax.Array) and type(owner).__name__ != "PyCapsule":
        return source
    return Host(source.name, copy := source.array.copy(), copy)


def snapshots(sources: Iterable[Source]) -> list[Source]:
    """With the present value of each Ref, so that a run leaves the Ref alone."""
    return [
        Immutable(s.name, s.original, s.array[...]) if isinstance(s, Mutable) else s
        for s in sources
    ]


def note_donation(arrays: Iterable[Any], kernel: str) -> None:
    """Leave the kernel's name on the arrays that it took, for the error of their next use."""
    for array in arrays:
        if isinstance(array, jax.Array) and not is_traced(array) and array.is_deleted():
            array.donated_to = kernel  # type: ignore[attr-defined]


def require_writable(written: Iterable[Source], sources: Sequence[Source]) -> None:
    for source in written:
        source.require_writable()
        for other in sources:
            if isinstance(source, Host) and isinstance(other, Host) and other is not source:
                source.require_apart_from(other)


def lost_write(name: str) -> KernelError:
    return KernelError(
        f"The kernel writes `{name}`, but returns something else. A JAX array cannot change in "
        "place, so that write would be lost.",
        f"Return `{name}` too, or pass a NumPy array or a jax.Ref.",
    )


def source_of(name: str, value: Any) -> Source:
    source: Source
    if isinstance(value, Source):
        return value
    if isinstance(value, jax.Ref):
        source = Mutable(name, value, value)
    elif isinstance(value, jax.Array):
        source = Immutable(name, value, value)
    elif isinstance(value, jax.ShapeDtypeStruct):
        source = Fresh(name, value, value)
    elif is_flax_array(value):
        source = _FlaxVariable(name, value, jnp.asarray(value.get_value()))
    elif isinstance(value, np.ndarray):
        source = Host(name, value, np.asarray(value))
    elif is_torch(value):
        kind = _PairsOfFp4 if is_packed(value.dtype) else _Negated if value.is_neg() else Host
        source = kind(name, value, host_view(name, value))
    else:
        raise KernelTypeError(
            f"`{name}` is a {type(value).__name__}, not an array.",
            "Pass a JAX array or Ref, a NumPy array or a torch CPU tensor.",
        )
    require_supported(name, source.dtype)
    return source
