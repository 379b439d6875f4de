"""Rewrite a Program into a faster one with the same results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .errors import Location
from .program import Program


class Note(NamedTuple):
    """What became of a line of the user's program, for `explain`."""

    where: Location
    text: str


@dataclass(frozen=True)
class Optimised:
    """A Program before and after. Both have the same parameters and outputs."""

    recorded: Program
    program: Program
    notes: tuple[Note, ...] = ()


STEPS = frozenset({"forward", "split", "collapse", "batch"})


def optimise(
    program: Program, steps: frozenset[str] = STEPS, differentiable: bool = False
) -> Optimised:
    return Optimised(program, program)
