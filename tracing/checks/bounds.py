"""Reads and writes that leave their tensor."""

from __future__ import annotations

import functools

from jax import Array

from ..ir import scalars
from ..ir.program import Level, Load, Store
from ..ir.scalars import Index
from .findings import Finding, name_of
from .ledger import Ledger

BLOCK_BYTES = 32


def check_bounds(ledger: Ledger, access: Load | Store, is_exact: bool) -> None:
    """With `is_exact`, every valid lane must be inside. Otherwise only index tensors must."""
    window = access.window
    mask = access.mask if isinstance(access, Store) else None
    if not window.indices and (
        not is_exact or all(map(window.is_inside, range(len(window.frame))))
    ):
        return
    size = window.buffer.size
    first: Index
    if window.indices or mask is not None or len(window.frame) != 1:
        places, inside = ledger.places(window)
        active = ledger.active(window, window.valid, mask)
        # Where overhang is allowed, a negative index means "skip".
        outside = ledger.compute("outside", _outside, places, inside, active, negatives=is_exact)
        fails = ledger.any(outside)
        first, last = map(scalars.symbol, ledger.extent(window, active if is_exact else outside))
    else:
        first, last = window.offsets[0], window.last(0)
        fails = scalars.maximum(scalars.less(first, 0), scalars.less_equal(size, last))
        fails = functools.reduce(scalars.minimum, window.valid, fails)

    fills_block: Index = 0
    if is_exact and window.buffer.scope.level is Level.GLOBAL:
        spare = max(BLOCK_BYTES // window.buffer.dtype.itemsize - 1, 0)
        fills_block = scalars.minimum(
            scalars.less_equal(0, first), scalars.less(last, size + spare)
        )
    for condition, is_error in ((1 - fills_block, True), (fills_block, False)):
        describe = functools.partial(_describe, access, is_error)
        ledger.note(scalars.minimum(fails, condition), describe, lambda: (first, last))


def _outside(places: Array, inside: Array, active: Array, negatives: bool) -> Array:
    return active & ~inside & (negatives | (places >= 0))


def _describe(access: Load | Store, is_error: bool, first: int, last: int) -> Finding:
    buffer, verb = access.window.buffer, "reads" if isinstance(access, Load) else "writes"
    first, last = (first, min(last, -1)) if first < 0 else (max(first, buffer.size), last)
    elements = f"element {first}" if first >= last else f"elements {first} to {last}"
    cause = f"This {verb} {elements} of {name_of(buffer)}, which has {buffer.size}."
    fix = "Correct the offset or the count, or make the tensor larger."
    if not is_error:
        cause += f" That only fills its last {BLOCK_BYTES}-byte block."
        fix = "Make sure that the array is padded on the chip, or step the last block back."
    kind = "bounds" if is_error else "overhang"
    return Finding(kind, cause, fix, access.site.where, is_error, buffer.name, (first, last))
