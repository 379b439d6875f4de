"""`tensor[key]` and `tensor[key] = value`."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError, KernelTypeError, KernelValueError
from ..tracing.ir.scalars import Index
from . import access, portability
from .access import Tile
from .state import sizes
from .symbolic import (
    SizeFloat,
    index_of,
    is_float_scalar,
    is_integer,
    is_python_int,
    is_scalar,
    symbolic,
)
from .tensor import Tensor, content_of, window_of


class KernelIndexError(KernelError, IndexError):
    """A key that does not fit the tensor."""


class _Subscript(NamedTuple):
    start: Index
    length: Index
    is_dropped: bool


def _parse(shape: tuple[int, ...], key: Any) -> list[_Subscript]:
    keys = list(key) if isinstance(key, tuple) else [key]
    dots = [k for k, item in enumerate(keys) if item is ...]
    if len(dots) > 1 or len(keys) - len(dots) > len(shape):
        raise KernelIndexError(
            f"The key has too many entries for a tensor of shape {list(shape)}.",
            "Give one entry for each axis at most, and `...` once at most.",
        )
    at = dots[0] if dots else len(keys)
    keys[at : at + 1] = [slice(None)] * (len(shape) - len(keys) + len(dots))
    return [_parse_axis(size, item) for size, item in zip(shape, keys, strict=True)]


def _parse_axis(size: Index, key: Any) -> _Subscript:
    def position(value: Any) -> Index:
        if isinstance(value, bool) or not (is_integer(value) or isinstance(value, SizeFloat)):
            raise KernelTypeError(
                f"A key is made of integers, slices and `...`, not {type(value).__name__}.",
                "Use pypto.gather, index_select or where to pick by a tensor.",
            )
        index = index_of(value, "key")
        # Only a plain number counts from the end: a size is one, and a loop's index is not.
        is_from_end = is_python_int(value) and sizes().known(scalars.less(index, 0)) == 1
        return index + size if is_from_end else index

    if not isinstance(key, slice):
        return _Subscript(position(key), 1, True)
    if key.step is not None:
        raise KernelValueError(
            "A tensor's slices take no step.", "Use pypto.gathermask, or reshape and then slice."
        )
    start = 0 if key.start is None else position(key.start)
    return _Subscript(start, (size if key.stop is None else position(key.stop)) - start, False)


def _lengths(axes: list[_Subscript]) -> list[int]:
    lengths = []
    for k, axis in enumerate(axes):
        if not isinstance(length := sizes().known(axis.length), int):
            raise KernelValueError(
                f"The slice on axis {k} has length {axis.length}, which is not a constant.",
                "Take a tile of fixed size with pypto.view, and give it a `valid_shape`.",
            )
        if length <= 0:
            raise KernelValueError(
                f"The slice on axis {k} is empty.", "Make its stop greater than its start."
            )
        lengths.append(length)
    return lengths


def _is_gather(key: Any) -> bool:
    return isinstance(key, slice) and isinstance(key.stop, Tensor)


def _require_integers(tensor: Tensor) -> None:
    if content_of(tensor).dtype.kind not in "iu":
        raise KernelTypeError(
            f"Only DT_INT32 tensors give and take single elements, not {tensor.dtype.name}.",
            "Use a slice, such as `t[i:i+1]`.",
        )


def getitem(self: Tensor, key: Any) -> Any:
    if _is_gather(key):
        return self.gather(key.start or 0, key.stop)
    axes = _parse(content_of(self).frame, key)
    starts, lengths = [axis.start for axis in axes], _lengths(axes)
    kept = [k for k, axis in enumerate(axes) if not axis.is_dropped]
    if not kept:
        _require_integers(self)
        return symbolic(content_of(self).element(window_of(self, starts, lengths)))
    box = access.view(self, lengths, starts)
    if len(kept) == len(axes):
        return box
    value, valid = access.read(box)
    extents = [valid[k] for k in kept]
    # A row past the source's valid ones is all padding.
    for k, axis in enumerate(axes):
        if axis.is_dropped:
            extents[0] = scalars.select(valid[k], extents[0], 0)
    return access.wrap(access.reshape_value(value, [lengths[k] for k in kept]), extents)


def setitem(self: Tensor, key: Any, value: Any) -> None:
    if _is_gather(key):
        self.scatter_(key.start or 0, key.stop, value)
        return
    if isinstance(key, slice) and all(part is None for part in (key.start, key.stop, key.step)):
        access.move(self, value)
        return
    content = content_of(self)
    axes = _parse(content.frame, key)
    kept = [k for k, axis in enumerate(axes) if not axis.is_dropped]
    if is_scalar(value):
        if not kept:
            _require_integers(self)
        else:
            portability.note_scalar_store()
        if is_float_scalar(value) and content.dtype.kind in "iu":
            raise KernelTypeError(
                f"A float cannot be stored in a {self.dtype.name} tensor.", "Store an int."
            )
        lengths = _lengths(axes)
        tile = Tile(access.filled(lengths, value, content.dtype), tuple(lengths))
    else:
        tile = access.read(access.require_tensor(value, "value"))
    if len(tile.shape) == len(kept) < len(axes):
        shape, valid = [1] * len(axes), list[Index]([1] * len(axes))
        for k, size, count in zip(kept, tile.shape, tile.valid, strict=True):
            shape[k], valid[k] = size, count
        tile = Tile(access.reshape_value(tile.value, shape), tuple(valid))
    access.assemble(tile, [axis.start for axis in axes], self)


Tensor.__getitem__ = getitem  # type: ignore[method-assign]
Tensor.__setitem__ = setitem  # type: ignore[method-assign]
