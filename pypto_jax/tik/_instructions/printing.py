"""Printing from a running kernel, and the instructions that only order the chip's work."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._ascend.chips import MEMORIES
from ...tracing.ir.errors import KernelTypeError, user_frame, user_location
from .._elaborate.machine import Machine
from .._elaborate.memory import Region
from .._elaborate.sweeps import fit
from .._record.builder import Builder
from .._record.expr import Expr, ExprLike
from .._record.tensor import Tensor, lanes, require_tensor, view_axes
from .._tree import Barrier, Typed
from .declare import instruction

GROUP = "Printing and ordering"
_CONVERSION = re.compile(r"(%[-+ #0]*\d*(?:\.\d+)?)(?:ll|l|h)?([%diufFeEgGxXocs])")


def _operand(t: Builder, value: Any) -> Any:
    if isinstance(value, Tensor):
        return lanes(t, "a tensor", value, view_axes(value), [*MEMORIES.values()], alignment=1)
    return Typed(value._term, "int32" if value.dtype == "bool" else value.dtype)


def _run_print(machine: Machine, show: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    """`show` gets a NumPy array for each argument, cut to its run-time shape."""
    operands: list[Any] = []
    kinds = []
    for argument in arguments:
        counts: Any = ()
        if isinstance(argument, Region):
            (region,) = fit(machine, [argument])
            argument, counts = machine.memory.read(region), region.counts
        # A callback would narrow 64-bit integers, so they travel as bytes.
        shape, dtype = argument.shape, argument.dtype
        operands += [machine.memory.recast(argument, (*shape, dtype.itemsize), np.uint8), *counts]
        kinds.append((shape, dtype))

    def unpacked(*arrays: Any) -> None:
        values, remaining = [], iter(arrays)
        for shape, dtype in kinds:
            whole = np.ascontiguousarray(next(remaining)).view(dtype).reshape(shape)
            values.append(whole[tuple(slice(int(next(remaining))) for _ in shape)])
        show(*values)

    machine.recorder.print(unpacked, *operands)


def _formatted(flags: str, letter: str, value: Any) -> str:
    if isinstance(value, np.ndarray):
        return " ".join(_formatted(flags, letter, each) for each in value.reshape(-1))
    if letter in "xXo" and isinstance(value, np.generic):
        value = value.view(f"u{value.itemsize}")
    is_unprintable = letter in "diu" and not np.isfinite(float(value))
    return (flags + ("s" if is_unprintable else letter)) % value


def _print_formatted(text: str, fixed: tuple[Any, ...], *computed: Any) -> None:
    given, remaining = iter(fixed), iter(computed)

    def field(match: re.Match[str]) -> str:
        if match[2] == "%":
            return "%"
        value = next(given)
        return _formatted(match[1], match[2], next(remaining) if value is None else value)

    print(_CONVERSION.sub(field, text), end="")


@instruction(GROUP, unconfirmed="The whole instruction.")
def printf(t: Builder, format_string: str, *args: Any) -> None:
    """Print with C's conversions. A tensor prints all its elements."""
    if not isinstance(format_string, str):
        raise t.error("the format must be a string.", kind=KernelTypeError)
    fields = [match for match in _CONVERSION.finditer(format_string) if match[2] != "%"]
    if len(fields) != len(args):
        raise t.error(f"the format has {len(fields)} conversions, but {len(args)} values follow.")
    for match, value in zip(fields, args, strict=True):
        try:
            _formatted(match[1], match[2], 0 if isinstance(value, ExprLike) else value)
        except (TypeError, ValueError, OverflowError):
            raise t.error(f"{match[0]} cannot print {value!r}.", kind=KernelTypeError) from None
    fixed = tuple(None if isinstance(x, ExprLike) else "None" if x is None else x for x in args)
    operands = tuple(_operand(t, x) for x in args if isinstance(x, ExprLike))
    t.call(_run_print, _printer(format_string, fixed, repr(fixed)), operands)


@functools.lru_cache(maxsize=256)
def _printer(text: str, fixed: tuple[Any, ...], _spelling: str) -> Callable[..., None]:
    """One object for equal calls, so that a Python loop of them can be rolled."""
    return functools.partial(_print_formatted, text, fixed)


def debug_print(t: Builder, text: str) -> None:
    try:
        expression = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, AttributeError):
        raise t.error(f"{text!r} is not a Python expression in a string.") from None
    frame = user_frame()
    visible = frame.f_globals | dict(frame.f_locals)
    used = dict.fromkeys(node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
    known = {name: visible[name] for name in used if name in visible}
    running = {name: x for name, x in known.items() if isinstance(x, Tensor | Expr)}
    code = compile(expression, "<debug_print>", "eval")

    def show(*values: Any) -> None:
        print(eval(code, known | dict(zip(running, values, strict=True))))

    t.call(_run_print, show, tuple(_operand(t, value) for value in running.values()))


@instruction(GROUP)
def pipe_barrier(t: Builder, pipe: str) -> None:
    """Nothing: statements always act in order."""


@instruction(GROUP)
def block_barrier(t: Builder, sync_workspace: Tensor) -> None:
    """Wait until every core has got here."""
    t.require_usable(require_tensor(t, "the workspace", sync_workspace)._storage)
    if "cores" in t.frame.loops:
        t.add(Barrier(user_location()))
