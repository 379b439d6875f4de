"""`pypto-jax selftest`: run kernels on JAX's device against NumPy, and time them beside jax.numpy.

They run in another process, which is replaced if a kernel hangs or takes it down.
"""

from __future__ import annotations

import functools
import multiprocessing
import platform
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import __version__
from .trials import TRIALS, KernelTrial

Trials = Mapping[str, Callable[[int], KernelTrial]]

SECONDS_IN_ALL, SECONDS_EACH = 170, 40
_TOLERANCES = {"float32": 2e-4, "float16": 4e-3}
_ROW = "| {:26} | {:7} | {:>9} | {:>12} | {:44} |"


class TableRow(NamedTuple):
    result: str
    ours: str = ""
    theirs: str = ""
    form: str = ""
    problem: str = ""


def selftest(trials: Trials = TRIALS, patience: float = SECONDS_EACH) -> int:
    failed: dict[str, str] = {}
    passed = 0
    for name, outcome in _outcomes(trials, patience):
        print(_ROW.format(name, *outcome), flush=True)
        passed += outcome.result == "ok"
        failed |= {name: outcome.problem} if outcome.problem else {}
    print(f"\n{passed} of {len(trials)} kernels match NumPy.")
    for name, problem in failed.items():
        print(f"\n{name}: {problem}")
        print('  To run it as plain XLA, call `kernel.with_settings(pallas=False, cpu="xla")`.')
    return int(passed < len(trials))


def _outcomes(trials: Trials, patience: float) -> Iterator[tuple[str, TableRow]]:
    left, end = dict(trials), time.monotonic() + SECONDS_IN_ALL
    context = multiprocessing.get_context("spawn")
    while left and time.monotonic() < end:
        reader, writer = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(dict(left), writer), daemon=True)
        worker.start()
        writer.close()

        def receive(seconds: float, reader: Any = reader) -> Any:
            if not reader.poll(max(min(seconds, end - time.monotonic()), 0)):
                raise TimeoutError
            return reader.recv()

        try:
            device = receive(SECONDS_EACH)
            if len(left) == len(trials):
                _print_heading(device)
            for name in list(left):
                outcome = receive(patience)
                del left[name]
                yield name, outcome
                if outcome.result == "error":
                    break  # After a fault, a GPU refuses all further work from the process.
        except (TimeoutError, EOFError) as error:
            if time.monotonic() < end:
                del left[name := next(iter(left))]
                hung = TableRow("hung", problem=f"It did not finish in {patience:g} seconds.")
                died = TableRow("crashed", problem="Its process ended.")
                yield name, hung if isinstance(error, TimeoutError) else died
        finally:
            worker.kill()
            worker.join(5)
    yield from ((name, TableRow("not run", form="out of time")) for name in left)


def _print_heading(device: str) -> None:
    versions = f"pypto_jax {__version__}, JAX {jax.__version__}, Python {platform.python_version()}"
    print(f"{versions}, {platform.system()} {platform.machine()}\n{device}\n")
    heading = _ROW.format("kernel", "result", "ours us", "jax.numpy us", "form")
    print(heading, "".join(c if c == "|" else "-" for c in heading), sep="\n")


def _work(trials: Trials, results: Any) -> None:
    device = jax.local_devices()[0]
    version = " ".join(device.client.platform_version.split())[:80]
    results.send(f"{device.platform}: {device.device_kind} ({version})")
    for make in trials.values():
        try:
            results.send(_run(make(256 if device.platform == "cpu" else 4096)))
        except Exception as error:  # Whatever it is, the report should have it.
            results.send(TableRow("error", problem=f"{type(error).__name__}: {str(error)[:800]}"))


def _run(trial: KernelTrial) -> TableRow:
    def call(function: Callable[..., Any], *arrays: Any) -> Any:
        return function(*arrays, *trial.more, **trial.named)

    arrays = jax.device_put(trial.arrays)
    plan = call(trial.kernel.explain, *arrays)
    form = f"{plan.path} ({plan.backend})"
    ours = jax.jit(functools.partial(call, trial.kernel))
    wide = (x.astype(np.float32) if x.dtype.kind == "f" else x for x in trial.arrays)
    pairs = (jax.tree.leaves(x) for x in (ours(*arrays), trial.formula(np, *wide)))
    for got, want in zip(*pairs, strict=True):
        scale = max(float(np.abs(want).max()), 1e-30)
        error = np.abs(np.asarray(got, np.float64) - want).max()
        allowed = trial.tolerance or _TOLERANCES.get(got.dtype.name, 0)
        if got.shape != want.shape or not error <= allowed * scale:
            problem = f"It is off by {error:.3g}, in values of up to {scale:.3g}."
            return TableRow("wrong", form=form, problem=problem)
    theirs = jax.jit(functools.partial(trial.formula, jnp))
    return TableRow("ok", _microseconds(ours, arrays), _microseconds(theirs, arrays), form)


def _microseconds(function: Callable[..., Any], arrays: Any) -> str:
    """The best of a few bursts of calls, in which one call's dispatch hides behind another."""

    def burst(calls: int = 10) -> None:
        for _ in range(calls):
            result = function(*arrays)
        jax.block_until_ready(result)

    burst(1)
    return f"{min(timeit.repeat(burst, number=1, repeat=3)) * 1e5:,.0f}"
