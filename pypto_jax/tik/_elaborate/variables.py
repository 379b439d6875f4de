"""What each Scalar holds at the point being elaborated. Only carried ones take a register."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...tracing.ir import scalars
from ...tracing.ir.program import REGISTER, Buffer, Load, Statement, Store, Window
from ...tracing.ir.scalars import Index, IndexExpr, Value
from ...tracing.record.recorder import Recorder
from .._tree import Variable
from .arithmetic import ScalarArithmetic, ScalarValue


class InRegister(NamedTuple):
    """An integer that must be loaded, but whose range is known."""

    lo: int
    hi: int


# A Variable that is absent is in its register.
Known = dict[Variable, ScalarValue | InRegister]


class Variables:
    def __init__(self, recorder: Recorder, arithmetic: ScalarArithmetic) -> None:
        self._recorder, self._arithmetic = recorder, arithmetic
        self.known: Known = {}
        self._registers: dict[Variable, Buffer] = {}
        # Stores that are placed only if the register is ever loaded.
        self._deferred: dict[Variable, list[tuple[list[Statement], Store]]] = {}
        self._loaded: set[Variable] = set()

    def _buffer(self, variable: Variable) -> Buffer:
        if variable not in self._registers:
            dtype = np.dtype(variable.dtype)
            self._registers[variable] = Buffer(variable.name, (), dtype, REGISTER)
        return self._registers[variable]

    def register(self, variable: Variable) -> Buffer:
        """The variable's register, which from now on always holds its value."""
        self._loaded.add(variable)
        for place, store in self._deferred.pop(variable, ()):
            place.append(store)
        return self._buffer(variable)

    def get(self, variable: Variable) -> ScalarValue:
        held = self.known.get(variable)
        if held is None or isinstance(held, InRegister):
            value = Value((), variable.dtype, held, variable.name)
            window = Window.whole(self.register(variable))
            self._recorder.emit(Load(self._recorder.site(), value, window))
            held = self.known[variable] = self._arithmetic.number(value)
        return held

    def set(self, variable: Variable, value: ScalarValue) -> None:
        value = self.known[variable] = self._arithmetic.convert(value, variable.dtype)
        stored = np.array(value, variable.dtype) if isinstance(value, float) else value
        store = Store(self._recorder.site(), Window.whole(self._buffer(variable)), stored)
        if variable in self._loaded:
            self._recorder.emit(store)
        else:
            place = self._recorder.region.reserve()
            self._deferred.setdefault(variable, []).append((place, store))

    def merge(
        self, condition: Index, before: Known, arms: list[Known], set_: list[Variable]
    ) -> None:
        """Continue after a branch whose arms may assign `set_`."""
        self.known = dict(before)
        for variable in set_:
            a, b = (arm.get(variable) for arm in arms)
            self.known.pop(variable, None)
            if (
                isinstance(a, int | IndexExpr)
                and isinstance(b, int | IndexExpr)
                and self._are_visible(a, b)
            ):
                self.known[variable] = self._recorder.shallow(scalars.select(condition, a, b))
            elif isinstance(a, int | IndexExpr | InRegister) and isinstance(
                b, int | IndexExpr | InRegister
            ):
                ends = [*_range(a), *_range(b)]
                self.known[variable] = InRegister(min(ends), max(ends))

    def _are_visible(self, *indices: Index) -> bool:
        return all(self._recorder._home(value).is_open for value in scalars.values_in(*indices))


def _range(held: Index | InRegister) -> tuple[int, int]:
    return held if isinstance(held, InRegister) else scalars.bounds(held)
