"""Shapes and layout: the same elements in another arrangement."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .._lang import access, portability
from .._lang.access import Tile, extents_of, reshape_value, wrap
from .._lang.state import sizes as free_sizes
from .._lang.symbolic import SymInt, index_of, static_int
from .._lang.tensor import Tensor, content_of, dynamic_axes
from ..tracing.ir import scalars
from ..tracing.ir.program import has_free_size
from ..tracing.ir.scalars import Index
from ..tracing.record.sizes import SizeNeeded
from .checks import (
    axis_of,
    fixed_but,
    frame_of,
    new_shape,
    require,
    require_shape,
    require_type,
    same_dtype,
    shape_of,
    tile_of,
)
from .declare import (
    ANY,
    BOOL,
    E8M0,
    FLOATS,
    FP8,
    I16,
    I32,
    INTS,
    LONGS,
    U16,
    U32,
    Unit,
    compute,
    op,
)
from .extents import replaced, require_at_run_time, reshaped_extents
from .pointwise import common_extents


def _resolved(shape: Sequence[SymInt], old: tuple[int, ...]) -> tuple[int, ...]:
    """The target of a reshape, with its -1 worked out."""
    require_type(
        isinstance(shape, list | tuple), f"`shape` must be a list, not {shape!r}.", "Write [m, n]."
    )
    given = [static_int(size, "shape") for size in shape]
    sizes, count = list(given), math.prod(old)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = count // -math.prod(sizes)
    require(
        sizes and min(sizes) >= 0 and math.prod(sizes) == count,
        f"A tensor of shape {list(old)} cannot take the shape {given}.",
        f"Use sizes whose product is {count}; one of them may be -1.",
    )
    return tuple(sizes)


def _resolved_freely(shape: Sequence[SymInt], old: tuple[int, ...]) -> tuple[int, ...]:
    """The same for a tensor with free sizes. A fault is found again with fixed ones."""
    given, count = [index_of(size, "shape") for size in shape], math.prod(old)
    if given.count(-1) == 1:
        others: Index = -math.prod(given)
        given[given.index(-1)] = count // others if free_sizes().at_most(1, others) else -1
    lengths = tuple(map(free_sizes().length, given))
    is_negative = any(isinstance(n, int) and n < 0 for n in lengths)
    if is_negative or not free_sizes().number(scalars.equal(math.prod(given), count)):
        raise SizeNeeded
    return lengths


def _reshaped_freely(
    input: Tensor, shape: Sequence[SymInt], valid_shape: Sequence[SymInt] | None, inplace: bool
) -> Tensor | None:
    old = frame_of(input)
    if not has_free_size(old) or (valid_shape is None and not access.is_wholly_valid(input)):
        return None
    lengths = _resolved_freely(shape, old)
    valid = lengths if valid_shape is None else extents_of(valid_shape, lengths)
    return (access.reshape_in_place if inplace else access.borrowed)(input, lengths, valid)


@op(ANY, method=True, unit=Unit.NONE, max_rank=None)
def reshape(
    input: Tensor,
    shape: Sequence[SymInt],
    valid_shape: Sequence[SymInt] | None = None,
    *,
    inplace: bool = False,
) -> Tensor:
    """The whole tile, padding included, in a new shape. One size may be -1.

    Without `valid_shape`, an axis that survives keeps its extent, one that merges with or splits
    from fully valid inner axes is rescaled if that is exact, and any other is fully valid.
    With `inplace`, the result is a second name for the same storage.
    """
    result = _reshaped_freely(input, shape, valid_shape, inplace)
    if result is None:
        old = shape_of(input)
        sizes = _resolved(shape, old)
        if valid_shape is None:
            valid = reshaped_extents(old, content_of(input).valid(), sizes)
        else:
            valid = extents_of(valid_shape, sizes)
        if inplace:
            result = access.reshape_in_place(input, sizes, valid)
        else:
            result = wrap(reshape_value(access.read(input).value, sizes), valid)
    inferred = {k for k, n in enumerate(shape) if input._dynamic_axes and index_of(n, "") == -1}
    if inferred:
        portability.note(
            "On Ascend, reshape takes no -1 for a tensor with a DYNAMIC axis.",
            "Compute that size from `.shape`.",
        )
    result._dynamic_axes = dynamic_axes(shape) | inferred
    return result


@op(ANY, method=True, unit=Unit.NONE, max_rank=None)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert an axis of size 1 at `dim`."""
    frame = frame_of(input)
    at, valid = axis_of(dim, len(frame) + 1), content_of(input).valid()
    shape, valid = (*frame[:at], 1, *frame[at:]), (*valid[:at], 1, *valid[at:])
    if (alias := access.borrowed(input, shape, valid)) is not None:
        return alias
    return wrap(reshape_value(tile_of(input).value, fixed_but(shape)), valid)


def _permuted(tile: Tile, order: Sequence[int]) -> Tensor:
    value = compute(jnp.transpose, tile.value, axes=tuple(order))
    return wrap(value, [tile.valid[axis] for axis in order])


@op(FLOATS + INTS + FP8 + E8M0, method=True, tile_rank_of="input", max_rank=5)
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two axes."""
    tile = tile_of(input)
    order = list(range(len(tile.shape)))
    a, b = axis_of(dim0, len(order), "dim0"), axis_of(dim1, len(order), "dim1")
    order[a], order[b] = b, a
    return _permuted(tile, order)


@op(ANY, method=True, tile_rank_of="input", max_rank=5)
def permute(input: Tensor, perm: Sequence[int]) -> Tensor:
    """Reorder the axes: axis `k` of the result is axis `perm[k]` of `input`."""
    tile = tile_of(input)
    rank = len(tile.shape)
    order = [axis_of(k, rank, "perm") for k in perm] if isinstance(perm, list | tuple) else []
    require(
        sorted(order) == list(range(rank)),
        f"`perm` {perm!r} is not a permutation of the {rank} axes.",
        f"List each of 0 to {rank - 1} once.",
    )
    return _permuted(tile, order)


@op(FLOATS + INTS + BOOL, method=True)
def expand_clone(
    input: Tensor, shape: Sequence[SymInt], *, valid_shape: Sequence[SymInt] | None = None
) -> Tensor:
    """Repeat the axes of size 1 to fill `shape`."""
    tile, sizes = tile_of(input), new_shape(shape, "shape")
    axes = list(zip(tile.shape, sizes, tile.valid, strict=False))
    require(
        len(sizes) == len(tile.shape) and all(old in (1, new) for old, new, _ in axes),
        f"A tensor of shape {list(tile.shape)} cannot expand to {list(sizes)}.",
        "Keep the rank, and change only axes of size 1.",
    )
    value = compute(jnp.broadcast_to, tile.value, shape=sizes)
    if valid_shape is not None:
        return wrap(value, extents_of(valid_shape, sizes))
    return wrap(value, [count if old == new else new for old, new, count in axes])


def _join(*parts: jax.Array, axis: int) -> jax.Array:
    return jnp.concatenate(parts, axis)


@op(FLOATS + INTS + LONGS)
def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along `dim`, where each must be fully valid. Also `Tensor.concat`."""
    require_type(
        isinstance(tensors, list | tuple) and tensors,
        "`tensors` must be a list of one tensor or more.",
        "Call it as concat([a, b], dim).",
    )
    tiles = {f"tensors[{k}]": tile_of(x, f"tensors[{k}]") for k, x in enumerate(tensors)}
    same_dtype(**{what: tile.dtype for what, tile in tiles.items()})
    first = tiles["tensors[0]"].shape
    axis = axis_of(dim, len(first))
    for what, tile in tiles.items():
        length = (tile.shape + first)[axis]
        require_shape(tile.shape, what, replaced(first, axis, length))
        require_at_run_time(
            scalars.less_equal(length, tile.valid[axis]),
            f"`{what}` is not fully valid along axis {axis}, where it is joined.",
            "Fill its padding with pypto.fillpad, or assemble the parts into one tensor.",
        )
    value = compute(_join, *(tile.value for tile in tiles.values()), axis=axis)
    return wrap(value, replaced(common_extents(*tiles.values()), axis, value.shape[axis]))


Tensor.concat = staticmethod(concat)  # type: ignore[method-assign]


def _require_multiple(tile: Tile, step: int) -> None:
    require(
        tile.shape[-1] % step == 0,
        f"The last axis of shape {list(tile.shape)} must be a multiple of {step}.",
        "Pad it, or take a view of such a length.",
    )


def _twins(input: Tensor, other: Tensor) -> tuple[Tile, Tile]:
    a, b = tile_of(input), tile_of(other, "other")
    same_dtype(input=a.dtype, other=b.dtype)
    require_shape(b.shape, "other", a.shape)
    _require_multiple(a, 2)
    return a, b


def _weave(a: jax.Array, b: jax.Array, start: int) -> jax.Array:
    half = slice(start, start + a.shape[-1] // 2)
    return jnp.stack([a[..., half], b[..., half]], axis=-1).reshape(a.shape)


@op(FLOATS + INTS)
def interleave(input: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """The two halves of the stream `input[0], other[0], input[1], ...` along the last axis."""
    a, b = _twins(input, other)
    *rows, count = common_extents(a, b)
    length = a.shape[-1]

    def half(start: int) -> Tensor:
        value = compute(_weave, a.value, b.value, start=start)
        return wrap(value, [*rows, scalars.clamp(2 * (count - start), 0, length)])

    return half(0), half(length // 2)


def _every(x: jax.Array, start: int, step: int) -> jax.Array:
    return jax.lax.slice_in_dim(x, start, None, step, axis=x.ndim - 1)


def _strided(tile: Tile, start: int, step: int) -> Tensor:
    _require_multiple(tile, step)
    count = scalars.ceildiv(tile.valid[-1] - start, step)
    return wrap(compute(_every, tile.value, start=start, step=step), (*tile.valid[:-1], count))


@op(FLOATS + INTS)
def deinterleave(input: Tensor, other: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The even and the odd elements along the last axis of `input`, followed by `other`."""
    if other is None:
        stream = tile_of(input)
    else:
        a, b = _twins(input, other)
        is_whole = scalars.equal(a.valid[-1], a.shape[-1])
        count: Index = a.valid[-1] + scalars.select(is_whole, b.valid[-1], 0)
        valid = replaced(common_extents(a, b), -1, count)
        stream = Tile(compute(_join, a.value, b.value, axis=-1), valid)
    return _strided(stream, 0, 2), _strided(stream, 1, 2)


# For each `pattern_mode`, the first element taken and the step.
_PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}


@op(FLOATS + I16 + U16 + I32 + U32)
def gathermask(self: Tensor, pattern_mode: int) -> Tensor:
    """A stride along the last axis: one of every 2 (modes 1, 2) or 4 (3 to 6), or all (7)."""
    mode = static_int(pattern_mode, "pattern_mode")
    require(mode in _PATTERNS, f"`pattern_mode` {mode} does not exist.", "Use 1 to 7.")
    return _strided(tile_of(self, "self"), *_PATTERNS[mode])
