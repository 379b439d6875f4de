"""Use-def chains: the loads and computations of the one op that made a stored value."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..ir.program import Compute, Load, Mask, Operand, Statement
from ..ir.scalars import Value


class Origin(NamedTuple):
    """Each list has the last statement first."""

    loads: list[Load]
    computes: list[Compute]
    masks: list[Mask]

    @property
    def tiles(self) -> list[Load]:
        """The loads of more than a scalar."""
        return [load for load in self.loads if load.window.shape]


class Origins:
    def __init__(self, statements: Iterable[Statement]) -> None:
        self._makers = {value: s for s in statements for value in s.defines}

    def of(self, operand: Operand) -> Origin:
        found: dict[Statement, None] = {}
        pending = [operand]
        while pending:
            value = pending.pop()
            if (
                isinstance(value, Value)
                and (maker := self._makers.get(value))
                and maker not in found
            ):
                found[maker] = None
                # A scalar that is an operand of an array op was made by another op.
                arrays = () if isinstance(maker, Load) else maker.operands
                pending += [
                    x for x in arrays if isinstance(x, Value) and (x.shape or not value.shape)
                ]
        kinds: list[Any] = [[s for s in found if isinstance(s, k)] for k in (Load, Compute, Mask)]
        return Origin(*kinds)
