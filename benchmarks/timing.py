"""Time rivals side by side, each at its best."""

from __future__ import annotations

import ctypes
import math
import platform
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

Call = Callable[[], Any]

TURN_SECONDS, MOST_SECONDS = 0.05, 1.5
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Otherwise a rival that allocates its result is timed on page faults. Call it first."""
    if platform.libc_ver()[0] != "glibc":
        print("This allocator may unmap freed memory, which slows torch.\n")
        return
    # Other arenas than the first map their large blocks, whatever is set.
    for option, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
        ctypes.CDLL(None).mallopt(option, value)


def seconds(function: Call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def _wait_for_idle_threads() -> None:
    """OpenMP, BLAS and XLA threads spin for a while after their work, on the next rival's cores."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def _turn(function: Call, length: float) -> list[float]:
    """Calls in a row, so that all but the first find the rival's own threads awake."""
    _wait_for_idle_threads()
    times = [seconds(function)]
    while sum(times) < length or (len(times) < 2 and times[0] < MOST_SECONDS / 3):
        times.append(seconds(function))
    return times


def best_of(
    rivals: Mapping[str, Call], rounds: int = 7, turn: float = TURN_SECONDS
) -> dict[str, float]:
    """Each rival's best time. They take turns in changing order, to meet the same noise.

    One that has run for `MOST_SECONDS` sits out the remaining rounds.
    """
    best, spent = dict.fromkeys(rivals, math.inf), dict.fromkeys(rivals, 0.0)
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(rivals), len(rivals)):
            if spent[name] < MOST_SECONDS:
                times = _turn(rivals[name], turn)
                best[name], spent[name] = min(best[name], *times), spent[name] + sum(times)
    return best


def feeding_back(function: Callable[..., Any], state: Any) -> Call:
    """A call of `function` on its own last result, as donation requires."""
    held = [state]

    def call() -> Any:
        held[0] = function(held[0])
        return held[0]

    return call


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(header: Sequence[str]) -> None:
    print_row(header)
    print_row(["---"] * len(header))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print_header(header)
    for cells in rows:
        print_row(cells)
    print()


def begin() -> None:
    """Prepare the process for fair timing, and name the machine."""
    keep_freed_memory()
    device, python = jax.devices()[0].device_kind, platform.python_version()
    print(f"JAX {jax.__version__} on {device}, {platform.machine()}, Python {python}\n")
