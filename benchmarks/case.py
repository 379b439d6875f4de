"""One row of the benchmark: a kernel, its inputs, and what it is compared with."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pypto_jax import Kernel

from .targets import Target

Function = Callable[..., Any]

_PERIOD = 1_048_583  # A prime, so that no two rows of an array are alike.


def normal(*shape: int, dtype: Any = np.float32, seed: int = 0, scale: float = 1.0) -> np.ndarray:
    size = math.prod(shape)
    numbers = np.random.default_rng(seed).standard_normal(min(size, _PERIOD), np.float32) * scale
    return np.resize(numbers.astype(jnp.dtype(dtype)), shape)


class Normal:
    """`normal(...)`, made only if its row is run."""

    def __init__(self, *shape: int, **options: Any) -> None:
        self.shape, self.make = shape, functools.partial(normal, *shape, **options)


@dataclasses.dataclass
class Case:
    """The kernel writes what `formula(xp, *inputs)` gives, and so does each of torch's forms."""

    kernel: Kernel | Callable[[], Kernel]  # A TIK kernel is built as part of its first call.
    dtype: str
    inputs: Sequence[np.ndarray | Normal]
    formula: Function
    torch: Sequence[Function]  # A form with a parameter `out` is given a tensor to write.
    target: Target | None = None
    name: str = ""
    updates: tuple[int, ...] = ()  # Inputs that change in place; the formula returns them first.
    call: Function = lambda kernel, inputs, outputs: kernel(*inputs, *outputs)
    is_traceable: bool = True  # Whether the formula takes jax.numpy, as well as NumPy.

    @property
    def label(self) -> str:
        name = self.name or getattr(self.kernel, "name", "")
        return f"{name} {self.dtype} {'×'.join(map(str, self.inputs[0].shape))}"

    def arrays(self) -> list[np.ndarray]:
        return [x.make() if isinstance(x, Normal) else x for x in self.inputs]

    def built(self) -> Kernel:
        return self.kernel if isinstance(self.kernel, Kernel) else self.kernel()


def with_options(**options: Any) -> Function:
    """A `Case.call` that passes these too."""
    return lambda kernel, inputs, outputs: kernel(*inputs, *outputs, **options)
