"""Run a kernel's candidates on private copies of the arguments, to compare and time them."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._call import checking, running
from .._call.signatures import Signature
from .._call.sources import Host, Immutable, Mutable, Source
from ..tracing.ir.effects import reads
from ..tracing.ir.errors import KernelError, KernelValueError
from ..tracing.ir.fingerprint import fingerprint
from ..tracing.ir.program import Program
from ..tracing.jaxprs.dtypes import is_float, width_for
from .comparison import TOLERANCES, compared

# Each candidate is timed this often, in turn with the others, for about this long each time.
ROUNDS, SECONDS_IN_A_ROUND, MAX_CALLS_IN_A_ROUND = 3, 0.03, 30


class Described(Source):
    """A ShapeDtypeStruct that stands for an array whose values are not known."""

    @property
    def identity(self) -> Hashable:
        return id(self)


class Runner:
    """The first candidate to run gives the values that the others must match."""

    def __init__(self) -> None:
        self._made_up: dict[Hashable, jax.Array] = {}
        self._expected: list[list[np.ndarray]] = []

    def _private(
        self, signature: Signature, sources: Sequence[Source], poisons: bool = False
    ) -> list[Source]:
        """A source for each parameter, which a run is free to overwrite."""
        found: list[Source] = []
        read = reads(signature.program.body) if poisons else ()
        for position, k in enumerate(signature.parameters):
            source, is_written = sources[k], position in signature.function.updates
            spoils, is_read = poisons and is_written, signature.inputs[position] in read
            if isinstance(source, Host):
                array = source.array.copy() if is_written else source.array
                array = _poisoned(array, is_read) if spoils else array
                found.append(Host(source.name, array, array))
                continue
            with width_for(source.dtype):
                data = self._random(source) if isinstance(source, Described) else source.array
                data = data[...] if isinstance(source, Mutable) else data
                data = jnp.asarray(_poisoned(np.asarray(data), is_read)) if spoils else data
                data = jax.block_until_ready(jnp.copy(data)) if is_written else data
            found.append(Immutable(source.name, data, data))
        return found

    def _random(self, source: Source) -> jax.Array:
        """Zeros would hide most faults. Wider integers are never read: see `require_comparable`."""
        key = source.name, source.shape, source.dtype
        if key not in self._made_up:
            numbers = np.random.default_rng(len(self._made_up)).random(source.shape, np.float32)
            scale = 1 if is_float(source.dtype) else 8 * (source.dtype.itemsize == 1)
            self._made_up[key] = jnp.asarray(np.asarray(numbers * scale).astype(source.dtype))
        return self._made_up[key]

    def mismatch(self, signature: Signature, sources: Sequence[Source]) -> str | None:
        """How this candidate's results differ from the expected ones, if they do.

        An output may hold the answer already, so there is a second run from poisoned outputs.
        """
        function = signature.function
        starts = (self._private(signature, sources, poisons) for poisons in (False, True))
        runs = [running.run(function, private, _copied, running.Use.DONATE) for private in starts]
        self._expected = self._expected or runs
        pairs = zip(runs, self._expected, strict=True)
        return next(filter(None, (_difference(signature.program, *pair) for pair in pairs)), None)

    def seconds(self, signature: Signature, sources: Sequence[Source]) -> float:
        """The least time of a round of calls."""
        times: list[float] = []
        while sum(times) < SECONDS_IN_A_ROUND and len(times) < MAX_CALLS_IN_A_ROUND:
            private, start = self._private(signature, sources), time.perf_counter()
            running.run(signature.function, private, jax.block_until_ready, running.Use.DONATE)
            times.append(time.perf_counter() - start)
        return min(times)


def _poisoned(array: np.ndarray, is_read: bool) -> np.ndarray:
    """Other values. What is read must stay usable: a NaN would spread, and an index go astray."""
    if not is_float(array.dtype):
        return array.copy() if is_read else np.asarray(~array)
    if is_read:
        return np.asarray(np.random.default_rng(0).random(array.shape) + 0.5).astype(array.dtype)
    return np.full(array.shape, np.nan).astype(array.dtype)


def _difference(
    program: Program, results: Sequence[np.ndarray], wanted: Sequence[np.ndarray]
) -> str | None:
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in wanted]:
        return "its results have other shapes or dtypes"
    # Tiles change where values are rounded, in the narrowest dtype that the kernel holds.
    loosest = max((TOLERANCES.get(b.dtype.name, 0) for b in reads(program.body)), default=0)
    for buffer, got, expected in zip(program.outputs, results, wanted, strict=False):
        own = TOLERANCES.get(got.dtype.name)
        differs, _ = compared(got, expected, own and 2 * max(own, loosest), None)
        if differs.any():
            name = f"`{buffer.name}`" if buffer.name else "its result"
            return f"{differs.sum():,} of the {differs.size:,} elements of {name} differ"
    return None


def _copied(outputs: Sequence[Any]) -> list[np.ndarray]:
    return list(map(np.array, outputs))


def require_comparable(signature: Signature, sources: Sequence[Source]) -> None:
    if not checking.can_check(sources):
        raise KernelError(
            "Candidates run on real data, but JAX is tracing.",
            "Call `tune` outside jax.jit, grad and vmap.",
        )
    read = reads(signature.program.body)
    for buffer, source in zip(signature.inputs, signature.supplied(sources), strict=True):
        may_be_places = source.dtype.kind in "iu" and source.dtype.itemsize > 1
        if isinstance(source, Described) and may_be_places and buffer in read:
            raise KernelValueError(
                f"Candidates cannot be compared without the values of `{source.name}`: integers "
                "may be lengths or places, which cannot be made up.",
                f"Pass a real array for `{source.name}`.",
            )


def computation(signature: Signature, sources: Sequence[Source]) -> Any:
    """Equal for calls that differ in nothing but their TileShapes, so give the same values."""
    key = fingerprint(signature.program, with_tiles=False) or object()
    given = (s.original for s in sources if not isinstance(s, Described))
    return key, *(
        x.tobytes() if isinstance(x, np.ndarray | np.generic) and x.size < 2**10 else id(x)
        for x in given
    )
