"""Every PyPTO op and every family of TIK instructions beside torch, the worst rows first."""

from __future__ import annotations

import argparse
import functools
import re
import statistics
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

import pypto_jax as pypto

from . import ops_rivals, ops_tik
from .ops_rivals import Row, T, between
from .rivals import as_tuple, to_numpy
from .targets import MEAN_OP_SPEED, SLOWEST_OP, SMALL_CALL_SECONDS, verdict
from .timing import Call, begin, best_of, feeding_back, print_table

ROWS = [*ops_rivals.ROWS, *ops_tik.ROWS]
# The lengths of the axes that rows name. Most large tensors have about two million elements.
SIZES = {
    "large": {
        **{"m": 1021, "n": 2053, "e": 2112, "r": 251, "a": 67, "b": 131, "c": 229},
        **{"l": 161_803, "k": 40_009, "s": 13, "z": 2_000_004, "v": 151_007},
        **{"o": 4, "f": 72, "h": 53, "t": 257},
    },
    "small": {
        **{"m": 7, "n": 37, "e": 64, "r": 5, "a": 3, "b": 5, "c": 11},
        **{"l": 21, "k": 9, "s": 13, "z": 260, "v": 131},
        **{"o": 1, "f": 4, "h": 7, "t": 1},
    },
}
ARRAYS = ("torch", "JAX")
_TOLERANCES = {2: 3e-2, 4: 1e-3}  # By itemsize. torch's own long sums are no closer.
_TURN_SECONDS = {"large": 0.01, "small": 0.002}


class Result(NamedTuple):
    label: str
    size: str
    theirs: float
    ours: dict[str, float]  # For each kind of array.

    def ratio(self, arrays: str) -> float:
        return self.ours[arrays] / self.theirs


def _tensor(spec: T, dtype: str, sizes: dict[str, int], position: int) -> torch.Tensor:
    shape, dtype = [sizes.get(axis, axis) for axis in spec.axes], spec.dtype or dtype  # type: ignore[arg-type]
    reach = 100 if "int" in dtype else 4
    values = (spec.values or between(-reach, reach))(shape, sizes).roll(position, -1)
    return values > 0 if dtype == "bool" else values.to(getattr(torch, dtype, torch.int64))


def _kernel(row: Row) -> pypto.Kernel:
    count = len(row.tensors)

    def single_op(*tensors: Any) -> None:
        results = row.ours(*tensors[:count])
        for out, result in zip(tensors[count:], as_tuple(results), strict=not row.updates):
            out[:] = result

    return pypto.jit(single_op)


def _require_right(row: Row, got: Sequence[Any], wanted: Sequence[torch.Tensor]) -> None:
    # Of equal values, torch's `topk` takes any.
    for ours, theirs in list(zip(got, wanted, strict=True))[: 1 if row.name == "topk" else None]:
        tolerance = _TOLERANCES.get(theirs.itemsize, 0) * theirs.is_floating_point()
        tolerance = max(tolerance, _TOLERANCES[2] * ("16" in row.dtype))
        a, b = torch.from_dlpack(ours).float(), theirs.float().view(ours.shape)
        if row.is_random:
            a, b = (torch.stack(torch.std_mean(x)) for x in (a, b))
            tolerance = 10 / theirs.numel() ** 0.5 + _TOLERANCES[2]
        if not (a - b).abs_().max() <= tolerance * b.abs().max():
            raise SystemExit(f"The kernel differs from torch on {row.label}")


def _fastest_form(row: Row, inputs: Sequence[torch.Tensor], out: tuple[Any, ...]) -> Call:
    call = functools.partial(row.theirs, *inputs, out=out if len(out) > 1 else out[0])
    try:
        call()
    except TypeError:  # It has no `out=`.
        return functools.partial(row.theirs, *inputs)
    return call


def measure(row: Row, size: str, arrays: Collection[str], rounds: int) -> Result:
    theirs = [_tensor(spec, row.dtype, SIZES[size], k) for k, spec in enumerate(row.tensors)]
    pairs = zip(theirs, row.tensors, strict=True)
    inputs = [x.int() if spec.dtype == "index" else x for x, spec in pairs]
    before, results = theirs[0].clone(), as_tuple(row.theirs(*theirs))
    wanted = [torch.atleast_1d(x).clone() for x in results]
    is_narrowed = row.gives_indices or row.name in ("sum", "prod")
    ours = [x.int() if is_narrowed and x.dtype == torch.int64 else x for x in wanted]
    written = [inputs.pop(0).copy_(before)] if row.updates else list(map(torch.zeros_like, ours))
    run = row.ours(inputs) if row.is_tik else _kernel(row)

    def call(read: Sequence[Any], state: Sequence[Any]) -> Any:
        if row.is_tik:
            return run(*read, out=state[0])
        return run(*state, *read) if row.updates else run(*read, *state)

    calls: dict[str, Call] = {}
    if "JAX" in arrays:
        with jax.enable_x64():
            read, state = ([jnp.array(to_numpy(x)) for x in xs] for xs in (inputs, written))
        calls["JAX"] = feeding_back(lambda state: as_tuple(call(read, state)), state)
        _require_right(row, calls["JAX"](), wanted)
    if "torch" in arrays:
        calls["torch"] = functools.partial(call, inputs, written)
        calls["torch"]()
        _require_right(row, written, wanted)
    # Both sides use the same memory where they can, since its place in the caches matters.
    twins = zip(written, results, strict=True)
    out = [x.view(y.shape) if x.dtype == y.dtype else y for x, y in twins]
    calls["theirs"] = _fastest_form(row, theirs, tuple(out))
    times = best_of(calls, rounds, _TURN_SECONDS[size])
    return Result(row.label, size, times.pop("theirs"), times)


def _scorecard(results: Mapping[str, list[Result]], arrays: Sequence[str]) -> list[list[str]]:
    lines = []
    for kind in arrays:
        if large := results.get("large"):
            met = sum(result.ratio(kind) <= SLOWEST_OP for result in large)
            mean = 1 / statistics.geometric_mean(result.ratio(kind) for result in large)
            work, is_met = f"Large {kind} arrays", verdict(met == len(large))
            lines.append([work, f"within {SLOWEST_OP}× torch", f"{met} of {len(large)}", is_met])
            target = f"a geometric mean of {MEAN_OP_SPEED}× its speed"
            lines.append([work, target, f"{mean:.2f}×", verdict(mean >= MEAN_OP_SPEED)])
        if small := [result.ours[kind] for result in results.get("small", ())]:
            met = sum(seconds < SMALL_CALL_SECONDS for seconds in small)
            measured = f"{met} of {len(small)}; median {statistics.median(small) * 1e6:.1f} µs"
            target = f"a call under {SMALL_CALL_SECONDS * 1e6:g} µs"
            lines.append([f"Small {kind} arrays", target, measured, verdict(met == len(small))])
    return lines


def report(results: Mapping[str, list[Result]], arrays: Sequence[str], worst: int | None) -> None:
    for size, rows in results.items():
        # Large inputs are judged against torch, and small ones by the clock.
        rows.sort(key=lambda r: -max(r.ours.values()) / (r.theirs if size == "large" else 1))
        columns = (title for kind in arrays for title in (f"on {kind} arrays, µs", "÷ torch"))
        cells = [
            [r.label, f"{r.theirs * 1e6:.0f}"]
            + [cell for k in arrays for cell in (f"{r.ours[k] * 1e6:.0f}", f"{r.ratio(k):.2f}")]
            for r in rows[:worst]
        ]
        print_table([f"op, on {size} inputs", "torch, µs", *columns], cells)
    print_table(["work", "target", "measured", "verdict"], _scorecard(results, arrays))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        default="",
        type=re.compile,
        help="a regular expression for the rows to run, such as '^topk' or 'along 0.*float32'",
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--arrays", nargs="+", choices=ARRAYS, default=ARRAYS)
    parser.add_argument("--worst", type=int, help="print only this many rows of each size")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")
    begin()
    chosen = [row for row in ROWS if options.only.search(row.label)]
    results: dict[str, list[Result]] = {size: [] for size in options.sizes}
    for size, rows in results.items():
        for row in chosen:
            if sys.stderr.isatty():
                print(f"{size}: {row.label}".ljust(70), end="\r", file=sys.stderr)
            rows.append(measure(row, size, options.arrays, options.rounds))
    report(results, options.arrays, options.worst)


if __name__ == "__main__":
    main()
