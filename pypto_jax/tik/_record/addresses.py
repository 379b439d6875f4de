"""TensorAddrList: addresses of arrays that the caller passes as a list.

All such arrays lie side by side in one GM tensor. An address holds the byte at which its array
starts there, and in its upper half the byte at which it ends.
"""

from __future__ import annotations

from ..._ascend.chips import GM, ITEMSIZE, UB
from ...tracing.ir.errors import KernelTypeError, KernelValueError
from .builder import Builder
from .expr import Expr, Integer, Whole, whole
from .tensor import Tensor, require_tensor

END_SHIFT = 31


class TensorAddrList:
    """GM addresses, in GM or UB. `Tik.TensorAddrList` declares one."""

    def __init__(self, table: Tensor) -> None:
        if table._storage.memory not in (GM, UB):
            raise KernelValueError("A TensorAddrList is in tik.scope_gm or tik.scope_ubuf.")
        self._table, self.name, self.scope, self.size = table, table.name, table.scope, table.size

    def __repr__(self) -> str:
        return f"TensorAddrList({self.name}, {self.size}, {self._table._storage.memory.label})"

    def __getitem__(self, index: Whole | slice) -> TensorAddrList:
        return TensorAddrList(self._table[index])

    @property
    def value(self) -> Address:
        """The first address, which stands as the GM operand of `data_move`."""
        if self._table._storage.memory is not UB:
            raise KernelValueError(
                f"The addresses in {self.name} cannot be used while they are in GM.",
                "Copy them to a TensorAddrList in UB, with data_move.",
            )
        return Address(self._table._as_expr(), 0)


class Address:
    """`address + n` lies `n` elements of the move's other operand further on."""

    def __init__(self, entry: Expr, skip: Integer) -> None:
        self._entry, self._skip = entry, skip

    def __add__(self, elements: Whole) -> Address:
        return Address(self._entry, self._skip + whole(elements, "An address's offset"))

    __radd__ = __add__

    def __sub__(self, elements: Whole) -> Address:
        return self + -whole(elements, "An address's offset")


Movable = Tensor | TensorAddrList | Address


class PointedAt(Tensor):
    """The memory at an Address, whose array ends at the byte `_end`."""

    def __init__(self, builder: Builder, address: Address, dtype: str) -> None:
        start = (address._entry & 2**END_SHIFT - 1) // ITEMSIZE[dtype]
        super().__init__(builder, builder.pointed_at, dtype, (1,), start + address._skip)
        self._end = address._entry >> END_SHIFT


def resolved(builder: Builder, dst: Movable, src: Movable) -> tuple[Tensor, Tensor]:
    """The operands of a move, as tensors."""
    if isinstance(dst, TensorAddrList) and isinstance(src, TensorAddrList):
        return dst._table, src._table
    if isinstance(dst, TensorAddrList) or isinstance(src, TensorAddrList):
        raise builder.error(
            "a TensorAddrList moves only to and from another.",
            "For the memory that an entry points at, pass addresses[i].value.",
            KernelTypeError,
        )
    if isinstance(dst, Address):
        dst = PointedAt(builder, dst, require_tensor(builder, "src", src).dtype)
    if isinstance(src, Address):
        src = PointedAt(builder, src, require_tensor(builder, "dst", dst).dtype)
    return dst, src
