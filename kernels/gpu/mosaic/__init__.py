"""The Mosaic GPU back end: each step of the grid is a block of threads that share out its tiles."""

from __future__ import annotations

import functools

from ....tracing.ir.program import Program
from ....tracing.jaxprs.compat import OLDEST_MOSAIC_GPU
from ...backend import Target
from ...grid.search import first_that_builds, grids_of
from ...report import Launch
from . import kernel
from .dialect import MosaicDialect


class MosaicGpu:
    name = MosaicDialect.name

    def unavailable(self, target: Target) -> str | None:
        device = target.accelerator
        if device.backend != "cuda":
            return f"{self.name} is for NVIDIA's GPUs"
        if device.capability < OLDEST_MOSAIC_GPU:
            version = ".".join(map(str, OLDEST_MOSAIC_GPU))
            return f"{self.name} needs compute capability {version} on this JAX"
        return None

    def launch(self, program: Program, target: Target) -> Launch:
        grids = grids_of(program, target, kernel.grids_of_tiling)
        return first_that_builds(grids, functools.partial(kernel.launch, target=target))
