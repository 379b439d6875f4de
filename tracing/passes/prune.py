"""Leave out the long branches that a call's integer arguments rule out.

An operator for dynamic shapes has dozens of tiling modes, of which a call takes one:

    if tiling[0] == 0: A        with tiling[0] = 1, becomes        if tiling[0] == 0: pass
    if tiling[0] == 1: B                                           if tiling[0] == 1: B
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..analysis.integers import Evaluator
from ..analysis.slices import Dependences
from ..ir import program as ir
from ..ir.effects import reads, replaced_by, writes
from ..ir.scalars import Index, Value
from .optimise import LONG_PROGRAM
from .split import size_of

# In statements. A shorter arm is a tail, and not a mode.
_LONG_ARM = 32
_MOST_MODES = 100
# In elements. Larger arguments are data.
_MOST_TILING_DATA = 1024

# Each as a branch and the position of one of its blocks.
Arms = frozenset[tuple[ir.If, int]]


class Modes:
    """`deciding` are the parameters on which the long branches depend, if there are any."""

    def __init__(self, program: ir.Program) -> None:
        self.program, self.size = program, size_of(program.body)
        least = max(_LONG_ARM, self.size // _MOST_MODES)
        statements = ir.walk(program.body) if self.size >= LONG_PROGRAM else ()
        self.long_arms = {
            branch: arms
            for branch in statements
            if isinstance(branch, ir.If)
            and (arms := {k for k, arm in enumerate(branch.blocks) if size_of(arm) >= least})
        }
        conditions = [branch.condition for branch in self.long_arms]
        needed = Dependences(program).backward_slice(conditions) if conditions else ()
        self.needed = set(filter(_is_few_integers, needed))
        self.deciding = [
            b for b in program.parameters if b in self.needed and b not in program.outputs
        ]

    def ruled_out(self, data: Mapping[ir.Buffer, np.ndarray], sizes: Mapping[Value, int]) -> Arms:
        """The long arms that a call with these values cannot enter."""
        walk = _Propagation(self, data, sizes)
        walk.block(self.program.body)
        return frozenset(walk.ruled_out)

    def without(self, arms: Arms) -> ir.Program:
        def pruned(statement: ir.Statement) -> ir.Statement:
            blocks = [
                () if (statement, k) in arms else tuple(map(pruned, block))
                for k, block in enumerate(statement.blocks)
            ]
            return statement.with_blocks(blocks)

        return replace(self.program, body=tuple(map(pruned, self.program.body)))


def _is_few_integers(holder: Value | ir.Buffer) -> bool:
    is_fixed = all(isinstance(n, int) for n in holder.shape)
    return is_fixed and holder.dtype.kind in "iub" and math.prod(holder.shape) <= _MOST_TILING_DATA


class _Propagation(Evaluator):
    """Constant propagation. A loop's body is visited once, with nothing known that it changes."""

    def __init__(
        self, modes: Modes, data: Mapping[ir.Buffer, np.ndarray], sizes: Mapping[Value, int]
    ) -> None:
        super().__init__(data)
        self.values.update(sizes)
        self._modes, self._known = modes, set(data)
        self.ruled_out: list[tuple[ir.If, int]] = []

    def number(self, index: Index) -> int:
        if abs(number := super().number(index)) >= 2**63:
            raise OverflowError("machine code would wrap around")
        return number

    def block(self, block: ir.Block) -> None:
        for statement in block:
            if isinstance(statement, ir.If) and (side := self._side(statement)) is not None:
                untaken = self._modes.long_arms.get(statement, set()) - {side}
                self.ruled_out += [(statement, other) for other in untaken]
                self.block(statement.blocks[side])
            elif statement.blocks:
                for inner in statement.blocks:
                    changed = set(writes(inner))
                    self._known -= changed if isinstance(statement, ir.For) else set()
                    self.block(inner)
                    self._known -= changed
            else:
                self._step(statement)

    def _side(self, branch: ir.If) -> int | None:
        with contextlib.suppress(KeyError, OverflowError):
            return 0 if self.number(branch.condition) else 1
        return None

    def _step(self, statement: ir.Statement) -> None:
        written = writes((statement,))
        read = reads((statement,)).union(() if replaced_by(statement) else written)
        made, has_inputs = [*statement.defines, *written], self._known.issuperset(read)
        self._known.difference_update(written)
        if made and has_inputs and self._modes.needed.issuperset(made):
            with contextlib.suppress(KeyError, OverflowError):
                self.run(statement)
                self._known.update(written)
