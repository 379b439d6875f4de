"""Compare a hand-written backward kernel with the gradient that the forward kernel implies."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._call import checking, running
from .._call.kernel import interceptor
from .._call.signatures import Slot
from .._call.sources import Mutable, is_array, is_torch, source_of
from .._call.torch_memory import host_view, to_torch
from .._kernel import Kernel
from .._lang.kernel import _BoundKernel
from .._tuning.comparison import TOLERANCES, Mismatch, compared, mismatch_of
from ..tik._kernel import TikKernel
from ..tracing.ir.errors import KernelError, KernelTypeError
from ..tracing.ir.program import Buffer
from ..tracing.jaxprs.dtypes import is_float
from ._matches import copies, located, results_of

_SPELLINGS = ("d{}", "d_{}", "grad_{}", "{}_grad")
# What people call the first result, whatever the forward kernel calls it.
_RESULT_NAMES = ("out", "output", "y", "o")


def assert_gradient_matches(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    /,
    *args: Any,
    given: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **kwargs: Any,
) -> None:
    """Assert that `backward` computes the gradients of `forward(*args, **kwargs)`.

    `backward` is a kernel, or a function that calls kernels. Its parameters are filled by name.
    One named like the forward kernel's `x` gets that, as the forward call left it. `dx`, `d_x`,
    `grad_x` or `x_grad` gets random numbers if `x` is a result. If `x` is an input it gets zeros,
    and is compared afterwards. Gradients may also be returned, by name or in the inputs' order.
    `given` sets any parameter by hand. No argument is changed; tolerances are `assert_matches`'s.
    """
    __tracebackhide__ = True
    run, given = _Forward(forward, args, kwargs), dict(given or {})
    names = _parameters(backward)
    outputs = [x.name for x in backward._outputs] if isinstance(backward, TikKernel) else []
    if unknown := sorted(given.keys() - {*names, *outputs}):
        raise KernelTypeError(f"`given` has {unknown}, but the backward pass takes {[*names]}.")
    values, incoming = run.arguments_for(names, outputs, given)
    calls: list[_KernelCall] = []
    if outputs:
        outs = [values.pop(name, None) for name in outputs]
        returned = _watched(calls, backward, values | {"out": outs})
        returned = dict(zip(outputs, returned if len(outputs) > 1 else [returned], strict=True))
    else:
        returned = _watched(calls, backward, values)
    found = run.gradients_among(values, returned, incoming)
    expected = run.derived([buffer for buffer, _ in found.values()], incoming)
    reports = []
    for (name, (_, got)), wanted in zip(found.items(), expected, strict=True):
        if got.size != wanted.size:
            raise AssertionError(
                f"`{name}` has the shape {list(got.shape)}, and its input {list(wanted.shape)}."
            )
        wanted = wanted.reshape(got.shape)
        differs, limits = compared(got, wanted, run.tolerance(got) if rtol is None else rtol, atol)
        if differs.any():
            reports.append(
                _report(calls, got, mismatch_of(f"`{name}`", got, wanted, differs, limits))
            )
    if reports:
        name = getattr(backward, "name", None) or getattr(backward, "__name__", "backward")
        raise AssertionError("\n".join([f"{name} is not the gradient of {run.name}.", *reports]))


def _parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """Each name, and whether it needs a value."""
    if isinstance(function, TikKernel):
        return {x.name: True for x in function._inputs}
    is_bound = isinstance(function, _BoundKernel)
    parameters = [*inspect.signature(function).parameters.values()][is_bound:]
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {p.name: p.default is p.empty for p in named}


def _floats(buffers: Iterable[Buffer]) -> list[Buffer]:
    return [buffer for buffer in buffers if is_float(buffer.dtype)]


def _as_numpy(name: str, value: Any) -> np.ndarray:
    return np.array(host_view(name, value) if is_torch(value) else value)


class _KernelCall(NamedTuple):
    """A kernel's call, with its arguments as they were before it."""

    kernel: Kernel
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _watched(calls: list[_KernelCall], function: Callable[..., Any], values: dict[str, Any]) -> Any:
    def note(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        calls.append(_KernelCall(kernel, *copies((args, kwargs))))
        token = interceptor.set(None)
        try:
            return kernel(*args, **kwargs)
        finally:
            interceptor.reset(token)

    token = interceptor.set(note)
    try:
        return function(**values)
    finally:
        interceptor.reset(token)


def _report(calls: Sequence[_KernelCall], got: np.ndarray, mismatch: Mismatch) -> str:
    for kernel, args, kwargs in reversed(calls):
        signature, sources = kernel._prepare(kernel._bind(args, kwargs), to_read=True)
        for leaf, result in zip(signature.leaves, results_of(signature, sources), strict=True):
            if isinstance(leaf, Slot) and result.tobytes() == got.tobytes():
                return located(kernel, signature, sources, [(leaf.buffer, mismatch)])
    return f"{mismatch.text}\nIt was last changed outside any kernel."


class _Forward:
    """One run of the forward kernel, and what each name stands for afterwards."""

    def __init__(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(kernel, _BoundKernel):
            kernel, args = kernel._kernel, (kernel._instance, *args)
        if not isinstance(kernel, Kernel):
            raise KernelTypeError(
                f"assert_gradient_matches takes a forward kernel, not {kernel!r}.",
                "Pass what pypto.jit or BuildCCE returned.",
            )
        signature, sources = kernel._prepare(kernel._bind(args, kwargs), to_read=True)
        if not checking.can_check(sources) or any(isinstance(s, Mutable) for s in sources):
            raise KernelError(
                "assert_gradient_matches needs plain arrays with real data.",
                "Call it outside jax.jit, grad and vmap, and pass `ref[...]` for a jax.Ref.",
            )
        self.name, self._signature = kernel.name, signature
        program, supplied = signature.program, signature.supplied(sources)
        self._before = [np.array(source.array) for source in supplied]
        after = running.run(
            signature.function, supplied, lambda xs: [*map(np.array, xs)], running.Use.READ
        )
        self._results = dict(zip(program.outputs, after, strict=False))
        self._arrays = dict(zip(program.parameters, self._before, strict=True)) | self._results
        self._convert = to_torch if any(is_torch(s.original) for s in sources) else np.array
        self._constants = dict(zip(_parameters(kernel), args, strict=False)) | kwargs
        if not isinstance(kernel, TikKernel):
            defaults = inspect.signature(kernel).parameters.values()
            self._constants = {p.name: p.default for p in defaults} | self._constants
        named = [(s.name, slot.buffer) for s, slot in zip(sources, signature.slots, strict=True)]
        self._buffers = {name: buffer for name, buffer in named if buffer in self._arrays}
        made = (b for b in self._results if b not in self._buffers.values())
        self._buffers = {b.name or f"out{k or ''}": b for k, b in enumerate(made)} | self._buffers
        for first in _floats(self._results)[:1]:
            free = (name for name in _RESULT_NAMES if name not in self._constants)
            self._buffers = dict.fromkeys(free, first) | self._buffers
        self._inputs = _floats(program.parameters)

    def _differentiated(self, name: str) -> Buffer | None:
        """What this is the name of the gradient of."""
        pairs = (p for p in self._buffers.items() if is_float(p[1].dtype))
        spelt = {form.format(stem): buffer for stem, buffer in pairs for form in _SPELLINGS}
        return None if name in self._buffers else spelt.get(name)

    def arguments_for(
        self, names: Mapping[str, bool], outputs: Sequence[str], given: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[Buffer, np.ndarray]]:
        """The backward pass's arguments, and the gradients that it is given."""
        values, incoming, rng = {}, dict[Buffer, np.ndarray](), np.random.default_rng(0)
        for name in dict.fromkeys([*names, *outputs]):
            buffer, value = self._differentiated(name), given.get(name)
            if name in given:
                value = self._convert(_as_numpy(name, value)) if is_array(value) else value
            elif name in self._buffers:
                value = self._convert(self._arrays[self._buffers[name]])
            elif buffer and buffer in self._results and name in names:
                value = self._convert(rng.standard_normal(buffer.shape).astype(buffer.dtype))
            elif buffer:
                value = self._convert(np.zeros(buffer.shape, buffer.dtype))
            elif name in self._constants and not is_array(self._constants[name]):
                value = self._constants[name]
            elif not names.get(name):
                continue
            else:
                raise KernelTypeError(
                    f"The backward pass takes `{name}`, which {self.name} has no value for.",
                    f"Name it after one of {[*self._buffers]}, with `d` in front for a gradient; "
                    f'or pass given={{"{name}": ...}}.',
                )
            if buffer and buffer in self._results and name in names:
                incoming[buffer] = _as_numpy(name, value).astype(buffer.dtype).reshape(buffer.shape)
            values[name] = value
        if not incoming:
            raise KernelTypeError(
                f"The backward pass takes the gradient of no result of {self.name}.",
                "Give it a parameter such as `d_out`.",
            )
        return values, incoming

    def gradients_among(
        self,
        values: Mapping[str, Any],
        returned: Any,
        incoming: Mapping[Buffer, np.ndarray],
    ) -> dict[str, tuple[Buffer, np.ndarray]]:
        """What the backward pass computed, by name, each with its input."""
        found, by_name = {}, returned if isinstance(returned, Mapping) else {}
        for name, value in {**values, **by_name}.items():
            buffer = self._differentiated(name)
            if name in by_name:
                buffer = buffer or self._buffers.get(name)
            if buffer is None or buffer not in self._inputs:
                continue
            array = _as_numpy(name, value)
            # The gradient of what is updated in place comes in, and may be updated too.
            is_as_given = buffer in incoming and array.tobytes() == incoming[buffer].tobytes()
            if name in by_name or not is_as_given:
                found[name] = buffer, array
        if found:
            return found
        arrays = [x for x in jax.tree.leaves([*by_name.values()] or returned) if is_array(x)]
        inputs = [b for b in self._inputs if b not in self._results]
        inputs = self._inputs if len(arrays) > len(inputs) else inputs
        if not 0 < len(arrays) <= len(inputs):
            raise AssertionError(
                f"The backward pass gives {len(arrays)} arrays, and none has the name of a "
                f"gradient, such as {[f'd{b.name}' for b in self._inputs]}."
            )
        pairs = zip(inputs, arrays, strict=False)
        return {f"d{b.name}": (b, _as_numpy(b.name, array)) for b, array in pairs}

    def derived(
        self, inputs: Sequence[Buffer], incoming: Mapping[Buffer, np.ndarray]
    ) -> list[np.ndarray]:
        signature, distinct = self._signature, list(dict.fromkeys(inputs))
        argnums = tuple(map(signature.inputs.index, distinct))
        vjp = signature.function.vjp(argnums, tuple(map(signature.outputs.index, incoming)))
        sources = [source_of("array", x) for x in (*self._before, *incoming.values())]
        arrays = running.run(vjp, sources, list, running.Use.READ)
        return [np.asarray(arrays[distinct.index(buffer)]) for buffer in inputs]

    def tolerance(self, got: np.ndarray) -> float:
        """That of the narrowest float on the way."""
        dtypes = (got.dtype, *(buffer.dtype for buffer in self._arrays))
        return max(TOLERANCES.get(dtype.name, 0.0) for dtype in dtypes)
