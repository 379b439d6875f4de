"""Tensor: a typed view of a Storage, and how an instruction takes one as an operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from ..._ascend.chips import BLOCK_BYTES, GM, ITEMSIZE, UB, Memory
from ...tracing.ir.errors import KernelError, KernelTypeError, KernelValueError
from .._tree import Addressing, ElementRead, ScalarOp, TensorStorage, Term
from .builder import Builder, Reach, offset_term, size_term
from .expr import (
    Expr,
    ExprLike,
    Integer,
    Number,
    Whole,
    dtype_name,
    is_same,
    number,
    term_of,
    whole,
)

MAX_RANK = 8
Subscript = Whole | slice | Sequence[Whole | slice]
CountsAndStrides = Sequence[tuple[Integer, Integer]]


def checked_shape(shape: Any, may_infer: bool = False) -> tuple[Integer, ...]:
    if not isinstance(shape, list | tuple):
        raise KernelTypeError(f"A shape must be a list or a tuple, not {shape!r}.")
    if not 1 <= len(shape) <= MAX_RANK:
        raise KernelValueError(
            f"A shape has 1 to {MAX_RANK} dimensions, but this one has {len(shape)}."
        )
    dims = tuple(whole(dim, "A dimension") for dim in shape)
    for dim in dims:
        if isinstance(dim, int) and dim < 1 and not (may_infer and dim == -1):
            raise KernelValueError(f"A dimension must be at least 1, not {dim}.")
    return dims


def row_major(shape: Sequence[Integer]) -> tuple[Integer, ...]:
    return tuple(_product(shape[axis + 1 :]) for axis in range(len(shape)))


def _product(dims: Sequence[Integer]) -> Integer:
    return whole(math.prod(dims), "A size")


class Tensor(ExprLike):
    """Memory in one of the chip's scopes. `Tik.Tensor` declares one; indexing gives a view."""

    def __init__(
        self,
        builder: Builder,
        storage: TensorStorage,
        dtype: str,
        shape: Sequence[Integer],
        offset: Integer = 0,
        strides: Sequence[Integer] | None = None,
        stray: str = "",
    ) -> None:
        self._builder, self._storage, self._offset = builder, storage, offset
        self._dims = tuple(shape)
        self._strides = row_major(shape) if strides is None else tuple(strides)
        # An index out of range is a fault only in an instruction that runs.
        self._stray = stray
        self.dtype = dtype
        self.shape: Sequence[Any] = list(shape) if isinstance(shape, list) else self._dims

    @property
    def name(self) -> str:
        return self._storage.name

    @property
    def scope(self) -> str:
        return self._storage.memory.tik_scope

    @property
    def size(self) -> Any:
        """The number of elements: an int, or an Expr if the shape holds one."""
        return _product(self._dims)

    def __repr__(self) -> str:
        return f"Tensor({self.name}, {self.dtype}, {self.shape}, {self._storage.memory.label})"

    def __iter__(self) -> NoReturn:
        raise KernelTypeError("A Tensor cannot be iterated over.", "Index it in a for_range.")

    def _view(self, shape: Sequence[Integer], offset: Integer, **changes: Any) -> Tensor:
        fields: dict[str, Any] = {"dtype": self.dtype, "stray": self._stray} | changes
        return Tensor(self._builder, self._storage, shape=shape, offset=offset, **fields)

    @property
    def _is_dense(self) -> bool:
        axes = zip(self._dims, self._strides, row_major(self._dims), strict=True)
        return all(is_same(dim, 1) or is_same(stride, dense) for dim, stride, dense in axes)

    def _require_dense(self, what: str) -> None:
        if not self._is_dense:
            raise KernelValueError(
                f"{what} needs contiguous elements, but this slice of {self.name} has gaps.",
                "Apply it to the whole tensor, and slice the result.",
            )

    def __getitem__(self, index: Subscript) -> Tensor:
        if not isinstance(index, tuple | list):
            start, count, stray = self._select(index, self.size)
            # Programs address on past the end of a slice, so only a whole tensor's counts.
            is_whole = is_same(self._offset, 0) and is_same(self.size, self._storage.size)
            stray = self._stray or (stray if is_whole else "")
            return self._view((count,), self._offset + self._flat(start), stray=stray)
        if len(index) != len(self._dims):
            raise KernelValueError(
                f"{self.name} has {len(self._dims)} dimensions, but {len(index)} indices.",
                "Give one index for each dimension, or a single flat index.",
            )
        starts, counts, strays = zip(*map(self._select, index, self._dims), strict=True)
        steps = (start * stride for start, stride in zip(starts, self._strides, strict=True))
        stray = next(filter(None, (self._stray, *strays)), "")
        return self._view(counts, sum(steps, self._offset), strides=self._strides, stray=stray)

    def _flat(self, position: Integer) -> Integer:
        """The distance from the view's start to its element number `position`."""
        if self._is_dense:
            return position
        offset: Integer = 0
        for dim, stride in zip(self._dims[:0:-1], self._strides[:0:-1], strict=True):
            offset, position = offset + position % dim * stride, position // dim
        return offset + position * self._strides[0]

    def _select(self, index: Any, dim: Integer) -> tuple[Integer, Integer, str]:
        """The start and the length along one dimension, and what is wrong with the start."""

        def position(value: Any) -> Integer:
            at = whole(value, f"An index of {self.name}")
            return whole(at + dim, "An index") if isinstance(at, int) and at < 0 else at

        given = index.start if isinstance(index, slice) else index
        start = 0 if given is None and isinstance(index, slice) else position(given)
        # A GM tensor's declared size may be a placeholder, which bounds nothing.
        is_global = self._storage.memory is GM
        end = math.inf if is_global else dim
        is_stray = isinstance(start, int) and isinstance(end, int | float) and not 0 <= start < end
        stray = f"the index {given} of {self.name} is outside [-{dim}, {dim})" if is_stray else ""
        if not isinstance(index, slice):
            return start, 1, stray
        if index.step is not None and not is_same(index.step, 1):
            raise KernelValueError(f"A slice of {self.name} must have a step of 1.")
        stop = dim if index.stop is None else position(index.stop)
        is_placeholder = is_global and self._storage.size == 1
        if isinstance(stop, int) and isinstance(dim, int) and not is_placeholder:
            stop = min(stop, dim)
        count = whole(stop - start, "A slice's length")
        if isinstance(given, Expr) and isinstance(index.stop, Expr):
            # Unsigned ends cancel only before they are widened.
            length = whole(index.stop - given, "A slice's length")
            count = length if isinstance(length, int) and length < 2**31 else count
        return start, max(count, 0) if isinstance(count, int) else count, stray

    def __setitem__(self, index: Subscript, value: Number) -> None:
        self[index].set_as(value)

    def reshape(self, new_shape: Sequence[Whole]) -> Tensor:
        """The same bytes, in a new shape."""
        self._require_dense("reshape")
        shape = checked_shape(new_shape, may_infer=True)
        known = [dim for dim in shape if not is_same(dim, -1)]
        if len(known) == len(shape) - 1:
            shape = tuple(self.size // _product(known) if is_same(d, -1) else d for d in shape)
        size = _product(shape)
        if len(known) < len(shape) - 1 or (
            isinstance(size, int) and isinstance(self.size, int) and size != self.size
        ):
            raise KernelValueError(
                f"{self.name} has {self.size} elements, so it cannot take the shape {new_shape}."
            )
        return self._view(shape, self._offset)

    def flatten(self) -> Tensor:
        """The same bytes, in one dimension."""
        return self.reshape((self.size,))

    def reinterpret_cast_to(self, dtype: str) -> Tensor:
        """The same bytes, as another dtype."""
        dtype = dtype_name(dtype)
        old, new = ITEMSIZE[self.dtype], ITEMSIZE[dtype]
        last, offset = self._dims[-1], self._offset
        # `x[k]` is an address, from which an instruction runs on.
        is_address = is_same(self.size, 1) and not is_same(self._storage.size, 1)
        outer = [] if is_address else list(self._strides[:-1])
        if any(
            isinstance(n, int) and n * old % new for n in ([] if is_address else [last, *outer])
        ):
            raise KernelValueError(
                "Last dimension can't be divided.",
                f"A row of {self.name} is not a whole number of {dtype} elements. Reshape it.",
                exact=True,
            )
        if isinstance(offset, int) and offset * old % new:
            raise KernelValueError(
                f"This view of {self.name} starts at byte {offset * old}, inside a {dtype} element."
            )

        def scaled(n: Integer) -> Integer:
            return n * (old // new) if old >= new else n // (new // old)

        if is_address:
            return self._view((max(old // new, 1),), scaled(offset), dtype=dtype)
        shape, strides = (*self._dims[:-1], scaled(last)), (*map(scaled, outer), 1)
        return self._view(shape, scaled(offset), dtype=dtype, strides=strides)

    def _as_address(self, dtype: str) -> Tensor:
        """The view's start, in a dtype that is no wider."""
        ratio = ITEMSIZE[self.dtype] // ITEMSIZE[dtype]
        return self._view((ratio,), self._offset * ratio, dtype=dtype)

    def set_as(self, value: Number, dst_offset: int = 0, src_offset: int | None = None) -> None:
        """Write the view's first element."""
        builder = self._builder
        builder.name = "set_as"
        if not is_same(dst_offset, 0) or not (src_offset is None or is_same(src_offset, 0)):
            raise builder.error("dst_offset and src_offset are reserved.", "Index the tensor.")
        target = lanes(builder, "the tensor", self, (), is_target=True, alignment=1)
        builder.call(store_element, target, assigned_term(builder, value, self.dtype))

    def _as_expr(self) -> Expr:
        element = ElementRead(lanes(self._builder, "an element", self, (), (UB, GM), alignment=1))
        parts = [self._offset] if isinstance(self._offset, Expr) else []
        return Expr(element, self.dtype, *parts)

    def __eq__(self, other: Any) -> Any:
        # Whole tensors compare by identity, so that `tensor in tensors` works.
        if isinstance(other, Tensor) and not (is_same(self.size, 1) and is_same(other.size, 1)):
            return NotImplemented
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    __hash__ = object.__hash__


def store_element(machine: Any, target: Any, value: Any) -> None:
    machine.memory.write(target, machine.scalars.array(value, target.dtype))


def assigned_term(builder: Builder, value: Any, dtype: str) -> Term:
    """What `set_as(value)` stores in `dtype`. Between floats and integers, an element is bits."""
    if not isinstance(value, Tensor):
        return term_of(number(value, "The value"), dtype)
    element = value._as_expr()._term
    if value.dtype.startswith("float") == dtype.startswith("float"):
        return element
    return ScalarOp("bits", (element,), dtype)


def require_tensor(builder: Builder, role: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise builder.error(f"{role} must be a Tensor, not {tensor!r}.", kind=KernelTypeError)
    return tensor


def require_dtype(builder: Builder, allowed: Sequence[str], **tensors: Any) -> str:
    """The one dtype that the tensors share."""
    dtypes = {role: require_tensor(builder, role, x).dtype for role, x in tensors.items()}
    (first, dtype), *others = dtypes.items()
    for role, other in others:
        if other != dtype:
            raise builder.error(
                f"{first} is {dtype} but {role} is {other}; they must have one dtype.",
                "Convert one with vec_conv, or view it with reinterpret_cast_to.",
                KernelTypeError,
            )
    if dtype not in allowed:
        raise builder.error(f"{first} is {dtype}.", f"Use {' or '.join(allowed)}.", KernelTypeError)
    return dtype


def reach_of(axes: CountsAndStrides) -> int | None:
    """The distance from the first lane to just past the last, if it is known now."""
    reach = 1
    for count, stride in axes:
        if not isinstance(count, int) or (count > 1 and not isinstance(stride, int)):
            return None
        if count < 1:
            return 0
        reach += (count - 1) * stride if isinstance(stride, int) else 0
    return reach


def lanes(
    builder: Builder,
    role: str,
    tensor: Tensor,
    axes: CountsAndStrides,
    memories: Sequence[Memory] = (UB,),
    is_target: bool = False,
    alignment: int = BLOCK_BYTES,
    skip: Integer = 0,
    active: CountsAndStrides | None = None,
) -> Addressing:
    """An operand that starts `skip` elements into `tensor`. Only `active` lanes must fit."""
    storage = require_tensor(builder, role, tensor)._storage
    if storage.memory not in memories:
        raise builder.error(
            f"{role}, {storage.name}, is in {storage.memory.label}; it must be in "
            f"{' or '.join(memory.label for memory in memories)}.",
            "Move it there first.",
        )
    offset = whole(tensor._offset + skip, "An offset")
    terms = tuple((size_term(count), size_term(stride)) for count, stride in axes)
    alignment = 1 if storage.memory is GM else alignment
    operand = Addressing(storage, tensor.dtype, offset_term(offset), terms, is_target, alignment)
    if storage.lifetime and not storage.lifetime.is_open:
        builder.require_usable(storage)
    reach = reach_of(axes if active is None else active)
    if tensor._stray and reach and builder.frame.reach is Reach.ALWAYS:
        raise KernelError(f"{builder.name}: {tensor._stray}.")
    builder.check_address(role, operand, offset, reach)
    return operand


def view_axes(tensor: Tensor) -> list[tuple[Integer, Integer]]:
    return list(zip(tensor._dims, tensor._strides, strict=True))
