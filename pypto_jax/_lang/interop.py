"""Eager Tensors on the data of NumPy, JAX and torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._call.sources import (
    Host,
    Immutable,
    Source,
    is_flax_array,
    is_torch,
    is_traced,
    source_of,
)
from ..tracing.ir.errors import KernelError, KernelTypeError, KernelValueError
from ..tracing.jaxprs.dtypes import width_for
from ..tracing.record.eager import Held
from . import access
from .contents import Backing, Storage
from .enums import DataType, TileOpFormat, data_type
from .signatures import public
from .state import emitter, recorder, state
from .tensor import Tensor, content_of, new_storage, tensor_of


class Shared:
    """Eager contents that live in a NumPy array or a torch tensor."""

    def __init__(self, source: Host) -> None:
        self._source = source

    @property
    def source(self) -> Host:
        if self._source.has_moved:
            raise KernelError(
                f"The torch tensor behind `{self._source.name}` was resized after it was wrapped.",
                "Call pypto.from_torch on it again.",
            )
        return self._source

    def read(self) -> Any:
        # A copy, because JAX runs later, when the owner may have changed the original.
        with width_for(self.source.dtype), jax.ensure_compile_time_eval():
            return jnp.array(self.source.array).block_until_ready()

    def write(self, array: Any) -> None:
        self.source.require_writable()
        if is_traced(array):
            raise KernelError(
                "This Tensor wraps NumPy or torch memory, which cannot take a traced value.",
                "Under jax.jit or jax.grad, wrap JAX arrays with pypto.from_jax.",
            )
        self.source.deliver(np.asarray(array))


def wrap_source(source: Source, name: str = "") -> Tensor:
    if recorder() is not None:
        if (buffer := state.body.capture(source)) is None:
            return access.wrap(emitter().compute("constant", jnp.asarray, np.array(source.array)))
        memory = Backing(buffer, recorder(), is_parameter=True)
        tensor = tensor_of(Storage(memory, source.shape, source.shape))
        tensor.name = name
        return tensor
    storage = new_storage(source.shape, data_type(source.dtype).dtype, name=name)
    storage.memory.buffer.data = Shared(source) if isinstance(source, Host) else Held(source.array)
    # The caller owns the memory, so its type and shape must not change.
    storage.memory.is_parameter = isinstance(source, Host)
    storage.memory.was_written = True
    tensor = tensor_of(storage)
    tensor.name = name
    return tensor


def _require(is_right: bool, value: Any, kind: str) -> None:
    if not is_right:
        raise KernelTypeError(
            f"Expected {kind}, not a {type(value).__name__}.",
            "Use pypto.from_numpy, from_jax or from_torch, to match the array.",
        )


@public
def from_numpy(array: np.ndarray, name: str = "") -> Tensor:
    """A Tensor on the array's own memory: in-place ops change the array."""
    _require(isinstance(array, np.ndarray), array, "a NumPy array")
    return wrap_source(source_of(name or "array", array), name)


@public
def from_jax(array: jax.Array, name: str = "") -> Tensor:
    """A Tensor that takes over a JAX array or tracer: `axpy_` and kernels may donate it."""
    _require(isinstance(array, jax.Array) or is_flax_array(array), array, "a JAX array")
    return wrap_source(source_of(name or "array", array), name)


@public
def from_torch(
    tensor: Any,
    name: str = "",
    *,
    dynamic_axis: Sequence[int] | None = None,
    tensor_format: TileOpFormat | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    """A Tensor on a contiguous torch tensor's own memory. `dtype` reinterprets its bytes."""
    _require(is_torch(tensor), tensor, "a torch tensor")
    if tensor.is_neg():
        raise KernelValueError(
            f"`{name or 'tensor'}` is lazily negated.", "Pass `tensor.resolve_neg()`."
        )
    if not tensor.is_contiguous():
        raise KernelValueError(
            f"`{name or 'tensor'}` is not contiguous.", "Pass `tensor.contiguous()`."
        )
    source = source_of(name or "tensor", tensor)
    array = source.array
    if dtype is not None and (new := data_type(dtype).dtype) != array.dtype:
        if jax.dtypes.itemsize_bits(new) != 8 * array.itemsize or array.dtype == np.dtype(
            "float4_e2m1fn"
        ):
            raise KernelValueError(
                f"{array.dtype} elements differ in size from {data_type(dtype).name} ones.",
                "Convert the torch tensor, or use pypto.view(tensor, dtype=...).",
            )
        source = Host(source.name, tensor, array.view(new))
    result = wrap_source(source, name)
    result.format = tensor_format or TileOpFormat.TILEOP_ND
    result._dynamic_axes = frozenset(axis % array.ndim for axis in dynamic_axis or ())
    return result


class _SharedTensor(Host):
    def require_writable(self) -> None:
        _storage(self.original).memory.buffer.data.source.require_writable()

    def deliver(self, result: Any) -> Any:
        _storage(self.original).memory.buffer.data.source.deliver(result)
        return self.original


class _HeldTensor(Immutable):
    def deliver(self, result: Any) -> Any:
        buffer = _storage(self.original).memory.buffer
        with width_for(buffer.dtype):
            is_shaped = result.shape == buffer.shape
            buffer.data.write(result if is_shaped else result.reshape(buffer.shape))
        return self.original


def _storage(tensor: Tensor) -> Storage:
    content = content_of(tensor)
    if not isinstance(content, Storage) or content.memory.owner is not None:
        raise KernelError(
            "This Tensor exists only inside the kernel call that made it.",
            "Write it to an output argument there, or return it.",
        )
    return content


def source_of_tensor(name: str, tensor: Tensor) -> Source:
    """An eager Tensor as a kernel's argument. The source has the shape of its whole buffer."""
    data = _storage(tensor).memory.buffer.data
    if isinstance(data, Shared):
        return _SharedTensor(name, tensor, data.source.array)
    return _HeldTensor(name, tensor, data.read())
