"""Quantised numbers: rounding to them, int4 packed in int32, and groups of rows."""

from __future__ import annotations

import torch
from torch import Tensor

from ....tracing.ir.errors import KernelValueError
from .declare import choice

INT4 = torch.quint4x2
_STORED_AS = {None: torch.int8, torch.qint8: torch.int8, torch.quint8: torch.uint8}
_STORED_AS |= {torch.qint32: torch.int32} | {d: d for d in (torch.int8, torch.uint8, torch.int32)}


def packed(x: Tensor) -> Tensor:
    """Eight int4 along the last axis in each int32, the first in the lowest bits."""
    if x.shape[-1] % 8:
        raise KernelValueError(
            f"int4 is packed in eights, but the last axis has {x.shape[-1]} elements.", "Pad it."
        )
    nibbles = x.int().unflatten(-1, (-1, 8)) & 15
    return (nibbles << torch.arange(0, 32, 4, dtype=torch.int32)).sum(-1, dtype=torch.int32)


def unpacked(x: Tensor) -> Tensor:
    """The int4 of an int32 tensor, which may have been transposed since. Others stay."""
    if x.dtype != torch.int32:
        return x
    if x.dim() > 1 and x.stride(-1) != 1 and x.stride(-2) == 1:
        return unpacked(x.mT).mT
    return (x[..., None] << torch.arange(28, -4, -4, dtype=torch.int32) >> 28).flatten(-2)


def quantised(x: Tensor, dtype: torch.dtype | None = None, role: str = "dst_type") -> Tensor:
    """Rounded to even, and saturated. `role` is the argument that gave the dtype."""
    if choice(role, dtype, [*_STORED_AS, INT4]) == INT4:
        return packed(x.round().clamp(-8, 7))
    limits = torch.iinfo(_STORED_AS[dtype])
    return x.round().double().clamp(limits.min, limits.max).to(_STORED_AS[dtype])


def by_rows(
    x: Tensor, dtype: torch.dtype | None = None, role: str = "dst_type"
) -> tuple[Tensor, Tensor]:
    """Each row with its largest magnitude at the dtype's, and the fp32 scale that restores it."""
    most = 7 if choice(role, dtype, (None, torch.int8, INT4)) == INT4 else 127
    scale = x.abs().amax(-1, keepdim=True) / most
    return quantised(torch.where(scale == 0, 0, x / scale), dtype), scale.squeeze(-1)


def times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor.float()


def plus(x: Tensor, term: Tensor | None) -> Tensor:
    return x if term is None else x + term.to(x.dtype)


def restored(x: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    return times(plus(unpacked(x).float(), offset), scale)


def of_each_row(table: Tensor | None, ends: Tensor | None, x: Tensor) -> Tensor | None:
    """The table's entry for each row of `x`, where group `g` of the rows stops at `ends[g]`."""
    if table is None or ends is None:
        return table
    rows = torch.arange(x.shape[:-1].numel()).view(x.shape[:-1])
    groups = torch.bucketize(rows, ends.long(), right=True).clamp(max=len(table) - 1)
    return table.reshape(len(table), -1)[groups]
