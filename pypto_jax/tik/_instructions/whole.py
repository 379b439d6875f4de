"""Instructions on whole views, which follow the operands' shapes and need no mask."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._ascend.chips import FLOATS, GM, UB, Memory
from ...tracing.ir.errors import KernelTypeError
from ...tracing.replay.rounding import widen
from .._elaborate.machine import Machine
from .._elaborate.memory import Region
from .._elaborate.overflow import Overflow, may_overflow, narrow, write_result
from .._elaborate.sweeps import fit, run_whole
from .._record.builder import Builder
from .._record.expr import COMPARISONS, Number, is_same
from .._record.tensor import (
    CountsAndStrides,
    Tensor,
    lanes,
    require_dtype,
    require_tensor,
    view_axes,
)
from .._tree import Addressing
from .convert import checked_mode, convert
from .declare import ALL, UNSIGNED, instruction, scalar_operand
from .elementwise import BINARY, UNARY, identity, rounded
from .reductions import KINDS

GROUP = "Whole tensors"
_EXISTS = "That the instruction exists."
_MASK_LAYOUT = "A mask tensor has one unsigned element, 1 or 0, for each lane."


def _long_axes(tensor: Tensor) -> CountsAndStrides:
    return [axis for axis in view_axes(tensor) if not is_same(axis[0], 1)]


def _like(
    t: Builder,
    role: str,
    tensor: Tensor,
    axes: CountsAndStrides,
    memories: Sequence[Memory] = (UB,),
) -> Addressing:
    """The view's lanes, in the shape of the destination's `axes`."""
    own, counts = _long_axes(require_tensor(t, role, tensor)), [count for count, _ in axes]
    pairs = list(zip((count for count, _ in own), counts, strict=False))
    known = [(a, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int)]
    if len(own) == len(counts) and all(a == b for a, b in known):
        own = [(count, stride) for count, (_, stride) in zip(counts, own, strict=True)]
    elif tensor._is_dense and is_same(tensor.size, math.prod(counts)):
        own = view_axes(tensor.reshape(counts))
    else:
        raise t.error(f"{role} has the shape {list(tensor.shape)}, which does not match {counts}.")
    return lanes(t, role, tensor, own, memories, is_target=role == "dst", alignment=1)


def _record(
    t: Builder,
    function: Callable[..., Array],
    dst: Tensor,
    sources: dict[str, Any],
    dtype: str,
    /,
    **fixed: Any,
) -> None:
    """`dst = function(*sources)`. A source that is no tensor is a scalar of `dtype`."""
    memories = (UB, GM) if t.name == "h_data_move" else (UB,)
    views = [require_tensor(t, "dst", dst), *(x for x in sources.values() if isinstance(x, Tensor))]
    axes = _long_axes(next((view for view in views if not view._is_dense), dst))
    operands = [
        _like(t, role, x, axes, memories)
        if isinstance(x, Tensor)
        else scalar_operand(t, role, x, dtype)
        for role, x in sources.items()
    ]
    target = _like(t, "dst", dst, axes, memories)
    t.call(run_whole, function, tuple(fixed.items()), target, *operands)


def _dtype(t: Builder, allowed: Sequence[str], **operands: Tensor | Number) -> str:
    tensors = {role: x for role, x in operands.items() if isinstance(x, Tensor) or role == "dst"}
    if not tensors:
        raise t.error("one source must be a Tensor.", kind=KernelTypeError)
    return require_dtype(t, allowed, **tensors)


@instruction(GROUP)
def h_data_move(t: Builder, dst: Tensor, src: Tensor) -> None:
    """Copy a view to another of its shape, within UB or between UB and GM."""
    dtype = require_dtype(t, ALL, dst=dst, src=src)
    if dst._storage.memory is GM and src._storage.memory is GM:
        raise t.error("there is no move from GM to GM.", "Go through UB.")
    _record(t, identity, dst, {"src": src}, dtype)


@instruction(GROUP)
def h_duplicate(t: Builder, dst: Tensor, scalar: Number) -> None:
    """`dst = scalar`"""
    _record(t, identity, dst, {"scalar": scalar}, require_dtype(t, ALL, dst=dst))


def _arithmetic(name: str, unconfirmed: str = "") -> None:
    op = BINARY[name]
    summary = f"`dst = {op.result}`; `src1` may be a scalar."

    @instruction(GROUP, op.support, f"h_{name}", summary, unconfirmed)
    def record(t: Builder, dst: Tensor, src0: Number, src1: Number) -> None:
        sources = {"src0": src0, "src1": src1}
        dtype = _dtype(t, [*op.support], dst=dst, **sources)
        _record(t, rounded, dst, sources, dtype, formula=op.formula, dtype=np.dtype(dtype))


def _unary(name: str, unconfirmed: str = "") -> None:
    op = UNARY[name]

    @instruction(GROUP, FLOATS, f"h_{name}", f"`dst = {op.result}`", unconfirmed)
    def record(t: Builder, dst: Tensor, src: Tensor) -> None:
        dtype = require_dtype(t, FLOATS, dst=dst, src=src)
        _record(t, rounded, dst, {"src": src}, dtype, formula=op.formula, dtype=np.dtype(dtype))


@instruction(GROUP)
def h_cast(t: Builder, dst: Tensor, src: Tensor, round_mode: str) -> None:
    """Convert, as `vec_conv` does."""
    source, target = require_tensor(t, "src", src).dtype, require_tensor(t, "dst", dst).dtype
    mode = checked_mode(t, round_mode, source, target)
    _record(t, convert, dst, {"src": src}, source, mode=mode, dtype=np.dtype(target))


def _compared(a: Array, b: Array, test: str, dtype: np.dtype) -> Array:
    return getattr(operator, test)(a, b).astype(dtype)


def _selected(a: Array, b: Array, flags: Array) -> Array:
    return jnp.where(flags != 0, a, b)


@instruction(GROUP, FLOATS, unconfirmed=_MASK_LAYOUT)
def h_cmpv(t: Builder, mask_tensor: Tensor, src0: Number, src1: Number, cmp_mode: str) -> None:
    """Compare by `cmp_mode`: `"EQ"`, `"NE"`, `"LT"`, `"LE"`, `"GT"` or `"GE"`."""
    test = t.choice("cmp_mode", cmp_mode, [test.upper() for test in COMPARISONS]).lower()
    flags = np.dtype(require_dtype(t, UNSIGNED, mask_tensor=mask_tensor))
    sources = {"src0": src0, "src1": src1}
    _record(
        t, _compared, mask_tensor, sources, _dtype(t, FLOATS, **sources), test=test, dtype=flags
    )


@instruction(GROUP, FLOATS, unconfirmed=_MASK_LAYOUT)
def h_sel(t: Builder, dst: Tensor, src0: Number, src1: Number, mask_tensor: Tensor) -> None:
    """`src0` where `mask_tensor` is set, else `src1`. Either may be a scalar."""
    require_dtype(t, UNSIGNED, mask_tensor=mask_tensor)
    sources = {"src0": src0, "src1": src1}
    dtype = _dtype(t, FLOATS, dst=dst, **sources)
    _record(t, _selected, dst, sources | {"mask_tensor": mask_tensor}, dtype)


@may_overflow
def _along(x: Array, kind: str, axes: tuple[int, ...], overflow: Overflow) -> Array:
    if kind != "add" and overflow == "reveal":
        x = jnp.zeros_like(x)
    return narrow(KINDS[kind].reduce(widen(x), axis=axes), x.dtype, overflow)


def _run_reduce(machine: Machine, kind: str, axes: tuple[int, ...], *regions: Region) -> None:
    dst, src = fit(machine, regions)
    x = machine.recorder.mask(machine.memory.read(src), src.counts, KINDS[kind].neutral)
    write_result(machine, dst, _along, [x], {"kind": kind, "axes": axes})


def _reduction(name: str, kind: str, unconfirmed: str = "") -> None:
    summary = f"The {name} along `axis`, or of everything."

    @instruction(GROUP, FLOATS, f"h_reduce_{name}", summary, unconfirmed)
    def record(
        t: Builder, dst: Tensor, src: Tensor, axis: int | Sequence[int] | None = None
    ) -> None:
        require_dtype(t, FLOATS, dst=dst, src=src)
        every, rank = view_axes(src), len(src.shape)
        given = range(rank) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
        axes = tuple(sorted({t.fixed("axis", k, -rank, rank - 1) % rank for k in given}))
        kept = [pair for k, pair in enumerate(every) if k not in axes and not is_same(pair[0], 1)]
        source = lanes(t, "src", src, every, alignment=1)
        t.call(_run_reduce, kind, axes, _like(t, "dst", dst, kept), source)


for _name in ("sub", "mul", "div"):
    _arithmetic(_name)
for _name in ("add", "max", "min"):
    _arithmetic(_name, _EXISTS)
for _name in ("exp", "ln"):
    _unary(_name)
for _name in ("abs", "relu", "rec", "sqrt", "rsqrt"):
    _unary(_name, _EXISTS)
_reduction("sum", "add")
_reduction("max", "max")
_reduction("min", "min", _EXISTS)
