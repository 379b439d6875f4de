"""The Triton back end, for a JAX that still has one. Only `plan` refers to this folder."""

from __future__ import annotations

import importlib.util

from ....tracing.ir.program import Program
from ...backend import Target
from ...grid.search import first_that_builds, grids_of, traced
from ...report import Launch


class Triton:
    name = "Triton"

    def unavailable(self, target: Target) -> str | None:
        device = target.accelerator
        if not importlib.util.find_spec("jax.experimental.pallas.triton"):
            return "this JAX has no Triton"
        if target.is_exported:
            return "a Triton kernel cannot be exported"
        if device.backend == "cuda" and device.capability < (8, 0):
            return "Triton needs compute capability 8.0"
        return None

    def launch(self, program: Program, target: Target) -> Launch:
        from . import kernel

        grids = grids_of(program, target, kernel.grids_of_tiling)
        return first_that_builds(grids, lambda g: traced(kernel.launch(g, target), g.program))
