"""Find one Pallas kernel for a Program, trying each back end in turn."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from ..tracing.analysis.traffic import multiply_adds
from ..tracing.ir.program import Compute, Program, accesses, walk
from ..tracing.ir.rewriting import with_windows
from ..tracing.ir.windows import with_rows
from .backend import Backend, Target
from .grid import host_loops
from .grid.loops import most_steps
from .grid.registers import register_dtype
from .grid.stages import does_work
from .grid.wide import is_wide_scalar
from .report import Launch, Unsupported, blamed_on

# Splitting a kernel in several costs launches. It must widen the grid by this factor, or by 2 if
# the kernel multiplies matrices.
_WIDER = 8


def build(program: Program, target: Target, backends: Sequence[Backend]) -> Launch:
    """One kernel for the whole Program, or those that a short loop on the host launches."""
    is_gpu = target.platform == "gpu"
    for move in accesses(program.body):
        with blamed_on(move.site):
            if not is_wide_scalar(move, program, of_inputs=is_gpu):
                register_dtype(move.window.buffer.dtype)
        if not move.window.buffer.size or 0 in move.window.shape:
            raise Unsupported("Pallas takes no empty array", move.site)
    boxes = with_windows(program.body, lambda window: with_rows(window, even_if_dense=True))
    launch = first_launch(replace(program, body=boxes), target, backends)
    possible = most_steps(program.body, frozenset(program.outputs), target) if is_gpu else 0
    has_products = any(isinstance(s, Compute) and multiply_adds(s) for s in walk(program.body))
    if possible >= (2 if has_products else _WIDER) * math.prod(launch.grid):
        if sum(map(does_work, program.body)) > 1:
            raise Unsupported("a loop among other statements needs a kernel to itself")
        with contextlib.suppress(Unsupported):
            hosted = host_loops.launch(program, lambda part: build(part, target, backends))
            return max(launch, hosted, key=lambda option: math.prod(option.grid))
    return launch


def first_launch(program: Program, target: Target, backends: Sequence[Backend]) -> Launch:
    """If every back end refuses, the last reason from the first compiler is raised."""
    if not program.outputs:
        raise Unsupported("the kernel writes nothing")
    refusals = {}
    for backend in backends:
        try:
            return backend.launch(program, target)
        except Unsupported as refusal:
            refusals[backend.name] = refusal
    raise next(iter(refusals.values()))
