"""Time rivals side by side."""

from __future__ import annotations

import math
import platform
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def best_of(rivals: Mapping[str, Callable[[], Any]], rounds: int = 7) -> dict[str, float]:
    """Each rival's best time. They take turns in changing order, to meet the same noise."""
    best = dict.fromkeys(rivals, math.inf)
    order = random.Random(0)
    for _ in range(rounds):
        for name, function in order.sample(list(rivals.items()), len(rivals)):
            # The first call wakes this rival's threads, and lets the last one's go to sleep.
            slow = seconds(function)
            best[name] = min(best[name], slow, slow if slow > 0.1 else seconds(function))
    return best


def feeding_back(function: Callable[..., Any], state: Any) -> Callable[[], Any]:
    """A call of `function` on its own last result, as donation requires."""
    held = [state]

    def call() -> Any:
        held[0] = function(held[0])
        return held[0]

    return call


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def print_machine() -> None:
    device, python = jax.devices()[0].device_kind, platform.python_version()
    print(f"JAX {jax.__version__} on {device}, {platform.machine()}, Python {python}\n")
