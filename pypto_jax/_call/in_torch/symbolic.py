"""The shapes of a call's results in terms of torch's symbolic sizes, so one graph serves them all.

A recording with free sizes has those shapes as expressions, and its guards become torch's:

    out = Tensor([x.shape[0] + 1, 8])    with x of [s0, 8]    gives [s0 + 1, 8]

An op on a whole tensor fixes a DYNAMIC size. Then the shapes are fitted to recordings at a few
other sizes. The operator tests them again at each call, so a wrong fit can only be an error.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...tracing.ir import scalars
from ...tracing.ir.arithmetic import Arithmetic
from ...tracing.ir.scalars import Index, Value
from ..signatures import Arguments, Signature, Slot
from ..torch_compat import hint_of

Shapes = list[tuple[Any, ...]]
# A bound this large only keeps an index within 32 bits, which torch.export would want proved.
_BEYOND_MEMORY = 2**30


class _InTorch(Arithmetic):
    """A condition becomes a guard of the graph."""

    minimum, maximum = staticmethod(torch.sym_min), staticmethod(torch.sym_max)
    is_zero = staticmethod(lambda size: bool(size == 0))
    as_number = staticmethod(lambda condition: int(bool(condition)))

    def of(self, index: Index, sizes: Mapping[Value, Any]) -> Any:
        if isinstance(index, int):
            return index
        total = index.const
        for atom, weight in index.terms.items():
            if isinstance(atom, Value):
                total += weight * sizes[atom]
            elif atom.op == "ge0" and getattr(atom.args[0], "const", 0) >= _BEYOND_MEMORY:
                total += weight
            else:
                total += weight * self.apply(atom, *(self.of(x, sizes) for x in atom.args))
        return total


def shapes_of(signature: Signature) -> Shapes:
    """Those of the outputs, and then those in which results are returned."""
    slots = [leaf for leaf in signature.leaves if isinstance(leaf, Slot)]
    hidden = {
        slot.buffer for slot in signature.slots[len(signature.slots) - len(signature.captured) :]
    }
    return [b.shape for b in signature.outputs if b not in hidden] + [slot.shape for slot in slots]


def symbolic_shapes(
    sizes: Sequence[Any],
    bound_at: Callable[[list[int]], Arguments],
    recorded_at: Callable[[list[int]], Signature],
) -> Shapes:
    """`sizes` are all the lengths and integers of a call. The functions make it with others."""
    hints = list(map(hint_of, sizes))
    signature, free = recorded_at(hints), _free_sizes(sizes, hints, bound_at)
    is_fixed = signature.assumed is None
    if signature.assumed is not None:
        given = dict(zip(signature.assumed.given, free, strict=True))
        for index, guard in signature.assumed.guards.items():
            if scalars.bounds(index) == (0, 1):
                bool(_InTorch().of(index, given) == guard.number)
            else:
                is_fixed = True
        if not is_fixed:
            shapes = shapes_of(signature.template or signature)
            return [tuple(_InTorch().of(n, given) for n in shape) for shape in shapes]
    with contextlib.suppress(Exception):  # The body is the user's, and may refuse other sizes.
        if fitted := _fitted(sizes, hints, recorded_at):
            return fitted
    for size in sizes:
        int(size)  # Makes the graph hold for this size alone.
    return shapes_of(signature)


def _free_sizes(
    sizes: Sequence[Any], hints: list[int], bound_at: Callable[[list[int]], Arguments]
) -> list[Any]:
    """What torch has for each of the call's free sizes. Its other sizes are fixed here."""
    arguments = bound_at(hints)
    free: list[Any] = list(arguments.numbers)
    for k, size in enumerate(sizes):
        if isinstance(size, torch.SymInt):
            other = bound_at([*hints[:k], hints[k] + 1, *hints[k + 1 :]])
            if other.template_key != arguments.template_key:
                int(size)
                continue
            changes = zip(free, arguments.numbers, other.numbers, strict=True)
            free = [known if old == new else size for known, old, new in changes]
    return free


def _fitted(
    sizes: Sequence[Any], hints: list[int], recorded_at: Callable[[list[int]], Signature]
) -> Shapes | None:
    """Shapes that are linear in the symbols, if that holds near the hints and far from them."""
    names = [str(size) for size in sizes]
    symbols = {name: size for name, size in zip(names, sizes, strict=True) if not name.isdigit()}

    def observed(steps: Mapping[str, int]) -> tuple[list[int], Any]:
        signature = recorded_at([n + steps.get(x, 0) for x, n in zip(names, hints, strict=True)])
        shapes, constants = (
            shapes_of(signature),
            [x for x in signature.leaves if type(x) is not Slot],
        )
        return [n for shape in shapes for n in shape], ([*map(len, shapes)], constants)

    base, rest = observed({})
    nearby = {name: observed({name: 1})[0] for name in symbols}

    def predicted(steps: Mapping[str, Any]) -> list[Any]:
        return [n + sum((nearby[x][k] - n) * steps[x] for x in steps) for k, n in enumerate(base)]

    far = {name: hint_of(size) + 35 for name, size in symbols.items()}
    least = {name: min(2 - hint_of(size), 0) for name, size in symbols.items()}
    if any(observed(steps) != (predicted(steps), rest) for steps in (far, least)):
        return None
    lengths = iter(predicted({name: size - hint_of(size) for name, size in symbols.items()}))
    return [tuple(next(lengths) for _ in range(rank)) for rank in rest[0]]
