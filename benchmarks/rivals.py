"""A case's kernel and its rivals as calls to time, each checked against NumPy."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import time
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .case import Case, Function
from .timing import Call, best_of, feeding_back

# "xla" is the same kernel in the form that XLA compiles. "copy" moves as many bytes as it does.
RIVALS = ("xla", "jax.numpy", "torch", "torch.compile", "copy")
HAS_TORCH = importlib.util.find_spec("torch") is not None


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def to_torch(array: np.ndarray) -> Any:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if array.dtype == jnp.bfloat16:
        return torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def to_numpy(array: Any) -> np.ndarray:
    if not hasattr(array, "cpu"):
        return np.asarray(array)
    import torch

    bits = array.cpu().view(getattr(torch, f"int{8 * array.itemsize}"))
    return bits.numpy().view(jnp.dtype(str(array.dtype).removeprefix("torch.")))


def _is_close(got: np.ndarray, wanted: np.ndarray, is_half: bool) -> bool:
    if got.shape != wanted.shape:
        return False
    bits = f"u{wanted.itemsize}"
    if got.dtype == wanted.dtype and np.array_equal(got.view(bits), wanted.view(bits)):
        return True
    if wanted.dtype.kind in "iu":
        tolerance = 1e-2 * (wanted.dtype == np.int8)  # A quantised value may be one level off.
    else:
        tolerance = 3e-2 if is_half else 1e-4
    got, wanted = (x.astype(np.float32, copy=False) for x in (got, wanted))
    return bool(np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max())


def _causal_by_cudnn(inputs: Any, _: Any) -> Any:
    q, k, v = (x[:, :, None] for x in inputs)  # Each head is a batch of one, so nothing moves.
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")[:, :, 0]


class Contest:
    """One case's inputs, and the results that every rival must give."""

    def __init__(self, case: Case) -> None:
        self.case, self.inputs = case, case.arrays()
        copies = (x.copy() if k in case.updates else x for k, x in enumerate(self.inputs))
        self.expected = tuple(map(np.asarray, as_tuple(case.formula(np, *copies))))
        self.blanks = [np.zeros(x.shape, x.dtype) for x in self.expected[len(case.updates) :]]
        self.read = [None if k in case.updates else jnp.array(x) for k, x in enumerate(self.inputs)]

    def require_right(self, name: str, results: Any) -> None:
        for got, wanted in zip(as_tuple(results), self.expected, strict=True):
            if not _is_close(to_numpy(got), wanted, "16" in self.case.dtype):
                raise SystemExit(f"{name} differs from NumPy on {self.case.label}")

    def checked(self, name: str, call: Call) -> Call:
        self.require_right(name, call())
        return call

    def on_jax(self, function: Function, jit: bool = False) -> Call:
        """`function(inputs, outputs)`, which is given its last results to overwrite."""
        updates = self.case.updates

        def step(state: tuple[Any, ...], read: list[Any]) -> tuple[Any, ...]:
            updated = dict(zip(updates, state, strict=False))
            inputs = [updated.get(k, x) for k, x in enumerate(read)]
            return as_tuple(function(inputs, state[len(updates) :]))

        run: Function = jax.jit(step, donate_argnums=0, keep_unused=True) if jit else step
        state = tuple(map(jnp.array, [*(self.inputs[k] for k in updates), *self.blanks]))
        return feeding_back(lambda state: run(state, self.read), jax.block_until_ready(state))

    def ours(self) -> tuple[Call, float]:
        """The kernel, and the seconds that it took to record, compile and run at first."""
        built = functools.cache(self.case.built)
        call = self.on_jax(lambda *arrays: self.case.call(built(), *arrays))
        jax.clear_caches()  # Earlier rows must not have done part of the work.
        start = time.perf_counter()
        results = jax.block_until_ready(call())
        first_call = time.perf_counter() - start
        self.require_right("the kernel", results)
        return call, first_call

    def on_torch(self, form: Function) -> Call:
        if "out" in inspect.signature(form).parameters:
            outputs = [*map(to_torch, self.blanks)]
            form = functools.partial(form, out=outputs[0] if len(outputs) == 1 else outputs)
        return self.checked("torch", functools.partial(form, *map(to_torch, self.inputs)))

    def torch_calls(self, wanted: Collection[str]) -> dict[str, Call]:
        """torch's fastest form, and the fastest that makes its own result, compiled."""
        import torch

        forms = self.case.torch
        times = [0.0] if len(forms) == 1 else [self._trial(form) for form in forms]
        ranked = [forms[k] for k in np.argsort(times)]
        calls = {"torch": self.on_torch(ranked[0])} if "torch" in wanted else {}
        if "torch.compile" in wanted:
            form = next(f for f in ranked if "out" not in inspect.signature(f).parameters)
            torch.compiler.reset()
            calls["torch.compile"] = self.on_torch(torch.compile(form, dynamic=False))
        return calls

    def _trial(self, form: Function) -> float:
        start = time.perf_counter()
        call = self.on_torch(form)
        if (spent := time.perf_counter() - start) > 2:  # Too slow to win, or to wait for again.
            return spent
        return best_of({"": waiting(call, "torch", 1)}, rounds=1)[""]

    def copy(self, wanted: Collection[str]) -> Call:
        # A copy reads and writes, so half as many bytes give the same traffic.
        rows = sum(x.nbytes for x in (*self.inputs, *self.expected)) // 8 // 2**14 or 1
        source = jnp.ones((rows, 2**14), np.int32)
        copy = jax.jit(lambda _, x: x ^ 1, donate_argnums=0, keep_unused=True)
        calls = {"XLA": feeding_back(lambda target: copy(target, source), source + 1)}
        if HAS_TORCH and "torch" in wanted and jax.default_backend() == "cpu":
            target, origin = (to_torch(np.asarray(source)) for _ in range(2))
            calls["torch"] = lambda: target.copy_(origin)
        times = best_of(calls, rounds=1)
        return calls[min(times, key=times.__getitem__)]

    def rivals(self, wanted: Collection[str]) -> dict[str, Call]:
        case, calls = self.case, {}
        if "xla" in wanted:
            by_xla = functools.partial(case.call, case.built().with_settings(cpu="xla"))
            calls["xla"] = self.checked("the XLA form", self.on_jax(by_xla))
        if "jax.numpy" in wanted and case.is_traceable:
            formula = self.on_jax(lambda inputs, _: case.formula(jnp, *inputs), jit=True)
            calls["jax.numpy"] = self.checked("jax.numpy", formula)
        if HAS_TORCH and ("torch" in wanted or "torch.compile" in wanted):
            calls |= self.torch_calls(wanted)
        if "copy" in wanted and case.target and "copy" in case.target.limits:
            calls["copy"] = self.copy(wanted)
        if "cuDNN" in wanted and case.target and "cuDNN" in case.target.limits:
            calls["cuDNN"] = self.checked("cuDNN", self.on_jax(_causal_by_cudnn, jit=True))
        return calls


def waiting(call: Call, name: str, count: int) -> Call:
    """`count` calls and one wait, since a single call on a device would time its launch."""

    def calls() -> Any:
        for _ in range(count):
            result = call()
        if "torch" in name and jax.default_backend() == "gpu":
            importlib.import_module("torch").cuda.synchronize()
        return result

    return calls
