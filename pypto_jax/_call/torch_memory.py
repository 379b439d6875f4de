"""See a torch tensor's memory as a NumPy array, and make tensors of arrays."""

from __future__ import annotations

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..tracing.ir.errors import KernelTypeError, KernelValueError


@functools.cache
def _from_torch(dtype: Any) -> np.dtype | None:
    kind = getattr(jnp, str(dtype).removeprefix("torch."), None)
    return np.dtype(kind) if kind and jax.dtypes.itemsize_bits(kind) >= 8 else None


def is_packed(dtype: Any) -> bool:
    """Whether it is torch's FP4, with two values along the last axis in each element."""
    return str(dtype) == "torch.float4_e2m1fn_x2"


def pairs_of(name: str, tensor: Any) -> np.ndarray:
    return memory_of(name, tensor.view(sys.modules["torch"].uint8))


def packed_pairs(array: Any) -> np.ndarray:
    codes = np.asarray(array).view(np.uint8) & 15
    return codes[..., ::2] | codes[..., 1::2] << 4


def numpy_dtype(what: str, dtype: Any) -> np.dtype:
    if is_packed(dtype):
        raise KernelTypeError(
            f"{what} is packed FP4, which a kernel takes only outside torch's graphs.",
            "Call the kernel plainly, in a function under `torch.compiler.disable`.",
        )
    if (found := _from_torch(dtype)) is None:
        raise KernelTypeError(
            f"{what} has dtype {dtype}, which kernels do not take.", "Convert it first."
        )
    return found


class TensorMemory:
    """Shows NumPy a tensor's bytes. `Tensor.numpy` would forbid resizing it for good."""

    def __init__(self, name: str, tensor: Any) -> None:
        self._storage, size = tensor.untyped_storage(), tensor.element_size()
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        end = size * (tensor.storage_offset() + 1 + sum((n - 1) * step for n, step in steps))
        if not tensor.data_ptr() or self._storage.nbytes() < end:
            raise KernelValueError(
                f"`{name}` is a torch tensor with no memory for its elements.", "Pass a plain one."
            )
        self._place = self._storage.data_ptr(), self._storage.nbytes()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(step * size for step in tensor.stride()),
        }

    @property
    def has_moved(self) -> bool:
        return self._place != (self._storage.data_ptr(), self._storage.nbytes())


def memory_of(name: str, tensor: Any) -> np.ndarray:
    if tensor.device.type != "cpu" or tensor.layout != sys.modules["torch"].strided:
        raise KernelValueError(
            f"`{name}` is a {tensor.layout} torch tensor on {tensor.device}, not a dense CPU one.",
            f"Pass `{name}.cpu().to_dense()`, or a JAX array.",
        )
    dtype = numpy_dtype(f"`{name}`", tensor.dtype)
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    return np.asarray(TensorMemory(name, tensor)).view(dtype)


def host_view(name: str, value: Any) -> np.ndarray:
    """A NumPy array on the same memory as a NumPy array or a torch CPU tensor.

    It must not outlive a resizing of the tensor. That of a lazily negated or a packed tensor is
    a copy.
    """
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if is_packed(value.dtype):
        pairs = np.atleast_1d(pairs_of(name, value))
        codes = np.stack([pairs & 15, pairs >> 4], -1)
        return codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]).view(jnp.float4_e2m1fn)
    return memory_of(name, value.detach().resolve_neg() if value.is_neg() else value)


def empty_tensor(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    torch = sys.modules["torch"]
    if not hasattr(torch, dtype.name) or jax.dtypes.itemsize_bits(dtype) < 8:
        raise KernelTypeError(
            f"The kernel's result has dtype {dtype}, which torch tensors cannot hold.",
            "Cast it in the kernel, or pass NumPy arrays.",
        )
    return torch.empty(shape, dtype=getattr(torch, dtype.name), device="cpu")


def to_torch(array: jax.Array | np.ndarray) -> Any:
    """A torch tensor with a copy of the data."""
    packed = getattr(sys.modules["torch"], "float4_e2m1fn_x2", None)
    if packed and array.dtype == jnp.float4_e2m1fn and array.ndim and array.shape[-1] % 2 == 0:
        return to_torch(packed_pairs(array)).view(packed)
    tensor = empty_tensor(array.shape, array.dtype)
    np.copyto(host_view("result", tensor), array)
    return tensor
