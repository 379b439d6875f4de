"""Compare a kernel's intermediate tensors with expected values, in the order that it makes them."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from .._call import running
from .._call.functions import function_of
from .._call.sources import snapshots
from .._tuning.comparison import as_numpy, compared, mismatch_of
from ..tracing.ir import program as ir
from ..tracing.ir import scalars
from ..tracing.ir.errors import KernelValueError, Location
from ._matches import concrete_call

Key = str | int
# A loop's name, and its variable.
Loops = Sequence[tuple[str, scalars.Index]]


def assert_intermediates(
    kernel: Callable[..., Any],
    expected: Mapping[Key, Any],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Assert that tensors inside `kernel(*args, **kwargs)` take the `expected` values.

    A key is the name that a line assigns to, a tensor's own name, or a line's number. A value is an
    array, or a function that takes loop variables by name and gives that iteration's tile, or None.
    The failure names the first line and iteration that departs. No argument changes.
    """
    __tracebackhide__ = True
    _, signature, sources = concrete_call("assert_intermediates", kernel, args, kwargs)
    program = signature.program
    comparer = _Comparer(expected, rtol, atol, ir.valid_extents(program.body))
    watched = replace(program, body=tuple(comparer.block(program.body, [])))
    function = function_of(watched, frozenset({"forward"}), signature.settings.cpu, False)
    supplied = snapshots(signature.supplied(sources))
    running.run(function, supplied, jax.block_until_ready, running.Use.READ)
    jax.effects_barrier()
    if comparer.failure is not None:
        raise comparer.failure
    for key in (key for key in expected if key not in comparer.compared):
        raise KernelValueError(
            f"This call of {program.name} computes no tensor {key!r} to compare.",
            "Give a name that one of its lines assigns to, or the number of such a line.",
        )


@dataclass
class _Comparer:
    expected: Mapping[Key, Any]
    rtol: float | None
    atol: float | None
    extents: Mapping[ir.Store, tuple[scalars.Index, ...]]
    compared: set[Key] = field(default_factory=set)
    failure: Exception | None = None

    def block(self, block: ir.Block, loops: Loops) -> Iterator[ir.Statement]:
        """With a comparison after the last store of each source statement that is watched."""
        stores = [s for s in block if isinstance(s, ir.Store) and s.window.shape]
        stores = [s for s in stores if s.window.buffer.scope.level is not ir.Level.SCALAR]
        starts = [_statement_at(store.site.where)[0] for store in stores]
        last = {s for s, a, b in zip(stores, starts, [*starts[1:], None], strict=False) if a != b}
        for s in block:
            inner = loops
            if isinstance(s, ir.For):
                name = "core" if s.kind == "cores" else s.index.name
                inner = [*loops, (name, s.start + s.step * scalars.symbol(s.index))]
            yield s.with_blocks([tuple(self.block(part, inner)) for part in s.blocks])
            if isinstance(s, ir.Store) and s in last:
                yield from self._comparisons(s, loops)

    def _comparisons(self, store: ir.Store, loops: Loops) -> Iterator[ir.Statement]:
        start, names = _statement_at(store.site.where)
        window = store.window
        for key in self.expected.keys() & {start.line, window.buffer.name, *names}:
            tile = scalars.Value(window.shape, window.buffer.dtype)
            show = functools.partial(self._compare, key, start, [name for name, _ in loops])
            yield ir.Load(store.site, tile, window)
            yield ir.Print(store.site, show, (tile, *self.extents[store], *(i for _, i in loops)))

    def _compare(self, key: Key, where: Location, loops: list[str], tile: Any, *ints: Any) -> None:
        if self.failure is not None:
            return
        numbers, tile = list(map(int, ints)), np.asarray(tile)
        got = tile[tuple(map(slice, numbers[: tile.ndim]))]
        indices = dict(zip(loops, numbers[tile.ndim :], strict=True))
        try:
            problem = self._problem(key, got, indices)
        except Exception as error:  # The user's function runs inside the kernel's.
            self.failure = error
            return
        if problem:
            when = ", ".join(f"{name} = {number}" for name, number in indices.items())
            head = f"This is the first line to depart{f', at {when}' if when else ''}:"
            self.failure = AssertionError(f"{head}\n{where.quote()}\n{problem}")

    def _problem(self, key: Key, got: np.ndarray, indices: dict[str, int]) -> str | None:
        wanted = self.expected[key]
        if callable(wanted):
            parameters = inspect.signature(wanted).parameters
            needed = {name for name, each in parameters.items() if each.default is each.empty}
            if not needed <= indices.keys():
                return None  # As for an accumulator's first value, which is set outside the loop.
            wanted = wanted(**{name: indices[name] for name in parameters if name in indices})
        if wanted is None:
            return None
        self.compared.add(key)
        wanted, name = as_numpy(wanted), f"`{key}`" if isinstance(key, str) else "Its result"
        if wanted.size != got.size and wanted.ndim:
            return f"{name} has the valid shape {list(got.shape)}, not {list(wanted.shape)}."
        wanted = wanted.reshape(got.shape) if wanted.ndim else np.broadcast_to(wanted, got.shape)
        differs, limits = compared(got, wanted, self.rtol, self.atol)
        return mismatch_of(name, got, wanted, differs, limits).text if differs.any() else None


def _statement_at(where: Location) -> tuple[Location, set[str]]:
    """Where the source statement on this line starts, and the names that it assigns to."""
    start, names = _statements("".join(linecache.getlines(where.file))).get(where.line, (0, set()))
    return where._replace(line=start or where.line), names


@functools.lru_cache(maxsize=16)
def _statements(source: str) -> dict[int, tuple[int, set[str]]]:
    found = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr):
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            bare = (x.value if isinstance(x, ast.Subscript) else x for x in targets if x)
            names = {ast.unparse(x).rpartition(".")[2] for x in bare}
            for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                found[line] = node.lineno, names
    return found
