"""Symbolic integers as JAX values, each in the narrowest type that cannot wrap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ..ir.arithmetic import MachineArithmetic
from ..ir.scalars import Atom, Index, Value, fits_int32, symbol
from ..jaxprs.dtypes import constant, width_for

Lookup = Callable[[Value], Any]


def index_dtype(*indices: Index) -> np.dtype:
    return np.dtype(np.int32 if all(map(fits_int32, indices)) else np.int64)


def repeat(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    """`lax.fori_loop` from 0, with a counter that is int32 whatever the x64 setting."""

    def advance(carry: tuple[Any, Any], _: None) -> tuple[Any, None]:
        return (carry[0] + np.int32(1), step(*carry)), None

    return lax.scan(advance, (np.int32(0), state), length=count)[0][1]


def evaluate(
    index: Index, lookup: Lookup, dtype: DTypeLike | None = None, memo: dict | None = None
) -> Any:
    """`index` as a 0-d array, of `dtype` if given. `lookup` supplies each Value."""
    memo = {} if memo is None else memo
    exact = index_dtype(index)
    dtype = exact if dtype is None else np.dtype(dtype)
    if isinstance(index, int):
        return constant(index, dtype)
    if index not in memo:
        total: Any = None
        # Partial sums may wrap: two's complement makes the final sum right all the same.
        for atom, weight in index.terms.items():
            term = _convert(_atom(atom, lookup, memo), exact)
            with width_for(exact):
                term = term if weight == 1 else lax.mul(term, constant(weight, exact))
                total = term if total is None else lax.add(total, term)
        with width_for(exact):
            memo[index] = lax.add(total, constant(index.const, exact)) if index.const else total
    return _convert(memo[index], dtype)


def _convert(x: Array, dtype: np.dtype) -> Array:
    if x.dtype == dtype:
        return x
    with width_for(x.dtype, dtype):
        return lax.convert_element_type(x, dtype)


def _atom(atom: Atom, lookup: Lookup, memo: dict) -> Any:
    if isinstance(atom, Value):
        return lookup(atom)
    if atom not in memo:
        dtype = index_dtype(symbol(atom), *atom.args)
        args = [evaluate(arg, lookup, dtype, memo) for arg in atom.args]
        with width_for(dtype):
            memo[atom] = _InJax(dtype).apply(atom, *args)
    return memo[atom]


class _InJax(MachineArithmetic):
    minimum, maximum = staticmethod(lax.min), staticmethod(lax.max)

    def __init__(self, dtype: np.dtype) -> None:
        self.is_zero = lambda x: lax.eq(x, dtype.type(0))
        self.as_number = lambda condition: condition.astype(dtype)

    def select(self, condition: Any, a: Any, b: Any) -> Any:
        return lax.select(condition, a, b)

    def truncated(self, op: str, a: Any, b: Any, is_signed: bool) -> Any:
        return lax.div(a, b) if op == "floordiv" else lax.rem(a, b)
