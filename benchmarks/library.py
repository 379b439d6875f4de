"""Every library kernel beside jax.numpy, torch, torch.compile, NumPy and a plain copy."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .accelerator_cases import accelerator_cases
from .cases import Case, all_cases
from .model_cases import model_cases
from .timing import best_of, feeding_back, print_machine, print_table

RIVALS = ("jax.numpy", "torch", "torch.compile", "NumPy", "copy")
# For each device: JAX's platforms, and the rivals that run there.
ACCELERATORS = {
    "gpu": ("cuda,cpu", ("jax.numpy", "torch", "copy")),
    "tpu": ("tpu,cpu", ("jax.numpy", "copy")),
}
QUEUED = 20


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def to_torch(array: np.ndarray) -> Any:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if array.dtype == jnp.bfloat16:
        return torch.tensor(array.astype(np.float32), device=device).bfloat16()
    return torch.tensor(array, device=device)


def queued(call: Callable[[], Any], name: str) -> Callable[[], Any]:
    """Several calls and one wait, since a single call on a device would time its launch."""

    def calls() -> Any:
        for _ in range(QUEUED - 1):
            call()
        result = call()
        if "torch" in name:
            importlib.import_module("torch").cuda.synchronize()
        return result

    return calls


def misses(case: Case, times: dict[str, float]) -> str:
    """The verdict on a case's targets."""
    unmet = [
        f"missed {rival}" if rival in times else f"{rival} not run"
        for rival, most in case.targets.items()
        if rival not in times or times["ours"] > most * times[rival]
    ]
    return ", ".join(unmet) or "met" * bool(case.targets)


def require_close(name: str, results: Any, expected: tuple[np.ndarray, ...]) -> None:
    for got, wanted in zip(as_tuple(results), expected, strict=True):
        got = np.asarray(got.float().cpu() if hasattr(got, "float") else got).astype(np.float32)
        tolerance = 3e-2 if wanted.dtype.itemsize == 2 else 1e-4
        wanted = wanted.astype(np.float32)
        if not np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max():
            raise SystemExit(f"{name} differs from NumPy")


def calls_for(case: Case, wanted: list[str]) -> tuple[dict[str, Callable[[], Any]], float, int]:
    """Checked calls of the kernel and its rivals, its compile time and its temporary memory."""
    expected = as_tuple(case.formula(np, *case.inputs))
    inputs, updated = [jnp.array(x) for x in case.inputs], len(case.updates)

    def with_state(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(state: tuple[Any, ...], arrays: list[Any] = inputs) -> tuple[Any, ...]:
            arrays = list(arrays)
            for position, array in zip(case.updates, state, strict=False):
                arrays[position] = array
            return as_tuple(function(arrays, state[updated:]))

        return call

    def blank() -> tuple[Any, ...]:
        given = [case.inputs[k] for k in case.updates]
        return tuple(map(jnp.array, [*given, *(0 * x for x in expected[updated:])]))

    ours = with_state(lambda arrays, outputs: case.kernel(*arrays, *outputs))
    state, start = jax.block_until_ready(blank()), time.perf_counter()
    state = jax.block_until_ready(ours(state))
    first_call = time.perf_counter() - start
    compiled = jax.jit(ours, donate_argnums=0).lower(state, inputs).compile()

    formula = with_state(lambda arrays, _: case.formula(jnp, *arrays))
    jitted = jax.jit(formula, donate_argnums=0, keep_unused=True)
    calls = {
        "ours": feeding_back(ours, blank()),
        "jax.numpy": feeding_back(lambda state: jitted(state, inputs), blank()),
        "NumPy": lambda: case.formula(np, *case.inputs),
    }
    if importlib.util.find_spec("torch") and any("torch" in name for name in wanted):
        import torch

        torch.compiler.reset()
        fused = torch.compile(case.torch, dynamic=False)
        for name, function in (("torch", case.torch), ("torch.compile", fused)):
            calls[name] = functools.partial(function, *map(to_torch, case.inputs))
    calls = {name: call for name, call in calls.items() if name == "ours" or name in wanted}
    for name, call in calls.items():
        require_close(f"{name} on {case.label}", call(), expected)
    if case.is_elementwise and "copy" in wanted:
        # A copy reads and writes, so half as many bytes give the same traffic.
        rows = sum(x.nbytes for x in (*case.inputs, *expected)) // 8 // 2**14 or 1
        source = jnp.ones((rows, 2**14), np.int32)
        copy = jax.jit(lambda _, x: x ^ 1, donate_argnums=0, keep_unused=True)
        calls["copy"] = feeding_back(lambda target: copy(target, source), source + 1)
    return calls, first_call, compiled.memory_analysis().temp_size_in_bytes


def plot(times: dict[str, dict[str, float]], path: str) -> None:
    import matplotlib.pyplot as pyplot

    figure, axes = pyplot.subplots(figsize=(9, 0.27 * len(times) + 1.5), layout="constrained")
    for rival, marker in zip(RIVALS, "osD^|", strict=True):
        points = [(t[rival] / t["ours"], row) for row, t in enumerate(times.values()) if rival in t]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=rival, s=28)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xscale="log", xlabel="rival's time / pypto_jax's time (right of the line: we are faster)"
    )
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(times)), list(times), fontsize=8)
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=len(RIVALS))
    figure.savefig(path, dpi=110)


def compare(
    cases: Iterable[Case], rivals: list[str], rounds: int, is_queued: bool
) -> dict[str, dict[str, float]]:
    """Print a table of the cases, and return each one's times."""
    times, rows = {}, []
    for case in cases:
        calls, first_call, temporary = calls_for(case, rivals)
        calls = {name: queued(call, name) for name, call in calls.items()} if is_queued else calls
        own = {name: t / (QUEUED if is_queued else 1) for name, t in best_of(calls, rounds).items()}
        times[case.label] = own
        ratios = [f"{own['ours'] / own[r]:.2f}" if r in own else "" for r in rivals]
        costs = [f"{first_call - own['ours']:.2f}", f"{temporary / 2**20:.0f}"]
        verdict = [misses(case, own)] * is_queued
        rows.append([case.label, f"{own['ours'] * 1e3:.3g}", *ratios, *costs, *verdict])
    ratios, verdict = [f"÷ {rival}" for rival in rivals], ["H100 target"] * is_queued
    print_table(["kernel", "ms", *ratios, "compile s", "temporary MiB", *verdict], rows)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the cases whose label holds this")
    parser.add_argument("--model", action="store_true", help="run the kernels that GPT-2 adds")
    parser.add_argument("--accelerator", choices=ACCELERATORS, help="run on a device, not on CPU")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", default="library.png", help="where to draw; empty for nowhere")
    options = parser.parse_args()
    platforms, rivals = ACCELERATORS.get(options.accelerator, ("cpu", RIVALS))
    options.rivals = rivals if options.rivals is None else options.rivals
    # torch needs part of the GPU's memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_platforms", platforms)
    if jax.default_backend() != (options.accelerator or "cpu"):
        parser.error(f"JAX finds no {options.accelerator}")
    print_machine()
    cases = itertools.chain(accelerator_cases() if options.accelerator else (), all_cases())
    if options.model:
        cases = itertools.chain(model_cases("float32"), model_cases("float16"))
    chosen = (case for case in cases if options.only in case.label)
    times = compare(chosen, options.rivals, options.rounds, bool(options.accelerator))
    for rival in options.rivals:
        fp32 = [
            t[rival] / t["ours"] for name, t in times.items() if "float32" in name and rival in t
        ]
        if fp32:
            print(
                f"fp32 geometric mean: {statistics.geometric_mean(fp32):.2f}× the speed of {rival}"
            )
    if options.plot:
        plot(times, options.plot)


if __name__ == "__main__":
    main()
