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
from ..tracing.ir.errors import KernelError
from ..tracing.ir.fingerprint import fingerprint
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
        self._expected: list[np.ndarray] | None = None

    def _private(self, signature: Signature, sources: Sequence[Source]) -> list[Source]:
        """A source for each parameter, which a run is free to overwrite."""
        found: list[Source] = []
        for position, k in enumerate(signature.parameters):
            source, is_written = sources[k], position in signature.function.updates
            if isinstance(source, Host):
                array = source.array.copy() if is_written else source.array
                found.append(Host(source.name, array, array))
                continue
            with width_for(source.dtype):
                data = self._random(source) if isinstance(source, Described) else source.array
                data = data[...] if isinstance(source, Mutable) else data
                data = jax.block_until_ready(jnp.copy(data)) if is_written else data
            found.append(Immutable(source.name, data, data))
        return found

    def _random(self, source: Source) -> jax.Array:
        """Zeros would hide most faults. Wider integers may be places, where only 0 is safe."""
        key = source.name, source.shape, source.dtype
        if key not in self._made_up:
            numbers = np.random.default_rng(len(self._made_up)).random(source.shape, np.float32)
            scale = 1 if is_float(source.dtype) else 8 * (source.dtype.itemsize == 1)
            self._made_up[key] = jnp.asarray(np.asarray(numbers * scale).astype(source.dtype))
        return self._made_up[key]

    def mismatch(self, signature: Signature, sources: Sequence[Source]) -> str | None:
        """How this candidate's results differ from the expected ones, if they do."""
        program, private = signature.program, self._private(signature, sources)
        results = running.run(signature.function, private, _copied, running.Use.DONATE)
        if self._expected is None:
            self._expected = results
        if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in self._expected]:
            return "its results have other shapes or dtypes"
        # Tiles change where values are rounded, in the narrowest dtype that the kernel holds.
        loosest = max((TOLERANCES.get(b.dtype.name, 0) for b in reads(program.body)), default=0)
        for buffer, got, expected in zip(program.outputs, results, self._expected, strict=False):
            own = TOLERANCES.get(got.dtype.name)
            differs, _ = compared(got, expected, own and 2 * max(own, loosest), None)
            if differs.any():
                name = f"`{buffer.name}`" if buffer.name else "its result"
                return f"{differs.sum():,} of the {differs.size:,} elements of {name} differ"
        return None

    def seconds(self, signature: Signature, sources: Sequence[Source]) -> float:
        """The least time of a round of calls."""
        times: list[float] = []
        while sum(times) < SECONDS_IN_A_ROUND and len(times) < MAX_CALLS_IN_A_ROUND:
            private, start = self._private(signature, sources), time.perf_counter()
            running.run(signature.function, private, jax.block_until_ready, running.Use.DONATE)
            times.append(time.perf_counter() - start)
        return min(times)


def _copied(outputs: Sequence[Any]) -> list[np.ndarray]:
    return list(map(np.array, outputs))


def require_concrete(sources: Sequence[Source]) -> None:
    if not checking.can_check(sources):
        raise KernelError(
            "Candidates run on real data, but JAX is tracing.",
            "Call `tune` outside jax.jit, grad and vmap.",
        )


def computation(signature: Signature, sources: Sequence[Source]) -> Any:
    """Equal for calls that differ in nothing but their TileShapes, so give the same values."""
    key = fingerprint(signature.program, with_tiles=False) or object()
    given = (s.original for s in sources if not isinstance(s, Described))
    return key, *(
        x.tobytes() if isinstance(x, np.ndarray | np.generic) and x.size < 2**10 else id(x)
        for x in given
    )
