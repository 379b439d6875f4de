"""A Program's LLVM module for one pattern of strides, and the numbers that a call gives it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ...tracing.ir.program import Buffer, For, Program, walk
from ...tracing.ir.scalars import bounds
from ...tracing.ir.shapes import round_up
from ...tracing.passes.specialise import Specialiser
from ..processor import Processor
from . import loader
from .generate import Pattern, generate
from .runtime import ALIGNMENT
from .threads import work_of

# For each parameter that is not dense: its position, and its strides in elements.
Strides = tuple[tuple[int, tuple[int, ...]], ...]
_SHORT_STRIDE = 4
# LLVM takes a second to optimise so many lines, and saves microseconds on so little work.
_LONG_MODULE, _WORK_PER_LINE = 20_000, 64
# In one run over so little data, it saves less than it takes.
_BYTES_PER_LINE = 512


def pattern_of(strides: Strides, has_free_sizes: bool) -> Pattern:
    """Code is made for a last stride and for strides of 1. The others come with each call.

    So does a long last stride beside free sizes: that of a transposed array is one of them.
    """

    def known(steps: tuple[int, ...]) -> tuple[int | None, ...]:
        last = max((axis for axis, step in enumerate(steps) if step), default=0)
        if has_free_sizes and (abs(steps[last]) > _SHORT_STRIDE or 1 in steps[:last]):
            last = -1
        return tuple(n if n in (0, 1) or axis == last else None for axis, n in enumerate(steps))

    return tuple((k, known(steps)) for k, steps in strides)


class NativeModule:
    def __init__(self, program: Program, processor: Processor, pattern: Pattern = ()) -> None:
        self.program, self._processor, self._pattern = program, processor, pattern
        self.source = generate(program, processor, pattern)

    def __repr__(self) -> str:
        return self.program.name

    @functools.cached_property
    def machine_code(self) -> loader.MachineCode:
        return loader.process().load(self.source, self._processor, self.is_worth_optimising)

    @functools.cached_property
    def is_worth_optimising(self) -> bool:
        """Not long code of which each line runs only a few times. The bits are the same."""
        lines, body = self.source.text.count("\n"), self.program.body
        if lines < _LONG_MODULE or self.program.sizes:
            return True
        if self.program.runs_once:
            arguments = (*self.program.parameters, *self.program.outputs)
            return sum(buffer.nbytes for buffer in arguments) > _BYTES_PER_LINE * lines
        are_fixed = all(isinstance(s.count, int) for s in walk(body) if isinstance(s, For))
        return not are_fixed or bounds(work_of(body))[1] > _WORK_PER_LINE * lines

    def shapes_at(self, sizes: Sequence[int]) -> Specialiser:
        return Specialiser(dict(zip(self.program.sizes, sizes, strict=True)))

    def at(
        self, sizes: Sequence[int], strides: Strides = ()
    ) -> tuple[list[int], int, list[Buffer]]:
        """The table of numbers that the entry reads, the bytes of scratch, and the outputs."""
        shapes, numbers, end = self.shapes_at(sizes), list(sizes), self.source.scratch_bytes
        for buffer in self.source.workspaces:
            numbers.append(round_up(end, ALIGNMENT))
            end = numbers[-1] + shapes.buffer(buffer).nbytes
        for (_, known), (_, steps) in zip(self._pattern, strides, strict=True):
            numbers += [step for step, fixed in zip(steps, known, strict=True) if fixed is None]
        return numbers, end, list(map(shapes.buffer, self.program.outputs))
