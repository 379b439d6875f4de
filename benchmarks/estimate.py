"""`kernel.estimate` against published times. With `--fit`, find the model's constants again."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pypto_jax._ascend.rates import Fitted, rates_of

from .published import POINTS, Point, rebuilt

FITTED_FAMILIES = "add_8192", "copy_ub_tile", "copy_l1_tile", "copy_ub_same_address", "matmul_8192"
MEDIAN_TARGET, WORST_TARGET, CLEAR_GAP = 0.15, 0.5, 1.2


class Comparison(NamedTuple):
    point: Point
    language: str
    estimate: Any
    seconds: float

    def predicted(self, fitted: Fitted | None = None) -> float:
        """What the published figure covers: a core's own time has no launch in it."""
        rates = rates_of(self.point.chip)._replace(fitted=fitted or Fitted())
        pricing = self.estimate._model.price(rates) if fitted else self.estimate
        return pricing.microseconds - pricing.launch * self.point.timing.endswith("core")

    @property
    def error(self) -> float:
        return self.predicted() / self.point.microseconds - 1

    @property
    def is_in_range(self) -> bool:
        low, high = self.estimate.range
        launch = self.estimate.microseconds - self.predicted()
        return low <= self.point.microseconds + launch <= high

    @property
    def is_fitted(self) -> bool:
        return self.point.family in FITTED_FAMILIES and self.point.detail == "solid"


def compare(points: Sequence[Point] = POINTS) -> Iterator[Comparison]:
    for point in points:
        for language, kernel, args in rebuilt(point):
            start = time.perf_counter()
            estimate = kernel.estimate(*args, chip=point.chip)
            yield Comparison(point, language, estimate, time.perf_counter() - start)


def clear_pairs(rows: Sequence[Comparison]) -> list[tuple[Comparison, Comparison]]:
    """Within a family, each slower kernel and one that is clearly faster."""
    return [
        (slow, fast)
        for slow, fast in itertools.permutations(rows, 2)
        if slow.point.family == fast.point.family
        and slow.point.microseconds >= CLEAR_GAP * fast.point.microseconds
    ]


def fit(rows: Sequence[Comparison]) -> Fitted:
    from scipy.optimize import least_squares

    def errors(logs: np.ndarray) -> np.ndarray:
        fitted = Fitted(*np.exp(logs))
        return np.log([row.predicted(fitted) / row.point.microseconds for row in rows])

    found = least_squares(errors, np.log(Fitted()), diff_step=1e-3)
    return Fitted(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def report(rows: Sequence[Comparison]) -> None:
    print("| Kernel | In | Detail | Published, µs | Predicted | Error | Bound |")
    print("| --- " * 7 + "|")
    for row in rows:
        point, detail = row.point, row.point.detail + ", fitted" * row.is_fitted
        times = f"{point.microseconds:,.0f} | {row.predicted():,.0f} | {row.error:+.0%}"
        print(f"| {point.id} | {row.language} | {detail} | {times} | {row.estimate.bound} |")
    solid = [row for row in rows if row.point.detail == "solid"]
    groups = {
        "Solid, fitted": [row for row in solid if row.is_fitted],
        "Solid, held out": [row for row in solid if not row.is_fitted],
        "Solid, all": solid,
        "Nearly solid, held out": [row for row in rows if row.point.detail == "nearly solid"],
        "Loose, held out": [row for row in rows if row.point.detail == "loose"],
    }
    print("\n| Timings | Kernels | Median error | Worst | In range | Pairs in order |")
    print("| --- " * 6 + "|")
    for name, own in groups.items():
        errors, pairs = [abs(row.error) for row in own], clear_pairs(own)
        ordered = sum(slow.predicted() > fast.predicted() for slow, fast in pairs)
        print(
            f"| {name} | {len(own)} | {statistics.median(errors):.0%} | {max(errors):.0%} | "
            f"{sum(row.is_in_range for row in own)} | {ordered} of {len(pairs)} |"
        )
    print(f"\nTargets, if solid: a median under {MEDIAN_TARGET:.0%}, none over {WORST_TARGET:.0%}.")
    done = {row.point.id for row in rows}
    missing = [point for point in POINTS if point.id not in done]
    unsaid = ", ".join(point.id for point in missing if point.detail == "solid")
    print(f"{len(missing)} of {len(POINTS)} timings are not rebuilt; of the solid ones, {unsaid}.")
    print(f"The slowest estimate took {max(row.seconds for row in rows):.2f} s, with recording.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true")
    options, rows = parser.parse_args(), list(compare())
    if options.fit:
        # One kernel for each timing: the TIK one, if there is one, which is the closer copy.
        print(fit(list({row.point.id: row for row in rows[::-1] if row.is_fitted}.values())))
    else:
        report(rows)


if __name__ == "__main__":
    main()
