"""Flash attention on two cores against one. XLA sizes its pool once, so each needs a process."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from . import targets
from .cases import attention_case
from .rivals import Contest
from .timing import best_of, keep_freed_memory


def _seconds_on(cores: list[int]) -> float:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)  # For this thread only; the child inherits it.
    try:
        command = [sys.executable, "-m", "benchmarks.threads"]
        return float(subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True))
    finally:
        os.sched_setaffinity(0, allowed)


def speed_of_two() -> float | None:
    """The time on one core over that on two, where a process can be pinned to them."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return _seconds_on(cores[:1]) / _seconds_on(cores[:2]) if len(cores) > 1 else None


if __name__ == "__main__":
    keep_freed_memory()
    call, _ = Contest(attention_case("float32", (8, 1024, 64), True, targets.CAUSAL)).ours()
    print(best_of({"ours": call}, rounds=20)["ours"])
