"""The Mosaic GPU back end: Pallas's pipeline where that serves, and else our own layouts."""

from __future__ import annotations

import functools

from ....tracing.ir.program import Program
from ....tracing.jaxprs.compat import OLDEST_MOSAIC_GPU
from ...backend import Target
from ...grid.search import first_that_builds, grids_of
from ...report import Launch, Unsupported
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
        from . import pipelined

        try:
            return pipelined.launch(program, target)
        except Unsupported as refusal:
            form = "form", f"our own layouts, not Pallas's pipeline: {refusal.reason}"
        grids = grids_of(program, target, kernel.grids_of_tiling)
        own = first_that_builds(grids, functools.partial(kernel.launch, target=target))
        return own._replace(facts=(form, *own.facts))
