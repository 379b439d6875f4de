"""The table of instructions, from which Tik's methods and the reference page are made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..._ascend.chips import GENERATIONS, ITEMSIZE, Chip
from ...tracing.ir.errors import KernelTypeError
from .._elaborate.sweeps import run_function
from .._record.builder import Builder
from .._record.expr import Number, number, term_of
from .._record.scalar import Scalar
from .._tree import Addressing, Typed

ALL = tuple(ITEMSIZE)
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
CUBE = "Matrix unit"
_NEED_L1 = ("load3dv1", "vbi")
Record = TypeVar("Record", bound=Callable[..., Any])


class Instruction(NamedTuple):
    """`record(builder, ...)` checks one call and records it.

    `support` gives, for each dtype, the first chip generation that has the instruction, and
    `last` is the last that has it.
    """

    name: str
    group: str
    record: Callable[..., Any]
    summary: str
    support: dict[str, str]
    unconfirmed: str
    last: str

    def is_on(self, chip: Chip) -> bool:
        """Whether the chip has the unit that runs it, and has not dropped it."""
        is_dropped = GENERATIONS.index(chip.generation) > GENERATIONS.index(self.last)
        return not is_dropped and bool(chip.l1 or not (self.group == CUBE or self.name in _NEED_L1))

    def dtypes_on(self, chip: Chip) -> list[str]:
        return [
            dtype
            for dtype, first in self.support.items()
            if self.is_on(chip) and (chip.has(first) or self.name in chip.also)
            if chip.has_float32 or dtype != "float32"
        ]


INSTRUCTIONS: dict[str, Instruction] = {}

# Real programs call these, but no published description is enough to implement them from.
UNIMPLEMENTED = ("call_module", "emit", "scope_attr")


def since(generation: str, dtypes: Sequence[str]) -> dict[str, str]:
    return dict.fromkeys(dtypes, generation)


def instruction(
    group: str,
    support: Sequence[str] | dict[str, str] = ALL,
    name: str = "",
    summary: str = "",
    unconfirmed: str = "",
    last: str = GENERATIONS[-1],
) -> Callable[[Record], Record]:
    """Declare an instruction. Its name and summary default to the function's own."""

    def declare(record: Record) -> Record:
        text = summary or " ".join((record.__doc__ or "").split())
        first = support if isinstance(support, dict) else since("310", support)
        own = name or record.__name__
        INSTRUCTIONS[own] = Instruction(own, group, record, text, first, unconfirmed, last)
        return record

    return declare


def apply(
    t: Builder, function: Callable[..., Any], dst: Addressing, *sources: Any, **fixed: Any
) -> None:
    """Record `dst = function(*sources, **fixed)`. Each operand's first axis is the repeats."""
    t.call(run_function, function, tuple(fixed.items()), dst, *sources)


def scalar_operand(t: Builder, role: str, value: Number, dtype: str, also: str = "") -> Typed:
    """An immediate, Scalar or Expr, rounded to `dtype`. A Scalar may `also` be of that type."""
    are_integers = isinstance(value, Scalar) and "int" in value.dtype and "int" in dtype
    if isinstance(value, Scalar) and value.dtype not in (dtype, also) and not are_integers:
        raise t.error(
            f"{role} is a {value.dtype} Scalar, but the tensors are {dtype}.",
            "Convert it with scalar_conv.",
            KernelTypeError,
        )
    dtype = value.dtype if isinstance(value, Scalar) and value.dtype == also else dtype
    return Typed(term_of(number(value, f"{t.name}: {role}"), dtype), dtype)
