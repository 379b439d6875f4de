"""What the pictures of a call are drawn from."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from .._ascend.occupancy import Occupancy, estimated_occupancy
from ..kernels.report import Plan
from ..tracing.analysis.traffic import Traffic, traffic_of
from ..tracing.ir.errors import Location
from ..tracing.ir.program import Buffer, Program


@dataclass(frozen=True)
class Subject:
    """One Program, and the `place` where it runs. What is costly is made only when it is drawn.

    `internal_line` has the language's own copies and conversions. `declared` gives the on-chip
    memories, if the kernel declares its tensors. `data` has the integers that may decide lengths.
    """

    program: Program
    place: Hashable
    plan: Callable[[], Plan] = field(compare=False)
    has_exact_windows: bool = field(compare=False)
    internal_line: Location | None = field(compare=False)
    declared: Callable[[], list[Occupancy]] | None = field(compare=False)
    data: Mapping[Buffer, np.ndarray] = field(compare=False)

    def traffic(self) -> Traffic:
        return traffic_of(self.program, self.has_exact_windows, self.internal_line, self.data)

    def occupancy(self, traffic: Traffic) -> list[Occupancy]:
        return self.declared() if self.declared else list(estimated_occupancy(traffic))
