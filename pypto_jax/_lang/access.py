"""Reading and writing Tensors: all that an op needs to know about slots and buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelError, KernelTypeError, KernelValueError
from ..tracing.ir.program import Operand, Role, StoreMode, ValidNote, Window, has_free_size
from ..tracing.ir.scalars import Index, Value
from ..tracing.record.sizes import Freedom
from . import portability
from .bounds import require_start_inside
from .contents import Backing, Content, Storage
from .enums import data_type
from .signatures import public
from .state import emitter, recorder, sizes, state
from .symbolic import Scalar, SymInt, index_of, is_scalar, scalar_operand
from .tensor import Tensor, content_of, new_storage, tensor_of, window_of


class Tile(NamedTuple):
    """A tensor's content at one moment. Lanes outside the box `valid` are padding."""

    value: Value
    valid: tuple[Index, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype

    def padded_with(self, fill: Any, axes: Sequence[int]) -> Value:
        """The value with `fill` in the padding along `axes`, for ops that look along them."""
        valid = [self.valid[k] if k in axes else size for k, size in enumerate(self.shape)]
        return emitter().mask(self.guarded(), valid, fill)

    def guarded(self) -> Value:
        """The value as an operand of arithmetic: its padding cannot spoil a gradient."""
        return emitter().mask(self.value, self.valid, 1, optional=True)


def require_tensor(value: object, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    found = "a scalar (rank 0)" if is_scalar(value) else f"a {type(value).__name__}"
    raise KernelTypeError(
        f"`{what}` must be a Tensor, not {found}.",
        "Pass arrays of rank 1 or more to a kernel, or wrap them with pypto.from_numpy, "
        "from_jax or from_torch.",
    )


def indices_of(items: Sequence[SymInt], rank: int, what: str) -> tuple[Index, ...]:
    """One Index for each axis, from a list that the user gave as `what`."""
    if not isinstance(items, list | tuple) or len(items) != rank:
        raise KernelValueError(
            f"`{what}` must list one entry for each of the {rank} axes, not {items!r}.",
            f"Give {rank} entries.",
        )
    return tuple(index_of(item, what) for item in items)


def extents_of(items: Sequence[SymInt], shape: Sequence[int]) -> tuple[Index, ...]:
    """A `valid_shape` of the user's, clamped to the shape."""
    counts = indices_of(items, len(shape), "valid_shape")
    return tuple(scalars.clamp(count, 0, size) for count, size in zip(counts, shape, strict=True))


def read(tensor: Tensor) -> Tile:
    content = content_of(tensor)
    return Tile(content.load(window_of(tensor)), content.valid())


def load(tensor: Tensor, window: Window) -> Value:
    """The lanes of a window that was built from `window_of(tensor, ...)`."""
    return content_of(tensor).load(window)


def store(
    tensor: Tensor,
    window: Window,
    value: Operand,
    mask: Operand | None = None,
    mode: StoreMode = "set",
) -> None:
    content_of(tensor).store(window, value, mask, mode)
    tensor._parent = None  # A view that was written no longer stands for its source.


def wrap(value: Value, valid: Sequence[Index] | None = None) -> Tensor:
    """A new tensor that holds `value`."""
    data_type(value.dtype)
    valid = None if valid is None else [emitter().shallow(count) for count in valid]
    tensor = tensor_of(new_storage(value.shape, value.dtype, valid))
    _store_whole(tensor, value, valid or value.shape)
    return tensor


def _store_whole(tensor: Tensor, value: Value, valid: Sequence[Index]) -> None:
    if tuple(valid) != value.shape and recorder() is not None:
        emitter().emit(ValidNote(emitter().site(), 1, tuple, tuple(valid)))
    store(tensor, window_of(tensor), value)


def view(
    tensor: Tensor,
    shape: Sequence[int],
    offsets: Sequence[Index],
    valid: Sequence[Index] | None = None,
) -> Tensor:
    """A copy of a box, which may overhang. By default it is as valid as its source."""
    content = content_of(tensor)
    if valid is None:
        require_start_inside(tensor, "reads", offsets, shape, may_overhang=True)
        axes = zip(content.valid(), offsets, shape, strict=True)
        valid = [scalars.clamp(count - at, 0, size) for count, at, size in axes]
    else:
        require_start_inside(tensor, "reads", offsets, valid, may_overhang=False)
    result = wrap(content.load(window_of(tensor, offsets, shape), valid), valid)
    result.format, result._parent = tensor.format, (tensor, tuple(offsets))
    return result


def assemble(tile: Tile, offsets: Sequence[Index], out: Tensor, mode: StoreMode = "set") -> None:
    """Write the valid box of `tile` into `out` at `offsets`."""
    content = content_of(out)
    if len(tile.shape) != len(content.frame):
        raise KernelValueError(
            f"A tensor of shape {list(tile.shape)} cannot be written into one of shape "
            f"{list(content.shape)}: their ranks differ.",
            "Reshape it first.",
        )
    _require_same_dtype(tile.dtype, content.dtype)
    require_start_inside(out, "writes", offsets, tile.valid, may_overhang=mode == "set")
    store(out, window_of(out, offsets, tile.shape, tile.valid), tile.value, mode=mode)


def _require_same_dtype(source: np.dtype, target: np.dtype) -> None:
    if source != target:
        name = data_type(target).name
        raise KernelTypeError(
            f"A {data_type(source).name} tensor cannot be written into a {name} one.",
            f"Convert it first with pypto.cast(tensor, pypto.{name}).",
        )


def reshape_value(value: Value, shape: Sequence[int]) -> Value:
    if value.shape == tuple(shape):
        return value
    return emitter().compute(Role.RESHAPE, jnp.reshape, value, shape=tuple(shape))


def filled(shape: Sequence[int], number: Scalar, dtype: np.dtype) -> Value:
    operand = scalar_operand(number, dtype)
    return emitter().compute(Role.FILL, jnp.broadcast_to, operand, shape=tuple(shape))


def reshape_in_place(tensor: Tensor, shape: Sequence[int], valid: Sequence[Index]) -> Tensor:
    """A second name for the same storage."""
    return tensor_of(content_of(tensor).reshaped(shape, valid), tensor.format)


def borrowed(tensor: Tensor, shape: Sequence[int], valid: Sequence[Index]) -> Tensor | None:
    """An argument with free sizes in another shape, in place of a copy, which could be no tile.

    The recording is given up if either is ever written.
    """
    (memory, *others), frame = content_of(tensor).memories, content_of(tensor).frame
    if others or not (memory.is_parameter and has_free_size(frame)):
        return None
    if sizes().freedom is not Freedom.FULL:
        return None
    state.body.borrowed.add(memory.buffer)
    return tensor_of(Storage(Backing(memory.buffer, memory.owner, is_parameter=True), shape, valid))


def is_wholly_valid(tensor: Tensor) -> bool:
    content = content_of(tensor)
    axes = zip(content.valid(), content.frame, strict=True)
    return all(sizes().known(scalars.equal(count, size)) == 1 for count, size in axes)


def move(self: Tensor, src: Tensor | Scalar) -> None:
    """Replace this tensor's content with that of `src`, for every name bound to it."""
    if not isinstance(src, Tensor) and is_scalar(src):
        portability.note_scalar_store()
        content = content_of(self)
        src = wrap(filled(content.shape, src, content.dtype))
    src = require_tensor(src, "src")
    source, target = content_of(src), self._content
    if target is None:
        return _replace_storage(self, read(src))
    if len(target.memories) == 1 and _is_same_data(source, target):
        target.memories[0].was_written = True
        return None
    tile, is_pinned = read(src), any(m.is_parameter or m.is_shared for m in target.memories)
    is_parameter = any(memory.is_parameter for memory in target.memories)
    if is_parameter and len(tile.shape) == len(target.frame):
        return assemble(tile, (0,) * len(tile.shape), self)
    if (tile.shape, tile.dtype) == (target.shape, target.dtype):
        _store_whole(self, tile.value, tile.valid)
        return target.set_valid(tile.valid)
    if not is_pinned:
        return _replace_storage(self, tile)
    if math.prod(tile.shape) != math.prod(target.shape):
        raise KernelValueError(
            f"A tensor of shape {list(tile.shape)} cannot replace the content of a parameter or "
            f"an in-place reshape of shape {list(target.shape)}.",
            "Reshape it to the same rank, or write part of the target with pypto.assemble.",
        )
    return assemble(tile, (0,) * len(tile.shape), reshape_in_place(self, tile.shape, tile.shape))


def _is_same_data(source: Content, target: Content) -> bool:
    if len(source.memories) > 1 or source.memories[0].buffer is not target.memories[0].buffer:
        return False
    return source is target or target.memories[0].is_parameter or source.shape != target.shape


def _replace_storage(tensor: Tensor, tile: Tile) -> None:
    """Give a local tensor another shape or dtype, which takes another buffer."""
    old = tensor._content
    for memory in old.memories if old is not None and recorder() is not None else ():
        for scope in state.body.scopes:
            if scope.repeats and scope in (memory.read_in or ()) and scope not in memory.born_in:
                raise KernelError(
                    f"This loop reads a {tensor.dtype.name} tensor of shape {tensor.shape}, then "
                    f"replaces it with a {data_type(tile.dtype).name} one of shape "
                    f"{list(tile.shape)}. State must keep its type from one iteration to the next.",
                    "Cast or reshape the new value, or declare the tensor inside the loop.",
                )
    if old is not None and any(memory.was_written for memory in old.memories):
        for scope in state.body.scopes:
            if scope not in old.memories[0].born_in:
                scope.retyped.setdefault(tensor, old)
    tensor._content = content_of(wrap(*tile))
    if old is not None:
        tensor._content.memories[0].born_in = old.memories[0].born_in
    tensor._problem, tensor._parent, tensor._dynamic_axes = None, None, frozenset()


Tensor.move = public(move)  # type: ignore[method-assign]
