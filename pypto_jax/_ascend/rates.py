"""How fast the A2 and A3 chips are. Times are in microseconds, and sizes in bytes.

The figures are those that Huawei and the PTO-ISA project publish; docs/estimate.md lists the
sources. What no source states is in `Fitted`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..tracing.ir.errors import KernelValueError
from .chips import Chip, find_soc

DEFAULT_CHIP = "Ascend910B1"
# In GHz. An A3 die is like one of the A2s, but which one is not published.
CLOCKS = {
    "Ascend910B1": 1.85,
    "Ascend910B2": 1.8,
    "Ascend910B3": 1.8,
    "Ascend910B4": 1.5,
    **{f"Ascend910_93{model}": 1.8 for model in ("", 62, 72, 81, 82, 91, 92)},
}

# Of the whole chip, in bytes per microsecond. Reads reach less than the peak.
HBM_PEAK, HBM_READS = 1.8e6, 1.49e6
L2_BYTES = 192 * 2**20
L2_BYTES_PER_CUBE_CYCLE = 5.2e6 / 24 / 1850
# GM is served in aligned lines of this many bytes.
LINE_BYTES = 512

# Of one core, in bytes per cycle.
TO_UB, TO_L1, TO_L0A, TO_L0B, FIXPIPE_TO_GM, FIXPIPE_ON_CHIP = 128, 256, 256, 128, 65, 256
MULTIPLY_ADDS_PER_CYCLE = {1: 8192, 2: 4096, 4: 1024}  # By itemsize.
# In cycles.
COPY_ISSUE, MTE1_START, FIXPIPE_START, VECTOR_START = 21, 28, 20, 22
L2_LATENCY = 231  # A lone store of 8 KB takes 295.
SCALAR_ISSUE = 7
SCALAR_ACCESS = 34 / 3  # An add of elements reads two and writes one.
BANK_GROUPS, BANK_SLAB_BYTES = 16, 64 * 1024
SAME_GROUP_SLOWDOWN, SAME_BANK_SLOWDOWN = 2.0, 1.57

LONE_CORE_LAUNCH = 0.5
# PyPTO's cost for each task is not published. A related runtime needs this long for its first
# task; for a later one, between its time to dispatch one and its scheduler's time on one.
FIRST_TASK, TASK_RANGE = 5.6, (0.2, 5.0)


class Fitted(NamedTuple):
    """`python -m benchmarks.estimate --fit` finds these from some of the published timings."""

    launch_us: float = 6.84  # On all the cores.
    request_ns: float = 2.16  # For one core to ask for a line, or for a shorter row.
    shared_request_ns: float = 0.224  # More, for each core that asks for that line at that moment.
    staggered_share: float = 0.575  # What is left of that if they ask at different moments.
    hbm_latency_ns: float = 304.0
    cube_start_cycles: float = 50.5


class Rates(NamedTuple):
    name: str
    chip: Chip
    cycle: float
    fitted: Fitted = Fitted()
    task: float = math.sqrt(math.prod(TASK_RANGE))

    def cores(self, unit: str) -> int:
        """How many "cube" or "vector" cores there are."""
        return self.chip.cores * (2 if unit == "vector" else 1)

    @property
    def l2(self) -> float:
        return L2_BYTES_PER_CUBE_CYCLE * self.chip.cores / self.cycle

    def launch(self, share_of_cores: float) -> float:
        return LONE_CORE_LAUNCH + (self.fitted.launch_us - LONE_CORE_LAUNCH) * share_of_cores


def rates_of(name: str) -> Rates:
    if not isinstance(name, str) or name not in CLOCKS:
        raise KernelValueError(
            f"There are no performance figures for the chip {name!r}.",
            f"Choose an Atlas A2 or A3: {', '.join(CLOCKS)}.",
        )
    return Rates(name, find_soc(name, "AiCore").chip, 1e-3 / CLOCKS[name])
