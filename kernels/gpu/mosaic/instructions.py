"""What the threads of a block can do, beyond the element-wise operations that Pallas lowers.

An array of registers has a row for each register, and a column for each thread.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# The float operations that Mosaic GPU lacks, or rounds otherwise than XLA.
FUNCTIONS = (
    *("acos", "asin", "atan", "atan2", "ceil", "cosh", "div", "expm1", "floor", "log1p", "mul"),
    *("pow", "sinh", "sqrt", "tan"),
)


class Addresses(NamedTuple):
    """Access `k` is to `run` elements of `memory` from `base[k] + offsets[k]` on, where `mask[k]`.

    `base` may be one register for all accesses. Each access is aligned to its size.
    """

    memory: Any
    dtype: np.dtype
    base: Any
    offsets: np.ndarray
    mask: Any = None
    run: int = 1


class InstructionSet(abc.ABC):
    """`columns` is how many of the block's `threads` one array of registers covers."""

    def __init__(self, threads: int, columns: int) -> None:
        self.threads, self.columns = threads, columns

    def spread(self, x: Any, count: int) -> Any:
        """A scalar in `count` registers. An array of as many stays as it is."""
        return jnp.broadcast_to(x, (count, self.columns))

    def take(self, x: Any, order: Any) -> Any:
        order = np.asarray(order).reshape(-1)
        return x if np.array_equal(order, np.arange(len(x))) else self.pick([x], order)

    @abc.abstractmethod
    def pick(self, arrays: Sequence[Any], order: np.ndarray) -> Any:
        """Some of the arrays' registers, which are numbered end to end."""

    @abc.abstractmethod
    def thread(self) -> Any:
        """One register with each thread's number."""

    @abc.abstractmethod
    def table(self, numbers: np.ndarray) -> Any:
        """A register for each int32 constant."""

    @abc.abstractmethod
    def scalar(self, x: Any) -> Any:
        """One register that is the same in every thread, as a scalar."""

    @abc.abstractmethod
    def carried(self, x: Any) -> Any:
        """Registers, in a form that a loop or a branch can hand on."""

    @abc.abstractmethod
    def function(self, name: str, *args: Any) -> Any:
        """One of the FUNCTIONS, of fp32 registers or scalars."""

    @abc.abstractmethod
    def shuffle(self, x: Any, bit: int) -> Any:
        """The registers of the thread of the same warp whose number differs in one bit."""

    @abc.abstractmethod
    def barrier(self) -> None:
        """Wait for all threads, and see what they have stored."""

    @abc.abstractmethod
    def load(self, at: Addresses) -> Any:
        """Lanes in their register dtype; zero where the mask is off."""

    @abc.abstractmethod
    def store(self, at: Addresses, lanes: Any) -> None: ...

    @abc.abstractmethod
    def copy(self, source: Addresses, target: Addresses) -> None:
        """Start to copy from global to shared memory; zeros where the source's mask is off."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Wait for this thread's copies."""

    @abc.abstractmethod
    def pack(self, x: Any, dtype: np.dtype) -> Any:
        """Neighbouring lanes of a narrow dtype, as 32-bit words."""

    @abc.abstractmethod
    def matrices(self, rows: Addresses, transposed: bool) -> Any:
        """PTX's `ldmatrix.x4`: four words for each address."""

    @abc.abstractmethod
    def multiply(
        self, dtype: np.dtype, sums: Any, a: Any, b: Any, a_words: np.ndarray, b_words: np.ndarray
    ) -> Any:
        """PTX's `mma.m16n8` on each four `sums`, with four words of `a` and two of `b`."""
