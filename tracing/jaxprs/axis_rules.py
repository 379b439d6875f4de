"""For each JAX primitive, the axes along which it is pointwise.

A rule yields groups of `(array, dim)` that are one axis, where `array` counts the equation's
inputs and then its outputs. The primitive depends on position along every dim left out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from .kinds import ELEMENTWISE

Shapes = Sequence[tuple[int, ...]]
Groups = Iterable[list[tuple[int, int]]]


def groups_of(eqn: JaxprEqn) -> Groups:
    atoms: list[Any] = [*eqn.invars, *eqn.outvars]
    shapes = [getattr(atom.aval, "shape", ()) for atom in atoms]
    name = eqn.primitive.name
    rule = _elementwise if name in ELEMENTWISE else _RULES.get(name)
    return rule(shapes, **eqn.params) if rule else ()


def _elementwise(shapes: Shapes, **_: object) -> Groups:
    # A bitcast to another width has one more dim on its narrower side.
    for dim in range(min((len(shape) for shape in shapes if shape), default=0)):
        if shapes[-1] and any(shapes[:-1]):
            size = shapes[-1][dim]
            yield [(k, dim) for k, shape in enumerate(shapes) if shape and shape[dim] == size]


def _all_but(shapes: Shapes, touched: Collection[int]) -> Groups:
    """The dims that are not touched, of arrays that are 0-d or of one rank."""
    for dim in range(len(shapes[0])):
        if dim not in touched:
            yield [(k, dim) for k, shape in enumerate(shapes) if shape]


def _along(parameter: str) -> Callable[..., Groups]:
    return lambda shapes, **params: _all_but(shapes, [params[parameter]])


def _uncut(shapes: Shapes, **_: object) -> Groups:
    """Slices, tiles and updates leave alone the dims whose length they keep."""
    sizes = zip(*filter(None, shapes), strict=True)
    return _all_but(shapes, [dim for dim, lengths in enumerate(sizes) if len(set(lengths)) > 1])


def _slice(shapes: Shapes, strides: Sequence[int] | None, **_: object) -> Groups:
    return (group for group in _uncut(shapes) if not strides or strides[group[0][1]] == 1)


def _pad(shapes: Shapes, padding_config: Sequence[tuple[int, int, int]]) -> Groups:
    return _all_but(shapes, [dim for dim, widths in enumerate(padding_config) if any(widths)])


def _others(rank: int, *taken: Collection[int]) -> list[int]:
    return [dim for dim in range(rank) if not any(dim in dims for dims in taken)]


def _dropping(shapes: Shapes, dropped: Collection[int], longer: int = 0) -> Groups:
    """The array `longer` has the dims of all the others, and the dropped ones."""
    rest = _others(len(shapes), [longer % len(shapes)])
    for short, dim in enumerate(_others(len(shapes[longer]), dropped)):
        yield [(longer, dim), *((k, short) for k in rest)]


def _reduction(shapes: Shapes, axes: Sequence[int], **_: object) -> Groups:
    return _dropping(shapes, axes)


def _broadcast(shapes: Shapes, broadcast_dimensions: Sequence[int], **_: object) -> Groups:
    source = {to: dim for dim, to in enumerate(broadcast_dimensions)}
    for to, size in enumerate(shapes[1]):
        is_kept = to in source and shapes[0][source[to]] == size
        yield [(1, to), (0, source[to])] if is_kept else [(1, to)]


def _reshape(shapes: Shapes, dimensions: Sequence[int] | None, **_: object) -> Groups:
    if dimensions is not None or 0 in shapes[0]:
        return
    # A dim survives if as many elements lie before it, and along it, on both sides.
    unmatched = dict(_places(shapes[0]))
    for to, place in _places(shapes[1]):
        dim = next((dim for dim, found in unmatched.items() if found == place), None)
        if dim is not None:
            del unmatched[dim]
            yield [(0, dim), (1, to)]
        elif shapes[1][to] == 1:
            yield [(1, to)]


def _places(shape: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, int]]]:
    return ((dim, (math.prod(shape[:dim]), size)) for dim, size in enumerate(shape))


def _dot(shapes: Shapes, dimension_numbers: Any, **_: object) -> Groups:
    contracted, batch = dimension_numbers
    groups = [[(0, a), (1, b)] for a, b in zip(*batch, strict=True)]
    groups += [[(k, d)] for k in (0, 1) for d in _others(len(shapes[k]), contracted[k], batch[k])]
    return ([*group, (2, to)] for to, group in enumerate(groups))


def _gather(
    shapes: Shapes, dimension_numbers: Any, slice_sizes: Sequence[int], **_: object
) -> Groups:
    numbers, operand = dimension_numbers, shapes[0]
    batched = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for dim, to in enumerate(_others(len(shapes[2]), numbers.offset_dims)):
        yield [(1, dim), (2, to), *([(0, batched[dim])] if dim in batched else [])]
    sliced = _others(len(operand), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    for dim, to in zip(sliced, numbers.offset_dims, strict=True):
        if slice_sizes[dim] == operand[dim] and dim not in numbers.start_index_map:
            yield [(0, dim), (2, to)]


def _pairwise(shapes: Shapes) -> Groups:
    count = len(shapes) // 2
    return ([(k, dim), (count + k, dim)] for k in range(count) for dim in range(len(shapes[k])))


_RULES: dict[str, Callable[..., Groups]] = {
    **{f"reduce_{op}": _reduction for op in ("sum", "prod", "max", "min", "and", "or", "xor")},
    **dict.fromkeys(("argmax", "argmin"), _reduction),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "top_k", "split"), _along("axis")),
    **dict.fromkeys(("concatenate", "sort"), _along("dimension")),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice", "tile"), _uncut),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "gather": _gather,
    "iota": _along("dimension"),
    "optimization_barrier": _pairwise,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda shapes, dimensions: _all_but(shapes, dimensions),
    "slice": _slice,
    "squeeze": lambda shapes, dimensions: _dropping(shapes, dimensions),
    "stack": lambda shapes, axis: _dropping(shapes, [axis], longer=-1),
    "transpose": lambda _, permutation: ([(0, d), (1, to)] for to, d in enumerate(permutation)),
    "unstack": lambda shapes, axis: _dropping(shapes, [axis]),
}
