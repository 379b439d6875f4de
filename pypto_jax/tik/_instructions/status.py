"""The core's overflow flag."""

from __future__ import annotations

from typing import Any

from ...tracing.ir.errors import KernelTypeError
from .._elaborate.machine import Machine
from .._record.builder import Builder, offset_term
from .._record.expr import Whole, term_of
from .._record.scalar import Scalar, require_scalar
from .._record.tensor import store_element
from .._tree import (
    ZERO,
    Addressing,
    Command,
    Commands,
    ElementRead,
    InstructionCall,
    TensorStorage,
    map_blocks,
)
from .declare import instruction, since

GROUP = "Scalars"
_SUPPORT = since("910", ["uint64"])


def _flag(t: Builder, is_target: bool = False) -> Addressing:
    is_new = "overflow" not in t.registers
    lane = Addressing(t.register("overflow", "int32", 1), "int32", offset_term(0), is_target=True)
    if is_new:
        t.prologue.append(InstructionCall(lane.storage.where, t.name, store_element, (lane, ZERO)))
    return lane._replace(is_target=is_target)


@instruction(
    GROUP,
    _SUPPORT,
    unconfirmed="Which events set the flag. On the chip it outlives a kernel; here each run starts "
    "with 0.",
)
def get_overflow_status(t: Builder, dst: Scalar) -> None:
    """`dst` is 1 if this core's float arithmetic has overflowed or been invalid, else 0."""
    if require_scalar(t, "dst", dst).dtype != "uint64":
        raise t.error(f"dst is {dst.dtype}.", "Use a uint64 Scalar.", KernelTypeError)
    t.reads_overflow = True
    dst._assign(ElementRead(_flag(t)))


@instruction(GROUP, _SUPPORT)
def set_overflow_status(t: Builder, status: Whole) -> None:
    """Set this core's overflow flag; 0 clears it."""
    t.call(store_element, _flag(t, True), term_of(t.parameter("status", status, 0, 1)))


def _may_have_overflowed(machine: Machine, flag: Any) -> None:
    """Nothing. Its operand tells the passes over the tree that the flag may have changed."""


def with_overflow_marks(nodes: Commands, flag: TensorStorage) -> Commands:
    marked: list[Command] = []
    lane = Addressing(flag, "int32", offset_term(0), is_target=True)
    for node in nodes:
        marked.append(map_blocks(node, lambda block: with_overflow_marks(block, flag)))
        if isinstance(node, InstructionCall):
            marked.append(InstructionCall(node.where, node.name, _may_have_overflowed, (lane,)))
    return tuple(marked)
