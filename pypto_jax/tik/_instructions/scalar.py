"""Instructions on Scalars."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._ascend.chips import FLOATS
from ...tracing.ir.errors import KernelTypeError
from .._elaborate.machine import Machine
from .._record.builder import Builder
from .._record.expr import Expr, Number, binary, number, term_of
from .._record.scalar import Scalar, require_scalar
from .._tree import ScalarOp, Typed
from .convert import MODES, convert
from .declare import ALL, instruction

GROUP = "Scalars"
_INTEGERS = [dtype for dtype in ALL if dtype not in FLOATS]
_PAIRS = (
    ("int32", "float32"),
    ("float32", "int32"),
    ("float32", "float16"),
    ("float16", "float32"),
)
# Between float32 and int32, scalar_conv's manual gives two modes other meanings than vec_conv's.
_TO_INTEGER = {"away-zero": "up", "odd": "half-odd"}


def _of_two(name: str) -> None:
    @instruction(GROUP, ALL, f"scalar_{name}", f"`dst = {name}(src0, src1)`")
    def record(t: Builder, dst: Scalar, src0: Number, src1: Number) -> None:
        require_scalar(t, "dst", dst)._assign(binary(name, src0, src1)._term)


def _of_one(name: str, summary: str, unconfirmed: str = "") -> None:
    counts = name.startswith("count")

    @instruction(GROUP, _INTEGERS if counts else ALL, f"scalar_{name}", summary, unconfirmed)
    def record(t: Builder, dst: Scalar, src: Number) -> None:
        dst, value = require_scalar(t, "dst", dst), number(src, f"{t.name}: src")
        own = (
            value.dtype
            if isinstance(value, Expr)
            else "float32"
            if isinstance(value, float)
            else dst.dtype
        )
        if counts and own in FLOATS:
            raise t.error(f"src is {own}, not an integer.", kind=KernelTypeError)
        dtype = "uint64" if counts else own if own in (*FLOATS, "uint64") else "int64"
        dst._assign(ScalarOp(name, (term_of(value, dtype),), dtype))


_of_two("min")
_of_two("max")
_of_one("abs", "`dst = abs(src)`")
_of_one("sqrt", "`dst = sqrt(src)`", "For an integer it is `floor(sqrt(abs(src)))`.")
_of_one("countbit0", "The zeros among the 64 bits of `src`.", "The name.")
_of_one("countbit1", "The ones among the 64 bits of `src`.", "The name.")
_of_one("countleading0", "The leading zeros of the 64 bits of `src`.")


def _run_conv(machine: Machine, dst: Any, src: Any, mode: str, dtype: str) -> None:
    value = machine.recorder.compute(machine.name, convert, src, mode=mode, dtype=np.dtype(dtype))
    machine.assign(dst, machine.scalars.number(value))


@instruction(
    GROUP,
    ("int32", *FLOATS),
    unconfirmed='To int32, the manual\'s table makes `"away-zero"` round every fraction away and '
    '`"odd"` round halves to odd. Its entry 2 for -1.8 is taken to be a misprint of -2.',
)
def scalar_conv(t: Builder, round_mode: str, dst: Scalar, src: Number) -> None:
    """Convert int32 to float32, float32 to int32 or float16, or float16 to float32."""
    mode, dst = MODES[t.choice("round_mode", round_mode, [*MODES])], require_scalar(t, "dst", dst)
    value = number(src, f"{t.name}: src")
    source = (
        value.dtype if isinstance(value, Expr) else "int32" if isinstance(value, int) else "float32"
    )
    if (source, dst.dtype) not in _PAIRS:
        fix = f"It converts {', '.join(f'{a} to {b}' for a, b in _PAIRS)}."
        raise t.error(f"there is no conversion from {source} to {dst.dtype}.", fix, KernelTypeError)
    mode = _TO_INTEGER.get(mode, mode) if dst.dtype == "int32" else mode
    t.call(_run_conv, dst._target(), Typed(term_of(value, source), source), mode, dst.dtype)
