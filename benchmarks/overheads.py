"""What is paid beside a kernel's own work: the import, tested indices, tapes and NPU tracking."""

from __future__ import annotations

import functools
import subprocess
import sys
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pypto_jax as pypto

from .case import normal
from .rivals import HAS_TORCH
from .timing import begin, best_of, print_table

Rows, Starts = pypto.Tensor([pypto.DYNAMIC, 64]), pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32)


def importing() -> None:
    """Each in a process of its own."""
    commands = {name: [sys.executable, "-c", f"import {name}"] for name in ("jax", "pypto_jax")}
    calls = {k: lambda x=x: subprocess.run(x, check=True).returncode for k, x in commands.items()}
    theirs, ours = best_of(calls).values()
    print_table(["import", "s", "÷ jax"], [["pypto_jax", f"{ours:.2f}", f"{ours / theirs:.2f}"]])


def tested_indices() -> None:
    """Against the same Program's plan with no test."""
    rng, table = np.random.default_rng(0), normal(2048, 1024)
    rows, places = rng.integers(0, 2048, 4096, np.int32), rng.integers(0, 1024, table.shape, "i4")

    def gather(x: Any, index: Any, out: Any) -> None:
        out[:] = pypto.gather(x, 1, index)

    def select(x: Any, index: Any, out: Any) -> None:
        out[:] = pypto.index_select(x, 0, index)

    cases = {
        "`index_select` of rows": (select, table, rows, normal(4096, 1024)),
        "`gather` of elements": (gather, table, places, table.copy()),
    }
    lines = []
    for name, (body, *arrays) in cases.items():
        kernel = pypto.jit(body)
        function = kernel._prepare(kernel._bind(tuple(arrays), {}))[0].function
        call = function.plan("cpu", on_host=True).on_host(arrays, False)
        calls = {"with": functools.partial(kernel, *arrays)}
        calls["without"] = functools.partial(call, arrays, np.empty)
        for each in calls.values():
            each()
        tested, untested = best_of(calls, rounds=15).values()
        lines.append([name, f"{tested / untested:.2f}"])
    print_table(["tested indices", "time ÷ untested"], lines)


def backward_in_place() -> None:
    """Over sequences of 20 rows, whose lengths are data."""

    @pypto.jit
    def scan(x: Rows, starts: Starts) -> None:
        for sequence in pypto.loop(starts.shape[0] - 1):
            for i in pypto.loop(starts[sequence] + 1, starts[sequence + 1]):
                x[i : i + 1, :] = pypto.tanh(x[i : i + 1, :] + x[i - 1 : i, :])

    gradient, lines = jax.jit(jax.grad(lambda x, starts: scan(x, starts).sum())), []
    for rows in (1000, 8000, 64000):
        call = functools.partial(
            gradient, jnp.asarray(normal(rows, 64)), jnp.arange(0, rows + 1, 20)
        )
        call()
        lines.append([f"{rows:,} rows", f"{best_of({'': call})[''] * 1e3:.2f}"])
    print_table(["gradient of a loop in place", "ms"], lines)


def tracking() -> None:
    """Last, because torch stays changed."""
    import torch

    pypto.alias_imports()
    ops = {"x + x": lambda x: x + x, "cat": lambda x: torch.cat([x, x]), "sort": torch.sort}

    def times(x: Any) -> list[float]:
        calls = (functools.partial(op, x) for op in ops.values())
        return [min(timeit.repeat(call, number=1000, repeat=20)) * 1e3 for call in calls]

    before, after = times(torch.ones(8)), times(torch.ones(8, device="npu"))
    lines = [[name, f"{b - a:.1f}"] for name, a, b in zip(ops, before, after, strict=True)]
    print_table(["tracking a torch op's device", "µs"], lines)


if __name__ == "__main__":
    begin()
    for benchmark in (importing, tested_indices, backward_in_place):
        benchmark()
    if HAS_TORCH:
        tracking()
