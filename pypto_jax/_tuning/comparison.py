"""Whether two results are the same, but for rounding."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._call.sources import is_torch
from .._call.torch_memory import host_view
from ..tracing.jaxprs.dtypes import is_float

# A few roundings of the 16-bit types; for fp32, room for sums in another order.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def compared(
    got: np.ndarray, expected: np.ndarray, rtol: float | None, atol: float | None
) -> tuple[np.ndarray, str]:
    """Which elements differ, and by what rule."""
    if not is_float(got.dtype) and rtol is None and atol is None:
        return np.asarray(got != expected), "exactly"
    if rtol is None:
        usual = float(jnp.finfo(got.dtype).eps) if is_float(got.dtype) else 0.0
        rtol = TOLERANCES.get(got.dtype.name, usual)
    wide, wanted = got.astype(np.float64), expected.astype(np.float64)
    if atol is None:
        # The median, so that a few huge values do not excuse errors in all the others.
        sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
        atol = rtol * float(np.median(sizes)) if sizes.size else 0.0
    is_close = np.isclose(wide, wanted, rtol, atol, equal_nan=True)
    if is_float(got.dtype):
        # What overflows or underflows the dtype cannot be bettered.
        with np.errstate(over="ignore", under="ignore"):
            is_close |= wide == wanted.astype(got.dtype).astype(np.float64)
    return np.asarray(~is_close), f"with rtol={rtol:.2g}, atol={atol:.2g}"


class Mismatch(NamedTuple):
    text: str
    differs: np.ndarray
    worst: int  # Its position in row-major order.


def mismatch_of(name: str, got: Any, expected: Any, differs: np.ndarray, limits: str) -> Mismatch:
    with np.errstate(invalid="ignore"):
        errors = np.abs(got[differs].astype(np.float64) - expected[differs].astype(np.float64))
    position = int(np.flatnonzero(differs)[errors.argmax()])
    worst = np.unravel_index(position, differs.shape)
    text = (
        f"{name}: {errors.size:,} of {differs.size:,} elements differ, compared {limits}. The "
        f"worst is at {[*map(int, worst)]}: {got[worst]!s} for {expected[worst]!s}."
    )
    return Mismatch(text, differs, position)


def as_numpy(value: Any) -> np.ndarray:
    return host_view("expected", value.cpu()) if is_torch(value) else np.asarray(value)
