"""Compare a kernel with a reference, and say where and by which line they differ."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._call import checking, running
from .._call.checking import Outcome
from .._call.signatures import Signature, Slot
from .._call.sources import Fresh, Source, is_torch, snapshots
from .._kernel import Kernel
from .._lang.kernel import _BoundKernel
from .._lang.tensor import Tensor
from .._pictures.tiles import Boxes, Tiles, place, rows_and_columns, tiles_of
from .._tuning.comparison import Mismatch, as_numpy, compared, mismatch_of
from ..tracing.analysis.traffic import Traffic
from ..tracing.ir.errors import KernelError, KernelTypeError, Location
from ..tracing.ir.program import Buffer, Store

MAX_LISTED = 8
_MAX_TRACED_ELEMENTS = 2000

LastWriter = Callable[[tuple[int, ...]], Location | None]


def assert_matches(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Assert that `kernel(*args, **kwargs)` returns what `reference(*args)` does.

    No argument is changed or donated: the reference gets copies, and zeros for a ShapeDtypeStruct.
    Integers must be equal. For floats, `rtol` follows the result's dtype, and `atol` is `rtol`
    times the median size of the expected values. A NaN matches a NaN.
    """
    __tracebackhide__ = True
    kernel, signature, sources = concrete_call("assert_matches", kernel, args, kwargs)
    if checking.checks_every_call:
        kernel._inspect(signature, sources, lambda seen, _: checking.report(seen.findings, True))
    results = results_of(signature, sources)
    wanted = jax.tree.leaves(reference(*copies(args)), _is_list_of_numbers)
    if len(wanted) != len(results) or not results:
        raise AssertionError(
            f"{kernel.name} gives {len(results)} results, and the reference {len(wanted)}. The "
            "reference must return a value for each tensor that the kernel writes or returns."
        )
    mismatches = []
    for number, (leaf, got, value) in enumerate(
        zip(signature.leaves, results, wanted, strict=True)
    ):
        buffer = leaf.buffer if isinstance(leaf, Slot) else None
        name = f"`{buffer.name}`" if buffer and buffer.name else f"result {number}"
        expected = as_numpy(value)
        if expected.shape != got.shape:
            raise AssertionError(
                f"{kernel.name} gives {name} the shape {list(got.shape)}, and the reference "
                f"{list(expected.shape)}."
            )
        differs, limits = compared(got, expected, rtol, atol)
        if differs.any():
            mismatches.append((buffer, mismatch_of(name, got, expected, differs, limits)))
    if mismatches:
        details = located(kernel, signature, sources, mismatches)
        raise AssertionError(f"{kernel.name} does not match its reference.\n{details}")


def concrete_call(
    caller: str, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Kernel, Signature, list[Source]]:
    instance = []
    if isinstance(kernel, _BoundKernel):
        instance, kernel = [kernel._instance], kernel._kernel
    if not isinstance(kernel, Kernel):
        raise KernelTypeError(
            f"{caller} takes a kernel, not {kernel!r}.",
            "Pass what pypto.jit or BuildCCE returned.",
        )
    signature, sources = kernel._prepare(kernel._bind((*instance, *args), kwargs), to_read=True)
    if not checking.can_check(sources):
        raise KernelError(
            f"{caller} needs real data, but JAX is tracing.",
            "Call it outside jax.jit, grad and vmap.",
        )
    return kernel, signature, sources


def located(
    kernel: Kernel,
    signature: Signature,
    sources: list[Source],
    mismatches: Sequence[tuple[Buffer | None, Mismatch]],
) -> str:
    """Each mismatch with its tiles and lines, and what a checked run finds."""

    def explained(outcome: Outcome, _: Any) -> str:
        traffic, lines = kernel._subject(signature, sources).traffic(), []
        for buffer, mismatch in mismatches:
            lines.append(mismatch.text)
            if buffer is not None and buffer in outcome.writers:
                differs, writer = mismatch.differs.reshape(buffer.shape), outcome.writers[buffer]
                lines += _worst(traffic, buffer, writer, mismatch.worst)
                lines += _tiles(traffic, buffer, differs)
                lines += _writers(writer, differs)
        # A warning about the chip's limits explains no wrong number here.
        clues = [f for f in outcome.findings if f.is_error or f.kind != "rule"]
        lines += [f"The checks found: {finding}" for finding in clues[:MAX_LISTED]]
        return "\n".join(lines)

    return kernel._inspect(signature, sources, explained, keep_writers=True)


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, int | float | np.generic) or _is_list_of_numbers(item) for item in value
    )


def results_of(signature: Signature, sources: list[Source]) -> list[np.ndarray]:
    """The leaves of what a call would return. This is the optimised run, not the checked one."""
    values, buffers = snapshots(sources), signature.outputs

    def copied(outputs: Sequence[Any]) -> dict[Buffer, Any]:
        return dict(zip(buffers, map(np.array, outputs), strict=False))

    arrays = running.run(signature.function, signature.supplied(values), copied, running.Use.READ)
    for slot, source in zip(signature.slots, values, strict=True):
        if not isinstance(source, Fresh):
            arrays.setdefault(slot.buffer, source.array)
    return [
        np.asarray(arrays[leaf.buffer]).reshape(leaf.shape)
        if isinstance(leaf, Slot)
        else np.asarray(leaf)
        for leaf in signature.leaves
    ]


def copies(args: tuple[Any, ...]) -> tuple[Any, ...]:
    made: dict[int, Any] = {}

    def copy_of(value: Any) -> Any:
        if isinstance(value, jax.ShapeDtypeStruct):
            return np.zeros(value.shape, value.dtype)
        if id(value) not in made and isinstance(value, jax.Ref | Tensor):
            made[id(value)] = np.array(value if isinstance(value, Tensor) else value[...])
        if id(value) not in made and is_torch(value):
            made[id(value)] = value.detach().clone()
        return copy.deepcopy(value, made)

    return jax.tree.map(copy_of, args)


def _worst(traffic: Traffic, buffer: Buffer, writer: LastWriter, position: int) -> Iterator[str]:
    if (where := writer(tuple(map(int, np.unravel_index(position, buffer.shape))))) is None:
        return
    row, column = divmod(position, rows_and_columns(buffer)[1])
    tile = ""
    for tiles in tiles_of(traffic, buffer, Store):
        boxes = tiles.boxes.take(tiles.is_placed[tiles.boxes.visit])
        top, bottom, left, right, visit = boxes
        holding = visit[(top <= row) & (row < bottom) & (left <= column) & (column < right)]
        if holding.size and tiles.access.statement.site.where == where:
            tile = f" in the tile {_described(buffer, tiles, boxes, int(holding.max()))}"
    yield f"That one was written{tile} by\n{where.quote()}"


def _described(buffer: Buffer, tiles: Tiles, boxes: Boxes, k: int) -> str:
    own = boxes.take(boxes.visit == k)
    parts = sorted(np.stack(own[:4], 1).tolist(), key=lambda box: (box[0], box[2]))
    where = ", ".join([*(place(buffer, *box) for box in parts[:3]), *["..."] * (len(parts) > 3)])
    facts = [tiles.label(k), f"line {tiles.access.statement.site.where.line}"]
    facts += ["ragged"] * bool(tiles.is_ragged[k])
    return f"{where} ({', '.join(filter(None, facts))})"


def _tiles(traffic: Traffic, buffer: Buffer, differs: np.ndarray) -> Iterator[str]:
    # The elements that differ above and to the left of each corner.
    sums = np.pad(differs.reshape(rows_and_columns(buffer)), ((1, 0), (1, 0)))
    sums = sums.cumsum(0, np.int64).cumsum(1)
    listed: list[str] = []
    wrong = total = 0
    for tiles in tiles_of(traffic, buffer, Store):
        boxes = tiles.boxes.take(tiles.is_placed[tiles.boxes.visit])
        top, bottom, left, right, visit = boxes
        inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        counts = np.bincount(visit, inside).astype(np.int64)
        total, wrong = total + np.unique(visit).size, wrong + int(np.count_nonzero(counts))
        for k in np.flatnonzero(counts)[: MAX_LISTED - len(listed)]:
            share = f"{counts[k]:,} of {int(tiles.lanes[k]):,}"
            listed.append(f"  {_described(buffer, tiles, boxes, int(k))}: {share}")
    if wrong:
        yield f"Tiles that differ, {wrong:,} of the {total:,} written:"
        yield from listed
        yield from [f"  and {wrong - len(listed):,} more"] * (wrong > len(listed))


def _writers(writer: LastWriter, differs: np.ndarray) -> Iterator[str]:
    places = np.flatnonzero(differs)
    traced = places[
        np.linspace(0, places.size - 1, min(places.size, _MAX_TRACED_ELEMENTS), dtype=int)
    ]
    lines: dict[Location | None, list[list[int]]] = collections.defaultdict(list)
    for at in np.stack(np.unravel_index(traced, differs.shape), 1).tolist():
        lines[writer(tuple(at))].append(at)
    for where, found in list(lines.items())[:MAX_LISTED]:
        count = f"{len(found):,}"
        if traced.size < places.size:
            count = f"About {len(found) / traced.size:.0%}"
        which = f"{count} of them, from {found[0]} on"
        yield (
            f"{which}: never written."
            if where is None
            else f"{which}: last written by\n{where.quote()}"
        )
