"""What the kernels share: checking shapes, and moving tiles in and out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pypto_jax as pypto
from pypto_jax import SymInt, Tensor
from pypto_jax.tracing.ir.errors import KernelTypeError, KernelValueError

_MOST_LANES, _L0_BYTES = 16_384, 65_536

# Tensors whose first axis, second axis or both may change without another compilation.
if TYPE_CHECKING:
    Free0 = Tensor
    Free1 = Tensor
    Free01 = Tensor
else:
    Free0 = Tensor([pypto.DYNAMIC, ...])
    Free1 = Tensor([pypto.STATIC, pypto.DYNAMIC, ...])
    Free01 = Tensor([pypto.DYNAMIC, pypto.DYNAMIC, ...])


def match_shapes(**patterns: tuple[Tensor | None, str]) -> dict[str, Any]:
    """The size of each named axis, from arguments such as `a=(a, "m k"), b=(b, "k n")`.

    Views overhang silently, so a kernel that skipped this would compute on the wrong shapes.
    """
    sizes: dict[str, Any] = {}
    for what, (tensor, pattern) in patterns.items():
        if tensor is None:
            continue
        names, shape = pattern.split(), tensor.shape
        given = dict(sizes)
        if len(names) != len(shape) or shape != list(map(sizes.setdefault, names, shape)):
            known = ", ".join(f"{name}={given[name]}" if name in given else name for name in names)
            raise KernelValueError(
                f"`{what}` has shape {shape}, but must be [{known}].", "Reshape the argument."
            )
    return sizes


def fitted(tile: int, size: SymInt) -> int:
    """A tile for a free axis. Short axes share a few smaller ones, so decoding stays cheap."""
    return next((small for small in (1, 8, 32) if small < tile and bool(size <= small)), tile)


def set_row_tiles(rows: int, width: int) -> None:
    """Whole rows, as many as the chip's UB holds of an op's three FP32 tensors."""
    pypto.set_vec_tile_shapes(max(min(rows, _MOST_LANES // width), 1), min(width, _MOST_LANES))


def set_product_tiles(m: int, k: int, n: int, dtype: pypto.DataType) -> None:
    """An `[m, k]` by `[k, n]` block in L1, of which L0 takes as much of `k` as it holds."""
    depth = k
    while max(m, n) * depth * pypto.bytes_of(dtype) > _L0_BYTES and depth % 64 == 0:
        depth //= 2
    pypto.set_cube_tile_shapes([m, m], [depth, k], [n, n])


def load(tensor: Tensor, shape: Sequence[Any], offsets: Sequence[Any]) -> Tensor:
    """A tile in FP32."""
    return pypto.cast(pypto.view(tensor, shape, offsets), pypto.DT_FP32)


def store(tile: Tensor, offsets: Sequence[Any], out: Tensor) -> None:
    """Write a tile's valid part in the dtype of `out`."""
    pypto.assemble(pypto.cast(tile, out.dtype), offsets, out)


def positions(*shape: int) -> Tensor:
    """0, 1, 2... along the one axis that is longer than 1. In FP32: the chip compares no INT32."""
    tile = pypto.get_vec_tile_shapes()
    pypto.set_vec_tile_shapes(max(shape))
    places = pypto.cast(pypto.arange(max(shape)), pypto.DT_FP32)
    pypto.set_vec_tile_shapes(*tile)
    return pypto.reshape(places, shape)


def as_tile(number: SymInt, rank: int) -> Tensor:
    """One FP32 element, since the chip's ops take no run-time scalar."""
    cell = pypto.tensor([1] * rank, pypto.DT_INT32)
    cell[(0,) * rank] = number
    return pypto.cast(cell, pypto.DT_FP32)


def require_dtype(dtype: pypto.DataType, **tensors: Tensor) -> None:
    for what, tensor in tensors.items():
        if tensor.dtype != dtype:
            raise KernelTypeError(
                f"`{what}` must be {dtype.name}, not {tensor.dtype.name}.", "Convert the argument."
            )


def has_no_work(count: SymInt, *outputs: Tensor) -> bool:
    """Whether a batch is empty, which PyPTO's ops refuse. If so, the outputs stay as they are."""
    is_empty = not bool(count)
    for tensor in outputs if is_empty else ():
        tensor.move(tensor)
    return is_empty
