"""A derivative is that of the call that ran, whatever Python's state has become since.

An eager call gives the operator the name of its very recording. A compiled graph cannot, since it
outlives that. It holds a token from the operator `pin` instead, for as long as autograd needs it.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from .abstract import AbstractCall

_numbers = itertools.count()
_pinned: dict[int, tuple[AbstractCall, list[Tensor]]] = {}


def token_for(abstract: AbstractCall) -> Tensor:
    number = next(_numbers)
    token, _pinned[number] = torch.tensor([number]), (abstract, abstract.captured())
    weakref.finalize(token.untyped_storage(), _pinned.pop, number)
    return token


def pinned_by(token: Tensor) -> tuple[AbstractCall, list[Tensor]]:
    """The recording, and the arrays that it captured as they then were."""
    return _pinned[int(token)]


def with_hidden(steps: list[Any], start: int, old: int, new: int) -> list[Any]:
    """The steps, once the `old` operands from `start` on have become `new` unbatched ones."""

    def moved(step: list[Any]) -> list[Any]:
        if step[0] == "vmap":
            return ["vmap", [*step[1][:start], *[0] * new, *step[1][start + old :]]]
        return [step[0], [k if k < start else k + new - old for k in step[1]], *step[2:]]

    return [steps[0], *map(moved, steps[1:])]
