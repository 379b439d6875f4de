"""Scalar, InputScalar and ScalarArray."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..._ascend.chips import SCALARS
from ...tracing.ir.errors import KernelError, KernelTypeError, user_location
from .._tree import (
    Addressing,
    Allocate,
    Assign,
    Assigned,
    ElementRead,
    TensorStorage,
    Term,
    Variable,
)
from .allocation import checked_name
from .builder import Builder, offset_term
from .expr import Expr, Number, Whole, dtype_name, immediate, whole
from .tensor import assigned_term, store_element

MAX_SCALAR_ARRAY = 2**16


class Scalar(Expr):
    """A mutable register. `Tik.Scalar` declares one."""

    def __init__(
        self, builder: Builder, place: Variable | ElementRead, dtype: str, name: str
    ) -> None:
        super().__init__(place, dtype)
        self._builder, self._place, self.name = builder, place, name
        self._has_value = True

    def set_as(self, value: Number, src_offset: None = None) -> None:
        """Assign an immediate, a Scalar, an Expr or a tensor's first element."""
        self._builder.name = "set_as"
        if src_offset is not None:
            raise self._builder.error("src_offset is reserved.", "Index the tensor.")
        self._assign(assigned_term(self._builder, value, self.dtype))

    def _assign(self, value: Term) -> None:
        target = self._target()
        if isinstance(target, Addressing):
            self._builder.call(store_element, target, value)
            return
        is_initial, self._has_value = not self._has_value, True
        self._builder.add(Assign(user_location(), target.variable, value, False, is_initial))

    def _target(self) -> Assigned | Addressing:
        place = self._place
        if isinstance(place, Variable):
            return Assigned(place)
        return place.lanes._replace(is_target=True)


class InputScalar(Scalar):
    """A read-only argument of the kernel. `Tik.InputScalar` declares one."""

    def _target(self) -> Assigned | Addressing:
        raise KernelError(
            f"The InputScalar {self.name} is read-only.",
            "Copy it into a Scalar, with init_value, and change that.",
        )


class ScalarArray:
    """Scalars that can be indexed at run time. `Tik.ScalarArray` declares one."""

    def __init__(self, builder: Builder, dtype: str, length: Any, name: str, value: Any) -> None:
        self.dtype, self.name = dtype_name(dtype), checked_name(name)
        self.length = builder.fixed("length", length, 1, MAX_SCALAR_ARRAY)
        self._builder, where = builder, user_location()
        self._storage = TensorStorage(
            name, dtype, SCALARS, self.length, where, builder.frame.lifetime
        )
        builder.add(Allocate(where, self._storage, self.length))
        if value is not None:
            self.set_as(value)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Scalar]:
        return (self[k] for k in range(self.length))

    def __getitem__(self, index: Whole) -> Scalar:
        at = whole(index, f"An index of {self.name}")
        at = at + self.length if isinstance(at, int) and at < 0 else at
        place = Addressing(self._storage, self.dtype, offset_term(at))
        self._builder.name = "ScalarArray"
        self._builder.check_address("the index", place, at, 1)
        return Scalar(self._builder, ElementRead(place), self.dtype, self.name)

    def __setitem__(self, index: Whole, value: Number) -> None:
        self[index].set_as(value)

    def set_as(self, value: Number | Sequence[Number]) -> None:
        """Give every Scalar one value, or each its own from a list."""
        if not isinstance(value, list | tuple):
            axis = (immediate(self.length, "int64"), immediate(1, "int64"))
            every = Addressing(self._storage, self.dtype, offset_term(0), (axis,), is_target=True)
            self._builder.call(
                store_element, every, assigned_term(self._builder, value, self.dtype)
            )
            return
        if len(value) != self.length:
            raise KernelTypeError(f"{self.name} holds {self.length} values, not {len(value)}.")
        for scalar, each in zip(self, value, strict=True):
            scalar.set_as(each)


def declare_scalar(builder: Builder, dtype: str, name: str, init_value: Any) -> Scalar:
    variable = Variable(checked_name(name), dtype_name(dtype), builder.frame.lifetime)
    value = assigned_term(builder, 0 if init_value is None else init_value, variable.dtype)
    builder.add(Assign(user_location(), variable, value, declares=True, is_initial=True))
    scalar = Scalar(builder, variable, variable.dtype, name)
    scalar._has_value = init_value is not None
    if init_value is None:
        builder.unset[variable] = user_location()
    return scalar


def require_scalar(builder: Builder, role: str, value: Any) -> Scalar:
    if not isinstance(value, Scalar):
        raise builder.error(f"{role} must be a Scalar, not {value!r}.", kind=KernelTypeError)
    return value
