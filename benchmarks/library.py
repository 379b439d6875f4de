"""Every library kernel beside its rivals, with a verdict on each speed target."""

from __future__ import annotations

import argparse
import os
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pypto_jax import library

from . import few_rows, targets, threads
from .case import Case
from .cases import accelerator_cases, cpu_cases
from .plot import plot
from .rivals import RIVALS, Contest, waiting
from .targets import NOT_RUN, Target, tally, verdict
from .timing import begin, best_of, print_header, print_row, print_table, seconds

# For each device: JAX's platforms, and the rivals that run there.
ACCELERATORS = {
    "gpu": ("cuda,cpu", ("jax.numpy", "torch", "copy", "cuDNN")),
    "tpu": ("tpu,cpu", ("jax.numpy", "copy")),
}
QUEUED = 20


class Result(NamedTuple):
    label: str
    target: Target | None
    times: dict[str, float]
    first_call: float


def compare(
    cases: Iterable[Case], rivals: Sequence[str], rounds: int, queued: int = 1
) -> list[Result]:
    """Print a table of the cases. Its ratios are of times, so lower is better."""
    results: list[Result] = []
    for case in cases:
        if not results:
            print_header(["kernel", "ms", *(f"÷ {r}" for r in rivals), "first call, s", "target"])
        contest = Contest(case)
        ours, first_call = contest.ours()
        calls = {"ours": ours, **contest.rivals(rivals)}
        batches = best_of({name: waiting(c, name, queued) for name, c in calls.items()}, rounds)
        times = {name: batch / queued for name, batch in batches.items()}
        results.append(Result(case.label, case.target, times, first_call))
        ratios = [f"{times['ours'] / times[r]:.2f}" if r in times else "" for r in rivals]
        judged = case.target.verdict(times) if case.target else ""
        print_row([case.label, f"{times['ours'] * 1e3:.3g}", *ratios, f"{first_call:.2f}", judged])
    print(end="\n" * bool(results))
    return results


def _speed(work: str, least: float, speed: float | None) -> list[str]:
    outcome = ["", NOT_RUN] if speed is None else [f"{speed:.2f}×", verdict(speed >= least)]
    return [work, f"{least}× the speed", *outcome]


def _by_kind(results: Sequence[Result]) -> Iterator[list[str]]:
    for target in dict.fromkeys(r.target for r in results if r.target):
        verdicts = {r.label: target.verdict(r.times) for r in results if r.target is target}
        yield tally(target.work, target, verdicts)


def _overall(results: Sequence[Result]) -> Iterator[list[str]]:
    for rival, least in targets.MEAN_SPEEDS.items():
        speeds = [r.times[rival] / r.times["ours"] for r in results if rival in r.times]
        mean = statistics.geometric_mean(speeds) if speeds else None
        yield _speed(f"Geometric mean of {len(speeds)} rows, against {rival}", least, mean)
    for every in targets.ANY_ROW:
        yield tally(every.work, every, {r.label: every.verdict(r.times) for r in results})
    limit = targets.FIRST_CALL_SECONDS
    firsts = {r.label: verdict(r.first_call < limit) for r in results}
    yield tally("A first call, recording included", f"under {limit:g} s", firsts)


def _start_up() -> float:
    """A process's first kernel also pays for imports."""
    x = jnp.ones((3, 5))
    return seconds(lambda: library.softmax(x, x + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        default="",
        type=re.compile,
        help="a regular expression for the rows to run, such as 'flash.*bfloat16' or 'few rows'",
    )
    parser.add_argument("--list", action="store_true", help="name the main table's rows, and stop")
    parser.add_argument("--rivals", nargs="*", choices=(*RIVALS, "cuDNN"), help="by default, all")
    parser.add_argument("--accelerator", choices=ACCELERATORS, help="run on a device, not on CPU")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--plot", help="a file to draw the main table in")
    options = parser.parse_args()
    platforms, rivals = ACCELERATORS.get(options.accelerator, ("cpu", RIVALS))
    rivals = rivals if options.rivals is None else options.rivals
    # torch needs part of the GPU's memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_platforms", platforms)
    begin()
    if jax.default_backend() != (options.accelerator or "cpu"):
        parser.error(f"JAX finds no {options.accelerator}")
    cases = accelerator_cases() if options.accelerator else cpu_cases()
    chosen = [case for case in cases if options.only.search(case.label)]
    if options.list:
        print(*(case.label for case in chosen), sep="\n")
        return
    print(f"The first kernel of the process took {_start_up():.2f} s.\n")
    results = compare(chosen, rivals, options.rounds, QUEUED if options.accelerator else 1)
    summary = list(_by_kind(results))
    if not options.accelerator:
        summary += _overall(results)
        target = f"1 GiB within {targets.LARGE_CACHE_SLOWDOWN:g}× 1 MiB, with no large temporary"
        summary.append(tally("A few rows", target, few_rows.compare(options.only.search)))
        speed = threads.speed_of_two() if options.only.search("two threads") else None
        summary.append(_speed("Two threads against one", targets.TWO_THREAD_SPEED, speed))
    print_table(["work", "target", "measured", "verdict"], summary)
    if options.plot:
        plot({result.label: result.times for result in results}, options.plot)


if __name__ == "__main__":
    main()
